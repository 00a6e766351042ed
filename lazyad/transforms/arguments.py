"""A jitted call's arguments, taken apart. Arrays and floats are traced, and all else is static."""

import reprlib
from collections.abc import Container, Iterator
from types import MethodType
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.graph.arrays import as_numeric, type_name
from lazyad.graph.devices import device_of
from lazyad.graph.trees import flatten, unflatten
from lazyad.transforms.contents import is_table

IMMUTABLE = (int, float, complex, str, bytes, np.dtype, type, slice, range)


def _is_traced(item: Any) -> bool:
    is_number = type(item) is float or (isinstance(item, generic) and item.dtype.kind in "fiubc")
    return is_number or isinstance(item, ndarray) or device_of(item) is not None


def _as_native(item: Any) -> Any:
    if not isinstance(item, ndarray):
        return item
    array = as_numeric(item, copy=False)
    is_readable = array.flags.aligned and not any(step % array.itemsize for step in array.strides)
    return array if is_readable else array.copy("K")


def _traced_key(item: Any) -> Any:
    if type(item) is ndarray or (device := device_of(item)):
        return item.shape, item.strides, item.dtype.type, type(item) is ndarray or device
    return type(item)


def _static_key(item: Any) -> Any:
    if isinstance(item, (*IMMUTABLE, generic)):
        return type(item), repr(item)
    if is_table(item):
        return type(item), item.shape
    return (id(item.__self__), item.__func__) if type(item) is MethodType else id(item)


def _kind(item: Any, is_traced: bool) -> str:
    if not is_traced:
        return reprlib.repr(item) if isinstance(item, IMMUTABLE) else f"a {type(item).__name__}"
    if np.isscalar(item):
        return type(item).__name__
    layout = "" if item.flags.c_contiguous else f" with strides {item.strides}"
    return type_name(item.shape, item.dtype) + layout + (" on a GPU" if device_of(item) else "")


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], static: Container[Any]):
        #: The leaves of `(args, kwargs)`, as the caller gave them.
        self.given, self.outline = flatten((args, kwargs))
        self.is_traced = [
            key not in static and _is_traced(item)
            for key, value in (*enumerate(args), *kwargs.items())
            for item in flatten(value)[0]
        ]
        self.traced = [k for k, is_traced in enumerate(self.is_traced) if is_traced]
        #: The same, with a copy of each array that compiled code could not read.
        self.leaves = [_as_native(x) if t else x for x, t in zip(self.given, self.is_traced)]
        keys = [(_traced_key if t else _static_key)(x) for x, t in zip(self.leaves, self.is_traced)]
        #: Calls with different keys cannot share a plan.
        self.key = self.outline, tuple(keys)

    def kinds(self) -> list[tuple[str, str]]:
        """Name each leaf, and tell what a plan assumes of it."""
        return [
            (name, _kind(x, t)) for name, x, t in zip(self._names(), self.leaves, self.is_traced)
        ]

    def _names(self) -> Iterator[str]:
        args, kwargs = unflatten(self.outline, self.given)
        for key, value in *enumerate(args), *kwargs.items():
            leaves, outline = flatten(value)
            yield from (
                f"item {k} of " * bool(outline) + f"argument {key}" for k in range(len(leaves))
            )

    def static_objects(self) -> list[Any]:
        return [x for x, t in zip(self.leaves, self.is_traced) if not t and not is_table(x)]
