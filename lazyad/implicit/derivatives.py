"""Derivatives and batches of a function of nodes, for use while a callback is being recorded.

The transforms need values, and the parameters of a callback have none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.arrays import PYTHON_NUMBERS
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.nodes import Node
from lazyad.graph.recomputing import as_recorded
from lazyad.graph.record import apply
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import Form, Recording, as_node
from lazyad.graph.sweep import differentiated, sweep
from lazyad.transforms.batching import Operand, batched

Arrays = list[Any]
Function = Callable[..., Sequence[Any]]


def linearized(
    function: Function, args: Sequence[Any], positions: Sequence[int]
) -> tuple[Arrays, Function]:
    """Return the results, and the map from their cotangents to those of the chosen arguments."""
    level, given = Source(may_share=False), list(args)
    try:
        with modes(allowed=local.state.allowed | level.bit):
            for k in positions:
                given[k] = differentiated(given[k], level)
            ends = [given[k].node for k in positions]
            roots = list(map(as_node, function(*given)))
    finally:
        level.close()

    def pull(*cotangents: Any) -> Arrays:
        seeds: dict[Node, Any] = {}
        for root, seed in zip(roots, cotangents, strict=True):
            seeds[root] = seeds[root] + seed if root in seeds else seed
        found = sweep(seeds, level.bit, on_nodes=True, stop_at=set(ends))
        return [found[end] if end in found else np.zeros(end.shape, end.dtype) for end in ends]

    return list(map(wrap, roots)), pull


def transposed(pull: Function, results: Sequence[Any]) -> Function:
    """Return the map from tangents to tangents. `pull` is linear, so any point will do."""
    return linearized(pull, results, range(len(results)))[1]


def mapped(function: Function, *batches: Any) -> Arrays:
    """Apply a function that reads no value to each row of the batches, all at once."""
    size = len(batches[0])
    with Recording() as recording:
        examples = [recording.parameter(Form(b.shape[1:], b.dtype)) for b in batches]
        found = {x.node: Operand(batch, True) for x, batch in zip(examples, batches)}
        roots = list(map(as_node, function(*examples)))

    def operand(node: Node) -> Operand:
        is_number = not node.sources and type(node.output) in PYTHON_NUMBERS
        return found.get(node) or Operand(node.output if is_number else wrap(node), False)

    for node in recording.calls(roots, with_effects=False):
        operands = list(map(operand, node.inputs))
        with as_recorded(node):
            if any(x.is_batched for x in operands):
                found[node] = Operand(batched(node, operands, size), True)
            else:
                result = apply(node.operator, [x.array for x in operands], node.params)
                found[node] = Operand(result, False)
    return [operand(root).full(size) for root in roots]


def has_node(values: Sequence[Any]) -> bool:
    return any(isinstance(value, ArrayNode) for value in values)
