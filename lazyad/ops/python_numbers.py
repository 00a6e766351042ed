"""Python's own arithmetic and the math module, on traced numbers.

The results are Python numbers, with Python's exceptions, and the rules are those of the ufuncs.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.errors import GuardError, located
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply
from lazyad.graph.subgraphs import AS_NUMBER, as_number
from lazyad.ops import arithmetic, maths  # noqa: F401 - they declare the ufuncs
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import UFUNCS, always, primitive

_NEVER_RAISE = (np.add, np.subtract, np.multiply, np.negative, np.positive, np.absolute)
_BITWISE = (np.bitwise_and, np.bitwise_or, np.bitwise_xor)
#: By the kind of a dtype, from the narrowest: the Python type that holds its values.
NUMBER_TYPES: dict[str, type] = {"b": bool, "u": int, "i": int, "f": float, "c": complex}
_RANKS = list(NUMBER_TYPES)


class OtherTypeError(GuardError):
    """A power has come out complex, or as a fraction, for these values."""


def _declare(
    function: Callable[..., Any], ufunc: Any, result_type: Callable[..., type]
) -> Operator:
    def forward(*numbers: Any) -> Any:
        return function(*map(as_number, numbers))

    def infer(*inputs: Node) -> tuple[tuple[()], Any]:
        return (), np.dtype(result_type(*(node.dtype.kind for node in inputs)))

    forward.__name__ = function.__name__
    model = UFUNCS[ufunc]
    is_safe = ufunc in _NEVER_RAISE or ufunc in _BITWISE
    declared = primitive(forward, "python", infer, *model.rules, ufunc=ufunc)
    declared.reads, declared.can_raise = model.reads, None if is_safe else lambda *_: True
    return declared


def _arithmetic(function: Any, ufunc: Any) -> Operator:
    least = "f" if ufunc is np.divide else "b" if ufunc in _BITWISE else "i"

    def result_type(*kinds: str) -> type:
        kind = max(least, *kinds, key=_RANKS.index)
        return float if kind == "c" and ufunc is np.absolute else NUMBER_TYPES[kind]

    return _declare(function, ufunc, result_type)


def power(base: Any, exponent: Any) -> Any:
    result = base**exponent
    if type(result) not in (type(base), type(exponent), int):
        cause = f"{base} ** {exponent} is a {type(result).__name__}, unlike its operands"
        raise OtherTypeError(located(cause, "Build the graph again, or use lazyad.jit."))
    return result


#: By ufunc: what the operator of that meaning does to Python numbers.
ARITHMETIC = {
    ufunc: _arithmetic(function, ufunc)
    for function, ufunc in [
        (operator.add, np.add),
        (operator.sub, np.subtract),
        (operator.mul, np.multiply),
        (operator.truediv, np.divide),
        (operator.floordiv, np.floor_divide),
        (operator.mod, np.remainder),
        (power, np.power),
        (operator.neg, np.negative),
        (operator.pos, np.positive),
        (operator.abs, np.absolute),
        (operator.and_, np.bitwise_and),
        (operator.or_, np.bitwise_or),
        (operator.xor, np.bitwise_xor),
    ]
}

_NAMES = (
    "sqrt cbrt exp exp2 expm1 log log2 log10 log1p pow sin cos tan asin acos atan atan2 "
    "sinh cosh tanh asinh acosh atanh hypot fabs fmod copysign radians degrees"
)
#: By name in the math module.
MATH = {
    name: _declare(getattr(math, name), getattr(np, name), lambda *_: float)
    for name in _NAMES.split()
}
EXACT_SUM = primitive(
    math.fsum,
    "numpy",
    lambda x: ((), x.dtype),
    lambda g, y, x: np.broadcast_to(g, x.shape),
    forward=lambda x: np.float64(math.fsum(x)),
    reads="-",
    can_raise=always,
)
TRUNCATE = _declare(int, np.trunc, lambda _: int)


def python_number(x: Any, kind: type | None = None) -> Any:
    """Return a node that has no axes as a Python number, of its own kind or of this one."""
    if kind is int and x.dtype.kind == "f":
        return apply(TRUNCATE, (x,))
    return apply(AS_NUMBER, (cast(x, kind or NUMBER_TYPES[x.dtype.kind]),))
