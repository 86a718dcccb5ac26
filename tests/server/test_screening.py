import pytest

from lodserve_kernels.limits import Limits
from lodserve_proto.v1.inference_pb2 import RunRequest
from lodserve_server.transports.grpc.screening import field_mask, peek, screen


@pytest.mark.parametrize("stray", [b"\x08\x01", b"\x09" + bytes(8), b"\x0d" + bytes(4)])
def test_peek_skips_a_field_of_the_wrong_wire_type_as_protobuf_does(stray):
    message = RunRequest(target="softmax").SerializeToString() + stray
    picked = peek(RunRequest, message, field_mask(RunRequest, "target"), Limits())
    assert picked.target == RunRequest.FromString(message).target == "softmax"


def test_the_field_counter_does_not_take_the_fields_of_an_unknown_group_for_ours():
    group = b"\x73" + b"\x12\x01\x31" + b"\x74"  # Its field 2 would be a truncated tensor.
    assert not RunRequest.FromString(group).inputs
    screen(RunRequest, group, Limits())
