"""Loops that only add up a loss, whose gradient needs no second pass.

If the only differentiable state of a loop is one number that is only added to, every step gets the
same adjoint. Each step can then be reversed as soon as it has run, with an adjoint of 1, and the
sums are scaled when the true adjoint is known. Nothing is stored from one step to the next, so the
steps stay independent.
"""

from collections.abc import Container, Iterator

import numpy as np

from lazyad.ops.arithmetic import WHERE
from lazyad.ops.control.blocks import Op, Var, walk
from lazyad.ops.control.dependence import Vertex, varied_by


def _addends(op: Op) -> list[Var]:
    """List the inputs in which an op has slope 1, whatever the values."""
    family, function = op.operator.family, op.operator.ufunc or op.operator.function
    if family not in ("elementwise", "python", "scalar") or op.outputs[0].form.shape:
        return []
    return op.inputs[: {np.add: 2, np.subtract: 1, np.positive: 1}.get(function, 0)]


def _only_adds_to(op: Op, sums: Container[Vertex]) -> bool:
    for k in op.active_positions:
        if op.outputs[k] in sums:
            if op.blocks:
                ends = [block.results[k] for block in op.blocks] + op.inputs[k : k + op.is_loop]
                is_kept = all(end in sums for end in ends)
            elif op.operator is WHERE:
                is_kept = not op.outputs[0].form.shape and all(v in sums for v in op.inputs[1:])
            else:
                given = [var for var in op.inputs if var in sums]
                is_kept = len(given) == 1 and given[0] in _addends(op)
            if not is_kept:
                return False
    return True


def sum_position(op: Op) -> int | None:
    """Return the position of that number, if this is such a loop."""
    if not op.is_loop:
        return None
    body, active = op.blocks[0], op.active_positions
    if len(active) != 1:
        return None
    total, result = body.parameters[active[0]], body.results[active[0]]
    if total.form.shape or total.form.dtype.kind != "f":
        return None
    sums = varied_by(body.ops, [total])
    is_sum = result in sums and all(_only_adds_to(inner, sums) for inner in walk(body.ops))
    return active[0] if is_sum else None


def inner_sums(loop: Op, position: int) -> Iterator[tuple[Op, int]]:
    """Yield the loops of this kind in a loop's body that always add to its sum, from the last."""
    body = loop.blocks[0]
    sums, var = varied_by(body.ops, [body.parameters[position]]), body.results[position]
    while (op := var.op) is not None:
        if not op.blocks and op.operator is not WHERE:
            var = next(addend for addend in op.inputs if addend in sums)
        elif (k := sum_position(op)) is not None:
            yield op, k
            var = op.inputs[k]
        else:
            return
