"""Ops that copy elements to new places: rolls, tiles, pads and triangles."""

from operator import index as as_int
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.ops.aliasing import following
from lazyad.ops.creation import zeros_beside
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.indexing import ARRAY, GETITEM
from lazyad.ops.joining import as_array
from lazyad.ops.views import along, as_shape


@implements(np.roll, samples=[sample(arr(3, 4), 5), sample(arr(9, 11), (1, -2), (0, 1))])
def roll(a: Any, shift: Any, axis: Any = None) -> Any:
    if axis is None:
        return roll(a.ravel(), shift, 0).reshape(a.shape)
    for steps, k in np.broadcast(shift, axis):
        k = normalize_axis_index(k, a.ndim)
        cut = -int(steps) % max(a.shape[k], 1)
        a = np.concatenate([a[along(k, slice(cut, None))], a[along(k, slice(cut))]], k)
    return a


@implements(np.tile, samples=[sample(arr(2, 3), 2), sample(arr(2, 3), (2, 1, 3))])
def tile(A: Any, reps: Any) -> Any:
    reps = as_shape(reps)
    ndim = max(A.ndim, len(reps))
    pairs = list(zip((1,) * (ndim - len(reps)) + reps, (1,) * (ndim - A.ndim) + A.shape))
    spaced = A.reshape([size for _, n in pairs for size in (1, n)])
    tiled = np.broadcast_to(spaced, [size for pair in pairs for size in pair])
    return tiled.reshape([count * n for count, n in pairs], copy=True)


@implements(np.repeat, samples=[sample(arr(2, 3), 2), sample(arr(2, 3), [2, 0, 1], -1)])
def repeat(a: Any, repeats: Any, axis: int | None = None) -> Any:
    a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
    if np.ndim(repeats):
        return np.take(a, np.repeat(np.arange(a.shape[axis]), np.asarray(repeats)), axis)
    before, after, count = a.shape[:axis], a.shape[axis + 1 :], as_int(repeats)
    copies = np.broadcast_to(np.expand_dims(a, axis + 1), (*before, a.shape[axis], count, *after))
    return copies.reshape((*before, a.shape[axis] * count, *after), copy=True)


@implements(np.delete, samples=[sample(arr(3, 4), [0, 2], 1), sample(arr(3, 4), slice(2, 7))])
def delete(arr: Any, obj: Any, axis: int | None = None) -> Any:
    size = arr.size if axis is None else arr.shape[axis]
    positions = obj if isinstance(obj, slice) else np.asarray(obj)
    return np.take(arr, np.delete(np.arange(size), positions), axis)


@implements(
    np.lib.stride_tricks.sliding_window_view,
    samples=[sample(arr(2, 5), 3, -1), sample(arr(4, 5), (2, 3))],
)
def sliding_window_view(x: Any, window_shape: Any, axis: Any = None, *, subok: bool = False) -> Any:
    grid = np.indices(x.shape, sparse=True)
    windows = [
        np.lib.stride_tricks.sliding_window_view(np.broadcast_to(g, x.shape), window_shape, axis)
        for g in grid
    ]
    compact = [w[tuple(slice(None if stride else 1) for stride in w.strides)] for w in windows]
    return following(GETITEM, x, compact, {"index": (ARRAY,) * x.ndim})


def simple_pad(array: Any, pad_width: Any, mode: str, constant_values: Any = 0) -> Any:
    """Pad in one of the modes that only copy, in a form that the compiler can fuse."""
    widths = np.broadcast_to(np.asarray(pad_width), (array.ndim, 2))
    values = np.broadcast_to(as_array(constant_values), (array.ndim, 2))
    padded = np.copy(array)
    for axis, (width, value) in enumerate(zip(widths.tolist(), values, strict=True)):
        n = array.shape[axis]
        sources = np.pad(np.arange(n), width, mode)  # type: ignore[call-overload]
        ends = [sources[: width[0]], sources[width[0] + n :]]
        if mode == "constant":
            shapes = [(*padded.shape[:axis], len(end), *padded.shape[axis + 1 :]) for end in ends]
            ends = [np.broadcast_to(v.astype(array.dtype), s) for v, s in zip(value, shapes)]
        else:
            ends = [np.take(padded, end, axis) for end in ends]
        padded = np.concatenate([ends[0], padded, ends[1]], axis)
    return padded


def _triangle(m: Any, k: int) -> Any:
    rows, columns = m.shape[-2:][0], m.shape[-1]
    return np.arange(k, rows + k)[:, None] >= np.arange(columns)


@implements(np.tril, samples=[sample(arr(2, 3, 4)), sample(arr(3, 3), -1)])
def tril(m: Any, k: int = 0) -> Any:
    return np.where(_triangle(m, k), m, np.zeros((), m.dtype))


@implements(np.triu, samples=[sample(arr(2, 3, 4), 1)])
def triu(m: Any, k: int = 0) -> Any:
    return np.where(_triangle(m, k - 1), np.zeros((), m.dtype), m)


@implements(np.diag, samples=[sample(arr(3), -1), sample(arr(3, 4), 1)])
def diag(v: Any, k: int = 0) -> Any:
    if v.ndim == 2:
        return np.diagonal(v, k)
    if v.ndim != 1:
        raise ValueError("Input must be 1- or 2-d.")
    steps = np.arange(len(v))
    matrix = zeros_beside((len(v) + abs(k),) * 2, v.dtype)
    matrix[steps + max(-k, 0), steps + max(k, 0)] = v
    return matrix


@implements(np.meshgrid, arrays=64, samples=[sample(arr(3), arr(4), arr(2), sparse=True)])
def meshgrid(*xi: Any, copy: bool = True, sparse: bool = False, indexing: Any = "xy") -> Any:
    outlines = np.meshgrid(*(np.empty(x.size, bool) for x in xi), sparse=True, indexing=indexing)
    grids = [x.reshape(outline.shape) for x, outline in zip(xi, outlines, strict=True)]
    if not sparse:
        grids = list(np.broadcast_arrays(*grids))
    return tuple(grid.copy() if copy else grid for grid in grids)
