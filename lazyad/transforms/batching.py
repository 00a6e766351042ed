"""Batching rules, one per family of ops: a recorded call, redone with a leading batch axis."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted
from lazyad.graph.record import apply, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.indexing import ARRAY, block_position
from lazyad.ops.reductions import axes_of


class Operand(NamedTuple):
    array: Any
    is_batched: bool

    @property
    def rank(self) -> int:
        """The number of axes of one example."""
        return int(np.ndim(self.array)) - self.is_batched

    def padded(self, rank: int) -> Any:
        """Return the array in a form that broadcasts against batches of this rank."""
        missing = rank - self.rank if self.is_batched else 0
        return self.array[(slice(None), *(None,) * missing)] if missing else self.array

    def full(self, size: int, shape: tuple[int, ...] | None = None) -> Any:
        """Return the array with the batch axis, and each example broadcast to `shape`."""
        shape = np.shape(self.array)[self.is_batched :] if shape is None else shape
        array = self.array
        if self.rank > len(shape):  # a written value may have leading axes of length 1
            array = np.reshape(
                array, (size,) * self.is_batched + np.shape(array)[np.ndim(array) - len(shape) :]
            )
        array = Operand(array, self.is_batched).padded(len(shape))
        return (
            array if np.shape(array) == (size, *shape) else np.broadcast_to(array, (size, *shape))
        )


Operands = Sequence[Operand]


def _redo(node: Node, arrays: Sequence[Any], **changes: Any) -> Any:
    return unpack(apply(node.operator, arrays, {**node.params, **changes}))


def _elementwise(node: Node, operands: Operands, size: int) -> Any:
    rank = len(node.shape[0] if type(node.shape) is list else node.shape)
    arrays = [operand.padded(rank) for operand in operands]
    # A batch of Python floats is an array, which no longer adapts to the other operands' dtype.
    result = (
        node.operator.ufunc(*arrays) if node.operator.family == "python" else _redo(node, arrays)
    )
    return result if type(result) is tuple else cast(result, node.dtype)


def _view(node: Node, operands: Operands, size: int) -> Any:
    (operand,), function = operands, node.operator.function
    if function is np.transpose:
        return _redo(node, [operand.array], axes=(0, *(axis + 1 for axis in node.params["axes"])))
    if function is np.reshape:
        return _redo(node, [operand.array], shape=(size, *node.shape))
    return (
        operand.full(size, node.shape)
        if function is np.broadcast_to
        else _redo(node, [operand.array])
    )


def _indexing(node: Node, operands: Operands, size: int) -> Any:
    count = 1 + node.operator.in_place
    base, arrays, index = operands[0], operands[count:], node.params["index"]
    given = [base.full(size)]
    if count == 2:
        example = np.broadcast_to(False, node.shape)
        positions = iter(np.zeros(parent.shape, np.intp) for parent in node.inputs[count:])
        part = example[tuple(next(positions) if item is ARRAY else item for item in index)]
        given.append(operands[1].full(size, part.shape))
    if not arrays:
        return _redo(node, given, index=(slice(None), *index))
    # With the batch as one more index array, the arrays' axes always come first.
    rank, first = max(array.rank for array in arrays), block_position(index, base.rank)
    in_front, in_place = range(1, 1 + rank), range(1 + first, 1 + first + rank)
    given[1:] = [np.moveaxis(value, in_place, in_front) for value in given[1:]]
    given += [np.arange(size).reshape(-1, *(1,) * rank), *(array.padded(rank) for array in arrays)]
    result = _redo(node, given, index=(ARRAY, *index))
    return result if count == 2 else np.moveaxis(result, in_front, in_place)


def _along_axis(node: Node, operands: Operands, size: int) -> Any:
    return _redo(node, [operand.full(size) for operand in operands], axis=node.params["axis"] + 1)


def _reduction(node: Node, operands: Operands, size: int) -> Any:
    rank = operands[0].rank
    axes = axes_of(rank, node.params.get("axis")) if rank else ()
    return _redo(node, [operands[0].array], axis=tuple(axis + 1 for axis in axes))


def _on_stacks(node: Node, operands: Operands, size: int) -> Any:
    rank = max(operand.rank for operand in operands)
    return _redo(node, [operand.padded(rank) for operand in operands])


def _matmul(node: Node, operands: Operands, size: int) -> Any:
    a, b = operands
    if b.rank == 1 and not a.is_batched and a.rank <= 2:  # one product, and not one per example
        return b.array @ a.array.T
    if not b.is_batched and b.rank <= 2:
        return a.array @ b.array
    a = a if a.rank > 1 else Operand(a.array[..., None, :], a.is_batched)
    b = b if b.rank > 1 else Operand(b.array[..., None], b.is_batched)
    return np.reshape(_on_stacks(node, [a, b], size), (size, *node.shape))


def _one_by_one(node: Node, operands: Operands, size: int) -> Any:
    results = [
        _redo(node, [x[k] if is_batched else x for x, is_batched in operands]) for k in range(size)
    ]
    if type(node.shape) is not list:
        return np.stack(results) if size else np.empty((0, *node.shape), node.dtype)
    forms = enumerate(zip(node.shape, node.dtype))
    return tuple(
        np.stack([r[k] for r in results]) if size else np.empty((0, *shape), dtype)
        for k, (shape, dtype) in forms
    )


def _search(node: Node, operands: Operands, size: int) -> Any:
    table, keys = operands
    if table.is_batched:
        return _one_by_one(node, operands, size)
    return _redo(node, [table.array, keys.array])


_RULES: dict[str | None, Callable[[Node, Operands, int], Any]] = {
    "elementwise": _elementwise,
    "python": _elementwise,
    "view": _view,
    "getitem": _indexing,
    "write": _indexing,
    "reduction": _reduction,
    "matmul": _matmul,
    "search": _search,
    "pick": lambda node, operands, size: operands[0].array[node.params["position"]],
    **dict.fromkeys(["join", "scan", "position", "ranking"], _along_axis),
    **dict.fromkeys(["identity", "barrier", "transfer", "trace", "fourier", "stacked"], _on_stacks),
    **dict.fromkeys(["solve", "triangular_solve", "inv", "det", "slogdet"], _on_stacks),
    **dict.fromkeys(["cofactors", "cholesky", "eigh", "svd"], _on_stacks),
}


def batched(node: Node, operands: Operands, size: int) -> Any:
    """Apply a node's operator to batches. One with no rule is called for each example."""
    is_elementwise = isinstance(node.operator, Broadcasted)
    rule = _elementwise if is_elementwise else _RULES.get(node.operator.family, _one_by_one)
    return rule(node, operands, size)
