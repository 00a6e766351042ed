"""B-splines in plain NumPy, on which interpolate's splines and ndimage's resampling are written."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.scipy.cores import as_node, picked, varies


def basis(knot: Callable[[int], Any], degree: int, x: Any, order: int = 0) -> Any:
    """Return, along a last axis, the B-splines that are not zero at `x`, or a derivative of them.

    `x` lies between `knot(0)` and `knot(1)`, or is extrapolated from there. This is the recurrence
    of Cox and de Boor.
    """
    knots = {j: knot(j) for j in range(1 - degree, degree + 1)}
    values = [np.where(np.isnan(x), np.nan, float(order <= degree))]
    for d in range(1, degree + 1):
        raised: list[Any] = [0.0]
        for j, value in enumerate(values):
            left, right = knots[j + 1 - d], knots[j + 1]
            share = value / (right - left)
            falling, rising = (-d, d) if d > degree - order else (right - x, x - left)
            raised[j:] = raised[j] + share * falling, share * rising
        values = raised
    return np.stack(values, -1)


def interval_of(breaks: Any, x: Any, first: int, last: int) -> Any:
    """Return the interval that holds each point. The outer ones reach to infinity."""
    return np.clip(np.searchsorted(breaks, x, "right") - 1, first, last)


def stencil(knots: Any, degree: int, x: Any, order: int = 0) -> tuple[Any, Any]:
    """Return the coefficients' positions and their weights, for each point."""
    start = interval_of(knots, x, degree, len(knots) - degree - 2)
    table = as_node(knots) if varies(start) else knots
    weights = basis(lambda j: table[start + j], degree, x, order)
    return start[..., None] + np.arange(-degree, 1), weights


def tensor_product(coefficients: Any, stencils: Sequence[tuple[Any, Any]]) -> Any:
    """Evaluate a spline with one stencil for each leading axis. Their points are broadcast."""
    count, trailing = len(stencils), (None,) * (coefficients.ndim - len(stencils))
    index = tuple(
        positions[(..., *(None,) * k, slice(None), *(None,) * (count - k - 1))]
        for k, (positions, _) in enumerate(stencils)
    )
    block = picked(coefficients, index)
    for k in reversed(range(count)):
        weights = stencils[k][1][(..., *(None,) * k, slice(None), *trailing)]
        block = np.sum(block * weights, -1 - len(trailing))
    return block
