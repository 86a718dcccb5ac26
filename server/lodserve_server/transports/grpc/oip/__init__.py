"""The Open Inference Protocol (KServe v2), and some of Triton's extensions to it."""
