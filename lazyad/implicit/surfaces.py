"""The surface on which a function jumps: where the margin of one of its decisions is constant.

The function is run on both sides of a jump, with its loops and branches written out. The first
decision that differs is the cause, and the gradient of its margin is the surface's normal.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node
from lazyad.graph.record import PICK
from lazyad.graph.subgraphs import Call, Subgraph, emit, strongly_typed
from lazyad.implicit.callbacks import Callback, Staged, isolated, value_of
from lazyad.implicit.derivatives import Arrays, linearized
from lazyad.implicit.jumps import decision_of
from lazyad.ops.control.primitives import BRANCH, LOOP

_COMPARISONS = np.less, np.less_equal, np.greater, np.greater_equal
_MARGINS: dict[Any, Any] = {
    **dict.fromkeys(_COMPARISONS, np.subtract),
    **dict.fromkeys((np.floor_divide, np.remainder, np.fmod), np.divide),
    **dict.fromkeys((np.heaviside, np.arctan2), lambda first, _: first),
    np.copysign: lambda _, sign: sign,
}


def _written_out(subgraph: Subgraph, args: Sequence[Any], calls: list[Node]) -> Arrays:
    def step(call: Call, operands: Arrays) -> Any:
        operator, settings = call.recipe.operator, call.recipe.params
        if operator is BRANCH:
            side = settings["sides"][bool(value_of(operands[0]))]
            return tuple(_written_out(side, operands[1:], calls))
        if operator is LOOP:
            body, taken, goes_on = settings["body"], np.int64(0), True
            carried, others = operands[1 : len(body.results)], operands[len(body.results) :]
            while value_of(goes_on) and taken < value_of(operands[0]):
                goes_on, *carried = _written_out(body, [taken, *carried, *others], calls)
                taken += 1
            return taken, *carried
        if operator is PICK and type(operands[0]) is tuple:
            return operands[0][settings["position"]]
        result = emit(call, operands)
        if isinstance(result, ArrayNode) and any(parent.active for parent in result.node.inputs):
            calls.append(result.node)
        return result

    return subgraph.walk(args, step)


def _decisions(f: Staged, *args: Any) -> list[tuple[Node, Any]]:
    calls: list[Node] = []
    _written_out(f.subgraph, [*args, *f.constants], calls)
    pairs = ((node, decision_of(node)) for node in calls)
    return [(node, np.asarray(value_of(found))) for node, found in pairs if found is not None]


def _margin(node: Node, before: Any, after: Any) -> Any:
    """Return the margin of the first element that differs, or None if it is not known."""
    operator, inputs = node.operator, list(map(strongly_typed, map(wrap, node.inputs)))
    if operator.family == "search":
        margins = inputs[1] - inputs[0][np.minimum(np.minimum(before, after), len(inputs[0]) - 1)]
    elif operator.family not in ("elementwise", "python"):
        return None
    elif len(inputs) == 1:
        margins = inputs[0]
    elif (margin := _MARGINS.get(operator.ufunc or operator.function)) is None:
        return None
    else:
        margins = margin(*inputs)
    shape = np.broadcast_shapes(margins.shape, before.shape)
    position = np.argmax(np.broadcast_to(before != after, shape))
    return np.broadcast_to(margins, shape).ravel()[position].astype(float)


def normal_of(
    f: Callback, positions: Sequence[int], before: Sequence[Any], after: Sequence[Any]
) -> Arrays | None:
    """Return the normal in the first argument and in the chosen ones, between two close points.

    That is None if it cannot be found, or if several surfaces meet there.
    """
    if not isinstance(f, Staged):
        return None
    later: list[tuple[Node, Any]] = []

    def note(*args: Any) -> Arrays:
        later.extend(_decisions(f, *args))
        return []

    def margin(*args: Any) -> Arrays:
        for (node, value), (other, following) in zip(_decisions(f, *args), later):
            if node.operator is not other.operator or value.shape != following.shape:
                break
            if not np.array_equal(value, following, equal_nan=True):
                return [] if (found := _margin(node, value, following)) is None else [found]
        return []

    with isolated():
        linearized(note, after, [0, *positions])
        found, pull = linearized(margin, before, [0, *positions])
        if not found:
            return None
        normal = [np.asarray(value_of(part), float) for part in pull(np.float64(1))]
    return normal if _moves_alone(f, positions, normal, before, after) else None


def _moves_alone(
    f: Callback,
    positions: Sequence[int],
    normal: Arrays,
    before: Sequence[Any],
    after: Sequence[Any],
) -> bool:
    """Tell whether moving the chosen arguments across the surface makes the whole jump."""
    parts = list(zip([0, *positions], normal))
    crossed = sum(np.sum(n * (after[k] - before[k])) for k, n in parts)
    size = sum(np.sum(np.abs(n * before[k])) for k, n in parts)
    length = sum(np.sum(n * n) for _, n in parts[1:])
    if not (length and np.isfinite(length)):
        return False
    ends = [f.run(*args)[0] for args in (before, after)]
    allowed = 1e-3 * np.abs(ends[1] - ends[0]).max()
    for sign in (np.sign(crossed),) if crossed else (1, -1):
        step, moved = sign * (10 * abs(crossed) + 2e-7 * size + 1e-100) / length, list(before)
        for k, n in parts[1:]:
            moved[k] = (before[k] + step * n).astype(before[k].dtype)[()]
        if (np.abs(f.run(*moved)[0] - ends[1]) <= allowed + 1e-4 * np.abs(ends[1])).all():
            return True
    return False
