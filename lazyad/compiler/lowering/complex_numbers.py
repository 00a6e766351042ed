"""Complex tensors as pairs of real ones, so that kernels know only real numbers."""

from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir.tensors import Program, Tensor
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol, at, tensors_of, where
from lazyad.graph.arrays import Shape


class Pair(NamedTuple):
    real: Tensor
    imag: Tensor


def stored_form(shape: Shape, dtype: Any) -> tuple[Shape, Any]:
    """Return how kernels see an array in memory: a complex number is a last axis of two."""
    return ((*shape, 2), np.finfo(dtype).dtype) if dtype.char in "FD" else (shape, dtype)


def from_stored(program: Program, tensor: Tensor, dtype: Any) -> Tensor | Pair:
    if dtype.char not in "FD":
        return tensor
    return Pair(*(Symbol(program, tensor).entry(k).tensor for k in range(2)))


def to_stored(program: Program, value: Tensor | Pair) -> Tensor:
    if not isinstance(value, Pair):
        return value
    shape, source = value.real.shape, value.real.args[0] if value.real.op == "view" else None
    if (
        source is not None
        and source.shape == (*shape, 2)
        and from_stored(program, source, np.dtype("D")) == value
    ):
        return source
    pieces = [(at(shape, [k]), part) for k, part in enumerate(value)]
    return program.assembled(pieces, (*shape, 2), value.real.dtype)


class Number(NamedTuple):
    """Its parts are symbols. None stands for a part that is known to be zero."""

    re: Any
    im: Any


def _sum(a: Any, b: Any) -> Any:
    return a if b is None else b if a is None else a + b


def _negated(a: Any) -> Any:
    return None if a is None else -a


def product(a: Number, b: Number, times: Callable[[Any, Any], Any] = np.multiply) -> Number:
    def term(x: Any, y: Any) -> Any:
        return None if x is None or y is None else times(x, y)

    return Number(
        _sum(term(a.re, b.re), _negated(term(a.im, b.im))), _sum(term(a.re, b.im), term(a.im, b.re))
    )


def total(terms: Sequence[Number]) -> Number:
    return Number(*(reduce(_sum, parts) for parts in zip(*terms, strict=True)))


def _quotient(a: Number, b: Number) -> Number:
    """Smith's method, as in NumPy, which keeps the squares from overflowing."""
    if b.im is None:
        return Number(a.re / b.re, a.im / b.re)
    is_flat, im = abs(b.re) >= abs(b.im), 0.0 if a.im is None else a.im
    large, small = where(is_flat, b.re, b.im), where(is_flat, b.im, b.re)
    ratio = small / large
    scale = 1 / (large + small * ratio)
    turned = Number(
        where(is_flat, a.re + im * ratio, a.re * ratio + im),
        where(is_flat, im - a.re * ratio, im * ratio - a.re),
    )
    # Dividing by zero gives inf or NaN in each part by itself.
    return Number(*(where(_is_zero(b), x * np.inf, y * scale) for x, y in zip((a.re, im), turned)))


def _exp(z: Number) -> Number:
    # The modulus may overflow although the parts do not.
    most = float(np.floor(np.log(np.finfo(z.re.tensor.dtype).max)))
    is_large, is_lost = z.re > most, (abs(z.re) == np.inf) & ~(abs(z.im) < np.inf)
    size = np.exp(where(is_large, z.re - most, z.re))
    re, im = (
        where(is_large, y * np.exp(most).item(), y)
        for y in (size * np.cos(z.im), size * np.sin(z.im))
    )
    is_flat = (z.im == 0) | (is_lost & (z.re < 0))
    return Number(where(is_lost, size, re), where(is_flat, where(z.im == 0, z.im, 0), im))


def _rescaled(z: Number) -> tuple[Any, Any, Any]:
    """Return the parts' sizes and a factor whose square they have been divided by.

    Their hypotenuse then neither overflows nor loses digits as a subnormal.
    """
    large: Any = np.maximum(abs(z.re), abs(z.im))
    one = Symbol(large.program, large.program.scalar(1, large.tensor.dtype))
    root = where(large < 1e-30, 2.0**-27, where(large > 1e30, 2, one))
    return abs(z.re) / root / root, abs(z.im) / root / root, root


def _log(z: Number) -> Number:
    x, y, root = _rescaled(z)
    large, small = np.maximum(x, y), np.minimum(x, y)
    # Near the unit circle, the logarithm of the rounded modulus would have few digits left.
    near = 0.5 * np.log1p((large - 1) * (large + 1) + small * small)
    far = np.log(np.hypot(x, y)) + 2 * np.log(root)
    return Number(where((large > 0.5) & (large < 2), near, far), np.arctan2(z.im, z.re))


def _sqrt(z: Number) -> Number:
    x, y, root = _rescaled(z)
    large = np.sqrt(0.5 * (np.hypot(x, y) + x)) * root
    small = where(large == 0, 0, abs(z.im) / (2 * large))
    re, im = where(z.re < 0, small, large), where(z.re < 0, large, small)
    return Number(where(y == np.inf, y, re), np.copysign(where(y == np.inf, y, im), z.im))


def _is_zero(z: Number) -> Any:
    return z.re == 0 if z.im is None else (z.re == 0) & (z.im == 0)


def _unless(is_zero: Any, z: Number) -> Number:
    return Number(where(is_zero, 0, z.re), where(is_zero, 0, z.im))


def _equal(a: Number, b: Number) -> Any:
    return (a.re == b.re) & ((0 if a.im is None else a.im) == (0 if b.im is None else b.im))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "positive": lambda z: z,
    "copy": lambda z: z,
    "astype": lambda z: z,
    "real": lambda z: z.re,
    "imag": lambda z: z.im,
    "negative": lambda z: Number(-z.re, -z.im),
    "conjugate": lambda z: Number(z.re, -z.im),
    "add": lambda a, b: Number(a.re + b.re, _sum(a.im, b.im)),
    "subtract": lambda a, b: Number(a.re - b.re, _sum(a.im, _negated(b.im))),
    "multiply": product,
    "square": lambda z: product(z, z),
    "divide": _quotient,
    "times": lambda g, d: _unless(_is_zero(g), product(g, d)),
    "over": lambda g, d: _unless(_is_zero(g), _quotient(g, d)),
    "absolute": lambda z: np.hypot(*z),
    "sign": lambda z: _unless(_is_zero(z), _quotient(z, Number(np.hypot(*z), None))),
    "exp": _exp,
    "log": _log,
    "sqrt": _sqrt,
    "equal": _equal,
    "not_equal": lambda a, b: ~_equal(a, b),
}


def elementwise(
    program: Program, name: str, operands: Sequence[Any], shape: Shape, dtype: Any, common: Any
) -> Tensor | Pair:
    """Lower a function of pairs, symbols and numbers, computed in the complex dtype `common`."""
    real = np.finfo(common).dtype

    def part(x: Any) -> Symbol:
        x = Symbol(program, x) if isinstance(x, Tensor) else x
        return Symbol(
            program,
            tensors_of(program, [x], [real])[0] if type(x) is Symbol else program.scalar(x, real),
        )

    def number(x: Any) -> Number:
        return (
            Number(part(x.real), part(x.imag))
            if type(x) in (Pair, complex)
            else Number(part(x), None)
        )

    if name == "power" and type(operands[1]) in (int, float) and operands[1] == 2:
        name, operands = "square", operands[:1]
    if name == "where" and type(operands[0]) is Symbol:
        a, b = number(operands[1]), number(operands[2])
        result = Number(
            *(where(operands[0], *(part(0) if x is None else x for x in xs)) for xs in zip(a, b))
        )
    elif name in _FORMULAS and not (name == "astype" and dtype.kind == "b"):
        numbers = list(map(number, operands))
        if name in ("multiply", "divide"):  # NumPy's zero times an infinite part is NaN
            numbers = [Number(re, part(0) if im is None else im) for re, im in numbers]
        result = _FORMULAS[name](*numbers)
    else:
        raise NoLoweringError
    parts = result if isinstance(result, Number) else (result,)
    target = np.finfo(dtype).dtype if dtype.kind == "c" else dtype
    found = [
        program.broadcast(program.cast((part(0) if x is None else x).tensor, target), shape)
        for x in parts
    ]
    return Pair(*found) if dtype.kind == "c" else found[0]


def bilinear(program: Program, real_product: Callable[..., Tensor], a: Any, b: Any) -> Pair:
    """Extend a real product of two tensors to pairs."""
    numbers = [Number(*x) if isinstance(x, Pair) else Number(x, None) for x in (a, b)]
    result = product(*numbers, times=lambda x, y: Symbol(program, real_product(x, y)))  # type: ignore[arg-type, misc]
    return Pair(result.re.tensor, result.im.tensor)
