"""Roots, exponentials, logarithms and trigonometry."""

from math import log, pi
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.graph.internals import special_ufuncs
from lazyad.ops.chain import over, times
from lazyad.ops.declare import arr, elementwise, implements, sample
from lazyad.ops.kinks import beyond_kink, steeply

_LOG2, _LOG10 = log(2), log(10)


def _tanh_rule(g: Any, y: Any, x: Any) -> Any:
    # 1 - y * y would lose the tails. Compiled code has exp inline, and NumPy needs fewer calls.
    if not isinstance(x, ArrayNode) and g.dtype.kind == "f":
        size = np.cosh(x)
        return over(g, size * size)
    is_low = np.real(x) < 0
    size, level = np.where(is_low, x, -x), 1 + np.where(is_low, -y, y)
    return times(g, level * level * np.exp(size + size))


elementwise(np.sqrt, "positive", lambda g, y, x: steeply(g, y + y), reads="y")
elementwise(np.cbrt, "real", lambda g, y, x: steeply(g, 3 * y * y), reads="y")
elementwise(np.exp, "real", lambda g, y, x: times(g, y), reads="y")
elementwise(np.exp2, "real", lambda g, y, x: times(g, _LOG2 * y), reads="y")
elementwise(np.expm1, "real", lambda g, y, x: times(g, np.exp(x)), reads="x")
elementwise(np.log, "positive", lambda g, y, x: over(g, x), reads="x")
elementwise(np.log2, "positive", lambda g, y, x: over(g, _LOG2 * x), reads="x")
elementwise(np.log10, "positive", lambda g, y, x: over(g, _LOG10 * x), reads="x")
elementwise(np.log1p, "unit", lambda g, y, x: over(g, 1 + x), reads="x")

elementwise(np.sin, "real", lambda g, y, x: times(g, np.cos(x)), reads="x")
elementwise(np.cos, "real", lambda g, y, x: -times(g, np.sin(x)), reads="x")
elementwise(np.tan, "unit", lambda g, y, x: times(g, 1 + y * y), reads="y")
elementwise(np.arcsin, "unit", lambda g, y, x: steeply(g, np.sqrt((1 - x) * (1 + x))), reads="x")
elementwise(np.arccos, "unit", lambda g, y, x: -steeply(g, np.sqrt((1 - x) * (1 + x))), reads="x")
elementwise(np.arctan, "real", lambda g, y, x: over(g, 1 + x * x), reads="x")
elementwise(np.sinh, "real", lambda g, y, x: times(g, np.cosh(x)), reads="x")
elementwise(np.cosh, "real", lambda g, y, x: times(g, np.sinh(x)), reads="x")
elementwise(np.tanh, "real", _tanh_rule, reads="yx")
elementwise(np.arcsinh, "real", lambda g, y, x: over(g, np.cosh(y)), reads="y")
elementwise(
    np.arccosh, "above_one", lambda g, y, x: steeply(g, np.sqrt(x - 1) * np.sqrt(x + 1)), reads="x"
)
elementwise(np.arctanh, "unit", lambda g, y, x: over(g, (1 - x) * (1 + x)), reads="x")

_ufunc: Any
for _ufunc in np.deg2rad, np.radians:
    elementwise(
        _ufunc,
        "real",
        lambda g, y, x: g * (pi / 180),
        reads="-",
        expansion=lambda x: x * (pi / 180),
    )
for _ufunc in np.rad2deg, np.degrees:
    elementwise(
        _ufunc,
        "real",
        lambda g, y, x: g * (180 / pi),
        reads="-",
        expansion=lambda x: x * (180 / pi),
    )


def _over_squared_radius(g: Any, side: Any, a: Any, b: Any) -> Any:
    radius = np.hypot(a, b)  # its square alone would overflow or underflow
    return times(g, np.where(radius == np.inf, 0, side / radius / radius))


def _hypot_rule(g: Any, y: Any, side: Any) -> Any:
    return beyond_kink(times(g, side / np.where(y == 0, 1, y)), g, y, side)


elementwise(
    np.arctan2,
    "real real",
    lambda g, y, a, b: _over_squared_radius(g, b, a, b),
    lambda g, y, a, b: -_over_squared_radius(g, a, a, b),
    reads="ab ab",
)
elementwise(
    np.hypot,
    "real real",
    lambda g, y, a, b: _hypot_rule(g, y, a),
    lambda g, y, a, b: _hypot_rule(g, y, b),
    reads="ya yb",
)


def _gap(a: Any, b: Any) -> Any:
    """Return a - b, in which two equal infinities are level."""
    return np.where((a == b) & np.isinf(a), 0, a - b)


def _log_of_sum(ufunc: Any, exp: Any, scale: float) -> None:
    elementwise(
        ufunc,
        "real real",
        lambda g, y, a, b: over(g, 1 + exp(_gap(b, a))),
        lambda g, y, a, b: over(g, 1 + exp(_gap(a, b))),
        reads="ab ab",
        expansion=lambda a, b: np.maximum(a, b) + scale * np.log1p(exp(-abs(_gap(a, b)))),
    )


_log_of_sum(np.logaddexp, np.exp, 1.0)
_log_of_sum(np.logaddexp2, np.exp2, 1 / _LOG2)


@implements(np.sinc, samples=[sample(arr(3, 4))])
def _sinc(x: Any) -> Any:
    # Near 0 the quotient's derivatives cancel to noise, so the series takes over.
    angle = pi * x
    near = np.abs(angle) < 0.25
    small, large = np.where(near, angle, 0) ** 2, np.where(near, 1, angle)
    series = 1.0
    for k in range(14, 0, -2):
        series = 1 - series * small / (k * (k + 1))
    return np.where(near, series, np.sin(large) / large)[()]


@implements(np.i0, samples=[sample(arr(3, 4))])
def _i0(x: Any) -> Any:
    return special_ufuncs().i0(x)
