"""A loop whose steps are independent, with one step in each lane of a vector.

The body may have branches and loops of its own. Each runs while any lane needs it, under a mask of
the lanes that do, and no other lane touches memory, fails a check or changes its results.
An integer that advances evenly from lane to lane is kept as its first lane's value and a stride,
so that `a[i]` is one load. Each lane has its own sums, which are added up after the loop.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from lazyad.compiler.cpu import vectors
from lazyad.compiler.cpu.arithmetic import elementwise
from lazyad.compiler.cpu.cells import Cells, element_of, offsets_in, written_by
from lazyad.compiler.cpu.convention import FAILED
from lazyad.compiler.cpu.ir import TYPES, Value, literal, vector
from lazyad.compiler.cpu.machine import host
from lazyad.compiler.cpu.maths import INLINE
from lazyad.compiler.cpu.vectors import Lanes
from lazyad.compiler.ir.buffers import Buffer
from lazyad.compiler.ir.kernels import COSTS, SPECIAL, Instruction
from lazyad.compiler.ir.steps import Control, flattened
from lazyad.compiler.ir.tensors import UNROLLED
from lazyad.compiler.passes.outlining import Scalars

_MOST_PRIVATE = 2048  # elements for each lane, on the stack
_SHORT_BODY = 120  # instructions
_WORTH_SKIPPING = 12  # instructions
_LEAST_GAIN = 2


class NoLanesError(Exception):
    """This loop has to run step by step."""


class Ramp(NamedTuple):
    """An int64 whose lanes are `start`, `start + stride` and so on."""

    start: Value
    stride: int


Cell = tuple[Buffer, int]
#: A Value with no lanes is the same in all of them.
PerLane = Value | Ramp


def _length(items: Iterable[Any]) -> int:
    return sum(len(item.instructions) for item in flattened(items) if isinstance(item, Scalars))


class LanePrinter:
    """Prints one loop, or raises NoLanesError. What it has printed until then must be dropped."""

    def __init__(
        self,
        loop: Control,
        cells: Cells,
        compute: Callable[[Scalars, Instruction, list[Value]], Value],
        after_step: Callable[[Control], None],
    ) -> None:
        self.loop, self.cells, self.f = loop, cells, cells.f
        self.compute, self.after_step = compute, after_step
        inside = list(flattened(loop.bodies[0]))
        if not all(isinstance(item, Scalars | Control) for item in inside):
            raise NoLanesError
        ops = {i.op for item in inside if isinstance(item, Scalars) for i in item.instructions}
        # Two registers at a time give the processor something to do during long dependent chains.
        is_chain = _length([loop]) < 2 * _SHORT_BODY and not ops.isdisjoint(INLINE)
        self.width = host().vector_bytes // 8 * (2 if is_chain else 1)
        self.sums = [buffer for buffer in loop.sums or () if prod(buffer.shape) <= UNROLLED]
        shared = set(loop.results[1:]) - set(self.sums)
        self.private = written_by([loop]) - shared
        in_memory = [buffer for buffer in self.private if buffer not in cells.registers]
        if sum(buffer.nbytes // buffer.dtype.itemsize for buffer in in_memory) > _MOST_PRIVATE:
            raise NoLanesError
        self.memory = {
            b: self.f.array(element_of(b), self.width * b.nbytes // b.dtype.itemsize)
            for b in in_memory
        }
        self.values: dict[Cell, PerLane] = {}
        self.mask: Value | None = None
        #: The conditions that a check has shown to be false in every lane that is in use.
        self.passed: set[Value] = set()
        #: The estimated costs of one step alone, and of a vector of them.
        self.alone = self.together = 0.0

    def print(self, start: Value, stop: Value) -> None:
        f, width = self.f, self.width
        cells = [(buffer, offset) for buffer in self.sums for offset in offsets_in(buffer)]
        for cell in cells:
            self._store(*cell, literal(-0.0, TYPES[cell[0].dtype.char]))
        totals = self._variables(self.sums)
        self._keep(totals, None)
        whole = start
        if _length([self.loop]) <= _SHORT_BODY:  # its own copy with no masks is worth compiling
            whole = f.binary("sub", stop, f.binary("srem", f.binary("sub", stop, start), width))
            whole = f.select(f.binary("icmp slt", start, stop), whole, start)
            with f.loop(start, whole, width) as first:
                self._step(first, totals)
        with f.loop(whole, stop, width) as first:
            self.mask = f.binary("icmp slt", self._spread(Ramp(first, 1)), stop)
            self._step(first, totals)
        if self.together * _LEAST_GAIN > self.alone * width:
            raise NoLanesError
        self.mask, self.values = None, {cell: f.get(total) for cell, total in totals.items()}
        for cell in cells:
            total = self._across(self._spread(self._load(*cell)), cell[0].dtype.char)
            terms = [self.cells.load(*cell), total]
            self.cells.store(*cell, elementwise(f, "add", cell[0].dtype.char, terms))

    def _step(self, first: Value, totals: dict[Cell, Value]) -> None:
        self.values = {cell: self.f.get(total) for cell, total in totals.items()}
        self.values[self.loop.results[0], 0] = Ramp(first, 1)
        self._items(self.loop.bodies[0])
        self._keep(totals, self.mask)
        self.after_step(self.loop)

    def _spread(self, value: PerLane) -> Value:
        if isinstance(value, Ramp):
            steps = vector([k * value.stride for k in range(self.width)], "i64")
            return self.f.binary("add", value.start, steps)
        return self.f.splat(value, self.width)

    def _across(self, value: Value, dtype: str) -> Value:
        while value.lanes:
            value = elementwise(self.f, "add", dtype, self.f.halves(value))
        return value

    def _within(self, condition: Value) -> Value:
        condition = self._spread(condition)
        return condition if self.mask is None else self.f.binary("and", self.mask, condition)

    def _variables(self, buffers: Iterable[Buffer]) -> dict[Cell, Value]:
        """Return variables that carry the buffers which are in registers across control flow."""
        return {
            (buffer, offset): self.f.variable(TYPES[buffer.dtype.char], self.width)
            for buffer in buffers
            if buffer in self.private and buffer not in self.memory
            for offset in offsets_in(buffer)
        }

    def _keep(self, variables: dict[Cell, Value], mask: Value | None) -> None:
        f = self.f
        for cell, variable in variables.items():
            value = self._spread(self._load(*cell))
            f.set(variable, value if mask is None else f.select(mask, value, f.get(variable)))

    def _items(self, items: Sequence[Any]) -> None:
        for item in items:
            if isinstance(item, Control):
                outside = self.mask, self.values, self.passed
                results = self._variables(item.results)
                (self._inner_loop if item.is_loop else self._branch)(item, results)
                self.mask, self.values, self.passed = outside
                self.values = self.values | {cell: self.f.get(v) for cell, v in results.items()}
                continue
            values: dict[int, Any] = self.cells.constants(item)
            for k, instruction in enumerate(item.instructions):
                if k not in values:
                    values[k] = self._value(
                        item, instruction, [values[a] for a in instruction.args]
                    )

    def _branch(self, branch: Control, results: dict[Cell, Value]) -> None:
        f, values, passed = self.f, self.values, self.passed
        assert isinstance(branch.head, Buffer)
        condition = self._spread(self._load(branch.head, 0))
        masks = [self._within(c) for c in (f.binary("xor", condition, 1), condition)]
        alone = self.alone
        for variable in results.values():
            f.set(variable, literal(0, variable.element))
        for mask, side in zip(masks, branch.bodies, strict=True):
            self.mask, self.values, self.passed = mask, dict(values), set(passed)
            is_needed = f.any(mask) if _length(side) > _WORTH_SKIPPING else literal(1, "i1")
            with f.only_if(is_needed):
                self._items(side)
                self._keep(results, mask)
        self.alone = (alone + self.alone) / 2

    def _inner_loop(self, loop: Control, results: dict[Cell, Value]) -> None:
        f, head = self.f, loop.head
        steps = self.cells.parameters.new(head) if isinstance(head, int) else self._load(head, 0)
        steps = self._spread(steps) if isinstance(steps, Ramp) else steps
        is_ragged = bool(steps.lanes or loop.goes_on)
        counter, active, again = f.variable("i64"), f.variable("i1", self.width), f.variable("i1")
        self._keep(results, None)
        f.set(counter, literal(0, "i64"))
        f.set(active, self._within(f.binary("icmp sgt", steps, 0)))
        with f.repeat(f.any(f.get(active)), again):
            self.mask, self.passed = f.get(active) if is_ragged else self.mask, set(self.passed)
            self.values = self.values | {cell: f.get(v) for cell, v in results.items()}
            self.values[loop.results[0], 0] = step = f.get(counter)
            self._items(loop.bodies[0])
            self._keep(results, self.mask if is_ragged else None)
            self.after_step(loop)
            f.set(counter, step := f.binary("add nsw", step, 1))
            more = f.binary("icmp slt", step, steps)
            if loop.goes_on:
                more = f.binary("and", more, self._spread(self._load(loop.goes_on, 0)))
            f.set(active, more := self._within(more) if is_ragged else more)
            f.set(again, f.any(more))

    def _value(self, scalars: Scalars, instruction: Instruction, args: list[Any]) -> Any:
        f, (op, dtype, _, _) = self.f, instruction
        cost = COSTS.get(op, 1)
        self.alone += cost
        if op in ("load", "store"):
            return self._access(scalars, instruction, args)
        if op == "where" and args[0] in self.passed:
            return args[2]
        if TYPES[dtype] == "i64" and (ramp := self._advanced(op, args)):
            return ramp
        args = [self._spread(arg) if isinstance(arg, Ramp) else arg for arg in args]
        is_by_lane = op in SPECIAL or (op in ("remainder", "floor_divide") and dtype not in "fd")
        self.together += cost * (self.width if is_by_lane and not args[-1].is_literal else 1)
        if op == "check":
            f.return_if(f.any(self._within(args[0])), literal(FAILED, "i32"))
            # What is the same in all lanes is loaded even if none is in use, so it must stay safe.
            self.passed.update(arg for arg in args if arg.lanes)
            return None
        if cost > 10 and self.mask is not None:
            # Whatever is in the unused lanes could send the whole vector down a slow path.
            args = [f.select(self.mask, x, literal(1, x.element)) if x.lanes else x for x in args]
        return self.compute(scalars, instruction, args)

    def _advanced(self, op: str, args: Sequence[PerLane]) -> PerLane | None:
        """Apply an op to ramps if its result is one too."""
        if not any(isinstance(arg, Ramp) for arg in args):
            return None
        ramps = [arg if isinstance(arg, Ramp) else Ramp(arg, 0) for arg in args]
        if any(ramp.start.lanes for ramp in ramps):
            return None
        if op == "cast":
            return ramps[0]
        a, b = ramps[0], ramps[-1]
        factor = next((int(r.start.name) for r in (a, b) if r.start.is_literal and not r.stride), 0)
        strides = {
            "add": a.stride + b.stride,
            "subtract": a.stride - b.stride,
            "negative": -a.stride,
        }
        strides |= {"multiply": (a.stride + b.stride) * factor} if factor else {}
        if op not in strides:
            return None
        start = elementwise(self.f, op, "q", [ramp.start for ramp in ramps])
        return Ramp(start, strides[op]) if strides[op] else start

    def _sum(self, op: str, a: PerLane, b: PerLane) -> PerLane:
        both = [self._spread(x) if isinstance(x, Ramp) else x for x in (a, b)]
        return self._advanced(op, [a, b]) or elementwise(self.f, op, "q", both)

    def _access(self, scalars: Scalars, instruction: Instruction, args: list[Any]) -> Any:
        op, dtype, _, place = instruction
        buffer, offset = self.cells.locate(scalars, place)
        for position, stride in zip(args[op == "store" :], place.position_strides, strict=True):
            offset = self._sum(
                "add", self._sum("multiply", position, literal(stride, "i64")), offset
            )
        if op == "load":
            return self._load(buffer, offset)
        if buffer in (self.loop.sums or ()) and buffer not in self.private and not place.fold:
            raise NoLanesError
        return self._store(buffer, offset, args[0], dtype if place.fold else None)

    def _address(self, buffer: Buffer, offset: int | PerLane) -> tuple[Value, int, Value | None]:
        """Return the first lane's address, the lanes' stride, and their computed offsets."""
        offset = literal(offset, "i64") if isinstance(offset, int) else offset
        if buffer in self.memory:  # the lanes' copies of each element lie side by side
            scaled = self._sum("multiply", offset, literal(self.width, "i64"))
            offset = self._sum("add", scaled, Ramp(literal(0, "i64"), 1))
        start = self.memory.get(buffer) or self.cells.start(buffer)
        first, stride = offset if isinstance(offset, Ramp) else (offset, 0)
        self.together += self.width * (2 if first.lanes else 1) if abs(stride) != 1 else 1
        if first.lanes:
            return start, 0, first
        return self.f.offset(start, element_of(buffer), first), stride, None

    def _load(self, buffer: Buffer, offset: int | PerLane) -> PerLane:
        if buffer in self.private and buffer not in self.memory:
            assert isinstance(offset, int)
            return self.values.get((buffer, offset)) or literal(0, TYPES[buffer.dtype.char])
        if (
            buffer not in self.private
            and not isinstance(offset, Ramp)
            and not getattr(offset, "lanes", 0)
        ):
            return self.cells.load(buffer, offset)
        pointer, stride, offsets = self._address(buffer, offset)
        lanes = Lanes(self.width, self.width, self.mask)
        value = vectors.load(self.f, pointer, element_of(buffer), stride, offsets, lanes)
        return self.f.binary("icmp ne", value, 0) if buffer.dtype.char == "?" else value

    def _store(
        self, buffer: Buffer, offset: int | PerLane, value: PerLane, sum_dtype: str | None = None
    ) -> None:
        """Write a value, or with the dtype of a sum add it to what is there."""
        f = self.f
        if buffer in self.private and buffer not in self.memory:
            assert isinstance(offset, int)
            self.values[buffer, offset] = value
            return
        value, lanes = self._spread(value), Lanes(self.width, self.width, self.mask)
        value = f.convert("zext", value, "i8") if value.element == "i1" else value
        fold = (lambda a, b: elementwise(f, "add", sum_dtype, [a, b])) if sum_dtype else None
        pointer, stride, offsets = self._address(buffer, offset)
        if fold and sum_dtype and not stride and offsets is None:
            value = f.select(lanes.as_mask(f), value, literal(-0.0, value.element))
            value, lanes = self._across(value, sum_dtype), vectors.SCALAR
        vectors.store(f, pointer, value, stride, offsets, lanes, fold)
