"""Nodes that are in no graph: the calls of a subgraph, and the two parts of a complex node."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from lazyad.errors import Location


@dataclass(eq=False, slots=True)
class StandIn:
    """Has the fields of a Node that a lowering reads."""

    shape: Any
    dtype: Any
    operator: Any = None
    params: Mapping[str, Any] = field(default_factory=dict)
    inputs: tuple[Any, ...] = ()
    location: Location | None = None
    device: Any = None
    #: The value of a constant, whose `sources` are 0.
    output: Any = None
    sources: int = 1
    is_guard: bool = False


def like(node: Any, **changes: Any) -> Any:
    """Return a stand-in that makes the same call as a node or a recipe, on no inputs yet."""
    names = "shape", "dtype", "operator", "params", "location", "device"
    return StandIn(**{name: getattr(node, name) for name in names} | changes)
