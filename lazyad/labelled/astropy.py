"""Nodes with astropy's units.

A Quantity is an ndarray, so it cannot hold a node. A NodeQuantity stands in for it: a node and a
unit. astropy still decides every conversion and the unit of every result: for a ufunc through its
own table, and for any other function through a plain call on data of the same units.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
from astropy import units
from astropy.units import Quantity, UnitBase, dimensionless_unscaled
from astropy.units.quantity_helper import can_have_arbitrary_unit, converters_and_unit
from astropy.utils.shapes import NDArrayShapeMethods

from lazyad.dispatch.replacements import replaces
from lazyad.errors import ConversionError, LazyadError, UnsupportedError, located
from lazyad.frontend import promotion, routed, store
from lazyad.graph.handles import ArrayNode, is_scalar
from lazyad.labelled.boundary import (
    Rebuild,
    agree,
    fixed_exponent,
    has_node,
    leaves_of,
    mapped,
    peeked,
    ufunc_and_method,
    unless_constant,
    with_nodes,
)
from lazyad.ops.joining import as_array

_REMEDY = (
    "Compute with numbers in a unit of your choice, x = q.to_value(unit), and attach the unit to\n"
    "the result: result * unit."
)
_METHODS = """all any argmax argmin argsort clip cumsum dot max mean min repeat round std sum
trace var"""


class MissingAttributeError(LazyadError, AttributeError):
    """A quantity that holds a node lacks something that astropy's has."""


def _refusal(what: str) -> UnsupportedError:
    return UnsupportedError(located(f"{what} cannot keep its meaning on a node", _REMEDY))


def _is_unit(value: Any) -> bool:
    return isinstance(value, UnitBase | units.FunctionUnitBase)


def _with_unit(value: Any, unit: Any, kind: type = Quantity) -> Any:
    if isinstance(value, tuple):
        return tuple(map(_with_unit, value, unit))
    if unit is None:
        return value
    if not isinstance(value, ArrayNode):
        return kind(value, unit, subok=True)
    if not isinstance(unit, UnitBase):
        raise _refusal(f"the unit {unit}")
    value = as_array(value)
    return NodeQuantity(value if value.dtype.kind in "fc" else value.astype(float), unit)


class NodeQuantity(NDArrayShapeMethods, np.lib.mixins.NDArrayOperatorsMixin):  # type: ignore[misc]
    """What a Quantity is while its value is a node."""

    # So that isinstance takes the same branch, and NumPy asks this class before Quantity.
    __class__ = Quantity
    __hash__ = None  # type: ignore[assignment]
    __module__ = Quantity.__module__  # by which a node finds the rules for it

    def __init__(self, value: Any, unit: Any) -> None:
        self.value, self.unit = value, unit

    base = None
    shape = property(lambda self: self.value.shape)
    ndim = property(lambda self: self.value.ndim)
    size = property(lambda self: self.value.size)
    dtype = property(lambda self: self.value.dtype)
    isscalar = property(lambda self: not self.shape)
    real = property(lambda self: NodeQuantity(self.value.real, self.unit))
    imag = property(lambda self: NodeQuantity(self.value.imag, self.unit))
    si = property(lambda self: self._unscaled(self.unit.si))
    cgs = property(lambda self: self._unscaled(self.unit.cgs))

    def to_value(self, unit: Any = None, equivalencies: Any = ()) -> Any:
        if unit is None or unit is self.unit:
            return self.value
        equivalencies = None if equivalencies is None else list(equivalencies)
        return routed(self.unit.get_converter(units.Unit(unit), equivalencies))(self.value)

    def to(self, unit: Any, equivalencies: Any = (), copy: bool = True) -> Any:
        value = self.to_value(unit, equivalencies)
        return _with_unit(value.copy() if copy and value is self.value else value, units.Unit(unit))

    def decompose(self, bases: Any = ()) -> Any:
        return self._unscaled(self.unit.decompose(bases=bases))

    def _unscaled(self, unit: Any) -> Any:
        return NodeQuantity(
            self.value * unit.scale, units.CompositeUnit(1, unit.bases, unit.powers)
        )

    def _apply(self, method: Any, *args: Any, **kwargs: Any) -> Any:
        return NodeQuantity(getattr(self.value, method)(*args, **kwargs), self.unit)

    def _lazyad_array(self) -> Any:
        return self.value

    def astype(self, *args: Any, **kwargs: Any) -> Any:
        return self._apply("astype", *args, **kwargs)

    def item(self, *index: Any) -> Any:
        return _with_unit(self.value.item(*index), self.unit)

    def __len__(self) -> int:
        return len(self.value)

    def __iter__(self) -> Iterator[Any]:
        return (NodeQuantity(item, self.unit) for item in self.value)

    def __setitem__(self, key: Any, value: Any) -> None:
        self.value[key] = _in_unit(value, self.unit)

    def __getattr__(self, name: str) -> Any:
        if name in _METHODS.split():
            return lambda *args, **kwargs: apply(getattr(np, name), (self, *args), kwargs)
        if name.startswith("_"):
            raise AttributeError(name)
        raise MissingAttributeError(
            located(f"a quantity that holds a node has no .{name}", _REMEDY)
        )

    def __bool__(self) -> NoReturn:
        raise ValueError("Quantity truthiness is ambiguous")

    def __float__(self) -> float:
        return float(_as_number(self))

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> NoReturn:
        raise ConversionError(located("an ndarray cannot hold this quantity's node", _REMEDY))

    def __array_ufunc__(self, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return apply(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, args, kwargs)

    def __format__(self, spec: str) -> str:
        return f"{self.value:{spec}} {self.unit}"

    def __repr__(self) -> str:
        return f"<Quantity {self}>"

    def __str__(self) -> str:
        return format(self)

    def __copy__(self, memo: Any = None) -> Any:
        return self._apply("copy")

    __deepcopy__ = __copy__


CONTAINERS = (NodeQuantity,)


def holds_node(obj: Any) -> bool:
    return type(obj) is NodeQuantity


def unwrapped(obj: Any) -> Any:
    return obj.value if holds_node(obj) else obj


def live(obj: Any) -> Any:
    if not (issubclass(type(obj), Quantity) and promotion.is_promoted(obj)):
        return obj
    node = promotion.live(_operand(obj).view(np.ndarray))
    return NodeQuantity(node if node.shape else node[()], obj.unit)


def settings_of(obj: Any) -> Any:
    """A unit never changes, though it fills caches of its own."""
    if holds_node(obj):
        return obj.value.node, obj.unit
    return () if isinstance(obj, UnitBase) else None


def parts(obj: Any) -> tuple[list[Any], Rebuild]:
    unit = obj.unit
    return [obj.value], lambda arrays: _with_unit(arrays[0], unit)


def _in_unit(value: Any, unit: Any) -> Any:
    if isinstance(value, Quantity):
        return value.to_value(unit)
    if not unit.is_equivalent(dimensionless_unscaled) and can_have_arbitrary_unit(value):
        return value
    return dimensionless_unscaled.to(unit, value)


def _operand(value: Any) -> Any:
    """Let through only what is a number with an ordinary unit, or without one."""
    if isinstance(value, Quantity):
        if not isinstance(value.unit, UnitBase) or hasattr(type(value), "unmasked"):
            raise _refusal(f"astropy's {type(value).__name__}")
    elif any(base.__module__.startswith("astropy") for base in type(value).__mro__):
        is_bare = isinstance(value, np.ndarray) and not isinstance(value, np.ma.MaskedArray)
        if type(value).__name__ == "Parameter":
            return value.value if value.unit is None else value.quantity
        if not is_bare or getattr(value, "unit", True) is not None:
            raise _refusal(f"astropy's {type(value).__name__}")
        return np.asarray(value)  # a table's column
    return value


def _value_of(value: Any) -> Any:
    return value.value if isinstance(value, Quantity) else value


def apply(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    ufunc, method = ufunc_and_method(function)
    if ufunc is not None and any(map(_is_unit, args)):
        return _attached(ufunc, *args)
    args, kwargs = mapped(_operand, (tuple(args), dict(kwargs)))
    if (out := kwargs.get("out")) is not None:
        kwargs = {key: value for key, value in kwargs.items() if key != "out"}
        return _stored(apply(function, args, kwargs), out[0] if type(out) is tuple else out, kwargs)
    if not any(isinstance(leaf, Quantity) for leaf in leaves_of((args, kwargs))):
        return function(*args, **kwargs)
    if ufunc is None:
        return _function(function, args, kwargs)
    if ufunc in (np.power, np.float_power) and has_node(args[1]):
        args = _with_exponent(*args)
    if "initial" in kwargs or method == "at":
        raise _refusal(f"this call of {ufunc.__name__}.{method}")
    converters, unit = converters_and_unit(ufunc, method, *args)
    values = [_value_of(arg) for arg in args]
    values = [convert(value) if convert else value for value, convert in zip(values, converters)]
    return _with_unit(function(*values, **kwargs), unit)


def _attached(ufunc: Any, left: Any, right: Any) -> Any:
    """Run `*`, `/` or `<<` with a unit on one side."""
    if ufunc is np.left_shift and _is_unit(right):
        return _quantity(left, right, copy=False)
    if ufunc not in (np.multiply, np.divide):
        raise TypeError(f"{ufunc.__name__} does not take a unit")
    if not all(isinstance(x, UnitBase) for x in (left, right) if _is_unit(x)):
        raise _refusal("a logarithmic unit")
    if ufunc is np.divide and _is_unit(left):
        return apply(ufunc, (Quantity(1, left), right), {})
    unit, other = (left, right) if _is_unit(left) else (right, left)
    unit = unit if ufunc is np.multiply else unit**-1
    unit = other.unit * unit if isinstance(other, Quantity) else unit
    return _with_unit(as_array(_value_of(other)).copy(), unit)


def _with_exponent(base: Any, exponent: Any) -> tuple[Any, Any]:
    if not isinstance(base, Quantity) or base.unit == dimensionless_unscaled:
        return base, exponent
    if np.size(exponent) > 1 and base.unit.is_equivalent(dimensionless_unscaled):
        return base.to(dimensionless_unscaled), exponent
    return base, fixed_exponent(_in_unit(exponent, dimensionless_unscaled))


def _stored(result: Any, out: Any, kwargs: Mapping[str, Any]) -> Any:
    if "where" in kwargs:
        raise _refusal("a ufunc with where= on quantities")
    if not isinstance(out, Quantity):
        np.copyto(out, _in_unit(result, dimensionless_unscaled))
        return out
    if type(out) is NodeQuantity and is_scalar(out.value.node):
        out.value = result.value
    else:
        store(out.value if type(out) is NodeQuantity else out.view(np.ndarray), ..., result.value)
    if type(out) is NodeQuantity:
        out.unit = result.unit
    else:
        out._set_unit(result.unit)
    return live(out)


def _function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Bring arguments of one dimension to one unit, and compute on their values."""
    leaves = list(leaves_of((args, kwargs)))
    common = [units.rad] if function in (np.unwrap, np.sinc) else []
    if any(isinstance(leaf, float | ArrayNode) or type(leaf) is np.ndarray for leaf in leaves):
        common.append(dimensionless_unscaled)

    def converted(leaf: Any) -> Any:
        if not isinstance(leaf, Quantity):
            return leaf
        common.append(leaf.unit)
        return leaf.to(next(unit for unit in common if unit.is_equivalent(leaf.unit)), copy=False)

    def plainly(given: Any) -> Any:
        return function(*given[0], **given[1])

    uniform = mapped(converted, (args, kwargs))
    with np.errstate(all="ignore"):
        expected = plainly(with_nodes(peeked, (args, kwargs)))
        trial = with_nodes(peeked, uniform)
        with_units, without = plainly(trial), plainly(mapped(_value_of, trial))
    if expected is None:  # the function writes to an argument
        raise _refusal(f"{function.__name__} with quantities")

    def finished(result: Any, expected: Any, with_units: Any, without: Any) -> Any:
        if isinstance(expected, list | tuple):
            items = map(finished, result, expected, with_units, without)
            return getattr(type(expected), "_make", type(expected))(items)
        unit = getattr(expected, "unit", None)
        in_unit = with_units if unit is None else with_units.to_value(unit)
        if not (agree(without, _value_of(with_units)) and agree(in_unit, _value_of(expected))):
            raise _refusal(f"{function.__name__} with these units")
        return result if unit is None else _with_unit(result, with_units.unit).to(unit, copy=False)

    return finished(plainly(mapped(_value_of, uniform)), expected, with_units, without)


@replaces(Quantity)
def _quantity(
    value: Any, unit: Any = None, dtype: Any = np.inexact, copy: Any = True, **options: Any
) -> Any:
    value = mapped(unless_constant, value)
    if not has_node(value):
        return Quantity(value, unit, dtype, copy, **options)
    if type(value) in (list, tuple):
        has_units = any(isinstance(leaf, Quantity) for leaf in leaves_of(value))
        value = apply(np.stack, (value,), {}) if has_units else as_array(value)
    if not isinstance(value, Quantity):
        value = _with_unit(as_array(value), units.Unit("" if unit is None else unit))
    value = value.to(value.unit if unit is None else unit, copy=bool(copy))
    value = value if dtype in (None, np.inexact) else value.astype(dtype)
    missing = options.get("ndmin", 0) - value.ndim
    return value.reshape((1,) * missing + value.shape) if missing > 0 else value


def _as_number(quantity: Any) -> Any:
    if quantity.shape or not quantity.unit.is_equivalent(dimensionless_unscaled):
        raise TypeError("only dimensionless scalar quantities can be converted to Python scalars")
    return quantity.to_value(dimensionless_unscaled)


@replaces(NodeQuantity.__float__)
def _float(self: Any) -> Any:
    return routed(float)(_as_number(self))


@replaces(Quantity.__setitem__)
def _setitem(self: Any, key: Any, value: Any) -> None:
    if has_node((self, value)):
        store(
            self.value if holds_node(self) else self.view(np.ndarray),
            key,
            _in_unit(value, self.unit),
        )
    else:
        self[key] = value


def _wrap_operator(original: Callable[..., Any], ufunc: Any) -> None:
    @replaces(original)
    def operate(self: Any, other: Any) -> Any:
        other = unless_constant(other)
        return apply(ufunc, (self, other), {}) if has_node(other) else original(self, other)


_wrap_operator(UnitBase.__mul__, np.multiply)
_wrap_operator(UnitBase.__truediv__, np.divide)
