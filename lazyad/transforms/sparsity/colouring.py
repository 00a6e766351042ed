"""Colouring a pattern, so that few products with a Jacobian give all its entries.

Columns that share no row get one colour, and one tangent that moves them all gives each of their
entries apart from the others. Likewise one cotangent serves rows that share no column. A few full
rows would give every column its own colour, so such rows are found backwards and the rest forwards,
or the other way round for a few full columns.
"""

from collections.abc import Sequence
from itertools import pairwise, product
from typing import Any, NamedTuple

import numpy as np

from lazyad.transforms.sparsity.patterns import Pattern

#: The colour of a column or a row that no seed moves.
UNSEEDED = -1
_LARGEST_STENCIL = 7


class Colouring(NamedTuple):
    pattern: Pattern
    #: The colours of the columns, for tangents, and those of the rows, for cotangents.
    of_columns: Any
    of_rows: Any
    #: Where each entry is among the tangents of the outputs, followed by the inputs' gradients.
    places: Any

    @property
    def tangents(self) -> int:
        return int(self.of_columns.max(initial=UNSEEDED)) + 1

    @property
    def cotangents(self) -> int:
        return int(self.of_rows.max(initial=UNSEEDED)) + 1


def _greedy(lines: Any, crossings: Any, count: int) -> Any:
    """Give each line in turn the first colour that none of its crossings has seen."""
    crossed = crossings[np.argsort(lines, kind="stable")].tolist()
    bounds = np.concatenate([[0], np.cumsum(np.bincount(lines, minlength=count))]).tolist()
    seen, colours = [0] * (int(crossings.max(initial=0)) + 1), []
    for start, stop in pairwise(bounds):
        own, taken = crossed[start:stop], 0
        for k in own:
            taken |= seen[k]
        bit = ~taken & (taken + 1)
        for k in own:
            seen[k] |= bit
        colours.append(bit.bit_length() - 1 if own else UNSEEDED)
    return np.array(colours, np.int32)


def _on_grid(lines: Any, crossings: Any, count: int) -> Any:
    """Colour a grid with as many colours as its stencil has points, or return None.

    The greedy order needs 7 for the 5 points of a Laplacian. Here the colour is a linear function
    of the coordinates, whose strides are guessed from one stencil, and it is checked on them all.
    """
    lengths = np.bincount(crossings)
    if not 1 < (points := int(lengths.max(initial=0))) <= _LARGEST_STENCIL:
        return None
    whole = np.flatnonzero(lengths == points)
    stencil = np.sort(lines[crossings == whole[len(whole) // 2]])
    strides = [int(step) for step in stencil - stencil[points // 2] if step > 1]
    if not 1 <= len(strides) <= 2:
        return None

    def colours(of: Any, slopes: Sequence[int]) -> Any:
        return sum((slope * (of // stride) for slope, stride in zip(slopes, strides)), of) % points

    for slopes in product(range(points), repeat=len(strides)):
        if len(set(colours(stencil, slopes))) == points:
            found = colours(np.arange(count), slopes).astype(np.int32)
            is_valid = np.bincount(crossings.astype(np.intp) * points + found[lines]).max() == 1
            return (
                np.where(np.bincount(lines, minlength=count), found, UNSEEDED) if is_valid else None
            )
    return None


def _colours(lines: Any, crossings: Any, count: int) -> Any:
    """Colour the columns that cross some rows, or the other way round, given the entries."""
    found = _on_grid(lines, crossings, count)
    return _greedy(lines, crossings, count) if found is None else found


def _longest_apart(lengths: Any) -> tuple[int, int]:
    """Choose the longest line that stays, if each longer one takes a seed of its own.

    Return the fewest seeds that this can come to, and that length. A second direction has to
    halve them, since it is a second pass through the graph.
    """
    ordered = np.append(np.sort(lengths)[::-1], 0)
    costs = ordered + np.arange(len(ordered))
    best = int(np.argmin(costs))
    best = best if 2 * costs[best] < costs[0] else 0
    return int(costs[best]), int(ordered[best])


def fewest_seeds(pattern: Pattern) -> int:
    """Estimate, from below, how many tangents and cotangents `coloured` will need."""
    lengths = np.diff(pattern.indptr), np.bincount(pattern.indices)
    return min(_longest_apart(counts)[0] for counts in lengths)


def coloured(pattern: Pattern, *, may_push: bool, may_pull: bool) -> Colouring:
    (height, width), rows, columns = pattern.shape, pattern.rows(), pattern.indices
    in_rows, in_columns = np.diff(pattern.indptr), np.bincount(columns, minlength=width)
    (forwards, longest_row), (backwards, longest_column) = map(
        _longest_apart, (in_rows, in_columns)
    )
    if not (may_push and may_pull):
        is_pulled = np.full(len(rows), may_pull)
    elif forwards <= 2 * backwards:  # forward mode stores nothing, and scatters nothing
        is_pulled = (in_rows > longest_row)[rows]
    else:
        is_pulled = (in_columns <= longest_column)[columns]
    of_columns = _colours(columns[~is_pulled], rows[~is_pulled], width)
    of_rows = _colours(rows[is_pulled], columns[is_pulled], height)
    found = Colouring(pattern, of_columns, of_rows, None)
    pushed = of_columns.astype(np.int64)[columns] * height + rows
    pulled = found.tangents * height + of_rows.astype(np.int64)[rows] * width + columns
    places = np.where(is_pulled, pulled, pushed)
    return found._replace(
        places=places.astype(np.int32) if places.max(initial=0) < 2**31 else places
    )
