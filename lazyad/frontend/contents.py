"""Telling whether an object can change, and whether an array still holds what it held."""

import array as standard_array
import ctypes
import datetime
import decimal
import enum
import logging
import operator
import re
import sys
import threading
import types
from collections import deque
from collections.abc import Callable, Iterator
from functools import lru_cache, partial
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.compiler.plans import compile_plan
from lazyad.graph.arrays import as_numeric, same_bits
from lazyad.graph.devices import device_of
from lazyad.graph.handles import wrap
from lazyad.graph.ledger import Source
from lazyad.graph.nodes import ancestors, leaf
from lazyad.graph.record import read
from lazyad.graph.state import Scope, modes
from lazyad.ops.labelled import labelled_rules

_WORTH_COMPILING = 1 << 17


_INERT = (
    *(int, float, complex, str, bytes, type(None), range, slice, type(...), enum.Enum, re.Pattern),
    *(np.number, np.bool_, np.datetime64, np.dtype, np.ufunc, types.CodeType, logging.Logger),
    *(datetime.date, datetime.time, datetime.timedelta, datetime.tzinfo, decimal.Decimal),
    *(type(threading.Lock()), type(threading.RLock()), operator.attrgetter, operator.itemgetter),
)
_INERT += (types.UnionType, types.GenericAlias)  # type: ignore[assignment]
_TRANSPARENT = (
    dict,
    list,
    tuple,
    set,
    frozenset,
    deque,
    partial,
    types.SimpleNamespace,
    BaseException,
)
# What these libraries compile is not changed once it is built, but for random generators.
_CONSTANT_ONCE_BUILT = frozenset({"builtins", "numpy", "scipy", "uarray", "pandas", "numba"})
_BUFFERS = (ndarray, np.void, bytearray, memoryview, standard_array.array)
_BUFFERS += (ctypes._SimpleCData, ctypes.Array, ctypes.Structure)  # type: ignore[assignment]
_WORD = ctypes.sizeof(ctypes.c_void_p)


def is_inert(thing: Any) -> bool:
    """Tell whether nothing about a value can change what is computed from it."""
    return issubclass(type(thing), _INERT) or thing is sys.stdout or thing is sys.stderr


@lru_cache(maxsize=1024)
def _hides_state(kind: type) -> bool:
    name, is_larger = kind.__name__, kind.__basicsize__ > _python_size(kind)
    if issubclass(kind, _TRANSPARENT + _BUFFERS) or name.startswith(("dict_", "odict_")):
        return "iterator" in name
    is_function = name.startswith(("_lru_cache", "cython_f", "fused_cython"))
    is_constant = is_function or kind.__module__.partition(".")[0] in _CONSTANT_ONCE_BUILT
    return is_larger and (issubclass(kind, Iterator) or not is_constant)


def _python_size(kind: type) -> int:
    """Return how large an instance is if it has nothing but a dict and slots."""
    members = [m for k in kind.__mro__ if "__slots__" in vars(k) for m in vars(k).values()]
    slots = sum(type(member) is types.MemberDescriptorType for member in members)
    return object.__basicsize__ + _WORD * (
        slots + (kind.__dictoffset__ > 0) + (kind.__weakrefoffset__ > 0)
    )


def has_hidden_state(thing: Any) -> bool:
    """Tell whether an object keeps state in compiled code, where it cannot be compared."""
    kind: Any = type(thing)
    return _hides_state(kind)


def is_table(thing: Any) -> bool:
    """Tell whether this is a pandas object, without importing pandas."""
    return type(thing).__module__.startswith("pandas") and hasattr(thing, "equals")


def _names_of(table: Any) -> Any:
    """Return what `equals` leaves out."""
    if not hasattr(type(table), "axes"):
        return list(getattr(table, "names", ()))
    name = table.name if table.ndim == 1 else None
    return name, [list(axis.names) for axis in table.axes], repr(table.attrs)


def unchanged_test(thing: Any, *, may_compile: bool = True) -> Callable[[Any], bool] | None:
    """Snapshot an array or a table, and return a test of whether one equals that snapshot."""
    settings_of = getattr(labelled_rules[type(thing)], "settings_of", None)
    if settings_of is not None and (settings := settings_of(thing)) is not None:
        return lambda now: bool(settings_of(now) == settings)
    if is_table(thing):
        table, names = thing.copy(), _names_of(thing)
        return lambda now: (
            type(now) is type(table) and table.equals(now) and _names_of(now) == names
        )
    if hasattr(type(thing), "__dlpack_device__") and device_of(thing):
        before = as_numeric(thing, copy=True)
        return lambda now: same_bits(as_numeric(now, copy=False), before)
    if issubclass(type(thing), ndarray) and hasattr(thing, "mask"):
        parts = operator.attrgetter("data", "mask", "fill_value")
        held = [np.array(part) for part in parts(thing)]
        return lambda now: all(map(same_bits, parts(now), held))
    if not issubclass(type(thing), _BUFFERS):  # a stand-in may only claim to be one
        return None
    if not isinstance(thing, ndarray):
        raw = thing.tobytes() if isinstance(thing, np.void) else bytes(thing)
        return lambda now: raw == (now.tobytes() if isinstance(now, np.void) else bytes(now))
    if (
        may_compile
        and thing.nbytes >= _WORTH_COMPILING
        and thing.dtype.kind in "fiubc"
        and thing.flags.forc
    ):
        return _native_test(thing)
    snapshot = np.array(thing)
    if thing.dtype.kind == "T":  # its text lies elsewhere
        return lambda now: np.array_equal(now, snapshot)
    shape, dtype, raw = snapshot.shape, snapshot.dtype, snapshot.tobytes()
    # The snapshot keeps the items of an object array alive, so that their addresses stay theirs.
    return lambda now, _=snapshot: (
        now.shape == shape and now.dtype == dtype and ndarray.tobytes(now) == raw
    )  # type: ignore[misc]


def _native_test(array: Any) -> Callable[[Any], bool]:
    """Compare on all cores, with a plan that is nothing but a guard on the array's bits."""
    outline = array.shape, array.strides, array.dtype
    word = next(f"u{n}" for n in (8, 4, 2, 1) if not (array.nbytes % n or array.ctypes.data % n))

    def words_of(now: Any) -> Any:
        return np.asarray(now).ravel("K").view(word)

    # The snapshot is an input of the plan: as a constant, it would be kept twice.
    snapshot, scope = words_of(array).copy(), Scope(is_staging=True)
    nodes = [leaf(words, Source(may_share=True)) for words in (words_of(array), snapshot)]
    with modes(scope=scope, lazy=False):
        read(np.any(wrap(nodes[0]) != wrap(nodes[1])))
    plan = compile_plan(nodes, [], ancestors(scope.guards))
    return lambda now: (
        (now.shape, now.strides, now.dtype) == outline and plan(words_of(now), snapshot) is not None
    )
