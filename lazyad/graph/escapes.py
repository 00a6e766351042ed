"""Nodes that outlive the transform in which they were made, such as a logged loss.

Once the outermost transform has returned, nothing can differentiate or replay them. So they become
constants: they let go of their graph, and of the transform's bit, which a later one will reuse.
"""

from collections.abc import Iterator, Sequence
from operator import call
from typing import Any

from numpy import array, ndarray

from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node, make_leaf
from lazyad.graph.state import Scope


def survivors(references: Sequence[Any]) -> Iterator[Node]:
    """Yield, from the newest, the nodes that are still alive when their turn comes."""
    return filter(None, map(call, reversed(references)))


def make_escapes_constant(scope: Scope) -> None:
    """Call this after the transform has dropped its own references, so that only escapes remain."""
    references, scope.recorded, scope.guards = scope.recorded or (), None, ()
    scope.watched.clear()
    scope.effects.clear()
    if not any(map(call, references)):
        return
    if any(node.sources & ledger.live or not node.computed for node in survivors(references)):
        return  # a graph of Variables goes on from here
    # A node that forgets its inputs frees them, so most of an escape's graph is never visited.
    for node in survivors(references):
        output = node.output
        if type(output) is ndarray and (output.base is not None or node.source is not None):
            node.output = array(output)  # it may be the caller's, or keep a larger array alive
        if output is not None:
            make_leaf(node)
        node.sources = node.active = 0
        node.source, node.guards, node.is_donatable = None, (), False
