"""Choosing elements: by condition, by position and by rank."""

import inspect
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.graph.arrays import PYTHON_NUMBERS
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import leaf
from lazyad.graph.record import call
from lazyad.ops.aliasing import following
from lazyad.ops.arithmetic import IMAG, REAL, WHERE, cast
from lazyad.ops.declare import MASK, arr, implements, primitive, sample
from lazyad.ops.joining import as_array
from lazyad.ops.markers import checked
from lazyad.ops.subscripts import nonzero, subscript
from lazyad.ops.views import along

_POSITIONS = np.array([2, 0, -1, 1])


def as_operand(data: Any) -> Any:
    """Like as_array, but a Python number keeps its weak type."""
    return data if isinstance(data, ArrayNode) or type(data) in PYTHON_NUMBERS else as_array(data)


@implements(np.where, arrays=1, samples=[sample(MASK, arr(3, 4), arr(4)), sample(MASK, arr(), 0)])
def where(condition: Any, /, *choices: Any) -> Any:
    if not choices:
        return nonzero(condition)
    if len(choices) != 2:
        raise ValueError("either both or neither of x and y should be given")
    return call(WHERE, condition, *map(as_operand, choices))


implements(np.nonzero, samples=[sample(arr(3, 4, domain="index"))])(nonzero)
implements(np.flatnonzero, samples=[sample(arr(3, 4, domain="index"))])(
    lambda a: nonzero(a.ravel())[0]
)


@implements(np.select, arrays=0, samples=[sample([MASK, MASK[::-1]], [arr(3, 4), arr(4)], 0.5)])
def select(condlist: Any, choicelist: Any, default: Any = 0) -> Any:
    result = default
    for condition, choice in reversed(list(zip(condlist, choicelist, strict=True))):
        result = np.where(condition, choice, result)
    return result


@implements(np.clip, samples=[sample(arr(3, 4), -1, arr(4, domain="positive"))])
def clip(a: Any, a_min: Any = None, a_max: Any = None, *, min: Any = None, max: Any = None) -> Any:
    low, high = (min if a_min is None else a_min), (max if a_max is None else a_max)
    raised = a if low is None else np.maximum(a, low)
    if high is None:
        return np.positive(a) if low is None else raised
    return np.minimum(raised, high)


@implements(np.nan_to_num, samples=[sample(arr(3, 4, domain="gaps"), nan=2.0)])
def nan_to_num(x: Any, *, nan: Any = 0.0, posinf: Any = None, neginf: Any = None) -> Any:
    if x.dtype.kind == "c":
        parts = [
            nan_to_num(part, nan=nan, posinf=posinf, neginf=neginf) for part in (x.real, x.imag)
        ]
        return parts[0] + 1j * parts[1]
    if x.dtype.kind != "f":
        return np.copy(x)[()]
    limits = np.finfo(x.dtype)
    x = np.where(x == np.inf, limits.max if posinf is None else posinf, x)
    x = np.where(x == -np.inf, limits.min if neginf is None else neginf, x)
    return cast(np.where(np.isnan(x), nan, x), limits.dtype)[()]


@implements(np.real, samples=[sample(arr(3, domain="complex")), sample(arr(3))])
def real(val: Any) -> Any:
    return following(REAL, val, (), {}) if val.dtype.kind == "c" else val


@implements(np.imag, samples=[sample(arr(3, domain="complex")), sample(arr(3))])
def imag(val: Any) -> Any:
    return following(IMAG, val, (), {}) if val.dtype.kind == "c" else np.zeros_like(val)[()]


def _wrapped_or_clipped(indices: Any, size: int, mode: str) -> Any:
    if mode not in ("clip", "raise", "wrap"):
        raise ValueError(f"clipmode must be one of 'clip', 'raise', or 'wrap' (got {mode!r})")
    if mode == "raise":
        return indices
    return indices % size if mode == "wrap" else np.clip(indices, 0, size - 1)


@implements(
    np.take,
    arrays=2,
    samples=[sample(arr(3, 4), _POSITIONS, axis=-1), sample(arr(5), 4 * _POSITIONS, mode="wrap")],
)
def take(a: Any, indices: Any, axis: int | None = None, *, mode: str = "raise") -> Any:
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    indices = indices.astype(np.intp, casting="same_kind" if indices.size else "unsafe")
    indices = _wrapped_or_clipped(indices, a.shape[axis], mode)
    return subscript(a, along(axis, as_array(indices)[...]))


def index_along(shape: Any, indices: Any, axis: int) -> tuple[Any, ...]:
    """Return the index that take_along_axis and put_along_axis use."""
    if indices.ndim != len(shape):
        raise ValueError("`indices` and `arr` must have the same number of dimensions")
    index = list(np.ix_(*map(np.arange, shape)))
    index[normalize_axis_index(axis, len(shape))] = indices
    return tuple(index)


@implements(np.take_along_axis, arrays=2, samples=[sample(arr(4, 3), _POSITIONS[:, None], 1)])
def take_along_axis(arr: Any, indices: Any, axis: int | None = -1) -> Any:
    arr, axis = (arr.ravel(), 0) if axis is None else (arr, axis)
    return subscript(arr, index_along(arr.shape, indices, axis))


@implements(np.compress, arrays=2, samples=[sample(MASK[0], arr(3, 4), axis=1)])
def compress(condition: Any, a: Any, axis: int | None = None) -> Any:
    return take(a, nonzero(condition)[0], axis)


@implements(np.extract, arrays=2, samples=[sample(MASK, arr(3, 4))])
def extract(condition: Any, arr: Any) -> Any:
    return compress(condition.ravel(), arr)


@implements(
    np.choose,
    samples=[sample(_POSITIONS % 3, [arr(4), arr(4), arr()])]
    + [sample(_POSITIONS, [arr(4), arr()], mode=mode) for mode in ("wrap", "clip")],
)
def choose(a: Any, choices: Any, *, mode: str = "raise") -> Any:
    a, *options = np.broadcast_arrays(a, *map(as_array, choices))
    a = _wrapped_or_clipped(a.astype(np.intp, casting="same_kind"), len(options), mode)
    if mode == "raise":
        a = checked(a, (a < 0) | (a >= len(options)), ValueError, "invalid entry in choice array")
    return take_along_axis(np.stack(options), a[None], 0)[0]


def in_reverse_order(keys: Any, dtype: Any) -> Any:
    """Return keys that sort the other way round, but for NaN, which stays last."""
    return -keys if dtype.kind in "fc" else ~keys


def _ranking(function: Any, *arguments: Any) -> None:
    operator = primitive(function, "ranking", lambda a, **_: (a.shape, np.dtype(np.intp)))
    signature = inspect.signature(function)

    @implements(function, samples=[sample(arr(3, 2), *arguments), sample(arr(4), *arguments, None)])
    def ranking(a: Any, *args: Any, **kwargs: Any) -> Any:
        _, *settings = signature.bind(a, *args, **kwargs).arguments.items()
        params = {key: np.array(v) if key == "kth" else v for key, v in settings}
        axis: Any = params.pop("axis", -1)
        a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
        return call(operator, a, axis=axis, **params)


_ranking(np.argsort)
_ranking(np.argpartition, 1)


@implements(np.sort, samples=[sample(arr(3, 4)), sample(arr(3, 4), axis=None)])
def sort(a: Any, axis: int | None = -1, *args: Any, **options: Any) -> Any:
    return take_along_axis(a, np.argsort(a, axis, *args, **options), axis)


@implements(np.partition, samples=[sample(arr(3, 2), 1)])
def partition(a: Any, kth: Any, axis: int | None = -1, *args: Any, **options: Any) -> Any:
    return take_along_axis(a, np.argpartition(a, kth, axis, *args, **options), axis)


SEARCH = primitive(np.searchsorted, "search", lambda a, v, side: (v.shape, np.dtype(np.intp)))
_TABLE = np.array([-1, -0.5, 0, 0, 1, 2, np.nan])


@implements(
    np.searchsorted,
    arrays=2,
    samples=[
        sample(_TABLE, arr(3, 4, domain="gaps")),
        sample(_TABLE, arr(11, domain="index"), "right"),
        sample(_TABLE[5::-1], arr(), sorter=np.arange(6)[::-1]),
    ],
)
def searchsorted(a: Any, v: Any, side: str = "left", sorter: Any = None) -> Any:
    if a.ndim != 1 or (sorter is not None and np.shape(sorter) != a.shape):
        raise ValueError("searchsorted needs a 1-d array, and a sorter of the same length")
    return call(SEARCH, a if sorter is None else subscript(a, sorter), v, side=side)


@implements(np.bincount, samples=[sample(arr(6, domain="index"), arr(6), minlength=5)])
def bincount(x: Any, /, weights: Any = None, minlength: int = 0) -> Any:
    if x.ndim != 1 or x.dtype.kind not in "biu" or np.any(x < 0):
        raise ValueError("bincount needs a 1-d array of non-negative integers")
    length = int(np.maximum(np.max(x) + 1, minlength)) if x.size else minlength
    weights = np.ones(x.shape, np.intp) if weights is None else cast(as_array(weights), np.float64)
    counts = wrap(leaf(np.zeros(length, weights.dtype)))
    np.add.at(counts, cast(x, np.intp), weights)
    return counts
