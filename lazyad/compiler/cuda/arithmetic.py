"""The elementwise instructions in CUDA C++, with NumPy's results for NaN, zero and overflow."""

import struct
from collections.abc import Sequence

from lazyad.compiler.ir.kernels import TRANSCENDENTAL

_WHOLE = {1: "char", 2: "short", 4: "int", 8: "long long"}
TYPES = {"?": "bool", "f": "float", "d": "double"}
TYPES |= {
    letter: f"{'signed' if letter.islower() else 'unsigned'} {_WHOLE[struct.calcsize(letter)]}"
    for letter in "bBhHiIlLqQ"
}
_WRAPPING = {"add": "+", "subtract": "-", "multiply": "*"}
_INFIX = {
    **{"divide": "/", "bitwise_and": "&", "bitwise_or": "|", "bitwise_xor": "^", "equal": "=="},
    **{"not_equal": "!=", "less": "<", "less_equal": "<=", "greater": ">", "greater_equal": ">="},
}
_LIBRARY = TRANSCENDENTAL | {"sqrt", "floor", "ceil", "trunc", "rint", "copysign", "fmod"}

#: Python's floored division. Dividing an integer by 0 gives 0.
PRELUDE = """
template <class T> __device__ T floored_rest(T rest, T b) {
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}
template <class T> __device__ T float_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest == 0 ? copysign(rest, b) : floored_rest(rest, b);
}
template <class T> __device__ T whole_remainder(T a, T b) {
  return b == 0 || (b < 0 && b == T(-1)) ? T(0) : floored_rest(T(a % b), b);
}
template <class T> __device__ T whole_floor_divide(T a, T b) {
  if (b == 0) return 0;
  if (b < 0 && b == T(-1)) return T(0 - (unsigned long long)a);
  return a / b - (a % b != 0 && (a < 0) != (b < 0));
}
"""


def from_bits(bits: str, dtype: str) -> str:
    """Read a value from a word. NVRTC has no names for inf and NaN, so literals come this way."""
    if dtype in "fd":
        return f"__int_as_float((int){bits})" if dtype == "f" else f"__longlong_as_double({bits})"
    return f"({TYPES[dtype]}){bits}"


def word(bits: int) -> str:
    return f"(long long){bits % (1 << 64):#x}ULL"


def cast(x: str, source: str, target: str) -> str:
    if target == "?":
        return f"{x} != 0"
    if source in "fd" and target not in "fd":
        signed = f"({TYPES[target]})(long long){x}"
        is_widest = TYPES[target] == "unsigned long long"
        return f"{x} < 0 ? {signed} : (unsigned long long){x}" if is_widest else signed
    return f"({TYPES[target]}){x}"


def elementwise(op: str, dtype: str, args: Sequence[str]) -> str:
    """Apply an op to variables of this dtype."""
    a, b, is_float = args[0], args[-1], dtype in "fd"
    # Signed overflow is undefined in C++, and wraps in NumPy.
    wrapping = "" if is_float else "(unsigned long long)"
    if op in _WRAPPING:
        return f"{wrapping}{a} {_WRAPPING[op]} {b}"
    if op in _INFIX:
        return f"{a} {_INFIX[op]} {b}"
    if op in _LIBRARY:
        name = op.replace("arc", "a").replace("power", "pow") + ("f" if dtype == "f" else "")
        return f"{name}({', '.join(args)})"
    if op in ("remainder", "floor_divide"):
        return f"{'float' if is_float else 'whole'}_{op}({a}, {b})"
    if op == "absolute":
        return f"fabs({a})" if is_float else f"{a} < 0 ? -{wrapping}{a} : {a}"
    return {
        "where": f"{a} ? {args[len(args) // 2]} : {b}",
        "times": f"{a} == 0 ? 0 : {a} * {b}",
        "over": f"{a} == 0 ? 0 : {a} / {b}",
        "times_gradient": f"{a} == 0 || {b} == 0 ? 0 : {a} * {b}",
        "negative": f"-{wrapping}{a}",
        "maximum": f"{a} > {b} || {a} != {a} ? {a} : {b}",
        "minimum": f"{a} < {b} || {a} != {a} ? {a} : {b}",
        "invert": f"!{a}" if dtype == "?" else f"~{a}",
        "sign": f"{a} > 0 ? 1 : {a} < 0 ? -1 : {a} == 0 ? 0 : {a}",
    }[op]
