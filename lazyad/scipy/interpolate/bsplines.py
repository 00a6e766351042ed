"""B-splines in one variable: BSpline, the functions that make one, and FITPACK's interface.

Interpolation is a sparse solve with the collocation matrix. A smoothing spline chooses its knots
by a search, so its coefficients are no smooth function of the data, and it is refused.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from scipy import interpolate, sparse

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import rewritten, store
from lazyad.graph.record import plain
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import unsupported
from lazyad.ops.gradient_free import map_arrays
from lazyad.scipy.cores import core, on_nodes, operand, resized, stored, varies
from lazyad.scipy.sparse.algebra import matmul, matmul_dense
from lazyad.scipy.sparse.direct import solve
from lazyad.scipy.sparse.matrices import Matrix
from lazyad.scipy.splines import stencil, tensor_product

Stencil = tuple[Any, Any]
# From SciPy 1.18, BSpline hands its work to a private class.
_CALL = (core("interpolate._bsplines", "_BSpline") or interpolate.BSpline).__call__
_BY_NAME = {"clamped": [(1, 0.0)], "natural": [(2, 0.0)], "not-a-knot": [], None: []}


def doubles(data: Any) -> Any:
    array = operand(data)
    return cast(array, complex if array.dtype.kind == "c" else float)


def is_within(knots: Any, degree: int, x: Any) -> Any:
    return (x >= knots[degree]) & (x <= knots[-degree - 1])


@on_nodes(
    core("interpolate._dierckx", "evaluate_spline"), core("interpolate._bspl", "evaluate_spline")
)
def evaluate(t: Any, c: Any, k: int, x: Any, nu: int, extrapolate: bool, out: Any = None) -> Any:
    if nu < 0:
        raise ValueError(f"Cannot do derivative order {nu}.")
    t, x = operand(t), operand(x)
    values = tensor_product(operand(c), [stencil(t, k, x, nu)])
    values = values if extrapolate else np.where(is_within(t, k, x)[:, None], values, np.nan)
    return values if out is None else store(out, ..., values)


@replaces(_CALL)
def call_spline(spline: Any, x: Any, nu: int = 0, extrapolate: Any = None) -> Any:
    """SciPy's own views complex numbers as pairs, which a node cannot do."""
    t, c = stored(spline, "t"), stored(spline, "c")
    if not varies(x, t, c):
        return _CALL(spline, x, nu, extrapolate)
    t, c, x, k = operand(t), operand(c), doubles(x), spline.k
    extrapolate = spline.extrapolate if extrapolate is None else extrapolate
    if extrapolate == "periodic":
        x, extrapolate = t[k] + (x - t[k]) % (t[-k - 1] - t[k]), False
    values = evaluate(t, c.reshape(len(c), -1), k, x.reshape(-1), nu, extrapolate)
    points = range(x.ndim)
    return np.moveaxis(
        values.reshape(x.shape + c.shape[1:]), points, [spline.axis + n for n in points]
    )


@on_nodes(core("interpolate._fitpack_impl", "splder"))
def splder(tck: Any, n: int = 1, xp: Any = None) -> Any:
    """SciPy's own asks np.errstate for exceptions, which a compiled plan cannot raise."""
    if n < 0:
        return rewritten(core("interpolate._fitpack_impl", "splantider"))(tck, -n)
    t, c, degree = operand(tck[0]), operand(tck[1]), tck[2]
    if n > degree:
        raise ValueError(f"Order of derivative (n = {n}) must be <= order of spline (k = {degree})")
    for k in range(degree, degree - n, -1):
        spans = t[k + 1 : -1] - t[1 : -k - 1]
        if np.any(spans == 0):
            raise ValueError(f"The spline has repeated knots and is not differentiable {n} times")
        slopes = np.diff(c[: len(spans) + 1].T) * k / spans
        t, c = t[1:-1], resized(slopes, len(t) - 2).T
    return t, c, degree - n


@on_nodes(core("interpolate._dierckx", "data_matrix"))
def design_rows(x: Any, t: Any, k: int, w: Any, extrapolate: bool = False) -> Any:
    """The core of BSpline.design_matrix."""
    columns, weights = stencil(operand(t), k, operand(x))
    return weights * operand(w)[:, None], columns[:, 0], len(t) - k - 1


def _collocation(stencils: Sequence[Stencil], width: int) -> Matrix:
    columns, weights = (np.concatenate(parts) for parts in zip(*stencils, strict=True))
    rows = np.repeat(np.arange(len(weights)), weights.shape[1])
    positions = rows, plain(columns).ravel() % width  # a periodic spline's coefficients repeat
    structure = sparse.coo_array((np.ones(len(rows), bool), positions), (len(weights), width))
    return Matrix(structure, weights.ravel())


def _solved(matrix: Matrix, data: Any) -> Any:
    try:
        return solve(matrix, data.reshape(len(data), -1)).reshape(data.shape)
    except RuntimeError as error:
        raise np.linalg.LinAlgError("Colocation matrix is singular.") from error


def coefficients(knots: Any, degree: int, x: Any, y: Any) -> Any:
    """Return those of the spline through `y`, whose first axis goes with `x`."""
    return _solved(_collocation([stencil(knots, degree, x)], len(x)), y)


def _between(inner: Any, degree: int, first: Any, last: Any) -> Any:
    ends = np.ones(degree + 1)
    return np.concatenate([first * ends, inner, last * ends])


def not_a_knot(x: Any, degree: int, first: Any = None, last: Any = None) -> Any:
    inner, skipped = x if degree % 2 else (x[1:] + x[:-1]) / 2, (degree + 1) // 2
    first, last = x[0] if first is None else first, x[-1] if last is None else last
    return _between(inner[skipped : len(inner) - skipped], degree, first, last)


def placeholder(array: Any) -> Any:
    """Return plain data on which SciPy can check a call. For a node it is a rising sequence."""
    if not varies(array):
        return array
    return np.arange(array.size, dtype=array.dtype).reshape(array.shape)


def require_rising(x: Any) -> None:
    if not np.all(np.diff(x) > 0):
        raise ValueError("x must be strictly increasing")


def _require_finite(check_finite: bool, *arrays: Any) -> None:
    if check_finite and not all(np.all(np.isfinite(array)) for array in arrays):
        raise ValueError("Array must not contain infs or nans.")


def _spline(t: Any, c: Any, k: int, axis: int, extrapolate: Any = True) -> Any:
    return rewritten(interpolate.BSpline.construct_fast)(t, c, k, extrapolate, axis)


@on_nodes(interpolate.make_interp_spline)
def make_interp_spline(
    x: Any,
    y: Any,
    k: int = 3,
    t: Any = None,
    bc_type: Any = None,
    axis: int = 0,
    check_finite: bool = True,
) -> Any:
    x, y, t = doubles(x), doubles(y), None if t is None else doubles(t)
    if t is not None and varies(x, t):  # they have to fit each other
        trial_x, trial_t = plain(x), plain(t)
    else:
        trial_x, trial_t = placeholder(x), t
    trial_ends = map_arrays(lambda value: np.zeros(value.shape), bc_type)
    trial = interpolate.make_interp_spline(trial_x, np.zeros(y.shape), k, trial_t, trial_ends, axis)
    _require_finite(check_finite, x, y)
    require_rising(x)
    y, is_periodic = np.moveaxis(y, axis, 0), isinstance(bc_type, str) and bc_type == "periodic"
    if is_periodic and not np.allclose(y[0], y[-1], atol=1e-15):
        raise ValueError("First and last points does not match while periodic case expected")
    if k < 2 and t is None:
        t, c = np.concatenate([x[:k], x, x[-1:]]), y
    elif is_periodic:
        t = operand(rewritten(core("interpolate._bsplines", "_periodic_knots"))(x, k))
        c = coefficients(t, k, x[:-1], y[:-1])[np.arange(len(t) - k - 1) % (len(x) - 1)]
    else:
        sides = (bc_type, bc_type) if bc_type is None or isinstance(bc_type, str) else bc_type
        left, right = (_BY_NAME[s] if s is None or isinstance(s, str) else list(s) for s in sides)
        if t is None:
            t = _between(x[1:-1], k, x[0], x[-1]) if left or right else not_a_knot(x, k)
        conditions = [(x[:1], *given) for given in left] + [(x[-1:], *given) for given in right]
        stencils = [stencil(t, k, x), *(stencil(t, k, at, nu) for at, nu, _ in conditions)]
        values = [_as_row(value, y.shape[1:]) for *_, value in conditions]
        c = _solved(_collocation(stencils, len(t) - k - 1), np.concatenate([y, *values]))
    return _spline(t, c, k, trial.axis, trial.extrapolate)


def _as_row(value: Any, shape: tuple[int, ...]) -> Any:
    value = operand(value)
    return (
        value.reshape(1, *shape)
        if value.size > 1
        else np.broadcast_to(value.reshape(()), (1, *shape))
    )


@on_nodes(interpolate.make_lsq_spline)
def make_lsq_spline(
    x: Any,
    y: Any,
    t: Any,
    k: int = 3,
    w: Any = None,
    axis: int = 0,
    check_finite: bool = True,
    *,
    method: str = "qr",
) -> Any:
    x, y, t = doubles(x), doubles(y), doubles(t)
    w = np.ones(x.shape) if w is None else doubles(w)
    _require_finite(check_finite, x, y, t, w)
    axis, y = normalize_axis_index(axis, y.ndim), np.moveaxis(y, axis, 0)
    if method not in ("qr", "norm-eq") or not x.shape == w.shape == y.shape[:1] or t.ndim != 1:
        raise ValueError("x, y and w must have one length, and method be 'qr' or 'norm-eq'")
    if np.any(np.diff(x) < 0) or np.any(np.diff(t) < 0) or np.any((x < t[k]) | (x > t[-k or -1])):
        raise ValueError("x and t must be sorted, and x must lie within t")
    columns, weights = stencil(t, k, x)
    design = _collocation([(columns, weights * w[:, None])], len(t) - k - 1)
    normal, data = matmul(design.T, design), y.reshape(len(y), -1) * w[:, None]
    c = _solved(normal, matmul_dense(design, data, True))
    if method == "qr":  # one step of refinement gives the normal equations the accuracy of QR
        c = c + _solved(normal, matmul_dense(design, data - matmul_dense(design, c), True))
    return _spline(t, c.reshape(len(c), *y.shape[1:]), k, axis)


def require_no_smoothing(s: Any) -> None:
    if s is None or varies(s) or s != 0:
        raise unsupported("a smoothing spline", "Pass s=0, or fix the knots with make_lsq_spline.")


def _fitpack(x: Any, y: Any, k: int, first: Any, last: Any) -> tuple[Any, Any]:
    require_rising(x)
    t = not_a_knot(x, k, first, last)
    return t, resized(coefficients(t, k, x, y), len(t))


_FIT = core("interpolate._fitpack2", "_curfit") or core("interpolate._dfitpack", "fpcurf0")


@on_nodes(_FIT)
def fit_curve(
    x: Any,
    y: Any,
    k: int,
    w: Any = None,
    xb: Any = None,
    xe: Any = None,
    s: Any = None,
    **options: Any,
) -> Any:
    """The core of UnivariateSpline. Weights do not change a spline through every point."""
    require_no_smoothing(s)
    if options.get("iopt"):
        raise unsupported("a FITPACK spline with given knots", "Use make_lsq_spline.")
    x, y = doubles(x), doubles(y)
    ends = {} if varies(x, xb, xe) else {"xb": xb, "xe": xe}
    data = list(_FIT(placeholder(x), np.zeros(y.shape), k, s=0, **ends))
    data[:2], data[8:10] = (x, y), _fitpack(x, y, k, xb, xe)
    return tuple(data)


@on_nodes(core("interpolate._fitpack_impl", "splrep"))
def splrep(
    x: Any,
    y: Any,
    w: Any = None,
    xb: Any = None,
    xe: Any = None,
    k: int = 3,
    task: int = 0,
    s: Any = None,
    t: Any = None,
    full_output: Any = 0,
    per: Any = 0,
    quiet: Any = 1,
) -> Any:
    require_no_smoothing(0 if s is None and w is None else s)
    if task or t is not None or full_output or per:
        raise unsupported("splrep with task, t, full_output or per", "Use make_interp_spline.")
    x, y = doubles(x), doubles(y)
    interpolate.splrep(placeholder(x), np.zeros(y.shape), k=k)  # SciPy's checks
    return *_fitpack(x, y, k, xb, xe), k


@on_nodes(core("interpolate._fitpack_impl", "splev"))
def splev(x: Any, tck: Any, der: int = 0, ext: int = 0) -> Any:
    t, c, k = doubles(tck[0]), doubles(tck[1]), tck[2]
    if c.ndim > 1:
        return [splev(x, (t, row, k), der, ext) for row in c]
    if not 0 <= der <= k or ext not in range(4):
        raise ValueError(f"0<=der={der}<=k={k} must hold, and ext={ext} must be 0, 1, 2 or 3")
    shape, x = np.shape(x := doubles(x)), x.reshape(-1)
    is_outside = (x < t[k]) | (x > t[-k - 1])
    if ext == 2 and np.any(is_outside):
        raise ValueError("Found x value not in the domain")
    x = clamped(x, t, k) if ext == 3 and not der else x
    values = tensor_product(c, [stencil(t, k, x, der)])
    return (np.where(is_outside, 0.0, values) if ext == 1 else values).reshape(shape)


def clamped(x: Any, knots: Any, degree: int) -> Any:
    """Move points into a spline's range. One at its very end keeps its whole derivative."""
    first, last = knots[degree], knots[-degree - 1]
    return np.where(x < first, first, np.where(x > last, last, x))


@on_nodes(core("interpolate._fitpack_impl", "splint"))
def splint(a: Any, b: Any, tck: Any, full_output: Any = 0) -> Any:
    t, c, k = doubles(tck[0]), doubles(tck[1]), tck[2]
    if full_output or c.ndim > 1:
        raise unsupported("splint of a curve, or with full_output", "Use BSpline.integrate.")
    areas = c[: len(t) - k - 1] * (t[k + 1 :] - t[: -k - 1]) / (k + 1)
    knots, ends = np.concatenate([t[:1], t, t[-1:]]), clamped(doubles([a, b]), t, k)
    totals = tensor_product(np.pad(np.cumsum(areas), (1, 0)), [stencil(knots, k + 1, ends)])
    return (totals[1] - totals[0]).item()
