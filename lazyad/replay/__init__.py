"""Computing a graph again: eagerly at first, and by a compiled plan once that pays."""

from lazyad.replay import regions

__all__ = ["regions"]
