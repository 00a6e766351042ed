"""lazyad.optimize, and jitted functions as SciPy's callbacks."""

from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.optimize
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.optimize import SGD, Adam, least_squares, minimize

T = np.linspace(0, 2, 30)
Y = 3 * np.exp(-1.5 * T) + 0.5 - 0.2 * T
START = {"size": 1, "rate": 1.0, "trend": np.zeros(2)}


def residuals(p, t, y):
    return p["size"] * np.exp(-p["rate"] * t) + p["trend"][0] + p["trend"][1] * t - y


def squares(p, t, y):
    return np.sum(residuals(p, t, y) ** 2)


def assert_fitted(x, tolerance=1e-3):
    assert list(x) == list(START)
    assert_allclose([x["size"], x["rate"], *x["trend"]], [3, 1.5, 0.5, -0.2], atol=tolerance)


@pytest.mark.parametrize(
    "method", [None, "BFGS", "Newton-CG", "trust-ncg", "trust-constr", "trust-exact", "Powell"]
)
def test_every_kind_of_method(method):
    def bowl(p):
        return np.sum(np.cosh(p[0] - [[1.0, 2.0]])) + (p[1] - p[0][0, 0]) ** 2

    result = minimize(bowl, (np.zeros((1, 2)), 0.0), method=method, tol=1e-10)
    assert isinstance(result, scipy.optimize.OptimizeResult) and type(result.x) is tuple
    assert_allclose([*result.x[0][0], result.x[1]], [1, 2, 1], atol=1e-4)


def test_data_as_users_hold_it(tmp_path):
    np.save(tmp_path / "y.npy", Y)
    table, mapped = pd.DataFrame({"t": T, "y": Y}), np.load(tmp_path / "y.npy", mmap_mode="r")
    for data in (T.tolist(), list(Y)), (table.t, table.y), (T[::-1].copy()[::-1], mapped):
        assert_fitted(least_squares(residuals, START, data).x, 1e-7)
        assert_fitted(minimize(squares, START, data, tol=1e-14).x)
    assert minimize(lambda x, at: (x - at) ** 2, 0, 3.0).x == pytest.approx(3)


def test_what_scipy_lets_pass():
    assert_allclose(minimize(lambda x: (x - 1) ** 2, [3.0]).x, [1], atol=1e-6)
    assert_allclose(least_squares(lambda x, at: x - at, [0, 0], kwargs={"at": [1, 2]}).x, [1, 2])
    rows = [[4, 0], [0, 9]]
    root = least_squares(lambda w, a: w @ w - a.T, [[1, 0], [0, 1]], (rows,)).x
    assert_allclose(root, np.sqrt(rows), atol=1e-7)
    ragged = minimize(lambda p: p[0] @ p[0] + p[1] @ p[1], [[1, 2], [3]]).x
    assert [part.shape for part in ragged] == [(2,), (1,)]


def test_bounds_in_the_parameters_structure_or_scipys():
    bounds = {"rate": (None, 1.2), "trend": ([-1, -0.1], 1)}
    for fit, f in (minimize, squares), (least_squares, residuals):
        x = fit(f, START, (T, Y), bounds=bounds).x
        assert x["rate"] == pytest.approx(1.2) and (x["trend"] >= [-1, -0.1]).all()
    assert_allclose(minimize(np.sum, [1.0, 1], bounds=[(0, 2), (-1, None)]).x, [0, -1])
    assert_allclose(minimize(np.sum, np.ones(3), bounds=(0.5, 2)).x, 0.5)
    assert_allclose(least_squares(lambda x: x, [3.0, 3], bounds=([1, 2], [5, 5])).x, [1, 2])
    with pytest.raises(ValueError, match="nested as params"):
        minimize(squares, START, (T, Y), bounds={"rat": (0, 1)})


def test_a_dataclass_and_float32_come_back_as_they_went_in():
    @dataclass
    class Line:
        slope: np.ndarray
        height: float

    start = Line(np.ones(1, np.float32), 0.0)
    found = least_squares(lambda p: (p.slope - 2, [p.height + 1]), start).x
    assert (found.slope.dtype, found.slope[0], found.height) == (np.float32, 2, pytest.approx(-1))


def test_progress_is_shown_when_asked_and_not_for_a_short_fit(capsys):
    minimize(squares, START, (T, Y))
    assert not capsys.readouterr().err
    least_squares(residuals, START, (T, Y), progress=True)
    assert "loss=" in capsys.readouterr().err


def test_a_jitted_function_passes_straight_to_scipy():
    def slope(t, u):
        return np.array([u[1], 100 * (1 - u[0] ** 2) * u[1] - u[0]])

    step = la.jit(la.value_and_grad(lambda x: squares({**START, "trend": x}, T, Y)))
    assert scipy.optimize.minimize(step, [0, 0], jac=True).success
    assert scipy.optimize.brentq(la.jit(la.grad(np.cos)), 3, 4) == pytest.approx(np.pi)
    found, expected = (
        scipy.integrate.solve_ivp(f, (0, 5), [2, 0], "Radau", jac=jac)
        for f, jac in [(la.jit(slope), la.jit(la.jacobian(slope, 1))), (slope, None)]
    )
    assert found.njev
    assert_allclose(found.y[:, -1], expected.y[:, -1], rtol=1e-4)


def test_the_steps_of_sgd_and_adam():
    x, unused = la.Variable([1.0, -2.0]), la.Variable(5.0)
    loss, sgd = np.sum(x**2), SGD({"x": x, "unused": unused}, lr=0.1, momentum=0.5)
    for expected in 0.8, 0.8 - 0.1 * (1 + 1.6):
        loss.backward()
        sgd.step()
        assert_allclose(x.value, [expected, -2 * expected])
    adam, before = Adam([x], lr=0.05), x.value.copy()
    for turn in range(400):
        loss.backward()
        adam.step()
        if not turn:
            assert_allclose(x.value - before, [-0.05, 0.05], rtol=1e-6)
    assert loss.forward() < 1e-12 and unused.value == 5
    with pytest.raises(ValueError, match="no Variable"):
        Adam([np.ones(2)])
