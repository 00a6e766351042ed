"""The products of the chain rule, in which a zero gradient stays zero even against inf or NaN.

They are primitives that differentiate as products. Written with `where`, they would make the
second derivative of `sin(x)**2` at 0 come out as 0.
"""

from collections.abc import Callable
from operator import mul, truediv
from typing import Any

import numpy as np

from lazyad.graph.arrays import has_nan
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import apply
from lazyad.graph.state import local
from lazyad.ops.declare import broadcasting

#: By name: what the primitive computes.
_FORWARDS: dict[str, Callable[[Any, Any], Any]] = {}


def _absorbing(name: str, combine: Callable[[Any, Any], Any], *, both: bool) -> Callable[..., Any]:
    def forward(g: Any, d: Any) -> Any:
        if isinstance(g, ArrayNode) or isinstance(d, ArrayNode):
            return apply(operators[name], (g, d))
        result = combine(g, d)
        if not has_nan(result):
            return result
        return np.where((g == 0) | (d == 0) if both else g == 0, 0, result)[()]

    def product(g: Any, d: Any) -> Any:
        return combine(g, d) if local.state.defers_nan_checks else forward(g, d)

    product.__name__, _FORWARDS[name] = name, forward
    return product


times = _absorbing("times", mul, both=False)
over = _absorbing("over", truediv, both=False)
# In a second derivative both factors are gradients.
times_gradient = _absorbing("times_gradient", mul, both=True)

operators = {
    "times": broadcasting(
        times,
        lambda c, y, g, d: times(c, d),
        lambda c, y, g, d: times_gradient(c, g),
        reads="b a",
        ufunc=np.multiply,
    ),
    "over": broadcasting(
        over,
        lambda c, y, g, d: over(c, d),
        lambda c, y, g, d: -over(times_gradient(c, y), d),
        reads="b yb",
        ufunc=np.divide,
    ),
    "times_gradient": broadcasting(
        times_gradient,
        lambda c, y, g, h: times_gradient(c, h),
        lambda c, y, g, h: times_gradient(c, g),
        reads="b a",
        ufunc=np.multiply,
    ),
}
for _name, _forward in _FORWARDS.items():
    operators[_name].forward = _forward
