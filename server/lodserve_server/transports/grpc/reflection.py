"""grpc.reflection.v1alpha: the stock servicer, registered as every other service is."""

from collections.abc import Collection, Mapping
from typing import Any

from google.protobuf import descriptor_pool
from google.protobuf.descriptor import FileDescriptor, ServiceDescriptor
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection
from grpc_reflection.v1alpha.reflection_pb2 import ServerReflectionRequest

from lodserve_server.overload.gate import Gate
from lodserve_server.transports.grpc.methods import Method, query_stream


class ReflectionService:
    name = reflection.SERVICE_NAME

    def __init__(self, services: Collection[str], renamed: Mapping[str, ServiceDescriptor]) -> None:
        """`renamed` holds the services that are served in another package than their file's."""
        # The default pool will not do: a step may import tritonclient, which takes those names.
        pool = descriptor_pool.DescriptorPool()
        for name in (*services, self.name):
            _add_file(pool, descriptor_pool.Default().FindServiceByName(name).file)
        for name, service in renamed.items():
            _add_file(pool, service.file)
            pool.Add(_declare_as(name, service))
        self._servicer = reflection.aio.ReflectionServicer([*services, *renamed, self.name], pool)

    def methods(self, gate: Gate) -> dict[str, Method]:
        answer: Any = self._servicer.ServerReflectionInfo  # Its stub says coroutine; it yields.
        return {"ServerReflectionInfo": query_stream(gate, ServerReflectionRequest, answer)}


def _add_file(pool: descriptor_pool.DescriptorPool, file: FileDescriptor) -> None:
    for dependency in file.dependencies:
        _add_file(pool, dependency)
    pool.AddSerializedFile(file.serialized_pb)


def _declare_as(name: str, service: ServiceDescriptor) -> FileDescriptorProto:
    package, _, short_name = name.rpartition(".")
    file = FileDescriptorProto(
        name=f"{name}.proto", package=package, dependency=[service.file.name], syntax="proto3"
    )
    service.CopyToProto(file.service.add())
    file.service[0].name = short_name
    return file
