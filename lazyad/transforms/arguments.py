"""A jitted call's arguments, taken apart.

Arrays of numbers, NumPy scalars and floats are traced: a plan takes any value of their form. All
else is static: a plan holds for that one value. Among the static ones, tables and arrays that a
graph cannot hold are data, which counts by its contents and not by its identity.
"""

import reprlib
from collections.abc import Callable, Container, Iterator
from types import MethodType
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.frontend.contents import is_table, unchanged_test
from lazyad.graph.arrays import type_name
from lazyad.graph.devices import device_of
from lazyad.graph.trees import flatten, unflatten
from lazyad.ops.labelled import labelled_rules
from lazyad.replay.driver import readable

IMMUTABLE = (int, float, complex, str, bytes, np.dtype, type, slice, range)


def is_data_array(item: Any) -> bool:
    """Tell whether this is a masked array, or holds records, dates or strings."""
    if not isinstance(item, ndarray | np.void) or (item.dtype.hasobject and item.dtype.kind != "T"):
        return False
    is_numpys = type(item).__module__.partition(".")[0] == "numpy"
    return is_numpys and (item.dtype.kind not in "fiubc" or hasattr(type(item), "fill_value"))


def _is_data(item: Any) -> bool:
    return is_data_array(item) or is_table(item)


def _parts(item: Any) -> list[Any]:
    """Return the tables or the plain arrays whose bytes make up a piece of data."""
    if is_table(item):
        return [item]
    if hasattr(type(item), "fill_value"):
        return [np.asarray(part) for part in (item.data, item.mask, item.fill_value)]
    if item.dtype.kind == "T":  # its bytes only point at the text
        return [np.array([repr(item.dtype), repr(item.shape), repr(item.tolist())])]
    return [np.asarray(item)]


def _contents_test(item: Any) -> Callable[[Any], bool]:
    kind = type(item)
    tests = [unchanged_test(part) for part in _parts(item)]
    return lambda now: (
        type(now) is kind and all(test and test(part) for test, part in zip(tests, _parts(now)))
    )


def is_array(item: Any) -> bool:
    """Tell whether this is a mutable array, on any device."""
    return isinstance(item, ndarray) or device_of(item) is not None


def _is_traced(item: Any) -> bool:
    is_number = type(item) is float or (isinstance(item, generic) and item.dtype.kind in "fiubc")
    is_bare = labelled_rules[type(item)] is None  # a quantity has a unit, so it is static
    return is_number or (is_bare and is_array(item) and not is_data_array(item))


def _traced_key(item: Any) -> Any:
    if type(item) is ndarray or (device := device_of(item)):
        return item.shape, item.strides, item.dtype.type, type(item) is ndarray or device
    return type(item)


def _static_key(item: Any) -> Any:
    if _is_data(item):
        return type(item), item.shape
    if isinstance(item, (*IMMUTABLE, generic)):
        return type(item), repr(item)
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
        self.call = args, kwargs
        #: The leaves of `(args, kwargs)`, as the caller gave them.
        self.given, self.outline = flatten(self.call)
        self.is_traced = [
            key not in static and _is_traced(item)
            for key, value in (*enumerate(args), *kwargs.items())
            for item in flatten(value)[0]
        ]
        #: The positions of the traced leaves, and of those among them that are arrays.
        self.traced = [k for k, is_traced in enumerate(self.is_traced) if is_traced]
        self.arrays = [k for k in self.traced if is_array(self.given[k])]
        #: The leaves, with a copy of each array that compiled code could not read.
        self.leaves = [readable(x) if t else x for x, t in zip(self.given, self.is_traced)]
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
        return [x for x, t in zip(self.leaves, self.is_traced) if not t and not _is_data(x)]

    def data_arrays(self) -> list[int]:
        return [k for k, x in enumerate(self.given) if isinstance(x, ndarray) and is_data_array(x)]

    def data_tests(self) -> dict[int, Callable[[Any], bool]]:
        """Snapshot the data. By position, return a test of whether a leaf equals its snapshot."""
        return {k: _contents_test(x) for k, x in enumerate(self.given) if _is_data(x)}
