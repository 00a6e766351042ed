"""Histograms. A gradient flows to the weights and through the edges, but not through the counts."""

from collections.abc import Sequence
from math import prod
from typing import Any

import numpy as np

from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.gradient_free import through_numpy
from lazyad.ops.joining import as_array


@implements(np.histogram_bin_edges, samples=[sample(arr(6), 3), sample(arr(6), 2, (-1, 2))])
def bin_edges(a: Any, bins: Any = 10, range: Any = None, weights: Any = None) -> Any:
    if np.ndim(bins):
        edges = as_array(bins)
        if edges.ndim != 1 or np.any(edges[:-1] > edges[1:]):
            raise ValueError("`bins` must be 1-d and increase monotonically, when an array")
        return edges
    # NumPy checks the arguments, and applies a rule such as "auto".
    count = len(through_numpy(np.histogram_bin_edges, (a, bins, range, weights), {}))
    low, high = range if range is not None else (np.min(a), np.max(a)) if a.size else (0, 1)
    margin = 0.5 * np.equal(low, high)
    return cast(np.linspace(low - margin, high + margin, count), np.result_type(a, 0.0))


def _counted(columns: Any, edges: Sequence[Any], weights: Any, density: Any) -> Any:
    shape, flat, is_inside = [len(e) - 1 for e in edges], 0, True
    for x, e, n in zip(columns, edges, shape):
        flat = flat * n + np.clip(np.searchsorted(e, x, "right") - 1, 0, n - 1)
        is_inside = is_inside & (x >= e[0]) & (x <= e[-1])
    amounts = np.where(is_inside, 1 if weights is None else as_array(weights).ravel(), 0)
    counts = cast(np.bincount(flat, amounts, prod(shape)), amounts.dtype).reshape(shape)
    if not density:
        return counts
    volumes = prod(
        cast(np.diff(e), float).reshape(-1, *(1,) * k) for k, e in enumerate(edges[::-1])
    )
    return counts / volumes / np.sum(counts)


@implements(np.histogram, samples=[sample(arr(9), 3, (-2, 2), True, arr(9, domain="positive"))])
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    if weights is not None and np.shape(weights) != a.shape:
        raise ValueError("weights should have the same shape as a.")
    edges = bin_edges(a, bins, range, weights)
    return _counted([a.ravel()], [edges], weights, density), edges


@implements(np.histogramdd, arrays=0, samples=[sample(arr(9, 2), 2, [(-2, 2)] * 2, weights=arr(9))])
def histogramdd(
    sample: Any, bins: Any = 10, range: Any = None, density: Any = None, weights: Any = None
) -> tuple[Any, Any]:
    is_table = hasattr(sample, "shape") and sample.ndim == 2
    columns = sample.T if is_table else np.atleast_2d(as_array(sample))
    bins = bins if np.iterable(bins) else [bins] * len(columns)
    ranges = [None] * len(columns) if range is None else range
    edges = [
        bin_edges(cast(x, float), *rest) for x, *rest in zip(columns, bins, ranges, strict=True)
    ]
    return cast(_counted(columns, edges, weights, density), float), edges


@implements(
    np.histogram2d, arrays=2, samples=[sample(arr(9), arr(9), 2, [(-2, 2)] * 2, weights=arr(9))]
)
def histogram2d(x: Any, y: Any, bins: Any = 10, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
    bins = [bins, bins] if np.iterable(bins) and len(list(bins)) != 2 else bins
    counts, edges = histogramdd([x, y], bins, *args, **kwargs)
    return counts, *edges
