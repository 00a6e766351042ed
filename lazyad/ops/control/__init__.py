"""Loops and branches as regions: nodes that own a subgraph."""

from lazyad.ops.control import primitives

__all__ = ["primitives"]
