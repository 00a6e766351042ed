"""Derivatives and batches of a function of nodes, for use while a callback is being recorded.

The transforms need values, and the parameters of a callback have none.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.nodes import Node
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import Form, Recording, as_node, strongly_typed
from lazyad.graph.sweep import differentiated, sweep
from lazyad.ops.batching import Operand, inline_batched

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


def mapped(function: Function, *batches: Any) -> Arrays:
    """Apply a function that reads no value to each row of the batches, all at once."""
    size = len(batches[0])
    with Recording() as recording:
        rows = [recording.parameter(Form(b.shape[1:], b.dtype)) for b in batches]
        given = list(map(as_node, rows))
        results = list(map(as_node, function(*rows)))
    captured = recording.captured(given, results)
    subgraph = recording.close([*given, *captured], results, with_effects=False)
    operands = [Operand(x, True) for x in batches]
    operands += [Operand(strongly_typed(wrap(node)), False) for node in captured]
    return [found.full(size) for found in inline_batched(subgraph, operands, size)]


def pushed_by_transposing(
    function: Function, args: Sequence[Any], positions: Sequence[int], tangents: Sequence[Any]
) -> tuple[Any, Any]:
    """Return a function's one result, and its tangent for each row of the arguments' tangents."""
    results, pull = linearized(function, args, positions)
    # The pullback is linear, so its own pullback is the same at any point.
    return results[0], mapped(linearized(pull, results, [0])[1], *tangents)[0]


def has_node(values: Sequence[Any]) -> bool:
    return any(isinstance(value, ArrayNode) for value in values)
