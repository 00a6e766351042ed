"""Running one of scipy.optimize's solvers on recorded callbacks."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from lazyad.graph.subgraphs import Form
from lazyad.implicit.closures import Closure
from lazyad.implicit.hosted import Bound, replaced
from lazyad.ops.joining import as_array
from lazyad.scipy.solving import FLAG, Arguments, Function, Run, closure_of, for_scipy, with_args

#: Takes what a solver returns. Gives the solution, whether it converged, and the other fields.
Reader = Callable[[Any], tuple[Any, Any, Mapping[str, Any]]]


def form_of(start: Any, *, is_vector: bool = False) -> Form:
    """Return the form of the points that a solver tries, from its first."""
    array = as_array(start)
    dtype = np.dtype(complex if array.dtype.kind == "c" else float)
    return Form((array.size,) if is_vector else array.shape, dtype)


def close_callbacks(
    arguments: Arguments, names: str, form: Form, args: Any, kwargs: Any = None, count: int = 1
) -> Function:
    """Put closures in place of the named callbacks, of which the first has `count` results.

    Return the function that gives the first result of the first.
    """
    main, *others = names.split()
    closure: Closure = closure_of(with_args(arguments[main], args, kwargs), form, count=count)
    arguments[main] = closure
    for name in others:
        if callable(arguments.get(name)):
            forms = (form, form) if name == "hessp" else (form,)
            arguments[name] = closure_of(with_args(arguments[name], args, kwargs), *forms)
    return lambda x: closure(np.reshape(x, form.shape)[()])[0]


def run_solver(solver: Function, arguments: Arguments, form: Form, reader: Reader) -> Run:
    """Record a run, whose outputs are the solution and whether it converged."""

    def solve(given: Arguments) -> Any:
        return reader(solver(**replaced(lambda x: for_scipy(x) if type(x) is Bound else x, given)))

    return Run(solve, arguments, [form, FLAG])


def read_result(result: Any) -> tuple[Any, Any, Mapping[str, Any]]:
    return result.x, result.get("success", True), result
