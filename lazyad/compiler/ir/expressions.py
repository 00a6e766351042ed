"""Tensors written out as expressions and statements, at the points of a box of loops.

An expression is a tuple `(op, dtype letter, *arguments)`, with these special forms:

    ("constant", dtype, value)
    ("inside", "?", affine, size, whether it holds in the middle of the loops)
    ("load", dtype, access, mask or None, ((axis, position), ...))
"""

from collections.abc import Sequence
from functools import lru_cache, reduce
from itertools import product
from typing import Any, NamedTuple

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.affine import Index
from lazyad.compiler.ir.buffers import Access
from lazyad.compiler.ir.kernels import COSTS
from lazyad.compiler.ir.tensors import Tensor
from lazyad.graph.arrays import Shape

Expression = tuple[Any, ...]


_TRUE, _FALSE = ("constant", "?", True), ("constant", "?", False)


class Statement(NamedTuple):
    """`op` is store, reduce, scan or check, as in a kernel's Instruction."""

    op: str
    target: Access | None
    value: Expression
    fold: str | None = None
    positions: tuple[tuple[int, Expression], ...] = ()
    along: int | None = None


class Assignment(NamedTuple):
    """The statements of one tensor, which are independent of each other."""

    extents: Shape
    statements: list[Statement]
    #: Each access with whether it is masked.
    reads: list[tuple[Access, bool]]
    #: The ops that it computes, which tell its cost and where to cut a long nest.
    ops: list[str]
    #: It needs a loop order of its own.
    solitary: bool

    @property
    def cost(self) -> int:
        return sum(COSTS.get(op, 1) for op in self.ops) + len(self.reads) + len(self.statements)


@lru_cache(maxsize=4096)
def _inside(index: Index, shape: Shape, extents: Shape) -> Expression:
    """Return the test that an index is within a shape."""
    tests = []
    for row, size in zip(index, shape, strict=True):
        low, high = affine.bounds(row, extents)
        if high < 0 or low >= size:
            return _FALSE
        if low < 0 or high >= size:
            tests.append(("inside", "?", row, size, 0 <= (low + high) // 2 < size))
    return reduce(lambda a, b: ("bitwise_and", "?", a, b), tests) if tests else _TRUE


class Body:
    """Writes out expressions at the points of one box of loops."""

    def __init__(self, extents: Shape) -> None:
        self.extents = extents
        self.reads: list[tuple[Access, bool]] = []
        self.ops: list[str] = []
        self.known: dict[tuple[Tensor, Index], Expression] = {}
        #: The index may be out of bounds, in a value that is then discarded.
        self.may_stray = False

    def element(self, tensor: Tensor, index: Index) -> Expression:
        if tensor.op == "view" and tensor.buffer is None:
            tensor, index = tensor.args[0], affine.compose(tensor.attr, index, len(self.extents))
        found = self.known.get((tensor, index))
        if found is None:
            if tensor.buffer is None:
                found = self.compute(tensor, index)
            else:
                found = self.load(Access(tensor.buffer, index, len(index)), index, tensor.shape)
            self.known[tensor, index] = found
        return found

    def load(self, access: Access, index: Index, shape: Shape, positions: Any = ()) -> Expression:
        buffer = access.buffer
        mask = _inside(index, shape, self.extents) if self.may_stray else _TRUE
        if mask is _FALSE:
            return "constant", buffer.dtype.char, 0
        self.reads.append((access, mask is not _TRUE))
        return "load", buffer.dtype.char, access, None if mask is _TRUE else mask, positions

    def compute(self, tensor: Tensor, index: Index) -> Expression:
        op, dtype, args, rank = tensor.op, tensor.dtype.char, tensor.args, len(self.extents)
        if op in ("scalar", "empty"):
            return "constant", dtype, tensor.attr if op == "scalar" else 0
        if op == "copy":
            return self.element(args[0], index)
        if op == "view":
            return self.element(args[0], affine.compose(tensor.attr, index, rank))
        if op == "update":
            return self._updated(tensor, index)
        if op == "reshape":
            groups = affine.reshape_groups(args[0].shape, tensor.shape)
            exact = min(merged[0] for merged, _ in groups if len(merged) > 1)
            flat = affine.compose(affine.reshape_index(args[0].shape, tensor.shape), index, rank)
            return self.load(Access(args[0].buffer, flat, exact), index, tensor.shape)
        if op == "gather":
            regular, axes = tensor.attr
            rows = affine.compose(regular, index, rank)
            if args[0].buffer is None:  # a flattened array, indexed beyond the end of its last axis
                whole = args[0].args[0]
                axes = (len(whole.shape) - 1,)
                access = Access(whole.buffer, (affine.fixed(0, rank),) * axes[0] + rows, 0)
            else:
                access = Access(args[0].buffer, rows, axes[0], axes)
            positions = tuple(zip(axes, [self.element(p, index) for p in args[1:]], strict=True))
            return self.load(access, index, tensor.shape, positions)
        if op == "reduce":
            fold, axes = tensor.attr
            kept = iter(index)
            choices = [
                [affine.fixed(k, rank) for k in range(n)] if axis in axes else [next(kept)]
                for axis, n in enumerate(args[0].shape)
            ]
            return self.folded(fold, args[0], list(product(*choices)))
        self.ops.append(op)
        return op, dtype, *[self.element(arg, index) for arg in args]

    def folded(self, fold: str, operand: Tensor, indices: Sequence[Index]) -> Expression:
        total = self.element(operand, indices[0])
        for index in indices[1:]:
            self.ops.append(fold)
            total = fold, operand.dtype.char, total, self.element(operand, index)
        return total

    def _updated(self, tensor: Tensor, index: Index) -> Expression:
        (base, value), (region, add), dtype = tensor.args, tensor.attr, tensor.dtype.char
        shifted = tuple(
            (row[0] - start[0], *row[1:]) for row, start in zip(index, region, strict=True)
        )
        inner = [affine.fixed(0, len(self.extents))] * len(value.shape)
        sizes = [1] * len(region)
        for axis, start in enumerate(region):
            if 1 in start[1:]:
                own = start.index(1, 1) - 1
                inner[own], sizes[axis] = shifted[axis], value.shape[own]
        inside = _inside(shifted, tuple(sizes), self.extents)
        if inside is _FALSE:
            return self.element(base, index)
        self.may_stray |= inside is not _TRUE
        new = self.element(value, tuple(inner))
        if add and not base.is_filled_with(0):
            new = "add", dtype, self.element(base, index), new
        self.ops.append("where")
        return new if inside is _TRUE else ("where", dtype, inside, new, self.element(base, index))

    def assignment(self, statements: list[Statement], solitary: bool = False) -> Assignment:
        return Assignment(
            self.extents, statements, self.reads, self.ops, solitary and bool(self.extents)
        )
