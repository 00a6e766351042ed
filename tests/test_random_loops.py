"""Random nests of loops and branches give one answer: in NumPy, written out, and captured.

LAZYAD_RANDOM_LOOPS sets how many programs are tried. One in ten of them is compiled too.
"""

import os

import numpy as np
from capturing import captured, written_out
from random_loops import RESULT, program_of, source_of

import lazyad as la
from lazyad.replay import limits

COUNT = int(os.environ.get("LAZYAD_RANDOM_LOOPS", 100))
# Known ways of hiding which array a name refers to, or whether code is reached. They are rare.
EXCUSES = "may share its memory", "read before it is assigned"


def obstacles_in(seed, mode):
    """Check one program, and return what kept any of its loops from being captured."""
    program, rng = program_of(seed), np.random.default_rng(seed)
    step, message = mode(la.value_and_grad(program)), f"seed {seed}:\n{source_of(seed)}"
    with captured() as (regions, obstacles):
        for p, data in rng.uniform(-1, 1, (1 + (mode is la.jit), 2, 7)):
            with written_out():
                unrolled = la.value_and_grad(program)(p, data)
            value, grad = step(p, data)
            plain = program(p, data)
            np.testing.assert_allclose([value, unrolled[0]], plain, 1e-9, 1e-9, err_msg=message)
            np.testing.assert_allclose(grad, unrolled[1], 1e-7, 1e-8, err_msg=message)
    may_leave_at_once = "break" in message or message.count(RESULT) > 1
    assert regions or obstacles or may_leave_at_once, message
    return obstacles


def check_all(seeds, mode):
    missed = {seed: found[0] for seed in seeds if (found := obstacles_in(seed, mode))}
    assert all(any(excuse in why for excuse in EXCUSES) for why in missed.values()), missed
    assert len(missed) <= max(1, 0.02 * len(seeds)), missed


def test_regions_that_numpy_runs(monkeypatch):
    monkeypatch.setattr(limits, "LEAST_REGION_CALLS", np.inf)
    check_all(range(COUNT), lambda f: f)


def test_compiled_regions():
    check_all(range(0, COUNT, 10), la.jit)
