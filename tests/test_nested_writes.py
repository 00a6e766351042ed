"""Random programs of views and writes, under nested transforms, against finite differences."""

from contextlib import nullcontext

import numpy as np
import pytest
from helpers import as_if_large
from numpy.testing import assert_allclose

import lazyad as la

N = 6
X, V = np.random.default_rng(0).uniform(0.2, 1, (2, N))


def run(steps, arrays, block=None):
    for kind, i, j, k, m, n in steps:
        a, b, c = arrays[i], arrays[j], arrays[k]
        if kind == 0:
            a[m] = b[n] * c[m]
        elif kind == 1:
            a[1:] = b[:-1]
        elif kind == 2:
            a[:2] += np.sin(b[-2:])
        elif kind == 3:
            arrays[i] = b.copy()
        elif kind == 4:
            arrays[i] = b + 1.0
        elif kind == 5:
            arrays[i] = b[::-1]
        elif kind == 6:
            a[[m, n]] = 0.5
        elif kind == 7:
            np.add.at(a, [m, m, n], np.tanh(b[:3]))
        elif kind == 8:
            a *= np.hypot(b, 1.0) / 2
        elif kind == 9:
            arrays[i] = np.zeros(N)
        elif kind == 10:
            a[np.argmax(b + np.sqrt(np.arange(2, 2 + N)))] = np.cos(c @ b)
        else:
            inner = [(m, i, j, k, n, m), (n + 5, k, i, j, m, n), (2, j, k, i, n, n)]
            arrays[i] = (block or run)(inner, [b * 1.0, c * 1.0, np.ones(N)])[k].copy()
    return arrays


def slope(f, x, v, h=1e-5):
    return (f(x + h * v) - f(x - h * v)) / (2 * h)


@pytest.mark.parametrize("seed", range(40))
def test_every_nesting_gives_the_same_derivatives(seed):
    steps = np.random.default_rng(seed).integers([12, 3, 3, 3, N, N], size=(14, 6)).tolist()

    def f(x, block=None):
        return np.concatenate(run(steps, [x * 1.0, np.cos(x), np.zeros(N)], block))

    def loss(x, block=None):
        return np.sum(np.sin(f(x, block)))

    def along(g):
        return lambda x: la.jvp(g, (x,), (V,))[1]

    def check(found, expected):
        assert_allclose(found, expected, rtol=1e-5, atol=1e-6)

    def recomputing(x):
        return la.checkpoint(loss)(x, la.checkpoint(run))

    first, gradient = slope(f, X, V), la.grad(loss)
    second, pair = slope(gradient, X, V), np.stack([V, X])
    with as_if_large() if seed % 2 else nullcontext():
        check(along(f)(X), first)
        check(la.jacobian(f)(X) @ V, first)
        check(la.vmap(along(f))(pair)[1], first)
        check(la.jvp(la.vmap(f), (pair,), (pair[::-1],))[1][1], first)
        check(la.vmap(la.grad(recomputing))(pair)[1] @ V, slope(loss, X, V))
        check(along(gradient)(X), second)
        check(along(la.grad(recomputing))(X), second)
        check(la.grad(along(recomputing))(X), second)
        check(la.hessian(recomputing)(X) @ V, second)
        check(along(along(loss))(X), second @ V)
        if seed % 8 < 2:
            check(la.jit(along(la.grad(recomputing)))(X), second)
