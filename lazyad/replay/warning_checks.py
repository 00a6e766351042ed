"""Guards that make a plan decline where NumPy would warn, for when warnings are exceptions."""

from collections.abc import Iterable, Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from lazyad.errors import user_location
from lazyad.graph.guards import GUARD
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node
from lazyad.graph.record import apply
from lazyad.graph.state import Scope, modes
from lazyad.replay.limits import MOST_CHECKED_CALLS

_SILENT = """negative positive absolute fabs sign conjugate copysign maximum minimum fmax fmin floor
ceil trunc rint heaviside tanh arctan arctan2 arcsinh"""
_INTEGER_DIVISIONS = (np.floor_divide, np.remainder, np.fmod)


def _where_it_warns(node: Node) -> Any:
    ufunc = node.operator.ufunc or node.operator.function
    name = getattr(ufunc, "__name__", "")
    if not isinstance(ufunc, np.ufunc) or getattr(np, name, None) is not ufunc:
        return None
    result, operands = wrap(node), list(map(wrap, node.inputs))
    if node.dtype.kind not in "fc":
        return operands[1] == 0 if ufunc in _INTEGER_DIVISIONS else None
    if name in _SILENT.split():
        return None
    # A NaN or an inf that is only passed on raises no flag.
    invalid = reduce(and_, (~np.isnan(x) for x in operands), np.isnan(result))
    return invalid | reduce(and_, map(np.isfinite, operands), np.isinf(result))


def _are_finite(nodes: Iterable[Node]) -> Any:
    inexact = (wrap(node) for node in nodes if node.dtype.kind in "fc")
    return reduce(and_, (np.all(np.isfinite(x)) for x in inexact), np.True_)


def warning_checks(
    nodes: Iterable[Node], inputs: Sequence[Node], outputs: Sequence[Node]
) -> list[Node]:
    """Record a guard for each elementwise call that may overflow or give an invalid value.

    So many guards would keep a long trace from being compiled as loops. There, one guard tells
    whether finite inputs have given finite outputs.
    """
    calls = [node for node in nodes if node.inputs and node.operator.family == "elementwise"]
    if not calls:
        return []
    with modes(scope=Scope(is_staging=True), lazy=True, allowed=0):
        if len(calls) > MOST_CHECKED_CALLS:
            found = [_are_finite(inputs) & ~_are_finite(outputs)]
        else:
            found = list(map(_where_it_warns, calls))
        failures = [np.any(warns) for warns in found if isinstance(warns, ArrayNode)]
    settings = {"expected": np.False_, "location": user_location()}
    # A guard has no rule for its shape, so a staging scope would compute it at once.
    with modes(scope=None, lazy=True):
        guards = [apply(GUARD, (failed,), settings).node for failed in failures]
    for guard in guards:
        guard.shape, guard.dtype, guard.guards = (), np.dtype(bool), ()
    return guards
