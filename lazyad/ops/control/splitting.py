"""Running only some of a loop's steps.

An inner loop that is run again has to be given its arrays as they were, whole. That is far too much
if it usually stops after touching a few elements. Its first steps are then split off, as a loop
with a small bound that is taped like any other. The rest go in a branch, which copies the arrays
only after enough steps to pay for that.
"""

from collections.abc import Container, Sequence

import numpy as np

from lazyad.ops.control.blocks import (
    Block,
    Op,
    Var,
    constant,
    copy_of,
    free_in,
    integer,
    rename,
    walk,
)
from lazyad.ops.control.primitives import FLAG, STEP

# About this many elements are copied in the time of one step on single elements.
_COPIED_PER_STEP = 64
_FEWEST_STEPS, _MOST_STEPS = 8, 1024


def part_of(loop: Op, start: Var, steps: Var, first: Sequence[Var], bound: int) -> Op:
    """Return a copy of a loop that runs only the steps from `start` on."""
    copy = copy_of(loop, {}, has_effects=True)
    copy.recipe = copy.recipe._replace(params={**copy.params, "bound": bound})
    copy.inputs, body, head = [steps, *first], copy.blocks[0], Block()
    number, body.parameters[0] = body.parameters[0], Var(STEP)
    head.bind(number, head.compute(np.add, start, body.parameters[0]))
    body.ops[:0] = head.ops
    return copy


def goes_on_after(loop: Op) -> Var:
    """Make a loop tell whether its last step would have gone on."""
    body, yes = loop.blocks[0], constant(np.True_)
    if loop.is_counted:
        return yes
    body.parameters.append(Var(FLAG))
    body.results.append(body.results[0])
    loop.inputs.append(yes)
    return loop.add_output(FLAG)


def as_state_of(loop: Op, variables: list[Var]) -> list[Var]:
    """Between two parts a carried value has an adjoint, even if its first or its last has none."""
    for k in loop.active_positions:
        variables[k].is_active = True
    return variables


def steps_to_split(loop: Op, stored: Container[Var]) -> int:
    """Return how many steps are worth a copy of what is stored for a loop, or 0 if few are."""
    given = [var.size for var in (*loop.inputs, *free_in(loop.blocks)) if var in stored]
    calls = [op for op in walk(loop.blocks[0].ops) if not op.blocks]
    parts = (op.inputs[1:2] if op.operator.in_place else op.outputs for op in calls)
    touched = max((var.size for part in parts for var in part if not _is_alias(var)), default=1)
    steps = min(max(given, default=0) // max(_COPIED_PER_STEP, 4 * touched), _MOST_STEPS)
    return steps if _FEWEST_STEPS <= steps < loop.bound else 0


def _is_alias(var: Var) -> bool:
    return var.op is not None and var.op.operator.family in ("identity", "view")


def split(loop: Op, steps: int, around: Block) -> tuple[Op, Op]:
    """Replace a loop of a block by its first steps and a branch. Return both new loops."""
    new, count, limit = Block(), len(loop.outputs), integer(steps)
    most = new.compute(np.minimum, loop.inputs[0], limit)
    new.ops.append(head := part_of(loop, integer(0), most, loop.inputs[1:], steps))
    state, goes_on = as_state_of(loop, head.outputs[:]), goes_on_after(head)
    done, rest = Block(), Block()
    left = rest.compute(np.subtract, loop.inputs[0], limit)
    tail = part_of(loop, limit, left, state[1:], loop.params["bound"])
    # With names of its own for the arrays, the side stores them only when it runs.
    own = {var: var.like() for var in (*state[1:], *free_in(tail.blocks))}
    for var, copy in own.items():
        rest.bind(copy, var)
    rename(tail.blocks[0], own)
    tail.inputs[1:] = map(own.__getitem__, state[1:])
    rest.ops.append(tail)
    done.results = state
    rest.results = [rest.compute(np.add, limit, tail.outputs[0]), *tail.outputs[1:count]]
    is_unfinished = new.compute(lambda a, b, c: a & (b > c), goes_on, loop.inputs[0], limit)
    branch = new.branch(is_unfinished, [done, rest], ())
    branch.outputs = loop.outputs
    for var in loop.outputs:
        var.op = branch
    k = around.ops.index(loop)
    around.ops[k : k + 1] = new.ops
    return head, tail
