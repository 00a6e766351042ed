"""scipy.special. SciPy computes every value, and these modules declare the derivatives."""

from lazyad.scipy.special import (
    bessel,
    distributions,
    elementary,
    elliptic,
    error_functions,
    gamma,
    hypergeometric,
    incomplete,
)

__all__ = [
    "bessel",
    "distributions",
    "elementary",
    "elliptic",
    "error_functions",
    "gamma",
    "hypergeometric",
    "incomplete",
]
