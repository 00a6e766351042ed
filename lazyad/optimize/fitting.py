"""SciPy's minimize and least_squares on nested parameters, with compiled derivatives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial, update_wrapper
from typing import Any

import numpy as np
import scipy.optimize
from array_api_compat import is_dask_array
from tqdm.auto import tqdm

from lazyad.frontend import routed
from lazyad.graph.trees import flatten
from lazyad.optimize.vectors import Layout, flattened, with_arrays
from lazyad.transforms.grad import grad, value_and_grad
from lazyad.transforms.jacobian import hessian, jacobian
from lazyad.transforms.jit import jit

Function = Callable[..., Any]
_WITHOUT_GRADIENT = {"nelder-mead", "powell", "cobyla", "cobyqa"}
_WITH_PRODUCTS = {"newton-cg", "trust-ncg", "trust-krylov", "trust-constr"}
_WITH_HESSIAN = {"dogleg", "trust-exact"}
_LONG = 2  # seconds


def _around(function: Function, wrapper: Function, *given: Any) -> Function:
    """Return a partial, which pickles, and through which a scope finds the user's globals."""
    return update_wrapper(partial(wrapper, function, *given), function, updated=())


def _on_vector(function: Function, layout: Layout, x: Any, *args: Any) -> Any:
    return routed(function)(layout.nested(x), *args)


def _as_scalar(loss: Function, *args: Any) -> Any:
    result = routed(loss)(*args)
    return result.reshape(())[()] if np.ndim(result) and np.size(result) == 1 else result


def _joined(residuals: Function, *args: Any) -> Any:
    return np.concatenate(
        [np.ravel(part) for part in flatten(routed(residuals)(*args))[0]], dtype=float
    )


def _hessian_times(loss: Function, point: tuple[Any, Any], *args: Any) -> Any:
    x, direction = point
    return grad(lambda x: grad(loss)(x, *args) @ direction)(x)


def _as_data(args: Any) -> Any:
    return with_arrays(args if isinstance(args, tuple) else (args,))


def _compiled(function: Function, args: Any) -> Function:
    """Return `x -> function(x, *args)`, compiled, and summed over the blocks of any Dask arrays."""
    if any(map(is_dask_array, args)):
        from lazyad.dask import summed

        step = summed(function)
    else:
        step = jit(function)
    return lambda x: step(x, *args)


@contextmanager
def _displayed(function: Function, cost: Function, progress: bool | None) -> Iterator[Function]:
    """By default the display appears in a terminal or a notebook, once a fit has become long."""
    settings = {"disable": None, "delay": _LONG} if progress is None else {"disable": not progress}
    with tqdm(unit=" evaluations", **settings) as display:

        def counted(x: Any) -> Any:
            result = function(x)
            if not display.disable:
                display.set_postfix(loss=f"{cost(result):.6g}", refresh=False)
                display.update()
            return result

        yield counted


def minimize(
    loss: Function,
    params: Any,
    args: Any = (),
    method: str | None = None,
    bounds: Any = None,
    *,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Minimise `loss(params, *args)`. Return SciPy's result, with `x` nested as `params` are.

    The default method is L-BFGS-B, or SLSQP with constraints. Other keywords go to
    scipy.optimize.minimize, and so a callback or a constraint sees the flat vector.
    """
    start, layout = flattened(params)
    flat, args = _around(_around(loss, _as_scalar), _on_vector, layout), _as_data(args)
    if any(map(is_dask_array, args)):
        from lazyad.dask import check_is_a_sum

        check_is_a_sum(flat, np.where(start == 0, 0.1, start), args)  # a penalty may vanish at 0
    method = method or ("SLSQP" if options.get("constraints") else "L-BFGS-B")
    name = str(method).lower()
    if name in _WITH_PRODUCTS:
        product = _compiled(_around(flat, _hessian_times), args)
        options.setdefault("hessp", lambda x, v: product((x, np.asarray(v, float))))
    elif name in _WITH_HESSIAN:
        options.setdefault("hess", _compiled(hessian(flat), args))
    has_gradient = name not in _WITHOUT_GRADIENT
    step = _compiled(value_and_grad(flat) if has_gradient else flat, args)
    with _displayed(step, lambda result: flatten(result)[0][0], progress) as counted:
        limits = layout.bounds(bounds, are_pairs=True)
        result = scipy.optimize.minimize(
            counted, start, method=method, jac=has_gradient or None, bounds=limits, **options
        )
    result.x = layout.nested(result.x)
    return result


def least_squares(
    residuals: Function,
    params: Any,
    args: Any = (),
    bounds: Any = None,
    *,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Minimise the squares of `residuals(params, *args)`, which gives arrays in any containers.

    Return SciPy's result, with `x` nested as `params` are. Other keywords go to
    scipy.optimize.least_squares.
    """
    if any(map(is_dask_array, args := _as_data(args))):
        raise TypeError(
            "least_squares holds every residual in memory: use minimize for Dask arrays"
        )
    start, layout = flattened(params)
    if kwargs := options.pop("kwargs", None):
        residuals = partial(residuals, **with_arrays(kwargs))
    flat = _around(_around(residuals, _joined), _on_vector, layout)
    limits = layout.bounds(bounds, are_pairs=False) or (-np.inf, np.inf)
    with _displayed(_compiled(flat, args), lambda r: r @ r / 2, progress) as counted:
        result = scipy.optimize.least_squares(
            counted, start, _compiled(jacobian(flat), args), limits, **options
        )
    result.x = layout.nested(result.x)
    return result
