"""Nodes as the magnitudes of pint's quantities, which wrap any duck array."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from pint.facets.numpy.quantity import NumpyQuantity
from pint.facets.plain import GenericPlainRegistry, PlainQuantity, PlainUnit
from pint.util import UnitsContainer

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import promotion, routed
from lazyad.graph.handles import ArrayNode, PythonNumber
from lazyad.labelled.boundary import Rebuild, fixed_exponent, has_node, leaves_of, ufunc_and_method
from lazyad.ops.joining import as_array
from lazyad.ops.joining import holds_node as is_made_of_nodes

CONTAINERS = (PlainQuantity,)
#: A Python number on the left leaves these to the quantity's method, and an array to its hook.
_REFLECTED = {np.add: "__radd__", np.subtract: "__rsub__", np.multiply: "__rmul__"}
_REFLECTED |= {np.divide: "__rtruediv__", np.power: "__rpow__", np.remainder: "__rmod__"}
_REFLECTED |= {np.floor_divide: "__rfloordiv__", np.equal: "__eq__", np.not_equal: "__ne__"}


def holds_node(obj: Any) -> bool:
    return isinstance(obj, PlainQuantity) and isinstance(obj.magnitude, ArrayNode)


def unwrapped(obj: Any) -> Any:
    return obj.magnitude if holds_node(obj) else obj


def live(obj: Any) -> Any:
    if isinstance(obj, PlainQuantity):
        obj._magnitude = promotion.live(obj._magnitude)
    return obj


def settings_of(obj: Any) -> Any:
    """Return all that can change what a registry or a unit means. The rest of it is caches."""
    if isinstance(obj, PlainUnit):
        return settings_of(obj._REGISTRY)
    if not isinstance(obj, GenericPlainRegistry):
        return () if isinstance(obj, UnitsContainer) else None
    options = [value for value in vars(obj).values() if isinstance(value, bool | str)]
    contexts = getattr(getattr(obj, "_active_ctx", None), "contexts", ())
    return options, [(context.name, dict(context.defaults)) for context in contexts]


def parts(obj: Any) -> tuple[list[Any], Rebuild]:
    kind, units = type(obj), obj.units
    return [obj.magnitude], lambda arrays: kind(arrays[0], units)


def apply(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    ufunc, method = ufunc_and_method(function)
    args = [x._REGISTRY.Quantity(1, x) if isinstance(x, PlainUnit) else x for x in args]
    owner = next(x for x in leaves_of((args, dict(kwargs))) if isinstance(x, PlainQuantity))
    if ufunc is None:
        result = owner.__array_function__(function, (type(owner),), args, kwargs)
    elif function is np.power and args[0] is owner and not kwargs:
        result = _power(*args)
    elif function in _REFLECTED and isinstance(args[0], PythonNumber) and not kwargs:
        result = getattr(owner, _REFLECTED[function])(args[0])
    else:
        result = owner.__array_ufunc__(ufunc, method, *args, **kwargs)
    if result is NotImplemented:
        raise TypeError(f"no implementation found for {function.__name__} on pint's quantities")
    return result


@replaces(PlainQuantity.__new__)
def _new(kind: Any, value: Any, units: Any = None) -> Any:
    is_list = type(value) in (list, tuple) and is_made_of_nodes(value)
    return kind(as_array(value) if is_list else value, units)


@replaces(PlainQuantity.__float__)
def _float(self: Any) -> Any:
    return routed(float)(self.m_as("")) if holds_node(self) else float(self)


@replaces(PlainQuantity.__pow__)
def _power(self: Any, exponent: Any) -> Any:
    if not has_node(exponent):
        return self**exponent
    exponent = exponent.m_as("") if isinstance(exponent, PlainQuantity) else exponent
    if not self._units or (np.size(exponent) > 1 and self.dimensionless):
        return type(self)(self.m_as("") ** exponent)
    return self ** fixed_exponent(exponent)


def _make_receptive(quantity: Any, value: Any) -> None:
    if has_node(value) and promotion.can_promote(quantity._magnitude):
        quantity._magnitude = promotion.promote(quantity._magnitude)


@replaces(NumpyQuantity.__setitem__)
def _setitem(self: Any, key: Any, value: Any) -> None:
    if not has_node(value):
        self[key] = value
        return
    _make_receptive(self, value)
    self._magnitude[key] = type(self)(value).m_as(self.units)


def _wrap_in_place(original: Any) -> None:
    @replaces(original)
    def update(self: Any, other: Any) -> Any:
        _make_receptive(self, other)
        return original(self, other)


for _name in "add", "sub", "mul", "truediv":
    _wrap_in_place(getattr(PlainQuantity, f"__i{_name}__"))
