"""Random nests of loops and branches give one answer: in NumPy, written out, and captured.

LAZYAD_RANDOM_LOOPS sets how many programs are tried. One in ten of them is compiled too.
"""

import os

import numpy as np
import pytest
from capturing import captured, written_out
from random_loops import RESULT, program_of, source_of

import lazyad as la
from lazyad.replay import limits

COUNT = int(os.environ.get("LAZYAD_RANDOM_LOOPS", 150))


def check(seed, mode):
    program, rng = program_of(seed), np.random.default_rng(seed)
    step = mode(la.value_and_grad(program))
    for p, data in rng.uniform(-1, 1, (1 + (mode is la.jit), 2, 7)):
        with written_out():
            unrolled = la.value_and_grad(program)(p, data)
        with captured() as (regions, obstacles):
            value, grad = step(p, data)
        message = f"seed {seed}:\n{source_of(seed)}"
        assert not obstacles, message
        leaves_at_once = "break" in message or message.count(RESULT) > 1
        assert regions or mode is la.jit or leaves_at_once, message
        np.testing.assert_allclose(
            [value, unrolled[0]], program(p, data), 1e-9, 1e-9, err_msg=message
        )
        np.testing.assert_allclose(grad, unrolled[1], 1e-7, 1e-8, err_msg=message)


@pytest.mark.parametrize("seed", range(COUNT))
def test_regions_that_numpy_runs(seed, monkeypatch):
    monkeypatch.setattr(limits, "LEAST_REGION_CALLS", np.inf)
    check(seed, lambda f: f)


@pytest.mark.parametrize("seed", range(0, COUNT, 10))
def test_compiled_regions(seed):
    check(seed, la.jit)
