"""Control flow that Python carries out on arrays, and that becomes regions while it is recorded.

The steppers are written with these, so that one text is both the NumPy version and the native one.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.handles import wrap
from lazyad.graph.state import local
from lazyad.graph.subgraphs import as_node
from lazyad.ops.control.primitives import record_branch, record_loop

Step = Callable[..., Sequence[Any]]
TRUE, FALSE, ZERO, ONE = np.True_, np.False_, np.float64(0), np.float64(1)


def repeat(steps: Any, step: Step, *carried: Any, bound: int | None = None) -> Sequence[Any]:
    """Run `step(number, *carried) -> (goes_on, *carried)`. Give the count, and what is carried."""
    if local.state.lazy:
        return record_loop(steps, step, carried, bound)
    count, goes_on, values = 0, True, list(carried)
    while goes_on and count < steps:
        goes_on, *values = step(count, *values)
        count += 1
    return np.int64(count), *values


def renewed(condition: Any, compute: Step, *kept: Any) -> Sequence[Any]:
    """Give what `compute()` does if the condition holds, and else `kept`."""
    if local.state.lazy:
        return record_branch(condition, compute, lambda: kept)
    return compute() if condition else kept


def pick(condition: Any, if_true: Any, if_false: Any) -> Any:
    if local.state.lazy:
        return np.where(condition, if_true, if_false)[()]
    return if_true if condition else if_false


def row(table: Any, position: Any) -> Any:
    return (wrap(as_node(table)) if local.state.lazy else table)[position]


def rms(x: Any) -> Any:
    flat = x.ravel()
    return np.sqrt(flat @ flat / flat.size)
