"""scipy.linalg beyond the samples of its declarations, which test_ops.py checks."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_differentiates, mix
from numpy.testing import assert_allclose
from scipy import linalg

import lazyad as la

rng = np.random.default_rng(0)
A, B, X = rng.normal(size=(3, 3)), rng.normal(size=(3, 2)), np.array([0.3, 1.1, 2.0])
EYE, TURN = np.eye(3), linalg.expm(A - A.T)


@pytest.mark.parametrize("solve", [linalg.solve_continuous_are, linalg.solve_discrete_are])
@pytest.mark.parametrize("phase", [1, np.exp(0.3j)])
def test_riccati_in_its_weights(solve, phase):
    def f(x):
        root = np.outer(x, [1, phase, 2])
        r = np.array([[x[2], x[0] * phase], [x[0] * np.conj(phase), 3]])
        return mix(np.abs(solve(A * phase, B, EYE + root.conj().T @ root, r)) / 50)

    assert_differentiates(f, X)
    la.check_grads(f, (X,), order=2)


@pytest.mark.parametrize(
    ("f", "point"),
    [
        (lambda a: mix(linalg.logm(a)) + mix(linalg.sqrtm(a)), EYE),
        (lambda a: mix(linalg.logm(a * 1e-9)), [[2, 1], [0, 2]]),
        (lambda a: mix(linalg.logm(a).imag) + mix(linalg.sqrtm(a).imag), [[-2, 1], [0.5, 3]]),
        (lambda t: mix(linalg.fractional_matrix_power(A @ A.T, t[0])), [0.4]),
        (lambda a: mix(linalg.polar(a)[0]) + mix(linalg.polar(a[:2])[1]), TURN),
        (lambda x: mix(linalg.eigh(A, np.diag(x), subset_by_value=(-np.inf, 0))[1]), X),
        (lambda x: mix(linalg.eigh(np.outer(x, x), subset_by_index=[2, 2])[1]), X),
        (lambda x: mix(np.abs(linalg.eig(A, np.diag(x))[1])), X),
        (lambda x: mix(linalg.block_diag(np.outer(x, x), x[0]) @ linalg.toeplitz([*x, 1])), X),
        (
            lambda x: mix(
                linalg.solve_banded((1, 0), [x, [x[0], 2, np.nan]], x, check_finite=False)
            ),
            X,
        ),
    ],
)
def test_repeated_eigenvalues_branch_cuts_and_options(f, point):
    assert_differentiates(f, point)


def test_a_long_chain_is_never_made_dense():
    n = 4000
    grid, links = np.linspace(-6, 6, n), np.full(n - 1, -((n / 12) ** 2))

    def f(k):
        diagonal = k * grid**2 - 2 * links[0]
        values, vectors = linalg.eigh_tridiagonal(diagonal, links, select="i", select_range=(0, 1))
        response = linalg.solveh_banded([np.append(0, links), diagonal], np.ones(n))
        return values[1] + grid**2 @ vectors[:, 0] ** 2 + np.mean(response)

    gradient = la.grad(f)
    gradient(1.0)
    tracemalloc.start()
    found = gradient(1.0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 200 * grid.nbytes
    assert_allclose(found, (f(1.001) - f(0.999)) / 0.002, rtol=1e-5)


@pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])
@pytest.mark.parametrize(
    ("f", "bad", "error", "message"),
    [
        (lambda x: linalg.solve(np.diag(x), X), [1, np.inf, 1], ValueError, "infs or NaNs"),
        (lambda x: linalg.solveh_banded([0 * x, x], X), [1, -1, 1], linalg.LinAlgError, "positive"),
        (lambda x: linalg.sqrtm(np.diag(x)), [1, 0, 1], linalg.LinAlgError, "singular"),
        (lambda x: linalg.eigh(np.diag(x))[1], [1, 1, 2], linalg.LinAlgError, "equal"),
        (
            lambda x: linalg.eigh_tridiagonal(x, [1e-14, 0.1 * x[2] - 0.2])[1],
            [1, 1, 2],
            linalg.LinAlgError,
            "equal",
        ),
    ],
)
@pytest.mark.filterwarnings("ignore::scipy.linalg.LinAlgWarning")
def test_bad_values_raise_on_a_replay_too(mode, f, bad, error, message):
    step = mode(la.grad(lambda x: mix(f(x))))
    assert np.isfinite(step(X)).all()
    with pytest.raises(error, match=message):
        step(np.array(bad, float))
