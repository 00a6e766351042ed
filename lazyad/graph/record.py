"""Recording a call as a node. This is the hot path of eager mode."""

from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from operator import attrgetter
from typing import Any
from weakref import ref

from numpy import dtype, float64, generic, ndarray

from lazyad.errors import DeviceError, located, user_location
from lazyad.graph import guards
from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric, detached
from lazyad.graph.cache import forward_of, refresh, run_partial
from lazyad.graph.devices import on_host
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import NUMBER_CLASSES, ArrayNode, CachedNode, wrap
from lazyad.graph.leaves import exposure
from lazyad.graph.ledger import ledger, placeholder_sources, tick
from lazyad.graph.nodes import NO_PARAMS, Node, describe, leaf, number_type
from lazyad.graph.open_shapes import record_whole
from lazyad.graph.operators import Method, Operator
from lazyad.graph.pruning import LARGE, prune
from lazyad.graph.state import Scope, local

Binary = Callable[[Any, Any], Any]
_EXACT_DTYPES = frozenset(type(dtype(letter)) for letter in "?bBhHiIlLqQ")
_CACHED_NUMBERS = frozenset({float, int})
_keeps_node = attrgetter("keeps_node")
_number = lru_cache(maxsize=1024, typed=True)(leaf)


def capture(data: Any) -> Node:
    """Make a constant of `data` as it is at this moment."""
    if type(data) in PYTHON_NUMBERS:
        # 0.0 and -0.0 would share a cache entry.
        return _number(data) if data and type(data) is not complex else leaf(data)
    if isinstance(data, generic) and data.dtype.kind in "fiubc":
        return leaf(data)
    return leaf(as_numeric(data, copy=True))


def apply(operator: Operator, args: Sequence[Any], params: Mapping[str, Any] = NO_PARAMS) -> Any:
    """Record a call, compute it unless that is put off, and return the result as an array."""
    state = local.state
    scope, exposed = state.scope, exposure.bits
    ready = not state.lazy or (operator.infer is None and scope and scope.is_staging)
    inputs: list[Node] = []
    values = []
    sources = active = 0
    for arg in args:
        if type(arg) is CachedNode or isinstance(arg, ArrayNode):
            parent = arg.node
            sources |= parent.sources
            active |= parent.active
            if parent.is_donatable and (inputs or not operator.partial):
                parent.is_donatable = False
            if (
                parent.checked < ledger.last_change
                or parent.output is None
                or (exposed and parent.sources & exposed)
            ):
                if ready and (parent.computed or (scope and scope.is_staging)):
                    refresh(parent)
                elif parent.sources:
                    ready = False
        else:
            parent = _number(arg) if type(arg) in _CACHED_NUMBERS and arg else capture(arg)
        inputs.append(parent)
        values.append(parent.output)

    node = Node()
    node.operator = operator
    node.inputs = tuple(inputs)
    node.params = params
    node.guards = ()
    node.is_donatable = operator.in_place
    node.sources = sources = sources & ledger.live
    if sources and (ledger.guarded or (scope is not None and (scope.guards or scope.is_staging))):
        _bind(node, scope)
    forward = _placed(node, scope) if ledger.takes_detours else operator.forward

    if ready or not sources:
        try:
            if not params:
                output = forward(*values)
            elif operator.partial and (operator.in_place or inputs[0].is_donatable):
                output = run_partial(node, values)
            else:
                output = forward(*values, **params)
        except Exception:
            _guard_failure(node)
            raise
        try:
            node.shape = output.shape
            node.dtype = output.dtype
        except AttributeError:
            node.shape, node.dtype = describe(output)
        node.output = output
        node.serial = node.computed = node.checked = tick()
    elif placeholder_sources.bits and any(parent.open for parent in inputs):
        return record_whole(operator, partial(_again, operator, params), inputs, params)
    else:
        output = node.output = None
        node.shape = node.dtype = None
        if operator.infer is not None and all(parent.shape is not None for parent in inputs):
            node.shape, node.dtype = operator.infer(*inputs, **params)
        node.serial, node.computed, node.checked = tick(), 0, 0

    if not sources:
        if node.device is not None:
            pass  # on a device a constant stays a node, so that only primitives meet its array
        elif any(map(_keeps_node, inputs)) and type(output) not in PYTHON_NUMBERS:
            node.keeps_node = True
        elif isinstance(output, generic) or type(output) in PYTHON_NUMBERS:
            return output
        elif scope is None and not (operator.partial or operator.family == "view"):
            return detached(output)
        node.operator, node.inputs, node.params, active = None, (), NO_PARAMS, 0
    elif not operator.trusted:
        node.location = user_location()
    if operator.can_raise and scope and sources and operator.can_raise(*inputs, **params):
        scope.effects.append(node)
    if operator.differentiable and type(node.dtype) not in _EXACT_DTYPES:
        node.active = active & state.allowed & ledger.live
    else:
        node.active = 0

    if node.shape or isinstance(output, generic):
        handle = CachedNode()
    else:
        handle = NUMBER_CLASSES.get(number_type(node), CachedNode)()
    handle.node = node
    handle.layout = None
    node.handle = ref(handle)
    if (
        scope is not None
        and scope.prunes
        and (node.shape != () or not operator.partial)  # reading an element frees nothing
        and (scope.watched or (output.size >= LARGE if type(output) is ndarray else node.device))
    ):
        prune(scope, node)
    return handle


def binary_method(
    operator: Operator, on_scalar: Binary, general: Binary, reflected: bool
) -> Binary:
    """Return a method such as `__mul__`, which is `general` with a shortcut for the usual case.

    That is an arithmetic ufunc of fresh nodes, with no guard in force, in eager mode.
    `on_scalar` gives the same bits, and is quicker if the first operand is a float64.
    """
    forward = operator.forward

    def method(self: Any, other: Any) -> Any:
        if type(other) in _CACHED_NUMBERS and other:
            second = _number(other)
        elif isinstance(other, ArrayNode):
            second = other.node
        else:
            return general(self, other)
        first, state = self.node, local.state
        scope, live = state.scope, ledger.live
        if (
            state.lazy
            or ledger.takes_detours
            or first.output is None
            or second.output is None
            or (scope is not None and (scope.guards or scope.is_staging))
            or not (sources := (first.sources | second.sources) & live)
            or sources & (exposure.bits | ledger.guarded)
            or (first.checked < ledger.last_change and first.sources)
            or (second.checked < ledger.last_change and second.sources)
        ):
            return general(self, other)
        if reflected:
            first, second = second, first
        node = Node()
        node.operator, node.inputs, node.params = operator, (first, second), NO_PARAMS
        try:
            a = first.output
            node.output = output = (on_scalar if type(a) is float64 else forward)(a, second.output)
        except Exception:
            _guard_failure(node)
            raise
        node.shape, node.dtype = output.shape, output.dtype
        node.guards, node.sources = (), sources
        node.is_donatable = first.is_donatable = second.is_donatable = False
        node.serial = node.computed = node.checked = tick()
        node.active = (first.active | second.active) & state.allowed & live
        handle = CachedNode()
        handle.node, handle.layout, node.handle = node, None, ref(handle)
        has_axes = first.shape or second.shape
        if has_axes and scope and (scope.watched or output.size >= LARGE) and scope.prunes:
            prune(scope, node)
        return handle

    return method


def _again(operator: Operator, params: Mapping[str, Any], *args: Any) -> Any:
    is_node = isinstance(args[0], ArrayNode)
    result = (
        operator.pattern(operator, args)
        if operator.pattern and is_node
        else apply(operator, args, params)
    )
    return unpack(result)


def _placed(node: Node, scope: Scope | None) -> Any:
    """Give a new node the device of its inputs, and return the function that computes it."""
    if local.state.debugs:
        node.location = user_location()
    if node.operator.family == "transfer":
        node.device = node.params["device"]
    elif device := next((parent.device for parent in node.inputs if parent.device), None):
        node.device = device
        for parent in node.inputs:
            # Under jit, a plain argument is a node too.
            is_node = parent.active or (
                parent.sources & ledger.live and not (scope and scope.is_staging)
            )
            is_node = is_node and (parent.computed or not parent.sources & placeholder_sources.bits)
            is_elsewhere = parent.device is not device and (parent.device or is_node)
            if is_elsewhere and type(parent.output) is not float:
                raise _on_two_devices(node, parent)
    return forward_of(node)


def _on_two_devices(node: Node, parent: Node) -> DeviceError:
    other = parent.device.name if parent.device else "cpu"
    return DeviceError(
        located(
            f"{node.operator.name} was given nodes on {node.device.name} and on {other}",
            "Move one of them with .to_device(), through which gradients flow.",
        )
    )


def _bind(node: Node, scope: Scope | None) -> None:
    """Put a new node under the guards that are in force."""
    if scope is None or not scope.is_staging:
        node.guards = guards.binding(node.sources) if node.sources & ledger.guarded else ()
    else:
        if not scope.nodes_left:
            scope.when_full(scope)
        scope.nodes_left -= 1
        if errors_are_raised():
            scope.obstacle = "it asks np.errstate for exceptions, which only NumPy can raise"
    if scope is not None:
        node.guards += scope.guards
    for guard in node.guards:
        node.sources |= guard.sources


def call(operator: Operator, *args: Any, **params: Any) -> Any:
    """Apply an operator to nodes or to plain arrays, whichever it is given."""
    for arg in args:
        if isinstance(arg, ArrayNode):
            return apply(operator, args, params or NO_PARAMS)
    return operator.forward(*args, **params)


def read(array: Any, *, outside_too: bool = False, in_place: bool = False) -> Any:
    """Hand a node's fresh output to Python, and guard what is recorded next against a change.

    A scope guards every read. Outside one, only decisions are guarded: `outside_too`.
    The output is brought to the host, unless it is wanted `in_place`.
    """
    if not isinstance(array, ArrayNode):
        return array
    node = array.node
    refresh(node)
    node.is_donatable = False
    if node.sources & ledger.live and (outside_too or local.state.scope):
        params = {"expected": detached(on_host(node.output)), "location": user_location()}
        guards.enforce(apply(guards.GUARD, (array,), params).node, outside_too=outside_too)
    return node.output if in_place or node.device is None else on_host(node.output)


def plain(result: Any) -> Any:
    """Return a node's value for the caller to keep, and anything else as it is."""
    return detached(read(result, in_place=True)) if isinstance(result, ArrayNode) else result


def _guard_failure(node: Node) -> None:
    """The user's code may catch an exception, and has then learned something of the inputs."""
    if local.state.scope:
        for parent in node.inputs:
            read(wrap(parent), in_place=True)


def pick(outputs: Any, *, position: int) -> Any:
    return outputs[position]


PICK = Method(pick)
PICK.forward, PICK.family, PICK.trusted = pick, "pick", True
PICK.infer = lambda node, position: (node.shape[position], node.dtype[position])


def unpack(result: Any) -> Any:
    """Split the result of an operator with several outputs into a tuple of arrays."""
    if not (isinstance(result, ArrayNode) and type(result.node.shape) is list):
        return result
    return tuple([apply(PICK, (result,), {"position": i}) for i in range(len(result.node.shape))])
