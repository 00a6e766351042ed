"""Arithmetic, comparisons, logic and casts. In a rule, `g` is the gradient and `y` the output."""

from typing import Any

import numpy as np

from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric
from lazyad.graph.gradients import passed_on
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Method
from lazyad.graph.record import call
from lazyad.ops.chain import over, times
from lazyad.ops.declare import arr, broadcasting, elementwise, implements, sample
from lazyad.ops.kinks import MAGNITUDES, beyond_kink


def is_integer(node: Node) -> bool:
    return node.dtype is not None and node.dtype.kind in "biu"


def binary_exponent(x: Any) -> Any:
    return np.frexp(x)[1]


def _astype(x: Any, *, dtype: Any) -> Any:
    return (np.array(x)[()] if type(x) in PYTHON_NUMBERS else x).astype(dtype)


ASTYPE = broadcasting(np.astype, passed_on, trait=Method, forward=_astype)


@implements(np.astype, samples=[sample(arr(3, 4), complex), sample(arr(3, 4), int)])
def astype(x: Any, dtype: Any, /, *, copy: bool = True) -> Any:
    dtype = as_numeric(np.empty(0, dtype), copy=False).dtype
    return x if x.dtype == dtype and not copy else call(ASTYPE, x, dtype=dtype)


def cast(x: Any, dtype: Any) -> Any:
    """Convert an array or a Python number, unless it has that dtype already."""
    return call(ASTYPE, x, dtype=np.dtype(dtype)) if getattr(x, "dtype", None) != dtype else x


elementwise(np.positive, "real", passed_on)
elementwise(np.negative, "real", lambda g, y, x: -g, reads="-")
elementwise(np.add, "real real", passed_on, passed_on)
elementwise(np.subtract, "real real", passed_on, lambda g, y, a, b: -g, reads="- -")
elementwise(
    np.multiply,
    "real real",
    lambda g, y, a, b: times(g, b),
    lambda g, y, a, b: times(g, a),
    reads="b a",
)
elementwise(
    np.divide,
    "real real",
    lambda g, y, a, b: over(g, b),
    lambda g, y, a, b: -times(over(g, b), y),
    reads="b yb",
)
elementwise(
    np.square, "real", lambda g, y, x: times(g, x + x), reads="x", expansion=lambda x: x * x
)
elementwise(
    np.reciprocal, "real", lambda g, y, x: -times(g, y * y), reads="y", expansion=lambda x: 1 / x
)
elementwise(
    np.remainder, "real positive", passed_on, lambda g, y, a, b: -times(g, a // b), reads="- ab"
)
elementwise(
    np.fmod,
    "real positive",
    passed_on,
    lambda g, y, a, b: times(g, np.rint((y - a) / b)),
    reads="- yab",
)


def _power_by_base(g: Any, y: Any, a: Any, b: Any) -> Any:
    if type(b) not in PYTHON_NUMBERS:
        b = cast(b, g.dtype)
        return times(g, times(np.power(a, np.where((a == 0) & (b == 0), 0, b - 1)), b))
    if b in (0, 2):
        return times(g, a + a) if b else None
    result = times(g, b * np.power(cast(a, g.dtype), b - 1))
    if isinstance(a, ArrayNode) and type(b) is not complex:
        if 0 < b < 1:
            return beyond_kink(result, g, a, a, is_steep=True)
        if b > 2 and a.node.operator in MAGNITUDES:  # this flattens the kink to second order
            return np.where(a == 0, 0, result)
    return result


def _power_by_exponent(g: Any, y: Any, a: Any, b: Any) -> Any:
    a = cast(a, g.dtype)
    return times(g, times(y, np.log(np.where(a == 0, 1, a))))


def _has_signed_exponent(a: Node, b: Node) -> bool:
    """NumPy refuses to raise integers to a negative power."""
    return bool(b.sources) and b.dtype is not None and b.dtype.kind == "i" and is_integer(a)


elementwise(
    np.power,
    "positive real",
    _power_by_base,
    _power_by_exponent,
    reads="ab ya",
    can_raise=_has_signed_exponent,
)
elementwise(np.float_power, "positive real", _power_by_base, _power_by_exponent, reads="ab ya")


def _is_complex(x: Any) -> bool:
    return bool(type(x) is complex or (hasattr(x, "dtype") and x.dtype.kind == "c"))


def _absolute_rule(g: Any, y: Any, x: Any) -> Any:
    slope = np.conjugate(np.sign(x)) if _is_complex(x) else np.sign(x)
    return beyond_kink(times(g, slope), g, x, x)


def _sign_rule(g: Any, y: Any, x: Any) -> Any:
    if not _is_complex(x):
        return None
    turn = np.imag(g * y) * 1j
    return np.where(x == 0, 0, over(turn, x))


elementwise(np.absolute, "real", _absolute_rule, reads="x")
elementwise(np.fabs, "real", _absolute_rule, reads="x", expansion=np.absolute)
elementwise(np.sign, "real", _sign_rule, reads="yx")
elementwise(
    np.copysign,
    "real real",
    lambda g, y, a, b: times(g, np.sign(a) * np.sign(y)),
    None,
    reads="ya -",
)
elementwise(
    np.conjugate, "complex", lambda g, y, x: np.conjugate(g), reads="-", expansion=lambda x: x
)
elementwise(
    np.heaviside,
    "real real",
    None,
    lambda g, y, a, b: np.where(a == 0, g, 0),
    reads="- a",
    expansion=lambda a, b: np.where(a == 0, b, np.maximum(np.sign(a), 0)),
)
elementwise(np.nextafter, "real real", passed_on, None)
elementwise(np.ldexp, "real index", lambda g, y, a, b: np.ldexp(g, b), None, reads="b -")


def _share(g: Any, loses: Any, ties: Any) -> Any:
    return np.where(loses, 0, np.where(ties, 0.5 * g, g))


def _extremum(ufunc: Any, beats: Any, *, skips_nan: bool) -> None:
    def expansion(a: Any, b: Any) -> Any:
        return np.where(beats(b, a) | (a != a), b, a)

    def rule(g: Any, own: Any, other: Any) -> Any:
        loses = beats(other, own) | np.isnan(own) if skips_nan else beats(other, own)
        return _share(g, loses, np.equal(own, other))

    elementwise(
        ufunc,
        "real real",
        lambda g, y, a, b: rule(g, a, b),
        lambda g, y, a, b: rule(g, b, a),
        reads="ab ab",
        expansion=expansion if skips_nan else None,
    )


_extremum(np.maximum, np.greater, skips_nan=False)
_extremum(np.minimum, np.less, skips_nan=False)
_extremum(np.fmax, np.greater, skips_nan=True)
_extremum(np.fmin, np.less, skips_nan=True)

_ufunc: Any
for _ufunc in np.floor, np.ceil, np.trunc, np.rint, np.spacing:
    elementwise(_ufunc, "real", None)


def _floored_quotient(a: Any, b: Any) -> Any:
    """Start from the exact remainder, as NumPy does: floor(a / b) can be one too large."""
    rest = np.fmod(a, b)
    quotient = (a - rest) / b
    quotient = np.where((rest != 0) & ((b < 0) != (rest < 0)), quotient - 1, quotient)
    whole = np.floor(quotient)
    whole = np.where(quotient - whole > 0.5, whole + 1, whole)
    return np.where(b == 0, a / b, np.where(quotient == 0, np.copysign(0, a / b), whole))


elementwise(np.floor_divide, "real positive", None, None, expansion=_floored_quotient)
elementwise(np.signbit, "real", expansion=lambda x: np.copysign(1, x) < 0)
for _ufunc in np.less, np.less_equal, np.greater, np.greater_equal, np.equal, np.not_equal:
    elementwise(_ufunc, "real real")
elementwise(np.isnan, "real", expansion=lambda x: x != x)
elementwise(np.isinf, "real", expansion=lambda x: abs(x) == np.inf)
elementwise(np.isfinite, "real", expansion=lambda x: abs(x) < np.inf)
elementwise(np.logical_not, "index", expansion=lambda x: x == 0)
elementwise(np.logical_and, "index index", expansion=lambda a, b: (a != 0) & (b != 0))
elementwise(np.logical_or, "index index", expansion=lambda a, b: (a != 0) | (b != 0))
elementwise(np.logical_xor, "index index", expansion=lambda a, b: (a != 0) ^ (b != 0))
elementwise(np.invert, "index")
elementwise(np.bitwise_count, "index")
for _ufunc in (
    np.bitwise_and,
    np.bitwise_or,
    np.bitwise_xor,
    np.left_shift,
    np.right_shift,
    np.gcd,
    np.lcm,
):
    elementwise(_ufunc, "index index")

WHERE = broadcasting(
    np.where,
    None,
    lambda g, y, condition, a, b: np.where(condition, g, 0),
    lambda g, y, condition, a, b: np.where(condition, 0, g),
    reads="- a a",
    trait=Method,
    gives_array=True,
)
EXPONENT = broadcasting(binary_exponent)
REAL = broadcasting(np.real, passed_on, trait=Method)
IMAG = broadcasting(np.imag, lambda g, y, x: g * -1j, reads="-", trait=Method)


@implements(np.divmod, samples=[sample(arr(3, 4), arr(4, domain="positive"))], arrays=0)
def _divmod(a: Any, b: Any, /) -> tuple[Any, Any]:
    return np.floor_divide(a, b), np.remainder(a, b)


@implements(np.modf, samples=[sample(arr(3, 4))])
def _modf(x: Any, /) -> tuple[Any, Any]:
    return np.where(np.isinf(x), 0, x - np.trunc(x))[()], np.trunc(x)


@implements(np.frexp, samples=[sample(arr(3, 4))])
def _frexp(x: Any, /) -> tuple[Any, Any]:
    exponent = call(EXPONENT, x)
    return np.ldexp(x, -exponent), exponent


@implements(np.round, np.around, samples=[sample(arr(3, 4)), sample(arr(3, 4), 1)])
def _round(a: Any, decimals: int = 0) -> Any:
    if a.dtype.kind in "biu" and decimals >= 0:
        return np.copy(a)[()]
    scale = 10.0 ** abs(decimals)
    rounded = np.rint(a * scale) / scale if decimals >= 0 else np.rint(a / scale) * scale
    return cast(rounded, a.dtype)


@implements(np.angle, samples=[sample(arr(3, 4, domain="complex"), deg=True)])
def _angle(z: Any, deg: bool = False) -> Any:
    radians = np.arctan2(np.imag(z), np.real(z))
    return radians * (180 / np.pi) if deg else radians
