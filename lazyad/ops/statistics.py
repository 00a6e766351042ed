"""Means, variances and their kin, written on the reductions."""

from math import prod
from typing import Any

import numpy as np

from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import INTERCEPTS, arr, implements, sample
from lazyad.ops.reductions import MASK, axes_of

_SAMPLES = [sample(arr(3, 4)), sample(arr(2, 3, 4), (0, -1), keepdims=True)]
_SAMPLES += [sample(arr(3, 4), axis=1, where=MASK)]
_GAPS = [sample(arr(3, 4, domain="gaps"), 1)]


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return a.size if axis is None else prod(a.shape[k] for k in axes_of(a.ndim, axis))


def _divided(total: Any, count: Any) -> Any:
    return total / (count if isinstance(count, int | float) else cast(count, total.real.dtype))


def squared_magnitude(x: Any) -> Any:
    return np.real(x * np.conjugate(x)) if x.dtype.kind == "c" else x * x


@implements(np.mean, samples=_SAMPLES)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    if dtype is None and where is True and a.dtype.char in "fd":
        return INTERCEPTS[np.sum].function(a, axis, keepdims=keepdims) / _count(
            a, axis, keepdims, where
        )
    if dtype is None and a.dtype == np.float16:
        return cast(mean(a, axis, np.float32, keepdims=keepdims, where=where), np.float16)
    if dtype is None and a.dtype.kind in "biu":
        dtype = np.float64
    total = np.sum(a, axis, dtype, keepdims=keepdims, where=where)
    return cast(_divided(total, _count(a, axis, keepdims, where)), total.dtype)


@implements(np.var, samples=[*_SAMPLES, sample(arr(3, 4), 0, ddof=1)])
def var(
    a: Any,
    axis: Any = None,
    dtype: Any = None,
    *,
    ddof: float = 0,
    keepdims: bool = False,
    where: Any = True,
    correction: float | None = None,
) -> Any:
    deviation = a - np.mean(a, axis, dtype, keepdims=True, where=where)
    total = np.sum(squared_magnitude(deviation), axis, dtype, keepdims=keepdims, where=where)
    freedom = _count(a, axis, keepdims, where) - (ddof if correction is None else correction)
    return _divided(total, freedom * (freedom > 0))


def root_of_squares(total: Any) -> Any:
    """Take a square root whose slope at 0 is 0, as a norm's is."""
    return np.where(total == 0, 0, np.sqrt(total))[()]


@implements(np.std, samples=_SAMPLES)
def std(a: Any, axis: Any = None, dtype: Any = None, **options: Any) -> Any:
    return root_of_squares(np.var(a, axis, dtype, **options))


@implements(np.average, samples=[sample(arr(3, 4), 1, arr(4, domain="positive"))])
def average(a: Any, axis: Any = None, weights: Any = None, *, keepdims: bool = False) -> Any:
    if weights is None:
        return np.mean(a, axis, keepdims=keepdims)
    if np.shape(weights) != a.shape:
        axes = axes_of(a.ndim, axis)
        if axis is None or np.shape(weights) != tuple(a.shape[k] for k in axes):
            raise ValueError("the shape of the weights must be that of `a`, or of its given axes")
        sizes = [n if k in axes else 1 for k, n in enumerate(a.shape)]
        weights = np.transpose(weights, np.argsort(axes)).reshape(sizes)
    scale = np.sum(weights, axis, keepdims=keepdims)
    if np.any(scale == 0):
        raise ZeroDivisionError("Weights sum to zero, can't be normalized")
    return np.sum(a * weights, axis, keepdims=keepdims) / scale


@implements(np.ptp, samples=_SAMPLES[:2])
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


@implements(np.nansum, samples=_GAPS)
def nansum(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))


@implements(np.nanmean, samples=_GAPS)
def nanmean(a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False) -> Any:
    return np.mean(a, axis, dtype, keepdims=keepdims, where=~np.isnan(a))
