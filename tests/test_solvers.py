"""SciPy's root finders, minimisers and integrals on nodes, and solvers of the user's own."""

import math

import numpy as np
import pytest
import scipy.linalg
from helpers import numerical_gradient, versions
from numpy.testing import assert_allclose
from scipy import integrate, optimize

import lazyad as la
from lazyad.implicit import custom_fixed_point, custom_minimum, custom_root
from lazyad.ops.control.primitives import record_branch, record_loop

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


def both(f, point):
    """Return the gradient, after checking that a replay of it gives the same."""
    compiled, found = la.jit(la.grad(f)), la.grad(f)(point)
    compiled(1.001 * point)
    assert_allclose(compiled(point), found, rtol=1e-7, atol=1e-12)
    return found


@pytest.mark.parametrize(
    "solve",
    [
        lambda f: optimize.brenth(f, 0, 3),
        lambda f: optimize.ridder(f, 0, 3),
        lambda f: optimize.toms748(f, 0, 3),
        lambda f: optimize.root_scalar(f, bracket=(0, 3)).root,
        lambda f: optimize.root(f, 1.0, method="lm").x[0],
        lambda f: optimize.root(f, [1.0], method="broyden1", tol=1e-10).x[0],
        lambda f: optimize.newton_krylov(f, [1.0], f_tol=1e-10)[0],
        lambda f: optimize.leastsq(f, 1.0)[0][0],
        lambda f: optimize.minimize_scalar(lambda x: f(x) ** 2, (1, 2)).x,
        lambda f: optimize.fminbound(lambda x: f(x) ** 2, 0, 3, xtol=1e-9),
        lambda f: optimize.fmin_bfgs(lambda x: f(x) ** 2, 1.0, disp=False)[0],
        lambda f: optimize.golden(lambda x: abs(f(x)), brack=(1, 2)),
        lambda f: optimize.minimize(lambda x: abs(f(x[0])), [1.0], (), "Nelder-Mead", tol=1e-9).x[
            0
        ],
    ],
)
def test_other_ways_to_a_cube_root(solve):
    assert both(lambda p: solve(lambda x: x**3 - p), 2.0) == pytest.approx(2 ** (1 / 3) / 6, 1e-5)


def test_what_holds_a_minimum():
    def clipped(p):
        return optimize.minimize_scalar(lambda x: (x - p[0]) ** 2, bounds=(0, p[1])).x

    def median(p):
        return optimize.golden(lambda x: np.sum(np.abs(x - p)), brack=(0, 1), tol=1e-12)

    def shrunk(p):
        return optimize.golden(lambda x: (x - p[0]) ** 2 / 2 + np.maximum(x - p[1], 0), tol=1e-12)

    def tiny(p):  # all of it lies within a solver's tolerance of the bounds
        f = lambda x: 1e6 * np.array([[1, 0.9], [0, 0.4]]) @ (x - 1e-6 * p)  # noqa: E731
        return 1e6 * optimize.least_squares(f, [1e-6, 1e-6], bounds=(0, 1), **TIGHT).x[1]

    assert_allclose(both(clipped, P), [1, 0], atol=1e-9)
    assert_allclose(both(clipped, P[::-1]), [0, 1], atol=1e-9)
    assert_allclose(both(median, np.array([3.0, 1, 1.0001, 0, 5])), [0, 0, 1, 0, 0], atol=1e-9)
    assert_allclose(both(shrunk, P[::-1]), [0, 1], atol=1e-9)
    assert_allclose(both(shrunk, np.array([1.7003, 0.7])), [1, 0], atol=1e-9)
    assert_allclose(both(tiny, np.array([5.0, 0.1])), [0, 1], atol=1e-6)
    smooth = lambda p: optimize.brent(lambda x: abs(x) ** 2 + (x - p) ** 2)  # noqa: E731
    assert la.grad(smooth)(1e-9) == pytest.approx(0.5)


@pytest.mark.parametrize("seed", [0, 7, 12])
def test_corners_of_linear_constraints(seed):
    random = np.random.default_rng(seed)
    a, p = random.normal(size=(7, 4)), random.normal(size=7) * random.choice([0.3, 3])
    faces, direction, cost = (random.normal(size=size) for size in ((6, 4), 7, 4))

    def on_a_simplex(p):
        def squares(x):
            return np.sum((a @ x - p) ** 2), 2 * a.T @ (a @ x - p)

        options = {"constraints": optimize.LinearConstraint(np.ones(4), 1, 1), "tol": 1e-13}
        return optimize.minimize(squares, np.ones(4) / 4, jac=True, bounds=[(0, 1)] * 4, **options)

    def linear(p):
        options = {
            "constraints": optimize.LinearConstraint(faces, ub=0.3 + p[:6] ** 2),
            "tol": 1e-13,
        }
        return optimize.minimize(lambda x: cost @ x, np.zeros(4), bounds=[(-1, 1)] * 4, **options)

    for solve in on_a_simplex, linear:
        f = scalar(lambda p: solve(p).x)  # noqa: B023
        expected = (f(p + 1e-4 * direction) - f(p - 1e-4 * direction)) / 2e-4
        assert la.grad(f)(p) @ direction == pytest.approx(expected, abs=1e-4)


def test_many_unknowns_need_no_matrix():
    def energy(x, p):
        return np.sum(np.cosh(x) - p * x) + np.sum(np.diff(x) ** 2) / 2

    def f(p):
        options = {"bounds": optimize.Bounds(0.2, 5), "options": {"ftol": 1e-15, "gtol": 1e-9}}
        found = optimize.minimize(
            la.value_and_grad(energy), np.ones(p.size), (p,), jac=True, **options
        )
        return np.sum(found.x**2)

    p = 0.5 + np.cos(np.arange(6000) / 9)
    expected = (f(p * 1.001) - f(p * 0.999)) / 2e-3
    assert la.grad(f)(p) @ p == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    ("f", "cause"),
    [
        (lambda p: optimize.newton(lambda x: x**9 - p, 9.0, maxiter=3, disp=False), "converge"),
        (lambda p: optimize.fsolve(lambda x: np.exp(x) + p, 1.0)[0], "converge"),
        (lambda p: optimize.newton(lambda x: (x - 1) ** 2 + (p - 2), 3.0), "singular"),
        (lambda p: optimize.brentq(lambda x: 1 / (x - p - 0.1), 0, 3), "singular"),
        (lambda p: optimize.brentq(lambda x: np.sign(x - p) + x / 9, 0, 3), "converge"),
        (lambda p: optimize.minimize(lambda x: (x[0] + x[1] - p) ** 2, [0, 0]).x[0], "singular"),
        (lambda p: integrate.quad(lambda x: p / x, 0, 1)[0], "converge"),
        (lambda p: integrate.quad(lambda x: (p - x) ** -0.5, 0, p)[0], "change of variables"),
        (lambda p: integrate.quad(lambda x: (p - x) ** -0.05, 0, p)[0], "change of variables"),
        (lambda p: integrate.quad(lambda x: lookup(x - p + 1), 0, 2.5)[0], "jumps at 2,"),
        (lambda p: integrate.quad(lambda x: 1.0 * (x < p) + (x < 2), 0, 3)[0], "jumps at 2,"),
        (la.grad(lambda p: integrate.quad(lambda x: x * (x < p), 0, 3)[0]), "jumps at 2,"),
    ],
)
@pytest.mark.filterwarnings("ignore")
def test_no_gradient_where_the_theorem_fails(f, cause):
    for step in la.grad(f), la.jit(la.grad(f)):
        with pytest.raises(la.SolverError, match=f"(?s)(?=.*{cause})(?=.*test_solvers.py)"):
            step(2.0)


def test_a_gradient_is_more_accurate_than_a_rough_root():
    def f(p):
        return optimize.bisect(lambda x: x**3 - p, 0, 3, xtol=1e-3)

    assert abs(f(8.0) - 2) > 1e-4 and la.grad(f)(8.0) == pytest.approx(1 / 12, rel=1e-6)


def test_a_jump_is_found_inside_regions():
    def f(p, height):
        def integrand(x):
            def ramp():
                return [np.where(x < p, 0, height + x - p)[()]]

            def add(k, total):
                return np.True_, total + record_branch(k > 0, ramp, lambda: [total * 0])[0]

            return record_loop(2, add, [x * 0])[1]

        return integrate.quad(integrand, 0, 3)[0]

    assert la.grad(f)(1.0, 0) == pytest.approx(-2)
    assert la.grad(f)(1.0, 1) == pytest.approx(-3)


@pytest.mark.parametrize(
    ("integrand", "expected"),
    [
        (lambda x, p: np.where(x**2 < p[0], x * p[1], 0), [0.65, 0.35]),
        (lambda x, p: np.heaviside(x - p[0], 0) * x + np.sign(p[1] - x), [-0.7, 2]),
        (lambda x, p: np.floor(x / p[0]), [-3, 0]),
        (lambda x, p: np.searchsorted(p, x) * x, [-0.7, -1.3]),
    ],
)
def test_a_jump_that_moves_adds_its_height(integrand, expected):
    found = both(lambda p: integrate.quad(integrand, 2, 0, (p,), limit=200)[0], P)
    assert_allclose(-found, expected, atol=1e-7)


def test_the_second_derivative_of_an_integrand_with_a_kink():
    area = la.hessian(lambda p: integrate.quad(lambda x: abs(x - p), 0, 3)[0])
    assert [area(1.1), area(1.5)] == pytest.approx([2, 2])


def test_a_replay_checks_again():
    step = la.jit(la.grad(lambda p: optimize.root(lambda x: x * x - p, 1.0).x[0]))
    assert step(4.0) == pytest.approx(0.25)
    with pytest.raises(la.SolverError):
        step(-4.0)
    with pytest.raises(ValueError, match="different signs"):
        la.grad(lambda p: optimize.brentq(lambda x: x - p, 0, 1))(2.0)


def test_kinks_and_fixed_jumps_in_an_integrand():
    def f(p):
        def ramp(x):
            return np.where(x > p[0], x - p[0], 0) + p[1] * (x > 0.25)

        def step(x):
            return np.where(x < p[0], 3, 1)

        split = integrate.quad(step, 0, p[0])[0] + integrate.quad(step, p[0], 1)[0]
        return integrate.quad(ramp, 0, 1)[0] + split

    assert_allclose(both(f, P), [2 - 0.3, 0.75], rtol=1e-7)


def lookup(x):
    return {0: 1.0, 1: 3.0}.get(int(x), 4.0)


def test_a_callback_that_python_has_to_run():
    def f(p):
        area = integrate.quad(lambda x: np.sin(p[0] * x) * lookup(x), 0, p[1], points=[1])[0]
        return optimize.brentq(lambda x: x**3 * lookup(x) - 9 * area * p[1], 0, 3, xtol=1e-14)

    expected = numerical_gradient(f, P)
    assert_allclose(la.grad(f)(P), expected, rtol=1e-6)
    assert la.jvp(f, (P,), (P,))[1] == pytest.approx(expected @ P)
    second = (la.grad(f)(P * 1.0001) - la.grad(f)(P * 0.9999)) / 2e-4
    assert_allclose(la.hessian(f)(P) @ P, second, rtol=1e-5)
    assert_allclose(la.vmap(la.grad(f))(np.stack([P * 1.01, P]))[1], expected, rtol=1e-6)
    compiled = la.jit(la.grad(f))
    with pytest.warns(la.UncompiledWarning, match="solver's callback"):
        compiled(1.01 * P)
    assert_allclose(compiled(P), expected, rtol=1e-6)


def test_a_callback_is_differentiated_as_it_was():
    def f(p, factor):
        total = 0
        for k in 1.0, 2.0:
            total += integrate.quad(lambda x: np.sin(k * p * x) * factor(x), 0, 0.9)[0]  # noqa: B023
        return total

    expected = numerical_gradient(lambda p: f(p, np.exp), 0.7)
    assert la.grad(f)(0.7, np.exp) == pytest.approx(expected)
    with pytest.raises(la.UnsupportedError, match="has changed since"):
        la.grad(f)(0.7, lookup)


def test_a_callback_may_fill_a_cache_but_not_remember():
    def f(p, kind):
        seen, random = {}, np.random.default_rng(0)

        def integrand(x):
            seen["cache"], before = seen.get("cache", 2 * p), seen.get("last", 0.0)
            seen["last"] = x
            return (
                x * {"cache": seen["cache"], "last": p * before, "draw": p * random.random()}[kind]
            )

        return integrate.quad(integrand, 0, 1)[0]

    assert la.grad(f)(1.0, "cache") == pytest.approx(1)
    for kind in "last", "draw":
        with pytest.raises(la.UnsupportedError, match="each time"):
            la.grad(f)(1.0, kind)


def test_a_callback_may_handle_an_exception():
    def excess(x, p):
        try:
            return math.log(x) - p
        except ValueError:
            return -9.0

    assert la.grad(lambda p: optimize.brentq(excess, -1, 9, p))(1.0) == pytest.approx(np.e)


def test_with_no_node_it_is_scipys_own_call():
    def f(p):
        calls = []
        found = optimize.minimize(lambda x: calls.append(1) or (x[0] - 2) ** 2, [0.0])
        assert type(found) is optimize.OptimizeResult and len(calls) == found.nfev
        return p * found.x[0] * integrate.quad(np.cos, 0, 1)[0]

    def met_late(p):
        return integrate.quad(lambda x: p * (x - 0.9) if x > 0.9 else 0.0, 0, 1)[0]

    assert la.grad(f)(3.0) == f(1.0)
    assert la.grad(met_late)(2.0) == pytest.approx(0.005)


def test_the_rest_of_a_result():
    def f(p, read):
        found = optimize.least_squares(misfit, [1, 1], args=(p,))
        assert isinstance(found, optimize.OptimizeResult) and "x" in found and "y" not in found
        return read(found) if found.success else 0.0

    for read in (lambda r: r.cost), (lambda r: np.sum(r.jac)), (lambda r: r["fun"][1] * r.nfev):
        value, grad = la.value_and_grad(f)(P, read)
        assert value == pytest.approx(f(P, read), rel=1e-5)
        assert_allclose(grad, numerical_gradient(lambda p: f(p, read), P, 1e-3), 1e-2)  # noqa: B023
    assert (
        la.grad(f)(P, lambda r: 1.0 * (" termination" in r.message and "nfev" in repr(r)))[0] == 0
    )
    with pytest.raises(la.MissingRuleError, match="iterations"):
        la.grad(lambda p: optimize.minimize(bowl, [0, 0], (p,)).hess_inv[0, 0])(P)


def test_a_batch_of_roots_takes_no_node_for_each():
    def anomaly(e, mean):
        return optimize.brentq(kepler, 0, 4, (e, mean))

    def f(e, means):
        return np.sum(la.vmap(anomaly, (None, 0))(e, means))

    means = np.linspace(0.1, 3, 50)
    x = np.array([anomaly(0.7, mean) for mean in means])
    compiled = la.jit(la.grad(f))
    assert compiled(0.7, means) == pytest.approx(np.sum(np.sin(x) / (1 - 0.7 * np.cos(x))))
    assert sum(versions(compiled)[0].plan.summary.fallbacks.values()) <= 3


def test_a_graph_of_variables_solves_again():
    p = la.Variable(8.0)
    with la.trace():
        x = optimize.brentq(lambda x: x**3 - p, 0, 9)
    p.value = 27.0
    x.backward()
    assert (x.value, p.grad) == pytest.approx((3, 1 / 27))


def test_a_solver_of_ones_own_is_checked():
    products = []

    def dense(product, b):
        products.append(b)
        return np.linalg.solve(np.stack([product(unit) for unit in np.eye(len(b))], 1), b)

    def residual(x, p, *, power):
        return x**power - p

    right = custom_root(residual, linear_solve=dense)(lambda p, power: p ** (1 / power))
    assert_allclose(both(lambda p: np.sum(right(p, power=2)), P), 0.5 / P**0.5)
    assert products and right(4.0, power=2) == 2
    with pytest.raises(la.SolverError, match="converge"):
        la.grad(lambda p: custom_root(residual)(lambda p, power: p)(p, power=2))(3.0)
    with pytest.raises(la.UnsupportedError, match="not among its arguments"):
        la.grad(lambda p: custom_root(lambda x: x - p)(lambda: 1 * p)())(3.0)


def test_a_solver_with_no_rule_refuses():
    with pytest.raises(la.UnsupportedError, match="no rule"):
        la.grad(lambda p: optimize.brute(lambda x: (x[0] - p) ** 2, [(0, 3)])[0])(2.0)
