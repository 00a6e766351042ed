"""Piecewise polynomials: PPoly, and so CubicSpline, PCHIP, Akima and Hermite splines.

Coefficients have three axes: the powers from the highest, the pieces, and the outputs.
"""

from math import comb, factorial
from typing import Any

import numpy as np
from scipy import interpolate

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import rewritten, routed, store
from lazyad.ops.arithmetic import cast
from lazyad.ops.markers import checked
from lazyad.scipy.cores import core, on_nodes, operand, picked, stored, varies
from lazyad.scipy.splines import interval_of


def _horner(c: Any, s: Any, order: int) -> Any:
    """Return a Taylor coefficient of each polynomial, at the distance `s` from its break."""
    total = np.zeros(c.shape[1:], c.dtype)
    for power in range(len(c) - 1, order - 1, -1):
        term = c[-1 - power] * comb(power, order) if order else c[-1 - power]
        total = term if power == len(c) - 1 else total * s[:, None] + term
    return total


def _evaluated(c: Any, breaks: Any, x: Any, order: int, extrapolate: bool) -> Any:
    rising, key = (breaks, x) if breaks[-1] >= breaks[0] else (-breaks, -x)
    piece = interval_of(rising, key, 0, len(breaks) - 2)
    values = _horner(picked(c, (slice(None), piece)), x - picked(breaks, piece), order)
    is_defined = key == key if extrapolate else (key >= rising[0]) & (key <= rising[-1])
    return np.where(is_defined[:, None], values * factorial(order) if order else values, np.nan)


@on_nodes(core("interpolate._ppoly", "evaluate"))
def evaluate(c: Any, breaks: Any, x: Any, order: int, extrapolate: bool, out: Any) -> None:
    if order < 0:
        raise ValueError("Order of derivative cannot be negative")
    store(out, ..., _evaluated(operand(c), operand(breaks), operand(x), order, extrapolate))


def _continuous(c: Any, breaks: Any, order: int) -> Any:
    """Choose the lowest coefficients so that the derivatives up to `order` are continuous."""
    rows, widths = list(c), np.diff(breaks)
    for k in range(order, -1, -1):
        first, rows[-1 - k] = rows[-1 - k][:1], np.zeros(c.shape[1:], c.dtype)
        steps = _horner(np.stack(rows), widths, k)[:-1]
        rows[-1 - k] = np.cumsum(np.concatenate([first, steps]), 0)
    return np.stack(rows)


@on_nodes(core("interpolate._ppoly", "fix_continuity"))
def fix_continuity(c: Any, breaks: Any, order: int) -> None:
    store(c, ..., _continuous(operand(c), operand(breaks), order))


@on_nodes(core("interpolate._ppoly", "integrate"))
def integrate(c: Any, breaks: Any, a: Any, b: Any, extrapolate: bool, out: Any) -> None:
    c, breaks = operand(c), operand(breaks)
    raised = np.pad(c / np.arange(len(c), 0, -1)[:, None, None], [(0, 1), (0, 0), (0, 0)])
    ends = _evaluated(_continuous(raised, breaks, 0), breaks, operand([a, b]), 0, extrapolate)
    store(out, ..., ends[1] - ends[0])


@replaces(interpolate.interp1d._evaluate)
def look_up(table: Any, x: Any) -> Any:
    """SciPy's own reads the points in Python, so it would retrace, and not run in a region."""
    if stored(table, "extrapolate") or not varies(x, *vars(table).values()):
        return rewritten(interpolate.interp1d._evaluate)(table, x)
    x = operand(x)
    values, outside = routed(table._call)(table, x), (x < table.x[0], x > table.x[-1])
    if table.bounds_error:
        message = "A value in x_new is outside the interpolation range."
        return checked(values, outside[0] | outside[1], ValueError, message)
    fills = table._fill_value_below, table._fill_value_above
    for mask, fill in zip(outside, fills, strict=True):
        mask = mask.reshape(-1, *(1,) * (values.ndim - 1))
        values = np.where(mask, cast(operand(fill), values.dtype), values)
    return values


def _end_slope(near: Any, far: Any, slope: Any, next_slope: Any) -> Any:
    estimate = ((2 * near + far) * slope - near * next_slope) / (near + far)
    overshoots = (np.sign(slope) != np.sign(next_slope)) & (np.abs(estimate) > 3 * np.abs(slope))
    limited = np.where(overshoots, 3 * slope, estimate)
    return np.where(np.sign(estimate) != np.sign(slope), 0.0, limited)


@on_nodes(interpolate.PchipInterpolator._find_derivatives)
def monotone_slopes(x: Any, y: Any, xp: Any = None) -> Any:
    """SciPy's own selects with masks, so every change in the data's ups and downs would retrace."""
    widths = np.diff(operand(x), axis=0)
    slopes = np.diff(operand(y), axis=0) / widths
    if len(slopes) == 1:
        return np.concatenate([slopes, slopes])
    is_monotone = np.sign(slopes[:-1]) * np.sign(slopes[1:]) > 0
    before, after = (np.where(is_monotone, side, 1.0) for side in (slopes[:-1], slopes[1:]))
    first, second = 2 * widths[1:] + widths[:-1], widths[1:] + 2 * widths[:-1]
    inner = np.where(is_monotone, (first + second) / (first / before + second / after), 0.0)
    left, right = (
        _end_slope(widths[i], widths[j], slopes[i], slopes[j]) for i, j in ((0, 1), (-1, -2))
    )
    return np.concatenate([left[None], inner, right[None]])
