"""Forward mode, against finite differences of plain NumPy."""

import gc
import math
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal
from test_ops import every_sample, prepare, with_fixed_integers

import lazyad as la
from lazyad.graph import cache
from lazyad.graph.ledger import Source
from lazyad.graph.subgraphs import Form, staged
from lazyad.ops import tangents
from lazyad.ops.batching import Operand, inline_batched

rng = np.random.default_rng(0)
X, V, W = rng.normal(size=(3, 4))
A = rng.normal(size=(4, 4))
both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


def slope(f, x, v, h=1e-4):
    a, b, c, d = (np.asarray(f(x + k * h * v)) for k in (-2, -1, 1, 2))
    return (8 * (c - b) - (d - a)) / (12 * h)


def tangent(f, v):
    return lambda x: la.jvp(f, (x,), (v,))[1]


def cube(x):
    return x**3


la.gradient.register(cube)(lambda g, y, x: (3 * g * x * x,))


def users(x):
    return la.register(cube, x) if isinstance(x, la.AbstractNode) else cube(x)


def stencil(x):
    u, v = np.zeros(6), np.ones(6)
    u[1:-1] = x
    for _ in range(3):
        old, kept = u.copy(), u + 1
        u[1:-1] += 0.1 * (old[2:] - old[:-2]) * u[1:-1]
        u[0] = u[1] * kept[2]
        np.add.at(v, [0, 0, 3], u[1:4])
        u, v = v, u
    return u * v


def spd(x):
    return np.outer(x, x) + np.diag([1.0, 2, 3, 4])


PROGRAMS = {
    "elementwise": lambda x: np.sin(x) * x / (2 + np.cos(x)) - 3 * x[0] + np.hypot(x, 2) / 4,
    "broadcast": lambda x: x[0] + A - np.maximum(x[:, None], A) * np.where(x > 0, x, 2.0),
    "linear": lambda x: np.cumsum(np.concatenate([x[::-1], W, x[[0, 0]]]).reshape(2, 5).T, 0),
    "products": lambda x: (A * x) @ np.sin(x) + np.convolve(x, x * W)[1:5] + np.trace(A * x),
    "reductions": lambda x: np.max(A * x, 1) * np.prod(x) + np.cumprod(x) + np.std(x),
    "writes": stencil,
    "python": lambda x: np.array([math.exp(x[0]) * float(x[1]), 2.0, 1 / float(x[2])]),
    "complex": lambda x: np.sign(x + 1j * W) * np.conj(np.exp(1j * x)) + np.fft.fft(x).imag,
    "magnitudes": lambda x: np.abs(np.fft.rfft(x))[:2] * np.linalg.norm(x) ** 2,
    "solve": lambda x: np.linalg.solve(spd(x), x) + np.linalg.cholesky(spd(x))[3],
    "several outputs": lambda x: np.linalg.slogdet(spd(x))[1] * np.linalg.qr(A + x)[1] ** 2,
    "spectrum": lambda x: np.linalg.eigh(spd(x))[1] ** 2 * np.linalg.svd(A * x)[1],
    "user's rule": lambda x: users(np.sin(x)) * x,
    "branch": lambda x: np.sort(x) * x[np.argmax(x)] if x[0] > 0 else -x,
    "checkpoint": lambda x: la.checkpoint(stencil)(np.sin(x)),
    "vmap": lambda x: la.vmap(lambda row: np.tanh(row @ x) * x)(A),
    "grad": la.grad(lambda x: np.sum(np.sin(stencil(x)))),
}
each_program = pytest.mark.parametrize("f", PROGRAMS.values(), ids=PROGRAMS)


@each_program
def test_tangents(f):
    expected = slope(f, X, V)
    x, v = X.copy(), V.copy()
    value, found = la.jvp(f, (x,), (v,))
    assert_allclose(value, f(X), rtol=1e-13)
    assert_allclose(found, expected, rtol=1e-7, atol=1e-9)
    assert_array_equal([x, v], [X, V])
    assert type(found) is np.ndarray and found.flags.writeable
    assert_allclose(la.jacobian(f)(X) @ V, expected, rtol=1e-7, atol=1e-9)
    both = la.vmap(lambda v: la.jvp(f, (X,), (v,))[1])(np.stack([W, V]))
    assert_allclose(both[1], expected, rtol=1e-7, atol=1e-9)


@each_program
def test_compiled_tangents(f):
    step = la.jit(lambda x, v: la.jvp(f, (x,), (v,))[1])
    for x, v in (X, V), (1.01 * X, W):
        assert_allclose(step(x, v), slope(f, x, v), rtol=1e-7, atol=1e-9)


@each_program
def test_second_derivatives(f):
    def total(x):
        return np.sum(np.real(tangent(f, V)(x) * (1 + 2j)))

    expected = slope(total, X, W)
    assert tangent(total, W)(X) == pytest.approx(expected, rel=1e-6, abs=1e-8)
    assert la.grad(total)(X) @ W == pytest.approx(expected, rel=1e-6, abs=1e-8)


def heat(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2])
        u = u + 0.01 * np.sqrt(np.abs(u) + 1) * np.sin(u)
        if np.max(u) > 1e6:
            break
    return u


def peak(run):
    run()
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("order", [1, 2])
def test_memory_does_not_grow_with_the_steps(order):
    u = np.linspace(0, 1, 10_000)

    def needs(steps):
        f = lambda u: heat(u, steps)  # noqa: E731
        for _ in range(order):
            f = tangent(f, u)
        return peak(lambda: f(u))

    assert needs(100) < needs(25) + u.nbytes / 2 < 30 * order * u.nbytes


def test_an_inner_level_may_take_the_bit_of_one_that_was_there_before_the_outer():
    earlier = [Source(may_share=False)]

    def slope_of_sine(x):
        earlier.clear()
        return la.jvp(lambda y: np.sin(y) * y, (x,), (1.0,))[1]

    assert la.jvp(slope_of_sine, (0.5,), (1.0,))[1] == pytest.approx(
        2 * np.cos(0.5) - 0.5 * np.sin(0.5)
    )


def test_a_write_and_its_tangent_cost_only_the_slice(monkeypatch):
    def fill(x):
        a = np.zeros(1000)
        for k in range(20):
            a[k] = x * a[k - 1] + 1
        return a[19]

    copies, to_change = [], cache._to_change
    monkeypatch.setattr(cache, "_to_change", lambda *args: copies.append(1) or to_change(*args))
    assert la.jvp(fill, (0.5,), (1.0,))[1] == pytest.approx(slope(fill, 0.5, 1))
    assert len(copies) == 2


@both_modes
def test_dtypes_and_scalars(mode):
    def f(x, r):
        return x * r, np.sum(x) * r, x > 0, np.floor(x)

    found = mode(lambda x, v: la.jvp(f, (x, 2.0), (v, 1.0))[1])(np.float32(X), np.float32(V))
    assert [part.dtype for part in found] == [np.float32, np.float32, np.float64, np.float32]
    assert type(found[1]) is np.float32 and not found[2].any() and not found[3].any()
    assert_allclose(found[0], 2 * V + X, rtol=1e-6)


def test_dicts_are_matched_by_key():
    f, point = lambda p: {"y": p["a"] * 10 + p["b"], "z": p["b"]}, {"a": 1.0, "b": 2.0}
    assert la.jvp(f, (point,), ({"b": 0.0, "a": 1.0},))[1] == {"y": 10, "z": 0}
    assert la.vjp(f, point)[1]({"z": 0.0, "y": 1.0}) == ({"a": 10, "b": 1},)
    with pytest.raises(la.GradientMismatchError, match="nested"):
        la.jvp(f, (point,), ({"c": 0.0, "a": 1.0},))


def test_a_missing_rule_counts_only_if_a_result_depends_on_it():
    def f(x):
        return la.register(lambda a: 2 * a, x)

    assert la.jvp(lambda x: x * la.stop_gradient(f(x)) + np.floor(f(x)), (3.0,), (1.0,))[1] == 6
    with pytest.raises(la.MissingRuleError):
        la.jvp(lambda x: np.sin(f(x)), (3.0,), (1.0,))


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_awkward_points():
    zeros, first = np.zeros(2), np.array([1.0, 0])
    assert_array_equal(tangent(np.sqrt, first)(zeros), [np.inf, 0])
    assert tangent(lambda x: np.sqrt(x) ** 2, 1.0)(0.0) == 1
    squared = tangent(lambda x: (2 * np.linalg.norm(x)) ** 2, first)
    assert tangent(squared, first)(zeros) == 8
    assert np.isnan(tangent(tangent(lambda x: np.cos(np.abs(x)), 1.0), 1.0)(0.0))
    surprise = tangent(lambda x: np.log(scipy.special.softmax(x)[0]), first)
    assert surprise(np.array([-1000.0, 0])) == 1
    assert tangent(lambda a: np.sum(np.linalg.eigvalsh(a)), A)(np.eye(4)) == pytest.approx(
        A.trace()
    )


def test_calls_that_are_lazy_or_made_in_a_thread():
    def f(x):
        found = []
        thread = threading.Thread(target=lambda: found.append(np.sin(x)))
        thread.start()
        thread.join()
        with la.lazy():
            return found[0] * np.exp(x)

    assert_allclose(tangent(f, V)(X), slope(lambda x: np.sin(x) * np.exp(x), X, V))


def test_an_outer_variable_gets_a_graph_without_cycles():
    w = la.Variable(W)
    found = tangent(lambda x, w=w: np.exp(w * x), V)(X)
    w.value = 2 * W
    assert_allclose(found.forward(), slope(lambda x: np.exp(2 * W * x), X, V))
    watched = weakref.ref(w.node)
    gc.disable()
    try:
        del w, found
        assert watched() is None
    finally:
        gc.enable()


def test_common_ops_need_no_transposition(monkeypatch):
    monkeypatch.setattr(tangents, "_transposed_at", None)
    for name in "elementwise", "broadcast", "linear", "products", "writes", "python":
        assert np.isfinite(tangent(PROGRAMS[name], V)(X)).all()
    with pytest.raises(TypeError):
        tangent(PROGRAMS["solve"], V)(X)


@pytest.mark.parametrize("name", ["elementwise", "products", "reductions", "solve", "spectrum"])
def test_the_tangent_and_batched_forms_of_a_subgraph(name):
    f, form = PROGRAMS[name], Form.of(X)
    body, _ = staged(lambda x: [f(x)], form)
    pushed, _ = staged(lambda x, v: tangents.inline_with_tangents(body, [x], [v])[1], form, form)
    assert_allclose(pushed.run(X, V)[0], slope(f, X, V), rtol=1e-7, atol=1e-9)
    mapped, _ = staged(lambda a: [inline_batched(body, [Operand(a, True)], 4)[0].array], Form.of(A))
    assert_allclose(mapped.run(A)[0], [f(x) for x in A], rtol=1e-9, atol=1e-12)


@every_sample
def test_every_op_to_second_order(function, sample):
    call, arrays = with_fixed_integers(*prepare(function, sample))
    waves = [np.cos(np.arange(1, a.size + 1)).reshape(a.shape) for a in arrays]
    waves = [w + 1j * w * w if a.dtype.kind == "c" else w for a, w in zip(arrays, waves)]

    def along(t):
        parts = [y * y for y in call(*(a + t * w for a, w in zip(arrays, waves)))]
        weighted = (np.ravel(y) @ np.cos(np.arange(np.size(y)) + 1j) for y in parts)
        return np.real(sum(weighted, 0.0))

    first = tangent(along, 1.0)
    noise = 1e-8 * abs(along(0.0)) + 1e-8
    assert first(0.0) == pytest.approx(slope(along, 0.0, 1, 1e-5), rel=1e-6, abs=noise)
    second = pytest.approx((first(1e-6) - first(-1e-6)) / 2e-6, rel=1e-5, abs=100 * noise)
    assert tangent(first, 1.0)(0.0) == second
    assert tangent(la.grad(along), 1.0)(0.0) == second


@both_modes
@pytest.mark.filterwarnings("ignore::RuntimeWarning")
def test_an_overflow_that_the_value_survives_does_no_harm(mode):
    def f(x):
        return np.concatenate([1 / (1 + np.exp(-x)), np.exp(-np.exp(x))])

    x, ones = np.array([-800.0, 0, 800]), np.ones(3)
    expected = [0, 0.25, 0, 0, -1 / np.e, 0]
    assert_allclose(mode(tangent(f, ones))(x), expected)
    assert_allclose(mode(la.jacobian(f))(x) @ ones, expected)


def test_a_large_plain_array_counts_as_it_was():
    def f(x):
        factors = np.ones(5000)
        for _ in range(3):
            x = x * factors
            factors += 1
        return x

    ones = np.ones((2, 5000))
    assert_array_equal(tangent(f, ones[0])(ones[0]), 6)
    assert_array_equal(la.vmap(lambda v: tangent(f, v)(np.ones(5000)))(ones), 6)
