"""Small programs that between them need every kind of code that the CPU's compiler writes."""

import numpy as np
from helpers import as_if_large
from numpy.testing import assert_allclose
from plans import compiled
from scipy import special

import lazyad as la
import lazyad.scipy.special
from lazyad.compiler.ir.kernels import SPECIAL, TRANSCENDENTAL

RNG = np.random.default_rng(0)
X, Y = RNG.uniform(0.1, 0.9, (2, 19))
A = RNG.normal(size=(12, 12)) + 12 * np.eye(12)
UFUNCS = [getattr(np, name, None) or getattr(special, name) for name in sorted(TRANSCENDENTAL)]
UFUNCS += [np.fmod, np.remainder, np.floor_divide, np.sqrt, np.floor, np.ceil, np.trunc, np.rint]
UFUNCS += [np.maximum, np.copysign, np.sign, special.gammaln, special.ndtr, special.jv]
assert {"gammaln", "ndtr", "jv"} <= SPECIAL


def functions(x, y):
    return [u(*(x + 1 if u is np.arccosh else x, y)[: u.nin]) for u in UFUNCS]


def whole_numbers(a, b):
    return [a // b, a % b, a * b, abs(a), ~a, a.astype("f"), (a * 0.5).astype("Q"), a > b]


def complex_numbers(z):
    return [abs(z), np.exp(z), z / (z + 1), np.sqrt(z), np.fft.fft(z[:16])]


def folds(a):
    return [a.sum(), a.max(0), a.min(1), np.argmax(a, 1), np.cumsum(a, 0), a.T.copy(), a @ a]


def indexing(a, positions):
    b = a * 1
    np.add.at(b, positions, 1.0)
    return [a[positions], b, np.concatenate([a, b]), np.searchsorted(np.cumsum(a * a), a[0])]


def lapack(a, stack):
    small = np.linalg.inv(stack)
    return [np.linalg.solve(a, a.T), np.linalg.cholesky(a @ a.T), np.linalg.det(a), small]


#: By name: a function, and its arguments.
KINDS = {
    "doubles": (functions, X, Y),
    "singles": (functions, X.astype("f"), Y.astype("f")),
    "scalars": (functions, X[0], Y[0]),
    "single scalars": (functions, np.float32(X[0]), np.float32(Y[0])),
    "whole numbers": (whole_numbers, np.arange(19), np.arange(19) - 30),
    "complex": (complex_numbers, X + 1j * Y),
    "single complex": (complex_numbers, (X + 1j * Y).astype("F")),
    "folds": (folds, A),
    "indexing": (indexing, A, np.array([3, 0, 3, -1])),
    "lapack": (lapack, A, A.reshape(16, 3, 3) + 30 * np.eye(3)),
    "blas": (lambda a: [a @ a], RNG.normal(size=(400, 400))),
    "threads": (lambda x: [np.sum(np.sin(x))], np.linspace(0, 1, 300_000)),
}


def check(name):
    """Compare a plan, with no eager mode to cover for it, with NumPy."""
    function, *arrays = KINDS[name]
    run = compiled(function, *arrays)
    assert not run.plan.calls_python, run.plan.summary.fallbacks
    for found, expected in zip(run(), function(*arrays), strict=True):
        tolerance = 2e-5 if np.result_type(expected).char in "fF" else 1e-10
        assert_allclose(found, expected, tolerance, tolerance, strict=True)


def check_tiles():
    with as_if_large():
        check("folds")


def simulation(p):
    """Plain Python, with a loop of fixed length, a branch and a loop of open length."""
    u, total = np.linspace(0, 1, 12) * p[0], 0.0
    for step in range(300):
        u[1:-1] += p[1] * (u[2:] - 2 * u[1:-1] + u[:-2]) + 1e-3 * np.sin(u[1:-1])
        if u[step % 12] > 0.4:
            total += u[5] ** 2
    while total > 1:
        total = total / 2
    return total + np.sum(u * u)


def check_loops():
    p, direction = np.array([0.9, 0.2]), np.array([1e-7, 2e-7])
    step = la.jit(la.value_and_grad(simulation))
    for point in p, p * 1.1:
        value, grad = step(point)
        assert_allclose(value, simulation(point), rtol=1e-11)
        change = simulation(point + direction) - simulation(point - direction)
        assert_allclose(2 * grad @ direction, change, rtol=1e-6)
    return step
