"""Which leaves exist and when they changed, kept as bits so that a node can ask in O(1).

Each leaf, and each call of a transform, owns one bit. A node carries the bits of everything that
it was computed from.
"""

import heapq
import itertools
import os
import threading
from collections.abc import Callable
from typing import Any

#: The derivative level of `backward`; a transform's level is its own bit.
VARIABLES = 1
# Past this many live leaves the rest share a bit. That costs needless checks, never a missed one,
# and keeps a node's size bounded.
_OWN_BITS = 1024
_SHARED_BIT = 2

#: Orders all events: the making of a node, its computation, a change to a leaf.
tick = itertools.count(1).__next__


class Ledger:
    __slots__ = (
        "changed_at",
        "guarded",
        "in_use",
        "last_change",
        "levels",
        "live",
        "lock",
    )

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.last_change = 0
        #: How many bits have an owner.
        self.in_use = 0
        self.changed_at: dict[int, int] = {}
        #: All bits but those of transforms that have returned.
        self.live = -1
        #: Leaves on which a Python read outside any scope is in force.
        self.guarded = 0
        #: The bits that stand for a call of a transform or for a placeholder, and not for a leaf.
        self.levels = 0

    def note_change(self, bit: int) -> int:
        """Call this while holding the lock."""
        self.changed_at[bit] = self.last_change = now = tick()
        return now

    def changed_since(self, moment: int, sources: int) -> bool:
        while sources:
            bit = sources & -sources
            if self.changed_at.get(bit, 0) > moment:
                return True
            sources ^= bit
        return False


class SourceSet:
    """Some of the sources, as bits."""

    __slots__ = ("bits",)

    def __init__(self) -> None:
        self.bits = 0


class ForwardLevels(SourceSet):
    """The calls of `jvp` that are running. transforms/forward.py owns them."""

    __slots__ = ("advance", "outer")

    #: Is shown each new node that depends on one of them.
    advance: Callable[[Any], None]

    def __init__(self) -> None:
        super().__init__()
        #: For each of them, the levels that were there before it.
        self.outer: list[SourceSet] = []


ledger, forward_levels = Ledger(), ForwardLevels()
placeholder_sources, random_sources = SourceSet(), SourceSet()
_free_bits: list[int] = []
_new_positions = itertools.count(2)

if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(ledger, "lock", threading.RLock()))


class Source:
    """The ownership of a bit, which is recycled once no leaf holds this object."""

    __slots__ = ("bit",)

    def __init__(self, *, may_share: bool) -> None:
        with ledger.lock:
            if may_share and ledger.in_use >= _OWN_BITS:
                self.bit = _SHARED_BIT
                return
            self.bit = heapq.heappop(_free_bits) if _free_bits else 1 << next(_new_positions)
            ledger.in_use += 1
            ledger.live |= self.bit
            ledger.levels = ledger.levels & ~self.bit if may_share else ledger.levels | self.bit

    def close(self) -> None:
        """Mark a transform as returned: what outlives it is a constant."""
        with ledger.lock:
            ledger.live &= ~self.bit

    def __del__(self) -> None:
        if getattr(self, "bit", _SHARED_BIT) != _SHARED_BIT:  # Ctrl-C may have cut __init__ short
            with ledger.lock:
                ledger.in_use -= 1
                ledger.levels &= ~self.bit
                for known in placeholder_sources, random_sources, forward_levels:
                    known.bits &= ~self.bit
                for known in forward_levels.outer:
                    known.bits &= ~self.bit
                heapq.heappush(_free_bits, self.bit)
