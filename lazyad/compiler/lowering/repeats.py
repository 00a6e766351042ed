"""Finding the Python loops in a trace: runs of nodes that repeat, with the same wiring each time.

A trace may have a million nodes, so they are only ever visited in bulk.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain, count, repeat
from math import prod
from operator import attrgetter, eq
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.arrays import PYTHON_NUMBERS, same_bits
from lazyad.graph.nodes import Node

#: The position of a node that is neither computed nor an input of the plan.
CONSTANT = -1
# Shorter loops compile quickly as they are, and gain from being simplified across their steps.
_FEWEST_NODES = 1000
_FEWEST_STEPS = 12
_LONGEST_BODY = 20_000
# In elements per node. A loop copies some arrays that its steps, written out, would not; on larger
# arrays that is worth it only if the trace is very long, and on the largest never.
_SMALL_ARRAYS, _LARGEST_ARRAYS = 1 << 8, 1 << 13
_VERY_LONG = 10_000
# These take as long to compile as so many other nodes, and count as such in the limits above.
_EFFORT = {"fourier": 200}
_DEEPEST_MEMORY = 16  # steps
_SPARE_BYTES = 1 << 20
_MULTIPLES = (1, 2, 3, 4)

_inputs, _params = attrgetter("inputs"), attrgetter("params")


class Repeat(NamedTuple):
    start: int
    period: int
    steps: int

    @property
    def stop(self) -> int:
        return self.start + self.period * self.steps

    def between(self, first: int, last: int) -> "Repeat":
        return Repeat(self.start + first * self.period, self.period, last - first)


def form_of(node: Node) -> Any:
    """Return all that matters of a value to the ops that use it."""
    kind = type(node.output)
    return node.shape, node.dtype, kind if kind in PYTHON_NUMBERS else None


def slid(node: Node) -> tuple[list[Any], list[int]]:
    """Split a read's or a write's index into its pattern and where it starts on each axis."""
    shape, index = node.inputs[0].shape, node.params["index"]
    hidden = len(shape) - sum([item is not None and item is not ... for item in index])
    pattern, starts = list(index), list[int]()
    for k, item in enumerate(index):
        if type(item) is int:
            pattern[k] = int
            starts.append(item % shape[len(starts)])
        elif type(item) is slice:
            span = range(shape[len(starts)])[item]
            pattern[k] = len(span), span.step
            starts.append(span.start)
        elif item is not None:
            starts += [0] * (hidden if item is ... else 1)
    return pattern, starts


class Trace:
    """The nodes that a plan computes, and the position of each one's inputs."""

    def __init__(self, nodes: list[Node], inputs: Iterable[Node], outputs: Iterable[Node]) -> None:
        self.nodes, self.repeats = nodes, list[Repeat]()
        self.positions = dict(zip(inputs, count(CONSTANT - 1, -1)))
        efforts = map(_EFFORT.get, map(attrgetter("operator.family"), nodes), repeat(1))
        self._effort = sum(efforts)
        if self._effort < _FEWEST_NODES:
            return
        self._fewest = max(_FEWEST_NODES * len(nodes) // self._effort, _FEWEST_STEPS)
        self.positions.update(zip(nodes, count()))
        parents = list(map(_inputs, nodes))
        arities = list(map(len, parents))
        self._first_edge = np.cumsum([0, *arities])
        self._edges = self._positions_of(chain.from_iterable(parents))
        self._last_use = np.zeros(len(nodes), int)
        users = np.repeat(np.arange(len(nodes)), arities)
        np.maximum.at(self._last_use, self._edges[self._edges >= 0], users[self._edges >= 0])
        results = self._positions_of(outputs)
        self._last_use[results[results >= 0]] = len(nodes)
        shapes = map(tuple, map(attrgetter("shape"), nodes))
        kinds = zip(map(attrgetter("operator"), nodes), shapes, arities)
        # As text, the trace can be searched in linear time.
        letters: dict[Any, str] = defaultdict(lambda: chr(len(letters) % 0x110000))
        self._text = "".join(map(letters.__getitem__, kinds))

    def _positions_of(self, nodes: Iterable[Node]) -> Any:
        return np.fromiter(map(self.positions.get, nodes, repeat(CONSTANT)), int)

    def column(self, found: Repeat, place: int) -> list[Node]:
        """Return the node at one place of the body, for each step."""
        return self.nodes[found.start + place : found.stop : found.period]

    def edges(self, found: Repeat) -> Any:
        """Return the position of every input of the body, with a row for each step."""
        first, last = self._first_edge[[found.start, found.stop]]
        return self._edges[first:last].reshape(found.steps, -1)

    def used_later(self, found: Repeat) -> Any:
        """Tell, by step and place, which nodes are needed after the loop."""
        return (self._last_use[found.start : found.stop] >= found.stop).reshape(found.steps, -1)

    def depths(self, found: Repeat) -> Any:
        """Return, for each place, how many steps later the loop itself still reads it."""
        edges = self.edges(found)[-1] - found.start
        steps, places = np.divmod(edges[edges >= 0], found.period)
        depths = np.zeros(found.period, int)
        np.maximum.at(depths, places, found.steps - 1 - steps)
        return depths

    def kept_for_later(self, found: Repeat) -> Any:
        """Tell which places are needed after the loop at steps that it has itself forgotten."""
        is_forgotten = np.arange(found.steps)[:, None] < found.steps - self.depths(found)
        return (self.used_later(found) & is_forgotten).any(0)

    def find(self, is_lowered: Callable[[Node], bool]) -> Iterator[Repeat]:
        """Yield the loops in order."""
        if self._effort < _FEWEST_NODES:
            return
        floor, probe = 0, self._fewest // 2
        while probe < len(self.nodes):
            skip = self._fewest // 2
            for candidate in self._candidates(floor, probe):
                body = self.nodes[candidate.start : candidate.start + candidate.period]
                is_possible = all(map(is_lowered, body)) and self._is_light(body)
                if is_possible and (found := self._regular_part(candidate, probe)):
                    self.repeats.append(found)
                    yield found
                    floor, skip = found.stop, max(found.stop - probe, 0) + self._fewest // 2
                    break
                # Each try costs as much as the run is long, so a long one gets only a few.
                skip = max(skip, (candidate.stop - probe) // 2)
            probe += skip

    def _is_long(self, found: Repeat) -> bool:
        return found.steps >= _FEWEST_STEPS and found.steps * found.period >= self._fewest

    def _is_light(self, body: Sequence[Node]) -> bool:
        sizes = [_size(node.inputs[1] if node.operator.in_place else node) for node in body]
        limit = _LARGEST_ARRAYS if self._effort >= _VERY_LONG else _SMALL_ARRAYS
        return sum(sizes) <= limit * sum(_EFFORT.get(node.operator.family, 1) for node in body)

    def _candidates(self, floor: int, probe: int) -> Iterator[Repeat]:
        """Yield the runs of repeating ops around a position, those with short bodies first."""
        text, length = self._text, 1
        while probe + length < len(text):
            limit = probe + _LONGEST_BODY + length
            period = text.find(text[probe : probe + length], probe + 1, limit) - probe
            if period < 0:
                return
            ahead = _match(text, probe, period, len(text) - probe - period, 1)
            behind = _match(text, probe, period, probe - floor, -1)
            for body in (period * multiple for multiple in _MULTIPLES):
                candidate = Repeat(probe - behind, body, (behind + period + ahead) // body)
                if self._is_long(candidate):
                    yield candidate
            length = ahead + 1

    def _regular_part(self, found: Repeat, probe: int) -> Repeat | None:
        """Return the steps that are wired like one near `probe`, if they are worth a loop."""
        model = max((probe - found.start) // found.period, min(_DEEPEST_MEMORY, found.steps // 2))
        model = min(model, found.steps - 3)
        for test in (self._wired_alike, self._fed_alike):
            is_alike = test(found, model)
            unlike = np.flatnonzero(~is_alike)
            first = unlike[unlike <= model].max(initial=-1) + 1
            found = found.between(int(first), int(unlike[unlike >= model].min(initial=found.steps)))
            model -= first
            if not self._is_long(found):
                return None
        if not self._starts_alike(found):
            found = found.between(1, found.steps)
        shorter = found.between(0, found.steps - 1)
        if self.kept_for_later(shorter).sum() < self.kept_for_later(found).sum():
            found = shorter
        is_deep_enough = found.steps > self.depths(found).max()
        is_sound = is_deep_enough and self._starts_alike(found) and not self._hoards(found)
        return found if is_sound else None

    def _wired_alike(self, found: Repeat, model: int) -> Any:
        edges, period = self.edges(found), found.period
        here, moves = edges[model], edges[model + 1] - edges[model]
        expected = here + moves * (np.arange(found.steps)[:, None] - model)
        earliest = max(found.start + (model - _DEEPEST_MEMORY) * period, found.start)
        is_own = (moves == period) & (here >= earliest)
        # An input that differs from step to step may be any earlier node, but is best an earlier
        # loop's, which is read where that loop left it.
        is_alike = np.where(is_own | (moves == 0), edges == expected, edges != CONSTANT)
        is_alike &= (edges >= 0) | ~is_own
        for earlier in self.repeats:
            is_from = (earlier.start <= here) & (here < earlier.stop)
            if (is_from := is_from & ~is_own & (moves % earlier.period == 0)).any():
                is_inside = (earlier.start <= edges) & (edges < earlier.stop) & (edges == expected)
                is_alike &= is_inside | ~is_from
        is_alike = is_alike.all(1)
        # What is not the loop's own has to be known before its first step.
        outer = edges[:, ~is_own].max(1, initial=CONSTANT)
        unlike = np.flatnonzero(~is_alike[:model]).max(initial=-1)
        first = max(unlike, (outer[model] - found.start) // period) + 1
        is_alike[:first] = False
        return is_alike & (outer < found.start + first * period)

    def _fed_alike(self, found: Repeat, model: int) -> Any:
        """Compare the parameters, and the forms of the inputs that come from outside."""
        is_alike, edges = np.ones(found.steps, bool), iter(self.edges(found).T)
        for place in range(found.period):
            column = self.column(found, place)
            is_alike &= _alike_params(column, model)
            for k, edge in zip(range(len(column[0].inputs)), edges):
                if edge[-1] >= found.start or self.is_streamed(edge):
                    continue
                parents = [node.inputs[k] for node in column]
                if parents.count(parents[0]) < len(parents):
                    is_alike &= _equal(map(form_of, parents), form_of(parents[model]))
        return is_alike

    def is_streamed(self, positions: Any) -> Repeat | None:
        """Return the earlier loop that these positions step through, at one place of its body."""
        moves = np.diff(positions)
        for earlier in self.repeats if positions[0] >= 0 and (moves == moves[0]).all() else ():
            is_inside = earlier.start <= positions.min() and positions.max() < earlier.stop
            if is_inside and not moves[0] % earlier.period:
                return earlier
        return None

    def _starts_alike(self, found: Repeat) -> bool:
        """Tell whether the first steps find values of the form that the later ones do."""
        return all(
            form_of(self.nodes[found.start + place - back * found.period])
            == form_of(self.nodes[found.start + place])
            for place, depth in enumerate(self.depths(found).tolist())
            for back in range(1, depth + 1)
        )

    def _hoards(self, found: Repeat) -> bool:
        """Tell whether a large array would be kept at every step for the sake of a few."""
        is_rare = self.kept_for_later(found) & (self.used_later(found).mean(0) < 0.25)
        sizes = [_size(self.nodes[found.start + place]) for place in np.flatnonzero(is_rare)]
        return 8 * sum(sizes) * found.steps > _SPARE_BYTES


def _size(node: Node) -> int:
    return sum(map(prod, node.shape if type(node.shape) is list else [node.shape]))


def _match(text: str, start: int, period: int, most: int, direction: int) -> int:
    """Return how far the text from `start`, read in a direction, recurs a period later."""
    done, stride = 0, 64
    while stride:
        size = min(stride, most - done)
        at = start + done if direction > 0 else start - done - size
        if size and text[at : at + size] == text[at + period : at + period + size]:
            done, stride = done + size, 2 * stride
        else:
            stride = size // 2
    return done


def _equal(values: Iterable[Any], expected: Any) -> Any:
    return np.fromiter(map(eq, values, repeat(expected)), bool)


def _alike_params(column: Sequence[Node], model: int) -> Any:
    params = list(map(_params, column))
    if column[0].operator.family == "guard":
        return [same_bits(p["expected"], params[model]["expected"]) for p in params]
    if params.count(params[0]) == len(params):
        return True
    if column[0].operator.partial:
        return _equal([slid(node)[0] for node in column], slid(column[model])[0])
    return _equal(params, params[model])
