"""Decorators that give a solver the derivatives of its solution."""

from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np

from lazyad.errors import UnsupportedError, located
from lazyad.graph.arrays import detached
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import Form
from lazyad.graph.trees import flatten, unflatten
from lazyad.implicit.callbacks import value_of
from lazyad.implicit.closures import in_scope
from lazyad.implicit.derivatives import has_node
from lazyad.implicit.hosted import hosted
from lazyad.implicit.minima import as_minimum
from lazyad.implicit.roots import LinearSolve, as_root
from lazyad.optimize.vectors import Layout, as_vector, with_arrays

Function = Callable[..., Any]


class _Solve:
    """A call of a solver, as a function from the values of its nodes to a vector."""

    def __init__(self, solver: Function, arguments: Any) -> None:
        self.solver, (leaves, self.outline) = solver, flatten(arguments)
        self.positions = [k for k, leaf in enumerate(leaves) if isinstance(leaf, ArrayNode)]
        self.nodes = [leaves[k] for k in self.positions]
        self.others = [None if isinstance(x, ArrayNode) else detached(x) for x in leaves]
        #: A result that has been computed, in order to learn its form, and not yet handed out.
        self.pending: list[Any] = []

    def result(self, values: Any) -> Any:
        leaves = list(self.others)
        for k, value in zip(self.positions, values, strict=True):
            leaves[k] = value
        args, kwargs = unflatten(self.outline, list(map(detached, leaves)))
        with modes(scope=None, lazy=False):
            found = with_arrays(self.solver(*args, **kwargs))
        if has_node(flatten(found)[0]):
            cause = f"the solver {_name(self.solver)} uses a node that is not among its arguments"
            raise UnsupportedError(located(cause, "Pass it as an argument."))
        return found

    def __call__(self, *values: Any) -> tuple[Any]:
        return (as_vector(self.pending.pop() if self.pending else self.result(values)),)


def _name(solver: Function) -> str:
    return getattr(solver, "__name__", type(solver).__name__)


def _decorator(attach: Function) -> Callable[[Function], Function]:
    """`attach(x, layout, name, args, kwargs)` gives the vector `x` its derivatives."""

    def decorate(solver: Function) -> Function:
        @wraps(solver)
        def solve(*args: Any, **kwargs: Any) -> Any:
            job = _Solve(solver, (args, kwargs))
            nodes, job.nodes = job.nodes, []
            if not (nodes or local.state.scope):
                return solver(*args, **kwargs)
            job.pending.append(job.result(list(map(value_of, nodes))))
            layout = Layout.of(job.pending[0])
            form = Form((sum(layout.sizes),), np.dtype(float))
            (x,) = hosted(job, (), [form], *nodes, is_effect=True)
            job.pending.clear()
            return layout.nested(attach(x, layout, _name(solver), args, kwargs))

        return solve

    return decorate


def custom_root(
    residual: Function, *, linear_solve: LinearSolve | None = None
) -> Callable[[Function], Function]:
    """Decorate a `solver(*args)` that finds an x at which `residual(x, *args)` is zero.

    The solver is given plain arrays, and may be any code. `residual` is differentiated in its
    place. x and the residual may be arrays in containers, with as many numbers in one as in the
    other. `linear_solve(product, b)` may replace the default way of finding the vector v with
    `product(v) == b`, where `product` multiplies by the residual's Jacobian or by its transpose.
    """

    def attach(x: Any, layout: Layout, name: str, args: Any, kwargs: Any) -> Any:
        def on_vector(x: Any) -> Any:
            return as_vector(in_scope(residual)(layout.nested(x), *args, **kwargs))

        return as_root(on_vector, x, np.True_, name, linear_solve)

    return _decorator(attach)


def custom_fixed_point(
    step: Function, *, linear_solve: LinearSolve | None = None
) -> Callable[[Function], Function]:
    """Decorate a `solver(*args)` that finds an x which `step(x, *args)` gives back."""

    def residual(x: Any, *args: Any, **kwargs: Any) -> Any:
        before = np.copy(as_vector(x))  # a step may update x in place
        return as_vector(in_scope(step)(x, *args, **kwargs)) - before

    return custom_root(residual, linear_solve=linear_solve)


def custom_minimum(
    loss: Function, *, bounds: Any = None, linear_solve: LinearSolve | None = None
) -> Callable[[Function], Function]:
    """Decorate a `solver(*args)` that finds the real x at which `loss(x, *args)` is least.

    `bounds` are those that the solver keeps to, in the form that `lazyad.optimize` takes.
    """

    def attach(x: Any, layout: Layout, name: str, args: Any, kwargs: Any) -> Any:
        def problem(x: Any) -> tuple[Any, Any]:
            return in_scope(loss)(layout.nested(x), *args, **kwargs), np.zeros(0)

        box = layout.bounds(bounds, are_pairs=False)
        limits = box and [np.broadcast_to(ends, x.shape).astype(float) for ends in (box.lb, box.ub)]
        return as_minimum(problem, x, np.True_, name, limits, linear_solve)

    return _decorator(attach)
