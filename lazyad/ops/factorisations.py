"""np.linalg's factorisations, and what is written on the SVD.

Where a vector's phase or sign is arbitrary, the rules hold for results that do not depend on it.
"""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from lazyad.graph.arrays import conjugated
from lazyad.graph.nodes import Node
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import always, arr, implements, like_first, primitive, sample
from lazyad.ops.linalg import (
    TRIANGULAR_SOLVE,
    adjoint,
    as_finite,
    as_floating,
    as_square,
    eye_like,
    real_dtype,
)
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.ops.spectra import Gaps, differences, unless_blurred, unless_defective
from lazyad.ops.squares import squared_magnitude

_POSITIVE = [sample(arr(*shape, domain="definite")) for shape in [(3, 3), (9, 2, 2), (2, 7, 7)]]
_OBLONG = [sample(arr(*shape)) for shape in [(3, 3), (2, 4, 2), (2, 4)]]
RESULTS: dict[str, Any] = {
    name: type(getattr(np.linalg, name)([[1.0]])) for name in ("eigh", "eig", "svd", "qr")
}


def _as_matrices(a: Any) -> Any:
    if a.ndim < 2:
        raise LinAlgError(
            f"{a.ndim}-dimensional array given. Array must be at least two-dimensional"
        )
    return as_floating(a)


def _diagonal(a: Any) -> Any:
    return np.diagonal(a, 0, -2, -1)


def _onto_lower_triangle(grad: Any) -> Any:
    """Turn the gradient for a Hermitian matrix into that for the triangle which is read."""
    return np.tril(grad + adjoint(grad)) * (1 - 0.5 * eye_like(grad))


def _cholesky_rule(g: Any, factor: Any, a: Any) -> Any:
    inner = np.tril(factor.mT @ g) * (1 - 0.5 * eye_like(a))
    half = call(TRIANGULAR_SOLVE, factor.mT, inner, lower=False)
    return _onto_lower_triangle(call(TRIANGULAR_SOLVE, adjoint(factor), half.mT, lower=False).mT)


CHOLESKY = primitive(
    np.linalg.cholesky, "cholesky", like_first, _cholesky_rule, reads="y", can_raise=always
)


@implements(np.linalg.cholesky, samples=[*_POSITIVE, sample(*_POSITIVE[0].args, upper=True)])
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = as_square(a)
    return call(CHOLESKY, a.mT).mT if upper else call(CHOLESKY, a)


def _eigh_rule(grads: Any, outputs: Any, a: Any) -> Any:
    (of_values, of_vectors), (values, vectors) = grads, outputs
    inner = 0 if of_values is None else of_values[..., None] * eye_like(a)
    if of_vectors is not None:
        gaps = Gaps(values)
        (of_vectors,) = gaps.admit(of_values, [of_vectors], vectors)
        inner = inner + gaps.divided(vectors.mT @ of_vectors, differences(values))
    return _onto_lower_triangle(conjugated(vectors) @ inner @ vectors.mT)


def _eigh_tangent(tangents: Any, outputs: Any, a: Any) -> tuple[Any, Any]:
    (values, vectors), half = outputs, np.tril(tangents[0]) * (1 - 0.5 * eye_like(a))
    turned, gaps = adjoint(vectors) @ (half + adjoint(half)) @ vectors, Gaps(values)
    of_vectors = gaps.known(vectors @ gaps.divided(turned, differences(values)))
    return np.real(_diagonal(turned)), of_vectors


EIGH = primitive(
    np.linalg.eigh,
    "eigh",
    lambda a: ([a.shape[:-1], a.shape], [real_dtype(a), a.dtype]),
    _eigh_rule,
    tangent_rule=_eigh_tangent,
    reads="y",
    can_raise=always,
    forward=lambda a: tuple(np.linalg.eigh(a)),
)


@implements(np.linalg.eigh, samples=_POSITIVE[:2])
def eigh(a: Any, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = as_square(a)
    return RESULTS["eigh"](*unpack(call(EIGH, a if UPLO.upper() == "L" else adjoint(a))))


@implements(np.linalg.eigvalsh, samples=[sample(*_POSITIVE[0].args, "U")])
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO)[0]


def _complex_eig(a: Any) -> tuple[Any, ...]:
    return tuple(part.astype(np.result_type(a, 1j)) for part in np.linalg.eig(a))


def _eig_rule(grads: Any, outputs: Any, a: Any) -> Any:
    (of_values, of_vectors), (values, vectors) = grads, outputs
    inner = 0 if of_values is None else of_values[..., None] * eye_like(a)
    if of_vectors is not None:
        gaps = Gaps(values)
        turned = vectors.mT @ gaps.admit(of_values, [of_vectors], vectors)[0]
        # Each vector keeps its length of 1.
        lengthening = np.real(_diagonal(turned))[..., None, :]
        turned = turned - vectors.mT @ np.conjugate(vectors) * lengthening
        inner = inner + gaps.divided(turned, differences(values))
    inverse = np.linalg.inv(vectors)
    return unless_defective(inverse.mT @ inner @ vectors.mT, inner, a, values, vectors, inverse)


def _eig_tangent(tangents: Any, outputs: Any, a: Any) -> tuple[Any, Any]:
    values, vectors = outputs
    inverse, gaps = np.linalg.inv(vectors), Gaps(values)
    turned = inverse @ tangents[0] @ vectors
    moved = vectors @ gaps.divided(turned, differences(values))
    moved = moved - vectors * np.real(np.sum(np.conjugate(vectors) * moved, -2, keepdims=True))
    of_values = unless_blurred(_diagonal(turned), a, values, vectors, inverse)
    return of_values, gaps.known(moved) * gaps.unless(np.isnan(of_values))[..., None, :]


EIG = primitive(
    np.linalg.eig,
    "stacked",
    lambda a: ([a.shape[:-1], a.shape], [np.result_type(a.dtype, 1j)] * 2),
    _eig_rule,
    tangent_rule=_eig_tangent,
    reads="ya",
    can_raise=always,
    forward=_complex_eig,
)


@implements(np.linalg.eig, samples=_POSITIVE[:1])
def eig(a: Any) -> Any:
    parts = unpack(call(EIG, as_square(a)))
    is_real = a.dtype.kind != "c" and np.linalg.eigvals([[1.0]]).dtype.kind != "c"
    if is_real and not np.any(np.imag(parts[0])):  # NumPy's dtype depends on the values
        parts = [np.real(part).copy() for part in parts]
    return RESULTS["eig"](*parts)


implements(np.linalg.eigvals, samples=_OBLONG[:1])(lambda a: eig(a)[0])


@implements(np.roots, samples=[sample(arr(4, domain="positive"))])
def roots(p: Any) -> Any:
    if (p := np.atleast_1d(p)).ndim != 1:
        raise ValueError("Input must be a rank-1 array.")
    if not np.any(p):
        return np.array([])
    p, first, zeros = as_floating(p), int(np.argmax(p != 0)), int(np.argmax(p[::-1] != 0))
    found = _companion_roots(p[first : len(p) - zeros])
    if zeros:  # NumPy strips these coefficients, but the roots depend on them
        found, moving = (
            np.hstack([found, np.zeros(zeros, found.dtype)]),
            _companion_roots(p[first:]),
        )
        nearest = np.argmin(np.abs(found[:, None] - moving), -1)
        found = call(DIFFERENTIATED_AS, found, moving[nearest])
    # A leading zero has no derivative: any change of it brings in another root.
    return call(DIFFERENTIATED_AS, found, found + np.nan * np.sum(p[:first])) if first else found


def _companion_roots(p: Any) -> Any:
    if len(p) == 1:
        return np.array([])
    return np.linalg.eigvals(
        np.vstack([-p[1:] / p[0], np.eye(len(p) - 2, len(p) - 1, dtype=p.dtype)])
    )


def _reduced_svd(a: Any) -> tuple[Any, ...]:
    if np.isfinite(a).all():
        return tuple(np.linalg.svd(a, False))
    # LAPACK would never return with the vectors of such a matrix. Its values are NaN, or an error.
    is_finite = np.isfinite(a).all((-2, -1), keepdims=True)
    u, _, vh = np.linalg.svd(np.where(is_finite, a, 0), False)
    return np.where(is_finite, u, np.nan), np.linalg.svdvals(a), np.where(is_finite, vh, np.nan)


def _gaps_of_squares(s: Any) -> Any:
    return differences(s) * (s[..., None, :] + s[..., None])


def _svd_rule(grads: Any, outputs: Any, a: Any) -> Any:
    (of_u, of_s, of_vh), (u, s, vh) = grads, outputs
    u, vh, rows, columns = conjugated(u), conjugated(vh), s[..., None], s[..., None, :]
    inner = 0 if of_s is None else of_s[..., None] * eye_like(s)
    if of_u is None and of_vh is None:
        return u @ inner @ vh
    is_tall, is_wide = a.shape[-2] > a.shape[-1], a.shape[-2] < a.shape[-1]
    has_phase = a.dtype.kind == "c"
    divides = (of_u is not None and (is_tall or has_phase)) or (of_vh is not None and is_wide)
    gaps, outer = Gaps(s, from_zero=divides), 0
    of_u, of_v = gaps.admit(of_s, [of_u, None if of_vh is None else of_vh.mT], u)
    divisors = np.where(columns == 0, 1, columns)  # only an idle vector gets here with 0
    if of_u is not None:
        turned = adjoint(u) @ of_u
        inner = inner + gaps.divided(turned - adjoint(turned), _gaps_of_squares(s)) * columns
        if has_phase:
            inner = inner + np.imag(turned) * eye_like(s) / divisors * 1j
        if is_tall:
            outer = ((of_u - u @ turned) / divisors) @ vh
    if of_v is not None:
        turned = vh @ conjugated(of_v)
        inner = inner + rows * gaps.divided(turned - adjoint(turned), _gaps_of_squares(s))
        if is_wide:
            outer = u @ ((of_v.mT - adjoint(turned) @ vh) / divisors.mT)
    return u @ inner @ vh + outer


def _svd_tangent(tangents: Any, outputs: Any, a: Any) -> tuple[Any, Any, Any]:
    (change,), (u, s, vh) = tangents, outputs
    v, columns = adjoint(vh), s[..., None, :]
    turned, divisors = adjoint(u) @ change @ v, np.where(columns == 0, 1, columns)

    def of_side(own: Any, other: Any, change: Any, turned: Any, has_phase: bool) -> Any:
        is_long = own.shape[-2] > own.shape[-1]
        gaps, scaled = Gaps(s, from_zero=is_long or has_phase), turned * columns
        inner = gaps.divided(scaled + adjoint(scaled), _gaps_of_squares(s))
        moved = own @ (
            inner + np.imag(turned) * eye_like(s) / divisors * 1j if has_phase else inner
        )
        return gaps.known(moved + (change @ other - own @ turned) / divisors if is_long else moved)

    of_u = of_side(u, v, change, turned, a.dtype.kind == "c")
    of_v = of_side(v, u, adjoint(change), adjoint(turned), False)
    return of_u, np.real(_diagonal(turned)), adjoint(of_v)


def _infer_svd(a: Node) -> tuple[Any, Any]:
    *batch, m, n = a.shape
    k = min(m, n)
    return [(*batch, m, k), (*batch, k), (*batch, k, n)], [a.dtype, real_dtype(a), a.dtype]


def _full_factor(function: Any, position: int, **options: Any) -> Any:
    """Declare a square factor, whose columns beyond the matrix's rank are an arbitrary basis."""

    def full_factor(a: Any) -> Any:
        return function(as_finite(a) if function is np.linalg.svd else a, **options)[position]

    return primitive(
        full_factor,
        "stacked",
        lambda a: ((*a.shape[:-2], *[max(a.shape[-2:])] * 2), a.dtype),
        can_raise=always,
    )


def _completed(reduced: Any, full: Any) -> Any:
    """Append the other columns, and let them move just enough to stay orthogonal to the first."""
    rest = full[..., reduced.shape[-1] :]
    for _ in range(2):  # this is exact to second order
        rest = rest - reduced @ (adjoint(reduced) @ rest)
        rest = 1.5 * rest - 0.5 * rest @ (adjoint(rest) @ rest)
    return np.concatenate([reduced, rest], -1)


SVD = primitive(
    np.linalg.svd,
    "svd",
    _infer_svd,
    _svd_rule,
    tangent_rule=_svd_tangent,
    reads="y",
    can_raise=always,
    forward=_reduced_svd,
)
_FULL_U, _FULL_VH = _full_factor(np.linalg.svd, 0), _full_factor(np.linalg.svd, 2)
_FULL_Q = _full_factor(np.linalg.qr, 0, mode="complete")


@implements(np.linalg.svd, samples=[sample(*s.args, False) for s in _OBLONG])
def svd(
    a: Any, full_matrices: bool = True, compute_uv: bool = True, hermitian: bool = False
) -> Any:
    a = _as_matrices(a)
    a = np.tril(a) + adjoint(np.tril(a, -1)) if hermitian else a
    u, s, vh = unpack(call(SVD, a))
    if full_matrices and compute_uv and a.shape[-2] > a.shape[-1]:
        u = _completed(u, call(_FULL_U, a))
    elif full_matrices and compute_uv and a.shape[-2] < a.shape[-1]:
        vh = _completed(vh.mT, call(_FULL_VH, a).mT).mT
    return RESULTS["svd"](u, s, vh) if compute_uv else s


implements(np.linalg.svdvals, samples=_OBLONG)(lambda x, /: svd(x, compute_uv=False))


def _qr_rule(grads: Any, outputs: Any, a: Any) -> Any:
    (of_q, of_r), (q, r) = grads, map(conjugated, outputs)
    inner = (0 if of_r is None else r @ adjoint(of_r)) - (0 if of_q is None else adjoint(of_q) @ q)
    inner = np.tril(inner, -1) + adjoint(np.tril(inner, -1)) + np.real(inner) * eye_like(r)
    return adjoint(
        call(TRIANGULAR_SOLVE, r, adjoint(q @ inner + (0 if of_q is None else of_q)), lower=False)
    )


QR = primitive(
    np.linalg.qr,
    "stacked",
    lambda a: ([a.shape, (*a.shape[:-2], a.shape[-1], a.shape[-1])], [a.dtype] * 2),
    _qr_rule,
    reads="y",
    forward=lambda a: tuple(np.linalg.qr(a)),
)


@implements(np.linalg.qr, samples=[*_OBLONG, sample(arr(4, 3), "r")])
def qr(a: Any, mode: str = "reduced") -> Any:
    if mode not in ("reduced", "complete", "r"):
        raise ValueError(f"on nodes, qr's mode is 'reduced', 'complete' or 'r', and not {mode!r}")
    a = _as_matrices(a)
    m, n = a.shape[-2:]
    q, r = unpack(call(QR, a[..., :m]))
    if m < n:
        r = np.concatenate([r, adjoint(q) @ a[..., m:]], -1)
    elif m > n and mode == "complete":
        q = _completed(q, call(_FULL_Q, a))
        r = np.concatenate([r, np.zeros((*a.shape[:-2], m - n, n), a.dtype)], -2)
    return r if mode == "r" else RESULTS["qr"](q, r)


def _pinv_rule(g: Any, p: Any, a: Any, cutoff: Any) -> Any:
    # This holds wherever the rank stays as it is, also where singular values are equal.
    p, a, turned = conjugated(p), conjugated(a), adjoint(g)
    off_range, off_rows = turned - a @ (p @ turned), turned - (turned @ p) @ a
    return -adjoint(p) @ g @ adjoint(p) + off_range @ (p @ adjoint(p)) + (adjoint(p) @ p) @ off_rows


PINV = primitive(
    np.linalg.pinv,
    "stacked",
    lambda a, cutoff: ((*a.shape[:-2], a.shape[-1], a.shape[-2]), a.dtype),
    _pinv_rule,
    reads="ya",
    can_raise=always,
    forward=lambda a, cutoff: np.linalg.pinv(as_finite(a), cutoff),
)
_UNSET: Any = object()


@implements(np.linalg.pinv, samples=_OBLONG)
def pinv(a: Any, rcond: Any = None, hermitian: bool = False, *, rtol: Any = _UNSET) -> Any:
    a = _as_matrices(a)
    if rcond is None:
        default = max(a.shape[-2:]) * np.finfo(a.dtype).eps
        rcond = 1e-15 if rtol is _UNSET else default if rtol is None else rtol
    a = np.tril(a) + adjoint(np.tril(a, -1)) if hermitian else a
    return call(PINV, a, cutoff=float(rcond))


@implements(
    np.linalg.lstsq, arrays=2, samples=[sample(arr(5, 3), arr(5)), sample(arr(2, 4), arr(2, 2))]
)
def lstsq(a: Any, b: Any, rcond: Any = None) -> tuple[Any, ...]:
    if a.ndim != 2 or b.ndim not in (1, 2) or len(a) != len(b):
        raise LinAlgError(f"Incompatible dimensions: {a.shape} and {b.shape}")
    dtype = np.result_type(as_floating(a), as_floating(b))
    a, eps = cast(a, dtype), np.finfo(dtype).eps
    rcond = eps * max(a.shape) if rcond is None else eps if rcond < 0 else rcond
    solution, values = np.linalg.pinv(a, rcond) @ b, np.linalg.svdvals(a)
    rank = cast(np.sum(values > rcond * np.max(values)), np.intc)
    residuals = np.atleast_1d(np.sum(squared_magnitude(b - a @ solution), 0))
    is_overdetermined = a.shape[0] > a.shape[1] and rank == a.shape[1]
    return solution, residuals if is_overdetermined else residuals[:0], rank, values
