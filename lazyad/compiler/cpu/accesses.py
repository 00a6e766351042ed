"""A kernel's loads and stores."""

from collections import defaultdict

from lazyad.compiler.cpu import vectors
from lazyad.compiler.cpu.arithmetic import elementwise
from lazyad.compiler.cpu.convention import pointer_at
from lazyad.compiler.cpu.ir import TYPES, Value
from lazyad.compiler.cpu.loops import Loops, Point
from lazyad.compiler.ir.kernels import MEMORY_OPS, Instruction


def _in_memory(dtype: str) -> str:
    return "B" if dtype == "?" else dtype


class Accesses:
    def __init__(self, loops: Loops) -> None:
        self.loops, self.f, self.code = loops, loops.f, loops.code
        by_pointer = defaultdict(list)
        for k, instruction in enumerate(self.code):
            if instruction.op in MEMORY_OPS:
                by_pointer[instruction.detail.pointer].append(k)
        #: By pointer: the accesses, in memory order, that are made together and then shuffled.
        self.groups = {
            pointer: sorted(users, key=lambda k: self.code[k].detail.displacement)
            for pointer, users in by_pointer.items()
            if self._form_a_group(pointer, [self.code[k] for k in users])
        }

    def _form_a_group(self, pointer: int, users: list[Instruction]) -> bool:
        stride = self.loops.across_lanes(self.loops.kernel.strides[pointer])
        places = sorted(user.detail.displacement for user in users)
        if not (1 < stride <= vectors.WIDEST_GROUP and 0 <= places[0] <= places[-1] < stride):
            return False
        if all(user.op == "load" and not user.args for user in users):
            return stride <= 4 or 2 * len(users) >= stride
        are_stores = all(user.op == "store" and len(user.args) == 1 for user in users)
        return are_stores and places == list(range(stride))

    def _address(self, instruction: Instruction, point: Point) -> tuple[Value, int, Value | None]:
        """Return the first lane's address, the lanes' stride, and their computed offsets."""
        f, loops, place = self.f, self.loops, instruction.detail
        element, strides = TYPES[_in_memory(instruction.dtype)], loops.kernel.strides[place.pointer]
        pointer = f.offset(pointer_at(f, place.pointer), element, loops.distance(strides, point))
        offsets = None
        for position, stride in zip(instruction.positions, place.position_strides, strict=True):
            offset = f.binary("mul", loops.value(position, point), stride)
            if offset.lanes:
                offsets = offset if offsets is None else f.binary("add", offsets, offset)
            else:
                pointer = f.offset(pointer, element, offset)
        return f.offset(pointer, element, place.displacement), loops.across_lanes(strides), offsets

    def load(self, k: int, point: Point) -> Value:
        f, loops, instruction = self.f, self.loops, self.code[k]
        place, element = instruction.detail, TYPES[_in_memory(instruction.dtype)]
        lanes = loops.lanes_of(k, point)
        if len(instruction.args) > len(instruction.positions):
            lanes = lanes.within(f, loops.value(instruction.args[0], point))
        pointer, stride, offsets = self._address(instruction, point)
        if place.pointer in self.groups and lanes.mask is None:
            last = self.groups[place.pointer][-1]
            if (key := ("group", loops.key(last, point))) not in loops.values:
                start = f.offset(pointer, element, -place.displacement)
                span = self.code[last].detail.displacement + 1
                loops.values[key] = vectors.load_group(f, start, element, stride, span, lanes)
            picks = range(place.displacement, stride * lanes.width, stride)
            value = f.shuffle(loops.values[key], picks)
        else:
            value = vectors.load(f, pointer, element, stride, offsets, lanes)
        return f.binary("icmp ne", value, 0) if instruction.dtype == "?" else value

    def store(self, k: int, point: Point) -> None:
        instruction, lanes = self.code[k], self.loops.lanes(point)
        members = self.groups.get(instruction.detail.pointer) if lanes.mask is None else None
        if members is None:
            value = self.loops.value(instruction.args[0], point)
            self.put(instruction, point, value, fold=bool(instruction.detail.fold))
        elif k == max(members):
            values = [self._widened(self.loops.value(self.code[m].args[0], point)) for m in members]
            start, _, _ = self._address(self.code[members[0]], point)
            vectors.store_group(self.f, start, values, lanes)

    def put(self, instruction: Instruction, point: Point, value: Value, *, fold: bool) -> None:
        """Write a value to an instruction's place, or fold it into what is there."""

        def folded(old: Value, new: Value) -> Value:
            dtype = _in_memory(instruction.dtype)
            return elementwise(self.f, instruction.detail.fold, dtype, [old, new])

        pointer, stride, offsets = self._address(instruction, point)
        value, lanes = self._widened(value), self.loops.lanes(point)
        vectors.store(self.f, pointer, value, stride, offsets, lanes, folded if fold else None)

    def _widened(self, value: Value) -> Value:
        return self.f.convert("zext", value, "i8") if value.element == "i1" else value
