"""A nest of loops and branches as one LLVM function.

Its scalar work is printed in place, with the state in registers. Each run of other steps (kernels
with loops of their own, tiles, LAPACK, Python) is a run of records in the plan's table, whose
address is one of the function's parameters. The function returns at the first check that fails.

A loop that threads share has a function of its own, which runs the step that a parameter names.
"""

from collections.abc import Sequence
from math import prod
from typing import Any

from lazyad.compiler.cpu.arithmetic import cast, elementwise
from lazyad.compiler.cpu.cells import Cells, inline_items, is_opaque, touched
from lazyad.compiler.cpu.convention import DONE, FAILED
from lazyad.compiler.cpu.ir import Function, Value, literal
from lazyad.compiler.cpu.lanes import LanePrinter, NoLanesError
from lazyad.compiler.cpu.maths import transcendental
from lazyad.compiler.cpu.templates import Template
from lazyad.compiler.ir.kernels import COSTS, SPECIAL, TRANSCENDENTAL, Instruction
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap
from lazyad.compiler.passes.outlining import Call, Scalars

# In cycles: how long to go without looking for Ctrl-C, and a loop that is too short to look at all.
_PATIENCE, _BRIEF = 20_000_000, 1_000_000
# An independent loop of so many steps fills the lanes itself, and needs fewer masks than an outer.
_LONG = 32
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


def _is_long(item: Any) -> bool:
    is_loop = isinstance(item, Control) and item.is_loop and not item.is_shared
    return is_loop and cycles_of([item]) > _BRIEF


def _own_cycles(items: Sequence[Any]) -> float:
    """Leave out the loops that keep count of their own time."""
    return sum(
        max(map(_own_cycles, item.bodies))
        if isinstance(item, Control) and not item.is_loop
        else cycles_of([item])
        for item in items
        if not _is_long(item)
    )


def print_control(control: Control, name: str) -> tuple[Template, list[list[Any]]]:
    """Return the function, and its runs.

    The parameters that it leaves open are the step, if threads share the loop, and then the runs.
    """
    items = control.bodies[0] if control.is_shared else [control]
    printer = _Printer(items)
    cells = printer.cells
    if control.is_shared:
        cells.store(control.results[0], 0, cells.parameters.new(None))
        for swap in (item for item in inline_items(items) if isinstance(item, Swap)):
            cells.settle(swap.a.homes or {})
    printer.items(items)
    cells.spill([] if control.is_shared else control.results)
    printer.f.lines.append(f"ret i32 {DONE}")
    return cells.parameters.template(name), printer.runs


class _Printer:
    def __init__(self, items: Sequence[Any]) -> None:
        self.f = f = Function(set())
        self.cells = Cells(f, items)
        self.runs: list[list[Any]] = []
        self.fuel = f.variable("i64")
        f.set(self.fuel, literal(_PATIENCE, "i64"))
        scalars = (item for item in inline_items(items) if isinstance(item, Scalars))
        functions = sum(i.op in TRANSCENDENTAL for item in scalars for i in item.instructions)
        self.inlines_functions = functions <= _MOST_INLINE

    def items(self, items: Sequence[Any]) -> None:
        run: list[Any] = []
        for item in items:
            # A buffer's memory may be another's before and after, so it is spilled just in time.
            if run and (
                not is_opaque(item) or not self.cells.registers.isdisjoint(touched([run[-1], item]))
            ):
                self._run(run)
                run = []
            if is_opaque(item):
                run.append(item)
            elif isinstance(item, Scalars):
                self._scalars(item)
            elif isinstance(item, Swap):
                self.cells.swap(*item)
            else:
                (self._loop if item.is_loop else self._branch)(item)
        if run:
            self._run(run)

    def _call_runtime(self, name: str, *args: Value) -> None:
        status = self.f.effect(self.f.call(f"lazyad.{name}", "i32", *args), "i32")
        self.f.return_if(self.f.binary("icmp ne", status, DONE), status)

    def _run(self, items: list[Any]) -> None:
        buffers = touched(items)
        records = self.f.convert("inttoptr", self.cells.parameters.new(None), "ptr")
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
        steps = cells.parameters.new(head) if isinstance(head, int) else cells.load(head)
        start, again = cells.load(control.results[0]), f.variable("i1")
        if self._in_lanes(control, start, steps):
            return
        with f.repeat(f.binary("icmp slt", start, steps), again):
            self.items(control.bodies[0])
            self._spend(control)
            more = f.binary("icmp slt", cells.load(control.results[0]), steps)
            if control.goes_on:
                more = f.binary("and", more, cells.load(control.goes_on))
            f.set(again, more)

    def _in_lanes(self, loop: Control, start: Value, stop: Value) -> bool:
        """Print a loop with its steps in vector lanes, if that is possible and worth it."""
        inner = (item for item in inline_items(loop.bodies[0]) if isinstance(item, Control))
        if loop.sums is None or any(i.sums is not None and i.bound >= _LONG for i in inner):
            return False
        f = self.f
        length, known = len(f.lines), dict(f.known)
        try:
            LanePrinter(loop, self.cells, self._computed, self._spend).print(start, stop)
        except NoLanesError:
            f.lines[length:], f.known = [], known
            return False
        return True

    def _spend(self, loop: Control) -> None:
        """Count the time of one step, and now and then let Python handle its signals."""
        if not _is_long(loop):
            return
        f, cycles = self.f, min(_own_cycles(loop.bodies[0]), _PATIENCE)
        spent = self.cells.parameters.new(int(cycles) + 1)
        f.set(self.fuel, left := f.binary("sub", f.get(self.fuel), spent))
        with f.rarely(f.binary("icmp slt", left, 0)):
            f.set(self.fuel, literal(_PATIENCE, "i64"))
            self._call_runtime("signals", Value("%blocks", "ptr"))

    def _scalars(self, scalars: Scalars) -> None:
        values = self.cells.constants(scalars)
        for k, instruction in enumerate(scalars.instructions):
            if k not in values:
                values[k] = self._value(scalars, instruction, [values[a] for a in instruction.args])

    def _value(self, scalars: Scalars, instruction: Instruction, args: list[Value]) -> Any:
        f, op = self.f, instruction.op
        if op == "check":
            f.return_if(args[0], literal(FAILED, "i32"))
            return None
        if op in ("load", "store"):
            return self._access(scalars, instruction, args)
        return self._computed(scalars, instruction, args)

    def _computed(self, scalars: Scalars, instruction: Instruction, args: list[Value]) -> Value:
        f, (op, dtype, sources, _) = self.f, instruction
        if op in TRANSCENDENTAL or op in SPECIAL:
            return transcendental(f, op, args, is_hot=self.inlines_functions)
        given = scalars.instructions[sources[-1]].dtype
        return cast(f, args[0], given, dtype) if op == "cast" else elementwise(f, op, given, args)

    def _access(self, scalars: Scalars, instruction: Instruction, args: list[Value]) -> Any:
        f, (op, dtype, _, place) = self.f, instruction
        buffer, offset = self.cells.locate(scalars, place)
        for position, stride in zip(args[op == "store" :], place.position_strides, strict=True):
            offset = f.binary("add nsw", f.binary("mul nsw", position, stride), offset)
        if op == "load":
            return self.cells.load(buffer, offset)
        value = args[0]
        if place.fold:
            value = elementwise(f, place.fold, dtype, [self.cells.load(buffer, offset), value])
        return self.cells.store(buffer, offset, value)
