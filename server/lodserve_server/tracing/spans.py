"""Turns a call that has ended into its tree of spans."""

import logging
from collections.abc import Sequence
from time import perf_counter, time_ns
from typing import NamedTuple, Self, cast

from opentelemetry.context import Context
from opentelemetry.sdk.resources import SERVICE_NAME, SERVICE_VERSION, Resource
from opentelemetry.sdk.trace import ReadableSpan, TracerProvider
from opentelemetry.trace import Span, SpanKind, StatusCode, set_span_in_context
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from lodserve_server.about import version
from lodserve_server.calls.call_log import LONGEST_ERROR
from lodserve_server.calls.call_record import CallRecord, Stage
from lodserve_server.context import StepTime

# A pipeline that runs each image alone repeats its steps for every image.
_MOST_STEPS = 256
_LONGEST_HEADER = 512


class EndedCall(NamedTuple):
    """What the spans need of a call. It keeps neither the request nor the connection alive."""

    whole: Stage
    stages: Sequence[Stage]
    steps: Sequence[StepTime]
    headers: dict[str, str]
    attributes: dict[str, str | int]
    error: str | None

    @classmethod
    def of(cls, record: CallRecord) -> Self:
        call, error = record.call, record.error
        attributes: dict[str, str | int] = {
            "lodserve.target": record.target,
            "lodserve.request_id": call.id,
            "lodserve.code": error.code if error else "OK",
        }
        if error:
            attributes["error.type"] = error.code
        if call.stream:
            attributes["lodserve.stream"] = call.stream
        if (omitted := len(call.step_times) - _MOST_STEPS) > 0:
            attributes["lodserve.omitted_steps"] = omitted
        return cls(
            Stage(f"run {record.target}", call.arrived, record.ended),
            record.stages,
            call.step_times[:_MOST_STEPS],
            {k: v for k, v in call.trace_headers().items() if len(v) <= _LONGEST_HEADER},
            attributes,
            str(error)[:LONGEST_ERROR] if error else None,
        )

    @property
    def span_count(self) -> int:
        return 1 + len(self.stages) + len(self.steps)


class SpanBuilder:
    """Its provider is not the global one, which a pipeline's Python step may set up for itself."""

    def __init__(self) -> None:
        resource = Resource.create()
        if str(resource.attributes[SERVICE_NAME]).startswith("unknown_service"):
            resource = resource.merge(Resource({SERVICE_NAME: "lodserve"}))
        resource = Resource({SERVICE_VERSION: version()}).merge(resource)
        provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._tracer = provider.get_tracer("lodserve", version())
        self._propagator = TraceContextTextMapPropagator()
        # This logger would warn of every caller's malformed tracestate.
        logging.getLogger("opentelemetry.trace.span").setLevel(logging.ERROR)

    def spans_of(self, call: EndedCall) -> list[ReadableSpan]:
        """A call that the sampler leaves out has none."""
        # The offset is taken anew, since a board without a battery sets its clock after it boots.
        offset = time_ns() - int(perf_counter() * 1e9)
        spans: list[Span] = []

        def add(stage: Stage, parent: Context, *, failed: bool) -> Context:
            is_root = not spans
            span = self._tracer.start_span(
                stage.name,
                parent,
                SpanKind.SERVER if is_root else SpanKind.INTERNAL,
                call.attributes if is_root else None,
                start_time=offset + int(stage.started * 1e9),
            )
            if failed:
                span.set_status(StatusCode.ERROR, call.error)
            span.end(offset + int(stage.ended * 1e9))
            spans.append(span)
            return set_span_in_context(span, parent)

        failed = call.error is not None
        root = add(call.whole, self._propagator.extract(call.headers, Context()), failed=failed)
        if not spans[0].get_span_context().trace_flags.sampled:
            return []
        for stage in call.stages:
            parent = add(stage, root, failed=failed and stage is call.stages[-1])
            for step in call.steps if stage.name == "compute" else ():
                # A step may run on after its call has been given up.
                ended = step.ended or float("inf")
                times = min(step.started, stage.ended), min(ended, stage.ended)
                add(
                    Stage(f"step {step.name}", *times),
                    parent,
                    failed=failed and ended > stage.ended,
                )
        return cast(list[ReadableSpan], spans)
