"""Nothing that a release offered is gone or narrower. Never edit a release's folder to pass."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import click
import pytest

from lodserve_kernels.signature import Attr, Signature, Slot
from released.surface import as_json, commands, exports, losses, metrics, operators, surface


def test_every_release_is_kept():
    records = sorted(Path(__file__).parent.glob("*/surface.json"))
    assert records
    current = surface()
    for record in records:
        found = losses(json.loads(record.read_text()), current)
        assert not found, "\n".join([f"Since {record.parent.name}:", *found])


def function(run):
    return as_json(exports(SimpleNamespace(__name__="p", __all__=["run"], run=run)))


def fields(*names):
    return function(type("Result", (), {"__annotations__": dict.fromkeys(names, int)}))


def flag(*names, **details):
    details = {"envvar": "N", "type": click.IntRange(1, 8)} | details
    return as_json(commands(click.Command("c", params=[click.Option(names, **details)]), "c"))


X, K = Slot("X", "", ("float32", "int32"), rank=(1, 4)), Attr("k", int, "", 1, minimum=0)


def operator(inputs=(X,), attrs=(K,), names=("top", "top_v2")):
    signature = Signature("top_v2", "", inputs=inputs, outputs=[], attrs=attrs)
    return as_json(operators(dict.fromkeys(names, SimpleNamespace(signature=signature))))


def metric(name="depth", labels='a="1"'):
    return as_json(metrics(f"# TYPE {name} gauge\n{name}{{{labels}}} 1\n"))


RELEASED = function(lambda a, b=1, *, c=2: 0)


@pytest.mark.parametrize(
    ("then", "now", "loss"),
    [
        (RELEASED, function(lambda a, b=1: 0), "run(c) is gone"),
        (RELEASED, function(lambda a, b, *, c=2: 0), "needs was ['a'], and is ['a', 'b']"),
        (RELEASED, function(lambda a, b=1, *, c=2, d: 0), "needs was ['a'], and is ['a', 'd']"),
        (RELEASED, function(lambda a, c=2, b=1: 0), "(b): position was 1, and is 2"),
        (RELEASED, function(lambda a, *, b=1, c=2: 0), "(b): position was 1, and is None"),
        (RELEASED, function(lambda a, /, b=1, *, c=2: 0), "(a): keyword was True"),
        (fields("index", "error"), fields("index"), "run.error is gone"),
        (flag("--n", "-n"), flag("--n"), "c -n is gone"),
        (flag("--n"), flag("--n", envvar="M"), "variables was ['N']"),
        (flag("--n"), flag("--n", type=click.IntRange(1, 7)), "most was 8, and is 7"),
        (flag("--n"), flag("--n", required=True), "needs was None"),
        (operator(), operator(names=["top_v2"]), "operator top is gone"),
        (operator(), operator(inputs=[]), "input X is gone"),
        (operator(), operator(inputs=[replace(X, dtypes=("int32",))]), "dtypes was"),
        (operator(), operator(inputs=[replace(X, rank=(2, 4))]), "least_rank was 1"),
        (operator(), operator(attrs=[replace(K, default=2)]), "default was 1, and is 2"),
        (operator(), operator(attrs=[replace(K, choices=(1, 2))]), "choices was None"),
        (metric(), metric(name="length"), "metric depth is gone"),
        (metric(), metric(labels='b="1"'), "labels was ['a']"),
    ],
)
def test_a_loss_is_found(then, now, loss):
    (found,) = losses(then, now)
    assert loss in found


@pytest.mark.parametrize(
    ("then", "now"),
    [
        (RELEASED, function(lambda a=0, b=1, c=2, *, d=3: 0)),
        (fields("index"), fields("index", "error")),
        (flag("--n"), flag("--n", "-n", envvar=["N", "M"], type=int)),
        (operator(), operator([X, Slot("Y", "", optional=True)], [replace(K, minimum=None)])),
        (metric(), metric(labels='a="1",b="2"')),
    ],
)
def test_an_addition_is_no_loss(then, now):
    assert then != now
    assert not losses(then, now)
