"""Reversing a loop whose tapes would not fit, or whose length has no bound.

The steps are cut into segments that are short enough to tape. The forward pass only stores the
state at the start of some segments, as snapshots. The backward pass takes the segments from the
last: it restores the state, runs the segment with tapes, and reverses it.

If there is a slot for every segment, that is all. If not, the snapshots form a stack. The forward
pass fills half of it, evenly if the length is known and else from the start. To reach a segment,
the backward pass advances from the top snapshot and pushes more on the way, at the binomial
positions of Griewank and Walther's Revolve. Any length then fits, and the work per step grows only
with its logarithm.
"""

from collections.abc import Callable, Sequence
from math import isqrt
from typing import Any, NamedTuple

import numpy as np

from lazyad.ops.control.adjoints import Adjoints, ReversedLoop
from lazyad.ops.control.blocks import Block, Op, Var, constant, copy_of, integer, loop_body
from lazyad.ops.control.dependence import needed_for, value_edges
from lazyad.ops.control.primitives import UNBOUNDED, record_loop
from lazyad.ops.control.splitting import as_state_of, goes_on_after, part_of

# A segment's tapes should stay in the cache, and be long enough to outweigh a snapshot.
_SMALL_TAPE, _CACHED_TAPE = 1 << 18, 8 << 20
_SNAPSHOTS_PER_TAPE = 16
_FEWEST_SLOTS, _MOST_SLOTS = 3, 1 << 14


def _ceiling(a: Any, b: int) -> Any:
    return (a + (b - 1)) // b


class Schedule(NamedTuple):
    #: The steps in a segment.
    length: int
    slots: int
    #: The forward pass stores at most `early` snapshots, `stride` segments apart.
    early: int
    stride: int
    #: There are fewer slots than segments.
    is_stack: bool
    #: The memory that it takes, for the snapshots and one segment's tapes.
    nbytes: int

    @classmethod
    def within(cls, budget: int, loop: Op, step_bytes: int, state_bytes: int) -> "Schedule":
        step_bytes, state_bytes, bound = max(step_bytes, 1), state_bytes + 8, loop.bound
        tape = max(_SMALL_TAPE, _SNAPSHOTS_PER_TAPE * state_bytes)
        if bound < UNBOUNDED:  # this leaves snapshots and tapes the same size, and their sum least
            tape = max(tape, isqrt(bound * step_bytes * state_bytes))
            least = (bound * state_bytes * 5 // (budget * 4) + 1) * step_bytes  # for a slot each
            if max(least, 8 * state_bytes) <= 2 * _CACHED_TAPE:
                tape = min(tape, max(least, _CACHED_TAPE))
        length = min(max(min(tape, budget // 2) // step_bytes, 1), bound)
        slots = min(max((budget - length * step_bytes) // state_bytes, _FEWEST_SLOTS), _MOST_SLOTS)
        segments = _ceiling(bound, length)
        slots, is_stack = min(slots, segments), slots < segments
        early = slots // 2 if is_stack else slots
        stride = _ceiling(segments, early) if loop.is_counted and bound < UNBOUNDED else 1
        nbytes = length * step_bytes + slots * state_bytes
        return cls(length, slots, early, stride, is_stack, nbytes)


def snapshot_bytes(loop: Op, wanted: Sequence[Var]) -> int:
    """Measure the carried values that these variables follow from. The rest end up as dead code."""
    needed = needed_for(wanted, value_edges([loop]))
    return sum(var.nbytes for var in loop.blocks[0].parameters[1:] if var in needed)


def _distance(segments: Any, free: Any) -> Any:
    """Say how many of the segments to be reversed to skip, before taking one of the free slots."""

    # With s snapshots and r passes, C(s + r, s) segments can be reversed.
    def step(r: Any, two_fewer: Any, one_fewer: Any, reach: Any) -> tuple[Any, ...]:
        further = reach * (free + r + 1) // (r + 1)
        return further < segments, one_fewer, reach, further

    _, two_fewer, one_fewer, reach = record_loop(UNBOUNDED, step, list(map(np.int64, (0, 0, 1))))
    return np.maximum(np.maximum(two_fewer, segments - (reach - one_fewer)), 1)


class Checkpointed:
    def __init__(self, loop: Op, schedule: Schedule, anchor: Var) -> None:
        self._loop, self._schedule = loop, schedule
        self.forward = Block()
        forms = [var.form for var in loop.outputs]
        #: For each slot, the number of its segment and then the state.
        self._stack = [self.forward.unfilled(anchor, [schedule.slots], form) for form in forms]
        self._depth, self._steps = integer(1), loop.inputs[0]

    def _push(
        self, block: Block, stack: Sequence[Var], slot: Var, segment: Var, carried: Sequence[Var]
    ) -> list[Var]:
        values = [segment, *carried[1:]]
        return [block.write(array, [slot], value) for array, value in zip(stack, values)]

    def _restore(self, block: Block, stack: Sequence[Var], slot: Var) -> list[Var]:
        """Return the first values for a loop that starts at a snapshot, lined up as its inputs."""
        first = [block.read(array, [slot]) for array in stack]
        return as_state_of(self._loop, first)

    def _rerun(self, block: Block, first: Sequence[Var], steps: Var, bound: int) -> Op:
        start = block.compute(lambda segment: segment * self._schedule.length, first[0])
        part = copy_of(part_of(self._loop, start, steps, first[1:], bound), {})
        part.blocks[0].results[0] = constant(np.True_)
        return part

    def start_only(self) -> None:
        """Leave the whole forward pass to the backward one, for a loop that has run already."""
        zero = integer(0)
        self._stack = self._push(self.forward, self._stack, zero, zero, self._loop.inputs)

    def run_forward(self) -> None:
        """Run the loop, defining its outputs, and take the early snapshots."""
        loop, (length, _, early, stride, *_) = self._loop, self._schedule
        steps, count, span = loop.inputs[0], len(loop.inputs), stride * length
        body = loop_body(var.form for var in (*loop.outputs, *self._stack))
        slot, *carried = body.parameters[: count + 1]
        segment, start = body.stage(lambda slot: (slot * stride, slot * span), slot)
        stack = self._push(body, body.parameters[count + 1 :], slot, segment, carried)
        is_open = early * span < loop.bound  # the last part then takes all the remaining steps

        def steps_of(slot: Any, start: Any, steps: Any) -> Any:
            most = np.minimum(steps - start, span)
            return np.where(slot == early - 1, steps - start, most)[()] if is_open else most

        own_steps = body.compute(steps_of, slot, start, steps)
        bound = loop.bound if is_open else span
        body.ops.append(part := part_of(loop, start, own_steps, carried[1:], bound))
        goes_on = goes_on_after(part)
        taken = body.compute(np.add, start, part.outputs[0])
        body.results = [goes_on, taken, *part.outputs[1:count], *stack]
        parts = self.forward.compute(lambda n: np.minimum(_ceiling(n, span), early), steps)
        first = [integer(0), *loop.inputs[1:], *self._stack]
        self._depth, *outputs = self.forward.loop(parts, first, body, early).outputs
        for var, value in zip(loop.outputs, outputs):
            self.forward.bind(var, value)
        self._stack, self._steps = outputs[count:], loop.steps_taken

    def run_backward(
        self, outer: Adjoints, pull: Callable[[Op, Adjoints], None], *, is_stack: bool
    ) -> None:
        """Append the reversed loop. `pull` runs a segment with tapes, and reverses it."""
        length = self._schedule.length
        segments = outer.block.compute(lambda n: _ceiling(n, length), self._steps)
        top = outer.block.compute(lambda depth: depth - 1, self._depth)
        backward = ReversedLoop(self._loop, outer, [top, *self._stack] if is_stack else [])
        body, stack, extra = backward.body, self._stack, []
        slot = segment = body.compute(lambda n, k: n - 1 - k, segments, backward.counter)
        if is_stack:
            slot, *stack = self._advance(body, backward.extra, segment)
            extra = [body.compute(lambda slot: slot - 1, slot), *stack]
        first = [segment, *self._restore(body, stack, slot)[1:]]
        steps = body.compute(lambda n, k: np.minimum(n - k * length, length), self._steps, segment)
        part = self._rerun(body, first, steps, length)
        backward.enter(as_state_of(self._loop, part.outputs))
        pull(part, backward.adjoints)
        backward.leave(first, extra, segments, _ceiling(self._loop.bound, length))

    def _advance(self, block: Block, stack: Sequence[Var], target: Var) -> list[Var]:
        """Push snapshots until the top one is the target's. `stack` begins with the top slot."""
        length, slots = self._schedule[:2]
        body = loop_body(var.form for var in stack)
        top, *arrays = body.parameters[1:]
        first = self._restore(body, arrays, top)

        def leap(top: Any, segment: Any, target: Any) -> tuple[Any, ...]:
            distance = _distance(target - segment + 1, slots - 1 - top)
            return distance * length, segment + distance, top + 1, segment + distance < target

        steps, reached, above, goes_on = body.stage(leap, top, first[0], target)
        body.ops.append(part := self._rerun(body, first, steps, self._loop.bound))
        body.results = [goes_on, above, *self._push(body, arrays, above, reached, part.outputs)]
        most = block.compute(
            lambda segment, target: (segment < target) * np.int64(slots),
            block.read(stack[1], stack[:1]),
            target,
        )
        return block.loop(most, stack, body, slots).outputs[1:]
