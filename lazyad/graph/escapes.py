"""Nodes that outlive the transform in which they were made, such as a logged loss.

Once the outermost transform has returned, nothing can differentiate or replay them. So they become
constants: they let go of their graph, and of the transform's bit, which a later one will reuse.
"""

from collections.abc import Iterator, Sequence
from operator import call
from typing import Any
from weakref import ref

from numpy import array, ndarray

from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node, make_leaf
from lazyad.graph.state import Scope


def survivors(references: Sequence[Any]) -> Iterator[Node]:
    """Yield, from the newest, the nodes that are still alive when their turn comes."""
    return filter(None, map(call, reversed(references)))


def keep_graph_for(user: Any, scope: Scope) -> None:
    """Leave a scope's graph whole if this object, such as a pullback, outlives the scope."""
    if scope.recorded is not None:
        scope.recorded.append(ref(user))


def _needs_graph(survivor: Any) -> bool:
    return (
        type(survivor) is not Node or bool(survivor.sources & ledger.live) or not survivor.computed
    )


def make_escapes_constant(scope: Scope) -> None:
    """Call this after the transform has dropped its own references, so that only escapes remain."""
    references, scope.recorded, scope.guards = scope.recorded or (), None, ()
    scope.watched.clear()
    scope.effects.clear()
    if not any(map(call, references)):
        return
    if any(map(_needs_graph, survivors(references))):
        return  # as when a graph of Variables goes on from here
    # A node that forgets its inputs frees them, so most of an escape's graph is never visited.
    for node in survivors(references):
        output = node.output
        if type(output) is ndarray and (output.base is not None or node.source is not None):
            node.output = array(output)  # it may be the caller's, or keep a larger array alive
        if output is not None:
            make_leaf(node)
        node.sources = node.active = 0
        node.source, node.guards, node.is_donatable = None, (), False
