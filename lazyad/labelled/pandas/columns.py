"""Putting nodes into pandas objects, and taking them out.

A column is a NodeArray only while it holds a node that can vary. Every other column stays as pandas
made it, so all of pandas works on it at full speed.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import DataFrameGroupBy, Resampler, SeriesGroupBy

from lazyad.frontend import promotion
from lazyad.frontend.promotion import is_promoted
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.labelled.boundary import (
    Rebuild,
    is_constant,
    mapped,
    refusal,
    unless_constant,
    unless_stacked,
)
from lazyad.labelled.pandas.arrays import (
    Element,
    NodeArray,
    as_element,
    decided,
    is_numeric,
    numbers_of,
    numpy_dtype,
)
from lazyad.labelled.pandas.windows import WINDOWS
from lazyad.ops.joining import as_array

TABLES = pd.Series, pd.DataFrame
INDEXERS = tuple(type(getattr(pd.Series(), name)) for name in ("loc", "iloc", "at", "iat"))
#: These work on a table, which they keep as `.obj`.
VIEWERS = SeriesGroupBy, DataFrameGroupBy, Resampler, *WINDOWS, *INDEXERS


def holds_node(obj: Any) -> bool:
    if isinstance(obj, VIEWERS):
        return holds_node(obj.obj) or isinstance(
            getattr(obj, "__dict__", {}).get("_com"), ArrayNode
        )
    if isinstance(obj, pd.DataFrame):
        return any(type(block.values) is NodeArray for block in obj._mgr.blocks)
    if isinstance(obj, pd.Series | pd.Index):
        return not isinstance(obj, pd.MultiIndex | pd.RangeIndex) and type(obj._values) is NodeArray
    return type(obj) is NodeArray


def columns_of(obj: Any) -> list[Any]:
    if isinstance(obj, pd.DataFrame):
        return list(obj._iter_column_arrays())
    return [obj if type(obj) is NodeArray else obj._values]


def with_columns(obj: Any, columns: Sequence[Any]) -> Any:
    """Return an object with the labels of `obj` and these columns, which may be nodes."""
    columns = [NodeArray(c) if isinstance(c, ArrayNode) else c for c in columns]
    if isinstance(obj, pd.DataFrame):
        table = obj._constructor(dict(enumerate(columns)), obj.index, copy=False)
        table.columns = obj.columns
        return table.__finalize__(obj)
    if isinstance(obj, pd.Series):
        return obj._constructor(columns[0], obj.index, name=obj.name, copy=False).__finalize__(obj)
    return pd.Index(columns[0], name=obj.name) if isinstance(obj, pd.Index) else columns[0]


def changed(obj: Any, change: Callable[[Any], Any]) -> Any:
    """Return a table with each column passed through `change`, and the same if none changes."""
    old = columns_of(obj)
    new = [change(column) for column in old]
    if all(a is b for a, b in zip(old, new)):
        return obj
    if not isinstance(obj, pd.DataFrame):
        return with_columns(obj, new)
    table = obj.copy(deep=False)  # pandas keeps track of the columns that are shared
    for position, column in enumerate(new):
        if column is not old[position]:
            table.isetitem(position, column)
    return table


def live(obj: Any) -> Any:
    if isinstance(obj, TABLES) and any(is_promoted(block.values) for block in obj._mgr.blocks):
        obj._mgr = changed(
            obj, lambda c: NodeArray(promotion.live(c)) if is_promoted(c) else c
        )._mgr
    return obj


def copy_of_viewer(viewer: Any, table: Any, kind: Any = None) -> Any:
    if isinstance(viewer, INDEXERS):
        return getattr(table, viewer.name)
    copy = object.__new__(kind or type(viewer))
    vars(copy).update(vars(viewer), obj=table, _cache={})
    return copy


def parts(obj: Any) -> tuple[list[Any], Rebuild]:
    """Take the nodes out of a table, as one array if all its columns have one dtype."""
    if isinstance(obj, VIEWERS):
        arrays, rebuild_table = parts(obj.obj)
        return arrays, lambda found: copy_of_viewer(obj, rebuild_table(found))
    if isinstance(obj, TABLES) and any(map(holds_node, obj.axes)):
        raise refusal("an index", "Keep those values in a column, with .reset_index().")
    columns = columns_of(obj)
    labels = with_columns(obj, [np.broadcast_to(0, len(obj))] * len(columns))
    if len({numpy_dtype(column.dtype) for column in columns}) == 1:
        arrays = [array_of(obj)]
        return arrays, unless_stacked(arrays, lambda found: relabelled(labels, found[0]))
    rest = [None if type(column) is NodeArray else column.copy() for column in columns]
    arrays = [column.data for column in columns if type(column) is NodeArray]

    def rebuild(found: Sequence[Any]) -> Any:
        if any(np.ndim(array) != 1 for array in found):
            raise refusal("stacking tables of several dtypes", "Return the table's .to_numpy().")
        queue = iter(found)
        return with_columns(labels, [next(queue) if c is None else c.copy() for c in rest])

    return arrays, rebuild


def array_of(obj: Any) -> Any:
    """Return what np.asarray would for a pandas object, and anything else as it is."""
    if not isinstance(obj, (*TABLES, pd.Index, pd.api.extensions.ExtensionArray)):
        return obj
    if not holds_node(obj):
        return np.asarray(obj)
    columns = columns_of(obj)
    if not all(is_numeric(column.dtype) for column in columns):
        return obj.to_numpy(object)
    arrays = [numbers_of(column) for column in columns]
    return np.stack(arrays).T if isinstance(obj, pd.DataFrame) else arrays[0]


def relabelled(obj: Any, array: Any) -> Any:
    """Undo `array_of`."""
    return with_columns(obj, list(array.T) if isinstance(obj, pd.DataFrame) else [array])


def entered(value: Any) -> Any:
    """Return a value in the form that pandas can take."""
    value = unless_constant(value)
    if not isinstance(value, ArrayNode):
        return value
    if value.dtype.kind not in "fc":
        return decided(value)  # it is likely to be a key or a mask
    if not value.ndim:
        return as_element(as_array(value)[()])
    if value.ndim == 1:
        return NodeArray(value.copy())
    rows = [np.asarray(NodeArray(row), object) for row in value.reshape(-1, value.shape[-1])]
    return np.array(rows, object).reshape(value.shape)


def receptive(table: Any) -> Any:
    """Return the table with numeric columns that a node can be stored in."""

    def promote(column: Any) -> Any:
        is_number = type(column) is np.ndarray and column.dtype.kind in "fiuc"
        return NodeArray(column.copy()) if is_number else column

    return changed(table, promote)


def _settled_column(column: Any) -> Any:
    if type(column) is NodeArray:
        if isinstance(column.data, ArrayNode) and not is_constant(column.data):
            return column
        return np.array(unless_constant(column.data))
    if type(column) is not np.ndarray or column.dtype != object:
        return column
    kinds = set(map(type, column))
    has_nodes = any(issubclass(kind, ArrayNode) for kind in kinds)
    if not has_nodes or not all(issubclass(kind, _NUMBERS) for kind in kinds):
        return column
    if any(isinstance(item, ArrayNode) and item.ndim for item in column):
        return column
    return _settled_column(NodeArray(numbers_of(column)))


_NUMBERS = ArrayNode, float, int, complex, np.number, type(None)


def _settled_leaf(value: Any) -> Any:
    if type(value) is Element:
        return wrap(value.node)
    if type(value) is NodeArray:
        return value.data
    return changed(value, _settled_column) if isinstance(value, TABLES) else value


def settled(result: Any) -> Any:
    """Return a result of pandas' in the form for the user: nodes gathered, constants plain."""
    return mapped(_settled_leaf, result)
