"""np.linalg: solves, determinants, factorisations and norms."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from lazyad.graph.arrays import Shape, namespace
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import over
from lazyad.ops.declare import arr, implements, like_first, primitive, sample, unsupported
from lazyad.ops.statistics import root_of_squares, squared_magnitude

_SQUARE = [sample(arr(*shape, domain="invertible")) for shape in [(3, 3), (9, 2, 2), (2, 7, 7)]]
_POSITIVE = [sample(arr(*shape, domain="definite")) for shape in [(3, 3), (9, 2, 2), (2, 7, 7)]]
_SlogdetResult: Any = type(np.linalg.slogdet([[1.0]]))
_EighResult: Any = type(np.linalg.eigh([[1.0]]))


def _floating(a: Any) -> Any:
    return a if a.dtype.kind in "fc" else cast(a, np.float64)


def _matrices(a: Any) -> Any:
    if a.ndim < 2 or a.shape[-1] != a.shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, not {a.shape}")
    return _floating(a)


def _adjoint(a: Any) -> Any:
    return np.conjugate(a.mT) if a.dtype.kind == "c" else a.mT


def _eye(a: Any) -> Any:
    return namespace(a).eye(a.shape[-1], dtype=a.dtype)


def _real_dtype(a: Node) -> Any:
    return np.finfo(a.dtype).dtype


def _infer_solve(a: Node, b: Node) -> tuple[Shape, Any]:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not match")
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype


def _solve_rule(g: Any, x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    adjoint = np.linalg.solve(a.mT, g)
    return -adjoint @ x.mT, adjoint


SOLVE = primitive(np.linalg.solve, "solve", _infer_solve, joint_rule=_solve_rule)
INV = primitive(np.linalg.inv, "inv", like_first, lambda g, y, a: -(y.mT @ g @ y.mT))


@implements(
    np.linalg.solve,
    arrays=2,
    samples=[
        sample(arr(3, 3, domain="invertible"), arr(3)),
        sample(arr(9, 4, 4, domain="invertible"), arr(9, 4, 2)),
        sample(arr(7, 7, domain="invertible"), arr(2, 7, 3)),
        sample(arr(2, 7, 7, domain="invertible"), arr(7)),
    ],
)
def solve(a: Any, b: Any) -> Any:
    dtype = np.result_type(_matrices(a).dtype, _floating(b).dtype)
    a, b = cast(a, dtype), cast(b, dtype)
    return call(SOLVE, a, b[:, None])[..., 0] if b.ndim == 1 else call(SOLVE, a, b)


implements(np.linalg.inv, samples=_SQUARE)(lambda a: call(INV, _matrices(a)))


def _slogdet_rule(grads: Any, outputs: Any, a: Any) -> Any:
    of_sign, g = grads
    if of_sign is not None and a.dtype.kind == "c":
        turn = np.imag(of_sign * outputs[0]) * 1j
        g = turn if g is None else g + turn
    return None if g is None else g[..., None, None] * np.linalg.inv(a).mT


SLOGDET = primitive(
    np.linalg.slogdet,
    "slogdet",
    lambda a: ([a.shape[:-2]] * 2, [a.dtype, _real_dtype(a)]),
    _slogdet_rule,
    forward=lambda a: tuple(np.linalg.slogdet(a)),
)


@implements(np.linalg.slogdet, samples=_SQUARE)
def slogdet(a: Any) -> Any:
    return _SlogdetResult(*unpack(call(SLOGDET, _matrices(a))))


def _in_singular_basis(a: Any) -> tuple[Any, Any, Any, Any]:
    u, s, vh = np.linalg.svd(a)
    return u.conj(), s, vh.conj(), (np.linalg.det(u) * np.linalg.det(vh))[..., None, None]


def _product_of_others(s: Any) -> Any:
    return np.where(np.eye(s.shape[-1], dtype=bool), 1, s[..., None, :]).prod(-1)


def cofactors(a: Any) -> Any:
    """The derivative of det, which exists also where the inverse does not."""
    determinant = np.linalg.det(a)
    if np.all(np.abs(determinant) > np.sqrt(np.finfo(a.dtype).tiny)) or not np.isfinite(a).all():
        return determinant[..., None, None] * np.linalg.inv(a).mT
    u, s, vh, sign = _in_singular_basis(a)
    return sign * (u * _product_of_others(s)[..., None, :]) @ vh


def cofactor_change(a: Any, direction: Any) -> Any:
    """The second derivative of det along a direction."""
    u, s, vh, sign = _in_singular_basis(a)
    on_diagonal = np.eye(s.shape[-1], dtype=bool)
    pairs = np.where(on_diagonal, 0, _product_of_others(np.where(on_diagonal, 1, s[..., None, :])))
    turned = u.mT @ direction @ vh.mT
    diagonal = pairs @ turned.diagonal(0, -2, -1)[..., None]
    return sign * u @ (on_diagonal * diagonal - pairs * turned.mT) @ vh


def _no_third_derivative(*_: Any) -> Any:
    raise unsupported("the third derivative of np.linalg.det", "Use np.linalg.slogdet.")


COFACTOR_CHANGE: Operator = primitive(
    cofactor_change,
    "numpy",
    like_first,
    _no_third_derivative,
    lambda g, y, a, direction: call(COFACTOR_CHANGE, a, g),
)
COFACTORS = primitive(
    cofactors, "cofactors", like_first, lambda g, y, a: call(COFACTOR_CHANGE, a, g)
)
DET = primitive(
    np.linalg.det,
    "det",
    lambda a: (a.shape[:-2], a.dtype),
    lambda g, y, a: g[..., None, None] * call(COFACTORS, a),
)
implements(np.linalg.det, samples=_SQUARE)(lambda a: call(DET, _matrices(a)))


def _onto_lower_triangle(grad: Any) -> Any:
    """Turn the gradient for a Hermitian matrix into that for the triangle which is read."""
    return np.tril(grad + _adjoint(grad)) * (1 - 0.5 * _eye(grad))


def _cholesky_rule(g: Any, factor: Any, a: Any) -> Any:
    inner = np.tril(factor.mT @ g) * (1 - 0.5 * _eye(a))
    inverse = np.linalg.inv(factor)
    return _onto_lower_triangle(inverse.mT @ inner @ _adjoint(inverse).mT)


CHOLESKY = primitive(np.linalg.cholesky, "cholesky", like_first, _cholesky_rule)


@implements(np.linalg.cholesky, samples=[*_POSITIVE, sample(*_POSITIVE[0].args, upper=True)])
def cholesky(a: Any, /, *, upper: bool = False) -> Any:
    a = _matrices(a)
    return call(CHOLESKY, a.mT).mT if upper else call(CHOLESKY, a)


def _eigh_rule(grads: Any, outputs: Any, a: Any) -> Any:
    (of_values, of_vectors), (values, vectors) = grads, outputs
    inner = 0 if of_values is None else of_values[..., None] * _eye(a)
    if of_vectors is not None:
        gaps = values[..., None, :] - values[..., None] + _eye(values)
        noise = 8 * np.finfo(a.dtype).eps * np.max(np.abs(values), -1)[..., None, None]
        if np.any(np.where(_eye(values) == 0, np.abs(gaps) <= noise, False)):
            raise LinAlgError("eigenvectors have no derivative where eigenvalues are equal")
        inner = inner + over(vectors.mT @ of_vectors, gaps) * (1 - _eye(a))
    return _onto_lower_triangle(_adjoint(vectors).mT @ inner @ vectors.mT)


EIGH = primitive(
    np.linalg.eigh,
    "numpy",
    lambda a: ([a.shape[:-1], a.shape], [_real_dtype(a), a.dtype]),
    _eigh_rule,
    forward=lambda a: tuple(np.linalg.eigh(a)),
)


@implements(np.linalg.eigh, samples=_POSITIVE[:2])
def eigh(a: Any, UPLO: str = "L") -> Any:
    if UPLO.upper() not in ("L", "U"):
        raise ValueError("UPLO argument must be 'L' or 'U'")
    a = _matrices(a)
    return _EighResult(*unpack(call(EIGH, a if UPLO.upper() == "L" else _adjoint(a))))


@implements(np.linalg.eigvalsh, samples=[sample(*_POSITIVE[0].args, "U")])
def eigvalsh(a: Any, UPLO: str = "L") -> Any:
    return eigh(a, UPLO)[0]


@implements(
    np.linalg.norm,
    samples=[sample(arr(2, 3, 4)), sample(arr(3, 4), "fro"), sample(arr(3, 4), 1)]
    + [sample(arr(3, 4), order, -1, True) for order in (None, 1, 3, np.inf, -np.inf)],
)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = _floating(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return root_of_squares(np.sum(squared_magnitude(x), axes, keepdims=keepdims))
    size = np.abs(x)
    if ord in (1, -1, np.inf, -np.inf) and len(axes) == 2:
        size = np.sum(size, axes[0 if abs(ord) == 1 else 1], keepdims=True)
    elif len(axes) == 2 or isinstance(ord, str):
        raise unsupported(f"np.linalg.norm with ord={ord!r} over {len(axes)} axes")
    elif ord == 0:
        return np.sum(size != 0, axes, size.dtype, keepdims=keepdims)
    elif np.isfinite(ord):
        total = np.sum(size**ord, axes, keepdims=keepdims)
        return np.where(total == 0, 0, total ** (1 / ord))[()]
    return (np.max if ord > 0 else np.min)(size, axes, keepdims=keepdims)


@implements(np.linalg.matrix_power, samples=[sample(*_SQUARE[0].args, n) for n in (0, 5, -2)])
def matrix_power(a: Any, n: int) -> Any:
    _matrices(a)
    if n == 0:
        return np.zeros_like(a) + _eye(a)
    square, result = (np.linalg.inv(a) if n < 0 else a), None
    for position, digit in enumerate(reversed(f"{abs(n):b}")):
        square = square @ square if position else square
        if digit == "1":
            result = square if result is None else result @ square
    return result
