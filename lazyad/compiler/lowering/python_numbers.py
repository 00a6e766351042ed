"""Python's own arithmetic and the math module.

They compute what the ufunc of the same meaning does, in int64 or float64. Where Python would raise,
or go on to an int that is too large for int64, the replay fails.
"""

from collections.abc import Sequence
from functools import reduce
from operator import and_
from typing import Any

import numpy as np

from lazyad.compiler.ir.ranges import limits_of
from lazyad.compiler.ir.tensors import BOOL, INDEX, Program, Tensor
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol, tensors_of

_DOUBLE = np.dtype(float)
_LEAST, _MOST = limits_of(INDEX)
_DIVISIONS = (np.divide, np.floor_divide, np.remainder)
_COMPARISONS = (np.equal, np.not_equal, np.less, np.less_equal, np.greater, np.greater_equal)
_EXACT_ON_INTS = (np.bitwise_and, np.bitwise_or, np.bitwise_xor, np.invert, np.maximum, np.minimum)
_ROUNDINGS = (np.positive, np.trunc, np.floor, np.ceil, np.rint)
_NEVER_RAISE = frozenset(
    {
        *(np.add, np.subtract, np.multiply, np.negative, np.absolute, np.fabs, np.copysign),
        *(np.maximum, np.minimum, np.cbrt, np.arctan, np.arctan2, np.tanh, np.arcsinh),
        *(np.radians, np.degrees, np.isnan, np.isinf, np.isfinite, *_COMPARISONS, *_ROUNDINGS),
    }
)
# A test of the argument alone lets a result that nothing uses be dropped.
_OUTSIDE_DOMAIN: dict[Any, Any] = {
    **dict.fromkeys((np.sin, np.cos, np.tan), lambda x: abs(x) == np.inf),
    **dict.fromkeys((np.log, np.log2, np.log10), lambda x: x <= 0),
    **dict.fromkeys(_DIVISIONS, lambda a, b: b == 0),
    np.sqrt: lambda x: x < 0,
}


def lower(program: Program, ufunc: Any, operands: Sequence[Any], dtype: Any) -> Tensor:
    """`operands` are symbols and numbers, and `dtype` is the result's."""
    kinds = {np.dtype(x.tensor.dtype if type(x) is Symbol else type(x)).kind for x in operands}
    is_whole = "f" not in kinds and dtype.kind != "f"
    common = _DOUBLE if not is_whole else BOOL if kinds == {"b"} and dtype == BOOL else INDEX
    args = [Symbol(program, t) for t in tensors_of(program, operands, [common] * len(operands))]
    result = _on_ints(ufunc, *args) if is_whole else _on_floats(ufunc, *args)
    if not is_whole and dtype.kind == "i":
        program.check((~(abs(args[0]) < float(_MOST))).tensor)
        result = args[0] if ufunc is np.trunc else result  # a cast truncates
    return program.cast(result.tensor, dtype)


def _on_floats(ufunc: Any, *args: Any) -> Any:
    result = ufunc(*args)
    if ufunc in _OUTSIDE_DOMAIN:
        result.program.check(_OUTSIDE_DOMAIN[ufunc](*args).tensor)
    elif ufunc not in _NEVER_RAISE:
        # Python raises for a NaN or an infinity, unless it was given one.
        given = [x for x in args if x.tensor.op != "scalar" or not np.isfinite(x.tensor.attr)]
        is_nan = reduce(and_, [x == x for x in given], result != result)
        is_inf = reduce(and_, [abs(x) < np.inf for x in given], abs(result) == np.inf)
        result.program.check((is_nan | is_inf).tensor)
    return result


def _on_ints(ufunc: Any, a: Any, *rest: Any) -> Any:
    program, b = a.program, rest[0] if rest else None
    if ufunc in _ROUNDINGS:
        return a
    if ufunc in _COMPARISONS or ufunc in _EXACT_ON_INTS:
        return ufunc(a, *rest)
    if ufunc is np.power and rest[0].tensor.op == "scalar" and 0 < rest[0].tensor.attr < 64:
        return reduce(lambda x, y: _on_ints(np.multiply, x, y), [a] * int(rest[0].tensor.attr))
    if ufunc in (np.negative, np.absolute):
        if program.ranges.of(a.tensor)[0] == _LEAST:
            program.check((a == _LEAST).tensor)
        return ufunc(a)
    if b is None or ufunc not in (np.add, np.subtract, np.multiply, np.floor_divide, np.remainder):
        raise NoLoweringError
    result = ufunc(a, b)
    if ufunc in _DIVISIONS:
        if program.ranges.of(b.tensor)[0] <= 0:
            overflows = (b == -1) & (a == _LEAST) if ufunc is np.floor_divide else False
            program.check(((b == 0) | overflows).tensor)
        return result
    low, high = program.ranges.unwrapped(ufunc.__name__, a.tensor, b.tensor)
    if low < _LEAST or high > _MOST:
        program.check(_overflows(ufunc, a, b, result).tensor)
    return result


def _overflows(ufunc: Any, a: Any, b: Any, wrapped: Any) -> Any:
    if ufunc is np.multiply:  # a product that has wrapped is at least 2**64 from the true one
        return abs(1.0 * a * b - wrapped) > 2.0**62
    return ((a ^ wrapped) & (b ^ wrapped if ufunc is np.add else a ^ b)) < 0
