"""Putting off a whole function until the placeholders among its arguments are fed."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import placeholder_sources
from lazyad.graph.open_shapes import record_whole
from lazyad.graph.operators import Method
from lazyad.graph.state import local
from lazyad.ops.aliasing import node_of
from lazyad.ops.gradient_free import arrays_in, with_arrays


def _nodes_in(data: Any) -> list[Any]:
    return [array.node for array in arrays_in(data) if isinstance(array, ArrayNode)]


def has_open_node(data: Any) -> bool:
    return any(node.open for node in _nodes_in(data))


def awaits_a_feed(data: Any) -> bool:
    if local.state.is_trial:  # the call that is being tried has been put off already
        return False
    return any(
        node.sources & placeholder_sources.bits and not node.computed for node in _nodes_in(data)
    )


def deferred(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    run: Callable[..., Any] | None = None,
) -> Any:
    """Record a call as one node. `run` makes the call, if it takes more than `function` does."""
    expand = with_arrays(run or function, tuple(args), dict(kwargs))
    inputs = list(map(node_of, arrays_in((tuple(args), dict(kwargs)))))
    settings = {key: value for key, value in kwargs.items() if not arrays_in(value)}
    return record_whole(Method(function), expand, inputs, settings)
