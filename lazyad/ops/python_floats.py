"""Python's own arithmetic and the math module, on traced numbers.

The results are Python floats, with Python's exceptions, and the rules are those of the ufuncs.
"""

import math
import operator
from typing import Any

import numpy as np

from lazyad.graph.operators import Operator
from lazyad.ops import arithmetic, maths  # noqa: F401 - they declare the ufuncs
from lazyad.ops.declare import UFUNCS, primitive


def _on_floats(function: Any, ufunc: Any) -> Operator:
    def forward(*numbers: Any) -> Any:
        return function(*map(float, numbers))

    forward.__name__ = function.__name__
    rules = UFUNCS[ufunc].rules
    return primitive(forward, "python", lambda *_: ((), np.dtype(float)), *rules, ufunc=ufunc)


#: By ufunc: what the operator of that meaning does to Python floats.
ARITHMETIC = {
    ufunc: _on_floats(function, ufunc)
    for function, ufunc in [
        (operator.add, np.add),
        (operator.sub, np.subtract),
        (operator.mul, np.multiply),
        (operator.truediv, np.divide),
        (operator.floordiv, np.floor_divide),
        (operator.mod, np.remainder),
        (operator.pow, np.power),
        (operator.neg, np.negative),
        (operator.pos, np.positive),
        (operator.abs, np.absolute),
    ]
}

_NAMES = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh hypot fabs fmod copysign radians degrees"
)
#: By name in the math module.
MATH = {name: _on_floats(getattr(math, name), getattr(np, name)) for name in _NAMES.split()}
