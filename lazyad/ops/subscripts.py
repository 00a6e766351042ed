"""`x[index]` and `x[index] = value`, for every form of index that NumPy takes."""

import dis
import sys
from operator import getitem
from operator import index as as_int
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.errors import EmptyNodeError
from lazyad.graph.arrays import PYTHON_NUMBERS
from lazyad.graph.handles import ArrayNode, CachedNode, is_scalar
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, read
from lazyad.ops.aliasing import View, node_of, overwrite, view_of, write
from lazyad.ops.arithmetic import ASTYPE, cast
from lazyad.ops.declare import primitive, unsupported
from lazyad.ops.deferring import awaits_a_feed, deferred
from lazyad.ops.indexing import ARRAY, GETITEM, SETITEM, Index, filled
from lazyad.ops.joining import as_array

_STATIC = frozenset({int, type(None)})
_PLAIN = frozenset({int, slice, tuple})


def nonzero_positions(mask: Any, *, count: int) -> Any:
    return np.array(np.nonzero(mask))


NONZERO = primitive(
    nonzero_positions, "nonzero", lambda mask, count: ((len(mask.shape), count), np.dtype(np.intp))
)


def nonzero(mask: Any) -> tuple[Any, ...]:
    """Do what np.nonzero does. How many there are is a guard; where they are is not."""
    if not isinstance(mask, ArrayNode):
        return tuple(np.nonzero(mask))
    count = int(read(np.count_nonzero(mask), outside_too=True))
    return tuple(apply(NONZERO, (mask,), {"count": count}))


def _as_index_array(item: Any) -> Any:
    array = as_array(item)
    if array.dtype.kind in "biu":
        return array
    if isinstance(item, list | tuple) and not array.size:
        return array.astype(np.intp)
    raise IndexError(
        "only integers, slices (`:`), ellipsis (`...`), numpy.newaxis (`None`) and integer or "
        "boolean arrays are valid indices"
    )


def parse_index(x: Any, index: Any) -> tuple[Index, list[Any]]:
    """Split an index into its static form and its integer arrays."""
    items: list[Any] = []
    arrays: list[Any] = []
    masks = []
    for item in index if isinstance(index, tuple) else (index,):
        kind = type(item)
        if kind is slice:
            if not (type(item.start) in _STATIC and type(item.stop) in _STATIC) or (
                type(item.step) not in _STATIC
            ):
                bounds = item.start, item.stop, item.step
                item = slice(*(None if bound is None else as_int(bound) for bound in bounds))
        elif isinstance(item, np.integer):
            item = int(item)
        elif not (kind in _STATIC or item is ...):
            array = _as_index_array(item)
            if array.dtype.kind == "b":
                if not array.ndim:
                    raise unsupported(
                        "a single boolean among other indices", "Use if, or np.where."
                    )
                masks.append((len(items), array.shape))
                found = nonzero(array)
            else:
                found = (array,)
            items += [ARRAY] * len(found)
            arrays += found
            continue
        items.append(item)
    for position, shape in masks:
        _check_mask(x.shape, items, position, shape)
    return tuple(items), arrays


def _check_mask(shape: Any, items: list[Any], position: int, mask_shape: Any) -> None:
    if any(item is ... for item in items[:position]):
        first = len(shape) - sum(item is not None for item in items[position:])
    else:
        first = sum(item is not None for item in items[:position])
    if tuple(shape[first : first + len(mask_shape)]) != mask_shape:
        raise IndexError(
            f"boolean index did not match indexed array: a mask of shape {mask_shape} "
            f"was used from axis {first} of an array of shape {shape}"
        )


def _is_integer(array: Any) -> bool:
    return isinstance(array, ArrayNode) and is_scalar(array.node)


def _is_one_boolean(index: Any) -> bool:
    is_boolean = type(index) is bool or getattr(index, "dtype", None) == np.dtype(bool)
    return is_boolean and not np.ndim(index)


def _as_one_index(view: View, index: Any) -> tuple[Any, Any]:
    """Make `a[i, j]` of `a[i][j]`, which would cost a whole row where `i` is traced."""
    operator, scalars, params = view.step
    items = index if type(index) is tuple else (index,)
    is_row = operator is GETITEM and all(
        item is ARRAY or type(item) is int for item in params["index"]
    )
    if is_row and all(type(item) in (int, slice) or _is_integer(item) for item in items):
        return view.parent, (*filled(params["index"], scalars), *items)
    return view, index


def subscript(x: Any, index: Any) -> Any:
    """Return `x[index]`, also for a plain `x` and an index that holds nodes."""
    if type(x) is View and x.is_moving:
        x, index = _as_one_index(x, index)
    if type(index) is int:
        if type(x) is CachedNode and len(x.node.shape or ()) == 1:  # an element, which is a copy
            return apply(GETITEM, (x,), {"index": (index,)})
        return view_of(GETITEM, x, (), {"index": (index,)})
    items = index if type(index) is tuple else (index,)
    for item in items:  # the usual index needs no parsing
        if type(item) is slice:
            start, stop = item.start, item.stop
            if not (
                (start is None or type(start) is int)
                and (stop is None or type(stop) is int)
                and item.step is None
            ):
                break
        elif not (item is None or type(item) is int or item is ...):
            break
    else:
        return view_of(GETITEM, x, (), {"index": items})
    if type(index) not in _PLAIN and _is_one_boolean(index):
        return subscript(x[None], np.reshape(index, 1))
    try:
        static, arrays = parse_index(x, index)
    except EmptyNodeError:  # a mask, whose count is not known yet
        if not awaits_a_feed(index):
            raise
        return deferred(getitem, (x, index), {}, subscript)
    if not arrays or (isinstance(x, ArrayNode) and all(map(_is_integer, arrays))):
        return view_of(GETITEM, x, arrays, {"index": static})
    return apply(GETITEM, (x, *arrays), {"index": static})


def assign(x: ArrayNode, index: Any, value: Any, operator: Operator = SETITEM) -> None:
    """Run `x[index] = value`."""
    if not (isinstance(value, ArrayNode | ndarray) or type(value) in PYTHON_NUMBERS):
        value = as_array(value)
    if type(x) is View and x.is_moving:
        x, index = _as_one_index(x, index)
    if type(index) not in _PLAIN and _is_one_boolean(index):
        if not is_scalar(x.node):
            return assign(x[None], np.reshape(index, 1), value, operator)
        # The array API has no scalars, so code that is written to it masks any result.
        changed: Any = np.copy(x)
        assign(changed, index, value, operator)
        x.node = node_of(changed[()])
        return None
    if isinstance(index, ArrayNode) and operator is SETITEM and _fills_by_mask(x, index, value):
        # This form needs no guard on how many elements the mask selects.
        mask = index.reshape(index.shape + (1,) * (x.ndim - index.ndim))
        return overwrite(x, np.where(mask, cast(value, x.dtype), x))
    static, arrays = parse_index(x, index)
    if type(value) is View and value.parent is x and operator is SETITEM:
        _refuse_shuffle()
        # `x[i] += v` ends by storing a view onto itself.
        taken_by, scalars, params = value.step
        is_same = len(scalars) == len(arrays) and all(map(_is_same_integer, scalars, arrays))
        if taken_by is GETITEM and is_same and params["index"] == static:
            return None
    return write(x, static, arrays, value, operator)


def _is_same_integer(a: Any, b: Any) -> bool:
    """A Python int is converted anew for each index that it stands in."""
    nodes = [node_of(x) for x in (a, b)]
    first, second = (n.inputs[0] if n.operator is ASTYPE else n for n in nodes)
    return first is second and a.dtype == b.dtype


def _refuse_shuffle() -> None:
    """NumPy shuffles what is no ndarray by swapping items, which duplicates rows that are views."""
    caller = sys._getframe(2)
    code = caller.f_code
    if "shuffle" in code.co_names and "CALL" in dis.opname[code.co_code[caller.f_lasti]]:
        raise unsupported("shuffling rows in place", "Write `a = a[rng.permutation(len(a))]`.")


def _fills_by_mask(x: Any, mask: Any, value: Any) -> bool:
    return mask.dtype == bool and mask.shape == x.shape[: mask.ndim] and not np.ndim(value)
