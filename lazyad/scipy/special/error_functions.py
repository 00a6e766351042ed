"""The error function and its kin, the Voigt profile, and the exponential and Fresnel integrals."""

from math import log, pi, sqrt
from typing import Any

import numpy as np

from lazyad.scipy.special.declare import by_formula, by_last, by_slopes, sp, unary, with_outputs

_ROOT_PI, LOG_ROOT_TAU = sqrt(pi), log(2 * pi) / 2
# From here on the slope of Faddeeva's function cancels, and six terms of its fraction are exact.
_FAR = 30


def normal_density(x: Any) -> Any:
    return np.exp(-0.5 * x * x - LOG_ROOT_TAU)


def _remainder(z: Any, variance: Any) -> Any:
    """Return r in 1 / (z - r), Laplace's continued fraction for a Gaussian's Hilbert transform."""
    rest: Any = 0
    for k in range(6, 0, -1):
        rest = k * variance / (z - rest)
    return rest


def _scaled_slope(y: Any, z: Any, is_valid: Any, sign: int, constant: Any) -> Any:
    """Return `constant - 2 * sign * z * y`, by the fraction where that is valid and needed."""
    is_far = is_valid & (np.abs(z) > _FAR)
    far = -2 * sign * y * _remainder(np.where(is_far, z, _FAR), sign / 2)
    return np.where(is_far, far, constant - 2 * sign * z * y)


def _voigt(x: Any, sigma: Any, gamma: Any) -> Any:
    shifted = x + 1j * gamma
    is_far = np.abs(shifted) > _FAR * sqrt(2) * np.abs(sigma)
    far, width = np.where(is_far, shifted, 1j), np.where(is_far, 1, sigma * sqrt(2))
    wings = np.real(1j / pi / (far - _remainder(far, sigma * sigma)))
    return np.where(is_far, wings, np.real(sp.wofz(shifted / width)) / (width * _ROOT_PI))


def _mills_slope(x: Any) -> Any:
    return sqrt(2 / pi) / sp.erfcx(-x / sqrt(2))


unary(sp.erf, "real", lambda y, x: 2 / _ROOT_PI * np.exp(-x * x))
unary(sp.erfc, "real", lambda y, x: -2 / _ROOT_PI * np.exp(-x * x))
unary(sp.erfi, "real", lambda y, x: 2 / _ROOT_PI * np.exp(x * x))
unary(sp.erfcx, "real", lambda y, x: _scaled_slope(y, x, np.real(x) >= 0, -1, -2 / _ROOT_PI), "yx")
unary(sp.dawsn, "real", lambda y, x: _scaled_slope(y, x, np.imag(x) == 0, 1, 1), "yx")
unary(sp.wofz, "complex", lambda y, z: _scaled_slope(y, z, np.imag(z) >= 0, 1, 2j / _ROOT_PI), "yx")
by_formula(sp.voigt_profile, "real positive positive", _voigt)
unary(sp.erfinv, "unit", lambda y, x: _ROOT_PI / 2 * np.exp(y * y), "y")
unary(sp.erfcinv, "probability", lambda y, x: -_ROOT_PI / 2 * np.exp(y * y), "y")
unary(sp.ndtr, "real", lambda y, x: normal_density(x))
unary(sp.log_ndtr, "real", lambda y, x: _mills_slope(x))
unary(sp.ndtri, "probability", lambda y, x: np.exp(0.5 * y * y + LOG_ROOT_TAU), "y")
unary(sp.ndtri_exp, "negative", lambda y, x: 1 / _mills_slope(y), "y")
by_slopes(
    sp.owens_t,
    "real real",
    lambda h, a: -normal_density(h) * sp.erf(a * h / sqrt(2)) / 2,
    lambda h, a: np.exp(-h * h * (1 + a * a) / 2) / (2 * pi * (1 + a * a)),
)

unary(sp.exp1, "positive", lambda y, x: -np.exp(-x) / x)
unary(sp.expi, "positive", lambda y, x: np.exp(x) / x)
by_last(
    sp.expn,
    "positive",
    lambda n, x: -np.where(n == 0, np.exp(-x) * (1 + 1 / x) / x, sp.expn(np.maximum(n - 1, 0), x)),
)
with_outputs(sp.fresnel, "real", lambda y, x: (np.sin(pi / 2 * x * x), np.cos(pi / 2 * x * x)))
with_outputs(sp.sici, "positive", lambda y, x: (np.sinc(x / pi), np.cos(x) / x))
