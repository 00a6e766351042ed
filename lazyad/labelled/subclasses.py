"""Subclasses of ndarray that are written in Python, such as a library's signal or quaternion.

A node cannot be an instance of one, so a stand-in holds the node, and has the subclass's methods
and attributes. What those leave to ndarray is computed on the node. A plain call on data like the
node's says which class and attributes the result has, and its values have to agree, or else the
subclass has arithmetic of its own and is refused.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, partial
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.errors import UnsupportedError, located
from lazyad.frontend import promotion, store
from lazyad.graph.handles import ArrayNode
from lazyad.labelled.boundary import Rebuild, agree, has_node, leaves_of, mapped, peeked, with_nodes
from lazyad.ops.labelled import is_simple_subclass

_NOT_INHERITED = {"__dict__", "__weakref__", "__module__", "__new__", "__init__", "__slots__"}
_LOOKS = frozenset({"shape", "ndim", "size", "dtype", "itemsize", "nbytes", "strides", "flags"})
_PLAIN = frozenset({"flat", "item", "tolist", "fill", "sort", "put", "partition", "tobytes"})


def _refusal(what: str) -> UnsupportedError:
    cause = f"{what} has arithmetic of its own, which a graph would lose"
    return UnsupportedError(located(cause, "Convert it to a plain array with np.asarray."))


class StandIn(np.lib.mixins.NDArrayOperatorsMixin):
    """ndarray's part of a subclass's instance. Its `__dict__` is the instance's."""

    __slots__ = ("__dict__", "_lazyad_node")
    _lazyad_node: Any
    base = None

    def _lazyad_array(self) -> Any:
        return self._lazyad_node

    def _lazyad_inherited(self, name: str) -> Any:
        """Return what `super()` finds on ndarray."""
        member = getattr(StandIn, name, None)
        return member.__get__(self) if callable(member) else StandIn.__getattr__(self, name)

    def __array_finalize__(self, source: Any) -> None:
        pass

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self._lazyad_node.__array__(dtype, copy)

    def __getattr__(self, name: str) -> Any:
        if name in _LOOKS or name in _PLAIN:
            return getattr(self._lazyad_node, name)
        if name.startswith("_") or not hasattr(ndarray, name):
            raise AttributeError(f"{type(self).__name__!r} object has no attribute {name!r}")
        if name == "view":
            return lambda kind=None: view(self, kind or self.__class__)
        if callable(getattr(ndarray, name)):
            return lambda *args, **kwargs: _call(partial(_method, name), (self, *args), kwargs)
        return _call(partial(_attribute, name), (self,), {})

    def __getitem__(self, index: Any) -> Any:
        return _call(partial(_method, "__getitem__"), (self, index), {})

    def __setitem__(self, index: Any, value: Any) -> None:
        self._lazyad_node[mapped(_array_of, index)] = mapped(_array_of, value)

    def __len__(self) -> int:
        return len(self._lazyad_node)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __bool__(self) -> bool:
        return bool(self._lazyad_node)

    def __float__(self) -> Any:
        return self._lazyad_node.item()

    def __repr__(self) -> str:
        return f"{type(self).__name__}({self._lazyad_node})"

    def __array_ufunc__(self, ufunc: Any, method: str, /, *inputs: Any, **kwargs: Any) -> Any:
        return apply(ufunc if method == "__call__" else getattr(ufunc, method), inputs, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        return apply(function, args, kwargs)


def _method(name: str, array: Any, *args: Any, **kwargs: Any) -> Any:
    owner = type(array) if isinstance(array, ArrayNode) else ndarray
    return getattr(owner, name)(array, *args, **kwargs)


def _attribute(name: str, array: Any) -> Any:
    return (
        getattr(array, name) if isinstance(array, ArrayNode) else vars(ndarray)[name].__get__(array)
    )


@cache
def _stand_in_class(kind: type) -> type:
    members: dict[str, Any] = {}
    for base in reversed([base for base in kind.__mro__ if base not in ndarray.__mro__]):
        members |= {k: v for k, v in vars(base).items() if k not in _NOT_INHERITED}
    return type(kind.__name__, (StandIn,), {**members, "__class__": kind, "__module__": __name__})


def _like(template: Any, array: Any) -> Any:
    """Return an instance with the class and the attributes of `template`, and other data."""
    return _instance(template.__class__, array, _attributes(template))


def _instance(kind: Any, array: Any, attributes: dict[str, Any]) -> Any:
    if isinstance(array, ArrayNode):
        made: Any = object.__new__(_stand_in_class(kind))
        StandIn._lazyad_node.__set__(made, array)
    else:
        made = ndarray.view(np.asarray(array), kind)
    _attributes(made).update(attributes)
    return made


def _tried(function: Callable[..., Any], args: Any, kwargs: Any, data_of: Any = peeked) -> Any:
    """Make a call on plain data. Nodes among the operands' attributes stay nodes."""

    def trial(value: Any) -> Any:
        if holds_node(value):
            return _like(value, data_of(value._lazyad_node))
        return with_nodes(data_of, value)

    args, kwargs = mapped(trial, (args, kwargs))
    with np.errstate(all="ignore"):
        return function(*args, **kwargs)


def _template(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    """Return the plain result, unless an attribute of it comes from the data, with no gradient."""
    made = _tried(function, args, kwargs)
    passed_on = {id(x) for given in leaves_of((args, kwargs)) for x in _attributes(given).values()}
    new = [name for name, x in _attributes(made).items() if id(x) not in passed_on]
    if any(map(_is_inexact, leaves_of([_attributes(made)[name] for name in new]))):
        other = _tried(function, args, kwargs, lambda node: peeked(node) * 2 + 1)
        if any(repr(_attributes(made)[name]) != repr(_attributes(other).get(name)) for name in new):
            raise _refusal(type(made).__name__)
    return made


def _is_inexact(value: Any) -> bool:
    is_array = isinstance(value, ndarray | np.generic)
    return value.dtype.kind in "fc" if is_array else isinstance(value, float | complex)


def _attributes(obj: Any) -> dict[str, Any]:
    return getattr(obj, "__dict__", {}) if isinstance(obj, ndarray) else {}


def view(array: Any, kind: Any) -> Any:
    """Do `array.view(kind)` for a node or a stand-in."""
    if kind is ndarray:
        return _array_of(array)[...]
    if not (isinstance(kind, type) and is_simple_subclass(kind)):
        raise _refusal(getattr(kind, "__name__", str(kind)))
    template = _template(lambda data: ndarray.view(np.asanyarray(data), kind), (array,), {})
    return _like(template, _array_of(array)[...].reshape(template.shape))


CONTAINERS = (StandIn,)


def holds_node(obj: Any) -> bool:
    return issubclass(type(obj), StandIn)


def unwrapped(obj: Any) -> Any:
    return obj._lazyad_node if holds_node(obj) else obj


def live(obj: Any) -> Any:
    if holds_node(obj) or not promotion.is_promoted(obj):
        return obj
    made = _like(obj, promotion.live(ndarray.view(obj, ndarray)))
    object.__setattr__(made, "__dict__", getattr(obj, "__dict__", {}))
    return made


def relabelled(obj: Any, array: Any) -> Any:
    return _like(obj, array)


def parts(obj: Any) -> tuple[list[Any], Rebuild]:
    kind, attributes = obj.__class__, _attributes(obj)
    names = [name for name, value in attributes.items() if has_node(value)]
    rest = {name: value for name, value in attributes.items() if name not in names}

    def rebuild(arrays: Sequence[Any]) -> Any:
        return _instance(kind, arrays[0], rest | dict(zip(names, arrays[1:])))

    return [obj._lazyad_node, *(attributes[name] for name in names)], rebuild


def _array_of(obj: Any) -> Any:
    if holds_node(obj):
        return obj._lazyad_node
    return ndarray.view(obj, ndarray) if is_simple_subclass(type(obj)) else obj


def apply(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if (out := kwargs.get("out")) is None:
        return _call(function, args, kwargs)
    target = out[0] if type(out) is tuple else out
    if "where" in kwargs or getattr(function, "nout", 1) > 1:
        raise _refusal(type(target).__name__)
    result = _call(function, args, {key: x for key, x in kwargs.items() if key != "out"})
    store(_array_of(target), ..., _array_of(result))
    return promotion.live(target)


def _call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    def on_arrays(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(_array_of, (args, kwargs))
        return function(*args, **kwargs)

    args, kwargs = tuple(args), dict(kwargs)
    expected, found = _template(function, args, kwargs), _tried(on_arrays, args, kwargs)
    return _finished(on_arrays(*args, **kwargs), expected, found)


def _finished(result: Any, expected: Any, found: Any) -> Any:
    if isinstance(expected, list | tuple):
        items = map(_finished, result, expected, found)
        return getattr(type(expected), "_make", type(expected))(items)
    if not isinstance(expected, ndarray | np.generic):
        return result
    if not agree(np.ravel(found), np.ravel(np.asarray(expected))):
        raise _refusal(type(expected).__name__)
    if np.shape(result) != expected.shape:
        result = np.reshape(result, expected.shape)
    return _like(expected, result[...]) if is_simple_subclass(type(expected)) else result
