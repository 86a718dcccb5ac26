"""Calls `detect` with KServe's own clients, in their environment, and prints what each found.

Arguments: the URL of the REST form, the address of the gRPC form, and a photo.
"""

import asyncio
import base64
import json
import sys
from pathlib import Path

import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig


def request(image, **parameters):
    parameters |= {"keep_top_k": 2, "score_threshold": "0.6"}
    return InferRequest("detect", [image], "photo-1", parameters=parameters)


def as_binary(photo):
    image = InferInput("Image", [1], "BYTES")
    image.set_data_from_numpy(np.array([photo], object))
    return image


def summary(response):
    out = {output.name: output.as_numpy() for output in response.outputs}
    labels = [each.decode() if isinstance(each, bytes) else each for each in out["Labels"]]
    found = {"id": response.id, "labels": labels, "lod": out["Out.lod.0"].tolist()}
    return found | {"scores": out["Out"][:, 1].tolist()}


async def main(url, address, photo):
    as_text = InferInput("Image", [1], "BYTES", [base64.b64encode(photo).decode()])
    async with (
        InferenceRESTClient(RESTConfig(protocol="v2")) as rest,
        InferenceGRPCClient(address) as grpc,
    ):
        probes = [
            [
                await client.is_server_live(*where),
                await client.is_server_ready(*where),
                await client.is_model_ready(*where, "detect"),
                await client.is_model_ready(*where, "nothing"),
            ]
            for client, where in ((rest, [url]), (grpc, []))
        ]
        binary = request(as_binary(photo), binary_data_output=True)
        responses = {
            "json": await rest.infer(url, request(as_text), "detect"),
            "binary": await rest.infer(url, binary, "detect"),
            "raw": await grpc.infer(request(as_binary(photo))),
            "contents": await grpc.infer(request(InferInput("Image", [1], "BYTES", [photo]))),
        }
    found = {way: summary(response) for way, response in responses.items()}
    print(json.dumps({"probes": probes, "found": found}))


if __name__ == "__main__":
    asyncio.run(main(sys.argv[1], sys.argv[2], Path(sys.argv[3]).read_bytes()))
