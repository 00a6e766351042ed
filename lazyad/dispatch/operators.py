"""Python's operators, which skip NumPy's dispatch and record their ufunc directly."""

from collections.abc import Callable
from operator import add, mul, sub, truediv
from typing import Any

import numpy as np

from lazyad.dispatch.protocols import SEQUENCES, store
from lazyad.graph.handles import ArrayNode, PythonFloat, extends, is_scalar
from lazyad.graph.record import Binary, apply, binary_method
from lazyad.graph.variables import LeafNode
from lazyad.ops.aliasing import View
from lazyad.ops.declare import UFUNCS
from lazyad.ops.joining import as_array
from lazyad.ops.products import sparse_product
from lazyad.ops.python_floats import ARITHMETIC
from lazyad.ops.structured import Matrices
from lazyad.ops.subscripts import assign, subscript

_COMMONEST: dict[Any, Binary] = {
    np.add: add,
    np.subtract: sub,
    np.multiply: mul,
    np.divide: truediv,
}
_COMMONEST |= {np.power: np.power, np.matmul: np.matmul}
_PYTHON_REALS = frozenset({PythonFloat, float, int, bool})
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
_UNARY = {"neg": np.negative, "pos": np.positive, "abs": np.absolute, "invert": np.invert}


def _binary(ufunc: Any) -> tuple[Binary, Binary]:
    operator = UFUNCS[ufunc]

    def left(self: Any, other: Any) -> Any:
        return apply(operator, (self, as_array(other) if type(other) in SEQUENCES else other))

    def right(self: Any, other: Any) -> Any:
        return apply(operator, (as_array(other) if type(other) in SEQUENCES else other, self))

    if ufunc not in _COMMONEST:
        return left, right
    on_scalar = _COMMONEST[ufunc]
    return binary_method(operator, on_scalar, left, False), binary_method(
        operator, on_scalar, right, True
    )


def _in_place(name: str, ufunc: Any) -> Binary:
    def update(self: Any, other: Any) -> Any:
        result = getattr(self, name)(other)
        if not isinstance(self, View | LeafNode) and is_scalar(self.node):
            return result
        return store(ufunc, result, self)

    return update


def _comparison(ufunc: Any) -> Binary:
    compare, _ = _binary(ufunc)
    return lambda self, other: (
        NotImplemented if other is None or isinstance(other, str) else compare(self, other)
    )


def _between_floats(ufunc: Any) -> tuple[Binary, Binary]:
    operator, (left, right) = ARITHMETIC[ufunc], _binary(ufunc)
    return (
        lambda a, b: apply(operator, (a, b)) if type(b) in _PYTHON_REALS else left(a, b),
        lambda b, a: apply(operator, (a, b)) if type(a) in _PYTHON_REALS else right(b, a),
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
        _define(PythonFloat, _name, _between_floats(_ufunc))
ArrayNode.__matmul__ = _or_sparse(ArrayNode.__matmul__)  # type: ignore[method-assign]
for _name, _ufunc in _COMPARISONS.items():
    setattr(ArrayNode, f"__{_name}__", _comparison(_ufunc))
for _name, _ufunc in _UNARY.items():
    setattr(ArrayNode, f"__{_name}__", _unary(UFUNCS[_ufunc]))
    if _ufunc in ARITHMETIC:
        setattr(PythonFloat, f"__{_name}__", _unary(ARITHMETIC[_ufunc]))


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
