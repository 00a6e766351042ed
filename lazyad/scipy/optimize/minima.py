"""Minima, with bounds and constraints."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize
from scipy.optimize import Bounds, LinearConstraint, NonlinearConstraint, OptimizeResult

from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import REAL, SCALAR
from lazyad.implicit.derivatives import linearized
from lazyad.implicit.minima import as_minimum
from lazyad.ops.joining import as_array
from lazyad.optimize.vectors import as_vector
from lazyad.scipy.optimize.running import close_callbacks, form_of, read_result, run_solver
from lazyad.scipy.solving import Arguments, Function, Run, as_tuple, result_of, solver_rule

_IGNORE_BOUNDS = "bfgs cg newton-cg dogleg trust-ncg trust-exact trust-krylov"
_TAKE_CONSTRAINTS = "slsqp cobyla cobyqa trust-constr"
_OPEN = -np.inf, np.inf
#: A function, and its least and greatest values.
Constraint = tuple[Function, Any, Any]


def minimum(
    run: Run,
    objective: Function,
    original: Function,
    box: Sequence[Any] | None = None,
    constraints: Sequence[Constraint] = (),
) -> Any:
    """Give a run's solution its derivatives. `box` has the lower and the upper bounds."""
    x, converged = run.outputs
    limits = None
    if box is not None or constraints:
        parts = [(x.size, *(_OPEN if box is None else box))]
        parts += [(np.size(function(x)), low, high) for function, low, high in constraints]
        limits = [
            np.concatenate([np.broadcast_to(as_vector(as_array(p[k])), p[:1]) for p in parts])
            for k in (1, 2)
        ]

    def problem(vector: Any) -> tuple[Any, Any]:
        values = [as_vector(function(vector)) for function, _, _ in constraints]
        return objective(vector), np.concatenate([np.zeros(0), *values])

    found = as_minimum(problem, as_vector(x), converged, original.__name__, limits)
    run.anchors = [found]
    return found.reshape(x.shape)[()]


def _least(f: Function, x: Any) -> Any:
    return np.reshape(f(x), ())[()]


def gradient(f: Function, x: Any) -> Any:
    return linearized(lambda x: [_least(f, x)], [x], [0])[1](np.float64(1))[0]


def _box(bounds: Any) -> Any:
    if bounds is None or isinstance(bounds, Bounds):
        return bounds and (bounds.lb, bounds.ub)
    pairs = [
        [default if end is None else np.reshape(end, ()) for end, default in zip(pair, _OPEN)]
        for pair in bounds
    ]
    return tuple(map(list, zip(*pairs)))


def _constraint(given: Any, form: Form) -> tuple[Arguments, Constraint]:
    """Return a constraint as data from which SciPy's can be made, and as the rule needs it."""
    if isinstance(given, dict):
        fields = dict(given)
        f = close_callbacks(fields, "fun jac", form, fields.pop("args", ()))
        high = 0.0 if fields["type"].lower() == "eq" else np.inf
        return fields | {"kind": dict}, (f, 0.0, high)
    fields = {name: getattr(given, name) for name in ("lb", "ub", "keep_feasible")}
    if isinstance(given, LinearConstraint):
        fields |= {"A": given.A, "kind": LinearConstraint}
        return fields, (lambda x: given.A @ x, given.lb, given.ub)
    # A Hessian would only change SciPy's path to the solution.
    fields |= {"fun": given.fun, "jac": given.jac, "kind": NonlinearConstraint}
    return fields, (close_callbacks(fields, "fun jac", form, ()), given.lb, given.ub)


def _minimize(original: Function, constraints: Any, bounds: Any, **arguments: Any) -> Any:
    made = [fields.pop("kind")(**fields) for fields in constraints]
    return original(constraints=made, bounds=bounds and Bounds(*bounds), **arguments)


@solver_rule(optimize.minimize, callbacks="fun jac hess hessp constraints")
def _minimize_rule(original: Function, arguments: Arguments) -> Any:
    form = Form((as_array(arguments["x0"]).size,), REAL)
    count, args = 1 + (arguments.get("jac") is True), as_tuple(arguments.pop("args", ()))
    f = close_callbacks(arguments, "fun jac hess hessp", form, args, count=count)
    given = arguments.get("constraints") or ()
    is_single = isinstance(given, dict | LinearConstraint | NonlinearConstraint)
    pairs = [_constraint(one, form) for one in ([given] if is_single else given)]
    box = _box(bounds := arguments.get("bounds"))
    arguments["bounds"] = box and (*box, getattr(bounds, "keep_feasible", False))
    arguments["constraints"] = [data for data, _ in pairs]
    run = run_solver(partial(_minimize, original), arguments, form, read_result)
    method = arguments.get("method")
    if isinstance(method, str):  # SciPy warns of what a method cannot handle, and goes on
        box = None if method.lower() in _IGNORE_BOUNDS.split() else box
        pairs = pairs if method.lower() in _TAKE_CONSTRAINTS.split() else []
    x = minimum(run, f, original, box, [rule for _, rule in pairs])
    name = "grad" if str(method).lower() == "trust-constr" else "jac"
    return result_of(run, OptimizeResult, {name: lambda: gradient(f, x)}, x=x, fun=_least(f, x))


@solver_rule(optimize.minimize_scalar, callbacks="fun")
def _minimize_scalar(original: Function, arguments: Arguments) -> Any:
    f = close_callbacks(arguments, "fun", SCALAR, as_tuple(arguments.pop("args", ())))
    run = run_solver(original, arguments, SCALAR, read_result)
    x = minimum(run, f, original, arguments.get("bounds"))
    return result_of(run, OptimizeResult, {}, x=x, fun=_least(f, x))


#: By the older function: its callbacks, and what it returns with full_output after x and f(x).
_OLDER = {
    optimize.brent: ("func", "nit nfev"),
    optimize.golden: ("func", "nfev"),
    optimize.fminbound: ("func", "status nfev"),
    optimize.fmin: ("func", "nit nfev status"),
    optimize.fmin_powell: ("func", "direc nit nfev status"),
    optimize.fmin_cg: ("f fprime", "nfev njev status"),
    optimize.fmin_bfgs: ("f fprime", "jac hess_inv nfev njev status"),
}


@solver_rule(*_OLDER, callbacks="func f fprime")
def _older(original: Function, arguments: Arguments) -> Any:
    callbacks, rest = _OLDER[original]
    form = form_of(arguments["x0"], is_vector=True) if "x0" in arguments else SCALAR
    f = close_callbacks(arguments, callbacks, form, as_tuple(arguments.pop("args", ())))
    history = ["allvecs"] * bool(arguments.get("retall"))

    def read(found: Any) -> Any:
        fields = dict(zip(rest.split() + history, found[2:], strict=True))
        return found[0], not fields.get("status"), fields

    run = run_solver(original, arguments | {"full_output": True}, form, read)
    box = (arguments["x1"], arguments["x2"]) if original is optimize.fminbound else None
    x = minimum(run, f, original, box)
    if arguments.get("full_output"):
        return x, _least(f, x), *map(run.field, rest.split() + history)
    return (x, run.field("allvecs")) if history else x
