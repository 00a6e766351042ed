"""Primitives whose value is that of their first input, and which only add a check or a derivative.

They cost nothing in compiled code, and read no value from Python, so they may sit in a loop's body.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.gradients import passed_on
from lazyad.graph.handles import wrap
from lazyad.graph.ledger import VARIABLES, ledger
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator, Rule
from lazyad.graph.record import apply, call
from lazyad.graph.state import no_grad
from lazyad.ops.declare import always, like_first, primitive


def marker(
    function: Callable[..., Any], *rules: Rule | None, family: str = "identity", **fields: Any
) -> Operator:
    """Declare such a primitive. Its other inputs must broadcast against the first."""

    def batch_rule(is_batched: Sequence[bool], size: int, *arrays: Any, **params: Any) -> Any:
        first, *others = arrays
        first = first if is_batched[0] else np.broadcast_to(first, (size, *np.shape(first)))
        for k, other in enumerate(others):
            if is_batched[k + 1] and (missing := first.ndim - other.ndim) > 0:
                others[k] = other[(slice(None), *(None,) * missing)]
        return call(operator, first, *others, **params)

    operator = primitive(function, family, like_first, *rules, batch_rule=batch_rule, **fields)
    return operator


def check(x: Any, fails: Any, *, error: Callable[[str], Exception], message: str) -> Any:
    if fails.any():
        raise error(message)
    return x


CHECK = marker(check, passed_on, None, family="check", can_raise=always)


def checked(x: Any, fails: Any, error: Callable[[str], Exception], message: str) -> Any:
    """Return `x`, or raise if any of `fails` is true: now, and on every replay."""
    fails = np.any(fails)
    if isinstance(fails, np.bool_):
        return check(x, fails, error=error, message=message)
    return call(CHECK, x, fails, error=error, message=message)


def differentiated_as(value: Any, equal: Any) -> Any:
    """Give `value`, with the derivatives of another way to compute it."""
    return value


DIFFERENTIATED_AS = marker(differentiated_as, None, passed_on)


def rerouted(operator: Operator, args: Sequence[Any], equal: Any, floor: float) -> Any:
    """Record a call that has the derivatives of `equal`, where its own would be 0 times inf.

    That is where its first argument is at most `floor`. Inside a transform all the gradient takes
    the other way, which is quicker. In a graph of Variables the argument's own gradient can be
    asked for, so there the other elements take the usual one.
    """
    if args[0].node.active & VARIABLES:
        value = apply(operator, args)
        equal = np.where(np.abs(args[0]) <= floor, equal, value)
    else:
        with no_grad():
            value = apply(operator, args)
    return apply(DIFFERENTIATED_AS, (value, equal))


def passes_gradient(node: Node) -> bool:
    """Tell whether every derivative level of a node's inputs flows through it."""
    return not any(parent.active & ledger.live & ~node.active for parent in node.inputs)


def moved_alike(step: Node, array: Any) -> Any:
    """Apply a recorded subscript or view to another array."""
    return apply(step.operator, (array, *map(wrap, step.inputs[1:])), step.params)
