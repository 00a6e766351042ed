"""Sets of a Jacobian's columns, known by number.

An array of such numbers says which inputs each element of an array may depend on. So whatever only
moves elements is done to the numbers by NumPy itself, and only a union makes new sets. A set never
changes. One that there is no room for becomes EVERYTHING, which is too large but never too small.
"""

from collections.abc import Iterable
from math import prod
from typing import Any

import numpy as np

NOTHING, EVERYTHING = 0, 1
#: The number of the set that holds only column 0. Those of the other columns follow.
FIRST = 2


class TooCostly(Exception):
    """Finding the pattern would take longer than it could save."""


def spans(starts: Any, lengths: Any) -> Any:
    """Join the ranges that have these starts and lengths."""
    ends = np.cumsum(lengths)
    return np.arange(ends[-1] if len(ends) else 0) + np.repeat(starts - ends + lengths, lengths)


def _extended(buffer: Any, used: int, items: Any) -> Any:
    if used + len(items) > len(buffer):
        old, buffer = buffer, np.empty(2 * (used + len(items)), buffer.dtype)
        buffer[:used] = old[:used]
    buffer[used : used + len(items)] = items
    return buffer


class ColumnSets:
    def __init__(self, columns: int, room: int, effort: float) -> None:
        """Keep at most `room` members, and raise TooCostly once `effort` of them were handled."""
        self.columns, self._room, self._effort = columns, room, effort
        self._count, self._used = FIRST + columns, columns
        self._members = np.arange(columns, dtype=np.int32 if columns < 2**31 else np.int64)
        self._starts = np.concatenate([[0, 0], np.arange(columns)])
        self._lengths = np.concatenate([[0, columns], np.ones(columns, np.intp)])

    def spend(self, effort: int) -> None:
        self._effort -= effort
        if self._effort < 0:
            raise TooCostly

    def has_room(self, count: int) -> bool:
        """Tell whether this many sets may be united in one go."""
        self.spend(count)
        return count <= self._room // 4

    def lengths(self, sets: Any) -> Any:
        return self._lengths[sets]

    def members(self, sets: Any) -> Any:
        """List the columns of a row of sets, those of each in ascending order."""
        return self._members[spans(self._starts[sets], self._lengths[sets])]

    def collected(self, owners: Any, sets: Any, count: int) -> Any:
        """Return `count` unions, given for each set which of them it goes into.

        A union that adds nothing to one of its sets is that set, and the first such. So a
        computation that has stopped spreading makes no new sets, and its numbers repeat.
        """
        found, longest = np.zeros(count, np.intp), np.zeros(count, np.intp)
        lengths = self._lengths[sets]
        np.maximum.at(longest, owners, lengths)
        is_longest = lengths == longest[owners]
        found[owners[is_longest][::-1]] = sets[is_longest][::-1]
        is_extra = (sets != found[owners]) & (lengths > 0) & (longest[owners] < self.columns)
        self.spend(len(sets))
        if not is_extra.any():
            return found
        owners, sets = owners[is_extra], sets[is_extra]
        open_ = np.flatnonzero(np.bincount(owners, minlength=count))
        owners, sets = np.concatenate([owners, open_]), np.concatenate([sets, found[open_]])
        if self._lengths[sets].sum() > 8 * len(sets):  # long sets are worth reading only once
            owners, sets = self._distinct(owners, sets, self._count)
        lengths = self._lengths[sets]
        # Sorting takes several words for each member.
        if lengths.sum() > (room := max(self._room - self._used, 0) // 4):
            is_full = np.bincount(owners, lengths, count) > room / len(open_)
            found[is_full], longest[is_full] = EVERYTHING, self.columns
            owners, sets, lengths = (x[~is_full[owners]] for x in (owners, sets, lengths))
        self.spend(4 * int(lengths.sum()))
        owners, members = self._distinct(owners.repeat(lengths), self.members(sets), self.columns)
        lengths = np.bincount(owners, minlength=count)
        is_new = lengths > longest
        found[is_new] = self._add(members[is_new[owners]], lengths[is_new])
        return found

    @staticmethod
    def _distinct(owners: Any, items: Any, bound: int) -> tuple[Any, Any]:
        """Sort pairs, and drop the repeats."""
        shift = bound.bit_length()
        keys = np.sort(owners << shift | items)
        is_first = np.ones(len(keys), bool)
        is_first[1:] = keys[1:] != keys[:-1]
        keys = keys[is_first]
        return keys >> shift, keys & ((1 << shift) - 1)

    def _add(self, members: Any, lengths: Any) -> Any:
        first = self._count
        self._starts = _extended(self._starts, first, self._used + np.cumsum(lengths) - lengths)
        self._lengths = _extended(self._lengths, first, lengths)
        self._members = _extended(self._members, self._used, members)
        self._count, self._used = first + len(lengths), self._used + len(members)
        return np.arange(first, self._count)

    def union(self, arrays: Iterable[Any]) -> Any:
        """Unite arrays element by element, with broadcasting. None stands for no dependence."""
        given = [array for array in arrays if array is not None]
        if len(given) < 2:
            return given[0] if given else None
        if all(array is given[0] for array in given):
            return given[0]
        shape = np.broadcast_shapes(*(array.shape for array in given))
        stacked = np.stack(np.broadcast_arrays(*map(_unrepeated, given)), -1)
        return np.broadcast_to(self.along(stacked, [-1])[..., 0], shape)

    def along(self, sets: Any, axes: Iterable[int]) -> Any:
        """Unite an array along axes, which stay with length 1."""
        axes = sorted({axis % sets.ndim for axis in axes})
        shape = [1 if k in axes else n for k, n in enumerate(sets.shape)]
        core = np.moveaxis(_unrepeated(sets), axes, range(-len(axes), 0))
        kept = core.shape[: sets.ndim - len(axes)]
        owners = np.arange(prod(kept)).repeat(prod(core.shape[len(kept) :]))
        found = self.collected(owners, core.ravel(), prod(kept)).reshape(kept)
        return np.broadcast_to(np.expand_dims(found, axes), shape)

    def of_all(self, arrays: Iterable[Any]) -> Any:
        """Unite every element of every array."""
        parts = [_unrepeated(array).ravel() for array in arrays if array is not None]
        sets = np.concatenate([np.zeros(1, np.intp), *parts])
        return self.collected(np.zeros(len(sets), np.intp), sets, 1).reshape(())

    def through(self, rows: Any, columns: Any, sets: Any, count: int) -> Any:
        """Multiply by a matrix of `count` rows with entries at these places, along axis 0."""
        width = prod(sets.shape[1:])
        owners = rows.astype(np.intp)[:, None] * width + np.arange(width)
        found = self.collected(owners.ravel(), sets[columns].ravel(), count * width)
        return found.reshape(count, *sets.shape[1:])


def _unrepeated(array: Any) -> Any:
    """Undo broadcasting."""
    return array[(..., *(slice(None if step else 1) for step in array.strides))]
