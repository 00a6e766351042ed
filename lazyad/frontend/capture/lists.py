"""Lists that grow in a captured loop, or are indexed by its counter.

Such a list ends in a `Tail`, which keeps its items as the rows of arrays. Afterwards the tail is
replaced by one light object for each row.
"""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyad.frontend.capture import sharing
from lazyad.frontend.capture.integers import clipped, simplified
from lazyad.frontend.capture.journal import GiveUp, Journal
from lazyad.frontend.capture.values import (
    Group,
    Leaf,
    Lost,
    Snapshot,
    built,
    converted,
    joined,
    outline_of,
    snapshot,
    varying,
)
from lazyad.graph.arrays import stand_in
from lazyad.graph.handles import wrap
from lazyad.graph.nodes import leaf
from lazyad.graph.record import apply
from lazyad.graph.subgraphs import as_node
from lazyad.ops.aliasing import freeze
from lazyad.ops.arithmetic import cast
from lazyad.ops.control.assuming import assume
from lazyad.ops.indexing import ARRAY, GETITEM, SETITEM
from lazyad.ops.joining import as_array, rows_of


class Sizes:
    """What is known of a tail without any value. A snapshot does not look into it."""

    def __init__(self, item: Snapshot, most: int, is_exact: bool) -> None:
        #: The template of an item, the most items that it may hold, and whether it holds as many.
        self.item, self.most, self.is_exact = item, most, is_exact


@dataclasses.dataclass(frozen=True, eq=False)
class Tail:
    #: One array for each leaf of an item, and how many of their rows are in use.
    columns: tuple[Any, ...]
    count: Any
    sizes: Sizes

    @property
    def capacity(self) -> int:
        return len(self.columns[0])


def tail_of(items: Any) -> Tail | None:
    is_list = type(items) in (list, tuple) and items
    return items[-1] if is_list and type(items[-1]) is Tail else None


def _varying_everywhere(item: Snapshot) -> Snapshot:
    if isinstance(item, Group):
        return item._replace(children=tuple(map(_varying_everywhere, item.children)))
    return item._replace(value=None, memory=None) if isinstance(item, Leaf) else item


def common_template(templates: Sequence[Snapshot]) -> Snapshot:
    common = _varying_everywhere(templates[0])
    for other in {outline_of(x): x for x in map(_varying_everywhere, templates)}.values():
        common = joined(common, other)
    if isinstance(common, Lost) or not any(varying(common, common)):
        raise GiveUp("a list holds items that are not all numbers, or arrays of one shape")
    return common


def _columns(template: Snapshot, items: Sequence[Any], journal: Journal) -> list[Any]:
    if isinstance(template, Leaf) and len(items) > 16 and not template.is_array:
        return [wrap(as_node(cast(as_array(list(items)), template.form.dtype)))]
    rows = [list(varying(template, snapshot(item, journal, None))) for item in items]
    columns = []
    for position, (part, _) in enumerate(varying(template, template)):
        shape, dtype, _ = part.form
        given = [wrap(converted(*row[position])) for row in rows]
        column = wrap(as_node(np.stack(given)) if given else leaf(stand_in((0, *shape), dtype)))
        memories = [found.memory for row in rows if (found := row[position][1]) and found.is_array]
        sharing.pair(column, memories)
        columns.append(column)
    return columns


def item_templates(items: Sequence[Any], journal: Journal) -> list[Snapshot]:
    """Describe the items of a list, and those of its tail. Of many numbers, a few stand for all."""
    distinct = {
        (type(x), getattr(x, "dtype", None), getattr(x, "shape", id(x) * isinstance(x, tuple))): x
        for x in items
    }
    found = distinct.values()
    return [x.sizes.item if type(x) is Tail else snapshot(x, journal, None) for x in found]


def as_tail(items: Sequence[Any], template: Snapshot, capacity: int, journal: Journal) -> Tail:
    """Put items, or those of a tail, in a tail of this template and at least this capacity."""
    old = tail_of(items)
    if old is None:
        old = Tail(
            tuple(_columns(template, items, journal)), len(items), Sizes(template, len(items), True)
        )
    elif len(items) > 1:
        raise GiveUp("a list holds items that are not all numbers, or arrays of one shape")
    columns = []
    for column, (part, _) in zip(old.columns, varying(template, template), strict=True):
        missing = (capacity - len(column), *column.shape[1:])
        new = wrap(as_node(cast(column, part.form.dtype)))
        if missing[0] > 0:
            spare = wrap(leaf(stand_in(missing, part.form.dtype)))
            new = wrap(as_node(np.concatenate([new, spare]))) if len(column) else spare
        sharing.pair(new, sharing.partners_of(column))
        columns.append(new)
    return Tail(tuple(columns), old.count, Sizes(template, old.sizes.most, old.sizes.is_exact))


def with_item(tail: Tail, position: Any, value: Any, journal: Journal) -> Tail:
    """Return a tail with one row replaced. It is wider or longer if it has to be."""
    given = snapshot(value, journal, None)
    template = common_template([tail.sizes.item, given])
    tail = as_tail([tail], template, 0, journal)
    is_traced = not isinstance(position, int)
    arrays, index = ((position,), (ARRAY,)) if is_traced else ((), (position,))
    columns = []
    for column, (part, found) in zip(tail.columns, varying(template, given), strict=True):
        row = wrap(converted(part, found))
        new = wrap(as_node(apply(SETITEM, (column, row, *arrays), {"index": index})))
        memories = (
            [found.memory, *sharing.partners_of(found.memory)] if found and found.is_array else []
        )
        sharing.pair(new, [*sharing.partners_of(column), *memories])
        columns.append(new)
    return dataclasses.replace(tail, columns=tuple(columns))


def appended(tail: Tail, value: Any, journal: Journal) -> Tail:
    sizes = tail.sizes
    tail = as_tail([tail], sizes.item, sizes.most + 1, journal)
    tail = with_item(tail, tail.count, value, journal)
    return Tail(
        tail.columns, tail.count + 1, Sizes(tail.sizes.item, sizes.most + 1, sizes.is_exact)
    )


def position_in(tail: Tail, index: Any) -> Any:
    index = simplified(index)
    is_negative = index < 0
    position = index + tail.count * is_negative
    assume((position >= 0) & (position < tail.count))
    return clipped(simplified(position), 0, tail.capacity - 1)


def item_at(tail: Tail, position: Any, journal: Journal) -> Any:
    is_traced = not isinstance(position, int)
    arrays, index = ((position,), (ARRAY,)) if is_traced else ((), (position,))
    rows = [apply(GETITEM, (column, *arrays), {"index": index}) for column in tail.columns]
    made: list[Any] = []
    value = built(tail.sizes.item, iter(rows), journal, made)
    freeze(*made)  # a write would not reach the list
    return value


def as_items(tail: Tail, count: int, journal: Journal) -> list[Any]:
    template = tail.sizes.item
    if isinstance(template, Leaf):
        return rows_of(tail.columns[0], count, is_weak=template.is_weak)
    if (
        isinstance(template, Group)
        and template.kind is tuple
        and all(isinstance(c, Leaf) for c in template.children)
    ):
        columns = zip(tail.columns, template.children, strict=True)
        return list(zip(*(rows_of(column, count, is_weak=c.is_weak) for column, c in columns)))
    return [item_at(tail, position, journal) for position in range(count)]
