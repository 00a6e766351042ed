"""SciPy on nodes, and the lazyad.numpy namespace. tests/test_ops.py covers special and linalg."""

import os
import subprocess
import sys
from operator import attrgetter
from pathlib import Path

import array_api_compat
import numpy as np
import pytest
import scipy
from helpers import assert_differentiates, mix
from numpy.testing import assert_allclose
from scipy import linalg, sparse, special, stats
from scipy.linalg import cho_factor, cho_solve
from scipy.special import logsumexp

import lazyad as la
import lazyad.numpy as xp

X = np.array([0.7, 1.3, 2.1])


@pytest.mark.parametrize("series", ["polynomial.polyval", "chebyshev.chebval", "hermite.hermval"])
def test_numpys_series(series):
    evaluate = attrgetter(series)(np.polynomial)
    assert_differentiates(lambda p: mix(evaluate(p / 3, p)), X)


def test_functions_imported_by_name():
    def f(x):
        return logsumexp(cho_solve(cho_factor(np.outer(x, x) + np.eye(3)), x))

    assert_differentiates(f, X, X[::-1])


SQUARE, SAMPLE = np.sin(np.arange(9.0) ** 2).reshape(3, 3), np.cos(np.arange(8.0) ** 2)
# These have no rule: SciPy's own Python runs on the nodes.
IN_PYTHON = {
    special: {
        "assoc_laguerre": lambda p: (p, 2, 1),
        "comb perm": lambda p: (p + 3, 2),
        "factorial sinc": lambda p: (p,),
        "ivp jvp kvp yvp": lambda p: (1, p),
    },
    linalg: {
        "block_diag khatri_rao expm_frechet": lambda p: (SQUARE * p, SQUARE),
        "coshm sinhm tanm": lambda p: (SQUARE * p,),
        "companion": lambda p: (p,),
        "diagsvd": lambda p: (p, 3, 4),
        "solve_circulant": lambda p: (p, X),
    },
    stats: {
        "circmean entropy gmean hmean kurtosis sem skew variation zscore": lambda p: (
            np.outer(p, X).ravel() ** 0.5,
        ),
        "boxcox yeojohnson": lambda p: (X, p[0]),
        "wasserstein_distance": lambda p: (p, SAMPLE),
    },
}


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        pytest.param(getattr(module, name), arguments, id=name)
        for module, cases in IN_PYTHON.items()
        for names, arguments in cases.items()
        for name in names.split()
    ],
)
def test_scipys_own_python(function, arguments):
    assert_differentiates(lambda p: mix(function(*arguments(p))), X)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.coo_matrix, sparse.dia_array])
def test_a_sparse_matrix_on_either_side(kind):
    matrix = kind(np.array([[0, 2.0, 0], [1, 0, -3]]))
    assert_differentiates(
        lambda x: mix(matrix @ x) + mix(matrix @ np.outer(x, x)) + mix(x[:2] @ matrix), X
    )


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
