"""`reduce`, `accumulate` and `reduceat` for any ufunc, written as calls of that ufunc."""

from typing import Any

import numpy as np

from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import SAMPLES, arr, sample
from lazyad.ops.reductions import as_rows, axes_of

# These may be regrouped, so that a fold takes a logarithmic number of calls.
_ASSOCIATIVE = {
    *("maximum", "minimum", "fmax", "fmin", "hypot", "logaddexp", "logaddexp2", "gcd", "lcm"),
    *("logical_and", "logical_or", "logical_xor", "bitwise_and", "bitwise_or", "bitwise_xor"),
}

SAMPLES[np.subtract.reduce] = [sample(arr(3, 4), axis=1)]
SAMPLES[np.logaddexp.reduce] = [sample(arr(2, 3, 5), axis=(0, 2), keepdims=True)]
SAMPLES[np.maximum.accumulate] = [sample(arr(7, 2))]
SAMPLES[np.divide.accumulate] = [sample(arr(2, 4), axis=-1)]
SAMPLES[np.add.reduceat] = SAMPLES[np.maximum.reduceat] = [sample(arr(7, 2), [0, 3, 1, 4])]


def _prepared(ufunc: Any, a: Any, dtype: Any) -> Any:
    return cast(a, ufunc.reduce(np.ones(2, a.dtype), dtype=dtype).dtype)


def reduce(
    ufunc: Any, a: Any, axis: Any, dtype: Any = None, keepdims: bool = False, initial: Any = None
) -> Any:
    axes = axes_of(a.ndim, axis)
    if len(axes) > 1 and ufunc.__name__ not in _ASSOCIATIVE:
        raise ValueError(f"{ufunc.__name__} is not reorderable, so at most one axis may be given")
    terms = np.moveaxis(as_rows(_prepared(ufunc, a, dtype), axes), -1, 0)
    initial = ufunc.identity if initial is None else initial
    if initial is not None:
        start = np.broadcast_to(np.asarray(initial).astype(terms.dtype), (1, *terms.shape[1:]))
        terms = np.concatenate([start, terms])
    if not len(terms):
        raise ValueError(f"zero-size array to reduction {ufunc.__name__}, which has no identity")
    while ufunc.__name__ in _ASSOCIATIVE and len(terms) > 1:
        even = len(terms) - len(terms) % 2
        terms = np.concatenate([ufunc(terms[0:even:2], terms[1:even:2]), terms[even:]])
    total = terms[0].copy()
    for term in terms[1:]:
        total = ufunc(total, term)
    return np.expand_dims(total, axes) if keepdims else total


def _scan(ufunc: Any, a: Any) -> Any:
    """Accumulate along the first axis, in linear time, from the running totals of the pairs."""
    if len(a) < 2:
        return a
    paired = _scan(ufunc, ufunc(a[:-1:2], a[1::2]))
    result = a.copy()
    result[1::2], result[2::2] = paired, ufunc(paired[: (len(a) - 1) // 2], a[2::2])
    return result


def accumulate(ufunc: Any, a: Any, axis: int, dtype: Any = None) -> Any:
    terms = np.moveaxis(_prepared(ufunc, a, dtype), axis, 0).copy()
    if ufunc.__name__ in _ASSOCIATIVE:
        return np.moveaxis(_scan(ufunc, terms), 0, axis)
    for k in range(1, len(terms)):
        terms[k] = ufunc(terms[k - 1], terms[k])
    return np.moveaxis(terms, 0, axis)


def reduceat(ufunc: Any, a: Any, indices: Any, axis: int, dtype: Any = None) -> Any:
    terms, starts = np.moveaxis(_prepared(ufunc, a, dtype), axis, 0), np.asarray(indices)
    if np.any((starts < 0) | (starts >= len(terms))):
        raise IndexError(
            f"an index is out of bounds in {ufunc.__name__}.reduceat [0, {len(terms)})"
        )
    lengths = np.maximum(np.diff(starts, append=len(terms)), 1)
    result = terms[starts]
    for length in np.unique(lengths[lengths > 1]):
        (chosen,) = np.nonzero(lengths == length)
        result[chosen] = ufunc.reduce(terms[starts[chosen, None] + np.arange(length)], axis=1)
    return np.moveaxis(result, 0, axis)
