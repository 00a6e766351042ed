"""The compiled cores of scipy.interpolate. Its classes are SciPy's own, with nodes in them."""

from lazyad.scipy.interpolate import bsplines, grids, polynomials

__all__ = ["bsplines", "grids", "polynomials"]
