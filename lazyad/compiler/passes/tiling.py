"""Running neighbouring nests tile by tile along a loop that they share.

A tile's intermediates then stay in the cache, in a small buffer per thread, and threads take whole
tiles without waiting for each other between nests. A sum across tiles is kept per tile and
finished afterwards in a fixed order, so results do not depend on timing.
"""

from collections import deque
from collections.abc import Iterable, Sequence
from math import ceil, prod
from typing import Any, NamedTuple

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.buffers import ARENA, SCRATCH, Access, Buffer
from lazyad.compiler.ir.expressions import Assignment, Statement
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap, flattened
from lazyad.compiler.passes.fusion import Nest

_WORTH_TRYING = 4_000  # cycles of the first nest
_WORTH_TILING = 50_000  # cycles of the whole group; waking a thread costs about that
_SHARE_IN_A_LOOP = 0.5  # of that, since the threads are still awake from the step before
_TILE_BYTES = 384 << 10
_MOST_TILES = 256
_LARGEST_PARTIAL = 4096
_SHORTEST_RUN = 64  # elements, where a tile cuts the contiguous axis
_LEAST_REUSE = 24
_GRAIN = 16
_PATIENCE = 12
_PARTIAL = "partial"


class Group(NamedTuple):
    """Nests, each with the loop that is cut into tiles of `size`."""

    members: list[tuple[Nest, int]]
    extent: int
    size: int
    #: For each buffer that is summed across tiles, the one that holds a copy per tile.
    partials: dict[Buffer, Buffer]


Step = Nest | ForeignCall | Group | Control | Swap


def buffers_of(step: Step) -> tuple[set[Buffer], set[Buffer]]:
    """Return what a step reads and what it writes, apart from the steps inside it."""
    if isinstance(step, Swap):
        return set(step), set(step)
    if isinstance(step, ForeignCall | Control):
        return set(step.operands), set(step.results)
    if isinstance(step, Nest):
        return {a.buffer for a in step.loads}, {s.target.buffer for s in step.stores if s.target}
    pairs = [buffers_of(nest) for nest, _ in step.members]
    writes = {step.partials.get(buffer, buffer) for pair in pairs for buffer in pair[1]}
    return set().union(*(pair[0] for pair in pairs)), writes


def _slab(access: Access, loop: int) -> tuple[int, int] | None:
    """Return the axis and offset by which the access follows `loop` and nothing else."""
    for axis, row in enumerate(access.index if access.computed else access.index[: access.exact]):
        if axis not in access.computed and row[loop + 1] == 1 and sum(map(abs, row[1:])) == 1:
            return axis, row[0]
    return None


class _Footprint:
    def __init__(self) -> None:
        self.reads: set[Buffer] = set()
        self.writes: set[Buffer] = set()

    def add(self, reads: Iterable[Buffer], writes: Iterable[Buffer]) -> None:
        self.reads.update(reads)
        self.writes.update(writes)

    def conflicts(self, reads: set[Buffer], writes: set[Buffer]) -> bool:
        return not (self.writes.isdisjoint(reads | writes) and self.reads.isdisjoint(writes))


class _Candidate:
    """A group that grows, with the nests that have to run before it or after it instead."""

    def __init__(self, extent: int) -> None:
        self.extent = extent
        self.members: list[tuple[Nest, int]] = []
        self.before: list[Nest] = []
        self.after: list[Nest] = []
        self.slabs: dict[Buffer, set[Any]] = {}
        self.own, self.later = _Footprint(), _Footprint()
        self.cycles = 0.0

    def try_join(self, nest: Nest, loop: int) -> bool:
        slabs: dict[Buffer, set[Any]] = {}
        for access in nest.loads:
            slabs.setdefault(access.buffer, set()).add(_slab(access, loop))
        written = set()
        for op, target, _, _, _, along in nest.stores:
            assert target is not None
            slab: Any = _slab(target, loop)
            if slab is None and op == "reduce" and prod(target.buffer.shape) <= _LARGEST_PARTIAL:
                slab = _PARTIAL
            if along == loop:
                return False
            slabs.setdefault(target.buffer, set()).add(slab)
            written.add(target.buffer)
        for buffer, found in slabs.items():
            found |= self.slabs.get(buffer, set())
            if (buffer in written or buffer in self.own.writes) and (
                len(found) > 1 or None in found
            ):
                return False
        self.slabs.update(slabs)
        self.own.add(slabs, written)
        self.members.append((nest, loop))
        self.cycles += nest.cycles
        return True

    def grow(self, pending: Iterable[Step]) -> None:
        misses = passed = 0
        for step in pending:
            if not isinstance(step, Nest) or misses == _PATIENCE:
                break
            reads, writes = buffers_of(step)
            must_wait = self.later.conflicts(reads, writes)
            loops = [] if must_wait else [k for k, n in enumerate(step.extents) if n == self.extent]
            if any(self.try_join(step, loop) for loop in loops):
                misses, passed = 0, passed + 1
                self.settled = len(self.before), len(self.after)
                continue
            misses += 1
            if must_wait or self.own.conflicts(reads, writes):
                self.after.append(step)
                self.later.add(reads, writes)
            else:
                self.before.append(step)
        # What follows the last member stays where it was.
        before, after = self.settled if passed else (0, 0)
        del self.before[before:], self.after[after:]

    def cuts_rows(self) -> bool:
        """Tell whether tiles would split the contiguous axis of an array."""
        return any(
            isinstance(slab, tuple) and slab[0] == _innermost(buffer)
            for buffer, found in self.slabs.items()
            for slab in found
        )

    def tile_size(self, threads: int) -> int:
        grain = _GRAIN if self.cuts_rows() else 1
        # Rows need some length, and a product reads all of one operand again for every tile.
        reuses = [
            prod(nest.extents) // self.extent // prod(access.buffer.shape)
            for nest, loop in self.members
            for access in (nest.loads if nest.assignments[0].solitary else ())
            if _slab(access, loop) is None
        ]
        least = ceil(_LEAST_REUSE / max(min(reuses, default=_LEAST_REUSE), 1))
        least = _SHORTEST_RUN if self.cuts_rows() else least
        # Of an array with a computed position, such as a tape, only a part is touched.
        rows = {
            access.buffer: min(prod(nest.extents), prod(access.buffer.shape))
            for nest, _ in self.members
            for access in (*nest.loads, *(s.target for s in nest.stores))
            if access and access.computed
        }
        sizes = {
            buffer: (rows.get(buffer) or prod(buffer.shape)) * buffer.dtype.itemsize
            for buffer, found in self.slabs.items()
            if all(isinstance(slab, tuple) for slab in found)
        }
        at_once = max(
            sum(sizes.get(b, 0) for b in set.union(*buffers_of(n))) for n, _ in self.members
        )
        reused = min(sum(sizes.values()), 2 * at_once) if len(self.members) > 1 else at_once // 4
        count = threads * ceil(min(max(reused / _TILE_BYTES, 1), _MOST_TILES) / threads)
        count = max(min(count, self.extent // least // threads * threads), threads)
        size = ceil(self.extent / count / grain) * grain
        # Equal tiles need no loop of open extent.
        even = [
            n
            for n in range(size, size * 3 // 4, -1)
            if self.extent % n == 0 and n % min(grain, 8) == 0
        ]
        return next((n for n in even if self.extent // n % threads == 0 or count > 16), size)

    def score(self, threads: int) -> float:
        partials = sum(prod(b.shape) for b, found in self.slabs.items() if _PARTIAL in found)
        # With tiles of one, finishing a sum would be the same work again, and be tiled without end.
        if not (1 if partials else 0) < self.tile_size(threads) < self.extent:
            return 0.0
        return self.cycles * (0.9 if self.cuts_rows() else 1.0) / (1 + partials / self.cycles)


def _innermost(buffer: Buffer) -> int:
    return next(
        (axis for axis in reversed(buffer.axes_outermost_first()) if buffer.shape[axis] > 1), -1
    )


def tile(steps: Sequence[Step], threads: int) -> list[Step]:
    found: list[tuple[Group, _Candidate]] = []
    done = _tiled(steps, threads, found, _WORTH_TILING)
    _shrink_private_buffers(done, found)
    return done


def _tiled(
    steps: Sequence[Step], threads: int, found: list[tuple[Group, _Candidate]], least: float
) -> list[Step]:
    pending: deque[Step] = deque(steps)
    done: list[Step] = []
    while pending:
        step = pending.popleft()
        for body in step.bodies if isinstance(step, Control) else ():
            body[:] = _tiled(body, threads, found, _WORTH_TILING * _SHARE_IN_A_LOOP)
        candidates = []
        if isinstance(step, Nest) and step.cycles >= _WORTH_TRYING:
            for loop, extent in enumerate(step.extents):
                if (candidate := _Candidate(extent)).try_join(step, loop):
                    candidate.grow(pending)
                    candidates.append(candidate)
        best = max(candidates, key=lambda candidate: candidate.score(threads), default=None)
        if best is None or best.score(threads) < least:
            done.append(step)
            continue
        for _ in range(len(best.members) + len(best.before) + len(best.after) - 1):
            pending.popleft()
        group = Group(best.members, best.extent, best.tile_size(threads), {})
        finishes = [
            _finish(group, s)
            for nest, _ in best.members
            for s in nest.stores
            if _is_first_partial(group, best, s)
        ]
        pending.extendleft(reversed([*best.before, group, *finishes, *best.after]))
        found.append((group, best))
    return done


def _is_first_partial(group: Group, candidate: _Candidate, statement: Any) -> bool:
    buffer = statement.target.buffer
    return _PARTIAL in candidate.slabs[buffer] and buffer not in group.partials


def _finish(group: Group, statement: Any) -> Nest:
    """Give a reduction a result per tile, and return the nest that folds those."""
    total = statement.target.buffer
    order = (0, *(axis + 1 for axis in total.axes_outermost_first()))
    parts = Buffer((ceil(group.extent / group.size), *total.shape), total.dtype, order)
    parts.is_loaded, group.partials[total] = True, parts
    extents = tuple(n for n in parts.shape if n > 1)
    index = affine.reshape_index(parts.shape, extents)
    source, target = Access(parts, index, len(index)), Access(total, index[1:], len(index) - 1)
    fold = Statement("reduce", target, ("load", total.dtype.char, source, None, ()), statement.fold)
    nest = Nest(extents, [Assignment(extents, [fold], [(source, False)], [], False)])
    nest.settle()
    return nest


def _shrink_private_buffers(
    steps: Sequence[Step], groups: Sequence[tuple[Group, _Candidate]]
) -> None:
    """Move what only one group touches into its threads' scratch space, a tile at a time."""
    users: dict[Buffer, int] = {}
    for step in flattened(steps) if groups else ():
        for buffer in set.union(*buffers_of(step)):
            users[buffer] = users.get(buffer, 0) + 1
    for group, candidate in groups:
        for buffer in candidate.own.writes:
            (slab,) = candidate.slabs[buffer]
            if slab == _PARTIAL or users[buffer] > 1 or buffer.block != ARENA:
                continue
            axis, offset = slab
            if not offset and buffer.shape[axis] == group.extent:
                buffer.block, buffer.tile_axis = SCRATCH, axis
                buffer.shape = (*buffer.shape[:axis], group.size, *buffer.shape[axis + 1 :])
