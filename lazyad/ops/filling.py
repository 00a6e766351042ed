"""Functions that change an array in place."""

from typing import Any

import numpy as np

from lazyad.errors import ConversionError, located
from lazyad.graph.handles import ArrayNode
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import MASK, arr, implements, sample
from lazyad.ops.indexing import ADD_AT
from lazyad.ops.joining import as_array
from lazyad.ops.selection import as_operand, index_along
from lazyad.ops.subscripts import assign, nonzero


def destination(array: Any) -> Any:
    """Return `array` if a node can be stored in it."""
    if not isinstance(array, ArrayNode):
        raise ConversionError(
            located(
                "a node cannot be stored in a plain array, which would lose its place in the graph",
                "Write `a = a + node` for `a += node`, or make the array with np.zeros_like(node)"
                "\nor inside the transformed function or lazyad.trace().",
            )
        )
    return array


@implements(np.copyto, samples=[sample(arr(3, 4), arr(4), where=MASK)])
def copyto(dst: Any, src: Any, casting: Any = "same_kind", where: Any = True) -> None:
    src = as_operand(src)
    dtype = src.dtype if hasattr(src, "dtype") else np.result_type(src, dst.dtype)
    if not np.can_cast(dtype, dst.dtype, casting):
        raise TypeError(
            f"Cannot cast from {dtype} to {dst.dtype} according to the rule {casting!r}"
        )
    destination(dst)[...] = src if where is True else np.where(where, cast(src, dst.dtype), dst)


def _cycled(values: Any, count: int) -> Any:
    return np.take(values, np.arange(count) % values.size)


@implements(np.put, arrays=3, samples=[sample(arr(3, 4), [0, 7, -1], arr(2))])
def put(a: Any, ind: Any, v: Any) -> None:
    ind = cast(ind.ravel(), np.intp)
    # Leaving the first coordinate unwrapped lets a bad position raise.
    coordinates = []
    for n in a.shape[:0:-1]:
        ind, last = np.divmod(ind, n)
        coordinates.append(last)
    if v.size:
        destination(a)[(ind, *reversed(coordinates))] = _cycled(v, ind.size)


@implements(
    np.put_along_axis, arrays=2, samples=[sample(arr(2, 4), np.array([[3], [0]]), arr(), 1)]
)
def put_along_axis(arr: Any, indices: Any, values: Any, axis: int) -> None:
    destination(arr)[index_along(arr.shape, indices, axis)] = values


@implements(np.putmask, arrays=3, samples=[sample(arr(3, 4), MASK, arr(5))])
def putmask(a: Any, /, mask: Any, values: Any) -> None:
    copyto(a, _cycled(values, a.size).reshape(a.shape), where=mask.reshape(a.shape))


@implements(np.place, arrays=3, samples=[sample(arr(3, 4), MASK, arr(3))])
def place(arr: Any, mask: Any, vals: Any) -> None:
    target = destination(arr) if arr.ndim else destination(arr)[None]
    index = nonzero(mask.reshape(target.shape))
    target[index] = _cycled(vals, index[0].size)


@implements(np.fill_diagonal, arrays=2, samples=[sample(arr(3, 4), arr(2)), sample(arr(3, 3), 0.0)])
def fill_diagonal(a: Any, val: Any) -> None:
    if a.ndim < 2 or (a.ndim > 2 and len(set(a.shape)) > 1):
        raise ValueError("array must be 2-d, or have more axes that are all of equal length")
    steps = np.arange(min(a.shape))
    destination(a)[(steps,) * a.ndim] = val if not val.ndim else _cycled(val, len(steps))


def ufunc_at(ufunc: Any, a: Any, indices: Any, *operands: Any) -> None:
    """Run `ufunc.at`, which applies every occurrence of a repeated index."""
    destination(a)
    values = [as_array(operand) for operand in operands]
    if ufunc in (np.add, np.subtract):
        return assign(a, indices, values[0] if ufunc is np.add else -values[0], ADD_AT)
    # Each round takes the next occurrence of every position, so that none repeats within it.
    numbered = np.arange(a.size).reshape(a.shape)
    plain = tuple(np.asarray(i) if isinstance(i, ArrayNode) else i for i in np.index_exp[indices])
    positions = numbered[plain]
    values = [np.broadcast_to(value, positions.shape).ravel() for value in values]
    positions, pending = positions.ravel(), np.arange(positions.size)
    while pending.size:
        _, first = np.unique(positions[pending], return_index=True)
        chosen, pending = pending[first], np.delete(pending, first)
        index = np.unravel_index(positions[chosen], a.shape)
        a[index] = ufunc(a[index], *(value[chosen] for value in values))
    return None
