"""Summing a loop's outer products by matrix products.

The gradient of `w` in a recurrence with `w @ h` gains an outer product at every step, which reads
and writes the whole matrix for little arithmetic. Here the two vectors are put in buffers, and one
product adds them up whenever those are full.
"""

from collections import Counter
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyad.graph.subgraphs import Form
from lazyad.ops.control.blocks import Block, Op, Var, walk, zeros
from lazyad.ops.declare import UFUNCS

_BUFFERED_STEPS = 64
_FEWEST_STEPS, _SHORTEST_SIDE = 16, 32


def _factors(term: Var) -> tuple[Var, Var] | None:
    """Return the column and the row whose product a matrix is."""
    op, (n, m) = term.op, term.form.shape
    if op is None or op.operator not in (UFUNCS[np.multiply], UFUNCS[np.matmul]):
        return None
    column, row = op.inputs
    is_outer = column.form.shape == (n, 1) and row.form.shape in ((m,), (1, m))
    return (column, row) if is_outer and column.form.dtype == row.form.dtype else None


def _outer_sums(body: Block, position: int, uses: Counter[Var]) -> Iterator[Op]:
    """Yield the additions of outer products to a carried matrix that is only ever added to."""
    var, found, own = body.results[position], [], set(body.ops)
    while uses[var] == 1 and (op := var.op) in own and op and op.operator is UFUNCS[np.add]:
        var, term = op.inputs
        if var.form != op.outputs[0].form:
            return
        if term.form == var.form and uses[term] == 1 and _factors(term):
            found.append(op)
    if var is body.parameters[position] and uses[var] == 1:
        yield from found


def _flushed(total: Any, columns: Any, rows: Any, steps: Any) -> Any:
    """Add what is left in the buffers after so many steps."""
    is_new = (np.arange(_BUFFERED_STEPS) < np.maximum(steps, 0) % _BUFFERED_STEPS)[:, None]
    return total + np.where(is_new, columns, 0).T @ np.where(is_new, rows, 0)


def _buffer(loop: Op, position: int, addition: Op, after: Block) -> None:
    body, new, (total, term) = loop.blocks[0], Block(), addition.inputs
    slot = new.compute(lambda k: k % _BUFFERED_STEPS, body.parameters[0])
    buffers, last = [], []
    for factor in _factors(term) or ():
        form = Form((_BUFFERED_STEPS, factor.size), *total.form[1:])
        loop.inputs.append(zeros(form))
        body.parameters.append(Var(form))
        buffers.append(new.write(body.parameters[-1], [slot], new.compute(np.ravel, factor)))
        last.append(loop.add_output(form))
    body.results += buffers
    sides = Block(), Block()
    sides[0].results = [total]
    sides[1].results = [sides[1].compute(lambda a, b, c: a + b.T @ c, total, *buffers)]
    is_full = new.compute(lambda slot: slot == _BUFFERED_STEPS - 1, slot)
    new.bind(addition.outputs[0], new.branch(is_full, sides, [total.form]).outputs[0])
    k = body.ops.index(addition)
    body.ops[k : k + 1] = new.ops
    # The loop's own output gets a new name, and the old one stands for the finished sum.
    finished, unfinished, tail = loop.outputs[position], Var(total.form), Block()
    loop.outputs[position], unfinished.op = unfinished, loop
    tail.bind(finished, tail.compute(_flushed, unfinished, *last, loop.outputs[0]))
    after.ops[:0] = tail.ops


def buffer_outer_products(block: Block) -> None:
    ops, block.ops = block.ops, []
    for op in ops:
        after = Block()
        for inner in op.blocks:
            buffer_outer_products(inner)
        if op.is_loop and op.bound >= _FEWEST_STEPS:
            body = op.blocks[0]
            for k, var in enumerate(list(op.outputs)):
                if len(var.form.shape) == 2 and min(var.form.shape) >= _SHORTEST_SIDE:
                    for addition in list(_outer_sums(body, k, _uses(body))):
                        _buffer(op, k, addition, after)
        block.ops += [op, *after.ops]


def _uses(body: Block) -> Counter[Var]:
    ops = list(walk(body.ops))
    uses = Counter(var for op in ops for var in op.inputs)
    uses.update(
        var for block in (body, *(b for op in ops for b in op.blocks)) for var in block.results
    )
    return uses
