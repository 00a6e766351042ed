"""From a graph's nodes to tensors, by each operator's family."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler import affine, linear_algebra
from lazyad.compiler.kernels import DTYPES
from lazyad.compiler.subscripts import lower_read, lower_write
from lazyad.compiler.symbols import NoLoweringError, Symbol, apply_ufunc, select, tensors_of
from lazyad.compiler.tensors import BOOL, INDEX, Program, Tensor
from lazyad.graph.arrays import PYTHON_NUMBERS, Shape
from lazyad.graph.cache import Recipe
from lazyad.graph.nodes import Node

_FOLDS = {"logical_or": "maximum", "logical_and": "minimum"}
_NEVER_RAISE = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)


class Input(NamedTuple):
    """An argument of a plan."""

    position: int
    shape: Shape
    dtype: Any
    strides: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        step = self.dtype.itemsize
        for n, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if n > 1 and stride != step:
                return False
            step *= n
        return True


class PythonCall(NamedTuple):
    """A node that runs through NumPy."""

    recipe: Recipe
    #: For each input: how its array becomes what NumPy expects, and whether it is a tensor at all.
    operands: Sequence[tuple[Callable[..., Any], int]]
    results: Sequence[tuple[Shape, Any]]


def lower(
    inputs: dict[Node, Input], outputs: Sequence[Node], order: Sequence[Node]
) -> tuple[Program, list[Tensor]]:
    """Return the program that computes the nodes in `order`; any others are constants."""
    lowering = _Lowering(inputs, order)
    for node in order:
        if node.inputs and node not in inputs:
            lowering.add(node)
    program = lowering.program
    # A call of NumPy whose result has a length of its own making is a guard too.
    program.effects += [t for node in order if node.is_guard for t in lowering.found[node] or ()]
    return program, [lowering.tensor(node) for node in outputs]


class _Lowering:
    def __init__(self, inputs: dict[Node, Input], order: Sequence[Node]) -> None:
        self.program = Program()
        self.found: dict[Node, Any] = {
            node: self.program.new("input", (), spec, spec.shape, spec.dtype)
            for node, spec in inputs.items()
        }
        self.overwritten = {node.inputs[0] for node in order if node.inputs and node.operator.in_place}

    def tensor(self, node: Node) -> Any:
        found = self.found.get(node)
        if found is None:
            output, constant = node.output, self.program.constant
            found = list(map(constant, output)) if type(output) is tuple else constant(output)
            self.found[node] = found
        return found

    def operands(self, node: Node) -> list[Any]:
        return [
            parent.output
            if type(parent.output) in PYTHON_NUMBERS and not parent.sources
            else Symbol(self.program, self.tensor(parent), weak=type(parent.output) is float)
            for parent in node.inputs
        ]

    def add(self, node: Node) -> None:
        family = node.operator.family
        try:
            if family not in ("pick", "identity"):
                for part in (node, *node.inputs):
                    for dtype in part.dtype if type(part.dtype) is list else (part.dtype,):
                        if dtype.char not in DTYPES:
                            raise NoLoweringError
            if family in linear_algebra.LOWERINGS:
                args = [self.tensor(parent) for parent in node.inputs]
                found = linear_algebra.LOWERINGS[family](self.program, node, *args)
            else:
                found = getattr(self, f"_{family}", self._through_numpy)(node)
        except NoLoweringError:
            found = self._through_numpy(node)
        self.found[node] = found

    def _through_numpy(self, node: Node) -> Any:
        program, args, operands = self.program, [], []
        for parent in node.inputs:
            if not parent.sources:
                operands.append((partial(_given, parent.output), 0))
                continue
            tensor = self.tensor(parent)
            args.append(tensor if tensor.op == "input" else program.dense(tensor))
            operands.append((_RESTORERS.get(type(parent.output), _as_scalar), 1))
        several = type(node.shape) is list
        results = list(zip(node.shape, node.dtype, strict=True)) if several else [(node.shape, node.dtype)]
        call = program.new("python", tuple(args), PythonCall(Recipe.of(node), operands, results), (), BOOL)
        found = [program.new("result", (call,), k, *result) for k, result in enumerate(results)]
        return found if several or node.is_guard else found[0]

    def _identity(self, node: Node) -> Any:
        return self.tensor(node.inputs[0])

    def _pick(self, node: Node) -> Any:
        return self.tensor(node.inputs[0])[node.params["position"]]

    def _guard(self, node: Node) -> None:
        program = self.program
        value = Symbol(program, self.tensor(node.inputs[0]))
        expected = Symbol(program, program.constant(node.params["expected"]))
        differs = value != expected
        if np.isnan(node.params["expected"]).any():
            differs = differs & ((value == value) | (expected == expected))
        program.check(differs.tensor)

    def _elementwise(self, node: Node) -> Tensor:
        program, operator, operands = self.program, node.operator, self.operands(node)
        function = operator.function
        if function is np.where:
            return select(program, operands, node.dtype)
        if function in (np.astype, np.copy):
            return tensors_of(program, operands, [node.dtype])[0]
        if operator.ufunc is not None:
            return apply_ufunc(program, operator.ufunc, operands, function.__name__)
        return apply_ufunc(program, function, operands)

    def _python(self, node: Node) -> Tensor:
        program, ufunc = self.program, node.operator.ufunc
        doubles = tensors_of(program, self.operands(node), [node.dtype] * len(node.inputs))
        result = ufunc(*(Symbol(program, tensor) for tensor in doubles))
        if ufunc not in _NEVER_RAISE:  # Python raises where NumPy gives inf or NaN
            program.check((~np.isfinite(result)).tensor)
        return result.tensor  # type: ignore[no-any-return]

    def _view(self, node: Node) -> Tensor:
        program, base, function = self.program, self.tensor(node.inputs[0]), node.operator.function
        if function is np.transpose:
            return program.transpose(base, node.params["axes"])
        if function is np.reshape:
            return program.reshape(base, node.shape)
        if function is np.broadcast_to:
            return program.broadcast(base, node.shape)
        offset, last = node.params["offset"], len(node.shape) - 1
        rows = [affine.moving(last, node.shape, max(start, 0)) for start in (-offset, offset)]
        return program.view(base, (*affine.identity(node.shape)[:-1], *rows), node.shape)

    def _getitem(self, node: Node) -> Tensor:
        base, *arrays = map(self.tensor, node.inputs)
        part = lower_read(self.program, base, node.params["index"], arrays)
        # Taking a small part out first lets the array be changed in place afterwards.
        is_worth_it = node.inputs[0] in self.overwritten and 0 < 2 * part.size < base.size
        return self.program.copy(part, "snapshot") if is_worth_it and part.op != "scalar" else part

    def _write(self, node: Node) -> Tensor:
        base, value, *arrays = map(self.tensor, node.inputs)
        add = node.operator.ufunc is np.add
        if add and np.result_type(base.dtype, value.dtype) != base.dtype or (add and base.dtype == BOOL):
            raise NoLoweringError
        value = self.program.cast(value, base.dtype)
        return lower_write(self.program, base, node.params["index"], arrays, value, add=add)

    def _join(self, node: Node) -> Tensor:
        program, axis, start = self.program, node.params["axis"], 0
        joined = program.empty(node.shape, node.dtype)
        for parent in node.inputs:
            part = program.cast(self.tensor(parent), node.dtype)
            rows = list(affine.identity(part.shape))
            if node.operator.function is np.stack:
                rows.insert(axis, affine.fixed(start, len(part.shape)))
                start += 1
            else:
                rows[axis] = affine.moving(axis, part.shape, start)
                start += part.shape[axis]
            joined = program.update(joined, tuple(rows), part)
        return joined

    def _folded(self, node: Node) -> tuple[str, Tensor]:
        name = node.operator.ufunc.__name__
        return _FOLDS.get(name, name), self.program.cast(self.tensor(node.inputs[0]), node.dtype)

    def _reduction(self, node: Node) -> Tensor:
        fold, operand = self._folded(node)
        rank, axis = len(operand.shape), node.params.get("axis")
        axes = range(rank) if axis is None or not rank else [k % rank for k in np.atleast_1d(axis).tolist()]
        return self.program.reshape(self.program.reduce(fold, operand, axes), node.shape)

    def _scan(self, node: Node) -> Tensor:
        (fold, operand), axis = self._folded(node), node.params["axis"]
        if operand.shape[axis] == 1 or not operand.size:
            return operand
        return self.program.shared("scan", (operand,), (fold, axis), node.shape, node.dtype)

    def _position(self, node: Node) -> Tensor:
        program, operand, axis = self.program, self.tensor(node.inputs[0]), node.params["axis"]
        shape, kept = operand.shape, [k for k in range(len(operand.shape)) if k != axis]
        best = program.reduce(node.operator.ufunc.__name__, operand, [axis])
        x, best_everywhere = Symbol(program, operand), Symbol(program, program.spread(best, kept, shape))
        steps = program.spread(program.constant(np.arange(shape[axis], dtype=INDEX)), [axis], shape)
        candidates = (x == best_everywhere) | (x != x), Symbol(program, steps), shape[axis]
        return program.cast(program.reduce("minimum", select(program, candidates, INDEX), [axis]), node.dtype)


def _given(value: Any) -> Any:
    return value


def _as_scalar(array: Any) -> Any:
    return array[()]


_RESTORERS: dict[type, Callable[[Any], Any]] = {np.ndarray: _given, type(None): _given, float: float}
