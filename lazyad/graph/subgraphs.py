"""A closed piece of graph, which a region owns: the body of a loop, or one side of a branch.

A subgraph is a list of calls that refer to values by position, and holds no node. It can be
applied any number of times, to arrays or to nodes, and two that do the same compare equal, so
that a plan compiled for one serves the other.

Its values are numbered: the parameters, then the literals, then one for each call. Parameters and
results are arrays or NumPy scalars, never Python numbers.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from functools import cached_property
from itertools import count
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import EmptyNodeError, Location
from lazyad.graph.arrays import Shape, copied
from lazyad.graph.cache import Recipe, cached_output, evaluate
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, ancestors, empty_leaf, number_type
from lazyad.graph.operators import Method
from lazyad.graph.record import PICK, apply, capture
from lazyad.graph.rewriting import again, interpret, last_uses
from lazyad.graph.state import Scope, local, modes

# A larger constant is passed in, so that other data needs no other plan.
_LARGEST_LITERAL = 256


class Form(NamedTuple):
    """The type of a parameter or a result."""

    shape: Shape
    dtype: np.dtype[Any]
    device: Any = None

    @classmethod
    def of(cls, value: Any) -> "Form":
        node = as_node(value)
        return cls(node.shape, node.dtype, node.device)


class Call(NamedTuple):
    recipe: Recipe
    #: The positions of its arguments among the subgraph's values.
    inputs: tuple[int, ...]
    #: It was recorded under no_grad().
    stops_gradient: bool

    @property
    def operator(self) -> Any:
        return self.recipe.operator


def as_node(value: Any) -> Node:
    if isinstance(value, Node):
        return value
    return value.node if isinstance(value, ArrayNode) else capture(value)


def _frozen(value: Any) -> Any:
    """Return a setting or a literal in a form that can be hashed, and equals only its like."""
    if isinstance(value, tuple | list):
        return type(value), *map(_frozen, value)
    if isinstance(value, Mapping):
        return tuple((key, _frozen(item)) for key, item in value.items())
    if isinstance(value, np.ndarray | np.generic):
        core = np.asarray(value)[tuple(slice(None if step else 1) for step in value.strides)]
        return type(value), value.shape, value.dtype, core.tobytes()
    if isinstance(value, slice | float | complex | int):
        return type(value), repr(value)
    return value if isinstance(value, Hashable) else id(value)


class Subgraph:
    def __init__(
        self,
        parameters: Sequence[Form],
        literals: Sequence[Any],
        calls: Sequence[Call],
        outputs: Sequence[int],
        results: Sequence[Form],
    ) -> None:
        self.parameters, self.literals, self.calls = tuple(parameters), literals, calls
        #: The positions of the results among the values, and their forms.
        self.outputs, self.results = tuple(outputs), tuple(results)

    @cached_property
    def _key(self) -> Hashable:
        calls = tuple(
            (call.recipe.operator, _frozen(call.recipe.params), call.inputs, call.stops_gradient)
            for call in self.calls
        )
        return self.parameters, _frozen(self.literals), calls, self.outputs

    @cached_property
    def _hash(self) -> int:
        return hash(self._key)

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self is other or (isinstance(other, Subgraph) and self._key == other._key)

    @cached_property
    def _dead_after(self) -> list[list[int]]:
        """For each call, the values that nothing reads after it."""
        return last_uses(self.calls, set(self.outputs))

    def walk(
        self,
        arguments: Sequence[Any],
        step: Callable[[Call, list[Any]], Any],
        lift: Callable[[Any], Any] = lambda literal: literal,
    ) -> list[Any]:
        """Interpret the calls: `step` gives the value of each, and `lift` that of a literal."""
        values = [*arguments, *map(lift, self.literals)]
        first = len(values)
        values += [None] * len(self.calls)
        interpret(zip(count(first), self.calls, self._dead_after), values, step)
        return [values[k] for k in self.outputs]

    @cached_property
    def _overwritten(self) -> dict[int, int]:
        """By the id of a write: its base, if that is read only in part and dies there."""
        shared = {k for call in self.calls for k in call.inputs[call.recipe.operator.partial :]}
        return {
            id(call): call.inputs[0]
            for call, dead in zip(self.calls, self._dead_after, strict=True)
            if call.recipe.operator.in_place
            and call.inputs[0] in dead
            and call.inputs[0] not in shared
        }

    def run(self, *arrays: Any, owned: Container[int] = ()) -> list[Any]:
        """Compute the results with NumPy. It may overwrite the `owned` parameters."""
        first, overwritten = len(arrays) + len(self.literals), self._overwritten
        bases = {
            k
            for k in overwritten.values()
            if (self.calls[k - first].recipe.operator.in_place if k >= first else k in owned)
        }

        def step(call: Call, values: list[Any]) -> Any:
            operator = call.recipe.operator
            if not (operator.partial and call.inputs[0] in bases):
                return evaluate(call.recipe, values)
            if operator.in_place:
                return evaluate(call.recipe, values, is_donated=id(call) in overwritten)
            part = evaluate(call.recipe, values)
            return part if isinstance(part, np.generic) else copied(part)

        return self.walk(arrays, step)

    def inline(self, *arguments: Any) -> list[Any]:
        """Record the calls again, on these nodes or arrays."""
        return self.walk(arguments, emit)


def emit(call: Call, arguments: Sequence[Any]) -> Any:
    """Record one call of a subgraph."""
    if call.recipe.operator is PICK and type(arguments[0]) is tuple:  # of folded constants
        return arguments[0][call.recipe.params["position"]]
    if not call.stops_gradient:
        return again(call.recipe, arguments)
    with modes(allowed=0):
        return again(call.recipe, arguments)


def as_number(x: Any) -> Any:
    return x.item() if isinstance(x, np.generic | np.ndarray) else x


def as_scalar(x: Any) -> Any:
    return np.asarray(x)[()]


def _conversion(function: Callable[[Any], Any], family: str) -> Method:
    operator = Method(function)
    operator.forward, operator.family, operator.ufunc = function, family, np.positive
    operator.rules, operator.reads = (lambda g, y, x: g,), ((),)
    operator.trusted = operator.own_rules = True
    operator.infer = lambda x: ((), x.dtype)
    return operator


#: Between a Python number and the NumPy scalar of its own dtype. Neither changes a bit.
AS_NUMBER, AS_SCALAR = _conversion(as_number, "python"), _conversion(as_scalar, "scalar")


def strongly_typed(value: Any) -> Any:
    """Return a value as it crosses the boundary of a region."""
    node = as_node(value)
    return value if number_type(node) is None else apply(AS_SCALAR, (wrap(node),))


class Recording:
    """Within `with`, calls are recorded and not computed. `close` then makes them a subgraph.

    Whatever they use from outside is captured, and becomes a further parameter.
    """

    def __init__(self, *, is_differentiable: bool = True) -> None:
        #: Every parameter depends on it, and with `is_differentiable` it is a derivative level.
        self.level = Source(may_share=False)
        self._active = self.level.bit if is_differentiable else 0
        self.started = tick()
        self.effects: list[Node] = []

    def __enter__(self) -> "Recording":
        state = local.state
        self._scope = state.scope or Scope()
        self._first_effect = len(self._scope.effects)
        self._modes = modes(lazy=True, scope=self._scope, allowed=state.allowed | self.level.bit)
        self._modes.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self.effects += self._scope.effects[self._first_effect :]
        del self._scope.effects[self._first_effect :]
        self._modes.__exit__(*exception)

    def parameter(self, form: Form) -> Any:
        """Return an array that stands for any value of this form."""
        node = empty_leaf(form.shape, form.dtype, self.level)
        node.active = self._active if form.dtype.kind in "fc" else 0
        if form.device is not None:
            node.device = form.device
        return wrap(node)

    def _is_inside(self, node: Node) -> bool:
        return bool(node.inputs) and node.serial > self.started

    def calls(self, results: Iterable[Node], *, with_effects: bool = True) -> list[Node]:
        """List the recorded calls that the results need or that may raise, in program order."""
        roots = filter(self._is_inside, [*results, *(self.effects if with_effects else ())])
        return ancestors(roots, lambda node: self._is_inside(node) and not node.is_guard)

    def captured(self, parameters: Iterable[Any], results: Iterable[Any]) -> list[Node]:
        """List the nodes from outside that the subgraph would have to be given."""
        results, own = list(map(as_node, results)), set(map(as_node, parameters))
        used = [*(parent for node in self.calls(results) for parent in node.inputs), *results]
        return [
            node
            for node in dict.fromkeys(used)
            if not (node in own or self._is_inside(node) or _is_literal(node))
        ]

    def close(
        self, parameters: Sequence[Any], results: Sequence[Any], *, with_effects: bool = True
    ) -> Subgraph:
        """Return the subgraph from `parameters`, which include all that is captured."""
        given, ends = list(map(as_node, parameters)), list(map(as_node, results))
        order = self.calls(ends, with_effects=with_effects)
        return _subgraph(given, order, ends)


def _is_literal(node: Node) -> bool:
    if node.sources & ledger.live or node.device is not None or type(node.shape) is not tuple:
        return False
    strides = getattr(node.output, "strides", None)
    sizes = node.shape if strides is None else [n for n, s in zip(node.shape, strides) if s]
    return bool(node.computed) and prod(sizes) <= _LARGEST_LITERAL


def _subgraph(parameters: Sequence[Node], order: Sequence[Node], ends: Sequence[Node]) -> Subgraph:
    known = {*parameters, *order}
    used = [*(parent for node in order for parent in node.inputs), *ends]
    constants = [node for node in dict.fromkeys(used) if node not in known]
    assert all(map(_is_literal, constants)), "a captured node is not among the parameters"
    positions = {node: k for k, node in enumerate([*parameters, *constants])}
    first, calls = len(parameters) + len(constants), list[Call]()

    def add(recipe: Recipe, inputs: Iterable[int], stops_gradient: bool = False) -> int:
        calls.append(Call(recipe, tuple(inputs), stops_gradient))
        return first + len(calls) - 1

    def converted(operator: Method, node: Node) -> int:
        return add(Recipe(operator, {}, (), node.dtype, None, None), [positions[node]])

    for node in filter(number_type, parameters):
        positions[node] = converted(AS_NUMBER, node)
    for node in order:
        if node.shape is None:
            raise _unknown_form(node.operator.name, node.location)
        is_stopped = not node.active and any(p.active & ledger.live for p in node.inputs)
        positions[node] = add(Recipe.of(node), map(positions.__getitem__, node.inputs), is_stopped)
    outputs = [converted(AS_SCALAR, n) if number_type(n) else positions[n] for n in ends]
    literals = list(map(cached_output, constants))
    return Subgraph(
        list(map(Form.of, parameters)), literals, calls, outputs, list(map(Form.of, ends))
    )


def extracted(order: Sequence[Node], ends: Sequence[Node]) -> tuple[Subgraph, list[Node]]:
    """Make a subgraph of calls that have been recorded. Also return the nodes that it is given."""
    inside = set(order)
    used = dict.fromkeys(parent for node in order for parent in node.inputs)
    given = [node for node in used if node not in inside and not _is_literal(node)]
    return _subgraph(given, order, ends), given


def _unknown_form(name: str, location: Location | None) -> EmptyNodeError:
    return EmptyNodeError(f"the shape that {name} gives is not known until it runs")


def staged(function: Callable[..., Sequence[Any]], *forms: Form) -> tuple[Subgraph, list[Any]]:
    """Record a function of these forms. Also return what it captures: its last parameters."""
    with Recording() as recording:
        parameters = list(map(recording.parameter, forms))
        given = [array.node for array in parameters]
        results = list(map(as_node, function(*parameters)))
    captured = recording.captured(given, results)
    subgraph = recording.close([*given, *captured], results)
    return subgraph, [strongly_typed(wrap(node)) for node in captured]
