"""Stacks of matrices that are known by their structure, and never made dense on the way."""

from operator import index as as_int
from typing import Any

import numpy as np
from multipledispatch import Dispatcher

from lazyad.graph.arrays import Shape
from lazyad.graph.gradients import Structured
from lazyad.graph.nodes import Node
from lazyad.ops.joining import as_array
from lazyad.ops.views import OnDiagonal, spread

product = Dispatcher("product")


def as_matrices(a: Any) -> Any:
    """Return a structured operand as it is, and anything else as an array of matrices."""
    a = a if isinstance(a, Matrices) else as_array(a)
    if len(a.shape) < 2:
        raise ValueError(f"matrices need at least two axes, but these have shape {a.shape}")
    return a


class Matrices:
    shape: Shape
    dtype: Any
    __array_ufunc__ = None  # so that `array @ self` comes here

    @property
    def ndim(self) -> int:
        return len(self.shape)

    def dense(self) -> Any:
        """Return all the elements, as a new array or node."""
        raise NotImplementedError

    def __matmul__(self, other: Any) -> Any:
        return checked_product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return checked_product(other, self)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        raise TypeError(f"a {type(self).__name__} becomes an array only through .dense()")

    def __repr__(self) -> str:
        return f"{type(self).__name__}(shape={self.shape}, dtype={self.dtype})"


class Transpose(Matrices):
    """The transpose of each matrix in `array`."""

    def __init__(self, array: Any) -> None:
        self.array = a = as_matrices(array)
        self.shape, self.dtype = (*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype

    def dense(self) -> Any:
        view = transposed(self.array)
        return view.dense() if isinstance(view, Matrices) else view.copy()


class ScalarIdentity(Matrices, Structured):
    """For each of `scalars`, that multiple of the identity of order `k`."""

    is_public = True

    def __init__(self, scalars: Any, k: int) -> None:
        self.scalars = np.array(scalars) if type(scalars) is np.float64 else as_array(scalars)
        self.k = as_int(k)
        if self.k < 0:
            raise ValueError(f"the order of a ScalarIdentity cannot be {k}")
        self.shape, self.dtype = (*self.scalars.shape, self.k, self.k), self.scalars.dtype

    @property
    def factors(self) -> Any:
        """The scalars, ready to broadcast against matrices."""
        return self.scalars[..., None, None] if self.scalars.shape else self.scalars

    def dense(self) -> Any:
        return np.where(np.eye(self.k, dtype=bool), self.factors, self.dtype.type(0))

    def conjugate(self) -> "ScalarIdentity":
        return ScalarIdentity(np.conjugate(self.scalars), self.k)

    def is_taken_by(self, target: Node) -> bool:
        is_product = target.operator is not None and target.operator.family == "matmul"
        if not (is_product and target.operator.own_rules):
            return False
        a, b = target.inputs
        return len(a.shape) > 1 and len(b.shape) > 1

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        diagonal = OnDiagonal(spread(self.scalars[..., None], self.shape[:-1]), 0)
        return diagonal.add_to(total, target, owned, grad_owned)


def transposed(a: Any) -> Any:
    """Transpose each matrix, which for an array takes a view."""
    if isinstance(a, Matrices):
        return resolved(a.array) if isinstance(a, Transpose) else a
    return a.mT


def resolved(a: Any) -> Any:
    """Let a view stand for a Transpose."""
    return transposed(a.array) if isinstance(a, Transpose) else a


def checked_product(a: Any, b: Any) -> Any:
    a, b = as_matrices(a), as_matrices(b)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not match")
    return product(a, b)


@product.register(object, object)
def _of_arrays(a: Any, b: Any) -> Any:
    return a @ b


@product.register(Transpose, object)
@product.register(object, Transpose)
@product.register(Transpose, Transpose)
@product.register(Transpose, ScalarIdentity)
@product.register(ScalarIdentity, Transpose)
def _through_views(a: Any, b: Any) -> Any:
    return product(resolved(a), resolved(b))


@product.register(ScalarIdentity, object)
def _scaled_rows(a: ScalarIdentity, b: Any) -> Any:
    return a.factors * b


@product.register(object, ScalarIdentity)
def _scaled_columns(a: Any, b: ScalarIdentity) -> Any:
    return a * b.factors


@product.register(ScalarIdentity, ScalarIdentity)
def _of_identities(a: ScalarIdentity, b: ScalarIdentity) -> ScalarIdentity:
    return ScalarIdentity(a.scalars * b.scalars, a.k)
