"""Recording a branch or a loop, given functions that run its sides or one step of its body.

The code is run and its stores are undone, as often as it takes to learn which places it changes and
which templates fit them. The last recording becomes the region, whose results go to those places.
"""

import dataclasses
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from itertools import combinations
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import Location
from lazyad.frontend.capture import lists, sharing
from lazyad.frontend.capture.integers import ranges
from lazyad.frontend.capture.journal import Changes, GiveUp, Journal, Place
from lazyad.frontend.capture.lists import Sizes, Tail
from lazyad.frontend.capture.values import (
    Group,
    Leaf,
    Lost,
    Same,
    Snapshot,
    built,
    converted,
    joined,
    outline_of,
    snapshot_of,
    store_built,
    varying,
)
from lazyad.frontend.promotion import live
from lazyad.frontend.widening import Types, either, note_types
from lazyad.graph.cache import refresh
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node
from lazyad.graph.record import apply, unpack
from lazyad.graph.state import local
from lazyad.graph.subgraphs import Recording, Subgraph, as_node, strongly_typed
from lazyad.ops.control.primitives import LOOP, STEP, UNBOUNDED, joined_sides
from lazyad.ops.python_numbers import python_number

Key = tuple[int, Any]
IsNeeded = Callable[[Place], bool]
DEAD = Lost("it is read before it is assigned")
_MOST_RUNS = 8
# How many steps of a `while` loop that fills a list are run at a time, if the items are numbers.
_CHUNK = 1 << 17


class Peel(GiveUp):
    """The first step of a loop differs from the others, and is best run before it."""


class _ListUse(NamedTuple):
    """A list that has to end in a tail, and what that tail was at the end of a run."""

    place: Place
    sizes: Sizes


@dataclasses.dataclass
class _Run:
    """What one run of a body or a side has left in the places that it has changed."""

    recording: Recording
    places: dict[Key, Place]
    ends: dict[Key, Snapshot]
    lists: dict[Key, _ListUse]
    dead: list[Place]
    changes: Changes
    left: list[tuple[Place, Any]] = dataclasses.field(default_factory=list)

    def ends_of(self, places: dict[Key, Place], journal: Journal) -> dict[Key, Snapshot]:
        """A place that the run has left alone may still refer to something that it has changed."""
        with self.recording, journal.undone():
            for place, value in self.left:
                journal.store(place, value, is_own=True)
            return {
                key: self.ends.get(key) or snapshot_of(place, journal, None)
                for key, place in places.items()
            }


def _list_use(place: Place, before: Sequence[Any], journal: Journal) -> _ListUse | None:
    """Note a list that has a new length or a tail. A snapshot then finds its old sizes."""
    now = place.get()
    tail, old = lists.tail_of(now), lists.tail_of(before)
    if tail is None and len(now) == len(before):
        return None
    if tail is not None and old is not None:
        place.put((dataclasses.replace(tail, sizes=old.sizes),))
        return _ListUse(place, tail.sizes)
    template = lists.common_template(lists.item_templates(now, journal))
    return _ListUse(place, Sizes(template, len(now) if tail is None else tail.sizes.most, True))


def _finish(
    recording: Recording,
    journal: Journal,
    changes: Changes,
    is_needed: IsNeeded,
    known: Iterable[Key],
) -> _Run:
    run = _Run(recording, {}, {}, {}, [], changes)
    for key, (place, before) in changes.before.items():
        if not is_needed(place):
            run.dead.append(place)
        elif key in known or (key in changes.written and not sharing.is_same(place.get(), before)):
            if isinstance(place.holder, list) and (use := _list_use(place, before, journal)):
                run.lists[key] = use
            run.places[key], run.ends[key] = place, snapshot_of(place, journal, changes)
    run.left = [(place, place.get()) for place in run.places.values()]
    return run


def _make_room(place: Place, template: Snapshot, capacity: int, journal: Journal) -> bool:
    """Give a list a tail of this template and capacity. Tell whether it lacked one."""
    items = place.get()
    template = lists.common_template([template, *lists.item_templates(items, journal)])
    tail = lists.tail_of(items)
    if tail and tail.capacity >= capacity and outline_of(tail.sizes.item) == outline_of(template):
        return False
    journal.store(place, (lists.as_tail(items, template, capacity, journal),))
    return True


def _resize(place: Place, most: int, is_exact: bool, count: Any = None) -> None:
    tail: Tail = place.get()[0]
    count = tail.count if count is None else count
    place.put((Tail(tail.columns, count, Sizes(tail.sizes.item, most, is_exact)),))


def _fresh(nodes: Iterable[Node]) -> None:
    """A view may have had its node made during an earlier run, which computed nothing."""
    if not local.state.lazy:
        for node in nodes:
            if not node.computed and node.inputs and all(p.computed for p in node.inputs):
                refresh(node)


def _is_copied(template: Snapshot) -> bool:
    return isinstance(template, Group) and (
        template.original is not None or any(map(_is_copied, template.children))
    )


def _refuse_lost(templates: dict[Key, Snapshot], places: dict[Key, Place]) -> None:
    for key, template in templates.items():
        if isinstance(template, Lost) and not isinstance(places[key].holder, ArrayNode):
            raise GiveUp(f"it cannot carry {places[key].key or 'a list'}: {template.reason}")


def branch(
    journal: Journal, condition: Any, sides: Sequence[Callable[[], None]], is_needed: IsNeeded
) -> None:
    """Record the false side and the true one. With no region around it, be strict."""
    is_outermost = not journal.depth
    for _ in range(_MOST_RUNS):
        runs = [_run_side(journal, side, is_needed) for side in sides]
        uses = [use for run in runs for use in run.lists.values()]
        if uses and is_outermost:
            raise GiveUp("it changes the length of a list")
        if not sum(_make_room(u.place, u.sizes.item, u.sizes.most, journal) for u in uses):
            break
    else:
        raise GiveUp("a list does not settle")
    places = runs[0].places | runs[1].places
    ends = [run.ends_of(places, journal) for run in runs]
    # A solver's callback has no values, so there a guard is no alternative.
    is_exact = is_outermost and not local.state.lazy
    templates = {key: joined(ends[0][key], ends[1][key], is_exact=is_exact) for key in places}
    leaves = [
        [pair for key in places for pair in varying(templates[key], end[key])] for end in ends
    ]
    if is_outermost:
        _refuse_lost(templates, places)
        _refuse_shared(templates, leaves, runs, journal)
    recorded = []
    for run, pairs in zip(runs, leaves):
        with run.recording:
            recorded.append((run.recording, [converted(*pair) for pair in pairs]))
    _fresh(node for recording, results in recorded for node in recording.captured((), results))
    results = iter(joined_sides(condition, recorded))
    sizes = {
        key: [
            run.lists[key].sizes if key in run.lists else places[key].get()[0].sizes for run in runs
        ]
        for key in runs[0].lists | runs[1].lists
    }
    made: list[Any] = []
    for key, place in places.items():
        store_built(place, built(templates[key], results, journal, made), journal)
    for place in runs[0].dead + runs[1].dead:
        journal.store(place, DEAD)
    for key, (a, b) in sizes.items():
        _resize(places[key], max(a.most, b.most), a.is_exact and b.is_exact and a.most == b.most)
    for value, (_, a), (_, b) in zip(made, *leaves) if is_outermost else ():
        if a and b and not a.is_array:
            note_types(value, either(condition, a.types, b.types))
    # All partners are found before any is added, or those of one side would pass for the other's.
    partners = [_partners_among(made, [found for _, found in pairs]) for pairs in leaves]
    for taken, found in enumerate(partners):
        for array, other, is_certain in found:
            test = partial(_is_taken, condition, taken) if is_certain and is_outermost else None
            sharing.pair(array, [other], test)


def _is_taken(condition: Any, side: int) -> bool:
    return bool(condition) == side


def _run_side(journal: Journal, side: Callable[[], None], is_needed: IsNeeded) -> _Run:
    with Recording() as recording, journal.undone() as changes:
        side()
        return _finish(recording, journal, changes, is_needed, ())


def _refuse_shared(
    templates: dict[Key, Snapshot], leaves: Sequence[Any], runs: Sequence[_Run], journal: Journal
) -> None:
    """Where a guard would do, a region may not hide which array or object a name refers to."""
    for pairs, run in zip(leaves, runs):
        for _, found in pairs:
            is_old = (
                found and found.memory is not None and not journal.is_new(found.memory, run.changes)
            )
            if is_old and not (found.is_whole and isinstance(found.memory, ArrayNode)):
                raise GiveUp("it chooses between arrays that are there already")
    if any(map(_is_copied, templates.values())):
        raise GiveUp("it chooses between objects that are there already")


def _partners_among(
    made: Sequence[Any], sources: Sequence[Leaf | None]
) -> list[tuple[Any, Any, bool]]:
    """Pair each new array with all that its source may share memory with, and tell if it must."""
    arrays = [(new, s.memory) for new, s in zip(made, sources) if s and s.memory is not None]
    return [
        *((new, other, False) for new, x in arrays for other in sharing.partners_of(x)),
        *((new, x, True) for new, x in arrays),
        *((a, b, x is y) for (a, x), (b, y) in combinations(arrays, 2) if sharing.may_share(x, y)),
    ]


class Loop:
    """`step(counter)` runs the body once, and returns whether to go on."""

    def __init__(
        self,
        journal: Journal,
        step: Callable[[Any], Any],
        is_needed: IsNeeded,
        count: Any,
        bound: int,
    ) -> None:
        self.journal, self.step, self.is_needed = journal, step, is_needed
        self.count, self.bound, self.is_outermost = count, bound, not journal.depth
        self.places: dict[Key, Place] = {}
        self.templates: dict[Key, Snapshot] = {}
        self.firsts: dict[Key, Snapshot] = {}
        #: For the arrays that are carried by name, by place and position: the arrays from before
        #: that each may share its memory with, and the pairs that may share it with each other.
        self.outside: dict[Any, dict[int, Any]] = {}
        self.pairs: set[tuple[Any, Any]] = set()

    def _slots(self, snapshots: dict[Key, Snapshot]) -> dict[Any, tuple[Leaf, Leaf | None]]:
        return {
            (key, position): pair
            for key, template in self.templates.items()
            for position, pair in enumerate(varying(template, snapshots[key]))
        }

    def _run(self) -> _Run:
        journal, slots = self.journal, self._slots(self.firsts)
        with Recording() as recording, journal.undone() as changes:
            counter = recording.parameter(STEP)
            ranges[counter.node] = 0, self.bound - 1 if self.bound < UNBOUNDED else np.inf
            given = [recording.parameter(template.form) for template, _ in slots.values()]
            self.parameters = [array.node for array in (counter, *given)]
            rest, made = iter(given), list[Any]()
            for key, place in self.places.items():
                store_built(
                    place, built(self.templates[key], rest, journal, made), journal, is_own=True
                )
            self.starts = dict(zip(slots, made, strict=True))
            for slot, array in self.starts.items():
                others = [self.starts[b] for a, b in self.pairs if a == slot and b in slots]
                sharing.pair(array, [*self.outside.get(slot, {}).values(), *others])
            self.goes_on = as_node(strongly_typed(self.step(python_number(counter))))
            # An array is carried only while it is written to under a name that is not carried.
            kept = [
                k
                for k, p in self.places.items()
                if k in changes.written or not isinstance(p.holder, ArrayNode)
            ]
            return _finish(recording, journal, changes, self.is_needed, kept)

    def _learn(self, run: _Run) -> bool:
        """Take in a run, and tell whether it was made with the right templates."""
        if self._grow_lists(run):
            self.places, self.templates, self.firsts = {}, {}, {}
            return False
        before = {key: outline_of(template) for key, template in self.templates.items()}
        firsts = {key: snapshot_of(place, self.journal, None) for key, place in run.places.items()}
        self.templates = {
            key: joined(self.templates.get(key, firsts[key]), run.ends[key]) for key in run.places
        }
        self.places, self.firsts = run.places, firsts
        is_same = [*before.items()] == [(key, outline_of(t)) for key, t in self.templates.items()]
        return not self._learn_sharing(run) and is_same

    def _grow_lists(self, run: _Run) -> bool:
        has_grown = False
        for place, sizes in run.lists.values():
            tail = lists.tail_of(place.get())
            most = tail.sizes.most if tail else len(place.get())
            if sizes.most < most:
                raise GiveUp("it shortens a list")
            if sizes.most > most and self.bound == UNBOUNDED:
                if not self.is_outermost or isinstance(self.count, ArrayNode):
                    raise GiveUp("a list grows for a number of steps that has no bound")
                size = sum(
                    int(np.prod(part.form.shape)) for part, _ in varying(sizes.item, sizes.item)
                )
                self.count = self.bound = max(_CHUNK // size, 256)
            capacity = most + (sizes.most - most) * self.bound
            has_grown |= _make_room(place, sizes.item, capacity, self.journal)
        return has_grown

    def _sharing(self, snapshots: dict[Key, Snapshot], changes: Changes) -> tuple[Any, set[Any]]:
        slots = self._slots(snapshots).items()
        arrays = {slot: x.memory for slot, (_, x) in slots if x and x.memory is not None}
        outside = {
            slot: {
                id(x): x
                for x in (a, *sharing.partners_of(a))
                if not self.journal.is_new(x, changes)
            }
            for slot, a in arrays.items()
        }
        return outside, {
            (a, b) for a, b in combinations(arrays, 2) if sharing.may_share(arrays[a], arrays[b])
        }

    def _learn_sharing(self, run: _Run) -> bool:
        count = len(self.pairs) + sum(map(len, self.outside.values()))
        for snapshots in self.firsts, run.ends:
            outside, pairs = self._sharing(snapshots, run.changes)
            self.pairs |= pairs
            for slot, others in outside.items():
                self.outside.setdefault(slot, {}).update(others)
        return len(self.pairs) + sum(map(len, self.outside.values())) > count

    def _rotation(self, run: _Run) -> dict[Any, Any]:
        """For the arrays that only swap names: the slot to which a step takes each slot's array."""
        firsts, owners = self._slots(self.firsts), {id(x): slot for slot, x in self.starts.items()}
        moves = {
            owners[id(end.memory)]: slot
            for slot, (_, end) in self._slots(run.ends).items()
            if end
            and end.is_whole
            and id(end.memory) in owners
            and (first := firsts[slot][1])
            and first.is_whole
            and first.memory is not None
        }
        while stray := [
            slot
            for slot, target in moves.items()
            if target not in moves or slot not in moves.values()
        ]:
            moves = {slot: target for slot, target in moves.items() if slot not in stray}
        return moves

    def record(self, *, may_peel: bool) -> Subgraph:
        """Find the body. Raise Peel if that would go better after one step."""
        for _ in range(_MOST_RUNS):
            run = self._run()
            is_settled = self._learn(run)
            changed = [
                k
                for k, t in self.templates.items()
                if isinstance(t, Lost) and not isinstance(run.ends[k], Lost)
            ]
            if may_peel and changed and not isinstance(self.places[changed[0]].holder, ArrayNode):
                raise Peel(f"{self.places[changed[0]].key} changes its type")
            if is_settled:
                break
        else:
            raise GiveUp("what it carries from step to step does not settle")
        self.run = run
        self.is_counted = not (self.goes_on.sources or isinstance(self.count, ArrayNode))
        self.moves = self._rotation(run) if self.is_counted or self.is_outermost else {}
        firsts = self._slots(self.firsts)
        rotating = {id(live(firsts[slot][1].memory)) for slot in self.moves}  # type: ignore[union-attr]
        lost = [p.holder for k, p in self.places.items() if isinstance(self.templates[k], Lost)]
        if may_peel and any(isinstance(x, ArrayNode) and id(x) not in rotating for x in lost):
            raise Peel("it writes to an array, and then gives its name to another")
        if self.is_outermost:
            _refuse_lost(self.templates, self.places)
        with run.recording:
            ends = [self.goes_on, *(converted(*pair) for pair in self._slots(run.ends).values())]
        self.captured = run.recording.captured(self.parameters, ends)
        return run.recording.close([*self.parameters, *self.captured], ends)

    def apply(self, body: Subgraph, location: Location) -> None:
        """Make the loop's node, and store its results."""
        journal, run, slots = self.journal, self.run, self._slots(self.firsts)
        firsts = [converted(*pair) for pair in slots.values()]
        _fresh([*firsts, *self.captured])
        count = self.count if isinstance(self.count, ArrayNode) else np.int64(self.count)
        arrays = [strongly_typed(x) for x in (count, *map(wrap, [*firsts, *self.captured]))]
        settings = {"body": body, "bound": self.bound, "location": location}
        taken, *found = unpack(apply(LOOP, arrays, settings))
        results = dict(zip(slots, found, strict=True))
        has_steps = not isinstance(self.count, ArrayNode)
        outside, pairs = (
            self._sharing(run.ends, run.changes) if has_steps else (self.outside, self.pairs)
        )
        tails = {key: use.place.get()[0] for key, use in run.lists.items()}
        returning = self._returning(results, slots, taken)
        rest, made = iter(results.values()), list[Any]()
        for key, place in self.places.items():
            store_built(place, built(self.templates[key], rest, journal, made), journal)
        for original, last in returning:
            journal.store(Place(original), last)
        for place in run.dead:
            journal.store(place, DEAD)
        for key, (place, sizes) in run.lists.items():
            old = tails[key]
            most = old.sizes.most + (sizes.most - old.sizes.most) * self.bound
            is_exact = sizes.is_exact and (self.is_counted or most == old.sizes.most)
            _resize(place, most, is_exact, most if is_exact and type(old.count) is int else None)
        for value, (_, last) in zip(made, self._slots(run.ends).values()) if has_steps else ():
            if last and not last.is_array:
                note_types(value, Types(last.types.possible))
        ends = {slot: x for slot, x in zip(slots, made) if slot not in self.moves}
        for slot, array in ends.items():
            sharing.pair(array, outside.get(slot, {}).values())
            sharing.pair(array, [ends[b] for a, b in pairs if a == slot and b in ends])

    def _returning(self, results: dict[Any, Any], slots: dict[Any, Any], taken: Any) -> list[Any]:
        """Give each array that swaps names its last name. Return those to update, with nodes."""
        updates, lasts = [], dict(results)
        for slot in self.moves:
            cycle = [slot]
            while self.moves[cycle[-1]] != slot:
                cycle.append(self.moves[cycle[-1]])
            steps = self.count if self.is_counted else taken
            target = cycle[int(steps % len(cycle))]
            original = live(slots[slot][1].memory)
            results[target] = Same(original)
            if (id(original), None) in self.places:
                updates.append((original, as_node(lasts[target])))
        return updates
