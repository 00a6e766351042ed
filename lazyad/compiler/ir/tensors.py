"""The compiler's own form of a program: immutable tensors, each made once and simplified at once.

An op is one of the following, or else an elementwise function of arguments of the tensor's shape.

    input, constant   an array in memory        scalar, empty   one value, or none, everywhere
    view              an affine index           reshape         merges axes, so it needs memory
    reduce, scan      folds along axes          update          sets, or adds to, an affine region
    gather, scatter   index by other tensors    check           fails the replay where it is true
    library, python   call out of the plan      result          one output of such a call
    region            a loop or a branch        outcome         one output of a region
    parameter, yield  start and end a region's block (see regions.py)

A tensor belongs to a block. One that is the same at every step of a loop is put before that loop.
"""

from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager
from hashlib import blake2b
from itertools import pairwise
from math import frexp, isfinite, prod
from typing import Any

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.affine import Index
from lazyad.compiler.ir.ranges import Ranges
from lazyad.compiler.target import Target
from lazyad.graph.arrays import Shape

BOOL = np.dtype(bool)
INDEX = np.dtype(np.int64)
_COMMUTATIVE = frozenset({"add", "multiply"})
_FOLDED = _COMMUTATIVE | {"subtract", "divide", "negative"}
_LONGEST_SEARCH = 8
#: These cost nothing until they are read.
FREE = frozenset({"scalar", "empty", "view", "reshape"})
#: Axes up to this length are written out, not looped over.
SHORT = 4
#: In a loop, a tensor of up to so many elements is written out, and kept in registers.
UNROLLED = 16
_NEVER_MOVED = frozenset({"region", "outcome", "parameter", "yield"})
# Moved to where they would not have run, these could fail, or hang on bad data.
_NEVER_SPECULATED = frozenset({"check", "library", "python"})
_CHEAP_TO_SPECULATE = 64  # elements


class Block:
    """Tensors in an order in which they can be computed: a whole program's, or a region's."""

    def __init__(self, parent: "Block | None", *, is_loop: bool, is_sure: bool) -> None:
        #: `is_sure` if it runs at least once whenever its parent does.
        self.parent, self.is_loop, self.is_sure = parent, is_loop, is_sure
        #: How many blocks, and how many loops, it lies in.
        self.level: int = parent.level + 1 if parent else 0
        self.loops: int = parent.loops + is_loop if parent else 0
        #: The most times that it can run.
        self.runs: int = parent.runs if parent else 1
        self.tensors: list[Tensor] = []
        #: What must run although no output needs it.
        self.effects: list[Tensor] = []
        #: Tensors are still being added, so its own may be used.
        self.is_open = True

    def move_into(self, parent: "Block") -> None:
        self.parent, self.level, self.loops = parent, parent.level + 1, parent.loops + self.is_loop
        for tensor in self.tensors:
            for inner in tensor.attr.blocks if tensor.op == "region" else ():
                inner.move_into(self)


class Tensor:
    __slots__ = (
        *("op", "args", "attr", "shape", "dtype", "size", "position", "block"),
        *("uses", "last_use", "repeated", "demand", "stored", "in_place", "cost", "depth"),
        *("reads", "expires", "donated", "buffer"),
    )

    op: str
    args: tuple["Tensor", ...]
    attr: Any
    shape: Shape
    dtype: np.dtype[Any]
    size: int
    position: int
    block: Block
    # The rest is filled in by placement.py, and `buffer` by assignments.py.
    uses: int
    last_use: int
    repeated: bool
    demand: int
    stored: bool
    in_place: bool
    cost: int
    depth: int
    reads: frozenset["Tensor"]
    #: The position of the first write to something that it would have to be computed from.
    expires: float
    #: The arguments whose buffers it may overwrite.
    donated: Sequence["Tensor"]
    buffer: Any

    def is_filled_with(self, value: float) -> bool:
        return self.op == "scalar" and self.attr == value


def identity_of(fold: str, dtype: np.dtype[Any], op: str = "reduce") -> Any:
    """Return the value that a reduction, or a scan, starts from."""
    if (fold, op, dtype.kind) == ("add", "scan", "f"):
        return dtype.type(-0.0)  # which leaves the first term as it is
    if fold in ("add", "multiply"):
        return dtype.type(fold == "multiply")
    if dtype.kind == "b":
        return dtype.type(fold == "minimum")
    low, high = (
        (-np.inf, np.inf) if dtype.kind == "f" else (np.iinfo(dtype).min, np.iinfo(dtype).max)
    )
    return dtype.type(low if fold == "maximum" else high)


class Program:
    """Makes tensors, in an order in which they can be computed."""

    def __init__(self, target: Target) -> None:
        self.target, self.ranges = target, Ranges()
        #: The innermost open block.
        self.block = Block(None, is_loop=False, is_sure=True)
        self.known: dict[Hashable, Tensor] = {}
        self._count = self._floor = 0

    def enter(self, *, is_loop: bool, is_sure: bool) -> Block:
        self.block = Block(self.block, is_loop=is_loop, is_sure=is_sure)
        return self.block

    def leave(self) -> None:
        assert self.block.parent
        self.block.is_open, self.block = False, self.block.parent

    @contextmanager
    def appending_to(self, block: Block) -> Iterator[None]:
        """Add tensors to a finished block. None goes outside it, or is shared with earlier ones."""
        outside = self.block, self.known, self._floor
        self.block, self.known, self._floor = block, {}, block.level
        yield
        self.block, self.known, self._floor = outside

    def adopt(self, block: Block) -> None:
        """Make the tensors of a closed block, which has no effects, run unconditionally."""
        for tensor in block.tensors:
            tensor.block = self.block
        self.block.tensors += block.tensors

    def keep(self, tensor: Tensor) -> None:
        """Let a tensor be computed even if no output needs it."""
        tensor.block.effects.append(tensor)

    def new(self, op: str, args: tuple[Tensor, ...], attr: Any, shape: Shape, dtype: Any) -> Tensor:
        tensor = Tensor()
        tensor.op, tensor.args, tensor.attr = op, args, attr
        tensor.shape, tensor.dtype, tensor.size = shape, dtype, prod(shape)
        tensor.position = self._count = self._count + 1
        tensor.uses = tensor.last_use = tensor.demand = 0
        tensor.repeated = tensor.stored = tensor.in_place = False
        tensor.buffer = None
        tensor.block = self._home(tensor) if self.block.parent else self.block
        tensor.block.tensors.append(tensor)
        return tensor

    def _home(self, tensor: Tensor) -> Block:
        """Return the block outside as many loops as the tensor does not depend on."""
        home = block = self.block
        # A user's function may have effects of its own, such as counting its calls.
        if tensor.op in _NEVER_MOVED or (tensor.op == "python" and not tensor.attr.is_pure):
            return home
        level = max([self._floor, *(arg.block.level for arg in tensor.args)])
        is_free = tensor.op in FREE or tensor.op == "constant"
        is_cheap = max(t.size for t in (tensor, *tensor.args)) <= _CHEAP_TO_SPECULATE
        is_conditional = False
        while block.parent and block.level > level:
            if tensor.op in _NEVER_SPECULATED and not block.is_sure:
                break
            is_conditional |= not block.is_loop
            is_worth_it = is_cheap or not is_conditional or not block.parent.loops
            if is_free or (block.is_loop and is_worth_it):
                home = block.parent
            block = block.parent
        return home

    def shared(
        self,
        op: str,
        args: tuple[Tensor, ...],
        attr: Any,
        shape: Shape,
        dtype: Any,
        key: Any = None,
    ) -> Tensor:
        """Like `new`, but return the earlier tensor if it is the same."""
        key = op, args, attr if key is None else key, shape, dtype
        tensor = self.known.get(key)
        if tensor is None or not tensor.block.is_open:
            tensor = self.known[key] = self.new(op, args, attr, shape, dtype)
        return tensor

    def empty(self, shape: Shape, dtype: Any, innermost: int | None = None) -> Tensor:
        return self.shared("empty", (), innermost, shape, dtype)

    def unfilled(self, shape: Shape, dtype: Any) -> Tensor:
        """Return an empty tensor that stays in the open block, with all that is written to it."""
        tensor = self.new("parameter", (), None, shape, dtype)
        tensor.op = "empty"
        return tensor

    def scalar(self, value: Any, dtype: Any, shape: Shape = ()) -> Tensor:
        value = dtype.type(value)
        return self.shared("scalar", (), value, shape, dtype, key=value if value else str(value))

    def constant(self, array: Any) -> Tensor:
        array = np.asarray(array)
        if not array.size:
            return self.empty(array.shape, array.dtype)
        if 0 in array.strides and array.ndim:
            core = array[tuple(slice(None if stride else 1) for stride in array.strides)]
            if core.size < array.size:
                return self.broadcast(self.constant(core), array.shape)
        array = np.asarray(array, order="C")
        raw = array.reshape(-1).view(np.uint8).reshape(array.size, -1)
        if array.dtype.kind != "c" and (raw[-1] == raw[0]).all() and (raw == raw[0]).all():
            return self.scalar(array.flat[0], array.dtype, array.shape)
        digest = blake2b(raw.data).digest()
        return self.shared("constant", (), array, array.shape, array.dtype, key=digest)

    def view(self, base: Tensor, index: Index, shape: Shape) -> Tensor:
        if base.op == "view":
            base, index = base.args[0], affine.compose(base.attr, index, len(shape))
        if base.op == "empty" or 0 in shape:
            return self.empty(shape, base.dtype)
        if base.op == "scalar":
            return self.scalar(base.attr, base.dtype, shape)
        if shape == base.shape and index == affine.identity(shape):
            return base
        if base.op == "constant" and not any(any(row[1:]) for row in index):
            return self.scalar(base.attr[tuple(row[0] for row in index)], base.dtype, shape)
        if base.op == "gather" and prod(shape) < base.size and self.sees_through(base):
            (source, *positions), (regular, axes) = base.args, base.attr
            args = source, *(self.view(position, index, shape) for position in positions)
            attr = affine.compose(regular, index, len(shape)), axes
            return self.shared("gather", args, attr, shape, base.dtype)
        if base.op == "reduce" and _is_diagonal(index):
            return self._part_of_reduction(base, index, shape)
        return self.shared("view", (base,), index, shape, base.dtype)

    def sees_through(self, gather: Tensor) -> bool:
        """Tell whether part of a row, as in `a[i][j]`, is best read from the array itself.

        A loop further in than the row may overwrite that array, which would then need a copy.
        """
        source, *positions = gather.args
        is_near = gather.block.loops == self.block.loops or source.op in ("input", "constant")
        return is_near and all(is_uniform(position) for position in positions)

    def _part_of_reduction(self, base: Tensor, index: Index, shape: Shape) -> Tensor:
        """Reduce only what the view shows: the trace of a product needs no product."""
        (operand,), (fold, axes) = base.args, base.attr
        wider = shape + tuple(operand.shape[axis] for axis in axes)
        kept = iter(row + (0,) * len(axes) for row in index)
        rows = [
            affine.moving(len(shape) + axes.index(axis), wider) if axis in axes else next(kept)
            for axis in range(len(operand.shape))
        ]
        part = self.view(operand, tuple(rows), wider)
        return self.reduce(fold, part, range(len(shape), len(wider)))

    def spread(self, base: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
        """View `base` as `shape`, whose `axes` are its own; it is repeated along the others."""
        rows = [
            affine.moving(axis, shape) if n > 1 else affine.fixed(0, len(shape))
            for axis, n in zip(axes, base.shape, strict=True)
        ]
        return self.view(base, tuple(rows), shape)

    def broadcast(self, base: Tensor, shape: Shape) -> Tensor:
        if base.shape == shape:
            return base
        if base.op == "scalar":
            return self.scalar(base.attr, base.dtype, shape)
        return self.spread(base, range(len(shape) - len(base.shape), len(shape)), shape)

    def transpose(self, base: Tensor, axes: Sequence[int]) -> Tensor:
        shape = tuple(base.shape[axis] for axis in axes)
        return self.spread(base, [list(axes).index(axis) for axis in range(len(axes))], shape)

    def reshape(self, base: Tensor, shape: Shape) -> Tensor:
        base = unreshaped(base)
        if base.op in ("scalar", "empty") or not base.size:
            return self.view(base, (), shape)
        if all(len(merged) == 1 for merged, _ in affine.reshape_groups(base.shape, shape)):
            return self.view(base, affine.reshape_index(base.shape, shape), shape)
        return self.shared("reshape", (self.dense(base),), None, shape, base.dtype)

    def dense(self, tensor: Tensor) -> Tensor:
        """Return a tensor that can be given a buffer of its own, in C order."""
        if tensor.op in ("view", "reshape") or (tensor.op == "input" and not tensor.attr.is_dense):
            return self.copy(tensor)
        return tensor

    def copy(self, tensor: Tensor, purpose: str | None = None) -> Tensor:
        return self.shared("copy", (tensor,), purpose, tensor.shape, tensor.dtype)

    def cast(self, tensor: Tensor, dtype: Any) -> Tensor:
        if tensor.dtype == dtype:
            return tensor
        if tensor.op == "scalar":
            return self.scalar(tensor.attr.astype(dtype), dtype, tensor.shape)
        return self.map("cast", dtype, tensor)

    def map(self, op: str, dtype: Any, *args: Tensor) -> Tensor:
        """Apply an elementwise function to tensors of one shape."""
        shape = args[0].shape
        if 0 in shape:
            return self.empty(shape, dtype)
        if len(args) > 1 and (simpler := self._simplified(op, dtype, args)) is not None:
            return simpler
        if args[0].op == args[-1].op == "scalar" and op in _FOLDED:
            return self.scalar(getattr(np, op)(*(arg.attr for arg in args)), dtype, shape)
        if op == "negative" and args[0].op == "negative":
            return args[0].args[0]
        if shape and (still := _broadcast_axes(args)):
            # Compute it once, and repeat the result.
            small = tuple(1 if axis in still else n for axis, n in enumerate(shape))
            cores = [self.view(arg, affine.identity(small), small) for arg in args]
            return self.broadcast(self.map(op, dtype, *cores), shape)
        if op in ("add", "subtract") and args[1].op == "negative":
            return self.map("subtract" if op == "add" else "add", dtype, args[0], args[1].args[0])
        if op in _COMMUTATIVE and args[0].position > args[1].position:
            args = args[::-1]
        return self.shared(op, args, None, shape, dtype)

    def _simplified(self, op: str, dtype: Any, args: Sequence[Tensor]) -> Tensor | None:
        """Apply the identities that hold for NaN and inf too."""
        a, b = args[0], args[1]
        if op == "where" and b is args[2]:
            return b
        if a.op != "scalar" and b.op != "scalar":
            return None
        if op == "where":
            return args[1 if a.attr else 2] if a.op == "scalar" else None
        if op in ("times", "over"):
            if a.is_filled_with(0):
                return a
            if a.op == "scalar" or (isfinite(b.attr) and (op == "times" or b.attr)):
                return self.map("multiply" if op == "times" else "divide", dtype, a, b)
        elif op == "multiply" and (a.is_filled_with(1) or b.is_filled_with(1)):
            return b if a.is_filled_with(1) else a
        elif op == "divide" and b.op == "scalar":
            mantissa, exponent = frexp(b.attr)
            if abs(mantissa) == 0.5 and abs(exponent) < 100:
                return self.map("multiply", dtype, a, self.scalar(1 / b.attr, dtype, b.shape))
        return None

    def reduce(self, fold: str, operand: Tensor, axes: Sequence[int]) -> Tensor:
        shape = tuple(n for axis, n in enumerate(operand.shape) if axis not in axes)
        if 0 in shape:
            return self.empty(shape, operand.dtype)
        if not operand.size:
            return self.scalar(identity_of(fold, operand.dtype), operand.dtype, shape)
        if not shape and operand.op == "reshape":
            operand = operand.args[0]
            axes = range(len(operand.shape))
        dtype, terms = operand.dtype, operand.size // prod(shape)
        zero = self.scalar(0, dtype, shape)
        if fold == "add" and operand.op == "negative":
            return self.map("subtract", dtype, zero, self.reduce(fold, operand.args[0], axes))
        if terms == 1:
            total = self.reshape(operand, shape)
        else:
            total = self.shared("reduce", (operand,), (fold, tuple(sorted(axes))), shape, dtype)
        # NumPy's sums start from 0.0, so none is -0.0. One that is written out would not.
        is_written_out = terms <= SHORT or operand.size <= UNROLLED
        is_signed = fold == "add" and dtype.kind == "f"
        return self.map("add", dtype, total, zero) if is_written_out and is_signed else total

    def update(self, base: Tensor, index: Index, value: Tensor, *, add: bool = False) -> Tensor:
        """Overwrite, or add to, the distinct elements that `index` maps `value`'s axes to."""
        if not value.size:
            return base
        if value.shape == base.shape and index == affine.identity(base.shape):
            fresh = not add or base.is_filled_with(0)
            return value if fresh else self.map("add", base.dtype, base, value)
        pieces = _pieces_on_zeros(base, index, value) if add else None
        if pieces and sum(piece.size for _, piece in pieces) == base.size:
            return self.assembled(pieces, base.shape, base.dtype)
        return self.shared("update", (base, value), (index, add), base.shape, base.dtype)

    def assembled(self, pieces: Sequence[tuple[Index, Tensor]], shape: Shape, dtype: Any) -> Tensor:
        """Make a tensor of pieces that tile it. The largest goes first, for thin ones to join."""
        result = self.empty(shape, dtype)
        for index, piece in sorted(pieces, key=lambda pair: -pair[1].size):
            result = self.update(result, index, piece)
        return result

    def stacked(self, parts: Sequence[Tensor], axis: int) -> Tensor:
        """Do what np.stack does. Views that step evenly through one array stay one view."""
        item, pieces, start = parts[0].shape, [], 0
        moves = [_move(a, b) for a, b in pairwise(parts)] if len(parts) > _LONGEST_SEARCH else []
        while start < len(parts):
            part, stop = parts[start], start + 1
            while stop <= len(moves) and moves[start] and moves[stop - 1] == moves[start]:
                stop += 1
            shape = (*item[:axis], stop - start, *item[axis:])
            rows = list(affine.identity(shape if stop > start + 1 else item))
            if stop > start + 1:
                pairs = zip(part.attr, moves[start], strict=True)
                index = tuple((*row[: axis + 1], move, *row[axis + 1 :]) for row, move in pairs)
                part, rows[axis] = (
                    self.view(part.args[0], index, shape),
                    affine.moving(axis, shape, start),
                )
            else:
                rows.insert(axis, affine.fixed(start, len(item)))
            pieces.append((tuple(rows), part))
            start = stop
        return self.assembled(pieces, (*item[:axis], len(parts), *item[axis:]), parts[0].dtype)

    def check(self, failed: Tensor) -> None:
        if failed.size and not failed.is_filled_with(0):
            self.keep(self.shared("check", (failed,), None, (), BOOL))


def is_uniform(tensor: Tensor) -> bool:
    """Tell whether a tensor repeats one element."""
    is_still = tensor.op == "view" and not any(any(row[1:]) for row in tensor.attr)
    return is_still or tensor.size == 1 or tensor.op == "scalar"


def unreshaped(tensor: Tensor) -> Tensor:
    """Return the tensor that has the same elements in the same order, if this one reshapes it."""
    while tensor.op in ("view", "reshape") and tensor.size == (base := tensor.args[0]).size:
        if tensor.op == "view" and tensor.attr != affine.reshape_index(base.shape, tensor.shape):
            break
        tensor = base
    return tensor


def _move(a: Tensor, b: Tensor) -> tuple[int, ...]:
    """Return how far one view lies from another like it, or nothing if they are not alike."""
    if a.op != "view" or b.op != "view" or a.args != b.args:
        return ()
    pairs = list(zip(a.attr, b.attr, strict=True))
    is_parallel = all(row[1:] == other[1:] for row, other in pairs)
    return tuple(other[0] - row[0] for row, other in pairs) if is_parallel else ()


def _is_diagonal(index: Index) -> bool:
    return any(sum(map(bool, steps)) > 1 for steps in list(zip(*index, strict=True))[1:])


def _broadcast_axes(args: Sequence[Tensor]) -> frozenset[int]:
    """Return the axes along which no argument varies."""
    for arg in args:
        if arg.op != "view" and arg.op != "scalar":
            return frozenset()
    shape = args[0].shape
    return affine.ignored_axes(sum((a.attr for a in args if a.op == "view"), ()), shape)


def _pieces_on_zeros(
    base: Tensor, index: Index, value: Tensor
) -> list[tuple[Index, Tensor]] | None:
    """List a few additions to zeros if none overlaps another: slices' gradients often tile."""
    pieces = [(index, value)]
    while base.op == "update" and base.attr[1] and len(pieces) < _LONGEST_SEARCH:
        region, piece = base.attr[0], base.args[1]
        if not all(affine.are_disjoint(region, piece.shape, r, p.shape) for r, p in pieces):
            return None
        pieces.append((region, piece))
        base = base.args[0]
    return pieces[::-1] if base.is_filled_with(0) else None
