"""Reverse mode for blocks with loops and branches, nested to any depth.

A region is reversed by sweeping each of its blocks once, into a mirror image of the nest. If the
tapes that this needs fit the budget, that is all. If not, there are two ways to trade time for
memory. An inner loop can be run again, with tapes of its own, when the reversed code gets to it;
that is always done for one with no bound. And the steps of the outermost loop can be checkpointed.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from lazyad.ops.chain import times_gradient
from lazyad.ops.control.adjoints import (
    Accumulators,
    Adjoints,
    ReversedLoop,
    pull_branch,
    pull_call,
)
from lazyad.ops.control.blocks import Block, Op, Var, constant, copy_of, walk
from lazyad.ops.control.budget import share_of
from lazyad.ops.control.checkpoints import Checkpointed, Schedule, snapshot_bytes
from lazyad.ops.control.primitives import UNBOUNDED
from lazyad.ops.control.splitting import split, steps_to_split
from lazyad.ops.control.sums import inner_sums, sum_position
from lazyad.ops.control.tapes import Mirror, Tapes
from lazyad.ops.control.undoing import find_histories, undo

_BORROWED = frozenset({"elementwise", "python", "scalar"})
# Tapes beyond the cache can cost more than running a cheap loop twice, in segments that stay in it.
_CACHE_BYTES, _MANY_STEPS = 48 << 20, 64


class _Nest:
    """The sweep of one region. It runs the `reruns` again, each within `budget`."""

    def __init__(
        self, reversal: "Reversal", region: Op, outer: Adjoints, reruns: set[Op], budget: int
    ) -> None:
        self._reversal, self.reruns, self._budget = reversal, reruns, budget
        self._outer, self._adjoints = outer, outer.fork()
        histories = list(find_histories(region, reruns))
        self._mirror = Mirror(region, self._adjoints.block, histories)
        self._lasts = {history.last for history in histories}
        #: The most memory that one of the reruns takes.
        self.rerun_bytes = 0
        self._region(region, self._adjoints)
        self.tapes = Tapes(self._mirror, self._adjoints.totals.values())
        self.tape_bytes = sum(map(self.tapes.bytes_of, self.tapes.stored))

    def install(self) -> list[Op]:
        forward = self.tapes.install(self._reversal.anchor)
        self._outer.merge(self._adjoints)
        return forward

    def _block(self, block: Block, adjoints: Adjoints) -> None:
        mirror, backward, groups = self._mirror, adjoints.block, []
        mirror.primal_of[backward] = block
        for op in reversed(block.ops):
            start, before, after = len(backward.ops), Block(), []
            if op in self.reruns:
                taken = self._reversal.rerun(op, adjoints, self._budget)
                self.rerun_bytes = max(self.rerun_bytes, taken)
            elif op.blocks:
                self._region(op, adjoints)
            else:
                pull_call(op, adjoints)
                after = self._borrow(op, backward, start)
                if (version := mirror.restored.get(op.outputs[0])) is not None:
                    mirror.restored[op.inputs[0]] = undo(op, version, before, backward)
            mirror.origins.update(dict.fromkeys(backward.ops[start:], op))
            groups.append([*before.ops, op, *after])
        block.ops = [op for group in reversed(groups) for op in group]

    def _borrow(self, op: Op, backward: Block, start: int) -> list[Op]:
        """Take out what a rule computes from primal values alone: it may be less to store."""
        primal, moved, kept = {*op.inputs, *op.outputs}, [], []
        for new in backward.ops[start:]:
            varying = [var for var in new.inputs if var.constant is None]
            if new.operator.family in _BORROWED and varying and primal.issuperset(varying):
                primal.update(new.outputs)
                moved.append(new)
            else:
                kept.append(new)
        backward.ops[start:] = kept
        self._mirror.borrowed.update(moved)
        return moved

    def _region(self, op: Op, outer: Adjoints) -> None:
        restored = self._mirror.restored
        undone = [k for k, var in enumerate(op.outputs) if var in restored or var in self._lasts]
        lasts = [restored.get(op.outputs[k], op.outputs[k]) for k in undone]
        if not op.is_loop:
            return self._branch(op, outer, undone, lasts)
        body, backward = op.blocks[0], ReversedLoop(op, outer, lasts)
        restored.update(zip([body.results[k] for k in undone], backward.extra))
        backward.enter(body.results)
        self._block(body, backward.adjoints)
        earlier = [restored[body.parameters[k]] for k in undone]
        mirror = backward.leave(body.parameters, earlier, op.steps_taken, op.bound)
        for k, var in zip(undone, mirror.outputs[1:]):
            if op.outputs[k] not in self._lasts:
                restored[op.inputs[k]] = var
        return None

    def _branch(self, op: Op, outer: Adjoints, undone: list[int], lasts: list[Var]) -> None:
        restored, earlier = self._mirror.restored, []

        def pull_side(side: Block, adjoints: Adjoints) -> None:
            found = []
            for k, last in zip(undone, lasts):
                restored[side.results[k]] = last
                history = next(h for h in self._mirror.histories if op.outputs[k] in h.versions)
                found.append(next(v for v, user in history.versions.items() if user is op))
            self._block(side, adjoints)
            earlier.append({var: restored.pop(var) for var in found})

        mirror = pull_branch(op, outer, pull_side)
        for var in earlier[0]:
            for side, ends in zip(mirror.blocks, earlier):
                side.results.append(ends[var])
            restored[var] = mirror.add_output(var.form)


class Reversal:
    """`anchor` is a variable that all blocks can see, from which unfilled arrays are made."""

    def __init__(self, anchor: Var) -> None:
        self.anchor = anchor

    def pull(
        self, block: Block, adjoints: Adjoints, budget: int, summed: Mapping[Op, int] | None = None
    ) -> None:
        """Append the reverse of a block that runs just before, so that its variables are at hand.

        `summed` gives, for the loops that have been reversed already, the position of their sum.
        """
        loops = sum(any(inner.is_loop for inner in walk([op])) for op in block.ops)
        budget, groups = budget // max(loops, 1), []
        for op in reversed(block.ops):
            forward = [op]
            if not op.blocks:
                pull_call(op, adjoints)
            elif summed and op in summed:
                adjoints.add(op.inputs[summed[op]], adjoints.take(op.outputs[summed[op]]))
            elif any(map(adjoints.has, op.outputs)):
                if summed is None and (k := sum_position(op)) is not None:
                    forward = self._pull_sum(op, k, adjoints, budget)
                else:
                    forward, _ = self._pull_region(op, adjoints, budget)
            groups.append(forward)
        block.ops = [op for group in reversed(groups) for op in group]

    def _pull_sum(self, loop: Op, position: int, adjoints: Adjoints, budget: int) -> list[Op]:
        unscaled, seed = Adjoints(Block()), adjoints.take_dense(loop.outputs[position])
        self._reverse_each_step(loop, position, unscaled, budget)
        for var, total in unscaled.totals.items():
            scaled = adjoints.block.compute(_scaled, seed, total)
            adjoints.add(var, scaled)
        adjoints.add(loop.inputs[position], seed)
        return unscaled.block.ops

    def _reverse_each_step(self, loop: Op, position: int, outer: Adjoints, budget: int) -> None:
        body, summed = loop.blocks[0], dict(inner_sums(loop, position))
        accumulators = Accumulators(loop, body, outer)
        adjoints, ops, body.ops = accumulators.inner, body.ops, []
        for op in ops:
            if op in summed:
                self._reverse_each_step(op, summed[op], adjoints, budget)
            else:
                body.ops.append(op)
        adjoints.block, total = Block(), body.results[position]
        adjoints.add(total, constant(total.form.dtype.type(1)))
        self.pull(body, adjoints, share_of(budget, loop.bound), summed)
        body.ops, adjoints.block = body.ops + adjoints.block.ops, body
        accumulators.carry(loop)

    def rerun(self, loop: Op, adjoints: Adjoints, budget: int) -> int:
        """Append a loop that has run before, and its reverse. Return the memory that this takes."""
        if not any(map(adjoints.has, loop.outputs)):
            return 0
        copy = copy_of(loop, {})
        copy.inputs[0], copy.blocks[0].results[0] = loop.steps_taken, constant(np.True_)
        for var, own in zip(loop.outputs, copy.outputs):
            adjoints.add(own, adjoints.take(var))
        start = len(adjoints.block.ops)
        forward, taken = self._pull_region(copy, adjoints, budget, has_run=True)
        adjoints.block.ops[start:start] = forward
        return taken

    def _planned(self, region: Op, adjoints: Adjoints, budget: int) -> tuple[_Nest, int]:
        """Choose the inner loops to run again. Also return the room that is left for tapes."""
        reruns, tails = set(_always_rerun([region])) - {region}, set[Op]()
        while True:
            nest = _Nest(self, region, adjoints, reruns, budget // 2)
            room = max(budget - nest.rerun_bytes, budget // 2)
            allowed = room // 4 * region.bound if region.bound > 1 else room
            if _split_some(region, set(nest.tapes.stored), reruns, tails):
                continue
            is_over = nest.tape_bytes > room
            if not (is_over and (costly := _costly_loops(nest.tapes, allowed))):
                return nest, room
            reruns.update(costly)

    def _pull_region(
        self, region: Op, adjoints: Adjoints, budget: int, *, has_run: bool = False
    ) -> tuple[list[Op], int]:
        """Append a region's reverse. Return the ops to run in its place, and their memory."""
        nest, room = self._planned(region, adjoints, budget)
        is_uncached = region.bound >= _MANY_STEPS and nest.tape_bytes > _CACHE_BYTES
        is_over = nest.tape_bytes > room or (is_uncached and nest.tapes.is_quicker_to_rerun)
        if region.bound == 1 or not is_over:
            return nest.install(), nest.tape_bytes + nest.rerun_bytes

        def pull_segment(part: Op, inside: Adjoints) -> None:
            pairs = zip(*([op for op in walk([top]) if op.blocks] for top in (region, part)))
            again = {copy for op, copy in pairs if op in nest.reruns}
            start = len(inside.block.ops)
            forward = _Nest(self, part, inside, again, budget // 2).install()
            inside.block.ops[start:start] = forward

        state_bytes = snapshot_bytes(region, nest.tapes.wanted)
        schedule = Schedule.within(room, region, nest.tape_bytes // region.bound, state_bytes)
        if has_run:
            schedule = schedule._replace(slots=schedule.slots + (not schedule.is_stack))
        checkpointed = Checkpointed(region, schedule, self.anchor)
        if has_run:
            checkpointed.start_only()
        else:
            checkpointed.run_forward()
        checkpointed.run_backward(adjoints, pull_segment, is_stack=schedule.is_stack or has_run)
        return checkpointed.forward.ops, schedule.nbytes + nest.rerun_bytes


def _always_rerun(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield the loops with no bound, and those that carry little and may end long before theirs."""
    for op in walk(ops):
        is_generous = op.bound > _MANY_STEPS and not op.is_counted
        is_light = sum(var.size for var in op.outputs) <= _MANY_STEPS
        if op.bound >= UNBOUNDED or (is_generous and is_light):
            yield op


def _split_some(region: Op, stored: set[Var], reruns: set[Op], tails: set[Op]) -> bool:
    """Split the loops that are run again from far more than they touch, and update the sets."""
    count, pending = len(tails), list(region.blocks)
    while pending:
        block = pending.pop()
        for op in list(block.ops):
            if op not in reruns:
                pending += op.blocks
            elif op not in tails and (steps := steps_to_split(op, stored)):
                head, tail = split(op, steps, block)
                tails.add(tail)
                reruns.update([tail], _always_rerun(head.blocks[0].ops))
    return len(tails) > count


def _scaled(seed: Any, total: Any) -> Any:
    return times_gradient(seed, total).astype(total.dtype, copy=False)


def _costly_loops(tapes: Tapes, allowed: int) -> Sequence[Op]:
    """List the loops just inside a region whose tapes have to go, for the rest to fit."""
    sizes: dict[Op | None, int] = {}
    for var in tapes.stored:
        loop = next((op for op in tapes.regions_around(var)[1:] if op.is_loop), None)
        sizes[loop] = sizes.get(loop, 0) + tapes.bytes_of(var)
    excess, found = sum(sizes.values()) - allowed, []
    for loop in sorted(sizes, key=sizes.__getitem__, reverse=True):
        if excess > 0 and loop is not None:
            found.append(loop)
            excess -= sizes[loop]
    return found
