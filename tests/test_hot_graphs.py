"""A graph that is replayed often is compiled, and nothing else about it changes."""

import gc
import weakref

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.replay.hot import HOT

X = np.linspace(0.1, 2, 30)


def heat_up(root, leaf, seed=None):
    for _ in range(HOT + 3):
        leaf.value = leaf.value
        root.forward()
        root.backward(seed)
    leaf.cleargrad()
    assert root.node.replay.replays


def test_values_and_gradients_follow_the_leaves():
    w, data = la.Variable(X), la.Variable(X)
    y = np.sum(np.sin(w) * np.exp(data))
    heat_up(y, w)
    for leaf, new in (w, 2 * X), (data, -X), (w, X / 2):
        leaf.value = new
        w.grad = data.grad = None
        assert_allclose(y.forward(), np.sin(w.value) @ np.exp(data.value))
        y.backward()
        y.backward()
        assert_allclose(w.grad, 2 * np.cos(w.value) * np.exp(data.value))
        assert_allclose(data.grad, 2 * np.sin(w.value) * np.exp(data.value))


def test_a_value_that_was_fused_away_is_that_of_the_last_replay():
    x = la.Variable(X)
    inner = np.sin(x)
    outer = inner * inner
    y = np.sum(outer)
    heat_up(y, x)
    x.value = 2 * X
    y.forward()
    assert "stale" not in repr(outer)
    x.value = 3 * X
    assert_allclose(outer.value, np.sin(2 * X) ** 2)
    assert_allclose(inner.value, np.sin(2 * X))
    assert_allclose((inner + 0).value, np.sin(3 * X))


def test_an_eager_sweep_does_not_mix_compiled_values_with_numpys():
    x = la.Variable(X)
    top = np.max(np.tanh(np.exp(x) / 9))
    heat_up(top, x)
    for scale in np.linspace(0.5, 1, 40):
        x.value, x.grad = scale * X, None
        top.forward()
        (2 * top).backward()
        last = np.exp(scale * X[-1]) / 9
        assert_allclose(x.grad, 2 * (X == X[-1]) * last / np.cosh(last) ** 2)


def test_a_seed_is_an_input_of_the_plan():
    x = la.Variable(X)
    y = np.sin(x)[::-1]
    heat_up(y, x, np.ones(30))
    x.value = 2 * X
    y.backward(X)
    assert_allclose(x.grad, np.cos(2 * X) * X[::-1])
    assert_allclose(y.value, np.sin(2 * X)[::-1])


def test_a_failed_guard_or_index_raises_and_the_graph_recovers():
    x = la.Variable(X)
    y = x[x[0].astype(int)] * (2 if x[1] > 0 else 3)
    heat_up(y, x)
    x.value = -X
    with pytest.raises(la.GuardError):
        y.forward()
    x.value = X + 40
    with pytest.raises(IndexError):
        y.backward()
    assert x.grad is None
    x.value = X + 1
    assert y.forward() == 2 * (X[1] + 1)


def test_errstate_is_honoured():
    x = la.Variable(X)
    y = np.sum(np.log(x))
    heat_up(y, x)
    x.value = -X
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        y.forward()


def test_a_training_loop_with_a_stopping_test():
    x = la.Variable(X)
    loss = np.sum(x * x)
    while loss > 1e-12:
        x.cleargrad()
        loss.backward()
        x.value -= 0.1 * x.grad
    assert loss.node.replay.replays
    assert np.abs(x.value).max() < 1e-6


def test_a_compiled_graph_is_freed_without_the_collector():
    x = la.Variable(X)
    inner = np.sin(x)
    y = np.sum(inner)
    heat_up(y, x)
    watched = [weakref.ref(inner.node), weakref.ref(y.node), weakref.ref(x.node)]
    gc.disable()
    try:
        del x, y, inner
        assert [reference() for reference in watched] == [None] * 3
    finally:
        gc.enable()


def test_a_call_made_for_its_exception_is_replayed():
    a = la.Variable(np.eye(2))
    with la.trace():
        np.linalg.cholesky(a)
        y = np.sum(a * a)
    heat_up(y, a)
    a.value = -np.eye(2)
    with pytest.raises(np.linalg.LinAlgError):
        y.forward()


def test_a_leaf_takes_over_an_array_without_a_copy():
    w = la.Variable(X)
    y = np.sum(np.sin(w))
    heat_up(y, w)
    held, new, replays = w.value, 2 * X, y.node.replay.replays
    w.assign(new, copy=False)
    held += 1
    assert w.node.output is new
    with pytest.raises(ValueError, match="read-only"):
        new[0] = 0
    assert_allclose(y.forward(), np.sum(np.sin(2 * X)))
    y.backward()
    assert_allclose(w.grad, np.cos(2 * X))
    assert y.node.replay.replays > replays
    w.value[0] = 0
    assert_allclose(y.forward(), np.sum(np.sin(2 * X[1:])))
    assert new[0] == 2 * X[0]


@pytest.mark.parametrize("given", [np.arange(60.0)[:30], np.arange(30), np.arange(60.0)[::2]])
def test_a_leaf_copies_what_it_cannot_take_over(given):
    w = la.Variable(X)
    w.assign(given, copy=False)
    assert given.flags.writeable and not np.shares_memory(w.node.output, given)
    assert_allclose(w.value, given)
