"""Merging assignments with the same loops, so that values pass between them in registers."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from math import prod
from typing import Any
from zlib import crc32

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.buffers import Access, Buffer
from lazyad.compiler.ir.expressions import Assignment, Statement
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap, flattened
from lazyad.graph.arrays import Shape

# LLVM's time grows faster than a body's length, so long bodies are cut into kernels.
_LONGEST_LOOP_BODY = 1200
_LONGEST_SCALAR_BODY = 400
_MOST_ACCESSES = 96
_BYTES_PER_CYCLE = 32
_CONTEXT = 4


class Nest:
    """Assignments that run in one loop nest."""

    def __init__(self, extents: Shape, assignments: Sequence[Assignment] = ()) -> None:
        self.extents = extents
        self.assignments = list(assignments)
        #: By buffer: each access so far, with its statement if it is a write.
        self.touched: dict[Buffer, list[tuple[Access, Statement | None]]] = {}
        #: The reads that go to memory; `settle` finds them.
        self.loads: list[Access] = []

    def accepts(self, assignment: Assignment, mixes_reductions: bool) -> bool:
        """Tell whether running it point by point with the others gives the same result."""
        if (
            assignment.extents != self.extents
            or assignment.solitary
            or self.assignments[0].solitary
        ):
            return False
        if not self.extents:
            return True
        if (
            not mixes_reductions
            and len(set(map(_folded_loops, (assignment, *self.assignments))) - {None}) > 1
        ):
            return False
        for access, write in _accesses(assignment):
            earlier = self.touched.get(access.buffer, ())
            if len(earlier) > _MOST_ACCESSES:
                return False
            for other, other_write in earlier:
                if (write or other_write) and self._conflict(access, write, other, other_write):
                    return False
        return True

    def _conflict(
        self, a: Access, a_write: Statement | None, b: Access, b_write: Statement | None
    ) -> bool:
        writes = [write for write in (a_write, b_write) if write]
        if len(writes) == 2 and all(write.positions and write.fold for write in writes):
            return False
        exact = min(a.exact, b.exact)
        if a == b and exact == len(a.index) and all(write.op == "store" for write in writes):
            return False
        return not affine.are_disjoint(a.index[:exact], self.extents, b.index[:exact], self.extents)

    def add(self, assignment: Assignment) -> None:
        self.assignments.append(assignment)
        if self.extents:
            for access, write in _accesses(assignment):
                self.touched.setdefault(access.buffer, []).append((access, write))

    def settle(self) -> None:
        """Mark the buffers that are read from memory, and not just handed on in a register."""
        at_hand: dict[Buffer, set[Access]] = {}
        for assignment in self.assignments:
            for access, masked in assignment.reads:
                if masked or access not in at_hand.get(access.buffer, ()):
                    access.buffer.is_loaded = True
                    self.loads.append(access)
            for op, target, _, _, positions, _ in assignment.statements:
                if target is None:
                    continue
                if op == "store" and not positions:
                    at_hand.setdefault(target.buffer, set()).add(target)
                else:
                    target.buffer.is_loaded = True
                    at_hand.pop(target.buffer, None)

    @cached_property
    def stores(self) -> list[Statement]:
        """The statements that reach memory. Every nest must have been settled."""
        statements = (s for assignment in self.assignments for s in assignment.statements)
        return [s for s in statements if s.target is not None and s.target.buffer.is_loaded]

    @cached_property
    def cycles(self) -> float:
        """A rough running time."""
        if not self.extents:
            return 0.0
        dtype = self.assignments[0].statements[0].value[1]
        is_product = (
            self.assignments[0].solitary and self.assignments[0].statements[0].op == "reduce"
        )
        per_vector = (
            0.5 if is_product else sum(assignment.cost for assignment in self.assignments) / 2
        )
        reads, writes = (
            {a.buffer for a in self.loads},
            [s.target.buffer for s in self.stores if s.target],
        )
        traffic = sum(
            min(prod(b.shape), prod(self.extents)) * b.dtype.itemsize
            for b in (*reads, *set(writes))
        )
        return max(
            prod(self.extents) * per_vector / (16 if dtype == "f" else 8),
            traffic / _BYTES_PER_CYCLE,
        )


def _accesses(assignment: Assignment) -> Iterator[tuple[Access, Statement | None]]:
    for access, _ in assignment.reads:
        yield access, None
    for statement in assignment.statements:
        if statement.target is not None:
            yield statement.target, statement


def _folded_loops(assignment: Assignment) -> frozenset[int] | None:
    op, target, *_ = assignment.statements[0]
    return (
        affine.ignored_axes(target.index, assignment.extents) if target and op == "reduce" else None
    )


def fuse(steps: Sequence[Any], *, mixes_reductions: bool) -> list[Any]:
    """Put each assignment into an earlier nest if one will have it.

    Unless it `mixes_reductions`, all those of one nest fold the same loops.
    """
    fused = _fused(steps, mixes_reductions)
    for step in flattened(fused):
        if isinstance(step, Nest):
            step.settle()
        else:
            for buffer in step if isinstance(step, Swap) else step.operands + step.results:
                buffer.is_loaded = True
    return fused


def _fused(steps: Sequence[Any], mixes_reductions: bool, *, is_inside: bool = False) -> list[Any]:
    fused: list[Any] = []
    last_write: dict[Buffer, int] = {}
    last_access: dict[Buffer, int] = {}
    latest: dict[Shape, int] = {}
    floor = -1  # nothing moves across control flow
    for step in steps:
        if isinstance(step, Control | Swap):
            for body in step.bodies if isinstance(step, Control) else ():
                body[:] = _fused(body, mixes_reductions, is_inside=True)
            floor = len(fused)
            fused.append(step)
            continue
        if isinstance(step, ForeignCall):
            reads, writes, position = step.operands, step.results, len(fused)
            fused.append(step)
        else:
            reads = [access.buffer for access, _ in step.reads]
            writes = [s.target.buffer for s in step.statements if s.target is not None]
            earliest = max(
                floor,
                -1,
                *[last_write.get(b, -1) for b in reads],
                *[last_access.get(b, -1) for b in writes],
            )
            # Its producer's nest saves a store and a load; the latest one may still share loads.
            choices = (earliest, latest.get(step.extents, -1))
            for position in choices if step.extents else choices[1:]:
                nest = fused[position] if position >= max(earliest, 0) else None
                if isinstance(nest, Nest) and nest.accepts(step, mixes_reductions):
                    break
            else:
                nest, position = Nest(step.extents), len(fused)
                fused.append(nest)
                if not step.solitary:
                    latest[step.extents] = position
            nest.add(step)
        for buffer in writes:
            last_write[buffer] = last_access[buffer] = position
        for buffer in reads:
            if last_access.get(buffer, -1) < position:
                last_access[buffer] = position
    # The scalars of a region are all printed into its one function, however they are cut.
    is_cut = [isinstance(step, Nest) and bool(step.extents or not is_inside) for step in fused]
    return [piece for step, cut in zip(fused, is_cut) for piece in (_cut(step) if cut else [step])]


def _cut(nest: Nest) -> list[Nest]:
    """Cut a long nest at places chosen by their content, so that repeats give equal kernels."""
    parts = nest.assignments
    limit = _LONGEST_LOOP_BODY if nest.extents else _LONGEST_SCALAR_BODY
    costs = [part.cost for part in parts]
    if sum(costs) <= limit:
        return [nest]
    spelled = [f"{len(part.reads)}{' '.join(part.ops)}".encode() for part in parts]
    marks = [crc32(b";".join(spelled[k : k + _CONTEXT])) for k in range(len(parts))]
    pieces, start = [], 0
    while start < len(parts):
        stop, total, best = start, 0, None
        while stop < len(parts) and total < limit:
            total, stop = total + costs[stop], stop + 1
            if (
                stop < len(parts)
                and 3 * total >= limit
                and (best is None or marks[stop] <= marks[best])
            ):
                best = stop
        stop = stop if stop == len(parts) or best is None else best
        pieces.append(Nest(nest.extents, parts[start:stop]))
        start = stop
    return pieces
