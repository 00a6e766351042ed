"""A transform's array arguments, which become nodes without being copied.

A write to such a node goes to a copy, so the caller's array stays as it is. That differs from a
plain call only if the function also sees the array in another way, which is refused. Whatever
outlives the call gets copies of what it has borrowed.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from operator import is_
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.errors import located
from lazyad.frontend import alias
from lazyad.frontend.promotion import owner_of
from lazyad.graph.arrays import as_numeric, detached
from lazyad.graph.devices import OnDevice, device_of
from lazyad.graph.handles import ArrayNode, CachedNode, wrap
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.overlap import any_overlap
from lazyad.graph.trees import Labels, children_of, container
from lazyad.ops.aliasing import ReadOnlyError, base_of, layout_of
from lazyad.transforms.reachable import arrays_in_reach

ARRAY_TYPES = frozenset({ndarray, np.memmap})
PLAIN_FLOATS = np.dtype(np.float64), np.dtype(np.float32)
_ALIASING = frozenset({"view", "getitem", "identity", "barrier", "transfer"})


_ATOMS = frozenset({float, int, bool, complex, str, type(None), np.float64})


def as_value(data: Any) -> Any:
    """Return what a leaf holds for an argument: the caller's own array, or a scalar."""
    if type(data) in (float, complex) or (isinstance(data, generic) and data.dtype.kind in "fiubc"):
        return data
    return as_numeric(data, copy=False)


class BorrowedArrays(list[tuple[Any, ArrayNode, Node]]):
    """The arrays that a call was given, and the nodes that stand for them."""

    #: The containers that were copied to hold nodes: the caller's, the copy, and its contents.
    _copies: Sequence[tuple[Any, Any, Any, Sequence[Any]]] = ()

    def add(self, given: Any, array: Any) -> Any:
        if isinstance(given, (ndarray, ArrayNode)) or array.node.device:
            self.append((given, array, array.node))
        return array

    def stand_for(self, given: Any, node: Node) -> Any:
        """Return a new array that points at a leaf, and passes for the plain array `given`."""
        array = CachedNode()
        array.node, array.layout = node, None
        alias(given, array)
        self.append((given, array, node))
        return array

    def lend(self, data: Any, within: tuple[int, ...] = ()) -> Any:
        """Let a function use and overwrite an argument's arrays at no cost to the caller."""
        if type(data) is ndarray and data.dtype in PLAIN_FLOATS:
            return self.stand_for(data, leaf(data))
        if (type(data) in ARRAY_TYPES and data.dtype.kind in "fiubc") or device_of(data):
            array = wrap(leaf(as_numeric(data, copy=False)))
        elif isinstance(data, ArrayNode):
            data.node.is_donatable = False
            array = wrap(data.node)
        else:
            return data if type(data) in _ATOMS else self._lend_contents(data, within)
        alias(data, array)
        return self.add(data, array)

    def _lend_contents(self, data: Any, within: tuple[int, ...]) -> Any:
        # An object that is compared by identity would not be itself if it were copied.
        kind: Any = type(data)
        found = None if kind.__eq__ is object.__eq__ else children_of(data)
        if found is None or id(data) in within or type(found[0]) is Labels:
            return data
        keys, children = found
        if _ATOMS.issuperset(map(type, children)):
            return data
        items = [self.lend(child, (*within, id(data))) for child in children]
        if all(map(is_, items, children)):
            return data
        copy = container(type(data), keys, items)
        if not isinstance(data, tuple):
            self._copies = self._copies or []
            self._copies.append((data, copy, keys, items))  # type: ignore[attr-defined]
        return copy

    def hand_back(self) -> None:
        """Do to the caller's containers what the function has done to their copies."""
        if not self._copies:
            return
        originals = {id(array): given for given, array, _ in self}
        originals |= {id(copy): given for given, copy, _, _ in self._copies}
        for given, copy, keys, items in self._copies:
            now, children = children_of(copy)  # type: ignore[misc]
            if now == keys and len(children) == len(items) and all(map(is_, children, items)):
                continue
            children = [originals.get(id(child), child) for child in children]
            if now is None:
                given[:] = children
            elif isinstance(given, dict):
                given.clear()
                given.update(zip(now, children))
            else:
                for name, child in zip(now, children):
                    object.__setattr__(given, name, child)

    def check_writes(self, function: Callable[..., Any], others: Sequence[Any]) -> None:
        """Refuse a write that the function could also have seen through another array."""
        written = [given for given, array, node in self if array.node is not node]
        if not written:
            return
        rest = [given for given, array, node in self if array.node is node]
        own = {id(array) for _, array, _ in self}
        reached = [x for x in arrays_in_reach([function, *others]) if id(x) not in own]
        for arrays, what in (rest, "another argument"), (reached, "an array that it uses by name"):
            if _overlap(written, arrays):
                cause = f"the function writes to an argument that overlaps {what}"
                raise ReadOnlyError(located(cause, "Pass a copy of one of them."))

    def end(self, results: Sequence[Any], since: int) -> None:
        """Copy whatever the graph of `results` has borrowed, since it outlives the call."""
        if not any(map(isinstance, results, repeat(ArrayNode))):
            return
        roots = [result.node for result in results if isinstance(result, ArrayNode)]
        lent = {id(owner_of(given)) for given, _, _ in self if isinstance(given, ndarray)}
        on_device = {node for given, _, node in self if device_of(given)}
        for node in ancestors(roots, lambda node: node.serial > since) if lent or on_device else ():
            output = node.output
            if type(output) is OnDevice:
                is_alias = (
                    node.inputs
                    and node.operator.family in _ALIASING
                    and node.inputs[0] in on_device
                )
                if is_alias or node in on_device:
                    on_device.add(node)
                    node.output = output.copy()
            elif type(output) is ndarray and id(owner_of(output)) in lent:
                node.output = detached(output)


def _overlap(targets: Sequence[Any], others: Sequence[Any]) -> bool:
    """Nodes overlap only if they are views of one array, and plain arrays if their memory does."""
    groups: dict[int | None, tuple[list[Any], list[Any]]] = {}
    for side, arrays in enumerate((targets, others)):
        for array in arrays:
            key = id(base_of(array)) if isinstance(array, ArrayNode) else None
            groups.setdefault(key, ([], []))[side].append(array)
    return any(
        any_overlap(list(map(layout_of, ours)), list(map(layout_of, rest)))
        for ours, rest in groups.values()
        if ours and len(ours) + len(rest) > 1
    )
