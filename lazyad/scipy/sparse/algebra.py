"""Sums and products of sparse matrices. SciPy gives the structure of each, and nodes fill it."""

from typing import Any, TypeVar

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.ops.arithmetic import cast
from lazyad.scipy.cores import summed_at
from lazyad.scipy.sparse.products import coordinates, product, with_data
from lazyad.scipy.sparse.storage import INCREMENTAL, Storage, Zeros, ones_like

Matrix = TypeVar("Matrix", bound=Storage)


def _support(a: Storage) -> tuple[Any, Any, Any, Any]:
    """Return a structure and its entries, without the zeros that a constant stores."""
    if a.format in INCREMENTAL:
        structure, *entries = _support(a.asformat("coo"))
        return structure.asformat(a.format), *entries
    rows, columns, values = a.entries()
    if isinstance(values, ArrayNode):
        return a.structure.copy(), rows, columns, values
    kept = values != 0
    structure = with_data(a.structure, a.structure.data & (a.values != 0)).copy()
    return structure, rows[kept], columns[kept], values[kept]


def _distinct(structure: Any) -> Any:
    if structure.format == "coo":
        structure.sum_duplicates()
    return structure


def add(a: Matrix, b: Matrix, *, subtracts: bool = False) -> Matrix:
    (left, *first), (right, *second) = _support(a), _support(b)
    if subtracts:  # which SciPy may give another format than a sum
        structure = _distinct(left.astype(np.float32) - right.astype(np.float32) * -1)
        second[2] = -cast(second[2], np.result_type(a.dtype, b.dtype))
    else:
        structure = _distinct(left + right)
    rows, columns, terms = map(np.concatenate, zip(first, second, strict=True))
    return a.summed(structure, rows, columns, terms, _zeros_of(structure))


def _zeros_of(structure: Any) -> Zeros:
    if structure.format in ("bsr", "dok"):
        return Zeros.SOME_DROPPED
    return Zeros.STORED if structure.format == "dia" else Zeros.DROPPED


def filled(like: Matrix, structure: Any, values_at: Any, zeros: Zeros) -> Matrix:
    """Make a matrix of a given structure from a function of its rows and columns."""
    if structure.format in INCREMENTAL:
        return filled(like, structure.tocoo(), values_at, zeros).asformat(structure.format)
    structure = ones_like(structure)
    rows, columns, places = coordinates(structure)
    values = values_at(rows, columns)
    if places is not None:
        values = summed_at(structure.data.size, places, values).reshape(structure.data.shape)
    return type(like)(structure, values, zeros)


def elementwise(ufunc: Any, a: Matrix, b: Matrix) -> Matrix:
    """Apply multiply, maximum or minimum to two sparse matrices."""
    left, right = _support(a)[0], _support(b)[0]
    structure = _distinct(left.multiply(right) if ufunc is np.multiply else left.maximum(right))
    return filled(a, structure, lambda *ij: ufunc(a.at(*ij), b.at(*ij)), _zeros_of(structure))


def times_dense(a: Matrix, dense: Any) -> Matrix:
    """Multiply entry by entry, with broadcasting."""
    structure = a.structure.astype(bool).multiply(np.broadcast_to(True, dense.shape))
    dense = np.atleast_2d(dense)

    def values_at(rows: Any, columns: Any) -> Any:
        return a.at(rows, columns) * dense[rows % dense.shape[0], columns % dense.shape[1]]

    zeros = Zeros.SOME_DROPPED if a.format == "dia" else a.zeros.after_change()
    return filled(a, _distinct(structure), values_at, zeros)


def matmul(a: Matrix, b: Matrix) -> Matrix:
    """Multiply two sparse matrices, in time and memory linear in the number of products."""
    (left, rows, inner, x), (right, starts, columns, y) = _support(a), _support(b)
    structure = _distinct(left @ right)
    by_row, lengths = np.argsort(starts, kind="stable"), np.bincount(starts, minlength=b.shape[0])
    counts = lengths[inner]
    # Each entry of `a` meets a whole row of `b`.
    first = np.repeat(np.arange(len(inner)), counts)
    shifts = (np.cumsum(lengths) - lengths)[inner] - (np.cumsum(counts) - counts)
    second = by_row[np.arange(len(first)) + shifts[first]]
    terms = x[first] * y[second]
    return a.summed(structure, rows[first], columns[second], terms, _zeros_of(structure))


def matmul_dense(a: Storage, x: Any, transposed: bool = False) -> Any:
    if x.ndim not in (1, 2) or len(x) != a.shape[not transposed]:
        shapes = (x.shape[::-1], a.shape) if transposed else (a.shape, x.shape)
        raise ValueError("matmul: dimension mismatch between {} and {}".format(*shapes))
    pattern, values = a.operand()
    return product(values, x, pattern, transposed)
