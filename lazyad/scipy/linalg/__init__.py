"""scipy.linalg. `overwrite_a` and its kin only permit a write, so none is made."""

from lazyad.scipy.linalg import banded, decompositions, equations, functions, solves

__all__ = ["banded", "decompositions", "equations", "functions", "solves"]
