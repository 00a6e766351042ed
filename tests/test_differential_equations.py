"""solve_ivp and odeint on nodes."""

import math

import numpy as np
import pytest
import scipy.linalg
from helpers import numerical_gradient
from numpy.testing import assert_allclose
from scipy import integrate, optimize, sparse

import lazyad as la
from lazyad.ops.control import primitives
from lazyad.scipy.integrate import flow, marching, trajectories

P = np.array([0.7, 1.3])
TIMES = np.linspace(0, 2, 5)
TIGHT = {"rtol": 1e-9, "atol": 1e-11}


@pytest.fixture(params=["sensitivities", "adjoint"])
def way(request, monkeypatch):
    if request.param == "adjoint":
        monkeypatch.setattr(flow, "_FEW_INPUTS", 0)
        monkeypatch.setattr(flow, "_SEVERAL_INPUTS", 0)
    return request.param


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


@pytest.fixture
def native_runs(monkeypatch):
    """List the kinds of the runs that have gone through compiled code from end to end."""
    runs, original = [], marching._Runner._natively

    def natively(self, *arrays):
        with monkeypatch.context() as patch:
            patch.setattr(primitives.LOOP, "forward", None)
            runs.append(self.run.__name__)
            return original(self, *arrays)

    monkeypatch.setattr(marching._Runner, "_natively", natively)
    return runs


@pytest.mark.parametrize("method", ["RK45", "Radau"])
def test_compiled_is_eager(method, way, native_runs):
    f = scalar(lambda p: swung(p, method, t_eval=None, rtol=1e-7).y[:, -1])
    compiled = la.jit(la.value_and_grad(f))
    for point in P, 2 * P:
        value, grad = compiled(point)
        assert value == pytest.approx(f(point), rel=1e-7)
        assert_allclose(grad, numerical_gradient(scalar(CASES["last"]), point, 1e-4), rtol=1e-5)
    assert len(compiled._lazyad_jit.traces) == 1
    assert set(native_runs) == {"_forwards", "_backwards" if way == "adjoint" else "_forwards"}


@pytest.mark.parametrize("name", ["dense", "odeint", "terminal", "events"])
def test_one_trace_serves_other_parameters(name):
    f = scalar(CASES[name])
    compiled = la.jit(la.grad(f))
    for point in P, 1.1 * P:
        assert_allclose(compiled(point), numerical_gradient(f, point, 1e-4), rtol=1e-5)
    assert len(compiled._lazyad_jit.traces) == 1


@pytest.mark.parametrize("method", ["RK45", "DOP853", "Radau", "LSODA"])
def test_a_solution_at_rest_has_a_sensitivity_that_is_not(method, way):
    def f(p):
        def forced(t, y):
            return [y[1], -25 * y[0], p[1] * np.cos(9 * t)]

        return np.sum(integrate.solve_ivp(forced, (0, 2), [p[0], 0, 0], method, [2], rtol=1e-6).y)

    expected = [np.cos(10) - 5 * np.sin(10), np.sin(18) / 9]
    assert_allclose(la.grad(f)(np.zeros(2)), expected, atol=3e-5)


@pytest.mark.parametrize("method", ["Radau", "BDF", "LSODA"])
def test_a_stiff_equation_is_stable(method, way):
    def f(p):
        def slaved(t, y):
            return [-1e7 * (y[0] - np.sin(p[0] * t)), p[1] * y[0] ** 2]

        return np.sum(integrate.solve_ivp(slaved, (0, 2), [1, 0], method, TIMES[1:], rtol=1e-5).y)

    def limit(p, t=TIMES[1:]):
        return np.sum(np.sin(p[0] * t) + p[1] * (t / 2 - np.sin(2 * p[0] * t) / 4 / p[0]))

    assert_allclose(la.grad(f)(P), numerical_gradient(limit, P), rtol=3e-5)


def test_transients_far_briefer_than_the_span(way):
    def f(p):
        def decay(t, y):
            return [-1e7 * p[0] * y[0], 1e7 * p[1] * y[0] - 1e-11 * y[1]]

        options = {"t_eval": [1e11], "rtol": 1e-5, "atol": 1e-8}
        return np.sum(integrate.solve_ivp(decay, (0, 1e11), [1, 0], "Radau", **options).y)

    assert_allclose(la.grad(f)(P), np.array([-P[1] / P[0], 1]) / P[0] / np.e, rtol=1e-5)


@pytest.mark.parametrize("is_hinted", [False, True])
def test_a_large_stiff_system_stays_sparse(is_hinted, monkeypatch):
    size = 300
    x = np.arange(1, size + 1) / (size + 1)
    pattern = sparse.diags_array([1.0] * 3, offsets=[-1, 0, 1], shape=(size, size))

    def f(k):
        def heat(t, u):
            return k * np.diff(np.pad(u, 1), 2) * (size + 1) ** 2

        options = {"jac_sparsity": pattern if is_hinted else None, "rtol": 1e-6, "atol": 1e-9}
        return np.mean(
            integrate.solve_ivp(heat, (0, 0.1), np.sin(np.pi * x), "Radau", **options).y[:, -1]
        )

    expected = -0.1 * np.pi**2 * f(np.ones(size))
    monkeypatch.setattr(scipy.linalg, "lu_factor", None)
    assert np.sum(la.grad(f)(np.ones(size))) == pytest.approx(expected, rel=1e-4)


def test_a_pulse_that_the_solution_met_is_not_missed(way):
    def f(dose):
        def dosed(t, y):
            return [np.sin(99 * t) * np.exp(-((t - 5) ** 2)), dose * np.exp(-1e4 * (t - 5) ** 2)]

        return integrate.solve_ivp(dosed, (0, 10), [0, 0], rtol=1e-6).y[1, -1]

    assert la.grad(f)(1.0) == pytest.approx(np.sqrt(np.pi) / 100, rel=1e-3)


def test_steps_that_are_not_kept_are_taken_again(way, monkeypatch):
    def f(p):
        times = np.linspace(0, 9, 700)
        return np.sum(
            integrate.solve_ivp(swing, (0, 9), p, "RK23", times, args=[p], rtol=1e-5).y ** 2
        )

    monkeypatch.setattr(trajectories, "_KEPT_BYTES", 0)
    monkeypatch.setattr(marching, "capacity", lambda *_: 9)
    monkeypatch.setattr(marching, "_ATTEMPTS_BEFORE_COMPILING", np.inf)
    assert_allclose(la.grad(f)(P), numerical_gradient(f, P), rtol=1e-3)


def test_the_result_is_scipys():
    def f(p):
        found = swung(p, t_eval=None, dense_output=True, rtol=1e-4)
        assert isinstance(found.y, np.ndarray) and isinstance(found.sol, integrate.OdeSolution)
        assert found.success and found.t_events is None and "successfully" in found.message
        angle, _ = found.y
        sizes = [found.nfev, found.status, len(found.t), *found.y.shape, len(found.sol.ts)]
        return angle[-1], (np.array(sizes), found.t, found.y, angle, found.sol.t_min)

    for found, expected in zip(la.grad(f, has_aux=True)(P)[1], f(P)[1], strict=True):
        assert_allclose(found, expected, rtol=1e-9, strict=True)
    with pytest.raises(ValueError, match="not within"):
        la.grad(lambda p: swung(p, t_eval=[1, 9]).y[0, 0])(P)


def test_writes_to_the_result_act_as_on_scipys():
    def f(p):
        found = swung(p, t_eval=None, rtol=1e-4)
        angle, last = found.y[0], found.y[:, -1]
        last[0] += p[0]
        before = angle[-1], found.y[..., -1].sum(), np.sum(angle)
        angle *= 2
        last[1] = 7
        found.y[1] -= 1
        return np.concatenate([before, last, angle, found.y[1]])

    assert_allclose(la.vjp(f, P)[0], f(P), rtol=1e-9)
    assert_allclose(la.jit(f)(P), f(P), rtol=1e-9)


@pytest.mark.parametrize("method", ["RK45", "BDF"])
def test_a_failure_is_reported_as_scipy_does_and_has_no_gradient(method):
    def solved(p):
        return integrate.solve_ivp(lambda t, y: p * y**2, (0, 1), [1], method, [0.1, 1])

    def f(p):
        return found.y[0, -1] if (found := solved(p)).success else p * found.y.size

    compiled = la.jit(la.grad(f))
    assert [compiled(0.5), compiled(2.0), la.grad(f)(2.0)] == pytest.approx([4, 1, 1], rel=0.01)
    with pytest.raises(la.SolverError, match="failed"):
        la.grad(lambda p: solved(p).y[0, -1])(2.0)


def switched(t, y, p):
    return np.where(t < p[1], -p[0] * y, 1 - y)


def test_a_jump_whose_time_varies(way):
    def whole(p):
        return integrate.solve_ivp(switched, (0, 2), [1], args=[p], **TIGHT).y[0, -1]

    def split(p):
        first = integrate.solve_ivp(switched, (0, p[1]), [1], args=[p], **TIGHT)
        return integrate.solve_ivp(switched, (p[1], 2), first.y[:, -1], args=[p], **TIGHT).y[0, -1]

    def exact(p):
        return 1 + np.expm1(-p[0] * p[1]) * np.exp(p[1] - 2)

    for f in whole, split:
        assert_allclose(la.grad(f)(P), la.grad(exact)(P), rtol=1e-6)
    assert_allclose(la.hessian(split)(P), la.hessian(exact)(P), rtol=1e-5)
    with pytest.raises(la.SolverError, match=r"jumps at t = 1\.3, so that only a first"):
        la.hessian(whole)(P)


@pytest.mark.parametrize(("method", "end"), [("RK45", -3), ("Radau", 3)])
def test_jumps_at_thresholds_of_the_state(method, end, way):
    def f(p):
        def tank(t, y):  # it runs dry, and a valve opens on the way
            flow = np.where(y[0] > 0, p[0] + (y[0] < p[1] / 2), 0) * np.sign(end)
            return [-flow, y[0] * np.cos(t)]

        times = np.linspace(0, end, 7)
        return np.sum(integrate.solve_ivp(tank, (0, end), p[::-1], method, times, **TIGHT).y ** 2)

    assert_allclose(la.grad(f)(P), numerical_gradient(f, P, 1e-3), rtol=2e-4)
    assert la.jvp(f, (P,), (P,))[1] == pytest.approx(la.grad(f)(P) @ P, rel=1e-6)


def test_pythons_own_decisions_compile(way, native_runs):
    rain = np.cos(np.arange(9.0)) ** 2

    def store(t, y, p):
        if t < p[0]:
            return [0]
        return [rain[int(t)] - max(y[0] - p[1], 0)]

    def f(p):
        return integrate.solve_ivp(store, (0, 4), [1], args=[p], **TIGHT).y[0, -1]

    assert_allclose(la.jit(la.grad(f))(P), numerical_gradient(f, P, 1e-3), rtol=1e-3)
    assert native_runs


def test_a_slope_that_is_not_known_at_a_jump_is_refused():
    def sliding(p):
        return integrate.solve_ivp(lambda t, y: 0.5 - np.sign(y - p), (0, 1), [0]).y[0, -1]

    def stopped(p):
        def reaches(t, y):
            return y[0] - p

        rising = lambda t, y: np.where(y < p, 1, 2)  # noqa: E731
        return integrate.solve_ivp(rising, (0, 2), [0], events=reaches, **TIGHT).t_events[0][0]

    for f, cause in (sliding, "slides"), (stopped, "at a jump"):
        with pytest.raises(la.SolverError, match=cause):
            la.grad(f)(1.0)


def test_a_right_hand_side_as_users_write_it(way):
    out = np.empty(2)

    def filling(y, t, p):
        out[0], out[1] = y[1], -p[0] * math.sin(y[0]) + max(y[1], 0) * p[1]
        return out

    def making(y, t, p):
        slope = np.empty(2)
        slope[0], slope[1] = y[1], -p[0] * y[0] * p[1]
        return slope

    def from_a_table(y, t, p):
        return y[1], -p[0] * y[0] + p[1] * {0: 1.0}.get(int(t), 1.0)

    for rhs in filling, making, from_a_table:
        f = scalar(lambda p: integrate.odeint(rhs, [1, 0], TIMES, (p,)))  # noqa: B023
        assert_allclose(la.grad(f)(P), numerical_gradient(f, P, 1e-3), rtol=1e-4)


def test_a_batch_a_jacobian_and_a_root_of_a_solution(way):
    def shot(p):
        found = swung(p, t_eval=None, dense_output=True)
        return optimize.brentq(lambda t: found.sol(t)[0] - 1, 1, 3, xtol=1e-14)

    rows = la.jacobian(CASES["times"])(P)
    assert_allclose(rows @ P, (swung(1.0001 * P).y - swung(0.9999 * P).y) / 2e-4, atol=1e-6)
    grads = la.vmap(la.grad(shot))(np.stack([P, 1.1 * P]))
    assert_allclose(grads[1], numerical_gradient(shot, 1.1 * P, 1e-4), rtol=1e-5)
