"""Nodes in pandas' Series and DataFrames. A column holds one through an extension array."""

import inspect
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pandas as pd

from lazyad.graph.handles import ArrayNode
from lazyad.labelled import boundary
from lazyad.labelled.boundary import METHODS, on_arrays, ufunc_and_method, unless_constant
from lazyad.labelled.pandas import methods
from lazyad.labelled.pandas.arrays import LABELLED, numbers_of
from lazyad.labelled.pandas.calls import call
from lazyad.labelled.pandas.columns import (
    TABLES,
    array_of,
    columns_of,
    holds_node,
    live,
    parts,
    relabelled,
    settled,
    with_columns,
)

__all__ = ["CONTAINERS", "apply", "holds_node", "live", "parts", "relabelled", "unwrapped"]

CONTAINERS = LABELLED

#: pandas runs these ufuncs as operators, which treat a NumPy scalar as a Python number.
_OPERATORS = {np.add: operator.add, np.subtract: operator.sub, np.multiply: operator.mul}
_OPERATORS |= {np.divide: operator.truediv, np.power: operator.pow}


def unwrapped(obj: Any) -> Any:
    found = methods.to_numpy(obj) if isinstance(obj, LABELLED) else array_of(obj)
    return found if isinstance(found, ArrayNode) else obj


def apply(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    ufunc, method = ufunc_and_method(function)
    if ufunc is not None and method == "__call__":
        return _ufunc(ufunc, args, dict(kwargs))
    is_table = bool(args) and isinstance(args[0], TABLES)
    if is_table and function is np.clip and len(args) == 3:
        return call(type(args[0]).clip, "clip", args, dict(kwargs))
    if is_table and (function in METHODS or method in ("reduce", "accumulate")):
        return call(inspect.unwrap(function), function.__name__, args, dict(kwargs))
    return on_arrays(function, args, kwargs, array_of, relabelled)


def _ufunc(ufunc: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    if (out := kwargs.pop("out", None)) is not None:
        result = _ufunc(ufunc, args, kwargs)
        if "where" in kwargs or len(out) > 1 or isinstance(out[0], LABELLED):
            raise boundary.refusal(f"{ufunc.__name__} with out=", "Assign its result instead.")
        np.copyto(out[0], array_of(result))
        return result
    args = [unless_constant(arg) for arg in args]
    tables = [arg for arg in args if isinstance(arg, LABELLED)]
    if not boundary.has_node(args):
        return ufunc(*args, **kwargs)
    if ufunc is np.matmul and any(isinstance(table, TABLES) for table in tables):
        is_left = isinstance(args[0], TABLES)
        return methods.dot(*args) if is_left else methods.reflected_dot(*args[::-1])
    if not tables or ufunc.signature:
        return ufunc(*map(array_of, args), **kwargs)
    if len(tables) > 1:
        return _aligned(ufunc, args, kwargs)
    return _by_column(ufunc, tables[0], args, kwargs)


def _aligned(ufunc: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Leave the aligning to pandas, which has to be kept from making arrays of two DataFrames."""
    if ufunc in _OPERATORS and not kwargs:
        return settled(_OPERATORS[ufunc](*args))
    if len(args) != 2 or not all(isinstance(arg, pd.DataFrame) for arg in args):
        return call(ufunc, ufunc.__name__, args, kwargs)
    if not args[0]._indexed_same(args[1]):
        return call(ufunc, ufunc.__name__, args, kwargs)
    return _by_column(ufunc, args[0], [args[0], array_of(args[1])], kwargs)


def _by_column(ufunc: Any, table: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    columns = list(map(numbers_of, columns_of(table)))
    operands = [columns if arg is table else methods.operands_for(table, arg) for arg in args]
    # pandas' operators do not warn.
    with np.errstate(all="ignore" if ufunc.nin > 1 else None):
        results = [ufunc(*row, **kwargs) for row in zip(*operands)]
    if ufunc in _OPERATORS and not any(np.ndim(arg) for arg in args if arg is not table):
        is_narrow = [
            c.dtype == np.float32 and r.dtype.kind == "f" for c, r in zip(columns, results)
        ]
        results = [r.astype(np.float32) if narrow else r for r, narrow in zip(results, is_narrow)]
    outputs = [results] if ufunc.nout == 1 else list(zip(*results))
    tables = [settled(with_columns(table, output)) for output in outputs]
    return tables[0] if ufunc.nout == 1 else tuple(tables)
