"""The methods that every distribution of one variable shares, whoever wrote the distribution.

A distribution's own formulas, `_logpdf` and the like, run as SciPy or the user wrote them. The
public methods around them pick out the valid elements, so their shapes would depend on the data,
and `jit` would trace again whenever a point left the support. Here they select with `where`
instead, and hand the formulas a harmless point in place of each one that is outside.
"""

from collections.abc import Callable, Sequence
from math import inf, nan
from typing import Any

import numpy as np
from scipy import stats

from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.nodes import ancestors
from lazyad.graph.record import call
from lazyad.graph.state import no_grad
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.gradient_free import carries_gradient, through_numpy
from lazyad.ops.joining import as_array
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.scipy.stats.formulas import formula, run

#: What each method gives below the support, and above it.
LIMITS = {"pdf": (0, 0), "logpdf": (-inf, -inf), "pmf": (0, 0), "logpmf": (-inf, -inf)}
LIMITS |= {"cdf": (0, 1), "logcdf": (-inf, 0), "sf": (1, 0), "logsf": (0, -inf)}


def _where(condition: Any, chosen: Any, other: Callable[[], Any]) -> Any:
    if not isinstance(condition, ArrayNode) and np.all(condition):
        return chosen
    return np.where(condition, chosen, other())


class _Parameters:
    def __init__(self, dist: Any, args: Sequence[Any], kwargs: Any) -> None:
        shapes, loc, scale = dist._parse_args(*args, **kwargs)
        self.dist, self.shapes = dist, list(map(as_array, shapes))
        self.loc, self.scale = as_array(loc), as_array(scale)
        self.is_valid = np.logical_and(run(dist._argcheck, *self.shapes), self.scale > 0)
        self.low, self.high = run(dist._get_support, *self.shapes)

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
        return formula(self.dist, method, x, self.shapes)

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
            is_inside = run(
                dist._support_mask if is_density else dist._open_support_mask, z, *given.shapes
            )
        elif is_density:
            is_inside = (z >= low) & (z <= high) & np.isfinite(z)
            if not hasattr(dist, "xk"):
                is_inside = is_inside & run(dist._nonzero, z, *given.shapes)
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
        error = run(dist._cdf, x, *shapes) - q if method == "ppf" else q - run(dist._sf, x, *shapes)
        x = call(DIFFERENTIATED_AS, value, x - error / run(dist._pdf, x, *shapes))
    return x


def _lacks_a_rule(result: Any, since: int) -> bool:
    if not isinstance(result, ArrayNode):
        return False
    nodes = ancestors([result.node], lambda node: node.serial > since and node.active)
    operators = [node.operator for node in nodes if node.inputs and node.active]
    return not all(op.own_rules or op.rules or op.joint_rule for op in operators)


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


def _declare(kind: type, method: str, replacement: Any, *args: Any, **kwargs: Any) -> None:
    if hasattr(kind, method):
        implements(getattr(kind, method), arrays=0, samples=[sample(*args, **kwargs)])(replacement)


_POSITIVE, _LEVELS = arr(3, domain="above_one"), arr(2, 1, domain="probability")
_GAMMA = stats.gamma, arr(2, 3, domain="above_one"), _POSITIVE, arr(domain="unit"), _POSITIVE
for _name in LIMITS:
    _declare(stats.rv_continuous, _name, _evaluator(_name), *_GAMMA)
    _declare(
        stats.rv_discrete, _name, _evaluator(_name), stats.nbinom, [0, 1, 2], _POSITIVE, _LEVELS
    )
for _name in "ppf", "isf":
    _declare(stats.rv_continuous, _name, _quantile(_name), stats.gamma, _LEVELS, _POSITIVE, scale=2)


@implements(
    stats.rv_continuous._ppf,
    arrays=0,
    samples=[sample(stats.exponnorm, arr(3, domain="probability"), _POSITIVE)],
)
def _searched_quantile(dist: Any, q: Any, *shapes: Any) -> Any:
    """A distribution that has no formula for its quantiles searches for them."""
    q, *arrays = np.broadcast_arrays(*map(as_array, (q, *shapes)))
    for array in q, *arrays:
        if isinstance(array, ArrayNode) and array.node.device:
            raise array.node.device.lacks(f"the quantile of {dist.name}")
    search = np.vectorize(dist._ppf_single, "d")
    found = through_numpy(search, (q, *arrays), {}, fixed_shape=True)
    return _by_inversion(dist, "ppf", found, q, arrays)
