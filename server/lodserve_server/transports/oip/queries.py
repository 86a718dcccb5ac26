"""The protocol's calls that run nothing. The REST form writes the same messages as JSON."""

from lodserve_proto.errors import LodserveError
from lodserve_proto.oip import oip_pb2 as pb
from lodserve_server.about import version
from lodserve_server.calls.backend import Backend
from lodserve_server.calls.catalog import Target
from lodserve_server.transports.oip import models, shared_memory
from lodserve_server.transports.oip.conventions import VERSION, check_version

_EXTENSIONS = (
    "binary_tensor_data",
    "classification",
    "model_configuration",
    "model_repository",
    "parameters",
    "statistics",
)


class Queries:
    def __init__(self, backend: Backend) -> None:
        self._backend = backend
        self._version = version()

    def server_live(self, request: pb.ServerLiveRequest) -> pb.ServerLiveResponse:
        return pb.ServerLiveResponse(live=not self._backend.liveness.stuck)

    def server_ready(self, request: pb.ServerReadyRequest) -> pb.ServerReadyResponse:
        return pb.ServerReadyResponse(
            ready=not (self._backend.stopping.is_set() or self._backend.liveness.stuck)
        )

    def model_ready(self, request: pb.ModelReadyRequest) -> pb.ModelReadyResponse:
        try:
            self.find(request.name, request.version)
        except LodserveError:
            return pb.ModelReadyResponse(ready=False)
        return pb.ModelReadyResponse(ready=not self._backend.stopping.is_set())

    def server_metadata(self, request: pb.ServerMetadataRequest) -> pb.ServerMetadataResponse:
        optional = [shared_memory.EXTENSION] if self._backend.settings.shared_memory else []
        return pb.ServerMetadataResponse(
            name="lodserve", version=self._version, extensions=[*_EXTENSIONS, *optional]
        )

    def model_metadata(self, request: pb.ModelMetadataRequest) -> pb.ModelMetadataResponse:
        return models.metadata(self.find(request.name, request.version))

    def model_config(self, request: pb.ModelConfigRequest) -> pb.ModelConfigResponse:
        target = self.find(request.name, request.version)
        return pb.ModelConfigResponse(config=models.config(target))

    def model_statistics(self, request: pb.ModelStatisticsRequest) -> pb.ModelStatisticsResponse:
        backend = self._backend
        targets = [self.find(request.name, request.version)] if request.name else backend.catalog
        stats = [backend.stats.of(target.signature.name) for target in targets]
        return pb.ModelStatisticsResponse(model_stats=map(models.statistics, stats))

    def repository_index(self, request: pb.RepositoryIndexRequest) -> pb.RepositoryIndexResponse:
        ready = {target.signature.name for target in self._backend.catalog}
        errors = {name: state.error for name, state in self._backend.pipelines.items()}
        response = pb.RepositoryIndexResponse()
        for name in sorted(ready if request.ready else ready | errors.keys()):
            state = "READY" if name in ready else "UNAVAILABLE"
            response.models.add(name=name, version=VERSION, state=state, reason=errors.get(name))
        return response

    def find(self, name: str, model_version: str) -> Target:
        target = self._backend.catalog.find(name)
        try:
            check_version(model_version)
        except LodserveError as error:
            raise error.within(name) from None
        return target
