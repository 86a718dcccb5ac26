"""The floor for a round trip: a grpcio server that returns each request's bytes, unread."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
SERVICE = "lodserve.v1.InferenceService"

if __name__ == "__main__":
    server = grpc.server(ThreadPoolExecutor(16), options=LIMITS)
    handlers = {"Run": grpc.unary_unary_rpc_method_handler(lambda request, _: request)}
    server.add_registered_method_handlers(SERVICE, handlers)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    print(port, flush=True)
    sys.stdin.read()  # Ends with the parent.
    server.stop(None)
