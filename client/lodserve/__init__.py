"""The lodserve client.

from lodserve import Client, Tensor

with Client("localhost:8001") as client:
    out = client.run("sequence_softmax", {"X": Tensor([1, 2, 3, 1, 1], lod=[[0, 3, 5]])})
    out["Out"].sequences()
"""

from lodserve._async_client import AsyncClient
from lodserve._client import Client
from lodserve._credentials import TLS
from lodserve._frames import FrameResult
from lodserve._messages import Result
from lodserve_proto.detections import Detections
from lodserve_proto.errors import (
    CancelledError,
    DeadlineExceededError,
    InternalError,
    InvalidArgumentError,
    LodserveError,
    NotFoundError,
    OverloadedError,
    TooLargeError,
    UnauthenticatedError,
    UnavailableError,
)
from lodserve_proto.tensor import Tensor

__all__ = [
    "TLS",
    "AsyncClient",
    "CancelledError",
    "Client",
    "DeadlineExceededError",
    "Detections",
    "FrameResult",
    "InternalError",
    "InvalidArgumentError",
    "LodserveError",
    "NotFoundError",
    "OverloadedError",
    "Result",
    "Tensor",
    "TooLargeError",
    "UnauthenticatedError",
    "UnavailableError",
]
