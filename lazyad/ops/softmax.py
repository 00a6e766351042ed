"""Softmax and its kin, and the stable gradient of a softmax's logarithm."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyad.graph.gradients import passed_on
from lazyad.graph.handles import wrap
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, call
from lazyad.graph.state import local, no_grad
from lazyad.ops import maths  # noqa: F401 - it declares np.log
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times
from lazyad.ops.declare import UFUNCS
from lazyad.ops.joining import as_array
from lazyad.ops.markers import marker, moved_alike, passes_gradient, rerouted


def _shift(x: Any, axis: Any) -> Any:
    """Return the maximum, as a constant: the results do not depend on it."""
    with no_grad():
        top = np.max(np.real(x), axis, keepdims=True, initial=-np.inf)
        return np.where(np.isfinite(top), top, 0)


def logsumexp(
    a: Any, axis: Any = None, b: Any = None, keepdims: bool = False, return_sign: bool = False
) -> Any:
    a = cast(a, np.result_type(a, 0.0))
    if b is not None:
        a, b = np.broadcast_arrays(a, as_array(b))
    top = _shift(a if b is None else np.where(b == 0, -np.inf, a), axis)
    terms = np.exp(a - top) if b is None else times(b, np.exp(a - top))
    total = np.sum(terms, axis, keepdims=keepdims)
    with np.errstate(divide="ignore"):
        result = np.log(np.abs(total) if return_sign else total) + top.reshape(total.shape)
    return (result, np.sign(total)) if return_sign else result


def normalised(result: Any, logits: Any, total: Any) -> Any:
    """Give `result`, which is `exp(logits) / total`."""
    return result


NORMALISED = marker(normalised, passed_on, None, None)


def softmax(x: Any, axis: Any = None) -> Any:
    logits = x - _shift(cast(x, np.result_type(x, 0.0)), axis)
    weights = np.exp(logits)
    total = np.sum(weights, axis, keepdims=True)
    return call(NORMALISED, weights / total, logits, total)


def log_softmax(x: Any, axis: Any = None) -> Any:
    x = x - _shift(cast(x, np.result_type(x, 0.0)), axis)
    return x - np.log(np.sum(np.exp(x), axis, keepdims=True))


def _log(operator: Operator, args: Sequence[Any]) -> Any:
    """Where a softmax has underflowed to 0, its logarithm's gradient would be inf times 0."""
    node, steps = args[0].node, []
    while node.inputs and node.operator.family in ("getitem", "view"):
        steps.append(node)
        node = node.inputs[0]
    if node.operator is not NORMALISED or not (args[0].node.active & local.state.allowed):
        return apply(operator, args)
    if not all(map(passes_gradient, (node, *steps))):
        return apply(operator, args)
    _, logits, total = map(wrap, node.inputs)
    stable = logits - np.log(total)
    for step in reversed(steps):
        stable = moved_alike(step, stable)
    return rerouted(operator, args, stable, np.finfo(node.dtype).tiny)


UFUNCS[np.log].pattern = _log
