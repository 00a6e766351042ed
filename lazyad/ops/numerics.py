"""Differences, integrals, polynomials and convolution."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.graph.arrays import Shape
from lazyad.graph.nodes import Node
from lazyad.graph.record import call
from lazyad.ops.declare import arr, implements, primitive, sample
from lazyad.ops.joining import as_array
from lazyad.ops.views import along


def _neighbours(a: Any, axis: int) -> tuple[Any, Any]:
    return a[along(axis, slice(1, None))], a[along(axis, slice(-1))]


@implements(np.diff, samples=[sample(arr(3, 4), 2, 0), sample(arr(4), prepend=0.0, append=arr(2))])
def diff(a: Any, n: int = 1, axis: int = -1, prepend: Any = None, append: Any = None) -> Any:
    if n < 0:
        raise ValueError(f"order must be non-negative but got {n}")
    axis = normalize_axis_index(axis, a.ndim)
    if n and (prepend is not None or append is not None):
        parts = [as_array(part) for part in (prepend, a, append) if part is not None]
        edge = (*a.shape[:axis], 1, *a.shape[axis + 1 :])
        a = np.concatenate([p if p.ndim else np.broadcast_to(p, edge) for p in parts], axis)
    for _ in range(n):
        a = (np.not_equal if a.dtype == bool else np.subtract)(*_neighbours(a, axis))
    return a


@implements(np.trapezoid, samples=[sample(arr(3, 4), arr(3), axis=0), sample(arr(5), dx=arr())])
def trapezoid(y: Any, x: Any = None, dx: Any = 1.0, axis: int = -1) -> Any:
    if x is not None:
        x = as_array(x)
        if x.ndim == 1:
            x = x.reshape([-1 if k == axis % y.ndim else 1 for k in range(y.ndim)])
        dx = np.diff(x, axis=axis)
    return np.sum(dx * np.add(*_neighbours(y, axis)) / 2.0, axis)


@implements(np.polyval, arrays=2, samples=[sample(arr(4), arr(2, 3))])
def polyval(p: Any, x: Any) -> Any:
    y = np.zeros(x.shape, x.dtype)
    for coefficient in p:
        y = y * x + coefficient
    return y


def _infer_convolve(a: Node, v: Node, mode: str) -> tuple[Shape, Any]:
    (n,), (m,) = a.shape, v.shape
    return (n + m - 1 if mode == "full" else abs(n - m) + 1,), np.result_type(a.dtype, v.dtype)


def _convolve_rule(g: Any, own: Any, other: Any, mode: str) -> Any:
    grows = mode == "valid" and len(own) >= len(other)
    return np.convolve(g, other[::-1], "full" if grows else "valid")


CONVOLVE = primitive(
    np.convolve,
    "convolve",
    _infer_convolve,
    lambda g, y, a, v, mode: _convolve_rule(g, a, v, mode),
    lambda g, y, a, v, mode: _convolve_rule(g, v, a, mode),
)


@implements(
    np.convolve,
    arrays=2,
    samples=[sample(arr(19), arr(4), mode) for mode in ("full", "same", "valid")]
    + [sample(arr(3), arr(6), "valid")],
)
def convolve(a: Any, v: Any, mode: str = "full") -> Any:
    a, v = np.atleast_1d(a), np.atleast_1d(v)
    if mode != "same":
        return call(CONVOLVE, a, v, mode=mode)
    start = (min(len(a), len(v)) - 1) // 2
    return convolve(a, v)[start : start + max(len(a), len(v))]
