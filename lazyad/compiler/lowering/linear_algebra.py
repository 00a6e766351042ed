"""Products, solves and determinants as tensors: generated code if small, else BLAS and LAPACK."""

from collections.abc import Callable, Sequence
from functools import partial, reduce
from math import prod
from operator import add, mul
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.buffers import ALIASING_BYTES
from lazyad.compiler.ir.tensors import BOOL, SHORT, Program, Tensor
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol, at, select, where
from lazyad.compiler.lowering.subscripts import lower_read, lower_write
from lazyad.graph.arrays import Shape
from lazyad.graph.internals import fortran_routine
from lazyad.graph.nodes import Node

#: Matrices up to this order are eliminated entry by entry, which vectorises across a stack.
_SMALL_ORDER = 4
#: The same may go for larger ones, in a stack that repays the time to compile them.
_MOST_COLUMNS, _TALL_STACK = 8, 64
#: Or in a long loop, where LAPACK's calls would cost more than its arithmetic.
_ORDER_IN_A_LOOP, _MANY_STEPS = 6, 4096
#: BLAS takes the products whose operands outgrow the cache, and so need its blocking.
_BLAS_BYTES = 1 << 21
_BLAS_SIDE = 64
_WORTH_PACKING = 256
#: On a GPU, larger products go to CuPy if they repay its call.
_LARGEST_ON_GPU = 32
_MOST_FUSED_TERMS, _MOST_TILED_TERMS = 1 << 28, 1 << 29
#: A product with so many elements has tiles for all of a GPU's processors.
_FILLS_A_GPU = 1 << 17
#: Eigenvalues and singular values of larger matrices take so long that NumPy's call adds nothing.
_LARGEST_SPECTRUM = 32
_INT = np.dtype(np.intc)
Rows = list[list[Any]]


class Routine(NamedTuple):
    """A Fortran call, repeated over the leading axes of its arrays, all of which are in C order."""

    name: str
    repeats: int
    #: A constant as bytes; an array as ("read" | "overwritten", argument) or ("new", shape, dtype).
    parameters: tuple[Any, ...]


def _call(program: Program, name: str, batch: Shape, *parameters: Any) -> list[Tensor]:
    """Call a routine, and return the arrays that it has overwritten or filled."""
    order = next(parameter for parameter in parameters if isinstance(parameter, int))
    if order > program.target.largest_factorisation and name != "gemm":
        raise NoLoweringError
    args: list[Tensor] = []
    described, results = [], []
    for parameter in parameters:
        if isinstance(parameter, int | np.generic):
            parameter = np.array(parameter, getattr(parameter, "dtype", _INT)).tobytes()
        elif isinstance(parameter, tuple) and parameter[0] == "new":
            results.append(parameter[1:])
        elif isinstance(parameter, tuple):
            mode, tensor = parameter
            results += [(tensor.shape, tensor.dtype)] if mode == "overwritten" else []
            args.append(program.dense(tensor) if mode == "read" else tensor)
            parameter = mode, len(args) - 1
        described.append(parameter)
    prefix = {"f": "s", "d": "d"}[args[0].dtype.char]
    if program.target.calls_scipy and not fortran_routine(prefix + name):
        raise NoLoweringError
    call = program.shared(
        "library", tuple(args), Routine(prefix + name, prod(batch), tuple(described)), (), BOOL
    )
    return [program.shared("result", (call,), k, *result) for k, result in enumerate(results)]


def _swapped(program: Program, matrices: Tensor) -> Tensor:
    rank = len(matrices.shape)
    return program.transpose(matrices, [*range(rank - 2), rank - 1, rank - 2])


def _is_transposed(tensor: Tensor) -> bool:
    """Tell whether a view's rows, not its columns, run along its base's last axis."""
    return (
        tensor.op == "view"
        and bool(tensor.attr)
        and tensor.attr[-1][-2] == 1
        and not tensor.attr[-1][-1]
    )


def _diagonal_of(program: Program, tensor: Tensor) -> Tensor | None:
    """Return the diagonal of a gradient that is zero elsewhere, as a trace's is."""
    if tensor.op == "view" and _swapped(program, tensor) is tensor.args[0]:
        tensor = tensor.args[0]
    if tensor.op != "update" or not tensor.attr[1] or not tensor.args[0].is_filled_with(0):
        return None
    diagonal = tensor.args[1]
    rows = affine.identity(diagonal.shape)
    is_whole = tensor.shape == diagonal.shape + diagonal.shape[-1:]
    return diagonal if is_whole and tensor.attr[0] == rows + rows[-1:] else None


def _product(program: Program, a: Tensor, b: Tensor) -> Tensor:
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    (m, k), n, rank, dtype = a.shape[-2:], b.shape[-1], len(batch), a.dtype

    def spread(tensor: Tensor, axes: Sequence[int], shape: Shape) -> Tensor:
        leading = len(tensor.shape) - len(axes)
        return program.spread(
            tensor, [*range(rank - leading, rank), *(rank + x for x in axes)], shape
        )

    for side, (matrix, other) in enumerate([(a, b), (b, a)]):
        if (diagonal := _diagonal_of(program, matrix)) is not None:
            shape = (*batch, m, n)
            scales = spread(diagonal, [side], shape)
            return program.map("multiply", dtype, scales, program.broadcast(other, shape))
    if _suits_gemm(program, a, b, batch):
        return _gemm(program, *(program.broadcast(x, batch + x.shape[-2:]) for x in (a, b)))
    if program.target.has_vectors:
        a, b = _packed(program, a, b)
    elif min(m, n, k) > _LARGEST_ON_GPU and prod((*batch, m, n, k)) > _MOST_FUSED_TERMS:
        raise NoLoweringError
    shape = (*batch, m, k, n)
    terms = program.map("multiply", dtype, spread(a, [0, 1], shape), spread(b, [1, 2], shape))
    return program.reduce("add", terms, [rank + 1])


def _suits_gemm(program: Program, a: Tensor, b: Tensor, batch: Shape) -> bool:
    (m, k), n, count = a.shape[-2:], b.shape[-1], prod(batch)
    if a.dtype.kind != "f":
        return False
    if program.target.has_vectors:
        return min(m * k, k * n) * a.dtype.itemsize > _BLAS_BYTES and min(m, n, k) >= _BLAS_SIDE
    if min(m, n, k) <= SHORT or count * m * n < _FILLS_A_GPU:
        return False
    if min(m, n, k) <= _LARGEST_ON_GPU:  # a matrix that a whole stack shares is not worth copying
        return a.shape[:-2] == b.shape[:-2]
    return count * m * n * k <= _MOST_TILED_TERMS


def _packed(program: Program, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """Copy the factors that a CPU would be slow to read as they lie, time and again."""
    (m, k), n = a.shape[-2:], b.shape[-1]
    is_across = _is_transposed(b) and m > 2 and min(n, k) > SHORT and n >= min(m, 16)
    shares_cache_sets = b.op == "input" and not n * b.dtype.itemsize % ALIASING_BYTES
    if is_across or (shares_cache_sets and min(m, k) >= _WORTH_PACKING):
        b = program.copy(b, "packed")
    if _is_transposed(a) and min(n, k) >= _WORTH_PACKING:
        a = program.copy(a, "packed")
    return a, b


def _gemm(program: Program, a: Tensor, b: Tensor) -> Tensor:
    # Fortran sees each array transposed, so it is asked for b.T @ a.T.
    batch, (m, k), n, dtype = a.shape[:-2], a.shape[-2:], b.shape[-1], a.dtype
    flags, operands = [], []
    for matrix in b, a:
        stored = _swapped(program, matrix) if _is_transposed(matrix) else matrix
        flags.append(b"N" if stored is matrix else b"T")
        operands += [("read", stored), stored.shape[-1]]
    result = "new", (*batch, m, n), dtype
    return _call(
        program, "gemm", batch, *flags, n, m, k, dtype.type(1), *operands, dtype.type(0), result, n
    )[0]


def _matmul(program: Program, node: Node, a: Tensor, b: Tensor) -> Tensor:
    if node.dtype == BOOL:
        raise NoLoweringError
    a, b = program.cast(a, node.dtype), program.cast(b, node.dtype)
    a = a if len(a.shape) > 1 else program.reshape(a, (1, *a.shape))
    b = b if len(b.shape) > 1 else program.reshape(b, (*b.shape, 1))
    return program.reshape(_product(program, a, b), node.shape)


def _convolve(program: Program, node: Node, a: Tensor, v: Tensor) -> Tensor:
    if node.dtype == BOOL:
        raise NoLoweringError
    v, a = sorted((program.cast(x, node.dtype) for x in (v, a)), key=lambda x: x.size)
    if node.params["mode"] != "full" or v.size == 1:
        return _sliding_sums(program, a, v)
    edge = v.size - 1
    zeros = program.scalar(0, a.dtype, (a.size + 2 * edge,))
    padded = program.update(zeros, (affine.moving(0, a.shape, edge),), a)
    if a.dtype.kind != "f" or (v.op in ("constant", "scalar") and np.isfinite(v.attr).all()):
        return _sliding_sums(program, padded, v)
    # The padding must take no part, since zero times inf is NaN.
    pieces = [(edge, _sliding_sums(program, a, v))]
    for start, is_given in (0, np.arange(2 * edge) >= edge), (a.size, np.arange(2 * edge) < edge):
        end = program.view(padded, (affine.moving(0, is_given.shape, start),), is_given.shape)
        pieces.append((start, _sliding_sums(program, end, v, program.constant(is_given))))
    placed = [((affine.moving(0, piece.shape, start),), piece) for start, piece in pieces]
    return program.assembled(placed, node.shape, node.dtype)


def _sliding_sums(program: Program, a: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
    """Convolve where `v` overlaps `a` wholly, and leave out the elements that `mask` does."""
    shape = a.size - v.size + 1, v.size
    index = ((v.size - 1, int(shape[0] > 1), -int(shape[1] > 1)),)
    weights = program.spread(v, [1], shape)
    if mask is not None:
        zeros = program.scalar(0, v.dtype, shape)
        weights = program.map("where", v.dtype, program.view(mask, index, shape), weights, zeros)
    terms = program.map("multiply", a.dtype, program.view(a, index, shape), weights)
    return program.reduce("add", terms, [1])


def _is_written_out(program: Program, batch: Shape, n: int) -> bool:
    is_tall = prod(batch) >= _TALL_STACK
    is_hot = program.block.runs >= _MANY_STEPS and n <= _ORDER_IN_A_LOOP
    return n <= (program.target.largest_unrolled_stack if is_tall or is_hot else _SMALL_ORDER)


def _entries(program: Program, matrices: Tensor) -> Rows:
    m, n = matrices.shape[-2:]
    return [[Symbol(program, matrices).entry(i, j) for j in range(n)] for i in range(m)]


def _assembled(program: Program, rows: Rows, shape: Shape) -> Tensor:
    pieces = [
        (at(shape[:-2], (i, j)), program.broadcast(entry.tensor, shape[:-2]))
        for i, row in enumerate(rows)
        for j, entry in enumerate(row)
    ]
    return program.assembled(pieces, shape, rows[0][0].tensor.dtype)


def _eliminated(rows: Rows) -> tuple[Rows, list[Any]]:
    """Make the leading square upper triangular, with pivoting. Also return the row swaps."""
    swaps = []
    for k in range(len(rows)):
        for i in range(k + 1, len(rows)):
            swaps.append(abs(rows[i][k]) > abs(rows[k][k]))
            for j in range(k, len(rows[k])):
                pair = rows[k][j], rows[i][j]
                rows[k][j], rows[i][j] = (
                    where(swaps[-1], *pair[::-1]),
                    where(swaps[-1], *pair),
                )
        inverse = 1 / where(rows[k][k] == 0, 1, rows[k][k])
        for row in rows[k + 1 :]:
            factor = row[k] * inverse
            row[k + 1 :] = [
                x - factor * y for x, y in zip(row[k + 1 :], rows[k][k + 1 :], strict=True)
            ]
    return rows, swaps


def _substituted(program: Program, rows: Rows) -> Rows:
    """Solve for the columns that follow an upper triangular square."""
    n, solution = len(rows), list[list[Any]]()
    for k in reversed(range(n)):
        program.check((rows[k][k] == 0).tensor)
        row, inverse = rows[k][n:], 1 / rows[k][k]
        for factor, known in zip(rows[k][k + 1 : n], solution, strict=True):
            row = [x - factor * y for x, y in zip(row, known, strict=True)]
        solution.insert(0, [x * inverse for x in row])
    return solution


def _triangular_solve(program: Program, node: Node, a: Tensor, b: Tensor) -> Tensor:
    if not (a.size and b.size):
        raise NoLoweringError
    batch, (n, columns), lower = node.shape[:-2], node.shape[-2:], node.params["lower"]
    if _is_written_out(program, batch, n) and columns <= _MOST_COLUMNS:
        way = slice(None, None, -1 if lower else 1)
        rows = [
            left[way] + right for left, right in zip(_entries(program, a), _entries(program, b))
        ]
        return _assembled(program, _substituted(program, rows[way])[way], node.shape)
    # Fortran sees the array transposed, which spares a copy if it was a transposed view anyway.
    is_view = _is_transposed(a)
    stored = program.broadcast(_swapped(program, a) if is_view else a, (*batch, n, n))
    flags = b"L" if lower == is_view else b"U", b"N" if is_view else b"T", b"N"
    right = "overwritten", _swapped(program, program.broadcast(b, node.shape))
    arguments = n, columns, ("read", stored), n, right, n, ("new", batch, _INT)
    solved, status = _call(program, "trtrs", batch, *flags, *arguments)
    program.check((Symbol(program, status) != 0).tensor)
    return _swapped(program, solved)


def _factors(program: Program, a: Tensor) -> list[Tensor]:
    """Return LAPACK's LU factors, pivots and status, which all uses of a matrix share."""
    batch, n = a.shape[:-2], a.shape[-1]
    outputs = ("new", (*batch, n), _INT), ("new", batch, _INT)
    return _call(program, "getrf", batch, n, n, ("overwritten", _swapped(program, a)), n, *outputs)


def _solve(program: Program, node: Node, a: Tensor, b: Tensor) -> Tensor:
    if not (a.size and b.size):
        raise NoLoweringError
    batch, (n, columns) = node.shape[:-2], node.shape[-2:]
    if _is_written_out(program, batch, n) and columns <= _MOST_COLUMNS:
        joined = zip(_entries(program, a), _entries(program, b), strict=True)
        rows, _ = _eliminated([left + right for left, right in joined])
        return _assembled(program, _substituted(program, rows), node.shape)
    transposed = _is_transposed(a)
    factors, pivots, status = _factors(program, _swapped(program, a) if transposed else a)
    program.check((Symbol(program, status) != 0).tensor)
    factors, pivots = (
        program.broadcast(factors, (*batch, n, n)),
        program.broadcast(pivots, (*batch, n)),
    )
    right = "overwritten", _swapped(program, program.broadcast(b, node.shape))
    arguments = ("read", factors), n, ("read", pivots), right, n, ("new", batch, _INT)
    solved = _call(program, "getrs", batch, b"T" if transposed else b"N", n, columns, *arguments)
    return _swapped(program, solved[0])


def _banded_solve(program: Program, node: Node, bands: Tensor, b: Tensor) -> Tensor:
    """Call the routine that SciPy does, for bands that are stored as it has them."""
    (n, columns), upper = b.shape, node.params["upper"]
    lower = bands.shape[0] - 1 - upper
    if not program.target.calls_scipy or n < 2 or not columns or bands.dtype != b.dtype:
        raise NoLoweringError

    def part(*index: Any) -> Tensor:
        return lower_read(program, bands, [], index)

    right = ("overwritten", _swapped(program, b)), n, ("new", (), _INT)
    if node.params["is_definite"]:
        matrix = "overwritten", _swapped(program, part(slice(upper + 1)))
        found = _call(program, "pbsv", (), b"U", n, upper, columns, matrix, upper + 1, *right)
    elif lower == upper == 1:
        diagonals = part(2, slice(-1)), part(1), part(0, slice(1, None))
        found = _call(
            program, "gtsv", (), n, columns, *(("overwritten", d) for d in diagonals), *right
        )
    else:  # pivoting fills in as many more bands as there are below the diagonal
        room = program.scalar(0, b.dtype, (n, 2 * lower + upper + 1))
        index = slice(None), slice(lower, None)
        matrix = (
            "overwritten",
            lower_write(program, room, [], _swapped(program, bands), index, add=False),
        )
        sizes, pivots = (n, lower, upper, columns), ("new", (n,), _INT)
        found = _call(program, "gbsv", (), *sizes, matrix, room.shape[1], pivots, *right)
    program.check((Symbol(program, found[-1]) != 0).tensor)
    return _swapped(program, found[-2])


def _inv(program: Program, node: Node, a: Tensor) -> Tensor:
    return _solve(program, node, a, program.constant(np.eye(a.shape[-1], dtype=a.dtype)))


def _safe_product(factors: list[Any]) -> Any:
    """Multiply in an order that overflows or underflows only if the result does."""
    total, *rest = factors
    while rest:
        for k in range(1, len(rest)):  # bring forward the factor that leads back towards 1
            is_better = (abs(rest[k]) < abs(rest[0])) == (abs(total) > 1)
            rest[0], rest[k] = (
                where(is_better, rest[k], rest[0]),
                where(is_better, rest[0], rest[k]),
            )
        total = total * rest.pop(0)
    return total


def _pivots(program: Program, a: Tensor) -> tuple[Callable[[str, Callable[..., Any]], Any], Any]:
    """Return a way to fold a function of the LU pivots, and the sign of the row permutation."""
    if not a.size:
        raise NoLoweringError
    batch, n, last = a.shape[:-2], a.shape[-1], [len(a.shape) - 2]
    one = Symbol(program, program.scalar(1, a.dtype, batch))
    if _is_written_out(program, batch, n):
        rows, swaps = _eliminated(_entries(program, a))
        sign = reduce(lambda sign, swap: where(swap, -sign, sign), swaps, one)
        folds: dict[str, Any] = {
            "add": partial(reduce, add),
            "multiply": partial(reduce, mul),
            "safely": _safe_product,
        }
        return lambda fold, f: folds[fold]([f(rows[k][k]) for k in range(n)]), sign
    factors, order, _ = _factors(program, a)
    index = affine.identity((*batch, n))
    diagonal = Symbol(program, program.view(factors, index + index[-1:], (*batch, n)))
    kept = Symbol(program, order) == Symbol(
        program, program.constant(np.arange(1, n + 1, dtype=_INT))
    )
    signs = program.cast(where(kept, 1.0, -1.0).tensor, a.dtype)
    sign = Symbol(program, program.reduce("multiply", signs, last))
    return lambda fold, f: Symbol(program, program.reduce(fold, f(diagonal).tensor, last)), sign


def _slogdet(program: Program, node: Node, a: Tensor) -> list[Tensor]:
    fold, sign = _pivots(program, a)
    return [(sign * fold("multiply", np.sign)).tensor, fold("add", lambda x: np.log(abs(x))).tensor]


def _det(program: Program, node: Node, a: Tensor) -> Any:
    fold, sign = _pivots(program, a)
    if a.shape[-1] <= _SMALL_ORDER:
        return (sign * fold("safely", np.positive)).tensor
    # A running product could overflow on its way to a finite result.
    return (sign * fold("multiply", np.sign) * np.exp(fold("add", lambda x: np.log(abs(x))))).tensor


def _cofactor(rows: Rows, i: int, j: int) -> Any:
    minor = [row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]]
    terms = (
        minor[0]
        if len(minor) == 1
        else [x * _cofactor(minor, 0, k) for k, x in enumerate(minor[0])]
    )
    return -reduce(add, terms) if (i + j) % 2 else reduce(add, terms)


def _cofactors(program: Program, node: Node, a: Tensor) -> Tensor:
    n = a.shape[-1]
    if not (a.size and 1 < n <= _SMALL_ORDER):
        raise NoLoweringError
    rows = _entries(program, a)
    return _assembled(
        program, [[_cofactor(rows, i, j) for j in range(n)] for i in range(n)], a.shape
    )


def _cholesky(program: Program, node: Node, a: Tensor) -> Tensor:
    if not a.size:
        raise NoLoweringError
    batch, n = a.shape[:-2], a.shape[-1]
    zero = Symbol(program, program.scalar(0, a.dtype))
    if not _is_written_out(program, batch, n):
        factor, status = _call(
            program, "potrf", batch, b"U", n, ("overwritten", a), n, ("new", batch, _INT)
        )
        program.check((Symbol(program, status) != 0).tensor)
        below = Symbol(program, program.constant(np.tri(n, dtype=bool)))
        return select(program, (below, Symbol(program, factor), zero), a.dtype)
    rows = _entries(program, a)
    for i, row in enumerate(rows):
        for j in range(i + 1):
            rest = reduce(lambda x, k: x - row[k] * rows[j][k], range(j), row[j])
            if i == j:
                program.check((~(rest > 0)).tensor)
            row[j] = np.sqrt(rest) if i == j else rest / rows[j][j]
        row[i + 1 :] = [zero] * (n - i - 1)
    return _assembled(program, rows, a.shape)


def _require_small(program: Program, a: Tensor) -> None:
    if not program.target.calls_scipy or not a.size or max(a.shape[-2:]) > _LARGEST_SPECTRUM:
        raise NoLoweringError


def _eigh(program: Program, node: Node, a: Tensor) -> list[Tensor]:
    _require_small(program, a)
    batch, n = a.shape[:-2], a.shape[-1]
    reals, ints = 1 + 6 * n + 2 * n * n, 3 + 5 * n
    work = ("new", (*batch, reals), a.dtype), reals, ("new", (*batch, ints), _INT), ints
    arguments = n, ("overwritten", _swapped(program, a)), n, ("new", (*batch, n), a.dtype), *work
    vectors, values, *_, status = _call(
        program, "syevd", batch, b"V", b"L", *arguments, ("new", batch, _INT)
    )
    program.check((Symbol(program, status) != 0).tensor)
    return [values, _swapped(program, vectors)]


def _svd(program: Program, node: Node, a: Tensor) -> list[Tensor]:
    _require_small(program, a)
    batch, (m, n), k = a.shape[:-2], a.shape[-2:], min(a.shape[-2:])
    reals = 4 * k * k + 7 * k + max(m, n)

    def new(*shape: int, dtype: Any = a.dtype) -> Any:
        return "new", (*batch, *shape), dtype

    program.check((~np.isfinite(Symbol(program, a))).tensor)
    matrix = m, n, ("overwritten", _swapped(program, a)), m
    work = new(reals), reals, new(8 * k, dtype=_INT), new(dtype=_INT)
    _, s, u, vh, *_, status = _call(
        program, "gesdd", batch, b"S", *matrix, new(k), new(k, m), m, new(n, k), k, *work
    )
    program.check((Symbol(program, status) != 0).tensor)
    return [_swapped(program, u), s, _swapped(program, vh)]


LOWERINGS: dict[str, Callable[..., Any]] = {
    "matmul": _matmul,
    "convolve": _convolve,
    "solve": _solve,
    "triangular_solve": _triangular_solve,
    "banded_solve": _banded_solve,
    "inv": _inv,
    "slogdet": _slogdet,
    "det": _det,
    "cofactors": _cofactors,
    "cholesky": _cholesky,
    "eigh": _eigh,
    "svd": _svd,
}
