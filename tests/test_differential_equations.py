"""solve_ivp and odeint on nodes."""

import numpy as np
import pytest
from helpers import numerical_gradient
from numpy.testing import assert_allclose
from scipy import integrate

import lazyad as la
from lazyad.scipy.integrate import flow

P = np.array([0.7, 1.3])
TIMES = np.linspace(0, 2, 5)
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture(params=["sensitivities", "adjoint"])
def way(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(flow, "_FEW_INPUTS", 0)
        monkeypatch.setattr(flow, "_SEVERAL_INPUTS", 0)


def swing(t, y, p):
    return [y[1], -p[0] * np.sin(y[0]) - 0.2 * y[1] + np.cos(p[1] * t)]


def swung(p, method="RK45", **options):
    span, times = (0.1 * p[0], 3.0), p[1] * (0.5 + TIMES / 2)
    options = {"t_eval": times, **TIGHT, **options}
    return integrate.solve_ivp(swing, span, [p[1], 0], method, args=(p,), **options)


def fall(p, terminal=True):
    def lands(t, y):
        return y[0] - 0.1 * p[0]

    def turns(t, y):
        return y[1]

    lands.terminal, lands.direction = terminal, -1
    return integrate.solve_ivp(
        lambda t, y: [y[1], -p[1] - p[0] * y[1]], (0, 4), [1, 1], events=[turns, lands], **TIGHT
    )


def events(p):
    found = fall(p, terminal=False)
    return np.concatenate([*found.t_events, found.y_events[1][0]])


def spin(p):
    energy = np.array([[p[0], 1j * p[1]], [-1j * p[1], 0]])
    found = integrate.solve_ivp(lambda t, y: -1j * energy @ y, (0, 2), [1j, 0], **TIGHT)
    return np.real(found.y[:, -1] * (1 + 2j))


CASES = {
    "times": lambda p: swung(p).y,
    "last": lambda p: swung(p, t_eval=None).y[:, -1],
    "dense": lambda p: swung(p, t_eval=None, dense_output=True).sol(p[::-1]),
    "backwards": lambda p: (
        integrate.solve_ivp(swing, (p[1], -1), p, t_eval=[1, 0], args=[p], **TIGHT).y
    ),
    "odeint": lambda p: integrate.odeint(lambda y, t: swing(t, y, p), p, p[0] + TIMES, **TIGHT),
    "terminal": lambda p: (found := fall(p)).t[-1] * found.y[1][-1],
    "events": events,
    "complex": spin,
}


def scalar(f):
    return lambda p: np.sum(np.sin(1 + np.ravel(f(p))))


@pytest.mark.parametrize("name", CASES)
def test_two_derivatives(name, way):
    f = scalar(CASES[name])
    value, grad = la.value_and_grad(f)(P)
    assert value == pytest.approx(f(P), rel=1e-10)
    assert_allclose(grad, numerical_gradient(f, P, 1e-4), rtol=1e-5)
    assert la.jvp(f, (P,), (P,))[1] == pytest.approx(grad @ P, rel=1e-6)
    second = (la.grad(f)(P * 1.0001) - la.grad(f)(P * 0.9999)) / 2e-4
    assert_allclose(la.hvp(f, (P,), (P,)), second, rtol=1e-4)


@pytest.mark.parametrize("method", ["RK23", "RK45", "DOP853", "Radau", "BDF", "LSODA"])
def test_every_method(method, way):
    def f(p):
        return scalar(lambda p: swung(p, method, rtol=1e-6, atol=1e-8).y)(p)

    value, grad = la.value_and_grad(f)(P)
    assert value == pytest.approx(f(P), rel=1e-7 if method == "Radau" else 1e-12)
    assert_allclose(grad, numerical_gradient(scalar(CASES["times"]), P, 1e-4), rtol=2e-5)
