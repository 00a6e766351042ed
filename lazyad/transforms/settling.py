"""Handing a trace's objects to the caller, for a call that cannot be made again on plain arrays.

A traced function works on copies of its arguments' containers, with nodes for their arrays. Here
its changes to those copies are made to the originals, and nodes turn back into arrays.
"""

from collections import deque
from collections.abc import Callable, Iterator
from operator import is_
from types import FunctionType, ModuleType
from typing import Any

from lazyad.graph.handles import ArrayNode
from lazyad.graph.trees import Labels, children_of, container
from lazyad.graph.variables import LeafNode


def paired_containers(copy: Any, original: Any) -> Iterator[tuple[Any, Any]]:
    """Pair the containers of two trees of one outline."""
    if (found := children_of(copy)) is not None and (other := children_of(original)) is not None:
        yield copy, original
        for pair in zip(found[1], other[1], strict=True):
            yield from paired_containers(*pair)


class Settler:
    def __init__(self, originals: dict[int, Any], array_for: Callable[[Any], Any]) -> None:
        """By id, `originals` has what each copy or node stands for."""
        self._originals, self._array_for = originals, array_for
        self._done: dict[int, tuple[Any, Any]] = {}

    def __call__(self, thing: Any) -> Any:
        """Return what the caller sees in place of `thing`, which may be changed in place."""
        if id(thing) in self._done:
            return self._done[id(thing)][1]
        target = self._originals.get(id(thing), thing)
        if isinstance(target, ArrayNode):
            # A leaf is the caller's own.
            target = thing if isinstance(thing, LeafNode) else self._array_for(thing)
        elif (found := children_of(thing)) and isinstance(found[0], Labels):
            self._done[id(thing)] = thing, found[0].rebuild(list(map(self, found[1])))
            return self._done[id(thing)][1]
        elif isinstance(thing, tuple) and found:
            items = list(map(self, thing))
            target = container(type(thing), None, items) if target is thing else target
        self._done[id(thing)] = thing, target
        if not isinstance(thing, ArrayNode | type | ModuleType | FunctionType):
            self._refill(target, thing)
        return target

    def _refill(self, target: Any, thing: Any) -> None:
        if isinstance(thing, list | deque):
            items = list(map(self, thing))
            if len(items) != len(target) or not all(map(is_, items, target)):
                target.clear()
                target.extend(items)
        elif isinstance(thing, dict):
            entries = {key: self(item) for key, item in thing.items()}
            if list(entries) != list(target):
                target.clear()
            target.update({k: x for k, x in entries.items() if target.get(k, self) is not x})
        elif not isinstance(thing, tuple):
            fields = children_of(thing)
            names = fields[0] or () if fields else list(getattr(thing, "__dict__", ()))
            for name in names:
                item = self(getattr(thing, name))
                if item is not getattr(target, name, self):
                    object.__setattr__(target, name, item)
