"""Every operator, on seeded bad requests. `make fuzz` draws them by coverage instead."""

import random

import pytest
from hypothesis import settings

from lodserve_kernels.registry import OPERATORS
from support.any_request import is_answered, small_cases, spoiled

REQUESTS = 3 * settings().max_examples


@pytest.mark.timeout(120 + REQUESTS // 20, method="thread")  # No signal interrupts a kernel.
@pytest.mark.parametrize("name", OPERATORS)
def test_a_request_is_refused_or_soundly_answered(name):
    operator = OPERATORS[name]
    cases = small_cases(operator)
    answered = 0
    for seed in range(REQUESTS):
        rng = random.Random(f"{name} {seed}")
        request = spoiled(rng, operator, rng.choice(cases), rng.randint(1, 4))
        try:
            answered += is_answered(operator, request)
        except Exception as error:
            error.add_note(f"seed {seed}: {request}")
            raise
    assert answered >= REQUESTS // 20, "too few requests reach the kernel"
