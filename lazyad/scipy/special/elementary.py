"""Logistic functions, entropies, losses and transforms that are built on exp and log."""

from math import log, pi
from typing import Any

import numpy as np
from scipy import special

from lazyad.graph.record import call
from lazyad.ops import softmax
from lazyad.ops.chain import over, times
from lazyad.ops.declare import SAMPLES, UFUNCS, arr, broadcasting, elementwise, implements, sample
from lazyad.ops.joining import as_array
from lazyad.scipy.special.declare import by_formula, by_slopes, sp, unary

unary(
    sp.expit, "real", lambda y, x: y * sp.expit(-x), "yx", expansion=lambda x: 1 / (1 + np.exp(-x))
)
unary(
    sp.log_expit,
    "real",
    lambda y, x: sp.expit(-x),
    expansion=lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
)
unary(sp.logit, "probability", lambda y, x: np.reciprocal(x * (1 - x)))
unary(sp.log1p, "unit", lambda y, x: np.reciprocal(1 + x), expansion=np.log1p)
unary(sp.expm1, "real", lambda y, x: np.exp(x), expansion=np.expm1)
unary(sp.exp2, "real", lambda y, x: log(2) * y, "y")
unary(sp.exp10, "real", lambda y, x: log(10) * y, "y")
unary(sp.cosm1, "real", lambda y, x: -np.sin(x), expansion=lambda x: -2 * np.sin(x / 2) ** 2)
unary(sp.sindg, "real", lambda y, x: pi / 180 * sp.cosdg(x))
unary(sp.cosdg, "real", lambda y, x: -pi / 180 * sp.sindg(x))
unary(sp.tandg, "real", lambda y, x: pi / 180 * (1 + y * y), "y")
elementwise(sp.cbrt, "real", *UFUNCS[np.cbrt].rules, reads="y")
elementwise(sp.round, "real", None)
if hasattr(sp, "_log1mexp"):  # SciPy 1.15
    unary(sp._log1mexp, "negative", lambda y, x: -1 / np.expm1(-x))

elementwise(
    sp.xlogy,
    "real positive",
    lambda g, y, a, b: times(g, np.log(b)),
    lambda g, y, a, b: times(g, over(np.positive(a), b)),
    reads="b ab",
    expansion=lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log(b)),
)
elementwise(
    sp.xlog1py,
    "real positive",
    lambda g, y, a, b: times(g, np.log1p(b)),
    lambda g, y, a, b: times(g, over(np.positive(a), 1 + b)),
    reads="b ab",
    expansion=lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log1p(b)),
)
unary(sp.entr, "positive", lambda y, x: -1 - np.log(x))
by_slopes(
    sp.rel_entr,
    "positive positive",
    lambda a, b: 1 + np.log(np.divide(a, b)),
    lambda a, b: -over(np.positive(a), b),
)
by_slopes(
    sp.kl_div,
    "positive positive",
    lambda a, b: np.log(np.divide(a, b)),
    lambda a, b: 1 - over(np.positive(a), b),
)
by_slopes(
    sp.huber,
    "probability real",
    lambda delta, r: np.maximum(np.abs(r) - delta, 0),
    lambda delta, r: np.clip(r, -delta, delta),
)
by_formula(sp.pseudo_huber, "positive real", lambda delta, r: r * r / (1 + np.hypot(1, r / delta)))


def _exprel_slope(x: Any) -> Any:
    is_near = np.abs(x) < 0.25  # there the closed form cancels, and the series takes over
    near, far = np.where(is_near, x, 0), np.where(is_near, 1, x)
    series: Any = 0.0
    for k in range(14, 0, -1):
        series = (k + near * series) / (k + 1)
    return np.where(is_near, series, (times(np.exp(far), far - 1) + 1) / (far * far))


def _boxcox_by_exponent(log_x: Any, k: Any) -> Any:
    return np.where(
        (log_x == -np.inf) & (k > 0), 1 / np.square(k), log_x**2 * _exprel_slope(k * log_x)
    )


def _log_of_inverse_boxcox(y: Any, k: Any) -> Any:
    return y / sp.exprel(np.log1p(k * y))  # this is log1p(k * y) / k, also at k = 0


unary(sp.exprel, "real", lambda y, x: _exprel_slope(x))
by_slopes(
    sp.boxcox,
    "positive real",
    lambda x, k: np.power(x, k - 1.0),
    lambda x, k: _boxcox_by_exponent(np.log(x), k),
)
by_slopes(
    sp.boxcox1p,
    "positive real",
    lambda x, k: np.exp((k - 1) * np.log1p(x)),
    lambda x, k: _boxcox_by_exponent(np.log1p(x), k),
)
by_formula(sp.inv_boxcox, "unit unit", lambda y, k: np.exp(_log_of_inverse_boxcox(y, k)))
by_formula(sp.inv_boxcox1p, "unit unit", lambda y, k: np.exp(_log_of_inverse_boxcox(y, k)))
by_formula(sp.powm1, "positive real", np.power)

unary(sp.wrightomega, "real", lambda y, x: y / (1 + y), "y")
LAMBERTW = UFUNCS[sp._lambertw] = broadcasting(
    sp._lambertw, lambda g, y, z, k, tol: over(g, np.exp(y) * (1 + y)), None, None, reads="y - -"
)
SAMPLES[sp._lambertw] = [sample(arr(4, domain="positive"), np.long(0), 1e-12)]


@implements(
    special.lambertw,
    samples=[sample(arr(4, domain="positive")), sample(arr(4, domain="complex"), -1, 1e-12)],
)
def lambertw(z: Any, k: Any = 0, tol: float = 1e-8) -> Any:
    return call(LAMBERTW, z, as_array(k).astype(np.long), tol)


implements(
    special.logsumexp,
    samples=[sample(arr(3, 4)), sample(arr(3, 4), 1, arr(4), keepdims=True, return_sign=True)],
)(softmax.logsumexp)
implements(special.softmax, samples=[sample(arr(3, 4)), sample(arr(3, 4), -1)])(softmax.softmax)
implements(special.log_softmax, samples=[sample(arr(3, 4), 0)])(softmax.log_softmax)
