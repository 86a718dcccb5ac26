"""The plan cache serves decoded requests and the steps of pipelines."""

import numpy as np
import pytest

from lodserve._messages import encode_request
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.oip import oip_pb2
from lodserve_proto.tensor import Tensor
from lodserve_server.calls.catalog import Catalog
from lodserve_server.calls.preparation import Preparation
from lodserve_server.calls.regions import RegionAccess, Regions
from lodserve_server.settings import Settings
from lodserve_server.transports.grpc.oip.infer_exchange import InferExchange
from lodserve_server.transports.grpc.v1.run_exchange import RunExchange
from support.detect import PHOTOS, install_detect
from support.golden import assert_same
from support.pipelines import load
from support.planning import count_plans

SETTINGS = Settings()
SHARED = RegionAccess(Regions(SETTINGS), "")


def run_exchange(name, inputs, attrs):
    tensors = {slot: Tensor(data) for slot, data in inputs.items()}
    return RunExchange(encode_request(name, tensors, attrs, None), SETTINGS.limits, SHARED)


def infer_exchange(name, inputs, attrs):
    parameters = {key: {"string_param": str(value)} for key, value in attrs.items()}
    request = oip_pb2.ModelInferRequest(model_name=name, parameters=parameters)
    for slot, data in inputs.items():
        request.inputs.add(name=slot, datatype="FP32", shape=data.shape)
        request.raw_input_contents.append(data.tobytes())
    return InferExchange(request.SerializeToString(), Catalog(), SETTINGS.limits, SHARED)


@pytest.mark.parametrize("exchange", [run_exchange, infer_exchange])
@pytest.mark.parametrize("name", ["softmax", "matrix_nms", "multiclass_nms3"])
def test_requests_of_one_shape_are_planned_twice(name, exchange, monkeypatch):
    planned = count_plans(monkeypatch)
    example = OPERATORS[name].signature.example
    for turn in range(20):
        inputs = {slot: np.float32(data) + turn for slot, data in example.inputs.items()}
        call = Preparation(
            Catalog().find(name), exchange(name, inputs, example.attrs), SETTINGS.limits
        )
        np.testing.assert_array_equal(call.plan.args[0], next(iter(inputs.values())))
    assert planned == {name: 2}


def test_cameras_that_take_turns_plan_no_step_again(tmp_path, workloads, monkeypatch):
    detect = load(install_detect(tmp_path, workloads))
    planned = count_plans(monkeypatch)
    frames = [{"Image": (workloads / name).read_bytes()} for name in PHOTOS]
    first = [detect(frame)["Out"] for frame in frames]
    assert len({len(boxes.data) for boxes in first}) > 1
    steps = {"prepare_image", "decode_grid_boxes", "matrix_nms", "map_boxes", "filter_detections"}
    assert planned.keys() == steps
    for frame in frames:
        detect(frame)
    planned.clear()
    for frame, boxes in zip(frames, first, strict=True):
        assert_same(detect(frame)["Out"], boxes)
    assert not planned
