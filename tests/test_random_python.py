"""Random Python gives the same under value_and_grad and repeated jit calls as in a plain call.

LAZYAD_PROGRAMS is the number of programs to try, or a range of seeds such as 100:200.
"""

import linecache
import os
import sys
import types
import warnings

import numpy as np
import pytest
from helpers import is_compiled
from numpy.testing import assert_allclose
from random_python import PRELUDE, program

import lazyad as la

SEEDS = range(*map(int, os.environ.get("LAZYAD_PROGRAMS", "40").split(":")))
CHUNK = 20
PRELUDE_FILE = "<random prelude>"


def compiled(text, file):
    linecache.cache[file] = len(text), None, text.splitlines(keepends=True), file
    return compile(text, file, "exec")


PRELUDE_CODE = compiled(PRELUDE, PRELUDE_FILE)


def load(seed):
    module = sys.modules["random_program"] = types.ModuleType("random_program")
    module.__file__ = __file__
    exec(PRELUDE_CODE, vars(module))
    exec(compiled(program(seed), "<random program>"), vars(module))
    return module


def slope(f, x, k, direction):
    """Return the derivative along a direction, or None if there is a kink or a jump nearby."""
    values = [f(x + h * direction[:3], float(k + h * direction[3])) for h in (-1e-6, 0, 1e-6)]
    left, right = np.diff(values) / 1e-6
    return (left + right) / 2 if abs(left - right) < 1e-4 * (1 + abs(left)) else None


def check(seed):
    """Tell whether compiled code has given all of jit's results."""
    module, rng = load(seed), np.random.default_rng(seed)
    eager = la.value_and_grad(module.f, (0, 1))
    jitted = la.jit(eager if seed % 2 else module.f)
    x, k = rng.uniform(-1, 1, 3), float(rng.uniform(0, 1))
    # One change at a time, since a new trace for one would hide that another went unnoticed.
    for step in "same", "nearby", *map(int, rng.integers(77, size=4)), "elsewhere":
        if type(step) is int:
            module.change(step)
        elif step != "same":
            size = 1e-3 if step == "nearby" else 0.5
            x, k = x + rng.normal(0, size, 3), k + float(rng.normal(0, size))
        direction, before = rng.normal(size=4), module.DATA.copy()
        expected, along = module.f(x.copy(), k), slope(module.f, x, k, direction)
        for run in [jitted] if type(step) is int else [eager, jitted]:
            result = run(x.copy(), k)
            value, grads = result if type(result) is tuple else (result, None)
            assert_allclose(value, expected, 1e-9, 1e-11, err_msg=str(step))
            if grads is not None and along is not None:
                assert_allclose(np.hstack(grads) @ direction, along, 1e-4, 1e-5, err_msg=str(step))
        assert module.DATA.tolist() == before.tolist()
    return is_compiled(jitted)


@pytest.mark.parametrize("first", SEEDS[::CHUNK])
def test_random_python(first):
    failures, native = [], 0
    for seed in (seeds := range(first, min(first + CHUNK, SEEDS.stop))):
        try:
            with warnings.catch_warnings(action="ignore", category=la.UncompiledWarning):
                native += check(seed)
        except Exception as error:
            failures.append((seed, error))
    if failures:
        seed, error = failures[0]
        error.add_note(f"seeds {[seed for seed, _ in failures]} fail. The first:\n{program(seed)}")
        raise error
    assert native >= len(seeds) // 2
