"""SciPy's root finders and minimisers, differentiated by the implicit function theorem."""

from lazyad.scipy.optimize import fits, minima, roots  # noqa: F401
