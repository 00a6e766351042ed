"""Storing a node in a plain array.

A plain array cannot hold a node, so the first such store *promotes* it: a node takes over its
contents, and from then on rewritten code uses that node wherever it meets the array or a view of
it. Until the scope ends the array itself is filled with a marked NaN, so that code which reaches it
unseen cannot compute a plausible number from old contents, and a result with that mark is refused.
Then the array is given the node's value.
"""

import gc
import weakref
from operator import is_
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lazyad.errors import ConversionError, EmptyNodeError, UnsupportedError, located
from lazyad.frontend.lookalikes import is_borrowed
from lazyad.frontend.session import session
from lazyad.graph.arrays import has_nan
from lazyad.graph.cache import refresh
from lazyad.graph.devices import on_host
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import VARIABLES
from lazyad.graph.nodes import leaf
from lazyad.graph.trees import flatten, unflatten
from lazyad.ops.aliasing import view_like
from lazyad.ops.declare import unsupported
from lazyad.ops.labelled import labelled_rules


class _Promotion(NamedTuple):
    array: weakref.ref[Any]
    node: ArrayNode
    before: Any


#: By the id of the array that owns the memory. An entry goes when its array does.
PROMOTED: dict[int, _Promotion] = {}


# Arithmetic passes a NaN's payload on. This one lies in the bits that float32 keeps.
_MARK = 0x7FFD5A5A40000000
_MARKED_NAN = float(np.uint64(_MARK).view(np.float64))


def owner_of(array: Any) -> Any:
    """Return the array whose memory this one is a view of, or else the array itself."""
    # as_strided puts an object of its own between a view and its base.
    base = array.base
    while base is not None:
        array, base = base if isinstance(base, ndarray) else array, getattr(base, "base", None)
    return array


def is_promoted(value: Any) -> bool:
    return isinstance(value, ndarray) and id(owner_of(value)) in PROMOTED


def live(value: Any) -> Any:
    """Return the node that has taken over a plain array, and anything else as it is."""
    if type(value) is not ndarray:
        # A labelled array or a quantity may share the memory of a promoted array.
        if PROMOTED and (rules := labelled_rules[type(value)]) is not None:
            return rules.live(value)
        if not isinstance(value, ndarray):
            return value
    owner = owner_of(value)
    if (promotion := PROMOTED.get(id(owner))) is None:
        return value
    if type(value) not in (ndarray, np.memmap) or value.dtype != owner.dtype:
        what = f"a {type(value).__name__} of {value.dtype} that shares its memory with a node"
        raise unsupported(what, "Store the node in a copy of the array.")
    if value is owner:
        return promotion.node
    return view_like(promotion.node, value, value.ctypes.data - owner.ctypes.data)


def all_live(tree: Any) -> Any:
    """Do that inside containers too, which are rebuilt only if it changes them."""
    leaves, outline = flatten(tree)
    found = list(map(live, leaves))
    return tree if all(map(is_, found, leaves)) else unflatten(outline, found)


def can_promote(value: Any) -> bool:
    return type(value) in (ndarray, np.memmap) and value.dtype.kind in "fiubc"


def promote(array: Any) -> Any:
    """Return a node that stands for a plain array from now on, and can be written to."""
    owner, key = owner_of(array), id(owner_of(array))
    if key in PROMOTED or session.promoted is None:
        return live(array)
    if not (array.flags.writeable and owner.flags.writeable):
        raise ValueError("assignment destination is read-only")
    is_whole = owner.flags.forc and not isinstance(owner.base, np.nditer)
    if not (can_promote(owner) and is_whole and owner.dtype.isnative):
        raise unsupported("a store into this view of foreign memory", "Store into a copy of it.")
    if is_borrowed(owner):
        cause = "the function stores a node in an array that overlaps one of its arguments"
        raise ConversionError(located(cause, "Pass a copy of that argument."))
    for watch in session.watches:
        watch.note_write(owner)
    before = np.array(owner)
    reference = weakref.ref(owner, lambda _: PROMOTED.pop(key, None))
    PROMOTED[key] = _Promotion(reference, wrap(leaf(before)), before)
    session.promoted.append(key)
    if owner.dtype.kind in "fc":
        owner[...] = _MARKED_NAN if owner.dtype.kind == "f" else complex(_MARKED_NAN, _MARKED_NAN)
    return live(array)


def demote(keys: list[int]) -> bool:
    """Give these arrays their nodes' values. Tell whether that has cut one off from a Variable."""
    loses_gradient = False
    for key in keys:
        if (promotion := PROMOTED.pop(key, None)) and (array := promotion.array()) is not None:
            node = promotion.node.node
            try:
                refresh(node)
                array[...] = on_host(node.output)
            except EmptyNodeError:  # it was only recorded
                array[...] = promotion.before
            except UnsupportedError:  # its contents are lost, which is harmless if it is garbage
                del array
                gc.collect()
                if promotion.array() is not None:
                    raise
            loses_gradient |= bool(node.active & VARIABLES)
    return loses_gradient


def undo_promotion(keys: list[int]) -> None:
    """Give these arrays the values that they had before."""
    for key in keys:
        if (promotion := PROMOTED.pop(key, None)) and (array := promotion.array()) is not None:
            array[...] = promotion.before


def refuse_stale_reads(result: Any) -> None:
    """Raise if a result has been computed from a promoted array itself, and not from its node."""
    for value in flatten(result)[0]:
        value = value.node.output if isinstance(value, ArrayNode) else value
        is_number = type(value) in (ndarray, float, complex) or isinstance(value, np.generic)
        if is_number and np.result_type(value).kind in "fc" and has_nan(value):
            bits = np.abs(np.ravel(value).astype(complex).view(float)).view(np.uint64)
            if np.any(bits == _MARK):
                raise ConversionError(
                    located(
                        "an array that a node was stored in has been read by compiled code, or "
                        "through a reference that lazyad cannot follow",
                        "Write that step with NumPy, or give it a rule with lazyad.register.",
                    )
                )


def outlived() -> ConversionError:
    return ConversionError(
        located(
            "a node was stored in a plain array that outlives the scope, and holds no gradient",
            "Make that array inside the scope, with np.array(a) or np.zeros.",
        )
    )
