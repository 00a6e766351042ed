"""Telling whether an array still holds what it held."""

import array as standard_array
from collections.abc import Callable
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

_WORTH_COMPILING = 1 << 17


def is_table(thing: Any) -> bool:
    """Tell whether this is a pandas object, without importing pandas."""
    return type(thing).__module__.startswith("pandas") and hasattr(thing, "equals")


def unchanged_test(thing: Any) -> Callable[[Any], bool] | None:
    """Snapshot an array or a table, and return a test of whether one equals that snapshot."""
    if is_table(thing):
        table = thing.copy(deep=True)
        return lambda now: type(now) is type(table) and bool(table.equals(now))
    if device_of(thing):
        before = as_numeric(thing, copy=True)
        return lambda now: same_bits(as_numeric(now, copy=False), before)
    if isinstance(thing, ndarray) and hasattr(thing, "mask"):
        data, mask = np.array(thing.data), np.array(thing.mask)
        return lambda now: same_bits(now.data, data) and same_bits(now.mask, mask)
    if not isinstance(thing, ndarray | bytearray | memoryview | standard_array.array):
        return None
    if (
        isinstance(thing, ndarray)
        and thing.nbytes >= _WORTH_COMPILING
        and thing.dtype.kind in "fiubc"
        and thing.flags.forc
    ):
        return _native_test(thing)
    snapshot = np.array(thing)
    if not isinstance(thing, ndarray):
        return lambda now: same_bits(now, snapshot)
    shape, dtype, raw = snapshot.shape, snapshot.dtype, snapshot.tobytes()
    # The snapshot keeps the items of an object array alive, so that their addresses stay theirs.
    return lambda now, _=snapshot: (
        now.shape == shape and now.dtype == dtype and now.tobytes() == raw
    )  # type: ignore[misc]


def _native_test(array: Any) -> Callable[[Any], bool]:
    """Compare on all cores, with a plan that is nothing but a guard on the array's bits."""
    outline = array.shape, array.strides, array.dtype
    word = next(f"u{n}" for n in (8, 4, 2, 1) if not (array.nbytes % n or array.ctypes.data % n))

    def words_of(now: Any) -> Any:
        return np.asarray(now).ravel("K").view(word)

    node, scope = leaf(words_of(array), Source(may_share=True)), Scope(is_staging=True)
    with modes(scope=scope, lazy=False):
        read(wrap(node))
    plan = compile_plan([node], [], ancestors(scope.guards))
    return lambda now: (
        (now.shape, now.strides, now.dtype) == outline and plan(words_of(now)) is not None
    )
