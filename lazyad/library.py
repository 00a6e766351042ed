"""What lazyad's own libraries of functions share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lazyad.errors import EmptyNodeError
from lazyad.graph.devices import devices_seen
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import placeholder_sources
from lazyad.graph.state import local
from lazyad.graph.trees import tree_map
from lazyad.ops.deferring import awaits_a_feed, deferred, has_open_node
from lazyad.transforms.tape import outside

Function = Callable[..., Any]


def public(function: Function) -> Function:
    """Let a function that is written for arrays and nodes take placeholders and CuPy's arrays."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if placeholder_sources.bits and has_open_node((args, kwargs)):
            return deferred(function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except EmptyNodeError:
            if not awaits_a_feed((args, kwargs)):
                raise
            return deferred(function, args, kwargs)
        # CuPy's arrays have become nodes on the way in.
        is_plain = not (local.state.scope or any(isinstance(arg, ArrayNode) for arg in args))
        return tree_map(outside, result) if devices_seen.any and is_plain else result

    return call
