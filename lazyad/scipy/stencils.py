"""Correlation in any number of dimensions, on which signal's and ndimage's filters are written."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.declare import primitive
from lazyad.scipy.cores import is_compiling

#: Up to this many weights, a sum of shifted slices is compiled into one loop.
_MOST_SLICES = 32


def _valid_shape(x: Any, weights: Any) -> tuple[int, ...]:
    return tuple(n - k + 1 for n, k in zip(x.shape, weights.shape, strict=True))


def _shifted_sum(x: Any, weights: Any, taps: Sequence[Any]) -> Any:
    shape = _valid_shape(x, weights)
    terms = (weights[tap] * x[tuple(slice(k, k + n) for k, n in zip(tap, shape))] for tap in taps)
    return sum(terms, next(terms))


def valid_correlation(x: Any, weights: Any, *, skips_zeros: bool) -> Any:
    if skips_zeros and weights.any() and not np.isfinite(x).all():
        return _shifted_sum(x, weights, list(zip(*np.nonzero(weights), strict=True)))
    outer, inner = list(range(x.ndim)), list(range(x.ndim, 2 * x.ndim))
    windows = sliding_window_view(x, weights.shape)
    return np.einsum(windows, outer + inner, weights, inner, outer)


def _data_rule(g: Any, y: Any, x: Any, weights: Any, skips_zeros: bool) -> Any:
    if g.size < weights.size:  # the smaller of the two is the one that slides
        g, weights = weights, g
    return correlated(np.pad(g, [(k - 1, k - 1) for k in weights.shape]), np.flip(weights))


CORRELATE: Operator = primitive(
    valid_correlation,
    "numpy",
    lambda x, weights, **_: (_valid_shape(x, weights), np.result_type(x.dtype, weights.dtype)),
    _data_rule,
    lambda g, y, x, weights, skips_zeros: correlated(x, g),
    reads="b a",
)


def correlated(x: Any, weights: Any, *, skips_zeros: bool = False) -> Any:
    """Slide the weights over `x`, to each place where they fit, and do not conjugate them.

    With `skips_zeros`, a weight of zero ignores a NaN, as in ndimage.
    """
    is_constant = not isinstance(weights, ArrayNode)
    if x.ndim == 1 and not skips_zeros:
        return np.convolve(x, weights[::-1], "valid")
    is_small = is_compiling() and isinstance(x, ArrayNode) and weights.size <= _MOST_SLICES
    if is_small and (is_constant or not skips_zeros):
        taps = [tap for tap in np.ndindex(weights.shape) if not skips_zeros or weights[tap]]
        return _shifted_sum(x, weights, taps or [(0,) * x.ndim])
    return call(CORRELATE, x, weights, skips_zeros=skips_zeros)


def folded(positions: Any, length: int, mode: str) -> Any:
    """Bring positions beyond the ends back inside, as np.pad's mode of this name does."""
    if mode == "edge" or length == 1:
        return np.clip(positions, 0, length - 1)
    if mode == "wrap":
        return positions % length
    period = 2 * length - 2 * (mode == "reflect")
    positions = positions % period
    return np.where(positions < length, positions, period - positions - (mode == "symmetric"))


def extended(x: Any, widths: Sequence[tuple[int, int]], mode: str, fill: Any = 0) -> Any:
    """Pad an array by any widths, with a fill value that may be a node."""
    for axis, (before, after) in enumerate(widths):
        if before or after:
            length = x.shape[axis]
            ends = [np.arange(-before, 0), np.arange(length, length + after)]
            if mode == "constant":
                shapes = [(*x.shape[:axis], len(end), *x.shape[axis + 1 :]) for end in ends]
                sides = [np.zeros(shape, x.dtype) + fill for shape in shapes]
            else:
                sides = [np.take(x, folded(end, length, mode), axis) for end in ends]
            x = np.concatenate([sides[0], x, sides[1]], axis)
    return x
