"""The primitives that read, overwrite and add to part of an array.

Their `index` parameter is a tuple in which each array stands as ARRAY; the arrays are inputs.
"""

from collections.abc import Callable, Sequence
from operator import getitem, setitem
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.graph.arrays import Shape, stand_in
from lazyad.graph.gradients import Structured, zeros_for
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.record import call
from lazyad.ops.declare import by_running, primitive

ARRAY = "array"
Index = tuple[Any, ...]


def filled(index: Index, arrays: Sequence[Any]) -> Index:
    """Put the arrays back into an index."""
    rest = iter(arrays)
    return tuple([next(rest) if item is ARRAY else item for item in index])


def spelled_out(index: Sequence[Any], rank: int) -> list[Any]:
    """Give every axis an item. The ellipsis stays, since it keeps index arrays apart."""
    items = list(index) if any(item is ... for item in index) else [*index, ...]
    missing = rank - sum(item is not None and item is not ... for item in items)
    after = items.index(...) + 1
    return items[:after] + [slice(None)] * missing + items[after:]


def block_position(index: Index, ndim: int) -> int:
    """Return where the index arrays' axes stand in the result: in place if adjacent, else first."""
    advanced = [k for k, item in enumerate(index) if item is ARRAY or type(item) is int]
    if advanced[-1] - advanced[0] >= len(advanced):
        return 0
    hidden = ndim - sum(item is not None and item is not ... for item in index)
    return sum(hidden if item is ... else 1 for item in index[: advanced[0]])


def _get(x: Any, *arrays: Any, index: Index) -> Any:
    return x[filled(index, arrays) if arrays else index]


def _set(x: Any, value: Any, *arrays: Any, index: Index) -> Any:
    x[filled(index, arrays) if arrays else index] = value
    return x


def add_at(x: Any, value: Any, *arrays: Any, index: Index) -> Any:
    if arrays:
        np.add.at(x, filled(index, arrays), value)
    else:
        x[index] += value
    return x


def last_writes(*arrays: Any, shape: Shape, index: Index) -> Any:
    """Mark, among writes that may repeat a position, those that stay."""
    index = filled(index, arrays)
    writer = np.empty(shape, np.intp)
    part = writer[index]
    order = np.arange(part.size).reshape(part.shape)
    writer[index] = order
    return writer[index] == order


def _writable(array: Any, target: Node, owned: bool) -> Any:
    if array is None:
        return zeros_for(target)
    if isinstance(array, ArrayNode):
        array.node.is_donatable &= owned
        return array
    return array if owned and type(array) is ndarray else np.array(array)


class Scattered(Structured):
    """A gradient that is zero outside an index."""

    __slots__ = ("arrays", "grad", "index")

    def __init__(self, grad: Any, arrays: Sequence[Any], index: Index) -> None:
        self.grad, self.arrays, self.index = grad, arrays, index

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        grad = self.grad
        if not (self.arrays or isinstance(grad, ArrayNode)):
            if total is None:
                total = zeros_for(target)
                total[self.index] = grad
                return total
            if owned and type(total) is ndarray:
                total[self.index] += grad
                return total
        elif total is None and isinstance(grad, ArrayNode):
            total = wrap(leaf(stand_in(target.shape, target.dtype)))  # the graph keeps these zeros
        total = _writable(total, target, owned)
        return call(ADD_AT, total, grad, *self.arrays, index=self.index)


class _Carried(Scattered):
    """The gradient of a write's result, which goes on to the array as it was before."""

    __slots__ = ()

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        grad = _writable(self.grad, target, grad_owned)
        if self.index is not None:
            grad = call(SETITEM, grad, 0, *self.arrays, index=self.index)
        return grad if total is None else total + grad


def _part_of(g: Any, value: Any, arrays: Sequence[Any], index: Index) -> Any:
    part = call(GETITEM, g, *arrays, index=index)
    if type(part) is ndarray and not (arrays and any(array.ndim for array in arrays)):
        part = part.copy()  # the rest of `g` is about to be changed in place
    spare_axes = len(getattr(value, "shape", ())) - part.ndim
    return part.reshape((1,) * spare_axes + part.shape) if spare_axes > 0 else part


def _written_value_rule(g: Any, y: Any, x: Any, value: Any, *arrays: Any, index: Index) -> Any:
    part = _part_of(g, value, arrays, index)
    if not arrays or all(array.size <= 1 for array in arrays):
        return part
    return np.where(call(LAST_WRITES, *arrays, shape=g.shape, index=index), part, 0)


def _infer_write(x: Node, value: Node, *arrays: Node, index: Index) -> tuple[Shape, Any]:
    part, _ = by_running(_get)(x, *arrays, index=index)
    np.broadcast_to(stand_in(value.shape, bool), (1,) * (len(value.shape) - len(part)) + part)
    return x.shape, x.dtype


def _read_can_raise(x: Node, *arrays: Node, index: Index) -> bool:
    return bool(arrays) and any(array.sources for array in arrays)


def _write_can_raise(x: Node, value: Node, *arrays: Node, index: Index) -> bool:
    if _read_can_raise(x, *arrays, index=index):
        return True
    # A scalar that an array of integers cannot hold is refused, where an array would be cast.
    is_narrowed = x.dtype != value.dtype and x.dtype is not None and x.dtype.kind in "iu"
    return is_narrowed and not value.shape and bool(value.sources)


def _write(function: Callable[..., Any], *rules: Any, **fields: Any) -> Any:
    return primitive(
        function,
        "write",
        _infer_write,
        *rules,
        partial=True,
        in_place=True,
        gives_array=True,
        can_raise=_write_can_raise,
        **fields,
    )


GETITEM = primitive(
    getitem,
    "getitem",
    by_running(_get),
    lambda g, y, x, *arrays, index: Scattered(g, arrays, index),
    reads="b+",
    forward=_get,
    can_raise=_read_can_raise,
    partial=True,
)
SETITEM = _write(
    setitem,
    lambda g, y, x, value, *arrays, index: _Carried(g, arrays, index),
    _written_value_rule,
    reads="c+ c+",
    forward=_set,
)


def set_distinct(x: Any, value: Any, *arrays: Any, index: Index) -> Any:
    """A write to positions of which none repeats, so that its gradient need not look for that."""
    return _set(x, value, *arrays, index=index)


SET_DISTINCT = _write(
    set_distinct,
    SETITEM.rules[0],
    lambda g, y, x, value, *arrays, index: _part_of(g, value, arrays, index),
    reads="c+ c+",
)
ADD_AT = _write(
    add_at,
    lambda g, y, x, value, *arrays, index: _Carried(g, (), None),  # type: ignore[arg-type]
    lambda g, y, x, value, *arrays, index: _part_of(g, value, arrays, index),
    reads="- c+",
    ufunc=np.add,
)


def _infer_last_writes(*arrays: Node, shape: Shape, index: Index) -> tuple[Shape, Any]:
    positions = [stand_in(array.shape, array.dtype) for array in arrays]
    return np.shape(stand_in(shape, bool)[filled(index, positions)]), np.dtype(bool)


LAST_WRITES = primitive(last_writes, "numpy", _infer_last_writes)
