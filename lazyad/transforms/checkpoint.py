"""`checkpoint`: recompute a function's intermediates in the backward pass, to save memory."""

from collections.abc import Callable
from functools import wraps
from typing import Any

from lazyad.frontend import scoped
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.state import local, restoring_modes
from lazyad.graph.trees import flatten
from lazyad.ops.checkpoints import enclose
from lazyad.transforms.transformed import transform


@transform
def checkpoint(fun: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that does what `fun` does, and keeps only its results for the gradient.

    The calls that it recorded are run again, and not `fun` itself, so it may draw random numbers.
    """

    @wraps(fun)
    @restoring_modes
    def checkpointed(*args: Any, **kwargs: Any) -> Any:
        given = [item for item in flatten((args, kwargs))[0] if isinstance(item, ArrayNode)]
        if not (given or local.state.scope):
            return fun(*args, **kwargs)
        started = tick()
        result = scoped(fun, frees_dead=False)(*args, **kwargs)
        enclose(flatten(result)[0] + given, started)  # an argument may have been written to
        return result

    return checkpointed
