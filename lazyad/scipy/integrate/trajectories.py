"""Solutions of a differential equation on plain arrays, and the adjoint equation along them."""

from collections.abc import Callable, Hashable, Sequence
from functools import partial, reduce
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import user_location
from lazyad.graph.state import local
from lazyad.implicit.hosted import no_gradient
from lazyad.scipy.integrate.control import ZERO
from lazyad.scipy.integrate.marching import (
    WINDOW,
    Controls,
    Piece,
    System,
    backward_runner,
    forward_runner,
)
from lazyad.scipy.integrate.newton_matrices import LARGEST_INVERTED, SparseJacobian, probed_pattern
from lazyad.scipy.integrate.steppers import stepper_named

#: Past this, a trajectory keeps only the state from which each run can be repeated.
_KEPT_BYTES = 1 << 27
#: Explicit methods are this much more accurate for a derivative. Radau's estimate is cautious.
_TIGHTER = 0.1


class StepTooSmallError(ArithmeticError):
    """A solver has given up."""


class Impulse(NamedTuple):
    """A jump of the right-hand side, at a time that varies."""

    #: Times the direction.
    time: Any
    #: The slope before it, less the slope after it.
    change: Any
    #: The gradient of its time: in the state, and in each parameter that varies.
    delays: Sequence[Any]

    def on_tangents(self, state: Any, params: Sequence[Any]) -> Any:
        """Return a state with its tangents after the jump. The parameters' tangents come last."""
        size, count = len(self.change), len(self.delays) - 1
        rows = state[size:].reshape(-1, size)
        tangents = rows, *params[len(params) - count :]
        delay = sum(x.reshape(len(rows), -1) @ d.ravel() for x, d in zip(tangents, self.delays))
        return np.concatenate([state[:size], (rows + np.outer(delay, self.change)).ravel()])

    def on_adjoint(self, y: Any, total: Any) -> tuple[Any, Any]:
        of_state, *others = (y @ self.change * delay.ravel() for delay in self.delays)
        return y + of_state, total + np.concatenate(others) if others else total


def remembered(memo: dict[Any, Any], name: Hashable, arrays: Sequence[Any], compute: Any) -> Any:
    """Return `compute()`, or what it gave for the same name and arrays the last time."""
    key = [np.asarray(array).tobytes() for array in arrays]
    if (entry := memo.get(name)) is None or entry[0] != key:
        memo.pop(name, None)
        entry = memo[name] = key, compute()
    return entry[1]


class Problem:
    """The settings of one call of a solver, and its latest solutions, which several nodes share."""

    def __init__(self, name: str, method: str | None, rtol: Any, options: dict[str, Any]) -> None:
        #: The method is None if it is to be explicit until the equation turns out to be stiff.
        self.name, self.method, self.rtol, self.location = name, method, rtol, user_location()
        self.longest = np.float64(options.get("max_step", np.inf))
        self.first_step, self.pattern = options.get("first_step"), options.get("pattern")
        self.is_hot = bool(local.state.scope and local.state.scope.is_staging)
        #: The system, and its tolerance, if a stepper of ours gives the user's values.
        self.primal: tuple[System, Any] | None = None
        self.memo: dict[Any, Any] = {}

    def refusal(self, cause: str, remedy: str) -> Exception:
        return no_gradient(self.name, cause, remedy, self.location)

    def sparse(self, system: System, method: str, t: Any, y: Any, params: Sequence[Any]) -> Any:
        """Return what computes the Jacobian, if that is large and sparse."""
        if method != "Radau" or system.block <= LARGEST_INVERTED:
            return None

        def find() -> Any:
            pattern = None if system.is_complex else self.pattern
            if pattern is None:
                given = t, y[: system.block], *params[: system.base_params]
                pattern = probed_pattern(system.base, *given)
            return None if pattern is None else SparseJacobian(pattern)

        return remembered(self.memo, "sparse", (), find)

    def budget(self, system: System, stops: int) -> float:
        """Return how many explicit steps take about as long as a whole implicit solve."""
        return np.inf if self.method else 1000 + 2 * stops + min(system.block**2, 20_000) // 2

    def controls(self, method: str, direction: Any, atol: Any, is_tighter: bool) -> Controls:
        rtol = self.rtol[None].repeat(len(atol) // len(self.rtol), 0).ravel()
        if is_tighter and method != "Radau":
            rtol, atol = np.maximum(_TIGHTER * rtol, np.minimum(rtol, 1e-13)), _TIGHTER * atol
        return Controls(direction, self.longest, rtol, np.array(atol))

    def trajectory(
        self, system: System, atol: Any, start: Any, end: Any, times: Any, y0: Any, *params: Any
    ) -> "Trajectory":
        """Solve from `start` to `end`, and if the system is strict, as far as the times reach."""
        marks = times
        if system.is_strict and self.primal:
            base = y0[: system.block], *params[: system.base_params]
            marks = self.trajectory(*self.primal, start, end, times, *base).times()
        if system.is_strict and len(times):
            farthest = times[np.argmax(np.abs(times - start))]
            end = farthest if abs(farthest - start) > abs(end - start) else end
        solve = partial(Trajectory, self, system, atol, start, end, marks, y0, params)
        found: Trajectory = remembered(self.memo, system, (atol, start, end, y0, *params), solve)
        return found


class Trajectory:
    @np.errstate(all="ignore")
    def __init__(
        self,
        problem: Problem,
        system: System,
        atol: Any,
        start: Any,
        end: Any,
        marks: Any,
        y0: Any,
        params: Sequence[Any],
        impulses: Sequence[Impulse] = (),
    ) -> None:
        # A plan's buffers are reused, and a trajectory outlives the call.
        self.system, self.y0, self.params = system, np.array(y0), [p.copy() for p in params]
        self.direction = direction = np.float64(1 if end >= start else -1)
        self.start, self.end = t, end = direction * start, direction * end
        self.method = problem.method or "RK45"
        self.meshes: list[Any] = []
        self.pieces: list[Piece | Callable[[], Piece]] = []
        marks = np.sort(direction * marks) if system.is_strict else marks[:0]
        h = np.float64(1e-5 * (end - t) if system.is_strict else problem.first_step or 0)
        state = [t, h, self.y0, *stepper_named(self.method).first_memory(y0)]
        budget, kept, pending = problem.budget(system, len(marks)), 0, list(impulses[::-1])
        while state[0] < end:
            while pending and pending[-1].time <= state[0]:
                y = pending.pop().on_tangents(state[2], self.params)
                state[2:] = y, *stepper_named(self.method).first_memory(y)
            stop = min(pending[-1].time, end) if pending else end
            if budget < 0:
                self.method, budget = "Radau", np.inf
                state[3:] = stepper_named("Radau").first_memory(y0)
            window = np.full(WINDOW, stop)
            ahead = marks[marks.searchsorted(state[0], "right") :][:WINDOW]
            window[: len(ahead)] = np.minimum(ahead, stop)
            sparse = problem.sparse(system, self.method, start, y0, self.params)
            runner = forward_runner(system, self.method, sparse, len(state))
            controls = problem.controls(self.method, direction, atol, system.is_strict)
            run = partial(runner.chosen(problem.is_hot), window, *controls, *state, *self.params)
            attempts, is_fine, count, mesh, terms, *state = run()
            if not is_fine:
                raise StepTooSmallError(direction * state[0])
            budget, kept = budget - attempts, kept + terms.nbytes
            if count:
                self.meshes.append(mesh[: count + 1])
                is_kept = kept <= _KEPT_BYTES
                self.pieces.append(Piece(count, mesh, terms) if is_kept else partial(_again, run))

    def times(self) -> Any:
        return self.direction * np.concatenate([[self.start], *(m[1:] for m in self.meshes)])

    def piece(self, position: int) -> Piece:
        found = self.pieces[position]
        return found if isinstance(found, Piece) else found()

    def _owners(self, times: Any) -> Any:
        return np.searchsorted([mesh[-1] for mesh in self.meshes[:-1]], times)

    def at(self, times: Any) -> Any:
        times = self.direction * times
        if len(self.pieces) < 2:
            return self.piece(0).at(times) if self.pieces else np.tile(self.y0, (len(times), 1))
        found, owners = np.empty((len(times), len(self.y0))), self._owners(times)
        order = np.argsort(owners, kind="stable")
        for chosen in np.split(order, np.flatnonzero(np.diff(owners[order])) + 1):
            if len(chosen):
                found[chosen] = self.piece(owners[chosen[0]]).at(times[chosen])
        return found

    def sizes(self) -> Any:
        """Return about the greatest size that each element of the state reaches."""
        kept = [piece for piece in self.pieces if isinstance(piece, Piece)]
        reached = (np.abs(piece.terms[: piece.count, 0]).max(0) for piece in kept)
        return reduce(np.maximum, reached, np.abs(self.y0))


@np.errstate(all="ignore")
def adjoint_along(
    forward: Trajectory,
    problem: Problem,
    positions: tuple[int, ...],
    atol: Any,
    times: Any,
    seeds: Any,
    impulses: Sequence[Impulse],
) -> Any:
    """Return the gradient of `sum(seeds * forward.at(times))` in y0 and the chosen parameters."""
    system, params, direction = forward.system, forward.params, forward.direction
    chosen = [params[k - 2] for k in positions]
    size, strength = sum(p.size for p in chosen), np.abs(seeds).max(initial=0)
    if not 0 < strength < np.inf:
        return np.full(seeds.shape[1] + size, strength * 0)
    stops, jumps = _merged(-(direction * times).clip(forward.start, forward.end), seeds / strength)
    # As for sensitivities, errors count as they would if a large input changed by its own size.
    least, sizes = atol.min(), forward.sizes()
    largest = max([1.0, *(np.abs(p).max(initial=0) for p in chosen)])
    floor = least / largest + 1e-290
    controls = problem.controls(forward.method, direction, least / np.maximum(sizes, 1), False)
    method, steps = forward.method, sum(map(len, forward.meshes))
    # Each jump starts a transient, which a higher order follows in far fewer steps.
    if method == "RK45" and problem.rtol[0] <= 1e-6:
        method = "DOP853"
    budget = problem.budget(system, len(stops) + steps)
    room = min(WINDOW // 4, max(4, 20_000 // len(sizes)))
    # The time is t, plus a remainder that its rounding has lost.
    total, t, rest, h, y = np.zeros(max(size, 1)), stops[0], ZERO, ZERO, jumps[0]
    pending = [impulse for impulse in impulses if -impulse.time > t]
    for position in reversed(range(len(forward.pieces))):
        piece, last = None, -forward.meshes[position][0]
        while (t, rest) < (last, 0):
            piece = piece or forward.piece(position)
            end = min(-pending[-1].time, last) if pending else last
            if not h:
                step = piece.step_of(-t)
                h = piece.mesh[step + 1] - piece.mesh[step]
            method = "Radau" if budget < 0 else method
            sparse = problem.sparse(system, method, direction * forward.start, forward.y0, params)
            run = backward_runner(system, method, sparse, positions).chosen(problem.is_hot)
            first = stops.searchsorted(t, "left" if rest < 0 else "right")
            given = *piece, *controls, floor, *_window(stops, jumps, first, end, room)
            attempts, is_fine, _, total, t, rest, h, y = run(*given, total, t, rest, h, y, *params)
            budget -= attempts
            if not is_fine:
                raise StepTooSmallError(-direction * t)
            while pending and (t, rest) >= (-pending[-1].time, 0):
                y, total = pending.pop().on_adjoint(y, total)
    return strength * np.concatenate([y, total[:size]])


def _merged(stops: Any, jumps: Any) -> tuple[Any, Any]:
    """Sort the stops, and add up the jumps of those that coincide."""
    order = stops.argsort()
    stops, jumps = stops[order], jumps[order]
    if (is_new := stops[1:] > stops[:-1]).all():
        return stops, jumps
    firsts = np.flatnonzero(np.r_[True, is_new])
    return stops[firsts], np.add.reduceat(jumps, firsts)


def _window(stops: Any, jumps: Any, first: int, end: Any, room: int) -> tuple[Any, Any, Any]:
    """Return the stops from the first, their jumps, and which is the last. `end` is a stop too."""
    count = min(stops.searchsorted(end, "right") - first, room)
    ahead, added = np.full(room, end), np.zeros((room, jumps.shape[1]))
    ahead[:count], added[:count] = stops[first : first + count], jumps[first : first + count]
    is_complete = count == room or (count and ahead[count - 1] == end)
    return ahead, added, np.int64(count - 1 if is_complete else count)


@np.errstate(all="ignore")
def _again(run: Callable[[], Sequence[Any]]) -> Piece:
    return Piece(*run()[2:5])
