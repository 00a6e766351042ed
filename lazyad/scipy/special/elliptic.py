"""Elliptic integrals and Jacobi's functions.

Their derivatives are written in Carlson's forms, because Legendre's are 0 / 0 at m = 0.
"""

from math import pi
from typing import Any

import numpy as np

from lazyad.ops.chain import times
from lazyad.scipy.special.declare import by_formula, by_slopes, sp, unary, with_outputs

# Nine bring any arguments within a factor of a few, and each further one gains a factor of 64.
_DUPLICATIONS = 16


def _duplicated(x: Any, y: Any, z: Any, p: Any = None) -> Any:
    """Return RJ, or without `p` RD, by Carlson's duplication: it is smooth at equal arguments."""
    total: Any = 0
    for k in range(_DUPLICATIONS):
        a, b, c = np.sqrt(x), np.sqrt(y), np.sqrt(z)
        shift = a * b + (a + b) * c
        if p is None:
            total = total + 3 / 4**k / (c * (z + shift))
        else:
            root = np.sqrt(p)
            d = (root + a) * (root + b) * (root + c)
            total = total + 6 / 4**k / d * sp.elliprc(1, 2 * root * (p + shift) / d)
            p = (p + shift) / 4
        x, y, z = (x + shift) / 4, (y + shift) / 4, (z + shift) / 4
    mean = (x + y + z + 2 * (z if p is None else p)) / 5
    return total + mean**-1.5 / 4**_DUPLICATIONS


def _symmetric(ufunc: Any, by_third: Any) -> None:
    slopes = lambda x, y, z: by_third(y, z, x), lambda x, y, z: by_third(z, x, y), by_third
    by_slopes(ufunc, "positive positive positive", *slopes)


by_formula(sp.elliprd, "positive positive positive", _duplicated)
by_formula(sp.elliprj, "positive positive positive positive", _duplicated)
_symmetric(sp.elliprf, lambda x, y, z: -sp.elliprd(x, y, z) / 6)
_symmetric(sp.elliprg, lambda x, y, z: sp.elliprf(x, y, z) / 4 - z * sp.elliprd(x, y, z) / 12)
by_slopes(
    sp.elliprc,
    "positive positive",
    lambda x, y: -sp.elliprd(y, y, x) / 6,
    lambda x, y: -sp.elliprd(x, y, y) / 3,
)


def _by_parameter(amplitude: Any, m: Any, *, first_kind: bool) -> Any:
    """Return the slope in m of an incomplete integral. Each half turn adds two complete ones."""
    turns = np.rint(amplitude / pi)
    sine, cosine = np.sin(amplitude - pi * turns), np.cos(amplitude - pi * turns)
    rest, whole = 1 - m * sine * sine, 1 - np.where(turns == 0, 0, m)
    if first_kind:
        return sine**3 * sp.elliprd(cosine**2, 1, rest) / 6 + turns * sp.elliprd(0, 1, whole) / 3
    return -(sine**3) * sp.elliprd(cosine**2, rest, 1) / 6 - turns * sp.elliprd(0, whole, 1) / 3


unary(sp.ellipk, "unit", lambda y, m: sp.elliprd(0, 1, 1 - m) / 6)
unary(sp.ellipkm1, "positive", lambda y, p: -sp.elliprd(0, 1, p) / 6)
unary(sp.ellipe, "unit", lambda y, m: -sp.elliprd(0, 1 - m, 1) / 6)
by_slopes(
    sp.ellipkinc,
    "real unit",
    lambda amplitude, m: 1 / np.sqrt(1 - m * np.sin(amplitude) ** 2),
    lambda amplitude, m: _by_parameter(amplitude, m, first_kind=True),
)
by_slopes(
    sp.ellipeinc,
    "real unit",
    lambda amplitude, m: np.sqrt(1 - m * np.sin(amplitude) ** 2),
    lambda amplitude, m: _by_parameter(amplitude, m, first_kind=False),
)


def _jacobi_by_argument(outputs: Any, u: Any, m: Any) -> tuple[Any, ...]:
    sn, cn, dn, _ = outputs
    return cn * dn, -sn * dn, -m * sn * cn, dn


def _jacobi_by_parameter(outputs: Any, u: Any, m: Any) -> list[Any]:
    # The amplitude inverts the integral of the first kind.
    sn, _, dn, amplitude = outputs
    lag = _by_parameter(amplitude, m, first_kind=True)
    slopes = [-times(slope, lag) for slope in _jacobi_by_argument(outputs, u, m)]
    slopes[2] = slopes[2] - sn * sn / (2 * dn)
    return slopes


with_outputs(sp.ellipj, "real probability", _jacobi_by_argument, _jacobi_by_parameter)
