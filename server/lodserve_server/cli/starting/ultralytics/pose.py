"""The steps for keypoints."""

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.draft import Draft
from lodserve_server.cli.starting.ultralytics.detector import Detector, Found
from lodserve_server.cli.starting.ultralytics.export import Export


class Pose(Detector):
    doc = "Finds objects and their keypoints in images."

    def __init__(self, export: Export) -> None:
        shape = export.metadata.keypoints
        if shape is None or shape[1] not in (2, 3):
            raise InvalidArgumentError("pose needs a kpt_shape of [points, 2] or [points, 3]")
        self._points, self._values = shape
        super().__init__(export)
        if export.is_normalised and self.layout == "dense":
            first_point = 4 + export.classes
            self.check_units("keypoints", export.samples[self.output][:, first_point])

    def count_extra(self) -> int:
        return self._points * self._values

    def add_outputs(self, draft: Draft, model: str, found: Found, kept: str) -> None:
        points = self.gather_extra(draft, model, kept, "points", [self._points, self._values])
        lines = ['op = "map_points"', f'X = "{self.in_pixels(draft, "map_points", points)}"']
        lines += [f'Transform = "{draft.prepare}.Transform"']
        lines += ["add_score = true  # The model gives none."] * (self._values == 2)
        doc = f"`[K, {self._points}, 3]`: x and y in source pixels, and score."
        draft.add_output("Keypoints", draft.add_step("keypoints", lines), doc)
