"""Dense solves, and the Cholesky and LU factorisations that serve them."""

from typing import Any

import numpy as np
from scipy import linalg

from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import always, arr, implements, primitive, sample, unsupported
from lazyad.ops.joining import as_array
from lazyad.ops.linalg import (
    TRIANGULAR_SOLVE,
    adjoint,
    as_square,
    eye_like,
    real_dtype,
)
from lazyad.ops.subscripts import subscript
from lazyad.scipy.linalg.operands import operand

_GENERAL, _DEFINITE = arr(3, 3, domain="invertible"), arr(6, 6, domain="definite")


def _turned(a: Any, trans: Any) -> Any:
    return {0: a, "N": a, 1: a.mT, "T": a.mT}[trans] if trans not in (2, "C") else adjoint(a)


@implements(
    linalg.solve_triangular,
    arrays=2,
    samples=[
        sample(_DEFINITE, arr(6)),
        sample(_DEFINITE, arr(6, 2), "T", True),
        sample(_GENERAL, arr(3, 2), lower=True, unit_diagonal=True),
    ],
)
def solve_triangular(
    a: Any,
    b: Any,
    trans: Any = 0,
    lower: bool = False,
    unit_diagonal: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    a, b = as_square(operand(a, check_finite)), operand(b, check_finite)
    a, b = cast(a, np.result_type(a, b)), cast(b, np.result_type(a, b))
    a = _turned(np.where(eye_like(a) == 1, 1, a) if unit_diagonal else a, trans)
    lower = bool(lower) == (trans in (0, "N"))
    x = call(TRIANGULAR_SOLVE, a, b[:, None] if b.ndim == 1 else b, lower=lower)
    return x[..., 0] if b.ndim == 1 else x


@implements(linalg.cholesky, samples=[sample(_DEFINITE), sample(_DEFINITE, lower=True)])
def cholesky(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    return np.linalg.cholesky(operand(a, check_finite), upper=not lower)


_KEEPS_OTHER_TRIANGLE = bool(linalg.cho_factor(np.eye(2) + 1)[0][1, 0])  # until SciPy 1.18


@implements(linalg.cho_factor, samples=[sample(_DEFINITE, True)])
def cho_factor(
    a: Any, lower: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> Any:
    factor = cholesky(a, lower, check_finite=check_finite)
    if _KEEPS_OTHER_TRIANGLE:
        factor = factor + (np.triu(a, 1) if lower else np.tril(a, -1))
    return factor, lower


@implements(linalg.cho_solve, arrays=0, samples=[sample((_DEFINITE, False), arr(6, 2))])
def cho_solve(
    c_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    factor, lower = c_and_lower
    for trans in "NC" if lower else "CN":
        b = solve_triangular(factor, b, trans, lower, check_finite=check_finite)
    return b


@implements(
    linalg.solve,
    arrays=2,
    samples=[
        sample(_GENERAL, arr(3), transposed=True),
        sample(arr(), arr()),
        sample(_DEFINITE, arr(6, 2), assume_a="pos"),
        sample(_GENERAL, arr(3), lower=True, assume_a="sym"),
    ],
)
def solve(
    a: Any,
    b: Any,
    lower: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    assume_a: str | None = None,
    transposed: bool = False,
) -> Any:
    a, b, kind = operand(a, check_finite), operand(b, check_finite), (assume_a or "gen")[:3]
    a, b = np.atleast_2d(a), np.atleast_1d(b)
    if kind == "pos":
        factor = np.linalg.cholesky(a, upper=not lower)
        return cho_solve((np.conjugate(factor) if transposed else factor, lower), b, False, False)
    if kind in ("sym", "her"):
        strict = np.tril(a, -1) if lower else np.triu(a, 1)
        a = a * eye_like(a) + strict + (strict.mT if kind == "sym" else adjoint(strict))
    elif kind in ("upp", "low"):
        return solve_triangular(a, b, int(transposed), kind == "low", check_finite=False)
    elif kind in ("dia", "tri"):
        a = np.triu(np.tril(a, width := int(kind == "tri")), -width)
    elif kind not in ("gen", "ban"):
        raise unsupported(f"scipy.linalg.solve with assume_a={assume_a!r}", "Leave it out.")
    return np.linalg.solve(a.mT if transposed else a, b)


@implements(linalg.inv, samples=[sample(_GENERAL)])
def inv(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.inv(operand(a, check_finite))


@implements(linalg.det, samples=[sample(_GENERAL)])
def det(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.det(cast(operand(a, check_finite), np.result_type(a, np.float64)))


def row_order(pivots: Any) -> Any:
    """Turn LAPACK's list of swaps into the order of the rows."""
    order = np.arange(len(pivots))
    for k, other in enumerate(pivots):
        order[[k, other]] = order[[other, k]]
    return order


def _lu_rule(grads: Any, outputs: Any, a: Any) -> Any:
    g, (factors, pivots) = grads[0], outputs
    lower, upper = np.tril(factors, -1) + eye_like(a), np.triu(factors)
    inner = np.tril(lower.mT @ np.tril(g, -1), -1) + np.triu(np.triu(g) @ upper.mT)
    half = call(TRIANGULAR_SOLVE, lower.mT, inner, lower=False)
    permuted = call(TRIANGULAR_SOLVE, upper, half.mT, lower=False).mT
    return np.take(permuted, np.argsort(call(ROW_ORDER, pivots)), 0)


ROW_ORDER = primitive(
    row_order, "numpy", lambda pivots: (pivots.shape, np.dtype(np.intp)), can_raise=always
)
LU = primitive(
    linalg.lu_factor,
    "numpy",
    lambda a: ([a.shape, a.shape[:1]], [a.dtype, np.dtype(np.intc)]),
    _lu_rule,
    reads="y",
    forward=lambda a: linalg.lu_factor(a, check_finite=False),
)


@implements(linalg.lu_factor, samples=[sample(_GENERAL)])
def lu_factor(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    if a.ndim != 2 or a.shape[0] != a.shape[1]:
        raise unsupported(f"scipy.linalg.lu_factor of shape {a.shape}", "Pass one square matrix.")
    return unpack(call(LU, operand(a, check_finite)))


@implements(
    linalg.lu_solve,
    arrays=0,
    samples=[sample((_DEFINITE, np.array([2, 1, 5, 3, 5, 5])), arr(6), trans) for trans in (0, 1)],
)
def lu_solve(
    lu_and_piv: Any, b: Any, trans: int = 0, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    (factors, pivots), b = lu_and_piv, operand(b, check_finite)
    order = call(ROW_ORDER, as_array(pivots))
    b = b if trans else subscript(b, order)
    for lower in (False, True) if trans else (True, False):
        b = solve_triangular(factors, b, trans, lower, unit_diagonal=lower, check_finite=False)
    return subscript(b, np.argsort(order)) if trans else b


@implements(linalg.lu, samples=[sample(_GENERAL), sample(_GENERAL, True)])
def lu(
    a: Any, permute_l: bool = False, overwrite_a: bool = False, check_finite: bool = True
) -> tuple[Any, ...]:
    factors, pivots = lu_factor(a, check_finite=check_finite)
    lower, upper = np.tril(factors, -1) + eye_like(factors), np.triu(factors)
    rows = np.argsort(call(ROW_ORDER, pivots))
    if permute_l:
        return subscript(lower, rows), upper
    return cast(rows[:, None] == np.arange(len(a)), real_dtype(factors)), lower, upper
