"""Lowering a trace with its repeats as loops, so that compiling costs what a loop's body does."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.regions import Loop
from lazyad.compiler.ir.tensors import BOOL, INDEX, SHORT, Program, Tensor
from lazyad.compiler.lowering.calls import Input
from lazyad.compiler.lowering.complex_numbers import Pair
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol
from lazyad.compiler.lowering.nodes import Lowering
from lazyad.compiler.lowering.repeats import CONSTANT, Repeat, Trace, slid
from lazyad.compiler.lowering.stand_ins import like
from lazyad.compiler.lowering.subscripts import lower_read, lower_write
from lazyad.graph.arrays import same_bits
from lazyad.graph.cache import cached_output
from lazyad.graph.devices import on_host
from lazyad.graph.nodes import Node, number_type
from lazyad.ops.indexing import ARRAY


class Rows(NamedTuple):
    """The rows of an array that a loop's steps visit."""

    first: int
    step: int


_IN_ORDER = Rows(0, 1)


def lower(
    program: Program, inputs: dict[Node, Input], outputs: Sequence[Node], order: Sequence[Node]
) -> list[Tensor]:
    """Let a program compute the nodes in `order`, and return the outputs. Others are constants."""
    nodes = [node for node in order if node.inputs and node not in inputs]
    lowering, done = _Rolling(program, inputs, Trace(nodes, inputs, outputs)), 0
    for repeat in lowering.trace.find(lowering.may_be_native):
        lowering.add_all(nodes[done : repeat.start])
        done = repeat.stop if lowering.add_loop(repeat) else repeat.start
    lowering.add_all(nodes[done:])
    lowering.recall(outputs)
    return [lowering.output(node) for node in outputs]


def _mapped(function: Callable[..., Any], *values: Any) -> Any:
    """Apply a function to each tensor of a value, which may be complex or have several outputs."""
    if type(values[0]) not in (list, Pair):
        return function(*values)
    parts = [_mapped(function, *group) for group in zip(*values, strict=True)]
    return parts if type(values[0]) is list else Pair(*parts)


class _Rolled(NamedTuple):
    """What a loop has left, by place in its body."""

    #: The value so many steps before the end.
    last: dict[tuple[int, int], Any]
    #: The value in the body, for the places that are needed later.
    kept: dict[int, Any]
    #: For a tensor of the body: the array that has its value at each step.
    arrays: dict[Tensor, Tensor]

    def at(self, program: Program, place: int, row_of: Callable[[Tensor], Tensor]) -> Any:
        def rebuilt(tensor: Tensor) -> Tensor:
            if (source := _worth_recording(tensor)) not in self.arrays:
                return tensor
            row = row_of(self.arrays[source])
            return row if source is tensor else program.view(row, tensor.attr, tensor.shape)

        return _mapped(rebuilt, self.kept[place])


def _worth_recording(tensor: Tensor) -> Tensor:
    """Several views often share a base, and one that broadcasts is larger than its base."""
    is_most = tensor.op == "view" and tensor.args[0].size <= max(2 * tensor.size, SHORT)
    return tensor.args[0] if is_most else tensor


class _Rolling(Lowering):
    def __init__(self, program: Program, inputs: dict[Node, Input], trace: Trace) -> None:
        super().__init__(program, inputs, trace.nodes)
        self.trace = trace
        self.rolled: dict[Repeat, _Rolled] = {}

    def add_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if self.rolled:
                self.recall(node.inputs)
            self.add(node)

    def recall(self, nodes: Sequence[Node]) -> None:
        """Give a tensor to those of the nodes that a loop has computed."""
        for node in nodes:
            position = CONSTANT if node in self.found else self.trace.positions.get(node, CONSTANT)
            if position < 0:
                continue
            repeat = next(r for r in reversed(self.rolled) if r.start <= position)
            step, place = divmod(position - repeat.start, repeat.period)
            rolled = self.rolled[repeat]
            last = rolled.last.get((place, repeat.steps - step))
            self.found[node] = last or rolled.at(self.program, place, partial(self._row, step))

    def _row(self, position: int, array: Tensor) -> Tensor:
        shape = array.shape[1:]
        index = affine.fixed(position, len(shape)), *affine.identity(shape)
        return self.program.view(array, index, shape)

    def value(self, node: Node) -> Any:
        self.recall([node])
        return self.tensor(node)

    def add_loop(self, repeat: Repeat) -> bool:
        loop = Loop(self.program, self.program.scalar(repeat.steps, INDEX), repeat.steps)
        try:
            self.rolled[repeat] = _Body(self, repeat, loop).closed()
        except NoLoweringError:
            self.program.leave()
        return repeat in self.rolled


class _Body:
    """Lowers one step of a loop, through twins of its nodes whose inputs stand for any step's."""

    def __init__(self, outer: _Rolling, repeat: Repeat, loop: Loop) -> None:
        self.outer, self.trace, self.repeat, self.loop = outer, outer.trace, repeat, loop
        #: By place in the body, and by how many steps earlier.
        self.twins: dict[tuple[int, int], Node] = {}
        for place, depth in enumerate(self.trace.depths(repeat).tolist()):
            for back in range(1, depth + 1):
                first = self.trace.nodes[repeat.start + place - back * repeat.period]
                self.twins[place, back] = self._leaf(first, _mapped(loop.carry, outer.value(first)))
        self.carried = list(self.twins)
        edges = iter(self.trace.edges(repeat).T)
        for place in range(repeat.period):
            column = self.trace.column(repeat, place)
            twin = self.twins[place, 0] = _twin(column[0])
            twin.params = self._params(column)
            twin.inputs = tuple(
                self._input(column, k, next(edges)) for k in range(len(column[0].inputs))
            )
        for place in range(repeat.period):
            outer.add(self.twins[place, 0])

    def _leaf(self, model: Node, value: Any) -> Any:
        twin = _twin(model)
        self.outer.found[twin] = value
        return twin

    def _rows(self, array: Any) -> Any:
        return _mapped(lambda tensor: self._row(tensor, _IN_ORDER), array)

    def _row(self, array: Tensor, rows: Rows) -> Tensor:
        program = self.outer.program
        position = Symbol(program, self.loop.counter) * rows.step + rows.first
        return lower_read(program, array, [position.tensor], (ARRAY,))

    def _params(self, column: Sequence[Node]) -> Any:
        params = column[0].params
        if not column[0].operator.partial or all(node.params == params for node in column):
            return params
        starts = np.array([slid(node)[1] for node in column], INDEX)
        shifts = {
            axis: self._rows(self.outer.program.constant(moves))
            for axis, moves in enumerate((starts - starts[0]).T)
            if moves.any()
        }
        return {**params, "shifts": shifts}

    def _input(self, column: Sequence[Node], k: int, positions: Any) -> Any:
        outer, repeat, first = self.outer, self.repeat, column[0].inputs[k]
        if positions[-1] >= repeat.start:
            step, place = divmod(int(positions[-1]) - repeat.start, repeat.period)
            return self.twins[place, repeat.steps - 1 - step]
        if positions[0] == CONSTANT:
            return self._constant(column, k)
        if (positions == positions[0]).all():
            outer.recall([first])
            return first
        if (earlier := self.trace.is_streamed(positions)) in outer.rolled:
            step, place = divmod(int(positions[0]) - earlier.start, earlier.period)
            rows = Rows(step, int(positions[1] - positions[0]) // earlier.period)
            row_of = partial(self._row, rows=rows)
            return self._leaf(first, outer.rolled[earlier].at(outer.program, place, row_of))
        values = [outer.value(node.inputs[k]) for node in column]
        stacked = _mapped(lambda *parts: outer.program.stacked(parts, 0), *values)
        return self._leaf(first, self._rows(stacked))

    def _constant(self, column: Sequence[Node], k: int) -> Any:
        parents = [node.inputs[k] for node in column]
        first = parents[0]
        if parents.count(first) == len(parents):
            return first
        values = [p.output if p.output is not None else cached_output(p) for p in parents]
        if type(values[0]) is tuple:
            raise NoLoweringError
        is_fixed = all(same_bits(value, values[0]) for value in values)
        if is_fixed:
            return first
        array = np.array(list(map(on_host, values)))
        if array.dtype != first.dtype:
            raise NoLoweringError
        return self._leaf(first, self._rows(self.outer.constant(array)))

    def closed(self) -> _Rolled:
        found, loop, following = self.outer.found, self.loop, dict[Tensor, Tensor]()
        for place, back in self.carried:
            now, then = (found[self.twins[place, b]] for b in (back, back - 1))
            _mapped(following.__setitem__, now, then)
        places = np.flatnonzero(self.trace.kept_for_later(self.repeat)).tolist()
        kept = {place: found[self.twins[place, 0]] for place in places}
        sources: dict[Tensor, None] = {}
        _mapped(lambda tensor: sources.setdefault(_worth_recording(tensor)), list(kept.values()))
        program, tapes = self.outer.program, dict[Tensor, Tensor]()
        for source in (t for t in sources if t.block is loop.body):
            tape = loop.carry(program.empty((self.repeat.steps, *source.shape), source.dtype))
            following[tape] = lower_write(
                program, tape, [loop.counter], source, (ARRAY,), add=False
            )
            tapes[source] = tape
        finals = loop.close(following, program.scalar(True, BOOL))
        last = {
            key: _mapped(lambda t: finals.get(t, t), found[self.twins[key]]) for key in self.carried
        }
        return _Rolled(last, kept, {source: finals[tape] for source, tape in tapes.items()})


def _twin(node: Node) -> Any:
    kind = number_type(node)
    return like(node, output=kind() if kind else node.output, is_guard=node.is_guard)
