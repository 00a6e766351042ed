"""One attempted step of an explicit Runge-Kutta method, or of Radau IIA.

Both choose their steps as SciPy's solvers of the same names do. Time only increases here. A step
also gives the polynomial that interpolates it, or else the integrals that ride along with it.
See Hairer, Nørsett and Wanner, Solving Ordinary Differential Equations, I.II.4-6 and II.IV.8.
"""

from collections.abc import Sequence
from functools import cache
from typing import Any, NamedTuple, Protocol

import numpy as np
from numpy.polynomial import polynomial
from scipy import integrate

from lazyad.scipy.integrate.control import FALSE, ONE, TRUE, ZERO, pick, renewed, repeat, rms, row
from lazyad.scipy.integrate.newton_matrices import NewtonMatrices

_SAFETY, _LEAST_FACTOR, _GREATEST_FACTOR = 0.9, 0.2, 10.0
_EPSILON = np.finfo(float).eps


class Equation(Protocol):
    """What a stepper solves."""

    #: The state is made of blocks of this size, whose Jacobians are all taken to be the same.
    block: int
    #: Integrals ride along with the solution, which is then not interpolated.
    has_integrals: bool
    #: Interpolation has to be as accurate as the steps, even if the equation is stiff.
    is_strict: bool
    rtol: Any

    def slope(self, t: Any, y: Any) -> Any: ...

    def jacobian(self, t: Any, y: Any) -> Any: ...

    def scale(self, y: Any, other: Any) -> Any:
        """Give the error that each element may have in a step between these two states."""

    def integrals(self, times: Any, states: Any, weights: Any) -> tuple[Any, Sequence[Any]]:
        """Sum the integrands at these points, with each row of weights.

        Give the first sum, and the sizes of the others as multiples of the error that is allowed.
        """


class Attempt(NamedTuple):
    is_accepted: Any
    y: Any
    #: By which the step's size is to be multiplied.
    factor: Any
    #: The coefficients of the powers of the step's fraction, from the first; or the integrals.
    extra: Any
    memory: Sequence[Any]


class RungeKutta:
    """It remembers the slope at the start, whether that is known, and whether a try has failed."""

    def __init__(self, name: str) -> None:
        scipys = getattr(integrate, name)
        stages, self.order = scipys.n_stages, scipys.error_estimator_order
        # The last stage is at the new state, and those after it serve only the interpolation.
        self.stages, self.times = stages + 1, np.r_[scipys.C, 1, getattr(scipys, "C_EXTRA", [])]
        self.table = np.zeros((len(self.times),) * 2)
        self.table[:stages, : scipys.A.shape[1]], self.table[stages, :stages] = scipys.A, scipys.B
        if name == "DOP853":
            self.table[stages + 1 :], errors = scipys.A_EXTRA, np.array([scipys.E5, scipys.E3])
            self.interpolation = _dormand_prince_interpolation(self.table[stages], scipys.D, stages)
        else:
            errors, self.interpolation = scipys.E[None], scipys.P.T
        self.degree = len(self.interpolation)
        #: The weights of the stages in the step, and in each estimate of its error.
        self.sums = np.vstack([self.table[stages, : self.stages], errors])
        self.stages_used = int(np.flatnonzero(self.sums.any(0))[-1]) + 1

    def first_memory(self, y: Any) -> tuple[Any, ...]:
        return np.zeros(y.shape), FALSE, FALSE

    def workspace(self, equation: Equation) -> tuple[Any, ...]:
        return ()

    def _norm(self, norms: Sequence[Any]) -> Any:
        if len(norms) == 1:
            return norms[0]
        both = np.sqrt(norms[0] ** 2 + 0.01 * norms[1] ** 2)
        return pick(both == 0, ZERO, norms[0] ** 2 / both)

    def attempt(self, equation: Equation, t: Any, h: Any, y: Any, *memory: Any) -> Attempt:
        first, is_known, has_failed = memory
        has_integrals = equation.has_integrals
        count = self.stages_used if has_integrals else len(self.times)
        table = self.table[:count, :count]
        skipped = 0 if has_integrals else pick(is_known, np.int64(1), np.int64(0))

        def stage(number: Any, slopes: Any) -> Sequence[Any]:
            k = number + skipped
            state = y + (row(table, k) @ slopes) * h
            slopes[k] = equation.slope(t + row(self.times, k) * h, state)
            return TRUE, slopes

        slopes = np.concatenate([first[None], np.zeros((count - 1, len(y)))])
        slopes = repeat(count - skipped, stage, slopes, bound=count)[1]
        sums = self.sums[:, : min(count, self.stages)]
        change, *errors = h * (sums @ slopes[: self.stages])
        following = y + change
        scale = equation.scale(y, following)
        error = self._norm([rms(e / scale) for e in errors])
        if has_integrals:
            used = np.flatnonzero(sums.any(0))
            times, states = t + self.times[used] * h, y + (table[used] @ slopes) * h
            extra, others = equation.integrals(times, states, h * sums[:, used])
            error = np.maximum(error, self._norm(others))
        else:
            extra = h * (self.interpolation @ slopes)
        is_accepted = error < 1
        factor = np.fmax(_SAFETY * error ** (-1 / (self.order + 1)), _LEAST_FACTOR)
        factor = np.minimum(factor, pick(has_failed, ONE, _GREATEST_FACTOR))
        if not has_integrals:
            first = pick(is_accepted, slopes[self.stages - 1], slopes[0])
        return Attempt(is_accepted, following, factor, extra, (first, TRUE, ~is_accepted))


def _dormand_prince_interpolation(weights: Any, later: Any, last: int) -> Any:
    """DOP853's interpolant is a sum over products of x and 1 - x. Give it in powers of x."""
    start, end = np.eye(len(weights))[[0, last]]
    terms = np.vstack([weights, start - weights, 2 * weights - start - end, later])
    powers = np.zeros((len(terms) + 1, len(terms)))
    product: Any = [1]
    for k in range(len(terms)):
        product = polynomial.polymul(product, [1, -1] if k % 2 else [0, 1])
        powers[: len(product), k] = product
    return powers[1:] @ terms


class Radau:
    """Collocation at three points. Newton's method works in a basis that decouples them.

    It remembers the last step's polynomial, size and error, and whether a try has failed. Its
    workspace is the Jacobian, what is known of that, and the matrices made from it.
    """

    order, degree = 3, 3
    _MOST_ITERATIONS = 6

    def __init__(self) -> None:
        self.times = np.array([(4 - 6**0.5) / 10, (4 + 6**0.5) / 10, 1])
        self.powers = powers = np.arange(1, 4)
        self.interpolation = np.linalg.inv(self.times[:, None] ** powers)
        inverse = (powers * self.times[:, None] ** (powers - 1)) @ self.interpolation
        values, vectors = np.linalg.eig(inverse)
        real, pair = (vectors[:, k] / vectors[2, k] for k in np.argsort(values.imag)[1:])
        self.basis = np.stack([real.real, pair.real, pair.imag], 1)
        self.into_basis = np.linalg.inv(self.basis)
        self.blocks = self.into_basis @ inverse @ self.basis
        self.shifts = self.blocks[0, 0], complex(self.blocks[1, 1], -self.blocks[1, 2])
        table = np.linalg.inv(inverse)
        #: For an integral: the weights of the start and the stages in it, and in its error.
        error = np.r_[1, -self.interpolation[0] @ table] / self.shifts[0]
        self.sums = np.array([np.r_[0, table[2]], error])

    def first_memory(self, y: Any) -> tuple[Any, ...]:
        return np.zeros((3, len(y))), ONE, ZERO, FALSE

    def workspace(self, equation: Equation) -> tuple[Any, ...]:
        return TRUE, FALSE, ZERO, *NewtonMatrices.empty(equation.block)

    def _collocate(
        self, equation: Equation, t: Any, h: Any, y: Any, guess: Any, matrices: NewtonMatrices
    ) -> Sequence[Any]:
        """Give the iterations, the stages' changes of state, convergence, and its rate."""
        scale, most, rtol = equation.scale(y, y), self._MOST_ITERATIONS, np.min(equation.rtol)
        tolerance = np.maximum(10 * _EPSILON / rtol, np.minimum(0.03, np.sqrt(rtol)))

        def iterate(number: Any, changes: Any, _: Any, rate: Any, before: Any) -> Sequence[Any]:
            def stage(k: Any, slopes: Any) -> Sequence[Any]:
                slopes[k] = equation.slope(t + row(self.times, k) * h, y + changes[k])
                return TRUE, slopes

            slopes = repeat(3, stage, np.zeros(changes.shape))[1]
            residual = self.into_basis @ slopes - (self.blocks @ self.into_basis) @ changes / h
            step = matrices.solve_all(residual)
            size = rms(step / scale)
            rate, has_rate = size / before, number > 0
            remaining = rate / (1 - rate) * size
            is_hopeless = (rate >= 1) | (rate ** (most - 1 - number) * remaining > tolerance)
            # A step that is lost in rounding has no rate to speak of.
            is_done = (size < 1e-4 * tolerance) | (has_rate & (rate < 1) & (remaining < tolerance))
            goes_on = ~is_done & (size < np.inf) & ~(has_rate & is_hopeless)
            return goes_on, changes + self.basis @ step, is_done, rate, size

        return repeat(most, iterate, guess, FALSE, ZERO, ONE)[:4]

    def _error(
        self, equation: Equation, t: Any, h: Any, y: Any, terms: Any, has_failed: Any, solve: Any
    ) -> Sequence[Any]:
        """Give the error that the defect at the start stands for, and its size."""
        scale = equation.scale(y, y + np.sum(terms, 0))

        def estimate(_: Any, error: Any, size: Any) -> Sequence[Any]:
            error = solve(equation.slope(t, y + error) - terms[0] / h)
            size = rms(error / scale)
            return has_failed & (size > 1), error, size

        # A second estimate would let a step pass over a fast transient, which integrals need.
        _, error, size = repeat(1 if equation.is_strict else 2, estimate, np.zeros(y.shape), ZERO)
        if equation.is_strict and not equation.has_integrals:
            # Where the equation is stiff, a step can be far better than its interpolation.
            state, slope = y + 0.85**self.powers @ terms, (self.powers * 0.85**self.powers) @ terms
            defect = equation.slope(t + 0.85 * h, state) - slope / (0.85 * h)
            size = np.maximum(size, rms(solve(defect) / scale))
        return error, size

    def attempt(self, equation: Equation, t: Any, h: Any, y: Any, *memory: Any) -> Attempt:
        last, last_h, last_error, has_failed, is_due, is_current, made_for, *parts = memory
        (jacobian,) = renewed(is_due, lambda: [equation.jacobian(t, y)], parts[0])
        is_stale = is_due | (np.abs(made_for - h) > 1e-8 * h)
        factors = renewed(
            is_stale, lambda: NewtonMatrices.factors(jacobian, self.shifts, h), *parts[1:]
        )
        matrices, is_current = NewtonMatrices(equation.block, *factors), is_current | is_due
        guess = ((1 + self.times * (h / last_h))[:, None] ** self.powers - 1) @ last
        iterations, changes, is_solved, rate = self._collocate(equation, t, h, y, guess, matrices)
        extra = terms = self.interpolation @ changes
        error, size = self._error(equation, t, h, y, terms, has_failed, matrices.solve_real)
        if equation.has_integrals:
            states = y + np.concatenate([error[None], changes])
            extra, (other,) = equation.integrals(
                t + np.r_[0, self.times] * h, states, h * self.sums
            )
            size = np.maximum(size, other)
        is_accepted, most = is_solved & (size <= 1), 2 * self._MOST_ITERATIONS
        trend = pick(last_error > 0, h / last_h * (last_error / size) ** 0.25, ONE)
        factor = _SAFETY * (most + 1) / (most + iterations) * np.fmin(trend, 1) * size**-0.25
        is_slow = (iterations > 2) & (rate > 1e-3)
        kept = pick(~is_slow & (factor < 1.2), ONE, np.minimum(factor, _GREATEST_FACTOR))
        shrunk = pick(is_solved, np.fmax(factor, _LEAST_FACTOR), pick(is_current, 0.5, ONE))
        memory = (
            pick(is_accepted, terms, last),
            pick(is_accepted, h, last_h),
            pick(is_accepted, size, last_error),
            ~is_accepted & (has_failed | is_solved),
            pick(is_accepted, is_slow, ~is_solved & ~is_current),
            is_current & ~is_accepted,
            pick(is_stale, h, made_for),
            jacobian,
            *factors,
        )
        return Attempt(is_accepted, y + changes[2], pick(is_accepted, kept, shrunk), extra, memory)


Stepper = RungeKutta | Radau


@cache
def stepper_named(name: str) -> Stepper:
    return Radau() if name == "Radau" else RungeKutta(name)


def first_step(equation: Equation, order: int, t: Any, y: Any, span: Any) -> Any:
    """Guess a step from the sizes of the state and of its first two derivatives."""
    scale, slope = equation.scale(y, y), equation.slope(t, y)
    size, speed = rms(y / scale), rms(slope / scale)
    trial = np.minimum(pick((size < 1e-5) | (speed < 1e-5), 1e-6, 0.01 * size / speed), span)
    change = equation.slope(t + trial, y + trial * slope) - slope
    rate = np.fmax(speed, rms(change / scale) / trial)
    h = pick(rate <= 1e-15, np.maximum(1e-6, trial * 1e-3), (0.01 / rate) ** (1 / (order + 1)))
    return np.fmin(np.minimum(100 * trial, h), span)
