"""A kernel as an LLVM function, already vectorised, unrolled and with its invariants hoisted."""

from math import prod

from lazyad.compiler.cpu.accesses import Accesses
from lazyad.compiler.cpu.arithmetic import cast, elementwise
from lazyad.compiler.cpu.convention import definition, from_word, pointer_at, word
from lazyad.compiler.cpu.folds import Fold
from lazyad.compiler.cpu.ir import (
    Function,
    Value,
    literal,
    literal_of_bits,
    vector,
)
from lazyad.compiler.cpu.loops import Loops, Point
from lazyad.compiler.cpu.maths import transcendental
from lazyad.compiler.ir.kernels import SPECIAL, TRANSCENDENTAL, Kernel

_EFFECTS = frozenset({"store", "reduce", "scan", "check"})
_WORTH_INLINING = 48  # evaluations of a transcendental function
_WORTH_AN_INTERIOR = 5  # vectors in a row


def print_kernel(kernel: Kernel, name: str, declarations: set[str]) -> str:
    function = Function(declarations)
    _Printer(kernel, function).print()
    return definition(function, name)


class _Printer:
    def __init__(self, kernel: Kernel, f: Function) -> None:
        self.kernel, self.f, self.code = kernel, f, kernel.instructions
        self.loops = Loops(kernel, f)
        self.accesses = Accesses(self.loops)
        ops = [instruction.op for instruction in self.code]
        self.folds = {
            k: Fold(k, self.accesses) for k, op in enumerate(ops) if op in ("reduce", "scan")
        }
        self.tests = [k for k, op in enumerate(ops) if op == "inside"]
        varying = [position for position, bits in enumerate(kernel.constants) if bits is None]
        first = len(kernel.strides) + (kernel.open_loop is not None)
        self.words = {position: k for k, position in enumerate(varying, first)}
        self.failed = f.variable("i1")

    def print(self) -> None:
        f = self.f
        if self.loops.order:  # outside a loop, a pointer is better fetched just before its use
            for position in range(len(self.kernel.strides)):
                pointer_at(f, position)
        f.set(self.failed, literal(0, "i1"))
        for fold in self.folds.values():
            if fold.is_partial:
                fold.clear()
        self._level(0)
        f.lines.append(f"ret {f.convert('zext', f.get(self.failed), 'i32')}")

    def _level(self, depth: int) -> None:
        """Print what lies inside the first `depth` loops."""
        loops = self.loops
        folds = [fold for fold in self.folds.values() if fold.depth == depth]
        for fold in folds:
            fold.start()
        if depth == len(loops.order):
            for point in loops.points(loops.order):
                self._body(point)
        else:
            for k, varies in enumerate(loops.varies):
                if self.code[k].op not in _EFFECTS and loops.depth(varies) == depth:
                    for point in loops.points(varies):
                        self._run(k, point)
            loop = loops.order[depth]
            for _ in loops.trips(loop, loops.unrolling[loop]):
                self._level(depth + 1)
        for fold in folds:
            fold.finish()

    def _body(self, point: Point) -> None:
        f, loops = self.f, self.loops
        is_long = loops.across_lanes(self.kernel.extents) >= _WORTH_AN_INTERIOR * (loops.width or 1)
        if not (self.tests and is_long and loops.lanes(point).is_full):
            return self._run_all(point)
        # Away from the edges every test has its usual result, and the body needs no masks.
        usual = {k: literal(self.code[k].detail.usually, "i1") for k in self.tests}
        is_unusual = literal(0, "i1")
        for k in sorted(self.tests, key=lambda k: loops.depth(loops.varies[k])):
            self._run(k, point)
            is_unusual = f.binary(
                "or", is_unusual, f.binary("xor", loops.value(k, point), usual[k])
            )
        outside = loops.values
        for is_edge in f.either(f.any(is_unusual)):
            loops.values = dict(outside)
            if not is_edge:
                self._assume(usual, point)
            self._run_all(point)
        loops.values = outside
        return None

    def _assume(self, results: dict[int, Value], point: Point) -> None:
        """Replace the tests by known results, and forget the masks that were made of them."""
        masks = set(results)
        for k, (op, _, args, _) in enumerate(self.code):
            if k in results:
                self.loops.values[self.loops.key(k, point)] = results[k]
            elif op == "bitwise_and" and masks.issuperset(args):
                masks.add(k)
                self.loops.values.pop(self.loops.key(k, point), None)

    def _run_all(self, point: Point) -> None:
        for k in range(len(self.code)):
            self._run(k, point)

    def _run(self, k: int, point: Point) -> None:
        f, loops, (op, _, args, _) = self.f, self.loops, self.code[k]
        if op not in _EFFECTS:
            if (key := loops.key(k, point)) not in loops.values:
                loops.values[key] = self._computed(k, point)
        elif op == "store":
            self.accesses.store(k, point)
        elif op == "check":
            failed, lanes = loops.value(args[0], point), loops.lanes(point)
            failed = failed if lanes.is_full else f.binary("and", lanes.as_mask(f), failed)
            f.set(self.failed, f.binary("or", f.get(self.failed), f.any(failed)))
        else:
            self.folds[k].add(point)

    def _computed(self, k: int, point: Point) -> Value:
        f, loops, (op, dtype, args, detail) = self.f, self.loops, self.code[k]
        if op == "load":
            return self.accesses.load(k, point)
        if op == "constant":
            return self._constant(detail, dtype)
        operands = [loops.value(arg, point) for arg in args]
        if op == "inside":
            moved = f.convert("trunc", loops.distance(detail.steps, point), "i32")
            position = f.binary("add", operands[0], moved)
            if step := loops.across_lanes(detail.steps):
                position = f.binary(
                    "add", position, vector(range(0, step * loops.width, step), "i32")
                )
            return f.binary("icmp ult", position, operands[1])
        if op == "cast":
            return cast(f, operands[0], self.code[args[0]].dtype, dtype)
        if op not in TRANSCENDENTAL and op not in SPECIAL:
            return elementwise(f, op, self.code[args[-1]].dtype, operands)
        lanes = loops.lanes_of(k, point)
        if not lanes.is_full:
            # Whatever is in the unused lanes could send the whole vector down a slow path.
            operands = [f.select(lanes.as_mask(f), x, literal(1, x.element)) for x in operands]
        is_frequent = prod(self.kernel.extents[loop] for loop in loops.varies[k]) >= _WORTH_INLINING
        is_main = lanes.is_full or loops.across_lanes(self.kernel.extents) < 2 * loops.width
        return transcendental(f, op, operands, is_hot=is_frequent and is_main)

    def _constant(self, position: int, dtype: str) -> Value:
        if (bits := self.kernel.constants[position]) is None:
            return from_word(self.f, word(self.f, self.words[position]), dtype)
        return literal_of_bits(bits, dtype)
