"""Checks a function that calls SciPy against a plain call of it, and its finite differences."""

import numpy as np
import pytest

import lazyad as la


def cases(table):
    return pytest.mark.parametrize("f", table.values(), ids=table)


def flat(result):
    parts = result if isinstance(result, tuple | list) else [result]
    joined = np.concatenate([np.ravel(part) for part in parts])
    return np.concatenate([joined.real, joined.imag]) if np.iscomplexobj(joined) else joined


def assert_follows_scipy(f, x, rtol=1e-10, slope_rtol=1e-6):
    """Check the values and the derivatives: reverse, forward, second and compiled."""

    def loss(x):
        y = flat(f(x))
        y = np.where(np.isnan(y), -1.25, y)
        return np.sum(np.cos(np.arange(y.size)) * (y + 0.1 * y * y)), y

    def close(found, expected, tolerance):
        scale = np.max(np.abs(expected), initial=1e-3)
        np.testing.assert_allclose(found, expected, rtol=0, atol=tolerance * scale)

    def along(function):
        return (function(x + 1e-6 * direction) - function(x - 1e-6 * direction)) / 2e-6

    direction = np.random.default_rng(1).normal(size=x.shape)
    eager = la.value_and_grad(loss, has_aux=True)
    (_, values), gradient = eager(x)
    close(values, loss(x.copy())[1], rtol)
    slope = along(lambda x: loss(x)[0])
    close(np.vdot(gradient, direction), slope, slope_rtol)
    close(la.jvp(loss, (x,), (direction,), has_aux=True)[1], slope, slope_rtol)
    curvature = la.hvp(lambda x: loss(x)[0], (x,), (direction,))
    close(curvature, along(lambda x: eager(x)[1]), 10 * slope_rtol)
    compiled = la.jit(eager)
    for point in x, x * 1.001:
        (_, values), gradient = compiled(point)
        close(values, loss(point.copy())[1], rtol)
        close(gradient, eager(point)[1], 100 * rtol)
    return compiled
