"""The shortcuts of eager mode run where they may, and nowhere else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.graph import record, sweep, unrolled

X, DATA = np.linspace(0.1, 2, 6), np.linspace(1, 3, 6)


def model(x, data):
    y = 2.0 * np.exp(-data) * np.sin(x) + x / data
    if y[0] > 0:
        y = y[1:] - y[:-1] ** 3
    return np.sum(1 / (2 + np.tanh(y)))


@pytest.fixture(autouse=True)
def no_device_seen(monkeypatch):
    """The shortcuts close for good once a test has used a GPU."""
    monkeypatch.setattr(record.devices_seen, "any", False)


def spy(monkeypatch, module, name):
    calls, original = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *args: calls.append(args[0]) or original(*args))
    return calls


def test_grad_takes_them_and_gives_the_bits_of_a_graph(monkeypatch):
    x = la.Variable(X)
    y = model(x, DATA)
    y.backward()
    checked, general = spy(monkeypatch, record, "_recorded"), spy(monkeypatch, sweep, "_parts")
    value, grad = la.value_and_grad(model)(X, DATA)
    assert [operator.name for operator in checked] == ["greater", "guard"] and not general
    assert value == y.value == model(X, DATA)
    assert_array_equal(grad, x.grad)


def test_a_variable_that_the_function_reads_is_still_followed():
    scale = la.Variable(2.0)
    grad = la.grad(lambda x: np.sum(np.sin(x * scale)))(X)
    scale.value = 3.0
    assert_allclose(grad.forward(), 3 * np.cos(3 * X))


def test_a_branch_on_a_variable_guards_nodes_that_do_not_read_it():
    switch = la.Variable(1.0)
    value, _ = la.value_and_grad(lambda x: np.sum(np.sin(x) * 2 if switch > 0 else x))(X)
    assert_allclose(value.forward(), 2 * np.sum(np.sin(X)))
    switch.value = -1.0
    with pytest.raises(la.GuardError):
        value.forward()


def test_no_grad_holds_on_the_shortcut():
    def f(x):
        with la.no_grad():
            held = np.sin(x) + x * 2
        return np.sum(held * x)

    assert_allclose(la.grad(f)(X), np.sin(X) + 2 * X)


@pytest.fixture
def general_sweeps(monkeypatch):
    """Unroll a sweep at its first call, and list those that are not."""
    monkeypatch.setattr(unrolled, "HOT", 1)
    return spy(monkeypatch, sweep._Sweep, "__init__")


def everything(x, data):
    a = np.outer(x, data) + np.eye(6)
    a[0, 1:3] = x[:2] * x[2]
    y = np.linalg.solve(a, np.stack([x, x * x], 1)).astype(np.float32)
    return np.trace(a @ a) + np.linalg.slogdet(a)[1] + np.sum(np.max(y, axis=0)) + model(x, data)


def test_an_unrolled_sweep_gives_the_same_bits(general_sweeps, monkeypatch):
    step = la.grad(everything, (0, 1))
    found = [step(x, DATA) for x in (X, 1.1 * X)]
    assert not general_sweeps
    monkeypatch.setattr(unrolled, "HOT", 200)
    for grads, x in zip(found, (X, 1.1 * X)):
        assert_array_equal(grads, la.grad(everything, (0, 1))(x, DATA))
    assert len(general_sweeps) == 2


def frozen_sine(x):
    with la.no_grad():
        return np.sin(x)


VARIANTS = [
    lambda x, y: np.sin(x) * np.sin(y),
    lambda x, y: np.sin(y) * np.sin(x),
    lambda x, y: np.sin(x) * np.cos(y),
    lambda x, y: np.sin(x) * np.sin(x),
    lambda x, y: np.sin(x) * frozen_sine(y),
    lambda x, y: np.sin(x) * 2.0,
    lambda x, y: (z := np.sin(x)) + z,
    lambda x, y: np.sin(x) + np.sin(x),
    lambda x, y: np.sum(x * y) * y,
    lambda x, y: np.sum(x * y, axis=1) * y,
    lambda x, y: np.stack([x, y]),
    lambda x, y: np.stack([x, y, x]),
]


@pytest.mark.parametrize("first", VARIANTS)
def test_an_unrolled_sweep_notices_another_graph(first, general_sweeps):
    x, y = X[:4].reshape(2, 2), DATA[:4].reshape(2, 2)
    for second in VARIANTS:
        step = la.grad(lambda x, y, f: np.sum(f(x, y)), (0, 1))
        step(x, y, first)
        leaves = la.Variable(x, grad=0 * x), la.Variable(y, grad=0 * y)
        np.sum(second(*leaves)).backward()
        assert_allclose(step(x, y, second), [leaf.grad for leaf in leaves], rtol=1e-14)


def test_an_unrolled_sweep_keeps_a_zero_against_an_infinite_slope(general_sweeps):
    step = la.grad(lambda x: np.sum(np.where(x > 0, np.sqrt(x), 0)))
    assert_allclose(step(np.array([1.0, 4.0])), [0.5, 0.25])
    assert not general_sweeps
    assert_allclose(step(np.array([0.0, 4.0])), [0, 0.25])


def test_an_unrolled_sweep_follows_a_rule_that_is_registered_later(general_sweeps, monkeypatch):
    operator = la.Broadcasted(np.cbrt)
    for field in "rules", "own_rules":
        monkeypatch.setattr(operator, field, getattr(operator, field))
    step = la.grad(lambda x: np.sum(np.cbrt(x)))
    step(X)
    la.gradient.register(operator, argnum=0)(lambda grad, output, x: 7 * grad)
    assert_array_equal(step(X), np.full(6, 7))


def test_the_gradients_of_an_unrolled_sweep_are_the_callers_own(general_sweeps):
    a, b = X.reshape(2, 3), DATA.reshape(3, 2)
    step = la.grad(lambda a, b, c, d: np.sum(np.sin(a @ b + c + d)) + np.sum(a @ b), (0, 1, 2, 3))
    arrays = [a, b, np.eye(2), np.eye(2)]
    arrays += step(*arrays) + step(*arrays)
    assert not general_sweeps
    assert not any(np.shares_memory(x, y) for k, x in enumerate(arrays) for y in arrays[:k])
    assert_allclose(arrays[4], (np.cos(a @ b + 2 * np.eye(2)) + 1) @ b.T)
