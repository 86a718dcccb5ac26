"""The Open Inference Protocol (KServe v2) with some of Triton's extensions, in either form."""
