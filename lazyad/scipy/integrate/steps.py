"""An array whose last axis is over a solver's steps, so that its length depends on the data.

Most programs want only its last element. So the array is made, and its length guarded, only when
something else is asked of it. The two parts then act as one: a write to either shows in both.
"""

from collections.abc import Callable, Iterator
from typing import Any

from lazyad.graph.handles import CachedNode, wrap
from lazyad.graph.nodes import Node
from lazyad.graph.subgraphs import as_node
from lazyad.scipy.solving import as_now


class Steps(CachedNode):
    __slots__ = ("_last", "_make_last", "_make_whole", "_seen", "_whole")

    def __init__(self, whole: Callable[[], Any], last: Callable[[], Any]) -> None:
        self._make_whole, self._make_last, self.layout = as_now(whole), as_now(last), None
        self._whole: Any = None
        self._last: Any = None
        #: The last element's node as of when the whole last agreed with it.
        self._seen: Node | None = None

    def _last_element(self) -> Any:
        if self._last is None:
            self._last = self._make_last()
            self._seen = as_node(self._last) if self._last.ndim else None
        return self._last

    @property
    def node(self) -> Node:
        if self._whole is None:
            self._whole = self._make_whole()
            self._whole = (
                self._whole if hasattr(self._whole, "node") else wrap(as_node(self._whole))
            )
        if self._seen is not None and self._seen is not as_node(self._last):
            self._whole[..., -1], self._seen = self._last, as_node(self._last)
        return as_node(self._whole)

    @node.setter
    def node(self, node: Node) -> None:
        self._whole[...] = wrap(node)
        if self._seen is not None:
            self._last[...] = self._whole[..., -1]
            self._seen = as_node(self._last)

    def __getitem__(self, index: Any) -> Any:
        items = index if type(index) is tuple else (index,)
        if self._whole is None and all(type(item) in (int, slice, type(...)) for item in items):
            last = self._last_element()
            reaches_steps = len(items) > last.ndim or ... in items[:-1]
            if reaches_steps and items[-1] == -1:
                return last[items[:-1]] if items[:-1] else last
            if last.ndim and type(index) is int:
                return _Row(lambda: CachedNode.__getitem__(self, index), self, index)
        return super().__getitem__(index)

    def __iter__(self) -> Iterator[Any]:
        has_rows = self._whole is None and self._last_element().ndim
        return map(self.__getitem__, range(len(self._last if has_rows else self)))


class _Row(Steps):
    __slots__ = ("_owner", "_position")

    def __init__(self, whole: Callable[[], Any], owner: Steps, position: int) -> None:
        super().__init__(whole, lambda: None)
        self._owner, self._position = owner, position

    def _last_element(self) -> Any:
        return self._owner[self._position, -1]
