"""The derivatives of a differential equation's solution, from further differential equations.

FLOW is the identity on the solution at some times, whichever solver found it. For few inputs its
rule solves the equation together with its sensitivities. For many it solves the adjoint equation
backwards, along the stored solution, which is stable wherever the equation is stable forwards.
Each has its own control of the error, so a derivative is accurate even where the solution rests.

The sensitivities are a FLOW too, and so is the derivative of ADJOINT, so any order follows.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.extending import stop_gradient
from lazyad.graph.record import call
from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import REAL, SCALAR, Callback, by_rows
from lazyad.implicit.derivatives import Arrays
from lazyad.implicit.hosted import hosted, solution_marker
from lazyad.implicit.jumps import may_jump
from lazyad.ops.joining import pieces_of
from lazyad.scipy.integrate.impulses import Varied, check_sides, impulses_along
from lazyad.scipy.integrate.limits import nudged
from lazyad.scipy.integrate.marching import System
from lazyad.scipy.integrate.trajectories import (
    Impulse,
    Problem,
    StepTooSmallError,
    Trajectory,
    adjoint_along,
)

#: An adjoint costs about as much as so many sensitivities, or as more of a small state.
_FEW_INPUTS, _SEVERAL_INPUTS, _SMALL_STATE = 4, 24, 2000
# The inputs of a flow: its absolute tolerance, the start and the end of the solve, the times that
# are wanted, the first state, and the parameters.
_START, _TIMES, _STATE = 1, 3, 4


class Flow(NamedTuple):
    problem: Problem
    system: System
    varied: Varied | None = None


def _solved(
    flow: Flow, atol: Any, start: Any, end: Any, times: Any, *rest: Any
) -> tuple[Trajectory, Sequence[Impulse]]:
    problem, varied = flow.problem, flow.varied
    if np.isnan(end):
        raise problem.refusal("the solver failed", "Look at its message or its warning.")
    found = problem.trajectory(flow.system, atol, start, end, times, *rest)
    if varied is None:
        return found, ()
    if (found.direction * times < found.start - 1e-8 * (found.end - found.start)).any():
        raise problem.refusal("a time lies before the start", "Solve towards it from the start.")
    return found, impulses_along(problem, varied, found)


def _failure(problem: Problem, error: StepTooSmallError) -> Exception:
    return problem.refusal(
        f"the step became too small at t = {error.args[0]:.6g}",
        "The solution or its derivative may be infinite there, or the tolerance out of reach.",
    )


def values(flow: Flow, *inputs: Any) -> tuple[Any]:
    try:
        found, impulses = _solved(flow, *inputs)
        if impulses:  # now that they are known, the tangents can take them
            ends = found.direction * found.start, found.direction * found.end
            given = inputs[0], *ends, found.times(), found.y0, found.params, impulses
            found = Trajectory(flow.problem, flow.system, *given)
        return (found.at(inputs[_TIMES]),)
    except StepTooSmallError as error:
        raise _failure(flow.problem, error) from None


def _adjoint(flow: Flow, positions: tuple[int, ...], seeds: Any, *inputs: Any) -> tuple[Any]:
    try:
        found, impulses = _solved(flow, *inputs)
        given = positions, inputs[0], inputs[_TIMES], seeds, impulses
        return (adjoint_along(found, flow.problem, *given),)
    except StepTooSmallError as error:
        raise _failure(flow.problem, error) from None


def differentiable(flow: Flow, states: Any, *inputs: Any) -> Any:
    """Give the states, which have a row for each time, the derivatives of the solution."""
    return call(FLOW, states, *inputs, flow=flow)


def solution(flow: Flow, *inputs: Any, is_effect: bool = False) -> Any:
    form = Form((len(inputs[_TIMES]), len(inputs[_STATE])), REAL)
    (states,) = hosted(values, [flow], [form], *inputs, is_effect=is_effect)
    return differentiable(flow, states, *inputs)


def _with_tangents(f: Callback, size: int, positions: Sequence[int], t: Any, *args: Any) -> Arrays:
    """The slopes of the state and of its tangents. The parameters' own tangents come last."""
    count = len(args) - len(positions)
    (state, *params), tangents = args[:count], args[count:]
    directions = state[size:].reshape(-1, size), *tangents
    slope, slopes = f.pushed((t, state[:size], *params), [1, *positions], directions)
    return [np.concatenate([slope, slopes.ravel()])]


def _extended(
    flow: Flow, positions: Sequence[int], directions: Any, inputs: Sequence[Any]
) -> tuple[Flow, Sequence[Any]]:
    """Add to a flow its tangent along each direction: a row over y0 and the chosen parameters."""
    atol, start, end, times, y0, *params = inputs
    chosen = [y0, *(params[k - 2] for k in positions)]
    parts = pieces_of(directions, [x.size for x in chosen], 1)
    first, *tangents = (
        part.reshape(len(part), *x.shape).astype(x.dtype) for part, x in zip(parts, chosen)
    )
    # A tangent is as accurate as the state would be if a large input changed by its own size.
    sizes = np.maximum(np.abs(np.concatenate([np.ravel(stop_gradient(x)) for x in chosen])), 1)
    units = np.max(np.abs(stop_gradient(directions)) / sizes, 1)
    atol = np.concatenate([atol, np.ravel(units[:, None] * atol)])
    state = np.concatenate([y0, first.ravel()])
    examples = start, state, *params, *tangents
    rhs = flow.system.rhs.derived(_with_tangents, examples, len(y0), tuple(positions))
    system = flow.system._replace(rhs=rhs, is_strict=True)
    varied = Varied(flow.system.rhs, tuple(positions), len(y0), len(params))
    return Flow(flow.problem, system, varied), (atol, start, end, times, state, *params, *tangents)


def _by_sensitivities(
    flow: Flow, positions: Sequence[int], skipped: int, g: Any, inputs: Sequence[Any]
) -> Any:
    size = len(inputs[_STATE])
    total = size + sum(inputs[_STATE + k - 1].size for k in positions)
    extended, given = _extended(flow, positions, np.eye(total - skipped, total, skipped), inputs)
    slopes = solution(extended, *given)[:, size:].reshape(len(g), -1, size)
    found = np.moveaxis(slopes, 1, 0).reshape(total - skipped, -1) @ g.ravel()
    return np.concatenate([np.zeros(skipped), found])


def _by_adjoint(flow: Flow, positions: tuple[int, ...], g: Any, inputs: Sequence[Any]) -> Any:
    problem, system, y0, params = flow.problem, flow.system, inputs[_STATE], inputs[_STATE + 1 :]
    # The user's own solution serves, unless only its steps are accurate, and not what lies between.
    if problem.method == "Radau" or not problem.primal:
        system = system._replace(is_strict=True)
    flow = Flow(problem, system, Varied(system.rhs, positions, len(y0), len(params)))
    form = Form((len(y0) + sum(params[k - 2].size for k in positions),), REAL)
    (found,) = hosted(_adjoint, [flow, positions], [form], g, *inputs)
    return call(ADJOINT, found, g, *inputs, flow=flow, positions=positions)


def _gradients(flow: Flow, wanted: Sequence[bool], g: Any, states: Any, *inputs: Any) -> Arrays:
    """Give the gradient of `sum(g * states)` in each input that is wanted."""
    atol, start, end, times, y0, *params = inputs
    rhs, found = flow.system.rhs, list[Any]([None] * len(inputs))
    rhs.verify()
    if not g.size:
        return found
    if wanted[_TIMES]:
        rows, given = (
            (True, True, *(False for _ in params)),
            (nudged(times, start), states, *params),
        )
        found[_TIMES] = np.sum(g * rhs.derive(by_rows, [rows], *given)[0], 1)
        if may_jump(rhs, (1,), (start, y0, *params)):
            found[_TIMES] *= hosted(check_sides, (flow.problem, rhs), [SCALAR], atol, *given)[0]
    positions = tuple(k for k, is_wanted in enumerate(wanted[_STATE + 1 :], 2) if is_wanted)
    sizes = [len(y0), *(params[k - 2].size for k in positions)]
    skipped = 0 if wanted[_START] or wanted[_STATE] else len(y0)
    if not (count := sum(sizes) - skipped):
        return found
    if count <= _FEW_INPUTS or (count <= _SEVERAL_INPUTS and count * len(y0) <= _SMALL_STATE):
        joined = _by_sensitivities(flow, positions, skipped, g, inputs)
    else:
        joined = _by_adjoint(flow, positions, g, inputs)
    found[_STATE], *parts = pieces_of(joined, sizes, 0)
    for k, part in zip(positions, parts):
        found[_STATE + k - 1] = part.reshape(params[k - 2].shape)
    if wanted[_START]:
        found[_START] = -(found[_STATE] @ rhs(nudged(start, end), y0, *params)[0])
    return found


def _flow_rule(wanted: Sequence[bool], g: Any, y: Any, _: Any, *inputs: Any, flow: Flow) -> Arrays:
    return [None, *_gradients(flow, wanted[1:], g, y, *inputs)]


def _adjoint_rule(
    wanted: Sequence[bool],
    c: Any,
    y: Any,
    _: Any,
    g: Any,
    *inputs: Any,
    flow: Flow,
    positions: Sequence[int],
) -> Arrays:
    """The adjoint of g, times c, is g times the solution's tangent along c."""
    extended, given = _extended(flow, positions, c[None], inputs)
    states, size = solution(extended, *given), g.shape[1]
    others = [*wanted[2:], *(False for _ in positions)]
    seeds = np.concatenate([np.zeros(g.shape), g], 1)
    found = _gradients(extended, others, seeds, states, *given)[: len(inputs)]
    found[_STATE] = None if found[_STATE] is None else found[_STATE][:size]
    return [None, states[:, size:], *found]


def flow(states: Any, *inputs: Any, flow: Flow) -> Any:
    return states


def adjoint(gradient: Any, *inputs: Any, flow: Flow, positions: Sequence[int]) -> Any:
    return gradient


FLOW = solution_marker(flow, _flow_rule)
ADJOINT = solution_marker(adjoint, _adjoint_rule)
