"""Ops that rearrange an array without copying it."""

from collections.abc import Sequence
from functools import lru_cache
from math import prod
from operator import index as as_int
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from lazyad.graph.arrays import Shape, stand_in
from lazyad.graph.gradients import Structured, zeros_for
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Method
from lazyad.graph.record import call
from lazyad.ops.aliasing import layout_of, view_of
from lazyad.ops.declare import (
    arr,
    broadcasting,
    by_running,
    implements,
    primitive,
    sample,
)
from lazyad.ops.indexing import ARRAY, Scattered

_CHEAPER_TO_FILL = 8192
_SHORT_ROW, _MANY_ROWS = 4, 256


def _transpose(x: Any, *, axes: tuple[int, ...]) -> Any:
    return x.transpose(axes)


def _reshape(x: Any, *, shape: Shape) -> Any:
    return x.reshape(shape)


def _diagonal(x: Any, *, offset: int, writeable: bool) -> Any:
    return np.einsum("...ii->...i", x) if writeable else x.diagonal(offset, -2, -1)


class OnDiagonal(Structured):
    """A gradient that is zero off one diagonal."""

    __slots__ = ("grad", "offset")

    def __init__(self, grad: Any, offset: int) -> None:
        self.grad, self.offset = grad, offset

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        grad, row, column = self.grad, max(-self.offset, 0), max(self.offset, 0)
        if total is None and type(grad) is ndarray and grad.size:
            total, (*batch, m, n) = zeros_for(target), target.shape
            total.reshape(*batch, m * n)[..., row * n + column :: n + 1][..., : grad.shape[-1]] = (
                grad
            )
            return total
        steps = np.arange(grad.shape[-1])
        scattered = Scattered(grad, (steps + row, steps + column), (..., ARRAY, ARRAY))
        return scattered.add_to(total, target, owned, grad_owned)


def _inverse(axes: Sequence[int]) -> list[int]:
    return sorted(range(len(axes)), key=axes.__getitem__)


def _view(function: Any, forward: Any, rule: Any) -> Any:
    return primitive(
        function, "view", by_running(forward), rule, reads="-", forward=forward, gives_array=True
    )


TRANSPOSE = _view(np.transpose, _transpose, lambda g, y, x, axes: g.transpose(_inverse(axes)))
RESHAPE = _view(np.reshape, _reshape, lambda g, y, x, shape: g.reshape(x.shape))
BROADCAST = _view(np.broadcast_to, np.broadcast_to, lambda g, y, x, shape: g)
DIAGONAL = _view(np.diagonal, _diagonal, lambda g, y, x, offset, writeable: OnDiagonal(g, offset))
COPY = broadcasting(np.copy, lambda g, y, x, order: g, reads="-", trait=Method, gives_array=True)


def as_shape(shape: Any) -> Shape:
    return (
        tuple(map(as_int, shape))
        if type(shape) is tuple or np.iterable(shape)
        else (as_int(shape),)
    )


def has_short_rows(shape: Shape) -> bool:
    """Tell whether NumPy is quicker column by column: its cost per row is that of many elements."""
    return len(shape) > 1 and 1 < shape[-1] <= _SHORT_ROW and prod(shape) >= _MANY_ROWS * shape[-1]


def spread(g: Any, shape: Shape) -> Any:
    """Broadcast a gradient; np.broadcast_to costs more than filling a small array."""
    if isinstance(g, ArrayNode):
        return view_of(BROADCAST, g, (), {"shape": shape})
    is_by_columns = g.size > 1 and g.shape[-1] == 1 and has_short_rows(shape)
    if prod(shape) > _CHEAPER_TO_FILL and not is_by_columns:
        return np.broadcast_to(g, shape)
    result = np.empty(shape, g.dtype)
    if is_by_columns:
        for k in range(shape[-1]):
            result[..., k] = g[..., 0]
    else:
        result[...] = g
    return result


@implements(np.copy, samples=[sample(arr(3, 4)), sample(arr(3, 4), order="F")])
def copy(a: Any, order: str = "K", subok: bool = False) -> Any:
    return call(COPY, a, order=order)


@implements(np.transpose, samples=[sample(arr(2, 3, 4)), sample(arr(2, 3, 4), (1, -1, 0))])
def transpose(a: Any, axes: Any = None) -> Any:
    ndim = len(a.shape)
    order = range(ndim - 1, -1, -1) if axes is None else normalize_axis_tuple(axes, ndim)
    return view_of(TRANSPOSE, a, (), {"axes": tuple(order)})


@implements(np.swapaxes, samples=[sample(arr(2, 3, 4), 0, -1)])
def swapaxes(a: Any, axis1: int, axis2: int) -> Any:
    order = list(range(len(a.shape)))
    i, j = normalize_axis_index(axis1, len(order)), normalize_axis_index(axis2, len(order))
    order[i], order[j] = j, i
    return view_of(TRANSPOSE, a, (), {"axes": tuple(order)})


@implements(np.matrix_transpose, np.linalg.matrix_transpose, samples=[sample(arr(2, 3, 4))])
def matrix_transpose(x: Any, /) -> Any:
    return swapaxes(x, -1, -2)


@implements(np.moveaxis, samples=[sample(arr(2, 3, 4), (0, 1), (-1, 0))])
def moveaxis(a: Any, source: Any, destination: Any) -> Any:
    ends = [k if type(k) is int else as_shape(k) for k in (source, destination)]
    return view_of(TRANSPOSE, a, (), {"axes": _moved_order(len(a.shape), *ends)})


@lru_cache(maxsize=256)
def _moved_order(ndim: int, source: Any, destination: Any) -> Shape:
    return np.moveaxis(stand_in(tuple(range(ndim)), bool), source, destination).shape  # type: ignore[no-any-return]


def _is_fortran(a: Any, order: str) -> bool:
    if order not in ("C", "F", "A"):
        raise ValueError(f"order must be one of 'C', 'F' or 'A' (got {order!r})")
    return order == "F" or (order == "A" and layout_of(a).flags.fnc)


@implements(np.reshape, samples=[sample(arr(3, 4), (2, -1)), sample(arr(3, 4), (2, 6), order="F")])
def reshape(a: Any, /, shape: Any, order: str = "C", *, copy: bool | None = None) -> Any:
    shape = as_shape(shape)
    if order != "C" and _is_fortran(a, order):
        return reshape(a.T, shape[::-1], copy=copy).T
    layout = layout_of(a)
    if copy:
        return call(RESHAPE, np.copy(a, order="C"), shape=shape)
    if not layout.flags.c_contiguous:
        try:
            layout.reshape(shape, copy=False)
        except ValueError:
            if copy is False:
                raise
            return call(RESHAPE, a, shape=shape)
    return view_of(RESHAPE, a, (), {"shape": shape})


@implements(np.ravel, samples=[sample(arr(3, 4)), sample(arr(3, 4), "F"), sample(arr(3, 4), "K")])
def ravel(a: Any, order: str = "C") -> Any:
    if order == "K":
        strides = layout_of(a).strides
        a = transpose(a, sorted(range(a.ndim), key=lambda axis: -abs(strides[axis])))
    elif order != "C" and _is_fortran(a, order):
        a = a.T
    if layout_of(a).flags.c_contiguous:
        return view_of(RESHAPE, a, (), {"shape": (-1,)})
    return call(RESHAPE, a, shape=(-1,))


@implements(np.squeeze, samples=[sample(arr(1, 3, 1)), sample(arr(1, 3, 1), axis=-1)])
def squeeze(a: Any, axis: Any = None) -> Any:
    return reshape(a, stand_in(a.shape, bool).squeeze(axis).shape)


@implements(np.expand_dims, samples=[sample(arr(3, 4), 1), sample(arr(3, 4), (0, -1))])
def expand_dims(a: Any, axis: Any) -> Any:
    return reshape(a, np.expand_dims(stand_in(a.shape, bool), axis).shape)


def _at_least(function: Any) -> None:
    @implements(function, samples=[sample(arr()), sample(arr(3), arr(2, 3))], arrays=64)
    def at_least(*arrays: Any) -> Any:
        shapes = [function(stand_in(a.shape, bool)).shape for a in arrays]
        found = [a if a.shape == s else reshape(a, s) for a, s in zip(arrays, shapes, strict=True)]
        return found[0] if len(found) == 1 else tuple(found)


_function: Any
for _function in np.atleast_1d, np.atleast_2d, np.atleast_3d:
    _at_least(_function)


@implements(np.broadcast_to, samples=[sample(arr(3, 1), (2, 3, 4))])
def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Any:
    return view_of(BROADCAST, array, (), {"shape": as_shape(shape)})


@implements(np.broadcast_arrays, samples=[sample(arr(3, 1), arr(4))], arrays=64)
def broadcast_arrays(*args: Any, subok: bool = False) -> tuple[Any, ...]:
    shape = np.broadcast_shapes(*(a.shape for a in args))
    return tuple(a if a.shape == shape else broadcast_to(a, shape) for a in args)


@implements(np.diagonal, samples=[sample(arr(3, 4), 1), sample(arr(2, 3, 4), -1, -2, 0)])
def diagonal(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1) -> Any:
    if (ndim := len(a.shape)) < 2:
        raise ValueError("diag requires an array of at least two dimensions")
    if (axis1, axis2) not in ((-2, -1), (ndim - 2, ndim - 1)):
        a = moveaxis(a, (axis1, axis2), (-2, -1))
    return view_of(DIAGONAL, a, (), {"offset": as_int(offset), "writeable": False})


@implements(np.flip, samples=[sample(arr(3, 4)), sample(arr(2, 3, 4), axis=(0, -1))])
def flip(m: Any, axis: Any = None) -> Any:
    axes = range(m.ndim) if axis is None else normalize_axis_tuple(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if k in axes else None) for k in range(m.ndim))]


implements(np.flipud, samples=[sample(arr(3, 4))])(lambda m: flip(m, 0))
implements(np.fliplr, samples=[sample(arr(3, 4))])(lambda m: flip(m, 1))


def along(axis: int, item: Any) -> tuple[Any, ...]:
    """Return the index that applies `item` to one axis."""
    return (*(slice(None),) * axis, item) if axis >= 0 else (..., item, *(slice(None),) * ~axis)


def _splitter(function: Any, *arguments: Any) -> None:
    @implements(function, samples=[sample(arr(2, 4, 2), *arguments)])
    def split(ary: Any, *args: Any, **kwargs: Any) -> Any:
        # NumPy checks the arguments, and shows which axis they split.
        pieces = function(stand_in(ary.shape, bool), *map(_plain, args), **kwargs)
        changed = [k for k, n in enumerate(ary.shape) if any(p.shape[k] != n for p in pieces)]
        if not changed:
            return [ary[...] for _ in pieces]
        axis, size = changed[0], ary.shape[changed[0]]
        cuts = _plain(args[0] if args else kwargs["indices_or_sections"])
        spans = np.array_split(np.arange(size), cuts)
        return [ary[along(axis, slice(s[0], s[-1] + 1) if s.size else slice(0))] for s in spans]


def _plain(value: Any) -> Any:
    return np.asarray(value) if isinstance(value, ArrayNode) else value


_splitter(np.split, [1, 3], 1)
_splitter(np.array_split, 3, -2)
for _function in np.hsplit, np.vsplit, np.dsplit:
    _splitter(_function, 2)


@implements(np.unstack, samples=[sample(arr(3, 4), axis=1)])
def unstack(x: Any, /, *, axis: int = 0) -> tuple[Any, ...]:
    return tuple(moveaxis(x, axis, 0))
