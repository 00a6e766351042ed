"""Ops whose result has a length that depends on the values. That length is a guard."""

from typing import Any

import numpy as np

from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.gradient_free import through_numpy
from lazyad.ops.subscripts import subscript

_ONE = [sample(arr(3, 4, domain="index")), sample(arr(5))]
_TWO = [sample(arr(3), arr(4)), sample(arr(3, domain="index"), arr(2, domain="index"))]


@implements(np.unique, samples=[*_ONE, sample(arr(6, domain="index"), True, True, True)])
def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: int | None = None,
    *,
    equal_nan: bool = True,
) -> Any:
    options = {"axis": axis, "equal_nan": equal_nan}
    _, first, *others = through_numpy(np.unique, (ar, True, return_inverse, return_counts), options)
    extras = [first] * return_index + others
    values = np.take(ar, first, axis)
    return (values, *extras) if extras else values


def _named_parts(function: Any, *wanted: bool) -> None:
    result: Any = type(function([0]))

    @implements(function, samples=_ONE[1:])
    def parts(x: Any, /) -> Any:
        return result(*unique(x, *wanted, equal_nan=False))


_named_parts(np.unique_all, True, True, True)
_named_parts(np.unique_inverse, False, True, False)
_named_parts(np.unique_counts, False, False, True)


@implements(np.unique_values, samples=_ONE[1:])
def unique_values(x: Any, /) -> Any:
    return unique(x, equal_nan=False)


@implements(np.union1d, arrays=2, samples=_TWO)
def union1d(ar1: Any, ar2: Any) -> Any:
    return np.unique(np.concatenate([ar1, ar2], axis=None))


@implements(np.setdiff1d, arrays=2, samples=_TWO)
def setdiff1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = ar1.ravel() if assume_unique else np.unique(ar1)
    return subscript(values, ~np.isin(values, ar2))


@implements(np.intersect1d, arrays=2, samples=_TWO)
def intersect1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    values = np.unique(ar1).astype(np.result_type(ar1, ar2))
    return subscript(values, np.isin(values, ar2))


@implements(np.setxor1d, arrays=2, samples=_TWO)
def setxor1d(ar1: Any, ar2: Any, assume_unique: bool = False) -> Any:
    return np.sort(np.concatenate([setdiff1d(ar1, ar2), setdiff1d(ar2, ar1)]))


@implements(np.trim_zeros, samples=[sample(arr(6, domain="index")), sample(arr(4), "b")])
def trim_zeros(filt: Any, trim: str = "fb") -> Any:
    if filt.ndim != 1 or not trim or not set(trim.lower()) <= {"f", "b"}:
        raise ValueError("trim_zeros takes a 1-d node, and 'f', 'b' or 'fb'")
    if not np.any(filt):
        return filt[:0]
    start = np.argmax(filt != 0) if "f" in trim.lower() else 0
    return filt[start : len(filt) - (np.argmax(filt[::-1] != 0) if "b" in trim.lower() else 0)]
