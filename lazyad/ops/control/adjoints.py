"""Adjoints while a block is reversed, and how they pass through calls, loops and branches.

The adjoint of an array is one chain of in-place updates. A read of a part adds to that part of it,
and a region is handed the running total of each array that it reads and hands it back. So no step
costs more than what the step itself touched.
"""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import numpy as np

from lazyad.graph.gradients import Structured, fit
from lazyad.graph.nodes import outline_of
from lazyad.graph.subgraphs import as_node, strongly_typed
from lazyad.graph.sweep import input_gradients
from lazyad.ops.control.blocks import Block, Op, Var, free_in, loop_body, zeros
from lazyad.ops.declare import UFUNCS
from lazyad.ops.indexing import ADD_AT, GETITEM, SETITEM, Index, Scattered

_Part = tuple[Var, list[Var], Index]


class Adjoints:
    """The adjoints of primal variables so far, and the block whose ops compute them."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.totals: dict[Var, Var] = {}
        #: Gradients of parts of an array, which wait for a whole to be added to.
        self._parts: dict[Var, list[_Part]] = {}

    def fork(self) -> "Adjoints":
        """Return a copy that goes on in an empty block, for `merge` to take over or not."""
        other = Adjoints(Block())
        other.totals = dict(self.totals)
        other._parts = {var: list(parts) for var, parts in self._parts.items()}
        return other

    def merge(self, fork: "Adjoints") -> None:
        self.block.ops += fork.block.ops
        self.totals, self._parts = fork.totals, fork._parts

    def has(self, var: Var) -> bool:
        return var in self.totals or var in self._parts

    def add(self, var: Var, grad: Var | None) -> None:
        if grad is None or not var.is_active:
            return
        if var in self.totals:
            grad = self.block.add(UFUNCS[np.add], [self.totals[var], grad], var.form)
        self.totals[var] = grad
        for part in self._parts.pop(var, ()):
            self.add_at(var, *part)

    def add_at(self, var: Var, grad: Var, arrays: list[Var], index: Index) -> None:
        total = self.totals.get(var)
        if total is None:
            self._parts.setdefault(var, []).append((grad, arrays, index))
            return
        operator = ADD_AT
        # A step that reads what it overwrites would clear a part of the adjoint and add to it.
        clear = total.op
        if clear and _clears(clear, arrays, index) and clear in self.block.ops:
            operator, total = SETITEM, clear.inputs[0]
            if grad.op and _is_call(grad.op, GETITEM, arrays, index) and grad.op.inputs[0] is total:
                self.totals[var] = total
                return
        inputs = total, grad, *arrays
        self.totals[var] = self.block.add(operator, inputs, var.form, {"index": index})

    def take(self, var: Var) -> Var | None:
        """Remove and return a variable's adjoint, or None for zero."""
        if var in self._parts:
            self.add(var, zeros(var.form))
        return self.totals.pop(var, None)

    def take_dense(self, var: Var) -> Var:
        return self.take(var) or zeros(var.form)


def _is_call(op: Op, operator: Any, arrays: list[Var], index: Index) -> bool:
    if op.operator is not operator or any(array.form.shape for array in arrays):
        return False
    return bool(op.params["index"] == index and op.inputs[1 + operator.in_place :] == arrays)


def _clears(op: Op, arrays: list[Var], index: Index) -> bool:
    is_write = _is_call(op, SETITEM, arrays, index)
    return is_write and op.inputs[1].is_number and bool(op.inputs[1].constant == 0)


def operands_of(op: Op, arrays: Sequence[Any]) -> tuple[Any, list[Any]]:
    """Return what rules take as the output and the inputs, given the nodes of both."""
    if op.operator.family == "python":  # Python's arithmetic would raise where a slope is infinite
        arrays = list(map(strongly_typed, arrays))
    count = len(op.outputs)
    output = tuple(arrays[:count]) if type(op.recipe.shape) is list else arrays[0]
    return output, list(arrays[count:])


def pull_call(op: Op, adjoints: Adjoints) -> None:
    """Carry the adjoints of an ordinary op's outputs to its inputs, by its own rules."""
    grads = [adjoints.take(var) for var in op.outputs]
    given = [grad for grad in grads if grad is not None]
    if not given:
        return
    wanted = [var.is_active for var in op.inputs]
    #: For each gradient that the rules give: its input, and the index if it is of a part.
    layout: list[tuple[Var, Index | None, int]] = []

    def rules(*arrays: Any) -> list[Any]:
        rest, results = iter(arrays), []
        seeds = tuple(grad and next(rest) for grad in grads)
        output, values = operands_of(op, list(rest))
        node = outline_of(op.recipe, map(as_node, values))
        grad = seeds if type(output) is tuple else seeds[0]
        parts = input_gradients(node, wanted, grad, output, values)
        for var, parent, part in compress(zip(op.inputs, node.inputs, parts), wanted):
            if type(part) is Scattered:
                layout.append((var, part.index, len(part.arrays)))
                results += [part.grad, *part.arrays]
            elif part is not None:
                if isinstance(part, Structured):
                    part = part.add_to(None, parent, False, False)
                layout.append((var, None, 0))
                results.append(fit(part, parent))
        return results

    found = iter(adjoints.block.stage(rules, *given, *op.outputs, *op.inputs))
    for var, index, count in layout:
        grad, arrays = next(found), [next(found) for _ in range(count)]
        if index is None:
            adjoints.add(var, grad)
        else:
            adjoints.add_at(var, grad, arrays, index)


class Accumulators:
    """The running adjoints of what a loop reads from outside, carried by a loop with `body`."""

    def __init__(self, loop: Op, body: Block, outer: Adjoints) -> None:
        self.outer, self.inner = outer, Adjoints(body)
        self._starts = {var: Var(var.form) for var in free_in(loop.blocks) if var.is_active}
        self.inner.totals.update(self._starts)

    def carry(self, loop: Op) -> None:
        """Add them to the finished loop, which is about to be appended to the outer block."""
        for var, start in self._starts.items():
            if (end := self.inner.take_dense(var)) is not start:
                self.inner.block.parameters.append(start)
                self.inner.block.results.append(end)
                loop.inputs.append(self.outer.take_dense(var))
                self.outer.totals[var] = loop.add_output(var.form)
        self.outer.block.ops.append(loop)


class ReversedLoop:
    """A loop that carries the adjoints of another, backwards. The caller fills in its body.

    `extra` are the first values of whatever else it has to carry.
    """

    def __init__(self, loop: Op, outer: Adjoints, extra: Sequence[Var]) -> None:
        self._active = loop.active_positions
        self._loop, self._outer = loop, outer
        self._first = [*extra, *(outer.take_dense(loop.outputs[k]) for k in self._active)]
        carried = *extra, *(loop.outputs[k] for k in self._active)
        self.body = loop_body(var.form for var in carried)
        self.counter, *rest = self.body.parameters
        self.extra, self._incoming = rest[: len(extra)], rest[len(extra) :]
        self._accumulators = Accumulators(loop, self.body, outer)
        self.adjoints = self._accumulators.inner

    def enter(self, ends: Sequence[Var]) -> None:
        """Say which variables hold the carried values after the steps that the body reverses."""
        for k, grad in zip(self._active, self._incoming):
            self.adjoints.add(ends[k], grad)

    def leave(self, starts: Sequence[Var], extra: Sequence[Var], steps: Var, bound: int) -> Op:
        """Say which hold them before those steps, and append the loop."""
        self.body.results += [*extra, *(self.adjoints.take_dense(starts[k]) for k in self._active)]
        op = Block().loop(steps, self._first, self.body, bound)
        self._accumulators.carry(op)
        for k, grad in zip(self._active, op.outputs[1 + len(extra) :]):
            self._outer.add(self._loop.inputs[k], grad)
        return op


def pull_branch(op: Op, outer: Adjoints, pull_side: Callable[[Block, Adjoints], None]) -> Op:
    """Append a branch that reverses the side that ran. The other side has no part in it."""
    grads = [outer.take(var) for var in op.outputs]
    free = [var for var in free_in(op.blocks) if var.is_active]
    sides = []
    for side in op.blocks:
        sides.append(inner := Adjoints(Block()))
        inner.totals = {var: outer.totals[var] for var in free if var in outer.totals}
        for var, grad in zip(side.results, grads):
            inner.add(var, grad)
        pull_side(side, inner)
    branch = outer.block.branch(op.inputs[0], [side.block for side in sides], ())
    changed = {}
    for var in free:
        ends = [side.take(var) for side in sides]
        if ends[0] is not ends[1]:
            for inner, end in zip(sides, ends):
                inner.block.results.append(end or zeros(var.form))
            changed[var] = branch.add_output(var.form)
        elif ends[0] is not None:
            changed[var] = ends[0]
    for var, total in changed.items():
        outer.totals.pop(var, None)
        outer.add(var, total)
    return branch
