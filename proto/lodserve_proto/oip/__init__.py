"""The messages of the Open Inference Protocol, and their generated code."""

# The name on the wire, which differs from the one in our .proto file.
SERVICE = "inference.GRPCInferenceService"
