"""Interpolation on a grid: RegularGridInterpolator, NdBSpline and RectBivariateSpline."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import interpolate

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import rewritten
from lazyad.ops.markers import checked
from lazyad.scipy.cores import core, on_nodes, operand, picked, stored, varies
from lazyad.scipy.interpolate.bsplines import (
    clamped,
    coefficients,
    doubles,
    is_within,
    not_a_knot,
    placeholder,
    require_no_smoothing,
    require_rising,
)
from lazyad.scipy.splines import interval_of, stencil, tensor_product


@on_nodes(core("interpolate._rgi", "_ndim_coords_from_arrays"))
def as_points(points: Any, ndim: int | None = None) -> Any:
    if isinstance(points, tuple) and len(points) > 1:
        return np.stack(np.broadcast_arrays(*map(doubles, points)), -1)
    points = operand(points[0] if isinstance(points, tuple) else points)
    return points.reshape(-1, ndim or 1) if points.ndim == 1 else points


@on_nodes(interpolate.RegularGridInterpolator._prepare_xi)
def prepare_points(table: Any, xi: Any) -> Any:
    """SciPy's own reads the points in Python, so it would not run in a region."""
    grid = stored(table, "grid")
    xi = doubles(as_points(xi, len(grid)))
    if xi.shape[-1] != len(grid):
        raise ValueError(f"The points have dimension {xi.shape[-1]}, and the grid {len(grid)}")
    points = xi.reshape(-1, len(grid))
    low, high = (operand([axis[end] for axis in grid]) for end in (0, -1))
    if table.bounds_error:
        is_bad = ~((low <= points) & (points <= high))
        points = checked(points, is_bad, ValueError, "One of the requested xi is out of bounds")
    is_outside = np.any((points < low) | (points > high), -1) & ~np.any(np.isnan(points), -1)
    # No point is marked as NaN, since each method then gives NaN by itself.
    return points, xi.shape, len(grid), np.zeros(len(points), bool), is_outside


@replaces(interpolate.RegularGridInterpolator._evaluate_nearest)
def nearest(table: Any, cells: Any, fractions: Any) -> Any:
    values = rewritten(interpolate.RegularGridInterpolator._evaluate_nearest)(
        table, cells, fractions
    )
    if not varies(fractions):
        return values
    is_nan = np.any(np.isnan(fractions), 0)
    return np.where(is_nan.reshape(-1, *(1,) * (values.ndim - 1)), np.nan, values)


@on_nodes(core("interpolate._rgi", "find_indices"))
def find_cells(grid: Sequence[Any], points: Any) -> tuple[Any, Any]:
    cells, fractions = [], []
    for axis, x in zip(map(operand, grid), operand(points), strict=True):
        cell = interval_of(axis, x, min(0, len(axis) - 2), len(axis) - 2)
        start, end = picked(axis, cell), picked(axis, cell + 1)
        cells.append(cell)
        fractions.append((x - start) / (end - start) if len(axis) > 1 else 0 * x)
    return np.stack(cells), np.stack(fractions)


@on_nodes(core("interpolate._rgi", "evaluate_linear_2d"))
def bilinear(values: Any, cells: Any, fractions: Any, grid: Any, out: Any) -> Any:
    stencils = [
        (cell[:, None] + np.arange(2), np.stack([1 - fraction, fraction], -1))
        for cell, fraction in zip(cells, fractions, strict=True)
    ]
    return tensor_product(operand(values), stencils)


@replaces(interpolate.NdBSpline.__call__)
def evaluate(spline: Any, xi: Any, *, nu: Any = None, extrapolate: Any = None) -> Any:
    if not varies(xi, stored(spline, "c")):
        return interpolate.NdBSpline.__call__(spline, xi, nu=nu, extrapolate=extrapolate)
    c, xi, degrees = operand(stored(spline, "c")), doubles(xi), list(map(int, spline.k))
    orders = [0] * len(degrees) if nu is None else list(nu)
    if not xi.shape[-1] == len(orders) == len(degrees) or min(orders) < 0:
        raise ValueError(f"xi and nu need {len(degrees)} entries, and nu none below 0")
    axes = list(zip(spline.t, degrees, xi.reshape(-1, len(degrees)).T, strict=True))
    values = tensor_product(
        c, [stencil(*axis, int(n)) for axis, n in zip(axes, orders, strict=True)]
    )
    if not (spline.extrapolate if extrapolate is None else extrapolate):
        is_inside = np.all(np.stack([is_within(*axis) for axis in axes]), 0)
        values = np.where(is_inside.reshape(-1, *(1,) * (values.ndim - 1)), values, np.nan)
    return values.reshape(xi.shape[:-1] + values.shape[1:])


@on_nodes(interpolate.RectBivariateSpline.__init__)
def fit_surface(
    spline: Any,
    x: Any,
    y: Any,
    z: Any,
    bbox: Any = (None,) * 4,
    kx: int = 3,
    ky: int = 3,
    s: Any = 0,
    *rest: Any,
    **options: Any,
) -> None:
    require_no_smoothing(s)
    x, y, z = doubles(x).ravel(), doubles(y).ravel(), doubles(z)
    box = [None] * len(bbox) if varies(x, y, bbox) else bbox
    trial = placeholder(x), placeholder(y), np.zeros(z.shape), box, kx, ky, s, *rest
    interpolate.RectBivariateSpline.__init__(spline, *trial, **options)
    require_rising(x)
    require_rising(y)
    tx, ty = not_a_knot(x, kx, *bbox[:2]), not_a_knot(y, ky, *bbox[2:])
    spline.tck = tx, ty, coefficients(ty, ky, y, coefficients(tx, kx, x, z).T).T.ravel()


_EVALUATE_SURFACE = interpolate.BivariateSpline.__call__


@replaces(_EVALUATE_SURFACE)
def evaluate_surface(
    spline: Any, x: Any, y: Any, dx: int = 0, dy: int = 0, grid: bool = True
) -> Any:
    if not varies(x, y, *stored(spline, "tck")):
        return _EVALUATE_SURFACE(spline, x, y, dx, dy, grid)
    (tx, ty, c), (kx, ky), x, y = (
        map(operand, spline.tck[:3]),
        spline.degrees,
        doubles(x),
        doubles(y),
    )
    if (dx or dy) and not (0 <= dx < kx and 0 <= dy < ky):
        raise ValueError("the order of a derivative must be below the spline's degree")
    if grid:
        message = "x and y must be strictly increasing when `grid` is True"
        x, y = (checked(at, np.diff(at.ravel()) < 0, ValueError, message) for at in (x, y))
    shape = () if grid else np.broadcast_shapes(x.shape, y.shape)
    x, y = (at.ravel() if grid else np.broadcast_to(at, shape).ravel() for at in (x, y))
    across, along = stencil(tx, kx, clamped(x, tx, kx), dx), stencil(ty, ky, clamped(y, ty, ky), dy)
    c = c.reshape(len(tx) - kx - 1, len(ty) - ky - 1)
    if grid:
        return tensor_product(tensor_product(c, [across]).T, [along]).T
    return tensor_product(c, [across, along]).reshape(shape)
