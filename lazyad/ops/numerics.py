"""Differences, integrals, polynomials and convolution."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.graph.arrays import Shape
from lazyad.graph.nodes import Node
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, primitive, sample
from lazyad.ops.joining import as_array
from lazyad.ops.reductions import axes_of
from lazyad.ops.selection import take
from lazyad.ops.views import along


def _neighbours(a: Any, axis: int) -> tuple[Any, Any]:
    return a[along(axis, slice(1, None))], a[along(axis, slice(-1))]


@implements(np.diff, samples=[sample(arr(3, 4), 2, 0), sample(arr(4), prepend=0.0, append=arr(2))])
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(*_neighbours(a, axis))
    return a


@implements(
    np.unwrap,
    samples=[
        sample(arr(6), period=2.0),
        sample(arr(4, 3), 1.5, 0, period=1.0),
        *(sample(arr(9, domain="index"), period=period) for period in (2, 3)),
    ],
)
def unwrap(p: Any, discont: Any = None, axis: int = -1, *, period: Any = 2 * np.pi) -> Any:
    axis, steps = normalize_axis_index(axis, p.ndim), diff(p, axis=axis)
    dtype = np.result_type(steps, period)
    half = period // 2 if dtype.kind in "iu" else period / 2
    shortest = (steps + half) % period - half
    # A step of just half a period keeps its direction.
    shortest = np.where((shortest == -half) & (steps > 0) & (2 * half == period), half, shortest)
    is_small = abs(steps) < (period / 2 if discont is None else discont)
    shifts = np.cumsum(np.where(is_small, 0, shortest - steps), axis)
    parts = p[along(axis, slice(1))], p[along(axis, slice(1, None))] + shifts
    return np.concatenate([cast(part, dtype) for part in parts], axis)


@implements(np.trapezoid, samples=[sample(arr(3, 4), arr(3), axis=0), sample(arr(5), dx=arr())])
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        x = as_array(x)
        if x.ndim == 1:
            x = x.reshape([-1 if k == axis % y.ndim else 1 for k in range(y.ndim)])
        dx = np.diff(x, axis=axis)
    return np.sum(dx * np.add(*_neighbours(y, axis)) / 2.0, axis)


@implements(np.polyval, arrays=2, samples=[sample(arr(4), arr(2, 3))])
def polyval(p: Any, x: Any) -> Any:
    y = np.zeros(x.shape, x.dtype)
    for coefficient in p:
        y = y * x + coefficient
    return y


def _infer_convolve(a: Node, v: Node, mode: str) -> tuple[Shape, Any]:
    (n,), (m,) = a.shape, v.shape
    return (n + m - 1 if mode == "full" else abs(n - m) + 1,), np.result_type(a.dtype, v.dtype)


def _convolve_rule(g: Any, own: Any, other: Any, mode: str) -> Any:
    grows = mode == "valid" and len(own) >= len(other)
    return np.convolve(g, other[::-1], "full" if grows else "valid")


CONVOLVE = primitive(
    np.convolve,
    "convolve",
    _infer_convolve,
    lambda g, y, a, v, mode: _convolve_rule(g, a, v, mode),
    lambda g, y, a, v, mode: _convolve_rule(g, v, a, mode),
    reads="b a",
)


@implements(
    np.convolve,
    arrays=2,
    samples=[sample(arr(19), arr(4), mode) for mode in ("full", "same", "valid")]
    + [sample(arr(3), arr(6), "valid")],
)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(a), np.atleast_1d(v)
    if mode != "same":
        return call(CONVOLVE, a, v, mode=mode)
    start = (min(len(a), len(v)) - 1) // 2
    return convolve(a, v)[start : start + max(len(a), len(v))]


@implements(
    np.correlate,
    arrays=2,
    samples=[
        sample(arr(n), arr(m, domain="complex"), mode)
        for n, m in [(6, 4), (4, 6)]
        for mode in ("full", "same", "valid")
    ],
)
def correlate(a: Any, v: Any, mode: str = "valid") -> Any:
    if mode == "same" and len(a) < len(v):  # NumPy swaps them, which moves the centre
        return np.conjugate(correlate(v, a, mode))[::-1]
    return convolve(a, np.conjugate(v)[::-1], mode)


@implements(
    np.interp,
    arrays=3,
    samples=[
        sample(arr(2, 3), np.linspace(-1, 1.5, 5), arr(5), arr(), 1.0),
        sample(arr(6), np.linspace(-1, 1.5, 5), arr(5, domain="complex"), period=2.9),
    ],
)
def interp(
    x: Any, xp: Any, fp: Any, left: Any = None, right: Any = None, period: Any = None
) -> Any:
    if xp.ndim != 1 or xp.shape != fp.shape or not xp.size:
        raise ValueError("xp and fp must be 1-d, not empty, and of the same length")
    x, xp, fp = cast(x, float), cast(xp, float), cast(fp, np.result_type(fp, np.float64))
    if period is not None:
        period, left, right = abs(period), None, None
        x, order = x % period, np.argsort(xp % period)
        xp, fp = take(xp % period, order), take(fp, order)
        xp, fp = np.hstack([xp[-1] - period, xp, xp[0] + period]), np.hstack([fp[-1], fp, fp[0]])
    after = np.clip(np.searchsorted(xp, x, "right"), min(1, len(xp) - 1), len(xp) - 1)
    x0, x1, f0, f1 = (take(a, k) for a in (xp, fp) for k in (np.maximum(after - 1, 0), after))
    inside = f0 + (f1 - f0) / np.where(x1 == x0, 1, x1 - x0) * (np.clip(x, x0 - 1, x1 + 1) - x0)
    inside = np.where((x == x1) & (x1 == x0), f1, inside)
    inside = np.where(x < xp[0], fp[0] if left is None else left, inside)
    return np.where(x > xp[-1], fp[-1] if right is None else right, inside)[()]


def _slope_along(f: Any, spacing: Any, axis: int, edge_order: int) -> Any:
    f = np.moveaxis(f, axis, -1)
    if f.shape[-1] <= edge_order:
        raise ValueError(f"np.gradient needs more than edge_order={edge_order} elements on an axis")
    if np.ndim(spacing) and np.shape(spacing) != f.shape[-1:]:
        raise ValueError("distances must be scalars, or match the length of their axis")
    steps = np.diff(spacing) if np.ndim(spacing) else np.broadcast_to(spacing, f.shape[-1] - 1)
    slopes = np.diff(f) / steps
    # A parabola through three points has these slopes at them.
    bends = np.diff(slopes) / (steps[1:] + steps[:-1])
    first, last = slopes[..., :1], slopes[..., -1:]
    if edge_order == 2:
        first, last = first - bends[..., :1] * steps[0], last + bends[..., -1:] * steps[-1]
    joined = np.concatenate([first, slopes[..., :-1] + bends * steps[:-1], last], -1)
    return np.moveaxis(cast(joined, f.dtype), -1, axis)


@implements(
    np.gradient, samples=[sample(arr(3, 4), 0.5, arr(4)), sample(arr(3, 5), axis=-1, edge_order=2)]
)
def gradient(f: Any, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = axes_of(f.ndim, axis)
    spacings = varargs if len(varargs) > 1 else (varargs or (1.0,)) * len(axes)
    if len(spacings) != len(axes) or edge_order not in (1, 2):
        raise ValueError("np.gradient takes one spacing, or one per axis, and edge_order 1 or 2")
    f = f if f.dtype.kind in "fc" else cast(f, float)
    slopes = [_slope_along(f, as_array(h), k, edge_order) for h, k in zip(spacings, axes)]
    return slopes[0] if len(axes) == 1 else tuple(slopes)
