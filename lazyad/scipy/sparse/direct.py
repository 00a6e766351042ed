"""Sparse direct solves. Every derivative of a solve is a solve with the same factorisation.

A graph holds only arrays, so the factors live in a setting of the node, beside a copy of the
values that they belong to. They are reused exactly when the values are the same, bit for bit,
which is right in a replay, in a compiled plan and in a loop alike.
"""

import warnings
from collections.abc import Callable
from typing import Any
from weakref import ref

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from lazyad.dispatch.replacements import replaces
from lazyad.errors import SolverError, located, user_location
from lazyad.graph.arrays import same_bits
from lazyad.graph.cache import cached_output
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, read
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import primitive, unsupported
from lazyad.ops.gradient_free import carries_gradient
from lazyad.scipy.cores import operand, varies
from lazyad.scipy.sparse.assembly import from_dense, on_sparse_nodes
from lazyad.scipy.sparse.dense import as_plain_shape
from lazyad.scipy.sparse.matrices import Matrix, matrix_of
from lazyad.scipy.sparse.products import Pattern, on_columns, product, sampled
from lazyad.scipy.sparse.storage import Zeros

Function = Callable[..., Any]


class System:
    """Factorises the matrices of one pattern, and remembers the latest."""

    def __init__(
        self, pattern: Pattern, factorise: Function, options: Any, drops_zeros: bool
    ) -> None:
        self.pattern, self.settings = pattern, (factorise, options, drops_zeros)
        self.location = user_location()
        # A matrix that is stored by rows is its own transpose stored by columns.
        self.is_flipped = pattern.structure.format == "csr"
        self._latest: tuple[Any, Any] | None = None
        #: A weak reference to the node of the values that it was made for.
        self.made_for: Any = None

    def factors(self, values: Any) -> Any:
        latest = self._latest
        if latest is None or not same_bits(latest[0], values):
            self._latest = latest = None  # frees the old factors first
            factorise, options, drops_zeros = self.settings
            values = np.array(values)
            matrix = self.pattern.matrix(values, self.is_flipped).tocsc()
            if not matrix.has_canonical_format or (drops_zeros and not values.all()):
                matrix = matrix.copy()
                if drops_zeros:
                    matrix.eliminate_zeros()
            self._latest = latest = values, factorise(matrix, **options)
        return latest[1]

    def solve(self, values: Any, b: Any, transposed: bool) -> Any:
        return self.factors(values).solve(b, "NT"[transposed != self.is_flipped])


class _Factorised:
    """The system of a constant matrix that SciPy has already factorised."""

    def __init__(self, factors: Any) -> None:
        self.factors = factors

    def solve(self, values: Any, b: Any, transposed: bool) -> Any:
        return self.factors.solve(b, "NT"[transposed])


def system_of(
    matrix: Matrix, factorise: Function = linalg.splu, **options: Any
) -> tuple[System, Any]:
    """Return a solver and the values to give it. Solves with an unchanged matrix share one."""
    pattern, values = matrix.operand()
    settings = factorise, options, matrix.zeros is Zeros.DROPPED
    system = pattern.last_system and pattern.last_system()
    if system is None or system.settings != settings or system.made_for() is not values.node:
        system = System(pattern, *settings)
        system.made_for, pattern.last_system = ref(values.node), ref(system)
    return system, values


def sparse_solve(values: Any, b: Any, *, system: Any, transposed: bool, if_singular: str) -> Any:
    try:
        return system.solve(values, b, transposed)
    except RuntimeError as error:
        if if_singular == "raise" or "singular" not in str(error):
            raise
    if if_singular == "refuse":
        cause = "this solve has no gradient, since its matrix is singular"
        raise SolverError(located(cause, "Check the boundary conditions.", system.location))
    warnings.warn("Matrix is exactly singular", linalg.MatrixRankWarning, stacklevel=2)
    return np.full(b.shape, np.nan, b.dtype)


def _require_exact(system: System) -> None:
    if system.settings[0] is linalg.spilu:
        raise unsupported("the derivative of spilu in its matrix", "Use it as a preconditioner.")


def _solve_rule(wanted: Any, g: Any, x: Any, values: Any, b: Any, **settings: Any) -> Any:
    system, transposed = settings["system"], settings["transposed"]
    if wanted[0]:
        _require_exact(system)
    adjoint = call(SOLVE, values, g, system=system, transposed=not transposed, if_singular="refuse")
    return sampled(-adjoint, x, system.pattern, transposed) if wanted[0] else None, adjoint


def _solve_tangent(tangents: Any, x: Any, values: Any, b: Any, **settings: Any) -> Any:
    (of_values, residual), system, transposed = tangents, settings["system"], settings["transposed"]
    if of_values is not None:
        _require_exact(system)
        change = product(of_values, x, system.pattern, transposed)
        residual = -change if residual is None else residual - change
    return call(SOLVE, values, residual, system=system, transposed=transposed, if_singular="refuse")


SOLVE: Operator = primitive(
    sparse_solve,
    "numpy",
    lambda values, b, **_: (b.shape, b.dtype),
    region_rule=_solve_rule,
    tangent_rule=_solve_tangent,
    can_raise=lambda *_, if_singular, **__: if_singular == "raise",
)
SOLVE.batch_rule = on_columns(SOLVE)


def solve(matrix: Matrix, b: Any, if_singular: str = "raise", **options: Any) -> Any:
    """Solve a square system, of any format, for a vector or a dense matrix."""
    if matrix.shape[0] != matrix.shape[1]:
        raise ValueError(f"matrix must be square (has shape {matrix.shape})")
    if b.ndim not in (1, 2) or len(b) != matrix.shape[0]:
        raise ValueError(f"matrix - rhs dimension mismatch ({matrix.shape} - {b.shape})")
    dtype = np.result_type(matrix.dtype, b.dtype, np.float32)
    system, values = system_of(matrix.astype(dtype, copy=False), **options)
    b = cast(b, dtype)
    return call(SOLVE, values, b, system=system, transposed=False, if_singular=if_singular)


def as_sparse(A: Any) -> Matrix:
    return matrix_of(A) if sparse.issparse(A) else from_dense(A)


def _compressed(A: Any, formats: tuple[str, ...], complaint: str) -> Matrix:
    matrix = as_sparse(A)
    if matrix.format not in formats:
        warnings.warn(complaint, sparse.SparseEfficiencyWarning, stacklevel=4)
        return matrix.asformat("csc")
    return matrix.canonical() if varies(matrix.values) else matrix


@on_sparse_nodes(linalg.spsolve)
def spsolve(
    original: Function, A: Any, b: Any, permc_spec: Any = None, use_umfpack: bool = True
) -> Any:
    """`use_umfpack` only permits another library, so SuperLU is always used."""
    matrix = _compressed(A, ("csc", "csr"), "spsolve requires A be CSC or CSR matrix format")
    dense = matrix_of(b).toarray() if sparse.issparse(b) else operand(as_plain_shape(b))
    is_vector = dense.shape[1:] in ((), (1,))
    x = solve(matrix, dense.reshape(-1) if is_vector else dense, "warn", permc_spec=permc_spec)
    if sparse.issparse(b) and not is_vector:
        return from_dense(x, type(matrix.structure)).asformat(matrix.format)
    return x


@on_sparse_nodes(linalg.inv)
def inv(original: Function, A: Any) -> Any:
    if not sparse.issparse(A):
        raise TypeError("Input must be a sparse matrix")
    return spsolve(original, A, sparse.eye_array(A.shape[0], dtype=A.dtype, format="csc"))


@on_sparse_nodes(linalg.spsolve_triangular)
def spsolve_triangular(
    original: Function,
    A: Any,
    b: Any,
    lower: bool = True,
    overwrite_A: bool = False,
    overwrite_b: bool = False,
    unit_diagonal: bool = False,
) -> Any:
    matrix = _compressed(A, ("csc", "csr"), "CSC or CSR matrix format is required.")
    rows, columns, values = matrix.entries()
    if np.any(values[rows < columns if lower else rows > columns] != 0):
        raise unsupported(
            "spsolve_triangular of a matrix that is not triangular", "Use tril or triu."
        )
    half = sparse.tril if lower else sparse.triu
    offset = bool(unit_diagonal) * (-1 if lower else 1)
    matrix = matrix.asformat("coo").rearranged(lambda numbers: half(numbers, offset))
    if unit_diagonal:
        matrix = matrix + sparse.eye_array(*matrix.shape, dtype=matrix.dtype)
    elif np.any(matrix.diagonal() == 0):
        raise np.linalg.LinAlgError("A is singular: zero entry on diagonal.")
    return solve(matrix, operand(b), permc_spec="NATURAL", diag_pivot_thresh=0.0)


def _solved(system: Any, values: Any, size: int, rhs: Any, trans: str) -> Any:
    rhs = operand(as_plain_shape(rhs))
    if trans not in ("N", "T", "H"):
        raise ValueError("trans must be N, T, or H")
    if rhs.ndim not in (1, 2) or len(rhs) != size:
        raise ValueError("b is of incompatible size")
    if not np.can_cast(rhs.dtype, values.dtype):
        raise TypeError(f"Cannot cast array data from {rhs.dtype!r} to {values.dtype!r}")
    turn: Any = np.conjugate if trans == "H" else lambda x: x
    b = turn(cast(rhs, values.dtype))
    return turn(call(SOLVE, values, b, system=system, transposed=trans != "N", if_singular="raise"))


class Factors:
    """SuperLU, for a matrix of nodes."""

    __class__ = linalg.SuperLU

    def __init__(self, matrix: Matrix, factorise: Function, options: Any) -> None:
        if matrix.shape[0] != matrix.shape[1]:
            raise ValueError("can only factor square matrices")
        self.shape = matrix.shape
        self._system, self._values = system_of(matrix.asfptype(), factorise, **options)
        if self._values.node.computed:  # so that a singular matrix raises where SciPy's does
            try:
                self._system.factors(cached_output(self._values.node))
            except RuntimeError:
                read(self._values)
                raise

    def solve(self, rhs: Any, trans: str = "N") -> Any:
        return _solved(self._system, self._values, self.shape[0], rhs, trans)

    def __getattr__(self, name: str) -> Any:
        if name not in ("L", "U", "nnz", "perm_r", "perm_c"):
            raise AttributeError(f"'SuperLU' object has no attribute {name!r}")
        if name in ("L", "U") and carries_gradient(self._values):
            raise unsupported(f"the factor {name} of a sparse matrix", "Use solve().")
        return getattr(self._system.factors(read(self._values)), name)


@on_sparse_nodes(linalg.splu, linalg.spilu)
def splu(original: Function, A: Any, *args: Any, **options: Any) -> Any:
    options |= zip(original.__code__.co_varnames[1:], args)
    matrix = _compressed(A, ("csc",), f"{original.__name__} converted its input to CSC format")
    return Factors(matrix, original, options)


@on_sparse_nodes(linalg.factorized)
def factorized(original: Function, A: Any) -> Any:
    return splu(linalg.splu, A).solve


@replaces(linalg.SuperLU.solve)
def solve_with_factors(factors: Any, rhs: Any, trans: str = "N") -> Any:
    if not varies(as_plain_shape(rhs)):
        return factors.solve(rhs, trans)
    no_values = factors.solve(np.zeros((factors.shape[0], 0), np.float32))  # of the factors' dtype
    return _solved(_Factorised(factors), no_values, factors.shape[0], rhs, trans)
