"""New arrays, and questions about an array's type that need none of its values."""

from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape, stand_in
from lazyad.graph.devices import OnDevice
from lazyad.graph.handles import ArrayNode, PythonNumber, wrap
from lazyad.graph.nodes import leaf
from lazyad.ops.aliasing import base_of, layout_of
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.selection import as_operand
from lazyad.ops.views import as_shape


def zeros_beside(shape: Shape, dtype: Any) -> Any:
    """Return zeros that nodes can be stored in."""
    return wrap(leaf(np.zeros(shape, dtype)))


@implements(np.zeros_like, samples=[sample(arr(3, 4)), sample(arr(3), int, shape=(2, 2))])
def zeros_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    if place := a.node.device if isinstance(a, ArrayNode) else None:
        zeros = place.zeros(
            a.shape if shape is None else as_shape(shape), np.dtype(dtype or a.dtype)
        )
        return wrap(leaf(OnDevice(place, zeros)))
    return wrap(leaf(np.zeros_like(layout_of(a), dtype, order, shape=shape)))  # type: ignore[call-overload]


implements(np.empty_like, samples=[])(zeros_like)


@implements(np.full_like, samples=[sample(arr(3, 4), arr(4)), sample(arr(3), 2.5)])
def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    result = zeros_like(a, dtype, order, shape=shape)
    result[...] = fill_value
    return result


@implements(np.ones_like, samples=[sample(arr(3, 4))])
def ones_like(
    a: Any,
    dtype: Any = None,
    order: str = "K",
    subok: bool = True,
    shape: Any = None,
    *,
    device: Any = None,
) -> Any:
    return full_like(a, 1, dtype, order, shape=shape)


@implements(
    np.linspace,
    arrays=0,
    samples=[sample(arr(), arr(), 5), sample(arr(3), 1.0, 4, False, True, axis=-1)],
)
def linspace(
    start: Any,
    stop: Any,
    num: int = 50,
    endpoint: bool = True,
    retstep: bool = False,
    dtype: Any = None,
    axis: int = 0,
) -> Any:
    start, stop = as_operand(start), as_operand(stop)
    intervals = num - 1 if endpoint else num
    step = np.subtract(stop, start) / max(intervals, 1)
    counts = np.arange(num, dtype=step.dtype).reshape((num,) + (1,) * step.ndim)
    points = counts * step + start
    if endpoint and num > 1:
        points[-1] = stop
    if dtype is not None:
        points = (np.floor(points) if np.dtype(dtype).kind in "iu" else points).astype(dtype)
    points = np.moveaxis(points, 0, axis)
    return (points, step if intervals > 0 else np.nan) if retstep else points


def _typed(value: Any) -> Any:
    if isinstance(value, PythonNumber):
        return value.dtype.type(0).item()
    return stand_in(value.shape, value.dtype) if isinstance(value, ArrayNode) else value


def _by_type_alone(function: Any) -> None:
    @implements(function, samples=[], arrays=0)
    def query(*args: Any, **kwargs: Any) -> Any:
        return function(*map(_typed, args), **{key: _typed(v) for key, v in kwargs.items()})


for _function in (
    *(np.shape, np.ndim, np.size, np.result_type, np.can_cast, np.common_type),
    *(np.iscomplexobj, np.isrealobj, np.triu_indices_from, np.tril_indices_from),
    np.diag_indices_from,
    np.einsum_path,
):
    _by_type_alone(_function)


def _by_memory(function: Any) -> None:
    @implements(function, samples=[], arrays=2)
    def query(a: Any, b: Any, /, *args: Any, **kwargs: Any) -> Any:
        return base_of(a) is base_of(b) and function(layout_of(a), layout_of(b), *args, **kwargs)


_by_memory(np.shares_memory)
_by_memory(np.may_share_memory)
