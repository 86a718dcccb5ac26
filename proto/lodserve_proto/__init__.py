"""What client, server and kernels share. Importing it loads neither gRPC nor protobuf."""
