"""A kernel as an LLVM function `i32 (ptr blocks, ptr words)`, which returns 1 if a check fails.

A call's words are its pointers, then the open loop's extent, then the constants that vary. A
pointer's word holds a block's number in its low bits, and above them an offset in bytes.
"""

import struct
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import product
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.cpu import vectors
from lazyad.compiler.cpu.arithmetic import cast, elementwise
from lazyad.compiler.cpu.ir import TYPES, Function, Value, bits_of, is_float, literal, vector
from lazyad.compiler.cpu.machine import WIDE_VECTORS
from lazyad.compiler.cpu.maths import transcendental
from lazyad.compiler.cpu.schedule import MEMORY_OPS, kept_loops, loops_of, schedule
from lazyad.compiler.cpu.vectors import SCALAR, WIDEST_GROUP, Lanes
from lazyad.compiler.kernels import TRANSCENDENTAL, Instruction, Kernel
from lazyad.compiler.tensors import identity_of

BLOCK_BITS = 20
# A float32 sum with more terms per lane than this runs in double, to match NumPy's pairwise sums.
_LONGEST_SINGLE_SUM = 128
_WORTH_INLINING = 48
_ZERO = literal(0, "i64")


class _Copy(NamedTuple):
    """One copy of the body along one loop."""

    shift: int
    lanes: Lanes


#: A copy for each loop that has been entered.
Point = dict[int, _Copy]


def word(f: Function, position: int) -> Value:
    return f.pure(f"load i64, {f.offset(Value('%words', 'ptr'), 'i64', position)}", "i64")


def pointer_at(f: Function, position: int) -> Value:
    packed = word(f, position)
    block = f.offset(Value("%blocks", "ptr"), "ptr", f.binary("and", packed, (1 << BLOCK_BITS) - 1))
    return f.offset(f.pure(f"load ptr, {block}", "ptr"), "i8", f.binary("ashr", packed, BLOCK_BITS))


def print_kernel(kernel: Kernel, name: str, declarations: set[str]) -> str:
    printer = _Printer(kernel, Function(declarations))
    return printer.f.text(f"i32 @{name}(ptr noalias %blocks, ptr noalias %words) {WIDE_VECTORS}")


class _Printer:
    def __init__(self, kernel: Kernel, f: Function) -> None:
        self.kernel, self.f, self.code = kernel, f, kernel.instructions
        self.order, self.vector, self.width, self.unrolling = schedule(kernel)
        self.varies = loops_of(kernel)
        self.counters: dict[int, Value] = {}
        self.copies: dict[int, list[_Copy]] = {}
        self.values: dict[Any, Value] = {}
        #: The running folds, by instruction and by the copies of the loops that they keep.
        self.totals: dict[Any, list[Value]] = {}
        self.varying = [k for k, bits in enumerate(kernel.constants) if bits is None]
        self.groups = self._interleaved_stores()
        if self.order:  # outside a loop, a pointer is better fetched just before its use
            for position in range(len(kernel.strides)):
                pointer_at(f, position)
        self.failed = f.variable("i1")
        f.set(self.failed, literal(0, "i1"))
        for instruction in self.code:
            if instruction.op == "reduce" and not self._is_complete(instruction):
                self._clear(
                    instruction, sorted(kept_loops(kernel, instruction), key=self.order.index)
                )
        self._level(0)
        f.lines.append(f"ret {f.convert('zext', f.get(self.failed), 'i32')}")

    # Loops

    def _depth(self, loops: Iterable[int]) -> int:
        """Return how many loops must have been entered to know all of these."""
        return max((self.order.index(loop) + 1 for loop in loops), default=0)

    def _points(self, loops: Iterable[int]) -> list[Point]:
        loops = sorted(loops, key=lambda loop: (loop == self.vector, loop))
        return [
            dict(zip(loops, copies, strict=True))
            for copies in product(*(self.copies[k] for k in loops))
        ]

    def _trips(self, loop: int, unrolling: int) -> Iterator[None]:
        """Enter a loop's main part and then its remainder, yielding in each body."""
        f, extent = self.f, self.kernel.extents[loop]
        width = self.width if loop == self.vector else 0
        unit = max(width, 1)
        step, full = (
            unit * unrolling,
            [_Copy(k * unit, Lanes(width, width)) for k in range(unrolling)],
        )

        def body(counter: Value, copies: list[_Copy]) -> Iterator[None]:
            self.counters[loop], self.copies[loop], outside = counter, copies, dict(self.values)
            yield
            self.values = outside

        if loop == self.kernel.open_loop:
            stop = word(f, len(self.kernel.strides))
            whole = f.binary("sub", stop, f.binary("urem", stop, step))
            with f.loop(_ZERO, whole, step) as counter:
                yield from body(counter, full)
            if step > 1:
                with f.loop(whole, stop, unit) as counter:
                    left = f.convert("trunc", f.binary("sub", stop, counter), "i32")
                    mask = (
                        f.binary("icmp slt", vector(range(width), "i32"), left) if width else None
                    )
                    yield from body(counter, [_Copy(0, Lanes(width, width, mask))])
            return
        done = extent - extent % step
        if done > step:
            with f.loop(_ZERO, literal(done, "i64"), step) as counter:
                yield from body(counter, full)
        elif done:
            yield from body(_ZERO, full)
        if done < extent:
            rest = [
                _Copy(k, Lanes(width, min(width, extent - done - k)))
                for k in range(0, extent - done, unit)
            ]
            yield from body(literal(done, "i64"), rest)

    def _level(self, depth: int) -> None:
        folds = [
            k
            for k, i in enumerate(self.code)
            if i.op in ("reduce", "scan") and self._depth(self._kept(i)) == depth
        ]
        for k in folds:
            self._start_totals(k)
        if depth == len(self.order):
            for point in self._points(self.order):
                self._body(point)
        else:
            for k, loops in enumerate(self.varies):
                # Hoist, unless the values would crowd out a block's registers for nothing.
                if (
                    self.code[k].op not in ("store", "reduce", "scan", "check")
                    and self._depth(loops) == depth
                ):
                    for point in self._points(loops):
                        self._run(k, point)
            for _ in self._trips(self.order[depth], self.unrolling[self.order[depth]]):
                self._level(depth + 1)
        for k in folds:
            if self.code[k].op == "reduce":
                self._finish_totals(k)

    def _body(self, point: Point) -> None:
        f, lanes = self.f, self._lanes(point)
        tests = [k for k, instruction in enumerate(self.code) if instruction.op == "inside"]
        if not (
            tests
            and lanes.is_full
            and lanes.width
            and self.kernel.extents[self.vector] >= 5 * lanes.width
        ):  # type: ignore[index]
            for k in range(len(self.code)):
                self._run(k, point)
            return
        # Away from the edges every test has its usual result, and the body needs no masks.
        unusual = literal(0, "i1")
        for k in sorted(tests, key=lambda k: self._depth(self.varies[k])):
            self._run(k, point)
            unusual = f.binary(
                "or", unusual, f.binary("xor", self._value(k, point), self.code[k].detail.usually)
            )
        outside = self.values
        for is_edge in f.either(f.any(unusual)):
            self.values = dict(outside)
            for k in () if is_edge else self._on_tests(tests):
                self.values.pop(self._key(k, point), None)
            for k in () if is_edge else tests:
                self.values[self._key(k, point)] = literal(self.code[k].detail.usually, "i1")
            for k in range(len(self.code)):
                self._run(k, point)
        self.values = outside

    def _on_tests(self, tests: list[int]) -> set[int]:
        """Return the tests and the masks that are made of them."""
        found = set(tests)
        for k, instruction in enumerate(self.code):
            if instruction.op == "bitwise_and" and found.issuperset(instruction.args):
                found.add(k)
        return found

    # Values

    def _key(self, k: int, point: Point) -> Any:
        return k, *[point[loop].shift for loop in self.varies[k]]

    def _value(self, k: int, point: Point) -> Value:
        return self.values[self._key(k, point)]

    def _lanes(self, point: Point) -> Lanes:
        return point[self.vector].lanes if self.vector in point else SCALAR

    def _run(self, k: int, point: Point) -> None:
        f, (op, dtype, args, detail) = self.f, self.code[k]
        if op in ("reduce", "scan"):
            return self._accumulate(k, point)
        if op == "store":
            return self._store(k, point)
        if op != "check" and self._key(k, point) in self.values:
            return None
        operands = [self._value(arg, point) for arg in args]
        if op == "check":
            failed, lanes = operands[0], self._lanes(point)
            failed = failed if lanes.is_full else f.binary("and", lanes.as_mask(f), failed)
            return f.set(self.failed, f.binary("or", f.get(self.failed), f.any(failed)))
        if op == "load":
            value = self._load(k, point)
        elif op == "constant":
            value = self._constant(detail, dtype)
        elif op == "inside":
            position = f.binary(
                "add", operands[0], f.convert("trunc", self._distance(detail.steps, point), "i32")
            )
            if self.vector is not None and detail.steps[self.vector]:
                position = f.binary(
                    "add",
                    position,
                    vector([lane * detail.steps[self.vector] for lane in range(self.width)], "i32"),
                )
            value = f.binary("icmp ult", position, operands[1])
        elif op == "cast":
            value = cast(f, operands[0], self.code[args[0]].dtype, dtype)
        elif op in TRANSCENDENTAL:
            lanes = self._lanes(point) if self.vector in self.varies[k] else SCALAR
            if not lanes.is_full:
                # Whatever is in the unused lanes could send the whole vector down a slow path.
                operands = [f.select(lanes.as_mask(f), x, literal(1, x.element)) for x in operands]
            is_hot = prod(self.kernel.extents[loop] for loop in self.varies[k]) >= _WORTH_INLINING
            is_main = lanes.is_full or self.kernel.extents[self.vector] < 2 * self.width
            value = transcendental(f, op, operands, is_hot=is_hot and is_main)
        else:
            value = elementwise(f, op, self.code[args[-1]].dtype, operands)
        self.values[self._key(k, point)] = value
        return None

    def _constant(self, position: int, dtype: str) -> Value:
        element, bits = TYPES[dtype], self.kernel.constants[position]
        integer = f"i{bits_of(element)}"
        if bits is not None:
            value = (
                struct.unpack(dtype, struct.pack("q" if dtype == "d" else "i", bits))[0]
                if is_float(element)
                else bits
            )
            return literal(value, element)
        first = len(self.kernel.strides) + (self.kernel.open_loop is not None)
        value = word(self.f, first + self.varying.index(position))
        value = value if integer == "i64" else self.f.convert("trunc", value, integer)
        return self.f.convert("bitcast", value, element) if is_float(element) else value

    # Memory

    def _distance(self, steps: tuple[int, ...], point: Point) -> Value:
        f, total = self.f, _ZERO
        for loop in self.order:
            if steps[loop]:
                total = f.binary(
                    "add nsw", total, f.binary("mul nsw", self.counters[loop], steps[loop])
                )
        return f.binary(
            "add nsw", total, sum(step * point[k].shift for k, step in enumerate(steps) if step)
        )

    def _address(self, instruction: Instruction, point: Point) -> tuple[Value, int, Value | None]:
        """Return the first lane's address, the lanes' stride, and their computed offsets."""
        f, place, element = self.f, instruction.detail, _in_memory(instruction.dtype)
        strides = self.kernel.strides[place.pointer]
        pointer, offsets = (
            f.offset(pointer_at(f, place.pointer), element, self._distance(strides, point)),
            None,
        )
        positions = instruction.args[len(instruction.args) - len(place.position_strides) :]
        for position, stride in zip(positions, place.position_strides, strict=True):
            offset = f.binary("mul", self._value(position, point), stride)
            if offset.lanes:
                offsets = offset if offsets is None else f.binary("add", offsets, offset)
            else:
                pointer = f.offset(pointer, element, offset)
        return (
            f.offset(pointer, element, place.displacement),
            0 if self.vector is None else strides[self.vector],
            offsets,
        )

    def _neighbours(self, instruction: Instruction) -> list[int]:
        """List the instructions that do the same through the same pointer, within a lane's stride."""
        stride = (
            0
            if self.vector is None
            else self.kernel.strides[instruction.detail.pointer][self.vector]
        )
        if (
            not 1 < stride <= WIDEST_GROUP
            or instruction.detail.position_strides
            or not 0 <= instruction.detail.displacement < stride
        ):
            return []
        return [
            k
            for k, (op, _, args, place) in enumerate(self.code)
            if op == instruction.op
            and place.pointer == instruction.detail.pointer
            and len(args) == len(instruction.args)
            and 0 <= place.displacement < stride
        ]

    def _interleaved_stores(self) -> dict[int, list[int]]:
        """Find the stores that between them fill their lanes' groups, and whose pointer nothing loads from."""
        groups = {}
        for k, instruction in enumerate(self.code):
            if instruction.op == "store" and (members := self._neighbours(instruction)):
                pointer = instruction.detail.pointer
                members.sort(key=lambda member: self.code[member].detail.displacement)
                filled = [self.code[member].detail.displacement for member in members]
                users = sum(i.op in MEMORY_OPS and i.detail.pointer == pointer for i in self.code)
                if filled == list(
                    range(self.kernel.strides[pointer][self.vector])
                ) and users == len(members):  # type: ignore[index]
                    groups[k] = members
        return groups

    def _load(self, k: int, point: Point) -> Value:
        f, instruction = self.f, self.code[k]
        place, element = instruction.detail, _in_memory(instruction.dtype)
        lanes = self._lanes(point) if self.vector in self.varies[k] else SCALAR
        if len(instruction.args) > len(place.position_strides):
            lanes = lanes.within(f, self._value(instruction.args[0], point))
        pointer, stride, offsets = self._address(instruction, point)
        members = self._neighbours(instruction) if lanes.mask is None else []
        is_written = any(
            i.op == "store" and i.detail.pointer == place.pointer for i in self.code[:k] if members
        )
        if members and not is_written and (stride <= 4 or 2 * len(members) >= stride):
            key = "group", place.pointer, self._key(k, point)[1:]
            if key not in self.values:
                span = 1 + max(self.code[member].detail.displacement for member in members)
                start = f.offset(pointer, element, -place.displacement)
                self.values[key] = vectors.load_group(f, start, element, stride, span, lanes)
            value = f.shuffle(
                self.values[key], range(place.displacement, stride * lanes.width, stride)
            )
        else:
            value = vectors.load(f, pointer, element, stride, offsets, lanes)
        return f.binary("icmp ne", value, 0) if instruction.dtype == "?" else value

    def _stored_form(self, value: Value) -> Value:
        return self.f.convert("zext", value, "i8") if value.element == "i1" else value

    def _put(self, instruction: Instruction, point: Point, value: Value, *, fold: bool) -> None:
        pointer, stride, offsets = self._address(instruction, point)
        dtype = "B" if instruction.dtype == "?" else instruction.dtype
        combine = partial(self._fold, instruction.detail.fold, dtype) if fold else None
        vectors.store(
            self.f, pointer, self._stored_form(value), stride, offsets, self._lanes(point), combine
        )

    def _store(self, k: int, point: Point) -> None:
        instruction, lanes = self.code[k], self._lanes(point)
        if k not in self.groups or lanes.mask is not None:
            self._put(
                instruction,
                point,
                self._value(instruction.args[0], point),
                fold=bool(instruction.detail.fold),
            )
        elif k == max(members := self.groups[k]):
            values = [self._stored_form(self._value(self.code[m].args[0], point)) for m in members]
            vectors.store_group(
                self.f, self._address(self.code[members[0]], point)[0], values, lanes
            )

    # Folds

    def _kept(self, instruction: Instruction) -> frozenset[int]:
        return kept_loops(self.kernel, instruction) - {instruction.detail.along}

    def _is_complete(self, instruction: Instruction) -> bool:
        """Tell whether the whole fold happens inside the loops that are kept."""
        kept = self._kept(instruction)
        return self._depth(kept) == len(kept)

    def _fold(self, name: str, dtype: str, a: Value, b: Value) -> Value:
        return elementwise(self.f, name, dtype, [a, b])

    def _identity(self, instruction: Instruction, dtype: str) -> Value:
        return literal(identity_of(instruction.detail.fold, np.dtype(dtype)).item(), TYPES[dtype])

    def _clear(self, instruction: Instruction, loops: list[int], depth: int = 0) -> None:
        if depth < len(loops):
            for _ in self._trips(loops[depth], 1):
                self._clear(instruction, loops, depth + 1)
            return
        for point in self._points(loops):
            self._put(
                instruction, point, self._identity(instruction, instruction.dtype), fold=False
            )

    def _total_dtype(self, instruction: Instruction) -> str:
        if instruction.op == "scan" or (instruction.dtype, instruction.detail.fold) != ("f", "add"):
            return instruction.dtype
        inner = self.order[self._depth(self._kept(instruction)) :]
        terms = prod(
            self.kernel.extents[k] // self.unrolling[k] // (self.width if k == self.vector else 1)
            or 1
            for k in inner
        )
        # A product that keeps a block of results is as accurate as BLAS, and needs its registers.
        is_product = (
            prod(self.unrolling[k] for k in self._kept(instruction) if k != self.vector) > 1
        )
        return "d" if terms > _LONGEST_SINGLE_SUM and not is_product else "f"

    def _totals_key(self, k: int, point: Point) -> Any:
        return k, *[point[loop].shift for loop in sorted(self._kept(self.code[k]))]

    def _start_totals(self, k: int) -> None:
        instruction = self.code[k]
        kept, dtype = self._kept(instruction), self._total_dtype(instruction)
        # Each copy along a folded vector loop has a total of its own, so that none waits for another.
        count = 1 if self.vector in kept or self.vector is None else self.unrolling[self.vector]
        for point in self._points(kept):
            slots = self.totals[self._totals_key(k, point)] = [
                self.f.variable(TYPES[dtype], self.width) for _ in range(count)
            ]
            for slot in slots:
                self.f.set(slot, self._identity(instruction, dtype))

    def _accumulate(self, k: int, point: Point) -> None:
        f, instruction, lanes = self.f, self.code[k], self._lanes(point)
        slots, dtype = self.totals[self._totals_key(k, point)], self._total_dtype(instruction)
        slot = (
            slots[point[self.vector].shift // self.width % len(slots)]
            if self.vector is not None
            else slots[0]
        )
        before, term = f.get(slot), self.code[instruction.args[0]]
        if (instruction.op, instruction.detail.fold, term.op, term.dtype) == (
            "reduce",
            "add",
            "multiply",
            dtype,
        ) and dtype in "fd":
            after = f.intrinsic("fmuladd", *(self._value(arg, point) for arg in term.args), before)
        else:
            value = cast(f, self._value(instruction.args[0], point), instruction.dtype, dtype)
            after = self._fold(instruction.detail.fold, dtype, before, value)
        if not lanes.is_full and self.vector not in self._kept(instruction):
            after = f.select(lanes.as_mask(f), after, before)
        f.set(slot, after)
        if instruction.op == "scan":
            self._put(instruction, point, after, fold=False)

    def _finish_totals(self, k: int) -> None:
        f, instruction = self.f, self.code[k]
        kept, dtype = self._kept(instruction), self._total_dtype(instruction)
        fold = partial(self._fold, instruction.detail.fold, dtype)
        for point in self._points(kept):
            total, *others = map(f.get, self.totals[self._totals_key(k, point)])
            for other in others:
                total = fold(total, other)
            while total.lanes and self.vector not in kept:
                half = total.lanes // 2
                halves = [
                    f.shuffle(total, range(s, s + half)) if half > 1 else f.lane(total, s)
                    for s in (0, half)
                ]
                total = fold(*halves)
            self._put(
                instruction,
                point,
                cast(f, total, dtype, instruction.dtype),
                fold=not self._is_complete(instruction),
            )


def _in_memory(dtype: str) -> str:
    return "i8" if dtype == "?" else TYPES[dtype]
