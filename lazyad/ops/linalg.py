"""np.linalg: solves, determinants and norms."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.linalg import LinAlgError

from lazyad.graph.arrays import Shape, conjugated
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import (
    always,
    arr,
    implements,
    like_first,
    no_derivative,
    primitive,
    sample,
)
from lazyad.ops.markers import checked
from lazyad.ops.squares import root_of, squared_magnitude

_SQUARE = [sample(arr(*shape, domain="invertible")) for shape in [(3, 3), (9, 2, 2), (2, 7, 7)]]
SlogdetResult: Any = type(np.linalg.slogdet([[1.0]]))


def as_floating(a: Any) -> Any:
    return a if a.dtype.kind in "fc" else cast(a, np.float64)


def as_square(a: Any) -> Any:
    if len(shape := a.shape) < 2 or shape[-1] != shape[-2]:
        raise LinAlgError(f"Last 2 dimensions of the array must be square, not {shape}")
    return as_floating(a)


def as_finite(a: Any) -> Any:
    """Check a matrix for LAPACK's SVD, which never returns from some that hold inf."""
    return checked(a, ~np.isfinite(a), LinAlgError, "SVD did not converge")


def adjoint(a: Any) -> Any:
    return conjugated(a.mT)


def eye_like(a: Any) -> Any:
    return np.eye(a.shape[-1], dtype=a.dtype)


def real_dtype(a: Node) -> Any:
    return np.finfo(a.dtype).dtype


def _infer_solve(a: Node, b: Node, lower: bool = False) -> tuple[Shape, Any]:
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"solve: shapes {a.shape} and {b.shape} do not match")
    return np.broadcast_shapes(a.shape[:-2], b.shape[:-2]) + b.shape[-2:], b.dtype


def _solve_rule(g: Any, x: Any, a: Any, b: Any) -> tuple[Any, Any]:
    of_b = np.linalg.solve(a.mT, g)
    return -of_b @ x.mT, of_b


SOLVE = primitive(
    np.linalg.solve, "solve", _infer_solve, reads="ya", can_raise=always, joint_rule=_solve_rule
)
INV = primitive(
    np.linalg.inv,
    "inv",
    like_first,
    lambda g, y, a: -(y.mT @ g @ y.mT),
    reads="y",
    can_raise=always,
)


def solve(a: Any, b: Any, lower: bool | None = None) -> Any:
    """Solve with all of `a`, or with its lower or its upper triangle."""
    a = as_square(a)
    if a.dtype != b.dtype:
        dtype = np.result_type(a.dtype, as_floating(b).dtype)
        a, b = cast(a, dtype), cast(b, dtype)
    right = b[:, None] if b.ndim == 1 else b
    x = call(SOLVE, a, right) if lower is None else call(TRIANGULAR_SOLVE, a, right, lower=lower)
    return x[..., 0] if b.ndim == 1 else x


implements(
    np.linalg.solve,
    arrays=2,
    samples=[
        sample(arr(3, 3, domain="invertible"), arr(3)),
        sample(arr(9, 4, 4, domain="invertible"), arr(9, 4, 2)),
        sample(arr(7, 7, domain="invertible"), arr(2, 7, 3)),
        sample(arr(2, 7, 7, domain="invertible"), arr(7)),
    ],
)(lambda a, b: solve(a, b))
implements(np.linalg.inv, samples=_SQUARE)(lambda a: call(INV, as_square(a)))


@implements(np.linalg.tensorsolve, arrays=2, samples=[sample(*_SQUARE[0].args, arr(3), (0,))])
def tensorsolve(a: Any, b: Any, axes: Any = None) -> Any:
    a = a if axes is None else np.moveaxis(a, axes, range(-len(axes), 0))
    if a.size != b.size**2:
        raise LinAlgError("tensorsolve needs prod(a.shape[b.ndim:]) == prod(a.shape[:b.ndim])")
    return np.reshape(solve(a.reshape(b.size, b.size), b.ravel()), a.shape[b.ndim :])


def triangular_solve(a: Any, b: Any, *, lower: bool) -> Any:
    """Solve with one triangle of `a`, in quadratic time."""
    if a.ndim > 2 or b.ndim > 2 or not b.size:  # SciPy would loop over the stack in Python
        return np.linalg.solve(np.tril(a) if lower else np.triu(a), b)
    from scipy.linalg import solve_triangular

    return solve_triangular(a, b, lower=lower, check_finite=False)


def _triangular_solve_rule(g: Any, x: Any, a: Any, b: Any, lower: bool) -> tuple[Any, Any]:
    of_b = call(TRIANGULAR_SOLVE, a.mT, g, lower=not lower)
    return (np.tril if lower else np.triu)(-of_b @ x.mT), of_b


TRIANGULAR_SOLVE: Operator = primitive(
    triangular_solve,
    "triangular_solve",
    _infer_solve,
    reads="ya",
    can_raise=always,
    joint_rule=_triangular_solve_rule,
)


def _slogdet_rule(grads: Any, outputs: Any, a: Any) -> Any:
    of_sign, g = grads
    if of_sign is not None and a.dtype.kind == "c":
        turn = np.imag(of_sign * outputs[0]) * 1j
        g = turn if g is None else g + turn
    return None if g is None else g[..., None, None] * np.linalg.inv(a).mT


SLOGDET = primitive(
    np.linalg.slogdet,
    "slogdet",
    lambda a: ([a.shape[:-2]] * 2, [a.dtype, real_dtype(a)]),
    _slogdet_rule,
    reads="ya",
    forward=lambda a: tuple(np.linalg.slogdet(a)),
)


@implements(np.linalg.slogdet, samples=_SQUARE)
def slogdet(a: Any) -> Any:
    return SlogdetResult(*unpack(call(SLOGDET, as_square(a))))


def _in_singular_basis(a: Any) -> tuple[Any, Any, Any, Any]:
    u, s, vh = np.linalg.svd(as_finite(a))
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


COFACTOR_CHANGE: Operator = primitive(
    cofactor_change,
    "stacked",
    like_first,
    no_derivative("np.linalg.det a third time (use slogdet)"),
    lambda g, y, a, direction: call(COFACTOR_CHANGE, a, g),
    reads="- a",
    can_raise=always,
)
COFACTORS = primitive(
    cofactors, "cofactors", like_first, lambda g, y, a: call(COFACTOR_CHANGE, a, g), reads="a"
)
DET = primitive(
    np.linalg.det,
    "det",
    lambda a: (a.shape[:-2], a.dtype),
    lambda g, y, a: g[..., None, None] * call(COFACTORS, a),
    reads="a",
)
implements(np.linalg.det, samples=_SQUARE)(lambda a: call(DET, as_square(a)))


@implements(
    np.linalg.norm,
    samples=[sample(arr(2, 3, 4)), *(sample(arr(3, 4), order) for order in ("fro", "nuc", 1, 2))]
    + [sample(arr(3, 4), order, -1, True) for order in (None, 1, 3, np.inf, -np.inf)],
)
def norm(x: Any, ord: Any = None, axis: Any = None, keepdims: bool = False) -> Any:
    x = as_floating(x)
    axes = tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)
    if len(axes) not in (1, 2) and not (ord is None and axis is None):
        raise ValueError("Improper number of dimensions to norm.")
    if ord is None or ord == ("fro" if len(axes) == 2 else 2):
        return root_of(np.sum(squared_magnitude(x), axes, keepdims=True), x, 1, axes, keepdims)
    if ord in (2, -2, "nuc") and len(axes) == 2:
        values = np.linalg.svdvals(np.moveaxis(x, axes, (-2, -1)))
        result = {2: np.max, -2: np.min, "nuc": np.sum}[ord](values, -1)  # type: ignore[operator]
        return np.expand_dims(result, axes) if keepdims else result
    size = np.abs(x)
    if ord in (1, -1, np.inf, -np.inf) and len(axes) == 2:
        size = np.sum(size, axes[0 if abs(ord) == 1 else 1], keepdims=True)
    elif len(axes) == 2 or isinstance(ord, str):
        raise ValueError(f"Invalid norm order {ord!r} over {len(axes)} axes.")
    elif ord == 0:
        return np.sum(size != 0, axes, size.dtype, keepdims=keepdims)
    elif np.isfinite(ord):
        total = np.sum(size**ord, axes, keepdims=keepdims)
        return np.where(total == 0, 0, total ** (1 / ord))[()]
    if ord > 0 and 0 in x.shape:
        return np.max(size, axes, keepdims=keepdims, initial=0)
    return (np.max if ord > 0 else np.min)(size, axes, keepdims=keepdims)


@implements(np.linalg.cond, samples=[_SQUARE[0], sample(*_SQUARE[1].args, "fro")])
def cond(x: Any, p: Any = None) -> Any:
    if p is None or p in (2, -2):
        values = np.linalg.svdvals(x)
        return values[..., -1] / values[..., 0] if p == -2 else values[..., 0] / values[..., -1]
    return norm(x, p, (-2, -1)) * norm(np.linalg.inv(x), p, (-2, -1))


@implements(np.linalg.matrix_power, samples=[sample(*_SQUARE[0].args, n) for n in (0, 5, -2)])
def matrix_power(a: Any, n: int) -> Any:
    as_square(a)
    if n == 0:
        return np.zeros_like(a) + eye_like(a)
    square, result = (np.linalg.inv(a) if n < 0 else a), None
    for position, digit in enumerate(reversed(f"{abs(n):b}")):
        square = square @ square if position else square
        if digit == "1":
            result = square if result is None else result @ square
    return result
