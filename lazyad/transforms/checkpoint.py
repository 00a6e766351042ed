"""`checkpoint`: recompute a function's intermediates in the backward pass, to save memory."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lazyad.frontend import scoped
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.nodes import ancestors
from lazyad.graph.state import local
from lazyad.graph.trees import flatten
from lazyad.transforms.transformed import transform


@transform
def checkpoint(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that does what `fun` does, and keeps only its results for the gradient.

    The calls that it recorded are run again, and not `fun` itself, so it may draw random numbers.
    """

    @wraps(fun)
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        given = [item for item in flatten((args, kwargs))[0] if isinstance(item, ArrayNode)]
        if not (given or local.state.scope):
            return fun(*args, **kwargs)
        started = tick()
        result = scoped(fun, prunes=False)(*args, **kwargs)
        # An argument that was written to is a result too.
        kept = {item.node for item in flatten(result)[0] + given if isinstance(item, ArrayNode)}
        for node in ancestors(kept, lambda node: node.serial > started):
            is_array = type(node.shape) is tuple and node.shape != ()
            if is_array and node.inputs and node.computed and node not in kept:
                node.is_transient, node.output = True, None
        if scope := local.state.scope:  # recomputing starts from these, so they may not be pruned
            scope.watched[:] = [node for node in scope.watched if node not in kept]
        return result

    return checkpointed
