"""Small pipelines and ONNX models, written on the spot."""

import textwrap

import numpy as np
from onnx import helper, numpy_helper

from lodserve_kernels.limits import Limits
from lodserve_proto.attributes import as_attributes
from lodserve_proto.tensor import as_tensors
from lodserve_server.pipelines.dry_run import dry_run
from lodserve_server.pipelines.loading import load_pipeline
from lodserve_server.pipelines.scope import Resources

RESOURCES = Resources(
    fast_cpus=(), pin=False, limits=Limits(max_output_size=1 << 28), max_image_pixels=50_000_000
)


def write_pipeline(folder, text, **files):
    """`model_onnx=...` also writes model.onnx."""
    folder.mkdir(parents=True, exist_ok=True)
    for name, content in files.items():
        raw = content if isinstance(content, bytes) else textwrap.dedent(content).encode()
        (folder / ".".join(name.rsplit("_", 1))).write_bytes(raw)
    (folder / "pipeline.toml").write_text("format = 1\n" + textwrap.dedent(text), "utf-8")
    return folder


def load(folder, resources=RESOURCES):
    """A function that calls the pipeline in this process, as `Client.run` would."""
    pipeline = load_pipeline(folder, resources)
    dry_run(pipeline)
    return lambda inputs, attrs=None: pipeline.plan(
        as_tensors(inputs), as_attributes(attrs)
    ).run_here()


def onnx_model(nodes, inputs, outputs, **constants):
    """A node is (type, inputs, output, attributes). Ports map names to (dtype, shape)."""

    def ports(specs):
        return [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(np.dtype(t)), shape)
            for name, (t, shape) in specs.items()
        ]

    graph = helper.make_graph(
        [helper.make_node(kind, reads, [result], **attrs) for kind, reads, result, attrs in nodes],
        "test",
        ports(inputs),
        ports(outputs),
        [numpy_helper.from_array(np.asarray(value), name) for name, value in constants.items()],
    )
    opsets = [helper.make_opsetid("", 18)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9).SerializeToString()


def scaling_model(factor, batch="N"):
    """y = factor * x, on rows of two."""
    port = ("float32", [batch, 2])
    return onnx_model(
        [("Mul", ["x", "k"], "y", {})], {"x": port}, {"y": port}, k=np.float32(factor)
    )


def many_products(count):
    """A model that is slow on a large square matrix."""
    nodes = [("MatMul", [f"x{i}", "x0"], f"x{i + 1}", {}) for i in range(count)]
    port = ("float32", ["N", "M"])
    return onnx_model(nodes, {"x0": port}, {f"x{count}": port})


# Leaves NUMBER.started in the pipelines folder, and waits there for NUMBER.go. Zero passes.
_GATE = """
import pathlib, time

def wait(x):
    if number := int(x.data.flat[0]):
        root = pathlib.Path(__file__).parents[1]
        (root / f"{number}.started").touch()
        while not (root / f"{number}.go").exists():
            time.sleep(0.005)
    return x
"""


def write_gate(root):
    """The pipeline `gate`, whose calls hold a worker until the test lets them go."""
    text = """
        inputs.X = "float32"
        steps.wait = { python = "gate.py:wait", inputs.x = "X" }
        outputs.Out = "wait"
    """
    write_pipeline(root / "gate", text, gate_py=_GATE)
