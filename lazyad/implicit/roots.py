"""The implicit function theorem: where r(x, p) = 0, dx/dp = -(dr/dx)^-1 dr/dp.

ROOT is the identity on a solution that a solver has found, and has that derivative in the nodes
that the residual captures. Its rule is written on nodes and reads ROOT's own output, so it can be
differentiated again. It first checks that the theorem applies, and refines the solution by a step.

A solution is a real vector. Any leading axes are those of a batch of separate problems.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import Location, UnsupportedError, located, user_location
from lazyad.graph.record import call
from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import Callback, by_rows, pulled_back
from lazyad.implicit.closures import closed
from lazyad.implicit.derivatives import Arrays, linearized, mapped
from lazyad.implicit.hosted import hosted, is_active, no_gradient, run_pinned
from lazyad.ops.declare import like_first, primitive

LinearSolve = Callable[[Callable[[Any], Any], Any], Any]
#: With more unknowns the Jacobian is not formed, unless iterating fails and there are few enough.
_LARGEST_DENSE, _LARGEST_FALLBACK = 500, 4000
_WORST_CONDITION = 1e14
#: How much one more Newton step may change the inverse Jacobian.
_LARGEST_CHANGE = 0.25


class Equations(NamedTuple):
    #: It takes the solution, and then the parameters.
    residual: Callback
    name: str
    location: Location
    #: `(product, b) -> x`, on plain vectors. None if the Jacobian is formed.
    linear_solve: LinearSolve | None
    #: How many of the unknowns are checked: not the multipliers, which follow from the others.
    checked: int


def allowance(converged: Any) -> Any:
    """Return how far from a root a solver may have stopped, relative to the solution.

    One that is asked for more than rounding allows reports a failure, although it is there.
    """
    return np.where(converged, 1e-2, 5e-6)[()]


def solve_by_products(product: Callable[[Any], Any], b: Any) -> Any:
    """Solve a linear system whose matrix is known by its products."""
    from scipy.sparse.linalg import LinearOperator, gmres

    size = len(b)
    diagonal, probe = product(np.ones(size)), 2 + np.cos(np.arange(size) ** 1.5)
    if diagonal.all() and np.allclose(product(probe), diagonal * probe, rtol=1e-12, atol=0):
        return b / diagonal
    matrix, is_small = LinearOperator((size, size), product, dtype=float), size <= _LARGEST_FALLBACK
    x, _ = gmres(matrix, b, rtol=1e-12, restart=100, maxiter=3 if is_small else 100)
    if np.linalg.norm(product(x) - b) <= 1e-10 * np.linalg.norm(b):
        return x
    if not is_small:
        raise np.linalg.LinAlgError
    return _solved(np.stack([product(unit) for unit in np.eye(size)], 1), b)


def _solved(matrix: Any, b: Any) -> Any:
    """Solve, unless the matrix is singular whatever the units of its rows and columns."""
    rows = np.abs(matrix).max(-1, keepdims=True)
    columns = np.abs(matrix / rows).max(-2, keepdims=True)
    inverse = np.linalg.inv(matrix / rows / columns)
    if not np.abs(inverse).max(initial=0) < _WORST_CONDITION:
        raise np.linalg.LinAlgError
    return (inverse @ (b[..., None] / rows))[..., 0] / columns[..., 0, :]


def jacobian_of(f: Callback, x: Any, *params: Any) -> Arrays:
    """For `derived`: a callback's result, and its Jacobian in the first argument."""
    (result,), pull = linearized(f.inline, (x, *params), [0])
    size, batch = result.shape[-1], result.shape[:-1]
    basis = np.eye(size).reshape(size, *(1,) * len(batch), size)
    rows = mapped(pull, np.broadcast_to(basis, (size, *result.shape)))[0]
    return [result, np.moveaxis(rows, 0, -2)]


def _pushed_forward(f: Callback, tangent: Any, *args: Any) -> Arrays:
    return [f.pushed(args, [0], [tangent[None]])[1][0]]


def _by_products(equations: Equations, product: Callback, b: Any, *args: Any) -> Any:
    def times(v: Any) -> Any:
        return np.array(product.run(np.array(v, float).reshape(b.shape), *args)[0]).ravel()

    assert equations.linear_solve is not None
    x = equations.linear_solve(times, np.array(b).ravel()) if b.any() else np.zeros(b.size)
    return np.asarray(x, float).reshape(b.shape)


def newton_step(equations: Equations, x: Any, params: Sequence[Any], residual: Any = None) -> Any:
    """Return J(x)^-1 times a residual, by default that at x. It may raise LinAlgError."""
    f = equations.residual
    if equations.linear_solve is None:
        own, matrix = f.derive(jacobian_of, (), x, *params)
        return _solved(matrix, own if residual is None else residual)
    residual = f.run(x, *params)[0] if residual is None else residual
    product = f.derived(_pushed_forward, (x, x, *params))
    return _by_products(equations, product, residual, x, *params)


def _singular(equations: Equations) -> Exception:
    return no_gradient(
        equations.name,
        "the Jacobian of its equations is singular or not finite where it stopped",
        "It may not have converged, or its solution is not unique, a multiple root or a pole.\n"
        "Remove redundant unknowns, or hold the result constant with lazyad.stop_gradient.",
        equations.location,
    )


@np.errstate(all="ignore")
def _check(equations: Equations, x: Any, allowed: Any, *params: Any) -> tuple[Any]:
    """Give the way to the exact root, and raise unless that is near and simple.

    Two Newton steps from one residual, at x and at the root, agree only if it is.
    """
    remedy = "Start nearer to the solution, or give the solver more iterations or less tolerance."
    if allowed < 0:
        cause = "it did not converge to where it is clear which bounds and constraints hold"
        raise no_gradient(equations.name, cause, remedy, equations.location)
    try:
        (residual,) = equations.residual.run(x, *params)
        step = newton_step(equations, x, params, residual)
        size, own = np.abs(x[..., : equations.checked]), np.abs(step[..., : equations.checked])
        largest = size.max(-1, keepdims=True)
        if (own > allowed * (1 + size + 1e-3 * largest)).any():
            cause = f"it did not converge, and is about {own.max():.2g} from a solution"
            raise no_gradient(equations.name, cause, remedy, equations.location)
        again = newton_step(equations, x - step, params, residual) if step.any() else step
    except np.linalg.LinAlgError:
        raise _singular(equations) from None
    change = np.abs(again - step)[..., : equations.checked]
    if not (change <= _LARGEST_CHANGE * own.max(-1, keepdims=True) + 1e-15 * largest).all():
        raise _singular(equations)
    # A step could cross a kink, whose multiplier holds for one side only.
    return (step if equations.checked == x.shape[-1] else np.zeros(x.shape),)


def _adjoint_residual(f: Callback, multiplier: Any, g: Any, *args: Any) -> Arrays:
    return [pulled_back(f, [0], multiplier, *args)[0] - g]


def _solve_adjoint(equations: Equations, g: Any, *args: Any) -> tuple[Any]:
    product = equations.residual.derived(pulled_back, (g, *args), (0,))
    try:
        return (_by_products(equations, product, g, *args),)
    except np.linalg.LinAlgError:
        raise _singular(equations) from None


def _root_rule(
    wanted: Sequence[bool],
    g: Any,
    x: Any,
    found: Any,
    allowed: Any,
    *params: Any,
    equations: Equations,
) -> list[Any]:
    f, positions = equations.residual, tuple(k for k, w in enumerate(wanted[1:]) if w and k)
    f.verify()
    if equations.checked:
        x = x - hosted(_check, [equations], [Form.of(x)], found, allowed, *params)[0]
    if equations.linear_solve is None:
        matrix = f.derive(jacobian_of, (), x, *params)[1]
        multiplier = np.linalg.solve(matrix.mT, g[..., None])[..., 0]
    else:
        (guess,) = hosted(_solve_adjoint, [equations], [Form.of(g)], g, x, *params)
        residual = f.derived(_adjoint_residual, (g, g, x, *params))
        adjoint = equations._replace(residual=residual, checked=0)
        multiplier = call(ROOT, guess, allowance(True), g, x, *params, equations=adjoint)
    parts = iter(f.derive(pulled_back, [positions], -multiplier, x, *params))
    return [None, None, *(next(parts) if w else None for w in wanted[2:])]


def _batch_rule(
    is_batched: Sequence[bool],
    size: int,
    x: Any,
    allowed: Any,
    *params: Any,
    equations: Equations,
) -> Any:
    x = x if is_batched[0] else np.broadcast_to(x, (size, *x.shape))
    allowed = np.min(allowed)
    residual = equations.residual.derived(by_rows, (x, *params), (True, *is_batched[2:]))
    return call(ROOT, x, allowed, *params, equations=equations._replace(residual=residual))


def root(x: Any, allowed: Any, *params: Any, equations: Equations) -> Any:
    return x


ROOT = primitive(root, "identity", like_first, region_rule=_root_rule, batch_rule=_batch_rule)


def default_solve(size: int) -> LinearSolve | None:
    return None if size <= _LARGEST_DENSE else solve_by_products


def elementwise_solve(size: int) -> LinearSolve | None:
    """Choose for equations whose Jacobian is likely to be diagonal."""
    return None if size <= 16 else solve_by_products


def as_root(
    residual: Callable[[Any], Any],
    x: Any,
    converged: Any,
    name: str,
    linear_solve: LinearSolve | None = None,
) -> Any:
    """Return the vector `x` with the derivatives of a root of `residual`, which may use nodes."""

    def checked(x: Any) -> Arrays:
        found = residual(x)
        if found.shape != x.shape:
            cause = f"cannot differentiate {name}: {found.size} equations for {x.size} unknowns"
            raise UnsupportedError(located(cause, "Give one equation for each unknown."))
        return [found]

    closure = closed(checked, Form.of(x))
    if closure.is_opaque:
        run_pinned(lambda given: given[0](given[1]), (closure, x))
    if not (is_active(*closure.captured) and x.size):
        return x
    solve = linear_solve or default_solve(x.size)
    equations = Equations(closure.callback, name, user_location(), solve, x.size)
    return call(ROOT, x, allowance(converged), *closure.captured, equations=equations)
