"""lazyad.nn against its definitions, at extreme inputs, compiled, and on a GPU."""

import itertools

import numpy as np
import pytest
import scipy.special
from helpers import is_native
from numpy.testing import assert_allclose
from test_devices import assert_same_on_gpu

import lazyad as la
from lazyad import nn
from lazyad.graph.trees import flatten

rng = np.random.default_rng(0)
X, TARGETS, LABELS = rng.normal(size=(4, 5)), rng.dirichlet(np.ones(5), 4), np.array([0, 4, 2, 2])
IMAGES, FILTERS = rng.normal(size=(2, 3, 7, 6)), rng.normal(size=(3, 3, 3, 2))


def convolved(x, w, stride=(1, 1), padding=(0, 0), dilation=(1, 1)):
    x = np.pad(x, [(0, 0), (0, 0), *((p, p) for p in padding)])
    reach = [d * (k - 1) + 1 for k, d in zip(w.shape[2:], dilation)]
    windows = np.lib.stride_tricks.sliding_window_view(x, reach, (2, 3))
    windows = windows[:, :, :: stride[0], :: stride[1], :: dilation[0], :: dilation[1]]
    return np.einsum("ncyxij,ocij->noyx", windows, w)


def standardised(x, axis):
    return (x - x.mean(axis, keepdims=True)) / np.sqrt(x.var(axis, keepdims=True) + 1e-5)


#: By name: the op, its definition, and its arguments.
OPS = {
    "sigmoid": (nn.sigmoid, scipy.special.expit, [X]),
    "softplus": (nn.softplus, lambda x: np.logaddexp(0, x), [X]),
    "relu": (nn.relu, lambda x: np.maximum(x, 0), [X]),
    "leaky_relu": (lambda x: nn.leaky_relu(x, 0.2), lambda x: np.maximum(x, 0.2 * x), [X]),
    "elu": (nn.elu, lambda x: np.maximum(x, 0) + np.expm1(np.minimum(x, 0)), [X]),
    "softmax": (nn.softmax, lambda x: scipy.special.softmax(x, -1), [X]),
    "log_softmax": (lambda x: nn.log_softmax(x, 0), lambda x: scipy.special.log_softmax(x, 0), [X]),
    "logsumexp": (lambda x: nn.logsumexp(x, 1), lambda x: scipy.special.logsumexp(x, 1), [X]),
    "sigmoid_cross_entropy": (
        nn.sigmoid_cross_entropy,
        lambda x, t: t * np.logaddexp(0, -x) + (1 - t) * np.logaddexp(0, x),
        [X, TARGETS],
    ),
    "softmax_cross_entropy": (
        nn.softmax_cross_entropy,
        lambda x, t: -np.sum(t * scipy.special.log_softmax(x, 1), 1),
        [X, TARGETS],
    ),
    "sparse_softmax_cross_entropy": (
        lambda x: nn.sparse_softmax_cross_entropy(x, LABELS),
        lambda x: -scipy.special.log_softmax(x, 1)[range(4), LABELS],
        [X],
    ),
    "normalize": (lambda x: nn.normalize(x, 0), lambda x: standardised(x, 0), [X]),
    "batch_norm": (
        nn.batch_norm,
        lambda x, a, b: standardised(x, (0, 2, 3)) * a[:, None, None] + b[:, None, None],
        [IMAGES, X[0, :3], X[1, :3]],
    ),
    "conv2d": (
        lambda x, w: nn.conv2d(x, w, 2, 1, (1, 2)),
        lambda x, w: convolved(x, w, (2, 2), (1, 1), (1, 2)),
        [IMAGES, FILTERS],
    ),
    "conv2d_transpose": (
        nn.conv2d_transpose,
        lambda x, w: convolved(x, w.swapaxes(0, 1)[..., ::-1, ::-1], padding=(2, 1)),
        [IMAGES, FILTERS],
    ),
    "max_pool2d": (
        lambda x: nn.max_pool2d(x, 2),
        lambda x: x[:, :, :6].reshape(2, 3, 3, 2, 3, 2).max((3, 5)),
        [IMAGES],
    ),
}
every_op = pytest.mark.parametrize("name", OPS)


def with_derivatives(op):
    def everything(*arrays):
        def loss(*given):
            return np.sum(np.sin(op(*given)))

        return op(*arrays), la.grad(loss)(*arrays), la.hvp(loss, arrays, arrays)

    return everything


@every_op
@pytest.mark.parametrize("scale", [1, 1000])
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.filterwarnings("error")
def test_value_and_stability(name, scale, dtype):
    op, definition, (first, *rest) = OPS[name]
    arrays = [a.astype(dtype) for a in (scale * first, *rest)]
    value, *derivatives = with_derivatives(op)(*arrays)
    expected = definition(*(a.astype(float) for a in arrays))
    assert value.dtype == dtype and all(np.isfinite(d).all() for d in flatten(derivatives)[0])
    assert_allclose(value, expected, rtol=1e-4, atol=1e-5 * scale if dtype is np.float32 else 1e-12)
    assert_allclose(op(*(a.tolist() for a in arrays)), expected, rtol=1e-9, atol=1e-9)


@every_op
def test_gradients_eager_and_compiled(name):
    op, _, arrays = OPS[name]
    la.check_grads(op, arrays, order=2)
    compiled = la.jit(with_derivatives(op))
    for a, b in zip(*(flatten(f(*arrays))[0] for f in (compiled, with_derivatives(op)))):
        assert_allclose(a, b, atol=1e-10)
    assert is_native(compiled)


@every_op
def test_on_a_gpu(name, cupy):
    assert_same_on_gpu(cupy, with_derivatives(OPS[name][0]), *OPS[name][2])


def test_derivatives_at_0():
    for op, slopes in (nn.sigmoid, (0.25, 0)), (nn.softplus, (0.5, 0.25)), (nn.elu, (1, 1)):
        assert (la.grad(op)(0.0), la.grad(la.grad(op))(0.0)) == pytest.approx(slopes)
    assert la.grad(nn.sigmoid_cross_entropy)(0.0, 1.0) == -0.5


def test_every_setting_of_a_convolution_and_its_adjoint():
    for settings in itertools.product([(1, 1), (2, 3)], [(0, 0), (2, 1)], [(1, 1), (2, 3)]):
        y = nn.conv2d(IMAGES, FILTERS, *settings)
        assert_allclose(y, convolved(IMAGES, FILTERS, *settings), atol=1e-12)
        sizes = nn.conv2d_transpose(y, FILTERS, *settings).shape[2:]
        back = nn.conv2d_transpose(y, FILTERS, *settings, np.subtract(IMAGES.shape[2:], sizes))
        assert np.vdot(back, IMAGES) == pytest.approx(np.vdot(y, y))


def test_pooling_with_overlap_padding_and_ties():
    x = la.Variable(-np.ones((1, 1, 2, 3)))
    y = nn.max_pool2d(x, 3, stride=2, padding=1)
    y.backward(np.ones((1, 1, 1, 2)))
    assert y.value.tolist() == [[[[-1, -1]]]]
    assert_allclose(x.grad[0, 0], [[0.25, 0.5, 0.25]] * 2)


@pytest.mark.parametrize("softmax", [nn.softmax, lambda z: scipy.special.softmax(z, axis=-1)])
@pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_the_log_of_a_softmax_differentiates_as_one_step(softmax, mode):
    def whole(z):
        return np.log(softmax(z))[0, 1]

    def picked(z):
        return np.sum(np.log(softmax(z).T[[1], [0]]))

    for f in whole, picked:
        la.check_grads(f, (X,), order=2)
        with np.errstate(divide="ignore"):
            assert mode(la.grad(f))(np.array([[1000.0, -1000, 0]])).tolist() == [[-1, 1, 0]]
    assert not la.grad(lambda z: np.sum(np.log(la.stop_gradient(softmax(z)))))(X).any()


def test_bad_labels_and_channels_are_errors():
    step = la.jit(lambda labels: nn.sparse_softmax_cross_entropy(X, labels))
    step(LABELS)
    for labels in [0, 1, 2, 5], [0, -1, 2, 3]:
        with pytest.raises(ValueError, match="label is out of range"):
            step(np.array(labels))
    for call, message in [
        (lambda: nn.conv2d(IMAGES[:, :2], FILTERS), "2 channels"),
        (lambda: nn.conv2d_transpose(IMAGES, FILTERS[:1]), "3 channels"),
        (lambda: nn.batch_norm(IMAGES, np.ones(6), 0.0), "3 channels"),
        (lambda: nn.conv2d(IMAGES, FILTERS, dilation=4), "does not fit"),
        (lambda: nn.conv2d(IMAGES, FILTERS, stride=0), "stride"),
        (lambda: nn.max_pool2d(X, 2), "four axes"),
        (lambda: nn.sigmoid_cross_entropy(X[:, :1], X[:, 0]), "do not fit"),
    ]:
        with pytest.raises(ValueError, match=message):
            call()
