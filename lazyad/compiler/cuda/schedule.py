"""How a kernel's points are shared out among a GPU's threads."""

from math import ceil, prod
from typing import NamedTuple

from lazyad.compiler.kernels import Instruction, Kernel, Place

BLOCK = 256
_WARP = 32
#: Blocks that keep a large GPU busy.
_ENOUGH_BLOCKS = 512
# A thread folds at least this many terms before another is asked to help.
_SHORTEST_SHARE = 8


class Schedule(NamedTuple):
    #: The loops whose points each have threads of their own, and those that these run through.
    #: Both are listed from outermost to innermost.
    parallel: tuple[int, ...]
    serial: tuple[int, ...]
    points: int
    terms: int
    #: How many threads of a block, and how many blocks, share the terms of one point.
    helpers: int = 1
    splits: int = 1
    #: Neighbouring threads take neighbouring terms, since those are neighbours in memory.
    runs_along_terms: bool = False

    @property
    def block(self) -> int:
        return min(BLOCK, _power_of_two(self.points) * self.helpers)

    @property
    def grid(self) -> tuple[int, int]:
        return ceil(self.points * self.helpers / self.block), self.splits


def _power_of_two(n: int) -> int:
    return 1 << (max(n, 1) - 1).bit_length()


def schedule(kernel: Kernel, *, may_split: bool = True) -> Schedule:
    extents, loops = kernel.extents, tuple(range(len(kernel.extents)))
    if kernel.ordered or kernel.is_serial:
        return Schedule((), loops, 1, prod(extents))
    by_stride = sorted(loops, key=lambda k: -sum(abs(strides[k]) for strides in kernel.strides))
    fold = next((i for i in kernel.instructions if i.op in ("reduce", "scan")), None)
    serial = [
        k
        for k in (by_stride if fold else ())
        if k == fold.detail.along or not kernel.strides[fold.detail.pointer][k]  # type: ignore[union-attr]
    ]
    parallel = [k for k in by_stride if k not in serial]
    points, terms = (prod(extents[k] for k in chosen) for chosen in (parallel, serial))
    found = Schedule(tuple(parallel), tuple(serial), points, terms)
    if fold is None or fold.op == "scan":
        return found
    is_along = by_stride[-1] in serial
    most = BLOCK if is_along else BLOCK // min(_WARP, _power_of_two(points))
    is_busy = points >= _ENOUGH_BLOCKS * BLOCK // 4 and not (is_along and terms >= 2 * _WARP)
    helpers = 1 if is_busy else min(most, _power_of_two(terms // _SHORTEST_SHARE))
    found = found._replace(helpers=helpers, runs_along_terms=is_along)
    splits = min(_ENOUGH_BLOCKS // found.grid[0], terms // (helpers * 4 * _SHORTEST_SHARE))
    return found._replace(splits=max(splits, 1) if may_split else 1)


def finishing(kernel: Kernel, plan: Schedule) -> Kernel:
    """Return the kernel that folds what the splits have left, in a fixed order.

    It has the same pointers, and then one to each reduction's partial results.
    """
    extents = tuple(kernel.extents[k] for k in plan.parallel)
    dense = tuple(prod(extents[k:]) for k in range(len(extents) + 1))
    strides = [(0, *(old[k] for k in plan.parallel)) for old in kernel.strides]
    instructions: list[Instruction] = []
    for fold in (i for i in kernel.instructions if i.op == "reduce"):
        instructions.append(Instruction("load", fold.dtype, (), Place(len(strides), 0, ())))
        instructions.append(fold._replace(args=(len(instructions) - 1,)))
        strides.append(dense)
    return Kernel((plan.splits, *extents), tuple(strides), tuple(instructions))
