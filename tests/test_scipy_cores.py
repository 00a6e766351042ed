"""interpolate, signal, ndimage and spatial, through the calls that users make."""

from unittest.mock import patch

import numpy as np
import pytest
import scipy
from helpers import is_native, versions
from scipy import interpolate as si
from scipy import ndimage, signal
from scipy.spatial import distance
from scipy.spatial.transform import Rotation, Slerp
from scipy_oracle import assert_follows_scipy, cases

import lazyad as la
from lazyad.scipy.spatial import SQUARED

_rng = np.random.default_rng(0)
X = _rng.uniform(-1, 1, 30)
KNOTS, OTHER = np.cumsum(_rng.uniform(0.5, 1, 6)), np.linspace(0, 2, 5)
TABLE, AT = _rng.normal(size=(6, 5)), np.array([0.1, 1.3, 2.2, 3.1, 5.5])
MODES = "constant", "grid-constant", "nearest", "mirror", "reflect", "wrap", "grid-wrap"


def image(x):
    return x.reshape(6, 5)


def knots(x):
    return KNOTS + x[-6:] / 10


def closed(x):
    return np.concatenate([x[:5], x[:1]])


def calculus(spline, x):
    at = AT + x[10:15] / 10
    parts = spline(at), spline(at, 2), spline.derivative()(at), spline.antiderivative(2)(at)
    return *parts, spline.integrate(at[1], at[3])


def points(x):
    return np.stack([2.5 + x[:4], 1 + x[4:8] * 0.9], -1)


LOOKUP = si.interp1d(KNOTS, TABLE, "cubic", 0, bounds_error=False)
SURFACE = si.RectBivariateSpline(KNOTS, OTHER, TABLE, ky=2, s=0.5)
SMOOTH = si.UnivariateSpline(KNOTS, TABLE[:, 0], s=0.1)
SPLINES = {
    "cubic": lambda x: calculus(si.CubicSpline(knots(x), x[:6]), x),
    "cubic_ends": lambda x: [
        si.CubicSpline(KNOTS, image(x).T, 1, ((1, x[:5]), "natural"), False)(AT),
        si.CubicSpline(KNOTS, closed(x), bc_type="periodic")(AT),
        si.CubicSpline(KNOTS[:3], x[:3] * (1 + 2j))(AT),
    ],
    "pchip": lambda x: [
        si.PchipInterpolator(knots(x), image(x))(AT),
        si.pchip_interpolate(KNOTS[:2], x[:2], AT),
    ],
    "akima": lambda x: si.Akima1DInterpolator(KNOTS, x[:6])(AT),
    "falling": lambda x: si.PPoly(x[:15].reshape(3, 5), KNOTS[::-1], False)(AT + x[0] / 10, 1),
    "interp1d": lambda x: [
        si.interp1d(knots(x), x[:6], kind, bounds_error=False, fill_value=(x[7], 2.0))(
            AT + x[6] / 10
        )
        for kind in ("linear", "nearest", "previous", "zero", "slinear", "quadratic")
    ],
    "lookup": lambda x: [
        LOOKUP(2 + x[0]),
        LOOKUP(AT + x[0] / 10),
        si.interp1d(KNOTS, KNOTS**2)(2 + x[:3]),
    ],
    "bspline": lambda x: calculus(si.make_interp_spline(knots(x), x[:6]), x),
    "bspline_ends": lambda x: [
        si.make_interp_spline(KNOTS, image(x), bc_type=([(1, x[:5])], "natural"))(AT),
        *(si.make_interp_spline(knots(x), closed(x), k, bc_type="periodic")(AT) for k in (2, 3)),
        si.BSpline(np.arange(9.0), x[:6], 2, False)(AT + x[0] / 10),
        si.BSpline(np.arange(9.0), x[:6] * (1 + 2j), 2)(AT),
    ],
    "other_splines": lambda x: [
        si.NdBSpline((np.arange(9.0), np.arange(8.0)), image(x), 2)(points(x)),
        si.BSpline(np.arange(9.0), x[:6], 2, "periodic").integrate(x[0], 7 + x[1]),
    ],
    "least_squares": lambda x: si.make_lsq_spline(
        KNOTS, x[:6], [0, 0, 0, 3, 6, 6, 6], 2, 2 + x[6:12]
    )(AT),
    "fitpack": lambda x: [
        *(
            si.splev(AT + x[0] / 10, si.splrep(knots(x), x[:6], k=2), der, ext)
            for der in (0, 1)
            for ext in (0, 1, 3)
        ),
        (spline := si.InterpolatedUnivariateSpline(KNOTS, x[:6]))(AT),
        spline.derivative()(AT),
        spline.integral(x[0], 3 + x[1]),
        SMOOTH(2 + x[:3]),
    ],
    "grid": lambda x: [
        si.RegularGridInterpolator((knots(x), OTHER), image(x))(points(x)),
        si.RegularGridInterpolator((KNOTS, OTHER[::-1]), TABLE, "linear", False, None)(
            (AT * x[0], x[1])
        ),
        si.interpn((KNOTS, OTHER), image(x)[..., None], points(x) * 1.5, "linear", False, 7.0),
        si.interpn((KNOTS, OTHER), image(x), points(x), "nearest"),
        si.RegularGridInterpolator((KNOTS, OTHER), TABLE, "cubic")(points(x), nu=(1, 0)),
    ],
    "grid_cubic": lambda x: si.RegularGridInterpolator(
        (KNOTS, OTHER), image(x), "cubic", solver=scipy.sparse.linalg.spsolve
    )(points(x)),
    "surface": lambda x: [
        (spline := si.RectBivariateSpline(knots(x), OTHER, image(x), ky=2))(AT, OTHER[1:] - 0.2),
        spline.ev(*points(x).T, dx=1),
        SURFACE(AT + x[0] / 10, 1 + x[1], dy=1, grid=False),
    ],
}

SOS, (NUMERATOR, DENOMINATOR) = signal.butter(4, 0.3, output="sos"), signal.butter(2, 0.3)
FILTERS = {
    "convolve": lambda x: [
        function(image(x), x[:8].reshape(4, 2) * (1 + 1j), mode, "direct")
        for function, mode in [
            (signal.convolve, "same"),
            (signal.correlate, "full"),
            (signal.correlate, "valid"),
        ]
    ],
    "convolve_1d": lambda x: [
        signal.convolve(x, x[:4]),
        signal.correlate(x[:4], x[:9], "same", "direct"),
    ],
    "by_fft": lambda x: [
        signal.fftconvolve(image(x), TABLE[:2], "same"),
        signal.oaconvolve(x, x[:3]),
    ],
    "convolve2d": lambda x: [
        signal.convolve2d(image(x), x[:6].reshape(2, 3), "same", "symm"),
        signal.correlate2d(image(x), TABLE[:2, :2], "same", fillvalue=x[0]),
        signal.correlate2d(x[:4].reshape(2, 2), TABLE, boundary="wrap"),
    ],
    "filtfilt": lambda x: [
        signal.filtfilt(NUMERATOR * x[0], DENOMINATOR, x),
        signal.sosfiltfilt(SOS, x),
    ],
    "savgol": lambda x: [
        signal.savgol_filter(x, 7, 2, 1),
        signal.savgol_filter(x, 5, 2, mode="wrap"),
    ],
    "resampling": lambda x: [
        signal.resample_poly(x, 2, 3),
        signal.decimate(x, 2, 2),
        signal.resample(x, 9),
    ],
    "analytic": lambda x: [signal.hilbert(x), signal.detrend(x), scipy.fft.fht(x, 0.1, 0.5)],
    "gaussian": lambda x: [
        ndimage.gaussian_filter(image(x), 1.0),
        ndimage.gaussian_filter1d(TABLE, 1 + x[0] / 50, order=1),
    ],
    "modes": lambda x: [
        ndimage.correlate1d(image(x), x[:8], 1, mode=mode, cval=x[9], origin=1) for mode in MODES
    ],
    "stencils": lambda x: [
        ndimage.convolve(image(x), x[:6].reshape(2, 3), mode="mirror", origin=(0, 1)),
        ndimage.laplace(image(x)),
        ndimage.sobel(image(x), 0),
        ndimage.uniform_filter(image(x) * (1 + 1j), (2, 3)),
        ndimage.correlate(np.where(TABLE > 1, np.nan, image(x)), np.eye(3)),
    ],
    "long_prefilter": lambda x: [
        ndimage.spline_filter1d(np.tile(x, 3), 4, mode=mode)
        for mode in ("mirror", "reflect", "grid-wrap")
    ],
    "transforms": lambda x: [
        ndimage.shift(image(x), x[:2], order=2, mode="nearest"),
        ndimage.zoom(image(x), 1.4, order=1, mode="reflect", grid_mode=True),
        ndimage.affine_transform(TABLE, np.eye(2) + x[:4].reshape(2, 2) / 5, x[4], order=1),
        ndimage.rotate(image(x), 20, order=1),
    ],
    **{
        f"map_{mode}": lambda x, mode=mode, order=order: [
            ndimage.map_coordinates(image(x), x.reshape(2, 15) * 7 + 2, None, k, mode, x[0])
            for k in (0, order)
        ]
        for mode, order in zip(MODES, (3, 3, 3, 5, 2, 1, 4))
    },
    "own_metric": lambda x: distance.cdist(image(x)[:2], TABLE[:2], lambda u, v: np.sin(u @ v)),
    "coincident": lambda x: [
        distance.cdist(image(x), image(x)),
        distance.cdist(image(x), image(X)) ** 2,
    ],
}
ROTATIONS = {
    "conversions": lambda x: [
        (r := Rotation.from_euler("xyz", x[:3]) * Rotation.from_quat(x[3:7]).inv()).as_matrix(),
        r.as_rotvec(),
        Rotation.from_matrix(r.as_matrix()).as_euler("ZYZ"),
    ],
    "apply": lambda x: [
        Rotation.from_rotvec(x[:6].reshape(2, 3)).apply(TABLE[:2, :3]),
        Rotation.from_rotvec([0.1, 0.2, 0.3]).apply(x[:3], inverse=True),
        (near_identity := Rotation.from_rotvec(x[:3] - X[:3])).as_quat(),
        near_identity.as_rotvec(degrees=True),
    ],
    "slerp": lambda x: Slerp([0, 1], Rotation.from_mrp(x[:6].reshape(2, 3)))(
        0.5 + x[6] / 3
    ).magnitude(),
}


@cases(SPLINES | FILTERS)
def test_follows_scipy(f):
    assert_follows_scipy(f, X)


@pytest.mark.skipif(
    np.lib.NumpyVersion(scipy.__version__) < "1.17.0", reason="all of it is compiled"
)
@cases(ROTATIONS)
def test_rotations_follow_scipy(f):
    assert_follows_scipy(f, X)


@cases(
    {
        "pchip": lambda x: si.PchipInterpolator(KNOTS, x[:6])(AT * x[6]),
        "lookup": lambda x: LOOKUP(3 * x),
        "grid": lambda x: si.interpn((KNOTS, OTHER), image(x), 3 * points(x), "linear", False, 0.0),
        "image": lambda x: ndimage.map_coordinates(ndimage.laplace(image(x)), 5 * x.reshape(2, 15)),
        "distances": lambda x: distance.pdist(image(x)),
    }
)
def test_one_native_plan_serves_any_data(f):
    def loss(x):
        return np.nansum(f(x))

    step = la.jit(la.value_and_grad(loss))
    for x in np.random.default_rng(2).uniform(-1, 1, (4, 30)):
        assert step(x)[0] == pytest.approx(loss(x))
    assert is_native(step) and len(versions(step)) == 1


def test_jit_notices_a_change_to_a_spline():
    curve = si.make_interp_spline(KNOTS, X[:6])
    surface, line = si.RectBivariateSpline(KNOTS, OTHER, TABLE), si.interp1d(KNOTS, X[:6])

    def f(x):
        return curve(x) + surface.ev(x, x) + line(x)

    step = la.jit(f)
    for coefficients in curve.c, surface.tck[2], line.x, curve.c:
        assert step(1.3) == pytest.approx(f(1.3))
        coefficients *= 0.9


def test_lookups_check_their_range_on_every_replay():
    line = si.interp1d(KNOTS, TABLE[:, 0])
    grid = si.RegularGridInterpolator([KNOTS], TABLE[:, 0])
    for table in line, grid:
        step = la.jit(la.grad(lambda x, table=table: table(x)[0]))
        assert step(np.array([2.0]))[0] == pytest.approx((line(2.001) - line(2.0)) / 0.001)
        with pytest.raises(ValueError, match="out"):
            step(np.array([9.0]))


@pytest.mark.parametrize("method", ["linear", "nearest", "cubic"])
def test_a_point_with_a_nan_gives_nan(method):
    table = si.RegularGridInterpolator((KNOTS, OTHER), TABLE, method, False, 7.0)
    at = np.array([[np.nan, 1.0], [np.nan, 9.0], [2.0, 9.0], [2.0, 1.0]])
    np.testing.assert_allclose(la.jit(lambda x: table(x))(at), table(at))


def test_distances_by_products_are_the_same(monkeypatch):
    monkeypatch.setattr("lazyad.scipy.spatial._WORTH_A_PRODUCT", 0)
    with patch.object(SQUARED, "forward", wraps=SQUARED.forward) as forward:
        assert_follows_scipy(FILTERS["coincident"], X)
        assert_follows_scipy(lambda x: distance.pdist(image(x) + 100, "sqeuclidean"), X)
    assert forward.called


def test_distances_in_blocks_are_the_same(monkeypatch):
    monkeypatch.setattr("lazyad.scipy.spatial._LARGEST_BLOCK", 20)
    assert_follows_scipy(
        lambda x: [distance.cdist(image(x), TABLE[:2]), distance.pdist(image(x))], X
    )


@cases(
    {
        "smoothing": lambda x: si.UnivariateSpline(KNOTS, x[:6])(AT),
        "roots": lambda x: si.CubicSpline(KNOTS, x[:6]).roots(),
        "scattered": lambda x: si.griddata(TABLE[:, :2], x[:6], (0.0, 0.0)),
        "median": lambda x: ndimage.median_filter(x, 3),
        "integers": lambda x: ndimage.gaussian_filter(x, 1.0, output=int),
        "hamming": lambda x: distance.pdist(image(x), "hamming"),
        "padding": lambda x: signal.upfirdn([1.0, 2.0], x, mode="wrap"),
    }
)
def test_what_has_no_rule_is_refused(f):
    with pytest.raises(la.LazyadError):
        la.grad(lambda x: np.sum(f(x)))(X)
