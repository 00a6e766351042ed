"""Linear algebra on stacks of matrices, whose leading axes broadcast.

Each function takes nodes, NumPy's or CuPy's arrays, and the structured operands `Transpose` and
`ScalarIdentity`. The rules are those of np.linalg.
"""

from typing import Any

import numpy as np
from multipledispatch import Dispatcher
from numpy.linalg import LinAlgError

from lazyad.library import public
from lazyad.ops import factorisations, linalg, products
from lazyad.ops.joining import as_array
from lazyad.ops.markers import checked
from lazyad.ops.structured import (
    Matrices,
    ScalarIdentity,
    Transpose,
    as_matrices,
    checked_product,
    resolved,
    transposed,
)

__all__ = [
    "ScalarIdentity",
    "Transpose",
    "cholesky",
    "det",
    "eigh",
    "inv",
    "matmul",
    "matvec",
    "slogdet",
    "solve",
    "trace",
    "transpose",
    "triangular_solve",
]


def _square(a: Any) -> Any:
    a = resolved(as_matrices(a))
    if isinstance(a, ScalarIdentity):
        return ScalarIdentity(linalg.as_floating(a.scalars), a.k)
    return linalg.as_square(a)


@public
def matmul(a: Any, b: Any, *, transpose_a: bool = False, transpose_b: bool = False) -> Any:
    """Multiply matrices, either of which may be transposed first."""
    return checked_product(Transpose(a) if transpose_a else a, Transpose(b) if transpose_b else b)


@public
def matvec(a: Any, x: Any) -> Any:
    """Multiply matrices (..., m, n) by vectors (..., n)."""
    return checked_product(a, as_array(x)[..., None])[..., 0]


@public
def transpose(a: Any) -> Any:
    """Swap the last two axes, without a copy."""
    return transposed(as_matrices(a))


@public
def trace(a: Any) -> Any:
    """Sum each matrix's diagonal. The gradient of a square one's is a ScalarIdentity."""
    a = resolved(as_matrices(a))
    return a.scalars * a.k if isinstance(a, ScalarIdentity) else products.trace(a, 0, -2, -1)


@public
def inv(a: Any) -> Any:
    """Invert each matrix."""
    if not isinstance(a := _square(a), ScalarIdentity):
        return np.linalg.inv(a)
    scalars = checked(a.scalars, a.scalars == 0, LinAlgError, "Singular matrix")
    return ScalarIdentity(1 / scalars, a.k)


_solve = Dispatcher("solve")


@_solve.register(object, object)
def _by_elimination(a: Any, b: Any) -> Any:
    return linalg.solve(a, b)


@_solve.register(ScalarIdentity, object)
@_solve.register(object, ScalarIdentity)
@_solve.register(ScalarIdentity, ScalarIdentity)
def _by_inverse(a: Any, b: Any) -> Any:
    return matvec(inv(a), b) if b.ndim == 1 else checked_product(inv(a), b)


def _right_side(b: Any) -> Any:
    return resolved(b) if isinstance(b, Matrices) else as_array(b)


@public
def solve(a: Any, b: Any) -> Any:
    """Solve `a @ x = b`. As in NumPy, `b` is one vector if it has one axis, and else matrices."""
    return _solve(_square(a), _right_side(b))


@public
def triangular_solve(a: Any, b: Any, *, lower: bool = True) -> Any:
    """Like `solve`, but read only the lower or the upper triangle of `a`."""
    a, b = _square(a), _right_side(b)
    if isinstance(a, ScalarIdentity):
        return _solve(a, b)
    if isinstance(b, ScalarIdentity):
        return checked_product(linalg.solve(a, np.eye(b.k, dtype=a.dtype), lower), b)
    return linalg.solve(a, b, lower)


@public
def det(a: Any) -> Any:
    """Return each matrix's determinant."""
    return a.scalars**a.k if isinstance(a := _square(a), ScalarIdentity) else np.linalg.det(a)


@public
def slogdet(a: Any) -> Any:
    """Return each determinant's sign, and the logarithm of its magnitude."""
    if not isinstance(a := _square(a), ScalarIdentity):
        return np.linalg.slogdet(a)
    return linalg.SlogdetResult(np.sign(a.scalars) ** a.k, a.k * np.log(np.abs(a.scalars)))


@public
def cholesky(a: Any, *, upper: bool = False) -> Any:
    """Return each matrix's Cholesky factor, from its lower or its upper triangle."""
    if not isinstance(a := _square(a), ScalarIdentity):
        return np.linalg.cholesky(a, upper=upper)
    scalars = a.scalars.real
    scalars = checked(scalars, ~(scalars > 0), LinAlgError, "Matrix is not positive definite")
    return ScalarIdentity(np.sqrt(scalars).astype(a.dtype), a.k)


@public
def eigh(a: Any, UPLO: Any = "L") -> Any:
    """Return the eigenvalues, in rising order, and the eigenvectors of Hermitian matrices."""
    if not isinstance(a := _square(a), ScalarIdentity):
        return np.linalg.eigh(a, UPLO)
    values = np.broadcast_to(a.scalars.real[..., None], a.shape[:-1]).copy()
    return factorisations.RESULTS["eigh"](values, ScalarIdentity(np.ones_like(a.scalars), a.k))
