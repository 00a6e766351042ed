"""The distribution functions that are compiled in SciPy, in terms of the incomplete functions.

The private ones are the cores of scipy.stats, which hands them only valid arguments.
"""

from math import pi
from typing import Any

import numpy as np

from lazyad.ops.declare import broadcast_sample, implements
from lazyad.scipy.special.declare import Formula, as_inverse, by_formula, by_slopes, sp
from lazyad.scipy.special.incomplete import beta_density, gamma_by_shape, gamma_density, negated

_CHI2 = (
    lambda df, x: gamma_by_shape(df / 2, x / 2) / 2,
    lambda df, x: gamma_density(df / 2, x / 2) / 2,
)
by_slopes(sp.chdtr, "positive positive", *_CHI2)
by_slopes(sp.chdtrc, "positive positive", *negated(*_CHI2))
as_inverse(sp.chdtri, "positive probability", *_CHI2, sign=-1)
by_formula(sp.gdtr, "positive positive positive", lambda a, b, x: sp.gammainc(b, a * x))
by_formula(sp.gdtrc, "positive positive positive", lambda a, b, x: sp.gammaincc(b, a * x))
by_formula(sp.pdtr, "index positive", lambda k, m: sp.gammaincc(np.floor(k) + 1, m))
by_formula(sp.pdtrc, "index positive", lambda k, m: sp.gammainc(np.floor(k) + 1, m))


def _f_quantile(m: Any, n: Any, p: Any) -> Any:
    return n / m * sp.betaincinv(m / 2, n / 2, p) / sp.betainccinv(n / 2, m / 2, p)


_THREE = "above_one above_one probability"
by_formula(sp.fdtr, _THREE, lambda m, n, x: sp.betainc(m / 2, n / 2, 1 / (1 + n / (m * x))))
by_formula(sp.fdtrc, _THREE, lambda m, n, x: sp.betainc(n / 2, m / 2, n / (n + m * x)))
by_formula(sp.fdtri, _THREE, _f_quantile)


def _core(name: str, domains: str, formula: Formula) -> None:
    """Let a formula stand for a private ufunc, so that it compiles."""
    if hasattr(sp, name):
        implements(getattr(sp, name), samples=[broadcast_sample(domains)], arrays=0)(formula)


def _binomial_tail(incomplete: Any, beyond: float) -> Formula:
    return lambda k, n, p: np.where(k >= n, beyond, incomplete(k + 1.0, np.maximum(n - k, 1.0), p))


_core("_beta_pdf", "probability positive positive", lambda x, a, b: beta_density(a, b, x))
_core("_beta_ppf", "probability above_one above_one", lambda q, a, b: sp.betaincinv(a, b, q))
_core("_ncx2_cdf", "positive order positive", sp.chndtr)
_core("_cauchy_ppf", "probability real positive", lambda q, loc, scale: loc - scale * _cot(q))
_core("_cauchy_isf", "probability real positive", lambda q, loc, scale: loc + scale * _cot(q))
_COUNTS = "index 5 probability"
_core("_binom_pmf", _COUNTS, lambda k, n, p: beta_density(k + 1.0, n - k + 1.0, p) / (n + 1.0))
_core("_binom_cdf", _COUNTS, _binomial_tail(sp.betaincc, 1.0))
_core("_binom_sf", _COUNTS, _binomial_tail(sp.betainc, 0.0))
_FAILURES = "index positive probability"
_core("_nbinom_pmf", _FAILURES, lambda k, n, p: beta_density(n, k + 1.0, p) * p / (n + k))
_core("_nbinom_cdf", _FAILURES, lambda k, n, p: sp.betainc(n, k + 1.0, p))
_core("_nbinom_sf", _FAILURES, lambda k, n, p: sp.betaincc(n, k + 1.0, p))


def _cot(q: Any) -> Any:
    """Return cot(pi * q), from the nearer end of the range."""
    angle = pi * np.where(q > 0.5, q - 1, q)
    return np.cos(angle) / np.sin(angle)


def _cosine_density(x: Any) -> Any:
    return np.cos(x / 2) ** 2 / pi


by_slopes(sp._cosine_cdf, "real", _cosine_density)
as_inverse(sp._cosine_invcdf, "probability", _cosine_density)


def _skew_normal_cdf(x: Any, loc: Any, scale: Any, a: Any) -> Any:
    return sp.ndtr((x - loc) / scale) - 2 * sp.owens_t((x - loc) / scale, a)


by_formula(sp._skewnorm_cdf, "real unit above_one real", _skew_normal_cdf)


_NONCENTRAL = (
    lambda x, df, nc: sp._ncx2_pdf(x, df, nc),
    lambda x, df, nc: -sp._ncx2_pdf(x, df + 2, nc),
)
by_slopes(sp.chndtr, "positive order positive", _NONCENTRAL[0], None, _NONCENTRAL[1])
by_slopes(
    sp._ncx2_sf, "positive order positive", *negated(_NONCENTRAL[0]), None, *negated(_NONCENTRAL[1])
)
by_slopes(
    sp._ncx2_pdf,
    "positive order positive",
    lambda x, df, nc: (
        ((df - 2 - x) * sp._ncx2_pdf(x, df, nc) + nc * sp._ncx2_pdf(x, df + 2, nc)) / (2 * x)
    ),
    None,
    lambda x, df, nc: (sp._ncx2_pdf(x, df + 2, nc) - sp._ncx2_pdf(x, df, nc)) / 2,
)
