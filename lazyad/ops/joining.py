"""Making one array of several, and of the nested lists that users write."""

from collections.abc import Sequence
from itertools import accumulate, pairwise, repeat
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy import generic, ndarray
from numpy.lib.array_utils import normalize_axis_index

from lazyad.graph.arrays import as_numeric
from lazyad.graph.handles import (
    NUMBER_CLASSES,
    ArrayNode,
    CachedNode,
    PythonNumber,
    as_constant,
    wrap,
)
from lazyad.graph.nodes import Node
from lazyad.graph.record import apply, call, plain
from lazyad.graph.state import local
from lazyad.graph.subgraphs import AS_NUMBER
from lazyad.ops.aliasing import node_of
from lazyad.ops.arithmetic import ASTYPE, cast
from lazyad.ops.declare import arr, by_running, implements, primitive, sample
from lazyad.ops.indexing import GETITEM
from lazyad.ops.labelled import labelled_rules
from lazyad.ops.views import along

_SEQUENCES = list, tuple
_SCALARS = generic, float
_STACKABLE = ArrayNode, float


def _concatenate(*parts: Any, axis: int) -> Any:
    return np.concatenate(parts, axis)


def _concatenate_rule(g: Any, y: Any, *parts: Any, axis: int) -> list[Any]:
    return pieces_of(g, [part.shape[axis] for part in parts], axis)


def pieces_of(joined: Any, lengths: Sequence[int], axis: int) -> list[Any]:
    return [joined[along(axis, slice(*span))] for span in pairwise(accumulate(lengths, initial=0))]


def _stack(*parts: Any, axis: int) -> Any:
    # np.array is several times quicker on scalars, and np.stack keeps its inputs' layout.
    if not axis and all(map(isinstance, parts, repeat(_SCALARS))):
        return np.array(parts)
    return np.stack(parts, axis)


def _stack_rule(g: Any, y: Any, *parts: Any, axis: int) -> list[Any]:
    return [g[along(axis, position) if axis else position] for position in range(len(parts))]


def _join(function: Any, forward: Any, rule: Any) -> Any:
    return primitive(
        function, "join", by_running(forward), forward=forward, joint_rule=rule, reads="-"
    )


CONCATENATE = _join(np.concatenate, _concatenate, _concatenate_rule)
STACK = _join(np.stack, _stack, _stack_rule)


def holds_node(data: Any) -> bool:
    """Tell whether `data` is a node, or nested lists and tuples with one inside."""
    if isinstance(data, _SEQUENCES):
        kinds = set(map(type, data))
        if CachedNode in kinds:
            return True
        if any(issubclass(kind, ArrayNode) for kind in kinds):
            return True
        return any(issubclass(kind, _SEQUENCES) for kind in kinds) and any(map(holds_node, data))
    return isinstance(data, ArrayNode)


class _Row(CachedNode):
    """An item of a list that a captured loop has filled. It has no node until that is needed."""

    if not TYPE_CHECKING:  # the slots are in the classes below, which may have a second base
        __slots__ = ()
    whole: Any
    position: int
    own: Node | None

    @property
    def node(self) -> Node:
        if self.own is None or not (self.own.computed or local.state.lazy):
            row = call(GETITEM, self.whole, index=(self.position,))
            self.own = node_of(apply(AS_NUMBER, (row,)) if isinstance(self, PythonNumber) else row)
        return self.own

    @node.setter
    def node(self, node: Node) -> None:
        self.own, self.position = node, -1


#: By the type of Python number that it stands for, or None.
ROW_CLASSES = {
    kind: type(
        "CachedNode",
        (_Row,) if kind is None else (_Row, NUMBER_CLASSES[kind]),
        {"__slots__": ("whole", "position", "own")},
    )
    for kind in (None, *NUMBER_CLASSES)
}


def rows_of(whole: Any, count: int, *, is_weak: bool) -> list[Any]:
    if not whole.node.sources:
        values = plain(whole)[:count]
        return values.tolist() if is_weak else [row.copy() for row in values]
    kind = ROW_CLASSES[type(whole.dtype.type(0).item()) if is_weak else None]
    rows = [kind() for _ in range(count)]
    for position, row in enumerate(rows):
        row.whole, row.position, row.own, row.layout = whole, position, None, None
    return rows


def is_rows(items: Any) -> bool:
    """Tell whether a sequence is what `rows_of` gave, or a start of it, with nothing written."""
    if not (isinstance(items, _SEQUENCES) and items and isinstance(items[0], _Row)):
        return False
    kind, whole = type(items[0]), items[0].whole
    return all(
        type(x) is kind and x.position == k and x.whole is whole for k, x in enumerate(items)
    )


def as_array(data: Any) -> Any:
    """Do what np.asarray does, but return a node if there is one in `data`."""
    if isinstance(data, ArrayNode):
        return call(ASTYPE, data, dtype=data.dtype) if isinstance(data, PythonNumber) else data
    if type(data) is ndarray:
        return as_numeric(data, copy=False)
    if not holds_node(data):
        rules = labelled_rules[type(data)]
        data = data if rules is None else rules.unwrapped(data)
        return data if isinstance(data, ArrayNode) else as_constant(data)
    if is_rows(data):
        return wrap(node_of(data[0].whole[: len(data)].copy()))
    parts = [part if isinstance(part, _STACKABLE) else as_array(part) for part in data]
    joined = call(STACK, *parts, axis=0)
    return joined if len(joined.shape) == 1 else np.copy(joined, order="C")


def _parts(arrays: Any, dtype: Any, casting: Any = "same_kind") -> list[Any]:
    parts = [as_array(part) for part in arrays]
    if dtype is None and casting == "same_kind":
        return parts
    dtype = np.result_type(*(part.dtype for part in parts)) if dtype is None else np.dtype(dtype)
    for part in parts:
        if not np.can_cast(part.dtype, dtype, casting):
            rule = f"according to the rule {casting!r}"
            raise TypeError(f"Cannot cast array data from {part.dtype!r} to {dtype!r} {rule}")
    return [cast(part, dtype) for part in parts]


@implements(
    np.concatenate,
    arrays=0,
    samples=[
        sample([arr(2, 4), arr(1, 4), np.ones((2, 4))]),
        sample([arr(3, 20), arr(3, 1)], axis=-1),
        sample([arr(2, 2), arr(3)], axis=None),
    ],
)
def concatenate(
    arrays: Any, /, axis: int | None = 0, *, dtype: Any = None, casting: Any = "same_kind"
) -> Any:
    parts = _parts(arrays, dtype, casting)
    if axis is None:
        parts, axis = [part.ravel() for part in parts], 0
    if not parts[0].ndim:
        raise ValueError("zero-dimensional arrays cannot be concatenated")
    return call(CONCATENATE, *parts, axis=normalize_axis_index(axis, parts[0].ndim))


@implements(
    np.stack, arrays=0, samples=[sample([arr(), arr()]), sample([arr(3, 9), arr(3, 9)], axis=-1)]
)
def stack(arrays: Any, axis: int = 0, *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if is_rows(arrays) and dtype is None:
        return np.moveaxis(as_array(arrays), 0, axis)
    parts = _parts(arrays, dtype, casting)
    return call(STACK, *parts, axis=normalize_axis_index(axis, parts[0].ndim + 1))


@implements(np.vstack, arrays=0, samples=[sample([arr(2, 4), arr(4)])])
def vstack(tup: Sequence[Any], *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    if is_rows(tup) and dtype is None and tup[0].ndim == 1:
        return as_array(tup)
    return concatenate([np.atleast_2d(part) for part in _parts(tup, dtype, casting)])


@implements(np.hstack, arrays=0, samples=[sample([arr(4), 1.0, arr()]), sample([arr(2, 3)] * 2)])
def hstack(tup: Sequence[Any], *, dtype: Any = None, casting: Any = "same_kind") -> Any:
    parts = [np.atleast_1d(part) for part in _parts(tup, dtype, casting)]
    return concatenate(parts, int(parts[0].ndim > 1))


@implements(np.dstack, arrays=0, samples=[sample([arr(2, 3), arr(2, 3)])])
def dstack(tup: Sequence[Any]) -> Any:
    return concatenate([np.atleast_3d(part) for part in _parts(tup, None)], 2)


@implements(np.column_stack, arrays=0, samples=[sample([arr(3), arr(3, 2)])])
def column_stack(tup: Sequence[Any]) -> Any:
    return concatenate([p.reshape(-1, 1) if p.ndim < 2 else p for p in _parts(tup, None)], 1)


@implements(np.append, arrays=2, samples=[sample(arr(2, 3), arr(1, 3), 0), sample(arr(3), arr())])
def append(arr: Any, values: Any, axis: int | None = None) -> Any:
    return concatenate([arr, values], axis)


@implements(np.block, arrays=0, samples=[sample([[arr(2, 2), arr(2, 1)], [arr(2), 1.0]])])
def block(arrays: Any) -> Any:
    def depth(item: Any) -> int:
        return 1 + depth(item[0]) if isinstance(item, list) else 0

    def rank(item: Any) -> int:
        return max(map(rank, item)) if isinstance(item, list) else as_array(item).ndim

    def build(item: Any, levels: int) -> Any:
        if isinstance(item, list) != bool(levels):
            raise ValueError("List depths are mismatched")
        if levels:
            return concatenate([build(part, levels - 1) for part in item], -levels)
        item = as_array(item)
        return item.reshape((1,) * (ndim - item.ndim) + item.shape)

    ndim = max(depth(arrays), rank(arrays))
    return build(arrays, depth(arrays)).copy()
