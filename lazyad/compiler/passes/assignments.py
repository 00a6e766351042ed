"""Each stored tensor as statements over a box of loops, with all unstored work written inline."""

from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.affine import Index
from lazyad.compiler.ir.buffers import CONSTANTS, FIRST_ARGUMENT, Access, Buffer
from lazyad.compiler.ir.expressions import Assignment, Body, Statement
from lazyad.compiler.ir.loops import Rows
from lazyad.compiler.ir.tensors import Tensor
from lazyad.compiler.lowering.complex_numbers import stored_form
from lazyad.compiler.passes.placement import IN_C_ORDER, SHORT
from lazyad.graph.arrays import Shape

_LONG = 8
_MOST_COPIES = 16
_WORTH_MORE_CODE = 4096
_WORTH_MANY_COPIES = 32  # trips of the loops that remain


class Stream(NamedTuple):
    """A buffer that is another row of `array` at each step of a loop."""

    row: Buffer
    array: Buffer
    rows: Rows


class Repetition(NamedTuple):
    steps: int
    #: Each row has a block of its own, and these follow the plan's blocks in this order.
    streams: list[Stream]


class ForeignCall(NamedTuple):
    """A step that is no kernel.

    `what` is a Routine, a PythonCall, or a Repetition, which stands before and after its body.
    """

    what: Any
    operands: list[Buffer]
    results: list[Buffer]


@lru_cache(maxsize=1024)
def _points(shape: Shape, may_unroll: bool = True) -> tuple[Shape, tuple[Index, ...]]:
    """Choose the loops over a shape, and list the index of each copy of the body."""
    unrolled = {axis for axis, n in enumerate(shape) if n == 1 or prod(shape) <= SHORT}
    if may_unroll and max(shape, default=0) >= _LONG:
        # Short axes are written out so that the long ones can be vectorised.
        last_long = max(axis for axis, n in enumerate(shape) if n > SHORT)
        for axis in reversed(range(len(shape))):
            fits = (
                shape[axis] <= SHORT and prod(shape[k] for k in {*unrolled, axis}) <= _MOST_COPIES
            )
            if fits and (axis > last_long or prod(shape) >= _WORTH_MORE_CODE):
                unrolled.add(axis)
        copies = prod(shape[axis] for axis in unrolled)
        if copies > SHORT and prod(shape) < _WORTH_MANY_COPIES * copies:
            return _points(shape, False)
    loops = [axis for axis in range(len(shape)) if axis not in unrolled]
    extents = tuple(shape[axis] for axis in loops)
    choices = [
        [affine.moving(loops.index(axis), extents)]
        if axis in loops
        else [affine.fixed(position, len(loops)) for position in range(n)]
        for axis, n in enumerate(shape)
    ]
    return extents, tuple(product(*choices))


def _ending_in(innermost: int, shape: Shape) -> tuple[int, ...]:
    return (*(axis for axis in range(len(shape)) if axis != innermost), innermost)


def _layout(
    shape: Shape, reads: Sequence[tuple[Access, bool]], index: Index, *, for_gpu: bool
) -> tuple[int, ...] | None:
    """Order a new buffer's axes: a long one innermost, or else as the operands have them."""
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    if len(axes) < 2:
        return None
    longest = max(reversed(axes), key=shape.__getitem__)
    last, long = shape[axes[-1]], [axis for axis in axes if shape[axis] > SHORT]
    if for_gpu:  # its threads run across several loops at once, however short the last one is
        is_turned = last <= SHORT and len(long) == 1
    else:
        is_turned = last <= SHORT < shape[longest] or (last < 32 and shape[longest] >= 8 * last)
    if is_turned:
        return _ending_in(longest, shape)
    for access, _ in reads:
        rows = [access.index[axis][1:] for axis in access.buffer.axes_outermost_first()]
        if all(index[axis][1:] in rows and any(index[axis][1:]) for axis in axes):
            rank = {axis: rows.index(index[axis][1:]) for axis in axes}
            return tuple(sorted(range(len(shape)), key=lambda axis: rank.get(axis, -1)))
    return tuple(range(len(shape)))


def _steps_across(row: affine.Affine, reads: Sequence[tuple[Access, bool]]) -> bool:
    """Tell whether every operand has this axis, and none has it innermost: a stack's, as given."""
    return all(
        row in access.index and access.index[access.buffer.axes_outermost_first()[-1]] != row
        for access, _ in reads
    )


class _Writer:
    def __init__(self, blocks: int, for_gpu: bool) -> None:
        self.steps: list[Assignment | ForeignCall] = []
        self.blocks = blocks
        self.layout = partial(_layout, for_gpu=for_gpu)

    def stored(self, source: Tensor, *, fresh: bool, in_c_order: bool = False) -> Buffer:
        """Compute a tensor into a new buffer; `fresh` if that is to be the tensor's own."""
        if source.op == "empty":
            order = (
                self.layout(source.shape, (), ())
                if source.attr is None
                else _ending_in(source.attr, source.shape)
            )
            return Buffer(source.shape, source.dtype, None if in_c_order else order)
        extents, indices = _points(source.shape)
        body = Body(extents)
        values = [(body.compute if fresh else body.element)(source, index) for index in indices]
        order = None if in_c_order else self.layout(source.shape, body.reads, indices[0])
        if source.op == "copy" and source.attr == "packed":
            order = tuple(range(len(source.shape)))
        buffer = Buffer(source.shape, source.dtype, order)
        targets = [Access(buffer, index, len(index)) for index in indices]
        statements = [Statement("store", *pair) for pair in zip(targets, values, strict=True)]
        # Fused with its source, a barrier would let all that follows it move up there as well.
        self.steps.append(
            body.assignment(statements, source.op == "copy" and source.attr == "barrier")
        )
        return buffer

    def add(self, tensor: Tensor) -> None:
        op = tensor.op
        if op in ("input", "constant"):
            buffer = _given(tensor)
        elif op == "result":
            buffer = tensor.args[0].buffer[tensor.attr]
        elif op in ("library", "python", "begin", "end"):
            step = {"begin": self._begin, "end": self._end}.get(op, self._foreign)
            tensor.buffer = step(tensor)
            return
        elif op == "check":
            self._check(tensor)
            return
        elif tensor.in_place:
            buffer = self._in_place(tensor)
        elif op == "reduce":
            buffer = self._reduce(tensor)
        elif op == "scan":
            buffer = self._scan(tensor)
        else:
            buffer = self.stored(tensor, fresh=True)
        if tensor.demand == IN_C_ORDER:
            buffer.order = None
        tensor.buffer = buffer

    def _check(self, tensor: Tensor) -> None:
        extents, indices = _points(tensor.args[0].shape)
        body = Body(extents)
        failed = body.folded("maximum", tensor.args[0], indices)
        self.steps.append(body.assignment([Statement("check", None, failed)]))

    def _foreign(self, tensor: Tensor) -> list[Buffer]:
        if tensor.op == "python":
            operands = [arg.buffer for arg in tensor.args]
            results = [Buffer(*stored_form(*result)) for result in tensor.attr.results]
        else:
            operands, results = [], []
            for kind, *details in (p for p in tensor.attr.parameters if isinstance(p, tuple)):
                if kind == "read":
                    operands.append(tensor.args[details[0]].buffer)
                    continue
                if kind == "new":
                    results.append(Buffer(*details))
                else:
                    results.append(
                        self.stored(tensor.args[details[0]], fresh=False, in_c_order=True)
                    )
                operands.append(results[-1])
        self.steps.append(ForeignCall(tensor.attr, operands, results))
        return results

    def _begin(self, tensor: Tensor) -> list[Buffer]:
        loop, carried = tensor.attr, list[Buffer]()
        for first in loop.carried.values():
            is_taken = first.buffer in carried
            carried.append(
                self.stored(first, fresh=False) if is_taken else self._to_overwrite(first, tensor)
            )
        self.loop = ForeignCall(Repetition(loop.steps, []), list(carried), list(carried))
        self.steps.append(self.loop)
        rows = [Buffer(row.shape, row.dtype) for row in loop.streams.values()]
        for row, (array, visited) in zip(rows, loop.streams, strict=True):
            self._stream(row, array.buffer, visited)
        return carried + rows

    def _stream(self, row: Buffer, array: Buffer, rows: Rows) -> None:
        streams = self.loop.what.streams
        row.block, row.order, row.is_loaded = self.blocks + len(streams), None, True
        streams.append(Stream(row, array, rows))
        self.loop.operands.append(array)

    def _end(self, tensor: Tensor) -> list[Buffer]:
        (repetition, operands, carried), loop = self.loop, tensor.attr
        moves = [
            (t.buffer, buffer) for t, buffer in zip(tensor.args, carried) if t.buffer is not buffer
        ]
        # A value that lies in another carried buffer is saved before that is overwritten.
        moves = [
            (self._copy(a, Buffer(a.shape, a.dtype)) if a in carried else a, b) for a, b in moves
        ]
        for source, target in moves:
            self._copy(source, target)
        arrays = [Buffer((loop.steps, *record.shape), record.dtype) for record in loop.recorded]
        for record, array in zip(loop.recorded, arrays, strict=True):
            self._stream(record.buffer, array, Rows(0, 1))
        lasting = [_source(arg).buffer for arg in tensor.args[len(carried) : -1]]
        self.steps.append(
            ForeignCall(repetition, operands + list(filter(None, lasting)), carried + arrays)
        )
        return carried + arrays

    def _copy(self, source: Buffer, target: Buffer) -> Buffer:
        extents, indices = _points(source.shape)
        body = Body(extents)
        values = [body.load(Access(source, i, len(i)), i, source.shape) for i in indices]
        targets = [Access(target, index, len(index)) for index in indices]
        self.steps.append(body.assignment([Statement("store", *p) for p in zip(targets, values)]))
        return target

    def _to_overwrite(self, base: Tensor, user: Tensor) -> Buffer:
        """Return a tensor's own buffer if nothing reads that after `user`, and else a copy."""
        if base.stored and base.op not in ("input", "constant") and base.last_read < user.position:
            return base.buffer  # type: ignore[no-any-return]
        return self.stored(base, fresh=False)

    def _in_place(self, tensor: Tensor) -> Buffer:
        base, value, *positions = tensor.args
        region, add = tensor.attr[:2]
        buffer = self._to_overwrite(base, tensor)
        # With one position for all elements, no two of them are stored to the same place.
        ordered = not add and any(p.size > 1 and _source(p).size > 1 for p in positions)
        extents, indices = _points(value.shape, not ordered)
        body, statements = Body(extents), []
        for index in indices:
            new, where = body.element(value, index), affine.compose(region, index, len(extents))
            if positions:
                axes = tensor.attr[2]
                computed = tuple(
                    zip(axes, [body.element(p, index) for p in positions], strict=True)
                )
                statements.append(
                    Statement(
                        "store",
                        Access(buffer, where, axes[0]),
                        new,
                        "add" if add else None,
                        computed,
                    )
                )
                continue
            target = Access(buffer, where, len(where))
            if add:
                body.reads.append((target, False))
                new = (
                    "accumulate",
                    buffer.dtype.char,
                    ("load", buffer.dtype.char, target, None, ()),
                    new,
                )
            statements.append(Statement("store", target, new))
        self.steps.append(body.assignment(statements, ordered))
        return buffer

    def _reduce(self, tensor: Tensor) -> Buffer:
        (operand,), (fold, axes) = tensor.args, tensor.attr
        if operand.size <= SHORT * tensor.size:
            return self.stored(tensor, fresh=True)
        is_product = operand.op == "multiply" and all(
            arg.op == "view" and affine.ignored_axes(arg.attr, arg.shape) for arg in operand.args
        )
        extents, indices = _points(
            operand.shape, not is_product or max(operand.shape) >= 16 * _LONG
        )
        groups: dict[Index, list[Index]] = {}
        for index in indices:
            groups.setdefault(
                tuple(row for k, row in enumerate(index) if k not in axes), []
            ).append(index)
        body = Body(extents)
        values = [body.folded(fold, operand, group) for group in groups.values()]
        first = next(iter(groups))
        order = self.layout(tensor.shape, () if is_product else body.reads, first)
        if (
            is_product
            and order
            and tensor.shape[-1] > SHORT
            and _steps_across(first[order[-1]], body.reads)
        ):
            order = tuple(range(len(order)))
        buffer = Buffer(tensor.shape, tensor.dtype, order)
        op = "reduce" if affine.ignored_axes(first, extents) else "store"
        statements = [
            Statement(op, Access(buffer, kept, len(kept)), value, fold if op == "reduce" else None)
            for kept, value in zip(groups, values, strict=True)
        ]
        self.steps.append(body.assignment(statements, is_product and len(extents) > 2))
        return buffer

    def _scan(self, tensor: Tensor) -> Buffer:
        (operand,), (fold, axis) = tensor.args, tensor.attr
        loops = [k for k, n in enumerate(tensor.shape) if n > 1]
        extents = tuple(tensor.shape[k] for k in loops)
        index = affine.reshape_index(tensor.shape, extents)
        body = Body(extents)
        value = body.element(operand, index)
        buffer = Buffer(tensor.shape, tensor.dtype, self.layout(tensor.shape, body.reads, index))
        statement = Statement(
            "scan", Access(buffer, index, len(index)), value, fold, (), loops.index(axis)
        )
        self.steps.append(body.assignment([statement], solitary=True))
        return buffer


def _source(tensor: Tensor) -> Tensor:
    """Return the tensor whose elements this one shows."""
    while tensor.op in ("view", "reshape") and tensor.buffer is None:
        tensor = tensor.args[0]
    return tensor


def _given(tensor: Tensor) -> Buffer:
    buffer = Buffer(tensor.shape, tensor.dtype)
    if tensor.op == "constant":
        buffer.block, buffer.data = CONSTANTS, tensor.attr
    else:
        buffer.block = FIRST_ARGUMENT + tensor.attr.position
        buffer.steps = tuple(step // tensor.dtype.itemsize for step in tensor.attr.strides)
    return buffer


def write_out(
    stored: Sequence[Tensor], blocks: int, *, for_gpu: bool
) -> list[Assignment | ForeignCall]:
    """Return the steps that compute the stored tensors, and give each of those its buffer.

    `blocks` is how many blocks of memory the plan has.
    """
    writer = _Writer(blocks, for_gpu)
    for tensor in stored:
        writer.add(tensor)
    return writer.steps
