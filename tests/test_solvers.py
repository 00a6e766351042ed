"""SciPy's root finders, minimisers and integrals on nodes, and solvers of the user's own."""

import numpy as np
import pytest
import scipy.linalg
from helpers import numerical_gradient
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import lazyad as la
from lazyad.implicit import custom_fixed_point, custom_minimum, custom_root

P = np.array([0.7, 1.3])
T = np.linspace(0, 2, 9)
DATA = 2 * np.exp(-T) + 0.05 * np.cos(7 * T)
TIGHT = {"xtol": 1e-15, "ftol": 1e-15, "gtol": 1e-15}


def kepler(x, e, mean):
    return x - e * np.sin(x) - mean


def pair(x, p):
    return [x[0] ** 3 + p[0] * x[1] - 2, x[1] + np.tanh(x[0] * p[1]) - 3]


def bowl(x, p):
    return np.cosh(x[0] - p[0]) + (x[1] - p[1] * x[0]) ** 2 + 0.1 * x[1] ** 4


def bowl_and_slope(x, p):
    pull = 2 * (x[1] - p[1] * x[0])
    return bowl(x, p), np.array([np.sinh(x[0] - p[0]) - p[1] * pull, pull + 0.4 * x[1] ** 3])


def misfit(x, p):
    return x[0] * np.exp(-x[1] * T) - DATA ** p[0] - 0.1 * p[1] * T


def decay(t, size, rate):
    return size * np.exp(-rate * t)


def constrained(p):
    constraints = [
        {"type": "ineq", "fun": lambda x, r: r - x @ x, "args": (0.3 * p[1],)},
        {"type": "ineq", "fun": lambda x: x + 5},
    ]
    options = {"jac": True, "constraints": constraints, "tol": 1e-15}
    return optimize.minimize(bowl_and_slope, [0.1, 0.1], (p,), "SLSQP", **options).x


def on_a_line(p):
    line = optimize.NonlinearConstraint(lambda x: x[0] + p[0] * x[1], 2, 2, lambda x: [[1, p[0]]])
    options = {"jac": True, "constraints": line, "tol": 1e-15}
    return optimize.minimize(bowl_and_slope, [0.1, 0.1], (p,), "SLSQP", **options).x


def bounded(p):
    options = {"jac": True, "bounds": [(None, p[0] / 2), (0, None)], "tol": 1e-15}
    found = optimize.minimize(bowl_and_slope, [0.1, 0.1], (p,), **options)
    return found.x * found.fun


def fitted(p):
    x, covariance = optimize.curve_fit(decay, T, DATA ** p[0], sigma=1 + p[1] * T, **TIGHT)
    return x + 100 * covariance[0]


@custom_root(lambda x, a, q: a @ x + x @ a.T - q)
def lyapunov(a, q):
    return scipy.linalg.solve_continuous_lyapunov(a, q)


@custom_fixed_point(lambda x, p: {"a": np.cos(p[0] * x["b"][0]), "b": x["a"] * p / 3})
def iterated(p):
    a, b = 0.0, np.zeros(2)
    for _ in range(100):
        a, b = np.cos(p[0] * b[0]), a * p / 3
    return {"a": a, "b": b}


@custom_minimum(lambda x, p: np.sum((x - p**2) ** 2) + x[0] * x[1] / 9, bounds=(0, 1))
def projected(p):
    return np.array([p[0] ** 2 - 1 / 18, 1])


#: By name: a function of P, and how well differences of the plain call find its derivatives.
CASES = {
    "brentq": lambda p: optimize.brentq(kepler, 0, 4, (p[0], p[1]), xtol=1e-15),
    "bisect": lambda p: optimize.bisect(lambda x: kepler(x, *p), 0, 3 + p[0], xtol=1e-15),
    "newton": lambda p: optimize.newton(kepler, p[1], lambda x, e, _: 1 - e * np.cos(x), tuple(p)),
    "many_newtons": lambda p: optimize.newton(
        lambda x: kepler(x, p[0], p[1] * np.linspace(1, 2, 20)), np.full(20, 2.0), tol=1e-13
    ),
    "complex_newton": lambda p: np.imag(
        optimize.newton(lambda z: z**3 + p[0] * z + p[1], 1 + 1j, tol=1e-13)
    ),
    "root_scalar": lambda p: (
        optimize.root_scalar(
            lambda x: (kepler(x, *p), 1 - p[0] * np.cos(x)), x0=2.0, fprime=True
        ).root
    ),
    "fsolve": lambda p: optimize.fsolve(pair, [1, 2], p, xtol=1e-12),
    "root": lambda p: optimize.root(pair, [1, 2], (p,), tol=1e-12).x,
    "fixed_point": lambda p: optimize.fixed_point(lambda x: np.cos(p * x), [1, 1], xtol=1e-14),
    "minimize": lambda p: (
        optimize.minimize(bowl_and_slope, [0, 0], (p,), jac=True, options={"gtol": 1e-9}).x
    ),
    "bounds": bounded,
    "inequalities": constrained,
    "equality": on_a_line,
    "least_squares": lambda p: optimize.least_squares(misfit, [1, 1], args=(p,), **TIGHT).x,
    "robust_and_bounded": lambda p: (
        optimize.least_squares(
            misfit,
            [1, 0],
            "3-point",
            (-1, [5, 0.3]),
            loss="soft_l1",
            f_scale=0.1,
            args=(p,),
            **TIGHT,
        ).x
    ),
    "curve_fit": fitted,
    "quad": lambda p: integrate.quad(lambda x: np.exp(-p[0] * x * x), -p[0], p[1])[0],
    "infinite": lambda p: integrate.quad(lambda x, k: np.exp(-k * x) / (1 + x), p[1], np.inf, p[0])[
        0
    ],
    "singular": lambda p: integrate.quad(lambda x: np.cos(p[1] * x) * x ** (p[0] - 1), 0, 1)[0],
    "weighted": lambda p: integrate.quad(lambda x: p[1] ** (p[0] * x), 0, 1, weight="sin", wvar=9)[
        0
    ],
    "complex": lambda p: np.imag(
        integrate.quad(lambda x: np.exp((1j * p[0] - p[1]) * x), 0, 1, complex_func=True)[0]
    ),
    "quad_vec": lambda p: integrate.quad_vec(lambda x: np.sin(p[0] * x * T[:3]), 0, p[1])[0],
    "dblquad": lambda p: integrate.dblquad(
        lambda y, x: np.exp(-p[0] * x * y), 0, p[1], 0, lambda x: p[0] * x
    )[0],
    "root_of_an_integral": lambda p: optimize.brentq(
        lambda b: integrate.quad(lambda x: np.exp(p[0] * x * x), 0, b)[0] - p[1], 0, 2, xtol=1e-15
    ),
    "custom_root": lambda p: lyapunov(np.array([[p[0], 0.2], [p[1], 3]]), np.eye(2) * p[1]),
    "custom_fixed_point": lambda p: iterated(p)["b"],
    "custom_minimum": projected,
}
# These solvers difference their callbacks, or stop where a loss stops falling.
ROUGH = "minimize bounds inequalities equality least_squares robust_and_bounded curve_fit"


def scalar(f):
    return lambda p: np.sum(np.sin(1 + np.ravel(f(p))))


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives_eager_and_compiled(name):
    f = scalar(CASES[name])
    step, rtol = (1e-3, 1e-4) if name in ROUGH.split() else (1e-5, 1e-6)
    eager = la.value_and_grad(f)
    compiled = la.jit(eager)
    for point in P, 1.01 * P:
        expected = numerical_gradient(f, point, step)
        for value, grad in eager(point), compiled(point):
            assert value == pytest.approx(f(point), rel=rtol / 100)
            assert_allclose(grad, expected, atol=rtol * np.abs(expected).max())
    assert len(compiled._lazyad_jit.traces) == 1
    assert la.jvp(f, (point,), (P,))[1] == pytest.approx(grad @ P, rel=1e-6)
    second = (eager(P + step * P)[1] - eager(P - step * P)[1]) / (2 * step)
    assert_allclose(la.hessian(f)(P) @ P, second, atol=10 * rtol * np.abs(second).max())
