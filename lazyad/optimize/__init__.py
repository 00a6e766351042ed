"""Fitting: SciPy's optimisers with compiled derivatives, and gradient descent for Variables."""

from lazyad.optimize.descent import SGD, Adam
from lazyad.optimize.fitting import least_squares, minimize

__all__ = ["SGD", "Adam", "least_squares", "minimize"]
