"""Text from a client, in every string of every request, reaches no label and no terminal."""

import json
import socket
from contextlib import suppress
from urllib.parse import urlsplit

import grpc
import pytest
from click.testing import CliRunner

from lodserve import Client, LodserveError
from lodserve_proto import oip
from lodserve_proto.oip import oip_pb2
from lodserve_proto.v1 import inference_pb2
from lodserve_server.cli import main
from support.server import PATIENCE_SECONDS, Server

MARK = "intruder"
TEXT = f'{MARK}\x1b[2J\x9b\u202e"}}\r\n{MARK} forged'


def filled(message, depth=3):
    for field in message.DESCRIPTOR.fields:
        value = getattr(message, field.name)
        if field.message_type is None:
            if field.type == field.TYPE_STRING and field.is_repeated:
                value.append(TEXT)
            elif field.type == field.TYPE_STRING:
                setattr(message, field.name, TEXT)
        elif depth and field.message_type.GetOptions().map_entry:
            filled(value[TEXT], depth - 1)
        elif depth:
            filled(value.add() if field.is_repeated else value, depth - 1)
    return message


def requests():
    for module, name in (inference_pb2, None), (oip_pb2, oip.SERVICE):
        (service,) = module.DESCRIPTOR.services_by_name.values()
        for method in service.methods:
            path = f"/{name or service.full_name}/{method.name}"
            request = filled(getattr(module, method.input_type.name)())
            yield path, request.SerializeToString()
            for field in {"target", "model_name"} & set(method.input_type.fields_by_name):
                setattr(request, field, "softmax")
                yield path, request.SerializeToString()
    yield f"/{MARK}/{MARK}", b""


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_a_clients_text_is_no_label_and_is_escaped(log_format):
    with Server("--log-format", log_format, "--log-level", "debug", "--shared-memory") as server:
        with grpc.insecure_channel(server.address) as channel:
            metadata = [("x-request-id", f'{MARK} " code=OK'), ("user-agent", MARK)]
            for path, request in requests():
                with suppress(grpc.RpcError):
                    call = channel.stream_stream(path)
                    list(call(iter([request]), metadata=metadata, timeout=PATIENCE_SECONDS))
        with Client(server.address) as client:
            x = {"X": [[1.0]]}
            for arguments in ({TEXT: [1]}, {}), (x, {TEXT: 1}), (x, {"axis": TEXT}):
                with pytest.raises(LodserveError, match=MARK) as error:
                    client.run("softmax", *arguments)
                assert str(error.value).isprintable()
        url = urlsplit(server.metrics_url)
        with socket.create_connection((url.hostname, url.port)) as scraper:
            scraper.sendall(f"GET /{TEXT}\r\n\r\n".encode())
            assert scraper.recv(1)

        assert MARK not in server.scrape()
        assert (
            MARK
            not in CliRunner()
            .invoke(main, ["status", "--json", "--address", server.address])
            .output
        )
        assert server.stop() == 0
        lines = [line for line in server.output().split("\n") if MARK in line]
    assert len(lines) > 8
    for line in lines:
        assert line.isprintable()
        assert json.loads(line)["time"] if log_format == "json" else line[:4].isdigit()
