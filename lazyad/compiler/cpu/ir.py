"""Writing LLVM IR as text. llvmlite's own builder takes longer than LLVM does to compile it."""

import struct
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import NamedTuple

TYPES = {"?": "i1", "f": "float", "d": "double"}
TYPES |= {letter: f"i{8 * struct.calcsize(letter)}" for letter in "bBhHiIlLqQ"}
_SUFFIXES = {"float": "f32", "double": "f64"}
_RARELY = ', !prof !{!"branch_weights", i32 1, i32 2000}'


class Value(NamedTuple):
    name: str
    #: The type of one lane.
    element: str
    #: 0 for a scalar.
    lanes: int = 0

    @property
    def type(self) -> str:
        return type_of(self.element, self.lanes)

    @property
    def is_literal(self) -> bool:
        return not self.lanes and not self.name.startswith("%")

    def __str__(self) -> str:
        return f"{self.type} {self.name}"


def type_of(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>" if lanes else element


def suffix(element: str, lanes: int) -> str:
    """Spell a type as the names of intrinsics do."""
    return (f"v{lanes}" if lanes else "") + _SUFFIXES.get(element, element)


def is_float(element: str) -> bool:
    return element in _SUFFIXES


def bits_of(element: str) -> int:
    return int(_SUFFIXES.get(element, element)[1:])


def literal(value: float, element: str) -> Value:
    if not is_float(element):
        half = 1 << (bits_of(element) - 1)
        return Value(
            str(int(value) & 1 if element == "i1" else (int(value) + half) % (2 * half) - half),
            element,
        )
    if element == "float":
        (value,) = struct.unpack("f", struct.pack("f", value))
    return Value(f"0x{struct.pack('>d', value).hex()}", element)


def literal_of_bits(bits: int, dtype: str) -> Value:
    if dtype in "fd":
        (bits,) = struct.unpack(dtype, struct.pack("q" if dtype == "d" else "i", bits))
    return literal(bits, TYPES[dtype])


def vector(values: Sequence[int], element: str) -> Value:
    return Value(f"<{', '.join(f'{element} {int(v)}' for v in values)}>", element, len(values))


class Function:
    """A function under construction. A pure instruction is written once where it is in reach."""

    def __init__(self, declarations: set[str]) -> None:
        self.declarations = declarations
        self.allocas: list[str] = []
        self.lines: list[str] = []
        self.known: dict[str, Value] = {}
        self.prologue: list[str] = []
        self.known_at_entry: dict[str, Value] = {}
        self.count = 0

    def text(self, header: str) -> str:
        return "\n".join(
            [f"define {header} nounwind {{", *self.allocas, *self.prologue, *self.lines, "}"]
        )

    def fresh(self) -> str:
        self.count += 1
        return f"v{self.count}"

    def effect(self, code: str, element: str, lanes: int = 0) -> Value:
        value = Value(f"%{self.fresh()}", element, lanes)
        self.lines.append(f"{value.name} = {code}")
        return value

    def pure(self, code: str, element: str, lanes: int = 0) -> Value:
        if code not in self.known:
            self.known[code] = self.effect(code, element, lanes)
        return self.known[code]

    def variable(self, element: str, lanes: int = 0) -> Value:
        """Return a pointer to a local variable, whose type the Value's fields give."""
        slot = Value(f"%{self.fresh()}", element, lanes)
        self.allocas.append(f"{slot.name} = alloca {slot.type}")
        return slot

    def array(self, element: str, length: int) -> Value:
        """Return a pointer to room on the stack."""
        start = Value(f"%{self.fresh()}", "ptr")
        self.allocas.append(f"{start.name} = alloca [{length} x {element}], align 64")
        return start

    @contextmanager
    def at_entry(self) -> Iterator[None]:
        """Write instructions at the top of the function, where they are in reach of all others."""
        outside = self.lines, self.known
        self.lines, self.known = self.prologue, self.known_at_entry
        yield
        self.lines, self.known = outside

    def get(self, slot: Value) -> Value:
        return self.effect(f"load {slot.type}, ptr {slot.name}", slot.element, slot.lanes)

    def set(self, slot: Value, value: Value) -> None:
        self.lines.append(f"store {self.splat(value, slot.lanes)}, ptr {slot.name}")

    def splat(self, value: Value, lanes: int) -> Value:
        if value.lanes or not lanes:
            return value
        if not value.name.startswith("%"):
            return Value(f"splat ({value})", value.element, lanes)
        one = self.pure(
            f"insertelement <1 x {value.element}> poison, {value}, i32 0", value.element, 1
        )
        return self.shuffle(one, [0] * lanes)

    def alike(self, *values: Value) -> list[Value]:
        lanes = max(value.lanes for value in values)
        return [self.splat(value, lanes) for value in values]

    def shuffle(self, value: Value, picks: Sequence[int], second: Value | None = None) -> Value:
        code = f"shufflevector {value}, {second or value.type + ' poison'}, {vector(picks, 'i32')}"
        return self.pure(code, value.element, len(picks))

    def joined(self, parts: Sequence[Value]) -> Value:
        """Put vectors end to end, padded to a power of two of them."""
        while len(parts) > 1:
            pairs = zip(parts[::2], [*parts[1::2], parts[-1]])
            parts = [self.shuffle(a, range(2 * a.lanes), b) for a, b in pairs]
        return parts[0]

    def halves(self, value: Value) -> list[Value]:
        half = value.lanes // 2
        if half == 1:
            return [self.lane(value, 0), self.lane(value, 1)]
        return [self.shuffle(value, range(start, start + half)) for start in (0, half)]

    def lane(self, value: Value, position: int) -> Value:
        return (
            self.pure(f"extractelement {value}, i32 {position}", value.element)
            if value.lanes
            else value
        )

    def gathered(self, parts: Sequence[Value], lanes: int) -> Value:
        """Make a vector of scalars; the lanes beyond them are 0."""
        result = Value("zeroinitializer", parts[0].element, lanes)
        for position, part in enumerate(parts):
            result = self.pure(
                f"insertelement {result}, {part}, i32 {position}", part.element, lanes
            )
        return result

    def binary(self, op: str, a: Value, b: Value | float) -> Value:
        a, b = self.alike(a, b if isinstance(b, Value) else literal(b, a.element))
        return self.pure(f"{op} {a}, {b.name}", "i1" if "cmp" in op else a.element, a.lanes)

    def select(self, condition: Value, a: Value, b: Value) -> Value:
        condition, a, b = self.alike(condition, a, b)
        return self.pure(f"select {condition}, {a}, {b}, !unpredictable !{{}}", a.element, a.lanes)

    def convert(self, op: str, value: Value, element: str) -> Value:
        return self.pure(f"{op} {value} to {type_of(element, value.lanes)}", element, value.lanes)

    def offset(self, pointer: Value, element: str, distance: Value | int) -> Value:
        if distance == 0:
            return pointer
        distance = distance if isinstance(distance, Value) else literal(distance, "i64")
        return self.pure(f"getelementptr {element}, {pointer}, {distance}", "ptr")

    def call(self, name: str, result: str, *args: Value) -> str:
        """Declare a function, and return the code that calls it."""
        self.declarations.add(f"declare {result} @{name}({', '.join(arg.type for arg in args)})")
        return f"call {result} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *args: Value) -> Value:
        first, *rest = self.alike(*args)
        code = self.call(
            f"llvm.{name}.{suffix(first.element, first.lanes)}", first.type, first, *rest
        )
        return self.pure(code, first.element, first.lanes)

    def any(self, mask: Value) -> Value:
        if not mask.lanes:
            return mask
        return self.pure(self.call(f"llvm.vector.reduce.or.v{mask.lanes}i1", "i1", mask), "i1")

    @contextmanager
    def _branch(self, condition: Value, done: str, note: str = "") -> Iterator[None]:
        body, outside = self.fresh(), dict(self.known)
        self.lines += [f"br {condition}, label %{body}, label %{done}{note}", f"{body}:"]
        yield
        self.known = outside

    @contextmanager
    def only_if(self, condition: Value, note: str = "") -> Iterator[None]:
        done = self.fresh()
        with self._branch(condition, done, note):
            yield
        self.lines += [f"br label %{done}", f"{done}:"]

    def rarely(self, condition: Value) -> AbstractContextManager[None]:
        return self.only_if(condition, _RARELY)

    def return_if(self, condition: Value, result: Value) -> None:
        leave, done = self.fresh(), self.fresh()
        self.lines += [f"br {condition}, label %{leave}, label %{done}{_RARELY}"]
        self.lines += [f"{leave}:", f"ret {result}", f"{done}:"]

    def either(self, condition: Value) -> Iterator[bool]:
        """Yield True inside the branch that is taken if the condition holds, then False."""
        otherwise, done, outside = self.fresh(), self.fresh(), dict(self.known)
        with self._branch(condition, otherwise):
            yield True
        self.lines += [f"br label %{done}", f"{otherwise}:"]
        yield False
        self.lines += [f"br label %{done}", f"{done}:"]
        self.known = outside

    @contextmanager
    def repeat(self, enters: Value, again: Value) -> Iterator[None]:
        """If `enters`, run the body until it leaves false in the variable `again`."""
        top, done = self.fresh(), self.fresh()
        with self._branch(enters, done):
            self.lines += [f"br label %{top}", f"{top}:"]
            yield
            more = self.get(again)
        self.lines += [f"br {more}, label %{top}, label %{done}", f"{done}:"]

    @contextmanager
    def loop(self, start: Value, stop: Value, step: int) -> Iterator[Value]:
        """Run the body for start, start + step and so on, while that is below stop."""
        counter, again, done = self.variable("i64"), self.fresh(), self.fresh()
        self.set(counter, start)
        with self._branch(self.binary("icmp slt", start, stop), done):
            self.lines += [f"br label %{again}", f"{again}:"]
            position = self.get(counter)
            yield position
            following = self.binary("add nsw", position, step)
            self.set(counter, following)
            more = self.binary("icmp slt", following, stop)
        self.lines += [f"br {more}, label %{again}, label %{done}", f"{done}:"]
