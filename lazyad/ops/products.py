"""Matrix products, and the products that are written on them."""

from math import prod
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from lazyad.graph.arrays import Shape, conjugated
from lazyad.graph.nodes import Node
from lazyad.graph.record import call
from lazyad.ops.creation import zeros_beside
from lazyad.ops.declare import SAMPLES, UFUNCS, arr, implements, primitive, sample, unsupported
from lazyad.ops.structured import ScalarIdentity
from lazyad.ops.views import diagonal


def _infer_matmul(a: Node, b: Node) -> tuple[Shape, Any]:
    if not a.shape or not b.shape or a.shape[-1] != b.shape[-min(len(b.shape), 2)]:
        raise ValueError(f"matmul: shapes {a.shape} and {b.shape} do not match")
    columns = b.shape[-1:] if len(b.shape) > 1 else ()
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    return batch + a.shape[-2:-1] + columns, np.result_type(a.dtype, b.dtype)


def _rows(x: Any) -> Any:
    return x.reshape(prod(x.shape[:-1]), x.shape[-1])


def _left_rule(g: Any, y: Any, a: Any, b: Any) -> Any:
    if type(g) is ScalarIdentity:
        return g.factors * b.mT
    if b.ndim == 1:
        return g[..., None] * b
    if a.ndim == 1:
        return b @ g if b.ndim == 2 else (b @ g[..., None])[..., 0]
    return g @ b.mT


def _right_rule(g: Any, y: Any, a: Any, b: Any) -> Any:
    if type(g) is ScalarIdentity:
        return a.mT * g.factors
    if a.ndim == 1:
        return g * a if b.ndim == 1 else a[:, None] * g[..., None, :]
    if b.ndim == 1:
        return g @ a if a.ndim == 2 else g.reshape(-1) @ _rows(a)
    if b.ndim == 2 and a.ndim > 2:  # one product, not one per matrix and then their sum
        return _rows(a).T @ _rows(g)
    return a.mT @ g


UFUNCS[np.matmul] = primitive(
    np.matmul, "matmul", _infer_matmul, _left_rule, _right_rule, reads="b a"
)
SAMPLES[np.matmul] = [
    sample(arr(*left), arr(*right))
    for left, right in [
        ((3, 4), (4, 2)),
        ((19,), (19,)),
        ((2, 3, 4), (4,)),
        ((3,), (2, 3, 4)),
        ((2, 1, 2, 3), (3, 3, 2)),
        ((3, 9, 11), (11, 10)),
        ((13, 21), (21, 17)),
    ]
]
implements(np.linalg.matmul, arrays=2, samples=SAMPLES[np.matmul][:1])(lambda a, b, /: a @ b)


@implements(
    np.tensordot,
    np.linalg.tensordot,
    arrays=2,
    samples=[sample(arr(2, 3, 4), arr(3, 4, 2)), sample(arr(2, 3), arr(4, 2), axes=(0, -1))],
)
def tensordot(a: Any, b: Any, axes: Any = 2) -> Any:
    left, right = axes if np.iterable(axes) else (range(-axes, 0), range(axes))
    left, right = normalize_axis_tuple(left, a.ndim), normalize_axis_tuple(right, b.ndim)
    inner = [a.shape[k] for k in left]
    if inner != [b.shape[k] for k in right]:
        raise ValueError(f"shape-mismatch for sum: {a.shape} and {b.shape} over axes {axes}")
    a = np.moveaxis(a, left, range(-len(left), 0))
    b = np.moveaxis(b, right, range(len(right)))
    rows, columns = a.shape[: a.ndim - len(left)], b.shape[len(right) :]
    product = a.reshape(prod(rows), prod(inner)) @ b.reshape(prod(inner), prod(columns))
    return product.reshape(rows + columns)


@implements(
    np.dot,
    arrays=2,
    samples=[sample(arr(3, 4), arr(4)), sample(arr(), arr(3)), sample(arr(2, 3), arr(2, 3, 4))],
)
def dot(a: Any, b: Any) -> Any:
    if not a.ndim or not b.ndim:
        return a * b
    return a @ b if b.ndim <= 2 else tensordot(a, b, (-1, -2))


@implements(np.inner, arrays=2, samples=[sample(arr(2, 3), arr(4, 3))])
def inner(a: Any, b: Any, /) -> Any:
    return tensordot(a, b, (-1, -1))[()] if a.ndim and b.ndim else a * b


@implements(np.vdot, arrays=2, samples=[sample(arr(2, 3, domain="complex"), arr(3, 2))])
def vdot(a: Any, b: Any, /) -> Any:
    return conjugated(a).ravel() @ b.ravel()


@implements(np.vecdot, np.linalg.vecdot, arrays=2, samples=[sample(arr(3, 4), arr(4))])
def vecdot(a: Any, b: Any, /, *, axis: int = -1) -> Any:
    a, b = np.moveaxis(conjugated(a), axis, -1), np.moveaxis(b, axis, -1)
    return (a[..., None, :] @ b[..., None])[..., 0, 0][()]


if hasattr(np, "matvec"):  # NumPy 2.2
    implements(np.matvec, arrays=2, samples=[sample(arr(3, 4), arr(2, 4))])(
        lambda a, x, /: (a @ x[..., None])[..., 0]
    )
    implements(np.vecmat, arrays=2, samples=[sample(arr(3, domain="complex"), arr(2, 3, 4))])(
        lambda x, a, /: (conjugated(x)[..., None, :] @ a)[..., 0, :]
    )


@implements(np.outer, arrays=2, samples=[sample(arr(2, 2), arr(3))])
def outer(a: Any, b: Any) -> Any:
    return a.ravel()[:, None] * b.ravel()


@implements(np.kron, arrays=2, samples=[sample(arr(3), arr(2, 4))])
def kron(a: Any, b: Any) -> Any:
    ndim = max(a.ndim, b.ndim)
    left, right = ((1,) * (ndim - x.ndim) + x.shape for x in (a, b))
    a = a.reshape([size for n in left for size in (n, 1)])
    b = b.reshape([size for n in right for size in (1, n)])
    return (a * b).reshape([m * n for m, n in zip(left, right, strict=True)])


@implements(np.cross, np.linalg.cross, arrays=2, samples=[sample(arr(4, 3), arr(3))])
def cross(
    a: Any, b: Any, axisa: int = -1, axisb: int = -1, axisc: int = -1, axis: int | None = None
) -> Any:
    if axis is not None:
        axisa = axisb = axisc = axis
    if a.shape[axisa] != 3 or b.shape[axisb] != 3:
        raise unsupported("a cross product of vectors that do not have 3 elements")
    (a0, a1, a2), (b0, b1, b2) = np.moveaxis(a, axisa, 0), np.moveaxis(b, axisb, 0)
    return np.stack([a1 * b2 - a2 * b1, a2 * b0 - a0 * b2, a0 * b1 - a1 * b0], axisc)


def _infer_trace(a: Node) -> tuple[Shape, Any]:
    return a.shape[:-2], a.dtype


TRACE = primitive(
    np.trace,
    "trace",
    _infer_trace,
    lambda g, y, a: ScalarIdentity(g, a.shape[-1]),
    reads="-",
    forward=lambda a: a.trace(0, -2, -1),
)


@implements(
    np.trace,
    samples=[sample(arr(3, 4), 1), sample(arr(2, 3, 3), axis1=-2, axis2=-1), sample(arr(9, 9))],
)
def trace(a: Any, offset: int = 0, axis1: int = 0, axis2: int = 1, dtype: Any = None) -> Any:
    shape = a.shape
    are_last = len(shape) > 1 and (axis1, axis2) in ((-2, -1), (len(shape) - 2, len(shape) - 1))
    if (
        are_last
        and shape[-1] == shape[-2]
        and not offset
        and dtype is None
        and a.dtype.kind in "fc"
    ):
        return call(TRACE, a)
    return np.sum(diagonal(a, offset, axis1, axis2), -1, dtype)


def sparse_product(matrix: Any, x: Any) -> Any:
    """Multiply a constant scipy.sparse matrix by a node, in time linear in its entries."""
    if x.ndim not in (1, 2) or matrix.ndim != 2 or matrix.shape[1] != len(x):
        raise ValueError(f"matmul: shapes {matrix.shape} (sparse) and {x.shape} do not match")
    entries = matrix.tocoo()
    terms = entries.data.reshape(-1, *(1,) * (x.ndim - 1)) * x[entries.col]
    result = zeros_beside((matrix.shape[0], *x.shape[1:]), terms.dtype)
    np.add.at(result, entries.row, terms)
    return result
