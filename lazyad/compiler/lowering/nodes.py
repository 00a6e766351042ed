"""From a graph's nodes to tensors, by each operator's family."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyad.compiler.ir.kernels import DTYPES
from lazyad.compiler.ir.tensors import BOOL, Program, Tensor
from lazyad.compiler.lowering import complex_numbers, fourier, linear_algebra
from lazyad.compiler.lowering.calls import Input, Operand, PythonCall
from lazyad.compiler.lowering.complex_numbers import Pair, from_stored, stored_form, to_stored
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol
from lazyad.compiler.lowering.families import FOR_ANY_DTYPE, LOWERINGS, REGIONS
from lazyad.compiler.lowering.regions import forward_pass
from lazyad.compiler.lowering.stand_ins import StandIn, like
from lazyad.graph.arrays import PYTHON_NUMBERS
from lazyad.graph.cache import Recipe, cached_output
from lazyad.graph.devices import on_host
from lazyad.graph.nodes import Node, number_type
from lazyad.graph.sweep import IDENTITY
from lazyad.ops.control.pullbacks import shared_passes

# How many leading inputs of a linear op hold data; the rest are indices.
_DATA_INPUTS = {
    **dict.fromkeys(("barrier", "trace", "view", "getitem"), 1),
    **{"unfilled": 0, "write": 2, "join": 1 << 30},
}
# What Python does to complex numbers as NumPy does, and without ever raising.
_PLAIN_ON_COMPLEX = (np.add, np.subtract, np.multiply, np.negative, np.positive)


def _value(node: Any) -> Any:
    """Return the value of a constant."""
    return node.output if type(node) is StandIn else cached_output(node)


def _type_seen(node: Node) -> type:
    """Return the type of the value that a node's users are given."""
    if node.output is not None:
        return type(node.output)
    is_array = node.shape != () or (node.operator and node.operator.gives_array)
    return number_type(node) or (np.ndarray if is_array else node.dtype.type)


def _folded(call: PythonCall, args: Sequence[Tensor]) -> Sequence[Any] | None:
    """Make a call now, if all that it is given in a region's body has turned out constant."""
    is_known = all(arg.op in ("constant", "scalar") for arg in args)
    is_real = all(operand.shape is None or operand.dtype.kind != "c" for operand in call.operands)
    if not (is_known and is_real and call.is_pure) or call.recipe.device:
        return None
    found = call.run(args, lambda tensor, x: x.as_seen(np.broadcast_to(tensor.attr, tensor.shape)))
    is_as_typed = found and [(np.shape(y), np.result_type(y)) for y in found] == call.results
    return found if is_as_typed else None


def lower(
    program: Program, inputs: dict[Node, Input], outputs: Sequence[Node], order: Sequence[Node]
) -> list[Tensor]:
    """Let a program compute the nodes in `order`, and return the outputs. Others are constants."""
    nodes = [node for node in order if node.inputs and node not in inputs]
    lowering = Lowering(program, inputs, nodes)
    lowering.add_all(nodes)
    return [lowering.output(node) for node in outputs]


class Lowering:
    """Adds nodes to a program. One that it is not given is a constant."""

    def __init__(self, program: Program, inputs: dict[Node, Input], order: Sequence[Node]) -> None:
        self.program = program
        self.found: dict[Node, Any] = {}
        #: For a region, the gradient whose forward pass stands in for it; for that, its results.
        self.pullbacks: dict[Node, Node] = {}
        self.saved: dict[Node, list[Any]] = {}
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

    def constant(self, value: Any) -> Any:
        array = np.asarray(on_host(value))
        if array.dtype.char in "FD":
            return Pair(self.program.constant(array.real), self.program.constant(array.imag))
        return self.program.constant(array)

    def tensor(self, node: Node) -> Any:
        """Return a node's tensor; its pair if it is complex, and a list if it has several."""
        found = self.found.get(node)
        if found is None:
            output = _value(node)
            found = (
                list(map(self.constant, output)) if type(output) is tuple else self.constant(output)
            )
            self.found[node] = found
        return found

    def operand(self, node: Node) -> Any:
        if type(node.output) in PYTHON_NUMBERS and not node.sources:
            return node.output
        found = self.tensor(node)
        if type(found) is Pair:
            return found
        kind = number_type(node)
        return Symbol(self.program, found, weak=None if kind is bool else kind)

    def operands(self, node: Node) -> list[Any]:
        return [self.operand(parent) for parent in node.inputs]

    def add_all(self, nodes: Sequence[Node]) -> None:
        if any(node.operator.family == "pullback" for node in nodes):
            self.pullbacks |= shared_passes(nodes)
        for node in nodes:
            self.add(node)

    def add(self, node: Node) -> None:
        family, letters = node.operator.family, ""
        if family not in FOR_ANY_DTYPE:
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
            is_split = foreign and family not in REGIONS
            self.found[node] = self._complex(node) if is_split else self._real(node)
        except NoLoweringError:
            self.found[node] = self._through_numpy(node)

    def _real(self, node: Node) -> Any:
        if node in self.pullbacks:
            return forward_pass(self, self.pullbacks[node], node.inputs)[: len(node.shape)]
        if node.operator.family not in LOWERINGS:
            raise NoLoweringError
        return LOWERINGS[node.operator.family](self, node)

    def _complex(self, node: Node) -> Any:
        program, operator = self.program, node.operator
        if operator.family == "python" and operator.ufunc in _PLAIN_ON_COMPLEX:
            name, operands = operator.ufunc.__name__, self.operands(node)
            return complex_numbers.elementwise(program, name, operands, (), node.dtype, node.dtype)
        if operator.family == "elementwise":
            common = np.result_type(
                *(
                    n.dtype
                    for n in (node, *node.inputs)
                    if n.dtype.kind in "fc" and (n is node or not number_type(n))
                ),
                np.complex64,
            )
            return complex_numbers.elementwise(
                program, operator.name, self.operands(node), node.shape, node.dtype, common
            )
        if operator.family == "fourier" and program.target.generates_fourier:
            return fourier.lower(program, node, self.tensor(node.inputs[0]))
        if operator.family in ("matmul", "convolve"):
            product, real = linear_algebra.LOWERINGS[operator.family], self._part(node, 0)
            return complex_numbers.bilinear(
                program, partial(product, program, real), *map(self.tensor, node.inputs)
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

    def _part(self, node: Node, k: int) -> Any:
        """Return a stand-in for the real or the imaginary part of a node."""
        part = like(
            node, dtype=np.finfo(node.dtype).dtype if node.dtype.kind == "c" else node.dtype
        )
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
                operands.append(Operand(None, None, _value(parent)))
                continue
            tensor = to_stored(program, self.tensor(parent))
            args.append(
                tensor
                if tensor.op == "input" and tensor is self.given.get(parent)
                else program.dense(tensor)
            )
            operands.append(Operand(parent.shape, parent.dtype, _type_seen(parent)))
        several = type(node.shape) is list
        results = (
            list(zip(node.shape, node.dtype, strict=True))
            if several
            else [(node.shape, node.dtype)]
        )
        what = PythonCall(Recipe.of(node), operands, results)
        if (known := _folded(what, args)) is not None:
            return list(map(self.constant, known)) if several else self.constant(known[0])
        call = program.new("python", tuple(args), what, (), BOOL)
        can_raise = node.operator.can_raise
        # A call whose result has a length of its own making is a guard too.
        if node.is_guard or (can_raise and can_raise(*node.inputs, **node.params)):
            program.keep(call)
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
            found = self._through_numpy(like(node, operator=IDENTITY, params={}, inputs=(node,)))
        return to_stored(self.program, found)
