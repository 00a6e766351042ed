"""Kinks, degenerate spectra, tails and empty arrays: the right derivative, NaN or an error."""

import math

import numpy as np
import pytest
from helpers import assert_differentiates, mix, numerical_gradient
from numpy.linalg import LinAlgError, eigh, eigvals, norm, svd
from numpy.testing import assert_allclose
from scipy import special

import lazyad as la
from lazyad.graph.subgraphs import Form, staged

X, Y = np.array([0.3, 1.1, 2.0]), np.array([1.7, 0.4, 0.9])
ZEROS, EYE = np.zeros(3), np.eye(3)
both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])

MAGNITUDES = {
    "abs": (np.abs, EYE),
    "complex": (lambda x: np.abs(np.fft.fft(x)), 3 * EYE),
    "norm": (norm, EYE),
    "rows": (lambda x: norm(np.outer(Y, x), axis=1), Y @ Y * EYE),
    "hypot": (lambda x: np.hypot(x, 2 * x[0]), EYE + np.diag([12, 0, 0])),
    "std": (lambda x: np.std(x, ddof=1), (EYE - 1 / 3) / 2),
    "sqrt": (lambda x: np.sqrt(x @ x), EYE),
    "half": (lambda x: (x @ x) ** 0.5, EYE),
    "math": (lambda x: math.hypot(x[0], x[1]), np.diag([1, 1, 0])),
}
SQUARES = {
    "power": lambda r: r**2,
    "product": lambda r: r * r,
    "square": np.square,
    "scaled": lambda r: 16 * (0.5 * r / 2) ** 2.0,
}


@both_modes
@pytest.mark.parametrize("square", SQUARES)
@pytest.mark.parametrize("name", MAGNITUDES)
def test_the_square_of_a_magnitude_is_smooth_at_zero(mode, name, square):
    magnitude, form = MAGNITUDES[name]
    hessian = mode(la.hessian(lambda x: np.sum(SQUARES[square](magnitude(x)))))
    for point in ZEROS, X:
        assert_allclose(hessian(point), 2 * form, atol=1e-12)


@pytest.mark.parametrize("name", MAGNITUDES)
def test_another_way_through_a_kink_is_never_a_wrong_number(name):
    magnitude, form = MAGNITUDES[name]

    def f(x):
        return np.sum(np.cos(magnitude(x)))

    def along(x):
        return la.jvp(f, (x,), (Y,))[1]

    for found, expected in [
        (la.hessian(f)(ZEROS), -form),
        (la.hvp(f, (ZEROS,), (Y,)), -form @ Y),
        (la.jvp(la.grad(f), (ZEROS,), (Y,))[1], -form @ Y),
        (la.grad(along)(ZEROS), -form @ Y),
        (la.jvp(along, (ZEROS,), (Y,))[1], -Y @ form @ Y),
    ]:
        assert np.all(np.isnan(found) | np.isclose(found, expected))
    assert along(ZEROS) == 0


@both_modes
def test_a_kink_that_cannot_matter_does_no_harm(mode):
    def huber(r):
        return np.sum(np.where(abs(r) < 1, 0.5 * abs(r) ** 2, abs(r) - 0.5))

    def matern(scales):
        r = norm((EYE[:, None] - EYE) / scales, axis=-1)
        return np.sum((1 + r) * np.exp(-r))

    assert_allclose(mode(la.hessian(huber))(ZEROS), EYE)
    assert not mode(la.hessian(lambda x: np.sum(abs(x) + abs(x) ** 3 + abs(x) ** 4)))(ZEROS).any()
    la.check_grads(mode(matern), (X,), order=2)
    assert mode(la.grad(lambda s: np.sqrt(s) ** 2))(0.0) == 1


def test_a_square_respects_no_grad_and_leaves_the_roots_own_gradient():
    assert not la.grad(lambda x: (2 * la.stop_gradient(norm(x))) ** 2)(X).any()
    x = la.Variable([0.0, -3.0])
    root = abs(x)
    of_root, of_x = la.differentiate(np.sum(root**2), [root, x])
    assert of_root.value.tolist() == [0, 6] and of_x.value.tolist() == [0, -6]
    assert la.differentiate(np.sum(of_x), x)[0].value.tolist() == [2, 2]


def test_a_softmax_gets_its_own_gradient():
    z = la.Variable([X, [1000, -1000, 0]])
    p = la.nn.softmax(z)
    with np.errstate(divide="ignore"):
        of_p, of_z = la.differentiate(np.sum(np.log(p[:, 1])), [p, z])
    assert_allclose(of_p.value[0], [0, 1 / special.softmax(X)[1], 0])
    assert_allclose(of_z.value, EYE[1] - p.value)


def polar(a):
    u, _, vh = svd(a)
    return mix(u @ vh)


def log_of_matrix(a):
    w, v = eigh(a)
    return ((v * np.log(w)) @ v.T)[1, 0] + np.log(w[-1])


DEGENERATE = {
    "nilpotent": (lambda a: np.sum(eigvals(a) ** 2).real, [[0, 1], [0, 0]]),
    "nearly nilpotent": (lambda a: np.sum(np.exp(eigvals(a))).real, [[0, 1], [0, 1e-20]]),
    "critical": (lambda a: np.sum(np.exp(eigvals(a))).real, [[0, 1], [-1, -2]]),
    "double root": (lambda p: np.sum(np.roots(p) ** 2).real, [1, -2, 1]),
    "polar": (polar, [[0.6 + 1e-13, -0.8], [0.8, 0.6]]),
    "exact zeros": (log_of_matrix, np.diag([1, 1, 2])),
    "null vector": (lambda a: mix(svd(a, False)[0] ** 2), np.outer(X, [1, 2])),
}


@both_modes
@pytest.mark.parametrize("name", DEGENERATE)
def test_a_degenerate_spectrum_is_refused(mode, name):
    f, point = DEGENERATE[name]
    point = np.array(point, float)
    step = mode(la.grad(f))
    nearby = point + 0.1 * np.sin(np.arange(point.size) ** 2 + 1).reshape(point.shape)
    assert_allclose(step(nearby), numerical_gradient(f, nearby), rtol=1e-5, atol=1e-7)
    with pytest.raises(LinAlgError, match="equal"):
        step(point)
    try:
        assert np.isnan(la.jvp(f, (point,), (np.ones_like(point),))[1])
    except LinAlgError as error:
        assert "equal" in str(error)


def top_pair(x):
    w, v = eigh(np.outer(x, x))
    return w[-1] * v[0, -1] ** 2


@pytest.mark.parametrize(
    ("f", "point"),
    [
        (top_pair, X),
        (lambda x: np.linalg.eig(np.diag([1, 1, 0]) + np.outer(x, EYE[2]))[1][0, 2].real ** 2, X),
        (lambda x: svd(np.outer(x, Y))[0][0, 0] ** 2, X),
        (lambda x: svd(np.outer(x, [1, 0]))[0][0, 0] ** 2, X),
        (lambda a: (svd(a)[0][:, 0] @ X) ** 2, np.diag([1, 1e-12, 1e-13])),
        (lambda a: np.sum(np.exp(eigvals(a))).real, EYE),
        (lambda a: np.sum(eigvals(a * [[1, 1e8], [1e-8, 1]]) ** 2).real, [[1, 1], [0, 2]]),
        (lambda p: mix(np.sort(np.roots(p).real)), [1, -3, 2, 0]),
    ],
)
def test_equal_values_that_the_result_does_not_need_are_fine(f, point):
    assert_differentiates(f, point)


@both_modes
def test_the_spectral_norm_at_low_rank_and_at_inf(mode):
    found = mode(la.hessian(lambda x: norm(np.outer(x, Y), 2)))(X)
    assert_allclose(found, norm(Y) / norm(X) * (EYE - np.outer(X, X) / (X @ X)))
    infinite, step = np.diag([np.inf, 1, 1]), la.value_and_grad(lambda a: norm(a, 2))
    try:
        norm(infinite, 2)
    except LinAlgError:  # newer versions of NumPy refuse it
        with pytest.raises(LinAlgError):
            step(infinite)
    else:
        assert np.isnan(step(infinite)[0])
    with pytest.raises(LinAlgError):
        mode(la.grad(lambda a: np.sum(np.linalg.pinv(a))))(np.diag([np.inf, 1, 1]))


@both_modes
@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (np.tanh, -20.0, np.cosh(20.0) ** -2),
        (np.tanh, np.float32(9.1), np.cosh(9.1) ** -2),
        (la.grad(np.tanh), 20.0, -2 * np.cosh(20.0) ** -2),
        (lambda s: s + np.tanh(np.inf * s) + np.arctan2(1, -np.inf * s), 1.2, 1),
        (lambda s: s + np.power(np.inf, -s) + np.power(s / 2, np.array(np.inf)), 1.2, 1),
    ],
)
def test_tails_and_infinite_edges(mode, f, point, expected):
    assert_allclose(mode(la.grad(f))(point), expected, rtol=1e-5)


@pytest.mark.parametrize(
    "f",
    [
        lambda x: np.max(x[x > 1.8], initial=x[0]),
        lambda x: np.sum(x) + np.sum(np.min(x[:, None][:, :0], axis=1, initial=1.0)),
        lambda x: np.nanmin(x[x > 1.8], initial=3 * x[1]),
        lambda x: np.exp(special.logsumexp(x[x > 1.8])),
        lambda x: x[0] + norm(x[x > 1.8]),
    ],
)
def test_a_selection_may_be_empty(f):
    assert_differentiates(f, X, Y)


def test_checks_are_recorded_without_values_and_raise_when_run():
    def body(a, labels):
        losses = la.nn.sparse_softmax_cross_entropy(a, labels)
        table = np.interp(a[0], X, Y) + np.digitize(a[1], X) + np.array_equal(a, a.T)
        return [losses * np.isclose(a, 1.0) + np.choose(labels, a) + table]

    a, labels = np.diag(X) + 1, np.arange(3)
    subgraph, captured = staged(body, Form.of(a), Form.of(labels))
    assert not captured
    assert_allclose(subgraph.run(a, labels), body(a, labels))
    with pytest.raises(ValueError, match="out of range"):
        subgraph.run(a, -labels)


def test_the_square_of_a_scaled_length_with_a_constant_side():
    assert_allclose(la.grad(lambda k: (math.hypot(k, 1.0) * 0.7) ** 2)(0.3), 0.294)
