"""Activations. None of them overflows, whatever its input."""

from typing import Any

import numpy as np

from lazyad.library import public
from lazyad.ops import softmax as family
from lazyad.ops.joining import as_array
from lazyad.ops.linalg import as_floating


def floats(x: Any) -> Any:
    return as_floating(as_array(x))


@public
def sigmoid(x: Any) -> Any:
    """Return 1 / (1 + exp(-x))."""
    is_high = (x := floats(x)) >= 0
    small = np.exp(np.where(is_high, -x, x))
    return np.where(is_high, 1, small) / (1 + small)


@public
def softplus(x: Any) -> Any:
    """Return log(1 + exp(x))."""
    is_high = (x := floats(x)) >= 0
    return np.where(is_high, x, 0) + np.log1p(np.exp(np.where(is_high, -x, x)))


@public
def relu(x: Any) -> Any:
    """Return x where it is positive, and else 0. The slope at 0 is 0."""
    return np.where((x := as_array(x)) <= 0, 0, x)[()]


@public
def leaky_relu(x: Any, alpha: Any = 0.01) -> Any:
    """Return x where it is positive, and else `alpha * x`."""
    return np.where((x := floats(x)) > 0, x, alpha * x)[()]


@public
def elu(x: Any, alpha: Any = 1.0) -> Any:
    """Return x where it is positive, and else `alpha * (exp(x) - 1)`."""
    is_positive = (x := floats(x)) > 0
    return np.where(is_positive, x, alpha * np.expm1(np.where(is_positive, 0, x)))[()]


@public
def softmax(x: Any, axis: Any = -1) -> Any:
    """Return exp(x), scaled to sum to 1. np.log of it is differentiated as `log_softmax`."""
    return family.softmax(floats(x), axis)


@public
def log_softmax(x: Any, axis: Any = -1) -> Any:
    """Return the logarithm of the softmax, which is finite also where that underflows."""
    return family.log_softmax(floats(x), axis)


@public
def logsumexp(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    """Return log(sum(exp(x)))."""
    return family.logsumexp(floats(x), axis, keepdims=keepdims)
