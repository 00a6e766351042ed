"""NumPy's indexing as views, updates, gathers and scatters. Every computed index is checked."""

from collections.abc import Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.tensors import INDEX, Program, Tensor, is_uniform, unreshaped
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol, select, where
from lazyad.graph.arrays import Shape
from lazyad.ops.indexing import ARRAY, spelled_out


class _Selection(NamedTuple):
    shape: Shape
    #: The regular part of the index; on some axes, `positions` are added to it.
    index: affine.Index  # type: ignore[assignment]
    axes: tuple[int, ...]
    positions: tuple[Tensor, ...]


def _select(
    program: Program, base: Shape, index: Sequence[Any], arrays: Sequence[Tensor], *, distinct: bool
) -> _Selection:
    items = spelled_out(index, len(base))
    block = np.broadcast_shapes(*(array.shape for array in arrays)) if arrays else ()
    # The arrays' axes stand where the arrays do if those are adjacent, and else come first.
    advanced = [k for k, item in enumerate(items) if item is ARRAY or type(item) is int]
    place = advanced[0] if arrays and advanced[-1] - advanced[0] < len(advanced) else 0
    shape: list[int] = []
    moves: list[Any] = []
    first = 0
    for k, item in enumerate(items):
        if k == place:
            first = len(shape)
            shape += block
        if item is None:
            shape.append(1)
        elif type(item) is slice:
            span = range(base[len(moves)])[item]
            moves.append((len(shape), span.start, span.step))
            shape.append(len(span))
        elif item is not ...:
            moves.append(item if item is ARRAY else (-1, item % base[len(moves)], 0))
    result = tuple(shape)
    rows = [affine.moving(m[0], result, *m[1:]) if m is not ARRAY else () for m in moves]
    axes = [axis for axis, move in enumerate(moves) if move is ARRAY]
    if not arrays or 0 in result:
        return _Selection(result, tuple(rows), (), ())
    last, shifts = first + len(block), {}
    positions = []
    for array, axis in zip(arrays, axes, strict=True):
        if window := _window(program, array, base[axis]):
            shifts[axis], array = window
        positions.append(_in_range(program, array, base[axis]))
    spans = [range(last - len(position.shape), last) for position in positions]
    regular = [_as_affine(p, span, result) for p, span in zip(positions, spans, strict=True)]
    if distinct and not (all(regular) and _all_distinct(positions, block)):
        regular = [row if axis in shifts else None for row, axis in zip(regular, axes, strict=True)]
    computed = []
    for axis, row, position, span in zip(axes, regular, positions, spans, strict=True):
        rows[axis] = row or affine.fixed(0, len(result))
        if row is None:
            computed.append((axis, program.spread(position, span, result)))
        elif axis in shifts:
            computed.append((axis, program.broadcast(shifts[axis], result)))
    return _Selection(result, tuple(rows), *(zip(*computed, strict=True) if computed else ((), ())))


def _window(program: Program, positions: Tensor, size: int) -> tuple[Tensor, Tensor] | None:
    """Split `start + arange(n)`, a slice that slides, into a checked start and constant steps."""
    total = unreshaped(positions)
    if total.op != "add" or total.dtype != INDEX or max(positions.shape, default=1) < total.size:
        return None
    start, steps = sorted(total.args, key=lambda arg: arg.op == "constant")
    if steps.op != "constant" or start.op != "view" or start.args[0].size > 1:
        return None
    least, offsets = int(steps.attr.min()), steps.attr.reshape(positions.shape)
    first = (Symbol(program, program.reshape(start.args[0], ())) + least).tensor
    room = size - int(np.ptp(offsets))
    # A negative position would wrap on its own, and so split the window.
    if room < 1 or np.ptp(np.diff(offsets.ravel())) or program.ranges.of(first)[0] < 0:
        return None
    return _in_range(program, first, room), program.constant(offsets - least)


def _values(tensor: Tensor) -> Any:
    return (
        np.broadcast_to(tensor.attr, tensor.shape) if tensor.op in ("constant", "scalar") else None
    )


def _in_range(program: Program, position: Tensor, size: int) -> Tensor:
    """Wrap negative positions. A bad one fails the replay, and meanwhile reads as 0."""
    if (values := _values(position)) is not None:
        return program.constant(values.astype(INDEX) % size)
    if not size or position.dtype == np.uint64:
        raise NoLoweringError
    given = Symbol(program, program.cast(position, INDEX))
    low, high = program.ranges.of(given.tensor)
    wrapped = (
        given if low >= 0 else given + size if high < 0 else where(given < 0, given + size, given)
    )
    if -size <= low and high < size:
        return wrapped.tensor
    is_bad = Symbol(program, program.cast(wrapped.tensor, np.dtype(np.uint64))) >= size
    program.check(is_bad.tensor)
    safe = select(program, (is_bad, 0, wrapped), INDEX)
    program.ranges.unless_failed[safe] = wrapped.tensor
    return safe


def _as_affine(position: Tensor, axes: Sequence[int], shape: Shape) -> affine.Affine | None:
    """Recognise constant positions that advance evenly, such as a diagonal's."""
    values = _values(position)
    if values is None:
        return None
    row = [int(values.flat[0])] + [0] * len(shape)
    for k, axis in enumerate(axes):
        steps = np.diff(values, axis=k)
        if steps.size:
            row[axis + 1] = int(steps.flat[0])
            if (steps != row[axis + 1]).any():
                return None
    return tuple(row)


def _all_distinct(positions: Sequence[Tensor], block: Shape) -> bool:
    columns = [np.broadcast_to(_values(position), block).ravel() for position in positions]
    flat = np.ravel_multi_index(columns, [column.max() + 1 for column in columns])
    return len(np.unique(flat)) == prod(block)


def lower_read(
    program: Program, base: Tensor, arrays: Sequence[Tensor], index: Sequence[Any]
) -> Tensor:
    selection = _select(program, base.shape, index, arrays, distinct=False)
    shape, regular, _, positions = selection
    if 0 in shape:
        return program.empty(shape, base.dtype)
    if not positions or base.op in ("scalar", "empty"):
        return program.view(base, regular, shape)
    return _gathered(program, base, selection)


def _through(
    program: Program, outer: affine.Index, moved: dict[int, Tensor], inner: _Selection
) -> _Selection:
    """Select from an array what `inner` selects from its part at `outer`, which `moved` shifts."""
    origin = (affine.fixed(0, len(inner.shape)),)
    total: dict[int, Any] = {
        axis: Symbol(program, program.view(p, origin * len(p.shape), inner.shape))
        for axis, p in moved.items()
    }
    for own, position in zip(inner.axes, inner.positions, strict=True):
        for axis, row in enumerate(outer):
            if row[own + 1]:
                term = Symbol(program, position) * row[own + 1]
                total[axis] = total[axis] + term if axis in total else term
    axes, regular = tuple(sorted(total)), affine.compose(outer, inner.index, len(inner.shape))
    return _Selection(inner.shape, regular, axes, tuple(total[axis].tensor for axis in axes))


def _gathered(program: Program, base: Tensor, selection: _Selection) -> Tensor:
    # In a loop, a view or a row would otherwise be copied at each step for the sake of an element.
    while base.block.loops and prod(selection.shape) < base.size and selection.positions:
        if base.op == "view":
            selection = _through(program, base.attr, {}, selection)
        elif base.op == "gather" and program.sees_through(base):
            moved = dict(zip(base.attr[1], base.args[1:], strict=True))
            selection = _through(program, base.attr[0], moved, selection)
        else:
            break
        base = base.args[0]
    shape, regular, axes, positions = selection
    if not positions:
        return program.view(base, regular, shape)
    is_flattened = base.op == "reshape" and len(base.shape) == 1 and not base.block.loops
    source = base if base.op == "input" or is_flattened else program.dense(base)
    return program.shared("gather", (source, *positions), (regular, axes), shape, base.dtype)


def lower_search(program: Program, table: Tensor, keys: Tensor, side: str) -> Tensor:
    """Bisect with no branch, so that it vectorises. Whatever the data, positions stay in range."""
    if not (table.size and keys.size) or table.dtype.kind == "b" or side not in ("left", "right"):
        raise NoLoweringError
    key, found = Symbol(program, keys), Symbol(program, program.scalar(0, INDEX, keys.shape))
    left = table.size + 1  # how many answers are still possible
    while left > 1:
        half, index = left // 2, (affine.fixed(left // 2 - 1, len(keys.shape)),)
        entry = Symbol(
            program,
            program.view(table, index, keys.shape)
            if "scalar" in (table.op, found.tensor.op)
            else _gathered(program, table, _Selection(keys.shape, index, (0,), (found.tensor,))),
        )
        # NaN sorts last.
        if side == "left":
            is_before = ~(entry >= key) & (entry == entry)
        else:
            is_before = (entry <= key) | (key != key)
        found, left = where(is_before, found + half, found), left - half
    return found.tensor


def lower_write(
    program: Program,
    base: Tensor,
    arrays: Sequence[Tensor],
    value: Tensor,
    index: Sequence[Any],
    *,
    add: bool,
) -> Tensor:
    shape, regular, axes, positions = _select(program, base.shape, index, arrays, distinct=True)
    if 0 in shape:
        return base
    if len(value.shape) > len(shape):
        value = program.reshape(value, value.shape[len(value.shape) - len(shape) :])
    value = program.broadcast(value, shape)
    if not positions:
        return program.update(base, regular, value, add=add)
    if not add and all(map(is_uniform, positions)) and base.dtype.itemsize >= 4:
        # As a sum, `a[i] = a[i] + x` does not tie one step of a loop to the next.
        for old, term in (value.args, value.args[::-1]) if value.op == "add" else ():
            if (old.op, old.args) == ("gather", (base, *positions)) and old.attr == (regular, axes):
                value, add = term, True
                break
    # Writes that may repeat a position are made one after another, and sums need an atomic.
    if add and base.dtype.itemsize < program.target.narrowest_scatter_add:
        raise NoLoweringError
    may_repeat = not add and not all(map(is_uniform, positions))
    if may_repeat and value.size > program.target.longest_serial_run:
        raise NoLoweringError
    args = base, value, *positions
    return program.shared("scatter", args, (regular, add, axes), base.shape, base.dtype)
