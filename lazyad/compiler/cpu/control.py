"""A nest of loops and branches as one LLVM function.

Its scalar work is printed in place, with the state in registers. Each run of other steps (kernels
with loops of their own, tiles, LAPACK, Python) is a run of records in the plan's table, whose
address is one of the function's words. The function returns at the first check that fails.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from lazyad.compiler.cpu.arithmetic import cast, elementwise
from lazyad.compiler.cpu.cells import Cells, touched
from lazyad.compiler.cpu.convention import definition, word
from lazyad.compiler.cpu.ir import Function, Value, literal, literal_of_bits
from lazyad.compiler.cpu.maths import transcendental
from lazyad.compiler.cpu.runtime import DONE, FAILED
from lazyad.compiler.ir.kernels import COSTS, SPECIAL, TRANSCENDENTAL, Instruction
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap, flattened
from lazyad.compiler.passes.outlining import Call, Scalars

# In cycles: how long to go without looking for Ctrl-C, and a loop that is too short to look at all.
_PATIENCE, _BRIEF = 50_000_000, 1_000_000
_MOST_INLINE = 16  # transcendental functions


def cycles_of(items: Sequence[Any]) -> float:
    """Return a rough running time, if each loop takes all the steps that it may."""
    total = 0.0
    for item in items:
        if isinstance(item, Scalars):
            total += sum(COSTS.get(instruction.op, 1) for instruction in item.instructions)
        elif isinstance(item, Call):
            total += item.cycles + 10 + len(item.addresses)
        elif isinstance(item, ForeignCall):
            total += 10 * sum(prod(buffer.shape) ** 1.5 for buffer in item.operands) + 100
        elif isinstance(item, Control):
            total += item.bound * max(map(cycles_of, item.bodies)) + 1
        elif isinstance(item, list):
            total += sum(map(cycles_of, item))
    return total


def _is_inline(item: Any) -> bool:
    return isinstance(item, Scalars | Control | Swap)


def _is_long(item: Any) -> bool:
    return isinstance(item, Control) and item.is_loop and cycles_of([item]) > _BRIEF


def _own_cycles(items: Sequence[Any]) -> float:
    """Leave out the loops that keep count of their own time."""
    return sum(
        max(map(_own_cycles, item.bodies))
        if isinstance(item, Control) and not item.is_loop
        else cycles_of([item])
        for item in items
        if not _is_long(item)
    )


def print_control(control: Control, name: str) -> tuple[str, list[list[Any]]]:
    """Return a module that defines the function, and the runs that its words have to lead to."""
    printer = _Printer(control)
    printer.items([control])
    printer.cells.spill(control.results)
    printer.f.lines.append(f"ret i32 {DONE}")
    return "\n".join([*sorted(printer.f.declarations), definition(printer.f, name)]), printer.runs


class _Printer:
    def __init__(self, control: Control) -> None:
        self.f = f = Function(set())
        self.cells = Cells(f, [control])
        self.runs: list[list[Any]] = []
        self.fuel = f.variable("i64")
        f.set(self.fuel, literal(_PATIENCE, "i64"))
        scalars = (item for item in flattened([control]) if isinstance(item, Scalars))
        functions = sum(i.op in TRANSCENDENTAL for item in scalars for i in item.instructions)
        self.inlines_functions = functions <= _MOST_INLINE

    def items(self, items: Sequence[Any]) -> None:
        run: list[Any] = []
        for item in items:
            # A buffer's memory may be another's before and after, so it is spilled just in time.
            if run and (
                _is_inline(item) or not self.cells.registers.isdisjoint(touched([run[-1], item]))
            ):
                self._run(run)
                run = []
            if isinstance(item, Scalars):
                self._scalars(item)
            elif isinstance(item, Swap):
                self.cells.swap(*item)
            elif isinstance(item, Control):
                (self._loop if item.is_loop else self._branch)(item)
            else:
                run.append(item)
        if run:
            self._run(run)

    def _call_runtime(self, name: str, *args: Value) -> None:
        status = self.f.effect(self.f.call(f"lazyad.{name}", "i32", *args), "i32")
        self.f.return_if(self.f.binary("icmp ne", status, DONE), status)

    def _run(self, items: list[Any]) -> None:
        buffers = touched(items)
        records = self.f.convert("inttoptr", word(self.f, len(self.runs)), "ptr")
        self.runs.append(items)
        self.cells.spill(buffers)
        self._call_runtime("run", Value("%blocks", "ptr"), records)
        self.cells.reload(buffers)

    def _branch(self, control: Control) -> None:
        assert not isinstance(control.head, int)
        for side in self.f.either(self.cells.load(control.head)):
            self.items(control.bodies[side])

    def _loop(self, control: Control) -> None:
        f, cells, head = self.f, self.cells, control.head
        steps = literal(head, "i64") if isinstance(head, int) else cells.load(head)
        again = f.variable("i1")
        with f.repeat(f.binary("icmp sgt", steps, 0), again):
            self.items(control.bodies[0])
            if _is_long(control):
                self._spend(min(_own_cycles(control.bodies[0]), _PATIENCE))
            more = f.binary("icmp slt", cells.load(control.results[0]), steps)
            if control.goes_on:
                more = f.binary("and", more, cells.load(control.goes_on))
            f.set(again, more)

    def _spend(self, cycles: float) -> None:
        f = self.f
        f.set(self.fuel, left := f.binary("sub", f.get(self.fuel), int(cycles) + 1))
        with f.rarely(f.binary("icmp slt", left, 0)):
            f.set(self.fuel, literal(_PATIENCE, "i64"))
            self._call_runtime("signals")

    def _scalars(self, scalars: Scalars) -> None:
        values: list[Any] = []
        for instruction in scalars.instructions:
            values.append(self._value(scalars, instruction, [values[k] for k in instruction.args]))

    def _value(self, scalars: Scalars, instruction: Instruction, args: list[Value]) -> Any:
        f, (op, dtype, sources, detail) = self.f, instruction
        if op == "constant":
            return literal_of_bits(scalars.constants[detail], dtype)
        if op == "check":
            f.return_if(args[0], literal(FAILED, "i32"))
            return None
        if op in ("load", "store"):
            return self._access(scalars, instruction, args)
        if op in TRANSCENDENTAL or op in SPECIAL:
            return transcendental(f, op, args, is_hot=self.inlines_functions)
        given = scalars.instructions[sources[-1]].dtype
        return cast(f, args[0], given, dtype) if op == "cast" else elementwise(f, op, given, args)

    def _access(self, scalars: Scalars, instruction: Instruction, args: list[Value]) -> Any:
        f, (op, dtype, _, place) = self.f, instruction
        buffer, start = scalars.addresses[place.pointer]
        offset: Any = start + place.displacement
        for position, stride in zip(args[op == "store" :], place.position_strides, strict=True):
            offset = f.binary("add nsw", f.binary("mul nsw", position, stride), offset)
        if op == "load":
            return self.cells.load(buffer, offset)
        value = args[0]
        if place.fold:
            value = elementwise(f, place.fold, dtype, [self.cells.load(buffer, offset), value])
        return self.cells.store(buffer, offset, value)
