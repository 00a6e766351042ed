"""Integrals, differentiated by Leibniz's rule.

INTEGRAL is the identity on a value that SciPy has computed. Its derivative in a limit is the
integrand there, and in a parameter it is another integral, with its own control of the error.
"""

import warnings
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np
from scipy import integrate
from scipy.optimize import OptimizeResult

from lazyad.errors import Location, user_location
from lazyad.graph.record import call
from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import REAL, SCALAR, Callback, Staged, pulled_back
from lazyad.implicit.closures import Closure, in_scope
from lazyad.implicit.derivatives import Arrays
from lazyad.implicit.hosted import (
    hosted,
    is_active,
    no_gradient,
    pinned,
    run_pinned,
    solution_marker,
)
from lazyad.implicit.jumps import moving_jumps
from lazyad.implicit.surfaces import normal_of
from lazyad.ops.declare import unsupported
from lazyad.ops.joining import as_array
from lazyad.optimize.vectors import Layout, as_vector
from lazyad.scipy.integrate.limits import as_time, nudged
from lazyad.scipy.solving import (
    FLAG,
    Arguments,
    Function,
    Run,
    as_python_float,
    as_tuple,
    closure_of,
    deferred,
    for_scipy,
    result_of,
    solver_rule,
    with_args,
)

_LOOSEN = "Loosen the tolerance, raise `limit`, or name the difficult places in `points`."


class _Integral(NamedTuple):
    #: It takes the point, and then the parameters.
    integrand: Callback
    #: SciPy's function, and its settings other than `points` and `wvar`, which are inputs.
    name: str
    options: tuple[tuple[str, Any], ...]
    location: Location
    #: For each integrand of which it is a derivative: the arguments that vary, and how many
    #: parameters there are. Those are the last of its own.
    lower_orders: tuple[tuple[Callback, tuple[int, ...], int], ...] = ()

    def refusal(self, cause: str, remedy: str) -> Exception:
        return no_gradient(self.name, cause, remedy, self.location)


def _by_quadpack(f: Function, a: Any, b: Any, **options: Any) -> tuple[Any, bool]:
    """Integrate each element apart, with QUADPACK's extrapolation and weights."""
    first = cache(f)
    size = len(first(_inner_point(a, b)))
    found = [
        integrate.quad(lambda x, k=k: first(x)[k], a, b, full_output=1, **options)
        for k in range(size)
    ]
    values = np.array([result[0] for result in found])
    # Rounding can keep an element that is nearly zero from its own tolerance.
    allowed = max(options.get("epsabs", 0), 1e-13, 1e-10 * np.abs(values).max(initial=0))
    is_good = (len(r) == 3 or ("roundoff" in r[3][:40] and r[1] <= allowed) for r in found)
    return values, all(is_good)


def _inner_point(a: Any, b: Any) -> Any:
    low, high = sorted((a, b))
    low = min(high, 0) - 1 if np.isinf(low) else low
    return low + 0.382 * ((low + 1 if np.isinf(high) else high) - low)


@np.errstate(all="ignore")
def _check(
    integral: _Integral,
    a_varies: bool,
    b_varies: bool,
    converged: Any,
    a: Any,
    b: Any,
    *params: Any,
) -> tuple[float]:
    """Raise if the integral has not converged, or if its integrand grows towards a moving limit."""
    for varies, end, other in (a_varies, a, b), (b_varies, b, a):
        if varies and np.isfinite(end) and a != b:
            edge, inner = nudged(end, other), _inner_point(a, b)
            places = edge, end + 1e4 * (edge - end), inner
            at_edge, nearby, within = (
                np.abs(integral.integrand.run(x, *params)[0]) for x in places
            )
            if not (at_edge <= 1.01 * nearby + 1e-3 * within).all():
                raise integral.refusal(
                    "its integrand, or a derivative of that, is not finite at a limit that varies",
                    "Use a change of variables that makes the limit a constant.",
                )
    if not converged:
        raise integral.refusal("it did not converge", _LOOSEN)
    return (1.0,)


@np.errstate(all="ignore")
def _integrate(
    integral: _Integral,
    source: Callback,
    positions: Sequence[int],
    points: Any,
    wvar: Any,
    a: Any,
    b: Any,
    *params: Any,
) -> tuple[Any]:
    """Integrate the derivative of `source`, whose arguments at `positions` vary."""
    seen = []

    def f(x: float) -> Any:
        seen.append(x)
        return integral.integrand.run(np.float64(x), *params)[0]

    options = dict(integral.options) | ({"points": points} if len(points) else {})
    if options.get("weight"):
        options["wvar"] = wvar.tolist()
    if a == b:
        return (np.zeros_like(f(a)),)
    if integral.name == "quad":
        values, is_good = _by_quadpack(f, a, b, **options)
    else:
        values, _, report = integrate.quad_vec(f, a, b, full_output=True, **options)
        is_good = report.status in (0, 2)  # 2: rounding errors are all that is left
    if not (is_good and np.isfinite(values).all()):
        raise integral.refusal("the integral of its derivative did not converge", _LOOSEN)
    ends = [nudged(*pair) for pair in ((a, b), (b, a)) if np.isfinite(pair[0])]
    grid = partial(np.unique, [*seen, *ends])
    seed, *own = params
    for before, after in _jumps(source, positions, own, grid):
        normal = normal_of(source, positions, before, after)
        if normal is None or not normal[0] or dict(integral.options).get("weight"):
            raise _jump_refusal(integral, after[0], "in a way that is not known")
        change = seed @ (source.run(*before)[0] - source.run(*after)[0])
        values = values - np.sign(b - a) * change * as_vector(normal[1:]) / normal[0]
    # The term for a jump is added to a value, and has no derivative of its own.
    for lower, varied, count in integral.lower_orders:
        for _, after in _jumps(lower, varied, params[len(params) - count :], grid):
            raise _jump_refusal(integral, after[0], "so that no further derivative is known")
    return (values,)


def _jumps(f: Callback, positions: Sequence[int], params: Sequence[Any], grid: Function) -> Any:
    """Yield the arguments on the two sides of each jump whose place varies."""

    def path(places: Any) -> list[Any]:
        return [(x, *params) for x in places]

    return map(path, moving_jumps(f, positions, (np.float64(0), *params), path, grid))


def _jump_refusal(integral: _Integral, place: float, reason: str) -> Exception:
    return integral.refusal(
        f"its integrand, or a derivative of that, jumps at {place:.6g}, which varies, {reason}",
        "Split the integral there, so that the place is a limit.",
    )


def _slopes(f: Callback, positions: Sequence[int], x: Any, g: Any, *params: Any) -> Arrays:
    return [as_vector(pulled_back(f, positions, g, x, *params))]


def _integral_rule(
    wanted: Sequence[bool],
    g: Any,
    y: Any,
    value: Any,
    converged: Any,
    points: Any,
    wvar: Any,
    a: Any,
    b: Any,
    *params: Any,
    integral: _Integral,
) -> list[Any]:
    f, found = integral.integrand, list[Any]([None] * len(wanted))
    f.verify()
    if dict(integral.options).get("weight") and any(wanted[3:6]):
        what = "the derivative of quad with `weight`, in wvar or in a limit,"
        raise unsupported(what, "Write the weight into the integrand.")
    g = g * hosted(_check, (integral, *wanted[4:6]), [SCALAR], converged, a, b, *params)[0]
    for k, sign, limit, other in (4, -1, a, b), (5, 1, b, a):
        if wanted[k]:
            at_limit = np.where(np.isfinite(limit), f(nudged(limit, other), *params)[0], 0)
            found[k] = sign * np.sum(g * at_limit)
    if not (positions := tuple(k for k, is_wanted in enumerate(wanted[6:], 1) if is_wanted)):
        return found
    # One integral serves every cotangent of a number, and its tolerance is that of the number.
    seed, factor = (np.ones(g.shape), g.reshape(())) if g.size == 1 else (g, 1.0)
    slopes = integral._replace(integrand=f.derived(_slopes, (a, seed, *params), positions))
    layout = Layout.of([params[k - 1] for k in positions])
    given = points, wvar, a, b, seed, *params
    form = Form((sum(layout.sizes),), REAL)
    (total,) = hosted(_integrate, (slopes, f, positions), [form], *given)
    slopes = slopes._replace(lower_orders=(*integral.lower_orders, (f, positions, len(params))))
    total = call(INTEGRAL, total, np.True_, *given, integral=slopes)
    for k, part in zip(positions, layout.nested(total * factor)):
        found[5 + k] = part
    return found


def integral(value: Any, *inputs: Any, integral: _Integral) -> Any:
    return value


INTEGRAL = solution_marker(integral, _integral_rule)


def _differentiable(
    value: Any, converged: Any, f: Closure, original: Function, arguments: Arguments
) -> Any:
    points, wvar = (
        np.zeros(0) if arguments.get(name) is None else as_array(arguments[name]).astype(REAL)
        for name in ("points", "wvar")
    )
    a, b, params = as_time(arguments["a"]), as_time(arguments["b"]), f.captured
    if not is_active(wvar, a, b, *params):
        return value
    names = "epsabs epsrel limit weight maxp1 limlst norm quadrature"
    options = tuple((name, pinned(arguments[name])) for name in names.split() if name in arguments)
    integrand, params = f.on_reals()
    settings = _Integral(integrand, original.__name__, options, user_location())
    found = call(
        INTEGRAL, as_vector(value), converged, points, wvar, a, b, *params, integral=settings
    )
    return Layout.of(value).nested(found)


@solver_rule(integrate.quad, callbacks="func")
def _quad(original: Function, arguments: Arguments) -> Any:
    function = with_args(arguments["func"], as_tuple(arguments.pop("args", ())))
    is_complex, is_full = arguments.get("complex_func"), arguments.pop("full_output", False)
    form = Form((), np.dtype(complex) if is_complex else REAL)

    def integrand(x: Any) -> Any:
        found = np.reshape(as_array(function(x)), ())
        return (found + 0j if is_complex else found)[()]

    def solve(given: Arguments) -> Any:
        value, error, *rest = original(**given | {"func": for_scipy(given["func"])}, full_output=1)
        reports = list(rest[0].values()) if is_complex else [rest]
        problems = [r[1] for r in reports if not isinstance(r, dict) and len(r) > 1]
        for problem in () if is_full else problems:
            warnings.warn(problem, integrate.IntegrationWarning, stacklevel=2)
        info, *notes = rest or [{}]
        return value, error, not problems, info | {"notes": notes}

    f = arguments["func"] = closure_of(integrand, SCALAR)
    run = Run(solve, arguments, [form, form, FLAG])
    value, error, converged = run.outputs
    value = _differentiable(value, converged, f, original, arguments)
    pair = (value, error) if is_complex else (as_python_float(value), as_python_float(error))
    if not is_full:
        return pair
    info = deferred(OptimizeResult, lambda: run.names()[:-1], run.field)
    return *pair, info, *(() if pinned(converged) else run.field("notes"))


@solver_rule(integrate.quad_vec, callbacks="f")
def _quad_vec(original: Function, arguments: Arguments) -> Any:
    function = with_args(arguments["f"], as_tuple(arguments.pop("args", ())))
    is_full = arguments.pop("full_output", False)

    def solve(given: Arguments) -> Any:
        value, error, report = original(**given | {"f": for_scipy(given["f"])}, full_output=True)
        return value, error, report.status in (0, 2), dict(vars(report))

    f = arguments["f"] = closure_of(function, SCALAR)
    if isinstance(f.callback, Staged):
        shape, dtype, _ = f.callback.subgraph.results[0]
    else:
        given = f, arguments["a"], arguments["b"]
        shape, dtype, _ = Form.of(run_pinned(lambda x: x[0](_inner_point(*x[1:]))[0], given))
    run = Run(solve, arguments, [Form(shape, np.result_type(dtype, REAL)), SCALAR, FLAG])
    value, error, converged = run.outputs
    value = _differentiable(value, converged, f, original, arguments)
    pair = value, as_python_float(error)
    return (*pair, result_of(run, OptimizeResult, {})) if is_full else pair


def _nested(function: Function, ranges: Sequence[Any], options: Sequence[Any], *args: Any) -> Any:
    """Integrate over the last variable, which comes just before `args`."""
    limits, chosen = (in_scope(x)(*args) if callable(x) else x for x in (ranges[-1], options[-1]))
    inner = partial(_nested, function, ranges[:-1], options[:-1])
    integrand = with_args(function, ()) if len(ranges) == 1 else lambda *xs: inner(*xs)[0]
    arguments = {"func": integrand, "a": limits[0], "b": limits[1], "args": args}
    return _quad(integrate.quad, arguments | dict(chosen))


@solver_rule(integrate.nquad, callbacks="func ranges opts")
def _nquad(original: Function, arguments: Arguments) -> Any:
    if arguments.get("full_output"):
        raise unsupported("nquad's full_output", "Leave it out.")
    ranges, options = arguments["ranges"], arguments.get("opts") or {}
    options = [options] * len(ranges) if isinstance(options, dict) else options
    return _nested(arguments["func"], ranges, options, *(arguments.get("args") or ()))


@solver_rule(integrate.dblquad, integrate.tplquad, callbacks="func gfun hfun qfun rfun")
def _multiple(original: Function, arguments: Arguments) -> Any:
    def limits(names: str, *point: Any) -> list[Any]:
        ends = [arguments[name] for name in names.split()]
        return [in_scope(end)(*point) if callable(end) else end for end in ends]

    ranges: list[Any] = [lambda x, *_: limits("gfun hfun", x), limits("a b")]
    if original is integrate.tplquad:
        ranges.insert(0, lambda y, x, *_: limits("qfun rfun", x, y))
    options = {name: arguments[name] for name in ("epsabs", "epsrel") if name in arguments}
    return _nested(arguments["func"], ranges, [options] * len(ranges), *arguments.get("args", ()))
