"""Letting a node pass for the array or the number that a plain call would have in its place."""

from functools import partial
from typing import Any
from weakref import ref

import numpy as np
from numpy import ndarray

from lazyad.graph.handles import NUMBER_CLASSES, ArrayNode, is_scalar
from lazyad.ops.aliasing import View
from lazyad.ops.joining import ROW_CLASSES

_NUMBERS: dict[type, type] = {stand_in: kind for kind, stand_in in NUMBER_CLASSES.items()}
_NUMBERS |= {stand_in: kind for kind, stand_in in ROW_CLASSES.items() if kind}
#: By the id of a node that is a transform's argument: a reference to it, the caller's array, and
#: what the node held at first, which is that array unless it was copied.
_originals: dict[int, tuple[Any, Any, Any]] = {}


def plain_type(value: Any) -> type:
    """Return the type that a value has in a plain call."""
    if not isinstance(value, ArrayNode):
        kind = type(value)
        # What lazyad puts in place of a library's object names that object's class.
        return value.__class__ if kind.__module__.startswith("lazyad.") else kind
    if type(value) in _NUMBERS:
        return _NUMBERS[type(value)]
    is_array = type(value) is View or not is_scalar(value.node)
    return ndarray if is_array else value.dtype.type


def alias(array: Any, node: Any) -> None:
    """Let `node is array` hold, for as long as the node lives."""
    key = id(node)
    original = array if type(array) is ndarray else identity_of(array)
    _originals[key] = ref(node, partial(_originals.pop, key)), original, node.node.output


def is_borrowed(array: Any) -> bool:
    """Tell whether a running transform reads an argument straight from this array's memory."""
    held = [entry[2] for entry in list(_originals.values())]
    return any(type(x) is ndarray and np.may_share_memory(x, array) for x in held)


def identity_of(value: Any) -> Any:
    """Return the object that a value is, as far as `is` and `id` can tell."""
    return _originals.get(id(value), (None, value))[1]
