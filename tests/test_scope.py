"""Calls that NumPy does not dispatch join the graph in a scope, and nothing else changes."""

import math
import threading
from math import cos
from types import ModuleType

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.linalg
from helpers import assert_differentiates, mix
from numpy import array, zeros
from numpy.testing import assert_allclose

import lazyad as la

X = np.array([0.7, 1.3, 2.1])
ORIGINALS = np.zeros, np.array, np.ndarray, np.sum, math.sin, zeros, cos


def current():
    return np.zeros, np.array, np.ndarray, np.sum, math.sin, zeros, cos


@pytest.mark.parametrize(
    "make",
    [
        lambda: np.zeros(3),
        lambda: np.ones((3,), order="F"),
        lambda: np.empty(3),
        lambda: np.full(3, 2.0),
        lambda: np.eye(3)[1],
        lambda: np.identity(3)[:, 0],
        lambda: np.ndarray((3,), dtype=float),
        lambda: np.arange(3) * 0.5,
        lambda: np.linspace(0, 1, 3),
        lambda: np.array([1.0, 2, 3]),
        lambda: np.asarray([1.0, 2, 3]),
        lambda: np.array(X),
        lambda: np.copy(X),
        lambda: np.zeros_like(X),
        lambda: np.r_[1.0, 2, 3],
        lambda: zeros(3),
        lambda: np.sin(X),
        lambda: np.concatenate([X[:1], X[1:]]),
    ],
)
def test_a_new_array_can_hold_nodes(make):
    def f(x):
        y = alias = make()
        y[:] = 1
        y += x
        y[0] = x[1] * x[2]
        return mix(alias)

    assert_differentiates(f, X)


class Pendulum:
    def slope(self, u):
        return array([u[1], -cos(u[0])])


@pytest.mark.parametrize(
    "f",
    [
        lambda x: mix(np.array([[x[0], 1], [0.5, x[1] * x[2]]])),
        lambda x: mix(np.asarray(x, dtype=float) * np.ascontiguousarray(x[::-1])),
        lambda x: np.sum([x[0], x[1]]) * np.linalg.norm([x[1], x[2]]) * np.mean([x, x * x]),
        lambda x: (
            mix(np.sin([x[0], x[1]])) + np.dot([x[0], 1.0], [2.0, x[2]]) + mix(x * [x[1], 1, 2])
        ),
        lambda x: mix(np.r_[x, 0.5, x[0]]) + mix(np.c_[x, x * x]),
        lambda x: mix(np.full(2, x[0])) + mix(np.full_like(X, x[1])),
        lambda x: math.exp(x[0]) * math.atan2(x[1], x[2]) + math.log(x[2], 3) + math.erf(x[0]),
        lambda x: math.hypot(*x) + math.fsum(x) * math.floor(x[2]) + math.isnan(x[0]),
        lambda x: mix(np.vstack([[x[0], 1], [2, x[1]]])) * np.float64(x[2]),
        lambda x: mix(Pendulum().slope(x)),
        lambda x: mix(np.vectorize(lambda t: t**2 if t > 1 else t)(x)),
    ],
)
def test_lists_converters_and_math(f):
    assert_differentiates(f, X, X[::-1] + 0.1)


def test_math_raises_as_python_does_also_on_a_replay():
    step = la.jit(lambda x: math.sqrt(x) / (x - 1))
    assert step(4.0) == 2 / 3
    with pytest.raises(ValueError, match=r"domain|nonnegative"):
        step(-1.0)
    with pytest.raises(ZeroDivisionError):
        step(1.0)


def test_everything_is_restored_after_an_error():
    with pytest.raises(KeyError), la.trace(), la.trace():
        assert isinstance(zeros(2), la.CachedNode)
        raise KeyError
    assert current() == ORIGINALS
    assert type(np) is type(math) is ModuleType and type(zeros(2)) is np.ndarray


def test_code_that_the_function_does_not_call_sees_numpy_unchanged():
    seen, asked, answered = [], threading.Event(), threading.Event()

    def bystander():
        asked.wait()
        seen.extend([np.zeros(2), zeros(2), *current()])
        answered.set()

    threading.Thread(target=bystander).start()
    with la.trace():
        asked.set()
        answered.wait()
    assert tuple(seen[2:]) == ORIGINALS
    assert {type(item) for item in seen[:2]} == {np.ndarray}


def test_type_tests_and_identity_keep_their_answers():
    def f(x, rate, activation=np.tanh):
        assert isinstance(x, np.ndarray) and isinstance(X, (list, np.ndarray))
        assert isinstance(np.zeros(2), np.ndarray) and not isinstance(x[0], np.ndarray)
        assert isinstance(rate, float) and np.isscalar(x[0]) and not np.isscalar(x)
        assert type(X) is np.ndarray and activation is np.tanh
        return np.add.reduce(x * rate)

    assert_allclose(la.jit(la.grad(f))(X, 2.0), [2, 2, 2])


def test_an_array_made_in_a_scope_serves_libraries_and_outlives_it():
    kept = []

    def f(x):
        grid = np.linspace(0, 1, 3)
        kept.extend([grid, x * 2])
        return np.sum(x * scipy.integrate.trapezoid(grid) * np.bartlett(3)[np.arange(3)])

    assert_allclose(la.grad(f)(X), [0, 1, 0])
    grid, doubled = kept
    grid[0] = 2
    grid += 1
    assert type(grid * 2) is np.ndarray and float(np.sum(grid)) == 6.5
    assert_allclose(np.asarray(doubled), 2 * X)
    assert_allclose(scipy.linalg.toeplitz(grid)[0], [3, 1.5, 2])


def test_any_numpy_function_works_and_replays_where_no_gradient_flows():
    step = la.jit(
        la.grad(lambda w, data: w * np.sum(np.histogram(data, 2)[0] * np.unwrap(data)[:2]))
    )
    for data in X, X**3:
        assert step(1.0, data) == pytest.approx(
            np.sum(np.histogram(data, 2)[0] * np.unwrap(data)[:2])
        )


def test_compiled_code_may_change_a_constant_in_place():
    expected = np.eye(9)
    np.random.default_rng(0).shuffle(expected)
    with la.trace():
        rows = np.eye(9)
        np.random.default_rng(0).shuffle(rows)
    assert_allclose(rows.value, expected)


def test_every_entry_point_reaches_the_imports_of_a_script_that_is_no_module():
    script = {}
    exec("from math import cosh\ndef bowl(x): return cosh(x - 1)", script)
    bowl = script["bowl"]
    found = [
        la.grad(bowl)(0.0),
        la.jacobian(bowl)(0.0),
        la.vjp(bowl, 0.0)[1](1.0)[0],
        la.jvp(bowl, (0.0,), (1.0,))[1],
        la.vmap(la.grad(la.checkpoint(bowl)))(np.zeros(1))[0],
    ]
    assert found == pytest.approx([np.sinh(-1)] * 5)
    assert [la.hessian(bowl)(1.0), la.hvp(bowl, (1.0,), (1.0,))] == [1, 1]
    la.check_grads(bowl, (0.0,))
    for fit in (
        la.optimize.minimize(bowl, 0.0, method="Newton-CG"),
        la.optimize.least_squares(bowl, 0.0),
    ):
        assert fit.x == pytest.approx(1, abs=1e-3)


@pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_a_table_times_a_node(mode):
    table = pd.DataFrame({"a": [1, 2, 3], "b": [0.5, 0, -1], "y": [1.0, 0, 2]})
    step, dot = mode(la.grad(lambda w, t: t.y @ (t[["a", "b"]] @ w))), pd.DataFrame.dot
    assert step(np.ones(2), table).tolist() == [7, -1.5] and pd.DataFrame.dot is dot
    table.loc[0, "y"] = 0
    assert step(np.ones(2), table).tolist() == [6, -2]
