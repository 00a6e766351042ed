"""Higher derivatives at a point where a rule follows a convention, as that of `abs` does at 0.

The second derivative of f(abs(x)) holds f'' times the square of the slope. That square is 1 on
both sides of the kink and 0 by the convention, so the result would be silently wrong wherever f
smooths the kink away. A rule therefore marks its result with `beyond_kink`. If the result is
differentiated again, NaN flows into the incoming gradient at the kink. It reaches the inputs only
if that gradient depends on them: not in `sum(abs(x))`, nor from the unused side of `where`.

Plain squares never meet this, since squares.py differentiates them without their root.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply
from lazyad.ops.chain import over
from lazyad.ops.markers import marker

#: The operators that give a magnitude, which is 0 at their kink.
MAGNITUDES: set[Operator] = set()


def kink(result: Any, g: Any, distance: Any, x: Any, *, is_steep: bool) -> Any:
    return result


def _kink_rule(
    wanted: Sequence[bool],
    c: Any,
    y: Any,
    result: Any,
    g: Any,
    distance: Any,
    x: Any,
    is_steep: bool,
) -> tuple[Any, ...]:
    if not (wanted[1] and wanted[3]):  # the rule is only being transposed
        return c, None, None, None
    # Through an infinite slope even an input that moves only to second order has an effect.
    is_met = np.broadcast_to(distance == 0, c.shape) if is_steep else (distance == 0) & (c != 0)
    return c, np.where(is_met, c.dtype.type(np.nan), 0), None, None


def _kink_tangent(
    tangents: Sequence[Any], y: Any, result: Any, g: Any, distance: Any, x: Any, is_steep: bool
) -> Any:
    of_result, of_g, _, of_x = tangents
    if of_g is None or of_x is None or of_result is None:
        return of_result
    return np.where((distance == 0) & (is_steep or of_x != 0), np.nan, of_result)


KINK = marker(kink, region_rule=_kink_rule, tangent_rule=_kink_tangent, reads="c")


def beyond_kink(result: Any, g: Any, distance: Any, x: Any, *, is_steep: bool = False) -> Any:
    """Mark what a rule makes of `g` for its input `x`. The kink is where `distance` is 0."""
    if isinstance(g, ArrayNode) and isinstance(x, ArrayNode):
        return apply(KINK, (result, g, distance, x), {"is_steep": is_steep})
    return result


def steeply(g: Any, run: Any) -> Any:
    """Return `g / run`, for a rule whose slope is infinite where `run` is 0."""
    return beyond_kink(over(g, run), g, run, run, is_steep=True)
