"""Least squares. The solution's derivative uses the exact Hessian, and not only the Jacobian."""

import inspect
from functools import partial
from typing import Any

import numpy as np
from scipy import optimize
from scipy.optimize import Bounds, OptimizeResult

from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import REAL
from lazyad.implicit.closures import in_scope
from lazyad.implicit.derivatives import pushed_by_transposing
from lazyad.ops.declare import unsupported
from lazyad.ops.joining import as_array
from lazyad.optimize.uncertainty import model_parameters, weights_for, whitened
from lazyad.scipy.optimize.minima import gradient, minimum
from lazyad.scipy.optimize.running import close_callbacks, form_of, read_result, run_solver
from lazyad.scipy.solving import (
    Arguments,
    Function,
    Run,
    as_tuple,
    result_of,
    solver_rule,
    with_args,
)

#: Each takes the squares of the residuals, in units of f_scale.
_LOSSES: dict[str, Function] = {
    "linear": lambda z: z,
    "soft_l1": lambda z: 2 * (np.sqrt(1 + z) - 1),
    "huber": lambda z: np.where(z <= 1, z, 2 * np.sqrt(np.where(z <= 1, 1, z)) - 1),
    "cauchy": np.log1p,
    "arctan": np.arctan,
}


def _cost(f: Function, x: Any, loss: Any = "linear", scale: Any = 1.0) -> Any:
    squares = (np.ravel(f(x)) / scale) ** 2
    each = loss(squares)[0] if callable(loss) else _LOSSES[loss](squares)
    return scale**2 * np.sum(each) / 2


def _box(arguments: Arguments) -> Any:
    """Return the bounds as a pair, and leave them so among the arguments."""
    if isinstance(bounds := arguments.get("bounds"), Bounds):
        bounds = arguments["bounds"] = bounds.lb, bounds.ub
    return bounds


def least_squares_solution(run: Run, f: Function, original: Function, box: Any = None) -> Any:
    return minimum(run, partial(_cost, f), original, box)


def _jacobian(f: Function, x: Any) -> Any:
    return pushed_by_transposing(lambda x: [np.ravel(f(x))], [x], [0], [np.eye(len(x))])[1].T


@solver_rule(optimize.least_squares, callbacks="fun jac loss")
def _least_squares(original: Function, arguments: Arguments) -> Any:
    form, box = form_of(arguments["x0"], is_vector=True), _box(arguments)
    args, kwargs = arguments.pop("args", ()), arguments.pop("kwargs", None)
    if callable(loss := arguments.get("loss", "linear")):
        start = as_array(arguments["x0"]).astype(REAL).ravel()
        size = as_array(with_args(arguments["fun"], args, kwargs)(start)).size
        loss = close_callbacks(arguments, "loss", Form((size,), REAL), ())
    f = close_callbacks(arguments, "fun jac", form, args, kwargs)
    run = run_solver(original, arguments, form, read_result)
    cost = partial(_cost, f, loss=loss, scale=arguments.get("f_scale", 1.0))
    x = minimum(run, cost, original, box)
    makers: dict[str, Function] = {
        "fun": lambda: np.ravel(f(x)),
        "cost": lambda: cost(x),
        "grad": lambda: gradient(cost, x),
    }
    if loss == "linear":  # else SciPy scales it for its own steps
        makers["jac"] = lambda: _jacobian(f, x)
    return result_of(run, OptimizeResult, makers, x=x)


def _read_minpack(found: Any) -> Any:
    x, covariance, info, message, status = found
    fields = {"message": message, "status": status, "covariance": covariance}
    return x, status in (1, 2, 3, 4), info | fields


def _covariance(f: Function, x: Any) -> Any:
    inverse = np.linalg.inv(np.linalg.qr(_jacobian(f, x))[1])
    return inverse @ inverse.T


def _full_output(run: Run, f: Function, x: Any) -> tuple[Any, ...]:
    info = result_of(run, OptimizeResult, {"fvec": lambda: np.ravel(f(x))})
    return info, run.field("message"), run.field("status")


@solver_rule(optimize.leastsq, callbacks="func Dfun")
def _leastsq(original: Function, arguments: Arguments) -> Any:
    form = form_of(arguments["x0"], is_vector=True)
    f = close_callbacks(arguments, "func Dfun", form, as_tuple(arguments.pop("args", ())))
    run = run_solver(original, arguments | {"full_output": True}, form, _read_minpack)
    x = least_squares_solution(run, f, original)
    if arguments.get("full_output"):
        return x, _covariance(f, x), *_full_output(run, f, x)
    return x, run.field("status")


def _fit_curve(original: Function, signature: Any, f: Function, jac: Any, **options: Any) -> Any:
    def model(_: Any, *p: Any) -> Any:
        return f(np.array(p))

    model.__signature__ = signature  # type: ignore[attr-defined]
    slopes = (lambda _, *p: jac(np.array(p))) if callable(jac) else jac
    return original(model, None, jac=slopes, **options)


@solver_rule(optimize.curve_fit, callbacks="f jac")
def _curve_fit(original: Function, arguments: Arguments) -> Any:
    if arguments.pop("nan_policy", None) is not None:
        raise unsupported("curve_fit's nan_policy", "Select the finite data first.")
    if callable(arguments.get("loss")):
        raise unsupported("curve_fit with a loss function", "Use least_squares.")
    model, jac, start = arguments["f"], arguments.setdefault("jac"), arguments.get("p0")
    xdata, ydata, sigma = arguments.pop("xdata"), arguments["ydata"], arguments.get("sigma")
    xdata = as_array(xdata).astype(REAL) if isinstance(xdata, list | tuple | np.ndarray) else xdata
    size = len(model_parameters(model)) if start is None else as_array(start).size
    form, box = Form((size,), REAL), _box(arguments)
    arguments["f"] = lambda p: in_scope(model)(xdata, *p)
    arguments["jac"] = (lambda p: in_scope(jac)(xdata, *p)) if callable(jac) else jac
    curve = close_callbacks(arguments, "f jac", form, ())
    fit = partial(_fit_curve, original, inspect.signature(model) if start is None else None)
    run = run_solver(fit, arguments | {"full_output": True}, form, _read_minpack)

    weights = weights_for(sigma, ydata := as_array(ydata))

    def residuals(p: Any) -> Any:
        return whitened(curve(p) - ydata, weights)

    loss, spare = arguments.get("loss", "linear"), ydata.size - size
    cost = partial(_cost, residuals, loss=loss, scale=arguments.get("f_scale", 1.0))
    x = minimum(run, cost, original, box)
    if loss != "linear":
        covariance = run.field("covariance")
    elif arguments.get("absolute_sigma"):
        covariance = _covariance(residuals, x)
    elif spare > 0:
        covariance = _covariance(residuals, x) * (2 * cost(x) / spare)
    else:
        covariance = np.full((size, size), np.inf)
    return x, covariance, *(_full_output(run, residuals, x) if arguments.get("full_output") else ())
