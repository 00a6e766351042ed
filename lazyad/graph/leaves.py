"""Changes to leaves: assignments, and writes to a `.value` that was handed out.

The graph only ever reads a snapshot. The user gets a writable copy, and for as long as anything
refers to that, each call that depends on the leaf compares the two. So that holding the values of
many leaves does not make each call slow, small ones share a page, which is compared as a whole.
"""

import weakref
from typing import Any

from numpy import ndarray

from lazyad.graph import guards
from lazyad.graph.arrays import as_numeric, detached, same_bits
from lazyad.graph.ledger import SourceSet, ledger
from lazyad.graph.nodes import Node

_FEW, _PAGE_BYTES, _ALIGNMENT = 16, 1 << 16, 16


class _Page:
    """Some writable values. Unless its size is 0, they lie in its memory."""

    def __init__(self, size: int) -> None:
        self.memory, self.snapshot, self.used = bytearray(size), bytearray(size), 0
        self.values = weakref.WeakKeyDictionary[Node, Any]()
        self.bits = 0
        #: How many more comparisons of the whole may stand for a look at each value, which also
        #: finds those that the user has let go of.
        self.credit = 0

    def place(self, value: Any) -> Any:
        start, end = self.used, self.used + value.nbytes
        placed = ndarray(value.shape, value.dtype, memoryview(self.memory)[start:end])
        placed[...] = value
        self.used, self.credit = end + -end % _ALIGNMENT, 0
        return placed

    def notice_writes(self, sources: int) -> None:
        if self.credit > 0 and self.memory == self.snapshot:
            self.credit -= 1
            return
        seen, bits = bytearray(self.memory), 0
        for leaf in list(self.values):
            if not (self.memory or leaf.sources & sources) or _compare(leaf, self.values):
                bits |= leaf.sources
        self.bits, self.snapshot = bits, seen
        self.credit = 4 * len(self.values) if self.memory else 0


#: The leaves whose `.value` is in the user's hands.
exposure = SourceSet()
# The first holds values that have memory of their own.
_pages = [_Page(0)]


def _page_of(leaf: Node) -> _Page | None:
    for page in _pages if leaf.sources & exposure.bits else ():
        if page.bits & leaf.sources and leaf in page.values:
            return page
    return None


def expose(leaf: Node) -> Any:
    """Return the leaf's writable value."""
    with ledger.lock:
        if (page := _page_of(leaf)) is not None:
            return page.values[leaf]
        page, output = _pages[0], leaf.output
        is_small = type(output) is ndarray and 0 < output.nbytes <= _PAGE_BYTES // _FEW
        if is_small and len(page.values) >= _FEW and output.flags.c_contiguous:
            if _pages[-1].used + output.nbytes > len(_pages[-1].memory):
                _pages.append(_Page(_PAGE_BYTES))
            page = _pages[-1]
        value = page.values[leaf] = page.place(output) if page.memory else detached(output)
        page.bits |= leaf.sources
        exposure.bits |= leaf.sources
        return value


def assign(leaf: Node, snapshot: Any, given: Any = None) -> None:
    """Give a leaf a new value. If `given` is its writable value, that stays connected."""
    with ledger.lock:
        if (page := _page_of(leaf)) is not None:
            page.credit = 0
            if page.values[leaf] is not given:
                del page.values[leaf]
        leaf.output = snapshot
        leaf.computed = leaf.checked = ledger.note_change(leaf.sources)
        if leaf.sources & ledger.guarded:
            guards.release(leaf.sources)


def notice_writes(sources: int) -> None:
    """Compare the writable values of these leaves with their snapshots."""
    with ledger.lock:
        bits = 0
        for page in _pages:
            if page.bits & sources:
                page.notice_writes(sources)
            bits |= page.bits
        exposure.bits = bits
        if len(_pages) > 1:
            _pages[1:] = [page for page in _pages[1:] if page.bits]


def _compare(leaf: Node, values: Any) -> bool:
    """Take in any write, and tell whether the user can still make another."""
    value = values[leaf]
    if not same_bits(as_numeric(value, copy=False), leaf.output):
        snapshot = as_numeric(value, copy=True)
        if (snapshot.shape, snapshot.dtype) != (leaf.shape, leaf.dtype):
            del values[leaf]
            raise ValueError("the shape or dtype of a leaf's .value was changed in place")
        assign(leaf, snapshot, value)
    reference = weakref.ref(value)
    del value, values[leaf]
    if (kept := reference()) is not None:
        values[leaf] = kept
    return kept is not None
