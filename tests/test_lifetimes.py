"""What a transform borrows, what it keeps alive, and what it leaves behind."""

import gc
import pickle
import sys
import tracemalloc
import weakref
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.frontend.session import session
from lazyad.graph import leaves, record
from lazyad.graph.ledger import ledger
from lazyad.graph.state import State, local
from lazyad.transforms import borrowing

X = np.array([1.0, 2.0, 3.0])
DERIVATIVES = {
    "grad": la.grad,
    "jvp": lambda f: lambda x: la.jvp(f, (x,), (x,)),
    "vjp": lambda f: lambda x: la.vjp(f, x)[1](1.0),
    "hvp": lambda f: lambda x: la.hvp(f, (x,), (x,)),
    "jacobian": la.jacobian,
}
each_derivative = pytest.mark.parametrize("transform", DERIVATIVES.values(), ids=DERIVATIVES)


def peak_megabytes(run):
    tracemalloc.start()
    try:
        run()
        return tracemalloc.get_traced_memory()[1] / 1e6
    finally:
        tracemalloc.stop()


@each_derivative
def test_a_logged_loss_and_a_warm_start_become_constants(transform):
    history, hidden, state = [], [], {"u": np.ones(3)}

    def loss(x):
        inner = np.tanh(x * state["u"])
        hidden.append(weakref.ref(inner.node))
        state["u"] = u = np.zeros(3)
        u[1:] = np.sin(inner)[1:]
        history.append(np.sum(u * u))
        return history[-1]

    expected, in_use = np.ones(3), ledger.in_use
    for _ in range(3):
        transform(loss)(X)
        expected = np.sin(np.tanh(X * expected)) * [0, 1, 1]
        assert_allclose(pickle.loads(pickle.dumps(history[-1])), expected @ expected)
    assert not any(reference() for reference in hidden) and ledger.in_use <= in_use
    assert_allclose(pickle.loads(pickle.dumps(state))["u"], expected)
    assert la.grad(lambda x: x * history[0])(2.0) == float(history[0])
    assert type(history[0] * 2) is np.float64


def test_a_leftover_has_its_own_copy_of_a_borrowed_array():
    kept, x = [], np.ones(10_000)
    la.grad(lambda x: kept.extend([x, x[1:]]) or np.sum(x))(x)
    y = np.sum(la.Variable(2.0) * kept[0]) + np.sum(la.Variable(2.0) * kept[1])
    x[:] = 0
    assert la.arg(la.arg(la.arg(y, 0), 0), 1).all() and np.all(kept[1] == 1)


def test_small_intermediates_are_freed():
    def f(u):
        for _ in range(600):
            u = 0.5 * (u + 1.0) - 0.1
        return np.sum(u)

    assert peak_megabytes(lambda: la.grad(f)(np.ones(4000))) < 8  # all of them take 58


def test_a_closed_over_matrix_is_copied_only_when_it_changes():
    def f(x):
        a = np.full((300, 300), 1 / 300)
        for k in range(60):
            x = np.tanh(a.T @ x)
            a[0, 0] += k == 30
        return np.sum(x)

    x, v = np.ones(300), np.linspace(1, 2, 300)
    assert peak_megabytes(lambda: la.grad(f)(x)) < 8  # a copy for each step takes 43
    assert la.grad(f)(x) @ v == pytest.approx((f(x + 1e-5 * v) - f(x - 1e-5 * v)) / 2e-5, rel=1e-4)


def test_cyclic_garbage_is_collected():
    class Step:
        def __init__(self):
            self.data, self.itself = bytearray(10_000), self

    def f(x):
        for _ in range(10_000):
            Step()
        return x

    thresholds = gc.get_threshold()
    assert peak_megabytes(lambda: la.grad(f)(1.0)) < 40  # all of it takes 100
    assert gc.isenabled() and gc.get_threshold() == thresholds


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.parametrize(
    "transform",
    [la.grad, DERIVATIVES["jvp"], la.vmap, lambda f: la.grad(la.checkpoint(f))],
    ids=["grad", "jvp", "vmap", "checkpoint"],
)
def test_ctrl_c_at_any_call_leaves_no_mode_behind(transform):
    def settings():
        modes = [getattr(local.state, name) for name in State.__slots__]
        return modes, session.watches, np.geterr(), gc.isenabled(), gc.get_threshold()

    def calls_made(target):
        count = 0

        def interrupt(frame, event, arg):
            nonlocal count
            count += event == "call"
            if count == target and event == "call":
                raise KeyboardInterrupt

        try:
            sys.setprofile(interrupt)
            step(X)
        except KeyboardInterrupt as error:
            last[:] = [error]  # as an interactive session keeps it, with its frames
        finally:
            sys.setprofile(None)
        return count

    step, last = transform(lambda x: np.sum(x * x)), []
    expected, before = step(X), settings()
    for target in range(1, calls_made(0) + 1):
        calls_made(target)
        assert settings() == before, target
    assert_array_equal(step(X), expected)


def test_debug_nans_leaves_the_shortcuts_open(monkeypatch):
    monkeypatch.setattr(record.devices_seen, "any", False)  # an earlier test may have used a GPU
    with la.debug_nans():
        pass
    x = la.Variable(X)
    monkeypatch.setattr(record, "forward_of", None)
    monkeypatch.setattr("lazyad.dispatch.operators.apply", None)
    assert_array_equal((x * x + 1).value, X * X + 1)


@dataclass
class Data:
    u: np.ndarray
    calls: int = 0

    @cached_property
    def energy(self):
        return np.sum(self.u**2)


def test_a_cached_property_is_no_field():
    @dataclass
    class Model:
        w: np.ndarray
        energy = cached_property(lambda self: np.sum(self.w**2))

    model = Model(X)
    assert model.energy == 14
    assert_array_equal(la.grad(lambda model: model.energy)(model).w, 2 * X)


def test_arrays_in_containers_are_borrowed_and_the_containers_stay_the_callers():
    def f(x, table, log, data):
        table["u"][0][0] = data.u[0] = 5.0
        table["seen"], data.calls = True, data.calls + 1
        log.append("called")
        return x @ table["u"][0] + x @ data.u

    u, v = X.copy(), X.copy()
    table, log, data = {"u": [u]}, [X], Data(v)
    assert_array_equal(la.grad(f)(X, table, log, data=data), [10, 4, 6])
    assert_array_equal([u, v], [X, X])
    assert table["u"][0] is u and log[0] is X and data.u is v
    assert (table["seen"], log[1], data.calls) == (True, "called", 1)


def test_a_written_argument_that_is_also_reached_by_name_is_refused():
    class Solver:
        def __init__(self):
            self.u, self.start = np.ones(3), np.ones(3)

        def loss(self, s, work):
            work *= 2
            return s * self.u.sum()

    solver = Solver()
    for alias in solver.u, solver.u[1:]:
        with pytest.raises(la.LazyadError, match="overlaps an array that it uses by name"):
            la.grad(solver.loss)(1.0, alias)
    assert la.grad(solver.loss)(1.0, solver.start) == 3
    with pytest.raises(la.LazyadError, match="overlaps an array"):
        la.grad(lambda x: la.grad(lambda s, work: np.add(work, 1, out=work) @ x * s)(1.0, x))(X)


def test_an_argument_may_be_stored_in_the_array_that_it_came_from():
    stored = X.copy()

    def loss(x):
        stored[:] = 2 * x
        return stored @ x

    assert_array_equal(la.grad(loss)(stored), 4 * X)


def test_many_written_arguments_are_not_compared_pair_by_pair(monkeypatch):
    def f(arrays):
        for a in arrays:
            a *= 2
        return sum(map(np.sum, arrays))

    arrays, calls, layout_of = [np.ones(2) for _ in range(200)], [], borrowing.layout_of
    monkeypatch.setattr(borrowing, "layout_of", lambda x: calls.append(1) or layout_of(x))
    assert_array_equal(la.grad(f)(arrays), np.full((200, 2), 2))
    assert len(calls) < 1000


def test_holding_the_values_of_many_variables(monkeypatch):
    variables = [la.Variable(np.ones(3)) for _ in range(300)]
    held, calls, compare = [v.value[1:] for v in variables], [], leaves._compare
    monkeypatch.setattr(leaves, "_compare", lambda *args: calls.append(1) or compare(*args))
    loss = sum(np.sum(v * v) for v in variables)
    assert len(calls) < 30 * len(variables)
    for k in 0, 100, 299:
        held[k][0] = 3
    assert (loss + 0).value == 900 + 3 * 8
    variables[100].value = np.zeros(3)
    held[100][0] = held[101][0] = 2
    assert loss.forward() == 900 + 2 * 8 - 3 + 3
    del held
    for _ in range(1500):
        loss + 0
    assert not loss.node.sources & leaves.exposure.bits


def test_a_pullback_that_outlives_an_outer_transform_still_works():
    kept = []
    la.grad(lambda x: kept.append(la.vjp(np.sin, x)[1]) or np.sum(x))(X)
    assert_allclose(kept[0](X)[0], X * np.cos(X))
