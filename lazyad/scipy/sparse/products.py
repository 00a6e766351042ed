"""A sparse matrix as the graph sees it: a constant pattern, and an array of values.

Two primitives are each other's derivatives: the product of such a matrix with a dense array, and
an outer product sampled on the pattern. Eagerly they run SciPy's kernels on the matrix's own
storage. For the compiler and for a GPU they are written out as gathers and scatters.
"""

import copy
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cached_property
from math import prod
from typing import Any, NamedTuple
from weakref import finalize

import numpy as np

from lazyad.graph.arrays import Shape, same_bits, stand_in
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.declare import primitive
from lazyad.ops.gradient_free import map_arrays
from lazyad.scipy.cores import as_node, is_compiling, summed_at

_keeps_kernels = ContextVar("keeps_kernels", default=False)


def counting(first: int, shape: Shape) -> Any:
    """Number the elements of an array, in the narrowest integers that SciPy indexes with."""
    stop = first + prod(shape)
    return np.arange(first, stop, dtype=_index_type(stop)).reshape(shape)


def _index_type(largest: int) -> Any:
    return np.int32 if largest < 2**31 else np.int64


def with_data(matrix: Any, data: Any) -> Any:
    """Return a SciPy matrix that shares the indices of another."""
    twin = copy.copy(matrix)
    twin.data = data
    return twin


def coordinates(structure: Any) -> tuple[Any, ...]:
    """Return each entry's row, column, and place in the flat data: None if they are in order."""
    if structure.format == "coo":
        return structure.row, structure.col, None
    if structure.format in ("csr", "csc"):
        counts = np.diff(structure.indptr)
        major = np.repeat(np.arange(len(counts), dtype=structure.indices.dtype), counts)
        pair = major, structure.indices
        return (*(pair if structure.format == "csr" else pair[::-1]), None)
    places = counting(1, structure.data.shape)
    entries = with_data(structure, places * (structure.data != 0)).tocoo()
    is_stored = entries.data != 0
    return entries.row[is_stored], entries.col[is_stored], entries.data[is_stored] - 1


class Pattern:
    """Where the entries of a matrix lie, in one of SciPy's formats. It never changes."""

    def __init__(self, structure: Any) -> None:
        self.structure, self.shape = copy.copy(structure), structure.shape
        dtype, own = _index_type(max(structure.data.size, *self.shape)), vars(self.structure)
        own["data"] = structure.data.copy()
        for name in own.keys() & {"indices", "indptr", "offsets", "coords"}:
            own[name] = map_arrays(lambda index: index.astype(dtype), own[name])
        #: A weak reference to the solver that was last made for this pattern.
        self.last_system: Any = None

    def matrix(self, values: Any, transposed: bool = False) -> Any:
        matrix = with_data(self.structure, values)
        return matrix.T if transposed else matrix

    @cached_property
    def coordinates(self) -> tuple[Any, ...]:
        return coordinates(self.structure)

    @cached_property
    def indices(self) -> tuple[Any, ...]:
        """The coordinates as constants, which a graph can use many times and copies once."""
        return tuple(None if index is None else wrap(leaf(index)) for index in self.coordinates)


class Operand(NamedTuple):
    pattern: Pattern
    values: Any


def _index_arrays(matrix: Any) -> list[Any]:
    if matrix.format == "coo":
        return list(matrix.coords)
    return (
        [matrix.offsets, matrix.data] if matrix.format == "dia" else [matrix.indptr, matrix.indices]
    )


#: By the id of a matrix that is alive: its pattern, and its values if they were constant.
_snapshots: dict[int, tuple[Pattern, Any]] = {}


def snapshot(owner: Any, structure: Any, values: Any) -> Operand:
    """Return a matrix as it is now. While it stays the same, all its uses share one copy."""
    pattern, constant = _snapshots.get(id(owner), (None, None))
    if pattern is None:
        finalize(owner, _snapshots.pop, id(owner), None)
    if pattern is None or not (
        (pattern.shape, type(pattern.structure)) == (structure.shape, type(structure))
        and pattern.structure.data.shape == structure.data.shape
        and all(map(np.array_equal, _index_arrays(pattern.structure), _index_arrays(structure)))
    ):
        pattern = Pattern(structure)
    if isinstance(values, ArrayNode):
        _snapshots[id(owner)] = pattern, None
        return Operand(pattern, as_node(values))
    if constant is None or not same_bits(constant.node.output, values):
        constant = as_node(values)
    _snapshots[id(owner)] = pattern, constant
    return Operand(pattern, constant)


@contextmanager
def scipy_kernels() -> Iterator[None]:
    """Keep products whole, in a graph that NumPy will run even under jit."""
    token = _keeps_kernels.set(True)
    try:
        yield
    finally:
        _keeps_kernels.reset(token)


def _is_written_out(*arrays: Any) -> bool:
    nodes = [array.node for array in arrays if isinstance(array, ArrayNode)]
    is_compiled = bool(nodes) and is_compiling() and not _keeps_kernels.get()
    return is_compiled or any(node.device for node in nodes)


def product(values: Any, x: Any, pattern: Pattern, transposed: bool = False) -> Any:
    """Multiply a matrix, or its transpose, by a vector or by a dense matrix."""
    if not _is_written_out(values, x):
        return call(PRODUCT, values, x, pattern=pattern, transposed=transposed)
    rows, columns, places = pattern.indices
    rows, columns = (columns, rows) if transposed else (rows, columns)
    entries = values if places is None else as_node(values).reshape(-1)[places]
    terms = entries.reshape(-1, *(1,) * (x.ndim - 1)) * as_node(x)[columns]
    return summed_at(pattern.shape[transposed], rows, as_node(terms))


def sampled(u: Any, v: Any, pattern: Pattern, transposed: bool = False) -> Any:
    """Return the entries of `u @ v.T`, or of its transpose, as the values of a pattern."""
    u, v = (v, u) if transposed else (u, v)
    if not _is_written_out(u, v):
        return call(SAMPLED, u, v, pattern=pattern)
    rows, columns, places = pattern.indices
    terms = as_node(u)[rows] * as_node(v)[columns]
    return _as_values(terms if terms.ndim == 1 else np.sum(terms, 1), places, pattern)


def _as_values(entries: Any, places: Any, pattern: Pattern) -> Any:
    data = pattern.structure.data
    return entries if places is None else summed_at(data.size, places, entries).reshape(data.shape)


def sparse_matmul(values: Any, x: Any, *, pattern: Pattern, transposed: bool) -> Any:
    return pattern.matrix(values, transposed) @ x


def sampled_outer(u: Any, v: Any, *, pattern: Pattern) -> Any:
    rows, columns, places = pattern.coordinates
    if u.ndim == 1:
        return _as_values(u[rows] * v[columns], places, pattern)
    entries = np.zeros(len(rows), np.result_type(u, v))
    for left, right in zip(u.T, v.T, strict=True):  # all columns at once would take their memory
        entries += left[rows] * right[columns]
    return _as_values(entries, places, pattern)


def on_columns(operator: Operator) -> Any:
    """Return the batching rule of an op on values and a dense array, whose columns are a batch."""

    def rule(is_batched: Sequence[bool], size: int, values: Any, x: Any, **settings: Any) -> Any:
        if is_batched[0]:
            examples = zip(values, x if is_batched[1] else [x] * size, strict=True)
            return np.stack([call(operator, *example, **settings) for example in examples])
        columns = np.moveaxis(x, 0, -1)
        result = call(operator, values, columns.reshape(len(columns), -1), **settings)
        return np.moveaxis(result.reshape(len(result), *columns.shape[1:]), -1, 0)

    return rule


def _infer_product(values: Node, x: Node, pattern: Pattern, transposed: bool) -> tuple[Shape, Any]:
    probe = type(pattern.structure)((1, 1), dtype=values.dtype) @ stand_in((1,), x.dtype)
    return (pattern.shape[transposed], *x.shape[1:]), probe.dtype


PRODUCT: Operator = primitive(
    sparse_matmul,
    "numpy",
    _infer_product,
    lambda g, y, values, x, pattern, transposed: sampled(g, x, pattern, transposed),
    lambda g, y, values, x, pattern, transposed: product(values, g, pattern, not transposed),
    reads="b a",
)
PRODUCT.batch_rule = on_columns(PRODUCT)
SAMPLED: Operator = primitive(
    sampled_outer,
    "numpy",
    lambda u, v, pattern: (pattern.structure.data.shape, np.result_type(u.dtype, v.dtype)),
    lambda g, y, u, v, pattern: product(g, v, pattern),
    lambda g, y, u, v, pattern: product(g, u, pattern, True),
    reads="b a",
)
