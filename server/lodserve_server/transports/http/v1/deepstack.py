"""DeepStack's object detection, which Frigate and Home Assistant's integration call."""

import math
from collections.abc import Iterator
from functools import partial
from typing import Any

from lodserve_kernels.signature import Signature
from lodserve_proto.detections import Detections, read_detections
from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.calls.backend import Backend
from lodserve_server.transports.http import forms
from lodserve_server.transports.http.json_writing import joined_with, write_json
from lodserve_server.transports.http.responses import Response
from lodserve_server.transports.http.routes import Routes, inference
from lodserve_server.transports.http.v1.arguments import ArgumentReader, Arguments, slots_of
from lodserve_server.transports.http.v1.run_exchange import RunExchange
from lodserve_server.transports.http.v1.tensors import takes_images

# The ready-made detectors, and those that `init` writes, drop weak boxes by these attributes.
_THRESHOLDS = ("score_threshold", "post_threshold")
_CORNERS = ("x_min", "y_min", "x_max", "y_max")
# `detect` has Darknet's names for COCO's classes. Frigate drops all from an unknown name on.
_DEEPSTACK_LABELS = {
    "motorbike": "motorcycle",
    "aeroplane": "airplane",
    "sofa": "couch",
    "pottedplant": "potted plant",
    "diningtable": "dining table",
    "tvmonitor": "tv",
}


def routes(backend: Backend) -> Routes:
    exchange_for = partial(DetectionExchange.read, backend)
    route = inference(backend.path, exchange_for, error_fields={"success": False})
    route = route._replace(token_field="api_key")
    return {"POST /v1/vision/detection": route, "POST /v1/vision/custom/{name}": route}


class DetectionExchange(RunExchange):
    _min_confidence = -math.inf

    def target_name(self) -> str:
        return self._link.params.get("name", "detect")

    async def _read_arguments(self, signature: Signature) -> Arguments:
        slot = next(filter(takes_images, slots_of(signature).values()), None)
        if slot is None or "Out" not in signature.outputs or self._target.kind != "pipeline":
            raise InvalidArgumentError("is no detector, which takes an image and gives Out")
        fields = await self._fields()
        if "image" not in fields:
            raise InvalidArgumentError("send a multipart form with a file in its field image")
        reader = ArgumentReader(self._link, signature, self._limits)
        inputs, attrs, _ = await reader.read_form([fields["image"]._replace(name=slot.name)])
        if (given := fields.get("min_confidence")) and given.data:
            self._min_confidence = _confidence(given.data)
            attrs = _lowered_thresholds(signature, self._min_confidence) | attrs
        return Arguments(inputs, attrs, [])

    async def _fields(self) -> dict[str, forms.Field]:
        kind = self._link.request.headers.get("Content-Type", "")
        if not (delimiter := forms.delimiter_of(kind, self.message)):
            return {}
        found = await forms.multipart_fields(
            self.message, delimiter, self._limits, self._link.claim
        )
        if sum(field.name == "image" for field in found) > 1:
            raise InvalidArgumentError("send one image; /v1/run takes several")
        return {field.name: field for field in found}

    async def respond(self, sealed: bytes) -> Response:
        images = read_detections(self._outputs)
        if len(images) != 1:
            raise InvalidArgumentError(f"there are detections for {len(images)} images, not one")
        renamed = {} if self._link.params else _DEEPSTACK_LABELS
        predictions = _predictions(images[0], self._min_confidence, renamed)
        document = {"success": True, "predictions": predictions}
        pieces = await write_json(document, self._limits, self._link.claim)
        return Response(await joined_with(pieces, {"duration": round(1000 * sum(self._timings))}))


def _confidence(text: bytes) -> float:
    try:
        if 0 <= (confidence := float(text[:100])) <= 1:
            return confidence
    except ValueError:
        pass
    given = text[:100].decode(errors="replace")
    raise InvalidArgumentError(f"min_confidence must be from 0 to 1, not {shown(given)}")


def _lowered_thresholds(signature: Signature, confidence: float) -> dict[str, Any]:
    return {
        attr.name: max(confidence, attr.minimum or 0.0)
        for attr in map(signature.attrs.get, _THRESHOLDS)
        if attr and isinstance(attr.default, float) and confidence < attr.default
    }


def _predictions(
    found: Detections, min_confidence: float, renamed: dict[str, str]
) -> Iterator[dict[str, Any]]:
    """They come best first, since Frigate stops reading at the first weak one."""
    for label, score, box in zip(found.labels, found.scores, found.boxes, strict=True):
        confidence, corners = float(f"{score:.7g}"), box.tolist()
        if confidence >= min_confidence and all(map(math.isfinite, [confidence, *corners])):
            pixels = (min(max(round(corner), 0), 2**31 - 1) for corner in corners)
            edges = dict(zip(_CORNERS, pixels, strict=True))
            yield {"label": renamed.get(label, label), "confidence": confidence, **edges}
