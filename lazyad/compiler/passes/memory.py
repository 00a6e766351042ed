"""Placing buffers in their blocks, so that one's memory serves another after its last use."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from lazyad.compiler.ir.buffers import ARENA, CONSTANTS, SCRATCH, Buffer
from lazyad.compiler.ir.steps import Control, Swap, flattened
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


def _uses(
    steps: Sequence[Step], uses: list[set[Buffer]], started: set[Buffer]
) -> list[set[Buffer]]:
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
    return uses


def _private_buffers(loop: Control) -> set[Buffer] | None:
    """Return what each thread needs its own copy of, or None if the steps have to take turns."""
    inside = list(flattened(loop.bodies[0]))
    written = set().union(*(buffers_of(step)[1] for step in inside))
    swapped = {buffer for step in inside if isinstance(step, Swap) for buffer in step}
    shared = set(loop.results[1:])
    if any(isinstance(step, Group) for step in inside) or swapped & shared:
        return None
    return written - shared


def _share_loops(steps: list[Step]) -> list[Control]:
    """Move the buffers of loops that threads share into scratch space, and return those loops."""
    found = []
    for k, step in enumerate(steps):
        if isinstance(step, Control) and step.is_shared:
            private = _private_buffers(step)
            steps[k] = step._replace(is_shared=private is not None)
            found += [step] * (private is not None)
            for buffer in private or ():
                (buffer.homes[buffer.block] if buffer.homes else buffer).block = SCRATCH
        elif isinstance(step, Control):
            found += [loop for body in step.bodies for loop in _share_loops(body)]
    return found


def plan_memory(steps: list[Step]) -> tuple[int, int, Any]:
    """Return the sizes of the arena and of one thread's scratch space, and the constants' block."""
    shared, uses = _share_loops(steps), _uses(steps, [], set())
    groups = [step for step in flattened(steps) if isinstance(step, Group)]
    scratch = [
        _allocate([set.union(*buffers_of(nest)) for nest, _ in g.members], SCRATCH) for g in groups
    ]
    scratch += [_allocate(_uses(loop.bodies[0], [], set()), SCRATCH) for loop in shared]
    constants = {buffer for used in uses for buffer in used if buffer.block == CONSTANTS}
    pool = aligned(_allocate([constants], CONSTANTS))
    for buffer in constants:
        np.ndarray(buffer.shape, buffer.dtype, pool, buffer.offset)[...] = buffer.data
    return _allocate(uses, ARENA), max(scratch, default=0), pool
