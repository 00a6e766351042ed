"""The shortcuts of eager mode run where they may, and nowhere else."""

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la
from lazyad.graph import record, sweep

X, DATA = np.linspace(0.1, 2, 6), np.linspace(1, 3, 6)


def model(x, data):
    y = 2.0 * np.exp(-data) * np.sin(x) + x / data
    if y[0] > 0:
        y = y[1:] - y[:-1] ** 3
    return np.sum(1 / (2 + np.tanh(y)))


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
