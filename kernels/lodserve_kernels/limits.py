"""What one request may cost, and the checks that need only its inputs."""

from dataclasses import dataclass
from functools import cached_property

from lodserve_kernels.signature import Signature, Slot
from lodserve_proto.dtypes import NUMPY_DTYPES, dtype_name
from lodserve_proto.errors import TooLargeError
from lodserve_proto.tensor import Tensor, Tensors
from lodserve_proto.wording import byte_size, plain

UNLIMITED = 1 << 60


@dataclass(frozen=True, eq=False)
class Limits:
    """Each is the server's flag of that name. The defaults are for calls in process."""

    max_message_size: int = UNLIMITED
    max_header_size: int = UNLIMITED
    max_tensors: int = UNLIMITED
    max_rank: int = UNLIMITED
    max_lod_depth: int = UNLIMITED
    max_values: int = UNLIMITED
    max_strings: int = UNLIMITED
    max_output_size: int = 1 << 30
    max_work: int = UNLIMITED
    on_server: bool = False

    @cached_property
    def fingerprint(self) -> str:
        """Equal for equal limits, and quick to hash."""
        return repr(self)

    def refusal(self, limit: str, problem: str) -> TooLargeError:
        """`problem` says what passed the field `limit`, as in "X has rank 9"."""
        value = getattr(self, limit)
        amount = byte_size(value) if limit.endswith("_size") else value
        return TooLargeError(f"{problem}, more than --{limit.replace('_', '-')} allows ({amount})")

    def output_limit(self) -> str:
        flag = " (--max-output-size)" if self.on_server else ""
        return f"the output limit of {byte_size(self.max_output_size)}{flag}"

    def check_inputs(self, signature: Signature, inputs: Tensors) -> int:
        """To be called before planning. Returns the number of elements in the inputs."""
        count = elements = 0
        for name, given in inputs.items():
            for tensor in given if isinstance(given, list) else (given,):
                data = tensor.data
                count += 1
                elements += data.size
                if data.ndim > self.max_rank:
                    raise self.refusal("max_rank", f"{plain(name)} has rank {data.ndim}")
                if len(tensor.lod) > self.max_lod_depth:
                    problem = f"{plain(name)} has {len(tensor.lod)} LoD levels"
                    raise self.refusal("max_lod_depth", problem)
        if count > self.max_tensors:
            raise self.refusal("max_tensors", f"there are {count} input tensors")
        if elements > self.max_values or 8 * elements > self.max_output_size:
            self._check_large_inputs(signature, inputs)
        return elements

    def _check_large_inputs(self, signature: Signature, inputs: Tensors) -> None:
        """Planning converts dtypes, and makes arrays of its own from the inputs that steer it."""
        values = converted = 0
        for name, slot in signature.inputs.items():
            given = inputs.get(name, [])
            tensors = given if isinstance(given, list) else [given]
            values += slot.steers_plan * sum(tensor.data.size for tensor in tensors)
            if values > self.max_values:
                problem = f"{name} brings the lengths, indices and boxes to {values} values"
                raise self.refusal("max_values", problem)
            converted += sum(_converted_bytes(slot, tensor) for tensor in tensors)
            if converted > self.max_output_size:
                raise TooLargeError(
                    f"converting {name} to {' or '.join(slot.dtypes)} takes "
                    f"{byte_size(converted)}, past {self.output_limit()}"
                )


IN_PROCESS = Limits()


def _converted_bytes(slot: Slot, tensor: Tensor) -> int:
    if dtype_name(tensor.data) in slot.dtypes:
        return 0
    dtype = slot.conversion_of(tensor.data)
    return tensor.data.size * NUMPY_DTYPES[dtype].itemsize if dtype else 0
