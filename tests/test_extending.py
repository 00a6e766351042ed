"""Operators of the user's own."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyad as la

X = np.array([0.1, 0.5, 2.0])


def test_one_function_has_a_rule_per_trait():
    def spread(a):
        return a - np.mean(a) if np.ndim(a) else math.sinh(a)

    la.gradient.register(spread)(lambda g, y, a: (g - np.mean(g),))
    la.gradient.register(la.Broadcasted(spread))(lambda g, y, a: (g * np.cosh(a),))
    assert_allclose(la.grad(lambda x: la.register(spread, x) @ X)(X), X - X.mean())
    assert_allclose(
        la.grad(lambda x: la.register(la.Broadcasted(spread), x) @ X)(X), X * np.cosh(X)
    )


def test_broadcasted_keeps_fractions_and_sums_over_broadcast_axes():
    ramp = la.Broadcasted(lambda a, b: 0 if a < 0.2 else a * b)
    la.gradient.register(ramp)(lambda g, y, a, b: (g * b * (a >= 0.2), g * a * (a >= 0.2)))
    a, b = la.Variable(X), la.Variable([[1.0], [2.0]])
    y = la.register(ramp, a, b)
    assert_allclose(y.value, [[0, 0.5, 2], [0, 1, 4]])
    np.sum(y).backward()
    assert_allclose(a.grad, [0, 3, 3])
    assert_allclose(b.grad, [[2.5], [2.5]])


def test_a_rule_for_one_input_runs_only_if_that_needs_it():
    def scaled(a, b, *, by):
        return a * b * by

    la.gradient.register(scaled, argnum=0)(lambda g, y, a, b, by: g * b * by)
    la.gradient.register(scaled, argnum=1)(lambda *args, **kwargs: 1 / 0)
    x = la.Variable(X)
    y = la.register(scaled, x, la.constant(X), by=3)
    y.backward(np.ones(3))
    assert_allclose(x.grad, 3 * X)
    assert la.kwargs(y) == {"by": 3}


def test_several_outputs_with_none_for_an_unused_one():
    def both(a):
        return np.sin(a), np.cos(a)

    @la.gradient.register(both)
    def rule(grads, outputs, a):
        assert grads[0] is None
        return (-grads[1] * outputs[0],)

    step = la.jit(la.grad(lambda x: np.sum(la.register(both, x)[1])))
    for x in X, 2 * X:
        assert_allclose(step(x), -np.sin(x))


def test_a_rule_may_use_plain_python_under_jit_and_may_be_replaced():
    def cube(a):
        return a**3

    la.gradient.register(cube)(lambda g, y, a: (np.array([3 * float(v) ** 2 for v in a]) * g,))
    step = la.jit(la.grad(lambda x: np.sum(la.register(cube, 2 * x))))
    for x in X, -2 * X:
        assert_allclose(step(x), 24 * x**2)
    la.gradient.register(cube)(lambda g, y, a: (g,))
    assert_allclose(step(X), [2, 2, 2])


def test_a_rule_in_numpy_is_differentiated_again_and_check_grads_finds_a_wrong_one():
    def softplus(a):
        return np.log1p(np.exp(a))

    la.gradient.register(softplus)(lambda g, y, a: (g * (1 - np.exp(-y)),))
    la.check_grads(lambda x: la.register(softplus, x) ** 2, (X,), order=3)
    la.gradient.register(softplus)(lambda g, y, a: (g * la.stop_gradient(1 - np.exp(-y)),))
    la.check_grads(lambda x: la.register(softplus, x), (X,), order=1)
    with pytest.raises(la.GradientMismatchError, match="order 2"):
        la.check_grads(lambda x: la.register(softplus, x), (X,))
    la.gradient.register(softplus)(lambda g, y, a: (1.001 * g * (1 - np.exp(-y)),))
    with pytest.raises(la.GradientMismatchError, match="order 1"):
        la.check_grads(lambda x: la.register(softplus, x), (X,))


def test_a_function_can_corrupt_neither_its_input_nor_its_result():
    reused = np.zeros(3)

    def into_buffer(a):
        return np.multiply(a, 2, out=reused)

    first = la.register(into_buffer, la.Variable(X))
    la.register(into_buffer, la.Variable(-X))
    assert_allclose(first.value, 2 * X)
    with pytest.raises(ValueError, match="read-only"):
        la.register(lambda a: a.__imul__(2), first)


def test_a_built_in_rule_can_be_replaced(monkeypatch):
    operator = la.Broadcasted(np.cbrt)
    for name in "rules", "joint_rule", "own_rules":
        monkeypatch.setattr(operator, name, getattr(operator, name))
    step = la.jit(la.grad(np.cbrt))
    assert step(8.0) == pytest.approx(1 / 12)
    la.gradient.register(operator)(lambda g, y, x: (g * float(y),))
    assert (step(8.0), step(27.0)) == pytest.approx((2, 3))
