"""Recording a checkpoint's calls a second time, so that a compiled gradient recomputes them too."""

from typing import Any

from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.operators import Method
from lazyad.graph.record import apply
from lazyad.graph.state import local, modes


def barrier(x: Any) -> Any:
    """The identity, but the compiler does not see that what follows it was computed before."""
    return x


BARRIER = Method(barrier)
BARRIER.forward, BARRIER.family, BARRIER.trusted = barrier, "barrier", True
BARRIER.rules, BARRIER.own_rules = (lambda g, y, x: g,), True
BARRIER.infer = lambda x: (x.shape, x.dtype)


def as_recorded(node: Node) -> Any:
    """Return a context in which redoing a node stops the gradients that it stopped."""
    stopped = 0
    for parent in node.inputs:
        stopped |= parent.active & ~node.active
    return modes(allowed=local.state.allowed & ~stopped)


class Twins:
    def __init__(self) -> None:
        self.known: dict[Node, Any] = {}

    def _operand(self, node: Node) -> Any:
        if node not in self.known:
            is_array = node.sources and type(node.shape) is tuple and node.shape
            self.known[node] = apply(BARRIER, (wrap(node),)) if is_array else wrap(node)
        return self.known[node]

    def of(self, wanted: Node) -> Node:
        """Return the twin of a node whose cache a checkpoint drops, and any other node as it is."""
        if not wanted.is_transient:
            return wanted
        if wanted not in self.known:
            for node in ancestors([wanted], lambda n: n.is_transient and n not in self.known):
                operands = [self._operand(parent) for parent in node.inputs]
                with as_recorded(node):
                    self.known[node] = apply(node.operator, operands, node.params)
        twin = self.known[wanted]
        return twin.node if isinstance(twin, ArrayNode) else wanted
