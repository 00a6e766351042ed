"""Nodes in xarray's objects, which wrap any duck array and so need little help."""

import inspect
from collections.abc import Mapping, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np
import xarray as xr

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import promotion, routed
from lazyad.frontend.foreign import call_as_it_is
from lazyad.graph.handles import ArrayNode
from lazyad.labelled.boundary import (
    IN_PLACE,
    METHODS,
    Function,
    Rebuild,
    called_back,
    has_node,
    is_callback,
    mapped,
    needed_plain_array,
    on_arrays,
    public_functions,
    refusal,
    ufunc_and_method,
    unless_constant,
    unless_stacked,
)
from lazyad.ops.joining import as_array
from lazyad.ops.joining import holds_node as is_made_of_nodes
from lazyad.ops.labelled import labelled_rules

_ARRAYS = xr.DataArray, xr.Variable
CONTAINERS = *_ARRAYS, xr.Dataset
_REMEDY = (
    "Write that step with NumPy's functions on .data, which is the node, and put the labels back\n"
    "with .copy(data=result) or xr.apply_ufunc. A coordinate that is an index cannot hold a node."
)


def _variables(obj: Any) -> dict[Any, Any]:
    """Return the variables of an object, by name. That of a DataArray's own data is None."""
    if isinstance(obj, xr.DataArray):
        return {None: obj.variable, **obj._coords}
    if isinstance(obj, xr.Dataset):
        return dict(obj.variables)
    return {None: obj} if isinstance(obj, xr.Variable) else {}


def holds_node(obj: Any) -> bool:
    return any(has_node(variable._data) for variable in _variables(obj).values())


def live(obj: Any) -> Any:
    for variable in _variables(obj).values():
        if promotion.is_promoted(variable._data):
            variable.data = promotion.live(variable._data)
    return obj


def parts(obj: Any) -> tuple[list[Any], Rebuild]:
    variables = _variables(obj)
    names = [name for name, variable in variables.items() if has_node(variable._data)]
    arrays = [variables[name].data for name in names]
    labels = _with_data(obj, names, [np.broadcast_to(0, array.shape) for array in arrays])
    return arrays, unless_stacked(arrays, partial(_with_data, labels, names))


def _with_data(obj: Any, names: Sequence[Any], arrays: Sequence[Any]) -> Any:
    copy = obj.copy(deep=False)
    for name, variable in _variables(copy).items():
        if name in names:
            variable.data = arrays[names.index(name)]
        elif type(variable._data) is np.ndarray:
            variable.data = variable._data.copy()
    return copy


def relabelled(obj: Any, array: Any) -> Any:
    return _with_data(obj, [None], [array])


def _array_of(obj: Any) -> Any:
    if not isinstance(obj, _ARRAYS):
        return obj
    return obj.data if holds_node(obj) else np.asarray(obj)


def unwrapped(obj: Any) -> Any:
    if not (isinstance(obj, _ARRAYS) and has_node(_variables(obj)[None]._data)):
        return obj
    rules = labelled_rules[type(obj.data)]  # the node may be inside a quantity
    return as_array(obj.data if rules is None else rules.unwrapped(obj.data))


def apply(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    ufunc, method = ufunc_and_method(function)
    if ufunc is not None:
        rules = labelled_rules[xr.DataArray]
        owner = next(x for x in args if labelled_rules[type(x)] is rules)
        return owner.__array_ufunc__(ufunc, method, *args, **kwargs)
    if function in METHODS and args and isinstance(args[0], CONTAINERS):
        return _call(inspect.unwrap(function), function.__name__, args, kwargs)
    return on_arrays(function, args, kwargs, _array_of, relabelled)


def _argument(value: Any) -> Any:
    if is_callback(value):
        return called_back(value, lambda given: given, partial(mapped, unless_constant))
    return unless_constant(value)


def _stacked(data: Any) -> Any:
    """Join lists of nodes, wherever xarray takes data: alone, after dimensions, or in a dict."""
    if type(data) is list and is_made_of_nodes(data):
        return as_array(data)
    if type(data) is dict:
        return {key: _stacked(item) for key, item in data.items()}
    return tuple(map(_stacked, data)) if type(data) is tuple else data


def _call(original: Function, name: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args, kwargs = mapped(_argument, (tuple(args), dict(kwargs)))
    if name in ("DataArray", "Dataset", "Variable", "assign", "copy", "__setitem__"):
        args, kwargs = _stacked((args, kwargs))
    if name in ("__setitem__", *IN_PLACE) and has_node(args[-1]):
        _make_receptive(*args[:2])
    try:
        return call_as_it_is(original, args, kwargs)
    except Exception as error:
        if needed_plain_array(error) and not any(map(is_callback, args)):
            raise refusal(f"xarray's {name}", _REMEDY) from error
        raise


def _make_receptive(target: Any, key: Any) -> None:
    """Give an object that is about to be written to data in which a node can be stored."""
    if isinstance(target, _INDEXERS):
        target = target.data_array if isinstance(target, _INDEXERS[0]) else target.dataset
    elif isinstance(key, str):
        return  # this sets a whole variable
    for name, variable in _variables(target).items():
        if name not in getattr(target, "coords", ()) and promotion.can_promote(variable._data):
            variable.data = promotion.promote(variable._data)


def _wrap(original: Function, name: str) -> None:
    @replaces(original)
    @wraps(original, assigned=("__name__", "__qualname__"), updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return _call(original, name, args, kwargs)


_sample = xr.DataArray([0.0], {"x": [0]}, name="a")
_INDEXERS = type(_sample.loc), type(_sample.to_dataset().loc)
_classes = [*CONTAINERS, *_INDEXERS]
for _obj in _sample, _sample.to_dataset():
    _helpers = _obj.groupby("x"), _obj.rolling(x=1), _obj.coarsen(x=1), _obj.weighted(_sample)
    _classes += map(type, _helpers)
_functions = public_functions(_classes, ("__getitem__", "__setitem__", *IN_PLACE))
_functions |= {f: name for name, f in vars(xr).items() if type(f) is FunctionType}
_functions |= {kind: kind.__name__ for kind in CONTAINERS}
for _function, _name in _functions.items():
    if _name not in ("eval", "query"):  # they read their caller's variables
        _wrap(_function, _name)


@replaces(
    xr.DataArray.values.fget, xr.Variable.values.fget, xr.DataArray.to_numpy, xr.Variable.to_numpy
)
def _values(self: Any) -> Any:
    return self.values if (found := unwrapped(self)) is self else found


@replaces(xr.DataArray.item, xr.Variable.item)
def _item(self: Any, *index: Any) -> Any:
    return _values(self).item(*index)


@replaces(xr.DataArray.__float__)
def _float(self: Any) -> Any:
    return routed(float)(_values(self))


def _wrap_export(original: Function) -> None:
    """Let xarray lay out the positions of the elements as a table, and gather by that."""

    @replaces(original)
    def export(self: Any, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self.data, ArrayNode) or not self.ndim:
            return _call(original, original.__name__, (self, *args), kwargs)
        table = original(self.copy(data=np.arange(self.size).reshape(self.shape)))
        tables: Any = labelled_rules[type(table)]
        return tables.relabelled(table, self.data.ravel()[table.to_numpy()])


_wrap_export(xr.DataArray.to_series)
_wrap_export(xr.DataArray.to_pandas)
