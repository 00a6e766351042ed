"""scipy.special where a textbook derivative fails. test_ops.py checks each rule at usual points."""

import tracemalloc

import numpy as np
import pytest
from helpers import assert_differentiates, is_native
from numpy.testing import assert_allclose
from scipy import special as sp

import lazyad as la

both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


def slope_of_logarithm(f, x):
    step = 1e-3 * min(x, 1)
    a, b, c, d = (np.log(f(x + k * step)) for k in (-2, -1, 1, 2))
    return (8 * (c - b) - (d - a)) / (12 * step)


SHAPES = np.array([1e-4, 0.02, 0.7, 3.0, 60.0, 4000.0])
TAILS = np.array([1e-40, 1e-6, 0.2, 0.5])[:, None]


@both_modes
@pytest.mark.parametrize(
    ("function", "inverse", "others"),
    [
        (sp.gammainc, sp.gammaincinv, ()),
        (sp.gammaincc, sp.gammainccinv, ()),
        (sp.betainc, sp.betaincinv, (0.3,)),
        (sp.betaincc, sp.betainccinv, (40.0,)),
        (lambda b, a, x: sp.betainc(a, b, x), lambda b, a, p: sp.betaincinv(a, b, p), (5.0,)),
    ],
)
def test_shapes_of_incomplete_functions_into_the_tails(mode, function, inverse, others):
    shapes, points = np.broadcast_arrays(SHAPES, inverse(SHAPES, *others, TAILS))
    is_inside = (points > 1e-200) & (points != 1)
    shapes, points = shapes[is_inside], points[is_inside]
    found = mode(la.grad(lambda a: np.sum(np.log(function(a, *others, points)))))(shapes)
    expected = [
        slope_of_logarithm(lambda s, x=x: function(s, *others, x), a)
        for a, x in zip(shapes, points)
    ]
    assert len(expected) >= 12
    assert_allclose(found, expected, rtol=1e-6)


def test_students_tails_and_centre():
    for df, x in (0.5, -1e6), (4.0, -30.0), (200.0, -0.3):
        expected = slope_of_logarithm(lambda s, x=x: sp.stdtr(s, x), df)
        assert_allclose(la.grad(lambda s, x=x: np.log(sp.stdtr(s, x)))(df), expected, rtol=1e-6)
    la.check_grads(sp.stdtr, (3.0, 0.0), order=2)


def test_a_shape_derivative_compiles_and_needs_no_array_per_point_of_quadrature():
    points = np.linspace(0.1, 9, 20_000)
    gradient = la.grad(lambda a: np.sum(sp.gammainc(a, points)))
    tracemalloc.start()
    expected = gradient(2.5)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 40 * points.nbytes
    assert_allclose((step := la.jit(gradient))(2.5), expected)
    assert is_native(step)


@both_modes
@pytest.mark.parametrize(
    ("f", "point", "expected"),
    [
        (sp.erfcx, 1e8, -1e-16 / np.sqrt(np.pi)),
        (sp.dawsn, -1e7, -0.5e-14),
        (lambda x: sp.wofz(x + 1j).imag, 1e8, -1e-16 / np.sqrt(np.pi)),
        (la.grad(sp.log_ndtr), -1e6, -1),
        (lambda s: sp.voigt_profile(1e5, s, 1.0), 0.5, 3e-20 / np.pi),
        (lambda x: sp.voigt_profile(x, 0.0, 1.0), 1.0, -0.5 / np.pi),
        (lambda s: s + sp.gammainc(s, np.inf * s) + sp.gammainc(s, 0.0), 1.2, 1),
        (lambda s: s + sp.betainc(s, 2 * s, 1.0) + sp.betaincinv(s, s, 0.0), 1.2, 1),
        (lambda s: s + sp.stdtr(s, -np.inf * s) + sp.erfcx(np.inf * s), 1.2, 1),
        (lambda s: s + sp.exprel(-np.inf * s) + sp.boxcox(0.0, s), 2.0, 1.25),
        (sp.ellipk, 0.0, np.pi / 8),
        (la.grad(sp.ellipe), 0.0, -3 * np.pi / 64),
        (lambda x: sp.lambertw(x).real, 0.0, 1),
        (lambda x: sp.spherical_jn(1, x), 0.0, 1 / 3),
    ],
)
def test_tails_edges_and_removable_points(mode, f, point, expected):
    assert_allclose(mode(la.grad(f))(point), expected, rtol=1e-8)


@pytest.mark.parametrize(
    ("f", "point"),
    [
        (lambda p: sp.ellipkinc(*p) * sp.ellipeinc(*p), [7.5, 0.6]),
        (lambda p: sp.ellipkinc(*p), [np.pi / 2, -3.0]),
        (lambda p: sp.ellipeinc(*p), [0.3, 1.0 - 1e-3]),
        (lambda p: np.prod(sp.ellipj(*p)), [-9.0, 0.8]),
        (lambda p: sp.elliprj(p[0], p[0], p[1], p[1]) + sp.elliprd(0, *p), [1e-2, 50.0]),
        (lambda p: 1e3 * sp.voigt_profile(30 * np.sqrt(2), *p), [1.0, 0.1]),
        (lambda p: sp.lambertw(p[0], -1).real * sp.zeta(p[1]), [-0.2, 0.5]),
        (lambda p: sp.inv_boxcox(*p) + sp.boxcox1p(*p), [0.7, 0.0]),
        (
            lambda p: np.sum(sp.eval_hermite(np.arange(3), p[0]) * sp.expn([0, 1, 2], p[1])),
            [0.7, 1],
        ),
    ],
)
def test_points_beyond_the_samples(f, point):
    assert_differentiates(f, point)


def test_an_unknown_derivative_raises():
    with pytest.raises(la.MissingRuleError, match="jv in argument 0"):
        la.grad(lambda v: sp.jv(v, 1.0))(2.0)
