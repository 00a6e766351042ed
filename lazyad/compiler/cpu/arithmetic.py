"""The elementwise instructions in LLVM IR, with NumPy's results for NaN, zero and overflow."""

from collections.abc import Sequence

from lazyad.compiler.cpu.ir import TYPES, Function, Value, bits_of, is_float, literal
from lazyad.compiler.cpu.machine import host

_PLAIN = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "div"}
_BITWISE = {"bitwise_and": "and", "bitwise_or": "or", "bitwise_xor": "xor"}
_ORDERINGS = {"less": "lt", "less_equal": "le", "greater": "gt", "greater_equal": "ge"}
_INTRINSICS = {"sqrt", "floor", "ceil", "trunc", "rint", "copysign"}


def _signedness(dtype: str) -> str:
    return "s" if dtype in "bhilq" else "u"


def _compare(f: Function, op: str, dtype: str, a: Value, b: Value | float) -> Value:
    if op in _ORDERINGS:
        return f.binary(
            ("fcmp o" if is_float(a.element) else f"icmp {_signedness(dtype)}") + _ORDERINGS[op],
            a,
            b,
        )
    if is_float(a.element):
        return f.binary("fcmp oeq" if op == "equal" else "fcmp une", a, b)
    return f.binary("icmp eq" if op == "equal" else "icmp ne", a, b)


def cast(f: Function, x: Value, source: str, target: str) -> Value:
    element = TYPES[target]
    if element == x.element:
        return x
    if target == "?":
        return _compare(f, "not_equal", source, x, 0)
    widens = bits_of(element) > bits_of(x.element)
    if is_float(element):
        op = (
            ("fpext" if widens else "fptrunc")
            if is_float(x.element)
            else f"{_signedness(source)}itofp"
        )
        return f.convert(op, x, element)
    if not is_float(x.element):
        return f.convert(
            ("sext" if _signedness(source) == "s" else "zext") if widens else "trunc", x, element
        )
    whole = f.convert("fptosi", x, "i64")
    if element == "i64" and _signedness(target) == "u":
        whole = f.select(f.binary("fcmp oge", x, 2.0**63), f.convert("fptoui", x, "i64"), whole)
    # NaN would give poison, which LLVM may assume never to reach an index check.
    return cast(f, f.pure(f"freeze {whole}", "i64", x.lanes), "q", target)


def _extremum(f: Function, op: str, dtype: str, a: Value, b: Value) -> Value:
    wins = _compare(f, "greater" if op == "maximum" else "less", dtype, a, b)
    chosen = f.select(wins, a, b)
    return f.select(f.binary("fcmp uno", a, a), a, chosen) if is_float(a.element) else chosen


def _fmod(f: Function, a: Value, b: Value) -> Value:
    """C's fmod, exactly. The library's own is called only for huge quotients and non-numbers."""
    if not host().has_fma:
        return f.binary("frem", a, b)
    a, b = f.alike(a, b)
    size, unit = f.intrinsic("fabs", a), f.intrinsic("fabs", b)
    # The rounded quotient is right or one too large, and either way the rest can be represented.
    whole = f.intrinsic("trunc", f.binary("fdiv", size, unit))
    rest = f.intrinsic("fma", f.binary("fmul", whole, -1), unit, size)
    rest = f.select(f.binary("fcmp olt", rest, 0), f.binary("fadd", rest, unit), rest)
    result = f.variable(a.element, a.lanes)
    f.set(result, f.intrinsic("copysign", rest, a))
    is_huge = f.binary("fcmp uge", whole, 2.0 ** (52 if a.element == "double" else 23))
    with f.rarely(f.any(f.binary("or", is_huge, f.binary("fcmp uno", rest, rest)))):
        f.set(result, f.binary("frem", a, b))
    return f.get(result)


def _division(f: Function, op: str, dtype: str, a: Value, b: Value) -> Value:
    """Python's floored quotient or remainder. Dividing an integer by 0 gives 0, and never traps."""
    zero = literal(0, a.element)
    if is_float(a.element):
        rest = _fmod(f, a, b)
        differs = f.binary("xor", f.binary("fcmp olt", rest, 0), f.binary("fcmp olt", b, 0))
        moved = f.select(differs, f.binary("fadd", rest, b), rest)
        return f.select(f.binary("fcmp oeq", rest, 0), f.intrinsic("copysign", zero, b), moved)
    sign = _signedness(dtype)
    by_zero = f.binary("icmp eq", b, 0)
    by_minus_one = f.binary("icmp eq", b, -1 if sign == "s" else 0)
    divisor = f.select(f.binary("or", by_zero, by_minus_one), literal(1, a.element), b)
    quotient, rest = f.binary(f"{sign}div", a, divisor), f.binary(f"{sign}rem", a, divisor)
    if sign == "s":
        differs = f.binary(
            "and", f.binary("icmp slt", f.binary("xor", rest, b), 0), f.binary("icmp ne", rest, 0)
        )
        rest = f.select(differs, f.binary("add", rest, b), rest)
        quotient = f.select(differs, f.binary("sub", quotient, 1), quotient)
        quotient = f.select(by_minus_one, f.binary("sub", zero, a), quotient)
    return f.select(by_zero, zero, quotient if op == "floor_divide" else rest)


def elementwise(f: Function, op: str, dtype: str, args: Sequence[Value]) -> Value:
    """Apply an op to arguments of this dtype."""
    a, b = args[0], args[-1]
    floating, zero = is_float(a.element), literal(0, b.element)
    if op in _PLAIN:
        return f.binary(("f" if floating else "") + _PLAIN[op], a, b)
    if op == "fmod":
        return _fmod(f, a, b)
    if op == "where":
        return f.select(*args)
    if op in ("times", "over", "times_gradient"):
        is_zero = f.binary("fcmp oeq", a, 0)
        if op == "times_gradient":
            is_zero = f.binary("or", is_zero, f.binary("fcmp oeq", b, 0))
        return f.select(is_zero, zero, f.binary("fdiv" if op == "over" else "fmul", a, b))
    if op == "negative":
        return f.pure(f"fneg {a}", a.element, a.lanes) if floating else f.binary("sub", zero, a)
    if op in _ORDERINGS or op in ("equal", "not_equal"):
        return _compare(f, op, dtype, a, b)
    if op in ("maximum", "minimum"):
        return _extremum(f, op, dtype, a, b)
    if op in _BITWISE:
        return f.binary(_BITWISE[op], a, b)
    if op == "invert":
        return f.binary("xor", a, -1)
    if op in _INTRINSICS:
        return f.intrinsic(op, *args)
    if op in ("remainder", "floor_divide"):
        return _division(f, op, dtype, a, b)
    is_negative = _compare(f, "less", dtype, a, 0)
    if op == "absolute":
        return (
            f.intrinsic("fabs", a)
            if floating
            else f.select(is_negative, f.binary("sub", zero, a), a)
        )
    assert op == "sign", op
    rest = f.select(_compare(f, "equal", dtype, a, 0), zero, a)
    rest = f.select(is_negative, literal(-1, a.element), rest)
    return f.select(_compare(f, "greater", dtype, a, 0), literal(1, a.element), rest)
