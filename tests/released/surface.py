"""What a program can rely on, as facts by name, and what one surface has lost of another."""

import inspect
import json
import operator
import re
import subprocess
import tempfile
from pathlib import Path

import click
from prometheus_client.parser import text_string_to_metric_families

import lodserve
import lodserve_kernels
import lodserve_proto
import lodserve_server
from lodserve_kernels.registry import BY_ANY_NAME
from lodserve_server.cli import main
from support.board import command_on, make_hot_board
from support.server import LODSERVE, Server

# A restriction may loosen or go, but may not appear. Each test takes the old value and the new.
RESTRICTIONS = {
    **dict.fromkeys(["least", "least_rank", "least_lod_levels"], operator.ge),
    **dict.fromkeys(["most", "most_rank", "most_lod_levels"], operator.le),
    "choices": lambda then, now: set(then) <= set(now),
    "needs": lambda then, now: set(then) >= set(now),
}
# These lists may grow. Any other fact must stay as it is.
GROWING = {"bases", "dtypes", "labels", "stages", "variables"}


def losses(released, current):
    """A line for each thing that is gone or narrower."""
    found = []
    for name, before in released.items():
        if name not in current:
            found.append(f"{name} is gone")
            continue
        for fact in before | current[name]:
            then, now = before.get(fact), current[name].get(fact)
            if not _is_kept(fact, then, now):
                found.append(f"{name}: {fact} was {then}, and is {now}")
    return found


def _is_kept(fact, then, now):
    if fact in RESTRICTIONS:
        return now is None or (then is not None and RESTRICTIONS[fact](then, now))
    if fact in GROWING:
        return set(then or ()) <= set(now or ())
    return then is None or then == now


def surface():
    entries = [
        *(entry for package in (lodserve, lodserve_kernels) for entry in exports(package)),
        *commands(main, "lodserve"),
        *_variables(),
        *operators(BY_ANY_NAME),
        *_served(),
    ]
    return as_json(entries)


def as_json(entries):
    """Leaves out the facts that say nothing."""
    stated = {
        name: {fact: value for fact, value in facts.items() if value not in (None, [], ())}
        for name, facts in entries
    }
    return json.loads(json.dumps(stated))


def exports(package):
    for name in package.__all__:
        yield from _python(f"python {package.__name__}.{name}", getattr(package, name))


def _python(name, value):
    if inspect.isclass(value):
        yield name, {"bases": [b.__name__ for b in value.__mro__[1:-1] if _is_public(b)]}
        for member in _members(value):
            found = getattr(value, member, None)
            if member in ("code", "reason"):
                yield f"{name}.{member}", {"value": found}
            else:
                yield from _python(f"{name}.{member}", found)
    elif inspect.isfunction(value) or inspect.ismethod(value):
        yield from _function(name, value)
    else:
        yield name, {}


def _is_public(base):
    return base.__module__ == "builtins" or base.__name__ in lodserve.__all__


def _members(cls):
    """The public names that our own classes give it, and the special methods that callers use."""
    special = r"__(init|a?enter|a?exit|a?iter|array|call|getitem|len)__"
    ours = [base for base in cls.__mro__ if base.__module__ != "builtins"]
    names = {name for base in ours for name in (*vars(base), *inspect.get_annotations(base))}
    return sorted(name for name in names if name[0] != "_" or re.fullmatch(special, name))


def _function(name, function):
    arguments = [a for a in inspect.signature(function).parameters.values() if a.name != "self"]
    named = [a for a in arguments if a.kind not in (a.VAR_POSITIONAL, a.VAR_KEYWORD)]
    needs = [a.name for a in named if a.default is a.empty]
    is_async = inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function)
    yield name, {"async": is_async, "needs": needs}
    for position, a in enumerate(arguments):
        label = {a.VAR_POSITIONAL: "*", a.VAR_KEYWORD: "**"}.get(a.kind, a.name)
        by_position = a.kind in (a.POSITIONAL_ONLY, a.POSITIONAL_OR_KEYWORD)
        by_keyword = a.kind in (a.KEYWORD_ONLY, a.POSITIONAL_OR_KEYWORD)
        facts = {"position": position if by_position else None, "keyword": by_keyword or None}
        yield f"{name}({label})", facts


def commands(command, name):
    context = click.Context(command, **command.context_settings)
    options = [p for p in command.params if isinstance(p, click.Option)]
    arguments = [p for p in command.params if isinstance(p, click.Argument)]
    needs = [p.opts[0] for p in options if p.required]
    needs += [f"argument {n}" for n, p in enumerate(arguments) if p.required]
    yield f"command {name}", {"needs": needs}
    for n, argument in enumerate(arguments):
        yield f"command {name} argument {n}", {"repeats": argument.nargs < 0 or None}
    for option in options:
        variables = option.envvar or []
        facts = {
            "switch": option.is_flag,
            "repeats": option.multiple or None,
            "variables": [variables] if isinstance(variables, str) else list(variables),
            "least": getattr(option.type, "min", None),
            "most": getattr(option.type, "max", None),
            "choices": getattr(option.type, "choices", None),
        }
        for flag in (*option.opts, *option.secondary_opts):
            yield f"command {name} {flag}", facts
    if isinstance(command, click.Group):
        for each in command.list_commands(context):
            yield from commands(command.get_command(context, each), f"{name} {each}")


def _variables():
    """The environment variables that belong to no flag, which the source names in full."""
    names = set()
    for package in (lodserve, lodserve_kernels, lodserve_proto, lodserve_server):
        for path in Path(package.__file__).parent.rglob("*.py"):
            names.update(re.findall(r'"((?:LODSERVE|NOTIFY|WATCHDOG)_[A-Z_]+)"', path.read_text()))
    flags = {v for _, facts in commands(main, "") for v in facts.get("variables", ())}
    for name in sorted(names | flags):
        yield f"variable {name}", {}


def operators(by_name):
    for alias, found in sorted(by_name.items()):
        signature, name = found.signature, f"operator {alias}"
        if alias != signature.name:
            yield name, {"means": signature.name}
            continue
        yield name, {"needs": signature.required}
        for slot in signature.inputs.values():
            facts = {"dtypes": slot.dtypes, "list": slot.is_list or None}
            for span in ("rank", "lod_levels"):
                facts[f"least_{span}"], facts[f"most_{span}"] = getattr(slot, span)
            yield f"{name} input {slot.name}", facts
        for slot in signature.outputs.values():
            facts = {"dtypes": slot.dtypes, "always": not slot.optional or None}
            yield f"{name} output {slot.name}", facts
        for attr in signature.attrs.values():
            facts = {"type": attr.type_name, "default": attr.default, "choices": attr.choices}
            yield f"{name} attr {attr.name}", facts | {"least": attr.minimum, "most": attr.maximum}


def _served():
    """What takes a server to see: timings, the keys of `bench --json`, and a board's metrics."""
    with tempfile.TemporaryDirectory() as folder:
        make_hot_board(root := Path(folder))
        (root / "pipelines/soft").mkdir(parents=True)
        (root / "pipelines/soft/pipeline.toml").write_text(
            'format = 1\ninputs.X = "float32"\n'
            'steps.soft = { op = "softmax", X = "X" }\noutputs.Out = "soft"'
        )
        with Server("--pipelines", root / "pipelines", command=command_on(root)) as server:
            with lodserve.Client(server.address) as client:
                timings = client.run("soft", {"X": [1.0]}).timings
            for position, field in enumerate(timings._fields):
                yield f"python lodserve.Result.timings.{field}", {"position": position}
            yield from _bench("kernels")
            yield from _bench("server", "--address", server.address)
            yield from metrics(server.scrape())


def metrics(text):
    for family in text_string_to_metric_families(text):
        labels = sorted({label for sample in family.samples for label in sample.labels})
        stages = sorted({s.labels["stage"] for s in family.samples if "stage" in s.labels})
        yield f"metric {family.name}", {"type": family.type, "labels": labels, "stages": stages}


def _bench(mode, *flags):
    command = [*LODSERVE, "bench", "softmax", "X=[1,2]", "--duration", "0.05", "--json", *flags]
    report = json.loads(subprocess.check_output(command))
    yield f"bench {mode}", {"format": report["lodserve_bench_format"]}
    for path in sorted(set(_key_paths(report))):
        yield f"bench {mode} {path}", {}


def _key_paths(value):
    if isinstance(value, list):
        for item in value:
            yield from _key_paths(item)
    elif isinstance(value, dict):
        for key, item in value.items():
            yield key
            yield from (f"{key}.{path}" for path in _key_paths(item))
