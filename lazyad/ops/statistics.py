"""Means, variances and their kin, written on the reductions."""

from math import prod
from typing import Any

import numpy as np

from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import MASK, arr, implements, sample
from lazyad.ops.reductions import FOLDS, as_rows, axes_of
from lazyad.ops.squares import root_of, squared_magnitude

_SAMPLES = [sample(arr(3, 4)), sample(arr(2, 3, 4), (0, -1), keepdims=True)]
_SAMPLES += [sample(arr(3, 4), axis=1, where=MASK)]
_GAPS = [sample(arr(3, 4, domain="gaps"), 1)]
_sum = FOLDS[np.add, "reduce"]


def _count(a: Any, axis: Any, keepdims: bool, where: Any) -> Any:
    if where is not True:
        return np.sum(np.broadcast_to(where, a.shape), axis, keepdims=keepdims)
    return prod(a.shape) if axis is None else prod(a.shape[k] for k in axes_of(a.ndim, axis))


def _divided(total: Any, count: Any) -> Any:
    return total / (count if isinstance(count, int | float) else cast(count, total.real.dtype))


@implements(np.mean, samples=_SAMPLES)
def mean(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, where: Any = True
) -> Any:
    if dtype is None and where is True and a.dtype.char in "fd":
        return _sum(a, axis, None, None, keepdims) / _count(a, axis, keepdims, where)
    if dtype is None and a.dtype == np.float16:
        return cast(mean(a, axis, np.float32, keepdims=keepdims, where=where), np.float16)
    if dtype is None and a.dtype.kind in "biu":
        dtype = np.float64
    total = np.sum(a, axis, dtype, keepdims=keepdims, where=where)
    return cast(_divided(total, _count(a, axis, keepdims, where)), total.dtype)


def _deviations(
    a: Any,
    axis: Any,
    dtype: Any,
    *,
    ddof: float = 0,
    where: Any = True,
    mean: Any = None,
    correction: float | None = None,
    keepdims: bool,
) -> tuple[Any, Any, Any]:
    """Return the variance, the deviations from the mean, and the degrees of freedom."""
    deviation = a - (np.mean(a, axis, dtype, keepdims=True, where=where) if mean is None else mean)
    if where is not True:
        deviation = np.where(where, deviation, 0)
    total = np.sum(squared_magnitude(deviation), axis, dtype, keepdims=keepdims)
    freedom = _count(a, axis, keepdims, where) - (ddof if correction is None else correction)
    return _divided(total, freedom := freedom * (freedom > 0)), deviation, freedom


@implements(np.var, samples=[*_SAMPLES, sample(arr(3, 4), 0, ddof=1)])
def var(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **options: Any
) -> Any:
    return _deviations(a, axis, dtype, keepdims=keepdims, **options)[0]


@implements(np.std, samples=_SAMPLES)
def std(
    a: Any, axis: Any = None, dtype: Any = None, *, keepdims: bool = False, **options: Any
) -> Any:
    parts = _deviations(a, axis, dtype, keepdims=True, **options)
    return root_of(*parts, axes_of(a.ndim, axis), keepdims)


@implements(np.ptp, samples=_SAMPLES[:2])
def ptp(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.max(a, axis, keepdims=keepdims) - np.min(a, axis, keepdims=keepdims)


def _skipping_nan(function: Any, plain: Any) -> None:
    implements(function, samples=_GAPS)(
        lambda a, *args, where=True, **options: plain(
            a, *args, where=~np.isnan(a) & where, **options
        )
    )


def _replacing_nan(function: Any, plain: Any, identity: int) -> None:
    implements(function, samples=_GAPS)(
        lambda a, *args, **options: plain(np.where(np.isnan(a), identity, a), *args, **options)
    )


_skipping_nan(np.nanmean, np.mean)
_skipping_nan(np.nanvar, np.var)
_skipping_nan(np.nanstd, np.std)
_replacing_nan(np.nansum, np.sum, 0)
_replacing_nan(np.nanprod, np.prod, 1)
_replacing_nan(np.nancumsum, np.cumsum, 0)
_replacing_nan(np.nancumprod, np.cumprod, 1)


def _extremum_skipping_nan(function: Any, plain: Any, ufunc: Any, worst: float) -> None:
    @implements(function, samples=_GAPS)
    def extremum(
        a: Any, axis: Any = None, *, keepdims: bool = False, initial: Any = None, where: Any = True
    ) -> Any:
        counts = ~np.isnan(a) & where
        if a.dtype.kind not in "fc":
            options = {} if initial is None else {"initial": initial}
            return plain(a, axis, keepdims=keepdims, where=where, **options)
        start = worst if initial is not None and 0 in a.shape else None
        best = plain(np.where(counts, a, worst), axis, keepdims=keepdims, initial=start)
        best = np.where(np.any(counts, axis, keepdims=keepdims), best, np.nan)[()]
        return best if initial is None else ufunc(best, initial)

    FOLDS[ufunc, "reduce"] = extremum


_extremum_skipping_nan(np.nanmax, np.max, np.fmax, -np.inf)
_extremum_skipping_nan(np.nanmin, np.min, np.fmin, np.inf)


@implements(np.median, samples=[sample(arr(7)), sample(arr(2, 3, 4), (0, 2), keepdims=True)])
def median(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    axes = axes_of(a.ndim, axis)
    rows = np.sort(as_rows(a, axes))
    n = rows.shape[-1]
    middle = np.mean(rows[..., (n - 1) // 2 : n // 2 + 1], -1)
    if n and a.dtype.kind in "fc":
        middle = np.where(np.isnan(rows[..., -1]), rows[..., -1], middle)[()]
    return np.expand_dims(middle, axes) if keepdims else middle


@implements(np.nanmedian, samples=_GAPS)
def nanmedian(
    a: Any, axis: Any = None, *, overwrite_input: bool = False, keepdims: bool = False
) -> Any:
    axes = axes_of(a.ndim, axis)
    if not a.size:
        return median(a, axis, keepdims=keepdims)
    rows = np.sort(as_rows(a, axes))  # NaN goes last
    count = np.sum(~np.isnan(rows), -1, keepdims=True)
    middles = np.concatenate([(count - 1) // 2, count // 2], -1)
    middle = np.mean(np.take_along_axis(rows, middles, -1), -1)
    return np.expand_dims(middle, axes) if keepdims else middle


if hasattr(np, "minmax"):  # NumPy 2.6

    @implements(np.minmax, samples=[sample(arr(3, 4), 1), sample(arr(5), initial=(0.1, 0.2))])
    def minmax(a: Any, axis: Any = None, *, initial: Any = None, **options: Any) -> Any:
        low, high = initial if isinstance(initial, tuple) else (initial, initial)
        return np.min(a, axis, initial=low, **options), np.max(a, axis, initial=high, **options)
