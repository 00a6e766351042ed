"""Euclidean lengths, and the squares of magnitudes.

The square of `abs`, `norm`, `hypot`, `std` or `sqrt` is smooth at 0, although its root is not.
Such a square is recognised as it is recorded, also through subscripts and scale factors. It keeps
NumPy's value, and is differentiated as the sum of squares that it equals.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyad.graph.arrays import conjugated
from lazyad.graph.handles import wrap
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, call
from lazyad.graph.state import local, no_grad
from lazyad.ops.chain import over, times
from lazyad.ops.declare import UFUNCS
from lazyad.ops.indexing import GETITEM
from lazyad.ops.kinks import MAGNITUDES, beyond_kink
from lazyad.ops.markers import marker, moved_alike, passes_gradient, rerouted
from lazyad.ops.python_numbers import ARITHMETIC, MATH
from lazyad.ops.views import BROADCAST, RESHAPE, TRANSPOSE

# How many subscripts and factors may stand between a root and its square.
_DEPTH = 3


def squared_magnitude(x: Any) -> Any:
    return np.real(x * np.conjugate(x)) if np.iscomplexobj(x) else x * x


def length(root: Any, square: Any, x: Any, count: Any) -> Any:
    """Give `root`, the root of `square`, which is a sum of the squares of `x` over `count`."""
    return root


def _length_rule(g: Any, y: Any, root: Any, square: Any, x: Any, count: Any) -> Any:
    factor = over(g, np.where(y == 0, np.inf, y * count))
    return beyond_kink(times(factor, conjugated(x)), g, y, x)


def _length_tangent(tangents: Sequence[Any], y: Any, *_: Any) -> Any:
    return None if tangents[1] is None else over(tangents[1], np.where(y == 0, np.inf, y + y))


LENGTH = marker(
    length, None, None, _length_rule, None, reads="- - ycd -", tangent_rule=_length_tangent
)


def root_of(square: Any, x: Any, count: Any, axes: Sequence[int], keepdims: bool) -> Any:
    """Return the root of `square`, with slope 0 at 0. It is `sum(abs(x)**2, axes) / count`."""
    with no_grad():
        root = np.sqrt(square)
    root = call(LENGTH, root, square, x, count)
    return root if keepdims else root[tuple(0 if k in axes else slice(None) for k in range(x.ndim))]


def _meaning(*ufuncs: Any) -> set[Operator]:
    """Return the operators that do what these ufuncs do, to arrays or to Python's floats."""
    on_floats = [op for op in (*ARITHMETIC.values(), *MATH.values()) if op.ufunc in ufuncs]
    return {*(UFUNCS[ufunc] for ufunc in ufuncs), *on_floats}


_OF_PARTS, _POWERS = _meaning(np.absolute, np.fabs, np.hypot), _meaning(np.power)
_PRODUCTS, _FACTORS = _meaning(np.multiply), _meaning(np.multiply, np.divide)
_MOVES = {GETITEM, TRANSPOSE, RESHAPE, BROADCAST}
MAGNITUDES.update(_OF_PARTS, _meaning(np.sqrt), [LENGTH])
_ON_THE_WAY = frozenset(MAGNITUDES | _POWERS | _FACTORS | _MOVES)


def _path(node: Node, depth: int) -> list[Node] | None:
    """List the nodes that lead from a magnitude to this one, if they only move and scale it."""
    operator = node.operator
    if operator not in _ON_THE_WAY or not node.active:
        return None
    if operator in MAGNITUDES or operator in _POWERS:
        is_root = operator in MAGNITUDES or _constant(node.inputs[1]) == 0.5
        return [node] if is_root else None
    for parent in node.inputs[: 2 if operator in _PRODUCTS else 1] if depth else ():
        if path := _path(parent, depth - 1):
            return [*path, node]
    return None


def _constant(node: Node) -> Any:
    return None if node.sources or node.shape else node.output


def _scaled(step: Node, before: Node, array: Any) -> Any:
    other = wrap(step.inputs[step.inputs[0] is before])
    return array * other if step.operator in _PRODUCTS else array / other


def is_magnitude(node: Node) -> bool:
    return node.operator in _ON_THE_WAY and bool(_path(node, _DEPTH))


def _square_along(path: Sequence[Node]) -> Any:
    root, pairs = path[0], list(zip(path[1:], path))
    if root.operator in _OF_PARTS:
        parts = list(map(wrap, root.inputs))
        # Scaling first keeps the squares from overflowing where the result does not.
        while pairs and pairs[0][0].operator in _FACTORS and pairs[0][0].dtype.kind == "f":
            pair = pairs.pop(0)
            parts = [_scaled(*pair, part) for part in parts]
        square, *others = map(squared_magnitude, parts)
        square = square + others[0] if others else square
    else:
        square = wrap(root.inputs[root.operator is LENGTH])
    for step, before in pairs:
        if step.operator in _MOVES:
            square = moved_alike(step, square)
        else:
            square = _scaled(step, before, _scaled(step, before, square))
    return square


def _even_power(operator: Operator, args: Sequence[Any], exponent: Any = 2) -> Any:
    node = getattr(args[0], "node", None)
    path = node and node.operator in _ON_THE_WAY and _path(node, _DEPTH)
    if not (path and local.state.allowed and all(map(passes_gradient, path))):
        return apply(operator, args)
    if any(step.open or step.shape is None for step in path):
        return apply(operator, args)
    square = _square_along(path)
    return rerouted(operator, args, square if exponent == 2 else square ** (exponent // 2), 0)


def _power(operator: Operator, args: Sequence[Any]) -> Any:
    is_even = type(exponent := args[1]) in (int, float) and exponent > 0 and exponent % 2 == 0
    return _even_power(operator, args, exponent) if is_even else apply(operator, args)


def _product(operator: Operator, args: Sequence[Any]) -> Any:
    return _even_power(operator, args) if args[0] is args[1] else apply(operator, args)


UFUNCS[np.square].pattern = _even_power
for _operator in _POWERS:
    _operator.pattern = _power
for _operator in _PRODUCTS:
    _operator.pattern = _product
