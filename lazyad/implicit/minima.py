"""A minimum as a root of its optimality (Karush-Kuhn-Tucker) conditions.

Three things can hold a minimum where the gradient is not zero: a bound, a constraint, and a kink
of `abs`, `maximum` or `minimum`, which acts as a constraint on the difference of its two sides.
Which of them are active is worked out from the solution, by Newton steps that drop those that pull
the wrong way and add those that are crossed. The active ones are then equations.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import user_location
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import number_type
from lazyad.graph.record import apply, call
from lazyad.graph.subgraphs import AS_NUMBER, Call, Form, emit, strongly_typed
from lazyad.implicit.callbacks import REAL, Callback, Staged, closed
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
    """The search for what is active, on plain arrays."""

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
        self.kink_count = sum(_kink_sizes(f))
        self.is_kink = np.arange(len(low)) >= len(low) - self.kink_count
        self.gradient, self.values = self.at(np.r_[x, np.zeros(slots)], np.zeros(slots, _INDEX))

    def at(self, z: Any, chosen: Any) -> tuple[Any, Any]:
        """Return the Lagrangian's gradient, and x followed by the constraints."""
        gradient, values = self.f.derive(_lagrangian, (), z, chosen, *self.params)
        return gradient, np.r_[z[: self.size], values]

    def first_guess(self) -> tuple[Any, Any, Any]:
        """Return the side of each limit that is near, its distance, and the weight of each kink."""
        reach, probe = _NEAR * (1 + np.abs(self.x)), np.zeros(len(self.low))
        probe[: self.size] = reach
        for turn in range(1, 4 if self.slots else 1):
            moved = np.r_[
                self.x + reach * np.cos(turn * np.arange(self.size)), np.zeros(self.slots)
            ]
            probe = np.fmax(
                probe, abs(self.at(moved, np.zeros(self.slots, _INDEX))[1] - self.values)
            )
        below, above = np.abs(self.values - self.low), np.abs(self.high - self.values)
        distances = np.minimum(below, above) / probe
        sides = np.where(distances <= 1, np.where(below <= above, -1, 1), 0)
        weights = np.zeros(len(sides))
        if self.kink_count:
            # Taken at the kink itself, where that of a square such as abs(x)**2 is 0.
            shifts = -np.abs(self.values * sides)[self.is_kink]
            weights[self.is_kink] = self.f.derive(_weights, (), shifts, self.x, *self.params)[0]
        return np.where(self.is_kink & ~(weights > 0), 0, sides), distances, weights

    def independent(self, sides: Any, distances: Any) -> tuple[Any, _Active]:
        """Give slots to the nearest constraints that are independent, and estimate multipliers."""
        held, size = sides[: self.size], self.size
        wanted = np.flatnonzero(sides[size:])
        is_equality = (self.low == self.high) & ~self.is_kink
        wanted = wanted[np.argsort(np.where(is_equality, -1, distances)[size + wanted])]
        taken, rows, basis = list[int](), [], np.zeros((0, np.count_nonzero(held == 0)))
        for start in range(0, len(wanted), max(self.slots, 1)):
            group = np.resize(wanted[start:], self.slots)
            for k, row in zip(group, self.f.derive(_slopes, (), self.x, group, *self.params)[0]):
                row = row[held == 0]
                rest = row - (basis @ row) @ basis
                if np.linalg.norm(rest) > 1e-7 * np.linalg.norm(row) and len(taken) < self.slots:
                    taken.append(k)
                    rows.append(row)
                    basis = np.vstack([basis, rest / np.linalg.norm(rest)])
        chosen, on, z = np.zeros(self.slots, _INDEX), np.zeros(self.slots, _INDEX), self.x
        chosen[: len(taken)], on[: len(taken)] = taken, sides[size:][taken]
        multipliers = np.zeros(self.slots)
        if taken:
            multipliers[: len(taken)] = np.linalg.lstsq(
                np.transpose(rows), -self.gradient[held == 0]
            )[0]
        return np.r_[z, multipliers], _Active(held, chosen, on)

    def result(self) -> tuple[Any, ...]:
        sides, distances, weights = self.first_guess()
        is_fixed = (self.low == self.high) & ~self.is_kink
        sides[is_fixed], size = -1, self.size
        for _ in range(_MOST_ROUNDS):
            z, active = self.independent(sides, distances)
            given = *active, self.low, self.high, *self.params
            try:
                stepped = z - newton_step(self.equations, z, given)
            except np.linalg.LinAlgError:
                return z, *active, True  # the gradient's own check names the cause
            gradient, values = self.at(stepped, active.chosen)
            used, forces = np.zeros(len(sides), _INDEX), np.zeros(len(sides))
            taken = size + active.chosen[active.sides != 0]
            used[:size], used[taken] = active.held, active.sides[active.sides != 0]
            forces[:size], forces[taken] = -gradient, stepped[size:][active.sides != 0]
            slopes = np.abs(weights * np.sign(self.values) + forces)
            stays = np.where(self.is_kink, slopes <= weights, forces * used >= 0) | is_fixed
            margin = 1e-12 * np.abs(values)
            crossed = (values > self.high + margin) * 1 - (values < self.low - margin)
            has_turned = (values * self.values < 0) & (weights > 0) & (np.abs(values) > 1e-12)
            crossed = np.where(self.is_kink, -1 * has_turned, crossed) * (used == 0)
            following = used * stays + crossed
            if np.array_equal(following, used):
                return z, *active, True
            distances = np.where(crossed, 0, distances)
            sides = np.where(is_fixed, -1, following)
        return z, *active, False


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
