"""The extension array through which a pandas column holds a node.

pandas does its aligning, indexing, merging and grouping with `take` and its kin, so those follow
the graph with no code here. What pandas would do in compiled code, the array does in NumPy. Values
reach pandas as plain numbers only for decisions (an order, a mask), and each such read is guarded.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from numbers import Number
from typing import Any, NoReturn

import numpy as np
import pandas as pd
from pandas.api.extensions import ExtensionArray, ExtensionDtype, no_default, take
from pandas.api.indexers import check_array_indexer
from pandas.api.types import pandas_dtype
from pandas.core.arraylike import OpsMixin

from lazyad.errors import ConversionError, UnsupportedError, located
from lazyad.graph.arrays import detached
from lazyad.graph.handles import ArrayNode, CachedNode, wrap
from lazyad.graph.record import capture, read
from lazyad.graph.state import local
from lazyad.labelled.pandas.statistics import Groups, Whole, accumulated, inexact, statistic
from lazyad.ops.gradient_free import carries_gradient

LABELLED = pd.Series, pd.DataFrame, pd.Index


class Element(CachedNode):
    """A scalar node that NumPy does not try to convert, so pandas can pass it on as an object."""

    __slots__ = ()

    @property
    def __array__(self) -> NoReturn:
        raise AttributeError("__array__")


def as_element(value: Any) -> Any:
    """Outside a scope a node stays as it is, as nothing would gather the objects up again."""
    if not (isinstance(value, ArrayNode) and local.state.scope):
        return value
    element = Element()
    element.node, element.layout = value.node, None
    return element


_gives_objects = ContextVar("gives_objects", default=False)


@contextmanager
def giving_objects(is_allowed: bool) -> Iterator[None]:
    """Let a column become an array of objects, where pandas only gathers a callback's results."""
    token = _gives_objects.set(is_allowed)
    try:
        yield
    finally:
        _gives_objects.reset(token)


def decided(value: Any) -> Any:
    """Return a node's value, for pandas to take a decision on."""
    return detached(read(value, outside_too=True)) if isinstance(value, ArrayNode) else value


def is_numeric(dtype: Any) -> bool:
    return isinstance(dtype, NodeDtype) or (isinstance(dtype, np.dtype) and dtype.kind in "fiubc")


def numbers_of(data: Any) -> Any:
    """Return a column, a list or a scalar as a node, an ndarray or a number."""
    if isinstance(data, pd.Series | pd.Index):
        data = data.array
    if isinstance(data, NodeArray):
        return data.data
    if isinstance(data, ArrayNode | Number | np.generic):
        return data
    if data is None:
        return np.nan
    if isinstance(data, ExtensionArray) and data.dtype.na_value is pd.NA and data.isna().any():
        raise UnsupportedError(
            located(
                f"this {data.dtype} column has pd.NA in it, which a node cannot hold",
                "Convert it with .astype(float), which marks missing values as NaN.",
            )
        )
    if isinstance(data, list | tuple):
        return _gathered(data)
    array = np.asarray(data)
    return _gathered(array) if array.dtype == object and array.ndim == 1 else array


def _gathered(items: Any) -> Any:
    """Make one array of numbers and scalar nodes."""
    rows = [row for row, item in enumerate(items) if issubclass(type(item), ArrayNode)]
    rest = [np.nan if item is None else item for item in items]
    for row in rows:
        rest[row] = items[row].dtype.type(0)
    numbers = np.array(rest)
    if not is_numeric(numbers.dtype):
        raise TypeError("a column that holds nodes can hold only numbers")
    if not rows:
        return numbers
    nodes = np.stack([items[row] for row in rows])
    if len(rows) == len(numbers):
        return nodes
    found = wrap(capture(numbers))
    found[np.array(rows)] = nodes
    return found


class NodeDtype(ExtensionDtype):  # type: ignore[misc]
    """The dtype of a column that holds a node. As with NumPy's floats, NaN marks a gap."""

    _metadata = ("numpy_dtype",)
    _is_numeric = True
    na_value = np.nan

    def __init__(self, numpy_dtype: Any) -> None:
        self.numpy_dtype = np.dtype(numpy_dtype)

    name = property(lambda self: f"node[{self.numpy_dtype}]")
    kind = property(lambda self: self.numpy_dtype.kind)
    itemsize = property(lambda self: self.numpy_dtype.itemsize)
    type = property(lambda self: self.numpy_dtype.type)
    _is_boolean = property(lambda self: self.kind == "b")

    @classmethod
    def construct_array_type(cls) -> Any:
        return NodeArray

    @classmethod
    def construct_from_string(cls, string: str) -> NoReturn:
        raise TypeError(f"Cannot construct a 'NodeDtype' from '{string}'")

    def _get_common_dtype(self, dtypes: Sequence[Any]) -> "NodeDtype | None":
        if not all(map(is_numeric, dtypes)) or len({dtype.kind == "b" for dtype in dtypes}) > 1:
            return None
        return NodeDtype(np.result_type(*map(numpy_dtype, dtypes)))


def numpy_dtype(dtype: Any) -> Any:
    return dtype.numpy_dtype if isinstance(dtype, NodeDtype) else dtype


class NodeArray(OpsMixin, ExtensionArray):  # type: ignore[misc]
    """A column of numbers. `data` is a node, or an ndarray until a node is stored in it."""

    __array_priority__ = 1000

    def __init__(self, data: Any) -> None:
        self.data = data

    dtype = property(lambda self: NodeDtype(self.data.dtype))
    nbytes = property(lambda self: self.data.nbytes)

    def __len__(self) -> int:
        return len(self.data)

    # Making and arranging

    @classmethod
    def _from_sequence(cls, scalars: Any, *, dtype: Any = None, copy: bool = False) -> "NodeArray":
        data = numbers_of(scalars)
        # As in a plain column, integers make way for a NaN or a fraction.
        if dtype is not None and (dtype.kind in "fc" or not len(data)):
            data = data.astype(numpy_dtype(dtype), copy=False)
        return cls(data.copy())

    def _cast_pointwise_result(self, values: Any) -> Any:
        objects = np.fromiter(values, object, len(values))
        if any(isinstance(value, ArrayNode) for value in objects):
            return objects  # gathered once pandas has returned
        return pd.Series(objects).infer_objects()._values

    @classmethod
    def _concat_same_type(cls, to_concat: Sequence["NodeArray"]) -> "NodeArray":
        return cls(np.concatenate([part.data for part in to_concat]))

    def copy(self) -> "NodeArray":
        return NodeArray(self.data.copy())

    def _key(self, key: Any) -> Any:
        if isinstance(key, tuple):
            (key,) = [item for item in key if item is not ...] or [slice(None)]
        return check_array_indexer(self, decided(key))

    def __getitem__(self, key: Any) -> Any:
        found = self.data[self._key(key)]
        return NodeArray(found) if found.ndim else as_element(found)

    def __setitem__(self, key: Any, value: Any) -> None:
        value = numbers_of(value)
        if not np.can_cast(np.result_type(self.data.dtype, value), self.data.dtype, "same_kind"):
            raise TypeError(f"Invalid value for dtype '{self.data.dtype}'")
        if isinstance(value, ArrayNode) and not isinstance(self.data, ArrayNode):
            self.data = wrap(capture(self.data))
        self.data[self._key(key)] = value

    def __iter__(self) -> Iterator[Any]:
        return map(as_element, self.data)

    def take(self, indices: Any, *, allow_fill: bool = False, fill_value: Any = None) -> Any:
        indices = np.asarray(indices, np.intp)
        rows = take(np.arange(len(self)), indices, allow_fill=allow_fill, fill_value=-1)
        if (is_found := rows >= 0).all():
            return NodeArray(self.data[rows])
        padded = self.data if len(self) else np.zeros(1, self.data.dtype)
        return NodeArray(padded[rows])._where(is_found, fill_value)

    def shift(self, periods: int = 1, fill_value: Any = None) -> Any:
        rows = np.arange(len(self)) - periods
        rows[(rows < 0) | (rows >= len(self))] = -1
        return self.take(rows, allow_fill=True, fill_value=fill_value)

    def _where(self, mask: Any, value: Any) -> Any:
        value = numbers_of(value)
        if self.dtype.kind == "b" and np.result_type(value).kind != "b":
            objects = decided(self.data).astype(object)  # as pandas mixes booleans and numbers
            return pd.arrays.NumpyExtensionArray(np.where(mask, objects, value))
        return NodeArray(np.where(mask, self.data, value))

    def fillna(
        self, value: Any = None, limit: int | None = None, copy: bool = True, **pandas2: Any
    ) -> Any:
        if pandas2.get("method"):
            return super().fillna(None, limit=limit, **pandas2)
        gaps = np.isnan(self.data)
        return self._where(~(gaps if limit is None else gaps & (np.cumsum(gaps) <= limit)), value)

    def interpolate(self, *, method: str, axis: int, index: Any, copy: bool, **options: Any) -> Any:
        if method not in ("linear", "time", "index", "values"):
            raise NotImplementedError(method)
        if (gaps := self.isna()).all() or not gaps.any():
            return self.copy()
        # pandas says which gaps its limits let it fill.
        options = {key: value for key, value in options.items() if key.startswith("limit")}
        trial = pd.Series(np.where(gaps, np.nan, 0), index).interpolate(method, **options)
        places = np.arange(len(self)) if method == "linear" else np.asarray(index)
        places = places.view(np.int64) if places.dtype.kind in "mM" else places
        known = np.flatnonzero(~gaps)[np.argsort(places[~gaps])]
        filled = np.interp(places, places[known], self.data[known]).astype(self.data.dtype)
        return self._where(~(gaps & trial.notna().to_numpy()), filled)

    # Leaving

    def astype(self, dtype: Any, copy: bool = True) -> Any:
        if is_numeric(dtype := pandas_dtype(dtype)):
            return NodeArray(self.data.astype(numpy_dtype(dtype), copy=copy))
        if dtype == np.dtype(object):
            return np.asarray(self, object)
        return pd.Series(np.asarray(self)).astype(dtype)._values

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if not isinstance(self.data, ArrayNode) or self.dtype.kind not in "fc":
            return np.array(decided(self.data), dtype)
        if _gives_objects.get() if dtype is None else np.dtype(dtype) == object:
            objects = np.fromiter(self, object, len(self))
            objects[self.isna()] = np.nan  # pandas would not know a node for a missing value
            return objects
        if carries_gradient(self.data):
            raise ConversionError(
                located(
                    "turning this pandas column into a plain array would lose its gradient",
                    "Inside a transform or lazyad.trace(), .to_numpy() gives the node.\n"
                    "To drop the gradient on purpose, use lazyad.no_grad().",
                )
            )
        return np.array(self.data, dtype)

    def to_numpy(self, dtype: Any = None, copy: bool = False, na_value: Any = no_default) -> Any:
        has_gaps = na_value is not no_default and self.dtype.kind in "fc"
        return np.asarray(self.fillna(na_value) if has_gaps else self, dtype)

    def _formatter(self, boxed: bool = False) -> Callable[[Any], str]:
        return str

    # Decisions

    def isna(self) -> Any:
        return (
            decided(np.isnan(self.data)) if self.dtype.kind in "fc" else np.zeros(len(self), bool)
        )

    def _values_for_argsort(self) -> Any:
        # Ranks change far less often than values, so a guard on them lasts.
        return np.where(
            self.isna(), np.nan, decided(np.searchsorted(np.sort(self.data), self.data))
        )

    def _values_for_factorize(self) -> tuple[Any, Any]:
        return decided(self.data), np.nan

    def factorize(self, use_na_sentinel: bool = True) -> tuple[Any, Any]:
        codes, _ = pd.factorize(self._values_for_argsort(), use_na_sentinel=use_na_sentinel)
        found, firsts = np.unique(codes, return_index=True)
        uniques = self.data[firsts[found >= 0]]
        return codes, NodeArray(uniques if self.dtype.kind in "fc" else decided(uniques))

    def unique(self) -> Any:
        return self.factorize(use_na_sentinel=False)[1]

    def duplicated(self, keep: Any = "first") -> Any:
        return pd.Index(self._values_for_argsort()).duplicated(keep)

    def isin(self, values: Any) -> Any:
        return pd.Index(decided(self.data)).isin(values)

    def searchsorted(self, value: Any, side: Any = "left", sorter: Any = None) -> Any:
        return np.searchsorted(self.data, numbers_of(value), side, sorter)

    # Arithmetic

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if any(isinstance(operand, LABELLED) for operand in inputs):
            return NotImplemented
        if "out" in kwargs or method == "at":
            return super().__array_ufunc__(ufunc, method, *inputs, **kwargs)
        return as_column(getattr(ufunc, method)(*map(numbers_of, inputs), **kwargs))

    def _arith_method(self, other: Any, op: Any) -> Any:
        return as_column(op(self.data, numbers_of(other)))

    _cmp_method = _logical_method = _arith_method

    def __neg__(self) -> Any:
        return NodeArray(~self.data if self.dtype.kind == "b" else -self.data)

    def __pos__(self) -> Any:
        return self.copy()

    def __abs__(self) -> Any:
        return NodeArray(abs(self.data))

    def __invert__(self) -> Any:
        return NodeArray(~self.data)

    def round(self, decimals: int = 0, *args: Any, **kwargs: Any) -> Any:
        return NodeArray(np.round(self.data, decimals))

    # Statistics

    def _reduce(self, name: str, *, keepdims: bool = False, **options: Any) -> Any:
        if name in ("argmin", "argmax"):
            found = np.intp(getattr(self, name)(options.get("skipna", True)))
        else:
            found = statistic(name, Whole(len(self)), self.data, **_settings(options))
        return NodeArray(np.reshape(found, 1)) if keepdims else as_element(found)

    def any(self, *, skipna: bool = True, **kwargs: Any) -> Any:
        return self._reduce("any", skipna=skipna)

    def all(self, *, skipna: bool = True, **kwargs: Any) -> Any:
        return self._reduce("all", skipna=skipna)

    def argmin(self, skipna: bool = True) -> Any:
        return self._position_of("min", skipna)

    def argmax(self, skipna: bool = True) -> Any:
        return self._position_of("max", skipna)

    def _position_of(self, name: str, skipna: bool) -> Any:
        return getattr(pd.Series(self._marks(name, Whole(len(self)))), f"arg{name}")(skipna=skipna)

    def _marks(self, name: str, segments: Whole) -> Any:
        """Return plain data that has its extremes and its gaps where this column has."""
        is_extreme = decided(self.data == segments.spread(statistic(name, segments, self.data)))
        return np.where(self.isna(), np.nan, is_extreme == (name == "max"))

    def _accumulate(self, name: str, *, skipna: bool = True, **kwargs: Any) -> Any:
        return NodeArray(accumulated(name, Whole(len(self)), self.data, skipna))

    def _quantile(self, qs: Any, interpolation: str) -> Any:
        whole = Whole(len(self))
        found = [
            statistic("quantile", whole, self.data, q=q, interpolation=interpolation) for q in qs
        ]
        return NodeArray(np.stack(found))

    def _groupby_op(self, *, how: str, ngroups: int, ids: Any, **options: Any) -> Any:
        # Rows whose key is missing form a last group, which is dropped.
        groups = Groups(np.where(ids < 0, ngroups, ids), ngroups + 1)
        if how.startswith("cum"):
            found = NodeArray(accumulated(how, groups, self.data, options.get("skipna", True)))
            return found._where(ids >= 0, np.nan) if (ids < 0).any() else found
        if how not in ("first", "last", "rank", "idxmin", "idxmax"):
            return NodeArray(statistic(how, groups, self.data, **_settings(options))[:-1])
        if how in ("first", "last"):
            plain = np.where(self.isna(), np.nan, np.arange(len(self)))
            if not options.get("skipna", True):
                plain = np.arange(len(self), dtype=float)
        else:
            plain = self._values_for_argsort() if how == "rank" else self._marks(how[3:], groups)
        found = pd.array(plain, "Float64")._groupby_op(how=how, ngroups=ngroups, ids=ids, **options)
        if how in ("first", "last"):
            return self.take(found.to_numpy(np.intp, na_value=-1), allow_fill=True)
        return found.to_numpy(float, na_value=np.nan) if how == "rank" else np.asarray(found)

    def _groupby_quantile(
        self, *, qs: Any, interpolation: str, ngroups: int, starts: Any, ends: Any, **rest: Any
    ) -> Any:
        # The rows come sorted by group, and those without one come first.
        groups = Groups(np.repeat(np.arange(ngroups), ends - starts), ngroups)
        x = inexact(self.data[len(self) - len(groups.ids) :])
        if interpolation == "nearest":  # ties are broken otherwise than in a whole column
            raise NotImplementedError(interpolation)
        found = [statistic("quantile", groups, x, q=q, interpolation=interpolation) for q in qs]
        return NodeArray(np.stack(found, 1).ravel())


def _settings(options: dict[str, Any]) -> dict[str, Any]:
    return {key: options[key] for key in ("skipna", "min_count", "ddof") if key in options}


def as_column(result: Any) -> Any:
    if isinstance(result, tuple):
        return tuple(map(as_column, result))
    return NodeArray(result) if np.ndim(result) == 1 else result
