"""Bessel and Airy functions. None has a derivative in its order."""

from typing import Any

import numpy as np
from scipy import special

from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times
from lazyad.ops.declare import arr, broadcasting, elementwise, implements, no_derivative, sample
from lazyad.scipy.special.declare import HELD, by_last, sp, unary, with_outputs

unary(sp.i0, "real", lambda y, x: sp.i1(x))
unary(sp.i1, "real", lambda y, x: (sp.i0(x) + sp.iv(2, x)) / 2)
unary(sp.i0e, "real", lambda y, x: sp.i1e(x) - np.sign(x) * y, "yx")
unary(sp.i1e, "real", lambda y, x: (sp.i0e(x) + sp.ive(2, x)) / 2 - np.sign(x) * y, "yx")
unary(sp.j0, "real", lambda y, x: -sp.j1(x))
unary(sp.j1, "real", lambda y, x: (sp.j0(x) - sp.jv(2, x)) / 2)
unary(sp.y0, "positive", lambda y, x: -sp.y1(x))
unary(sp.y1, "positive", lambda y, x: sp.y0(x) - y / x, "yx")
unary(sp.k0, "positive", lambda y, x: -sp.k1(x))
unary(sp.k1, "positive", lambda y, x: -sp.k0(x) - y / x, "yx")
unary(sp.k0e, "positive", lambda y, x: y - sp.k1e(x), "yx")
unary(sp.k1e, "positive", lambda y, x: y - sp.k0e(x) - y / x, "yx")


def _by_neighbours(ufunc: Any, below: float, above: float) -> None:
    by_last(ufunc, "positive", lambda v, x: below * ufunc(v - 1, x) + above * ufunc(v + 1, x))


for _ufunc in sp.jv, sp.yv, sp.yn, sp.hankel1, sp.hankel2:
    _by_neighbours(_ufunc, 0.5, -0.5)
_by_neighbours(sp.iv, 0.5, 0.5)
_by_neighbours(sp.kv, -0.5, -0.5)
_by_neighbours(sp.kn, -0.5, -0.5)
by_last(sp.kve, "positive", lambda v, x: sp.kve(v, x) - (sp.kve(v - 1, x) + sp.kve(v + 1, x)) / 2)


def _ive_rule(g: Any, y: Any, v: Any, x: Any) -> Any:
    # The scale factor, exp(-abs(x.real)), is not analytic.
    of_scale = np.sign(np.real(x)) * np.real(times(g, y))
    return times(g, (sp.ive(v - 1, x) + sp.ive(v + 1, x)) / 2) - of_scale


def _ive_tangent(tangents: Any, y: Any, v: Any, x: Any) -> Any:
    of_order, change = tangents
    if of_order is not None:
        _REFUSAL()
    of_scale = times(np.real(change), np.sign(np.real(x)) * y)
    return times(change, (sp.ive(v - 1, x) + sp.ive(v + 1, x)) / 2) - of_scale


_REFUSAL = no_derivative("scipy.special.ive in argument 0")
elementwise(sp.ive, "order positive", _REFUSAL, _ive_rule, reads="- yab", tangent_rule=_ive_tangent)
HELD[sp.ive] = [0]


def _spherical(function: Any, below: int, above: int) -> None:
    def slope(n: Any, z: Any) -> Any:
        lower, upper = call(operator, np.maximum(n - 1, 0), z), call(operator, n + 1, z)
        return (below * n * lower + above * (n + 1) * upper) / (2 * n + 1)

    operator: Operator = broadcasting(
        function, None, lambda g, y, n, z: times(g, slope(n, z)), reads="- ab"
    )

    @implements(
        function,
        arrays=2,
        samples=[
            sample(arr(4, domain="index"), arr(4, domain="above_one"), d) for d in (False, True)
        ],
    )
    def spherical(n: Any, z: Any, derivative: bool = False) -> Any:
        n = n.astype(np.long)
        if not derivative:
            return call(operator, n, z)
        return cast(slope(n, z), function(n.dtype.type(1), np.ones(1, z.dtype), True).dtype)


_spherical(special.spherical_jn, 1, -1)
_spherical(special.spherical_yn, 1, -1)
_spherical(special.spherical_in, 1, 1)
_spherical(special.spherical_kn, -1, -1)

with_outputs(sp.airy, "real", lambda y, x: (y[1], x * y[0], y[3], x * y[2]))
