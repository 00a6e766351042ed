"""scipy.linalg on nodes."""

from lazyad.ops import scipy_linalg

__all__ = ["scipy_linalg"]
