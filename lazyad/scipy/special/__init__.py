"""scipy.special on nodes."""

from lazyad.ops import special

__all__ = ["special"]
