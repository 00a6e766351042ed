"""The methods that every distribution of one variable shares, whoever wrote the distribution.

A distribution's own formulas, `_logpdf` and the like, run as SciPy or the user wrote them. The
public methods around them pick out the valid elements, so their shapes would depend on the data,
and `jit` would trace again whenever a point left the support. Here they select with `where`
instead, and hand the formulas a harmless point in place of each one that is outside.
"""

from collections.abc import Callable, Sequence
from functools import partial
from math import inf, log, nan, pi, prod
from typing import Any

import numpy as np
from scipy import stats

from lazyad.frontend import routed
from lazyad.frontend.promotion import all_live
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.nodes import ancestors
from lazyad.graph.record import call
from lazyad.graph.state import no_grad
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import MASK, arr, implements, sample
from lazyad.ops.gradient_free import carries_gradient, through_numpy
from lazyad.ops.joining import as_array
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.scipy.special.declare import sp

#: What each method gives below the support, and above it.
LIMITS = {"pdf": (0, 0), "logpdf": (-inf, -inf), "pmf": (0, 0), "logpmf": (-inf, -inf)}
LIMITS |= {"cdf": (0, 1), "logcdf": (-inf, 0), "sf": (1, 0), "logsf": (0, -inf)}
# These are smooth in their shapes, but at 0 SciPy switches to a limit that does not depend on them.
# Each has the spacing at which its formulas can be interpolated across that point.
_SPECIAL_AT_ZERO = dict.fromkeys(["genextreme", "genpareto", "kappa4", "skewnorm"], 1e-4)
_SPECIAL_AT_ZERO["pearson3"] = 5e-3
# Their formulas only broadcast, so what depends on a single shape alone is computed once.
_NAMES = """bernoulli beta betabinom binom chi chi2 f gamma genextreme gennorm genpareto geom
invgamma invgauss lognorm nbinom pareto poisson t vonmises weibull_min"""
_ELEMENTWISE = frozenset(type(getattr(stats, name)) for name in _NAMES.split())


def _cauchy_logpdf(x: Any) -> Any:
    is_huge = abs(x) > 1e150
    return np.where(is_huge, -2, -1) * np.log1p(np.where(is_huge, abs(x), x * x)) - log(pi)


# SciPy's formulas for these take three logarithms, and the logarithm of an exponential.
_QUICKER: dict[tuple[type, str], Callable[..., Any]] = {
    (type(stats.cauchy), "logpdf"): _cauchy_logpdf,
    (type(stats.laplace), "logpdf"): lambda x: -abs(x) - log(2),
}


def _run(function: Callable[..., Any], *args: Any) -> Any:
    """Call SciPy's Python or the user's. It may return a plain array that it stored nodes in."""
    return all_live(routed(function)(*args))


def _where(condition: Any, chosen: Any, other: Callable[[], Any]) -> Any:
    if not isinstance(condition, ArrayNode) and np.all(condition):
        return chosen
    return np.where(condition, chosen, other())


def _through_zero(at: Callable[..., Any], shapes: Sequence[Any], spacing: float, k: int) -> Any:
    """Evaluate a formula, with the derivatives of a cubic where a shape from the k-th on is 0."""
    if k == len(shapes):
        return at(shapes)
    shape, found = shapes[k], _through_zero(at, shapes, spacing, k + 1)
    if not (carries_gradient(shape) and np.any(is_near := np.abs(shape) < spacing / 4)):
        return found
    knots, cubic = spacing * np.array([-2, -1, 1, 2]), 0
    for knot in knots:
        weight = prod((shape - other) / (knot - other) for other in knots if other != knot)
        moved = [*shapes[:k], np.full(shape.shape, knot), *shapes[k + 1 :]]
        cubic = cubic + np.where(is_near, weight, 0) * _through_zero(at, moved, spacing, k + 1)
    return call(DIFFERENTIATED_AS, found, np.where(is_near, cubic, found))


class _Parameters:
    def __init__(self, dist: Any, args: Sequence[Any], kwargs: Any) -> None:
        shapes, loc, scale = dist._parse_args(*args, **kwargs)
        self.dist, self.shapes = dist, list(map(as_array, shapes))
        self.loc, self.scale = as_array(loc), as_array(scale)
        self.is_valid = np.logical_and(_run(dist._argcheck, *self.shapes), self.scale > 0)
        self.low, self.high = _run(dist._get_support, *self.shapes)

    def is_unbounded(self) -> bool:
        ends = self.low, self.high
        return all(isinstance(end, float) for end in ends) and ends == (-inf, inf)

    def harmless_point(self) -> Any:
        with no_grad():
            low = np.where(np.isinf(self.low), np.minimum(self.high - 2.0, -1), self.low)
            if isinstance(self.dist, stats.rv_discrete):
                return low
            return (low + np.minimum(self.high, low + 2)) / 2

    def formula(self, method: str, x: Any) -> Any:
        is_scipys = type(self.dist).__module__.startswith("scipy.")
        spacing = _SPECIAL_AT_ZERO.get(self.dist.name) if is_scipys else None
        at = partial(self._private, method, x)
        return _through_zero(at, self.shapes, spacing, 0) if spacing else at(self.shapes)

    def _private(self, method: str, x: Any, shapes: Sequence[Any]) -> Any:
        """Call a private method as SciPy does: with flat arrays of one size."""
        shape = np.broadcast_shapes(x.shape, *(p.shape for p in shapes))

        def flat(array: Any) -> Any:
            full = array if array.shape == shape else np.broadcast_to(array, shape)
            return full if full.ndim == 1 else full.ravel()

        may_stay = type(self.dist) in _ELEMENTWISE
        shapes = [p.reshape(1) if may_stay and p.size == 1 else flat(p) for p in shapes]
        quicker = _QUICKER.get((type(self.dist), method))
        found = as_array(
            _run(quicker or getattr(self.dist, f"_{method}"), points := flat(x), *shapes)
        )
        found = (
            found if found.shape == points.shape else np.broadcast_to(found.ravel(), points.shape)
        )
        return cast(found if found.shape == shape else found.reshape(shape), np.float64)

    def finished(self, result: Any) -> Any:
        result = _where(self.is_valid, result, lambda: nan)
        return result if result.ndim else result[()]


def _evaluator(method: str) -> Callable[..., Any]:
    (below, above), is_density = LIMITS[method], method.endswith(("pdf", "pmf"))

    @np.errstate(all="ignore")
    def evaluate(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        x, given = _point_and_parameters(dist, args, kwargs)
        z = cast((x - given.loc) / given.scale, np.float64)
        low, high, is_discrete = given.low, given.high, isinstance(dist, stats.rv_discrete)
        if not is_discrete:
            is_inside = _run(
                dist._support_mask if is_density else dist._open_support_mask, z, *given.shapes
            )
        elif is_density:
            is_inside = (z >= low) & (z <= high) & np.isfinite(z)
            if not hasattr(dist, "xk"):
                is_inside = is_inside & _run(dist._nonzero, z, *given.shapes)
        else:
            is_inside = (z >= low) & (z < high) & np.isfinite(z)
        is_whole_line = is_density and not is_discrete and given.is_unbounded()
        found = given.formula(
            method, z if is_whole_line else _where(is_inside, z, given.harmless_point)
        )
        if is_density:
            found = found / given.scale if below == 0 else found - np.log(given.scale)

        def outside() -> Any:
            return np.where(z != z, nan, below if is_density else np.where(z >= high, above, below))

        return given.finished(_where(is_inside, found, outside))

    return evaluate


def _point_and_parameters(dist: Any, args: Any, kwargs: dict[str, Any]) -> tuple[Any, _Parameters]:
    if not args and not (args := [kwargs.pop(name) for name in "xkq" if name in kwargs][:1]):
        raise TypeError("missing the point at which to evaluate the distribution")
    return as_array(args[0]), _Parameters(dist, args[1:], kwargs)


def _by_inversion(dist: Any, method: str, x: Any, q: Any, shapes: Sequence[Any]) -> Any:
    """Give a quantile that came from compiled code the derivatives that the cdf implies."""
    with no_grad():
        x = value = np.copy(x)
    # Each of Newton's steps doubles the number of orders that are right: these give seven.
    for _ in range(3 if any(map(carries_gradient, (q, *shapes))) else 0):
        error = (
            _run(dist._cdf, x, *shapes) - q if method == "ppf" else q - _run(dist._sf, x, *shapes)
        )
        x = call(DIFFERENTIATED_AS, value, x - error / _run(dist._pdf, x, *shapes))
    return x


def _lacks_a_rule(result: Any, since: int) -> bool:
    if not isinstance(result, ArrayNode):
        return False
    nodes = ancestors([result.node], lambda node: node.serial > since and node.active)
    return any(
        n.inputs
        and n.active
        and not (n.operator.rules or n.operator.own_rules or n.operator.joint_rule)
        for n in nodes
    )


def _quantile(method: str) -> Callable[..., Any]:
    @np.errstate(all="ignore")
    def evaluate(dist: Any, /, *args: Any, **kwargs: Any) -> Any:
        q, given = _point_and_parameters(dist, args, kwargs)
        is_inside = (q > 0) & (q < 1)
        inside, since = _where(is_inside, q, lambda: 0.5), tick()
        z = given.formula(method, inside)
        if _lacks_a_rule(z, since):
            z, inside, *shapes = np.broadcast_arrays(z, inside, *given.shapes)
            z = _by_inversion(
                dist, method, z.ravel(), inside.ravel(), [p.ravel() for p in shapes]
            ).reshape(z.shape)
        ends = (given.low, given.high)[:: 1 if method == "ppf" else -1]
        z = _where(is_inside, z, lambda: np.where(q == 0, ends[0], np.where(q == 1, ends[1], nan)))
        return given.finished(z * given.scale + given.loc)

    return evaluate


_POSITIVE = arr(3, domain="above_one")
for _method in LIMITS:
    if hasattr(stats.rv_continuous, _method):
        _samples = [
            sample(
                stats.gamma,
                arr(2, 3, domain="above_one"),
                _POSITIVE,
                arr(domain="unit"),
                scale=_POSITIVE,
            )
        ]
        implements(getattr(stats.rv_continuous, _method), arrays=0, samples=_samples)(
            _evaluator(_method)
        )
    if hasattr(stats.rv_discrete, _method):
        _samples = [sample(stats.nbinom, np.arange(3), _POSITIVE, arr(2, 1, domain="probability"))]
        implements(getattr(stats.rv_discrete, _method), arrays=0, samples=_samples)(
            _evaluator(_method)
        )
for _method in "ppf", "isf":
    _samples = [sample(stats.gamma, arr(2, 1, domain="probability"), _POSITIVE, scale=_POSITIVE)]
    implements(getattr(stats.rv_continuous, _method), arrays=0, samples=_samples)(
        _quantile(_method)
    )


@implements(
    stats.rv_continuous._ppf,
    arrays=0,
    samples=[sample(stats.exponnorm, arr(3, domain="probability"), _POSITIVE)],
)
def _searched_quantile(dist: Any, q: Any, *shapes: Any) -> Any:
    """A distribution that has no formula for its quantiles searches for them."""
    q, *arrays = np.broadcast_arrays(*map(as_array, (q, *shapes)))
    search = np.vectorize(dist._ppf_single, "d")
    found = through_numpy(search, (q, *arrays), {}, fixed_shape=True)
    return _by_inversion(dist, "ppf", found, q, arrays)


@implements(
    stats._continuous_distns._log_gauss_mass,
    arrays=2,
    samples=[sample([-9.0, -1.0, 0.5], arr(3, domain="above_one"))],
)
def _log_gauss_mass(a: Any, b: Any) -> Any:
    """Return log(ndtr(b) - ndtr(a)). SciPy's goes through masks and complex numbers."""
    low, high = np.where(a > 0, -b, a), np.where(a > 0, -a, b)
    top = sp.log_ndtr(high)
    in_tail = top + np.log(-np.expm1(sp.log_ndtr(low) - top))
    return np.real(np.where(high <= 0, in_tail, np.log1p(-sp.ndtr(low) - sp.ndtr(-high))))


def _select(cond: Any, arrays: Sequence[Any], first: Any, second: Any, fill: Any) -> Any:
    """Evaluate both sides of a choice, as SciPy does for other lazy arrays, in place of masks.

    The arguments are not broadcast, so what depends only on a shape is computed once.
    """
    shape = np.broadcast_shapes(*map(np.shape, [cond, *arrays]))
    is_open = isinstance(cond, ArrayNode)
    with np.errstate(all="ignore"):
        if second is not None:
            fill = _run(second, *arrays) if is_open or not np.all(cond) else 0.0
        chosen = _run(first, *arrays) if is_open or np.any(cond) else 0.0
    return np.where(np.broadcast_to(cond, shape), chosen, fill)


def _apply_where(
    cond: Any, args: Any, f1: Any, f2: Any = None, /, *, fill_value: Any = None, xp: Any = None
) -> Any:
    return _select(cond, args if isinstance(args, tuple) else [args], f1, f2, fill_value)


def _lazywhere(cond: Any, arrays: Any, f: Any, fillvalue: Any = None, f2: Any = None) -> Any:
    return _select(cond, arrays, f, f2, fillvalue)


_OWN: Any = stats._continuous_distns
if hasattr(_OWN, "_lazywhere"):  # before SciPy 1.16
    _samples = [sample(MASK, (arr(3, 4),), np.sin, f2=np.cos)]
    implements(_OWN._lazywhere, arrays=0, samples=_samples)(_lazywhere)
else:
    _samples = [sample(MASK, (arr(3, 4),), np.sin, np.cos)]
    implements(_OWN.xpx.apply_where, arrays=0, samples=_samples)(_apply_where)
