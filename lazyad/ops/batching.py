"""Batching: a recorded call, made again on arrays with a leading axis of examples.

An operator's own `batch_rule` comes first, then the rule of its family. Any other is called once
for each example.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.arrays import stand_in
from lazyad.graph.cache import Recipe
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted
from lazyad.graph.record import apply, unpack
from lazyad.graph.rewriting import again
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import AS_NUMBER, Subgraph, emit
from lazyad.ops.arithmetic import cast
from lazyad.ops.indexing import ARRAY, block_position
from lazyad.ops.markers import checked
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
Call = Node | Recipe
_NEVER_RAISE = np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute


def _redo(call: Call, arrays: Sequence[Any], **changes: Any) -> Any:
    return unpack(apply(call.operator, arrays, {**call.params, **changes}))


def _as_python_would(call: Call, arrays: Sequence[Any]) -> Any:
    """Python's own arithmetic raises where NumPy's gives inf or NaN."""
    ufunc = call.operator.ufunc
    if call.operator is AS_NUMBER:
        return arrays[0]
    # In arithmetic a Python bool is an int.
    arrays = [cast(x, call.dtype) if getattr(x, "dtype", None) == np.bool_ else x for x in arrays]
    with np.errstate(all="ignore"):
        result = ufunc(*arrays)
    if ufunc in _NEVER_RAISE or call.dtype.kind not in "fc":
        return result
    fails = ~np.isfinite(result)
    for array in arrays:
        fails = fails & np.isfinite(array)
    message = f"{call.operator.name} is not defined, or overflows, for one of the examples"
    return checked(result, fails, ValueError, message)


def _elementwise(call: Call, operands: Operands, size: int) -> Any:
    rank = len(call.shape[0] if type(call.shape) is list else call.shape)
    arrays = [operand.padded(rank) for operand in operands]
    is_python = call.operator.family == "python"
    result = _as_python_would(call, arrays) if is_python else _redo(call, arrays)
    # A batch of Python floats is an array, which no longer adapts to the other operands' dtype.
    return result if type(result) is tuple else cast(result, call.dtype)


def _view(call: Call, operands: Operands, size: int) -> Any:
    (operand,), function = operands, call.operator.function
    if function is np.transpose:
        return _redo(call, [operand.array], axes=(0, *(axis + 1 for axis in call.params["axes"])))
    if function is np.reshape:
        return _redo(call, [operand.array], shape=(size, *call.shape))
    return (
        operand.full(size, call.shape)
        if function is np.broadcast_to
        else _redo(call, [operand.array])
    )


def _indexing(call: Call, operands: Operands, size: int) -> Any:
    count = 1 + call.operator.in_place
    base, arrays, index = operands[0], operands[count:], call.params["index"]
    given = [base.full(size)]
    if count == 2:
        example = np.broadcast_to(False, call.shape)
        positions = (stand_in(np.shape(x)[is_batched:], np.intp) for x, is_batched in arrays)
        part = example[tuple(next(positions) if item is ARRAY else item for item in index)]
        given.append(operands[1].full(size, part.shape))
    if not any(array.is_batched or array.rank for array in arrays):
        return _redo(call, given + [array.array for array in arrays], index=(slice(None), *index))
    # With the batch as one more index array, the arrays' axes always come first.
    rank, first = max(array.rank for array in arrays), block_position(index, base.rank)
    in_front, in_place = range(1, 1 + rank), range(1 + first, 1 + first + rank)
    given[1:] = [np.moveaxis(value, in_place, in_front) for value in given[1:]]
    given += [np.arange(size).reshape(-1, *(1,) * rank), *(array.padded(rank) for array in arrays)]
    result = _redo(call, given, index=(ARRAY, *index))
    return result if count == 2 else np.moveaxis(result, in_front, in_place)


def _along_axis(call: Call, operands: Operands, size: int) -> Any:
    return _redo(call, [operand.full(size) for operand in operands], axis=call.params["axis"] + 1)


def _reduction(call: Call, operands: Operands, size: int) -> Any:
    rank = operands[0].rank
    axes = axes_of(rank, call.params.get("axis")) if rank else ()
    return _redo(call, [operands[0].array], axis=tuple(axis + 1 for axis in axes))


def _on_stacks(call: Call, operands: Operands, size: int) -> Any:
    rank = max(operand.rank for operand in operands)
    return _redo(call, [operand.padded(rank) for operand in operands])


def _matmul(call: Call, operands: Operands, size: int) -> Any:
    a, b = operands
    if b.rank == 1 and not a.is_batched and a.rank <= 2:  # one product, and not one per example
        return b.array @ a.array.T
    if not b.is_batched and b.rank <= 2:
        return a.array @ b.array
    a = a if a.rank > 1 else Operand(a.array[..., None, :], a.is_batched)
    b = b if b.rank > 1 else Operand(b.array[..., None], b.is_batched)
    return np.reshape(_on_stacks(call, [a, b], size), (size, *call.shape))


def _one_by_one(call: Call, operands: Operands, size: int) -> Any:
    examples = ([x[k] if is_batched else x for x, is_batched in operands] for k in range(size))
    results = [unpack(again(call, example)) for example in examples]
    if type(call.shape) is not list:
        return np.stack(results) if size else np.empty((0, *call.shape), call.dtype)
    forms = enumerate(zip(call.shape, call.dtype))
    return tuple(
        np.stack([r[k] for r in results]) if size else np.empty((0, *shape), dtype)
        for k, (shape, dtype) in forms
    )


def _search(call: Call, operands: Operands, size: int) -> Any:
    table, keys = operands
    if table.is_batched:
        return _one_by_one(call, operands, size)
    return _redo(call, [table.array, keys.array])


_RULES: dict[str | None, Callable[[Call, Operands, int], Any]] = {
    "elementwise": _elementwise,
    "python": _elementwise,
    "view": _view,
    "getitem": _indexing,
    "write": _indexing,
    "reduction": _reduction,
    "matmul": _matmul,
    "search": _search,
    "pick": lambda call, operands, size: operands[0].array[call.params["position"]],
    **dict.fromkeys(["join", "scan", "position", "ranking"], _along_axis),
    **dict.fromkeys(["identity", "barrier", "transfer", "trace", "fourier", "stacked"], _on_stacks),
    **dict.fromkeys(["solve", "triangular_solve", "inv", "det", "slogdet"], _on_stacks),
    **dict.fromkeys(["cofactors", "cholesky", "eigh", "svd"], _on_stacks),
}


def batched(call: Call, operands: Operands, size: int) -> Any:
    """Make a call on batches, and return the batch of its results."""
    operator = call.operator
    if operator.batch_rule is not None:
        arrays, flags = zip(*operands, strict=True)
        return unpack(operator.batch_rule(flags, size, *arrays, **call.params))
    is_elementwise = isinstance(operator, Broadcasted)
    rule = _elementwise if is_elementwise else _RULES.get(operator.family, _one_by_one)
    return rule(call, operands, size)


def inline_batched(subgraph: Subgraph, operands: Operands, size: int) -> list[Operand]:
    """Record a subgraph's calls on batches. What depends on none of them stays unbatched."""

    def step(call: Any, operands: Operands) -> Operand:
        if not any(operand.is_batched for operand in operands):
            return Operand(emit(call, [operand.array for operand in operands]), False)
        with modes(allowed=0 if call.stops_gradient else local.state.allowed):
            return Operand(batched(call.recipe, operands, size), True)

    return subgraph.walk(operands, step, lambda literal: Operand(literal, False))
