"""Which values a reversed loop reads from a tape, and which it computes again.

Storing a value costs its bytes, and computing it costs its arithmetic and needs its inputs, which
poses the same choice again. The cheapest choice for a whole nest of loops is a minimum cut. Costs
are rough nanoseconds, times how often the value's block runs.
"""

from collections import defaultdict
from collections.abc import Hashable, Iterable, Mapping
from math import inf

import numpy as np

from lazyad.ops.control.blocks import Op, Var

_FREE = frozenset({"scalar", "identity", "view"})
_ONE_PASS = frozenset({"reduction", "scan", "join", "write"})
_SLOW: dict[object, int] = {
    np.divide: 5,
    np.sqrt: 5,
    np.reciprocal: 5,
    np.floor_divide: 12,
    np.remainder: 12,
}
_QUICK = """add subtract multiply negative positive absolute fabs square sign copysign conjugate
real imag maximum minimum fmax fmin floor ceil trunc rint less less_equal greater greater_equal
equal not_equal isnan isinf isfinite logical_not logical_and logical_or logical_xor invert
bitwise_and bitwise_or bitwise_xor left_shift right_shift where astype copy"""
_QUICK_FUNCTIONS = frozenset(getattr(np, name) for name in _QUICK.split())
# From this many elements on, arithmetic runs on full vectors.
_LONG = 32


def storing_cost(var: Var) -> float:
    return 0.3 + 0.2 * var.nbytes


def _steps_of(function: object, last: Var, output: Var) -> int:
    """Return how many additions an elementwise function is worth. `last` is its last input."""
    if function in _QUICK_FUNCTIONS:
        return 1
    if last.constant is not None and not last.form.shape:
        is_square = function is np.power and last.constant == 2
        if is_square or output.form.dtype.kind in "iu":  # dividing by a constant is a product
            return 2
    return _SLOW.get(function, 40)


def computing_cost(op: Op) -> float:
    """Return inf for an op that is better not run again."""
    operator, size = op.operator, op.outputs[0].size
    family, each = operator.family, 0.08 if size >= _LONG else 0.25
    if op.blocks or len(op.outputs) > 1 or not operator.trusted:
        return inf
    if family in _FREE:
        return 0
    if family == "getitem":
        is_gather = any(var.form.shape for var in op.inputs[1:])
        return size * (0.7 if is_gather else 0.08 if len(op.inputs) > 1 else 0)
    if family in ("elementwise", "python"):
        function = operator.ufunc or operator.function
        return each * size * _steps_of(function, op.inputs[-1], op.outputs[0])
    if family in _ONE_PASS:
        return each * max(size, op.inputs[0].size)
    if family == "matmul":
        return each / 2 * size * op.inputs[0].form.shape[-1]
    return inf


class Choice:
    """A choice among options, each of which has a cost, and may incur a penalty without another."""

    def __init__(self) -> None:
        self._costs: dict[Hashable, float] = {}
        self._room: dict[Hashable, dict[Hashable, float]] = defaultdict(dict)

    def costs(self, option: Hashable, cost: float) -> None:
        self._costs[option] = cost

    def wants(self, option: Hashable, other: Hashable, penalty: float = inf) -> None:
        self._room[option][other] = penalty
        self._room[other].setdefault(option, 0)

    def cheapest(self, demanded: Iterable[Hashable]) -> set[Hashable]:
        """Return the smallest of the cheapest sets of options that hold the demanded ones.

        Flow is sent from each of those to wherever a cost is left to pay. What it can still reach
        when no more gets through is one side of a minimum cut.
        """
        chosen: set[Hashable] = set()
        for start in demanded:
            while start not in chosen:
                came_from, end = self._search(start, chosen)
                if end is None:
                    chosen.update(came_from)
                else:
                    self._send(came_from, start, end)
        return chosen

    def _search(
        self, start: Hashable, chosen: set[Hashable]
    ) -> tuple[dict[Hashable, Hashable], Hashable]:
        came_from, queue = {start: start}, [start]
        for option in queue:
            if self._costs.get(option, 0) > 0:
                return came_from, option
            for other, room in self._room[option].items():
                if room > 0 and other not in came_from and other not in chosen:
                    came_from[other] = option
                    queue.append(other)
        return came_from, None

    def _send(self, came_from: Mapping[Hashable, Hashable], start: Hashable, end: Hashable) -> None:
        path, option = [], end
        while option != start:
            path.append((came_from[option], option))
            option = came_from[option]
        flow = min([self._costs[end], *(self._room[a][b] for a, b in path)])
        self._costs[end] -= flow
        for a, b in path:
            self._room[a][b] -= flow
            self._room[b][a] += flow
