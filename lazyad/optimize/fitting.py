"""SciPy's minimize, least_squares and curve_fit on nested parameters, with compiled derivatives."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial, update_wrapper
from operator import itemgetter
from typing import Any

import numpy as np
import scipy.optimize
from array_api_compat import is_dask_array
from tqdm.auto import tqdm

from lazyad.frontend import routed
from lazyad.graph.trees import flatten
from lazyad.optimize.uncertainty import (
    CurveFit,
    FitResult,
    covariance_of_loss,
    covariance_of_squares,
    model_parameters,
    weights_for,
    whitened,
)
from lazyad.optimize.vectors import Layout, as_vector, flattened, with_arrays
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
    parts = flatten(routed(residuals)(*args))[0]
    return np.concatenate([np.ravel(routed(np.asarray)(part)) for part in parts], dtype=float)


def _hessian_times(loss: Function, point: tuple[Any, Any], *args: Any) -> Any:
    x, direction = point
    return grad(lambda x: grad(loss)(x, *args) @ direction)(x)


def _as_data(args: Any) -> Any:
    return with_arrays(args if isinstance(args, tuple) else (args,))


def _with_direction(loss: Function) -> Function:
    return _around(loss, _hessian_times)


def _compiled(
    function: Function, args: Any, transform: Function | None = None, *, once: bool = False
) -> Function:
    """Return `x -> transform(function)(x, *args)`, compiled, and by blocks for Dask arrays."""
    if any(map(is_dask_array, args)):
        from lazyad.dask.losses import over_blocks

        step = over_blocks(
            function, transform, itemgetter(0) if transform is _with_direction else None
        )
    else:
        step = transform(function) if transform else function
        step = step if once else jit(step)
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


def _first(loss: Function, *args: Any) -> Any:
    return routed(loss)(*args)[0]


def _limits(bounds: Any) -> Any:
    """Return any of SciPy's forms as a Bounds."""
    if bounds is None or isinstance(bounds, scipy.optimize.Bounds):
        return bounds
    ends = np.array(list(bounds), float)
    return scipy.optimize.Bounds(*np.where(np.isnan(ends), [-np.inf, np.inf], ends).T)


def minimize(
    loss: Function,
    params: Any,
    args: Any = (),
    method: str | None = None,
    bounds: Any = None,
    *,
    jac: Any = None,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Minimise `loss(params, *args)`. Return SciPy's result, with `x` nested as `params` are.

    The result prints as a table. Its `stderr`, `covariance` and `cov` come from the inverse
    Hessian, and so are the fit's errors if the loss is a negative log-likelihood.

    The default method is L-BFGS-B, or SLSQP with constraints. `jac` replaces the compiled gradient,
    in any of SciPy's forms. Other keywords go to scipy.optimize.minimize, and so a callback or a
    constraint sees the flat vector.
    """
    (start, layout), args = flattened(params), _as_data(args)
    scalar = _around(_around(loss, _first) if jac is True else loss, _as_scalar)
    flat = _around(scalar, _on_vector, layout)
    method = method or ("SLSQP" if options.get("constraints") else "L-BFGS-B")
    name = str(method).lower()
    if name in _WITH_PRODUCTS:
        product = _compiled(flat, args, _with_direction)
        options.setdefault("hessp", lambda x, v: product((x, np.asarray(v, float))))
    elif name in _WITH_HESSIAN:
        options.setdefault("hess", _compiled(flat, args, hessian))

    def with_own_gradient(x: Any) -> Any:
        point = layout.nested(x)
        value, slope = (
            loss(point, *args) if jac is True else (loss(point, *args), jac(point, *args))
        )
        return np.squeeze(value), as_vector(slope)

    if jac is True or callable(jac):
        step, derivative = with_own_gradient, True
    elif jac is None and name not in _WITHOUT_GRADIENT:
        step, derivative = _compiled(flat, args, value_and_grad), True
    else:
        step, derivative = _compiled(flat, args), jac
    limits = _limits(layout.bounds(bounds, are_pairs=True))
    with _displayed(step, lambda result: flatten(result)[0][0], progress) as counted:
        result = scipy.optimize.minimize(
            counted, start, method=method, jac=derivative, bounds=limits, **options
        )

    def estimate() -> Any:
        value, gradient = _compiled(flat, args, value_and_grad, once=True)(result.x)
        if not np.isclose(value, result.fun, rtol=1e-5, atol=1e-9):
            raise ValueError(
                f"the loss was {result.fun} and is now {value}: read a fit's errors before "
                "changing its data"
            )
        curvature = _compiled(flat, args, hessian, once=True)(result.x)
        return covariance_of_loss(result.x, gradient, curvature, limits)

    return FitResult.of(result, layout, None if options.get("constraints") else estimate)


def _jacobian(flat: Function, args: Any, sparse: bool | None, options: dict[str, Any]) -> Function:
    """Return the compiled Jacobian, in a form that SciPy's chosen solver takes."""
    if sparse is None and (options.get("method") == "lm" or options.get("tr_solver") == "exact"):
        sparse = False
    elif sparse is None and options.get("jac_sparsity") is not None:
        sparse = True
    compiled = _compiled(flat, args, partial(jacobian, sparse=sparse))
    kinds: list[Any] = []

    def derivative(x: Any) -> Any:
        """SciPy chooses its solver by the first one, and a branch may make another differ."""
        found = compiled(x)
        kinds[1:] = [type(found)]
        if kinds[0] is kinds[-1]:
            return found
        return found.toarray() if kinds[0] is np.ndarray else kinds[0](found)

    return derivative


def least_squares(
    residuals: Function,
    params: Any,
    args: Any = (),
    bounds: Any = None,
    *,
    jac: Any = None,
    sparse: bool | None = None,
    absolute_sigma: bool = False,
    progress: bool | None = None,
    **options: Any,
) -> Any:
    """Minimise the squares of `residuals(params, *args)`, which gives arrays in any containers.

    Return SciPy's result, with `x` nested as `params` are. It prints as a table, and has `stderr`,
    `covariance` and `cov`. Those take the residuals' variance from the fit, or with
    `absolute_sigma` take it to be 1. `jac` replaces the compiled Jacobian, in any of SciPy's forms.
    The compiled one is a sparse matrix if `sparse`, and by default if it is large and mostly zero.
    Other keywords go to scipy.optimize.least_squares.
    """
    if any(map(is_dask_array, args := _as_data(args))):
        raise TypeError(
            "least_squares holds every residual in memory: use minimize for Dask arrays"
        )
    (start, layout), kwargs = flattened(params), with_arrays(options.pop("kwargs", None) or {})
    residuals = partial(residuals, **kwargs) if kwargs else residuals
    flat = _around(_around(residuals, _joined), _on_vector, layout)
    limits = layout.bounds(bounds, are_pairs=False)
    if jac is None:
        derivative = _jacobian(flat, args, sparse, options)
    else:
        derivative = (lambda x: jac(layout.nested(x), *args, **kwargs)) if callable(jac) else jac
    with _displayed(_compiled(flat, args), lambda r: r @ r / 2, progress) as counted:
        result = scipy.optimize.least_squares(
            counted, start, derivative, limits or (-np.inf, np.inf), **options
        )
    estimate = partial(covariance_of_squares, result, limits, absolute_sigma)
    return FitResult.of(result, layout, estimate)


def _curve(model: Function, params: Any, x: Any) -> Any:
    return routed(model)(x, **params) if isinstance(params, dict) else routed(model)(x, *params)


def _misfit(model: Function, params: Any, x: Any, y: Any, weights: Any) -> Any:
    return whitened(_curve(model, params, x) - y, weights)


def curve_fit(
    f: Function,
    xdata: Any,
    ydata: Any,
    p0: Any = None,
    sigma: Any = None,
    absolute_sigma: bool = False,
    *,
    bounds: Any = None,
    jac: Any = None,
    **options: Any,
) -> Any:
    """Fit `f(xdata, *params)` to `ydata`, as scipy.optimize.curve_fit does, with exact derivatives.

    Return its pair `(popt, pcov)`, which also has the fields and the table of `least_squares`'s
    result. If `p0` is a dict, the parameters are passed by name, and `popt` is a dict too.
    Other keywords go to `least_squares`.
    """
    is_array = isinstance(xdata, list | tuple) or hasattr(xdata, "__array__")
    x = np.asarray_chkfinite(xdata, float) if is_array else xdata
    y = np.asarray_chkfinite(ydata, float)
    if not y.size:
        raise ValueError("`ydata` must not be empty!")
    weights = weights_for(None if sigma is None else np.asarray(sigma, float), y)
    if p0 is None:
        p0 = np.ones(len(model_parameters(f)))
        if box := Layout.of(p0).bounds(bounds, are_pairs=False):
            p0 = _inside(p0, box.lb, box.ub)
    elif not isinstance(p0, dict):
        p0 = np.atleast_1d(np.asarray(p0, float))
    if "maxfev" in options:
        options["max_nfev"] = options.pop("maxfev")
    if options.get("method") is None:
        options["method"] = "lm" if bounds is None and "loss" not in options else "trf"
    if options["method"] == "lm":
        options.setdefault("x_scale", "jac")

    def slopes(params: Any, *_: Any) -> Any:
        return np.transpose([whitened(c, weights) for c in np.transpose(_curve(jac, params, x))])

    options |= {"jac": slopes if callable(jac) else jac, "absolute_sigma": absolute_sigma}
    fit = least_squares(_around(f, _misfit), p0, (x, y, weights), bounds, **options)
    if not fit.success:
        raise RuntimeError(f"Optimal parameters not found: {fit.message}")
    with suppress(ValueError):  # it takes *params
        if not isinstance(p0, dict) and len(names := model_parameters(f)) >= len(p0):
            vars(fit)["_names"] = names[: len(p0)]
    pair = CurveFit((fit.x, fit.cov))
    pair.fit = fit
    return pair


@np.errstate(invalid="ignore")
def _inside(ones: Any, low: Any, high: Any) -> Any:
    """Return SciPy's first guess: between two bounds, 1 inside a single one, and else 1."""
    guesses = (low + high) / 2, low + ones, high - ones
    return np.select([np.isfinite(guess) for guess in guesses], guesses, ones)
