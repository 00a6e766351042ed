"""Sylvester's, Lyapunov's and Riccati's equations. Each gradient solves one linear equation."""

from typing import Any

import numpy as np
from scipy import linalg

from lazyad.graph.arrays import conjugated
from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.declare import arr, implements, like_first, sample
from lazyad.ops.linalg import adjoint
from lazyad.scipy.linalg.operands import no_stacks, operands, routine

_DEFINITE = arr(3, 3, domain="definite")


def _matrices(name: str, *arrays: Any) -> list[Any]:
    found = [np.atleast_2d(array) for array in operands(*arrays)]
    no_stacks(name, *found)
    return found


def _typed(function: Any) -> Any:
    """Return a solver whose result has its operands' dtype, which SciPy's often widen."""
    return lambda a, *args, **options: function(a, *args, **options).astype(a.dtype, copy=False)


def _sylvester_rule(g: Any, x: Any, a: Any, b: Any, q: Any) -> tuple[Any, Any, Any]:
    of_q = call(SYLVESTER, a.mT, b.mT, g)
    return -of_q @ x.mT, -x.mT @ of_q, of_q


#: Solves a @ x + x @ b = q.
SYLVESTER: Operator = routine(
    linalg.solve_sylvester,
    lambda a, b, q: (q.shape, q.dtype),
    joint_rule=_sylvester_rule,
    reads="yab",
    forward=_typed(linalg.solve_sylvester),
)


@implements(
    linalg.solve_sylvester,
    arrays=3,
    samples=[sample(_DEFINITE, arr(2, 2, domain="definite"), arr(3, 2))],
)
def solve_sylvester(a: Any, b: Any, q: Any) -> Any:
    return call(SYLVESTER, *_matrices("solve_sylvester", a, b, q))


@implements(linalg.solve_continuous_lyapunov, arrays=2, samples=[sample(_DEFINITE, arr(3, 3))])
def solve_continuous_lyapunov(a: Any, q: Any) -> Any:
    a, q = _matrices("solve_continuous_lyapunov", a, q)
    return call(SYLVESTER, a, adjoint(a), q)


def _stein_rule(g: Any, x: Any, a: Any, q: Any, method: Any) -> tuple[Any, Any]:
    of_q = call(STEIN, a.mT, g, method=method)
    return of_q @ conjugated(a) @ x.mT + adjoint(of_q) @ conjugated(a @ x), of_q


#: Solves x - a @ x @ adjoint(a) = q.
STEIN: Operator = routine(
    linalg.solve_discrete_lyapunov,
    like_first,
    joint_rule=_stein_rule,
    reads="ya",
    forward=_typed(linalg.solve_discrete_lyapunov),
)


def _widened(result: Any, function: Any, count: int) -> Any:
    """Give a result the dtype that SciPy's has."""
    return result.astype(function(*[np.full((1, 1), 0.5, result.dtype)] * count).dtype, copy=False)


@implements(linalg.solve_discrete_lyapunov, arrays=2, samples=[sample(_DEFINITE, arr(3, 3))])
def solve_discrete_lyapunov(a: Any, q: Any, method: str | None = None) -> Any:
    found = call(STEIN, *_matrices("solve_discrete_lyapunov", a, q), method=method)
    return _widened(found, linalg.solve_discrete_lyapunov, 2)


def _riccati(function: Any, is_discrete: bool) -> None:
    def forward(a: Any, b: Any, q: Any, r: Any, *s: Any, balanced: bool) -> Any:
        return _typed(function)(a, b, q, r, None, s[0] if s else None, balanced)

    def rule(g: Any, x: Any, a: Any, b: Any, q: Any, r: Any, *s: Any, balanced: bool) -> list[Any]:
        # The cost is stationary in the gain, which can therefore be held fixed.
        g, reach = conjugated(g + adjoint(g)) / 2, adjoint(b) @ x
        pull, weight = (reach @ a, r + reach @ b) if is_discrete else (reach, r)
        gain = np.linalg.solve(weight, pull + adjoint(s[0]) if s else pull)
        closed = a - b @ gain
        if is_discrete:
            of_q = call(STEIN, closed, g, method=None)
        else:
            of_q = call(SYLVESTER, closed, adjoint(closed), -g)
        of_a, spread = 2 * x @ (closed @ of_q if is_discrete else of_q), of_q @ adjoint(gain)
        parts = [of_a, -of_a @ adjoint(gain), of_q, gain @ spread, -2 * spread]
        return list(map(conjugated, parts[: 4 + len(s)]))

    operator = routine(function, like_first, joint_rule=rule, reads="yabde", forward=forward)
    # SciPy accepts only a symmetric q and r, so a sample cannot vary their elements one by one.
    system = (
        arr(3, 3, domain="unit"),
        arr(3, 2),
        3 * np.eye(3, dtype=np.float32),
        np.array([[3, 1], [1, 4]], np.float32),
    )
    general = {"e": arr(3, 3, domain="definite"), "s": arr(3, 2, domain="unit")}

    @implements(function, arrays=4, samples=[sample(*system), sample(*system, **general)])
    def solve(
        a: Any, b: Any, q: Any, r: Any, e: Any = None, s: Any = None, balanced: bool = True
    ) -> Any:
        given = [matrix for matrix in (a, b, q, r, s, e) if matrix is not None]
        a, b, *others = _matrices(function.__name__, *given)
        if e is None:
            return _widened(call(operator, a, b, *others, balanced=balanced), function, 4)
        inverse = np.linalg.inv(others.pop())
        x = call(operator, inverse @ a, inverse @ b, *others, balanced=balanced)
        return _widened(adjoint(inverse) @ x @ inverse, function, 4)


_riccati(linalg.solve_continuous_are, is_discrete=False)
_riccati(linalg.solve_discrete_are, is_discrete=True)
