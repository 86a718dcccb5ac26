"""Builds tiny .tflite files."""

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema


def _made(kind, **fields):
    made = kind()
    vars(made).update(fields)
    return made


def tensor(name, dtype, shape, quantisation=None, data=None):
    """A size of -1 is open. `quantisation` is a scale and a zero point."""
    made = _made(
        schema.TensorT,
        name=name,
        type=getattr(schema.TensorType, dtype.upper()),
        shape=[abs(size) for size in shape],
        shapeSignature=list(shape) if -1 in shape else None,
    )
    if quantisation:
        scale, zero_point = quantisation
        made.quantization = _made(
            schema.QuantizationParametersT, scale=[scale], zeroPoint=[zero_point]
        )
    return made, None if data is None else np.frombuffer(np.asarray(data, dtype).tobytes(), "u1")


def write_model(path, operator, tensors, signature=None, reshaped=None):
    """One operator makes the last tensor from the others. Those without data are inputs.

    With `reshaped`, a second operator gives the result that shape.
    """
    last = len(tensors) - 1
    if reshaped:
        sizes = tensor("shape", "int32", [len(reshaped)], data=reshaped)
        tensors = [*tensors, sizes, tensor("reshaped", "float32", reshaped)]
    buffers = [schema.BufferT()]
    for made, data in tensors:
        if data is not None:
            made.buffer = len(buffers)
            buffers.append(_made(schema.BufferT, data=data))
    inputs = [at for at in range(last) if tensors[at][1] is None]
    number = getattr(schema.BuiltinOperator, operator, schema.BuiltinOperator.CUSTOM)
    code = _made(schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=min(number, 127))
    if number == schema.BuiltinOperator.CUSTOM:
        code.customCode = operator
    node = _made(schema.OperatorT, inputs=list(range(last)), outputs=[last])
    graph = _made(
        schema.SubGraphT,
        tensors=[made for made, _ in tensors],
        inputs=inputs,
        outputs=[last],
        operators=[node],
    )
    model = _made(
        schema.ModelT, version=3, operatorCodes=[code], subgraphs=[graph], buffers=buffers
    )
    if reshaped:
        number = schema.BuiltinOperator.RESHAPE
        model.operatorCodes.append(
            _made(schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=number)
        )
        graph.outputs = [last + 2]
        graph.operators.append(
            _made(schema.OperatorT, opcodeIndex=1, inputs=[last, last + 1], outputs=[last + 2])
        )
    if signature:
        *ins, out = (
            _made(schema.TensorMapT, name=name, tensorIndex=at)
            for name, at in zip(signature, [*inputs, last], strict=True)
        )
        model.signatureDefs = [
            _made(schema.SignatureDefT, signatureKey="serving_default", inputs=ins, outputs=[out])
        ]
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), b"TFL3")
    path.write_bytes(builder.Output())
    return path
