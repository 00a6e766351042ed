"""What is pickled today opens again, and so does what earlier versions have stored."""

import copy
import pickle
import pickletools
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from stored import samples

import lazyad as la

X = np.array([[0.3, -1.2, 0.8], [1.5, 0.1, -0.4]])


@la.jit
def decorated(x):
    return np.sin(x)


def energy(x, scale):
    return scale * np.sum(x**3)


def test_transformed_functions_pickle():
    step = la.jit(la.vmap(la.grad(energy), in_axes=(0, None)), static_argnums=1)
    expected = step(X[:2], 2.0)
    assert_allclose(pickle.loads(pickle.dumps(step))(X[:2], 2.0), expected)
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_scripts_decorated_function_pickles_by_name_and_by_value():
    script = """
import pickle, sys, cloudpickle, lazyad as la
@la.jit
@la.grad
def slope(x):
    return x**3
assert pickle.loads(pickle.dumps(slope))(2.0) == 12
sys.stdout.buffer.write(cloudpickle.dumps(slope))
"""
    assert pickle.loads(subprocess.check_output([sys.executable, "-c", script]))(1.0) == 3


def test_leaves_pickle_and_results_refuse():
    x = la.Parameter(np.float32([1, 2]), "x", grad=[3, 4])
    for again in pickle.loads(pickle.dumps([x, x])), copy.deepcopy([x, x]):
        assert type(again[0]) is la.Parameter and again[0] is again[1] and again[0].name == "x"
        np.sum(again[0] ** 2).backward()
        assert_allclose(again[0].grad, np.float32([5, 8]), strict=True)
    assert b"lazyad.graph" not in pickle.dumps(
        [x, la.constant(1), la.Variable(None), la.grad(energy)]
    )
    with pytest.raises(la.UnsupportedError, match="only a leaf"):
        pickle.dumps(x * 2)


class Layer(la.Parameter):
    __slots__ = ("__dict__", "rate")

    def __init__(self, size):
        super().__init__(np.ones(size))
        self.rate, self.tags, self.itself = 0.5, ["frozen"], self


@pytest.mark.parametrize(
    "again", [lambda x: pickle.loads(pickle.dumps(x)), copy.deepcopy, copy.copy]
)
def test_a_copy_is_a_snapshot_with_the_attributes_of_its_subclass(again):
    w = Layer(2)
    w.grad = [1.0, 2.0]
    best = again(w)
    w.value *= 5
    w.grad *= 5
    assert type(best) is Layer and (best.rate, best.tags) == (0.5, ["frozen"])
    assert (best.itself is best) == (best.tags is not w.tags) == (again is not copy.copy)
    np.sum(best * best).backward()
    assert best.grad.tolist() == [3, 4] and w.grad.tolist() == [5, 10]


def test_inside_a_scope_a_shallow_copy_passes_the_gradient_on():
    w = la.Variable(3.0)
    with la.trace():
        (copy.copy(w) ** 2).backward()
    assert w.grad == 6


@pytest.mark.parametrize("kind", samples.KINDS)
def test_pickles_name_only_public_modules(kind):
    data = pickle.dumps(samples.KINDS[kind](), 2)
    modules = {arg.split()[0] for op, arg, _ in pickletools.genops(data) if op.name == "GLOBAL"}
    assert {name for name in modules if name.startswith("lazyad")} <= {"lazyad", "lazyad.optimize"}


def stored(kind):
    """Pair what each format has stored with the same objects as they are made today."""
    files = sorted(Path(samples.__file__).parent.glob(f"format_*/{kind}.pickle"))
    assert files
    for file in files:
        found, expected = pickle.loads(file.read_bytes()), samples.KINDS[kind]()
        assert list(found) == list(expected)
        yield from zip(found.values(), expected.values())


def assert_same_leaf(found, expected):
    assert type(found) is type(expected)
    assert (found.name, found.requires_grad) == (expected.name, expected.requires_grad)
    if expected.name == "empty":
        found.value = expected.value = [1.0, 2.0]
    assert_array_equal(found.value, expected.value, strict=True)
    assert_array_equal(found.grad, expected.grad, strict=True)


def test_stored_leaves_open_whole():
    for found, expected in stored("leaves"):
        assert_same_leaf(found, expected)


def test_stored_optimisers_go_on_as_if_never_stopped():
    for (found, model), (expected, twin) in stored("optimisers"):
        assert type(found) is type(expected) and found.lr == expected.lr
        samples.train(found, model), samples.train(expected, twin)
        for name in twin:
            assert_allclose(model[name].value, twin[name].value, rtol=1e-12)


def test_stored_functions_keep_their_settings():
    for (found, args), (expected, _) in stored("functions"):
        assert repr(found) == repr(expected)
        np.testing.assert_equal(found(*args), expected(*args))
