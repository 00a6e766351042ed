"""Affine index maps, which describe every view and every regular memory access."""

from functools import lru_cache

from lazyad.graph.arrays import Shape

#: `(offset, c0, c1, ...)` stands for `offset + c0 * i0 + c1 * i1 + ...`.
Affine = tuple[int, ...]
#: One Affine per axis of the array that is indexed.
Index = tuple[Affine, ...]

_cached = lru_cache(maxsize=4096)


def fixed(position: int, rank: int) -> Affine:
    return (position,) + (0,) * rank


def moving(axis: int, shape: Shape, offset: int = 0, step: int = 1) -> Affine:
    """Follow one axis of `shape`. An axis of length 1 never moves, which keeps maps comparable."""
    return (offset, *(step if k == axis and n > 1 else 0 for k, n in enumerate(shape)))


@_cached
def identity(shape: Shape) -> Index:
    return tuple(moving(axis, shape) for axis in range(len(shape)))


@_cached
def compose(outer: Index, inner: Index, rank: int) -> Index:
    """Substitute `inner`, which has `rank` variables, for the variables of `outer`."""
    rows = []
    for offset, *steps in outer:
        row = [offset] + [0] * rank
        for step, term in zip(steps, inner, strict=True):
            if step:
                row = [total + step * part for total, part in zip(row, term, strict=True)]
        rows.append(tuple(row))
    return tuple(rows)


@_cached
def bounds(affine: Affine, extents: Shape) -> tuple[int, int]:
    """Return the least and the greatest value."""
    reaches = [step * (n - 1) for step, n in zip(affine[1:], extents, strict=True)]
    return affine[0] + sum(r for r in reaches if r < 0), affine[0] + sum(
        r for r in reaches if r > 0
    )


@_cached
def ignored_axes(index: Index, shape: Shape) -> frozenset[int]:
    """Return the axes of `shape` along which the index stands still: those that broadcast."""
    return frozenset(
        axis for axis, n in enumerate(shape) if n > 1 and not any(row[axis + 1] for row in index)
    )


@_cached
def is_box(index: Index) -> bool:
    """Tell whether the index selects a block, with no gaps and no diagonals."""
    axes = [axis for row in index for axis, step in enumerate(row[1:]) if step]
    return len(set(axes)) == len(axes) and all(
        sum(map(abs, row[1:])) == sum(row[1:]) <= 1 for row in index
    )


def are_disjoint(a: Index, a_extents: Shape, b: Index, b_extents: Shape) -> bool:
    for first, second in zip(a, b, strict=True):
        (low, high), (other_low, other_high) = bounds(first, a_extents), bounds(second, b_extents)
        if high < other_low or other_high < low:
            return True
    return False


@_cached
def reshape_groups(old: Shape, new: Shape) -> tuple[tuple[tuple[int, ...], tuple[int, ...]], ...]:
    """Pair the runs of axes that a reshape turns into each other. Unit axes are left out."""
    olds, news = ([axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new))
    groups = []
    while olds:
        left, right = [olds.pop(0)], [news.pop(0)]
        left_size, right_size = old[left[0]], new[right[0]]
        while left_size != right_size:
            if left_size < right_size:
                left.append(olds.pop(0))
                left_size *= old[left[-1]]
            else:
                right.append(news.pop(0))
                right_size *= new[right[-1]]
        groups.append((tuple(left), tuple(right)))
    return tuple(groups)


@_cached
def reshape_index(old: Shape, new: Shape) -> Index:
    """Index `old` by `new`. A run of merged axes is indexed through its last, beyond its end."""
    rows = [fixed(0, len(new))] * len(old)
    for left, right in reshape_groups(old, new):
        row, step = [0] * (len(new) + 1), 1
        for axis in reversed(right):
            row[axis + 1], step = step, step * new[axis]
        rows[left[-1]] = tuple(row)
    return tuple(rows)
