"""Assembles a BERT cross-encoder's ONNX graph from its published weights, without PyTorch."""

import json
import math
from typing import Any

import numpy as np
import safetensors.numpy
from onnx import TensorProto, helper, numpy_helper


def cross_encoder(safetensors_file: bytes, config_file: bytes) -> bytes:
    weights, config = safetensors.numpy.load(safetensors_file), json.loads(config_file)
    nodes, constants = [], []
    width, heads = config["hidden_size"], config["num_attention_heads"]

    def op(kind: str, *inputs: Any, **attrs: object) -> str:
        names = []
        for value in inputs:
            if not isinstance(value, str):
                array = np.asarray(value, np.float32 if isinstance(value, float) else None)
                constants.append(numpy_helper.from_array(array, value := f"c{len(constants)}"))
            names.append(value)
        nodes.append(helper.make_node(kind, names, [f"v{len(nodes)}"], **attrs))
        return nodes[-1].output[0]

    def dense(x: str, name: str) -> str:
        return op("Add", op("MatMul", x, weights[f"{name}.weight"].T), weights[f"{name}.bias"])

    def norm(x: str, name: str) -> str:
        scale, bias = (weights[f"{name}.LayerNorm.{part}"] for part in ("weight", "bias"))
        return op("LayerNormalization", x, scale, bias, epsilon=config["layer_norm_eps"])

    def output(x: str, skipped: str, name: str) -> str:
        return norm(op("Add", dense(x, f"{name}.dense"), skipped), name)

    def embedding(kind: str, ids: str) -> str:
        return op("Gather", weights[f"bert.embeddings.{kind}_embeddings.weight"], ids)

    def by_head(x: str, name: str, order: list[int]) -> str:
        split = op("Reshape", dense(x, name), [0, 0, heads, width // heads])
        return op("Transpose", split, perm=order)

    length = op("Gather", op("Shape", "input_ids"), 1)
    x = op("Add", embedding("word", "input_ids"), embedding("token_type", "token_type_ids"))
    x = norm(op("Add", x, embedding("position", op("Range", 0, length, 1))), "bert.embeddings")
    is_real = op("Cast", op("Unsqueeze", "attention_mask", [1, 2]), to=TensorProto.BOOL)
    penalty = op("Where", is_real, 0.0, -1e30)

    layers = config["num_hidden_layers"]
    for index in range(layers):
        layer = f"bert.encoder.layer.{index}"
        keys = by_head(x, f"{layer}.attention.self.key", [0, 2, 3, 1])
        values = by_head(x, f"{layer}.attention.self.value", [0, 2, 1, 3])
        if index == layers - 1:
            x = op("Gather", x, [0], axis=1)  # The score reads only the first token.
        queries = by_head(x, f"{layer}.attention.self.query", [0, 2, 1, 3])
        scores = op("Div", op("MatMul", queries, keys), math.sqrt(width // heads))
        mixed = op("MatMul", op("Softmax", op("Add", scores, penalty)), values)
        mixed = op("Reshape", op("Transpose", mixed, perm=[0, 2, 1, 3]), [0, 0, width])
        x = output(mixed, x, f"{layer}.attention.output")
        wide = op("Gelu", dense(x, f"{layer}.intermediate.dense"))
        x = output(wide, x, f"{layer}.output")
    dense(op("Tanh", dense(op("Squeeze", x, [1]), "bert.pooler.dense")), "classifier")
    nodes[-1].output[0] = "logits"

    inputs = [
        helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "tokens"])
        for name in ("input_ids", "attention_mask", "token_type_ids")
    ]
    logits = helper.make_tensor_value_info("logits", TensorProto.FLOAT, ["batch", 1])
    graph = helper.make_graph(nodes, "cross_encoder", inputs, [logits], constants)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 20)], ir_version=9)
    return model.SerializeToString()
