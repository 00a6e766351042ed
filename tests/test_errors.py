"""Bad input gets an error that names the cause, and no gradient is lost silently."""

import math
import pickle

import numpy as np
import pytest
import scipy.linalg
import scipy.spatial
import scipy.special
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la

X = np.array([0.1, 0.5, 2.0])


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (["a", "b"], "strings"),
        (np.array([1.0, None]), "objects"),
        ([1, 2], "int64"),
        (np.ma.array(X, mask=[0, 1, 0]), "MaskedArray"),
        (X.view(np.matrix), "matrix"),
    ],
)
def test_data_that_cannot_be_differentiated(data, cause):
    with pytest.raises(la.UnsupportedError, match=cause):
        la.Variable(data)
    with pytest.raises(la.UnsupportedError, match=cause):
        la.jit(la.grad(np.sum))(data if isinstance(data, np.ndarray) else np.array(data))


def test_a_masked_operand_is_refused_on_either_side():
    x, masked = la.Variable(X), np.ma.array(X, mask=[0, 1, 0])
    for operation in lambda: x * masked, lambda: masked * x:
        with pytest.raises(la.LazyadError):
            operation()


def test_a_refused_change_leaves_everything_as_it_was():
    x = la.Variable(X, grad=np.ones(3))
    y = x * x
    refusals = [
        (ValueError, r"shape \(2,\)", lambda: setattr(x, "value", [1.0, 2.0])),
        (ValueError, r"shape \(\)", lambda: setattr(x, "value", 1.0)),
        (TypeError, "complex", lambda: setattr(x, "value", 1j * X)),
        (TypeError, "strings", lambda: setattr(x, "value", ["a"] * 3)),
        (la.GradientMismatchError, r"shape \(2,\)", lambda: setattr(x, "grad", np.ones(2))),
        (la.GradientMismatchError, r"shape \(1, 3\)", lambda: y.backward(np.ones((1, 3)))),
        (la.GradientMismatchError, "complex", lambda: y.backward(1j * X)),
        (la.GradientMismatchError, "needs a seed", y.backward),
        (ValueError, "Variable", lambda: x.__setitem__(0, 1.0)),
        (ValueError, "Variable", lambda: x[1:].__iadd__(1.0)),
        (ValueError, "broadcast", lambda: y.__setitem__(slice(2), X)),
        (IndexError, "out of bounds", lambda: y.__setitem__([0, 3], 1.0)),
        (TypeError, "pickled", lambda: pickle.dumps(y)),
    ]
    for error, cause, attempt in refusals:
        with pytest.raises(error, match=cause):
            attempt()
        assert_array_equal([x.value, x.grad, y.forward()], [X, np.ones(3), X * X])


@pytest.mark.parametrize(
    ("rule", "error", "cause"),
    [
        (None, la.MissingRuleError, r"cube in argument 0, float64\[3\]"),
        (lambda g, y, a: (g[:2],), la.GradientMismatchError, r"cube.*argument 0 is float64\[2\]"),
        (lambda g, y, a: (np.ones((2, 3)),), la.GradientMismatchError, r"float64\[2, 3\]"),
        (lambda g, y, a: g, la.GradientMismatchError, "tuple of 1"),
        (lambda g, y, a: (a.__imul__(3),), ValueError, "read-only"),
    ],
)
def test_a_bad_rule_changes_no_gradient(rule, error, cause):
    def cube(a):
        return a**3

    if rule:
        la.gradient.register(cube)(rule)
    early, late = la.Variable(X), la.Variable(X, grad=np.ones(3))
    y = np.sum(la.register(cube, early) + late * 2)
    with pytest.raises(error, match=cause):
        y.backward()
    assert early.grad is None
    assert_array_equal(late.grad, np.ones(3))
    la.gradient.register(cube)(lambda g, y, a: (3 * g * a**2,))
    y.backward()
    assert_allclose(early.grad, 3 * X**2)


def test_a_missing_rule_points_at_the_call():
    y = np.sum(scipy.special.struve(0, la.Variable(X)))
    with pytest.raises(
        NotImplementedError, match=r"(?s)struve in argument 1.*y = np\.sum.*stop_gradient"
    ):
        y.backward()


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda x: np.unpackbits(x), "unpackbits"),
        (lambda x: np.sin(x, order="F"), "sin with the keyword order"),
        (lambda x: np.sin(x, where=X > 1, out=None), "where"),
        (lambda x: np.einsum("i->", x, dtype=float), "dtype"),
        (lambda x: np.reshape(x, 3, copy=None).view(int), "view"),
        (lambda x: np.hypot.reduce(x, where=X > 1), "hypot.reduce"),
    ],
)
def test_what_is_not_supported_names_itself(call, name):
    with pytest.raises(la.UnsupportedError, match=name):
        call(la.Variable(X))


def store_element(x):
    PLAIN[0] = x[0]


def store_slice(x):
    PLAIN[:] = x


def augment(x):
    alias = PLAIN
    alias += x


PLAIN = np.zeros(3)
EXITS = [
    lambda x: float(x[0]),
    lambda x: complex(x[0]),
    lambda x: PLAIN.dot(x),
    lambda x: PLAIN.fill(x[0]),
    lambda x: np.copyto(PLAIN, x),
    lambda x: np.add.at(PLAIN, [0, 1, 2], x),
    lambda x: np.sin(x, out=PLAIN),
    lambda x: scipy.linalg.toeplitz(x),
    store_element,
    store_slice,
    augment,
]


@pytest.mark.parametrize(
    "leave", [*EXITS, np.asarray, lambda x: np.array([x[0]]), lambda x: math.sin(x[0])]
)
def test_no_silent_exit_outside_a_scope(leave):
    with pytest.raises(la.ConversionError, match=r"test_errors\.py:\d+"):
        leave(la.Variable(X))
    assert not PLAIN.any()


@pytest.mark.parametrize("leave", [np.random.default_rng(0).normal, scipy.spatial.cKDTree])
def test_no_silent_exit_inside_a_scope(leave):
    with pytest.raises(la.LazyadError, match=r"test_errors\.py:\d+"):
        la.grad(lambda x: leave(x[None]))(X)


def test_a_node_exports_no_buffer_but_has_deliberate_exits():
    x = la.Variable(X)
    with pytest.raises(TypeError):
        memoryview(x)
    assert (x.tolist(), x[1].item()) == (X.tolist(), 0.5)
    assert_allclose(la.grad(lambda v: v[0].item() * sum(v.tolist()))(X), [2.7, 0.1, 0.1])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: la.grad(np.sin)(X), r"real scalar.*\(3,\)"),
        (lambda: la.grad(lambda x: (x, x))(1.0), "has_aux"),
        (lambda: la.grad(np.sin, has_aux=True)(1.0), "pair"),
        (lambda: la.grad(np.sin)(1), "int64"),
        (lambda: la.grad(np.sin, 1)(1.0), "argnums"),
        (lambda: la.grad(lambda x: x * 1j)(1.0), "complex"),
    ],
)
def test_grad_says_what_it_needs(call, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        call()
