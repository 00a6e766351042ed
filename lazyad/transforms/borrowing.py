"""A transform's array arguments, which become nodes without being copied."""

from collections.abc import Sequence
from itertools import repeat
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.errors import located
from lazyad.graph.arrays import as_numeric, detached
from lazyad.graph.devices import OnDevice, device_of
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node, ancestors
from lazyad.ops.aliasing import ReadOnlyError, layout_of

ARRAY_TYPES = frozenset({ndarray, np.memmap})
_ALIASING = frozenset({"view", "getitem", "identity", "barrier", "transfer"})


def as_value(data: Any) -> Any:
    """Return what a leaf holds for an argument: the caller's own array, or a scalar."""
    if type(data) in (float, complex) or (isinstance(data, generic) and data.dtype.kind in "fiubc"):
        return data
    return as_numeric(data, copy=False)


class BorrowedArrays(list[tuple[Any, ArrayNode, Node]]):
    """The arrays that a call was given, and the nodes that stand for them."""

    def add(self, given: Any, array: Any) -> Any:
        if isinstance(given, (ndarray, ArrayNode)) or array.node.device:
            self.append((given, array, array.node))
        return array

    def written(self) -> list[ArrayNode]:
        """List the arrays that were written to, none of which may overlap another argument."""
        found = []
        for given, array, node in self:
            if array.node is node:
                continue
            found.append(array)
            others = [
                other
                for other, other_array, other_node in self
                if other_array is not array
                and other_node.device is node.device
                and (
                    node.device is None
                    or isinstance(other, ArrayNode) == isinstance(given, ArrayNode)
                )
            ]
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
        on_device = {node for given, _, node in self if device_of(given)}
        for node in ancestors(roots, lambda node: node.serial > since) if lent or on_device else ():
            output = node.output
            if type(output) is OnDevice:
                is_alias = (
                    node.inputs
                    and node.operator.family in _ALIASING
                    and node.inputs[0] in on_device
                )
                if is_alias or node in on_device:
                    on_device.add(node)
                    node.output = output.copy()
            elif type(output) is ndarray and any(np.may_share_memory(output, a) for a in lent):
                node.output = detached(output)
