"""Slices whose limits are traced, and selections by a mask, inside a captured loop.

A slice of fixed length is an array of positions. Any other has no shape, so it is held as a
`Selection`: an array that is padded to the most that it can hold, with a mask along each axis whose
length varies. Elementwise work is done on all of it. Reductions and stores leave the padding out.
"""

import functools
from collections.abc import Callable, Sequence
from math import inf
from typing import Any, NamedTuple

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple

from lazyad.frontend.calls import routed
from lazyad.frontend.capture import sharing
from lazyad.frontend.capture.integers import bounds, clipped, combined, constant, linear, simplified
from lazyad.frontend.capture.journal import GiveUp
from lazyad.frontend.promotion import live, promote
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.subgraphs import as_node
from lazyad.ops.arithmetic import cast
from lazyad.ops.control.assuming import assume
from lazyad.ops.indexing import SET_DISTINCT, spelled_out
from lazyad.ops.joining import as_array
from lazyad.ops.subscripts import assign, subscript


class Extent(NamedTuple):
    """Which positions along an axis are in use. With a length, they are the first so many."""

    mask: Any
    length: Any = None

    @classmethod
    def first(cls, length: Any, size: int) -> "Extent":
        return cls(np.arange(size) < length, length)


def _is_traced(value: Any) -> bool:
    return isinstance(value, ArrayNode) and not value.node.computed


def _is_mask(item: Any) -> bool:
    return _is_traced(item) and item.dtype == bool and item.shape != ()


def varies(index: Any) -> bool:
    """Tell whether an index has a traced slice or mask."""
    items = index if type(index) is tuple else (index,)
    limits = (x for s in items if type(s) is slice for x in (s.start, s.stop, s.step))
    return any(map(_is_traced, limits)) or any(map(_is_mask, items))


def _limit(value: Any, size: int, low: int, high: int) -> Any:
    value = simplified(value)
    least, most = bounds(value)
    value = value if least >= 0 else value + size if most < 0 else value + size * (value < 0)
    return clipped(value, low, high)


def _positions(item: slice, size: int) -> tuple[Any, Extent | None]:
    """Return the positions of a slice, as a slice or an array, and which of them count."""
    if not varies(item):
        return item, None
    step = 1 if item.step is None else item.step.__index__()
    low, high = (0, size) if step > 0 else (-1, size - 1)
    ends = (low, high) if step > 0 else (high, low)
    given = [end if x is None else simplified(x) for x, end in zip((item.start, item.stop), ends)]
    span = constant(combined(linear(given[1]), linear(given[0]), -1))
    reach = [bound for limit in given for bound in bounds(limit)]
    unknown = (-inf, inf) if session.interpreter.has_values else ()
    if span is not None and all(bound in unknown or 0 <= bound <= high for bound in reach):
        assume((given[0] >= 0) & (given[1] >= 0) & (given[0] <= high) & (given[1] <= high))
        return np.maximum(given[0], 0) + np.arange(0, span, step), None
    start, stop = (
        e if x is None else _limit(x, size, low, high)
        for x, e in zip((item.start, item.stop), ends)
    )
    distance = simplified(stop - start if step > 0 else start - stop)
    length = clipped(
        distance if abs(step) == 1 else (distance + abs(step) - 1) // abs(step), 0, inf
    )
    most = int(min(bounds(length)[1], -(-size // abs(step))))
    extent = Extent.first(length, most)
    if not isinstance(start, ArrayNode):
        last = start + step * most
        return slice(start, last if last >= 0 else None, step), extent
    # The padding wraps around, so that with a step of one no position repeats.
    positions = start + step * np.arange(most)
    is_outside = positions >= size if step > 0 else positions < 0
    return np.where(is_outside, positions - size * np.sign(step), positions), extent


def _plan(array: Any, index: Any) -> tuple[tuple[Any, ...], list[Extent | None], list[Any]]:
    """Return an index that NumPy takes, the extents of its result, and where new axes go."""
    items = list(index) if type(index) is tuple else [index]
    if any(map(_is_mask, items)):
        raise GiveUp("it combines a mask that varies with other indices")
    items = [item for item in spelled_out(items, array.ndim) if item is not ...]
    new_axes = [item and slice(None) for item in items if item is None or type(item) is slice]
    items = [item for item in items if item is not None]
    if any(type(item) is not slice and np.ndim(item) for item in items):
        raise GiveUp("it combines a slice that varies with an array of indices")
    sliced = {
        k: _positions(item, array.shape[k]) for k, item in enumerate(items) if type(item) is slice
    }
    is_gather = any(type(positions) is not slice for positions, _ in sliced.values())
    is_gather |= len(sliced) > 1 and any(map(_is_traced, items))  # NumPy would move their axis
    for order, (axis, (positions, _)) in enumerate(sliced.items()):
        if is_gather:
            positions = (
                np.arange(array.shape[axis])[positions] if type(positions) is slice else positions
            )
            positions = positions[(..., *(None,) * (len(sliced) - order - 1))]
        items[axis] = positions
    return tuple(items), [extent for _, extent in sliced.values()], new_axes


def _is_whole_mask(index: Any) -> bool:
    items = index if type(index) is tuple else (index,)
    return _is_mask(items[0]) and all(
        x is ... or (type(x) is slice and x == slice(None)) for x in items[1:]
    )


def _by_mask(array: Any, index: Any) -> "Selection":
    mask = index[0] if type(index) is tuple else index
    if mask.shape != array.shape[: mask.ndim]:
        raise IndexError("boolean index did not match indexed array")
    values = np.reshape(np.copy(array), (mask.size, *array.shape[mask.ndim :]))
    return Selection(
        values, [Extent(mask.ravel() if mask.ndim > 1 else mask), *[None] * (values.ndim - 1)]
    )


def read(array: Any, index: Any) -> Any:
    if _is_whole_mask(index):
        return _by_mask(array, index)
    positions, extents, new_axes = _plan(array, index)
    values = wrap(as_node(subscript(array, positions)))
    sharing.pair(values, [sharing.memory_of(array)])  # NumPy would give a view
    result = _selected(values, extents)
    return result[tuple(new_axes)] if None in new_axes else result


def write(array: Any, index: Any, value: Any) -> None:
    array = promote(array) if isinstance(array, np.ndarray) else array
    if _is_whole_mask(index):
        old = _by_mask(array, index)
        array[...] = old.replaced(value).reshape(array.shape)
        return
    positions, extents, new_axes = _plan(array, index)
    steps = [s.step for s in np.index_exp[index] if type(s) is slice and varies(s)]
    if None in new_axes or (any(extents) and any(step not in (None, 1, -1) for step in steps)):
        raise GiveUp("it stores to a slice whose length varies, with a step or a new axis")
    if any(extents):
        value = Selection(wrap(as_node(subscript(array, positions))), extents).replaced(value)
    assign(array, positions, value, SET_DISTINCT)


def _selected(values: Any, extents: Sequence[Extent | None]) -> Any:
    return Selection(values, extents) if any(extents) else values


def _common(a: Extent | None, b: Extent | None) -> Extent | None:
    """Return the extent of two axes that meet, which have to be equal."""
    if a is None or b is None or a is b:
        return a or b
    if a.length is None or b.length is None:
        if a.length is not b.length or a.mask.shape != b.mask.shape:
            raise GiveUp("it combines selections by different masks")
        assume(a.mask.node is b.mask.node or np.all(a.mask == b.mask))
    elif combined(linear(a.length), linear(b.length), -1):
        assume(a.length == b.length)
    return a if len(a.mask) <= len(b.mask) else b


def _fitted(values: Any, own: Sequence[Extent | None], common: Sequence[Extent | None]) -> Any:
    """Cut an operand's padding to that of the others."""
    index = []
    for size, mine, extent in zip(np.shape(values), own, common, strict=True):
        if extent is not None and mine is None and size != 1:
            if extent.length is None or size > len(extent.mask):
                raise GiveUp("it combines a selection with an array of fixed length")
            assume(extent.length == size)
            return np.pad(
                values,
                [(0, len(e.mask) - n if e and n != 1 else 0) for n, e in zip(values.shape, common)],
            )
        index.append(
            slice(len(extent.mask) if extent and mine and size > len(extent.mask) else None)
        )
    return values[tuple(index)] if any(item.stop is not None for item in index) else values


def _parts(operand: Any) -> tuple[Any, list[Extent | None]]:
    if isinstance(operand, Selection):
        return operand.values, list(operand.extents)
    operand = as_array(operand) if isinstance(operand, list | tuple) else live(operand)
    return operand, [None] * np.ndim(operand)


def elementwise(function: Callable[..., Any], *operands: Any, **options: Any) -> Any:
    parts = list(map(_parts, operands))
    rank = max(len(extents) for _, extents in parts)
    padded = [[None] * (rank - len(extents)) + extents for _, extents in parts]
    common = [functools.reduce(_common, column) for column in zip(*padded)]
    fitted = [_fitted(values, own, common[rank - len(own) :]) for values, own in parts]
    return _selected(routed(function)(*fitted, **options), common)


def _operator(ufunc: Any, is_reflected: bool = False) -> Callable[..., Any]:
    return lambda *operands: elementwise(ufunc, *(operands[::-1] if is_reflected else operands))


class Selection:
    __array_ufunc__ = None

    def __init__(self, values: Any, extents: Sequence[Extent | None]) -> None:
        self.values, self.extents = values, tuple(extents)
        self.ndim, self.dtype = len(self.extents), values.dtype

    @property
    def shape(self) -> tuple[Any, ...]:
        return tuple(
            size if e is None else simplified(np.sum(e.mask)) if e.length is None else e.length
            for size, e in zip(self.values.shape, self.extents)
        )

    length = property(lambda self: self.shape[0])
    size = property(lambda self: functools.reduce(lambda a, b: a * b, self.shape))
    T = property(lambda self: Selection(self.values.T, self.extents[::-1]))
    real = property(lambda self: elementwise(np.real, self))
    imag = property(lambda self: elementwise(np.imag, self))

    def _mask(self, axes: Sequence[int]) -> Any:
        masks = [
            extent.mask[(..., *(None,) * (self.ndim - axis - 1))]
            for axis, extent in enumerate(self.extents)
            if extent and axis in axes
        ]
        return functools.reduce(np.logical_and, masks) if masks else None

    def filled(self, filler: Any, axes: Sequence[int]) -> Any:
        mask = self._mask(axes)
        return self.values if mask is None else np.where(mask, self.values, filler)

    def replaced(self, new: Any) -> Any:
        """Return all of the values, with `new` in place of those that are selected."""
        values, own = _parts(new)
        mine = self.extents[self.ndim - len(own) :]
        for a, b in zip(mine, own, strict=True):
            _common(a, b)
        padding = [
            (0, max(len(a.mask) - len(b.mask), 0) if a and b else 0) for a, b in zip(mine, own)
        ]
        if any(b and not a for a, b in zip(mine, own)):
            raise GiveUp("it stores a selection where the length is fixed")
        values = np.pad(values, padding) if any(after for _, after in padding) else values
        values = cast(_fitted(values, own, mine), self.dtype)
        return np.where(self._mask(range(self.ndim)), values, self.values)

    def __getitem__(self, index: Any) -> Any:
        items = [x for x in spelled_out(np.index_exp[index], self.ndim) if x is not ...]
        values, extents, rest = self.values, list[Extent | None](), iter(self.extents)
        for item in items:
            extent, before = None if item is None else next(rest), (slice(None),) * len(extents)
            if extent is not None and not (type(item) is slice and item == slice(None)):
                item = _within(extent, item)
            elif varies(item) or np.ndim(item):
                raise GiveUp("it indexes a selection by an array or a traced slice")
            values = (
                values
                if type(item) is slice and item == slice(None)
                else subscript(values, (*before, item))
            )
            extents += [extent] if item is None or type(item) is slice or np.ndim(item) else []
        return _selected(values, extents)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") or not hasattr(np, name):
            raise AttributeError(name)
        return functools.partial(call, getattr(np, name), self)

    def __matmul__(self, other: Any) -> Any:
        return _product(self, other)

    def __rmatmul__(self, other: Any) -> Any:
        return _product(other, self)

    def __bool__(self) -> bool:
        raise GiveUp("it takes the truth of a selection whose length varies")

    __len__ = __iter__ = __array__ = __bool__


def _within(extent: Extent, item: Any) -> Any:
    """Translate an integer, or a slice that reverses, to positions among the padded values."""
    if extent.length is not None and type(item) is slice and item == slice(None, None, -1):
        return np.maximum(extent.length - 1 - np.arange(len(extent.mask)), 0)
    if extent.length is None or type(item) is slice or np.ndim(item):
        raise GiveUp("it indexes a selection whose length varies")
    position = simplified(item)
    position = position + extent.length * (position < 0)
    assume((position >= 0) & (position < extent.length))
    return clipped(simplified(position), 0, len(extent.mask) - 1)


_BINARY = "add subtract multiply divide floor_divide remainder power bitwise_and bitwise_or"
for _name, _ufunc in zip(
    ["add", "sub", "mul", "truediv", "floordiv", "mod", "pow", "and", "or"], _BINARY.split()
):
    setattr(Selection, f"__{_name}__", _operator(getattr(np, _ufunc)))
    setattr(Selection, f"__r{_name}__", _operator(getattr(np, _ufunc), True))
_OTHERS = "less less_equal greater greater_equal equal not_equal negative absolute invert"
for _name, _ufunc in zip(
    ["lt", "le", "gt", "ge", "eq", "ne", "neg", "abs", "invert"], _OTHERS.split()
):
    setattr(Selection, f"__{_name}__", _operator(getattr(np, _ufunc)))


def _product(a: Any, b: Any) -> Any:
    (left, rows), (right, columns) = _parts(a), _parts(b)
    if not (0 < len(rows) < 3 and 0 < len(columns) < 3):
        raise GiveUp("it multiplies stacks whose sizes vary")
    inner = _common(rows[-1], columns[0])
    operands = []
    for values, extents, axis in (left, rows, len(rows) - 1), (right, columns, 0):
        common = [inner if k == axis else extent for k, extent in enumerate(extents)]
        operands.append(Selection(_fitted(values, extents, common), common).filled(0, [axis]))
    return _selected(operands[0] @ operands[1], rows[:-1] + columns[1:])


def _extreme(dtype: Any, is_low: bool) -> Any:
    if dtype.kind in "fb":
        return (-np.inf if is_low else np.inf) if dtype.kind == "f" else not is_low
    return np.iinfo(dtype).min if is_low else np.iinfo(dtype).max


def _reduced(function: Any, x: Selection, axis: Any = None, *, keepdims: bool = False) -> Any:
    axes = range(x.ndim) if axis is None else normalize_axis_tuple(axis, x.ndim)
    count = functools.reduce(lambda a, b: a * b, (x.shape[k] for k in axes))
    if function is np.mean:
        total = _reduced(np.sum, x, axis, keepdims=keepdims)
        return total / cast(count, np.result_type(total.dtype, 1.0))
    filler = {np.sum: False, np.any: False, np.prod: True, np.all: True}.get(function)
    if filler is None:
        assume(count > 0)
        filler = _extreme(x.dtype, function in (np.max, np.amax, np.argmax))
    if function in (np.argmax, np.argmin) and (x.ndim > 1 or x.extents[0].length is None):  # type: ignore[union-attr]
        raise GiveUp("it looks for a position in a selection by a mask")
    kept = [None if k in axes else e for k, e in enumerate(x.extents) if keepdims or k not in axes]
    return _selected(function(x.filled(filler, axes), axis, keepdims=keepdims), kept)


_REDUCTIONS = np.sum, np.prod, np.mean, np.any, np.all, np.max, np.min, np.amax, np.amin
_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{f: functools.partial(_reduced, f) for f in (*_REDUCTIONS, np.argmax, np.argmin)},
    **dict.fromkeys([np.dot, np.matmul], _product),
    **{
        f: functools.partial(elementwise, f) for f in (np.where, np.clip, np.copy, np.real, np.imag)
    },
    np.outer: lambda a, b: a[:, None] * b[None, :] if a.ndim == b.ndim == 1 else call(None),
    np.linalg.norm: lambda x: np.linalg.norm(x.filled(0, range(x.ndim))),
    np.cumsum: lambda x: (
        Selection(np.cumsum(x.filled(0, [0]), 0), x.extents) if x.ndim == 1 else call(None)
    ),
    np.transpose: lambda x: x.T,
    np.flip: lambda x: x[(slice(None, None, -1),) * x.ndim],
    len: lambda x: x.length,
    abs: abs,
    sum: lambda x: _reduced(np.sum, x, 0),
}


def call(function: Any, *args: Any, **kwargs: Any) -> Any:
    """Apply a function to arguments among which there is a selection."""
    if function in _FUNCTIONS:
        return _FUNCTIONS[function](*args, **kwargs)
    if isinstance(function, np.ufunc) and not (function.signature or kwargs) and function.nout == 1:
        return elementwise(function, *args)
    name = getattr(function, "__name__", "a function")
    raise GiveUp(f"it calls {name} on a slice or a selection whose length varies")
