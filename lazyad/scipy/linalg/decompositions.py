"""Spectra, and the factorisations that NumPy has too.

Another LAPACK driver may give a vector another sign, and eigenvalues in another order. Where that
can happen SciPy gives the value, and NumPy's factorisation, matched to it, gives the derivatives.
"""

from typing import Any

import numpy as np
from scipy import linalg

from lazyad.graph.nodes import Node
from lazyad.graph.record import call, unpack
from lazyad.graph.state import no_grad
from lazyad.graph.subgraphs import AS_NUMBER
from lazyad.ops import factorisations
from lazyad.ops import linalg as core
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample, unsupported
from lazyad.ops.factorisations import EIG, EIGH
from lazyad.ops.linalg import adjoint, as_square, real_dtype
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.ops.squares import squared_magnitude
from lazyad.scipy.linalg.operands import no_stacks, operand, operands, routine

_SQUARE, _DEFINITE, _TALL = arr(3, 3), arr(3, 3, domain="definite"), arr(4, 3)


def _infer_eigh(a: Node, *b: Node, subset_by_index: Any = None, **_: Any) -> tuple[Any, Any]:
    count = a.shape[-1] if subset_by_index is None else subset_by_index[1] - subset_by_index[0] + 1
    return [(*a.shape[:-2], count), (*a.shape[:-1], count)], [real_dtype(a), a.dtype]


def whole_eigh(a: Any, *, lower: bool, driver: Any) -> Any:
    return linalg.eigh(a if lower else adjoint(a), lower=lower, driver=driver, check_finite=False)


#: Like NumPy's, this reads the lower triangle.
WHOLE_EIGH = routine(
    whole_eigh,
    _infer_eigh,
    lambda *args, **_: EIGH.rules[0](*args),  # type: ignore[misc]
    tangent_rule=lambda *args, **_: EIGH.tangent_rule(*args),  # type: ignore[misc]
    reads="y",
)


def general_eigh(*matrices: Any, **options: Any) -> Any:
    return linalg.eigh(*matrices, **options, check_finite=False)


EIGH_VALUE = routine(general_eigh, _infer_eigh)


def _matched(value: Any, vectors: Any) -> Any:
    """Give SciPy's vectors the derivatives of others that differ from them by a factor."""
    with no_grad():
        factors = np.sum(np.conjugate(vectors) * value, -2) / np.sum(squared_magnitude(vectors), -2)
    return call(DIFFERENTIATED_AS, value, vectors * factors[..., None, :])


def _reduced(a: Any, b: Any, kind: int) -> tuple[Any, Any]:
    """Return the standard problem that a generalised one amounts to, and the factor of `b`."""
    factor, half = np.linalg.cholesky(b), np.tril(a) * (1 - 0.5 * core.eye_like(a))
    a = half + adjoint(half)
    if kind != 1:
        return adjoint(factor) @ a @ factor, factor
    return core.solve(factor, adjoint(core.solve(factor, a, True)), True), factor


@implements(
    linalg.eigh,
    samples=[sample(_SQUARE), sample(_SQUARE, lower=False), sample(_SQUARE, subset_by_index=(1, 2))]
    + [sample(_SQUARE, _DEFINITE, type=kind, lower=kind != 2) for kind in (1, 2, 3)],
)
def eigh(
    a: Any,
    b: Any = None,
    *,
    lower: bool = True,
    eigvals_only: bool = False,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    type: int = 1,
    check_finite: bool = True,
    subset_by_index: Any = None,
    subset_by_value: Any = None,
    driver: str | None = None,
) -> Any:
    given = list(
        map(as_square, operands(*([a] if b is None else [a, b]), check_finite=check_finite))
    )
    if type not in (1, 2, 3) or (subset_by_index is not None and subset_by_value is not None):
        raise ValueError("eigh takes a type of 1, 2 or 3, and at most one kind of subset")
    read = given if lower else list(map(adjoint, given))
    if b is None and subset_by_index is None and subset_by_value is None and not eigvals_only:
        return unpack(call(WHOLE_EIGH, *read, lower=lower, driver=driver))
    standard, factor = (read[0], None) if b is None else _reduced(read[0], read[1], type)
    values, vectors = np.linalg.eigh(standard)
    n = values.shape[-1]
    options: dict[str, Any] = {"lower": lower, "type": type, "driver": driver}
    first, last = (0, n - 1) if subset_by_index is None else map(int, subset_by_index)
    if not 0 <= first <= last < n:
        raise ValueError(f"the indices of eigenvalues run from 0 to {n - 1}: {subset_by_index}")
    if subset_by_value is not None:
        no_stacks("eigh with subset_by_value", standard)
        first, last = (
            int(np.sum(values <= subset_by_value[0])),
            int(np.sum(values <= subset_by_value[1])) - 1,
        )
    values, vectors = values[..., first : last + 1], vectors[..., first : last + 1]
    if eigvals_only or last < first:
        return values if eigvals_only else (values, vectors)
    if factor is not None:
        vectors = factor @ vectors if type == 3 else core.solve(adjoint(factor), vectors, False)
    if subset_by_index is not None or subset_by_value is not None:
        options["subset_by_index"] = first, last
    return values, _matched(unpack(call(EIGH_VALUE, *given, **options))[1], vectors)


@implements(linalg.eigvalsh, samples=[sample(_SQUARE, _DEFINITE, subset_by_index=(0, 1))])
def eigvalsh(a: Any, b: Any = None, **options: Any) -> Any:
    return eigh(a, b, eigvals_only=True, **options)


def general_eig(*matrices: Any) -> tuple[Any, ...]:
    dtype = np.result_type(matrices[0], 1j)
    return tuple(part.astype(dtype) for part in linalg.eig(*matrices, check_finite=False))


EIG_VALUE = routine(general_eig, lambda a, *b: EIG.infer(a))  # type: ignore[misc]


def _eigenpairs(a: Any, b: Any, check_finite: bool) -> tuple[Any, Any]:
    if b is None:
        return tuple(unpack(call(EIG, as_square(operand(a, check_finite)))))
    a, b = map(as_square, operands(a, b, check_finite=check_finite))
    no_stacks("eig with two matrices", a, b)
    values, vectors = unpack(call(EIG_VALUE, a, b))
    own_values, own_vectors = unpack(call(EIG, np.linalg.solve(b, a)))
    order = np.argmin(np.abs(values[:, None] - own_values), -1)
    # Equal values would be matched with one and the same, and each must have its own.
    is_shared = np.sum(order[:, None] == order, -1) > 1
    own_values = own_values[order] * np.where(is_shared, np.nan, 1).astype(values.dtype)
    return call(DIFFERENTIATED_AS, values, own_values), _matched(vectors, own_vectors[:, order])


@implements(linalg.eigvals, samples=[sample(_SQUARE), sample(_SQUARE, _DEFINITE)])
def eigvals(a: Any, b: Any = None, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return _eigenpairs(a, b, check_finite)[0]


@implements(linalg.eig, samples=[sample(_DEFINITE)])
def eig(
    a: Any,
    b: Any = None,
    left: bool = False,
    right: bool = True,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    if left:
        raise unsupported("scipy.linalg.eig with left=True", "Invert the matrix of right vectors.")
    values, vectors = _eigenpairs(a, b, check_finite)
    if not right:
        return values
    is_real = not (np.iscomplexobj(a) or np.iscomplexobj(b) or np.any(np.imag(values)))
    return values, np.real(vectors).copy() if is_real else vectors


@implements(linalg.svd, samples=[sample(_TALL, False)])
def svd(
    a: Any,
    full_matrices: bool = True,
    compute_uv: bool = True,
    overwrite_a: bool = False,
    check_finite: bool = True,
    lapack_driver: str = "gesdd",
) -> Any:
    if compute_uv and lapack_driver != "gesdd":
        raise unsupported(f"scipy.linalg.svd by {lapack_driver}", "Leave lapack_driver out.")
    found = np.linalg.svd(operand(a, check_finite), full_matrices, compute_uv)  # type: ignore[call-overload]
    return tuple(found) if compute_uv else found


@implements(linalg.svdvals, samples=[sample(_TALL)])
def svdvals(a: Any, overwrite_a: bool = False, check_finite: bool = True) -> Any:
    return np.linalg.svdvals(operand(a, check_finite))


@implements(
    linalg.qr, samples=[sample(_SQUARE), sample(_TALL, mode="economic"), sample(_TALL, mode="r")]
)
def qr(
    a: Any,
    overwrite_a: bool = False,
    lwork: Any = None,
    mode: str = "full",
    *,
    check_finite: bool = True,
) -> Any:
    if mode not in ("full", "economic", "r"):
        raise unsupported(f"scipy.linalg.qr with mode={mode!r}", "Use 'full', 'economic' or 'r'.")
    q, r = np.linalg.qr(a := operand(a, check_finite), "complete" if mode == "full" else "reduced")
    if mode != "r":
        return q, r
    zeros = np.zeros((*a.shape[:-2], a.shape[-2] - r.shape[-2], a.shape[-1]), a.dtype)
    return (np.concatenate([r, zeros], -2),)


@implements(linalg.pinv, samples=[sample(_TALL)])
def pinv(a: Any, *, rtol: Any = None, check_finite: bool = True) -> Any:
    return np.linalg.pinv(operand(a, check_finite), rtol=rtol)


@implements(linalg.pinvh, samples=[sample(_DEFINITE), sample(_DEFINITE, lower=False)])
def pinvh(a: Any, *, rtol: Any = None, lower: bool = True, check_finite: bool = True) -> Any:
    a = operand(a, check_finite)
    half = np.tril(a if lower else adjoint(a)) * (1 - 0.5 * core.eye_like(a))
    return np.linalg.pinv(half + adjoint(half), rtol=rtol)


@implements(
    linalg.lstsq,
    arrays=2,
    samples=[
        sample(_TALL, arr(4)),
        sample(arr(2, 3), arr(2, 2)),
        sample(_TALL, arr(4, 2), lapack_driver="gelss"),
    ],
)
def lstsq(
    a: Any,
    b: Any,
    cond: Any = None,
    overwrite_a: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
    lapack_driver: str | None = None,
) -> tuple[Any, ...]:
    a, b = operands(a, b, check_finite=check_finite)
    x, residues, rank, values = factorisations.lstsq(a, b, -1 if cond is None else cond)
    if lapack_driver == "gelsy":
        return x, np.empty(0, x.dtype), cast(rank, np.intp), None
    residues = (
        np.empty(0, x.dtype) if not len(residues) else residues[0] if b.ndim == 1 else residues
    )
    return x, residues, cast(rank, np.intp), values


@implements(linalg.norm, samples=[sample(arr(4)), sample(_TALL, 1), sample(_TALL, axis=0)])
def norm(
    a: Any, ord: Any = None, axis: Any = None, keepdims: bool = False, check_finite: bool = True
) -> Any:
    found = np.linalg.norm(a := operand(a, check_finite), ord, axis, keepdims)
    # The norms that come from BLAS and LAPACK are Python's floats.
    is_number = type(linalg.norm(np.ones((2,) * a.ndim, a.dtype), ord, axis, keepdims)) is float
    return call(AS_NUMBER, cast(found, np.float64)) if is_number else found
