"""Compiled code takes any array, checks every index, and survives interruptions."""

import os
import signal
import threading

import numpy as np
import pytest
from helpers import is_native
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la

A = np.cos(np.arange(11.0 * 19) ** 2).reshape(11, 19)


def unaligned(a):
    moved = np.ndarray(a.shape, a.dtype, np.zeros(a.nbytes + 1, np.uint8), 1)
    moved[...] = a
    return moved


def field_of_records(a):
    records = np.zeros(a.shape, [("tag", "i4"), ("x", "f8")])
    records["x"] = a
    return records["x"]


def read_only(a):
    a = a.copy()
    a.flags.writeable = False
    return a


def test_one_function_takes_every_layout_in_turn():
    def f(x):
        return np.sum(np.sin(x @ x.T)) + np.sum(np.cumsum(x.ravel()) ** 2) + np.sum(x[::-1] * x)

    step, eager = la.jit(la.value_and_grad(f)), la.value_and_grad(f)
    layouts = [A, np.asfortranarray(A), np.tile(A, 3)[:, ::3], A[::-1, ::-1], A.astype(">f8")]
    layouts += [unaligned(A), field_of_records(A), read_only(A), np.broadcast_to(A[0], A.shape)]
    layouts += [A[:0], A[:, :0], A[:1, :1]]
    for x in layouts * 2:
        value, grad = step(x)
        assert_allclose(value, f(x), rtol=1e-12)
        assert_allclose(grad, eager(np.array(x, float, order="C"))[1], rtol=1e-9, atol=1e-10)
    assert is_native(step)
    assert la.jit(lambda x: x * 2)(np.array(1.5)) == 3


def stored(x, index):
    y = x * 1
    y[index] = 0.5
    return y


def added(x, index):
    y = x * 1
    np.add.at(y, index, 2.0)
    return y


@pytest.mark.parametrize(
    "f", [lambda x, index: x[index], lambda x, index: x.T[index, 1:], stored, added]
)
@pytest.mark.parametrize("shape", [(), (3,), (100_000,)])
@pytest.mark.parametrize("bad", [19, -20, 1 << 40, np.iinfo(np.int64).min])
def test_a_bad_index_raises_and_the_function_still_works(f, shape, bad):
    step, index = la.jit(f), np.arange(np.prod(shape, dtype=int)).reshape(shape) % 22 - 11
    step(A, index * 0)
    wrong = np.array(index)
    wrong.flat[-1] = bad
    with pytest.raises(IndexError):
        step(A, wrong)
    assert_array_equal(step(A, np.array(index)), f(A, index))
    assert is_native(step)


@pytest.mark.parametrize("n", [2, 4, 9])
@pytest.mark.parametrize(
    "f", [np.linalg.inv, np.linalg.cholesky, lambda a: np.linalg.solve(a, a[0, 0])]
)
def test_a_failed_factorisation_raises(f, n):
    step, stack = la.jit(f), np.tile(np.eye(n), (12, 1, 1))
    step(stack)
    stack[7, -1, -1] = 0
    with pytest.raises(np.linalg.LinAlgError):
        step(stack)


@pytest.mark.parametrize("error", [ValueError, KeyboardInterrupt])
def test_an_exception_in_the_middle_of_a_replay(error):
    def fragile(x):
        if x[0, 0] < 0:
            raise error
        return x + 1

    step = la.jit(lambda x: np.sin(la.register(fragile, x * 2)))
    step(A)
    with pytest.raises(error):
        step(-A)
    assert_allclose(step(3 * A), np.sin(6 * A + 1))


def test_ctrl_c_during_replays():
    step, x = la.jit(lambda x: np.sum(np.sin(x))), np.ones(1_000_000)
    expected = step(x)
    previous = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            threading.Timer(0.05, signal.raise_signal, [signal.SIGINT]).start()
            while True:
                step(x)
    finally:
        signal.signal(signal.SIGINT, previous)
    assert step(x) == expected


@pytest.mark.skipif(not hasattr(os, "fork"), reason="this platform cannot fork")
@pytest.mark.filterwarnings("ignore:.*multi-threaded:DeprecationWarning")
def test_a_forked_child_replays_and_compiles():
    step, x = la.jit(lambda x: np.sum(np.sin(x))), np.ones(1_000_000)
    expected = step(x)
    if not (child := os.fork()):
        signal.alarm(60)
        os._exit(0 if step(x) == expected and la.jit(np.max)(x) == 1 else 1)
    assert os.waitpid(child, 0)[1] == 0
    assert step(x) == expected
