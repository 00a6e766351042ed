"""Loops and branches as regions: nodes that own a subgraph. Also their derivatives."""

from lazyad.ops.control import primitives, rules

__all__ = ["primitives", "rules"]
