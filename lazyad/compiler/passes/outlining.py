"""Turning nests into kernels and their calls. Nests that differ only in data share a kernel."""

import struct
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from lazyad.compiler.ir.buffers import SCRATCH, Access, Buffer
from lazyad.compiler.ir.expressions import Expression, Statement
from lazyad.compiler.ir.kernels import Instruction, Kernel, Place, Test
from lazyad.compiler.ir.steps import Control
from lazyad.compiler.ir.tensors import SHORT
from lazyad.compiler.passes.fusion import Nest
from lazyad.compiler.passes.tiling import Group, Step

# A kernel that is called with more extents than this is compiled once, for any extent.
_MOST_EXTENTS = 3
_FLOAT_BITS = {
    "d": (struct.Struct("d"), struct.Struct("q")),
    "f": (struct.Struct("f"), struct.Struct("i")),
}


class Call(NamedTuple):
    #: A position in the list of kernels.
    kernel: int
    #: For each pointer, a buffer and an offset in elements.
    addresses: list[tuple[Buffer, int]]
    constants: list[int]
    #: The extent of the kernel's open loop.
    extent: int = 0
    #: A rough running time.
    cycles: float = 0.0


class Scalars(NamedTuple):
    """A kernel with no loops, for a backend to print where it stands."""

    instructions: list[Instruction]
    addresses: list[tuple[Buffer, int]]
    constants: list[int]


def bits_of(dtype: str, value: Any) -> int:
    if dtype in _FLOAT_BITS:
        as_float, as_int = _FLOAT_BITS[dtype]
        return int(as_int.unpack(as_float.pack(value))[0])
    return (int(value) + (1 << 63)) % (1 << 64) - (1 << 63)


class _Describer:
    def __init__(self, nest: Nest, partials: dict[Buffer, Buffer]) -> None:
        self.rank, self.partials = len(nest.extents), partials
        self.instructions: list[tuple[Any, ...]] = []
        self.numbers: dict[Any, int] = {}
        self.visited: dict[int, int] = {}
        self.pointers: dict[tuple[Buffer, int, tuple[int, ...]], int] = {}
        self.constants: list[int] = []
        #: The constants that are offsets of a test, with that test's steps.
        self.offsets: dict[int, tuple[int, ...]] = {}
        #: What each buffer is known to hold, because this kernel has loaded or stored it.
        self.loaded: dict[Buffer, dict[Any, int]] = {}
        self.stored: dict[Buffer, dict[Access, int]] = {}
        for assignment in nest.assignments:
            values = [self.value(statement.value) for statement in assignment.statements]
            for statement, value in zip(assignment.statements, values, strict=True):
                self.statement(statement, value)

    def emit(self, *instruction: Any) -> int:
        self.instructions.append(instruction)
        return len(self.instructions) - 1

    def constant(self, dtype: str, bits: int, steps: tuple[int, ...] | None = None) -> int:
        number = self.numbers.get((dtype, bits, steps))
        if number is None:
            if steps is not None:
                self.offsets[len(self.constants)] = steps
            number = self.numbers[dtype, bits, steps] = self.emit(
                "constant", dtype, (), len(self.constants)
            )
            self.constants.append(bits)
        return number

    def value(self, expression: Expression) -> int:
        number = self.visited.get(id(expression))
        if number is None:
            number = self.visited[id(expression)] = self._new_value(*expression)
        return number

    def _new_value(self, op: str, dtype: str, *operands: Any) -> int:
        if op == "load":
            return self._load(dtype, *operands)
        if op == "constant":
            return self.constant(dtype, bits_of(dtype, operands[0]))
        detail = None
        if op == "inside":
            row, size, usually = operands
            detail = Test(row[1:], usually)
            args: tuple[int, ...] = self.constant("i", row[0], row[1:]), self.constant("i", size)
        else:
            args = tuple([self.value(operand) for operand in operands])
        if op == "accumulate":
            if args[0] == self.numbers.get((dtype, 0, None)):
                return args[1]
            op = "add"
        key = op, dtype, args, detail
        number = self.numbers.get(key)
        if number is None:
            number = self.numbers[key] = self.emit(*key)
        return number

    def _load(self, dtype: str, access: Access, mask: Any, positions: Any) -> int:
        if mask is None and (number := self.stored.get(access.buffer, {}).get(access)) is not None:
            return number
        args = tuple([self.value(part) for part in [mask] * bool(mask) + [p for _, p in positions]])
        key, loaded = (
            (access.index, args, *(axis for axis, _ in positions)),
            self.loaded.setdefault(access.buffer, {}),
        )
        if key not in loaded:
            loaded[key] = self.emit("load", dtype, args, self.place(access, positions))
        return loaded[key]

    def statement(self, statement: Statement, value: int) -> None:
        op, target, _, fold, positions, along = statement
        if target is None:
            self.emit(op, "?", (value,), None)
            return
        buffer = target.buffer
        if buffer.is_loaded:
            args = value, *(self.value(position) for _, position in positions)
            self.emit(op, buffer.dtype.char, args, self.place(target, positions, fold, along))
        self.loaded.pop(buffer, None)
        if op == "store" and not positions:
            self.stored.setdefault(buffer, {})[target] = value
        else:
            self.stored.pop(buffer, None)

    def place(
        self, access: Access, positions: Any, fold: str | None = None, along: int | None = None
    ) -> Any:
        buffer = self.partials.get(access.buffer, access.buffer)
        strides = buffer.strides[len(buffer.shape) - len(access.index) :]
        offset = displacement = 0
        steps = [0] * self.rank
        for row, stride, n in zip(access.index, strides, access.buffer.shape, strict=True):
            if any(row[1:]):
                offset += row[0] * stride
                steps = [total + step * stride for total, step in zip(steps, row[1:], strict=True)]
            elif n <= SHORT and row[0] < n:
                displacement += row[0] * stride
            else:
                offset += row[0] * stride
        pointer = self.pointers.setdefault((buffer, offset, tuple(steps)), len(self.pointers))
        return Place(
            pointer, displacement, tuple([strides[axis] for axis, _ in positions]), fold, along
        )


def _merged_loops(kernel: Kernel) -> tuple[Kernel, int]:
    """Make one loop of two that walk memory as one. Also return how much the open loop grew."""
    extents, open_loop, growth = list(kernel.extents), kernel.open_loop, 1
    if (
        len(extents) < 2
        or kernel.ordered
        or any(i.op in ("inside", "scan") for i in kernel.instructions)
    ):
        return kernel, growth
    columns = [[strides[loop] for strides in kernel.strides] for loop in range(len(extents))]
    for outer, inner in [
        (a, b) for a in range(len(extents)) for b in range(len(extents)) if a != b
    ]:
        chained = columns[outer] == [stride * extents[inner] for stride in columns[inner]]
        if chained and inner != open_loop and extents[outer] and extents[inner]:
            if outer == open_loop:
                open_loop, growth = inner, growth * extents[inner]
            extents[inner], extents[outer] = extents[inner] * extents[outer], 0
    kept = [loop for loop, n in enumerate(extents) if n]
    return kernel._replace(
        extents=tuple(extents[loop] for loop in kept),
        strides=tuple(tuple(strides[loop] for loop in kept) for strides in kernel.strides),
        open_loop=None if open_loop is None else kept.index(open_loop),
    ), growth


def _tile_step(buffer: Buffer, step: int) -> int:
    """Every tile starts at the top of a scratch buffer, but a diagonal still moves sideways."""
    return step - buffer.strides[buffer.tile_axis] if buffer.block == SCRATCH else step


def _scalars(nest: Nest) -> Scalars:
    found = _Describer(nest, {})
    instructions = list(map(Instruction._make, found.instructions))
    return Scalars(instructions, [pointer[:2] for pointer in found.pointers], found.constants)


class Catalogue:
    """The distinct kernels of a plan."""

    def __init__(self) -> None:
        self.kernels: list[Kernel] = []
        self.known: dict[Any, tuple[int, int]] = {}

    def _register(
        self, nest: Nest, found: _Describer, extents: Any, open_loop: int | None
    ) -> tuple[int, int]:
        first = nest.assignments[0]
        ordered = first.solitary and first.statements[0].op == "store"
        strides = tuple([steps for _, _, steps in found.pointers])
        key = extents, strides, tuple(found.instructions), ordered, open_loop
        entry = self.known.get(key)
        if entry is None:
            instructions = tuple(map(Instruction._make, found.instructions))
            kernel, growth = _merged_loops(
                Kernel(extents, strides, instructions, ordered, open_loop)
            )
            entry = self.known[key] = len(self.kernels), growth
            self.kernels.append(kernel)
        return entry

    def items(self, steps: Sequence[Step], *, inlines: bool, is_inside: bool = False) -> list[Any]:
        """Describe nests as calls, and groups as lists of tiles. Other steps keep their form.

        If the backend `inlines`, the nests of a region that have no loops become Scalars.
        """
        items: list[Any] = []
        for step in steps:
            if isinstance(step, Nest):
                is_inline = inlines and is_inside and not step.extents
                items.append(_scalars(step) if is_inline else self.call(step))
            elif isinstance(step, Group):
                items.append(self.tiles(step))
            elif isinstance(step, Control):
                bodies = [self.items(b, inlines=inlines, is_inside=True) for b in step.bodies]
                items.append(step._replace(bodies=bodies))
            else:
                items.append(step)
        return items

    def call(self, nest: Nest) -> Call:
        found = _Describer(nest, {})
        kernel, _ = self._register(nest, found, nest.extents, None)
        addresses = [pointer[:2] for pointer in found.pointers]
        return Call(kernel, addresses, found.constants, cycles=nest.cycles)

    def tiles(self, group: Group) -> list[list[Call]]:
        """Return the calls of each tile."""
        starts = range(0, group.extent, group.size)
        tiles: list[list[Call]] = [[] for _ in starts]
        partials = set(group.partials.values())
        for nest, loop in group.members:
            found = _Describer(nest, group.partials)
            extents = (*nest.extents[:loop], group.size, *nest.extents[loop + 1 :])
            kernel, growth = self._register(
                nest, found, extents, loop if group.extent % group.size else None
            )
            moves = [
                buffer.strides[0]
                if buffer in partials
                else _tile_step(buffer, steps[loop]) * group.size
                for buffer, _, steps in found.pointers
            ]
            for k, start in enumerate(starts):
                addresses = [
                    (p[0], p[1] + k * move) for p, move in zip(found.pointers, moves, strict=True)
                ]
                constants = list(found.constants)
                for position, steps in found.offsets.items():
                    constants[position] += steps[loop] * start
                tiles[k].append(
                    Call(
                        kernel,
                        addresses,
                        constants,
                        growth * min(group.size, group.extent - start),
                        nest.cycles / len(tiles),
                    )
                )
        return tiles

    def finished(self, calls: Iterable[Call], *, opens_loops: bool) -> list[Kernel]:
        """Return the kernels, with the constants that all their calls agree on written in."""
        families: dict[Kernel, list[int]] = {}
        for number, kernel in enumerate(self.kernels):
            if len(kernel.extents) == 1 and kernel.open_loop is None:
                families.setdefault(kernel._replace(extents=()), []).append(number)
        kernels = list(self.kernels)
        for family, numbers in families.items():
            if opens_loops and len(numbers) > _MOST_EXTENTS:
                typical = max(kernels[number].extents for number in numbers)
                for number in numbers:
                    kernels[number] = family._replace(extents=typical, open_loop=0)
        positions: dict[Kernel, int] = {}
        owners = [positions.setdefault(kernel, number) for number, kernel in enumerate(kernels)]
        agreed: dict[int, Sequence[int | None]] = {}
        for call in calls:
            known = agreed.setdefault(owners[call.kernel], call.constants)
            if known != call.constants:
                agreed[owners[call.kernel]] = [
                    a if a == b else None for a, b in zip(known, call.constants, strict=True)
                ]
        return [kernels[owner]._replace(constants=tuple(agreed[owner])) for owner in owners]
