"""The floor: a grpcio server that returns each request's bytes, unread. Give a form and a port."""

import sys
from concurrent.futures import ThreadPoolExecutor

import grpc

LIMITS = [("grpc.max_receive_message_length", -1), ("grpc.max_send_message_length", -1)]
SERVICE = "inference.GRPCInferenceService"


def listen(server, port, call, stream):
    handlers = {
        "ModelInfer": grpc.unary_unary_rpc_method_handler(call),
        "ModelStreamInfer": grpc.stream_stream_rpc_method_handler(stream),
    }
    server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
    server.add_registered_method_handlers(SERVICE, handlers)
    server.add_insecure_port(f"127.0.0.1:{port}")


def serve_threaded(port):
    server = grpc.server(ThreadPoolExecutor(16), options=LIMITS)
    listen(server, port, lambda request, _: request, lambda requests, _: requests)
    server.start()
    server.wait_for_termination()


async def serve_asyncio(port):
    async def call(request, _):
        return request

    async def stream(_, context):
        while (request := await context.read()) is not grpc.aio.EOF:
            await context.write(request)

    server = grpc.aio.server(options=LIMITS)
    listen(server, port, call, stream)
    await server.start()
    await server.wait_for_termination()


if __name__ == "__main__":
    form, port = sys.argv[1:]
    if form == "threaded":
        serve_threaded(port)
    else:
        import uvloop

        uvloop.run(serve_asyncio(port))
