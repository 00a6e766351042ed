"""Where a region's function finds the elements of its buffers.

A small buffer that the function writes at fixed places only lives in variables, which LLVM keeps in
registers. Its memory is brought up to date around each step that runs outside the function, and
when the function returns. Everything else is read and written in memory.
"""

from collections.abc import Iterable, Iterator, Sequence
from itertools import product
from math import prod
from typing import Any

from lazyad.compiler.cpu.ir import TYPES, Function, Value, literal_of_bits
from lazyad.compiler.cpu.templates import Parameters
from lazyad.compiler.ir.buffers import ARENA, SCRATCH, Buffer
from lazyad.compiler.ir.kernels import Instruction, Place
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap, flattened
from lazyad.compiler.ir.tensors import UNROLLED
from lazyad.compiler.passes.memory import size_class
from lazyad.compiler.passes.outlining import Call, Scalars, bits_of

_SCALING = ("multiply", "remainder", "floor_divide")


def touched(items: Iterable[Any]) -> list[Buffer]:
    """Return the buffers that some items may read or write."""
    buffers: list[Buffer] = []
    for item in flattened(items):
        if isinstance(item, Call | Scalars):
            buffers += [buffer for buffer, _ in item.addresses]
        elif isinstance(item, ForeignCall | Control):
            buffers += item.operands + item.results
    return list(dict.fromkeys(buffers))


def is_opaque(item: Any) -> bool:
    """Tell whether an item runs outside the function of the region that it is in."""
    return item.is_shared if isinstance(item, Control) else not isinstance(item, Scalars | Swap)


def inline_items(items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        if not is_opaque(item):
            yield item
            for body in item.bodies if isinstance(item, Control) else ():
                yield from inline_items(body)


def _accesses(items: Iterable[Any]) -> Iterator[tuple[Buffer, Instruction]]:
    for item in inline_items(items):
        for instruction in item.instructions if isinstance(item, Scalars) else ():
            if instruction.op in ("load", "store"):
                yield item.addresses[instruction.detail.pointer][0], instruction


def written_by(items: Iterable[Any]) -> set[Buffer]:
    """Return the buffers that the scalar code among some items writes."""
    return {buffer for buffer, instruction in _accesses(items) if instruction.op == "store"}


def element_of(buffer: Buffer) -> str:
    return "i8" if buffer.dtype.char == "?" else TYPES[buffer.dtype.char]


def offsets_in(buffer: Buffer) -> Iterator[int]:
    for index in product(*map(range, buffer.shape)):
        yield sum(k * step for k, step in zip(index, buffer.strides, strict=True))


def _tag(name: object) -> str:
    """Return LLVM's promise that accesses with different tags never touch the same memory."""
    kind = f'!{{!"{name}", !{{!"lazyad"}}, i64 0}}'
    return f", !tbaa !{{{kind}, {kind}, i64 0}}"


class Cells:
    def __init__(self, f: Function, items: Sequence[Any]) -> None:
        self.f, self.parameters = f, Parameters(f)
        self._starts: dict[Buffer, Value] = {}
        self._kinds: dict[Any, int] = {}
        written = written_by(items)
        indexed = {b for b, instruction in _accesses(items) if instruction.detail.position_strides}
        swapped = {b for item in flattened(items) if isinstance(item, Swap) for b in item}
        self._movable = {size_class(b.nbytes) for b, _ in _accesses(items) if b.homes}
        self.registers = {b for b in written - indexed if prod(b.shape) <= UNROLLED}
        self._changing = written | swapped | set(touched(filter(is_opaque, flattened(items))))
        self._variables: dict[tuple[Buffer, int], Value] = {}

    def _slot(self, block: int) -> Value:
        return self.f.offset(Value("%blocks", "ptr"), "ptr", self.parameters.new(block))

    def _block(self, block: int) -> Value:
        return self.f.effect(f"load ptr, {self._slot(block)}{_tag('blocks')}", "ptr")

    def start(self, buffer: Buffer) -> Value:
        f = self.f
        if buffer.homes:
            return self._block(buffer.block)
        if buffer not in self._starts:
            with f.at_entry():
                offset = self.parameters.new(buffer.offset)
                self._starts[buffer] = f.offset(self._block(buffer.block), "i8", offset)
        return self._starts[buffer]

    def constants(self, scalars: Scalars) -> dict[int, Value]:
        """Return the constants of some scalar code, by their instructions' positions."""
        code = scalars.instructions
        # The printers choose their code by an integer factor or divisor, so it is no parameter.
        factors = {k for i in code if i.op in _SCALING and i.dtype not in "fd" for k in i.args}
        return {
            k: (literal_of_bits if k in factors else self.parameters.new)(
                scalars.constants[at], dtype
            )
            for k, (op, dtype, _, at) in enumerate(code)
            if op == "constant"
        }

    def locate(self, scalars: Scalars, place: Place) -> tuple[Buffer, Any]:
        """Return a place's buffer and offset: an int, or a Value if positions are to be added."""
        buffer, start = scalars.addresses[place.pointer]
        offset = start + place.displacement
        return buffer, self.parameters.new(offset) if place.position_strides else offset

    def swap(self, a: Buffer, b: Buffer) -> None:
        for buffer, start in zip((b, a), [self.start(a), self.start(b)], strict=True):
            self.f.lines.append(f"store {start}, {self._slot(buffer.block)}{_tag('blocks')}")

    def settle(self, homes: dict[int, Buffer]) -> None:
        """Point blocks at their homes."""
        for block, home in homes.items():
            self.f.lines.append(f"store {self.start(home)}, {self._slot(block)}{_tag('blocks')}")

    def tag(self, buffer: Buffer) -> str:
        # Only buffers of one size class take turns in the arena's memory, or trade addresses.
        size, is_planned = size_class(buffer.nbytes), buffer.block in (ARENA, SCRATCH)
        is_movable = buffer.homes or (is_planned and size in self._movable)
        kind = size if is_movable else (buffer.block, buffer.offset)
        return _tag(self._kinds.setdefault(kind, len(self._kinds)))

    def _cell(self, buffer: Buffer, offset: int | Value) -> tuple[Value, str]:
        if isinstance(offset, int) and buffer not in self.registers:
            offset = self.parameters.new(offset)
        return self.f.offset(self.start(buffer), element_of(buffer), offset), element_of(buffer)

    def _read(self, buffer: Buffer, offset: int | Value) -> Value:
        cell, element = self._cell(buffer, offset)
        value = self.f.effect(f"load {element}, {cell}{self.tag(buffer)}", element)
        return self.f.binary("icmp ne", value, 0) if buffer.dtype.char == "?" else value

    def _write(self, buffer: Buffer, offset: int | Value, value: Value) -> None:
        value = self.f.convert("zext", value, "i8") if value.element == "i1" else value
        self.f.lines.append(f"store {value}, {self._cell(buffer, offset)[0]}{self.tag(buffer)}")

    def _variable(self, buffer: Buffer, offset: int) -> Value:
        if (buffer, offset) not in self._variables:
            variable = self._variables[buffer, offset] = self.f.variable(TYPES[buffer.dtype.char])
            with self.f.at_entry():
                self.f.set(variable, self._read(buffer, offset))
        return self._variables[buffer, offset]

    def load(self, buffer: Buffer, offset: int | Value = 0) -> Value:
        if isinstance(offset, Value):
            return self._read(buffer, offset)
        if buffer.data is not None:
            dtype = buffer.dtype.char
            return self.parameters.new(bits_of(dtype, buffer.data.flat[offset]), dtype)
        if buffer in self.registers or buffer not in self._changing:
            return self.f.get(self._variable(buffer, offset))
        return self._read(buffer, offset)

    def store(self, buffer: Buffer, offset: int | Value, value: Value) -> None:
        if buffer in self.registers and isinstance(offset, int):
            self.f.set(self._variable(buffer, offset), value)
        else:
            self._write(buffer, offset, value)

    def _in_registers(self, buffers: Iterable[Buffer]) -> Iterable[tuple[Buffer, int]]:
        return [(b, offset) for b in buffers if b in self.registers for offset in offsets_in(b)]

    def spill(self, buffers: Iterable[Buffer]) -> None:
        for buffer, offset in self._in_registers(buffers):
            self._write(buffer, offset, self.load(buffer, offset))

    def reload(self, buffers: Iterable[Buffer]) -> None:
        for buffer, offset in self._in_registers(buffers):
            self.store(buffer, offset, self._read(buffer, offset))
