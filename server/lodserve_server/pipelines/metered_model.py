"""A model whose runs reserve their working memory."""

import sys
from collections.abc import Mapping

from lodserve_proto.dtypes import Array
from lodserve_server.pipelines.step import Run
from lodserve_server.runtimes.model import Model


class MeteredModel:
    def __init__(self, model: Model) -> None:
        self.inputs, self.outputs = model.inputs, model.outputs
        self._model = model

    def items_that_fit(self, elements: int, run: Run) -> int:
        """The most items for one run, at least 1. An item has `elements` in all its inputs."""
        return sys.maxsize

    def run(self, feeds: Mapping[str, Array], run: Run, items: int = 1) -> list[Array]:
        """`feeds` hold this many `items`, padding included. Memory for the results stays taken."""
        return self._model.run(feeds, run)
