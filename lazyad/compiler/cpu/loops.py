"""A kernel's loops as they are being printed, and the values that are in reach inside them."""

from collections.abc import Iterable, Iterator
from itertools import product
from typing import Any, NamedTuple

from lazyad.compiler.cpu.convention import word
from lazyad.compiler.cpu.ir import Function, Value, literal, vector
from lazyad.compiler.cpu.schedule import loops_of, schedule
from lazyad.compiler.cpu.vectors import SCALAR, Lanes
from lazyad.compiler.ir.kernels import Kernel

_ZERO = literal(0, "i64")


class Copy(NamedTuple):
    """One copy of the body along one loop."""

    shift: int
    lanes: Lanes


#: A copy for each loop that has been entered.
Point = dict[int, Copy]


class Loops:
    def __init__(self, kernel: Kernel, f: Function) -> None:
        self.kernel, self.f, self.code = kernel, f, kernel.instructions
        self.order, self.vector, self.width, self.unrolling = schedule(kernel)
        self.varies = loops_of(kernel)
        self.values: dict[Any, Value] = {}
        self._counters: dict[int, Value] = {}
        self._copies: dict[int, list[Copy]] = {}

    def depth(self, loops: Iterable[int]) -> int:
        """Return how many loops must have been entered to know all of these."""
        return max((self.order.index(loop) + 1 for loop in loops), default=0)

    def points(self, loops: Iterable[int]) -> list[Point]:
        loops = sorted(loops, key=lambda loop: (loop == self.vector, loop))
        return [
            dict(zip(loops, copies)) for copies in product(*map(self._copies.__getitem__, loops))
        ]

    def across_lanes(self, per_loop: tuple[int, ...]) -> int:
        """Return the vectorised loop's entry, or 0 if there is no such loop."""
        return 0 if self.vector is None else per_loop[self.vector]

    def lanes(self, point: Point) -> Lanes:
        return point[self.vector].lanes if self.vector in point else SCALAR

    def lanes_of(self, k: int, point: Point) -> Lanes:
        """Return an instruction's lanes. It is a scalar unless it varies across them."""
        return self.lanes(point) if self.vector in self.varies[k] else SCALAR

    def key(self, k: int, point: Point) -> Any:
        """Copies that differ only in loops which an instruction ignores share its value."""
        return k, *[point[loop].shift for loop in self.varies[k]]

    def value(self, k: int, point: Point) -> Value:
        return self.values[self.key(k, point)]

    def distance(self, steps: tuple[int, ...], point: Point) -> Value:
        f, total = self.f, _ZERO
        for loop in self.order:
            if steps[loop]:
                moved = f.binary("mul nsw", self._counters[loop], steps[loop])
                total = f.binary("add nsw", total, moved)
        return f.binary("add nsw", total, sum(s * point[k].shift for k, s in enumerate(steps) if s))

    def trips(self, loop: int, unrolling: int) -> Iterator[None]:
        """Enter a loop's main part and then its remainder, yielding in each body."""
        for counter, copies in self._parts(loop, unrolling):
            self._counters[loop], self._copies[loop], outside = counter, copies, dict(self.values)
            yield
            self.values = outside

    def _parts(self, loop: int, unrolling: int) -> Iterator[tuple[Value, list[Copy]]]:
        f, extent = self.f, self.kernel.extents[loop]
        width = self.width if loop == self.vector else 0
        unit = max(width, 1)
        step = unit * unrolling

        def copies(count: int) -> list[Copy]:
            return [Copy(k, Lanes(width, min(width, count - k))) for k in range(0, count, unit)]

        if loop != self.kernel.open_loop:
            done = extent - extent % step
            if done > step:
                with f.loop(_ZERO, literal(done, "i64"), step) as counter:
                    yield counter, copies(step)
            elif done:
                yield _ZERO, copies(step)
            if done < extent:
                yield literal(done, "i64"), copies(extent - done)
            return
        stop = word(f, len(self.kernel.strides))
        whole = f.binary("sub", stop, f.binary("urem", stop, step))
        with f.loop(_ZERO, whole, step) as counter:
            yield counter, copies(step)
        if step > 1:
            with f.loop(whole, stop, unit) as counter:
                left = f.convert("trunc", f.binary("sub", stop, counter), "i32")
                mask = f.binary("icmp slt", vector(range(width), "i32"), left) if width else None
                yield counter, [Copy(0, Lanes(width, width, mask))]
