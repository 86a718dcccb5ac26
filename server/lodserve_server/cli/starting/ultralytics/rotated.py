"""The steps for rotated boxes."""

from lodserve_server.cli.starting.draft import Draft, quoted
from lodserve_server.cli.starting.ultralytics.detector import Detector, Found


class Rotated(Detector):
    doc = "Finds objects in images, as rotated boxes."
    takes_normalised = False
    clips = False  # A box stays the hull of its corners, which Ultralytics does not clip.

    def count_extra(self) -> int:
        return 1

    def find(self, draft: Draft, model: str) -> Found:
        is_dense = self.layout == "dense"
        lines = ['op = "rotated_nms"', f"X = {quoted(f'{model}.{self.output}')}"]
        lines += [f'style = "{"yolov8" if is_dense else "rows"}"']
        lines += ['score_threshold = "$score_threshold"']
        if is_dense:
            lines += [
                'nms_threshold = "$nms_threshold"',
                'iou = "probabilistic"',
                'method = "fast"',
            ]
        else:
            lines += ["nms_threshold = 1.0  # The model has already dropped overlapping boxes."]
        lines += ["keep_top_k = -1  # All, so that classes are picked first."]
        return Found(draft.add_step("nms", lines), None)

    def add_outputs(self, draft: Draft, model: str, found: Found, kept: str) -> None:
        lines = ['op = "gather_rows"', f'X = "{found.rows}.Corners"', f'Index = "{kept}.Index"']
        points = draft.add_step("points", [*lines, "axis = 0"])
        lines = ['op = "map_points"', f'X = "{points}"', f'Transform = "{draft.prepare}.Transform"']
        draft.add_output(
            "Corners",
            draft.add_step("corners", [*lines, "clip = false"]),
            "`[K, 4, 2]`: each box's corners in source pixels.",
        )
