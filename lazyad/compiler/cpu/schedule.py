"""How a kernel's loops run on a CPU: which is vectorised, their order, and their unrolling."""

from collections.abc import Sequence
from math import ceil, prod
from struct import calcsize
from typing import NamedTuple

from lazyad.compiler.cpu.machine import host
from lazyad.compiler.cpu.maths import INLINE
from lazyad.compiler.ir.kernels import COSTS, MEMORY_OPS, Instruction, Kernel

_LIGHT_BODY = 12
_FEW_FUNCTIONS = 8
_HORIZONTAL_COST = 8


class Schedule(NamedTuple):
    #: The loops from outermost to innermost.
    order: tuple[int, ...]
    #: The loop whose iterations fill the lanes, if any.
    vector: int | None
    lanes: int
    #: For each loop, how many copies of the body (vectors, for that loop) one trip runs.
    copies: tuple[int, ...]


def loops_of(kernel: Kernel) -> list[frozenset[int]]:
    """Return, for each instruction, the loops along which it varies."""
    found: list[frozenset[int]] = []
    for op, _, args, detail in kernel.instructions:
        steps = (
            kernel.strides[detail.pointer]
            if op in MEMORY_OPS
            else detail.steps
            if op == "inside"
            else ()
        )
        found.append(
            frozenset(k for k, step in enumerate(steps) if step).union(*(found[a] for a in args))
        )
    return found


def kept_loops(kernel: Kernel, instruction: Instruction) -> frozenset[int]:
    """Return the loops that move a memory access; a reduction folds the others."""
    return frozenset(k for k, step in enumerate(kernel.strides[instruction.detail.pointer]) if step)


def _lanes(kernel: Kernel, loop: int) -> int:
    floats = [calcsize(i.dtype) for i in kernel.instructions if i.dtype in "fd"]
    full = host().vector_bytes // max(floats, default=8)
    # Several vectors at a time give the processor something to do during long dependent chains.
    if 0 < sum(i.op in INLINE for i in kernel.instructions) <= _FEW_FUNCTIONS:
        vectors = kernel.extents[loop] // full
        full *= 4 if vectors >= 1024 else 2 if vectors >= 16 else 1
    return min(full, max(2, 1 << (kernel.extents[loop] - 1).bit_length()))


def _cost(kernel: Kernel, varies: Sequence[frozenset[int]], loop: int) -> float:
    """Estimate the cost of the whole kernel if `loop` is vectorised."""
    lanes, extents = _lanes(kernel, loop), kernel.extents

    def count(loops: frozenset[int]) -> int:
        return prod(ceil(extents[k] / lanes) if k == loop else extents[k] for k in loops)

    total = 0.0
    for instruction, loops in zip(kernel.instructions, varies, strict=True):
        if instruction.op not in MEMORY_OPS:
            total += count(loops) * COSTS.get(instruction.op, 1) / 2
            continue
        stride = abs(kernel.strides[instruction.detail.pointer][loop])
        scattered = any(loop in varies[position] for position in instruction.positions)
        each = lanes if scattered or stride > lanes else max(stride, 1)
        if instruction.op == "reduce":
            total += count(kept_loops(kernel, instruction)) * (each if stride else _HORIZONTAL_COST)
        elif instruction.op == "load" and len(loops) < len(extents) and len(extents) > 2:
            total += count(frozenset(range(len(extents)))) * each / 4  # loaded again for each block
        else:
            total += count(loops) * each
    return total


def _balanced(extent: int, most: int) -> int:
    """Choose a block of at most `most` that leaves no remainder or a large one."""
    return ceil(extent / ceil(extent / max(most, 1)))


def schedule(kernel: Kernel) -> Schedule:
    extents, loops = kernel.extents, range(len(kernel.extents))
    copies = [1] * len(extents)
    if not extents:
        return Schedule((), None, 0, ())
    varies = loops_of(kernel)
    along = next((i.detail.along for i in kernel.instructions if i.op == "scan"), None)
    if kernel.ordered:
        return Schedule(tuple(loops), loops[-1], _lanes(kernel, loops[-1]), tuple(copies))
    by_stride = sorted(loops, key=lambda k: -sum(abs(strides[k]) for strides in kernel.strides))
    vector = min(
        (k for k in reversed(by_stride) if k != along),
        key=lambda k: _cost(kernel, varies, k),
        default=None,
    )
    if vector is None:
        return Schedule((0,), None, 0, (1,))
    lanes, outer = _lanes(kernel, vector), [k for k in by_stride if k not in (vector, along)]
    vectors = ceil(extents[vector] / lanes)
    if along is not None:
        copies[vector] = _balanced(vectors, 4)
        return Schedule((*outer, vector, along), vector, lanes, tuple(copies))

    effects = [i for i in kernel.instructions if i.op in ("store", "reduce", "check")]
    patterns = {kept_loops(kernel, i) if i.op == "reduce" else None for i in effects}
    kept = patterns.pop() if len(patterns) == 1 else None
    is_light = sum(COSTS.get(i.op, 1) for i in kernel.instructions) <= _LIGHT_BODY * len(effects)
    if kept is None:
        return Schedule((*outer, vector), vector, lanes, tuple(copies))

    # Only reductions, all alike: a block of their results stays in registers while the rest loops.
    room = max(1, (host().registers * 3 // 4 if is_light else 1) // len(effects))
    loads = [varies[k] for k, i in enumerate(kernel.instructions) if i.op == "load"]
    reused = [k for k in outer if k in kept and any(k not in loops for loops in loads)]
    blocked = reused[-2:] if vector not in kept else reused[-1:]
    if vector in kept:
        folded = prod(extents[k] for k in outer if k not in kept)
        if not blocked and vectors > 8 and folded > 16:  # strips would cross too many rows
            return Schedule((*outer, vector), vector, lanes, tuple(copies))
        copies[vector] = _balanced(vectors, min(room, max(2, room // 6) if blocked else 8))
        for k in blocked:
            copies[k] = _balanced(extents[k], min(room // copies[vector], 12))
    elif blocked:
        for k in blocked:
            copies[k] = _balanced(extents[k], min(int((room + 1) ** (1 / len(blocked))), 5))
    else:
        copies[vector] = min(room, 4) if vectors >= 16 else 1
    first = [k for k in outer if k in kept and k not in blocked]
    last = [k for k in outer if k not in kept]
    order = (
        [*first, vector, *blocked, *last] if vector in kept else [*first, *blocked, *last, vector]
    )
    return Schedule(tuple(order), vector, lanes, tuple(copies))
