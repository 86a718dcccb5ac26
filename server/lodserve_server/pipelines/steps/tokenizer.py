"""A step that turns each string into a sequence of token numbers."""

from array import array
from collections.abc import Iterator

import numpy as np

from lodserve_kernels._native import stop_if_cancelled
from lodserve_kernels.signature import Slot
from lodserve_proto.errors import InvalidArgumentError, TooLargeError
from lodserve_proto.lod import offsets_of
from lodserve_proto.tensor import Tensor, Tensors, trusted_tensor
from lodserve_server.pipelines.scope import Scope, Tokens
from lodserve_server.pipelines.step import Run, single
from lodserve_server.pipelines.table import Table
from lodserve_server.pipelines.text_files import read_text
from lodserve_server.runtimes.extras import import_extra

# A text is cut to this many characters for each allowed token, which bounds the work on a huge one.
# A token of prose has about five characters.
_CHARACTERS_PER_TOKEN = 64
_BYTES_PER_TOKEN = 16
_LOAD_BYTES_PER_BYTE = 20  # Parsing a WordPiece vocabulary takes 18 times its file.
# Many files set no padding, but have one of these tokens for it.
_PAD_TOKENS = ("[PAD]", "<pad>", "<|pad|>", "<PAD>")
_INPUTS = {
    "input": Slot("input", "", ("string",), (1, 1)),
    "pair": Slot("pair", "", ("string",), (1, 1), (1, 7)),
}


class TokenizerStep:
    def __init__(self, table: Table, scope: Scope) -> None:
        table.allow(["tokenizer", "input", "pair", "max_length"])
        table.require("input", str)
        self.reads = {
            key: scope.key(table.values[key], key) for key in _INPUTS if key in table.values
        }
        self.outputs = [
            Slot("input_ids", "The tokens of each text.", ("int64",)),
            Slot("token_type_ids", "Which text of a pair each token is from.", ("int64",)),
        ]
        max_length = table.integer("max_length", 256, least=1)
        self._max_characters = max_length * _CHARACTERS_PER_TOKEN
        self._limits = scope.resources.limits

        library = import_extra("tokenizers", "text")
        library.set_max_threads(1)  # The library's threads would run outside the core plan.
        path = scope.file(table.require("tokenizer", str))
        scope.memory.take(path.stat().st_size * _LOAD_BYTES_PER_BYTE, f"loading {path.name}")
        text = read_text(path)
        try:
            tokenizer = library.Tokenizer.from_str(text)
            padding, tokenizer.padding = tokenizer.padding, None
            tokenizer.truncation = library.Truncation(max_length=max_length)
            self._tokenizer = tokenizer.compile()
        except Exception as error:
            raise InvalidArgumentError(f"{path.name} is not a usable tokenizer: {error}") from None
        markers = len(
            self._tokenizer.encode(("", "") if "pair" in self.reads else "", truncation=None)
        )
        if max_length <= markers:
            raise InvalidArgumentError(
                f"max_length = {max_length}, but must be more than the {markers} special tokens"
            )
        known = (self._tokenizer.token_to_id(token) for token in _PAD_TOKENS)
        pad_id = padding.pad_id if padding else next((n for n in known if n is not None), 0)
        pads_left = bool(padding) and padding.direction == "left"
        self.tokens = {
            "input_ids": Tokens(pad_id, pads_left, max_length),
            "token_type_ids": Tokens(padding.pad_type_id if padding else 0, pads_left, max_length),
        }

    def run(self, inputs: Tensors, run: Run) -> dict[str, Tensor]:
        checked = {key: _INPUTS[key].check(single(inputs, key)) for key in inputs}
        texts = single(checked, "input")
        pair = single(checked, "pair") if "pair" in checked else None
        ids, types = array("q"), array("q")
        lengths = []
        for item in self._items(texts, pair):
            stop_if_cancelled()
            encoding = self._tokenizer.encode(item)
            # A growing array may be copied, so each token counts twice.
            run.memory.take(2 * _BYTES_PER_TOKEN * len(encoding), "tokenizing the texts")
            ids.extend(encoding.ids)
            types.extend(encoding.type_ids)
            lengths.append(len(encoding))
            if len(ids) * _BYTES_PER_TOKEN > self._limits.max_output_size:
                raise TooLargeError(f"the tokens would pass {self._limits.output_limit()}")
        lod = (*(pair or texts).lod, offsets_of(lengths))
        return {
            "input_ids": trusted_tensor(np.frombuffer(ids, np.int64), lod),
            "token_type_ids": trusted_tensor(np.frombuffer(types, np.int64), lod),
        }

    def _items(self, texts: Tensor, pair: Tensor | None) -> Iterator[str | tuple[str, str]]:
        end = self._max_characters
        if pair is None:
            return (text[:end] for text in texts.data)
        partners = pair.sequences()
        if len(partners) != len(texts.data):
            raise InvalidArgumentError(
                f"{self.reads['pair']} has {len(partners)} sequences, but must have one for each "
                f"of the {len(texts.data)} strings of {self.reads['input']}"
            )
        return (
            (text[:end], partner[:end])
            for text, sequence in zip(texts.data, partners, strict=True)
            for partner in sequence
        )
