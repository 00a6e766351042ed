"""Hypergeometric functions and orthogonal polynomials, in the point at which they are evaluated."""

from typing import Any

import numpy as np

from lazyad.scipy.special.declare import Formula, by_last, sp

by_last(sp.hyp0f1, "real", lambda b, x: sp.hyp0f1(b + 1, x) / b)
by_last(sp.hyp1f1, "real", lambda a, b, x: a / b * sp.hyp1f1(a + 1, b + 1, x))
by_last(sp.hyp2f1, "unit", lambda a, b, c, x: a * b / c * sp.hyp2f1(a + 1, b + 1, c + 1, x))
by_last(sp.hyperu, "positive", lambda a, b, x: -a * sp.hyperu(a + 1, b + 1, x))


def _polynomial(ufunc: Any, slope: Formula) -> None:
    """`slope` takes the degree, one less, and the other arguments."""

    def derivative(n: Any, *args: Any) -> Any:
        return np.where(n == 0, 0, slope(n, n - 1 + (n == 0), *args))

    by_last(ufunc, "unit", derivative)


_polynomial(sp.eval_legendre, lambda n, m, x: sp.eval_gegenbauer(m, 1.5, x))
_polynomial(sp.eval_chebyt, lambda n, m, x: n * sp.eval_chebyu(m, x))
_polynomial(sp.eval_chebyu, lambda n, m, x: 2 * sp.eval_gegenbauer(m, 2.0, x))
_polynomial(sp.eval_gegenbauer, lambda n, m, a, x: 2 * a * sp.eval_gegenbauer(m, a + 1, x))
_polynomial(sp.eval_hermite, lambda n, m, x: 2 * n * sp.eval_hermite(m, x))
_polynomial(sp.eval_hermitenorm, lambda n, m, x: n * sp.eval_hermitenorm(m, x))
_polynomial(sp.eval_laguerre, lambda n, m, x: -sp.eval_genlaguerre(m, 1.0, x))
_polynomial(sp.eval_genlaguerre, lambda n, m, a, x: -sp.eval_genlaguerre(m, a + 1, x))
_polynomial(
    sp.eval_jacobi, lambda n, m, a, b, x: (n + a + b + 1) / 2 * sp.eval_jacobi(m, a + 1, b + 1, x)
)
