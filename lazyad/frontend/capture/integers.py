"""What can be told of a traced integer without its value: its linear form and its range."""

from math import inf
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node
from lazyad.ops.python_numbers import python_number

#: A sum of nodes times integers. The key None stands for 1.
Linear = dict[Any, int]
#: The least and the greatest value of each loop's counter.
ranges: WeakKeyDictionary[Node, tuple[float, float]] = WeakKeyDictionary()
_MOST_CASES = 4


def _meaning(node: Node) -> Any:
    is_whole = node.inputs and all(p.dtype.kind in "iu" and not p.shape for p in node.inputs)
    if not is_whole or node.dtype != np.int64:
        return None
    function = node.operator.ufunc or node.operator.function
    return np.positive if function is np.astype else function


def combined(a: Linear, b: Linear, factor: int) -> Linear:
    total = {key: a.get(key, 0) + factor * b.get(key, 0) for key in {**a, **b}}
    return {key: weight for key, weight in total.items() if weight}


def linear(value: Any) -> Linear:
    node = value.node if isinstance(value, ArrayNode) else value
    if not isinstance(node, Node) or not (node.sources or node.inputs):
        return combined({}, {None: int(node.output if isinstance(node, Node) else node)}, 1)
    meaning = _meaning(node)
    if meaning not in (np.positive, np.negative, np.add, np.subtract, np.multiply):
        return {node: 1}
    a, b = linear(node.inputs[0]), linear(node.inputs[-1])
    if meaning is np.multiply:
        a, b = (a, b) if constant(b) is not None else (b, a)
        return {node: 1} if constant(b) is None else combined({}, a, b.get(None, 0))
    sign = -1 if meaning in (np.negative, np.subtract) else 1
    return combined(a if len(node.inputs) == 2 else {}, b, sign)


def constant(form: Linear) -> int | None:
    return form.get(None, 0) if form.keys() <= {None} else None


def _range_of(node: Node) -> tuple[float, float]:
    if node in ranges:
        return ranges[node]
    meaning = _meaning(node)
    divisor = constant(linear(node.inputs[-1])) if meaning else None
    if divisor is None or divisor <= 0 or meaning not in (np.remainder, np.floor_divide):
        return -inf, inf
    if meaning is np.remainder:
        return 0, divisor - 1
    low, high = (x if abs(x) == inf else x // divisor for x in bounds(node.inputs[0]))
    return low, high


def greatest(form: Linear, cases: int = _MOST_CASES) -> float:
    for node, weight in form.items() if cases else ():
        if node is not None and (meaning := _meaning(node)) in (np.maximum, np.minimum):
            rest = combined(form, {node: weight}, -1)
            found = [greatest(combined(rest, linear(x), weight), cases - 1) for x in node.inputs]
            return max(found) if (meaning is np.maximum) == (weight > 0) else min(found)
    terms = (w * _range_of(node)[w > 0] for node, w in form.items() if node is not None)
    return sum(terms, form.get(None, 0))


def bounds(value: Any) -> tuple[float, float]:
    form = linear(value)
    return -greatest(combined({}, form, -1)), greatest(form)


def simplified(value: Any) -> Any:
    """Return an integer as a Python int: a plain one if it cannot vary."""
    if not isinstance(value, ArrayNode):
        return value.__index__()
    if value.shape or value.dtype.kind not in "iub":
        raise TypeError("only an integer can be an index or a size")
    value = python_number(value, int)
    known = constant(linear(value))
    return value if known is None else known


def clipped(value: Any, low: float, high: float) -> Any:
    least, most = bounds(value)
    if not isinstance(value, ArrayNode):
        return int(min(max(value, low), high))
    value = python_number(np.maximum(value, int(low))) if least < low else value
    return python_number(np.minimum(value, int(high))) if most > high else value
