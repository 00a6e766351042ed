"""The tangent of one call, from those of its inputs. A tangent that is zero is None.

No op has to state a second derivative rule for this. An elementwise rule multiplies by a slope,
which serves in either direction. A linear op is its own tangent, and a multilinear one is so in
each input. An op may declare a `tangent_rule`. Any other has its reverse rule transposed: that rule
is linear in the cotangent, so its own pullback maps the inputs' tangents to the output's.
Like the reverse rules, all this runs on plain arrays and on nodes alike.
"""

from collections.abc import Callable, Sequence
from functools import lru_cache, partial
from math import inf
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.graph.arrays import conjugated, has_nan, stand_in
from lazyad.graph.cache import Recipe, evaluate
from lazyad.graph.gradients import Structured, fit, passed_on
from lazyad.graph.handles import ArrayNode, as_operand, wrap
from lazyad.graph.ledger import Source, forward_levels, ledger
from lazyad.graph.nodes import Node, leaf, outline_of
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, unpack
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.subgraphs import Subgraph, emit
from lazyad.graph.sweep import input_gradients, sweep
from lazyad.graph.transfers import moved
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times_gradient
from lazyad.ops.kinks import MAGNITUDES, beyond_kink

Call = Node | Recipe
Values = Sequence[Any]
Rule = Callable[[Call, Values, Any, Values], Any]
_FACTORS = frozenset({float, int, np.float64, np.float32})
_SATURATING = {np.divide, np.reciprocal, np.power, np.float_power, np.exp, np.exp2, np.expm1}
_SATURATING |= {np.tanh, np.arctan, np.arctan2, np.logaddexp, np.logaddexp2}
_PLAIN = _FACTORS | {ndarray, type(None), complex, np.complex128, np.complex64}


class OnDemand:
    """The tangents of a call's outputs. Each is worked out, and may fail, only if it is used."""

    def __init__(self, compute: Callable[[int], Any], count: int) -> None:
        self._compute, self._count, self._known = compute, count, dict[int, Any]()

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, position: int) -> Any:
        if position >= self._count:
            raise IndexError(position)
        if position not in self._known:
            self._known[position] = self._compute(position)
        return self._known[position]


def _has_node(arrays: Values) -> bool:
    if _PLAIN.issuperset(map(type, arrays)):
        return False
    return any(isinstance(array, ArrayNode) for array in arrays)


def fitted(tangent: Any, shape: Any, dtype: Any) -> Any:
    """Give a tangent the broadcasting and the promotion that the value went through."""
    if tangent is None or dtype.kind not in "fc":
        return None
    if tangent.dtype != dtype:
        tangent = cast(tangent if dtype.kind == "c" else np.real(tangent), dtype)
    return tangent if tangent.shape == shape else np.broadcast_to(tangent, shape)


def _sum_of_rules(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    total, is_owned, params = None, False, call.params
    for rule, tangent in zip(call.operator.rules, tangents):
        if tangent is None or rule is None:
            continue
        if tangent.dtype is not call.dtype and tangent.dtype.kind != "c":
            tangent = cast(tangent, call.dtype)
        if rule is passed_on:
            part = tangent
        elif params:
            part = rule(tangent, output, *values, **params)
        else:
            part = rule(tangent, output, *values)
        if part is None:
            continue
        if total is None:
            total = part
            is_owned = type(part) is ndarray and part is not tangent and part.base is None
        elif (
            is_owned
            and type(part) is ndarray
            and (part.shape, part.dtype) == (total.shape, total.dtype)
        ):
            total += part
        else:
            total = total + part
    return total


def _sum(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    a, b = tangents
    if a is None or b is None:
        return _sum_of_rules(call, tangents, output, values)
    return a + b if call.operator.function is np.add else a - b


def _product(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    """A finite factor needs no care for zero times inf."""
    (of_a, of_b), (a, b) = tangents, values
    if (
        type(a) is type(b) is type(of_a) is type(of_b) is ndarray
        and call.operator.function is np.multiply
    ):
        total = of_a * b + of_b * a
        if not has_nan(total):
            return total
    if of_b is None and type(b) in _FACTORS and 0 < abs(b) < inf:
        return of_a * b if call.operator.function is np.multiply else of_a / b
    is_scaled = of_a is None and type(a) in _FACTORS and 0 < abs(a) < inf
    if is_scaled and call.operator.function is np.multiply:
        return of_b * a
    return _elementwise(call, tangents, output, values)


def _sign(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    """The rule of a complex sign is no product with a slope."""
    return _transposed(call, tangents, output, values) if call.dtype.kind == "c" else None


def _elementwise(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    if not _PLAIN.issuperset(map(type, (output, *tangents, *values))):
        tangents = _without_saturated(call, tangents, output, values)
        return _marking_kink(call, _sum_of_rules(call, tangents, output, values), output)
    return _elementwise_on_arrays(call, tangents, output, values)


def _elementwise_on_arrays(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    state = local.state
    try:
        state.defers_nan_checks = True
        total = _sum_of_rules(call, tangents, output, values)
    finally:
        state.defers_nan_checks = False
    if total is not None and has_nan(total):
        tangents = _without_saturated(call, tangents, output, values)
        return _sum_of_rules(call, tangents, output, values)
    return total


def _may_hold(condition: Any) -> bool:
    if not isinstance(condition, ArrayNode):
        return bool(condition.any())
    node = condition.node
    may_change = node.sources & ledger.live & ~forward_levels.bits
    return bool(may_change or node.output is None or node.device or node.output.any())


def _without_saturated(call: Call, tangents: Values, output: Any, values: Values) -> Values:
    """Drop the tangent of an input that has overflowed, where the result is finite all the same.

    So 1 / (1 + exp(-x)) has slope 0 far out, as it has in reverse mode, and not inf times 0.
    """
    function = call.operator.function
    is_special = isinstance(function, np.ufunc) and not hasattr(np, function.__name__)
    if not (is_special or function in _SATURATING):
        return tangents
    found = list(tangents)
    for k, (tangent, x) in enumerate(zip(tangents, values)):
        if tangent is None or (function is np.divide and not k):
            continue
        if function is np.exp or function is np.exp2:  # the tangent may overflow before the input
            is_flat = np.equal(output, 0)
        else:
            is_flat = np.isinf(x) & np.isfinite(output)
        if _may_hold(is_flat):
            found[k] = np.where(is_flat, 0, tangent)
    return found


def _marking_kink(call: Call, tangent: Any, output: Any) -> Any:
    """Let a second derivative through the kink of a magnitude be NaN, and not silently wrong."""
    operator = call.operator
    if (
        operator not in MAGNITUDES
        or tangent is None
        or np.sqrt in (operator.function, operator.ufunc)
    ):
        return tangent
    if not (isinstance(output, ArrayNode) and output.node.active & local.state.allowed):
        return tangent
    zero = np.where(output == 0, output, 0)
    return tangent + beyond_kink(zero, output, output, output, is_steep=True)


def _again(call: Call, arguments: Values, *, is_donated: bool = False) -> Any:
    if call.device is not None or _has_node(arguments):
        return apply(call.operator, arguments, call.params)
    if call.operator.in_place:
        return evaluate(call, arguments, is_donated=is_donated)
    return call.operator.forward(*arguments, **call.params)


def _linear(
    call: Call, tangents: Values, output: Any, values: Values, is_donated: bool = False
) -> Any:
    operator, arguments = call.operator, list(values)
    count = len(operator.rules) or len(values)
    for k, tangent in enumerate(tangents[:count]):
        if operator.rules and operator.rules[k] is None:
            continue
        if tangent is None:
            shape = np.shape(values[k]) if not operator.rules else () if k else call.shape
            tangent, is_donated = stand_in(shape, call.dtype), is_donated and k > 0
            tangent = wrap(leaf(tangent)) if _has_node(tangents) else tangent
        arguments[k] = tangent
    if operator.in_place and isinstance(base := arguments[0], ArrayNode):
        base.node.is_donatable &= is_donated or bool(base.node.inputs)
    return _again(call, arguments, is_donated=is_donated)


def _of_first(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    """The call is linear in its first input, and the others are indices."""
    return _again(call, [tangents[0], *values[1:]])


def _multilinear(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    parts = [
        _again(call, [*values[:k], tangent, *values[k + 1 :]])
        for k, tangent in enumerate(tangents)
        if tangent is not None
    ]
    return sum(parts[1:], parts[0])


def _reduction(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    if call.operator.ufunc is np.add:
        return _of_first(call, tangents, output, values)
    if call.operator.family != "reduction":
        return _transposed(call, tangents, output, values)
    # Each element reaches one result, so the gradient of their sum holds all the slopes.
    ones = np.ones(call.shape, call.dtype)[()]
    slopes = call.operator.rules[0](ones, output, *values, **call.params)
    return np.sum(times_gradient(tangents[0], slopes), **call.params)


def _as_node(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_as_node, value))
    return value if isinstance(value, ArrayNode) else as_operand(leaf(value))


def _transposed(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    output, *values = map(_as_node, (output, *values))
    node = outline_of(call, [x.node if isinstance(x, ArrayNode) else leaf(x) for x in values])
    transpose = partial(_transposed_at, node, tangents, output, values)
    return OnDemand(transpose, len(call.shape)) if type(call.shape) is list else transpose(None)


def _transposed_at(
    node: Node, tangents: Values, output: Any, values: Values, position: int | None
) -> Any:
    state, level = local.state, Source(may_share=False)
    shape, dtype = node.shape, node.dtype
    if position is not None:
        shape, dtype = shape[position], dtype[position]
    if dtype.kind not in "fc":
        return None
    on_nodes = _has_node(tangents) or any(
        isinstance(x, ArrayNode) and x.node.sources for x in values
    )
    scope = (state.scope if on_nodes else None) or Scope()
    effects, wanted = len(scope.effects), [tangent is not None for tangent in tangents]
    # The rule is linear, so any cotangent will do.
    ones = np.broadcast_to(dtype.type(1), shape) if state.lazy else np.ones(shape, dtype)[()]
    start = wrap(leaf(ones, level, level.bit))
    seeds: dict[Node, Any] = {}
    try:
        with modes(scope=scope, allowed=state.allowed | level.bit), np.errstate(all="ignore"):
            grad = moved(start, node.device)
            if position is not None:
                grad = tuple(grad if k == position else None for k in range(len(node.shape)))
            parts = input_gradients(node, wanted, grad, output, values)
            for parent, part, tangent in zip(node.inputs, parts, tangents):
                if isinstance(part, Structured):
                    part = part.add_to(None, parent, False, False)
                if tangent is not None and isinstance(part, ArrayNode):
                    root, seed = fit(part, parent).node, conjugated(tangent)
                    seeds[root] = seeds[root] + seed if root in seeds else seed
    finally:
        level.close()
        del scope.effects[effects:]
    found = sweep(seeds, level.bit, on_nodes=on_nodes).get(start.node)
    return None if found is None else moved(conjugated(found), node.device)


def _declared(call: Call, tangents: Values, output: Any, values: Values) -> Any:
    found = call.operator.tangent_rule(tangents, output, *values, **call.params)
    if type(call.shape) is not list:
        return _marking_kink(call, found, output)
    return found and tuple(map(fitted, unpack(found), call.shape, call.dtype))


_BY_FUNCTION: dict[Any, Rule] = {
    **dict.fromkeys([np.add, np.subtract], _sum),
    **dict.fromkeys([np.multiply, np.divide], _product),
    np.where: _linear,
    np.sign: _sign,
}
_BY_FAMILY: dict[str | None, Rule] = {
    **dict.fromkeys(["elementwise", "python", "scalar"], _elementwise),
    **dict.fromkeys(["identity", "barrier", "check"], _sum_of_rules),
    **dict.fromkeys(["view", "getitem", "trace", "fourier", "transfer"], _of_first),
    **dict.fromkeys(["join", "write"], _linear),
    **dict.fromkeys(["matmul", "convolve"], _multilinear),
    **dict.fromkeys(["reduction", "scan"], _reduction),
    "pick": lambda call, tangents, output, values: tangents[0][call.params["position"]],
}


@lru_cache(maxsize=1024)
def own_rule(operator: Operator, on_arrays: bool = False) -> Rule:
    """Choose the rule of one of lazyad's own operators. Its result has yet to be `fitted`."""
    if operator.tangent_rule is not None:
        return _declared
    if not (operator.rules or operator.family == "join"):
        return _transposed
    rule = _BY_FAMILY.get(operator.family, _transposed)
    if rule is not _elementwise:
        return rule
    if operator.function in _BY_FUNCTION:
        return _BY_FUNCTION[operator.function]
    if operator.reads is not None and not any(operator.reads):
        return _sum_of_rules
    return _elementwise_on_arrays if on_arrays else rule


def tangent_of(
    call: Call, tangents: Values, output: Any, values: Values, *, is_donated: bool = False
) -> Any:
    """Return the tangent of a call's output, or a sequence of them if it has several.

    A write may reuse the tangent of its base if that `is_donated`. A read or a write of part of an
    array looks only at its indices among the values.
    """
    operator = call.operator
    is_zero = True
    for position, tangent in enumerate(tangents):
        if tangent is not None:
            is_zero = False
            if isinstance(tangent, ArrayNode) and (position or not operator.partial):
                tangent.node.is_donatable = False  # the result may be the same array
    if is_zero or not operator.differentiable:
        return None
    rule = own_rule(operator) if operator.own_rules else _transposed
    if is_donated and rule is _linear:
        found = _linear(call, tangents, output, values, is_donated=True)
    else:
        found = rule(call, tangents, output, values)
    return found if type(call.shape) is list else fitted(found, call.shape, call.dtype)


def inline_with_tangents(
    subgraph: Subgraph, arguments: Values, tangents: Values
) -> tuple[list[Any], list[Any]]:
    """Record a subgraph's calls and their tangents. Return the results, and their tangents."""

    def step(call: Any, pairs: Sequence[tuple[Any, Any]]) -> tuple[Any, Any]:
        values, tangents = zip(*pairs, strict=True)
        result = emit(call, values)
        if call.stops_gradient or all(tangent is None for tangent in tangents):
            return result, None
        with np.errstate(all="ignore"):
            return result, tangent_of(call.recipe, tangents, unpack(result), values)

    pairs = subgraph.walk(list(zip(arguments, tangents, strict=True)), step, lambda x: (x, None))
    return [value for value, _ in pairs], [tangent for _, tangent in pairs]
