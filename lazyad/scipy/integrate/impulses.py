"""What a jump of the right-hand side does to derivatives, if its time varies.

If the jump comes later by dt, the state is changed by dt times the slope before it less the slope
after it. A first derivative takes that impulse. A higher one is refused.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.implicit.callbacks import Callback
from lazyad.implicit.jumps import moving_jumps
from lazyad.implicit.surfaces import normal_of
from lazyad.scipy.integrate.limits import nudged
from lazyad.scipy.integrate.trajectories import Impulse, Problem, Trajectory

_SPLIT = "Solve up to that time or event, and go on with a second solve and a smooth function."


class Varied(NamedTuple):
    """An equation that is being differentiated. Its state and parameters lead those of a flow."""

    rhs: Callback
    #: Of the arguments that vary, other than the state.
    positions: tuple[int, ...]
    size: int
    params: int


@np.errstate(all="ignore")
def impulses_along(problem: Problem, varied: Varied, found: Trajectory) -> list[Impulse]:
    rhs, positions, size, count = varied
    params, direction, chosen = found.params[:count], found.direction, (1, *positions)

    def path(places: Any) -> list[Any]:
        inside = np.clip(places, nudged(found.start, found.end), nudged(found.end, found.start))
        rows = found.at(direction * places)[:, :size]
        return [(t, y, *params) for t, y in zip(direction * inside, rows)]

    impulses, example = [], (found.start, found.y0[:size], *params)
    for ends in moving_jumps(rhs, chosen, example, path, lambda: direction * found.times()):
        before, after = path(np.array(ends))
        cause = f"its right-hand side, or a derivative of that, jumps at t = {after[0]:.6g}"
        if rhs is not found.system.base:
            raise problem.refusal(f"{cause}, so that only a first derivative is known", _SPLIT)
        if (normal := normal_of(rhs, chosen, before, after)) is None:
            raise problem.refusal(f"{cause}, a time that varies in a way that is not known", _SPLIT)
        slopes = [rhs.run(*args)[0] for args in (before, after)]
        arriving, leaving = (normal[0] + normal[1] @ slope for slope in slopes)
        if not arriving or leaving / arriving < -1e-6:
            raise problem.refusal(f"{cause}, where the solution grazes or slides along it", _SPLIT)
        delays = [-part / arriving for part in normal[1:]]
        impulses.append(Impulse(ends[1], slopes[0] - slopes[1], delays))
    return impulses


@np.errstate(all="ignore")
def check_sides(
    problem: Problem, rhs: Callback, atol: Any, times: Any, states: Any, *params: Any
) -> Sequence[float]:
    """Raise if a state is so near to a jump that it is not known which slope it has."""
    weights = 10 * np.cos(1 + np.arange(states.shape[1]) ** 1.5)
    for t, y in zip(times, states):
        step = weights * (atol + problem.rtol.max() * np.abs(y))

        def path(places: Any, t: Any = t, y: Any = y, step: Any = step) -> list[Any]:
            return [(t, y + place * step, *params) for place in places]

        for _ in moving_jumps(rhs, (1,), (t, y, *params), path, lambda: np.array([-1.0, 1.0])):
            cause = f"at t = {t:.6g}, which varies, the state is at a jump of the right-hand side"
            raise problem.refusal(cause, "Give each solve a function that is smooth at its event.")
    return (1.0,)
