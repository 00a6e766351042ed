"""Subgraphs in a form that can be edited, on which the derivatives of regions are worked out.

A `Block` is a list of ops in static single assignment form. A loop or a branch is an op that owns
blocks, and these use the variables of the blocks around them freely: what a region has to be given
is only worked out when `Block.closed` makes a subgraph again.

A loop's lists line up. Position 0 of its inputs, parameters, results and outputs holds the most
steps, the counter, whether to go on, and the steps taken. Each later position is one carried
value. A branch has its condition as its only input, and its outputs line up with each side's
results. What crosses the boundary of a region in this way is never a Python number.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from math import prod
from typing import Any

import numpy as np

from lazyad.graph.arrays import PYTHON_NUMBERS, stand_in
from lazyad.graph.cache import Recipe, cached_output
from lazyad.graph.ledger import VARIABLES
from lazyad.graph.nodes import NO_PARAMS, Node, describe, empty_leaf, leaf
from lazyad.graph.operators import Operator
from lazyad.graph.record import PICK, apply
from lazyad.graph.state import modes
from lazyad.graph.subgraphs import AS_NUMBER, AS_SCALAR, Call, Form, Subgraph, as_node, staged
from lazyad.graph.sweep import IDENTITY
from lazyad.ops.control.primitives import BRANCH, LOOP, STEP, UNFILLED
from lazyad.ops.indexing import ARRAY, GETITEM, SETITEM


class Var:
    __slots__ = ("constant", "form", "is_active", "is_number", "op")

    def __init__(self, form: Form, *, is_number: bool = False, constant: Any = None) -> None:
        self.form, self.is_number, self.constant = form, is_number, constant
        #: The op whose output it is. None for a parameter or a constant.
        self.op: Op | None = None
        #: A derivative flows through it.
        self.is_active = False

    @property
    def size(self) -> int:
        return prod(self.form.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.form.dtype.itemsize

    def like(self) -> "Var":
        other = Var(self.form, is_number=self.is_number)
        other.is_active = self.is_active
        return other


def constant(value: Any) -> Var:
    return Var(Form(*describe(value)), is_number=type(value) in PYTHON_NUMBERS, constant=value)


def integer(value: int) -> Var:
    return constant(np.int64(value))


def zeros(form: Form) -> Var:
    return Var(form, constant=stand_in(form.shape, form.dtype)[()])


class Op:
    __slots__ = ("blocks", "inputs", "is_effect", "outputs", "recipe", "stops_gradient")

    def __init__(
        self,
        recipe: Recipe,
        inputs: Iterable[Var],
        outputs: Iterable[Var],
        blocks: Sequence["Block"] = (),
    ) -> None:
        self.recipe, self.inputs, self.blocks = recipe, list(inputs), blocks
        self.outputs = list(outputs)
        for output in self.outputs:
            output.op = self
        self.stops_gradient = False
        #: It may raise, so it stays even if nothing uses its outputs.
        self.is_effect = False

    @property
    def operator(self) -> Any:
        return self.recipe.operator

    @property
    def params(self) -> Mapping[str, Any]:
        return self.recipe.params

    @property
    def is_loop(self) -> bool:
        return self.recipe.operator is LOOP

    @property
    def bound(self) -> int:
        """The most times that one of its blocks runs."""
        return max(int(self.params["bound"]), 1) if self.is_loop else 1

    @property
    def is_counted(self) -> bool:
        """Tell whether a loop always takes all of its steps."""
        return bool(self.blocks[0].results[0].constant)

    @property
    def steps_taken(self) -> Var:
        """How often a loop's body has run, or else a negative number for never."""
        return self.inputs[0] if self.is_counted else self.outputs[0]

    @property
    def active_positions(self) -> list[int]:
        """The outputs that have derivatives, or for a loop the carried values that do."""
        starts = self.blocks[0].parameters if self.is_loop else self.outputs
        return [k for k, var in enumerate(self.outputs) if var.is_active or starts[k].is_active]

    def add_output(self, form: Form) -> Var:
        self.outputs.append(output := Var(form))
        output.op = self
        return output


def _recipe(operator: Operator, params: Mapping[str, Any], form: Form = STEP) -> Recipe:
    return Recipe(operator, params, form.shape, form.dtype, None, form.device)


def _can_raise(op: Op) -> bool:
    def stands_for(var: Var) -> Node:
        if var.constant is not None:
            return leaf(var.constant)
        node = empty_leaf(var.form.shape, var.form.dtype, None)
        node.sources = VARIABLES
        return node

    can_raise = op.operator.can_raise
    return bool(can_raise and can_raise(*map(stands_for, op.inputs), **op.params))


class Block:
    def __init__(self, parameters: Iterable[Var] = ()) -> None:
        self.parameters = list(parameters)
        self.ops: list[Op] = []
        self.results: list[Var] = []

    @classmethod
    def opened(cls, graph: Subgraph) -> "Block":
        block = cls(map(Var, graph.parameters))
        block.results = block.splice(graph, block.parameters, has_effects=True)
        return block

    def closed(self) -> Subgraph:
        return _closed(self, self.parameters)

    def splice(self, graph: Subgraph, arguments: Sequence[Var], *, has_effects: bool) -> list[Var]:
        """Append the calls of a subgraph, and return its results."""

        def step(call: Call, inputs: list[Any]) -> Any:
            recipe = call.recipe
            if recipe.operator is PICK:
                return inputs[0][recipe.params["position"]]
            blocks, is_tuple = [], type(recipe.shape) is list
            if recipe.operator is LOOP:
                body = recipe.params["body"]
                blocks.append(block := Block(map(Var, body.parameters[: len(body.results)])))
                given = [*block.parameters, *inputs[len(body.results) :]]
                block.results = block.splice(body, given, has_effects=has_effects)
                del inputs[len(body.results) :]
            elif recipe.operator is BRANCH:
                for side in recipe.params["sides"]:
                    blocks.append(block := Block())
                    block.results = block.splice(side, inputs[1:], has_effects=has_effects)
                del inputs[1:]
            forms = zip(recipe.shape, recipe.dtype) if is_tuple else [(recipe.shape, recipe.dtype)]
            family = recipe.operator.family
            is_number = family == "python" or (family == "identity" and inputs[0].is_number)
            outputs = [Var(Form(*form, recipe.device), is_number=is_number) for form in forms]
            self.ops.append(op := Op(recipe, inputs, outputs, blocks))
            is_inexact = any(var.form.dtype.kind in "fc" for var in outputs)
            op.stops_gradient = call.stops_gradient and is_inexact
            op.is_effect = has_effects and not blocks and _can_raise(op)
            return outputs if is_tuple else outputs[0]

        return graph.walk(arguments, step, constant)

    def stage(
        self, function: Callable[..., Sequence[Any]], *arguments: Var, has_effects: bool = False
    ) -> list[Var]:
        """Append what `function` does to nodes that stand for these variables."""

        def on_nodes(*arrays: Any) -> Sequence[Any]:
            return function(*map(_as_argument, arguments, arrays))

        # A value of the host's would be uploaded, but nodes on two devices are refused.
        device = next((var.form.device for var in arguments if var.form.device), None)
        with modes(scope=None, allowed=-1), np.errstate(all="ignore"):
            graph, captured = staged(
                on_nodes, *(var.form._replace(device=device) for var in arguments)
            )
        given = [*map(self.strong, arguments)]
        given += [constant(cached_output(as_node(array))) for array in captured]
        return self.splice(graph, given, has_effects=has_effects)

    def compute(self, function: Callable[..., Any], *arguments: Var) -> Var:
        return self.stage(lambda *arrays: [function(*arrays)], *arguments)[0]

    def add(
        self, operator: Operator, inputs: Iterable[Var], form: Form, params: Any = NO_PARAMS
    ) -> Var:
        output = Var(form, is_number=operator is AS_NUMBER)
        self.ops.append(Op(_recipe(operator, params, form), inputs, [output]))
        return output

    def bind(self, var: Var, value: Var) -> None:
        """Define a variable that is already in use."""
        self.ops.append(Op(_recipe(IDENTITY, NO_PARAMS, var.form), [value], [var]))

    def strong(self, var: Var) -> Var:
        if var.is_number and var.constant is not None:
            return constant(np.asarray(var.constant)[()])
        return self.add(AS_SCALAR, [var], var.form) if var.is_number else var

    def unfilled(self, anchor: Var, rows: Sequence[int], form: Form) -> Var:
        """Return an array with these leading axes, whose items are of this form."""
        form = Form((*rows, *form.shape), form.dtype, anchor.form.device)
        return self.add(UNFILLED, [anchor], form, {"shape": form.shape, "dtype": form.dtype})

    def read(self, array: Var, positions: Sequence[Var]) -> Var:
        form = array.form._replace(shape=array.form.shape[len(positions) :])
        return self.add(GETITEM, [array, *positions], form, {"index": (ARRAY,) * len(positions)})

    def write(self, array: Var, positions: Sequence[Var], value: Var) -> Var:
        params = {"index": (ARRAY,) * len(positions)}
        return self.add(SETITEM, [array, value, *positions], array.form, params)

    def loop(self, steps: Var, first: Sequence[Var], body: "Block", bound: int) -> Op:
        outputs = [Var(parameter.form) for parameter in body.parameters]
        self.ops.append(op := Op(_recipe(LOOP, {"bound": bound}), [steps, *first], outputs, [body]))
        return op

    def branch(self, condition: Var, sides: Sequence["Block"], forms: Iterable[Form]) -> Op:
        self.ops.append(op := Op(_recipe(BRANCH, NO_PARAMS), [condition], map(Var, forms), sides))
        return op


def _as_argument(var: Var, array: Any) -> Any:
    if not var.is_number:
        return array
    return apply(AS_NUMBER, (array,)) if var.constant is None else var.constant


def loop_body(forms: Iterable[Form]) -> Block:
    """Return an empty body that carries values of these forms, and so far always goes on."""
    body = Block(map(Var, (STEP, *forms)))
    body.results.append(constant(np.True_))
    return body


def walk(ops: Iterable[Op]) -> Iterator[Op]:
    """Yield ops in program order, each region before the ops inside it."""
    for op in ops:
        yield op
        for block in op.blocks:
            yield from walk(block.ops)


def free_in(blocks: Iterable[Block]) -> list[Var]:
    """List the variables from outside that these blocks use, but no constants."""
    used, defined = dict[Var, None](), set[Var]()
    for block in blocks:
        inner = [block]
        for op in walk(block.ops):
            used.update(dict.fromkeys(op.inputs))
            defined.update(op.outputs)
            inner += op.blocks
        for part in inner:
            used.update(dict.fromkeys(part.results))
            defined.update(part.parameters)
    return [var for var in used if var not in defined and var.constant is None]


def copy_of(op: Op, renamed: dict[Var, Var], *, has_effects: bool = False) -> Op:
    """Return an op that does the same to the `renamed` variables, and add its own to those."""
    blocks = []
    for block in op.blocks:
        blocks.append(copy := Block(var.like() for var in block.parameters))
        renamed.update(zip(block.parameters, copy.parameters))
        copy.ops = [copy_of(inner, renamed, has_effects=has_effects) for inner in block.ops]
        copy.results = [renamed.get(var, var) for var in block.results]
    inputs = [renamed.get(var, var) for var in op.inputs]
    new = Op(op.recipe, inputs, [var.like() for var in op.outputs], blocks)
    new.stops_gradient, new.is_effect = op.stops_gradient, op.is_effect and has_effects
    renamed.update(zip(op.outputs, new.outputs))
    return new


def rename(block: Block, renamed: Mapping[Var, Var]) -> None:
    """Replace uses of variables, at any depth."""
    block.results = [renamed.get(var, var) for var in block.results]
    for op in block.ops:
        op.inputs = [renamed.get(var, var) for var in op.inputs]
        for inner in op.blocks:
            rename(inner, renamed)


def _closed(block: Block, parameters: Sequence[Var]) -> Subgraph:
    used = [*(var for op in block.ops for var in op.inputs), *block.results]
    literals = [var for var in dict.fromkeys(used) if var.constant is not None]
    positions = {var: k for k, var in enumerate([*parameters, *literals])}
    first, calls = len(parameters) + len(literals), list[Call]()

    def add(recipe: Recipe, inputs: Iterable[int], stops_gradient: bool = False) -> int:
        calls.append(Call(recipe, tuple(inputs), stops_gradient))
        return first + len(calls) - 1

    def converted(operator: Operator, var: Var) -> int:
        if not var.is_number:
            return positions[var]
        return add(_recipe(operator, NO_PARAMS, var.form), [positions[var]])

    for var in parameters:
        positions[var] = converted(AS_NUMBER, var)
    for op in block.ops:
        recipe, inputs = op.recipe, [positions[var] for var in op.inputs]
        if op.blocks:
            captured = free_in(op.blocks)
            inputs += [converted(AS_SCALAR, var) for var in captured]
            recipe = _region_recipe(op, captured)
        position = add(recipe, inputs, op.stops_gradient)
        if type(recipe.shape) is not list:
            positions[op.outputs[0]] = position
            continue
        for k, var in enumerate(op.outputs):
            form = var.form._replace(device=recipe.device)
            positions[var] = add(_recipe(PICK, {"position": k}, form), [position])
    outputs = [converted(AS_SCALAR, var) for var in block.results]
    forms = [[var.form for var in part] for part in (parameters, block.results)]
    return Subgraph(forms[0], [var.constant for var in literals], calls, outputs, forms[1])


def _region_recipe(op: Op, captured: Sequence[Var]) -> Recipe:
    graphs = tuple(_closed(block, [*block.parameters, *captured]) for block in op.blocks)
    everything = *op.inputs, *captured, *op.outputs
    return op.recipe._replace(
        params={**op.params, **({"body": graphs[0]} if op.is_loop else {"sides": graphs})},
        shape=[var.form.shape for var in op.outputs],
        dtype=[var.form.dtype for var in op.outputs],
        device=next((var.form.device for var in everything if var.form.device), None),
    )
