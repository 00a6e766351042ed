"""Runs of steps: forwards, keeping each step's polynomial, and backwards along those.

A run has arrays of fixed sizes, so that it compiles to one native function, and Python strings runs
together. A run goes through NumPy until so many steps of its kind have been taken that compiling
pays, or under `jit` is compiled at once. Times are multiplied by the direction of the solve.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from lazyad.implicit.callbacks import Callback, Staged, pulled_back
from lazyad.implicit.derivatives import Arrays, linearized
from lazyad.optimize.vectors import as_vector
from lazyad.scipy.integrate.control import ZERO, pick, renewed, repeat, rms
from lazyad.scipy.integrate.newton_matrices import LARGEST_INVERTED, dense_jacobian
from lazyad.scipy.integrate.steppers import Equation, first_step, stepper_named

#: How many marks or stops a run is given.
WINDOW = 256
_ATTEMPTS_BEFORE_COMPILING = 1000
_TINY = 1e-290


class System(NamedTuple):
    """An equation y' = rhs(t, y, *params), which may extend another by its sensitivities."""

    rhs: Callback
    #: The user's own equation, whose state and parameters come first.
    base: Callback
    block: int
    base_params: int
    #: The state is real parts and then imaginary parts, which SciPy's errors take together.
    is_complex: bool = False
    #: It is solved for a derivative, and need not take the steps that SciPy would.
    is_strict: bool = False


class Controls(NamedTuple):
    direction: Any
    longest: Any
    rtol: Any
    atol: Any


class _Forward:
    has_integrals = False

    def __init__(self, system: System, sparse: Any, controls: Controls, params: Arrays) -> None:
        self.system, self.params, self.find_jacobian = system, params, sparse or dense_jacobian
        self.direction, self.longest, self.rtol, self.atol = controls
        self.block, self.is_strict = system.block, system.is_strict

    def slope(self, t: Any, y: Any) -> Any:
        return self.direction * self.system.rhs(self.direction * t, y, *self.params)[0]

    def jacobian(self, t: Any, y: Any) -> Any:
        given = self.direction * t, y[: self.block], *self.params[: self.system.base_params]
        return self.direction * self.find_jacobian(self.system.base, *given)

    def scale(self, y: Any, other: Any) -> Any:
        if self.system.is_complex and not self.is_strict:
            size = np.maximum(*(np.hypot(*x.reshape(2, -1)) for x in (y, other)))
            return (self.atol + self.rtol * np.concatenate([size, size])) / np.sqrt(2)
        size = np.maximum(np.abs(y), np.abs(other))
        scale = self.atol + self.rtol * size
        if not self.is_strict:
            return scale
        # An element that should be zero holds the rounding errors of the others in its block.
        noise = 1e-15 * np.max(size.reshape(-1, self.block), 1, keepdims=True) + _TINY
        return np.maximum(scale.reshape(-1, self.block), noise).ravel()

    def integrals(self, times: Any, states: Any, weights: Any) -> tuple[Any, Sequence[Any]]:
        return np.zeros(1), [ZERO] * (len(weights) - 1)


class Piece(NamedTuple):
    """The steps of one forward run. Its arrays have room for more than `count`."""

    count: Any
    mesh: Any
    #: For each step, the coefficients of the powers of its fraction, from the zeroth.
    terms: Any

    def step_of(self, t: Any) -> Any:
        return np.minimum(np.maximum(np.searchsorted(self.mesh, t) - 1, 0), self.count - 1)

    def at(self, t: Any) -> Any:
        step = self.step_of(t)
        start, terms = self.mesh[step], self.terms[step]
        fraction = ((t - start) / (self.mesh[step + 1] - start))[..., None]
        y = terms[..., -1, :]
        for k in reversed(range(terms.shape[-2] - 1)):
            y = y * fraction + terms[..., k, :]
        return y


def _summed_gradients(
    f: Callback, positions: Sequence[int], weights: Any, adjoints: Any, *args: Any
) -> Arrays:
    """Pull back a batch of points at once, so that outer products become one matrix product."""
    rows = [k < 2 for k in range(len(args))]
    _, pull = linearized(partial(f.over_rows, rows), args, positions)
    return [as_vector(pull(weights[k][:, None] * adjoints)) for k in range(len(weights))]


class _Backward(_Forward):
    """The adjoint equation, in the negated time. Its integrals are the parameters' gradients.

    Those may have the error `floor`, besides one that is relative to their `total` so far.
    Time is counted from an `origin` nearby, since a transient may be too brief for a late time's
    rounding.
    """

    total: Any
    origin: Any

    def __init__(
        self, forward: _Forward, positions: Sequence[int], piece: Piece, floor: Any
    ) -> None:
        vars(self).update(vars(forward))
        self.positions, self.piece, self.floor = positions, piece, floor
        self.is_strict = self.has_integrals = True

    def _point(self, t: Any) -> tuple[Any, Any]:
        """Give the user's time, and the state then."""
        forward_time = -(self.origin + t)
        return self.direction * forward_time, self.piece.at(forward_time)

    def slope(self, t: Any, y: Any) -> Any:
        given = self.direction * y, *self._point(t), *self.params
        return self.system.rhs.derive(pulled_back, [(1,)], *given)[0]

    def jacobian(self, t: Any, y: Any) -> Any:
        return super().jacobian(-(self.origin + t), self._point(t)[1]).T

    def integrals(self, times: Any, states: Any, weights: Any) -> tuple[Any, Sequence[Any]]:
        if not self.positions:
            return super().integrals(times, states, weights)
        given = self.direction * weights, states, *self._point(times), *self.params
        change, *errors = self.system.rhs.derive(_summed_gradients, [self.positions], *given)
        allowed = self.floor + self.rtol[0] * rms(self.total + change)
        return change, [rms(error) / allowed for error in errors]


def _try(
    method: str, equation: Equation, limit: Any, longest: Any, t: Any, h: Any, y: Any, *memory: Any
) -> Sequence[Any]:
    """Give whether to go on, whether the step is taken, its extra, and the next state."""
    following = np.minimum(t + np.minimum(h, longest), limit)
    taken = following - t
    found = stepper_named(method).attempt(equation, t, taken, y, *memory)
    is_accepted, proposed = found.is_accepted, taken * found.factor
    # A step that was cut short says nothing against the longer one.
    proposed = pick(is_accepted & (following == limit), np.maximum(h, proposed), proposed)
    t, y = pick(is_accepted, following, t), pick(is_accepted, found.y, y)
    least = 2e-15 * np.abs(t) + _TINY
    h = pick(is_accepted, np.maximum(proposed, least), proposed)
    return h >= least, is_accepted, found.extra, t, h, y, *found.memory


def capacity(method: str, size: int) -> int:
    return int(np.clip(30_000 // (size * (stepper_named(method).degree + 1)), 32, WINDOW))


def _forwards(
    _: Callback, system: System, method: str, sparse: Any, kept: int, marks: Any, *arrays: Any
) -> Arrays:
    """Step towards the last mark. A strict step passes at most one mark, so it misses no pulse."""
    controls, (t, h, y, *memory) = Controls(*arrays[:4]), arrays[4 : 4 + kept]
    equation, stepper = (
        _Forward(system, sparse, controls, [*arrays[4 + kept :]]),
        stepper_named(method),
    )
    room, end = capacity(method, len(y)), marks[-1]
    if not system.is_strict:
        (h,) = renewed(h == 0, lambda: [first_step(equation, stepper.order, t, y, end - t)], h)

    def step(_: Any, is_fine: Any, count: Any, mesh: Any, terms: Any, *state: Any) -> Arrays:
        limit = end
        if system.is_strict:
            limit = marks[np.minimum(np.searchsorted(marks, state[0], "right") + 1, WINDOW - 1)]
        is_fine, is_accepted, extra, *after = _try(
            method, equation, limit, controls.longest, *state
        )
        terms[count, 0], terms[count, 1:] = state[2], extra
        mesh[count + 1] = pick(is_accepted, after[0], np.inf)
        count = count + is_accepted
        return [is_fine & (after[0] < end) & (count < room), is_fine, count, mesh, terms, *after]

    mesh = np.concatenate([t[None], np.full(room, np.inf)])
    terms = np.broadcast_to(0.0, (room, stepper.degree + 1, len(y))) * t
    state = t, h, y, *memory, *stepper.workspace(equation)
    return list(repeat(4 * room, step, np.True_, np.int64(0), mesh, terms, *state)[: 5 + kept])


def _backwards(
    _: Callback,
    system: System,
    method: str,
    sparse: Any,
    positions: Sequence[int],
    *arrays: Any,
) -> Arrays:
    """Step along a piece through the stops, and add each one's jump on reaching it."""
    piece, controls = Piece(*arrays[:3]), Controls(*arrays[3:7])
    floor, stops, jumps, last, total, origin, t, h, y, *params = arrays[7:]
    stepper = stepper_named(method)
    equation = _Backward(_Forward(system, sparse, controls, params), positions, piece, floor)
    fresh = stepper.first_memory(y)
    # A step passes only so many of the forward steps' ends, and so misses no pulse that they met.
    reach = 4 if stepper.degree > piece.terms.shape[1] else 2

    def step(_: Any, is_fine: Any, reached: Any, total: Any, origin: Any, *state: Any) -> Arrays:
        equation.total, equation.origin, stop = total, origin, stops[reached]
        limit = np.minimum(stop, -piece.mesh[np.maximum(piece.step_of(-origin) - reach, 0)])
        is_fine, is_accepted, extra, t, h, y, first, *memory = _try(
            method, equation, limit - origin, controls.longest, *state
        )
        has_arrived, moved = t == stop - origin, origin + t
        origin, t = pick(has_arrived, stop, moved), pick(has_arrived, ZERO, t - (moved - origin))
        y, first = pick(has_arrived, y + jumps[reached], y), pick(has_arrived, fresh[0], first)
        reached, total = reached + has_arrived, pick(is_accepted, total + extra, total)
        goes_on = is_fine & (reached <= last)
        return [goes_on, is_fine, reached, total, origin, t, h, y, first, *memory]

    state = t, h, y, *fresh, *stepper.workspace(equation)
    return list(repeat(4 * WINDOW, step, np.True_, np.int64(0), total, origin, *state)[:8])


class _Runner:
    """The runs of one kind. Each gives how many steps it attempted, and then its results."""

    def __init__(self, run: Callable[..., Arrays], system: System, method: str, *rest: Any) -> None:
        self.run, self.rhs, self.settings = run, system.rhs, (system, method, *rest)
        is_small = method != "Radau" or system.block <= LARGEST_INVERTED
        self.may_compile = isinstance(self.rhs, Staged) and is_small and self.rhs.may_be_native
        self.attempts = 0

    def chosen(self, is_hot: bool) -> Callable[..., Arrays]:
        if self.may_compile and (is_hot or self.attempts >= _ATTEMPTS_BEFORE_COMPILING):
            return self._natively
        return self._with_numpy

    def _natively(self, *arrays: Any) -> Arrays:
        staged = self.rhs.derived(self.run, arrays, *self.settings)
        assert isinstance(staged, Staged)
        return staged.run_compiled(*arrays)

    def _with_numpy(self, *arrays: Any) -> Arrays:
        found = self.run(self.rhs, *self.settings, *arrays)
        self.attempts += found[0]
        return found


_shared_runner = lru_cache(maxsize=64)(_Runner)


def _runner(run: Callable[..., Arrays], system: System, *settings: Any) -> _Runner:
    """An opaque callback holds nodes, which no cache may keep alive."""
    return (_shared_runner if isinstance(system.rhs, Staged) else _Runner)(run, system, *settings)


forward_runner, backward_runner = partial(_runner, _forwards), partial(_runner, _backwards)
