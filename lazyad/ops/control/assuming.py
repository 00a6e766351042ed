"""What a captured loop or branch takes for granted. If it fails, Python runs the code instead."""

from typing import Any

from lazyad.errors import GuardError
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import apply
from lazyad.graph.subgraphs import strongly_typed
from lazyad.ops.declare import primitive


def assumption(holds: Any) -> Any:
    if not holds:
        raise GuardError(
            "a captured loop or branch has met a case that only Python can handle, such as a raise "
            "statement. Build the graph again, or use lazyad.jit, which traces again."
        )
    return holds


ASSUME = primitive(assumption, "assume", lambda x: ((), x.dtype), can_raise=lambda _: True)


def assume(holds: Any) -> None:
    if isinstance(holds, ArrayNode):
        apply(ASSUME, (strongly_typed(holds),))
    else:
        assumption(holds)
