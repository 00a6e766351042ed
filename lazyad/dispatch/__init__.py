"""What makes a node behave as an ndarray. Importing this package adds that to the node classes."""

from lazyad.dispatch import exits, methods, operators, protocols
from lazyad.dispatch.sequence_slot import hide_sequence_slot
from lazyad.graph.handles import ArrayNode

__all__ = ["exits", "methods", "operators", "protocols"]

hide_sequence_slot(ArrayNode)
