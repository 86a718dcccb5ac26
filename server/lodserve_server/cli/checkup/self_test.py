"""Runs every operator on every instruction set that this CPU has."""

from dataclasses import dataclass

from lodserve_kernels import isa, run
from lodserve_kernels.registry import OPERATORS
from lodserve_server.cli.checkup import cases
from lodserve_server.cli.checkup.cases import Case, Results


@dataclass(frozen=True, slots=True)
class SelfTest:
    operators: list[str]
    isas: list[str]
    checks: int
    failures: list[str]


def self_test() -> SelfTest:
    """Compares with the known answer, or else with what the portable kernel gave."""
    checks = [*_examples(), *(("known answer", case) for case in _known_answers())]
    isas = isa.supported()[::-1]  # The portable one first.
    failures = []
    # Kept to the end: a recycled buffer would hand a right answer to a kernel that writes nothing.
    results: dict[tuple[str, int], Results] = {}
    before = isa.current()
    try:
        for name in isas:
            for number, (kind, case) in enumerate(checks):
                try:
                    isa.select(name)
                    actual = results[name, number] = run(case.target, case.inputs, case.attrs)
                    expected = case.answer or results.get((isas[0], number), actual)
                    problem = cases.difference(actual, expected)
                except Exception as error:
                    problem = str(error) or repr(error)
                if problem:
                    failures.append(f"{case.target} on {name}, {kind}: {problem}")
    finally:
        isa.select(before)
    return SelfTest(list(OPERATORS), isas, len(isas) * len(checks), failures)


def _examples() -> list[tuple[str, Case]]:
    examples = {name: operator.signature.example for name, operator in OPERATORS.items()}
    return [
        ("example", Case(name, example.inputs, example.attrs))
        for name, example in examples.items()
        if example
    ]


def _known_answers() -> list[Case]:
    """Long enough to fill the widest vectors several times, and odd, so as to leave a tail."""
    return [
        cases.softmax(3, 1031),
        cases.softmax(67, 37),
        cases.softmax(131, 5),
        cases.softmax(2, 7, 149, axis=1),
        cases.sequence_softmax(101, 70),
        cases.centre_crop([3, 41, 203], [2, 29, 131]),
        cases.box_pairs(67),
    ]
