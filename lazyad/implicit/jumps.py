"""Finding the jumps of an integrand, or of a differential equation, whose places vary.

Such a jump adds a term to the derivative that differentiating the function cannot see. So the
function's decisions (comparisons, signs and roundings) that depend on what varies are followed
along the path. Where one changes, bisection finds the place, and the two sides are compared.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, tick
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.state import Scope, modes
from lazyad.graph.subgraphs import Subgraph, staged, strongly_typed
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
_ROUNDS, _HALVINGS = 6, 10


def _decides(subgraph: Subgraph, positions: Sequence[int]) -> bool:
    digest = staged(partial(_digest, subgraph.inline, positions), *subgraph.parameters)[0]
    return not Staged(digest).is_constant


def _in_branch(sides: Sequence[Subgraph], moves: Sequence[bool], condition: Any, *args: Any) -> Any:
    positions = [k for k, is_moving in enumerate(moves[1:]) if is_moving]
    if not any(_decides(side, positions) for side in sides):
        return None
    if_false, if_true = (partial(_digest, side.inline, positions, *args) for side in sides)
    return record_branch(condition, if_true, if_false)[0]


def _in_loop(body: Subgraph, bound: int, moves: Sequence[bool], steps: Any, *args: Any) -> Any:
    count = len(body.results) - 1
    positions = [
        k for k, x in enumerate(args, 1) if moves[k] or (k <= count and x.dtype.kind == "f")
    ]

    def step(number: Any, total: Any, *carried: Any) -> Arrays:
        given = number, *carried, *args[count:]
        goes_on, *following = body.inline(*given)
        total = total + (1 + number % 97) * _digest(body.inline, positions, *given)[0]
        return [goes_on, total, *following]

    if not _decides(body, positions):
        return None
    return record_loop(steps, step, (np.float64(0), *args[:count]), bound)[1]


def _decided(node: Node, moves: Sequence[bool]) -> Any:
    """Return what a call decides from the inputs that move, or None."""
    inputs, settings = map(strongly_typed, map(wrap, node.inputs)), node.params
    if node.operator is BRANCH:
        return _in_branch(settings["sides"], moves, *inputs)
    if node.operator is LOOP:
        return _in_loop(settings["body"], settings["bound"], moves, *inputs)
    return decision_of(node)


def decision_of(node: Node) -> Any:
    """Return what stays the same for as long as a call does not jump, or None if it never does."""
    operator = node.operator
    if type(node.dtype) is list or node.is_guard:
        return None
    if node.dtype.kind in "biu":
        return None if operator.family == "pick" else strongly_typed(wrap(node))
    is_elementwise = operator.family in ("elementwise", "python") and node.dtype.kind == "f"
    piece = _PIECES.get(operator.ufunc or operator.function) if is_elementwise else None
    return piece and piece(*map(strongly_typed, map(wrap, node.inputs)))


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


def may_jump(f: Callback, positions: Sequence[int], example: Sequence[Any]) -> bool:
    decisions = f.derived(_decisions, example, tuple(positions))
    return not (isinstance(decisions, Staged) and decisions.is_constant)


def moving_jumps(
    f: Callback,
    positions: Sequence[int],
    example: Sequence[Any],
    path: Callable[[Any], Iterable[Sequence[Any]]],
    grid: Callable[[], Any],
) -> Iterator[tuple[Any, Any]]:
    """Yield the two sides of each jump of `f` that a grid shows, and the chosen arguments cause.

    `path` gives f's arguments at each of an array of places, and `example` has their forms.
    """
    if not may_jump(f, positions, example):
        return
    decisions = f.derived(_decisions, example, tuple(positions))

    def along(function: Callback, *places: Any) -> Any:
        return np.array([function.run(*args)[0] for args in path(np.array(places))])

    places = grid()
    typical, low = None, places[0]
    for (start, before), (end, last) in pairwise(zip(places, along(decisions, *places))):
        before, low = (before, start) if low <= start else (along(decisions, low)[0], low)
        while low < end and before != last:
            if typical is None:
                typical = np.fmax.reduce(np.abs(along(f, *places[:: 1 + len(places) // 8])))
            size = np.fmax(typical, np.fmax.reduce(np.abs(along(f, low, end))))
            high = end
            for _ in range(_ROUNDS):
                for _ in range(_HALVINGS):
                    middle = (low + high) / 2
                    is_past = along(decisions, middle)[0] != before
                    low, high = (low, middle) if is_past else (middle, high)
                if not (np.abs(np.diff(along(f, low, high), axis=0)) > _SMALLEST_JUMP * size).any():
                    break
            else:
                # Right at its place a decision may waver, or have a third value, as a sign has.
                margin = 1e-10 * (end - start) + 1e-14 * abs(high)
                high = min(high + margin, places[-1])
                yield max(low - margin, places[0]), high
            low, before = high, along(decisions, high)[0]
