"""How each family of operators becomes tensors. An op declares its family in `ops/`.

A lowering takes the `Lowering` in progress and a node, and returns the node's tensor, or a list of
them if it has several outputs. It raises NoLoweringError to let the node run through NumPy.
"""

from collections.abc import Callable
from math import prod
from typing import TYPE_CHECKING, Any

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.tensors import BOOL, INDEX, Tensor
from lazyad.compiler.lowering import linear_algebra, python_numbers, regions
from lazyad.compiler.lowering.elementwise import (
    NoLoweringError,
    Symbol,
    apply_ufunc,
    converted,
    select,
    tensors_of,
)
from lazyad.compiler.lowering.subscripts import lower_read, lower_search, lower_write
from lazyad.graph.arrays import Shape
from lazyad.graph.nodes import Node, number_type
from lazyad.ops.indexing import LAST_WRITES

if TYPE_CHECKING:
    from lazyad.compiler.lowering.nodes import Lowering

Lower = Callable[["Lowering", Node], Any]

_FOLDS = {"logical_or": "maximum", "logical_and": "minimum"}


def _identity(lowering: "Lowering", node: Node) -> Any:
    return lowering.tensor(node.inputs[0])


def _barrier(lowering: "Lowering", node: Node) -> Tensor:
    tensor = lowering.tensor(node.inputs[0])
    return (
        lowering.program.new("copy", (tensor,), "barrier", tensor.shape, tensor.dtype)
        if tensor.size
        else tensor
    )


def _pick(lowering: "Lowering", node: Node) -> Any:
    return lowering.tensor(node.inputs[0])[node.params["position"]]


def _guard(lowering: "Lowering", node: Node) -> None:
    program = lowering.program
    value: Any = Symbol(program, lowering.tensor(node.inputs[0]))
    expected: Any = Symbol(program, program.constant(node.params["expected"]))
    differs = value != expected
    if np.isnan(node.params["expected"]).any():
        differs = differs & ((value == value) | (expected == expected))
    if value.tensor.dtype.kind == "f" and np.any(node.params["expected"] == 0):
        differs = differs | ((value == 0) & (np.copysign(1, value) != np.copysign(1, expected)))
    program.check(differs.tensor)


def _elementwise(lowering: "Lowering", node: Node) -> Tensor:
    program, operator, operands = lowering.program, node.operator, lowering.operands(node)
    function = operator.function
    if function is np.where:
        return select(program, operands, node.dtype)
    if function in (np.astype, np.copy):
        strong = [Symbol(program, x.tensor) if type(x) is Symbol else x for x in operands]
        return tensors_of(program, strong, [node.dtype])[0]
    if operator.ufunc is not None:
        return apply_ufunc(program, operator.ufunc, operands, function.__name__)
    if not isinstance(function, np.ufunc):
        raise NoLoweringError
    return apply_ufunc(program, function, operands)


def _python(lowering: "Lowering", node: Node) -> Tensor:
    operands = lowering.operands(node)
    return python_numbers.lower(lowering.program, node.operator.ufunc, operands, node.dtype)


def _view(lowering: "Lowering", node: Node) -> Tensor:
    program, base, function = (
        lowering.program,
        lowering.tensor(node.inputs[0]),
        node.operator.function,
    )
    if function is np.transpose:
        return program.transpose(base, node.params["axes"])
    if function is np.reshape:
        return program.reshape(base, node.shape)
    if function is np.broadcast_to:
        return program.broadcast(base, node.shape)
    return _diagonal_of(lowering, base, node.shape, node.params["offset"])


def _diagonal_of(lowering: "Lowering", base: Tensor, shape: Shape, offset: int) -> Tensor:
    rows = [affine.moving(len(shape) - 1, shape, max(start, 0)) for start in (-offset, offset)]
    return lowering.program.view(base, (*affine.identity(shape)[:-1], *rows), shape)


def _trace(lowering: "Lowering", node: Node) -> Tensor:
    base = lowering.tensor(node.inputs[0])
    return lowering.program.reduce(
        "add", _diagonal_of(lowering, base, base.shape[:-1], 0), [len(node.shape)]
    )


def _getitem(lowering: "Lowering", node: Node) -> Tensor:
    base, *arrays = map(lowering.tensor, node.inputs)
    part = lower_read(lowering.program, base, arrays, **node.params)
    # Taking a small part out first lets the array be changed in place afterwards.
    is_worth_it = node.inputs[0] in lowering.overwritten and 0 < 2 * part.size < base.size
    return lowering.program.copy(part, "snapshot") if is_worth_it and part.op != "scalar" else part


def _search(lowering: "Lowering", node: Node) -> Tensor:
    program, common = lowering.program, np.result_type(*(parent.dtype for parent in node.inputs))
    table, keys = (program.cast(lowering.tensor(parent), common) for parent in node.inputs)
    return program.cast(lower_search(program, table, keys, **node.params), node.dtype)


def _write(lowering: "Lowering", node: Node) -> Tensor:
    base, value, *arrays = map(lowering.tensor, node.inputs)
    program, add = lowering.program, node.operator.ufunc is np.add
    if (add and np.result_type(base.dtype, value.dtype) != base.dtype) or (
        add and base.dtype == BOOL
    ):
        raise NoLoweringError
    if not value.shape and value.dtype.kind == "f" and base.dtype.kind in "iu":
        # A number is stored as int() converts it, which raises for NaN and for what is too large.
        whole = python_numbers.lower(program, np.trunc, [Symbol(program, value)], INDEX)
        value = converted(Symbol(program, whole, weak=int), base.dtype)
    is_python_int = number_type(node.inputs[1]) is int
    value = converted(Symbol(program, value, weak=int if is_python_int else None), base.dtype)
    return lower_write(program, base, arrays, value, add=add, **node.params)


def _last_writes(lowering: "Lowering", node: Node) -> Tensor:
    """Write each position's own number, and see which are still there."""
    program, arrays = lowering.program, list(map(lowering.tensor, node.inputs))
    if node.operator is not LAST_WRITES or all(array.op == "constant" for array in arrays):
        raise NoLoweringError
    shape, index = node.params["shape"], node.params["index"]
    numbers = program.constant(np.arange(prod(node.shape), dtype=INDEX).reshape(node.shape))
    last = lower_write(program, program.unfilled(shape, INDEX), arrays, numbers, index, add=False)
    return program.map("equal", BOOL, lower_read(program, last, arrays, index), numbers)


def _join(lowering: "Lowering", node: Node) -> Tensor:
    program, axis, start = lowering.program, node.params["axis"], 0
    parts = [program.cast(lowering.tensor(parent), node.dtype) for parent in node.inputs]
    if node.operator.function is np.stack:
        return program.stacked(parts, axis)
    pieces = []
    for part in parts:
        rows = list(affine.identity(part.shape))
        rows[axis] = affine.moving(axis, part.shape, start)
        start += part.shape[axis]
        pieces.append((tuple(rows), part))
    return program.assembled(pieces, node.shape, node.dtype)


def _folded(lowering: "Lowering", node: Node) -> tuple[str, Tensor]:
    name = node.operator.ufunc.__name__
    return _FOLDS.get(name, name), lowering.program.cast(
        lowering.tensor(node.inputs[0]), node.dtype
    )


def _reduction(lowering: "Lowering", node: Node) -> Tensor:
    fold, operand = _folded(lowering, node)
    rank, axis = len(operand.shape), node.params.get("axis")
    axes = (
        range(rank)
        if axis is None or not rank
        else [k % rank for k in np.atleast_1d(axis).tolist()]
    )
    return lowering.program.reshape(lowering.program.reduce(fold, operand, axes), node.shape)


def _scan(lowering: "Lowering", node: Node) -> Tensor:
    (fold, operand), axis = _folded(lowering, node), node.params["axis"]
    if operand.shape[axis] == 1 or not operand.size:
        return operand
    if operand.shape[axis] > lowering.program.target.longest_serial_run:
        raise NoLoweringError
    return lowering.program.shared("scan", (operand,), (fold, axis), node.shape, node.dtype)


def _position(lowering: "Lowering", node: Node) -> Tensor:
    program, operand, axis = lowering.program, lowering.tensor(node.inputs[0]), node.params["axis"]
    shape, kept = operand.shape, [k for k in range(len(operand.shape)) if k != axis]
    best = program.reduce(node.operator.ufunc.__name__, operand, [axis])
    x, best_everywhere = (
        Symbol(program, operand),
        Symbol(program, program.spread(best, kept, shape)),
    )
    steps = program.spread(program.constant(np.arange(shape[axis], dtype=INDEX)), [axis], shape)
    candidates = (x == best_everywhere) | (x != x), Symbol(program, steps), shape[axis]
    return program.cast(
        program.reduce("minimum", select(program, candidates, INDEX), [axis]), node.dtype
    )


def _check(lowering: "Lowering", node: Node) -> Any:
    lowering.program.check(lowering.tensor(node.inputs[1]))
    return lowering.tensor(node.inputs[0])


def _assume(lowering: "Lowering", node: Node) -> Tensor:
    program = lowering.program
    holds = program.cast(lowering.tensor(node.inputs[0]), BOOL)
    program.check(program.map("invert", BOOL, holds))
    return program.scalar(True, node.dtype, node.shape)


def _on_tensors(lower: Callable[..., Any]) -> Lower:
    return lambda lowering, node: lower(lowering.program, node, *map(lowering.tensor, node.inputs))


#: These only hand values on, so that they serve for any dtype.
FOR_ANY_DTYPE: dict[str, Lower] = {
    "identity": _identity,
    "transfer": _identity,  # a plan runs on one device
    "scalar": _identity,
    "pick": _pick,
    "check": _check,
}
#: These take complex values as they take real ones.
REGIONS: dict[str, Lower] = {
    "loop": regions.lower_loop,
    "branch": regions.lower_branch,
    "call": regions.lower_call,
    "pullback": regions.lower_pullback,
}
LOWERINGS: dict[str, Lower] = {
    "assume": _assume,
    "barrier": _barrier,
    "elementwise": _elementwise,
    "getitem": _getitem,
    "guard": _guard,
    "join": _join,
    "numpy": _last_writes,
    "position": _position,
    "python": _python,
    "reduction": _reduction,
    "scan": _scan,
    "search": _search,
    "trace": _trace,
    "unfilled": regions.lower_unfilled,
    "view": _view,
    "write": _write,
    **{family: _on_tensors(lower) for family, lower in linear_algebra.LOWERINGS.items()},
    **FOR_ANY_DTYPE,
    **REGIONS,
}
