"""Random nodes, which draw anew at each `forward`, `evaluate` or jitted call.

A draw is held for `backward`, and gradients pass to locations and scales. The parameters are those
of NumPy's Generator. `rng` is a Generator or a seed; by default it is the one that `seed` sets.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from lazyad.graph.devices import device_of
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.internals import special_ufuncs
from lazyad.graph.random_leaves import Draw, default_generator, drawn_leaf
from lazyad.graph.transfers import moved
from lazyad.library import public
from lazyad.ops.selection import as_operand
from lazyad.ops.views import as_shape

__all__ = [
    "bernoulli",
    "exponential",
    "gamma",
    "lognormal",
    "normal",
    "random",
    "seed",
    "standard_exponential",
    "standard_gamma",
    "standard_normal",
    "uniform",
]


def _method(name: str, **settings: Any) -> Callable[..., Any]:
    # By name, because NumPy loads np.random only when it is asked for.
    return lambda generator, **form: getattr(generator, name)(**settings, **form)


def seed(seed: Any) -> None:
    """Seed the default generator."""
    default_generator().bit_generator.state = np.random.default_rng(seed).bit_generator.state


def _noise(method: Callable[..., Any], size: Any, rng: Any, dtype: Any, *params: Any) -> Any:
    """Draw from a standard distribution, in the shape and on the device of its parameters."""
    least = np.broadcast_shapes(*map(np.shape, params))
    shape = least if size is None else as_shape(size)
    if np.broadcast_shapes(shape, least) != shape:
        raise ValueError(f"parameters of shape {least} do not broadcast to the size {shape}")
    dtype = np.dtype(dtype or np.result_type(*params, 0.0))
    if dtype not in (np.float32, np.float64):
        raise TypeError(f"random nodes are float32 or float64, and not {dtype}")
    generator = default_generator() if rng is None else np.random.default_rng(rng)
    draw = Draw(generator, partial(method, size=shape, dtype=dtype))
    noise = wrap(drawn_leaf(draw, is_own=rng is not None and generator is not rng))
    devices = (x.node.device if isinstance(x, ArrayNode) else device_of(x) for x in params)
    return moved(noise, next(filter(None, devices), None))


def _checked(name: str, value: Any, high: float = np.inf) -> Any:
    value = as_operand(value)
    if np.any((value < 0) | (value > high)):
        raise ValueError(f"{name} must lie between 0 and {high}")
    return value


def standard_normal(size: Any = None, dtype: Any = None, *, rng: Any = None) -> Any:
    """Draw from the normal distribution of mean 0 and variance 1."""
    return _noise(_method("standard_normal"), size, rng, dtype)


def random(size: Any = None, dtype: Any = None, *, rng: Any = None) -> Any:
    """Draw uniformly from [0, 1)."""
    return _noise(_method("random"), size, rng, dtype)


def standard_exponential(size: Any = None, dtype: Any = None, *, rng: Any = None) -> Any:
    """Draw from the exponential distribution of mean 1."""
    return _noise(_method("standard_exponential"), size, rng, dtype)


@public
def normal(loc: Any = 0.0, scale: Any = 1.0, size: Any = None, *, rng: Any = None) -> Any:
    """Draw from a normal distribution."""
    loc, scale = as_operand(loc), _checked("scale", scale)
    return loc + scale * _noise(_method("standard_normal"), size, rng, None, loc, scale)


def lognormal(mean: Any = 0.0, sigma: Any = 1.0, size: Any = None, *, rng: Any = None) -> Any:
    """Draw the exponential of a normal variable."""
    return np.exp(normal(mean, sigma, size, rng=rng))


@public
def uniform(low: Any = 0.0, high: Any = 1.0, size: Any = None, *, rng: Any = None) -> Any:
    """Draw uniformly from [low, high)."""
    low, high = as_operand(low), as_operand(high)
    width = _checked("high - low", high - low)
    return low + width * _noise(_method("random"), size, rng, None, low, high)


@public
def exponential(scale: Any = 1.0, size: Any = None, *, rng: Any = None) -> Any:
    """Draw from the exponential distribution of mean `scale`."""
    scale = _checked("scale", scale)
    return scale * _noise(_method("standard_exponential"), size, rng, None, scale)


@public
def bernoulli(p: Any = 0.5, size: Any = None, *, rng: Any = None) -> Any:
    """Draw 1.0 with probability `p`, and else 0.0. As at any step, the slope in `p` is 0."""
    p = _checked("p", p, 1)
    noise = _noise(_method("random"), size, rng, None, p)
    return (noise < p).astype(noise.dtype)


@public
def gamma(shape: Any, scale: Any = 1.0, size: Any = None, *, rng: Any = None) -> Any:
    """Draw from a gamma distribution. The gradient in `shape` is that of its quantile."""
    shape, scale = _checked("shape", shape), _checked("scale", scale)
    if not isinstance(shape, ArrayNode):
        method = _method("standard_gamma", shape=np.array(shape))
        return scale * _noise(method, size, rng, None, shape, scale)
    # A node may change while the draw is held, so the draw is a quantile.
    quantile = _noise(_method("random"), size, rng, None, shape, scale)
    return scale * special_ufuncs().gammaincinv(shape, quantile)


def standard_gamma(shape: Any, size: Any = None, *, rng: Any = None) -> Any:
    """Draw from a gamma distribution of scale 1."""
    return gamma(shape, 1.0, size, rng=rng)
