"""Transcendental functions on vectors, within 4 ulp.

The common ones are written inline, so a scalar and a vector give the same bits. The others call
glibc's vector library where there is one, and else the C library or SciPy, lane by lane.
"""

from collections.abc import Callable, Sequence
from decimal import Context, Decimal, localcontext
from fractions import Fraction
from functools import cache
from math import factorial, inf, nan
from typing import Any, NamedTuple

import llvmlite.binding as llvm
import numpy as np

from lazyad.compiler.cpu.arithmetic import cast
from lazyad.compiler.cpu.ir import Function, Value, literal, suffix, type_of
from lazyad.compiler.cpu.machine import WIDE_VECTORS, Code, host, library_function
from lazyad.compiler.ir.kernels import SPECIAL
from lazyad.graph.internals import special_function

_LN2 = Fraction("0.693147180559945309417232121458176568075500134360255254120680")
_HALF_PI = Fraction("1.570796326794896619231321691639751442098584699687552910487472")
_VECTOR_ABI = {64: "e", 32: "d"}


class _Format(NamedTuple):
    dtype: Any
    integer: str
    mantissa: int
    bias: int
    #: Beyond this, three parts of pi / 2 no longer reduce an angle exactly enough.
    largest_angle: float


_FORMATS = {
    "double": _Format(np.float64, "i64", 52, 1023, 1e9),
    "float": _Format(np.float32, "i32", 23, 127, 1e5),
}


def _parts(number: Fraction, count: int, dtype: Any) -> list[float]:
    """Write a number as a sum of floats."""
    parts: list[float] = []
    for _ in range(count):
        parts.append(float(dtype(float(number - sum(map(Fraction, parts))))))
    return parts


@cache
def _polynomial(
    term: Callable[[int], Fraction], low: float, high: float, error: float
) -> list[float]:
    """Shorten a power series by Chebyshev economisation, while it stays within `error`."""
    with localcontext(Context(prec=60)):
        series = [Decimal(c.numerator) / c.denominator for c in map(term, range(24))]
        centre, radius = (Decimal(high) + Decimal(low)) / 2, (Decimal(high) - Decimal(low)) / 2
        zero = spent = Decimal(0)
        chebyshev = [[Decimal(1)], [-centre / radius, 1 / radius]]
        while len(chebyshev) < len(series):
            last, before = [*chebyshev[-1], zero], [*chebyshev[-2], zero, zero]
            rows = zip([zero, *last], last, before, strict=False)
            chebyshev.append([2 * (raised - centre * c) / radius - b for raised, c, b in rows])
        for highest in reversed(chebyshev):
            weight = series[-1] / highest[-1]
            if (spent := spent + abs(weight)) >= error:
                break
            series = [c - weight * t for c, t in zip(series[:-1], highest, strict=False)]
    return [float(c) for c in series]


def _exp_term(k: int) -> Fraction:
    return Fraction(1, factorial(k + 2))


def _sin_term(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), factorial(2 * k + 3))


def _cos_term(k: int) -> Fraction:
    return Fraction((-1) ** (k + 1), factorial(2 * k + 2))


def _atanh_term(k: int) -> Fraction:
    return Fraction(2, 2 * k + 3)


class _Inline:
    def __init__(self, function: Function, element: str) -> None:
        self.f, self.element, self.format = function, element, _FORMATS[element]
        self.op = function.binary
        #: Adding this rounds a number to a whole one, which then stands in the low bits.
        self.rounder = 1.5 * 2.0**self.format.mantissa
        self.epsilon = 2.0**-self.format.mantissa

    def number(self, value: Value | float) -> Value:
        return value if isinstance(value, Value) else literal(value, self.element)

    def fma(self, a: Value | float, b: Value | float, c: Value | float) -> Value:
        return self.f.intrinsic("fma", *map(self.number, (a, b, c)))

    def where(self, test: str, x: Value, limit: float, a: Value | float, b: Value | float) -> Value:
        return self.f.select(self.op(f"fcmp {test}", x, limit), self.number(a), self.number(b))

    def horner(self, x: Value, coefficients: Sequence[float]) -> Value:
        # Two chains in x * x, because one would leave the processor waiting on each step.
        square, halves = self.op("fmul", x, x), []
        for part in coefficients[0::2], coefficients[1::2]:
            total = self.number(part[-1])
            for coefficient in part[-2::-1]:
                total = self.fma(total, square, coefficient)
            halves.append(total)
        return self.fma(halves[1], x, halves[0])

    def bits(self, x: Value) -> Value:
        return self.f.convert("bitcast", x, self.format.integer)

    def from_bits(self, bits: Value) -> Value:
        return self.f.convert("bitcast", bits, self.element)

    def reduced(self, x: Value, period: Fraction, parts: int) -> tuple[Value, Value]:
        """Return x - k * period for the nearest whole k, and an integer whose low bits are k."""
        shifted = self.fma(x, float(1 / period), self.rounder)
        k = self.op("fsub", shifted, self.rounder)
        for part in _parts(period, parts, self.format.dtype):
            x = self.fma(k, -part, x)
        return x, self.bits(shifted)

    def power_of_two(self, k: Value) -> Value:
        return self.from_bits(
            self.op("shl", self.op("add", k, self.format.bias), self.format.mantissa)
        )

    def split_exp(self, x: Value, low: float, high: float) -> tuple[Value, Value]:
        """Return p and k with exp(x) = (1 + p) * 2**k, for x held between two limits."""
        x = self.where("ogt", x, high, high, x)
        r, k = self.reduced(self.where("olt", x, low, low, x), _LN2, 2)
        tail = self.horner(r, _polynomial(_exp_term, -0.35, 0.35, self.epsilon))
        return self.fma(self.op("fmul", r, r), tail, r), k

    def scaled(self, y: Value, k: Value) -> Value:
        """Multiply by 2**k in two steps, which reach the subnormals and infinity."""
        half = self.op("lshr", k, 1)
        y = self.op("fmul", y, self.power_of_two(half))
        return self.op("fmul", y, self.power_of_two(self.op("sub", k, half)))

    def exp(self, x: Value) -> Value:
        limit = 0.7 * (self.format.bias + self.format.mantissa + 2)
        p, k = self.split_exp(x, -limit, limit)
        return self.scaled(self.op("fadd", p, 1), k)

    def tanh(self, x: Value) -> Value:
        size = self.f.intrinsic("fabs", x)
        p, k = self.split_exp(self.op("fadd", size, size), 0, 40)
        scale = self.power_of_two(k)
        expm1 = self.fma(p, scale, self.op("fsub", scale, 1))
        return self.f.intrinsic("copysign", self.op("fdiv", expm1, self.op("fadd", expm1, 2)), x)

    def log(self, x: Value, correction: Value | float = 0.0) -> Value:
        mantissa, tiny = self.format.mantissa, 2.0 ** (1 - self.format.bias)
        normal = self.where("olt", x, tiny, self.op("fmul", x, 2.0**mantissa), x)
        root_half = int(self.format.dtype(0.5**0.5).view(f"i{self.format.dtype().itemsize}"))
        k = self.op("ashr", self.op("sub", self.bits(normal), root_half), mantissa)
        f = self.op(
            "fsub",
            self.from_bits(self.op("sub", self.bits(normal), self.op("shl", k, mantissa))),
            1,
        )
        k = self.f.convert("sitofp", k, self.element)
        k = self.where("olt", x, tiny, self.op("fsub", k, mantissa), k)
        # log(1 + f) = 2 atanh(s) = f - s * (f - s * s * series), with s = f / (2 + f)
        s = self.op("fdiv", f, self.op("fadd", f, 2))
        z = self.op("fmul", s, s)
        rest = self.fma(
            z,
            self.horner(z, _polynomial(_atanh_term, 0, 0.03, 8 * self.epsilon)),
            self.op("fsub", self.number(0), f),
        )
        high, low = _parts(_LN2, 2, self.format.dtype)
        y = self.fma(k, high, self.op("fadd", f, self.fma(s, rest, self.fma(k, low, correction))))
        y = self.where("olt", x, inf, y, x)
        return self.where("ole", x, 0, self.where("oeq", x, 0, -inf, nan), y)

    def log1p(self, x: Value) -> Value:
        rounded = self.op("fadd", x, 1)
        lost = self.op("fsub", x, self.op("fsub", rounded, 1))
        return self.where("oeq", x, 0, x, self.log(rounded, self.op("fdiv", lost, rounded)))

    def _wave(self, x: Value, name: str) -> Value:
        size, top = self.f.intrinsic("fabs", x), int(self.format.integer[1:]) - 1
        r, quadrant = self.reduced(size, _HALF_PI, 3)
        z = self.op("fmul", r, r)
        sin_tail = self.horner(z, _polynomial(_sin_term, 0, 0.63, self.epsilon / 4))
        sin = self.fma(self.op("fmul", r, z), sin_tail, r)
        cos = self.fma(z, self.horner(z, _polynomial(_cos_term, 0, 0.63, self.epsilon / 4)), 1)
        quadrant = self.op("add", quadrant, int(name == "cos"))
        y = self.f.select(self.op("icmp eq", self.op("and", quadrant, 1), 0), sin, cos)
        sign = self.op("shl", quadrant, top - 1)
        sign = self.op("xor", sign, self.bits(x)) if name == "sin" else sign
        y = self.from_bits(self.op("xor", self.bits(y), self.op("and", sign, 1 << top)))
        result = self.f.variable(self.element, x.lanes)
        self.f.set(result, y)
        is_large = self.op("fcmp ogt", size, self.format.largest_angle)
        with self.f.rarely(self.f.any(is_large)):
            self.f.set(
                result, self.f.select(is_large, _call_shared(self.f, _lane_by_lane, name, [x]), y)
            )
        return self.f.get(result)

    def sin(self, x: Value) -> Value:
        return self._wave(x, "sin")

    def cos(self, x: Value) -> Value:
        return self._wave(x, "cos")


INLINE = frozenset({"exp", "log", "log1p", "tanh", "sin", "cos"})


def _c_name(name: str, element: str) -> str:
    return name.replace("arc", "a").replace("power", "pow") + ("f" if element == "float" else "")


def _lane_by_lane(function: Function, name: str, args: Sequence[Value]) -> Value:
    element, lanes = args[0].element, args[0].lanes
    calls = [
        function.call(_c_name(name, element), element, *(function.lane(arg, k) for arg in args))
        for k in range(lanes or 1)
    ]
    results = [function.pure(f"{call} nobuiltin", element) for call in calls]
    return function.gathered(results, lanes) if lanes else results[0]


def _from_scipy(function: Function, name: str, args: Sequence[Value]) -> Value:
    symbol = f"scipy.special.{name}"
    llvm.add_symbol(symbol, special_function(name, len(args)))
    element, lanes = args[0].element, args[0].lanes
    letter, results = np.dtype(_FORMATS[element].dtype).char, []
    for k in range(lanes or 1):
        doubles = [cast(function, function.lane(arg, k), letter, "d") for arg in args]
        call = function.call(symbol, "double", *doubles, literal(0, "i32"))
        results.append(cast(function, function.pure(call, "double"), "d", letter))
    return function.gathered(results, lanes) if lanes else results[0]


def _written_out(function: Function, name: str, args: Sequence[Value]) -> Value:
    result: Value = getattr(_Inline(function, args[0].element), name)(*args)
    return result


Writer = Callable[[Function, str, Sequence[Value]], Value]


@cache
def _shared(writer: Writer, name: str, element: str, lanes: int, arity: int) -> tuple[str, Code]:
    """Compile a function once per process, for the kernels that call it."""
    symbol, function = f"lazyad{writer.__name__}.{name}.{suffix(element, lanes)}", Function(set())
    args = [Value(f"%x{k}", element, lanes) for k in range(arity)]
    function.lines.append(f"ret {writer(function, name, args)}")
    text = function.text(f"{args[0].type} @{symbol}({', '.join(map(str, args))}) {WIDE_VECTORS}")
    code = Code("\n".join([*function.declarations, text]))
    llvm.add_symbol(symbol, code.address(symbol))
    return symbol, code


def _call_shared(function: Function, writer: Writer, name: str, args: Sequence[Value]) -> Value:
    """Call a function on a scalar, or on each register's worth of a vector."""
    _, element, lanes = args[0]
    native = host().vector_bytes // _FORMATS[element].dtype().itemsize if lanes else 0
    variant = f"{_VECTOR_ABI.get(host().vector_bytes)}N{native}{'v' * len(args)}"
    symbol = f"_ZGV{variant}_{_c_name(name, element)}"
    if (
        writer is _lane_by_lane
        and name not in INLINE
        and (address := library_function("libmvec.so.1", symbol))
    ):
        llvm.add_symbol(symbol, address)
    else:
        symbol, _ = _shared(writer, name, element, native, len(args))
    parts = []
    for start in range(0, lanes or 1, native or 1):
        picks = [(start + k) % lanes for k in range(native)]
        pieces = [function.shuffle(arg, picks) if lanes else arg for arg in args]
        parts.append(
            function.pure(function.call(symbol, type_of(element, native), *pieces), element, native)
        )
    return function.shuffle(function.joined(parts), range(lanes)) if lanes else parts[0]


def transcendental(function: Function, name: str, args: Sequence[Value], *, is_hot: bool) -> Value:
    """Apply a function. Inline code is quicker to run in a loop, and a call quicker to compile."""
    args = function.alike(*args)
    if name in SPECIAL:
        return _call_shared(function, _from_scipy, name, args)
    if name not in INLINE or not host().has_fma:
        return _call_shared(function, _lane_by_lane, name, args)
    return (
        _written_out(function, name, args)
        if is_hot
        else _call_shared(function, _written_out, name, args)
    )
