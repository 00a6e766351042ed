"""Variables, and the models that hold them."""

from collections import namedtuple
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.replay.hot import HOT


def test_parameters_and_as_variable():
    p = la.Parameter([1.0, 2.0], name="p")
    assert isinstance(p, la.Variable) and la.as_variable(p) is p and repr(p).startswith("Parameter")
    data = la.as_variable([3, 4])
    np.sum(p * data).backward()
    assert_allclose(p.grad, [3, 4])
    assert data.grad is None and not data.requires_grad


def test_an_empty_variable_takes_its_form_from_its_first_value():
    x = la.Variable(None, name="late")
    y = np.mean(np.sin(x) * 2)
    for use in lambda: x.value, y.forward, y.backward:
        with pytest.raises(la.EmptyNodeError, match="'late' is empty"):
            use()
    with pytest.raises(la.UnsupportedError, match="integers"):
        x.value = [1, 2]
    x.value = np.float32([0, 1])
    y.backward()
    assert_allclose(x.grad, np.cos(x.value), strict=True)
    with pytest.raises(ValueError, match="shape"):
        x.value = np.ones(3)


def test_label_and_depth():
    x = la.Variable(np.ones((2, 3), np.float32))
    y = np.sum(np.sin(x) * x)
    assert (x.label, la.Variable(2.5).label) == ("(2, 3), float32", "2.5")
    assert (x.depth, np.sin(x).depth, y.depth) == (0, 1, 3)


def test_setting_either_gradient_checks_it():
    x, other = la.Variable([1.0, 2.0]), la.Variable([3.0, 4.0])
    for name, grad in ("grad", np.ones(3)), ("grad_var", la.Variable(np.ones(3))):
        with pytest.raises(la.GradientMismatchError):
            setattr(x, name, grad)
    x.grad_var = other * 2
    assert_allclose(x.grad, [6, 8])
    np.sum(x**3).backward(create_graph=True)
    assert_allclose(x.grad_var.value, [9, 20])
    np.sum(x.grad_var).backward()
    assert_allclose(other.grad, [2, 2])
    x.cleargrad()
    assert x.grad is x.grad_var is None


@dataclass(slots=True)
class Layer:
    w: la.Variable
    size: int = 3


def model():
    shared = la.Parameter([1.0, 2.0])
    pair = namedtuple("Pair", "low high")(la.Variable(0.5), la.constant(2.0))
    found = SimpleNamespace(
        layers=[Layer(shared), {"b": la.Parameter(3.0)}], tied=shared, pair=pair
    )
    found.layers[1]["owner"], found.module = found, np
    return found


def test_named_variables_lists_each_once_through_cycles():
    net = model()
    assert [name for name, _ in la.named_variables(net)] == ["layers.0.w", "layers.1.b", "pair.low"]
    assert dict(la.named_variables(net, "net"))["net.layers.0.w"] is net.tied
    np.sum(net.tied * net.pair.low).backward()
    la.cleargrads(net)
    assert net.tied.grad is net.pair.low.grad is None


def test_moving_a_model(cupy):
    net = model()
    old = np.sum(net.tied * net.pair.high)
    old.backward()
    assert la.to_device(net, "cuda") is net
    assert {x.device for x in (net.tied, *net.pair)} == {"cuda:0"}
    np.sum(net.tied * net.pair.high).backward()
    assert_allclose(net.tied.grad.get(), [4, 4])
    with pytest.raises(la.EmptyNodeError, match="to_device"):
        old.backward()
    la.to_device(net, "cpu")
    assert_allclose([net.tied.value, net.tied.grad], [[1, 2], [4, 4]])


def test_uncat_gives_views():
    parts = [np.ones((2, 1)), np.ones((2, 3))]
    joined = np.arange(8.0).reshape(2, 4)
    assert all(np.shares_memory(view, joined) for view in la.uncat(joined, parts, 1))
    x = la.Variable(joined)
    left, right = la.uncat(x, parts, axis=-1)
    (np.sum(left) + 2 * np.sum(right)).backward()
    assert_allclose(x.grad, [[1, 2, 2, 2]] * 2)
    with pytest.raises(ValueError, match="do not make up"):
        la.uncat(x, parts[:1], 1)


def check_scales(place, fetch):
    x = la.Variable(place(np.float32([1, 2])))
    y, plans = np.sum(x**2), set()
    for turn in range(1, HOT + 6):
        x.value, x.grad = place(np.float32([turn, 2])), None
        y.backward(scale=place(np.array(turn / 4)) if turn % 2 else turn / 4)
        assert_allclose(fetch(x.grad), np.float32([turn**2 / 2, turn]), strict=True)
        plans.update(y.node.replay or ())
    assert 0 < len(plans) <= 2
    with pytest.raises(ValueError, match="one real number"):
        y.backward(scale=[1.0, 2.0])


def test_a_new_scale_needs_no_new_plan():
    check_scales(np.asarray, np.asarray)


def test_a_scale_may_live_on_the_gpu(cupy):
    check_scales(cupy.asarray, lambda array: array.get())
