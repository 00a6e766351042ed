"""Nodes and transforms on a GPU: where things live, what waits, and what raises."""

import sys
from functools import partial

import numpy as np
import pytest
from helpers import is_native, versions
from numpy.testing import assert_allclose
from python_loops import implicit, leapfrog, pendulum, recurrence

import lazyad as la
from lazyad.graph.trees import flatten
from lazyad.replay.hot import HOT

rng = np.random.default_rng(0)
X, W = rng.normal(size=(5, 3)), rng.normal(size=3)


def assert_same_on_gpu(cupy, function, *arrays, tolerance=1e-10):
    """Compare a function with the CPU's, eager and compiled. Return the compiled one."""
    expected, compiled = flatten(function(*arrays))[0], la.jit(function)
    for step in function, compiled, compiled:
        for a, b in zip(flatten(step(*map(cupy.asarray, arrays)))[0], expected, strict=True):
            assert_allclose(a.get(), b, rtol=tolerance, atol=tolerance, strict=True)
    assert compiled._lazyad_jit.replays
    return compiled


def test_a_variable_lives_where_its_data_does(cupy):
    given = cupy.asarray(W)
    w = la.Variable(given, name="w")
    y = np.sum(np.sin(X @ w) ** 2)
    given[0] = 7.0
    y.backward()
    assert (w.device, y.device, np.zeros_like(w).device) == ("cuda:0",) * 3
    assert all(isinstance(a, cupy.ndarray) for a in (w.value, w.grad, y.value, y.forward()))
    assert_allclose(w.grad.get(), X.T @ np.sin(2 * X @ W))
    assert "device='cuda:0'" in repr(w) and y.item() == pytest.approx(np.sum(np.sin(X @ W) ** 2))


def test_changes_to_a_leaf_are_noticed(cupy):
    w = la.Variable(cupy.asarray(W))
    y, kept = np.sum(w * w), w.value
    kept[...] = 2.0
    assert y.forward().get() == 12
    w.value = [1, 0, 0]
    assert y.forward().get() == 1
    with la.no_grad():
        w[1:][[0, 0]] = [5.0, 2.0]
    assert y.forward().get() == 5
    w.grad = np.ones(3)
    y.backward()
    assert_allclose(w.grad.get(), [3, 5, 1])
    with pytest.raises(la.ConversionError, match="to_device"):
        la.Variable(W).value = kept


def test_gradients_flow_through_to_device(cupy):
    def f(w):
        return np.sum(np.tanh(np.exp(w).to_device("cuda") * 2).to_device("cpu") ** 3)

    expected = la.grad(lambda w: np.sum(np.tanh(np.exp(w) * 2) ** 3))(W)
    w = la.Variable(W)
    f(w).backward()
    for found in w.grad, la.grad(f)(W), la.jit(la.grad(f))(W):
        assert type(found) is np.ndarray
        assert_allclose(found, expected)
    la.check_grads(f, (W,), order=2)


def test_nodes_on_two_devices_raise_and_nothing_leaves_unasked(cupy):
    on_gpu = la.constant(cupy.asarray(W))
    with pytest.raises(la.DeviceError, match="cuda:0 and on cpu"):
        on_gpu * la.Variable(W)
    for leave in np.asarray, lambda x: np.add(x, 1, out=np.zeros(3)):
        with pytest.raises(la.ConversionError, match="to_device"):
            leave(on_gpu)
    with pytest.raises(la.DeviceError, match="no 'cuda:99'"):
        on_gpu.to_device("cuda:99")


def test_host_arguments_and_floats_are_uploaded(cupy):
    eager = la.value_and_grad(lambda w, x, rate: np.sum(np.exp(-rate * (x @ w))), (0, 2))
    (value, (slope, by_rate)), compiled = eager(W, X, 0.5), la.jit(eager)
    for step in eager, compiled, compiled:
        found = step(cupy.asarray(W), np.asfortranarray(X), 0.5)
        assert_allclose([found[0].get(), found[1][1]], [value, by_rate])
        assert_allclose(found[1][0].get(), slope)


def test_every_transform(cupy):
    def f(w):
        return np.sin(X @ w) * w[0]

    def everything(w):
        loss = la.checkpoint(lambda w: np.sum(f(w) ** 2))
        return [
            la.jvp(f, (w,), (w,)),
            la.vjp(f, w)[1](np.ones(5)),
            la.jacobian(f)(w),
            la.hessian(loss)(w),
            la.vmap(la.grad(loss))(np.stack([w, w * 2])),
        ]

    assert_same_on_gpu(cupy, everything, W)
    la.check_grads(f, (cupy.asarray(W),))


def test_writes_views_and_branches(cupy):
    def f(x):
        buffer, first = np.zeros((2, 3)), x[0, 0]
        row = buffer[1]
        row += x[1]
        first += 1.0
        x[0, 0] = 9.0
        buffer.T[::-1, 0] = x[2] * first
        return np.sum(buffer**2) + (np.sum(x[x > 0]) if x[0, 1] < 5 else 0)

    assert_same_on_gpu(cupy, la.value_and_grad(f), X)
    step, x = la.jit(lambda x: np.add(x, 1, out=x)), cupy.asarray(W)
    assert step(x) is step(x) is x
    assert_allclose(x.get(), W + 2)


@pytest.mark.parametrize("count", [9, 3000])
@pytest.mark.parametrize("dtype", [float, np.complex64])
def test_of_repeated_writes_the_last_stays(count, dtype, cupy):
    def f(values, positions):
        buffer = np.zeros(4, dtype)
        buffer[positions] = values
        np.add.at(buffer, positions, values / count)
        return np.sum(np.abs(buffer) ** 2)

    arrays = rng.normal(size=count).astype(dtype), rng.integers(-4, 4, count)
    assert_same_on_gpu(cupy, la.value_and_grad(f), *arrays, tolerance=1e-4)


@pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_what_cupy_would_let_pass_raises(mode, cupy):
    step = mode(la.grad(lambda w, k: np.sum(w[k] ** 2)))
    step(cupy.asarray(W), cupy.asarray(np.array([0, -3])))
    with pytest.raises(IndexError, match="index 3 is out of bounds"):
        step(cupy.asarray(W), cupy.asarray(np.array([0, 3])))
    for n in 2, 7, 40:
        for function in np.linalg.cholesky, np.linalg.inv, lambda a: np.linalg.solve(a, a):
            step, stack = (
                mode(la.grad(lambda a, f=function: np.sum(f(a)))),
                np.stack([np.eye(n)] * 3),
            )
            step(cupy.asarray(stack))
            stack[1, -1, -1] = 0
            with pytest.raises(np.linalg.LinAlgError):
                step(cupy.asarray(stack))


def test_jit_watches_arrays_on_the_gpu_and_retraces_at_a_branch(cupy):
    scale = cupy.asarray(np.ones(3))
    step = la.jit(lambda w: np.sum(w * scale) if w[0] > 0 else np.sum(w) * 0)
    assert step(cupy.asarray(np.ones(3))).get() == 3
    scale[0] = 5.0
    assert step(cupy.asarray(np.ones(3))).get() == 7
    assert step(cupy.asarray(-np.ones(3))).get() == 0


def test_a_users_op_gets_the_devices_arrays(cupy):
    def cube(x):
        assert isinstance(x, cupy.ndarray)
        return x * x * x

    la.gradient.register(cube)(lambda g, y, x: (3 * g * x * x,))
    eager = la.grad(lambda w: np.sum(np.sin(la.register(cube, w))))
    for step in eager, *[la.jit(eager)] * 2:
        assert_allclose(step(cupy.asarray(W)).get(), 3 * W**2 * np.cos(W**3))


def test_a_hot_graph_is_a_cuda_graph_and_nothing_waits(cupy):
    state = getattr(sys.modules.get("emulated_cupy"), "state", None)
    w = la.Variable(cupy.asarray(W))
    inner = np.tanh(X @ w)
    y, step = np.sum(inner**2), la.jit(la.grad(lambda w: np.sum(np.tanh(X @ w) ** 2)))
    for turn in range(HOT + 6):
        before = state and (state.waits, state.launches)
        w.value, w.grad = cupy.asarray(W + turn), None
        y.forward()
        y.backward()
        found = step(cupy.asarray(W + turn))
    if state and cupy is sys.modules["emulated_cupy"].cupy:
        assert (state.waits, state.launches) == (before[0], before[1] + 2)  # to bind each plan
    assert_allclose(w.grad.get(), found.get(), atol=1e-12)
    assert_allclose(inner.value.get(), np.tanh(X @ (W + turn)))


@pytest.mark.parametrize(
    "shape", [(70_000,), (3, 9001), (9001, 3), (300, 70), (40_000, 9), (7, 50, 33)]
)
def test_reductions_of_every_shape(shape, cupy):
    def f(x):
        axes = [None, *range(x.ndim), (0, -1)][: 2 * x.ndim]
        return [(np.sum(x * x, k), np.max(x, k), np.sum(x > 0, k)) for k in axes], np.cumsum(x, -1)

    assert_same_on_gpu(cupy, f, rng.normal(size=shape))


def test_a_long_float32_sum_is_accurate(cupy):
    x = rng.random(3_000_000, np.float32)
    assert la.jit(np.sum)(cupy.asarray(x)).get() == pytest.approx(np.sum(x, dtype=float), rel=3e-7)


@pytest.mark.parametrize("dtype", [np.int8, np.uint32, np.int64, np.uint64])
def test_whole_numbers_wrap_and_divide_as_numpys(dtype, cupy):
    def f(a, b):
        return a * b, a - b, a // b, a % b, -a, ~a, np.abs(a), np.maximum(a, b), a * 0.5

    limits = np.iinfo(dtype)
    values = np.array([limits.min, limits.max, 0, 1, 7, ~dtype(0), ~dtype(2)], dtype)
    with np.errstate(all="ignore"):
        for found, expected in zip(
            la.jit(f)(*map(cupy.asarray, (values[:, None], values))), f(values[:, None], values)
        ):
            np.testing.assert_array_equal(found.get(), expected, strict=True)


@pytest.mark.parametrize("n", [5, 16, 32])
def test_stacks_of_small_matrices_are_generated_code(n, cupy):
    def f(a, b):
        factor = np.linalg.cholesky(a @ a.mT + np.eye(n))
        return np.sum(np.sin(np.linalg.solve(a, b) / 50) * factor) + np.sum(np.linalg.slogdet(a)[1])

    arrays = rng.normal(size=(2, 29, n, n))
    assert is_native(
        assert_same_on_gpu(cupy, la.value_and_grad(f, (0, 1)), *arrays, tolerance=1e-6)
    )


@pytest.mark.parametrize("dtype", [np.float32, float])
@pytest.mark.parametrize("sizes", [(3801, 5, 6, 7), (3, 211, 33, 215), (1, 401, 370, 375)])
def test_products_in_tiles(sizes, dtype, cupy, capsys):
    def f(a, b, c, d):
        return a @ b, c.mT @ b, a @ d.mT, c.mT @ d.mT

    count, m, k, n = sizes
    shapes = (m, k), (k, n), (k, m), (n, k)
    arrays = [(rng.normal(size=(count, *shape)) / k**0.25).astype(dtype) for shape in shapes]
    la.explain(assert_same_on_gpu(cupy, f, *arrays, tolerance=100 * np.finfo(dtype).eps))
    assert "gemm" in capsys.readouterr().out


@pytest.mark.parametrize("program", [pendulum, recurrence, leapfrog, implicit])
def test_loops(program, cupy):
    step = la.value_and_grad(partial(program, steps=300))
    (version,) = versions(assert_same_on_gpu(cupy, step, np.array([0.3, 0.5, 0.9])))
    assert version.plan.kernel_count < 60


def test_asking_for_a_gpu_without_one_says_what_to_install(monkeypatch):
    x = la.Variable(W)
    assert x.device == "cpu" and x.to_device("cpu") is x
    with pytest.raises(la.DeviceError, match="no device 'tpu'"):
        x.to_device("tpu")
    with monkeypatch.context() as patch, pytest.raises(la.DeviceError, match="cuda12"):
        patch.setitem(sys.modules, "cupy", None)
        x.to_device("cuda")
    if not pytest.importorskip("cupy").is_available():
        with pytest.raises(la.DeviceError, match="driver"):
            x.to_device("cuda")


def test_real_cupy_arrays_hand_their_operators_to_nodes(monkeypatch):
    """CuPy's arrays can be made with no driver, though nothing can be computed on them."""
    cupy, memory = pytest.importorskip("cupy"), np.zeros(9)
    from lazyad.graph.devices import OnDevice

    unowned = cupy.cuda.UnownedMemory(memory.ctypes.data, memory.nbytes, memory, device_id=0)
    a = cupy.ndarray((3, 3), float, cupy.cuda.MemoryPointer(unowned, 0))
    monkeypatch.setattr(OnDevice, "copy", lambda self: self)
    x = la.Variable(a.T)
    assert (x.device, x.shape, x.dtype) == ("cuda:0", (3, 3), float)
    with la.lazy():
        results = [
            a + x,
            x - a,
            a @ x,
            a < x,
            a == x,
            np.dot(a, x),
            np.where(a > x, a, x),
            np.sin(x),
        ]
    assert all(type(y) is la.CachedNode and y.device == "cuda:0" for y in results)
    assert la.operator(results[0]) == la.Broadcasted(np.add)
    # With any of these, CuPy would unwrap a node and lose its gradient.
    assert not any(
        hasattr(x, name) for name in ("__cuda_array_interface__", "__cupy_get_ndarray__")
    )
    with pytest.raises(la.DeviceError):
        a * la.Variable(W)
