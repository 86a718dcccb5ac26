"""Opens a model, and decides what its pipeline's folder gets. Writes nothing."""

import json
from dataclasses import replace
from pathlib import Path

from lodserve_proto.errors import InvalidArgumentError
from lodserve_server.cli.starting.classifier import as_classifier
from lodserve_server.cli.starting.draft import Head, key, listed, quoted
from lodserve_server.cli.starting.images import Preparation
from lodserve_server.cli.starting.model_files import name_in
from lodserve_server.cli.starting.paddle_export import find_config, read_config
from lodserve_server.cli.starting.paddle_nms import CannotCutError, PaddleNms, find_nms
from lodserve_server.cli.starting.starter import Starter
from lodserve_server.cli.starting.ultralytics.export import Export, fixed_shapes, sample
from lodserve_server.cli.starting.ultralytics.metadata import Metadata, read_metadata
from lodserve_server.cli.starting.ultralytics.tasks import head_for, preparation_for
from lodserve_server.pipelines.steps.labels import read_labels
from lodserve_server.runtimes.model import Model, ModelOptions
from lodserve_server.runtimes.opening import open_model, runtime_for


class WrongLabelsError(InvalidArgumentError):
    """Unlike odd metadata, a wrong --labels stops the command."""


class Plan:
    def __init__(
        self, path: Path, folder: Path, runtime: str | None, labels: Path | None, *, raw: bool
    ) -> None:
        self.files: dict[Path, Path | bytes] = {}  # Each file's source or content, by its path.
        self.remarks: list[str] = []
        self._folder, self._raw = folder, raw
        model, name = open_model(path, runtime=runtime), runtime or runtime_for(path)
        keys = {"model": quoted(self._add_model(path, model, name))}
        if runtime:
            keys["runtime"] = quoted(runtime)
        is_paddle = name == "openvino" and path.suffix.lower() == ".pdmodel"
        if nms := self._find_nms(path) if is_paddle else None:
            del model
            model = open_model(path, ModelOptions(outputs=nms.cut), runtime)
            keys["outputs"] = listed(nms.cut)
        self.remarks += [f"Note: {each}." for each in model.notes]
        self.remarks += [f"Warning: {each}." for each in model.warnings]
        preparation, own_labels = self._read_config(path)
        head: Head | None = nms
        try:
            if metadata := read_metadata(path, model):
                if name == "ncnn" and (shapes := fixed_shapes(model, metadata)):
                    model = open_model(path, ModelOptions(shapes=shapes), runtime)
                    pairs = (f"{key(port)} = {list(shape)}" for port, shape in shapes.items())
                    keys["shapes"] = f"{{ {', '.join(pairs)} }}"
                if not raw:
                    head, preparation = self._ultralytics(path, model, metadata, labels)
                    labels = None
        except WrongLabelsError:
            raise
        except InvalidArgumentError as error:
            self.remarks.append(
                f"Note: the export's metadata is not used: {error}. So the pipeline gives the "
                "model's own tensors, and may prepare its images wrongly."
            )
        if nms and (labels := labels or own_labels):
            head = replace(nms, labels=self._add_labels(labels))
        elif labels:
            head = self._classifier(model, self._add_labels(labels))
        self.drafts = Starter(model, name, keys, raw, head, preparation, is_paddle).drafts()

    def add_tracking(self) -> None:
        for draft in self.drafts:
            if not draft.detections:
                problem = "--track needs a detector whose boxes init decodes"
                raise InvalidArgumentError(" ".join([f"{problem}.", *self.remarks]))
            comment = "With a score_threshold of 0.1, weak boxes can also keep a track going."
            step = draft.add_step("track", [f"track = {quoted(draft.detections)}"], comment)
            doc = "`[K]`: each row's track id, or -1 until it is confirmed."
            draft.add_output("TrackIds", step, doc)

    def _add_model(self, path: Path, model: Model, runtime: str) -> str:
        """Only ONNX names its weights inside the model, so any other model keeps its name."""
        usual = "model.ort" if path.suffix.lower() == ".ort" else "model.onnx"
        name = name_in(self._folder, path, usual) if runtime == "onnxruntime" else path.name
        self.files[self._folder / name] = path
        for file in model.weight_files(path):
            if file.exists():
                self.files[self._folder / file.relative_to(path.parent)] = file
        return name

    def _add_labels(self, labels: Path) -> str:
        name = name_in(self._folder, labels, f"labels{labels.suffix}")
        self.files[self._folder / name] = labels
        return name

    def _ultralytics(
        self, path: Path, model: Model, metadata: Metadata, labels: Path | None
    ) -> tuple[Head, Preparation]:
        try:
            names = read_labels(labels) if labels else metadata.names
        except InvalidArgumentError as error:
            raise WrongLabelsError(str(error)) from None
        if labels and metadata.names and len(names) != len(metadata.names):
            raise WrongLabelsError(
                f"{labels} has {len(names)} labels, but the model has {len(metadata.names)} classes"
            )
        if not names:
            raise InvalidArgumentError("it names no classes; give them with --labels")
        file = self._add_labels(labels) if labels else "labels.json"
        is_tflite = path.suffix.lower() == ".tflite"
        export = Export(metadata, *sample(model, metadata), len(names), file, is_tflite)
        head = head_for(export)
        if not labels:
            text = json.dumps(names, ensure_ascii=False, indent=0)
            self.files[self._folder / file] = f"{text}\n".encode()
        self.remarks.append(
            f"The model is an Ultralytics export for {metadata.task}. Its classes are in {file}."
        )
        return head, preparation_for(export)

    def _find_nms(self, path: Path) -> PaddleNms | None:
        try:
            return find_nms(path)
        except CannotCutError as error:
            self.remarks.append(
                f"Note: {error}, so the NMS stays inside it, and no request can change its values."
            )
            return None

    def _read_config(self, path: Path) -> tuple[Preparation, Path | None]:
        """Also returns the file, if it lists labels."""
        if config := find_config(path):
            try:
                preparation, has_labels = read_config(config)
            except InvalidArgumentError as error:
                self.remarks.append(f"Note: {config.name} is not used: {error}.")
            else:
                return preparation, config if has_labels else None
        return Preparation(), None

    def _classifier(self, model: Model, labels: str) -> Head | None:
        try:
            if self._raw:
                raise InvalidArgumentError("--raw gives the model's own results")
            return as_classifier(model, labels)
        except InvalidArgumentError as error:
            self.remarks.append(f"Copied {labels}, but no step uses it yet: {error}.")
            return None
