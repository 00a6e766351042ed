"""The one way to walk a graph and emit another.

A transform gives each value a meaning of its own, such as a batch or a value with its tangent, and
a `step` that turns the meanings of a call's inputs into that of its result. The walk goes in
program order, and lets go of each meaning after its last use, so that eager mode frees its memory.
"""

from collections.abc import Callable, Container, Hashable, Iterable, Mapping, Sequence
from typing import Any

from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.record import apply
from lazyad.graph.state import local


def last_uses(calls: Sequence[Any], kept: Container[Hashable]) -> list[list[Any]]:
    """For each call, list the inputs that nothing reads after it."""
    last = {key: position for position, call in enumerate(calls) for key in call.inputs}
    dead: list[list[Any]] = [[] for _ in calls]
    for key, position in last.items():
        if key not in kept:
            dead[position].append(key)
    return dead


def interpret(
    program: Iterable[tuple[Any, Any, Sequence[Any]]],
    values: Any,
    step: Callable[[Any, list[Any]], Any],
) -> None:
    """Fill in `values`. Each line is the key of a result, its call, and what dies after that."""
    for key, call, dead in program:
        if call.operator.in_place and call.inputs[0] not in dead:
            _keep_buffer(values[call.inputs[0]])
        values[key] = step(call, [values[k] for k in call.inputs])
        for k in dead:
            values[k] = None


def _keep_buffer(meaning: Any) -> None:
    """Stop a write from taking a buffer that is still needed: a constant could not be restored."""
    for part in meaning if isinstance(meaning, tuple) else (meaning,):
        if isinstance(part, ArrayNode):
            part.node.is_donatable = False


def dependents(roots: Iterable[Node], given: Iterable[Node]) -> list[Node]:
    """List, in program order, the calls behind the roots that depend on the given nodes."""
    varying = set(given)
    since = min((node.serial for node in varying), default=0)
    found = []
    for node in ancestors(roots, lambda node: node.serial > since and node not in varying):
        if node not in varying and not varying.isdisjoint(node.inputs):
            varying.add(node)
            found.append(node)
    return found


def rewrite(
    roots: Sequence[Node],
    given: Mapping[Node, Any],
    step: Callable[[Node, list[Any]], Any],
    lift: Callable[[Node], Any],
    order: Sequence[Node] | None = None,
) -> list[Any]:
    """Return the meanings of the roots. `lift` gives that of a node that depends on none given.

    A step stops the gradients that its call stopped. `order` lists the calls, if that is known.
    """
    order = dependents(roots, given) if order is None else order
    values, state, own = dict(given), local.state, set(order)
    for parent in (*(parent for node in order for parent in node.inputs), *roots):
        if parent not in values and parent not in own:
            values[parent] = lift(parent)
    allowed = state.allowed

    def stopping(node: Node, operands: list[Any]) -> Any:
        state.allowed = allowed & ~stopped_levels(node)
        return step(node, operands)

    try:
        interpret(zip(order, order, last_uses(order, set(roots))), values, stopping)
    finally:
        state.allowed = allowed
    return [values[root] for root in roots]


def stopped_levels(node: Node) -> int:
    """Return the derivative levels that reach a node's inputs, and not the node."""
    reaching = 0
    for parent in node.inputs:
        reaching |= parent.active
    return reaching & ~node.active


def again(call: Any, arguments: Sequence[Any]) -> Any:
    """Record a node's or a recipe's call on other arguments of the same forms."""
    result = apply(call.operator, arguments, call.params)
    if isinstance(result, ArrayNode) and result.node.shape is None and not result.node.open:
        result.node.shape, result.node.dtype = call.shape, call.dtype  # a foreign one, not yet run
    return result
