"""Finding the loops whose steps may run in any order, and sharing the long ones among threads.

Steps are independent if each carried tensor is either a sum, which the body only ever adds to, or
an array of which each step touches a part of its own. A backend may then run them in vector lanes.
A long one is also cut into chunks: an outer loop, whose steps threads take, runs the original loop
over a part of its range, with sums of its own that are added up afterwards in a fixed order.
"""

from collections.abc import Sequence
from typing import Any

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.kernels import COSTS
from lazyad.compiler.ir.ranges import Ranges
from lazyad.compiler.ir.regions import Loop, Region, Slot, add_region, walk
from lazyad.compiler.ir.tensors import BOOL, FREE, INDEX, UNROLLED, Block, Program, Tensor

# Fewer steps are left in order, so that their sums round as Python's do.
_FEWEST_STEPS = 16
_WORTH_THREADS = 1_000_000  # additions
_WORTH_A_COPY = 16  # additions, for each element of a sum that a chunk has to itself
_CHUNKS_PER_THREAD = 8
_STEPS_UNTIL_DONE = 8  # a guess, for a loop that its data ends
# A larger body has kernels that are shared among threads themselves.
_LARGEST_TENSOR = 4096
# For an op, the arguments that may hold a running sum which then goes on in its result.
_KEEPS_SUM = {"add": ([0], [1]), "subtract": ([0],), "where": ([1, 2],), "copy": ([0],)}


def find_independence(program: Program, block: Block, *, may_share: bool) -> None:
    """Mark the independent loops of a block, and cut the outermost long ones into chunks."""
    tensors, block.tensors = block.tensors, []
    for tensor in tensors:
        is_cut = False
        if tensor.op == "region":
            region = tensor.attr
            region.sums = _sums(region, program.ranges)
            is_cut = may_share and _is_worth_threads(region, program.target.threads)
            for inner in region.blocks:
                find_independence(program, inner, may_share=may_share and not is_cut)
        if is_cut:
            with program.appending_to(block):
                _cut_into_chunks(program, tensor)
        else:
            block.tensors.append(tensor)


def _sums(loop: Region, ranges: Ranges) -> list[Slot] | None:
    """Return the slots that are sums, or None if the steps depend on each other."""
    if not loop.is_loop or loop.goes_on or loop.bound < _FEWEST_STEPS:
        return None
    tensors, sums = list(walk(loop.blocks[0])), []
    inner = [slot for t in tensors if t.op == "region" for slot in t.attr.slots]
    for slot in loop.slots[1:]:
        versions, uses = _versions(slot, tensors)
        is_closed = all((other.values[0] in versions) == (other is slot) for other in loop.slots)
        for other in inner:
            is_closed &= len({t in versions for t in (*other.values, other.first) if t}) == 1
        if not is_closed:
            return None
        # A small array may be copied as a whole.
        if slot.values[0].size <= UNROLLED or not _has_own_parts(uses, versions, loop, ranges):
            if not all(_only_adds(use, versions) for use in uses):
                return None
            sums.append(slot)
    return sums


def _versions(slot: Slot, tensors: Sequence[Tensor]) -> tuple[set[Any], list[Tensor]]:
    """Return what a carried tensor becomes in the course of a step, and the ops that use those."""
    versions, uses = {slot.parameter}, []
    for tensor in tensors:
        if tensor.op == "region":
            versions.update(s.parameter for s in tensor.attr.slots if s.first in versions)
            uses += [tensor] * (tensor.attr.head in versions)
        elif tensor.op == "outcome":
            versions.update([tensor] * (tensor.attr.values[0] in versions))
        elif not versions.isdisjoint(tensor.args):
            uses.append(tensor)
            is_write = tensor.op == "scatter" and tensor.args[0] in versions
            versions.update([tensor] * (is_write or _only_adds(tensor, versions)))
    return versions, uses


def _only_adds(use: Tensor, versions: set[Any]) -> bool:
    holders = [k for k, arg in enumerate(use.args) if arg in versions]
    if use.op in ("update", "scatter"):
        return holders == [0] and bool(use.attr[1])
    return holders in _KEEPS_SUM.get(use.op, ())


def _has_own_parts(
    uses: Sequence[Tensor], versions: set[Any], loop: Region, ranges: Ranges
) -> bool:
    """Tell whether, on some axis, all accesses are at one position that differs at each step."""
    counter, level, common = loop.slots[0].parameter, loop.blocks[0].level, None
    for use in uses:
        if use.op not in ("gather", "scatter") or not versions.isdisjoint(use.args[1:]):
            return False
        regular, axes, places = use.attr[0], use.attr[-1], set()
        for axis, position in zip(axes, use.args[-len(axes) :], strict=True):
            form = dict(ranges.form(ranges.unless_failed.get(position, position)))
            offset, step = form.pop(None, 0) + regular[axis][0], form.pop(counter, 0)
            if step and not any(regular[axis][1:]) and all(t.block.level < level for t in form):
                places.add((axis, offset, step, frozenset(form.items())))
        common = places if common is None else common & places
    return bool(common)


def _work(region: Region) -> float:
    """Estimate a region's cost in additions."""
    costs = [
        sum(
            _work(t.attr) if t.op == "region" else COSTS.get(t.op, 1) * _points(t)
            for t in block.tensors
        )
        for block in region.blocks
    ]
    steps = min(region.bound, _STEPS_UNTIL_DONE) if region.goes_on else region.bound
    return steps * sum(costs) / len(costs)


def _points(tensor: Tensor) -> int:
    if tensor.op in FREE or tensor.op in ("parameter", "outcome"):
        return 0
    return tensor.args[1].size if tensor.op in ("update", "scatter") else tensor.size


def _is_worth_threads(loop: Region, threads: int) -> bool:
    # Waking threads at each step of an outer loop pays only if the work is known to be there.
    is_known = loop.head.op == "scalar" or (loop.blocks[0].loops == 1 and loop.bound < 1 << 40)
    if loop.sums is None or threads < 2 or not is_known:
        return False
    if any(t.op == "python" or _points(t) > _LARGEST_TENSOR for t in walk(loop.blocks[0])):
        return False
    copies = sum(slot.values[0].size for slot in loop.sums) * threads * _CHUNKS_PER_THREAD
    return _work(loop) >= max(_WORTH_THREADS, _WORTH_A_COPY * copies)


def _cut_into_chunks(program: Program, tensor: Tensor) -> None:
    """Replace a loop. Its outcomes, which later tensors use, are changed into the new results."""
    loop, block = tensor.attr, program.block
    count = min(program.target.threads * _CHUNKS_PER_THREAD, loop.bound)
    outer = Loop(program, program.scalar(count, INDEX), count, loop.location)
    outer.region.is_shared, outer.region.sums = True, None

    def edge(chunk: Tensor) -> Tensor:
        scaled = program.map("multiply", INDEX, loop.head, chunk)
        return program.map("floor_divide", INDEX, scaled, program.scalar(count, INDEX))

    next_chunk = program.map("add", INDEX, outer.counter, program.scalar(1, INDEX))
    loop.slots[0].first, loop.head = edge(outer.counter), edge(next_chunk)
    loop.bound, slots = -(-loop.bound // count), loop.slots[1:]
    before = [(slot.first, slot.outcome) for slot in slots]
    carried = []
    for slot in slots:
        shape, dtype = slot.first.shape, slot.first.dtype
        is_sum = slot in loop.sums
        carried.append(outer.carry(program.empty((count, *shape), dtype) if is_sum else slot.first))
        slot.first = program.scalar(-0.0, dtype, shape) if is_sum else carried[-1]
    loop.blocks[0].move_into(outer.body)
    following = dict(zip(carried, add_region(program, loop)[1:], strict=True))
    for slot, parts in zip(slots, carried, strict=True):
        if slot in loop.sums:
            following[parts] = _with_row(program, parts, outer.counter, following[parts])
    last = outer.close(following, program.scalar(True, BOOL))
    block.effects = [effect for effect in block.effects if effect is not tensor]
    for slot, parts, (first, outcome) in zip(slots, carried, before, strict=True):
        if slot in loop.sums:
            total = program.reduce("add", last[parts], [0])
            outcome.op, outcome.args, outcome.attr = "add", (first, total), None
        else:
            outcome.args, outcome.attr = last[parts].args, last[parts].attr


def _with_row(program: Program, array: Tensor, position: Tensor, row: Tensor) -> Tensor:
    regular = affine.fixed(0, len(row.shape)), *affine.identity(row.shape)
    args = array, row, program.broadcast(position, row.shape)
    return program.new("scatter", args, (regular, False, (0,)), array.shape, array.dtype)
