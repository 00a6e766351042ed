"""The places that captured code stores to, and undoing those stores."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CellType
from typing import Any, NamedTuple

from numpy import ndarray

from lazyad.frontend.promotion import PROMOTED
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick


class GiveUp(BaseException):
    """Ends a capture, with the reason. It is no Exception, so that no library catches it."""


class _Unbound:
    def __repr__(self) -> str:
        return "<unbound>"


#: What a place holds before anything is stored there.
UNBOUND = _Unbound()


class Place(NamedTuple):
    """An entry of a dict, a slot of an object, a cell, or all that a list or an array holds."""

    holder: Any
    key: Any = None

    @property
    def identity(self) -> tuple[int, Any]:
        return id(self.holder), self.key

    def get(self) -> Any:
        holder = self.holder
        if isinstance(holder, dict):
            return dict.get(holder, self.key, UNBOUND)
        if isinstance(holder, list):
            return tuple(holder)
        if isinstance(holder, ArrayNode):
            return holder.node
        try:
            return holder.cell_contents if type(holder) is CellType else getattr(holder, self.key)
        except (AttributeError, ValueError):
            return UNBOUND

    def put(self, value: Any) -> None:
        holder, key = self.holder, "cell_contents" if type(self.holder) is CellType else self.key
        if isinstance(holder, list):
            holder[:] = value
        elif isinstance(holder, ArrayNode):
            holder.node = value
        elif isinstance(holder, dict):
            holder.pop(key, None) if value is UNBOUND else holder.update({key: value})
        elif value is not UNBOUND:
            object.__setattr__(holder, key, value)
        elif self.get() is not UNBOUND:
            object.__delattr__(holder, key)


class Changes:
    """The stores of one run of a loop's body or a branch's side, to what was there before it."""

    def __init__(self) -> None:
        self.started = tick()
        self.before: dict[tuple[int, Any], tuple[Place, Any]] = {}
        #: Those that the code itself has made.
        self.written: dict[tuple[int, Any], Place] = {}
        #: Entries that the capture has made for itself, which go when the stores are undone.
        self.notes: list[tuple[dict[Any, Any], Any]] = []


def _references(value: Any) -> int:
    return sys.getrefcount(value)


_HELD_ONCE = (lambda value: _references(value))(object())


class Journal:
    def __init__(self) -> None:
        self._open: list[Changes] = []
        #: By id: when each mutable object that the capture has made was made.
        self._births: dict[int, tuple[int, Any]] = {}
        #: Copies that stand for an object from before, which a store to them would not reach.
        self.copies: dict[int, Any] = {}

    @property
    def depth(self) -> int:
        """How many regions are being recorded."""
        return len(self._open) - 1

    def note_new(self, value: Any) -> Any:
        self._births[id(value)] = tick(), value
        if type(attributes := getattr(value, "__dict__", None)) is dict:
            self._births[id(attributes)] = tick(), attributes
        return value

    def note_if_new(self, value: Any) -> Any:
        """Take the result of a call, which is new if nothing else refers to it."""
        if (
            isinstance(value, list | dict | set | ndarray | Iterator)
            and _references(value) <= _HELD_ONCE
        ):
            self.note_new(value)
            base = getattr(value, "base", None)
            if base is not None and _references(base) <= _HELD_ONCE + 1:
                self.note_new(base)
        return value

    def _birth(self, holder: Any) -> int:
        if isinstance(holder, ArrayNode):
            taken_over = (p.array() for p in list(PROMOTED.values()) if p.node is holder)
            if (holder := next(taken_over, holder)) is None:
                return 0
            if isinstance(holder, ArrayNode) and id(holder) not in self._births:
                return holder.node.serial
        return self._births.get(id(holder), (0, None))[0]

    def is_new(self, holder: Any, changes: Changes | None = None) -> bool:
        """Tell whether an object was made since `changes` began, by default the innermost."""
        changes = changes or self._open[-1]
        return (id(holder), None) not in changes.before and self._birth(holder) > changes.started

    def note(self, place: Place, *, is_own: bool = False) -> None:
        """Call this before a store. `is_own` tells that the capture makes it, and not the code."""
        if id(place.holder) in self.copies and not is_own:
            raise GiveUp("it changes an object that another name may refer to as well")
        changes, identity = self._open[-1], place.identity
        if identity not in changes.before and not self.is_new(place.holder):
            changes.before[identity] = place, place.get()
        if identity in changes.before and not is_own:
            changes.written[identity] = place

    def note_entry(self, subject: Any, holder: dict[Any, Any], key: Any) -> None:
        """Call this before adding an entry about `subject`, which has to go if that is not new."""
        if key not in holder and not self.is_new(subject):
            self._open[-1].notes.append((holder, key))

    def store(self, place: Place, value: Any, *, is_own: bool = False) -> None:
        self.note(place, is_own=is_own)
        place.put(value)

    @contextmanager
    def undone(self, *, only_if_it_fails: bool = False) -> Iterator[Changes]:
        self._open.append(changes := Changes())
        is_kept = False
        try:
            yield changes
            is_kept = only_if_it_fails
        finally:
            self._open.pop()
            for place, value in () if is_kept else changes.before.values():
                place.put(value)
            for holder, key in () if is_kept else changes.notes:
                holder.pop(key, None)
