"""What the client, the server and the kernels share. Importing it loads neither gRPC nor protobuf."""
