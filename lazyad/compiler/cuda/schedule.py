"""How a kernel's points are shared out among a GPU's threads."""

from math import ceil, prod
from typing import NamedTuple

from lazyad.compiler.ir.kernels import Instruction, Kernel, Place

BLOCK = 256
_WARP = 32
#: Threads that keep a large GPU busy.
_ENOUGH_THREADS = 1 << 18
# In instructions: the least work of a thread that helps, and the work that a further launch costs.
_SHORTEST_SHARE, _LAUNCH = 16, 128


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
    if kernel.ordered:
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
    shares = max(1, terms // ceil(_SHORTEST_SHARE / len(kernel.instructions)))
    wanted = min(shares, _ENOUGH_THREADS // points)
    if is_along:  # a thread with a long row to itself would read it a cache line at a time
        helpers = min(BLOCK, _power_of_two(max(wanted, min(_WARP, terms // 8))))
    else:
        helpers = min(BLOCK // min(_WARP // 2, _power_of_two(points)), _power_of_two(wanted))
    is_long = terms // helpers * len(kernel.instructions) > _LAUNCH
    splits = ceil(wanted / helpers) if is_long and may_split else 1
    return found._replace(helpers=helpers, splits=max(splits, 1), runs_along_terms=is_along)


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
