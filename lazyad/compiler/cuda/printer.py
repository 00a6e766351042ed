"""A kernel as a CUDA function.

Its parameters are the table of the plan's blocks and then words, as on the CPU: its pointers, and
the constants that vary. The table's scratch entry leads to the cell in which a check fails.
"""

from collections.abc import Iterator, Sequence

import numpy as np

from lazyad.compiler.cuda.arithmetic import TYPES, cast, elementwise, from_bits, word
from lazyad.compiler.cuda.schedule import Schedule
from lazyad.compiler.ir.buffers import BLOCK_BITS, SCRATCH
from lazyad.compiler.ir.kernels import LONGEST_SINGLE_SUM, MEMORY_OPS, Instruction, Kernel
from lazyad.compiler.ir.tensors import identity_of
from lazyad.compiler.passes.outlining import bits_of

ADDRESSING = f"""
#define POINTER(type, word) \\
  ((type*)(blocks[(word) & {(1 << BLOCK_BITS) - 1}] + ((word) >> {BLOCK_BITS})))
#define FAILED (*(int*)blocks[{SCRATCH}])
"""
_ATOMIC_TYPES = {"signed long long": "unsigned long long"}


def header(name: str, words: int) -> str:
    parameters = "".join(f", long long w{k}" for k in range(words))
    return f'extern "C" __global__ void {name}(char* const* blocks{parameters}) {{'


def print_kernel(kernel: Kernel, plan: Schedule, name: str) -> str:
    return "\n".join(_Printer(kernel, plan).lines(name))


class _Printer:
    def __init__(self, kernel: Kernel, plan: Schedule) -> None:
        self.kernel, self.plan, self.code = kernel, plan, kernel.instructions
        self.folds = [k for k, i in enumerate(self.code) if i.op in ("reduce", "scan")]
        self.reductions = [k for k in self.folds if self.code[k].op == "reduce"]
        # A split kernel has one more pointer for each reduction's partial results.
        self.pointers = len(kernel.strides) + (len(self.reductions) if plan.splits > 1 else 0)
        varying = [position for position, bits in enumerate(kernel.constants) if bits is None]
        self.words = {position: k for k, position in enumerate(varying, self.pointers)}
        # Dividing 32-bit numbers is several times quicker.
        is_small = max(plan.points * plan.helpers, plan.terms) < 1 << 30
        self.counter = "unsigned" if is_small else "long long"

    def lines(self, name: str) -> Iterator[str]:
        plan, counter = self.plan, self.counter
        yield header(name, self.pointers + len(self.words))
        types = {i.detail.pointer: TYPES[i.dtype] for i in self.code if i.op in MEMORY_OPS}
        for k, kind in types.items():
            kind = "unsigned char" if kind == "bool" else kind
            yield f"{kind}* const p{k} = POINTER({kind}, w{k});"
        width = plan.block // plan.helpers
        helper, lane = f"threadIdx.x / {width}", f"threadIdx.x % {width}"
        if plan.runs_along_terms:
            helper, lane = f"threadIdx.x % {plan.helpers}", f"threadIdx.x / {plan.helpers}"
        yield f"const {counter} helper = {helper if plan.helpers > 1 else 0};"
        yield f"const {counter} point = ({counter})blockIdx.x * {width} + {lane};"
        yield from self._indices("point", plan.parallel)
        for k in self.folds:
            dtype = self._total_dtype(k)
            start = identity_of(self.code[k].detail.fold, np.dtype(dtype), self.code[k].op)
            yield f"{TYPES[dtype]} v{k} = {from_bits(word(bits_of(dtype, start)), dtype)};"
        # A loop whose ends are known is unrolled, so that its loads overlap.
        first = f"blockIdx.y * {plan.helpers} + helper" if plan.splits > 1 else "helper"
        step = plan.helpers * plan.splits
        yield f"if (point < {plan.points})"
        yield f"for ({counter} term = {first}; term < {plan.terms}; term += {step}) {{"
        yield from self._indices("term", plan.serial)
        yield from map(self._statement, range(len(self.code)))
        yield "}"
        if plan.helpers > 1:
            yield f"__shared__ long long cells[{plan.block}];"
        for position, k in enumerate(self.reductions, len(self.kernel.strides)):
            yield from self._finish(k, position, 1 if plan.runs_along_terms else width)
        yield "}"

    def _indices(self, flat: str, loops: Sequence[int]) -> Iterator[str]:
        inner = 1
        for loop in reversed(loops):
            extent = self.kernel.extents[loop]
            yield f"const long long i{loop} = {flat} / {inner} % {extent};"
            inner *= extent

    def _total_dtype(self, k: int) -> str:
        op, dtype, _, place = self.code[k]
        is_long = self.plan.terms > LONGEST_SINGLE_SUM * self.plan.helpers * self.plan.splits
        return "d" if (op, dtype, place.fold) == ("reduce", "f", "add") and is_long else dtype

    def _distance(self, steps: Sequence[int]) -> str:
        return "".join(f" + i{loop} * {step}" for loop, step in enumerate(steps) if step)

    def _element(self, instruction: Instruction) -> str:
        place = instruction.detail
        computed = zip(instruction.positions, place.position_strides, strict=True)
        moved = "".join(f" + v{position} * {stride}" for position, stride in computed)
        distance = self._distance(self.kernel.strides[place.pointer])
        return f"p{place.pointer}[{place.displacement}{distance}{moved}]"

    def _statement(self, k: int) -> str:
        op, dtype, args, place = instruction = self.code[k]
        if op == "check":
            return f"if (v{args[0]}) FAILED = 1;"
        if op == "store" and place.fold:
            kind = _ATOMIC_TYPES.get(TYPES[dtype], TYPES[dtype])
            return f"atomicAdd(({kind}*)&{self._element(instruction)}, ({kind})v{args[0]});"
        if op == "store":
            return f"{self._element(instruction)} = v{args[0]};"
        if k not in self.folds:
            return f"const {TYPES[dtype]} v{k} = {self._value(instruction)};"
        term, total = self.code[args[0]], self._total_dtype(k)
        if (op, place.fold, term.op, total) == (
            "reduce",
            "add",
            "multiply",
            dtype,
        ) and dtype in "fd":
            return f"v{k} = fma(v{term.args[0]}, v{term.args[1]}, v{k});"
        step = f"v{k} = {elementwise(place.fold, total, [f'v{k}', f'v{args[0]}'])};"
        return step if op == "reduce" else f"{step} {self._element(instruction)} = v{k};"

    def _value(self, instruction: Instruction) -> str:
        op, dtype, args, detail = instruction
        names = [f"v{arg}" for arg in args]
        if op == "constant":
            bits = self.kernel.constants[detail]
            return from_bits(f"w{self.words[detail]}" if bits is None else word(bits), dtype)
        if op == "load":
            is_masked = len(args) > len(instruction.positions)
            element = self._element(instruction)
            return f"{names[0]} ? {element} : 0" if is_masked else element
        if op == "inside":
            position = f"{names[0]} + 0LL{self._distance(detail.steps)}"
            return f"(unsigned long long)({position}) < (unsigned){names[1]}"
        if op == "cast":
            return cast(names[0], self.code[args[0]].dtype, dtype)
        return elementwise(op, self.code[args[-1]].dtype, names)

    def _finish(self, k: int, partials: int, apart: int) -> Iterator[str]:
        """Fold the helpers' totals in a tree, and store the result."""
        plan, instruction, dtype = self.plan, self.code[k], self._total_dtype(k)
        if plan.helpers > 1:
            kind = TYPES[dtype]
            folded = elementwise(instruction.detail.fold, dtype, [f"v{k}", "other"])
            yield f"for (int half = {plan.helpers // 2}; half; half /= 2) {{"
            yield f"if (helper / half == 1) *({kind}*)&cells[threadIdx.x] = v{k};"
            yield "__syncthreads(); if (helper < half) {"
            yield f"const {kind} other = *({kind}*)&cells[threadIdx.x + half * {apart}];"
            yield f"v{k} = {folded}; }} }} __syncthreads();"
        target = self._element(instruction)
        if plan.splits > 1:
            cell = f"(long long)blockIdx.y * {plan.points} + point"
            target = f"POINTER({TYPES[instruction.dtype]}, w{partials})[{cell}]"
        yield f"if (point < {plan.points} && helper == 0) {target} = v{k};"
