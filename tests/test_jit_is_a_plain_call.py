"""What a caller can see of a jitted call besides its numbers: aliases, types, errors, effects."""

import dataclasses
import itertools
import math
import warnings
from types import SimpleNamespace

import broken_plans
import numpy as np
import pytest
from helpers import is_compiled, is_native, versions
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.graph.overlap import any_overlap
from lazyad.graph.trees import flatten
from lazyad.replay import driver, limits
from lazyad.replay.hot import HOT

X = np.array([0.7, -1.3, 2.1])
OUTSIDE = np.arange(6.0)


def written_view(u):
    u[0] += 1
    return u[1:], u


def views_of_a_result(u):
    v = u * 2
    return v[1:], v, v.T[::-1], v.reshape(-1)[2:], v[0, 0]


def views_of_a_constant(u):
    v = np.arange(6)
    return v[::-2], v, v[1:]


ALIASING = {
    "itself": lambda u: (u, u + 0, u.copy()),
    "views": lambda u: (u[1:-1], u.T, u.reshape(-1)[::2], u[0][1:], u[[0, 1]], u.T.reshape(-1)),
    "read-only views": lambda u: (np.diagonal(u), np.broadcast_to(u, (2, 3, 4))),
    "by a traced index": lambda u: u[np.argmax(u[:, 0])],
    "written": written_view,
    "of a result": views_of_a_result,
    "of a constant": views_of_a_constant,
    "outside": lambda u: (OUTSIDE, OUTSIDE[2:], OUTSIDE * 1),
    "gradient": lambda u: la.grad(lambda a, b: np.sum((a + b) * u), (0, 1))(u, u),
    "value and aux": la.value_and_grad(lambda u: (u.sum(), (u, u[1:])), has_aux=True),
    "mapped": la.vmap(lambda row: (row, row[1:])),
    "tangent": lambda u: la.jvp(lambda a: a, (u,), (u,)),
    "cotangent": lambda u: la.vjp(lambda a: a, u)[1](u),
}


def sharing(result, u):
    arrays = [u, OUTSIDE, *flatten(result)[0]]
    pairs = [(a is b, np.shares_memory(a, b)) for a, b in itertools.combinations(arrays, 2)]
    return pairs, [(type(a), a.flags.writeable) for a in arrays]


@pytest.mark.parametrize("name", ALIASING)
def test_results_share_memory_as_in_a_plain_call(name):
    f, earlier = ALIASING[name], []
    step = la.jit(f)
    for seed in range(3):
        u = np.random.default_rng(seed).normal(size=(3, 4))
        mine = u.copy()
        expected, found = f(u), step(mine)
        assert sharing(found, mine) == sharing(expected, u)
        for a, b in zip([mine, *flatten(found)[0]], [u, *flatten(expected)[0]], strict=True):
            assert_allclose(a, b, strict=True)
        own = [a for a in flatten(found)[0] if not np.shares_memory(a, OUTSIDE)]
        assert not any(np.shares_memory(a, b) for a in own for b in earlier)
        earlier += own
    assert is_compiled(step) and len(versions(step)) == 1


@pytest.mark.parametrize("extra", [0, 10])
def test_a_plan_knows_which_arguments_are_one_array(extra):
    step, others = la.jit(lambda a, b, _: a + (a is b)), [X.copy() for _ in range(extra)]
    for b, bonus in [(X, 1), (X.copy(), 0)] * 2:
        assert_allclose(step(X, b, others), X + bonus)
    assert is_compiled(step) and len(versions(step)) == 2


def test_a_write_to_an_argument_shows_in_the_outside_array_that_it_overlaps():
    state = np.arange(6.0)

    def f(a):
        a[:] = 0
        return state.sum()

    step = la.jit(f)
    assert step(np.ones(2)) == step(np.ones(2)) == 15 and is_compiled(step)
    with pytest.warns(la.UncompiledWarning, match="also reaches"):
        assert step(state[4:]) == 6


@pytest.mark.parametrize("first_call", [True, False])
def test_no_argument_is_written_unless_all_can_be(first_call):
    def f(a, b, k):
        a += 1
        b += a[k]

    step, frozen = la.jit(f), X.copy()
    frozen.flags.writeable = False
    if not first_call:
        step(X.copy(), X.copy(), np.array(0))
    a = X.copy()
    for b, k, error in (frozen, 0, ValueError), (a[:], 0, ValueError), (X.copy(), 5, IndexError):
        with pytest.raises(error):
            step(a, b, np.array(k))
        assert_array_equal(a, X)


def test_arrays_that_have_to_be_copied_are_written_and_viewed_too():
    step = la.jit(written_view)
    for _ in range(3):
        u = X.astype(">f8")
        tail, same = step(u)
        assert same is u and tail.base is u and u[0] == X[0] + 1
    assert is_compiled(step) and len(versions(step)) == 1


def test_overlap_among_many_arrays(monkeypatch):
    rng, base = np.random.default_rng(0), np.zeros((6, 40))

    def piece():
        row, column = rng.integers(6), rng.integers(40)
        return [base[:, column], base[::-2, column], base[row, column : column + 2], np.ones(2)][
            rng.integers(4)
        ]

    answers = set()
    for _ in range(200):
        targets, others = [piece() for _ in range(3)], [piece() for _ in range(12)]
        pairs = [*itertools.combinations(targets, 2), *itertools.product(targets, others)]
        answers.add(expected := any(np.shares_memory(a, b) for a, b in pairs))
        assert any_overlap(targets, others) == expected
    assert answers == {False, True}
    monkeypatch.setattr(np, "shares_memory", None)  # that would be once for each pair
    assert not any_overlap(list(base.T), []) and not any_overlap(list(map(np.ones, [3] * 99)), [])


def test_the_keys_of_a_dict_count_by_type():
    step = la.jit(lambda a, d: a * np.ravel(next(iter(d)))[0])
    for key in [1, 1.0, True, (1,), (1.0,), 0.0, -0.0] * 2:
        found, expected = step(np.arange(1, 3), {key: None}), np.arange(1, 3) * np.ravel(key)[0]
        assert_array_equal(found, expected, strict=True)
        assert_array_equal(np.signbit(found), np.signbit(expected))
    assert len(versions(step)) == 7


def test_python_numbers_keep_their_types():
    def f(s):
        return s > 0, (s > 0) + (s > 1), s * 1j, s / 2, np.float32(s)

    step = la.jit(f)
    for s in 2.0, -1.0, 0.5:
        assert [(type(x), x) for x in step(s)] == [(type(x), x) for x in f(s)]
    assert is_compiled(step)


def test_a_numpy_integer_serves_as_an_index_a_size_and_a_seed():
    def f(x, n):
        return np.random.default_rng(n).normal(size=(2,) * n) + x[n]

    step, pick = la.jit(f), la.jit(lambda x, n: x[n])
    for n in [*np.arange(3)] * 2:
        assert_allclose(step(X, n), f(X, n))
        assert pick(X, n) == X[n]
    assert (len(versions(step)), len(versions(pick))) == (3, 1) and is_compiled(step)


def test_a_plan_knows_which_argument_is_an_array_from_outside():
    step = la.jit(lambda a: a + (a is OUTSIDE))
    for a, bonus in [(OUTSIDE, 1), (OUTSIDE.copy(), 0)] * 2:
        assert_allclose(step(a), OUTSIDE + bonus)
    assert is_compiled(step) and len(versions(step)) == 2


def records(*values):
    return np.array([(v, 1) for v in values], [("t", float), ("n", int)])


DATA = {
    "records": (lambda x, d: x * d["t"], records(1, 2, 3), records(4, 5, 6)),
    "record": (lambda x, d: x * d["t"], records(1)[0], records(4)[0]),
    "dates": (
        lambda x, t: x * (t - t[0]).astype(float),
        np.array([0, 2, 6], "M8[D]"),
        np.array([0, 3, 4], "M8[D]"),
    ),
    "strings": (lambda x, s: x * (s == "a"), np.array(["a", "b", "a"]), np.array(["b", "b", "a"])),
    "long strings": (
        lambda x, s: x * (s == "a" * 40),
        np.array([c * 40 for c in "aba"], "T"),
        np.array([c * 40 for c in "bba"], "T"),
    ),
    "mask": (lambda x, d: x * d.filled(0), np.ma.array(X, mask=[0, 1, 0]), np.ma.array(X)),
    "fill": (
        lambda x, d: x * d.filled(),
        np.ma.array(X, mask=[0, 1, 0], fill_value=2),
        np.ma.array(X, mask=[0, 1, 0], fill_value=3),
    ),
}


@pytest.mark.parametrize("name", DATA)
def test_arrays_that_no_graph_holds_count_by_their_contents(name):
    f, first, second = DATA[name]
    step = la.jit(f)
    for x, data in (X, first), (2 * X, first.copy()), (X, second), (3 * X, first):
        assert_allclose(step(x, data), f(x, data))
    assert is_compiled(step) and len(versions(step)) == 2


def test_data_can_be_changed_viewed_and_returned():
    step, data = la.jit(lambda x, d: (x * d["t"], d["t"], np.sort(d))), records(3, 2, 1)
    for d in data, data, data.copy():
        d["t"] += 1 if d is data else 0
        product, field, ordered = step(X, d)
        assert_allclose(product, X * d["t"])
        assert np.shares_memory(field, d) and not np.shares_memory(ordered, d)
        assert_array_equal(ordered, d[::-1])

    def count(x, d):
        d["n"] += 1
        return x

    step = la.jit(count)
    with pytest.warns(la.UncompiledWarning, match="records"):
        step(X, data), step(X, data)
    assert data["n"].tolist() == [3, 3, 3]


def succeeds(call):
    def f(a):
        try:
            call(a)
        except (np.linalg.LinAlgError, IndexError, ValueError):
            return -a
        return a + 1

    return f


@pytest.mark.parametrize("n", [2, 40])
@pytest.mark.parametrize(
    "call",
    [
        np.linalg.cholesky,
        np.linalg.inv,
        lambda a: a[(100 - 100 * a[0, 0]).astype(int)],
        lambda a: math.log(a[0, 0]),
    ],
)
def test_a_call_made_for_its_exception_is_kept(call, n):
    f = succeeds(call)
    step = la.jit(f)
    for a in np.eye(n), np.eye(n), np.eye(n) - np.eye(n)[0], np.eye(n):
        assert_array_equal(step(a), f(a))
    assert is_compiled(step)


def test_warnings_that_are_errors_are_raised():
    def caught(x):
        with warnings.catch_warnings(action="error"):
            try:
                np.log(x)
            except RuntimeWarning:
                return x * 0
        return x

    step = la.jit(caught)
    for x in abs(X), X, abs(X), X * np.nan:
        assert_array_equal(step(x), caught(x))
    step = la.jit(lambda x: np.where(x > 0, np.sqrt(x), 0))
    with warnings.catch_warnings(action="ignore"):
        step(X)
    with warnings.catch_warnings(action="error"):
        step(abs(X)), step(abs(X))
        with pytest.raises(RuntimeWarning, match="sqrt"):
            step(X)
    assert is_compiled(step) and is_native(step)


def test_a_long_trace_checks_only_its_results_for_warnings(monkeypatch):
    monkeypatch.setattr("lazyad.replay.warning_checks.MOST_CHECKED_CALLS", 2)
    step = la.jit(lambda x: np.sum(np.log(x * 2) + np.exp(x)))
    with warnings.catch_warnings(action="error"):
        step(abs(X)), step(X * np.nan)
        with pytest.raises(RuntimeWarning, match="log"):
            step(X)
    assert is_compiled(step) and len(versions(step)) == 1


def test_a_hot_graph_raises_warnings_that_are_errors():
    x = la.Variable(abs(X))
    y = np.sum(np.log(x))
    with warnings.catch_warnings(action="error"):
        for k in range(HOT + 3):
            x.value = abs(X) + k
            y.forward()
        assert y.node.replay.replays
        x.value = X
        with pytest.raises(RuntimeWarning, match="log"):
            y.forward()


@dataclasses.dataclass
class State:
    u: np.ndarray
    log: list


def test_a_function_that_changes_its_containers_runs_once(capsys):
    def f(state, table):
        print("ran")
        state.log.append(state.u.sum())
        table["old"], state.u = state.u, state.u * 2
        del table["gone"]
        return state

    state, table = State(X, log := []), {"gone": 1.0}
    with pytest.warns(la.UncompiledWarning, match="dataclass"):
        assert la.jit(f)(state, table) is state
    assert capsys.readouterr().out == "ran\n"
    assert state.log is log and type(log[0]) is np.float64 and log == [X.sum()]
    assert list(table) == ["old"] and table["old"] is X
    assert type(state.u) is np.ndarray and (state.u == 2 * X).all()


@pytest.mark.parametrize("has_effect", [True, False])
def test_a_function_that_returns_an_object_has_its_effect_once(has_effect):
    calls = []

    def f(x):
        calls.extend([1] * has_effect)
        return SimpleNamespace(parts=[(x * 2, x)])

    with pytest.warns(la.UncompiledWarning, match="SimpleNamespace"):
        ((doubled, same),) = la.jit(f)(X).parts
    assert len(calls) == has_effect and same is X and type(doubled) is np.ndarray


def test_a_logged_value_keeps_neither_the_trace_nor_the_callers_array():
    log, x = [], X.copy()
    with pytest.warns(la.UncompiledWarning, match="log"):
        la.jit(lambda x: log.extend([x[1:], np.sum(np.sin(x))]))(x)
    x[:] = 0
    assert_array_equal(log[0], X[1:])
    assert log[1] == np.sum(np.sin(X)) and not log[1].node.inputs


def test_a_users_op_runs_once_for_each_call(capfd):
    def counted(x):
        print("ran")
        return x + 1

    operator = la.Method(counted)
    step = la.jit(lambda x: la.register(operator, x) * 2)
    for k in range(3):
        assert_allclose(step(X + k), 2 * (X + k + 1))
    assert capfd.readouterr().out == "ran\n" * 3 and step._lazyad_jit.replays == 2


def test_plans_that_keep_failing_are_reported(monkeypatch):
    broken_plans.fails(monkeypatch)
    step, x = la.jit(np.sin), la.Variable(X)
    with pytest.warns(la.UncompiledWarning, match="jit runs sin uncompiled.*keeps failing"):
        for _ in range(limits.MOST_FALSE_ALARMS):
            assert_array_equal(step(X), np.sin(X))
    y = np.sum(np.sin(x))
    with pytest.warns(la.UncompiledWarning, match="a graph.*keeps failing") as caught:
        for k in range(HOT + 2 * limits.MOST_FALSE_ALARMS):
            x.value, x.grad = X + k, None
            y.backward()
            assert_allclose(x.grad, np.cos(X + k))
    assert len(caught) == 1 and len(driver.false_alarms) == 2 * limits.MOST_FALSE_ALARMS
    driver.false_alarms.clear()
