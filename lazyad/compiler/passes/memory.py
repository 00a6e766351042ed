"""Placing buffers in their blocks, so that one's memory serves another after its last use."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lazyad.compiler.ir.buffers import ARENA, CONSTANTS, SCRATCH, Buffer
from lazyad.compiler.ir.steps import Control, flattened
from lazyad.compiler.passes.tiling import Group, Step, buffers_of

ALIGNMENT = 64
_PAGE = 4096


def size_class(nbytes: int) -> int:
    """Round a size up by at most an eighth, so that buffers of similar size are interchangeable."""
    if nbytes <= ALIGNMENT // 2:
        return 8 if nbytes <= 8 else ALIGNMENT // 2
    unit = max(ALIGNMENT, 1 << (nbytes.bit_length() - 4))
    # Streams that start at the same place in a page slow each other down.
    return -(-nbytes // unit) * unit + (5 * ALIGNMENT if nbytes > _PAGE else 0)


def _allocate(uses: Sequence[Iterable[Buffer]], block: int) -> int:
    """Give offsets to a block's buffers, from what each step uses, and return the block's size."""
    own = [[buffer for buffer in used if buffer.block == block] for used in uses]
    last = {buffer: position for position, used in enumerate(own) for buffer in used}
    free: dict[int, list[int]] = {}
    sizes: dict[Buffer, int] = {}
    end = 0
    for position, used in enumerate(own):
        for buffer in used:
            if buffer not in sizes:
                size = sizes[buffer] = size_class(buffer.nbytes)
                if free.get(size):
                    buffer.offset = free[size].pop()
                else:
                    buffer.offset = end + -end % min(size, ALIGNMENT)
                    end = buffer.offset + size
        for buffer in used:
            if last[buffer] == position:
                free.setdefault(sizes[buffer], []).append(buffer.offset)
    return end + -end % ALIGNMENT


def aligned(nbytes: int) -> Any:
    """Return bytes that start on a cache line."""
    raw = np.empty(nbytes + ALIGNMENT, np.uint8)
    start = -raw.ctypes.data % ALIGNMENT
    return raw[start : start + nbytes]


def _uses(steps: Sequence[Step], uses: list[set[Buffer]], started: set[Buffer]) -> None:
    """Add to `uses` the buffers that need their memory at each step, and to `started` all."""
    for step in steps:
        used = set.union(*buffers_of(step))
        used |= {home for buffer in used if buffer.homes for home in buffer.homes.values()}
        uses.append(used)
        started |= used
        if isinstance(step, Control):
            start, earlier = len(uses), set(started) if step.is_loop else set()
            for body in step.bodies:
                _uses(body, uses, started)
            # What a loop takes from outside has to last until its last step.
            uses.append(used | (earlier & set().union(*uses[start:])))


def plan_memory(steps: Sequence[Step]) -> tuple[int, int, Any]:
    """Return the sizes of the arena and of one thread's scratch space, and the constants' block."""
    uses: list[set[Buffer]] = []
    _uses(steps, uses, set())
    groups = [step for step in flattened(steps) if isinstance(step, Group)]
    scratch = [
        _allocate([set.union(*buffers_of(nest)) for nest, _ in g.members], SCRATCH) for g in groups
    ]
    constants = {buffer for used in uses for buffer in used if buffer.block == CONSTANTS}
    pool = aligned(_allocate([constants], CONSTANTS))
    for buffer in constants:
        np.ndarray(buffer.shape, buffer.dtype, pool, buffer.offset)[...] = buffer.data
    return _allocate(uses, ARENA), max(scratch, default=0), pool
