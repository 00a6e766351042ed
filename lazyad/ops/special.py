"""scipy.special. This module is loaded only once the user has imported that."""

from math import factorial, log, pi, sqrt
from typing import Any

import numpy as np
from scipy import special
from scipy.special import _ufuncs as sp  # the ufuncs themselves, also under SCIPY_ARRAY_API

from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops import softmax
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import over, times
from lazyad.ops.declare import arr, broadcasting, elementwise, implements, no_derivative, sample

_ROOT_PI, LOG_ROOT_TAU = sqrt(pi), log(2 * pi) / 2


def _unary(ufunc: Any, domain: str, slope: Any, **fields: Any) -> None:
    elementwise(ufunc, domain, lambda g, y, x: times(g, slope(y, x)), **fields)


def _by_last(ufunc: Any, domains: str, slope: Any) -> None:
    """Declare a function whose derivative is known in its last argument only."""
    refusal = no_derivative(f"scipy.special.{ufunc.__name__} in any argument but its last")
    *settings, last = domains.split()
    rules = [refusal] * len(settings) + [lambda g, y, *args: times(g, slope(*args))]
    elementwise(ufunc, " ".join(["order"] * len(settings) + [last]), *rules)


_unary(sp.expit, "real", lambda y, x: y * sp.expit(-x), expansion=lambda x: 1 / (1 + np.exp(-x)))
_unary(
    sp.log_expit,
    "real",
    lambda y, x: sp.expit(-x),
    expansion=lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
)
_unary(sp.logit, "probability", lambda y, x: np.reciprocal(x * (1 - x)))
_unary(sp.log1p, "unit", lambda y, x: np.reciprocal(1 + x), expansion=np.log1p)
_unary(sp.expm1, "real", lambda y, x: np.exp(x), expansion=np.expm1)
_unary(sp.exp10, "real", lambda y, x: log(10) * y)

_unary(sp.erf, "real", lambda y, x: 2 / _ROOT_PI * np.exp(-x * x))
_unary(sp.erfc, "real", lambda y, x: -2 / _ROOT_PI * np.exp(-x * x))
_unary(sp.erfcx, "real", lambda y, x: 2 * x * y - 2 / _ROOT_PI)
_unary(sp.erfinv, "unit", lambda y, x: _ROOT_PI / 2 * np.exp(y * y))
_unary(sp.erfcinv, "probability", lambda y, x: -_ROOT_PI / 2 * np.exp(y * y))
_unary(sp.ndtr, "real", lambda y, x: np.exp(-0.5 * x * x - LOG_ROOT_TAU))
_unary(sp.log_ndtr, "real", lambda y, x: sqrt(2 / pi) / sp.erfcx(-x / sqrt(2)))
_unary(sp.ndtri, "probability", lambda y, x: np.exp(0.5 * y * y + LOG_ROOT_TAU))


def _complex_zeta(s: Any, z: Any) -> Any:
    """Hurwitz's zeta by the Euler-Maclaurin formula. SciPy's takes only a real `z`."""
    shift = 20 + int(np.max(s)) - int(np.min(z.real, initial=0, where=np.isfinite(z)))
    far = z + shift
    total = sum((z + k) ** -s for k in range(shift)) + far ** (1 - s) / (s - 1) + far**-s / 2
    for k in range(2, 18, 2):
        total = total + special.bernoulli(k)[k] / factorial(k) * sp.poch(s, k - 1) * far ** (
            1 - s - k
        )
    return total


def polygamma(n: Any, x: Any) -> Any:
    if np.iscomplexobj(x):
        found = (-1.0) ** (n + 1) * sp.gamma(n + 1) * _complex_zeta(n + 1, np.asarray(x, complex))
    else:
        found = special.polygamma(n, x)
    return np.asarray(found, np.result_type(x, 0.0))[()]


POLYGAMMA: Operator = broadcasting(
    polygamma, None, lambda g, y, n, x: times(g, call(POLYGAMMA, n + 1, x))
)


def _rgamma_slope(y: Any, x: Any) -> Any:
    # Left of 1/2 the reflection formula steers clear of digamma's poles, where 1 / gamma is smooth.
    is_left = np.real(x) < 0.5
    left, right = np.where(is_left, x, 0), np.where(is_left, 1, x)
    wave = np.cos(pi * left) - np.sin(pi * left) * sp.psi(1 - left) / pi
    return np.where(is_left, sp.gamma(1 - left) * wave, -sp.rgamma(right) * sp.psi(right))


_unary(sp.gamma, "positive", lambda y, x: y * sp.psi(x))
_unary(sp.gammaln, "positive", lambda y, x: sp.psi(x))
_unary(sp.loggamma, "positive", lambda y, x: sp.psi(x))
_unary(sp.rgamma, "real", _rgamma_slope)
_unary(sp.psi, "positive", lambda y, x: call(POLYGAMMA, 1, x))
elementwise(
    sp.beta,
    "positive positive",
    lambda g, y, a, b: times(g, y * (sp.psi(a) - sp.psi(a + b))),
    lambda g, y, a, b: times(g, y * (sp.psi(b) - sp.psi(a + b))),
)
elementwise(
    sp.betaln,
    "positive positive",
    lambda g, y, a, b: times(g, sp.psi(a) - sp.psi(a + b)),
    lambda g, y, a, b: times(g, sp.psi(b) - sp.psi(a + b)),
)


def log_gamma_density(a: Any, x: Any) -> Any:
    return sp.xlogy(a - 1, x) - x - sp.gammaln(a)


def log_beta_density(a: Any, b: Any, x: Any) -> Any:
    return sp.xlogy(a - 1, x) + sp.xlog1py(b - 1, -x) - sp.betaln(a, b)


def log_t_density(df: Any, x: Any) -> Any:
    return -(df + 1) / 2 * np.log1p(x * x / df) - np.log(df) / 2 - sp.betaln(df / 2, 0.5)


_by_last(sp.gammainc, "a positive", lambda a, x: np.exp(log_gamma_density(a, x)))
_by_last(sp.gammaincc, "a positive", lambda a, x: -np.exp(log_gamma_density(a, x)))
_by_last(sp.betainc, "a b probability", lambda a, b, x: np.exp(log_beta_density(a, b, x)))
_by_last(sp.stdtr, "df real", lambda df, x: np.exp(log_t_density(df, x)))
_by_last(sp.chdtr, "df positive", lambda df, x: np.exp(log_gamma_density(df / 2, x / 2)) / 2)
_by_last(sp.chdtrc, "df positive", lambda df, x: -np.exp(log_gamma_density(df / 2, x / 2)) / 2)

elementwise(
    sp.xlogy,
    "real positive",
    lambda g, y, a, b: times(g, np.log(b)),
    lambda g, y, a, b: times(g, over(np.positive(a), b)),
    expansion=lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log(b)),
)
elementwise(
    sp.xlog1py,
    "real positive",
    lambda g, y, a, b: times(g, np.log1p(b)),
    lambda g, y, a, b: times(g, over(np.positive(a), 1 + b)),
    expansion=lambda a, b: np.where((a == 0) & (b == b), 0, a * np.log1p(b)),
)
_unary(sp.entr, "positive", lambda y, x: -1 - np.log(x))
elementwise(
    sp.rel_entr,
    "positive positive",
    lambda g, y, a, b: times(g, 1 + np.log(np.divide(a, b))),
    lambda g, y, a, b: -times(g, over(np.positive(a), b)),
)
elementwise(
    sp.kl_div,
    "positive positive",
    lambda g, y, a, b: times(g, np.log(np.divide(a, b))),
    lambda g, y, a, b: times(g, 1 - over(np.positive(a), b)),
)
elementwise(
    sp.huber,
    "probability real",
    lambda g, y, delta, r: times(g, np.maximum(np.abs(r) - delta, 0)),
    lambda g, y, delta, r: times(g, np.clip(r, -delta, delta)),
)


def _exprel_slope(y: Any, x: Any) -> Any:
    is_near = np.abs(x) < 0.25  # there the closed form cancels, and the series takes over
    near, far = np.where(is_near, x, 0), np.where(is_near, 1, x)
    series: Any = 0.0
    for k in range(14, 0, -1):
        series = (k + near * series) / (k + 1)
    return np.where(is_near, series, (np.exp(far) * (far - 1) + 1) / (far * far))


_unary(sp.exprel, "real", _exprel_slope)
elementwise(
    sp.boxcox,
    "positive real",
    lambda g, y, x, k: times(g, np.power(x, k - 1)),
    lambda g, y, x, k: times(g, np.log(x) ** 2 * _exprel_slope(None, k * np.log(x))),
)
_unary(sp.exp1, "positive", lambda y, x: -np.exp(-x) / x)
_unary(sp.expi, "positive", lambda y, x: np.exp(x) / x)

_unary(sp.i0, "real", lambda y, x: sp.i1(x))
_unary(sp.i1, "real", lambda y, x: (sp.i0(x) + sp.iv(2, x)) / 2)
_unary(sp.i0e, "real", lambda y, x: sp.i1e(x) - np.sign(x) * y)
_unary(sp.i1e, "real", lambda y, x: (sp.i0e(x) + sp.ive(2, x)) / 2 - np.sign(x) * y)
_unary(sp.j0, "real", lambda y, x: -sp.j1(x))
_unary(sp.j1, "real", lambda y, x: (sp.j0(x) - sp.jv(2, x)) / 2)
_unary(sp.y0, "positive", lambda y, x: -sp.y1(x))
_unary(sp.y1, "positive", lambda y, x: sp.y0(x) - y / x)
_unary(sp.k0, "positive", lambda y, x: -sp.k1(x))
_unary(sp.k1, "positive", lambda y, x: -sp.k0(x) - y / x)
_by_last(sp.jv, "v positive", lambda v, x: (sp.jv(v - 1, x) - sp.jv(v + 1, x)) / 2)
_by_last(sp.yv, "v positive", lambda v, x: (sp.yv(v - 1, x) - sp.yv(v + 1, x)) / 2)
_by_last(sp.iv, "v positive", lambda v, x: (sp.iv(v - 1, x) + sp.iv(v + 1, x)) / 2)
_by_last(sp.kv, "v positive", lambda v, x: -(sp.kv(v - 1, x) + sp.kv(v + 1, x)) / 2)


def _ive_rule(g: Any, y: Any, v: Any, x: Any) -> Any:
    # The scale factor, exp(-abs(x.real)), is not analytic.
    of_scale = np.sign(np.real(x)) * np.real(times(g, y))
    return times(g, (sp.ive(v - 1, x) + sp.ive(v + 1, x)) / 2) - of_scale


elementwise(sp.ive, "order positive", no_derivative("scipy.special.ive in its order"), _ive_rule)


@implements(special.polygamma, arrays=2, samples=[sample(2, arr(4, domain="positive"))])
def _polygamma(n: Any, x: Any) -> Any:
    return call(POLYGAMMA, n, x.astype(np.float64, casting="same_kind"))


@implements(special.multigammaln, samples=[sample(arr(4, domain="above_one"), 3)])
def multigammaln(a: Any, d: int) -> Any:
    if np.any(a <= (d - 1) / 2):
        raise ValueError(f"multigammaln needs a > {(d - 1) / 2}")
    a = cast(a, np.float64)
    return sum(sp.gammaln(a - k / 2) for k in range(d)) + d * (d - 1) / 4 * log(pi)


implements(
    special.logsumexp,
    samples=[sample(arr(3, 4)), sample(arr(3, 4), 1, arr(4), keepdims=True, return_sign=True)],
)(softmax.logsumexp)
implements(special.softmax, samples=[sample(arr(3, 4)), sample(arr(3, 4), -1)])(softmax.softmax)
implements(special.log_softmax, samples=[sample(arr(3, 4), 0)])(softmax.log_softmax)
