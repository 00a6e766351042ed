"""NumPy's elementwise syntax, with its type rules, on the compiler's tensors."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.kernels import DTYPES, ELEMENTWISE, SPECIAL
from lazyad.compiler.ir.ranges import limits_of
from lazyad.compiler.ir.tensors import BOOL, Program, Tensor
from lazyad.graph.arrays import Shape
from lazyad.graph.internals import special_function
from lazyad.ops.declare import UFUNCS

# A chain of n multiplications loses up to n / 2 ulp.
_LARGEST_EXPANDED_POWER = 7
_SHIFTS = {"left_shift": "multiply", "right_shift": "floor_divide"}
_ON_BOOLEANS = {"add": "maximum", "multiply": "minimum"}


class NoLoweringError(Exception):
    """This call has to run through NumPy."""


class Symbol(np.lib.mixins.NDArrayOperatorsMixin):
    """A tensor that takes operators, ufuncs, np.where and integer indices."""

    __slots__ = ("program", "tensor", "weak")

    def __init__(self, program: Program, tensor: Tensor, *, weak: type | None = None) -> None:
        #: `weak` is int or float if it stands for a Python number, which takes the others' type.
        self.program, self.tensor, self.weak = program, tensor, weak

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any) -> "Symbol":
        return Symbol(self.program, apply_ufunc(self.program, ufunc, inputs))

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function is not np.where:
            return NotImplemented
        typed = [
            x if type(x) is not Symbol else x.weak() if x.weak else x.tensor.dtype for x in args[1:]
        ]
        return Symbol(self.program, select(self.program, args, np.result_type(*typed)))

    def entry(self, *position: int) -> "Symbol":
        """Return `self[..., *position]`."""
        shape = self.tensor.shape[: len(self.tensor.shape) - len(position)]
        return Symbol(self.program, self.program.view(self.tensor, at(shape, position), shape))


def where(condition: Any, a: Any, b: Any) -> Any:
    """np.where, whose annotations do not admit symbols."""
    return np.where(condition, a, b)


def at(batch: Shape, position: Sequence[int]) -> affine.Index:
    """Return the index `[..., *position]`."""
    return affine.identity(batch) + tuple(affine.fixed(k, len(batch)) for k in position)


def converted(x: Symbol, dtype: Any) -> Tensor:
    """Cast a symbol. A Python int that does not fit an integer dtype fails the replay."""
    if x.weak is int and dtype.kind in "iu":
        (low, high), (least, most) = x.program.ranges.of(x.tensor), limits_of(dtype)
        if low < least:
            x.program.check((Symbol(x.program, x.tensor) < least).tensor)
        if high > most:
            x.program.check((Symbol(x.program, x.tensor) > most).tensor)
    return x.program.cast(x.tensor, dtype)


def tensors_of(program: Program, operands: Sequence[Any], dtypes: Sequence[Any]) -> list[Tensor]:
    """Convert symbols and numbers to these dtypes and to one shape."""
    shapes = {x.tensor.shape for x in operands if type(x) is Symbol}
    shape = shapes.pop() if len(shapes) == 1 else np.broadcast_shapes(*shapes)
    try:
        return [
            program.broadcast(converted(x, dtype), shape)
            if type(x) is Symbol
            else program.scalar(x, dtype, shape)
            for x, dtype in zip(operands, dtypes, strict=True)
        ]
    except OverflowError as error:  # NumPy compares small integers with any Python int
        raise NoLoweringError from error


def select(program: Program, operands: Sequence[Any], dtype: Any) -> Tensor:
    return program.map("where", dtype, *tensors_of(program, operands, (BOOL, dtype, dtype)))


@cache
def _loop(ufunc: Any, kinds: tuple[Any, ...]) -> tuple[Any, ...]:
    """Return the dtypes of the inputs and the output with which NumPy would run a ufunc."""
    typed = [np.dtype(kind) if isinstance(kind, str) else kind for kind in kinds]
    if all(kind is int for kind in kinds):  # NumPy would compare these as objects
        typed = [np.dtype(int)] * len(kinds)
    dtypes: tuple[Any, ...] = ufunc.resolve_dtypes((*typed, None))
    if len(set(dtypes[:-1])) > 1 or any(dtype.char not in DTYPES for dtype in dtypes):
        raise NoLoweringError
    return dtypes


def _kind(operand: Any) -> Any:
    # A dtype is given by its letter, since as a cache key it would equal the weak type `float`.
    if type(operand) is Symbol:
        return operand.weak or operand.tensor.dtype.char
    return "?" if type(operand) is bool else type(operand)


def apply_ufunc(program: Program, ufunc: Any, operands: Sequence[Any], name: str = "") -> Tensor:
    """Lower a ufunc, or the op `name` that has the same type rules."""
    dtypes = _loop(ufunc, tuple(map(_kind, operands)))
    args, dtype = tensors_of(program, operands, dtypes[:-1]), dtypes[-1]
    name, kind = name or ufunc.__name__, dtypes[0].kind
    if kind == "b":
        name = _ON_BOOLEANS.get(name, name)
    if name in ("power", "float_power"):
        if args[1].op == "scalar" and (power := _power(Symbol(program, args[0]), args[1].attr)):
            return power.tensor
        name = "power"
    if name in _SHIFTS and args[1].op == "scalar" and 0 <= args[1].attr < 8 * dtype.itemsize - 1:
        name, args[1] = _SHIFTS[name], program.scalar(1 << int(args[1].attr), dtype, args[1].shape)
    is_special = name in SPECIAL and kind == "f" and program.target.calls_scipy
    if (is_special and special_function(name, len(args))) or kind in ELEMENTWISE.get(name, ""):
        return program.map(name, dtype, *args)
    if name == "positive" or (kind != "f" and name in ("floor", "ceil", "trunc")):
        return args[0]
    expansion = UFUNCS[ufunc].expansion if ufunc in UFUNCS else None
    if expansion is None or (name == "reciprocal" and kind != "f"):
        raise NoLoweringError
    return program.cast(expansion(*(Symbol(program, arg) for arg in args)).tensor, dtype)


def _power(x: Symbol, exponent: Any) -> Symbol | None:
    """Write a small whole or half power with products and a root."""
    whole, fraction = divmod(abs(float(exponent)), 1)
    if whole + 4 * fraction > _LARGEST_EXPANDED_POWER or fraction not in (0, 0.5):
        return None
    if not exponent:
        return Symbol(x.program, x.program.scalar(1, x.tensor.dtype, x.tensor.shape))
    if (
        fraction and exponent != 0.5
    ):  # NumPy takes 0.5 for sqrt, where the others differ at -0, -inf
        x = where(x == -np.inf, np.inf, x + 0.0)
    result: Any = np.sqrt(x) if fraction else None
    for position, digit in enumerate(reversed(f"{int(whole):b}")):
        x = x * x if position else x
        if digit == "1":
            result = x if result is None else result * x
    return Symbol(x.program, (1 / result if exponent < 0 else result).tensor)
