"""lazyad.optimize, and jitted functions as SciPy's callbacks."""

import pickle
from dataclasses import dataclass

import numpy as np
import pandas as pd
import pytest
import scipy.integrate
import scipy.optimize
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.optimize import SGD, Adam, curve_fit, least_squares, minimize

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


NOISY = Y + np.random.default_rng(0).normal(0, 0.01, len(T))


def curve(t, size, rate, height, slope):
    return size * np.exp(-rate * t) + height + slope * t


def test_errors_are_nested_as_the_parameters_and_print_as_a_table():
    _, expected = scipy.optimize.curve_fit(curve, T, NOISY)
    fit = least_squares(residuals, START, (T, NOISY))
    assert_allclose(fit.cov, expected, rtol=1e-4)
    assert_allclose([fit.stderr["rate"], *fit.stderr["trend"]], np.diag(expected)[1:] ** 0.5, 1e-4)
    assert_allclose(fit.covariance["size"]["trend"], expected[0, 2:], rtol=1e-4)
    assert_allclose(fit.covariance["trend"]["trend"], expected[2:, 2:], rtol=1e-4)
    rows = [line.split() for line in str(fit).splitlines()]
    assert [row[0] for row in rows[1:5]] == ["size", "rate", "trend[0]", "trend[1]"]
    assert rows[2][1:] == [f"{fit.x['rate']:.6g}", f"{fit.stderr['rate']:.3g}"]
    assert pickle.loads(pickle.dumps(fit)).stderr["rate"] == fit.stderr["rate"]


def test_the_errors_of_a_likelihood():
    def surprise(p, y):
        return np.sum((y - p["mean"]) ** 2) / (2 * p["spread"] ** 2) + len(y) * np.log(p["spread"])

    data, start = NOISY.copy(), {"mean": 1, "spread": 1}
    fit, late = (minimize(surprise, start, (data,), bounds=(0.1, None)) for _ in range(2))
    assert_allclose(list(fit.stderr.values()), NOISY.std() / np.sqrt([30, 60]), rtol=1e-4)
    data[:] = 0
    assert "error" in str(fit) and "error" not in str(late)
    with pytest.raises(ValueError, match="before changing"):
        late["stderr"]


def test_errors_at_a_bound_and_where_the_data_say_nothing():
    def line(p):
        return (p["a"] + p["b"]) * T + p["c"] + p["d"] * T**2 - NOISY

    start, bounds = dict.fromkeys("abcd", 0.0), {"d": (None, 0.1)}
    for fit in (
        least_squares(line, start, bounds=bounds, absolute_sigma=True),
        minimize(lambda p: np.sum(line(p) ** 2) / 2, start, bounds=bounds),
    ):
        expected = np.sqrt(np.sum(T**2) / len(T) ** 2 / T.var())
        assert_allclose(list(fit.stderr.values()), [np.inf, np.inf, expected, np.nan])


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"sigma": 1 + T, "absolute_sigma": True, "p0": [2, 1, 0, 0]},
        {"sigma": 0.5 ** np.abs(np.subtract.outer(T, T)), "bounds": (-1, [9, 9, 9, 1])},
    ],
)
def test_curve_fit_is_scipys(options):
    found = curve_fit(curve, pd.Series(T), list(NOISY), **options)
    for a, b in zip(found, scipy.optimize.curve_fit(curve, T, NOISY, **options), strict=True):
        assert_allclose(a, b, rtol=1e-3)
    assert "height" in str(found) and found.stderr.shape == (4,)


def test_curve_fit_by_name_and_its_refusals():
    start = {"slope": 0, "height": 0, "size": 1, "rate": 1}
    assert curve_fit(curve, T, Y, start, bounds={"rate": (0, 9)})[0]["size"] == pytest.approx(3)
    with pytest.raises(RuntimeError, match="not found"):
        curve_fit(curve, T, Y, maxfev=2)
    with pytest.raises(ValueError, match="NaN"):
        curve_fit(curve, T, Y * np.nan)


def test_a_derivative_of_ones_own():
    calls = []

    def slope(p, t, y):
        calls.append(p)
        return la.grad(squares)(p, t, y)

    def rows(p, t, y):
        calls.append(p)
        decay = np.exp(-p["rate"] * t)
        return np.stack([decay, -p["size"] * t * decay, 1 + 0 * t, t], 1)

    for fit, f, jac in (minimize, squares, slope), (least_squares, residuals, rows):
        calls.clear()
        for given in jac, "3-point":
            assert_fitted(fit(f, START, (T, Y), jac=given).x, 0.05)
        assert calls
    assert_fitted(minimize(la.value_and_grad(squares), START, (T, Y), jac=True, tol=1e-14).x)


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
