"""Primitives whose value is that of their first input, and which only add a check or a derivative.

They cost nothing in compiled code, and read no value from Python, so they may sit in a loop's body.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.gradients import passed_on
from lazyad.graph.operators import Operator, Rule
from lazyad.graph.record import call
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
