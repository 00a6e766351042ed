"""Reductions and scans, whose running totals stay in registers across the loops that they fold."""

from functools import reduce
from math import prod

import numpy as np

from lazyad.compiler.cpu.accesses import Accesses
from lazyad.compiler.cpu.arithmetic import cast, elementwise
from lazyad.compiler.cpu.ir import TYPES, Value, literal
from lazyad.compiler.cpu.loops import Point
from lazyad.compiler.cpu.schedule import kept_loops
from lazyad.compiler.ir.kernels import LONGEST_SINGLE_SUM
from lazyad.compiler.ir.tensors import identity_of


class Fold:
    """One reduce or scan instruction."""

    def __init__(self, k: int, accesses: Accesses) -> None:
        self.accesses, self.loops, self.f = accesses, accesses.loops, accesses.f
        self.instruction = instruction = self.loops.code[k]
        self.kept = sorted(
            kept_loops(self.loops.kernel, instruction) - {instruction.detail.along},
            key=self.loops.order.index,
        )
        #: How many loops are outside the totals' lives.
        self.depth = self.loops.depth(self.kept)
        #: A folded loop is among those, so that the totals have to be merged in memory.
        self.is_partial = self.depth > len(self.kept)
        self.dtype = "d" if self._needs_double() else instruction.dtype
        self.totals: dict[tuple[int, ...], list[Value]] = {}

    def _needs_double(self) -> bool:
        loops, (op, dtype, _, place) = self.loops, self.instruction
        if (op, dtype, place.fold) != ("reduce", "f", "add"):
            return False
        inner = loops.order[self.depth :]
        terms = prod(loops.kernel.extents[k] / loops.unrolling[k] for k in inner)
        terms /= loops.width if loops.vector in inner else 1
        # A product that keeps a block of results is as accurate as BLAS, and needs its registers.
        is_product = any(loops.unrolling[k] > 1 for k in self.kept if k != loops.vector)
        return terms > LONGEST_SINGLE_SUM and not is_product

    def _identity(self, dtype: str) -> Value:
        value = identity_of(self.instruction.detail.fold, np.dtype(dtype), self.instruction.op)
        return literal(value.item(), TYPES[dtype])

    def _folded(self, a: Value, b: Value) -> Value:
        return elementwise(self.f, self.instruction.detail.fold, self.dtype, [a, b])

    def _key(self, point: Point) -> tuple[int, ...]:
        return tuple(point[loop].shift for loop in self.kept)

    def clear(self, depth: int = 0) -> None:
        """Fill the result with the fold's identity."""
        if depth < len(self.kept):
            for _ in self.loops.trips(self.kept[depth], 1):
                self.clear(depth + 1)
            return
        identity = self._identity(self.instruction.dtype)
        for point in self.loops.points(self.kept):
            self.accesses.put(self.instruction, point, identity, fold=False)

    def start(self) -> None:
        f, loops = self.f, self.loops
        # Each copy along a folded vector loop has its own total, so that none waits for another.
        count = 1 if loops.vector in self.kept else loops.across_lanes(loops.unrolling) or 1
        for point in loops.points(self.kept):
            slots = [f.variable(TYPES[self.dtype], loops.width) for _ in range(count)]
            self.totals[self._key(point)] = slots
            for slot in slots:
                f.set(slot, self._identity(self.dtype))

    def add(self, point: Point) -> None:
        f, loops, (op, dtype, (term,), place) = self.f, self.loops, self.instruction
        slots, lanes = self.totals[self._key(point)], loops.lanes(point)
        copy = 0 if loops.vector is None else point[loops.vector].shift // loops.width
        slot = slots[copy % len(slots)]
        before = f.get(slot)
        is_float_sum = op == "reduce" and place.fold == "add" and dtype in "fd"
        if is_float_sum and loops.code[term].op == "multiply" and dtype == self.dtype:
            factors = [loops.value(factor, point) for factor in loops.code[term].args]
            after = f.intrinsic("fmuladd", *factors, before)
        else:
            after = self._folded(before, cast(f, loops.value(term, point), dtype, self.dtype))
        if not lanes.is_full and loops.vector not in self.kept:
            after = f.select(lanes.as_mask(f), after, before)
        f.set(slot, after)
        if op == "scan":
            self.accesses.put(self.instruction, point, after, fold=False)

    def finish(self) -> None:
        f = self.f
        for point in self.loops.points(self.kept) if self.instruction.op == "reduce" else ():
            total = reduce(self._folded, map(f.get, self.totals[self._key(point)]))
            while total.lanes and self.loops.vector not in self.kept:
                total = self._folded(*f.halves(total))
            result = cast(f, total, self.dtype, self.instruction.dtype)
            self.accesses.put(self.instruction, point, result, fold=self.is_partial)
