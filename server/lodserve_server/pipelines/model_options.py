"""Reads the keys of a model step that say how its runtime is to run it."""

from lodserve_proto.errors import InvalidArgumentError
from lodserve_proto.wording import shown
from lodserve_server.pipelines.table import Table
from lodserve_server.runtimes.model import ModelOptions

RUNTIME_KEYS = ["runtime", "precision", "providers", "shapes", "outputs"]


def read_options(table: Table, threads: int, concurrency: int) -> ModelOptions:
    precision = table.get("precision", "float32")
    return ModelOptions(
        threads, concurrency, precision, _providers(table), _shapes(table), _outputs(table)
    )


def _providers(table: Table) -> dict[str, dict[str, str]]:
    providers = {}
    for entry in table.find("providers", list) or []:
        options = dict(entry) if isinstance(entry, dict) else {"name": entry}
        name = options.pop("name", None)
        if not isinstance(name, str) or any(isinstance(v, dict | list) for v in options.values()):
            raise InvalidArgumentError(
                f"providers holds {shown(entry)}, but each must be a name in quotes, or a table "
                'with its options, such as { name = "CUDAExecutionProvider", device_id = 0 }'
            )
        if name in providers:
            raise InvalidArgumentError(f"providers lists {name} twice")
        providers[name] = {key: str(value) for key, value in options.items()}
    return providers


def _shapes(table: Table) -> dict[str, tuple[int, ...]]:
    shapes = table.find("shapes", dict) or {}
    for name, shape in shapes.items():
        if isinstance(shape, dict):
            dotted = f"{name}.{next(iter(shape), '')}"
            raise InvalidArgumentError(f'shapes: put a name with a dot in quotes, as "{dotted}"')
        if not isinstance(shape, list) or not all(
            type(size) is int and (size > 0 or size == -1) for size in shape
        ):
            raise InvalidArgumentError(
                f"shapes: {name} = {shown(shape)}, but must be a list of sizes, with -1 for any"
            )
    return {name: tuple(shape) for name, shape in shapes.items()}


def _outputs(table: Table) -> tuple[str, ...]:
    names = table.find("outputs", list) or []
    if not all(isinstance(name, str) for name in names) or len(set(names)) < len(names):
        raise InvalidArgumentError(f"outputs = {shown(names)}, but must list names, once each")
    return tuple(names)
