"""Scaling to mean 0 and variance 1."""

from typing import Any

import numpy as np

from lazyad.library import public
from lazyad.nn.activations import floats
from lazyad.ops.joining import as_array


@public
def normalize(x: Any, axis: Any = -1, eps: float = 1e-5) -> Any:
    """Subtract the mean along an axis or several, and divide by sqrt(variance + eps)."""
    centred = (x := floats(x)) - np.mean(x, axis, keepdims=True)
    return centred / np.sqrt(np.mean(centred * centred, axis, keepdims=True) + eps)


@public
def batch_norm(x: Any, scale: Any, shift: Any, eps: float = 1e-5) -> Any:
    """Normalise each channel of (batch, channels, ...) over this batch, then scale and shift it."""
    x, scale, shift = floats(x), as_array(scale), as_array(shift)
    if x.ndim < 2:
        raise ValueError(f"batch_norm needs (batch, channels, ...), and not the shape {x.shape}")
    shape = (x.shape[1], *(1,) * (x.ndim - 2))
    for name, array in ("scale", scale), ("shift", shift):
        if array.ndim and array.size != x.shape[1]:
            raise ValueError(f"x has {x.shape[1]} channels, but {name} has shape {array.shape}")
    scale, shift = (a.reshape(shape) if a.ndim else a for a in (scale, shift))
    return normalize(x, (0, *range(2, x.ndim)), eps) * scale + shift
