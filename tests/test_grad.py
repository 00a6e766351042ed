"""grad and value_and_grad, and derivatives at awkward points."""

import tracemalloc
from collections import namedtuple
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
from helpers import assert_differentiates, mix, numerical_gradient
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la

X = np.array([0.7, -1.3, 2.1])
Point = namedtuple("Point", "x y")
both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


@dataclass(frozen=True)
class Layer:
    weights: np.ndarray
    bias: float


@both_modes
def test_containers_argnums_and_aux(mode):
    def loss(params, data, *, scale):
        hidden = params["layer"].weights * data + params["layer"].bias
        return scale * np.sum(hidden) * params["more"][0].x, {"hidden": hidden, "tag": "t"}

    params = {"layer": Layer(X, 2.0), "more": [Point(3.0, X), None]}
    step = mode(la.value_and_grad(loss, argnums=(0, -1), has_aux=True))
    for _ in range(2):
        (value, aux), (grads, of_data) = step(params, 2 * X, scale=2)
        assert value == pytest.approx(6 * (2 * X @ X + 6))
        assert type(aux["hidden"]) is np.ndarray and aux["tag"] == "t"
        assert_allclose([grads["layer"].weights, of_data], [12 * X, 6 * X])
        assert (grads["layer"].bias, grads["more"][1]) == (18, None)
        assert_array_equal(grads["more"][0].y, np.zeros(3))


@both_modes
def test_a_gradient_has_its_inputs_dtype_and_python_numbers_stay_weak(mode):
    value, (grad, of_rate) = mode(la.value_and_grad(lambda x, r: np.sum(x * (r * 2 + 1)), (0, 1)))(
        np.float32(X), 0.5
    )
    assert (value.dtype, grad.dtype, of_rate.dtype) == (np.float32, np.float32, np.float64)
    assert mode(la.grad(lambda x: x @ X))(np.float32(X)).dtype == np.float32


@both_modes
def test_nested_derivatives_keep_their_levels_apart(mode):
    assert mode(la.grad(la.grad(la.grad(np.sin))))(0.3) == pytest.approx(-np.cos(0.3))
    assert mode(la.grad(lambda x: x * la.grad(lambda y: x + y)(x)))(2.0) == 1
    assert mode(la.grad(lambda x: x * la.grad(lambda y: x * y * y)(x)))(2.0) == 24
    assert mode(la.grad(la.grad(lambda x: np.sin(x) ** 2)))(0.0) == 2
    guarded = la.grad(la.grad(lambda x: np.where(x > 0, np.exp(np.sqrt(x)), x**2)[()]))
    with np.errstate(invalid="ignore"):
        assert mode(guarded)(np.float64(-1)) == 2


def test_an_outer_variable_makes_the_result_a_node_that_owns_its_data():
    w, data = la.Variable(X), X.copy()
    slope = la.grad(lambda x, d: np.sum(np.sin(w * x) * d[::-1]))(data, data)
    data[:] = 0
    w.value = 2 * X
    assert_allclose(slope.forward(), 2 * X * np.cos(2 * X * X) * X[::-1])
    np.sum(slope).backward()
    assert_allclose(
        w.grad, numerical_gradient(lambda v: np.sum(v * np.cos(v * X) * X[::-1]), 2 * X), rtol=1e-6
    )


def test_grad_works_inside_no_grad_and_lazy():
    with la.no_grad(), la.lazy():
        assert la.grad(np.sin)(0.0) == 1


@both_modes
def test_complex_gradients_follow_pytorch(mode):
    def f(z):
        return np.abs(np.sum(np.exp(z) * np.conj(z) / (z + 2j))) + np.angle(z[0] ** 2)

    z = X + 1j * X[::-1]
    assert_allclose(mode(la.grad(f))(z), numerical_gradient(f, z), rtol=1e-6)


@both_modes
def test_data_as_users_hold_it(mode, tmp_path):
    np.save(tmp_path / "data.npy", X)
    step = mode(la.grad(lambda w, d: np.sum(d * w**2 + w * d)))
    for data in (
        X.tolist(),
        tuple(X),
        pd.Series(X),
        pd.Series(2 * X),
        np.load(tmp_path / "data.npy", mmap_mode="r"),
    ):
        assert_allclose(step(X, data), np.asarray(data) * (2 * X + 1))
    assert_allclose(step(pd.Series(X), 2), 4 * X + 2)


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize(
    ("f", "point"),
    [
        (lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0.1 * x)), [4.0, -1.0]),
        (lambda x: mix(np.where(x == 0, 1.0, np.sin(x) / x)), [0.5, 0.0]),
        (lambda x: np.sum(np.sqrt(np.maximum(x, 0))), [4.0, -1.0]),
        (lambda x: np.linalg.norm(x - 1) ** 2 + x[0], [1.0, 1.0]),
        (lambda x: mix(x[:, None] ** np.arange(4)), [0.0, -0.5]),
        (lambda x: np.sum(np.array([0.0, 0.5]) ** x), [1.5, 2.0]),
        (lambda x: np.prod(x) + mix(np.cumprod(x)), [0.5, 0.0, 2.0, 0.0, 1.0]),
        (np.linalg.det, [[1.0, 3.0], [2.0, 6.0]]),
        (np.linalg.det, np.diag([1.0, 2, 0, 3, 1, 2])),
        (lambda x: np.sum(np.log(np.linalg.eigvalsh(x + x.T))), np.eye(2)),
        (lambda x: np.logaddexp(np.logaddexp(x[0] - np.inf, x[1] - np.inf), x[2]), X),
        (lambda x: np.sum(1 / (1 + np.exp(-x))), [0.3, -800.0, 800.0]),
        (lambda x: np.nansum((x - [1.0, np.nan, 2.0]) ** 2), X),
        (lambda x: np.sum(np.maximum(x, 0) + np.log1p(np.exp(-np.abs(x)))), [0.0, 1.0]),
        (lambda x: np.max(np.concatenate([x, x])) + mix(np.sinc(x - 0.7)), X),
    ],
)
def test_smooth_points_at_which_the_textbook_rule_fails(f, point):
    assert_differentiates(f, point)


@both_modes
@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (np.max, [1.0, 3.0, 3.0], [0, 0.5, 0.5]),
        (lambda x: np.sum(np.abs(x)) + np.linalg.norm(x) + np.std(x), [0.0, 0.0], [0, 0]),
        (lambda x: np.sum(np.sqrt(x)), [4.0, 0.0], [0.25, np.inf]),
    ],
)
def test_conventions_at_kinks(mode, f, point, expected):
    assert_array_equal(mode(la.grad(f))(np.array(point)), expected)


def test_second_derivative_of_a_singular_determinant():
    la.check_grads(np.linalg.det, (np.array([[1.0, 2, 3], [2, 4, 6], [1, 0, 1]]),))


@both_modes
def test_equal_eigenvalues_refuse_a_gradient_through_the_vectors(mode):
    step = mode(la.grad(lambda a: mix(np.linalg.eigh(a)[1] ** 2)))
    step(np.diag([1.0, 2.0]))
    with pytest.raises(np.linalg.LinAlgError, match="equal"):
        step(np.eye(2))


def test_large_intermediates_that_no_rule_reads_are_let_go():
    def smoothed(u):
        for _ in range(50):
            u = u + 0.1 * (np.roll(u, 1) - u)
        return np.max(u + 1.0)

    u = np.linspace(0, 1, 100_000) ** 2
    tracemalloc.start()
    grad = la.grad(smoothed)(u)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * u.nbytes  # its 200 intermediates would take 200
    np.testing.assert_allclose(grad[-2:], [50 * 0.1 * 0.9**49, 0.9**50])
    np.testing.assert_allclose(grad.sum(), 1)


def test_a_users_rule_runs_once_even_if_a_nan_has_to_be_absorbed():
    calls = []

    def double(x):
        return 2 * x

    la.gradient.register(double)(lambda g, y, x: (calls.append(g.copy()) or 2 * g,))

    def f(x):
        y = la.register(double, x)
        return np.sum(np.where(y > 0, np.sqrt(y), 0))

    with np.errstate(invalid="ignore"):
        np.testing.assert_allclose(la.grad(f)(np.array([-1.0, 2.0])), [0, 0.5])
    np.testing.assert_allclose(calls, [[0, 0.25]])
