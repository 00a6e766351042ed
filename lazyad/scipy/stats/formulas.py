"""Running a distribution's own formulas, such as `_logpdf`, and the few that need help."""

from collections.abc import Callable, Sequence
from functools import partial
from math import log, pi, prod
from typing import Any

import numpy as np
from scipy import stats

from lazyad.frontend import routed
from lazyad.frontend.promotion import all_live
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import MASK, arr, implements, sample
from lazyad.ops.gradient_free import carries_gradient
from lazyad.ops.joining import as_array
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.scipy.special.declare import sp


def _classes(names: str) -> list[type]:
    return [type(getattr(stats, name)) for name in names.split()]


# These are smooth in their shapes, but at 0 SciPy switches to a limit that does not depend on them.
# Each has the spacing at which its formulas can be interpolated across that point.
_SPECIAL_AT_ZERO = dict.fromkeys(_classes("genextreme genpareto kappa4 skewnorm"), 1e-4)
_SPECIAL_AT_ZERO[type(stats.pearson3)] = 5e-3
# Their formulas only broadcast, so what depends on a single shape alone is computed once.
_NAMES = """bernoulli beta betabinom binom chi chi2 f gamma genextreme gennorm genpareto geom
invgamma invgauss lognorm nbinom pareto poisson t vonmises weibull_min"""
_ELEMENTWISE = frozenset(_classes(_NAMES))


def _cauchy_logpdf(x: Any) -> Any:
    is_huge = abs(x) > 1e150
    return np.where(is_huge, -2, -1) * np.log1p(np.where(is_huge, abs(x), x * x)) - log(pi)


# SciPy's formulas for these take three logarithms, and the logarithm of an exponential.
_QUICKER: dict[tuple[type, str], Callable[..., Any]] = {
    (type(stats.cauchy), "logpdf"): _cauchy_logpdf,
    (type(stats.laplace), "logpdf"): lambda x: -abs(x) - log(2),
}


def run(function: Callable[..., Any], *args: Any) -> Any:
    """Call SciPy's Python or the user's. It may return a plain array that it stored nodes in."""
    return all_live(routed(function)(*args))


def formula(dist: Any, method: str, x: Any, shapes: Sequence[Any]) -> Any:
    """Evaluate a distribution at location 0 and scale 1, at points inside its support."""
    spacing = _SPECIAL_AT_ZERO.get(type(dist))
    at = partial(_private_method, dist, method, x)
    return _through_zero(at, shapes, spacing, 0) if spacing else at(shapes)


def _private_method(dist: Any, method: str, x: Any, shapes: Sequence[Any]) -> Any:
    """Call it as SciPy does: with flat arrays of one size."""
    shape = np.broadcast_shapes(x.shape, *(p.shape for p in shapes))

    def flat(array: Any) -> Any:
        full = array if array.shape == shape else np.broadcast_to(array, shape)
        return full if full.ndim == 1 else full.ravel()

    may_stay, points = type(dist) in _ELEMENTWISE, flat(x)
    shapes = [p.reshape(1) if may_stay and p.size == 1 else flat(p) for p in shapes]
    function = _QUICKER.get((type(dist), method)) or getattr(dist, f"_{method}")
    found = as_array(run(function, points, *shapes))
    if found.shape != points.shape:
        found = np.broadcast_to(found.ravel(), points.shape)
    return cast(found if found.shape == shape else found.reshape(shape), np.float64)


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
            fill = run(second, *arrays) if is_open or not np.all(cond) else 0.0
        chosen = run(first, *arrays) if is_open or np.any(cond) else 0.0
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
