"""A minimum as a root of its optimality (Karush-Kuhn-Tucker) conditions.

Three things can hold a minimum where the gradient is not zero: a bound, a constraint, and a kink
of `abs`, `maximum` or `minimum`, which acts as a constraint on the difference of its two sides.
Which of them are active is worked out from the solution, by Newton steps that drop those that pull
the wrong way and add those that are crossed. The active ones are then equations.
"""

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from scipy.optimize import nnls

from lazyad.errors import user_location
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import number_type
from lazyad.graph.record import apply, call
from lazyad.graph.subgraphs import AS_NUMBER, Call, Form, emit, strongly_typed
from lazyad.implicit.callbacks import REAL, Callback, Staged
from lazyad.implicit.closures import closed
from lazyad.implicit.derivatives import Arrays, linearized, mapped
from lazyad.implicit.hosted import hosted, is_active, run_pinned
from lazyad.implicit.roots import (
    ROOT,
    Equations,
    LinearSolve,
    allowance,
    default_solve,
    newton_step,
)
from lazyad.ops.joining import pieces_of

#: A solver may stop this far from what holds it, relative to the solution.
_NEAR = 1e-3
_MOST_ROUNDS = 12
#: By function: the multiple of |a| or of |a - b| that it contains.
_KINKS = {np.absolute: 1.0, np.fabs: 1.0, np.maximum: 0.5, np.minimum: -0.5}
_KINKS |= {np.fmax: 0.5, np.fmin: -0.5}
_INDEX, _BOOL = np.dtype(np.intp), np.dtype(bool)


def _kink_weight(step: Call) -> float:
    operator = step.recipe.operator
    if operator.family not in ("elementwise", "python") or step.recipe.dtype.kind != "f":
        return 0
    return _KINKS.get(operator.ufunc or operator.function, 0)


def _kinks(f: Callback) -> dict[int, Call]:
    """By their ids, the calls of a recorded function that have kinks in its first argument."""
    if not isinstance(f, Staged):
        return {}
    found = {}

    def visit(step: Call, operands: list[Any]) -> tuple[bool, Any]:
        moves, is_real = (any(x[0] for x in operands), all(x[1] for x in operands))
        if moves and is_real and _kink_weight(step):
            found[id(step)] = step
        dtype = step.recipe.dtype
        return moves and step.recipe.operator.differentiable, getattr(dtype, "kind", "") != "c"

    given = [(not k, form.dtype.kind != "c") for k, form in enumerate(f.subgraph.parameters)]
    f.subgraph.walk(given, visit, lambda literal: (False, not np.iscomplexobj(literal)))
    return found


def _kink_sizes(f: Callback) -> list[int]:
    return [int(np.prod(step.recipe.shape)) for step in _kinks(f).values()]


def _parts(f: Callback, shifts: Any, *args: Any) -> Arrays:
    """Give the objective, and the constraints followed by the kinks' arguments.

    `shifts` are added to the kinks' absolute values, so the derivatives in them are their weights.
    """
    kinks = _kinks(f)
    if not (kinks and isinstance(f, Staged)):
        return f.inline(*args)
    pieces = iter(() if shifts is None else pieces_of(shifts, _kink_sizes(f), 0))
    arguments = []

    def visit(step: Call, operands: list[Any]) -> Any:
        result = emit(step, operands)
        if id(step) in kinks:
            inner = operands[0] - operands[1] if len(operands) == 2 else operands[0]
            arguments.append(np.ravel(inner).astype(REAL))
            if shifts is not None:
                shift = _kink_weight(step) * next(pieces).reshape(step.recipe.shape)
                shifted = strongly_typed(result) + shift.astype(step.recipe.dtype)
                return apply(AS_NUMBER, (shifted,)) if number_type(result.node) else shifted
        return result

    objective, constraints = f.subgraph.walk([*args, *f.constants], visit)
    return [objective, np.concatenate([constraints, *arguments])]


class _Active(NamedTuple):
    """Each constraint that may be active has a slot, and a multiplier after x in the unknowns."""

    #: For each element of x: -1 if its lower bound holds it, 1 if its upper, and else 0.
    held: Any
    #: For each slot: its constraint, and which of that one's limits holds, likewise.
    chosen: Any
    sides: Any


def _lagrangian(f: Callback, z: Any, chosen: Any, *params: Any) -> Arrays:
    """Give its gradient in x, and the constraints."""
    x, multipliers = pieces_of(z, [len(z) - len(chosen), len(chosen)], 0)
    (_, values), pull = linearized(lambda x: _parts(f, None, x, *params), [x], [0])
    seeds = (chosen[:, None] == np.arange(values.size)).astype(REAL)
    return [pull(np.float64(1), multipliers @ seeds)[0], values]


def _conditions(
    f: Callback, z: Any, held: Any, chosen: Any, sides: Any, low: Any, high: Any, *params: Any
) -> Arrays:
    """`low` and `high` have the limits of x, and then those of the constraints."""
    size = len(held)
    gradient, values = _lagrangian(f, z, chosen, *params)
    found = np.where(held == 0, gradient, z[:size] - np.where(held < 0, low[:size], high[:size]))
    if not len(chosen):
        return [found]
    limits = np.where(sides < 0, low[size + chosen], high[size + chosen])
    return [np.concatenate([found, np.where(sides == 0, z[size:], values[chosen] - limits)])]


def _slopes(f: Callback, x: Any, chosen: Any, *params: Any) -> Arrays:
    """Give the gradients of the chosen constraints."""
    (values,), pull = linearized(lambda x: _parts(f, None, x, *params)[1:], [x], [0])
    return mapped(pull, (chosen[:, None] == np.arange(values.size)).astype(REAL))


def _weights(f: Callback, shifts: Any, x: Any, *params: Any) -> Arrays:
    _, pull = linearized(lambda shifts: _parts(f, shifts, x, *params)[:1], [shifts], [0])
    return list(pull(np.float64(1)))


class _Search:
    """The search for what is active, on plain arrays.

    Its vectors have an entry for each element of x, each constraint and each kink, in that order.
    """

    def __init__(
        self,
        f: Callback,
        equations: Equations,
        slots: int,
        x: Any,
        low: Any,
        high: Any,
        *params: Any,
    ) -> None:
        self.f, self.equations, self.slots, self.x, self.params = f, equations, slots, x, params
        self.low, self.high, self.size = low, high, len(x)
        self.is_kink = np.arange(len(low)) >= len(low) - sum(_kink_sizes(f))
        self.is_equality = (low == high) & ~self.is_kink
        self.gradient, self.values = self._at_point(x)
        below, above = np.abs(self.values - low), np.abs(high - self.values)
        #: Of the nearer limit: which it is, and how far, in units of what counts as near.
        self.sides = np.where(below <= above, -1, 1)
        self.distances = np.where(self.is_equality, -1, np.minimum(below, above) / self._reach())
        self.weights = np.zeros(len(low))
        if self.is_kink.any():
            # Taken at the kink itself, where that of a square such as abs(x)**2 is 0.
            shifts = -np.abs(self.values * (self.distances <= 1))[self.is_kink]
            self.weights[self.is_kink] = f.derive(_weights, (), shifts, x, *params)[0]
            self.distances[self.is_kink & ~(self.weights > 0)] = np.inf

    def _at(self, z: Any, chosen: Any) -> tuple[Any, Any]:
        """Return the Lagrangian's gradient, and the value of each entry."""
        gradient, values = self.f.derive(_lagrangian, (), z, chosen, *self.params)
        return gradient, np.r_[z[: self.size], values]

    def _at_point(self, x: Any) -> tuple[Any, Any]:
        return self._at(np.r_[x, np.zeros(self.slots)], np.zeros(self.slots, _INDEX))

    def _reach(self) -> Any:
        """Return about how much each entry changes as x moves to a point that is near."""
        step = _NEAR * (1 + np.abs(self.x))
        reach = np.pad(step, (0, len(self.low) - self.size))
        for turn in (1, 2, 3) if self.slots else ():
            moved = self.x + step * np.cos(turn * np.arange(self.size))
            reach = np.fmax(reach, np.abs(self._at_point(moved)[1] - self.values))
        return reach

    def _normals(self, constraints: Any) -> Iterator[Any]:
        for start in range(0, len(constraints), max(self.slots, 1)):
            group = constraints[start : start + self.slots]
            given = self.x, np.resize(group, self.slots), *self.params
            yield from self.f.derive(_slopes, (), *given)[0][: len(group)]

    def _independent(self, sides: Any, distances: Any) -> tuple[Any, _Active]:
        """Give slots to the nearest constraints that are independent, and estimate multipliers."""
        held, wanted = sides[: self.size], np.flatnonzero(sides[self.size :])
        wanted = wanted[np.argsort(distances[self.size + wanted])]
        taken, rows, basis = list[int](), [], np.zeros((0, np.count_nonzero(held == 0)))
        for k, normal in zip(wanted, self._normals(wanted)):
            row = normal[held == 0]
            rest = row - (basis @ row) @ basis
            if np.linalg.norm(rest) > 1e-7 * np.linalg.norm(row):
                taken.append(int(k))
                rows.append(row)
                basis = np.vstack([basis, rest / np.linalg.norm(rest)])
        chosen, on = np.zeros((2, self.slots), _INDEX)
        chosen[: len(taken)], on[: len(taken)] = taken, sides[self.size :][taken]
        multipliers = np.zeros(self.slots)
        if taken:
            free_part = self.gradient[held == 0]
            multipliers[: len(taken)] = np.linalg.lstsq(np.transpose(rows), -free_part)[0]
        return np.r_[self.x, multipliers], _Active(held, chosen, on)

    def _corrected(self, z: Any, active: _Active) -> tuple[Any, Any]:
        """Give the side of each entry that is active: before a Newton step, and after it."""
        given = *active, self.low, self.high, *self.params
        z = z - newton_step(self.equations, z, given)
        (gradient, values), size, is_on = self._at(z, active.chosen), self.size, active.sides != 0
        used, forces = np.zeros(len(values), _INDEX), np.zeros(len(values))
        used[:size], used[size + active.chosen[is_on]] = active.held, active.sides[is_on]
        forces[:size], forces[size + active.chosen[is_on]] = -gradient, z[size:][is_on]
        is_within = np.abs(self.weights * np.sign(self.values) + forces) <= self.weights
        stays = np.where(self.is_kink, is_within, forces * used >= 0) | self.is_equality
        margin = 1e-12 * np.abs(values) + 1e-15 * np.abs(self.x).max()
        crossed = (values > self.high + margin) * 1 - (values < self.low - margin)
        has_turned = (crossed * self.values < 0) & (self.weights > 0)
        crossed = np.where(self.is_kink, -1 * has_turned, crossed)
        return used, np.where(used == 0, crossed, used * stays)

    def _pressing(self, sides: Any) -> Any:
        """Keep the limits that bear the gradient, where more meet than x has elements."""
        near = np.flatnonzero(sides)
        bounds, constraints = near[near < self.size], near[near >= self.size] - self.size
        normals = np.vstack([bounds[:, None] == np.arange(self.size), *self._normals(constraints)])
        normals, is_two_sided = normals * sides[near, None], (self.is_equality | self.is_kink)[near]
        forces = nnls(np.vstack([normals, -normals[is_two_sided]]).T, -self.gradient)[0]
        pressing = sides.copy()
        pressing[near] *= (forces[: len(near)] > 0) | is_two_sided
        return pressing

    def _guesses(self) -> Iterator[Any]:
        for nearness in 1, 1e-3, 1e-6:
            yield (sides := self.sides * (self.distances <= nearness))
            if sides[self.size :].any() and np.isfinite(self.gradient).all():
                yield self._pressing(sides)

    def result(self) -> tuple[Any, ...]:
        """Give the unknowns, what is active, and whether the search has ended."""
        failures = []
        for sides in self._guesses():
            distances = self.distances
            try:
                for _ in range(_MOST_ROUNDS):
                    z, active = self._independent(sides, distances)
                    used, sides = self._corrected(z, active)
                    if np.array_equal(used, sides):
                        return z, *active, True
                    distances = np.where(sides * (used == 0), np.minimum(distances, 0), distances)
                    sides[self.is_equality] = -1
                failures.append((z, *active, False))
            except np.linalg.LinAlgError:  # the gradient's own check then names the cause
                failures.append((z, *active, True))
        return failures[0]


@np.errstate(all="ignore")
def _find_active(*arguments: Any) -> tuple[Any, ...]:
    return _Search(*arguments).result()


def as_minimum(
    problem: Callable[[Any], tuple[Any, Any]],
    x: Any,
    converged: Any,
    name: str,
    limits: Sequence[Any] | None = None,
    linear_solve: LinearSolve | None = None,
) -> Any:
    """Return the vector `x` with the derivatives of a minimum.

    `problem(x)` gives the objective and a vector of constraints. `limits` are two vectors: the
    least and the greatest values of x and then of the constraints. All of them may use nodes.
    """

    def on_vector(x: Any) -> Arrays:
        objective, constraints = problem(x)
        return [np.reshape(strongly_typed(objective), ()).astype(REAL)[()], constraints]

    closure, size = closed(on_vector, Form.of(x)), len(x)
    if closure.is_opaque:
        run_pinned(lambda given: given[0](given[1]), (closure, x))
    f, params = closure.callback, closure.captured
    low, high = limits or (np.full(size, -np.inf), np.full(size, np.inf))
    if not (is_active(*params, low, high) and size):
        return x
    low, high = (np.concatenate([ends, np.zeros(sum(_kink_sizes(f)))]) for ends in (low, high))
    slots = min(size, len(low) - size)
    z = np.zeros(size + slots)
    active: Sequence[Any] = [np.zeros(n, _INDEX) for n in (size, slots, slots)]
    residual = f.derived(_conditions, (z, *active, low, high, *params))
    equations = Equations(
        residual, name, user_location(), linear_solve or default_solve(len(z)), size
    )
    allowed = allowance(converged)
    if limits is None and not slots:
        z = x
    else:
        forms = [*map(Form.of, (z, *active)), Form((), _BOOL)]
        z, *active, is_settled = hosted(
            _find_active, (f, equations, slots), forms, x, low, high, *params
        )
        allowed = np.where(is_settled, allowed, -1)[()]
    found = call(ROOT, z, allowed, *active, low, high, *params, equations=equations)
    return found[:size] if isinstance(found, ArrayNode) else x
