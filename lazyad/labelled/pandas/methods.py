"""The methods for which pandas would leave the extension array for NumPy or for compiled code.

Each takes the arguments of the original, and returns NotImplemented to leave the call to it.
"""

from typing import Any

import numpy as np
import pandas as pd
from pandas.api.extensions import no_default

from lazyad.graph.handles import ArrayNode
from lazyad.labelled.pandas.arrays import NodeArray, is_numeric, numbers_of
from lazyad.labelled.pandas.columns import (
    TABLES,
    array_of,
    changed,
    columns_of,
    holds_node,
    relabelled,
    with_columns,
)
from lazyad.labelled.pandas.statistics import covariance
from lazyad.ops.joining import as_array


def is_all_numbers(table: Any) -> bool:
    return all(is_numeric(column.dtype) for column in columns_of(table))


def _is_scalar(value: Any) -> bool:
    return isinstance(value, ArrayNode | float | int | np.number) and not np.ndim(value)


def operands_for(obj: Any, operand: Any) -> list[Any]:
    """Split an unlabelled operand into what each column meets, by pandas' rules for shapes."""
    columns = len(columns_of(obj))
    if not np.ndim(operand):
        return [operand] * columns
    operand = operand if isinstance(operand, ArrayNode) else np.asarray(operand)
    if not isinstance(obj, pd.DataFrame):
        if operand.ndim > 1:
            raise ValueError(f"Data must be 1-dimensional, got an array of shape {operand.shape}")
        return [operand]
    if operand.shape not in ((columns,), (1, columns), obj.shape, (len(obj), 1)):
        raise ValueError(f"Unable to coerce shape {operand.shape} to a DataFrame of {obj.shape}")
    if operand.shape[-1] != columns:
        return [operand[:, 0]] * columns
    return list(operand.T)


def new_table(array: Any, index: Any = None, columns: Any = None) -> Any:
    """Make a Series or a DataFrame of a node, with pandas' checks of the labels."""
    filler = np.broadcast_to(0, array.shape)
    if array.ndim == 1:
        return relabelled(pd.Series(filler, index, copy=False), array)
    return relabelled(pd.DataFrame(filler, index, columns, copy=False), array)


def dot(self: Any, other: Any) -> Any:
    if isinstance(other, TABLES) and not (inner := self.axes[-1]).equals(other.index):
        if len(inner.union(other.index)) > min(len(inner), len(other.index)):
            raise ValueError("matrices are not aligned")
        other = other.reindex(inner)
    product = np.dot(array_of(self), numbers_of(array_of(other)))
    columns = other.columns if isinstance(other, pd.DataFrame) else None
    if isinstance(self, pd.DataFrame):
        return new_table(product, self.index, columns)
    return product if columns is None else new_table(product, columns)


def reflected_dot(self: Any, other: Any) -> Any:
    product = np.dot(numbers_of(other), array_of(self))
    if isinstance(self, pd.Series):
        return product if product.ndim < 2 else product.T
    return new_table(product, *([self.columns] if product.ndim == 1 else [None, self.columns]))


def to_numpy(self: Any, dtype: Any = None, copy: bool = False, na_value: Any = no_default) -> Any:
    if not holds_node(self) or not is_all_numbers(self):
        return NotImplemented
    array = array_of(self)
    if dtype is not None and not is_numeric(dtype := np.dtype(dtype)):
        return NotImplemented
    if na_value is not no_default:
        array = np.where(np.isnan(array), na_value, array)
    if copy or isinstance(self, pd.DataFrame) or dtype not in (None, array.dtype):
        return array.astype(dtype or array.dtype)
    return np.broadcast_to(array, array.shape)  # a read-only view, as pandas gives


def transpose(self: Any) -> Any:
    if not isinstance(self, pd.DataFrame) or not is_all_numbers(self):
        return NotImplemented
    return new_table(array_of(self).T, self.columns, self.index).__finalize__(self)


def _positional(self: Any, operand: Any) -> list[Any] | None:
    """Return what each column meets of an operand that needs no aligning, and else None."""
    if isinstance(operand, TABLES):
        is_aligned = operand.ndim == self.ndim and self._indexed_same(operand)
        return list(map(numbers_of, columns_of(operand))) if is_aligned else None
    is_array = isinstance(operand, ArrayNode | np.ndarray) and operand.shape == self.shape
    return operands_for(self, operand) if is_array or _is_scalar(operand) else None


def _float_columns(self: Any) -> list[Any] | None:
    columns = columns_of(self) if isinstance(self, TABLES) else [np.empty(0, object)]
    is_float = all(is_numeric(c.dtype) and c.dtype.kind == "f" for c in columns)
    return list(map(numbers_of, columns)) if is_float else None


def where(self: Any, cond: Any, other: Any = np.nan) -> Any:
    """pandas would read the condition, and so have `jit` trace again whenever it changed."""
    columns = _float_columns(self)
    conditions = columns and _positional(self, cond)
    others = columns and _positional(self, other)
    if not (columns and conditions and others) or any(
        np.result_type(c).kind != "b" for c in conditions
    ):
        return NotImplemented
    return with_columns(self, list(map(np.where, conditions, columns, others)))


def mask(self: Any, cond: Any, other: Any = np.nan) -> Any:
    return where(self, ~cond, other) if hasattr(cond, "__invert__") else NotImplemented


def clip(self: Any, lower: Any = None, upper: Any = None) -> Any:
    if _is_scalar(lower) and _is_scalar(upper):
        is_swapped = lower > upper
        if isinstance(is_swapped, ArrayNode) or is_swapped:
            lower, upper = np.where(is_swapped, upper, lower), np.where(is_swapped, lower, upper)
    columns = _float_columns(self)
    for bound, is_beyond in (lower, np.less), (upper, np.greater):
        if columns and bound is not None:
            bounds = _positional(self, bound)
            columns = bounds and [np.where(is_beyond(x, b), b, x) for x, b in zip(columns, bounds)]
    return with_columns(self, [x.copy() for x in columns]) if columns else NotImplemented


def _pairwise(self: Any, other: Any, least: int | None, ddof: int | None) -> Any:
    if isinstance(self, pd.Series):
        x, y = map(numbers_of, self.align(other, join="inner"))
        return covariance(x, y, least, ddof)
    columns = list(map(numbers_of, columns_of(self)))
    rows = [np.stack([covariance(x, y, least, ddof) for y in columns]) for x in columns]
    return new_table(np.stack(rows), self.columns, self.columns)


def series_cov(self: Any, other: Any, min_periods: Any = None, ddof: int = 1) -> Any:
    return _pairwise(self, other, min_periods, ddof)


def series_corr(self: Any, other: Any, method: str = "pearson", min_periods: Any = None) -> Any:
    return _pairwise(self, other, min_periods, None) if method == "pearson" else NotImplemented


def autocorr(self: Any, lag: int = 1) -> Any:
    return series_corr(self, self.shift(lag))


def frame_cov(self: Any, min_periods: Any = None) -> Any:
    return _pairwise(self, None, min_periods, 1) if is_all_numbers(self) else NotImplemented


def frame_corr(self: Any, method: str = "pearson", min_periods: Any = 1) -> Any:
    is_known = method == "pearson" and is_all_numbers(self)
    return _pairwise(self, None, min_periods, None) if is_known else NotImplemented


#: By each way to give the decay of `ewm`: the centre of mass that it means.
_CENTRES: dict[str, Any] = {
    "com": lambda com: com,
    "span": lambda span: (span - 1) / 2,
    "halflife": lambda halflife: 1 / np.expm1(np.log(2) / halflife),
    "alpha": lambda alpha: (1 - alpha) / alpha,
}


def ewm(self: Any, **options: Any) -> Any:
    """The decay may be a node, as it is when a smoothing factor is fitted."""
    name = next((key for key in _CENTRES if isinstance(options.get(key), ArrayNode)), None)
    if name is None or "times" in options:
        return NotImplemented
    centre = _CENTRES[name](as_array(options[name]))
    if not (centre >= 0) & np.isfinite(centre):
        raise ValueError(f"{name} is out of its range")
    window = self.ewm(**{**options, name: 1.0})
    vars(window).update({name: options[name], "_com": centre})
    return window


def isna(obj: Any) -> Any:
    return np.isnan(obj) if isinstance(obj, ArrayNode) else NotImplemented


def notna(obj: Any) -> Any:
    return ~np.isnan(obj) if isinstance(obj, ArrayNode) else NotImplemented


def to_numeric(arg: Any, errors: str = "raise") -> Any:
    return arg.copy() if isinstance(arg, ArrayNode | pd.Series) else NotImplemented


def select_dtypes(self: Any, include: Any = None, exclude: Any = None) -> Any:
    empty = {
        k: np.empty(0, c.data.dtype) if type(c) is NodeArray else c[:0]
        for k, c in enumerate(columns_of(self))
    }
    return self.iloc[:, list(pd.DataFrame(empty).select_dtypes(include, exclude).columns)]


def _selecting(name: str) -> Any:
    """Let pandas choose the rows from the ranks of the values, and take them from the values."""

    def select(self: Any, *args: Any, **kwargs: Any) -> Any:
        ranks = changed(self, lambda c: c._values_for_argsort() if type(c) is NodeArray else c)
        return self.take(getattr(ranks.reset_index(drop=True), name)(*args, **kwargs).index)

    return select


#: By the function that each stands in for.
OVERRIDES: dict[Any, Any] = {
    pd.Series.cov: series_cov,
    pd.Series.corr: series_corr,
    pd.Series.autocorr: autocorr,
    pd.DataFrame.cov: frame_cov,
    pd.DataFrame.corr: frame_corr,
    pd.DataFrame.transpose: transpose,
    pd.DataFrame.select_dtypes: select_dtypes,
    pd.isna: isna,
    pd.notna: notna,
    pd.to_numeric: to_numeric,
}
for _kind in TABLES:
    OVERRIDES[_kind.ewm] = ewm
    OVERRIDES |= {getattr(_kind, name): _selecting(name) for name in ("nlargest", "nsmallest")}
    OVERRIDES |= {_kind.dot: dot, _kind.__matmul__: dot, _kind.__rmatmul__: reflected_dot}
    OVERRIDES |= {_kind.to_numpy: to_numpy, _kind.where: where, _kind.mask: mask, _kind.clip: clip}
