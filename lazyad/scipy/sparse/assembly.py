"""SciPy's constructors of sparse matrices, and the methods of its own matrices, given a node."""

from collections.abc import Callable
from functools import partial
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from lazyad.dispatch.replacements import replaces
from lazyad.ops.arithmetic import cast
from lazyad.scipy.cores import operand
from lazyad.scipy.sparse.dense import as_plain_shape
from lazyad.scipy.sparse.holders import (
    METHODS,
    MUTATORS,
    exported,
    invoke,
    involves_node,
    note_change,
)
from lazyad.scipy.sparse.matrices import Matrix, constants, matrix_of
from lazyad.scipy.sparse.products import with_data
from lazyad.scipy.sparse.storage import Pool, Zeros, ones_like

Function = Callable[..., Any]
_CLASSES = {
    getattr(sparse, f"{format}_{kind}"): format
    for format in ("coo", "csr", "csc", "bsr", "dia", "lil", "dok")
    for kind in ("array", "matrix")
}


def on_sparse_nodes(*originals: Any) -> Callable[[Function], Function]:
    """Let a rule take the calls that involve a node. It is given the original first."""

    def declare(rule: Function) -> Function:
        for original in originals:
            replaces(original)(partial(_either, original, rule))
        return rule

    return declare


def _either(original: Function, rule: Function, /, *args: Any, **kwargs: Any) -> Any:
    if involves_node(args) or involves_node(list(kwargs.values())):
        return exported(rule(original, *args, **kwargs))
    return original(*args, **kwargs)


def from_dense(dense: Any, kind: Any = sparse.coo_array) -> Matrix:
    """Every entry of a dense node is stored, since any may have a derivative."""
    dense, is_array = operand(as_plain_shape(dense)), issubclass(kind, sparse.sparray)
    pool = Pool(dense.dtype)
    numbers = (sparse.coo_array if is_array else sparse.coo_matrix)(pool.add_nonzero(dense))
    return Matrix.gathered(numbers, pool, Zeros.DROPPED)


def _from_arrays(
    kind: Any, data: Any, indices: Any, shape: Any, copy: bool, **options: Any
) -> Matrix:
    if _CLASSES[kind] != "dia" and len(indices) == 1:  # coordinates, which all formats read as coo
        kind, options = (
            sparse.coo_array if issubclass(kind, sparse.sparray) else sparse.coo_matrix,
            {},
        )
    structure = kind((np.ones(data.shape, bool), *indices), shape=shape, copy=copy, **options)
    if structure.data.shape != data.shape:  # SciPy has added an axis, or cut off spare room
        data = data.reshape(-1)[: structure.data.size].reshape(structure.data.shape)
    return Matrix(structure, np.copy(data) if copy else data)


@on_sparse_nodes(*_CLASSES)
def construct(
    kind: Any, arg1: Any, shape: Any = None, dtype: Any = None, copy: bool = False, **options: Any
) -> Any:
    shape, options = constants((shape, options))
    if sparse.issparse(arg1):
        matrix = matrix_of(arg1)
    elif not isinstance(arg1, tuple):
        matrix = from_dense(arg1, kind)
    elif not np.iterable(arg1[0]):
        return kind(constants(arg1), shape=shape, dtype=dtype, copy=copy, **options)
    else:
        data = operand(arg1[0])
        data = data if dtype is None else cast(data, dtype)
        matrix, copy = _from_arrays(kind, data, constants(arg1[1:]), shape, copy, **options), False
        if type(matrix.structure) is kind:
            return matrix
    merged = matrix.convertible(_CLASSES[kind])
    result = merged.rearranged(lambda numbers: kind(numbers, shape=shape, copy=copy, **options))
    return result if dtype is None else result.astype(dtype, copy=False)


def _from_diagonals(build: Function, diagonals: Any, is_one: bool, dtype: Any) -> Any:
    parts = [operand(diagonals)] if is_one else [operand(part) for part in diagonals]
    pool = Pool(dtype or np.result_type(*(part.dtype for part in parts)))
    numbers = [pool.add_nonzero(part).astype(float) for part in parts]
    built = build(numbers[0] if is_one else numbers)
    zeros = {"dia": Zeros.STORED, "bsr": Zeros.SOME_DROPPED}.get(built.format, Zeros.DROPPED)
    return Matrix.gathered(built, pool, zeros)


@on_sparse_nodes(sparse.diags, sparse.diags_array)
def diags(
    original: Function,
    diagonals: Any,
    offsets: Any = 0,
    shape: Any = None,
    format: str | None = None,
    dtype: Any = ...,
) -> Any:
    offsets, shape = constants((offsets, shape))
    build = partial(original, offsets=offsets, shape=shape, format=format)
    matrix = _from_diagonals(
        build, diagonals, np.ndim(offsets) == 0, None if dtype is ... else dtype
    )
    return matrix.astype(float) if dtype is ... and matrix.dtype.kind not in "fc" else matrix


@on_sparse_nodes(sparse.spdiags)
def spdiags(original: Function, data: Any, *args: Any, **kwargs: Any) -> Any:
    args, kwargs = constants((args, kwargs))
    return _from_diagonals(lambda numbers: original(numbers, *args, **kwargs), data, True, None)


def _as_matrix(block: Any) -> Matrix:
    return matrix_of(block) if sparse.issparse(block) else from_dense(block, sparse.coo_matrix)


def _each_block(change: Function, blocks: Any, depth: int) -> Any:
    if depth:
        return [_each_block(change, block, depth - 1) for block in blocks]
    return None if blocks is None else change(blocks)


def _joined(original: Function, blocks: Any, depth: int, format: Any, dtype: Any) -> Any:
    parts: list[Matrix] = []

    def collect(block: Any) -> Matrix:
        if original is sparse.block_diag and not (sparse.issparse(block) or type(block) is list):
            # SciPy stores the zeros of these.
            dense = np.atleast_2d(operand(as_plain_shape(block)))
            parts.append(Matrix(sparse.coo_matrix(np.ones(dense.shape, bool)), dense.reshape(-1)))
        else:
            parts.append(_as_matrix(block).convertible(format))
            if _as_matrix(block).format != parts[-1].format:
                parts[-1] = parts[-1].asformat("coo")
        return parts[-1]

    matrices = _each_block(collect, blocks, depth)
    pool = Pool(dtype or np.result_type(*(part.dtype for part in parts)))
    numbers = original(
        _each_block(lambda part: part.numbered(pool), matrices, depth), format=format
    )
    kinds = {Zeros.DROPPED if part.format == "dia" else part.zeros for part in parts}
    return Matrix.gathered(numbers, pool, kinds.pop() if len(kinds) == 1 else Zeros.SOME_DROPPED)


@on_sparse_nodes(sparse.hstack, sparse.vstack)
def stack(original: Function, blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    return _joined(original, blocks, 1, format, dtype)


@on_sparse_nodes(sparse.bmat, sparse.block_array)
def block_array(original: Function, blocks: Any, format: Any = None, dtype: Any = None) -> Any:
    return _joined(original, blocks, 2, format, dtype)


@on_sparse_nodes(sparse.block_diag)
def block_diag(original: Function, mats: Any, format: Any = None, dtype: Any = None) -> Any:
    return _joined(original, mats, 1, format, dtype)


@on_sparse_nodes(sparse.tril, sparse.triu)
def triangle(original: Function, A: Any, k: int = 0, format: Any = None) -> Any:
    entries = _as_matrix(A).asformat("coo")
    return entries.rearranged(lambda numbers: original(numbers, k)).asformat(format)


@on_sparse_nodes(sparse.kron)
def kron(original: Function, A: Any, B: Any, format: Any = None) -> Any:
    a, b = (_as_matrix(factor).asformat("coo") for factor in (A, B))
    a, b = (_without_constant_zeros(factor) for factor in (a, b))
    if format in (None, "bsr") and 2 * b.structure.nnz >= prod(b.shape):  # SciPy makes blocks
        a, b = a.without_duplicates(), b.without_duplicates()
    left, right = Pool(a.dtype), Pool(b.dtype)
    first, second = a.numbered(left), b.numbered(right)
    inner = format if format in (None, "bsr") else "coo"
    of_a, of_b = (
        original(first, ones_like(second), inner),
        original(ones_like(first), second, inner),
    )
    values = left.take(of_a.data) * right.take(of_b.data)
    zeros = Zeros.STORED if a.zeros is b.zeros is Zeros.STORED else Zeros.SOME_DROPPED
    structure = with_data(of_a, np.ones(values.shape, bool))
    return Matrix(structure, values, zeros).asformat(format)


def _without_constant_zeros(matrix: Matrix) -> Matrix:
    return matrix if involves_node(matrix.values) else Matrix.of_scipy(matrix.as_scipy())


def _method(original: Function, name: str, holder: Any, /, *args: Any, **kwargs: Any) -> Any:
    if involves_node((holder, *args, *kwargs.values())):
        return invoke(holder, name, args, kwargs)
    if name in MUTATORS:
        note_change()
    return original(holder, *args, **kwargs)


def _getter(original: Function, name: str, holder: Any) -> Any:
    return exported(getattr(matrix_of(holder), name)) if involves_node(holder) else original(holder)


for _owner in {base for kind in _CLASSES for base in kind.__mro__} - {object, dict}:
    for _name in METHODS & vars(_owner).keys():
        _member = vars(_owner)[_name]
        if isinstance(_member, property):
            replaces(_member.fget)(partial(_getter, _member.fget, _name))  # type: ignore[arg-type]
        elif callable(_member):
            replaces(_member)(partial(_method, _member, _name))
