"""The gamma, beta and zeta functions."""

from math import factorial, log, pi
from typing import Any

import numpy as np
from scipy import special

from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times
from lazyad.ops.declare import arr, broadcasting, elementwise, implements, sample
from lazyad.ops.markers import checked
from lazyad.scipy.special.declare import by_formula, by_slopes, sp, unary

_BERNOULLI = special.bernoulli(16)


def _hurwitz(s: Any, z: Any, shift: int) -> Any:
    """Hurwitz's zeta: `shift` terms of its sum, and the rest by the Euler-Maclaurin formula."""
    far = z + shift
    total = sum((z + k) ** -s for k in range(shift))
    rest, rising = far / (s - 1) + 0.5, s / far
    for k in range(2, len(_BERNOULLI), 2):
        rest = rest + _BERNOULLI[k] / factorial(k) * rising
        rising = rising * (s + k - 1) * (s + k) / (far * far)
    return total + rest * far**-s


def _zeta(s: Any, q: Any) -> Any:
    # Further left, the terms cancel or the remainder has not yet converged.
    return _hurwitz(s, q, 10) * np.where(
        (np.real(s) < -2) | (q < 0) | (abs(np.imag(s)) > 10), np.nan, 1
    )


def polygamma(n: Any, x: Any) -> Any:
    if np.iscomplexobj(x):  # SciPy's takes only reals
        z = np.asarray(x, complex)
        shift = 20 + int(np.max(n)) - int(np.min(z.real, initial=0, where=np.isfinite(z)))
        found = (-1.0) ** (n + 1) * sp.gamma(n + 1) * _hurwitz(n + 1, z, shift)
    else:
        found = special.polygamma(n, x)
    return np.asarray(found, np.result_type(x, 0.0))[()]


POLYGAMMA: Operator = broadcasting(
    polygamma, None, lambda g, y, n, x: times(g, call(POLYGAMMA, n + 1, x)), reads="- ab"
)


def _rgamma_slope(x: Any) -> Any:
    # Left of 1/2 the reflection formula steers clear of digamma's poles, where 1 / gamma is smooth.
    is_left = np.real(x) < 0.5
    left, right = np.where(is_left, x, 0), np.where(is_left, 1, x)
    wave = np.cos(pi * left) - np.sin(pi * left) * sp.psi(1 - left) / pi
    return np.where(is_left, sp.gamma(1 - left) * wave, -sp.rgamma(right) * sp.psi(right))


unary(sp.gamma, "positive", lambda y, x: y * sp.psi(x), "yx")
unary(sp.gammaln, "positive", lambda y, x: sp.psi(x))
unary(sp.loggamma, "positive", lambda y, x: sp.psi(x))
unary(sp.rgamma, "real", lambda y, x: _rgamma_slope(x))
unary(sp.psi, "positive", lambda y, x: call(POLYGAMMA, 1, x))
elementwise(sp.gammasgn, "positive", None)
elementwise(
    sp.beta,
    "positive positive",
    lambda g, y, a, b: times(g, y * (sp.psi(a) - sp.psi(a + b))),
    lambda g, y, a, b: times(g, y * (sp.psi(b) - sp.psi(a + b))),
    reads="yab yab",
)
by_slopes(
    sp.betaln,
    "positive positive",
    lambda a, b: sp.psi(a) - sp.psi(a + b),
    lambda a, b: sp.psi(b) - sp.psi(a + b),
)
elementwise(
    sp.poch,
    "positive positive",
    lambda g, y, z, m: times(g, y * (sp.psi(z + m) - sp.psi(z))),
    lambda g, y, z, m: times(g, y * sp.psi(z + m)),
    reads="yab yab",
)
elementwise(
    sp.binom,
    "above_one probability",
    lambda g, y, n, k: times(g, y * (sp.psi(n + 1) - sp.psi(n - k + 1))),
    lambda g, y, n, k: times(g, y * (sp.psi(n - k + 1) - sp.psi(k + 1))),
    reads="yab yab",
)
by_formula(sp._zeta, "above_one positive", _zeta)
by_formula(sp._riemann_zeta, "above_one", lambda s: _zeta(s, 1.0))


@implements(special.zeta, samples=[sample(arr(4, domain="above_one"), arr(domain="positive"))])
def zeta(x: Any, q: Any = None) -> Any:
    return sp._riemann_zeta(x) if q is None else sp._zeta(x, q)


@implements(special.polygamma, arrays=2, samples=[sample(2, arr(4, domain="positive"))])
def _polygamma(n: Any, x: Any) -> Any:
    return call(POLYGAMMA, n, x.astype(np.float64, casting="same_kind"))


@implements(special.multigammaln, samples=[sample(arr(4, domain="above_one"), 3)])
def multigammaln(a: Any, d: int) -> Any:
    a = checked(a, a <= (d - 1) / 2, ValueError, f"multigammaln needs a > {(d - 1) / 2}")
    a = cast(a, np.float64)
    return sum(sp.gammaln(a - k / 2) for k in range(d)) + d * (d - 1) / 4 * log(pi)
