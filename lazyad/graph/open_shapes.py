"""Calls that cannot be taken apart until a placeholder is fed, and so are recorded whole.

Such a node has no shape of its own. It has a *trial* for each of two made-up sizes, recorded
lazily, and an axis on which the trials differ is open.
"""

import warnings
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from math import prod
from operator import itemgetter
from typing import Any

import numpy as np

from lazyad.errors import EmptyNodeError, UnsupportedError, located, user_location
from lazyad.graph.handles import ArrayNode, CachedNode, as_operand, attach
from lazyad.graph.nodes import Node, Open, empty_leaf, leaf
from lazyad.graph.operators import Operator
from lazyad.graph.state import Scope, local, modes

#: They have many divisors, so that most reshapes go through.
TRIAL_SIZES = 120, 240
_LARGEST_MADE_UP = 1 << 20


def _tried(expand: Callable[..., Any], inputs: Sequence[Node], trial: int) -> Any:
    """Return what a call gives on the trials of one size, or None if that cannot be told yet."""
    if any(node.open and not node.open.trials for node in inputs):
        return None
    nodes = [node.open.trials[trial] if node.open else node for node in inputs]
    guesses = local.state.guesses
    try:
        with modes(lazy=True, is_trial=True), np.errstate(all="ignore"):
            return expand(*map(as_operand, nodes))
    except EmptyNodeError:
        return None
    except Exception:
        # The trial size or a guessed answer may be to blame, so the error waits for the feed.
        is_open = any(node.open and None in node.open.shape for node in inputs)
        if is_open or local.state.guesses > guesses:
            return None
        raise


def _outline(expand: Callable[..., Any], inputs: Sequence[Node]) -> Any:
    """Run a call that needs values on made-up ones, only to see how many results it has."""
    nodes = [node.open.trials[0] if node.open and node.open.trials else node for node in inputs]
    if any(x.shape is None or prod(x.shape) > _LARGEST_MADE_UP for x in nodes):
        return None
    made_up = [x if x.computed else leaf(np.ones(x.shape, x.dtype)) for x in nodes]
    with suppress(Exception), warnings.catch_warnings(action="ignore"), modes(scope=Scope()):
        return expand(*map(as_operand, made_up))
    return None


def record_whole(
    operator: Operator,
    expand: Callable[..., Any],
    inputs: Sequence[Node],
    params: Mapping[str, Any],
) -> Any:
    """Record a call, which `expand` makes on arrays that stand for its inputs."""
    trials = [_tried(expand, inputs, trial) for trial in range(len(TRIAL_SIZES))]
    trials = trials if all(trial is not None for trial in trials) else []
    first = trials[0] if trials else _outline(expand, inputs)
    if not isinstance(first, tuple | list):
        return open_node(operator, Open(expand, _trial_nodes(trials)), inputs, params)
    if any(len(trial) != len(first) for trial in trials):
        cause = f"how many results {operator.name} has depends on an open size"
        raise UnsupportedError(located(cause, "Give the placeholder that size."))
    joined = open_node(operator, Open(expand, ()), inputs, params).node
    calls = [
        Open(itemgetter(k), _trial_nodes([trial[k] for trial in trials])) for k in range(len(first))
    ]
    parts = [open_node(operator, call, [joined], params) for call in calls]
    return getattr(type(first), "_make", type(first))(parts)


def _trial_nodes(results: Sequence[Any]) -> tuple[Node, ...]:
    nodes = tuple(x.node if isinstance(x, ArrayNode) else leaf(x) for x in results)
    return nodes if all(type(x.shape) is tuple for x in nodes) else ()


def open_node(
    operator: Operator, call: Open, inputs: Sequence[Node], params: Mapping[str, Any]
) -> Any:
    node, handle = empty_leaf(None, None, None), CachedNode()
    node.operator, node.inputs, node.params = operator, tuple(inputs), params
    node.open, node.location = call, user_location()
    for parent in inputs:
        node.sources |= parent.sources
        node.active |= parent.active & local.state.allowed
    attach(handle, node)
    return handle
