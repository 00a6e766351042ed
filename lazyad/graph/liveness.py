"""Freeing dead caches inside a transform, whose graph nobody will look into.

A cache is dead once the user holds no array for it and no rule will read it, which each operator
declares in `reads`. Its memory then serves the next result, which is quicker than touching new
pages. Freeing is never a matter of correctness: whoever wants the output after all restores it.
"""

from collections.abc import Container
from math import prod
from weakref import ref

from numpy import ndarray

from lazyad.graph.devices import OnDevice
from lazyad.graph.handles import CachedNode
from lazyad.graph.ledger import VARIABLES
from lazyad.graph.nodes import Node
from lazyad.graph.state import Scope

#: In elements. Watching takes time, so at first only such an array is watched. As a scope goes on,
#: smaller ones add up too: what counts is the size times the number of nodes so far, down to
#: arrays that take little more room than their node, at LARGE >> 7.
LARGE = 1 << 14
_BUDGET = LARGE << 5
_MOST_WATCHED = 16
_ALL = [range(1 << 62)]


def operands_read(node: Node) -> list[Container[int]]:
    """List what each rule that will run reads: 0 is the output, and 1 the first input."""
    operator = node.operator
    reads = operator.reads
    if reads is None or not operator.own_rules:
        return [*_ALL]
    if not operator.rules:
        return [*reads]
    return [read for parent, read in zip(node.inputs, reads) if parent.active]


def free_dead(scope: Scope, array: CachedNode) -> None:
    """Take note of a new result. A trace for the compiler runs no rule on its caches."""
    node, watched, reads = array.node, scope.watched, None
    is_differentiated = node.active and node.inputs and not scope.is_staging
    if watched:
        for operand, parent in enumerate(node.inputs if is_differentiated else (), 1):
            if parent in watched:
                reads = reads or operands_read(node)
                for read in reads:
                    if operand in read:
                        del watched[parent]
                        break
        for old, owners in [*watched.items()]:
            for owner in owners:
                handle = owner.handle and owner.handle()
                if handle is not None and (type(handle) is not CachedNode or handle.node is owner):
                    break
            else:
                old.output = None if old.inputs else old.output
                watched.pop(old, None)
    output = node.output
    if type(output) is ndarray:
        # Even a small view keeps all of its base alive.
        size = output.base.size if type(output.base) is ndarray else output.size
    elif type(output) is OnDevice:
        size = prod(output.shape)
    else:
        return
    if size << 7 < LARGE or size * (node.serial - scope.started) < _BUDGET:
        return
    if node.inputs and node.operator.trusted and not node.active & VARIABLES:
        for read in reads or operands_read(node) if is_differentiated else ():
            if 0 in read:
                return
        watched[node], node.handle = [node], ref(array)
        if len(watched) > _MOST_WATCHED:
            del watched[next(iter(watched))]


def keep_with(scope: Scope | None, node: Node, owner: Node) -> None:
    """Keep a cache for as long as the user holds another node, as a tangent goes with its value."""
    if scope is not None and node in scope.watched:
        owners = scope.watched[node]
        scope.watched[node] = [owner] if owners == [node] else [*owners, owner]
