"""Nodes, the cache, and forward and backward."""

import contextlib
import copy
import gc
import threading
import tracemalloc
import weakref

import numpy as np
import pytest
from helpers import versions
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.replay.hot import HOT

X = np.array([0.1, 0.5, 2.0])


def counted(calls):
    """Return a registered function that doubles its input and notes each call."""

    def double(a):
        calls.append(a.copy())
        return 2 * a

    la.gradient.register(double)(lambda g, y, a: (2 * g,))
    return double


def test_a_call_is_recorded_with_its_operator_and_arguments():
    x = la.Variable(X, name="x")
    s = np.sin(x)
    y = np.sum(s, axis=0)
    assert isinstance(x, la.LeafNode) and isinstance(y, la.CachedNode)
    assert isinstance(y.node, la.Node) and isinstance(y.node, la.AbstractNode)
    assert not isinstance(x, np.ndarray)
    assert la.operator(s) == la.Broadcasted(np.sin) != la.Method(np.sin)
    assert la.operator(y) == la.Method(np.sum)
    assert la.arg(y, 0) is s and la.args(s)[0] is x
    assert la.args(x * 2)[1] == 2
    assert la.kwargs(y) == {"axis": 0}
    assert la.value(y) == np.sum(np.sin(X))
    assert_allclose(la.gradient(s, np.ones(3))[0], np.cos(X))
    assert_allclose(la.forward(la.operator(s), X), np.sin(X))


def test_an_argument_is_still_there_when_its_array_is_gone():
    y = np.sum(np.sin(la.Variable(X, name="x")))
    y.backward()
    x = la.arg(la.arg(y, 0), 0)
    assert isinstance(x, la.Variable) and x.name == "x"
    assert_allclose(x.grad, np.cos(X))


def test_backward_accumulates_until_cleared():
    x = la.Variable(X)
    y = np.sum(x * x)
    assert x.grad is None
    y.backward()
    first = x.grad
    y.backward()
    assert_allclose(first, 2 * X)
    assert_allclose(x.grad, 4 * X)
    x.cleargrad()
    assert x.grad is None


def test_gradients_of_two_leaves_do_not_share_memory():
    a, b, seed = la.Variable(X), la.Variable(X), np.ones(3)
    (a + b).backward(seed)
    a.grad[:] = 7
    assert_array_equal([b.grad, seed], np.ones((2, 3)))


def test_a_step_function_has_a_zero_gradient_and_a_stopped_one_none():
    x, w = la.Variable(X), la.Variable(X)
    np.sum(np.floor(x) * la.stop_gradient(w)).backward()
    assert_array_equal(x.grad, np.zeros(3))
    assert w.grad is None


def test_retain_grad_keeps_the_gradients_in_between():
    s = np.sin(la.Variable(X))
    np.sum(s * s).backward(retain_grad=True)
    assert_allclose(s.grad, 2 * np.sin(X))


@pytest.mark.parametrize("how", ["assign", "augment", "element", "kept reference", "view of it"])
def test_every_way_of_changing_a_leaf_is_noticed(how):
    x = la.Variable(X)
    kept = x.value if how == "kept reference" else x.value[1:] if how == "view of it" else None
    y = np.sum(x * x)
    if how == "assign":
        x.value = [0.1, 0.5, 3]
    elif how == "augment":
        x.value += [0, 0, 1]
    else:
        (x.value if kept is None else kept)[-1] = 3
    assert y.value == pytest.approx(4.26)
    assert "stale" in repr(y)
    assert y.forward() == y.value == pytest.approx(9.26)


def test_old_and_new_values_never_mix():
    x = la.Variable(X)
    square = x * x
    total = np.sum(square * square)
    x.value = 2 * X
    assert_allclose((square + x).value, 4 * X * X + 2 * X)
    total.backward()
    assert_allclose(x.grad, 4 * (2 * X) ** 3)
    x.value = 0 * X
    assert not total


def test_forward_recomputes_only_what_depends_on_a_changed_leaf():
    calls, a, b = [], la.Variable(X), la.Variable(X)
    y = np.sum(la.register(counted(calls), a) * b)
    for k in range(3 * HOT):
        b.value = k * X
        assert y.forward() == pytest.approx(2 * k * X @ X)
        y.backward()
    assert len(calls) == 1
    a.value = -X
    assert y.forward() == pytest.approx(-2 * k * X @ X)
    y.forward()
    assert len(calls) == 2


def test_plain_arrays_count_as_they_were_and_results_are_the_callers():
    data = X.copy()
    x = la.Variable(data)
    product = x * data
    y = np.sum(product * product)
    data[:] = product.value[:] = np.asarray(la.stop_gradient(product))[:] = 0
    y.backward()
    assert_allclose(x.grad, 2 * X**3)


def test_lazy_records_without_computing():
    calls, x = [], la.Variable(X)
    with la.lazy():
        s = np.sin(x)[1:]
        y = np.mean(la.register(counted(calls), s)) + 1
    assert s.shape == (2,) and not calls and "empty" in repr(y)
    with pytest.raises(la.EmptyNodeError, match="forward"):
        _ = y.value
    assert y.forward() == pytest.approx(np.sin(X[1:]).sum() + 1)
    y.backward()
    assert_allclose(x.grad, np.cos(X) * [0, 1, 1])


def test_no_grad_nodes_replay_but_pass_no_gradient():
    x = la.Variable(X)
    with la.no_grad():
        frozen = x * 2
    y = np.sum(frozen * x)
    with la.no_grad():
        x -= 1
    y.backward()
    assert_allclose(x.grad, 2 * (X - 1))
    assert float(np.sum(frozen)) == pytest.approx(2 * np.sum(X - 1))


def test_repr_shows_kind_value_name_and_operator():
    x = la.Variable([1.0, 2.0], name="it's")
    assert repr(x) == """Variable([1., 2.], name="it's")"""
    assert repr(-x) == "CachedNode([-1., -2.], operator=Broadcasted(negative))"
    assert f"{np.sum(x):.2f} {x}" == "3.00 [1. 2.]"


def test_copies_are_independent():
    x = la.Variable(X)
    twin, y = copy.deepcopy(x), x * 1
    z = copy.copy(y)
    twin.value[0] = z[0] = 9
    assert_array_equal([x.value, y.value], [X, X])


def test_a_long_chain_needs_no_recursion_and_is_freed_without_the_collector():
    x = la.Variable(np.ones(2))
    y = x * 1
    watched = weakref.ref(y.node.output)
    for _ in range(100_000):
        y = y + x
    x.value = [2, 3]
    assert_array_equal(y.forward(), [200_002, 300_003])
    y.backward(np.ones(2))
    assert_array_equal(x.grad, [100_001] * 2)
    watched = weakref.ref(la.arg(y, 0).node)
    gc.disable()
    try:
        del y
        assert watched() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("rebuilt", [False, True])
def test_memory_is_flat_over_training_steps(rebuilt):
    x = la.Variable(X)
    loss = np.sum(np.sin(x) ** 2)

    def train(steps):
        for _ in range(steps):
            current = np.sum(np.sin(x) ** 2) if rebuilt else loss
            assert current < 10
            x.cleargrad()
            current.backward()
            x.value -= 0.01 * x.grad
        return tracemalloc.get_traced_memory()[0]

    train(3000)
    tracemalloc.start()
    try:
        before = train(100)
        assert train(1000) - before < 10_000
    finally:
        tracemalloc.stop()


def test_more_leaves_than_have_a_bit_of_their_own():
    leaves = [la.Variable(float(k)) for k in range(1500)]
    y = sum(x * x for x in leaves)
    leaves[-1].value = 1.0
    leaves[-2].value[...] = 2.0
    y.backward()
    assert [x.grad for x in leaves[-3:]] == [2 * 1497, 4, 2]


def test_threads_add_to_one_gradient_and_keep_their_own_modes():
    x = la.Variable(X)

    def work():
        for _ in range(200):
            np.sum(x * 1.0).backward()

    threads = [threading.Thread(target=work) for _ in range(4)]
    with la.no_grad(), la.lazy():
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert_array_equal(x.grad, [800] * 3)


def test_a_decision_binds_the_nodes_built_after_it():
    x, other = la.Variable(X), la.Variable(X)
    loss = np.sum(x)
    y = x * 2 if loss > 1 else x * 3
    unrelated = other * 2
    x.value = X + 1
    assert_allclose(y.forward(), 2 * X + 2)
    x.value = other.value = -X
    with pytest.raises(la.GuardError, match="if loss > 1"):
        y.forward()
    assert loss.forward() == -X.sum()
    assert_allclose(unrelated.forward(), -2 * X)
    assert_allclose((x * 5).forward(), -5 * X)


def test_in_a_scope_a_decision_binds_every_later_node():
    a, b = la.Variable(1.0), la.Variable(X)
    with la.trace():
        y = b * a.value
    a.value = 2.0
    with pytest.raises(la.GuardError):
        y.forward()


def test_a_decision_keeps_no_graph_alive():
    x = la.Variable(X)
    y = np.sum(x)
    assert y > 0
    watched = weakref.ref(y.node)
    del x, y
    assert watched() is None


def penalised(a):
    try:
        np.linalg.cholesky(a)
    except np.linalg.LinAlgError:
        return 1e10 + a[0, 0]
    return np.sum(a)


@pytest.mark.parametrize("scope", [contextlib.nullcontext, la.trace])
@pytest.mark.parametrize("sign", [1, -1])
def test_whether_a_call_raised_binds_the_nodes_built_after_it(scope, sign):
    a = la.Variable(sign * np.eye(2))
    with scope():
        y = penalised(a)
    for k in range(2, 2 * HOT):
        a.value = sign * k * np.eye(2)
        assert y.forward() == penalised(sign * k * np.eye(2))
    a.value = -sign * np.eye(2)
    with pytest.raises(np.linalg.LinAlgError if sign > 0 else la.GuardError) as caught:
        y.forward()
    assert sign > 0 or "cholesky raised LinAlgError, and no longer does" in str(caught.value)


def test_a_trace_of_a_call_that_raised_holds_while_it_still_does():
    step = la.jit(penalised)
    for k in -1, -2, -3, 1, -4:
        assert step(k * np.eye(2)) == penalised(k * np.eye(2))
    assert len(versions(step)) == 2


def test_calls_that_can_raise_keep_no_graphs_alive():
    a, watched = la.Variable(np.eye(2)), []
    for _ in range(5):
        factor = np.linalg.cholesky(2 * a)
        watched.append(weakref.ref(factor.node))
        assert np.sum(factor[0]).value > 0
    del factor
    assert not any(reference() for reference in watched)
    watched = [weakref.ref(np.linalg.cholesky(2 * a).node) for _ in range(100)]
    assert not any(reference() for reference in watched[:-17])
