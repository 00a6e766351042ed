"""Writes and views. tests/test_random_programs.py tries their combinations."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_differentiates, mix
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la

A, B = (
    np.array([[0.7, -1.3, 2.1], [0.4, 1.1, -0.2]]),
    np.array([[-0.6, 0.9, 0.2], [1.7, -0.3, 0.5]]),
)


def repeated_positions(x):
    last, once, every, product = x * x, 2 * x, 3 * x, x + 1
    last[0, [1, 1, 2]] = x[1]
    once[1, [0, 0, 2]] += x[0]
    np.add.at(every, (0, [0, 0, 2]), x[1])
    np.multiply.at(product, (1, [0, 0, 2]), x[0])
    return mix(last) + mix(once) + mix(every) + mix(product)


def views_see_writes(x):
    y = x * 1.5
    flat, column = y.reshape(-1), y.T[1]
    column *= x[:, 0]
    y[0] -= x[1]
    flat[::2][1:][0] = x[0, 0]
    np.einsum("ii->i", y[:, :2])[...] += x[:, 2]
    return mix(flat) + mix(column)


def reshape_copies_where_numpy_does(x):
    y = (x * 2).T
    y.reshape(-1)[0] = 5
    y.reshape(-1, order="F")[1] = x[0, 0]
    y.ravel("K")[2] = x[1, 1]
    return mix(y)


def overlapping_slices(x):
    y = np.ravel(x * x)
    y[1:] += y[:-1]
    y[1:] = y[:-1]
    return mix(y)


def overwrites_what_backward_needs(x):
    y = np.exp(x)
    z = y * x
    y[::2] = 0
    np.tanh(z, out=z)
    np.multiply(z, y, out=y, where=x > 0)
    return mix(y + z)


def an_element_is_a_copy(x):
    y = x * x
    y[0, 0], y[1, 2] = y[1, 2], y[0, 0]
    first = y[0, 1]
    first += x[1, 1]
    zero_dimensional = y[1, 1, ...]
    zero_dimensional += first
    return mix(y) + first


def row_chosen_by_the_data(x):
    y = x * 2
    row = y[np.argmax(x[:, 0])]
    row *= row
    y[:, 1] = x[:, 0]
    return mix(y) + mix(row)


def parts_and_windows_follow_writes(x):
    z = np.zeros(3, complex)
    z.real, z.imag = x
    real, windows = z.real[1:], np.lib.stride_tricks.sliding_window_view(x, 2, axis=1)
    z *= z
    z.imag[0] = z.real[1]
    z *= z
    x[0] = x[1]
    return mix(real) + mix(windows)


def masks(x):
    y = x * 2
    y[x < 0] = 0
    y[x > 0.6] **= 2
    return mix(y) + len(x[x > 0])


def writes_to_its_argument(x):
    x *= x
    x[0] = x[1] * x[0, 2]
    x[1].fill(x[0, 0])
    return mix(x)


def integer_buffer_truncates(x):
    whole = np.zeros((2, 3), int)
    whole[:] = 3 * x + 0.01
    return mix(whole * x)


@pytest.mark.parametrize(
    "f",
    [
        repeated_positions,
        views_see_writes,
        reshape_copies_where_numpy_does,
        overlapping_slices,
        overwrites_what_backward_needs,
        an_element_is_a_copy,
        row_chosen_by_the_data,
        masks,
        parts_and_windows_follow_writes,
        writes_to_its_argument,
        integer_buffer_truncates,
    ],
)
def test_as_numpy(f):
    assert_differentiates(f, A, B)
    la.check_grads(f, (A,))


def test_read_only_views_and_bad_casts_raise_as_in_numpy():
    y = la.Variable(A) * 1
    for view in np.broadcast_to(y, (2, 2, 3)), np.diagonal(y):
        with pytest.raises(ValueError, match="read-only"):
            view[0] = 1
    with pytest.raises(TypeError, match="Cannot cast"):
        y += 1j
    with pytest.raises(ValueError, match="non-broadcastable"):
        y[0] += A


def test_a_replay_redoes_the_writes():
    x, w = la.Variable(A[0]), la.Variable(2.0)
    y = np.zeros_like(x)
    for i in range(3):
        y[i] = y[i - 1] + x[i]
    y[1] *= w
    w.value = 3.0
    assert_allclose(y.forward(), np.cumsum(A[0]) * [1, 3, 1])
    x.value = B[0]
    assert_allclose(y.forward(), np.cumsum(B[0]) * [1, 3, 1])
    assert_allclose(la.arg(y, 0).value, np.cumsum(B[0]))


def test_no_grad_around_a_write_or_a_read_spares_the_rest():
    x = la.Variable(A[0])
    y = x * 2
    tail = y[1:]
    with la.no_grad():
        y[1] = x[0]
        float(tail[0])
    np.sum(tail).backward()
    assert_array_equal(x.grad, [0, 0, 2])


def test_bare_jit_writes_back_and_overlapping_arguments_raise():
    def add_into(a, b):
        a[1:] += b[1:]
        return a

    step = la.jit(add_into)
    for a in A.copy(), B.copy(), A.astype(">f8"):
        expected = add_into(a.copy(), B)
        step(a, B)
        assert_array_equal(a, expected)
    a = A.copy()
    assert step(a, B) is a
    for function in step, la.grad(lambda a, b: np.sum(add_into(a, b))):
        a = A.copy()
        with pytest.raises(ValueError, match="overlaps"):
            function(a, a)
        assert_array_equal(a, A)


@pytest.mark.parametrize("through_view", [False, True])
def test_filling_an_array_takes_linear_memory(through_view):
    def fill(x):
        whole = np.zeros(len(x) + 1)
        y = whole[1:] if through_view else whole
        for i in range(len(x)):
            y[i] = 0.5 * y[i - 1] + x[i]
        return np.sum(whole)

    peaks = []
    for n in 1000, 4000:
        tracemalloc.start()
        la.grad(fill)(np.ones(n))
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
    assert peaks[1] < 5 * peaks[0]


def test_a_large_fortran_argument_keeps_its_layout_when_its_cache_is_let_go():
    def f(x):
        np.sum(x * 2.0)
        flat, copy = x.T.reshape(-1), x.reshape(-1)
        x[0, 1] = 5.0
        return flat[len(x)] + 10 * copy[1]

    x = np.ones((200, 100), order="F")
    eager = la.value_and_grad(f)
    assert eager(x)[0] == la.jit(eager)(x)[0] == f(x.copy("K")) == 15
