"""Changes to leaves: assignments, and writes to a `.value` that was handed out."""

import weakref
from typing import Any

from lazyad.graph import guards
from lazyad.graph.arrays import as_numeric, detached, same_bits
from lazyad.graph.ledger import SourceSet, ledger
from lazyad.graph.nodes import Node

#: The leaves whose `.value` is in the user's hands.
exposure = SourceSet()
# The graph only ever reads a snapshot. These are the writable copies that users were given.
_exposed: weakref.WeakKeyDictionary[Node, Any] = weakref.WeakKeyDictionary()


def expose(leaf: Node) -> Any:
    """Return the leaf's writable value."""
    with ledger.lock:
        if leaf not in _exposed:
            _exposed[leaf] = detached(leaf.output)
            exposure.bits |= leaf.sources
        return _exposed[leaf]


def assign(leaf: Node, snapshot: Any, given: Any = None) -> None:
    """Give a leaf a new value. If `given` is its writable value, that stays connected."""
    with ledger.lock:
        if leaf.sources & exposure.bits and _exposed.get(leaf) is not given:
            _exposed.pop(leaf, None)
        leaf.output = snapshot
        leaf.computed = leaf.checked = ledger.note_change(leaf.sources)
        if leaf.sources & ledger.guarded:
            guards.release(leaf.sources)


def notice_writes(sources: int) -> None:
    """Compare the writable values of these leaves with their snapshots."""
    with ledger.lock:
        still_exposed = 0
        for leaf in list(_exposed):
            if not leaf.sources & sources or _compare(leaf):
                still_exposed |= leaf.sources
        exposure.bits = still_exposed


def _compare(leaf: Node) -> bool:
    """Take in any write, and tell whether the user can still make another."""
    value = _exposed[leaf]
    if not same_bits(as_numeric(value, copy=False), leaf.output):
        snapshot = as_numeric(value, copy=True)
        if (snapshot.shape, snapshot.dtype) != (leaf.shape, leaf.dtype):
            del _exposed[leaf]
            raise ValueError("the shape or dtype of a leaf's .value was changed in place")
        assign(leaf, snapshot, value)
    reference = weakref.ref(value)
    del value, _exposed[leaf]
    if (kept := reference()) is not None:
        _exposed[leaf] = kept
    return kept is not None
