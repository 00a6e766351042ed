"""Whether arrays share memory, in about linear time however many they are."""

from collections.abc import Iterator, Sequence
from math import gcd
from typing import Any

import numpy as np
from numpy.lib.array_utils import byte_bounds

_FEW = 8


def any_overlap(targets: Sequence[Any], others: Sequence[Any]) -> bool:
    """Tell whether a target shares an element with another target or with one of the others."""
    arrays = [*targets, *others]
    if len(arrays) <= _FEW or not all(isinstance(a, np.ndarray) for a in arrays):
        return any(
            _on_one_device(a, b) and np.shares_memory(a, b)
            for k, a in enumerate(targets)
            for b in arrays[k + 1 :]
        )
    if all(a.base is None for a in arrays):
        distinct = set(map(id, targets))
        return len(distinct) < len(targets) or not distinct.isdisjoint(map(id, others))
    for run in _runs(arrays):
        ours = [arrays[k] for k in run if k < len(targets)]
        rest = [arrays[k] for k in run if k >= len(targets)]
        if ours and (any_overlap if len(run) <= _FEW else _marks_collide)(ours, rest):
            return True
    return False


def _on_one_device(a: Any, b: Any) -> bool:
    return isinstance(a, np.ndarray) == isinstance(b, np.ndarray)


def _runs(arrays: Sequence[Any]) -> Iterator[list[int]]:
    """Group the positions of arrays whose ranges of addresses are chained by overlaps."""
    run: list[int] = []
    end = 0
    for (low, high), k in sorted((byte_bounds(a), k) for k, a in enumerate(arrays) if a.size):
        if low >= end:
            yield run
            run = []
        run.append(k)
        end = max(end, high)
    yield run


def _marks_collide(targets: Sequence[Any], others: Sequence[Any]) -> bool:
    """Mark what each array covers, since interleaved ones, such as columns, have no order."""
    arrays = [*targets, *others]
    lows, highs = zip(*map(byte_bounds, arrays), strict=True)
    start = min(lows)
    unit = gcd(*(n for a in arrays for n in (a.ctypes.data - start, a.itemsize, *a.strides)))
    marks = np.zeros((max(highs) - start) // unit, bool)

    def cells(a: Any) -> Any:
        shape, strides = (*a.shape, a.itemsize // unit), (*(s // unit for s in a.strides), 1)
        return np.ndarray(shape, bool, marks, (a.ctypes.data - start) // unit, strides)

    for other in others:
        cells(other)[...] = True
    for own in map(cells, targets):
        if own.any():
            return True
        own[...] = True
    return False
