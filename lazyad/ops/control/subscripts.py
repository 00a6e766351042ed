"""Reading a small part of a view straight from its base.

`x[i][j]`, `x.T[i]` and `x.ravel()[k]` cost only what they return, since the first half is a view.
Reversed as they stand, they would fill an adjoint of the view's size at every step of a loop.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import apply
from lazyad.graph.subgraphs import strongly_typed
from lazyad.ops.control.blocks import Block, Op, Var
from lazyad.ops.indexing import ARRAY, GETITEM, filled, spelled_out
from lazyad.ops.views import RESHAPE, TRANSPOSE


def _is_basic(read: Op) -> bool:
    has_new_axis = any(item is None for item in read.params["index"])
    return not (has_new_axis or any(var.form.shape for var in read.inputs[1:]))


def _items(read: Op, arrays: Sequence[Any]) -> list[Any]:
    """List a slice, an int or a node for each axis that an op reads from."""
    index = spelled_out(read.params["index"], len(read.inputs[0].form.shape))
    return list(filled(tuple(item for item in index if item is not ...), arrays))


def _from_start(position: Any, length: int) -> Any:
    if not isinstance(position, ArrayNode):
        return position % length
    position = strongly_typed(position).astype(np.int64)
    return position + (position < 0) * length


def _within(outer: Any, length: int, inner: Iterator[Any]) -> Any:
    if type(outer) is not slice:
        return outer
    span, item = range(length)[outer], next(inner)
    if len(span) == length and span.step == 1:
        return item
    if type(item) is not slice:
        return span.start + span.step * _from_start(item, len(span))
    span = span[item]
    return slice(span.start, span.stop if span.stop >= 0 else None, span.step) if span else slice(0)


def _unravelled(positions: Sequence[Any], shape: Shape, base: Shape) -> list[Any]:
    flat, found = 0, []
    for position, length in zip(positions, shape):
        flat = flat * length + _from_start(position, length)
    for length in reversed(base[1:]):
        found.append(flat % length)
        flat = flat // length
    return [flat, *reversed(found)]


def _read(array: Any, items: Sequence[Any]) -> Any:
    arrays = [item for item in items if isinstance(item, ArrayNode)]
    index = tuple(ARRAY if isinstance(item, ArrayNode) else item for item in items)
    return apply(GETITEM, (array, *arrays), {"index": index})


def read_from_base(read: Op, block: Block) -> Var | None:
    """Append ops that give what a GETITEM of a view does, if any can. They check no index."""
    view, count = read.inputs[0].op, len(read.inputs) - 1
    if view is None or view.stops_gradient or read.stops_gradient or not _is_basic(read):
        return None
    shape, base = read.inputs[0].form.shape, view.inputs[0].form.shape

    def direct(array: Any, *arrays: Any) -> Any:
        items = _items(read, arrays[:count])
        if view.operator is RESHAPE:
            return _read(array, _unravelled(items, shape, base))
        if view.operator is GETITEM:
            inner, outer = iter(items), _items(view, arrays[count:])
            return _read(array, [_within(*pair, inner) for pair in zip(outer, base)])
        axes = view.params["axes"]
        part = _read(array, [items[axes.index(axis)] for axis in range(len(axes))])
        kept = [axis for axis, item in zip(axes, items) if type(item) is slice]
        order = tuple(map(sorted(kept).index, kept))
        return part if kept == sorted(kept) else apply(TRANSPOSE, (part,), {"axes": order})

    is_element = view.operator is RESHAPE and not read.outputs[0].form.shape
    if is_element or view.operator is TRANSPOSE or (view.operator is GETITEM and _is_basic(view)):
        return block.compute(direct, view.inputs[0], *read.inputs[1:], *view.inputs[1:])
    return None
