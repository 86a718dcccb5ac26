"""The messages of the Open Inference Protocol, and their generated code."""
