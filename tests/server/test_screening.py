import pytest

from lodserve_kernels.limits import Limits
from lodserve_proto.v1.inference_pb2 import RunRequest
from lodserve_server.services.screening import field_mask, peek


@pytest.mark.parametrize("stray", [b"\x08\x01", b"\x09" + bytes(8), b"\x0d" + bytes(4)])
def test_peek_skips_a_field_of_the_wrong_wire_type_as_protobuf_does(stray):
    message = RunRequest(target="softmax").SerializeToString() + stray
    picked = peek(RunRequest, message, field_mask(RunRequest, "target"), Limits())
    assert picked.target == RunRequest.FromString(message).target == "softmax"
