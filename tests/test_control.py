"""The derivatives and batches of loops and branches, against the same steps written out."""

from math import prod

import numpy as np
import pytest
from loop_programs import PROGRAMS, ZERO, at, either, put, repeat
from numpy.testing import assert_allclose
from random_nests import Regions, WrittenOut, random_nest

import lazyad as la
from lazyad.graph.subgraphs import Form, staged
from lazyad.ops.control import budget
from lazyad.ops.control.batches import vectorised
from lazyad.ops.control.blocks import Block, walk
from lazyad.ops.control.primitives import UNBOUNDED, UNFILLED, record_loop
from lazyad.ops.control.pullbacks import passes

MB = 1 << 20


@pytest.fixture(autouse=True)
def usual_budget():
    usual = budget.memory_budget()
    yield
    budget.set_memory_budget(usual)


def expanded(loss, p, *data):
    """Return the forward and the backward pass of a gradient, without running anything."""
    graph, captured = staged(lambda p: [loss(p, *data)], Form.of(p))
    wanted = True, *[False] * len(captured)
    return map(Block.opened, passes(graph, wanted, (True,), budget.memory_budget()))


def stored_bytes(loss, *arguments):
    ops = walk([op for block in expanded(loss, *arguments) for op in block.ops])
    return sum(op.outputs[0].nbytes for op in ops if op.operator is UNFILLED)


def slope(loss, p, direction, h=1e-6):
    ahead, behind = (loss(la.Variable(p + step * direction)).value for step in (h, -h))
    return (ahead - behind) / (2 * h)


def small(name):
    loss, inputs = PROGRAMS[name]
    p, *data = inputs(np.random.default_rng(0), 0.01)
    return lambda p: loss(p, *data), p, np.random.default_rng(1).normal(size=p.shape)


@pytest.mark.parametrize("name", PROGRAMS)
def test_simulations(name):
    loss, p, direction = small(name)
    expected = slope(loss, p, direction)
    gradient = la.grad(loss)(p)
    assert_allclose(np.sum(gradient * direction), expected, rtol=1e-6)
    assert_allclose(la.jvp(loss, (p,), (direction,))[1], expected, rtol=1e-6)
    budget.set_memory_budget(100)
    assert_allclose(la.jit(la.grad(loss))(p), gradient, rtol=1e-9, atol=1e-13)


# In bytes per element of the innermost differentiated loop, and how many of those there are.
STORED = {
    "epidemic": (100, 50_000),
    "runoff": (60, 100_000),
    "relaxation": (0, 100 * 98**2),
    "factorisation": (24, 400**2),
    "warping": (2, 800**2),
    "cutoff": (0, 1000**2),
    "orbit": (0, 50_000),
    "plasma": (17, 50 * 5000),
    "tracking": (500, 20_000),
    "wave": (8 * 200**2 // 10, 1500),
    "basin": (3 * 8 * 96**2 // 10, 2000),
}


@pytest.mark.parametrize("name", STORED)
def test_little_is_stored(name):
    (each, steps), (loss, inputs) = STORED[name], PROGRAMS[name]
    assert stored_bytes(loss, *inputs(np.random.default_rng(0), 1)) <= each * steps + 2000


@pytest.mark.parametrize("name", PROGRAMS)
def test_the_budget_holds_for_long_runs(name):
    budget.set_memory_budget(40 * MB)
    loss, inputs = PROGRAMS[name]
    assert stored_bytes(loss, *inputs(np.random.default_rng(0), 3)) <= 40 * MB


@pytest.mark.parametrize("name", ["relaxation", "factorisation", "warping", "cutoff", "plasma"])
def test_a_step_on_elements_handles_no_whole_array(name):
    loss, inputs = PROGRAMS[name]
    for block in expanded(loss, *inputs(np.random.default_rng(0), 1)):
        inner = [op for top in block.ops for body in top.blocks for op in body.ops if op.blocks]
        calls = [op for op in walk(inner) if not op.blocks and op.operator is not UNFILLED]
        assert all(op.outputs[0].size <= 3 or op.operator.in_place for op in calls)
        assert all(op.inputs[0].constant is None for op in calls if op.operator.in_place)


@pytest.mark.parametrize(
    "read",
    [
        lambda b, k: at(at(b, k), k - 3).sum(),
        lambda b, k: at(b.T, k)[1:3].sum(),
        lambda b, k: at(b.transpose(2, 0, 1), k - 2, slice(1, 3), slice(2))[1, 0],
        lambda b, k: at(b[1:, ::-2], k - 4, k, -1),
        lambda b, k: at(b[:, ::-1][2:], slice(1, 3), slice(None, None, -4), k).sum(),
        lambda b, k: at(b.reshape(-1), 7 * k - 9),
        lambda b, k: at(b.reshape(9, -1).T, k, -k),
    ],
)
def test_a_read_through_a_view_costs_only_what_it_reads(read):
    def loss(control, x):
        def step(k, b):
            return np.True_, put(b, [k + 1, 2, 1], np.sin(read(b, k)) + b[0, 0, 0])

        return np.sum(control.loop(4, step, [x], 4)[1] ** 2)

    x = np.random.default_rng(0).normal(size=(8, 9, 5))
    assert_allclose(
        la.grad(lambda x: loss(Regions, x))(x), la.grad(lambda x: loss(WrittenOut, x))(x)
    )
    _, backward = expanded(lambda x: loss(Regions, x), x)
    (loop,) = [op for op in backward.ops if op.blocks]
    assert all(op.outputs[0].size <= 18 or op.operator.in_place for op in loop.blocks[0].ops)


@pytest.mark.parametrize("steps", [0, 40, 64, 150])
def test_outer_products_are_summed_by_matrix_products(steps):
    def loss(control, w):
        def step(k, h):
            return np.True_, np.sin(np.tanh(w @ h + k) @ w + 1)

        return np.sum(control.loop(la.constant(steps), step, [w[0]], 200)[1] ** 2)

    w = np.random.default_rng(0).normal(size=(33, 35)) / 6
    found, expected = (la.grad(lambda w, c=c: loss(c, w))(w) for c in (Regions, WrittenOut))
    assert_allclose(found, expected, atol=1e-12)
    _, backward = expanded(lambda w: loss(Regions, w), w)
    (loop,) = [op for op in backward.ops if op.blocks]
    assert all(op.blocks or op.outputs[0].form.shape != w.shape for op in loop.blocks[0].ops)


def test_a_sum_with_selects_stores_nothing():
    def loss(x):
        def step(k, total):
            return [np.where(at(x, k) > 0, total + np.exp(np.sin(at(x, k))), total)[()].copy()]

        return 3 * repeat(len(x), step, ZERO)[0]

    x = np.cos(np.arange(500.0))
    assert stored_bytes(loss, x) == 0
    assert_allclose(la.grad(loss)(x), 3 * (x > 0) * np.exp(np.sin(x)) * np.cos(x))


@pytest.mark.parametrize("nbytes", [2000, 30_000, MB])
def test_an_inner_while_on_a_large_array_copies_it_only_if_it_runs_long(nbytes):
    def loss(control, x):
        def topple(n, h):
            def step(k, h, j):
                spill = 0.1 * np.sin(at(h, j) * at(h, j + 1))
                return k < (n * 7) % 13, put(h, [j + 1], at(h, j + 1) + spill), j + 1

            return np.True_, control.loop(UNBOUNDED, step, [h, 3 * n], UNBOUNDED)[1]

        return np.sum(control.loop(9, topple, [x], 9)[1] ** 2)

    x = np.cos(np.arange(600.0))
    expected = la.grad(lambda x: loss(WrittenOut, x))(x)
    budget.set_memory_budget(nbytes)
    assert_allclose(la.grad(lambda x: loss(Regions, x))(x), expected, rtol=1e-11)
    budget.set_memory_budget(MB)
    (outer,) = [op for op in next(expanded(lambda x: loss(Regions, x), x)).ops if op.blocks]
    assert all(op.inputs[1].size == 1 for op in outer.blocks[0].ops if op.operator.in_place)


def _second_gradient(f, p, v):
    return la.grad(lambda p: np.sum(np.sin(la.grad(f)(p)) * v))(p)


TRANSFORMS = {
    "grad": lambda f, p, v: la.grad(f)(p),
    "jvp": lambda f, p, v: la.jvp(f, (p,), (v,))[1],
    "jvp of grad": lambda f, p, v: la.jvp(la.grad(f), (p,), (v,))[1],
    "grad of grad": _second_gradient,
    "vmap of grad": lambda f, p, v: la.vmap(la.grad(f))(np.stack([p, v])),
    "grad of vmap": lambda f, p, v: la.grad(lambda q: np.sum(la.vmap(f)(q) ** 2))(np.stack([p, v])),
}


@pytest.mark.parametrize(
    ("name", "seed"),
    [(name, seed) for name in TRANSFORMS for seed in range(30 if name == "grad" else 4)],
)
def test_random_nests(name, seed):
    loss, p = random_nest(seed)
    transform, v = TRANSFORMS[name], np.cos(5 * p)
    expected = transform(lambda p: loss(WrittenOut, p), p, v)
    budget.set_memory_budget([60, 900, 2500, MB][seed % 4])
    assert_allclose(transform(lambda p: loss(Regions, p), p, v), expected, rtol=1e-8, atol=1e-10)


def iterated(control, x, steps, bound):
    def step(k, y):
        return k < steps - 1, y + 0.01 * np.sin(y * x + k)

    return np.sum(control.loop(bound, step, [x], bound)[1] ** 2)


@pytest.mark.parametrize("nbytes", [1, 150, 400, 3000])
@pytest.mark.parametrize(
    ("steps", "bound"), [(1, UNBOUNDED), (157, UNBOUNDED), (90, 200), (64, 64)]
)
def test_any_length_fits_any_budget(steps, bound, nbytes):
    x = np.array([0.3, 1.2])
    expected = la.grad(lambda x: iterated(WrittenOut, x, steps, bound))(x)
    budget.set_memory_budget(nbytes)
    assert_allclose(la.grad(lambda x: iterated(Regions, x, steps, bound))(x), expected, rtol=1e-11)
    assert stored_bytes(lambda x: iterated(Regions, x, steps, bound), x) <= max(nbytes, 110) + 1


def counted_sines(steps):
    """Return a loss that takes the sine so often, the list of those calls, and its slope at 1."""
    calls, y, slope = [], 1.0, 1.0

    def sine(y):
        calls.append(y)
        return np.sin(y)

    la.gradient.register(sine)(lambda g, output, y: (g * np.cos(y),))
    la.Method(sine).infer = lambda y: (y.shape, y.dtype)
    for _ in range(steps):
        y, slope = np.sin(y), slope * np.cos(y)
    return lambda x: repeat(steps, lambda _, y: [la.register(sine, y)], x)[0], calls, slope


def test_checkpoints_recompute_little():
    """Starting over for each segment would take about 50 passes."""
    loss, calls, expected = counted_sines(495)
    budget.set_memory_budget(160)
    assert_allclose(la.grad(loss)(np.float64(1)), expected, rtol=1e-12)
    assert 2 * 495 < len(calls) < 8 * 495


def test_under_jit_a_loop_runs_forward_once():
    loss, calls, expected = counted_sines(20)
    step = la.jit(la.value_and_grad(loss))
    step(np.float64(2))
    calls.clear()
    assert_allclose(step(np.float64(1))[1], expected, rtol=1e-12)
    assert len(calls) == 20


def test_one_outer_step_may_exceed_the_budget():
    def loss(x):
        inner = lambda _, y: [y + 1e-3 * np.sin(y * x)]  # noqa: E731
        return np.sum(repeat(3, lambda _, y: repeat(400, inner, np.cos(y)), x)[0])

    x = np.linspace(0.5, 1.5, 8)
    expected = la.grad(loss)(x)
    budget.set_memory_budget(5000)
    assert stored_bytes(loss, x) <= 5000
    assert_allclose(la.grad(loss)(x), expected, rtol=1e-11)


def test_the_budget_reaches_a_compiled_gradient():
    loss, p, _ = small("basin")
    step = la.jit(la.grad(loss))
    first = step(p)
    assert budget.set_memory_budget(5000) == 256 * MB
    assert_allclose(step(p), first, rtol=1e-10, atol=1e-18)
    with pytest.raises(ValueError, match="positive number of bytes"):
        budget.set_memory_budget(0)


@pytest.mark.parametrize("wrap", [lambda f: f, la.jit])
def test_the_other_side_leaves_no_trace(wrap):
    def loss(x):
        def step(k, y):
            t = at(x, k)
            return [y * either(t > 0, lambda: np.sqrt(x[0] * t), lambda: np.log(-t) + np.log(x[0]))]

        return repeat(3, step, np.float64(1))[0]

    x = np.array([2.0, -3.0, 0.5])
    exact = la.grad(lambda x: x[0] * np.log(-x[1] * x[0]) * np.sqrt(x[0] * x[2]))(x)
    assert_allclose(wrap(la.grad(loss))(x), exact)
    assert_allclose(wrap(la.vmap(la.grad(loss)))(np.stack([x, np.abs(x)]))[0], exact)


@pytest.mark.parametrize("wrap", [lambda f: f, la.jit])
def test_a_branch_outside_any_loop(wrap):
    def loss(x):
        return either(x > 0, lambda: np.sqrt(x) * x, lambda: np.log(-x))

    x = np.array([4.0, -0.5])
    assert_allclose(list(map(wrap(la.grad(loss)), x)), [3, -2])
    assert_allclose(wrap(la.vmap(la.grad(la.grad(loss))))(x), [3 / 8, -4])


def test_a_loop_of_no_steps_passes_its_gradient_on():
    def loss(x, steps):
        return record_loop(steps, lambda k, y: (np.True_, np.sin(y)), [x], UNBOUNDED)[1] * 3

    assert la.grad(loss)(np.float64(1), np.int64(0)) == 3
    assert la.grad(loss)(np.float64(1), np.int64(-2)) == 3


def test_stopped_gradients_complex_numbers_and_single_precision():
    def loss(control, x):
        def step(k, z, w):
            with la.no_grad():
                scale = np.abs(z).max()
            z = np.conj(z) * np.exp(0.3j * w) / scale + x[:2]
            return np.True_, z, (w * np.real(z)).astype(np.float32)

        _, z, w = control.loop(4, step, [x[:2] + 1j * x[2:], x[2:].astype(np.float32)], 4)
        return np.sum(np.imag(z) * w)

    x = np.array([0.3, -0.8, 0.5, 1.1])
    for transform in TRANSFORMS.values():
        found, expected = (
            transform(lambda x, c=c: loss(c, x), x, x[::-1]) for c in (Regions, WrittenOut)
        )
        assert_allclose(found, expected, rtol=1e-4, atol=1e-6)


def test_repeated_indices():
    where = np.array([1, 4, 1])

    def loss(control, x):
        def step(k, y):
            index = la.constant(where) + k
            return np.True_, put(y, [index], np.sin(at(y, index + 1)) * at(y, index) * x[:3])

        return np.sum(control.loop(5, step, [x], 5)[1] ** 2)

    x = np.linspace(0.5, 2, 20)
    found, expected = (la.grad(lambda x, c=c: loss(c, x).sum())(x) for c in (Regions, WrittenOut))
    assert_allclose(found, expected)


def test_a_hessian_and_a_third_derivative():
    def loss(control, x):
        return iterated(control, x, 5, UNBOUNDED)

    x = np.array([0.3, 1.2])
    for transform in la.hessian, lambda f: la.jacobian(la.hessian(f)):
        expected = transform(lambda x: loss(WrittenOut, x))(x)
        assert_allclose(transform(lambda x: loss(Regions, x))(x), expected, atol=1e-12)


def test_examples_that_go_the_same_way_share_one_loop():
    def decay(x, steps):
        return repeat(
            steps, lambda k, y: [either(k > 1, lambda: y * x, lambda: y + x)], ZERO, bound=9
        )

    graph, _ = staged(decay, Form.of(ZERO), Form.of(np.int64(0)))
    loop = Block.opened(vectorised(graph, (True, False), 7)).ops[-1]
    assert prod(loop.blocks[0].parameters[1].form.shape) == 7
    assert vectorised(graph, (True, True), 7) is None
    x, steps = np.array([2.0, 3.0, 0.5]), np.array([4, 0, 3])
    assert_allclose(la.vmap(decay, (0, None))(x, np.int64(3))[0], 2 * x**2)
    assert_allclose(la.vmap(decay)(x, steps)[0], [16, 0, 0.5])
    assert la.vmap(decay)(x[:0], steps[:0])[0].shape == (0,)


@pytest.mark.parametrize("wrap", [lambda f: f, la.jit])
def test_on_a_gpu(cupy, wrap):
    def loss(x):
        def step(k, y, total):
            y = either(at(y, k) > 0, lambda: np.sin(y * x), lambda: put(y, [k], total))
            return y, total + at(y, k) ** 2

        return repeat(6, step, x, ZERO)[1]

    x = np.cos(np.arange(20.0))
    expected = la.grad(loss)(x)
    budget.set_memory_budget(1000)
    assert_allclose(wrap(la.grad(loss))(cupy.asarray(x)).get(), expected, rtol=1e-10)
