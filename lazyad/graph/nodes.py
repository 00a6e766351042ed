"""The records that a graph is made of.

A node is a call: an operator, its input nodes and its settings, with a cache of its output. Its
serial number is later than its inputs', so sorting by that gives program order. What a node stands
for never changes, but it may forget how it was computed once nothing can ask: see `make_leaf`.
A feature that has to remember something about a node declares an `Annotation` in its own module.
"""

from collections.abc import Callable, Iterable, Mapping
from operator import attrgetter
from types import MappingProxyType
from typing import Any, Generic, TypeVar

import numpy as np
from numpy import ndarray

from lazyad.errors import Location
from lazyad.graph.arrays import PYTHON_NUMBERS, AbstractNode
from lazyad.graph.devices import OnDevice
from lazyad.graph.ledger import Source, tick

NO_PARAMS: Mapping[str, Any] = MappingProxyType({})
by_serial = attrgetter("serial")
Value = TypeVar("Value")


class Open:
    """What is known of a node that has no shape until a placeholder is fed (open_shapes.py)."""

    def __init__(self, expand: Any, trials: tuple["Node", ...]) -> None:
        self.expand, self.trials = expand, trials
        shapes = [trial.shape for trial in trials]
        is_known = len(set(map(len, shapes))) == 1
        #: With None for an open size.
        self.shape: Any = (
            tuple(m if m == n else None for m, n in zip(*shapes)) if is_known else None
        )
        #: Python has read the shape, so a feed has to bear it out.
        self.is_relied_on = False


class Node(AbstractNode):
    """An operator and its arguments. The arrays that users hold point at one of these."""

    __slots__ = (
        "__dict__",
        "__weakref__",
        "active",
        "checked",
        "computed",
        "dtype",
        "guards",
        "handle",
        "inputs",
        "is_donatable",
        "operator",
        "output",
        "params",
        "serial",
        "shape",
        "sources",
    )

    operator: Any
    inputs: tuple["Node", ...]
    params: Mapping[str, Any]
    #: Checks that must pass before this node is computed.
    guards: tuple["Node", ...]
    #: The cache. None if never computed, freed as dead, or donated to a later write.
    output: Any
    #: None until known. A node with several outputs has a list of each.
    shape: Any
    dtype: Any
    #: The bits of the leaves and transforms that the value depends on; 0 for a constant.
    sources: int
    #: The derivative levels whose gradients flow through this node.
    active: int
    #: Ticks: when it was recorded, last computed (0 for never), and last known to be fresh.
    serial: int
    computed: int
    checked: int
    #: Nothing needs the buffer of this write's result, so the next write may reuse it.
    is_donatable: bool
    #: A weak reference to the array that the user was given.
    handle: Any

    # Few nodes have the rest, so it takes no room in the others.
    grad: Any = None
    #: None for the host.
    device: Any = None
    name: str | None = None
    location: Location | None = None
    source: Source | None = None
    variable = False
    is_guard = False
    is_placeholder = False
    open: Open | None = None
    #: For a random leaf, how it is drawn.
    draw: Any = None
    #: For a constant: what is computed from it stays a node even outside a scope.
    keeps_node = False
    #: What repeated calls of `forward` and `backward` on this node have prepared.
    replay: Any = None

    def __repr__(self) -> str:
        return f"Node({self.operator or 'leaf'}, {len(self.inputs)} arguments)"


class Annotation(Generic[Value]):
    """A value that one feature keeps for some nodes. It lives exactly as long as its node."""

    __slots__ = ("key",)

    def __init__(self, name: str) -> None:
        self.key = f"annotation {name}"

    def get(self, node: Node) -> Value | None:
        return getattr(node, self.key, None)

    def set(self, node: Node, value: Value | None) -> None:
        setattr(node, self.key, value)


def describe(output: Any) -> tuple[Any, Any]:
    """Return the shape and dtype of a value."""
    if type(output) is tuple:
        return [part.shape for part in output], [part.dtype for part in output]
    if type(output) in PYTHON_NUMBERS:
        return (), _PYTHON_DTYPES[type(output)]
    return output.shape, output.dtype


_PYTHON_DTYPES = {kind: np.dtype(kind) for kind in PYTHON_NUMBERS}


_NUMBER_TYPES = {dtype.kind: kind for kind, dtype in _PYTHON_DTYPES.items()}


def number_type(node: Node) -> type | None:
    """Return the type of a node that is a Python number, which NumPy treats as weakly typed."""
    while node.output is None and node.inputs and node.operator.family == "identity":
        node = node.inputs[0]
    if node.output is None and node.inputs and node.operator.family == "python":
        return _NUMBER_TYPES[node.dtype.kind]
    return type(node.output) if type(node.output) in PYTHON_NUMBERS else None


def leaf(output: Any, source: Source | None = None, active: int = 0) -> Node:
    """Make a node that holds `output`, which nobody may change afterwards."""
    node = Node()
    node.operator = node.handle = None
    node.inputs = node.guards = ()
    node.params = NO_PARAMS
    node.output = output
    if type(output) is ndarray:
        node.shape, node.dtype = output.shape, output.dtype
    else:
        node.shape, node.dtype = describe(output)
        if type(output) is OnDevice:
            node.device = output.device
    node.active = active
    node.is_donatable = False
    node.serial = node.computed = node.checked = tick()
    if source is None:
        node.sources = 0
    else:
        node.source = source
        node.sources = source.bit
    return node


def empty_leaf(shape: Any, dtype: Any, source: Source | None) -> Node:
    """Make a node that has no value yet."""
    node = leaf(0.0, source)
    node.output, node.shape, node.dtype, node.computed, node.checked = None, shape, dtype, 0, 0
    return node


def outline_of(call: Any, inputs: Iterable[Any] | None = None) -> Node:
    """Copy a call with only the forms of its inputs, so that the copy keeps no graph alive."""

    def form(like: Any) -> Node:
        node = empty_leaf(like.shape, like.dtype, None)
        node.device = like.device
        return node

    node = form(call)
    node.operator, node.params, node.location = call.operator, call.params, call.location
    node.inputs = tuple(map(form, call.inputs if inputs is None else inputs))
    return node


def make_leaf(node: Node) -> None:
    """Let a node that holds its output forget the call that gave it, and so free its ancestors."""
    node.operator, node.inputs, node.params, node.guards = None, (), NO_PARAMS, ()


def ancestors(
    roots: Iterable[Node],
    enter: Callable[[Node], object] | None = None,
    *,
    with_guards: bool = True,
) -> list[Node]:
    """List the roots and what they depend on, in program order, as far as `enter` allows."""
    seen = set(roots)
    found = list(seen)
    for node in found:
        for parent in node.inputs + node.guards if with_guards else node.inputs:
            if parent not in seen:
                seen.add(parent)
                if enter is None or enter(parent):
                    found.append(parent)
    found.sort(key=by_serial)
    return found
