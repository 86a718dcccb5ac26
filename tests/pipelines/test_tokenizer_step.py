import dataclasses
import json

import pytest

from lodserve import InvalidArgumentError, Tensor
from lodserve_kernels.limits import Limits
from lodserve_proto.errors import TooLargeError
from support.pipelines import RESOURCES, load, write_pipeline

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "a", "b", "café", "##s"]
TOKENIZER = {
    "version": "1.0",
    # Presets that the step must override.
    "truncation": {"direction": "Left", "max_length": 4, "strategy": "LongestFirst", "stride": 0},
    "padding": {
        "strategy": {"Fixed": 20},
        "direction": "Right",
        "pad_to_multiple_of": None,
        "pad_id": 0,
        "pad_type_id": 0,
        "pad_token": "[PAD]",
    },
    "added_tokens": [],
    "normalizer": None,
    "pre_tokenizer": {"type": "BertPreTokenizer"},
    "post_processor": {"type": "BertProcessing", "cls": ["[CLS]", 2], "sep": ["[SEP]", 3]},
    "decoder": None,
    "model": {
        "type": "WordPiece",
        "unk_token": "[UNK]",
        "continuing_subword_prefix": "##",
        "max_input_chars_per_word": 100,
        "vocab": {word: number for number, word in enumerate(WORDS)},
    },
}


def tokenizing(folder, keys="", *, paired=False, content=None, resources=RESOURCES):
    text = f"""
        inputs.A = "string"
        {'inputs.B = { type = "string", lod_levels = 1 }' if paired else ""}
        outputs = {{ Ids = "tokens", Types = "tokens.token_type_ids" }}
        [steps.tokens]
        tokenizer = "tokenizer.json"
        input = "A"
        {'pair = "B"' if paired else ""}
        {keys}
    """
    content = content or json.dumps(TOKENIZER).encode("utf-8-sig")
    return load(write_pipeline(folder, text, tokenizer_json=content), resources)


def spelled(tensor):
    return [" ".join(WORDS[number] for number in ids) for ids in tensor.sequences()]


def test_texts_gain_a_level_of_unpadded_tokens(tmp_path):
    tokenize = tokenizing(tmp_path)
    ids = tokenize({"A": Tensor(["a cafés b x", "", "b"], [[0, 2, 3]])})["Ids"]
    assert spelled(ids) == ["[CLS] a café ##s b [UNK] [SEP]", "[CLS] [SEP]", "[CLS] b [SEP]"]
    assert ids.data.dtype == "int64"
    assert [level.tolist() for level in ids.lod] == [[0, 2, 3], [0, 7, 9, 12]]
    assert spelled(tokenize({"A": []})["Ids"]) == []


def test_each_passage_is_paired_with_its_query(tmp_path):
    tokenize = tokenizing(tmp_path, "max_length = 7", paired=True)
    passages = Tensor(["b", "b " * 50, ""], [[0, 2, 2, 3]])
    out = tokenize({"A": ["a", "x", "café"], "B": passages})
    assert spelled(out["Ids"]) == [
        "[CLS] a [SEP] b [SEP]",
        "[CLS] a [SEP] b b b [SEP]",
        "[CLS] café [SEP] [SEP]",
    ]
    assert out["Types"].sequences()[0].tolist() == [0, 0, 0, 1, 1]
    assert out["Ids"].lod[0].tolist() == [0, 2, 2, 3]
    with pytest.raises(InvalidArgumentError, match=r"B has 3 sequences, .* 2 strings of A"):
        tokenize({"A": ["a", "b"], "B": passages})


def test_only_the_start_of_a_huge_text_is_read(tmp_path):
    out = tokenizing(tmp_path, "max_length = 5")({"A": ["a" + " b" * 10**6, "a" + " " * 320 + "b"]})
    assert spelled(out["Ids"]) == ["[CLS] a b b [SEP]", "[CLS] a [SEP]"]


def test_tokens_stay_within_the_output_limit(tmp_path):
    tokenize = tokenizing(
        tmp_path, resources=dataclasses.replace(RESOURCES, limits=Limits(max_output_size=480))
    )
    assert tokenize({"A": ["a"] * 10})["Ids"].data.size == 30
    with pytest.raises(TooLargeError):
        tokenize({"A": ["a"] * 11})


def test_mistakes_are_refused_at_loading(tmp_path):
    with pytest.raises(InvalidArgumentError, match=r"tokenizer\.json is not a usable tokenizer"):
        tokenizing(tmp_path, content=b'{"model"')
    with pytest.raises(InvalidArgumentError, match="more than the 3 special tokens"):
        tokenizing(tmp_path, "max_length = 3", paired=True)
