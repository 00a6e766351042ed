"""`vmap`: trace a function on one example, and redo that graph on all examples at once."""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.frontend import scoped
from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric
from lazyad.graph.cache import refresh
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, tick
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.recomputing import as_recorded
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.trees import flatten, spread_prefix, unflatten
from lazyad.ops.aliasing import node_of
from lazyad.ops.indexing import GETITEM
from lazyad.transforms.batching import Operand, batched
from lazyad.transforms.borrowing import BorrowedArrays
from lazyad.transforms.tape import borrowed, outside
from lazyad.transforms.transformed import transform

Function = Callable[..., Any]


def _example(batch: Any, level: Source) -> Any:
    """Return a leaf that holds the first example, and takes gradients as the batch does."""
    refresh(batch.node)
    batch.node.is_donatable = False
    values = batch.node.output
    if not len(batch):
        values = np.ones((1, *values.shape[1:]), values.dtype)
    device = batch.node.device
    first = device.run(GETITEM, values, index=(0,)) if device else values[0]
    return wrap(leaf(first, level, batch.node.active))


def _unbatched(node: Node) -> Operand:
    is_number = not node.sources and type(node.output) in PYTHON_NUMBERS
    return Operand(node.output if is_number else wrap(node), False)


def _redone(batches: dict[Node, Any], roots: Sequence[Node], since: int, size: int) -> bool:
    """Add the batch of every node that depends on one. Fail if Python has read such a node."""
    guards = scope.guards if (scope := local.state.scope) else ()
    order = ancestors([*roots, *guards], lambda node: node.serial > since)
    varying = set(batches)
    for node in order:
        if not varying.isdisjoint(node.inputs):
            if node.is_guard:
                return False
            varying.add(node)
    last_uses = {parent: node for node in order if node in varying for parent in node.inputs}
    for node in order:
        if node in varying and node.inputs:
            operands = [
                Operand(batches[p], True) if p in varying else _unbatched(p) for p in node.inputs
            ]
            with as_recorded(node):
                batches[node] = batched(node, operands, size)
            for parent in set(node.inputs).difference(roots):
                if last_uses[parent] is node:
                    batches.pop(parent, None)
    return True


def _mapped(
    fun: Callable[[Sequence[Any]], Any], batches: Sequence[Any], size: int
) -> tuple[list[Operand], Any]:
    level, started = Source(may_share=False), tick()
    try:
        examples = [_example(batch, level) for batch in batches]
        found = {example.node: batch for example, batch in zip(examples, batches)}
        leaves, outline = flatten(fun(examples))
        roots = [node_of(item) for item in leaves]
    finally:
        level.close()
    if _redone(found, roots, started, size):
        return [
            Operand(found[root], True) if root in found else _unbatched(root) for root in roots
        ], outline
    # The function branches on its example, so each example has to take its own path.
    results = [flatten(fun([batch[k].copy() for batch in batches]))[0] for k in range(size)]
    columns = (
        [np.stack(column) for column in zip(*results)]
        if size
        else [np.empty((0, *r.shape), r.dtype) for r in roots]
    )
    return [Operand(column, True) for column in columns], outline


@transform
def vmap(
    fun: Function, in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Function:
    """Return a function that applies `fun` along an axis of its arguments, and stacks the results.

    An axis is an int, None for what is not mapped, or containers of those, nested as the values.
    Keyword arguments are mapped along their first axis.
    """

    @wraps(fun)
    def mapped(*args: Any, **kwargs: Any) -> Any:
        leaves, outline = flatten((args, kwargs))
        axes = spread_prefix(
            (tuple(in_axes) if isinstance(in_axes, list) else in_axes, 0), outline, "in_axes"
        )
        borrowings, started = BorrowedArrays(), tick()
        with modes(lazy=False, scope=local.state.scope or Scope(prunes=True)):
            batches = []
            for item, axis in zip(leaves, axes):
                if axis is not None:
                    array = borrowed(
                        item if isinstance(item, ArrayNode) else as_numeric(item, copy=False),
                        borrowings,
                    )
                    batches.append(
                        np.moveaxis(array, normalize_axis_index(axis, array.ndim, "in_axes"), 0)
                    )
            sizes = {len(batch) for batch in batches} | (
                {axis_size} if axis_size is not None else set()
            )
            if len(sizes) != 1:
                raise ValueError(f"vmap needs mapped axes of one length, but has {sorted(sizes)}")
            (size,) = sizes

            def on_example(examples: Sequence[Any]) -> Any:
                rest = iter(examples)
                given = [
                    borrowed(x, borrowings) if axis is None else next(rest)
                    for x, axis in zip(leaves, axes)
                ]
                args, kwargs = unflatten(outline, given)
                return scoped(fun)(*args, **kwargs)

            operands, result_outline = _mapped(on_example, batches, size)
            results = []
            for operand, axis in zip(operands, spread_prefix(out_axes, result_outline, "out_axes")):
                if axis is None and operand.is_batched:
                    raise ValueError("out_axes is None for a result that differs between examples")
                stacked = (
                    operand.array if axis is None else np.moveaxis(operand.full(size), 0, axis)
                )
                results.append(stacked if axis is None else np.copy(stacked))
        results = [outside(result) for result in results]
        borrowings.end(results, started)
        return unflatten(result_outline, results)

    return mapped
