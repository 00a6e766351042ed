"""One declaration per op, by NumPy topic. Importing this package makes them all known."""

from lazyad.ops import (
    arithmetic,
    arranging,
    creation,
    einsum,
    fft,
    filling,
    gradient_free,
    linalg,
    maths,
    numerics,
    products,
    reductions,
    selection,
    sets,
    statistics,
)

__all__ = [
    "arithmetic",
    "arranging",
    "creation",
    "einsum",
    "fft",
    "filling",
    "gradient_free",
    "linalg",
    "maths",
    "numerics",
    "products",
    "reductions",
    "selection",
    "sets",
    "statistics",
]
