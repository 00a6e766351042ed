"""Recording a call as a node. This is the hot path of eager mode.

`apply` refreshes the inputs, puts the call under the guards in force, and computes it unless that
is put off. `_recorded` then builds the node. A call that depends on no leaf and no transform is
folded into a constant.

Most calls depend on nothing but the inputs of the outermost `grad`. Those never change, so such a
node cannot be stale, and nobody will replay it. `Scope.needs_checks` tells that in one test, and
`_recorded_plainly` builds the node.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from operator import attrgetter
from typing import Any
from weakref import ref

import numpy as np
from numpy import dtype, float64, generic, ndarray

from lazyad.errors import DeviceError, LazyadError, located, user_location
from lazyad.graph import guards
from lazyad.graph.arrays import PYTHON_NUMBERS, detached
from lazyad.graph.cache import Recipe, forward_of, refresh, run_partial
from lazyad.graph.capturing import CACHED_NUMBERS, SHARED_BYTES, capture, lent, number, owned
from lazyad.graph.devices import devices_seen, on_host
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import NUMBER_CLASSES, ArrayNode, CachedNode, attach, wrap
from lazyad.graph.leaves import exposure
from lazyad.graph.ledger import forward_levels, ledger, placeholder_sources, tick
from lazyad.graph.liveness import LARGE, free_dead
from lazyad.graph.nodes import NO_PARAMS, Node, describe, leaf, number_type
from lazyad.graph.open_shapes import record_whole
from lazyad.graph.operators import Method, Operator
from lazyad.graph.state import Scope, local
from lazyad.graph.warning_filters import warnings_are_raised

__all__ = ["PICK", "Binary", "apply", "binary_method", "call", "capture", "plain", "read", "unpack"]

Binary = Callable[[Any, Any], Any]
_EXACT_DTYPES = frozenset(type(dtype(letter)) for letter in "?bBhHiIlLqQ")
_keeps_node = attrgetter("keeps_node")
# Given one array, these give one array or scalar, and only its shape can make them raise.
_ONE_TO_ONE = frozenset({"elementwise", "getitem", "reduction", "scan", "trace", "view"})
_LEAST_WATCHED, _BUDGET = LARGE >> 7, LARGE << 5


def _recorded(
    operator: Operator,
    inputs: tuple[Node, ...],
    params: Mapping[str, Any],
    output: Any,
    shape: Any,
    dtype: Any,
    sources: int,
    active: int,
    scope: Scope | None,
    bound: tuple[Node, ...] = (),
    extras: Mapping[str, Any] | None = None,
) -> Any:
    """Build the node of a call, and return an array that points at it. Few have `extras`."""
    node = Node()
    node.operator = operator
    node.inputs = inputs
    node.params = params
    node.guards = bound
    node.output = output
    node.shape = shape
    node.dtype = dtype
    node.sources = sources
    node.active = active
    node.is_donatable = operator.in_place
    node.serial = node.computed = node.checked = tick()
    if extras:
        for name, extra in extras.items():
            setattr(node, name, extra)
    if shape or type(output) is float64 or isinstance(output, generic):
        handle = CachedNode()
    else:
        handle = NUMBER_CLASSES.get(number_type(node), CachedNode)()
    handle.node = node
    handle.layout = None
    if scope is None or not scope.frees_dead:
        node.handle = ref(handle)
        if sources & forward_levels.bits:
            forward_levels.advance(node)
        return handle
    if type(output) is ndarray:
        size = output.size
        is_large = size >= _LEAST_WATCHED and size * (node.serial - scope.started) >= _BUDGET
    else:
        is_large = bool(shape)
    node.handle = ref(handle) if is_large else None  # here only `free_dead` asks for it
    if sources & forward_levels.bits:
        forward_levels.advance(node)
    if scope.recorded is not None:
        scope.recorded.append(ref(node))
    # Reading an element frees nothing.
    if is_large or (scope.watched and (shape != () or not operator.partial)):
        free_dead(scope, handle)
    return handle


def _recorded_plainly(
    operator: Operator,
    inputs: tuple[Node, ...],
    params: Mapping[str, Any],
    output: Any,
    sources: int,
    active: int,
    scope: Any,
) -> Any:
    """Do what `_recorded` does, for one array or NumPy scalar whose sources need no checks."""
    node = Node()
    node.operator = operator
    node.inputs = inputs
    node.params = params
    node.guards = scope.guards
    node.output = output
    node.shape = shape = output.shape
    node.dtype = output.dtype
    node.sources = sources
    node.active = active
    node.is_donatable = False
    node.serial = node.computed = node.checked = serial = tick()
    handle = CachedNode()
    handle.node = node
    handle.layout = node.handle = None
    scope.recorded.append(ref(node))
    if (
        shape
        and output.size >= _LEAST_WATCHED
        and output.size * (serial - scope.started) >= _BUDGET
    ):
        node.handle = ref(handle)
        free_dead(scope, handle)
    elif scope.watched and (shape or not operator.partial):
        free_dead(scope, handle)
    return handle


def apply(operator: Operator, args: Sequence[Any], params: Mapping[str, Any] = NO_PARAMS) -> Any:
    """Record a call, compute it unless that is put off, and return the result as an array."""
    state = local.state
    scope = state.scope
    if len(args) == 1 and scope is not None and isinstance(args[0], ArrayNode):
        parent = args[0].node
        sources, value = parent.sources, parent.output
        if (
            not sources & scope.needs_checks
            and (type(value) is ndarray or type(value) is float64)
            and operator.family in _ONE_TO_ONE
            and not (parent.is_donatable or state.lazy or state.debugs or devices_seen.any)
            and not (scope.guards and scope.guards[0].sources & scope.needs_checks)
        ):
            forward = operator.forward
            try:
                output = forward(value, **params) if params else forward(value)
            except Exception as error:
                _guard_failure(operator, (parent,), params, error)
                raise
            if not sources:
                return _folded(operator, (parent,), output, scope)
            is_exact = type(output.dtype) in _EXACT_DTYPES
            active = (
                parent.active & state.allowed if operator.differentiable and not is_exact else 0
            )
            return _recorded_plainly(operator, (parent,), params, output, sources, active, scope)
    exposed = exposure.bits
    ready = not state.lazy or (operator.infer is None and scope and scope.is_staging)
    inputs: list[Node] = []
    values = []
    sources = active = 0
    uncopied: tuple[int, ...] = ()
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
        elif type(arg) in CACHED_NUMBERS and arg:
            parent = number(arg)
        elif type(arg) is ndarray and arg.nbytes >= SHARED_BYTES:
            uncopied += (len(inputs),)
            parent = lent(arg)
        else:
            parent = capture(arg)
        inputs.append(parent)
        values.append(parent.output)

    sources &= ledger.live
    bound: tuple[Node, ...] = ()
    if not (sources or ready):
        for k, parent in enumerate(inputs):
            refresh(parent)
            values[k] = parent.output
    elif sources and (ledger.guarded or (scope is not None and (scope.guards or scope.is_staging))):
        bound = _guards_on(operator, inputs, sources, scope)
        for guard in bound:
            sources |= guard.sources & ledger.live
    # The node of a constant, or of a call that only jvp follows, soon forgets its inputs.
    keeps_inputs = sources & ~forward_levels.bits if ready else sources
    if uncopied and (keeps_inputs or type(operator.function) is not np.ufunc):
        for k in uncopied:
            inputs[k] = owned(inputs[k])
            values[k] = inputs[k].output
    forward, device = operator.forward, None
    extras: dict[str, Any] | None = None
    if state.debugs or devices_seen.any or not operator.trusted:
        device = _device_of(operator, inputs, params, scope) if devices_seen.any else None
        location = user_location() if state.debugs or not operator.trusted else None
        forward = forward_of(Recipe(operator, params, None, None, location, device), inputs)
        extras = {"device": device, "location": location}
    if operator.partial and keeps_inputs and not inputs[0].inputs:
        inputs[0].is_donatable = False  # this call may need it again, and it cannot be restored

    if ready or not sources:
        try:
            if not params:
                output = forward(*values)
            elif operator.partial and (operator.in_place or inputs[0].is_donatable):
                output = run_partial(forward, operator.in_place, inputs[0], device, values, params)
            else:
                output = forward(*values, **params)
        except Exception as error:
            _guard_failure(operator, inputs, params, error)
            raise
        try:
            shape, dtype = output.shape, output.dtype
        except AttributeError:
            shape, dtype = describe(output)
    elif placeholder_sources.bits and any(parent.open for parent in inputs):
        return record_whole(operator, partial(_again, operator, params), inputs, params)
    else:
        output = shape = dtype = None
        extras = {**(extras or {}), "computed": 0, "checked": 0}
        if operator.infer is not None and all(parent.shape is not None for parent in inputs):
            shape, dtype = operator.infer(*inputs, **params)

    if not sources:
        return _folded(operator, inputs, output, scope)
    if operator.differentiable and type(dtype) not in _EXACT_DTYPES:
        active &= state.allowed & ledger.live
    else:
        active = 0
    parents = tuple(inputs)
    handle = _recorded(
        operator, parents, params, output, shape, dtype, sources, active, scope, bound, extras
    )
    if operator.can_raise and keeps_inputs and operator.can_raise(*inputs, **params):
        _note_effect(handle.node, scope)
    if scope is not None and scope.is_staging and warnings_are_raised():
        scope.may_warn.append(handle.node)
    return handle


def binary_method(
    operator: Operator, on_scalar: Binary, general: Binary, reflected: bool
) -> Binary:
    """Return a method such as `__mul__`, which is `general` with a shortcut for the usual case.

    That is an arithmetic ufunc of two different fresh nodes, in eager mode.
    `on_scalar` gives the same bits, and is quicker if the first operand is a float64.
    """
    forward, can_raise = operator.forward, operator.can_raise

    def method(self: Any, other: Any) -> Any:
        kind = type(other)
        if kind is CachedNode:
            second = other.node
        elif kind in CACHED_NUMBERS and other:
            second = number(other)
        elif isinstance(other, ArrayNode):
            second = other.node
        else:
            return general(self, other)
        first = self.node
        if reflected:
            first, second = second, first
        a = first.output
        b = second.output
        state = local.state
        scope = state.scope
        sources = first.sources | second.sources
        if (
            state.lazy
            or state.debugs
            or a is None
            or b is None
            or self is other
            or (devices_seen.any and (first.device or second.device))
            or (can_raise and second.sources and can_raise(first, second))
        ):
            return general(self, other)
        if (
            scope is None
            or sources & scope.needs_checks
            or (scope.guards and scope.guards[0].sources & scope.needs_checks)
        ):
            is_plain, sources = False, sources & ledger.live
            if (
                not sources
                or (scope is not None and scope.is_staging)
                or sources & (exposure.bits | ledger.guarded)
                or (first.checked < ledger.last_change and first.sources)
                or (second.checked < ledger.last_change and second.sources)
            ):
                return general(self, other)
        else:
            is_plain = True
        try:
            output = on_scalar(a, b) if type(a) is float64 else forward(a, b)
        except Exception as error:
            _guard_failure(operator, (first, second), NO_PARAMS, error)
            raise
        first.is_donatable = second.is_donatable = False
        active = (first.active | second.active) & state.allowed
        inputs = first, second
        if is_plain:
            if sources:
                return _recorded_plainly(
                    operator, inputs, NO_PARAMS, output, sources, active, scope
                )
            return _folded(operator, inputs, output, scope)
        bound, live = () if scope is None else scope.guards, ledger.live
        for guard in bound:
            sources |= guard.sources & live
        shape, dtype = output.shape, output.dtype
        return _recorded(
            operator, inputs, NO_PARAMS, output, shape, dtype, sources, active & live, scope, bound
        )

    return method


def _folded(operator: Operator, inputs: Sequence[Node], output: Any, scope: Scope | None) -> Any:
    """Return the result of a call on constants: a node only where it may yet meet one."""
    if type(output) in PYTHON_NUMBERS:
        return output
    node = leaf(output)
    if devices_seen.any and type(output) is tuple:
        node.device = next(filter(None, (getattr(x, "device", None) for x in inputs)), None)
    if node.device is not None:
        pass  # on a device a constant stays a node, so that only primitives meet its array
    elif any(map(_keeps_node, inputs)):
        node.keeps_node = True
    elif isinstance(output, generic):
        return output
    elif scope is None and not (operator.partial or operator.family == "view"):
        return detached(output)
    node.is_donatable = operator.in_place
    attach(handle := CachedNode(), node)
    return handle


def _again(operator: Operator, params: Mapping[str, Any], *args: Any) -> Any:
    is_node = isinstance(args[0], ArrayNode)
    result = (
        operator.pattern(operator, args)
        if operator.pattern and is_node
        else apply(operator, args, params)
    )
    return unpack(result)


def _device_of(
    operator: Operator, inputs: Sequence[Node], params: Mapping[str, Any], scope: Scope | None
) -> Any:
    """Return the device on which a call runs: that of its inputs."""
    if operator.family == "transfer":
        return params["device"]
    device = next((parent.device for parent in inputs if parent.device), None)
    if device is None or operator.family == "call":
        return device
    for parent in inputs:
        # Under jit, a plain argument is a node too.
        is_node = parent.active or (
            parent.sources & ledger.live and not (scope and scope.is_staging)
        )
        is_node = is_node and (parent.computed or not parent.sources & placeholder_sources.bits)
        # So is all that a loop which is being recorded carries, and it may start on the host.
        is_node = is_node and (parent.computed or (parent.shape != () and scope is None))
        is_elsewhere = parent.device is not device and (parent.device or is_node)
        if is_elsewhere and type(parent.output) is not float:
            other = parent.device.name if parent.device else "cpu"
            raise DeviceError(
                located(
                    f"{operator.name} was given nodes on {device.name} and on {other}",
                    "Move one of them with .to_device(), through which gradients flow.",
                )
            )
    return device


def _guards_on(
    operator: Operator, inputs: Sequence[Node], sources: int, scope: Scope | None
) -> tuple[Node, ...]:
    """Return the guards that are in force for a new node."""
    if scope is not None and scope.is_staging:
        if not scope.nodes_left:
            scope.when_full(scope)
        scope.nodes_left -= 1
        if errors_are_raised():
            scope.obstacle = "it asks np.errstate for exceptions, which only NumPy can raise"
        return scope.guards
    if scope is not None and scope.guards and not any(map(_may_replay, scope.guards)):
        scope.guards = ()  # they were an inner transform's, which has returned
    found = () if scope is None else scope.guards
    if sources & ledger.guarded:
        if operator.family not in guards.HANDING_ON:
            guards.note_use(inputs)
        return guards.binding(sources) + found
    return found


def _note_effect(node: Node, scope: Scope | None) -> None:
    """See to it that a replay makes a call that can raise, even if nothing uses its result."""
    if scope is not None and (scope.keeps_effects or not node.computed):
        scope.effects.append(node)
    if node.computed and node.sources & ~ledger.levels:
        if scope is None:
            guards.enforce_until_used(node)
        elif not scope.is_staging:
            scope.guards = (node,)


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
    if _may_replay(node) and (outside_too or local.state.scope):
        _guard(array, outside_too)
    elif node.sources & ledger.guarded:
        guards.note_use([node])
    return node.output if in_place or node.device is None else on_host(node.output)


def _guard(array: Any, outside_too: bool, **cause: str) -> None:
    params = {"expected": detached(on_host(array.node.output)), "location": user_location()}
    guards.enforce(apply(guards.GUARD, (array,), params | cause).node, outside_too=outside_too)


def _may_replay(node: Node) -> bool:
    return bool(node.sources & ledger.live & ~forward_levels.bits)


def plain(result: Any) -> Any:
    """Return a node's value for the caller to keep, and anything else as it is."""
    return detached(read(result, in_place=True)) if isinstance(result, ArrayNode) else result


def _guard_failure(
    operator: Operator, inputs: Sequence[Node], params: Mapping[str, Any], error: Exception
) -> None:
    """The user's code may catch an exception, and has then learned that the call raises."""
    if not any(map(_may_replay, inputs)):
        return
    if isinstance(error, LazyadError) or not operator.trusted or any(x.device for x in inputs):
        # Such a call is not made a second time, so what is guarded is all that it was given.
        for parent in inputs if local.state.scope else ():
            read(wrap(parent), in_place=True)
        return
    try:
        if operator.infer is not None:
            operator.infer(*inputs, **params)
    except Exception:
        return  # the shapes or the dtypes are to blame, and they never change
    settings = {"call": Recipe(operator, params, None, None, None, None), "error": type(error)}
    cause = f"{operator.name} raised {type(error).__name__}, and no longer does"
    _guard(apply(RAISES, list(map(wrap, inputs)), settings), True, cause=cause)


def raises(*values: Any, call: Recipe, error: type) -> Any:
    """Tell whether a call still raises an exception of this type."""
    try:
        operator = call.operator
        first = detached(values[0]) if operator.in_place else values[0]
        operator.forward(first, *values[1:], **call.params)
    except Exception as found:
        return np.bool_(type(found) is error)
    return np.False_


RAISES = Method(raises)
RAISES.forward, RAISES.trusted, RAISES.differentiable = raises, True, False
RAISES.infer = lambda *inputs, call, error: ((), dtype(bool))


def pick(outputs: Any, *, position: int) -> Any:
    return outputs[position]


PICK = Method(pick)
PICK.forward, PICK.family, PICK.trusted, PICK.reads = pick, "pick", True, ((),)
PICK.infer = lambda node, position: (node.shape[position], node.dtype[position])


def unpack(result: Any) -> Any:
    """Split the result of an operator with several outputs into a tuple of arrays."""
    if not (isinstance(result, ArrayNode) and type(result.node.shape) is list):
        return result
    return tuple([apply(PICK, (result,), {"position": i}) for i in range(len(result.node.shape))])
