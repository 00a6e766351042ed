"""Roots and fixed points."""

import warnings
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize
from scipy.optimize import OptimizeResult, RootResults

from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import SCALAR
from lazyad.implicit.roots import as_root, elementwise_solve
from lazyad.optimize.vectors import Layout, as_vector
from lazyad.scipy.optimize.fits import least_squares_solution
from lazyad.scipy.optimize.running import close_callbacks, form_of, read_result, run_solver
from lazyad.scipy.solving import (
    Arguments,
    Function,
    Run,
    as_python_float,
    as_tuple,
    result_of,
    solver_rule,
)


def _root(run: Run, f: Function, original: Function, *, is_elementwise: bool = False) -> Any:
    x, converged = run.outputs
    layout, is_complex = Layout.of(x), x.dtype.kind == "c"

    def residual(vector: Any) -> Any:
        found = f(layout.nested(vector))
        return as_vector(found + 0j if is_complex else found)

    solve = elementwise_solve(x.size) if is_elementwise else None
    found = layout.nested(as_root(residual, as_vector(x), converged, original.__name__, solve))
    run.anchors = [found]
    return found


def _read_pair(pair: Any) -> Any:
    return pair[0], pair[1].converged, pair[1]


@solver_rule(
    optimize.bisect,
    optimize.brenth,
    optimize.brentq,
    optimize.ridder,
    optimize.toms748,
    callbacks="f",
)
def _bracketed(original: Function, arguments: Arguments) -> Any:
    f = close_callbacks(arguments, "f", SCALAR, as_tuple(arguments.pop("args", ())))
    run = run_solver(original, arguments | {"full_output": True}, SCALAR, _read_pair)
    x = _root(run, f, original)
    x = x if original is optimize.toms748 else as_python_float(x)
    return (x, result_of(run, RootResults, {}, root=x)) if arguments.get("full_output") else x


class _Roots(NamedTuple):
    root: Any
    converged: Any
    zero_der: Any


@solver_rule(optimize.newton, callbacks="func fprime fprime2")
def _newton(original: Function, arguments: Arguments) -> Any:
    form = form_of(arguments["x0"])
    f = close_callbacks(arguments, "func fprime fprime2", form, arguments.pop("args", ()))
    is_array = np.prod(form.shape) > 1

    def read_roots(found: Any) -> Any:
        return found.root, found.converged.all(), found._asdict()

    reader = read_roots if is_array else _read_pair
    run = run_solver(original, arguments | {"full_output": True}, form, reader)
    x = _root(run, f, original, is_elementwise=True)
    if not arguments.get("full_output"):
        return x
    if is_array:
        return _Roots(x, run.field("converged"), run.field("zero_der"))
    return x, result_of(run, RootResults, {}, root=x)


def _comes_with_value(derivative: Any) -> bool:
    return not callable(derivative) and bool(derivative)


@solver_rule(optimize.root_scalar, callbacks="f fprime fprime2")
def _root_scalar(original: Function, arguments: Arguments) -> Any:
    start, args = arguments.get("x0"), as_tuple(arguments.pop("args", ()))
    form = SCALAR if start is None else Form((), form_of(start).dtype)
    first, second = (_comes_with_value(arguments.get(name)) for name in ("fprime", "fprime2"))
    f = close_callbacks(arguments, "f fprime fprime2", form, args, count=3 if second else 1 + first)
    run = run_solver(original, arguments, form, lambda found: (found.root, found.converged, found))
    return result_of(run, RootResults, {}, root=_root(run, f, original))


@solver_rule(optimize.fsolve, callbacks="func fprime")
def _fsolve(original: Function, arguments: Arguments) -> Any:
    form, is_full = form_of(arguments["x0"], is_vector=True), arguments.pop("full_output", False)
    f = close_callbacks(arguments, "func fprime", form, as_tuple(arguments.pop("args", ())))

    def read(found: Any) -> Any:
        x, info, status, message = found
        if status != 1 and not is_full:
            warnings.warn(message, RuntimeWarning, stacklevel=2)
        return x, status == 1, info | {"status": status, "message": message}

    run = run_solver(original, arguments | {"full_output": True}, form, read)
    x = _root(run, f, original)
    if not is_full:
        return x
    info = result_of(run, OptimizeResult, {"fvec": lambda: np.ravel(f(x))})
    return x, info, run.field("status"), run.field("message")


@solver_rule(optimize.root, callbacks="fun jac")
def _system(original: Function, arguments: Arguments) -> Any:
    method, args = arguments.get("method", "hybr").lower(), as_tuple(arguments.pop("args", ()))
    is_minpack = method in ("hybr", "lm")
    form = form_of(arguments["x0"], is_vector=is_minpack)
    count = 1 + (is_minpack and _comes_with_value(arguments.get("jac")))
    f = close_callbacks(arguments, "fun jac", form, args, count=count)
    run = run_solver(original, arguments, form, read_result)
    # Levenberg-Marquardt minimises squares, of which there may be more than unknowns.
    x = least_squares_solution(run, f, original) if method == "lm" else _root(run, f, original)
    return result_of(run, OptimizeResult, {"fun": lambda: np.ravel(f(x))}, x=x)


def _read_alone(x: Any) -> Any:
    return x, True, {}


@solver_rule(optimize.fixed_point, callbacks="func")
def _fixed_point(original: Function, arguments: Arguments) -> Any:
    form = form_of(arguments["x0"])
    f = close_callbacks(arguments, "func", form, arguments.pop("args", ()))
    run = run_solver(original, arguments, form, _read_alone)
    return _root(run, lambda x: f(x) - x, original, is_elementwise=True)


@solver_rule(
    optimize.anderson, optimize.broyden1, optimize.broyden2, optimize.newton_krylov, callbacks="F"
)
def _large_system(original: Function, arguments: Arguments) -> Any:
    form = form_of(arguments["xin"])
    f = close_callbacks(arguments, "F", form, ())
    return _root(run_solver(original, arguments, form, _read_alone), f, original)
