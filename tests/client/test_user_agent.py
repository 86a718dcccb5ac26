"""On a Unix socket, only the user agent tells a server which client is calling."""

import asyncio
import secrets
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from lodserve import AsyncClient, Client
from lodserve_proto.codec import SERVICE


@pytest.mark.parametrize("scheme", ["unix", "unix-abstract"])
def test_each_client_on_a_unix_socket_has_its_own_user_agent(scheme, tmp_path_factory):
    name = tmp_path_factory.mktemp("agent") / "s" if scheme == "unix" else secrets.token_hex(8)
    address, agents = f"{scheme}:{name}", []

    def run(request, context):
        agents.append(dict(context.invocation_metadata())["user-agent"])
        return b""

    def run_stream(requests, context):
        return (run(request, context) for request in requests)

    def call_twice():
        with Client(address) as client:
            client.run("softmax", {})
            list(client.stream("softmax", [{}]))

    async def call_twice_async():
        async with AsyncClient(address) as client:
            await client.run("softmax", {})
            async for _ in client.stream("softmax", [{}]):
                pass

    methods = {
        "Run": grpc.unary_unary_rpc_method_handler(run),
        "RunStream": grpc.stream_stream_rpc_method_handler(run_stream),
    }
    with ThreadPoolExecutor(2) as threads:
        server = grpc.server(threads, [grpc.method_handlers_generic_handler(SERVICE, methods)])
        server.add_insecure_port(address)
        server.start()
        try:
            for _ in range(2):
                call_twice()
                asyncio.run(call_twice_async())
        finally:
            server.stop(None).wait()
    assert agents[0::2] == agents[1::2]
    assert len(set(agents)) == 4
    assert all(agent.startswith("lodserve/") for agent in agents)
