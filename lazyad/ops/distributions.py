"""The common distributions of scipy.stats. This module is loaded only once that is imported."""

from collections.abc import Callable
from math import inf, log, pi, sqrt
from typing import Any, NamedTuple

import numpy as np
from scipy import stats
from scipy.special import _ufuncs as sp

from lazyad.ops.declare import unsupported
from lazyad.ops.joining import as_array
from lazyad.ops.scipy_linalg import solve_triangular
from lazyad.ops.special import LOG_ROOT_TAU, log_beta_density, log_gamma_density, log_t_density


class Standard(NamedTuple):
    """A distribution at location 0 and scale 1, as functions of its shapes and then the point."""

    logpdf: Callable[..., Any]
    cdf: Callable[..., Any]
    low: float = -inf
    high: float = inf


STANDARD = {
    "norm": Standard(lambda z: -z * z / 2 - LOG_ROOT_TAU, sp.ndtr),
    "cauchy": Standard(lambda z: -np.log1p(z * z) - log(pi), lambda z: np.arctan2(1, -z) / pi),
    "laplace": Standard(
        lambda z: -np.abs(z) - log(2),
        lambda z: np.where(
            z > 0, 1 - np.exp(-np.where(z > 0, z, 0)) / 2, np.exp(np.where(z > 0, 0, z)) / 2
        ),
    ),
    "logistic": Standard(lambda z: sp.log_expit(z) + sp.log_expit(-z), sp.expit),
    "gumbel_r": Standard(lambda z: -z - np.exp(-z), lambda z: np.exp(-np.exp(-z))),
    "t": Standard(log_t_density, sp.stdtr),
    "uniform": Standard(lambda z: 0 * z, lambda z: z, 0, 1),
    "beta": Standard(log_beta_density, sp.betainc, 0, 1),
    "expon": Standard(np.negative, lambda z: -np.expm1(-z), 0),
    "halfnorm": Standard(
        lambda z: log(2) - z * z / 2 - LOG_ROOT_TAU, lambda z: sp.erf(z / sqrt(2)), 0
    ),
    "rayleigh": Standard(lambda z: np.log(z) - z * z / 2, lambda z: -np.expm1(-z * z / 2), 0),
    "gamma": Standard(log_gamma_density, sp.gammainc, 0),
    "chi2": Standard(lambda df, z: log_gamma_density(df / 2, z / 2) - log(2), sp.chdtr, 0),
    "invgamma": Standard(
        lambda a, z: log_gamma_density(a + 2, 1 / z) + np.log(a * (a + 1)),
        lambda a, z: sp.gammaincc(a, 1 / z),
        np.finfo(float).tiny,
    ),
    "lognorm": Standard(
        lambda s, z: -((np.log(z) / s) ** 2) / 2 - np.log(s * z) - LOG_ROOT_TAU,
        lambda s, z: sp.ndtr(np.log(z) / s),
        np.finfo(float).tiny,
    ),
    "weibull_min": Standard(
        lambda c, z: np.log(c) + sp.xlogy(c - 1, z) - z**c, lambda c, z: -np.expm1(-(z**c)), 0
    ),
}
LOG_MASSES: dict[str, Callable[..., Any]] = {
    "poisson": lambda mu, k: sp.xlogy(k, mu) - mu - sp.gammaln(k + 1),
    "bernoulli": lambda p, k: _log_binomial(1, p, k),
    "binom": lambda n, p, k: _log_binomial(n, p, k),
}


def _log_binomial(n: Any, p: Any, k: Any) -> Any:
    ways = -np.log(n + 1.0) - sp.betaln(np.maximum(n - k, 0) + 1, k + 1)
    return np.where(k > n, -inf, ways + sp.xlogy(k, p) + sp.xlog1py(n - k, -p))


def _parsed(table: dict[str, Any], dist: Any, args: Any, kwargs: Any) -> tuple[Any, ...]:
    if dist.name not in table or type(dist) is not type(getattr(stats, dist.name)):
        raise unsupported(f"scipy.stats.{dist.name}", "Write its density with NumPy and SciPy.")
    shapes, loc, scale = dist._parse_args(*args, **kwargs)
    return table[dist.name], [as_array(shape) for shape in shapes], as_array(loc), as_array(scale)


def _continuous(method: str) -> Callable[..., Any]:
    def evaluate(dist: Any, x: Any, *args: Any, **kwargs: Any) -> Any:
        standard, shapes, loc, scale = _parsed(STANDARD, dist, args, kwargs)
        z = (as_array(x) - loc) / scale
        is_bounded = standard.low > -inf
        inside = np.where((z < standard.low) | (z > standard.high), 0.5, z) if is_bounded else z
        if method == "cdf":
            found, below, above = standard.cdf(*shapes, inside), 0.0, 1.0
        else:
            found, below, above = standard.logpdf(*shapes, inside) - np.log(scale), -inf, -inf
        if is_bounded:
            found = np.where(z < standard.low, below, np.where(z > standard.high, above, found))
        for parameter in (*shapes, scale):
            found = np.where(parameter > 0, found, np.nan)[()]
        return np.exp(found) if method == "pdf" else found

    return evaluate


def _logpmf(dist: Any, k: Any, *args: Any, **kwargs: Any) -> Any:
    log_mass, shapes, loc, _ = _parsed(LOG_MASSES, dist, args, kwargs)
    k = as_array(k) - loc
    is_count = (k >= 0) & (k == np.floor(k))
    found = np.where(is_count, log_mass(*shapes, np.where(is_count, k, 0)), -inf)
    is_valid = (shapes[-1] >= 0) & ((shapes[-1] <= 1) | (dist.name == "poisson"))
    return np.where(is_valid, found, np.nan)[()]


def _normal_logpdf(_: Any, x: Any, mean: Any = None, cov: Any = 1) -> Any:
    x, cov = as_array(x), as_array(cov)
    n = np.size(as_array(mean)) if mean is not None else len(cov) if cov.ndim else 1
    x = x[..., None] if not x.ndim or (x.ndim == 1 and n == 1) else x
    centred = x if mean is None else x - as_array(mean)
    factor = np.linalg.cholesky(cov if cov.ndim == 2 else cov * np.eye(n))
    white = solve_triangular(factor, centred.reshape(-1, n).T, lower=True, check_finite=False)
    found = -np.sum(white * white, 0) / 2 - np.sum(np.log(np.diagonal(factor))) - n * LOG_ROOT_TAU
    return np.squeeze(found.reshape(centred.shape[:-1]))[()]


#: By class: what its methods do when they are handed a node.
METHODS: dict[type, dict[str, Callable[..., Any]]] = {
    stats.rv_continuous: {method: _continuous(method) for method in ("logpdf", "pdf", "cdf")},
    stats.rv_discrete: {
        "logpmf": _logpmf,
        "pmf": lambda *args, **kwargs: np.exp(_logpmf(*args, **kwargs)),
    },
    type(stats.multivariate_normal): {
        "logpdf": _normal_logpdf,
        "pdf": lambda *args, **kwargs: np.exp(_normal_logpdf(*args, **kwargs)),
    },
}
