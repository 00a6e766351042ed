"""Sparse Jacobians: the pattern that a graph implies, and a colouring that compresses it."""
