"""Convolution and pooling, on images laid out as (batch, channels, height, width)."""

from itertools import product
from operator import index as as_int
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.library import public
from lazyad.ops.creation import zeros_like
from lazyad.ops.joining import as_array

Pair = tuple[int, int]


def _pair(name: str, setting: Any, least: int) -> Pair:
    pair = tuple(map(as_int, setting if np.iterable(setting) else (setting, setting)))
    if len(pair) != 2 or min(pair) < least:
        raise ValueError(f"{name} is one or two integers of at least {least}, and not {setting}")
    return pair[0], pair[1]


def _four_axes(name: str, array: Any) -> Any:
    if (array := as_array(array)).ndim != 4:
        raise ValueError(f"{name} must have four axes, but has shape {array.shape}")
    return array


def _zeros(like: Any, sizes: Any) -> Any:
    make = zeros_like if isinstance(like, ArrayNode) else np.zeros_like
    return make(like, order="C", shape=(*like.shape[:2], *sizes))


def _inside(padded: Any, padding: Pair) -> tuple[Any, ...]:
    return ..., *(slice(p, n - p) for n, p in zip(padded.shape[2:], padding))


def _padded(x: Any, padding: Pair, filler: Any = 0) -> Any:
    if not any(padding):
        return x
    padded = _zeros(x, [n + 2 * p for n, p in zip(x.shape[2:], padding)])
    if filler:
        padded[...] = filler
    padded[_inside(padded, padding)] = x
    return padded


def _taps(sizes: Any, window: Any, stride: Pair, dilation: Pair) -> list[tuple[Any, ...]]:
    """For each place in the window, return the index of the pixels that it passes over."""
    reach = [d * (k - 1) for k, d in zip(window, dilation)]
    if min(window) < 1 or any(r >= n for r, n in zip(reach, sizes)):
        raise ValueError(f"a window of {window} does not fit a padded image of {tuple(sizes)}")
    slices = [
        [slice(tap * d, n - r + tap * d, s) for tap in range(k)]
        for n, k, s, d, r in zip(sizes, window, stride, dilation, reach)
    ]
    return [(..., *pair) for pair in product(*slices)]


def _check_channels(x: Any, w: Any, axis: int) -> None:
    if x.shape[1] != w.shape[axis]:
        raise ValueError(
            f"x has {x.shape[1]} channels, but w of shape {w.shape} takes {w.shape[axis]} channels"
        )


@public
def conv2d(x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1) -> Any:
    """Correlate images with filters of shape (out channels, in channels, height, width)."""
    x, w = _four_axes("x", x), _four_axes("w", w)
    _check_channels(x, w, 1)
    x = _padded(x, _pair("padding", padding, 0))
    taps = _taps(
        x.shape[2:], w.shape[2:], _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    )
    patches = np.stack([x[tap] for tap in taps], 2)
    batch, channels, count, height, width = patches.shape
    columns = patches.reshape(batch, channels * count, height * width)
    return (w.reshape(len(w), channels * count) @ columns).reshape(batch, len(w), height, width)


@public
def conv2d_transpose(
    x: Any, w: Any, stride: Any = 1, padding: Any = 0, dilation: Any = 1, output_padding: Any = 0
) -> Any:
    """Apply the adjoint of `conv2d`, with filters of (in channels, out channels, height, width)."""
    x, w = _four_axes("x", x), _four_axes("w", w)
    _check_channels(x, w, 0)
    stride, dilation = _pair("stride", stride, 1), _pair("dilation", dilation, 1)
    padding, extra = _pair("padding", padding, 0), _pair("output_padding", output_padding, 0)
    (batch, channels, *sizes), window = x.shape, w.shape[2:]
    full = [(n - 1) * s + d * (k - 1) + 1 for n, s, d, k in zip(sizes, stride, dilation, window)]
    if any(n + e <= 2 * p for n, e, p in zip(full, extra, padding)):
        raise ValueError(f"a padding of {padding} leaves nothing of an image of {tuple(full)}")
    taps = _taps(full, window, stride, dilation)
    filters = w.reshape(channels, w.shape[1] * len(taps)).T
    patches = filters @ x.reshape(batch, channels, sizes[0] * sizes[1])
    patches = patches.reshape(batch, w.shape[1], len(taps), *sizes)
    result = _zeros(patches, [n + e for n, e in zip(full, extra)])
    for k, tap in enumerate(taps):
        result[tap] += patches[:, :, k]
    return result[_inside(result, padding)]


@public
def max_pool2d(x: Any, size: Any, stride: Any = None, padding: Any = 0) -> Any:
    """Take the maximum of each window. By default the windows do not overlap."""
    x, window, padding = _four_axes("x", x), _pair("size", size, 1), _pair("padding", padding, 0)
    if any(2 * p > k for p, k in zip(padding, window)):
        raise ValueError(f"a padding of {padding} is more than half the window of {window}")
    x = _padded(x, padding, -np.inf if x.dtype.kind == "f" else np.iinfo(x.dtype).min)
    taps = _taps(
        x.shape[2:], window, window if stride is None else _pair("stride", stride, 1), (1, 1)
    )
    return np.max(np.stack([x[tap] for tap in taps]), 0)
