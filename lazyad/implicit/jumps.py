"""Finding a jump in an integrand, or in a differential equation, whose place varies.

Such a jump adds a term to the derivative that differentiating the function cannot see. So the
function's decisions (comparisons, signs and roundings) that depend on what varies are followed
along the path. Where one changes, bisection finds the place, and the two sides are compared.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, tick
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.state import Scope, modes
from lazyad.graph.subgraphs import strongly_typed
from lazyad.graph.sweep import differentiated
from lazyad.implicit.callbacks import REAL, Callback, Staged
from lazyad.implicit.derivatives import Arrays, Function
from lazyad.ops.control.primitives import BRANCH, LOOP, record_branch, record_loop

#: For each function with float results that can jump: what is constant between its jumps.
_PIECES: dict[Any, Callable[..., Any]] = {
    **{f: f for f in (np.sign, np.floor, np.ceil, np.trunc, np.rint, np.floor_divide)},
    np.heaviside: lambda x, at_zero: np.sign(x),
    np.copysign: lambda size, sign: np.sign(sign),
    np.arctan2: lambda y, x: np.sign(y),
    np.remainder: np.floor_divide,
    np.fmod: lambda a, b: np.trunc(a / b),
}
#: A smaller jump, relative to the function's size, is taken for the onset of a root.
_SMALLEST_JUMP = 1e-6


def _decided(node: Node, moves: Sequence[bool]) -> Any:
    """Return what a call decides from the inputs that move, or None."""
    operator, inputs = node.operator, list(map(strongly_typed, map(wrap, node.inputs)))
    if operator is BRANCH:
        positions = [k for k, is_moving in enumerate(moves[1:]) if is_moving]
        sides = [
            partial(_digest, side.inline, positions, *inputs[1:]) for side in node.params["sides"]
        ]
        return record_branch(inputs[0], sides[1], sides[0])[0]
    if operator is LOOP:
        body = node.params["body"]
        count = len(body.results) - 1
        positions = [
            k for k, x in enumerate(inputs) if moves[k] or (0 < k <= count and x.dtype.kind == "f")
        ]

        def step(number: Any, total: Any, *carried: Any) -> Arrays:
            given = number, *carried, *inputs[1 + count :]
            goes_on, *following = body.inline(*given)
            weight = 1 + number % 97
            return [
                goes_on,
                total + weight * _digest(body.inline, positions, *given)[0],
                *following,
            ]

        first = np.float64(0), *inputs[1 : 1 + count]
        return record_loop(inputs[0], step, first, node.params["bound"])[1]
    if type(node.dtype) is list or node.is_guard:
        return None
    if node.dtype.kind in "biu":
        return None if operator.family == "pick" else strongly_typed(wrap(node))
    is_elementwise = operator.family in ("elementwise", "python") and node.dtype.kind == "f"
    piece = _PIECES.get(operator.ufunc or operator.function) if is_elementwise else None
    return piece and piece(*inputs)


def _digest(function: Function, positions: Sequence[int], *args: Any) -> Arrays:
    """Give a whole number that changes when one of the function's moving decisions does."""
    level, started, scope = Source(may_share=False), tick(), Scope()
    try:
        with modes(scope=scope, allowed=level.bit):
            given = [differentiated(x, level) if k in positions else x for k, x in enumerate(args)]
            results = [x.node for x in function(*given) if isinstance(x, ArrayNode)]
    finally:
        level.close()
    total, weights = np.float64(0), np.random.default_rng(0)
    for node in ancestors([*results, *scope.effects], lambda node: node.serial > started):
        moves = [bool(parent.active & level.bit) for parent in node.inputs]
        if node.serial > started and any(moves) and (decided := _decided(node, moves)) is not None:
            numbers = np.asarray(decided) if np.isscalar(decided) else decided
            numbers = np.where(numbers == numbers, numbers, 0).astype(REAL)
            total = total + np.sum(numbers * weights.integers(1, 1 << 16, numbers.shape))
    return [total]


def _decisions(f: Callback, positions: Sequence[int], *args: Any) -> Arrays:
    return _digest(f.inline, positions, *args)


def moving_jump(
    f: Callback,
    positions: Sequence[int],
    example: Sequence[Any],
    path: Callable[[Any], Sequence[Any]],
    grid: Callable[[], Any],
) -> float | None:
    """Return a place on a grid where `f(*path(place))` jumps as the chosen arguments make it."""
    decisions = f.derived(_decisions, example, tuple(positions))
    if isinstance(decisions, Staged) and decisions.is_constant:
        return None

    def digest(place: Any) -> Any:
        return decisions.run(*path(place))[0]

    def size(*places: Any) -> Any:
        return np.fmax.reduce([np.abs(f.run(*path(place))[0]) for place in places])

    places, typical = grid(), None
    for (low, before), (end, last) in pairwise(zip(places, map(digest, places))):
        while before != last and low < end:
            start, high, after = low, end, last
            for _ in range(60):
                if (found := digest(middle := (low + high) / 2)) == before:
                    low = middle
                else:
                    high, after = middle, found
            typical = size(*places[:: 1 + len(places) // 8]) if typical is None else typical
            jump = np.abs(f.run(*path(high))[0] - f.run(*path(low))[0])
            if (jump > _SMALLEST_JUMP * np.fmax(typical, size(start, end))).any():
                return float(high)
            # Rounding may flip a decision many times right at its place.
            low = high + 1e-6 * (end - start)
            before = digest(low) if low < end else after
    return None
