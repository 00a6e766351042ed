"""Each stored tensor as statements over a box of loops, with all unstored work written inline."""

from collections import defaultdict
from collections.abc import Sequence
from functools import lru_cache, partial
from itertools import product
from math import prod
from typing import Any

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.affine import Index
from lazyad.compiler.ir.buffers import CONSTANTS, FIRST_ARGUMENT, Access, Buffer
from lazyad.compiler.ir.expressions import Assignment, Body, Statement
from lazyad.compiler.ir.kernels import TRANSCENDENTAL
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap
from lazyad.compiler.ir.tensors import FREE, SHORT, UNROLLED, Block, Tensor
from lazyad.compiler.lowering.complex_numbers import stored_form
from lazyad.compiler.passes.placement import IN_C_ORDER
from lazyad.compiler.target import Target
from lazyad.graph.arrays import Shape

_LONG = 8
# In operations. A longer body runs no quicker written out, and takes LLVM seconds.
_LONGEST_UNROLLED = 3000
_MOST_COPIES = 16
_WORTH_MORE_CODE = 4096
_WORTH_MANY_COPIES = 32  # trips of the loops that remain


@lru_cache(maxsize=1024)
def _points(shape: Shape, may_unroll: bool, few: int) -> tuple[Shape, tuple[Index, ...]]:
    """Choose the loops over a shape, and list the index of each copy of the body.

    Up to `few` points need no loop at all.
    """
    unrolled = {axis for axis, n in enumerate(shape) if n == 1 or prod(shape) <= few}
    if may_unroll and prod(shape) > few and max(shape, default=0) >= _LONG:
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
            return _points(shape, False, few)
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
    shape: Shape, reads: Sequence[tuple[Access, bool]], index: Index, target: Target
) -> tuple[int, ...] | None:
    """Order a new buffer's axes: a long one innermost, or else as the operands have them."""
    axes = [axis for axis, n in enumerate(shape) if n > 1]
    if len(axes) < 2:
        return None
    longest = max(reversed(axes), key=shape.__getitem__)
    last, long = shape[axes[-1]], [axis for axis in axes if shape[axis] > SHORT]
    if not target.has_vectors:  # threads run across several loops, however short the last one is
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
    def __init__(self, target: Target) -> None:
        self.steps: list[Any] = []
        self.target, self.layout = target, partial(_layout, target=target)
        self.swaps: list[Swap] = []
        self.few = SHORT
        self.carried: set[Buffer] = set()

    def points(self, shape: Shape, may_unroll: bool = True) -> tuple[Shape, tuple[Index, ...]]:
        return _points(shape, may_unroll, self.few)

    def block(self, block: Block) -> list[Any]:
        """Return the steps of a block."""
        outer = self.steps, self.few
        steps = self.steps = []
        small = (t.size for t in block.tensors if t.op not in FREE and t.size <= SHORT * UNROLLED)
        self.few = UNROLLED if block.loops and sum(small) <= _LONGEST_UNROLLED else SHORT
        for tensor in block.tensors:
            if tensor.stored:
                self.add(tensor)
        self.steps, self.few = outer
        return steps

    def stored(self, source: Tensor, *, fresh: bool, in_c_order: bool = False) -> Buffer:
        """Compute a tensor into a new buffer; `fresh` if that is to be the tensor's own."""
        if source.op == "empty":
            order = (
                self.layout(source.shape, (), ())
                if source.attr is None
                else _ending_in(source.attr, source.shape)
            )
            return Buffer(source.shape, source.dtype, None if in_c_order else order)
        for few in self.few, SHORT:
            extents, indices = _points(source.shape, True, few)
            body = Body(extents)
            values = [(body.compute if fresh else body.element)(source, index) for index in indices]
            # A vector's worth of transcendental functions is not worth writing out.
            if (
                extents
                or max(source.shape, default=0) < _LONG
                or TRANSCENDENTAL.isdisjoint(body.ops)
            ):
                break
        order = None if in_c_order else self.layout(source.shape, body.reads, indices[0])
        if source.op == "copy" and source.attr == "packed":
            order = tuple(range(len(source.shape)))
        replaced = self._replaced(source, body, indices) if fresh and extents else None
        buffer = replaced or Buffer(source.shape, source.dtype, order)
        targets = [Access(buffer, index, len(index)) for index in indices]
        statements = [Statement("store", *pair) for pair in zip(targets, values, strict=True)]
        # Fused with its source, a barrier would let all that follows it move up there as well.
        self.steps.append(
            body.assignment(statements, source.op == "copy" and source.attr == "barrier")
        )
        return buffer

    def _replaced(self, tensor: Tensor, body: Body, indices: Sequence[Index]) -> Buffer | None:
        """Return the buffer of a carried array that a tensor can overwrite as it is computed."""
        dying = [old for old in tensor.donated if tensor.block.loops and old.buffer in self.carried]
        if not dying or tensor.op == "copy":
            return None
        # An earlier assignment that reads the neighbours could no longer be fused with this one.
        alike = [s for s in self.steps if isinstance(s, Assignment) and s.extents == body.extents]
        reads = [access for pairs in (body.reads, *(s.reads for s in alike)) for access, _ in pairs]
        for old in (t for t in dying if (t.shape, t.dtype) == (tensor.shape, tensor.dtype)):
            own = [Access(old.buffer, index, len(index)) for index in indices]
            if all(access in own for access in reads if access.buffer is old.buffer):
                return old.buffer  # type: ignore[no-any-return]
        return None

    def add(self, tensor: Tensor) -> None:
        op = tensor.op
        if op in ("input", "constant"):
            buffer = _given(tensor)
        elif op == "result":
            buffer = tensor.args[0].buffer[tensor.attr]
        elif op in ("parameter", "outcome"):
            buffer = tensor.args[0].buffer[tensor.attr] if tensor.args else tensor.buffer
        elif op in ("library", "python"):
            tensor.buffer = self._foreign(tensor)
            return
        elif op == "region":
            buffers = self._loop(tensor) if tensor.attr.is_loop else self._branch(tensor)
            tensor.buffer = dict(zip(tensor.attr.slots, buffers, strict=True))
            return
        elif op == "yield":
            tensor.buffer = self._owned(tensor.args, tensor)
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
        extents, indices = self.points(tensor.args[0].shape)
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

    def _owned(self, values: Sequence[Tensor], user: Tensor) -> list[Buffer]:
        """Return distinct buffers that hold these tensors, and that nothing reads after `user`."""
        buffers: dict[Buffer, None] = {}
        for value in values:
            is_free = value in user.donated and value.buffer not in buffers
            # An array that starts out empty is filled row by row.
            as_rows = value.op == "empty" and user.op != "update"
            buffers[
                value.buffer if is_free else self.stored(value, fresh=False, in_c_order=as_rows)
            ] = None
        return list(buffers)

    def _loop(self, tensor: Tensor) -> list[Buffer]:
        region, (head, *firsts) = tensor.attr, tensor.args
        carried = self._owned(firsts, tensor)
        for slot, buffer in zip(region.slots, carried, strict=True):
            slot.parameter.buffer, buffer.order = buffer, None
        self.carried.update(carried)
        (block,) = region.blocks
        body = self.block(block)
        body += self._moves(block.tensors[-1].buffer, carried)
        steps = int(head.attr) if head.op == "scalar" else head.buffer
        goes_on = region.goes_on and region.goes_on.parameter.buffer
        sums = None if region.sums is None else [slot.parameter.buffer for slot in region.sums]
        loop = Control(steps, [body], carried, goes_on, region.bound, region.location, sums)
        self.steps.append(loop._replace(is_shared=region.is_shared))
        return carried

    def _branch(self, tensor: Tensor) -> list[Buffer]:
        blocks = tensor.attr.blocks
        bodies = list(map(self.block, blocks))
        left = [block.tensors[-1].buffer for block in blocks]
        results: list[Buffer] = []
        for slot, *buffers in zip(tensor.attr.slots, *left, strict=True):
            # An array that one side passes on stays where it is.
            if slot.values[1].block is not blocks[1]:
                buffers.reverse()
            free = [buffer for buffer in buffers if buffer not in results]
            results.append(free[0] if free else Buffer(buffers[0].shape, buffers[0].dtype))
        for body, sources in zip(bodies, left, strict=True):
            body += self._moves(sources, results)
        self.steps.append(Control(tensor.args[0].buffer, bodies, results))
        return results

    def _moves(self, sources: Sequence[Buffer], targets: Sequence[Buffer]) -> list[Any]:
        """Return steps that leave in each target what its source held before any of them."""
        by_shape: dict[Shape, dict[Buffer, Buffer]] = defaultdict(dict)
        for source, target in zip(sources, targets, strict=True):
            if source is not target:
                by_shape[source.shape][target] = source
        steps: list[Any] = []
        for shape, moves in by_shape.items():
            if prod(shape) <= UNROLLED or not self.target.swaps_pointers:
                steps.append(_copies(shape, moves))
                continue
            while moves:
                target, source = moves.popitem()
                if source is not target:
                    steps.append(Swap(source, target))
                    self.swaps.append(steps[-1])
                    moves = {t: source if s is target else s for t, s in moves.items()}
        return steps

    def _in_place(self, tensor: Tensor) -> Buffer:
        base, value, *positions = tensor.args
        region, add = tensor.attr[:2]
        (buffer,) = self._owned([base], tensor)
        # With one position for all elements, no two of them are stored to the same place.
        ordered = not add and any(p.size > 1 and _source(p).size > 1 for p in positions)
        extents, indices = self.points(value.shape, not ordered)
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
                        Access(buffer, where, axes[0], axes),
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
        if operand.size <= SHORT * tensor.size or operand.size <= self.few:
            return self.stored(tensor, fresh=True)
        is_product = operand.op == "multiply" and all(
            arg.op == "view" and affine.ignored_axes(arg.attr, arg.shape) for arg in operand.args
        )
        extents, indices = self.points(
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


def _copies(shape: Shape, moves: dict[Buffer, Buffer]) -> Assignment:
    """Copy to each key from its value. An assignment reads all that it needs before it writes."""
    extents, indices = _points(shape, True, UNROLLED)
    body = Body(extents)
    statements = [
        Statement(
            "store", Access(target, i, len(i)), body.load(Access(source, i, len(i)), i, shape)
        )
        for target, source in moves.items()
        for i in indices
    ]
    return body.assignment(statements)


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


def _give_homes(swaps: Sequence[Swap], first_block: int) -> None:
    """Give each buffer that trades addresses a block, and the same layout as its partners."""
    partners: dict[Buffer, list[Buffer]] = {}
    for a, b in swaps:
        mine, theirs = partners.setdefault(a, [a]), partners.setdefault(b, [b])
        if mine is not theirs:
            mine += theirs
            partners |= dict.fromkeys(theirs, mine)
    for block, buffer in enumerate(partners, first_block):
        buffer.block, buffer.order = block, None
    for buffer, group in partners.items():
        homes = buffer.homes or {b.block: Buffer(b.shape, b.dtype) for b in group}
        for member in group:
            member.homes = homes


def write_out(
    root: Block, results: Sequence[Tensor], first_result: int, target: Target
) -> list[Any]:
    """Return the steps that compute the stored tensors, and give each of those its buffer.

    The results go into the plan's blocks from `first_result` on.
    """
    writer = _Writer(target)
    steps = writer.steps = writer.block(root)
    _give_homes(writer.swaps, first_result + len(results))
    for block, tensor in enumerate(results, first_result):
        is_fixed = tensor.buffer.homes is None
        buffer = tensor.buffer if is_fixed else writer.stored(tensor, fresh=False, in_c_order=True)
        buffer.block, buffer.is_loaded = block, True
    return steps
