"""The incomplete gamma and beta functions, Student's distribution, and their inverses.

Each is the integral of a density. Its derivative in a shape parameter has no closed form, but is
the integral of that density times its score, over either tail: over both it is 0. After a change of
variable every one of these densities is log-concave on the whole line, so one fixed rule of
quadrature serves for all parameters, and keeps its relative accuracy far out in the tails. Being a
plain sum, it compiles, and can be differentiated again.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import no_grad
from lazyad.ops.arithmetic import cast
from lazyad.scipy.special.declare import Formula, as_inverse, by_slopes, sp

# The trapezoidal rule in t, for s = exp(t - exp(-t)), which runs from 1e-17 to 5e6.
_STEP = 1 / 6
_T = np.arange(-3.6, 15.5, _STEP)
_POINTS = np.exp(_T - np.exp(-_T))
_WEIGHTS = _STEP * _POINTS * (1 + np.exp(-_T))
_SLOWEST_DECAY = 1e-5
_CACHED_ELEMENTS = 1 << 14


def _up_to(
    integrand: Callable[..., Any], start: Any, is_left: Any, steepness: Any, rate: Any, *terms: Any
) -> Any:
    """Integrate `integrand(u, *terms)` from -inf to `start`, along the left tail or the right.

    `steepness` is how quickly the density changes at the start, and `rate` how quickly it decays.
    """
    with no_grad():
        unit = np.maximum(1 / np.maximum(steepness, 1), _SLOWEST_DECAY / rate)
        step = np.where(is_left, -unit, unit)
    is_end = np.isinf(start)
    operands = [np.where(is_end, 0, start), np.where(is_end, 1, step), *terms]
    first, step, *columns = (
        np.asanyarray(x)[..., None] if np.isscalar(x) else x[..., None] for x in operands
    )
    count = len(_POINTS)
    if not any(isinstance(x, ArrayNode) for x in operands):  # only the compiler fuses the sum
        count = max(_CACHED_ELEMENTS // max(step.size, 1), 1)
    parts = (slice(k, k + count) for k in range(0, len(_POINTS), count))
    total = sum(
        np.sum(integrand(first + step * _POINTS[k], *columns) * _WEIGHTS[k], -1) for k in parts
    )
    return np.where(is_end, 0, -step[..., 0] * total)


def _in_double(slope: Formula) -> Formula:
    return lambda *args: slope(*(cast(x, np.float64) for x in args))


def gamma_density(a: Any, x: Any) -> Any:
    return np.where(x == np.inf, 0, np.exp(sp.xlogy(a - 1, x) - x - sp.gammaln(a)))


@_in_double
def gamma_by_shape(a: Any, x: Any) -> Any:
    def integrand(u: Any, a: Any, mean: Any, log_total: Any) -> Any:  # u is log(x)
        return (u - mean) * np.exp(a * u - np.exp(u) - log_total)

    is_left, steepness = x < a + 1, np.abs(a - x) + np.sqrt(x)
    rate = np.where(is_left, a, np.inf)
    return _up_to(integrand, np.log(x), is_left, steepness, rate, a, sp.psi(a), sp.gammaln(a))


def beta_density(a: Any, b: Any, x: Any) -> Any:
    return np.exp(sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b))


def _log_expit(u: Any) -> Any:
    is_low = u < 0
    return np.where(is_low, u, 0) - np.log1p(np.exp(np.where(is_low, u, -u)))


def _beta_by_first(a: Any, b: Any, x: Any, start: Any) -> Any:
    def integrand(u: Any, a: Any, b: Any, mean: Any, log_total: Any) -> Any:  # u is logit(x)
        log_x = _log_expit(u)
        return (log_x - mean) * np.exp(a * log_x + b * (log_x - u) - log_total)

    is_left = x < (a + 1) / (a + b + 2)
    steepness = np.abs(a - (a + b) * x) + np.sqrt((a + b) * x * (1 - x))
    terms = a, b, sp.psi(a) - sp.psi(a + b), sp.betaln(a, b)
    return _up_to(integrand, start, is_left, steepness, np.where(is_left, a, b), *terms)


def t_density(df: Any, x: Any) -> Any:
    return np.exp(-(df + 1) / 2 * np.log1p(x * x / df) - np.log(df) / 2 - sp.betaln(df / 2, 0.5))


@_in_double
def _t_by_freedom(df: Any, x: Any) -> Any:
    def integrand(u: Any, df: Any, mean: Any, log_total: Any) -> Any:  # x is sqrt(df) * sinh(u)
        size = np.where(u < 0, -u, u)
        log_cosh = np.where(size < 20, np.log1p(2 * np.sinh(u / 2) ** 2), size - np.log(2))
        return (mean - log_cosh) * np.exp(-df * log_cosh - log_total)

    start = np.arcsinh(x / np.sqrt(df))
    steepness = df * np.abs(np.tanh(start)) + np.sqrt(df) / np.cosh(start)
    terms = df, (sp.psi(df / 2 + 0.5) - sp.psi(df / 2)) / 2, sp.betaln(df / 2, 0.5)
    of_start = np.where(np.isinf(x), 0, t_density(df, x) * x / (2 * df))
    return _up_to(integrand, start, x < 0, steepness, df, *terms) - of_start


def negated(*slopes: Formula) -> list[Formula]:
    return [lambda *args, slope=slope: -slope(*args) for slope in slopes]


GAMMA = gamma_by_shape, gamma_density
BETA = (
    _in_double(lambda a, b, x: _beta_by_first(a, b, x, sp.logit(x))),
    _in_double(lambda a, b, x: -_beta_by_first(b, a, 1 - x, -sp.logit(x))),
    beta_density,
)

by_slopes(sp.gammainc, "positive positive", *GAMMA)
by_slopes(sp.gammaincc, "positive positive", *negated(*GAMMA))
as_inverse(sp.gammaincinv, "positive probability", *GAMMA)
as_inverse(sp.gammainccinv, "positive probability", *GAMMA, sign=-1)
by_slopes(sp.betainc, "positive positive probability", *BETA)
by_slopes(sp.betaincc, "positive positive probability", *negated(*BETA))
as_inverse(sp.betaincinv, "above_one above_one probability", *BETA)
as_inverse(sp.betainccinv, "above_one above_one probability", *BETA, sign=-1)
by_slopes(sp.stdtr, "positive real", _t_by_freedom, t_density)
as_inverse(sp.stdtrit, "above_one probability", _t_by_freedom, t_density)
