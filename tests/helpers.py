"""Oracles in plain NumPy, and ways to see the compiler, that the tests share."""

from contextlib import contextmanager
from unittest.mock import patch

import numpy as np

import lazyad as la
from lazyad.compiler.cpu import printer
from lazyad.compiler.passes import fusion, placement, tiling
from lazyad.graph import liveness, record
from lazyad.transforms import tape


def numerical_gradient(f, x, step=1e-6):
    """Central differences in every element; for complex input, in PyTorch's convention."""
    x = np.array(x)
    result = np.zeros_like(x)
    for index in np.ndindex(x.shape):
        for unit in (1, 1j) if x.dtype.kind == "c" else (1,):
            up, down = x.copy(), x.copy()
            up[index] += step * unit
            down[index] -= step * unit
            result[index] += unit * (f(up) - f(down)) / (2 * step)
    return result


def mix(y):
    """A scalar that weighs each element differently, so that a misplaced one shows."""
    y = np.ravel(y)
    return np.sum(np.sin(y) * np.arange(1.0, y.size + 1))


def assert_differentiates(f, *points, rtol=1e-6):
    """Check value and gradient against NumPy, eager and compiled, replaying at each point."""
    eager = la.value_and_grad(f)
    compiled = la.jit(eager)
    for point in (*points, *points):
        x = np.array(point, float)
        expected = numerical_gradient(lambda v: f(v.copy()), x)
        for step in eager, compiled:
            value, grad = step(x)
            np.testing.assert_array_equal(x, point)
            np.testing.assert_allclose(value, f(x.copy()), rtol=1e-11, atol=1e-13)
            scale = np.abs(expected).max(initial=1)
            np.testing.assert_allclose(grad, expected, rtol=rtol, atol=1e-7 * scale)


def versions(jitted):
    return list(jitted._lazyad_jit)


def is_compiled(jitted):
    """Tell whether a plan has given the result of every call so far, the first one too."""
    return bool(versions(jitted)) and not jitted._lazyad_jit.eager_calls


def is_native(jitted):
    """Tell whether plans have answered the calls, with nothing left to run through NumPy."""
    has_run = is_compiled(jitted) or jitted._lazyad_jit.replays
    return has_run and not any(v.plan.calls_python for v in versions(jitted))


@contextmanager
def as_if_large():
    """Make the compiler treat these small arrays as it does large ones."""
    with (
        patch.multiple(tiling, _WORTH_TRYING=1e-9, _WORTH_TILING=1e-9, _TILE_BYTES=64),
        patch.multiple(tiling, _GRAIN=2, _SHORTEST_RUN=2),
        patch.multiple(placement, _RECOMPUTE_BYTES=32),
        patch.multiple(fusion, _LONGEST_LOOP_BODY=90, _LONGEST_SCALAR_BODY=30),
        patch.multiple(liveness, LARGE=2, _BUDGET=0),
        patch.multiple(record, LARGE=2),
        patch.multiple(tape, _WORTH_SKIPPING=0),
        patch.multiple(printer, _WORTH_AN_INTERIOR=1),
    ):
        yield
