"""scipy.sparse: matrices whose entries are nodes, and their solvers."""

from lazyad.scipy.sparse import assembly, direct, eigen, iterative

__all__ = ["assembly", "direct", "eigen", "iterative"]
