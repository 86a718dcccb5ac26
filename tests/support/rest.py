"""The bodies and headers of inference calls in the Open Inference Protocol's REST form."""

import json

from lodserve_proto import payload
from lodserve_proto.dtypes import dtype_name
from lodserve_proto.tensor import as_tensors
from lodserve_server.transports.oip.conventions import DATATYPES
from support.oip import flattened

JSON_LENGTH = "Inference-Header-Content-Length"


def json_request(inputs, attrs):
    tensors = [entry | {"data": data.ravel().tolist()} for entry, data in _entries(inputs)]
    document = {"parameters": attrs, "inputs": tensors}
    return json.dumps(document).encode(), {"Content-Type": "application/json"}


def binary_request(inputs, attrs):
    """Its outputs are binary too."""
    tensors, pieces = [], []
    for entry, data in _entries(inputs):
        pieces.append(payload.pack_text(data) if data.dtype == object else data.tobytes())
        tensors.append(entry | {"parameters": {"binary_data_size": len(pieces[-1])}})
    document = {"parameters": attrs | {"binary_data_output": True}, "inputs": tensors}
    text = json.dumps(document).encode()
    return b"".join([text, *pieces]), {JSON_LENGTH: str(len(text))}


def binary_outputs(reply):
    """The shape and the bytes of each output."""
    outputs = json.JSONDecoder().raw_decode(reply.decode("latin-1"))[0]["outputs"]
    found, end = {}, len(reply)
    for output in reversed(outputs):
        start = end - output["parameters"]["binary_data_size"]
        found[output["name"]], end = (output["shape"], reply[start:end]), start
    return found


def _entries(inputs):
    for name, data in flattened(as_tensors(inputs)).items():
        yield {"name": name, "datatype": DATATYPES[dtype_name(data)], "shape": data.shape}, data
