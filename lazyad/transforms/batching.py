"""Moved to ops/batching.py."""

from lazyad.ops.batching import Operand, batched

__all__ = ["Operand", "batched"]
