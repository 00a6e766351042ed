"""Fitting: SciPy's optimisers with compiled derivatives, and gradient descent for Variables."""

from lazyad.optimize.descent import SGD, Adam
from lazyad.optimize.fitting import curve_fit, least_squares, minimize

__all__ = ["SGD", "Adam", "curve_fit", "least_squares", "minimize"]
