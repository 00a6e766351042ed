"""ndarray's attributes and methods."""

import importlib
from collections.abc import Callable, Iterator
from functools import wraps
from math import prod
from typing import Any

import numpy as np

from lazyad.dispatch.protocols import call_function
from lazyad.graph.devices import device_named
from lazyad.graph.handles import ArrayNode, extends, is_scalar
from lazyad.graph.ledger import placeholder_sources
from lazyad.graph.transfers import moved
from lazyad.graph.variables import LeafNode
from lazyad.ops import views
from lazyad.ops.aliasing import View, base_of, layout_of
from lazyad.ops.arithmetic import astype
from lazyad.ops.declare import unsupported
from lazyad.ops.deferring import deferred
from lazyad.ops.gradient_free import carries_gradient, through_numpy
from lazyad.ops.joining import as_array
from lazyad.ops.labelled import is_simple_subclass, subclass_rules

# In a scope, looking a name up in np costs a call.
_reshape, _transpose = np.reshape, np.transpose
_SAME_AS_FUNCTION = (
    "all any argmax argmin argpartition argsort choose cumprod cumsum diagonal dot max mean min "
    "nonzero prod put ravel repeat round searchsorted squeeze std sum swapaxes take trace var"
)


class FlatIterator:
    """What `.flat` gives: the elements in C order, to read or to write."""

    def __init__(self, array: Any) -> None:
        self.base = array

    def __len__(self) -> int:
        return int(self.base.size)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __getitem__(self, index: Any) -> Any:
        if isinstance(index, int | np.integer):
            return self.base[np.unravel_index(range(len(self))[index], self.base.shape)]
        return self.base.flatten()[index]

    def __setitem__(self, index: Any, value: Any) -> None:
        if isinstance(index, int | np.integer):
            self.base[np.unravel_index(range(len(self))[index], self.base.shape)] = value
        else:
            np.put(self.base, np.arange(len(self))[index], value)


def _set_real(z: Any, value: Any) -> None:
    z[...] = as_array(value) + z.imag * 1j if z.dtype.kind == "c" else value


def _set_imag(z: Any, value: Any) -> None:
    if z.dtype.kind != "c":
        raise TypeError("array does not have imaginary part to set")
    z[...] = z.real + as_array(value) * 1j


@extends(ArrayNode)
class _Methods:
    ndim = property(lambda self: len(self.shape))
    size = property(lambda self: np.size(self) if None in (shape := self.shape) else prod(shape))
    itemsize = property(lambda self: self.dtype.itemsize)
    nbytes = property(lambda self: self.size * self.itemsize)
    strides = property(lambda self: layout_of(self).strides)
    flags = property(lambda self: layout_of(self).view().flags)
    T = property(lambda self: call_function(_transpose, (self,), {}))
    mT = property(views.matrix_transpose)
    real = property(np.real, _set_real)
    imag = property(np.imag, _set_imag)
    base = property(lambda self: None)
    flat = property(FlatIterator, lambda self, value: np.put(self, np.arange(self.size), value))

    def reshape(self, *shape: Any, **options: Any) -> Any:
        return call_function(_reshape, (self, shape[0] if len(shape) == 1 else shape), options)

    def transpose(self, *axes: Any) -> Any:
        return call_function(_transpose, (self, axes[0] if len(axes) == 1 else axes or None), {})

    def flatten(self, order: str = "C") -> Any:
        return np.copy(call_function(np.ravel, (self, order), {}))

    def copy(self: Any, order: str = "C") -> Any:
        return self if type(self) is not View and is_scalar(self.node) else views.copy(self, order)

    def astype(
        self: Any, dtype: Any, order: str = "K", casting: Any = "unsafe", *, copy: bool = True
    ) -> Any:
        if casting != "unsafe" and not np.can_cast(self.dtype, dtype, casting):
            raise TypeError(f"Cannot cast from {self.dtype} to {np.dtype(dtype)} as {casting!r}")
        result = astype(self, dtype, copy=copy)
        return result if order == "K" else views.copy(result, order)

    def view(self: Any, *args: Any, **kwargs: Any) -> Any:
        kind = args[0] if len(args) == 1 and not kwargs else None if args else kwargs.get("type")
        if kind is np.ndarray or (isinstance(kind, type) and is_simple_subclass(kind)):
            return self[...] if kind is np.ndarray else subclass_rules().view(self, kind)
        if args or kwargs:
            return _without_gradient("view")(self, *args, **kwargs)
        return self[...]

    def conjugate(self: Any) -> Any:
        return np.conjugate(self) if self.dtype.kind == "c" else self

    conj = conjugate

    def clip(self, min: Any = None, max: Any = None, **options: Any) -> Any:
        return call_function(np.clip, (self, min, max), options)

    def compress(self, condition: Any, *args: Any, **kwargs: Any) -> Any:
        return call_function(np.compress, (condition, self, *args), kwargs)

    def fill(self: Any, value: Any) -> None:
        self[...] = np.reshape(value, ())

    def sort(self: Any, axis: int = -1, *args: Any, **kwargs: Any) -> None:
        self[...] = np.sort(self, int(axis), *args, **kwargs)

    def partition(self: Any, kth: Any, axis: int = -1) -> None:
        self[...] = np.partition(self, kth, int(axis))

    def resize(self: Any, *shape: Any, refcheck: bool = True) -> None:
        if base_of(self) is not self or isinstance(self, LeafNode) or not self.flags.c_contiguous:
            raise ValueError("cannot resize this array: it does not own its data in C order")
        if refcheck:
            raise unsupported("ndarray.resize with refcheck=True", "Use reshape, or np.pad.")
        shape = views.as_shape(shape[0] if len(shape) == 1 else shape)
        kept = self.ravel()[: prod(shape)]
        resized: Any = np.pad(kept, (0, prod(shape) - kept.size)).reshape(shape).copy()
        self.node, self.layout = resized.node, None

    def __array_wrap__(self, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
        return array[()] if return_scalar else array

    def __array_namespace__(self, *, api_version: Any = None) -> Any:
        np.empty(0).__array_namespace__(api_version=api_version)  # NumPy checks the version
        return importlib.import_module("lazyad.numpy")

    def to_device(self, device: Any, /, *, stream: None = None) -> Any:
        """Return this node on "cpu", "cuda" or "cuda:<number>". Gradients flow back through it."""
        if stream is not None:
            raise unsupported("to_device with a stream", "Make that stream CuPy's current one.")
        return moved(self, device_named(device))

    def __copy__(self: Any) -> Any:
        return self.copy("K")

    def __deepcopy__(self: Any, memo: Any) -> Any:
        return self.copy("K")


def _as_method(function: Any) -> Callable[..., Any]:
    def method(*args: Any, **kwargs: Any) -> Any:
        return call_function(function, args, kwargs)

    method.__name__, method.__doc__ = function.__name__, f"See np.{function.__name__}."
    return method


def _whole_if_open(member: Any) -> Any:
    """Put off a method that would take a node apart by its shape."""
    if isinstance(member, property):
        return member.getter(_whole_if_open(member.fget))

    @wraps(member)
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if placeholder_sources.bits and self.node.open:
            return deferred(member, (self, *args), kwargs)
        return member(self, *args, **kwargs)

    return method


def _without_gradient(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if carries_gradient(self):
            raise unsupported(f"this call of ndarray.{name}", "Call it on .value.")
        return through_numpy(getattr(np.ndarray, name), (self, *args), kwargs)

    return method


for _name in "mT", "copy", "astype", "flatten":
    setattr(ArrayNode, _name, _whole_if_open(getattr(ArrayNode, _name)))
for _name in _SAME_AS_FUNCTION.split():
    setattr(ArrayNode, _name, _as_method(getattr(np, _name)))
for _name in "byteswap", "dump", "dumps", "getfield", "tobytes", "tofile":
    setattr(ArrayNode, _name, _without_gradient(_name))
