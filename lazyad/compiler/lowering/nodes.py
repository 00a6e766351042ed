"""From a graph's nodes to tensors, by each operator's family."""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.kernels import DTYPES, LONGEST_FOR_ONE_THREAD
from lazyad.compiler.ir.tensors import BOOL, INDEX, Program, Tensor
from lazyad.compiler.lowering import complex_numbers, fourier, linear_algebra
from lazyad.compiler.lowering.complex_numbers import Pair, from_stored, stored_form, to_stored
from lazyad.compiler.lowering.elementwise import (
    NoLoweringError,
    Symbol,
    apply_ufunc,
    select,
    tensors_of,
)
from lazyad.compiler.lowering.subscripts import lower_read, lower_search, lower_write
from lazyad.graph.arrays import PYTHON_NUMBERS, Shape
from lazyad.graph.cache import Recipe, cached_output
from lazyad.graph.devices import OnDevice, on_host
from lazyad.graph.nodes import Node, number_type
from lazyad.graph.sweep import IDENTITY

_FOLDS = {"logical_or": "maximum", "logical_and": "minimum"}
# How many leading inputs of a linear op hold data; the rest are indices.
_DATA_INPUTS = {"barrier": 1, "trace": 1, "view": 1, "getitem": 1, "write": 2, "join": 1 << 30}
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


class Operand(NamedTuple):
    """An input of a Python call: an array of the plan, or a constant if it has no shape."""

    shape: Any
    dtype: Any
    #: The constant, or else the type that the operator saw: ndarray, or a kind of scalar.
    detail: Any

    def as_seen(self, array: Any) -> Any:
        is_scalar = self.shape == () and self.detail not in (np.ndarray, OnDevice, type(None))
        return self.detail(array[()]) if is_scalar else array


class PythonCall(NamedTuple):
    """A node that runs through NumPy."""

    recipe: Recipe
    operands: Sequence[Operand]
    results: Sequence[tuple[Shape, Any]]


class Lowering:
    """Adds nodes to a program. One that it is not given is a constant."""

    def __init__(self, program: Program, inputs: dict[Node, Input], order: Sequence[Node]) -> None:
        self.program = program
        self.found: dict[Node, Any] = {}
        self.given: dict[Node, Tensor] = {}
        for node, spec in inputs.items():
            shape, dtype = stored_form(spec.shape, spec.dtype)
            strides = (*spec.strides, dtype.itemsize)[: len(shape)]
            stored = program.new(
                "input", (), Input(spec.position, shape, dtype, strides), shape, dtype
            )
            self.given[node] = stored
            self.found[node] = from_stored(program, stored, spec.dtype)
        self.overwritten = {node.inputs[0] for node in order if node.operator.in_place}

    def may_be_native(self, node: Node) -> bool:
        family = node.operator.family
        return family in (*linear_algebra.LOWERINGS, "fourier") or hasattr(self, f"_{family}")

    def constant(self, value: Any) -> Any:
        array = np.asarray(on_host(value))
        if array.dtype.char in "FD":
            return Pair(self.program.constant(array.real), self.program.constant(array.imag))
        return self.program.constant(array)

    def tensor(self, node: Node) -> Any:
        """Return a node's tensor; its pair if it is complex, and a list if it has several."""
        found = self.found.get(node)
        if found is None:
            output = cached_output(node)
            found = (
                list(map(self.constant, output)) if type(output) is tuple else self.constant(output)
            )
            self.found[node] = found
        return found

    def operand(self, node: Node) -> Any:
        if type(node.output) in PYTHON_NUMBERS and not node.sources:
            return node.output
        found = self.tensor(node)
        return (
            found
            if type(found) is Pair
            else Symbol(self.program, found, weak=number_type(node) is float)
        )

    def operands(self, node: Node) -> list[Any]:
        return [self.operand(parent) for parent in node.inputs]

    def add(self, node: Node) -> None:
        family, letters = node.operator.family, ""
        if family not in ("pick", "identity", "transfer"):
            for part in (node, *node.inputs):
                letters += (
                    "".join(d.char for d in part.dtype)
                    if type(part.dtype) is list
                    else part.dtype.char
                )
        try:
            foreign = letters.strip(DTYPES) and set(letters) - set(DTYPES)
            if foreign and not foreign <= {"F", "D"}:
                raise NoLoweringError
            self.found[node] = self._complex(node) if foreign else self._real(node)
        except NoLoweringError:
            self.found[node] = self._through_numpy(node)

    def _real(self, node: Node) -> Any:
        family = node.operator.family
        if family in linear_algebra.LOWERINGS:
            return linear_algebra.LOWERINGS[family](
                self.program, node, *map(self.tensor, node.inputs)
            )
        if (lower := getattr(self, f"_{family}", None)) is None:
            raise NoLoweringError
        return lower(node)

    def _complex(self, node: Node) -> Any:
        program, operator = self.program, node.operator
        if operator.family == "elementwise":
            common = np.result_type(
                *(
                    n.dtype
                    for n in (node, *node.inputs)
                    if n.dtype.kind in "fc" and type(n.output) not in PYTHON_NUMBERS
                ),
                np.complex64,
            )
            return complex_numbers.elementwise(
                program, operator.name, self.operands(node), node.shape, node.dtype, common
            )
        if operator.family == "fourier" and not program.for_gpu:
            return fourier.lower(program, node, self.tensor(node.inputs[0]))
        if operator.family in ("matmul", "convolve"):
            lower, real = linear_algebra.LOWERINGS[operator.family], self._part(node, 0)
            return complex_numbers.bilinear(
                program, partial(lower, program, real), *map(self.tensor, node.inputs)
            )
        is_sum = operator.family in ("reduction", "scan") and operator.ufunc is np.add
        if node.dtype not in ("F", "D") or not (is_sum or operator.family in _DATA_INPUTS):
            raise NoLoweringError
        # A linear op acts on the two parts alike.
        parts = []
        for k in range(2):
            twin, count = self._part(node, k), _DATA_INPUTS.get(operator.family, 1)
            twin.inputs = (
                *(self._part(parent, k) for parent in node.inputs[:count]),
                *node.inputs[count:],
            )
            parts.append(self._real(twin))
        return Pair(*parts)

    def _part(self, node: Node, k: int) -> Node:
        """Return a stand-in for the real or the imaginary part of a node."""
        part = Node()
        part.operator, part.params, part.shape = node.operator, node.params, node.shape
        part.dtype = np.finfo(node.dtype).dtype if node.dtype.kind == "c" else node.dtype
        if node in self.found or not node.inputs or not node.sources:
            found = self.tensor(node)
            zeros = self.program.scalar(0, part.dtype, node.shape)
            self.found[part] = (found if type(found) is Pair else (found, zeros))[k]
        if node in self.overwritten:
            self.overwritten.add(part)
        return part

    def _through_numpy(self, node: Node) -> Any:
        program, args, operands = self.program, [], []
        for parent in node.inputs:
            if not parent.sources:
                operands.append(Operand(None, None, cached_output(parent)))
                continue
            tensor = to_stored(program, self.tensor(parent))
            args.append(
                tensor
                if tensor.op == "input" and tensor is self.given.get(parent)
                else program.dense(tensor)
            )
            operands.append(Operand(parent.shape, parent.dtype, type(parent.output)))
        several = type(node.shape) is list
        results = (
            list(zip(node.shape, node.dtype, strict=True))
            if several
            else [(node.shape, node.dtype)]
        )
        call = program.new(
            "python", tuple(args), PythonCall(Recipe.of(node), operands, results), (), BOOL
        )
        if node.is_guard:  # or a call whose result has a length of its own making
            program.effects.append(call)
        found = [
            from_stored(
                program, program.new("result", (call,), k, *stored_form(shape, dtype)), dtype
            )
            for k, (shape, dtype) in enumerate(results)
        ]
        return found if several else found[0]

    def output(self, node: Node) -> Tensor:
        found = self.tensor(node)
        if node.dtype.char not in DTYPES + "FD":  # no kernel could copy it
            copy = Node()
            copy.operator, copy.params, copy.inputs = IDENTITY, {}, (node,)
            copy.shape, copy.dtype, copy.device = node.shape, node.dtype, node.device
            found = self._through_numpy(copy)
        return to_stored(self.program, found)

    def _identity(self, node: Node) -> Any:
        return self.tensor(node.inputs[0])

    _transfer = _identity  # a plan runs on one device

    def _barrier(self, node: Node) -> Tensor:
        tensor = self.tensor(node.inputs[0])
        return (
            self.program.new("copy", (tensor,), "barrier", tensor.shape, tensor.dtype)
            if tensor.size
            else tensor
        )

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
        if not isinstance(function, np.ufunc):
            raise NoLoweringError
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
        return self._diagonal_of(base, node.shape, node.params["offset"])

    def _diagonal_of(self, base: Tensor, shape: Shape, offset: int) -> Tensor:
        rows = [affine.moving(len(shape) - 1, shape, max(start, 0)) for start in (-offset, offset)]
        return self.program.view(base, (*affine.identity(shape)[:-1], *rows), shape)

    def _trace(self, node: Node) -> Tensor:
        base = self.tensor(node.inputs[0])
        return self.program.reduce(
            "add", self._diagonal_of(base, base.shape[:-1], 0), [len(node.shape)]
        )

    def _getitem(self, node: Node) -> Tensor:
        base, *arrays = map(self.tensor, node.inputs)
        part = lower_read(self.program, base, arrays, **node.params)
        # Taking a small part out first lets the array be changed in place afterwards.
        is_worth_it = node.inputs[0] in self.overwritten and 0 < 2 * part.size < base.size
        return self.program.copy(part, "snapshot") if is_worth_it and part.op != "scalar" else part

    def _search(self, node: Node) -> Tensor:
        program, common = self.program, np.result_type(*(parent.dtype for parent in node.inputs))
        table, keys = (program.cast(self.tensor(parent), common) for parent in node.inputs)
        return program.cast(lower_search(program, table, keys, **node.params), node.dtype)

    def _write(self, node: Node) -> Tensor:
        base, value, *arrays = map(self.tensor, node.inputs)
        add = node.operator.ufunc is np.add
        if (add and np.result_type(base.dtype, value.dtype) != base.dtype) or (
            add and base.dtype == BOOL
        ):
            raise NoLoweringError
        value = self.program.cast(value, base.dtype)
        return lower_write(self.program, base, arrays, value, add=add, **node.params)

    def _join(self, node: Node) -> Tensor:
        program, axis, start = self.program, node.params["axis"], 0
        parts = [program.cast(self.tensor(parent), node.dtype) for parent in node.inputs]
        if node.operator.function is np.stack:
            return program.stacked(parts, axis)
        pieces = []
        for part in parts:
            rows = list(affine.identity(part.shape))
            rows[axis] = affine.moving(axis, part.shape, start)
            start += part.shape[axis]
            pieces.append((tuple(rows), part))
        return program.assembled(pieces, node.shape, node.dtype)

    def _folded(self, node: Node) -> tuple[str, Tensor]:
        name = node.operator.ufunc.__name__
        return _FOLDS.get(name, name), self.program.cast(self.tensor(node.inputs[0]), node.dtype)

    def _reduction(self, node: Node) -> Tensor:
        fold, operand = self._folded(node)
        rank, axis = len(operand.shape), node.params.get("axis")
        axes = (
            range(rank)
            if axis is None or not rank
            else [k % rank for k in np.atleast_1d(axis).tolist()]
        )
        return self.program.reshape(self.program.reduce(fold, operand, axes), node.shape)

    def _scan(self, node: Node) -> Tensor:
        (fold, operand), axis = self._folded(node), node.params["axis"]
        if operand.shape[axis] == 1 or not operand.size:
            return operand
        if self.program.for_gpu and operand.shape[axis] > LONGEST_FOR_ONE_THREAD:
            raise NoLoweringError
        return self.program.shared("scan", (operand,), (fold, axis), node.shape, node.dtype)

    def _position(self, node: Node) -> Tensor:
        program, operand, axis = self.program, self.tensor(node.inputs[0]), node.params["axis"]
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
