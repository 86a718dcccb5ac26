"""Runs a pipeline in the caller's own process, with no server and no gRPC."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import cast

from lodserve_kernels.plan import Plan
from lodserve_proto.attributes import as_attributes
from lodserve_proto.detections import Outputs
from lodserve_proto.errors import InternalError, LodserveError
from lodserve_proto.image_objects import has_image_objects, with_images_encoded
from lodserve_proto.sessions import checked_session
from lodserve_proto.tensor import Input, Tensor, as_tensors
from lodserve_server.calls.resources import resources_for
from lodserve_server.calls.sessions import Sessions
from lodserve_server.context import CallContext, Session
from lodserve_server.machine.core_plan import plan_cores
from lodserve_server.machine.defaults import default_settings
from lodserve_server.pipelines.folder import PipelineFolder
from lodserve_server.pipelines.pipeline import PipelineCall
from lodserve_server.pipelines.proving import load_and_prove


class LocalResult(Outputs):
    """A call's outputs by slot. `version` is the digest that a server gives the same files.

    `step_timings` holds the seconds of each step, in order.
    """

    step_timings: dict[str, float]
    version: str


class LoadedPipeline:
    """A pipeline that has passed its dry run. Several threads may run it at once."""

    def __init__(self, folder: str | os.PathLike[str]) -> None:
        settings = default_settings()
        resources = resources_for(settings, plan_cores(settings.cores))
        path = Path(os.path.abspath(folder))  # noqa: PTH100  A link keeps its own name.
        self._limits = resources.limits
        self._sessions = Sessions(settings)
        self._pipeline, _ = PipelineFolder(path).load_first(lambda: load_and_prove(path, resources))

    def run(
        self,
        inputs: Mapping[str, Input],
        attrs: Mapping[str, object] | None = None,
        *,
        session: str | None = None,
    ) -> LocalResult:
        """Runs it on the calling thread. Arguments and outputs are those of `Client.run`."""
        try:
            if has_image_objects(inputs):
                slots = self._pipeline.signature.inputs.values()
                images = [slot.name for slot in slots if slot.dtypes == ("bytes", "uint8")]
                inputs = with_images_encoded(inputs, images)
            plan = self._pipeline.plan(as_tensors(inputs), as_attributes(attrs), self._limits)
            result = LocalResult(
                plan.run_here() if session is None else self._run_in(checked_session(session), plan)
            )
        except InternalError as error:
            cause, step = error.__cause__, str(error).partition(";")[0]
            problem = f"{self._pipeline.signature.name}: {step}: {type(cause).__name__}: {cause}"
            raise InternalError(problem) from cause  # There is no log to refer to.
        except LodserveError as error:
            error.within(self._pipeline.signature.name)
            raise
        result.step_timings = cast(PipelineCall, plan.work).step_seconds
        result.version = self._pipeline.version
        return result

    def _run_in(self, session: str, plan: Plan) -> Mapping[str, Tensor]:
        turn = None
        if self._pipeline.state_keys:
            name, version = self._pipeline.signature.name, self._pipeline.version
            turn = self._sessions.take_turn(name, version, CallContext(), Session(session))
        if turn is None:
            return plan.run_here()
        try:
            turn.wait()
            cast(PipelineCall, plan.work).turn = turn
            return plan.run_here()
        finally:
            turn.close()
