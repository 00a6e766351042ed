"""pandas' statistics in plain NumPy, for a whole column, for groups and for moving windows.

Each statistic is written once, over a set of segments. Missing values are masked and never removed,
so no shape depends on the data and a compiled plan serves every pattern of NaN.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

Arrays = Sequence[Any]
_FOLDS = {"sum": np.add, "prod": np.multiply, "min": np.minimum, "max": np.maximum}


class Whole:
    """One segment, which is the whole column."""

    def __init__(self, length: int) -> None:
        self.starts: Any = 0
        self.sizes: Any = length

    def fold(self, ufunc: Any, x: Any) -> Any:
        return ufunc.reduce(x) if len(x) else _identity(ufunc, x.dtype)

    def accumulate(self, ufunc: Any, x: Any) -> Any:
        return ufunc.accumulate(x)

    def spread(self, values: Any) -> Any:
        """Give each element the value of its segment."""
        return values

    def sorted(self, x: Any) -> Any:
        return np.sort(x)

    def deviations(self, x: Any, valid: Any, count: Any) -> Any:
        mean = self.fold(np.add, np.where(valid, x, 0)) / _at_least_one(count, x)
        return np.where(valid, x - self.spread(mean), 0)

    def sum_of_squares(self, x: Any, valid: Any, count: Any) -> Any:
        deviations = self.deviations(x, valid, count)
        return self.fold(np.add, np.real(deviations * np.conj(deviations)))


class Groups(Whole):
    """Disjoint segments. `ids` has the number of each element's group."""

    def __init__(self, ids: Any, count: int) -> None:
        self.ids = ids
        self.sizes = np.bincount(ids, minlength=count)
        self.starts = np.cumsum(self.sizes) - self.sizes

    def fold(self, ufunc: Any, x: Any) -> Any:
        if ufunc is np.add and x.dtype == np.float64:
            return np.bincount(self.ids, x, len(self.sizes))
        totals = np.full_like(x, _identity(ufunc, x.dtype), shape=self.sizes.shape)
        if ufunc is np.add:
            np.add.at(totals, self.ids, x)
            return totals
        order = np.argsort(self.ids, kind="stable")
        return Windows(self.starts, self.starts + self.sizes).fold(ufunc, x[order])

    def accumulate(self, ufunc: Any, x: Any) -> Any:
        order = np.argsort(self.ids, kind="stable")
        return Windows(self.starts[self.ids], np.argsort(order) + 1).fold(ufunc, x[order])

    def spread(self, values: Any) -> Any:
        return values[self.ids]

    def sorted(self, x: Any) -> Any:
        return x[np.lexsort((x, self.ids))]


class Windows(Whole):
    """Segments that may overlap: `x[start:end]` for each start and end."""

    def __init__(self, starts: Any, ends: Any) -> None:
        self.starts, self.sizes = starts, np.maximum(ends - starts, 0)

    def merged(
        self, merge: Callable[[Arrays, Arrays], Arrays], blocks: Arrays, empty: Arrays
    ) -> Arrays:
        """Fold each window with an associative `merge`, from blocks whose lengths double.

        That takes n log(width) steps, and unlike a running sum never subtracts what it has added.
        """
        found: Arrays = [np.full(len(self.sizes), value) for value in empty]
        position, width, longest = self.starts, 1, self.sizes.max(initial=0)
        while width <= longest:
            if (takes := (self.sizes & width) != 0).any():
                rows = np.where(takes, position, 0)
                found = merge(found, [np.where(takes, b[rows], e) for b, e in zip(blocks, empty)])
                position = position + takes * width
            if 2 * width <= longest:
                blocks = merge([b[:-width] for b in blocks], [b[width:] for b in blocks])
            width *= 2
        return found

    def fold(self, ufunc: Any, x: Any) -> Any:
        return self.merged(lambda a, b: [ufunc(a[0], b[0])], [x], [_identity(ufunc, x.dtype)])[0]

    def sum_of_squares(self, x: Any, valid: Any, count: Any) -> Any:
        singles = [valid * 1.0, np.where(valid, x, 0), np.zeros(len(x))]
        return self.merged(_merge_moments, singles, [0.0, 0.0, 0.0])[2]

    def as_groups(self) -> tuple[Groups, Any]:
        """Return disjoint groups with the same members, and the row of each member."""
        groups = Groups(np.repeat(np.arange(len(self.sizes)), self.sizes), len(self.sizes))
        return groups, np.arange(len(groups.ids)) + (self.starts - groups.starts)[groups.ids]


def _merge_moments(left: Arrays, right: Arrays) -> Arrays:
    """Join the count, mean and sum of squared deviations of two samples."""
    count, shift = left[0] + right[0], right[1] - left[1]
    share = right[0] / np.maximum(count, 1)
    return count, left[1] + shift * share, left[2] + right[2] + shift * shift * left[0] * share


def _identity(ufunc: Any, dtype: Any) -> Any:
    if ufunc.identity is not None:
        return dtype.type(ufunc.identity)
    is_min = ufunc is np.minimum
    if dtype.kind in "iu":
        return dtype.type(np.iinfo(dtype).max if is_min else np.iinfo(dtype).min)
    return dtype.type(is_min if dtype.kind == "b" else np.inf if is_min else -np.inf)


def _at_least_one(count: Any, like: Any) -> Any:
    return np.maximum(count, 1).astype(np.real(like.dtype.type(0)).dtype)


def inexact(x: Any) -> Any:
    return x if x.dtype.kind in "fc" else x.astype(np.float64)


def is_valid(x: Any, skipna: bool = True) -> Any:
    return ~np.isnan(x) if skipna and x.dtype.kind in "fc" else np.ones(x.shape, bool)


def _unless_missing(is_defined: Any, values: Any) -> Any:
    if values.dtype.kind not in "fc" and np.all(is_defined):
        return values
    return np.where(is_defined, values, np.nan)[()]


def accumulated(name: str, segments: Whole, x: Any, skipna: bool) -> Any:
    """Compute `cumsum` and its kin, which leave a missing value in its place."""
    ufunc, valid = _FOLDS[name.removeprefix("cum")], is_valid(x, skipna)
    x = x.astype(np.int64) if x.dtype.kind == "b" and ufunc.identity is not None else x
    found = segments.accumulate(ufunc, np.where(valid, x, _identity(ufunc, x.dtype)))
    return _unless_missing(valid, found)


def statistic(
    name: str,
    segments: Whole,
    x: Any,
    *,
    skipna: bool = True,
    min_count: int = 0,
    ddof: int = 1,
    q: float = 0.5,
    interpolation: str = "linear",
) -> Any:
    """Compute a statistic of each segment. It is NaN with fewer than `min_count` valid values."""
    valid = is_valid(x, skipna)
    if name in ("any", "all"):
        decisive = segments.fold(np.add, (valid & ((x != 0) == (name == "any"))) * 1.0)
        return (decisive > 0) == (name == "any")
    count = segments.fold(np.add, valid * 1.0)
    if name in _FOLDS:
        ufunc = _FOLDS[name]
        x = x.astype(np.int64) if x.dtype.kind == "b" and ufunc.identity is not None else x
        found = segments.fold(ufunc, np.where(valid, x, _identity(ufunc, x.dtype)))
        least = max(min_count, ufunc.identity is None)
        return _unless_missing(count >= least, found) if least > 0 else found
    x, least = inexact(x), 1
    if name == "mean":
        found = segments.fold(np.add, np.where(valid, x, 0)) / _at_least_one(count, x)
    elif name in ("var", "std", "sem"):
        least = ddof + 1
        found = segments.sum_of_squares(x, valid, count) / _at_least_one(count - ddof, x)
        found = found / _at_least_one(count, x) if name == "sem" else found
        found = found if name == "var" else np.sqrt(np.where(count >= least, found, 1))
    elif name in ("median", "quantile"):
        found = _quantile(segments, x, count, q, interpolation)
        if not skipna:
            found = np.where(segments.fold(np.add, np.isnan(x) * 1.0) > 0, np.nan, found)
    elif name in ("skew", "kurt"):
        least = 3 if name == "skew" else 4
        found = _shape(name, segments, x, valid, np.maximum(count, least)).astype(x.dtype)
    else:
        raise NotImplementedError(name)
    return _unless_missing(count >= max(least, min_count), found)


def _quantile(segments: Whole, x: Any, count: Any, q: float, interpolation: str) -> Any:
    if isinstance(segments, Windows):
        segments, rows = segments.as_groups()
        x = x[rows]
    if not len(x):
        return count * np.nan
    position = np.maximum(count - 1, 0) * q
    if interpolation == "nearest":
        position = np.rint(position)
    # Missing values are sorted to the end of their segment.
    ordered = segments.sorted(x)
    lower, higher = (
        ordered[np.minimum(segments.starts + rounded(position).astype(np.intp), len(x) - 1)]
        for rounded in (np.floor, np.ceil)
    )
    if interpolation in ("linear", "midpoint"):
        share = (position % 1).astype(x.dtype) if interpolation == "linear" else 0.5
        return np.where(position % 1 == 0, lower, lower + (higher - lower) * share)
    return {"lower": lower, "nearest": lower, "higher": higher}[interpolation]


def _shape(name: str, segments: Whole, x: Any, valid: Any, n: Any) -> Any:
    """Compute the skewness or excess kurtosis with the bias removed. It is 0 for constant data."""
    deviations = segments.deviations(x, valid, n)
    highest = segments.fold(np.maximum, np.where(valid, x, -np.inf))
    is_constant = highest <= segments.fold(np.minimum, np.where(valid, x, np.inf))
    m2 = np.where(is_constant, 1, segments.fold(np.add, deviations**2))
    if name == "skew":
        found = n * np.sqrt(n - 1) / (n - 2) * segments.fold(np.add, deviations**3) / m2**1.5
    else:
        ratio = n * (n + 1) * segments.fold(np.add, deviations**4) / m2**2
        found = (n - 1) / ((n - 2) * (n - 3)) * (ratio - 3 * (n - 1))
    return np.where(is_constant, 0, found)


def covariance(x: Any, y: Any, least: int | None, ddof: int | None) -> Any:
    """Compute it over the rows where both are valid. With no `ddof`, give the correlation."""
    x, y, whole = inexact(x), inexact(y), Whole(len(x))
    valid = is_valid(x) & is_valid(y)
    count = np.sum(valid * 1.0)
    dx, dy = whole.deviations(x, valid, count), whole.deviations(y, valid, count)
    scale = np.sqrt(np.sum(dx * dx) * np.sum(dy * dy)) if ddof is None else count - ddof
    is_defined = (count >= (least or 1)) & (scale > 0)
    return _unless_missing(is_defined, np.sum(dx * dy) / np.where(is_defined, scale, 1))
