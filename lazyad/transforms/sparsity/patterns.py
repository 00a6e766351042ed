"""The pattern of a Jacobian: the entries that may be other than zero, read off the graph.

The graph is interpreted on sets of columns in place of numbers. Every entry outside the pattern is
zero on every replay that passes its guards. A loop is followed step by step, with the values that
do not depend on the inputs, since its indices come from those. Where its length or a branch is not
known, the result covers every way.
"""

from collections.abc import Iterable, Sequence
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.cache import evaluate, refresh
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.record import PICK
from lazyad.graph.rewriting import dependents, last_uses
from lazyad.graph.subgraphs import Subgraph
from lazyad.transforms.sparsity.rules import Call, Item, Rules
from lazyad.transforms.sparsity.sets import FIRST, TooCostly

# Interpreting one call takes about as long as handling this many members of sets.
_CALL_EFFORT = 2000
# A loop of unknown length that still spreads after this many steps is taken to mix everything.
_MOST_ROUNDS = 32
# A loop that may end early is followed to its bound if that is no higher than this.
_MOST_STEPS = 1 << 16


class Pattern(NamedTuple):
    """The columns of each row's entries, as a CSR matrix has them."""

    indptr: Any
    indices: Any
    shape: tuple[int, int]

    def rows(self) -> Any:
        return np.arange(self.shape[0]).repeat(np.diff(self.indptr))

    def part(self, rows: tuple[int, int], columns: tuple[int, int]) -> tuple["Pattern", Any]:
        """Return the block between these bounds, and the index of its entries among all."""
        indptr, (low, high) = self.indptr[rows[0] : rows[1] + 1], columns
        chosen, shape = slice(indptr[0], indptr[-1]), (rows[1] - rows[0], high - low)
        indptr, indices = indptr - indptr[0], self.indices[chosen]
        if shape[1] == self.shape[1]:
            return Pattern(indptr, indices, shape), chosen
        inside = np.flatnonzero((low <= indices) & (indices < high))
        block = Pattern(np.searchsorted(inside, indptr), indices[inside] - low, shape)
        return block, chosen.start + inside

    def equals(self, other: "Pattern") -> bool:
        return all(map(np.array_equal, self, other))


def _with_sets(call: Call, sets: Any) -> Item:
    if type(call.shape) is not list:
        return Item(call.shape, sets if call.dtype.kind in "fc" else None)
    parts = zip(call.shape, call.dtype, sets)
    return Item(call.shape, tuple(Item(s, x if d.kind in "fc" else None) for s, d, x in parts))


def _is_same(old: Item, new: Item) -> bool:
    return old.sets is new.sets or np.array_equal(old.filled(), new.filled())


def _changing(item: Item) -> Item:
    """A carried array is no constant, even if it is computed from nothing else."""
    if item.is_constant:
        value, item = item.value, Item(item.shape)
        item.value = value
    return item


class _Interpreter(Rules):
    #: How many sides of branches are open, or steps of loops, that may not be taken.
    _doubts = 0

    def run(self, program: Iterable[tuple[Any, Any, Any, Any, bool]], items: Any) -> None:
        """Each line has a key, a call, its inputs, what then dies, and if it stops gradients."""
        for key, call, inputs, dead, stops_gradient in program:
            operands, operator = [items[k] for k in inputs], call.operator
            for position, operand in enumerate(operands):
                if (
                    position
                    or not operator.partial
                    or (operator.in_place and inputs[0] not in dead)
                ):
                    operand.is_owned = False
            found = self._step(call, operands)
            if stops_gradient and found.sets is not None:
                is_several = type(call.shape) is list
                found = _with_sets(call, [None] * len(call.shape) if is_several else None)
            items[key] = found
            for k in dead:
                items[k] = None

    def _step(self, call: Call, items: list[Item]) -> Item:
        operator = call.operator
        if operator is PICK and type(items[0].sets) is tuple:
            part: Item = items[0].sets[call.params["position"]]
            part.is_owned = False  # it may be picked again
            return part
        if all(item.sets is None for item in items):
            return self._computed(call, items)
        self.spend(_CALL_EFFORT)
        if not operator.differentiable:
            return Item(call.shape)
        try:
            if operator.family == "loop":
                return Item(call.shape, tuple(self._loop(call.params["body"], items)))
            if operator.family == "branch":
                return Item(call.shape, tuple(self._branch(call.params["sides"], items)))
            if operator.family == "call":
                return Item(call.shape, tuple(self._inside(call.params["body"], items)))
            found = _with_sets(call, self.apply(call, items))
        except IndexError:
            if not self._doubts:
                raise
            return Item(call.shape)  # this side would raise, so it is not the one that is taken
        found.is_owned = operator.in_place and found.sets is not None
        return found

    def _computed(self, call: Call, items: list[Item]) -> Item:
        """Work out a value inside a region, from which an index may follow."""
        found = Item(call.shape)
        if not call.operator.trusted or call.device or any(x.value is None for x in items):
            return found
        self.spend(_CALL_EFFORT // 8)
        try:
            with np.errstate(all="ignore"):
                found.value = evaluate(call, [item.value for item in items])
        except Exception:
            return found  # the program does not come this way
        found.nodes = frozenset().union(*(item.nodes for item in items))
        found.is_constant = all(item.is_constant for item in items)
        return found

    def _inside(self, graph: Subgraph, arguments: Sequence[Item]) -> list[Item]:
        items: list[Any] = [*map(_for_region, arguments), *map(Item.constant, graph.literals)]
        first, deaths = len(items), graph._dead_after
        items += [None] * len(graph.calls)
        lines = zip(count(first), graph.calls, deaths)
        self.run(((k, c.recipe, c.inputs, dead, c.stops_gradient) for k, c, dead in lines), items)
        results = [items[k] for k in graph.outputs]
        for result in results:
            result.is_owned = result.is_owned and results.count(result) == 1
        return results

    def _either(self, a: Item, b: Item) -> Item:
        return Item(a.shape, a.sets if a.sets is b.sets else self.union([a.sets, b.sets]))

    def _branch(self, sides: Sequence[Subgraph], items: list[Item]) -> list[Item]:
        condition, *arguments = items
        # Data is not guarded for the sake of a branch, whose point is that it may go either way.
        if condition.value is not None and not condition.nodes:
            return self._inside(sides[bool(self.value(condition))], arguments)
        self._doubts += 1
        results = [self._inside(side, arguments) for side in sides]
        self._doubts -= 1
        return list(map(self._either, *results))

    def _loop(self, body: Subgraph, items: list[Item]) -> list[Item]:
        carried, invariant = items[1 : len(body.results)], items[len(body.results) :]
        steps = self.value(_for_region(items[0])) if not items[0].is_varying else None
        ends: list[Item] | None = None
        doubts, taken, is_uniform = self._doubts, 0, False
        # Once the loop may have ended, `ends` covers all the states in which it may have.
        while steps is None or taken < steps:
            if steps is None or (ends is not None and (steps > _MOST_STEPS or is_uniform)):
                carried, ends = self._at_any_step(body, ends or carried, carried, invariant), None
                break
            number, decisions = Item(()), self.decisions
            number.value = np.int64(taken)
            was_owned, carried = (
                any(item.is_owned for item in carried),
                list(map(_changing, carried)),
            )
            goes_on, *following = self._inside(body, [number, *carried, *invariant])
            taken, is_uniform = taken + 1, self.decisions == decisions
            if is_uniform and not was_owned:
                if all(map(_is_same, carried, following)):
                    carried = [Item(item.shape, item.sets) for item in following]
                    break  # each further step would do the same to the sets
            elif is_uniform:
                for item in following:
                    item.is_owned = False  # so that the next step can be compared with this one
            carried = following
            if goes_on.value is None or goes_on.nodes or ends is not None:
                for item in carried:
                    item.is_owned = False
                ends = list(map(self._either, ends or carried, carried))
                self._doubts = doubts + 1
            elif not goes_on.value:
                break
        self._doubts = doubts
        return [Item(()), *(ends or carried)]

    def _at_any_step(
        self, body: Subgraph, ends: list[Item], carried: list[Item], invariant: list[Item]
    ) -> list[Item]:
        """Cover the states so far, and those after any number of further steps."""
        carried = list(map(self._either, ends, carried))
        self._doubts += 1
        for _ in range(_MOST_ROUNDS):
            results = self._inside(body, [Item(()), *carried, *invariant])[1:]
            following = list(map(self._either, carried, results))
            if all(map(_is_same, carried, following)):
                return carried
            carried = following
        mixed = self.of_all(item.sets for item in (*carried, *invariant))
        return [
            Item(
                form.shape, np.broadcast_to(mixed, form.shape) if form.dtype.kind in "fc" else None
            )
            for form in body.results[1:]
        ]


def _for_region(item: Item) -> Item:
    """Give a region the value of data from outside. It is guarded only if it is used."""
    if item.value is None and item.nodes:
        if item.is_varying:
            return Item(item.shape)
        (node,) = item.nodes
        refresh(node)
        node.is_donatable, item.value = False, node.output
    return item


def find_pattern(
    inputs: Sequence[Node],
    outputs: Sequence[Node],
    bit: int,
    *,
    room: int,
    most_entries: float,
    effort: float,
    is_tight: bool,
) -> tuple[Pattern, bool]:
    """Return the pattern between all outputs and all inputs, at the derivative level `bit`.

    Also tell whether a user's rule takes part.
    Raise TooCostly if it has too many entries, or if finding it takes more than `effort`.
    """
    starts = np.cumsum([0, *(prod(node.shape) for node in inputs)]).tolist()
    interpreter = _Interpreter(starts[-1], room, effort, is_tight=is_tight)
    items = {
        node: Item(node.shape, FIRST + np.arange(start, stop).reshape(node.shape))
        for node, start, stop in zip(inputs, starts, starts[1:])
    }

    def is_active(node: Node) -> bool:
        return bool(node.active & bit) and node not in items

    order = ancestors(filter(is_active, outputs), is_active, with_guards=False)
    varying = set(dependents(outputs, inputs))
    for node in {*outputs, *(x for call in order for x in call.inputs)}.difference(order, items):
        items[node] = Item.of(node, is_varying=node in varying)
    lines = zip(order, last_uses(order, set(outputs)))
    interpreter.run(((node, node, node.inputs, dead, False) for node, dead in lines), items)
    sets = np.concatenate([np.zeros(0, np.intp), *(items[y].filled().ravel() for y in outputs)])
    indptr = np.concatenate([[0], np.cumsum(interpreter.lengths(sets))])
    if indptr[-1] > min(room, most_entries):
        raise TooCostly
    interpreter.spend(4 * indptr[-1])
    pattern = Pattern(indptr, interpreter.members(sets), (len(sets), starts[-1]))
    return pattern, interpreter.has_user_rules
