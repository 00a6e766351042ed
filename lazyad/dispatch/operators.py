"""Python's operators, which skip NumPy's dispatch and record their ufunc directly."""

from collections.abc import Callable
from operator import add, mul, sub, truediv
from typing import Any

import numpy as np

from lazyad.dispatch.protocols import ORDINARY, SEQUENCES, store
from lazyad.graph.handles import NUMBER_CLASSES, ArrayNode, PythonNumber, extends, is_scalar
from lazyad.graph.record import Binary, apply, binary_method
from lazyad.graph.subgraphs import AS_NUMBER
from lazyad.graph.variables import LeafNode
from lazyad.ops.aliasing import View
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import UFUNCS
from lazyad.ops.joining import ROW_CLASSES, as_array
from lazyad.ops.labelled import is_simple_subclass, labelled_rules
from lazyad.ops.products import sparse_product
from lazyad.ops.python_numbers import ARITHMETIC, OtherTypeError, python_number
from lazyad.ops.squares import is_magnitude
from lazyad.ops.structured import Matrices
from lazyad.ops.subscripts import assign, subscript

_COMMONEST: dict[Any, Binary] = {
    np.add: add,
    np.subtract: sub,
    np.multiply: mul,
    np.divide: truediv,
}
_COMMONEST |= {np.power: np.power, np.matmul: np.matmul}
_PYTHON_NUMBERS = frozenset({*NUMBER_CLASSES, *NUMBER_CLASSES.values()})
_PYTHON_NUMBERS |= {ROW_CLASSES[kind] for kind in NUMBER_CLASSES}
_ARITHMETIC = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "truediv": np.divide,
    "floordiv": np.floor_divide,
    "mod": np.remainder,
    "pow": np.power,
    "matmul": np.matmul,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "lshift": np.left_shift,
    "rshift": np.right_shift,
}
_COMPARISONS = {
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "eq": np.equal,
    "ne": np.not_equal,
}
_REFLECTED = {ufunc: f"__r{name}__" for name, ufunc in _ARITHMETIC.items()}
_REFLECTED |= {
    ufunc: f"__{name}__"
    for ufunc, name in zip(_COMPARISONS.values(), ("gt", "ge", "lt", "le", "eq", "ne"))
}
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


def defers_to(other: Any, is_scalar: bool) -> bool:
    """Tell whether NumPy would leave an operation to the reflected method of its other operand."""
    kind = type(other)
    if hasattr(kind, "__array_ufunc__"):
        return kind.__array_ufunc__ is None
    if isinstance(other, int | float | complex | np.generic):
        return False
    if getattr(other, "__array_priority__", 0) > 0:
        return True
    # A scalar hands itself to an object that is no array, as a Python number does.
    return is_scalar and not (hasattr(kind, "__array__") or hasattr(kind, "__len__"))


def _overrides_reflected(kind: type, ufunc: Any) -> bool:
    """Python asks the right operand first if it is a subclass with a method of its own."""
    name = _REFLECTED[ufunc]
    return is_simple_subclass(kind) and getattr(kind, name) is not getattr(np.ndarray, name)


def _with_other_type(ufunc: Any, self: Any, other: Any, is_reflected: bool) -> Any:
    if type(other) in SEQUENCES:
        if ufunc is np.multiply and self.dtype.kind in "biu" and is_scalar(self.node):
            return other * int(self)
        other = as_array(other)
    operands = (other, self) if is_reflected else (self, other)
    if (rules := labelled_rules[type(other)]) is not None:
        if not is_reflected and _overrides_reflected(other.__class__, ufunc):
            return NotImplemented
        return rules.apply(ufunc, operands, {})
    if not is_reflected and defers_to(other, is_scalar(self.node)):
        return NotImplemented
    return apply(UFUNCS[ufunc], operands)


def _binary(ufunc: Any) -> tuple[Binary, Binary]:
    operator = UFUNCS[ufunc]

    def left(self: Any, other: Any) -> Any:
        if type(other) in ORDINARY:
            return apply(operator, (self, other))
        return _with_other_type(ufunc, self, other, False)

    def right(self: Any, other: Any) -> Any:
        if type(other) in ORDINARY:
            return apply(operator, (other, self))
        return _with_other_type(ufunc, self, other, True)

    if ufunc not in _COMMONEST:
        return left, right
    on_scalar = _COMMONEST[ufunc]
    reflected = binary_method(operator, on_scalar, right, True)
    if ufunc is np.multiply:
        return binary_method(operator, on_scalar, _or_square(operator, left), False), reflected
    quick = binary_method(operator, on_scalar, left, False)
    return _or_even_power(operator, quick) if ufunc is np.power else quick, reflected


def _or_square(operator: Any, method: Binary) -> Binary:
    """Let the pattern of a product see `x * x`, where `x` may be a magnitude."""
    return lambda a, b: operator.pattern(operator, (a, b)) if a is b else method(a, b)


def _or_even_power(operator: Any, method: Binary) -> Binary:
    """Let the pattern of a power see `x ** 2`, where `x` is a magnitude."""

    def power(a: Any, b: Any) -> Any:
        is_candidate = type(b) in (int, float) and is_magnitude(a.node)
        return operator.pattern(operator, (a, b)) if is_candidate else method(a, b)

    return power


def _in_place(name: str, ufunc: Any) -> Binary:
    def update(self: Any, other: Any) -> Any:
        if not isinstance(self, View | LeafNode) and is_scalar(self.node):
            return getattr(self, name)(other)
        if (rules := labelled_rules[type(other)]) is not None:
            return rules.apply(ufunc, (self, other), {"out": (self,)})
        result = getattr(self, name)(other)
        return result if result is NotImplemented else store(ufunc, result, self)

    return update


def _comparison(ufunc: Any) -> Binary:
    compare, _ = _binary(ufunc)
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


def _number_comparison(ufunc: Any) -> Binary:
    compare = _comparison(ufunc)

    def between_numbers(a: Any, b: Any) -> Any:
        if type(b) in _PYTHON_NUMBERS:
            return apply(AS_NUMBER, (compare(a, b),))
        return NotImplemented if type(b) in SEQUENCES else compare(a, b)

    return between_numbers


_POWER = ARITHMETIC[np.power]


def _power(base: Any, exponent: Any) -> Any:
    try:
        return (_POWER.pattern or apply)(_POWER, (base, exponent))
    except OtherTypeError:
        if all(np.result_type(x).kind != "f" for x in (base, exponent)):
            return (base * 1.0) ** exponent
        return python_number(np.power(cast(base, complex), exponent))


def _between_numbers(ufunc: Any) -> tuple[Binary, Binary]:
    operator, (left, right) = ARITHMETIC[ufunc], _binary(ufunc)
    compute = (
        _power if ufunc is np.power else lambda a, b: (operator.pattern or apply)(operator, (a, b))
    )
    return (
        lambda a, b: compute(a, b) if type(b) in _PYTHON_NUMBERS else left(a, b),
        lambda b, a: compute(a, b) if type(a) in _PYTHON_NUMBERS else right(b, a),
    )


def _or_sparse(matmul: Binary) -> Binary:
    def product(x: Any, a: Any) -> Any:
        if isinstance(a, ArrayNode):
            return matmul(x, a)
        if isinstance(a, Matrices):
            return NotImplemented
        return sparse_product(a.T, x.T).T if hasattr(a, "tocoo") else matmul(x, a)

    return product


def _unary(operator: Any) -> Callable[[Any], Any]:
    return lambda self: apply(operator, (self,))


def _define(kind: type, name: str, methods: tuple[Binary, Binary]) -> None:
    setattr(kind, f"__{name}__", methods[0])
    setattr(kind, f"__r{name}__", methods[1])


for _name, _ufunc in _ARITHMETIC.items():
    _define(ArrayNode, _name, _binary(_ufunc))
    setattr(ArrayNode, f"__i{_name}__", _in_place(f"__{_name}__", _ufunc))
    if _ufunc in ARITHMETIC:
        _define(PythonNumber, _name, _between_numbers(_ufunc))
ArrayNode.__matmul__ = _or_sparse(ArrayNode.__matmul__)  # type: ignore[method-assign]
for _name, _ufunc in _COMPARISONS.items():
    setattr(ArrayNode, f"__{_name}__", _comparison(_ufunc))
    setattr(PythonNumber, f"__{_name}__", _number_comparison(_ufunc))
for _name, _ufunc in _UNARY.items():
    setattr(ArrayNode, f"__{_name}__", _unary(UFUNCS[_ufunc]))
    if _ufunc in ARITHMETIC:
        setattr(PythonNumber, f"__{_name}__", _unary(ARITHMETIC[_ufunc]))
PythonNumber.__invert__ = lambda self: -self - 1  # type: ignore[method-assign]


@extends(ArrayNode)
class _Container:
    __getitem__ = subscript
    __setitem__ = assign

    def __len__(self: Any) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        if self.shape[0] is None:
            raise TypeError("len() of a node whose first size is open: use np.shape(node)[0]")
        return int(self.shape[0])

    def __iter__(self: Any) -> Any:
        if not self.shape:
            raise TypeError("iteration over a 0-d array")
        return map(self.__getitem__, range(len(self)))

    def __reversed__(self: Any) -> Any:
        return iter(self[::-1])

    def __contains__(self: Any, value: Any) -> bool:
        return bool(np.any(self == value))
