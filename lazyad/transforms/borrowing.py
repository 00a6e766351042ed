"""A transform's array arguments, which become nodes without being copied."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.errors import located
from lazyad.graph.arrays import as_numeric, detached
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.record import read
from lazyad.ops.aliasing import ReadOnlyError, layout_of

ARRAY_TYPES = frozenset({ndarray, np.memmap})


def as_value(data: Any) -> Any:
    """Return what a leaf holds for an argument: the caller's own array, or a scalar."""
    if type(data) in (float, complex) or (isinstance(data, generic) and data.dtype.kind in "fiubc"):
        return data
    return as_numeric(data, copy=False)


class Loans(list[tuple[Any, ArrayNode, Node]]):
    """The arrays that a call was given, and the nodes that stand for them."""

    def add(self, given: Any, array: Any) -> Any:
        if isinstance(given, (ndarray, ArrayNode)):
            self.append((given, array, array.node))
        return array

    def written(self) -> list[ArrayNode]:
        """List the arrays that were written to, none of which may overlap another argument."""
        found = []
        for given, array, node in self:
            if array.node is node:
                continue
            found.append(array)
            others = [other for other, other_array, _ in self if other_array is not array]
            if any(np.shares_memory(layout_of(given), layout_of(other)) for other in others):
                raise ReadOnlyError(
                    located(
                        "the function writes to an argument that overlaps another argument",
                        "Pass a copy of one of them.",
                    )
                )
        return found

    def end(self, results: Sequence[Any], since: int) -> None:
        """Copy whatever the graph of `results` has borrowed, since it outlives the call."""
        if not any(map(isinstance, results, repeat(ArrayNode))):
            return
        roots = [result.node for result in results if isinstance(result, ArrayNode)]
        lent = [given for given, _, _ in self if isinstance(given, ndarray)]
        for node in ancestors(roots, lambda node: node.serial > since) if lent else ():
            output = node.output
            if type(output) is ndarray and any(np.may_share_memory(output, a) for a in lent):
                node.output = detached(output)


def plain(result: Any) -> Any:
    """Return a node's value for the caller to keep, and anything else as it is."""
    return detached(read(result)) if isinstance(result, ArrayNode) else result
