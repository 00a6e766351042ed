"""Giving reversed code the primal values that it reads.

The sweep of a nest of regions leaves a `Mirror`: reversed blocks that name primal variables as if
those were still there. `Tapes` chooses how each is had. It is computed again, read from a tape, or
restored by undoing writes. A tape has one axis for each loop around its variable and is indexed by
their counters, so steps that were independent stay so. It is carried through every region between
its variable and the outside of the nest.
"""

from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import inf, prod
from typing import NamedTuple

from lazyad.graph.subgraphs import AS_NUMBER
from lazyad.ops.control.blocks import Block, Op, Var, copy_of, walk
from lazyad.ops.control.dependence import Vertex, drop_dead, needed_for, value_edges
from lazyad.ops.control.storing import Choice, computing_cost, storing_cost
from lazyad.ops.control.undoing import History

# What is assumed of a loop that may end early, when costs are weighed.
_LIKELY_STEPS = 100


@dataclass
class Mirror:
    region: Op
    #: The block that holds the reversed region.
    outermost: Block
    histories: list[History]
    #: For each reversed block, the primal block that it reverses.
    primal_of: dict[Block, Block] = field(default_factory=dict)
    #: For a reversed op, the primal op whose turn it was.
    origins: dict[Op, Op] = field(default_factory=dict)
    #: For each version in a history, the variable of the reversed code that equals it.
    restored: dict[Var, Var] = field(default_factory=dict)
    #: Ops that rules asked for, and that were put among the primal ops since they need no adjoint.
    #: They have to be computed once in any case.
    borrowed: set[Op] = field(default_factory=set)


class _Place(NamedTuple):
    block: Block
    #: The regions around the block, from the outermost.
    regions: tuple[Op, ...]

    @property
    def loops(self) -> list[Op]:
        return [op for op in self.regions if op.is_loop]

    @property
    def frequency(self) -> float:
        def runs(op: Op) -> float:
            return min(op.bound, 1e6 if op.is_counted else _LIKELY_STEPS) if op.is_loop else 0.5

        return prod(map(runs, self.regions))


def _places(op: Op, around: tuple[Op, ...] = ()) -> Iterator[tuple[Var, _Place]]:
    for block in op.blocks:
        place = _Place(block, (*around, op))
        yield from ((var, place) for var in block.parameters)
        for inner in block.ops:
            yield from _places(inner, place.regions)
            yield from ((var, place) for var in inner.outputs)


def _operands(op: Op) -> Sequence[Var]:
    return op.inputs[:1] if op.operator.family == "identity" else op.inputs


class Tapes:
    """The choice for one nest. Nothing is changed until `install` is called."""

    def __init__(self, mirror: Mirror, adjoints: Iterable[Var]) -> None:
        self._mirror, region = mirror, mirror.region
        self._places = dict(_places(region))
        self._order = {op: k for k, op in enumerate(walk([region]))}
        self._counters = {op.blocks[0].parameters[0] for op in self._order if op.is_loop}
        edges = list(value_edges(mirror.outermost.ops))
        self._live = needed_for(adjoints, edges)
        undone = [
            needed_for([mirror.restored[var] for var in history.versions], edges)
            for history in mirror.histories
        ]
        chosen = self._choose(undone)
        for k, live in enumerate(undone):
            if k in chosen:
                self._live |= live
        #: The variables that the reversed code reads, and those that get a tape.
        self.wanted = [var for var in self._places if var in chosen]
        self.stored = [var for var in self.wanted if (var, "made") not in chosen]

    def bytes_of(self, var: Var) -> int:
        return var.nbytes * prod(loop.bound for loop in self._places[var].loops)

    @property
    def is_quicker_to_rerun(self) -> bool:
        """Tell whether running the region again takes clearly less than filling its tapes."""
        places, ops = self._places, (op for op in self._order if op.outputs and not op.blocks)
        needed = needed_for(self.stored, value_edges([self._mirror.region]))
        running = sum(
            places[op.outputs[0]].frequency * computing_cost(op) for op in ops if op in needed
        )
        return 2 * running < sum(places[var].frequency * storing_cost(var) for var in self.stored)

    def regions_around(self, var: Var) -> tuple[Op, ...]:
        return self._places[var].regions

    def _is_wanting(self, var: Var) -> bool:
        return var in self._places and var not in self._counters

    def _reads(self, ops: Iterable[Op], live: set[Vertex], time: int) -> Iterator[tuple[Var, int]]:
        """Yield the primal variables that live reversed ops read, and at which primal op."""
        for op in ops:
            origin = self._mirror.origins.get(op)
            now = time if origin is None else self._order[origin]
            used = [*_operands(op), *(var for block in op.blocks for var in block.results)]
            if op in live or op.blocks:
                yield from ((var, now) for var in used if var in live and self._is_wanting(var))
            for block in op.blocks:
                yield from self._reads(block.ops, live, now)

    def _choose(self, undone: Sequence[set[Vertex]]) -> set[Hashable]:
        mirror, choice = self._mirror, Choice()
        demanded, *undo_reads = (
            list(self._reads(mirror.outermost.ops, live, 0)) for live in (self._live, *undone)
        )
        # Reversed code runs from the last op to the first. A version of an array only comes
        # back once the write after it is undone: too late for that write, or for a later op.
        first_wanted: dict[Var, int] = {}
        for reads in demanded, *undo_reads:
            for var, time in reads:
                first_wanted[var] = max(time, first_wanted.get(var, -1))
        comes_back, histories = dict[Var, float](), dict[Var, int]()
        for k, history in enumerate(mirror.histories):
            choice.costs(k, storing_cost(history.last))
            for var, _ in undo_reads[k]:
                choice.wants(k, var)
            for var, write in history.versions.items():
                comes_back[var], histories[var] = self._order[write] if write else inf, k
        for var, place in reversed(self._places.items()):
            if var not in first_wanted:
                continue
            time, op, made, cost = first_wanted[var], var.op, (var, "made"), inf
            choice.wants(var, made, round(100 * place.frequency * storing_cost(var)))
            if var in histories:
                if time < comes_back[var]:
                    cost = 0
                    choice.wants(made, histories[var])
            elif op is not None and computing_cost(op) < inf:
                operands = list(filter(self._is_wanting, _operands(op)))
                if all(time < comes_back.get(operand, inf) for operand in operands):
                    cost = 0 if op in mirror.borrowed else computing_cost(op)
                    cost = round(100 * place.frequency * cost)
                    for operand in operands:
                        choice.wants(made, operand)
                        first_wanted[operand] = max(time, first_wanted.get(operand, -1))
            choice.costs(made, cost)
        return choice.cheapest(var for var, _ in demanded)

    def install(self, anchor: Var) -> list[Op]:
        """Complete the reversed code, and return the ops that take the region's place."""
        before, region = Block(), self._mirror.region
        tapes = {
            var: before.unfilled(anchor, [op.bound for op in self._places[var].loops], var.form)
            for var in self.stored
        }
        self._record(region, [], tapes)
        drop_dead(self._mirror.outermost, self._live)
        _Reader(self._mirror, self._places, tapes).complete(self._mirror.outermost)
        return [*before.ops, region]

    def _record(self, region: Op, counters: list[Var], tapes: dict[Var, Var]) -> None:
        """Make a region write its tapes, and update `tapes` to what they are after it."""
        inside = [var for var in tapes if region in self._places[var].regions]
        if not inside:
            return
        if region.is_loop:
            counters = [*counters, region.blocks[0].parameters[0]]
            region.inputs += [tapes[var] for var in inside]
        for block in region.blocks:
            own = {var: Var(tapes[var].form) if region.is_loop else tapes[var] for var in inside}
            ops, block.ops = block.ops, []
            starts = list(own.values()) if region.is_loop else []
            _store(block, block.parameters, counters, own)
            block.parameters += starts
            for op in ops:
                block.ops.append(op)
                if op.blocks:
                    self._record(op, counters, own)
                _store(block, op.outputs, counters, own)
            block.results += own.values()
        for var in inside:
            tapes[var] = region.add_output(tapes[var].form)


def _store(block: Block, values: Sequence[Var], counters: list[Var], tapes: dict[Var, Var]) -> None:
    for var in filter(tapes.__contains__, values):
        value = block.strong(var)
        tapes[var] = block.write(tapes[var], counters, value) if counters else value


class _Reader:
    """Puts the ops that fetch a primal value before its first use, in the mirror of its block."""

    def __init__(self, mirror: Mirror, places: dict[Var, _Place], tapes: dict[Var, Var]) -> None:
        self._mirror, self._places, self._tapes = mirror, places, tapes
        self._reversed = {primal: block for block, primal in mirror.primal_of.items()}
        self._known: dict[Var, Var] = {}

    def complete(self, block: Block, steps: Var | None = None) -> None:
        ops, block.ops = block.ops, []
        if steps is not None and (primal := self._mirror.primal_of.get(block)):
            number = block.compute(lambda n, k: n - 1 - k, steps, block.parameters[0])
            self._known[primal.parameters[0]] = number
        for op in ops:
            op.inputs = list(map(self._fetched, _operands(op)))
            for inner in op.blocks:
                self.complete(inner, op.inputs[0] if op.is_loop else None)
            block.ops.append(op)
        block.results = list(map(self._fetched, block.results))

    def _is_missing(self, var: Var) -> bool:
        return var in self._places and var not in self._known

    def _fetched(self, wanted: Var) -> Var:
        pending, known = [wanted], self._known
        while pending:
            if not self._is_missing(var := pending.pop()):
                continue
            place, op = self._places[var], var.op
            block = self._reversed[place.block]
            if var in self._tapes:
                counters = [known[loop.blocks[0].parameters[0]] for loop in place.loops]
                value = block.read(self._tapes[var], counters) if counters else self._tapes[var]
                known[var] = block.add(AS_NUMBER, [value], var.form) if var.is_number else value
            elif var in self._mirror.restored:
                known[var] = self._mirror.restored[var]
            else:
                assert op is not None
                if missing := list(filter(self._is_missing, _operands(op))):
                    pending += [var, *missing]
                elif op.operator.family == "identity":
                    known[var] = known.get(op.inputs[0], op.inputs[0])
                else:
                    block.ops.append(copy_of(op, known))
        return known.get(wanted, wanted)
