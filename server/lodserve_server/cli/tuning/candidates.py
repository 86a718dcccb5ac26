"""The ways in which this box could run one model step."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from importlib.util import find_spec
from pathlib import Path
from typing import NamedTuple

from lodserve_server.cli.tuning.agreement import Agreement
from lodserve_server.cli.tuning.conversions import DYNAMIC, MENDED, NCNN, STATIC, find_pnnx
from lodserve_server.cli.tuning.step_keys import Keys
from lodserve_server.cli.tuning.trial import Shapes
from lodserve_server.runtimes.registry import BUILT_IN, default_runtime, runtime_named

# The runtimes that gain from each conversion. OpenVINO runs a dynamic int8 file slowly.
_RUNTIMES_FOR = {
    MENDED: ["onnxruntime"],
    STATIC: ["onnxruntime", "openvino"],
    DYNAMIC: ["onnxruntime"],
}


class Runtime(NamedTuple):
    suffixes: tuple[str, ...]
    precisions: tuple[str, ...]
    keys: tuple[str, ...]


@dataclass(eq=False)
class Candidate:
    """A setting of one step, and what its trial showed."""

    title: str
    keys: Keys
    conversion: str | None = None
    files: list[Path] = field(default_factory=list)  # What the conversion made.
    error: str | None = None
    seconds: float = 0.0
    rounds: list[float] = field(default_factory=list)  # A finalist's time in each round.
    resident_bytes: int = 0
    agreements: list[Agreement] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    @property
    def passes(self) -> bool:
        return not self.error and all(each.passes for each in self.agreements)


def read_runtime(name: str) -> Runtime:
    runtime = runtime_named(name)
    return Runtime(tuple(runtime.suffixes), tuple(runtime.precisions), tuple(runtime.keys))


def is_installed(name: str) -> bool:
    return name not in BUILT_IN or find_spec(BUILT_IN[name].library) is not None


def default_setting(given: Keys, runtimes: Mapping[str, Runtime]) -> Keys:
    """The model in float32 on its default runtime, unless the step needs the one that it names."""
    keys = {key: given[key] for key in ("model", "shapes", "outputs") if given.get(key)}
    usual = default_runtime(Path(keys["model"]))
    can_run = usual in runtimes and is_installed(usual) and _takes(runtimes[usual], keys)
    return keys | {"runtime": usual if can_run else given.get("runtime", usual)}


def _takes(runtime: Runtime, keys: Keys) -> bool:
    return all(key in runtime.keys for key in ("shapes", "outputs") if key in keys)


def candidates_for(
    default: Keys,
    runtimes: Mapping[str, Runtime],
    conversions: Sequence[str],
    shapes: Shapes,
    note: Callable[[str], None],
) -> Iterator[Candidate]:
    """The default is among them. `note` is told what would allow more."""

    def usable(name: str) -> bool:
        if name in runtimes and not is_installed(name):
            note(
                f"{name} is not installed: install lodserve with its extra [{BUILT_IN[name].extra}]"
            )
        return name in runtimes and is_installed(name) and _takes(runtimes[name], default)

    def variants(name: str, precision: str, conversion: str | None) -> Iterator[Candidate]:
        keys = (
            default
            | {"runtime": name}
            | ({"precision": precision} if precision != "float32" else {})
        )
        title = f"{name} {precision}" + ", mended file" * (conversion == MENDED)
        if conversion in (STATIC, DYNAMIC):
            title = f"{name} {conversion.replace('-', ' ')}"
        if conversion == NCNN:  # Its files give neither the shapes nor the order of the outputs.
            keys |= {"shapes": shapes.certain, "outputs": shapes.outputs}
        yield Candidate(title, keys, conversion)
        if (
            conversion != NCNN
            and "shapes" in runtimes[name].keys
            and shapes.certain != shapes.declared
        ):
            fixed = {port: shape for port, shape in shapes.certain.items() if shape}
            yield Candidate(f"{title}, fixed shapes", keys | {"shapes": fixed}, conversion)

    suffix = Path(default["model"]).suffix.lower()
    for name, runtime in runtimes.items():
        if (suffix in runtime.suffixes or name == default["runtime"]) and usable(name):
            for precision in runtime.precisions:
                yield from variants(name, precision, None)
    for conversion in conversions:
        for name in filter(usable, _RUNTIMES_FOR.get(conversion, [])):
            yield from variants(name, "float32", conversion)
    if NCNN not in conversions:
        return
    if not all(shape[:1] == [1] and -1 not in shape for shape in shapes.certain.values()):
        note(f"ncnn was not tried on {default['model']}: it needs inputs of one constant shape")
    elif (is_usable := usable("ncnn")) and find_pnnx():
        for precision in runtimes["ncnn"].precisions:
            yield from variants("ncnn", precision, NCNN)
    elif not find_pnnx() and (is_usable or not is_installed("ncnn")):
        note("ncnn, often the fastest on ARM, needs its converter: pip install --no-deps pnnx")
