"""Ufuncs of scipy.special. This module is loaded when the first foreign ufunc meets a node."""

from math import pi, sqrt

import numpy as np
from scipy import special

from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.chain import over, times
from lazyad.ops.declare import broadcasting, elementwise

elementwise(
    special.expit,
    "real",
    lambda g, y, x: times(g, y * special.expit(-x)),
    expansion=lambda x: 1 / (1 + np.exp(-x)),
)
elementwise(
    special.log_expit,
    "real",
    lambda g, y, x: times(g, special.expit(-x)),
    expansion=lambda x: np.minimum(x, 0) - np.log1p(np.exp(-abs(x))),
)
elementwise(special.logit, "probability", lambda g, y, x: over(g, x * (1 - x)))
elementwise(special.erf, "real", lambda g, y, x: times(g, 2 / sqrt(pi) * np.exp(-x * x)))
elementwise(special.erfc, "real", lambda g, y, x: times(g, -2 / sqrt(pi) * np.exp(-x * x)))
elementwise(special.ndtr, "real", lambda g, y, x: times(g, np.exp(-0.5 * x * x) / sqrt(2 * pi)))
elementwise(special.gamma, "positive", lambda g, y, x: times(g, y * special.digamma(x)))
elementwise(special.gammaln, "positive", lambda g, y, x: times(g, special.digamma(x)))
POLYGAMMA: Operator = broadcasting(
    special.polygamma,
    None,
    lambda g, y, n, x: times(g, call(POLYGAMMA, n + 1, x)),
    forward=lambda n, x: special.polygamma(n, x)[()],
)
elementwise(special.digamma, "positive", lambda g, y, x: times(g, call(POLYGAMMA, 1, x)))
