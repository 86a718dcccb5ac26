from functools import partial

import pytest

from lodserve_kernels import Tensor, run
from lodserve_kernels.registry import OPERATORS
from lodserve_proto.dtypes import dtype_name
from support.golden import CASES, PLAIN_NAMES, cases_of, load_case
from support.memory import guarded, unaligned, unreadable
from support.planning import declared_example

pytestmark = pytest.mark.usefixtures("every_isa")


def moved(value, move):
    if isinstance(value, list):
        return [moved(item, move) for item in value]
    return Tensor(move(value.data), value.lod)


@pytest.mark.parametrize("name", CASES)
def test_golden_case_passes_wherever_its_inputs_lie(name):
    case = load_case(name)
    for move in (guarded, partial(guarded, at_end=False), unaligned):
        inputs = {slot: moved(value, move) for slot, value in case.inputs.items()}
        case.check(run(case.op, inputs, case.attrs))


@pytest.mark.parametrize(("plain", "op"), PLAIN_NAMES.items())
def test_a_name_works_without_its_version(plain, op):
    case = cases_of(op)[0]
    case.check(run(plain, case.inputs, case.attrs))


@pytest.mark.parametrize("name", OPERATORS)
def test_example_gives_what_the_operator_declares(name):
    signature = OPERATORS[name].signature
    out = run(name, signature.example.inputs, signature.example.attrs)
    required = {slot.name for slot in signature.outputs.values() if not slot.optional}
    assert required <= set(out) <= set(signature.outputs)
    for slot, tensor in out.items():
        declared = signature.outputs[slot]
        assert dtype_name(tensor.data) in declared.dtypes
        assert declared.rank[0] <= tensor.data.ndim <= declared.rank[1]


@pytest.mark.parametrize("name", OPERATORS)
def test_planning_reads_only_the_inputs_that_steer_it(name):
    """The server reuses a plan for new values of the others. Reading one crashes this test."""
    operator = OPERATORS[name]
    arguments = declared_example(operator.signature)
    for slot in operator.signature.inputs.values():
        if arguments[slot.name] is not None and not (
            slot.steers_plan or slot.dtypes == ("string",)
        ):
            arguments[slot.name] = moved(arguments[slot.name], unreadable)
    assert operator.planner(**arguments).outputs
