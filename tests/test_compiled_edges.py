"""Compiled code gives NumPy's result for zeros of either sign, infinities, NaN and overflow."""

from itertools import product

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from plans import compiled

import lazyad as la

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
EDGES = [0.0, -0.0, 1.0, -2.5, np.inf, -np.inf, np.nan]


def natively(function, *arrays):
    run = compiled(lambda *nodes: [function(*nodes)], *arrays)
    assert not run.plan.calls_python
    return run()[0]


@pytest.mark.parametrize("n", [1, 3, 9, 100])
@pytest.mark.parametrize(
    "function",
    [
        np.sum,
        np.cumsum,
        lambda x: np.sum(-(0 - x)),
        lambda x: np.sum(x.reshape(-1, 1), 1),
        lambda x: x @ np.ones(len(x)),
        lambda x: np.trace(x[:, None] * np.ones(len(x))),
    ],
)
def test_sums_of_zeros_have_numpys_sign(function, n):
    x = np.full(n, -0.0)
    assert_array_equal(np.signbit(natively(function, x)), np.signbit(function(x)))


def test_a_guard_tells_the_zeros_apart():
    step = la.jit(lambda x: x + float(f"{x.item():+}"[0] + "1"))
    assert [step(np.array(x)) for x in (0.0, -0.0, 0.0)] == [1, -1, 1]


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize(
    "ufunc", [np.exp, np.log, np.sqrt, np.abs, np.square, np.multiply, np.divide]
)
def test_complex_functions_at_infinities(ufunc, dtype):
    just_too_large = np.log(np.finfo(dtype).max) + 0.2
    z = np.array([complex(*pair) for pair in product(EDGES, EDGES)], dtype)
    z = np.append(z, dtype(complex(just_too_large, 0.8)))
    pairs = [(z[:, None], z), (z[:, None], z.real.copy()), (z.real.copy()[:, None], z)]
    for args in pairs if ufunc.nin == 2 else [(z,)]:
        found, expected = natively(ufunc, *args), ufunc(*args)
        for part in np.real, np.imag:
            assert_allclose(part(found), part(expected), rtol=20 * np.finfo(dtype).eps)


@pytest.mark.parametrize("mode", ["full", "same", "valid"])
@pytest.mark.parametrize("sizes", [(6, 3), (2, 2), (4, 9), (70, 20), (5, 1)])
def test_convolution_with_inf(mode, sizes):
    for side, position in product((0, 1), (0, -1)):
        args = [np.arange(1.0, n + 1) for n in sizes]
        args[side][position] = np.inf
        found = natively(lambda a, v: np.convolve(a, v, mode), *args)
        assert_allclose(found, np.convolve(*args, mode))


@pytest.mark.parametrize("n", [2, 3, 4, 6])
def test_a_determinant_does_not_overflow_midway(n):
    powers = np.random.default_rng(n).choice([-300, -200, -10, 0, 200, 300], (60, n))
    powers = powers[abs(powers.sum(1)) <= 300]
    matrices = -(10.0 ** powers[:, None]) * np.eye(n)
    assert_allclose(natively(np.linalg.det, matrices), np.linalg.det(matrices), rtol=1e-11)


@pytest.mark.parametrize(
    ("value", "dtype"), [(np.nan, int), (np.inf, int), (1e19, int), (300.0, "i1")]
)
def test_storing_what_an_integer_cannot_hold_fails(value, dtype):
    def store(a, x):
        a = a.copy()
        a[0] = x[0]
        return [a]

    run = compiled(store, np.zeros(2, dtype), np.array([-2.7]))
    assert run()[0].tolist() == [-2, 0]
    with pytest.raises((ValueError, OverflowError)):
        store(np.zeros(2, dtype), np.array([value]))
    assert run(np.zeros(2, dtype), np.array([value])) is None
