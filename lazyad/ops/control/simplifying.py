"""Tidying a block, before it is differentiated and after.

The compiler does much of this again, but by then the gradient has its shape. An array that a loop
only hands on needs no carried adjoint, `p[0]` read once before a loop is summed in a register, and
`x[i] += v` is only seen to leave its adjoint alone once both its indices are one variable.
"""

from collections.abc import Hashable, Sequence
from itertools import chain
from typing import NamedTuple

from lazyad.graph.subgraphs import AS_NUMBER, AS_SCALAR
from lazyad.ops.arithmetic import ASTYPE
from lazyad.ops.control.blocks import Block, Op, Var, copy_of
from lazyad.ops.control.dependence import (
    drop_dead,
    effects_in,
    keep_outputs,
    marker_edges,
    needed_for,
    value_edges,
)
from lazyad.ops.control.subscripts import read_from_base
from lazyad.ops.indexing import GETITEM, SETITEM
from lazyad.ops.views import BROADCAST, COPY, RESHAPE

# Their settings are plain data, and their rules keep a zero gradient zero even against NaN. So it
# does no harm to run one whose branch is never taken.
_PLAIN = frozenset({"elementwise", "python", "scalar", "getitem", "view", "write", "join"})
#: An array of at most this many elements is as cheap to handle whole as in parts.
SMALL = 16


class _Level(NamedTuple):
    """A block that is being rebuilt, and what it has computed so far."""

    ops: list[Op]
    known: dict[Hashable, Var]
    is_loop: bool


class _Pass:
    def __init__(self, *, hoists: bool, keeps_markers: bool) -> None:
        self.hoists, self.keeps_markers = hoists, keeps_markers
        self.renamed: dict[Var, Var] = {}
        self.depths: dict[Var, int] = {}
        self.levels: list[_Level] = []
        #: A loop has lost a carried value, so its body has to be gone through again.
        self.is_unfinished = False

    def current(self, var: Var) -> Var:
        while var in self.renamed:
            var = self.renamed[var]
        return var

    def block(self, block: Block, *, is_loop: bool = False) -> None:
        self.depths.update(dict.fromkeys(block.parameters, len(self.levels)))
        self.levels.append(level := _Level([], {}, is_loop))
        for op in block.ops:
            self._op(op)
        block.ops, block.results = level.ops, list(map(self.current, block.results))
        self.levels.pop()

    def _op(self, op: Op) -> None:
        op.inputs = list(map(self.current, op.inputs))
        if op.blocks:
            self._region(op)
        elif (same := self._same_as(op)) is not None:
            self.renamed[op.outputs[0]] = same
        else:
            self._call(op)

    def _place(self, op: Op, depth: int) -> None:
        self.levels[depth].ops.append(op)
        self.depths.update(dict.fromkeys(op.outputs, depth))

    def _region(self, op: Op) -> None:
        for block in op.blocks:
            self.block(block, is_loop=op.is_loop)
        kept = [True] * len(op.outputs)
        for k in range(op.is_loop, 0 if op.stops_gradient else len(kept)):
            result = op.blocks[0].results[k]
            if op.is_loop and result in (op.blocks[0].parameters[k], op.inputs[k]):
                self.renamed[op.blocks[0].parameters[k]] = result = op.inputs[k]
                self.is_unfinished = True
            elif op.is_loop or result is not op.blocks[1].results[k]:
                continue
            self.renamed[op.outputs[k]], kept[k] = result, False
        keep_outputs(op, kept)
        self._place(op, len(self.levels) - 1)

    def _same_as(self, op: Op) -> Var | None:
        if op.operator.family == "identity" and not self.keeps_markers:
            return op.inputs[0]
        # Conversions between Python numbers, scalars and 0-d arrays come in runs that cancel.
        source = _moved_by(op)
        while source is not None and source.is_number != op.outputs[0].is_number:
            source = _moved_by(source.op) if source.op else None
        return source

    def _call(self, op: Op) -> None:
        depth = len(self.levels) - 1
        if op.operator.family not in _PLAIN or len(op.outputs) != 1:
            return self._place(op, depth)
        if self.hoists and op.operator is GETITEM and self._skips_view(op):
            return None
        key = op.operator, repr(op.params), op.stops_gradient, *map(_identity, op.inputs)
        for level in self.levels:
            if (same := level.known.get(key)) is not None and same.op is not None:
                same.op.is_effect |= op.is_effect
                self.renamed[op.outputs[0]] = same
                return None
        largest = max([SMALL, *(var.size for var in op.inputs)])
        if self.hoists and not op.is_effect and op.outputs[0].size <= largest:
            depth = self._outside_loops(op.inputs, depth)
        self.levels[depth].known[key] = op.outputs[0]
        return self._place(op, depth)

    def _outside_loops(self, inputs: Sequence[Var], depth: int) -> int:
        """Return the depth just outside the loops around `depth` that leave these unchanged."""
        deepest = max((self.depths.get(var, 0) for var in inputs), default=0)
        return next((k for k in range(deepest, depth) if self.levels[k + 1].is_loop), depth)

    def _skips_view(self, op: Op) -> bool:
        """Replace a read of a small part of a large view that a loop takes at each step."""
        view, direct = op.inputs[0], Block()
        if view.size <= max(SMALL, 4 * op.outputs[0].size):
            return False
        if not any(level.is_loop for level in self.levels[: self.depths.get(view, 0) + 1]):
            return False
        if (same := read_from_base(op, direct)) is None:
            return False
        if op.is_effect:  # it stays for its errors alone
            self._place(copy_of(op, {}, has_effects=True), len(self.levels) - 1)
        for new in direct.ops:
            new.is_effect = new.operator is GETITEM and len(new.inputs) > 1  # so it is not hoisted
            self._op(new)
        self.renamed[op.outputs[0]] = same
        return True


def _moved_by(op: Op) -> Var | None:
    """Return the input whose elements an op gives unchanged, and in the same places."""
    operator = op.operator
    if operator in (GETITEM, SETITEM):
        is_move = all(item is ... or item == slice(None) for item in op.params["index"])
    else:
        is_move = operator in (AS_NUMBER, AS_SCALAR, ASTYPE, COPY, RESHAPE, BROADCAST)
    is_move = is_move and not op.stops_gradient
    return op.inputs[-1] if is_move and op.inputs[-1].form == op.outputs[0].form else None


def _identity(var: Var) -> Hashable:
    value = var.constant
    return var if value is None or var.form.shape else f"{var.form} {value!r}"


def simplify(block: Block, *, hoists: bool = False, keeps_markers: bool = True) -> None:
    """Merge equal ops and drop dead ones. With `hoists`, also move invariant ones out of loops.

    Markers, whose value is that of their first input, only matter until the last derivative.
    """
    tidying = _Pass(hoists=hoists, keeps_markers=keeps_markers)
    tidying.block(block)
    while tidying.is_unfinished:
        tidying.is_unfinished = False
        tidying.block(block)
    edges = chain(value_edges(block.ops), marker_edges(block.ops))
    drop_dead(block, needed_for([*block.results, *effects_in(block.ops)], edges))
