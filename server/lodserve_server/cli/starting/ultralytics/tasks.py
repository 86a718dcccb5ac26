"""Each task's head, and how Ultralytics prepares its images."""

from collections.abc import Callable
from dataclasses import replace

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import unknown_name
from lodserve_server.cli.starting.classifier import Classifier, sums_to_one
from lodserve_server.cli.starting.draft import Head
from lodserve_server.cli.starting.images import Preparation
from lodserve_server.cli.starting.ultralytics.detector import Detector
from lodserve_server.cli.starting.ultralytics.export import Export
from lodserve_server.cli.starting.ultralytics.pose import Pose
from lodserve_server.cli.starting.ultralytics.rotated import Rotated
from lodserve_server.cli.starting.ultralytics.segment import Segment


def _classifier(export: Export) -> Head:
    scores = export.samples[output := export.output(rank=2)]
    if scores.shape[1] != export.classes:
        raise InvalidArgumentError(
            f"{output} is {list(scores.shape)}, but there are {export.classes} classes"
        )
    return Classifier(output, export.classes, sums_to_one(scores), export.labels)


_HEADS: dict[str, Callable[[Export], Head]] = {
    "classify": _classifier,
    "detect": Detector,
    "obb": Rotated,
    "pose": Pose,
    "segment": Segment,
}


def head_for(export: Export) -> Head:
    if (task := export.metadata.task) not in _HEADS:
        raise InvalidArgumentError(unknown_name("task", task, _HEADS))
    return _HEADS[task](export)


def preparation_for(export: Export) -> Preparation:
    stretched = Preparation("Ultralytics' predictor", export.size, decodes_as_opencv=True)
    if export.metadata.task == "classify":
        fit = "center_crop" if export.size[0] == export.size[1] else "stretch"
        return replace(stretched, fit=fit, sampling="antialias")
    return stretched if export.metadata.is_detr else replace(stretched, fit="letterbox")
