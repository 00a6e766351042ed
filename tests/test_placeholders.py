"""Placeholders, evaluate, and gradients of graphs that have no values yet."""

import gc
import weakref

import numpy as np
import pytest
from helpers import versions
from numpy.testing import assert_allclose
from test_ops import CASES, assert_same, prepare

import lazyad as la
from lazyad.graph.trees import flatten
from lazyad.placeholders import evaluators

rng = np.random.default_rng(0)


def network(x, w, labels):
    hidden = la.nn.relu(x.reshape(len(x) if isinstance(x, np.ndarray) else -1, 6) @ w)
    hidden = hidden - hidden.mean(axis=0) + x.T.sum() / np.size(x)
    return np.mean(la.nn.sparse_softmax_cross_entropy(hidden, labels)), hidden[1:, ::2].mT


def test_several_outputs_and_feeds_at_any_size():
    x, labels = la.placeholder((None, 2, 3), name="x"), la.placeholder([-1], int)
    w = la.Variable(rng.normal(size=(6, 4)))
    loss, hidden = network(x, w, labels)
    assert (loss.shape, hidden.shape, hidden.dtype, hidden.ndim) == ((), (2, None), float, 2)
    assert la.operator(np.sin(x)) == la.Broadcasted(np.sin) and "None" in repr(hidden)
    (by_w,) = la.differentiate(loss, w)
    for n in 5, 3, 5:
        w.value *= 1.5
        a, b = rng.normal(size=(n, 2, 3)), rng.integers(4, size=n)
        found = la.evaluate({"both": (loss, hidden), "grad": by_w}, {x: a, labels: list(b)})
        assert_same(found["both"], network(a, w.value, b), 1e-12)
        assert_allclose(found["grad"], la.grad(lambda *xs: network(*xs)[0], 1)(a, w.value, b))
    (evaluator,) = evaluators.get(by_w.node).values()
    assert len(versions(evaluator.compiled)) == 2 and w.grad is None


@pytest.mark.parametrize("shape", [(), (3,), (None,)])
def test_derivatives_of_any_order(shape):
    x = la.placeholder(shape, np.float32)
    found, value = [x**4 * 0.5], np.float32([1, 2, 3] if shape else 2)
    for _ in range(5):
        found += la.differentiate(found[-1], x)
    expected = [0.5 * value**4, 2 * value**3, 6 * value**2, 12 * value, 12 + 0 * value, 0 * value]
    assert_same(la.evaluate(found, {x: value}), expected, 1e-6)


def test_seeds_stop_gradient_and_inner_nodes():
    x, v = la.placeholder((None,)), la.placeholder((None,))
    inner = np.sin(x)
    y = inner * la.stop_gradient(x)
    grads = la.differentiate([y], [x, inner], [v])
    a, b = rng.normal(size=(2, 4))
    assert_allclose(la.evaluate(grads, {x: a, v: b}), [b * a * np.cos(a), b * a])


def test_sizes_are_nodes_only_where_they_are_open():
    x = la.placeholder((None, 3))
    assert (np.ndim(x), np.size(x, 1), np.shape(np.sum(x, 0)), x.shape) == (2, 3, (3,), (None, 3))
    nodes = [np.shape(x), np.size(x), x.size, np.reshape(np.ravel(x) * 2, np.shape(x))]
    shape, size, same, doubled = la.evaluate(nodes, {x: np.ones((4, 3))})
    assert (list(shape), size, same, doubled.tolist()) == ([4, 3], 12, 12, [[2.0] * 3] * 4)
    with pytest.raises(TypeError, match="open"):
        len(x)


def test_a_size_that_only_seemed_fixed_is_checked():
    x = la.placeholder((None,))
    head = x[:5]
    assert la.evaluate(np.mean(head), {x: [1.0, 3.0]}) == 2
    guessed = np.sum(head) / head.shape[0]
    assert la.evaluate(guessed, {x: np.ones(9)}) == 1
    with pytest.raises(ValueError, match=r"read as \(5,\)"):
        la.evaluate(guessed, {x: [1.0, 3.0]})


def test_writes_and_calls_that_need_values_at_a_fixed_size():
    x = la.placeholder((4,))
    y = x * 2
    y[1:][::2] += x[0]
    outputs = [y, np.unique(x), np.linalg.eigh(np.outer(x, x)).eigenvalues[-1], x[x > 1]]
    found = la.evaluate(outputs, {x: [1, 1, 2, 3]})
    assert_same(found, [[2.0, 3, 4, 7], [1.0, 2, 3], 15.0, [2.0, 3]], 1e-12)
    with pytest.raises(la.UnsupportedError, match="open size"):
        (la.placeholder((None,)) * 2)[0] = 1


def test_bad_feeds_name_the_placeholder():
    x, y = la.placeholder((None, 3), name="inputs"), la.placeholder((None,), int, "labels")
    z = np.sum(x, 1) + y
    good = {x: np.ones((2, 3)), y: [1, 2]}
    with pytest.raises(la.EmptyNodeError, match=r"'labels'.* no feed"):
        la.evaluate(z, {x: good[x]})
    with pytest.raises(ValueError, match=r"'inputs'.*\(2, 4\)"):
        la.evaluate(z, {**good, x: np.ones((2, 4))})
    with pytest.raises(TypeError, match=r"'labels'.*float64"):
        la.evaluate(z, {**good, y: [0.5, 1]})
    with pytest.raises(ValueError, match=r"(?s)broadcast.*test_placeholders.*'labels'"):
        la.evaluate(z, {**good, y: [1, 2, 3]})
    with pytest.raises(TypeError, match="only a placeholder"):
        la.evaluate(z, {**good, la.Variable(1.0): 2.0})
    for use in z.forward, z.backward, lambda: x.value, lambda: bool(np.sum(z) > 0):
        with pytest.raises(la.EmptyNodeError, match="placeholder '"):
            use()
    with pytest.raises(ValueError, match="matmul"):
        la.placeholder((2, 3)) @ np.ones(4)
    assert_allclose(la.evaluate(z, good), [4, 5])


def test_a_graph_that_has_been_evaluated_is_freed_with_its_last_reference():
    x = la.placeholder((None,))
    y = np.sum(x**2)
    la.evaluate([y, x], {x: [1.0]})
    gc.disable()
    try:
        reference = weakref.ref(y.node)
        del y
        assert reference() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("shape", [(None, 3), (5, 3)])
def test_feeds_and_variables_on_a_gpu(shape, cupy):
    a, b = rng.normal(size=(5, 3)), rng.normal(size=3)
    x, w = la.placeholder(shape), la.Variable(cupy.asarray(b))
    (grad,) = la.differentiate(np.sum(np.tanh(x @ w)), w)
    for feed in cupy.asarray(a), a:
        assert_allclose(la.evaluate(grad, {x: feed}).get(), a.T @ np.cosh(a @ b) ** -2)


def on_nodes(evaluate):
    def run(feeds, generators):
        with la.trace():
            return [la.value(y) for y in evaluate(list(map(la.constant, feeds)), generators)]

    return run


@pytest.mark.parametrize(("function", "sample"), CASES)
@pytest.mark.parametrize("is_open", [False, True], ids=["fixed", "open"])
def test_ops_take_placeholders(function, sample, is_open, monkeypatch):
    # test_ops.py compiles every sample, so here the graph is only run, on nodes.
    monkeypatch.setattr("lazyad.placeholders.jit", on_nodes)
    call, arrays = prepare(function, sample)
    holes = [la.placeholder([None if is_open else n for n in a.shape], a.dtype) for a in arrays]
    try:
        nodes = call(*holes)
    except TypeError as error:
        # It writes or takes the array apart, or NumPy's own dispatch iterates over it.
        is_iterated = function in (np.poly, np.roots, np.ravel_multi_index)
        assert is_open and ("open size" in str(error) or is_iterated)
        return
    assert_same(flatten(la.evaluate(nodes, dict(zip(holes, arrays))))[0], call(*arrays), 1e-11)
