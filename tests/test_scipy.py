"""SciPy on nodes, and the lazyad.numpy namespace. tests/test_ops.py covers special and linalg."""

import os
import subprocess
import sys
from pathlib import Path

import array_api_compat
import numpy as np
import pytest
import scipy
from helpers import assert_differentiates, mix
from numpy.testing import assert_allclose
from scipy import sparse, special, stats
from scipy.linalg import cho_factor, cho_solve
from scipy.special import logsumexp

import lazyad as la
import lazyad.numpy as xp
from lazyad.ops.distributions import STANDARD

X = np.array([0.7, 1.3, 2.1])
DATA = np.array([-1.0, 0.8, 1.1, 1.7, 5.0])


def test_functions_imported_by_name():
    def f(x):
        return logsumexp(cho_solve(cho_factor(np.outer(x, x) + np.eye(3)), x))

    assert_differentiates(f, X, X[::-1])


def test_an_unknown_derivative_raises():
    with pytest.raises(la.MissingRuleError, match="gammainc in any argument but its last"):
        la.grad(lambda a: special.gammainc(a, 1.0))(2.0)
    with pytest.raises(la.UnsupportedError, match="levy"):
        la.grad(lambda x: stats.levy.logpdf(x))(2.0)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix, sparse.dia_array])
def test_a_sparse_matrix_on_either_side(kind):
    matrix = kind(np.array([[0, 2.0, 0], [1, 0, -3]]))
    assert_differentiates(
        lambda x: mix(matrix @ x) + mix(matrix @ np.outer(x, x)) + mix(x[:2] @ matrix), X
    )


@pytest.mark.parametrize("method", ["logpdf", "pdf", "cdf"])
@pytest.mark.parametrize("name", STANDARD)
def test_continuous_distributions(name, method):
    distribution = getattr(stats, name)

    def f(p):
        # An incomplete gamma or beta function has no known derivative in its shapes.
        shapes = [2.5, 1.5] if method == "cdf" else [p[2], 2 * p[2]]
        found = getattr(distribution, method)(
            DATA, *shapes[: distribution.numargs], p[0], scale=p[1]
        )
        return np.sum(np.where(found == -np.inf, 7, found))

    assert_differentiates(f, X)


def test_frozen_discrete_and_multivariate_distributions():
    def f(p):
        counts, cov = np.array([0, 1, 4]), np.outer(p, p) + np.eye(3)
        masses = stats.poisson.logpmf(counts, p[1]) + stats.binom.pmf(counts, 3, p[0])
        normal = stats.multivariate_normal.logpdf(np.outer(DATA, X), p, cov)
        return np.sum(stats.norm(p[0], p[1]).logpdf(DATA)) + np.sum(masses) + np.sum(normal)

    assert_differentiates(f, X)
    assert np.isnan(la.value_and_grad(lambda s: stats.norm.pdf(0.0, scale=s))(-1.0)[0])


def test_the_namespace_reaches_as_a_scope_does_with_nothing_swapped():
    x = la.Variable(X)
    y = xp.arange(3) * 0.5
    y[0] = xp.sum([x[0], xp.special.logsumexp(x)])
    y += xp.array([x[1], 1, xp.linalg.norm([x[0], x[1]])]) + xp.r_[x[:2], 0] + xp.sin([x[2]])
    xp.add.reduce(y).backward()
    assert type(np.zeros(2)) is np.ndarray and xp.pi == np.pi and xp.float32 is np.float32
    expected = [2, 2, 3 * np.cos(X[2])] + special.softmax(X) + X * [1, 1, 0] / np.hypot(*X[:2])
    assert_allclose(x.grad, expected)
    assert array_api_compat.array_namespace(x) is xp


@pytest.mark.skipif(np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="needs SciPy 1.17")
def test_scipys_array_api_functions():
    command = [sys.executable, "-m", "pytest", "-q", Path(__file__).with_name("array_api_cases.py")]
    done = subprocess.run(
        command, env={**os.environ, "SCIPY_ARRAY_API": "1"}, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stdout[-4000:]
