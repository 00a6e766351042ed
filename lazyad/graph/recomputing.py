"""Moved to rewriting.py."""

from lazyad.graph.rewriting import as_recorded

__all__ = ["as_recorded"]
