"""What lazyad's own libraries of functions share."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lazyad.errors import EmptyNodeError
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import ledger
from lazyad.graph.state import local
from lazyad.ops.deferring import awaits_a_feed, deferred, has_open_node
from lazyad.transforms.tape import outside
from lazyad.transforms.trees import tree_map

Function = Callable[..., Any]


def public(function: Function) -> Function:
    """Let a function that is written for arrays and nodes take placeholders and CuPy's arrays."""

    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if ledger.placeholders and has_open_node((args, kwargs)):
            return deferred(function, args, kwargs)
        try:
            result = function(*args, **kwargs)
        except EmptyNodeError:
            if not awaits_a_feed((args, kwargs)):
                raise
            return deferred(function, args, kwargs)
        # CuPy's arrays have become nodes on the way in.
        is_plain = not (local.state.scope or any(isinstance(arg, ArrayNode) for arg in args))
        return tree_map(outside, result) if ledger.has_devices and is_plain else result

    return call
