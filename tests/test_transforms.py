"""vjp, jvp, jacobian, hessian, hvp, vmap and checkpoint, alone, nested and under jit."""

import itertools
import math
import tracemalloc

import numpy as np
import pytest
from capturing import written_out
from helpers import is_native, mix, numerical_gradient, versions
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.replay.hot import HOT, plan_of

rng = np.random.default_rng(0)
X, V, A = rng.normal(size=3), rng.normal(size=3), rng.normal(size=(5, 3))
both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


def tall(x):
    y = np.zeros(5)
    y[1:] = np.tanh(A @ x)[:-1] * x[0]
    return y + np.sum(x**2)


def numerical_jacobian(f, x):
    rows = [numerical_gradient(lambda v, k=k: f(v)[k], x) for k in np.ndindex(np.shape(f(x)))]
    return np.reshape(rows, np.shape(f(x)) + x.shape)


@both_modes
def test_vjp_and_jvp_over_containers(mode):
    def f(p, scale):
        return {"y": tall(p["x"]) * scale, "count": np.sum(p["x"] > 0)}, "aux"

    def pulled(x, scale):
        _, pullback, aux = la.vjp(f, {"x": x}, scale, has_aux=True)
        return pullback({"y": A[:, 0], "count": 0}), aux

    (of_p, of_scale), aux = mode(pulled)(X, 2.0)
    assert_allclose(of_p["x"], 2 * A[:, 0] @ numerical_jacobian(tall, X), rtol=1e-6)
    assert (of_scale, aux) == (pytest.approx(A[:, 0] @ tall(X)), "aux")
    value, tangent, _ = mode(lambda x, v: la.jvp(f, ({"x": x}, 2.0), ({"x": v}, 1.0), True))(X, V)
    assert_allclose(value["y"], 2 * tall(X))
    assert_allclose(tangent["y"], 2 * numerical_jacobian(tall, X) @ V + tall(X), rtol=1e-6)


def test_a_pullback_outlives_its_arguments_and_checks_its_own():
    x = X.copy()
    _, pullback = la.vjp(np.sin, x)
    x[:] = 0
    for _ in range(2):
        assert_allclose(pullback(V)[0], V * np.cos(X))
    for wrong in V[:2], [V]:
        with pytest.raises(la.GradientMismatchError):
            pullback(wrong)


@both_modes
@pytest.mark.parametrize(
    "f", [tall, lambda x: tall(x)[:2], lambda x: np.outer(x, tall(x)), lambda x: mix(x)]
)
def test_jacobian_and_hessian_in_either_direction(mode, f):
    first, second = mode(la.jacobian(f)), mode(la.hessian(f))
    for x in X, V:
        assert_allclose(first(x), numerical_jacobian(f, x), atol=1e-7)
        assert_allclose(second(x), numerical_jacobian(la.jacobian(f), x), atol=1e-6)


def test_jacobian_blocks_complex_outputs_and_batches(monkeypatch):
    monkeypatch.setattr("lazyad.transforms.jacobian._BATCH_ELEMENTS", 40)
    (by_x, by_s), (wave_by_x, _) = la.jacobian(lambda x, s: (tall(x) * s, np.exp(1j * x)), (0, 1))(
        X, 2.0
    )
    assert_allclose(by_x, 2 * numerical_jacobian(tall, X), atol=1e-7)
    assert_allclose(by_s, tall(X))
    assert_allclose(wave_by_x, np.diag(1j * np.exp(1j * X)))


def test_a_jacobian_that_cannot_fit_is_refused_with_its_size():
    with pytest.raises(MemoryError, match=r"3000000 x 3000000 Jacobian needs 72,000.0 GB"):
        la.jacobian(np.sin)(np.zeros(3_000_000))


@both_modes
def test_hvp(mode):
    def f(x):
        return mix(tall(x))

    assert_allclose(mode(lambda x, v: la.hvp(f, (x,), (v,)))(X, V), la.hessian(f)(X) @ V)


def indexed(x, i):
    y = x * 2
    y[i, 1:] = x[0, :2]
    y[[0, 1], ..., i] += x[:, i]
    return y[None, :, [i, 0]] * x[i, i] + y[np.argmax(x[:, 0])][:2]


@both_modes
@pytest.mark.parametrize(
    "f",
    [
        indexed,
        lambda x, i: np.array([math.sin(x[0, 0]) * 2, i, 1.0]),
        lambda x, i: (A @ x[0], x[1] @ A.T, x @ x.T, x[0] @ x[1], np.sort(x)),
        lambda x, i: x if x[0, 0] > 0 else -2 * x,
        lambda x, i: np.sum(x[x > 0]),
        lambda x, i: la.grad(lambda v: mix(indexed(v, i)))(x),
        lambda x, i: la.vmap(lambda row: row * i + x[0])(x),
        lambda x, i: A,
    ],
)
def test_vmap_is_a_loop(mode, f):
    step = mode(la.vmap(f, (2, 0), -1))
    for _ in range(2):
        xs, positions = rng.normal(size=(2, 3, 6)), rng.integers(2, size=6)
        found, expected = step(xs, positions), [f(xs[..., k], positions[k]) for k in range(6)]
        for a, b in zip(found, zip(*expected)) if type(found) is tuple else [(found, expected)]:
            assert_allclose(a, np.stack(b, -1))


def test_vmap_axes_and_their_errors():
    def f(p, shift):
        return {"sum": p["a"] + p["b"] + shift, "same": p["b"] * 2}

    found = la.vmap(f, ({"b": None, "a": 1},), {"sum": 0, "same": None})(
        {"a": A.T, "b": X}, shift=A
    )
    assert_allclose(found["sum"], 2 * A + X)
    assert_allclose(found["same"], 2 * X)
    assert la.vmap(np.sin)(A[:0]).shape == (0, 3)
    with pytest.raises(ValueError, match=r"\[3, 5\]"):
        la.vmap(np.add)(A, X)
    with pytest.raises(ValueError, match="differs"):
        la.vmap(np.sin, out_axes=None)(A)


def test_per_example_gradients_are_compiled_and_stop_gradient_holds():
    step = la.jit(la.vmap(la.grad(lambda w, x: np.tanh(w @ x) * la.stop_gradient(w[0])), (None, 0)))
    assert_allclose(step(X, A), A * X[0] / np.cosh(A @ X)[:, None] ** 2)
    assert is_native(step)
    total = la.grad(lambda a: np.sum(la.vmap(lambda x: x * la.stop_gradient(x))(a)))
    assert_allclose(total(A), A)


def scaled_sine(x):
    return 2 * np.sin(x)


la.gradient.register(scaled_sine)(lambda g, y, x: (2 * g * np.cos(x),))
DERIVATIVES = {
    "grad": la.grad,
    "jvp": lambda f: lambda x: la.jvp(f, (x,), (1.0,))[1],
    "vjp": lambda f: lambda x: la.vjp(f, x)[1](1.0)[0],
    "jacobian": la.jacobian,
}
IDENTITIES = {
    "jit": la.jit,
    "checkpoint": la.checkpoint,
    "vmap": lambda f: lambda x: la.vmap(f)(np.stack([x * 0, x]))[1],
}


@pytest.mark.parametrize(
    "names", list(itertools.permutations({**DERIVATIVES, **IDENTITIES}, 3)), ids="-".join
)
def test_a_users_op_under_any_three_transforms(names):
    def f(x):
        return np.sum(la.register(scaled_sine, x * np.ones(1)))

    for name in names:
        f = {**DERIVATIVES, **IDENTITIES}[name](f)
    order = sum(name in DERIVATIVES for name in names)
    for x in np.float64(0.3), np.float64(-1):
        found = la.value(f(x))
        assert found == pytest.approx(2 * np.sin(x + order * np.pi / 2))


def test_forward_mode_keeps_its_levels_apart():
    derivative = DERIVATIVES["jvp"]
    assert derivative(lambda x: x * derivative(lambda y: x + y)(1.0))(1.0) == 1


@both_modes
@written_out()
def test_checkpoint_gives_the_same_gradient_in_a_tenth_of_the_memory(mode):
    def advance(u, rate):
        for _ in range(12):
            u = u + rate * np.sin(np.tanh(np.sin(np.exp(-u))))
            u[0] = u[-1]
        return u

    def simulation(rate, block):
        u = np.linspace(0, 1, 17_000)
        for _ in range(60):
            u = block(u, rate)
        return np.sum(u)

    grads, peaks = [], []
    for block in advance, la.checkpoint(advance):
        step = mode(la.grad(simulation))
        if mode is la.jit:  # leave out what the compiler itself takes
            step(0.01, block)
            versions(step)[0].plan.idle.clear()
        tracemalloc.start()
        grads.append(step(0.01, block))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert grads[0] == pytest.approx(grads[1], rel=1e-12) and peaks[0] > 10 * peaks[1]


def test_gradients_as_nodes_replay_and_differentiate():
    x = la.Variable(X)
    inner = np.sin(x)
    y = np.sum(inner**2)
    of_x, of_inner = la.differentiate(y, [x, inner])
    x.value = V
    assert_allclose([of_x.forward(), of_inner.forward()], [np.sin(2 * V), 2 * np.sin(V)])
    assert_allclose(la.differentiate([of_x], [x], [X])[0].value, 2 * np.cos(2 * V) * X)
    y.backward(create_graph=True)
    y.backward(create_graph=True)
    slope = x.grad_var
    assert_allclose(x.grad, 2 * np.sin(2 * V))
    x.cleargrad()
    np.sum(slope).backward()
    assert_allclose(x.grad, 4 * np.cos(2 * V))
    assert x.grad_var is None


def with_everything(u, rate, scale):
    u[0] = np.sin(u[1]) * rate
    count = np.sum(u > 0)
    bent = np.exp(u) if u[2] > -5 else u
    scaled = la.register(scaled_sine, bent) * la.stop_gradient(u[0]) * scale
    return scaled[1:], rate * 2, count, np.linalg.qr(A * u)[1]


@both_modes
def test_a_checkpoint_is_one_node_and_changes_nothing(mode):
    def loss(x, rate, block):
        u = x * 1
        part, doubled, count, r = block(u, rate, x[0])
        u[1] = part[0]
        return mix(u) + mix(part) * doubled * count + mix(r * r)

    block = la.checkpoint(with_everything)
    for transform in la.grad, la.hessian, lambda f: la.vmap(la.grad(f), (0, None, None)):
        x = A if transform not in (la.grad, la.hessian) else X
        found = mode(transform(loss))(x, 0.5, block)
        assert_allclose(found, transform(loss)(x, 0.5, with_everything), atol=1e-11)
    y = la.checkpoint(lambda x: np.sin(np.cos(x)))(la.Variable(X))
    assert y.depth == 2 and y.node.inputs[0].operator.family == "call"


def test_a_graph_with_a_checkpoint_replays_and_compiles():
    x = la.Variable(X)
    y = mix(la.checkpoint(tall)(x))
    for k in range(2 * HOT):
        x.value, x.grad = X + k / 10, None
        y.backward()
        assert_allclose(x.grad, numerical_gradient(lambda v: mix(tall(v)), X + k / 10), rtol=1e-5)
    assert plan_of(y.node)[0] and not plan_of(y.node)[1].calls_python
