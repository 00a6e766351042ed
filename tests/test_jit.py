"""jit: when it replays, when it traces again, and when it gives up."""

import importlib
import itertools
import random
import statistics
import sys
import threading
import warnings
from concurrent.futures import ThreadPoolExecutor
from types import ModuleType, SimpleNamespace

import numpy as np
import pytest
from helpers import is_native, versions
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.replay import limits

X = np.array([0.7, -1.3, 2.1])
RATE = 1.0


def test_floats_are_traced_and_ints_and_strings_are_static():
    step = la.jit(lambda x, rate, n, how: getattr(np, how)(x[:n] * rate))
    for rate in 1.0, 2.0, -3.5:
        assert step(X, rate, 2, how="sum") == pytest.approx(rate * X[:2].sum())
    assert len(versions(step)) == 1 and is_native(step)
    assert step(X, 1.0, 3, how="max") == 2.1
    assert step(X, 1.0, True, how="max") == 0.7
    assert step(np.float32(X), 1.0, 3, how="max").dtype == np.float32
    assert len(versions(step)) == 4


def test_static_argnums_by_position_or_name():
    step = la.jit(lambda x, power: x ** float(power), static_argnums=1)
    assert (step(3.0, 2.0), step(3.0, power=3.0), step(2.0, 2.0)) == (9, 27, 4)


def test_results_are_the_callers_and_keep_their_kinds():
    step = la.jit(
        lambda x, r: {
            "same": x,
            "twice": [x * 2] * 2,
            "sum": x.sum(),
            "r": r + 1,
            "n": 3,
            "z": np.zeros(2),
        }
    )
    for _ in range(3):
        found = step(X, 1.0)
        assert (type(found["sum"]), type(found["r"]), found["n"]) == (np.float64, float, 3)
        assert found["same"] is X and found["twice"][0] is found["twice"][1]
        arrays = [X, found["twice"][0], found["z"]]
        assert not any(np.shares_memory(a, b) for a, b in itertools.combinations(arrays, 2))
        assert not found["z"].any()
        found["z"][:] = 1


def test_a_decision_that_sets_a_size_is_guarded_and_each_answer_is_traced_once():
    step = la.jit(lambda x: sum([x] * int(x[0])) if x.sum() > 0 else -x)
    for _ in range(3):
        assert_allclose(
            [step(X + 1), step(X + 1.1), step(X + 2), step(-X)], [X + 1, X + 1.1, 2 * X + 4, X]
        )
    assert len(versions(step)) == 3


def test_an_exception_that_the_function_catches_is_a_branch_too():
    def root(a):
        try:
            return np.linalg.cholesky(a)
        except np.linalg.LinAlgError:
            return -a

    step = la.jit(root)
    for a in -np.eye(2), 4 * np.eye(2), -2 * np.eye(2), 9 * np.eye(2):
        assert_allclose(step(a), root(a))


def test_a_value_that_leaves_the_graph_is_guarded_whole():
    step = la.jit(lambda x: x * float(x[0]) + np.asarray(x).mean())
    for x in X, 2 * X, X:
        assert_allclose(step(x), x * x[0] + x.mean())


def test_text_made_of_a_node_is_not_stale():
    step = la.jit(lambda x: f"{x:.1f}")
    assert [step(1.0), step(2.0)] == ["1.0", "2.0"]


class Model:
    offset = 0.0
    __slots__ = ("__dict__", "gain")

    def __init__(self):
        self.gain, self.weights, self.history = 1.0, [X.copy()], []

    @property
    def first(self):
        return self.weights[0]

    def __call__(self, x):
        return x * self.first * self.gain + self.offset


def test_outside_state_is_watched(monkeypatch):
    model, config, big = Model(), ModuleType("config"), np.ones((300, 300), order="F")
    config.options, shift = {"inner": SimpleNamespace(by=1.0)}, 0.0

    def helper(x, extra=[0.0]):  # noqa: B006
        return x * RATE + extra[0]

    def f(x):
        return helper(model(x)) * config.options["inner"].by + shift + big.sum()

    def set_shift():
        nonlocal shift
        shift = 2.0

    step = la.jit(f)
    changes = [
        lambda: monkeypatch.setattr(sys.modules[__name__], "RATE", 3.0),
        set_shift,
        lambda: model.weights[0].__setitem__(1, 5.0),
        lambda: model.weights.insert(0, -X),
        lambda: setattr(model, "gain", 0.5),
        lambda: monkeypatch.setattr(Model, "offset", 4.0),
        lambda: setattr(model, "offset", 7.0),
        lambda: setattr(config.options["inner"], "by", -1.0),
        lambda: helper.__defaults__[0].__setitem__(0, 9.0),
        lambda: big.__setitem__((299, 7), -0.5),
    ]
    for change in changes:
        before = step(X)
        change()
        assert_allclose(step(X), f(X))
        assert not np.allclose(step(X), before, rtol=1e-9)
    count = len(versions(step))
    model.history.append("not named by any code that it can reach")
    step(X)
    assert len(versions(step)) == count


def test_new_attributes_and_an_installed_packages_settings_are_watched(tmp_path, monkeypatch):
    (tmp_path / "site-packages").mkdir()
    source = "GAIN = 1.0\ndef amplified(x):\n    return GAIN * x\n"
    (tmp_path / "site-packages" / "lab_tools.py").write_text(source)
    monkeypatch.syspath_prepend(tmp_path / "site-packages")
    tools, options = importlib.import_module("lab_tools"), SimpleNamespace()
    step = la.jit(lambda x: tools.amplified(x) + getattr(options, "shift", 0))
    assert step(1.0) == 1
    tools.GAIN = 2.0
    assert step(1.0) == 2
    options.shift = 5
    assert step(1.0) == 7


def test_a_method_watches_self():
    class Scaler:
        def __init__(self, by):
            self.by = by

        @la.jit
        def apply(self, x):
            return x * self.by

    a, b = Scaler(2.0), Scaler(3.0)
    assert_allclose([a.apply(X), b.apply(X)], [2 * X, 3 * X])
    a.by = 4.0
    assert_allclose(a.apply(X), 4 * X)


def test_a_constant_leaf_is_an_input_of_the_plan():
    data = la.constant(X)
    step = la.jit(la.grad(lambda w: np.sum(w * data)))
    for new in 2 * X, 3 * X:
        data.value[:] = new
        assert type(step(X)) is np.ndarray
        assert_array_equal(step(X), new)
    assert len(versions(step)) == 1


def test_a_cache_that_fills_on_the_first_call_is_no_obstacle():
    holder = SimpleNamespace(grid=None)

    def f(x):
        if holder.grid is None:
            holder.grid = np.arange(3.0)
        return x * holder.grid

    step = la.jit(f)
    for x in X, 2 * X, 3 * X:
        assert_allclose(step(x), x * [0, 1, 2])
    assert is_native(step)


def impure_functions():
    rng, batches, log = np.random.default_rng(0), itertools.count(), []
    return [
        (lambda x: x + rng.normal(), "random numbers from rng"),
        (lambda x: x + np.random.normal(), "random numbers"),
        (lambda x: x + random.random(), "random numbers"),
        (lambda x: x + np.random.default_rng().normal(), "no seed"),
        (lambda x: x + next(batches), "iterator batches"),
        (lambda x: x + len(log.append(0) or log), "changes log"),
    ]


@pytest.mark.parametrize(("f", "why"), impure_functions())
def test_a_function_that_changes_state_runs_uncompiled_with_one_warning(f, why):
    step = la.jit(f)
    with pytest.warns(la.UncompiledWarning, match=why) as caught:
        results = {step(1.0) for _ in range(4)}
    assert len(caught) == 1 and caught[0].filename == __file__
    assert len(results) == 4


def test_changes_to_an_argument_container_are_made():
    step, log = la.jit(lambda x, log: log.append(1) or x), []
    with pytest.warns(la.UncompiledWarning, match="list"):
        step(X, log), step(X, log)
    assert log == [1, 1]


def test_a_function_that_never_settles_gives_up_and_stays_right():
    step = la.jit(lambda x: x * float(str(x)))
    with pytest.warns(la.UncompiledWarning, match="never settles") as caught:
        for x in np.arange(50.0):
            assert step(x) == x * x
            assert len(versions(step)) <= limits.MOST_BRANCHES
    assert len(caught) == 1


def test_a_trace_past_the_limit_runs_uncompiled(monkeypatch):
    monkeypatch.setattr(limits, "LARGEST_GRAPH", 1)
    with pytest.warns(la.UncompiledWarning, match="nodes"):
        assert_allclose(la.jit(lambda x: np.sin(x) * 2)(X), 2 * np.sin(X))


def test_gradients_pass_through_a_jitted_function():
    step, w = la.jit(lambda x: np.sum(np.sin(x))), la.Variable(X)
    step(X)
    assert_allclose(la.grad(step)(X), np.cos(X))
    step(w).backward()
    with pytest.warns(la.UncompiledWarning, match="Variable"):
        la.jit(lambda x: np.sum(w * x))(X).backward()
    assert_allclose(w.grad, np.cos(X) + X)


def test_errstate_raises_on_a_replay():
    def strict(x):
        with np.errstate(invalid="raise"):
            return np.log(x)

    outside, inside = la.jit(np.log), la.jit(strict)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        outside(X**2), inside(X**2)
    assert np.isnan(outside(X)[1])
    with np.errstate(all="raise"), pytest.raises(FloatingPointError):
        outside(X)
    with pytest.raises(FloatingPointError):
        inside(X)


def test_keys_stay_text_in_the_generated_code():
    key = "'); raise SystemExit #\n{0}"
    step = la.jit(lambda tree: {key: tree[key] * 2})
    for _ in range(2):
        assert step({key: 1.5}) == {key: 3.0}


@pytest.mark.parametrize("size", [10, 300_000])
def test_many_threads_call_one_function(size):
    step = la.jit(la.value_and_grad(lambda x: np.sum(np.tanh(x) * np.mean(x))))
    inputs = [np.linspace(-1, k, size) for k in range(8)] * 6
    with ThreadPoolExecutor(6) as pool:
        found = list(pool.map(step, inputs))
    for x, (value, grad) in zip(inputs, found):
        assert value == step(x)[0]
        assert_array_equal(grad, step(x)[1])
        assert_allclose(grad, np.mean(x) / np.cosh(x) ** 2 + np.mean(np.tanh(x)), atol=1e-12)


def test_another_threads_draws_are_not_taken_for_the_functions():
    ask, wait = threading.Lock(), threading.Lock()
    ask.acquire(), wait.acquire()

    def waits(x):
        ask.release()
        wait.acquire()
        return 2 * x

    with ThreadPoolExecutor(1) as pool:
        pool.submit(lambda: (ask.acquire(), random.random(), wait.release()))
        step = la.jit(waits)
        assert step(1.0) == 2 and len(versions(step)) == 1
        for draws in (
            lambda x: x + random.random(),
            lambda x: x + statistics.NormalDist().samples(1)[0],
        ):
            with pytest.warns(la.UncompiledWarning, match="random numbers"):
                la.jit(draws)(1.0)
