"""Calls of pandas' functions and methods inside a scope.

Each public one is wrapped in the same way. Nodes among the arguments become extension arrays,
pandas runs as it is, and nodes that it has put into columns of objects are gathered again.
"""

import inspect
import sys
from collections.abc import Mapping, Sequence
from functools import partial, wraps
from types import FunctionType
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.types import pandas_dtype

from lazyad.dispatch.replacements import replaces
from lazyad.errors import LazyadError, UnsupportedError, is_own, located
from lazyad.frontend import routed
from lazyad.frontend.foreign import call_as_it_is
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import plain
from lazyad.labelled.boundary import (
    IN_PLACE,
    Function,
    called_back,
    has_node,
    is_callback,
    leaves_of,
    mapped,
    needed_plain_array,
    public_functions,
    refusal,
    unless_constant,
    with_nodes,
)
from lazyad.labelled.pandas import methods
from lazyad.labelled.pandas.arrays import giving_objects, is_numeric, numpy_dtype
from lazyad.labelled.pandas.columns import (
    INDEXERS,
    TABLES,
    VIEWERS,
    copy_of_viewer,
    entered,
    holds_node,
    receptive,
    relabelled,
    settled,
)
from lazyad.labelled.pandas.windows import WINDOWS, differentiable
from lazyad.ops.gradient_free import carries_gradient

#: These put their other arguments into the columns of the first.
_FILLING = frozenset({"align", "clip", "combine_first", "fillna", "mask", "reindex", "replace"})
_FILLING |= {"shift", "update", "where", "__setitem__"}
#: These call whatever they are given, a class or a callable object too.
_MAPPING = frozenset({"agg", "aggregate", "apply", "combine", "map", "transform"})
_WRITING = frozenset({"__setitem__", "__setattr__", "insert", "isetitem", "update", *IN_PLACE})
_REMEDY = (
    "Write that step with NumPy's functions on .to_numpy(), which gives the node, and put the\n"
    "labels back with pd.Series(result, index=...). docs/labelled.md lists what works as it is."
)


def _is_callback(name: str, value: Any) -> bool:
    is_called = name in _MAPPING and callable(value) and not isinstance(value, np.ufunc)
    return is_called or is_callback(value)


def _argument(name: str, value: Any) -> Any:
    if _is_callback(name, value):
        return giving_objects(False)(called_back(value, settled, partial(mapped, entered)))
    return entered(value)


def _labelled_like(table: Any, name: str, args: Sequence[Any], value: Any) -> Any:
    """Label a matrix that goes with a DataFrame, so that it is not taken apart into elements."""
    if not (isinstance(value, ArrayNode) and value.ndim == 2 and value.dtype.kind in "fc"):
        return value
    if name == "__setitem__":
        fits = type(args[1]) is list and value.shape == (len(table), len(args[1]))
        is_labels = fits and all(isinstance(key, str) for key in args[1])
        return methods.new_table(value.copy(), table.index, args[1]) if is_labels else value
    return relabelled(table, value.copy()) if value.shape == table.shape else value


def _shares_writes() -> bool:
    """Before pandas 3 a write shows in views, which a new column that holds a node would leave."""
    return int(pd.__version__.partition(".")[0]) < 3 and pd.options.mode.copy_on_write is not True


def _prepared(name: str, args: Sequence[Any], kwargs: Mapping[str, Any], is_write: bool) -> Any:
    first, rest = (args[0], tuple(args[1:])) if args else (None, ())
    table: Any = first.obj if isinstance(first, INDEXERS) else first
    if isinstance(first, pd.DataFrame):
        rest, kwargs = mapped(partial(_labelled_like, first, name, args), (rest, kwargs))
    rest, kwargs = mapped(partial(_argument, name), (rest, kwargs))
    replaces_columns = name == "__setitem__" and isinstance(first, pd.DataFrame)
    replaces_columns = replaces_columns and isinstance(rest[0], str | int | tuple)
    may_fill = name in _FILLING and isinstance(table, TABLES) and not replaces_columns
    if may_fill and (has_node((rest, kwargs)) or any(map(callable, leaves_of((rest, kwargs))))):
        if is_write and _shares_writes():
            cause = "pandas 2 shows this write in views too, which cannot hold a node"
            raise UnsupportedError(located(cause, "Set pd.options.mode.copy_on_write = True."))
        if is_write:
            table._mgr = receptive(table)._mgr
        else:
            first = receptive(table)
    elif isinstance(first, WINDOWS) and (holds_node(first) or name == "apply"):
        kind: Any = type(first)
        first = copy_of_viewer(first, first.obj, differentiable(kind))
    else:
        first = mapped(entered, first)
    return ((first, *rest) if args else ()), kwargs


def call(original: Function, name: str, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    """Call one of pandas' functions or methods, on arguments that may be or hold nodes."""
    args, kwargs = mapped(unless_constant, (tuple(args), kwargs))
    calls_back = any(_is_callback(name, leaf) for leaf in leaves_of((args[1:], kwargs)))
    if not (calls_back or has_node((args, kwargs))):
        return call_as_it_is(original, args, kwargs)
    if original in methods.OVERRIDES and not calls_back:
        found = _overridden(methods.OVERRIDES[original], args, kwargs)
        if found is not NotImplemented:
            return found
    is_write = name in _WRITING or kwargs.get("inplace") is True
    target = (args[0].obj if isinstance(args[0], INDEXERS) else args[0]) if is_write else None
    try:
        given, options = _prepared(name, args, kwargs, is_write)
        if isinstance(given[0] if given else None, WINDOWS):
            original = getattr(type(given[0]), name)
        with giving_objects(name in _MAPPING):
            result = call_as_it_is(original, given, options)
    except Exception as error:
        is_repeatable = not (calls_back or is_write)
        return _after_failure(error, original, name, args, kwargs, is_repeatable)
    finally:
        if isinstance(target, TABLES):
            target._mgr = settled(target)._mgr
    return settled(result)


def _overridden(override: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    try:
        inspect.signature(override).bind(*args, **kwargs)
    except TypeError:
        return NotImplemented
    with np.errstate(all="ignore"):
        found = override(*args, **kwargs)
    return found if found is NotImplemented else settled(found)


def _after_failure(
    error: Exception,
    original: Function,
    name: str,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    is_repeatable: bool,
) -> Any:
    """Raise pandas' own error if a plain call would, and otherwise say what lazyad lacks."""
    is_conversion = needed_plain_array(error)
    if is_repeatable and (is_conversion or not isinstance(error, LazyadError)):
        nodes = []

        def value_of(node: Any) -> Any:
            nodes.append(node)
            return plain(node)

        try:
            result = call_as_it_is(original, *with_nodes(value_of, (args, kwargs)))
        except Exception as own:
            raise own from None
        if not any(map(carries_gradient, nodes)):
            return result
    elif isinstance(error, LazyadError) or not (
        is_conversion or type(error) is NotImplementedError
    ):
        raise error
    owner = f"{type(args[0]).__name__}." if "." in original.__qualname__ and args else ""
    raise refusal(f"pandas' {owner}{name}", _REMEDY) from error


def _wrap(original: Function, name: str) -> None:
    @replaces(original)
    @wraps(original, assigned=("__name__", "__qualname__"), updated=())
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return call(original, name, args, kwargs)


def _wrap_constructor(kind: Any) -> None:
    signature = inspect.signature(kind)

    @replaces(kind)
    def construct(*args: Any, **kwargs: Any) -> Any:
        args, kwargs = mapped(unless_constant, (args, kwargs))
        if not has_node((args, kwargs)):
            return call_as_it_is(kind, args, kwargs)
        given = signature.bind(*args, **kwargs).arguments
        data, dtype = given.pop("data", None), None
        # The nodes may be in a column of objects at first, so the cast has to wait.
        if given.get("dtype") is not None and is_numeric(pandas_dtype(given["dtype"])):
            dtype = given.pop("dtype")
        if kind is pd.DataFrame and isinstance(data, ArrayNode) and data.ndim == 2:
            labels = mapped(entered, [given.get("index"), given.get("columns")])
            found = methods.new_table(data.copy(), *labels)
        else:
            found = call(kind, kind.__name__, (data,), dict(given))
        return found if dtype is None else settled(found.astype(dtype))


@replaces(pd.Series.pipe, pd.DataFrame.pipe, pd.api.typing.SeriesGroupBy.pipe)
def _pipe(self: Any, func: Any, *args: Any, **kwargs: Any) -> Any:
    self = self.copy(deep=False) if isinstance(self, TABLES) else self
    if isinstance(func, tuple):
        return routed(func[0])(*args, **kwargs, **{func[1]: self})
    return routed(func)(self, *args, **kwargs)


@replaces(pd.Series.values.fget, pd.DataFrame.values.fget, pd.Index.values.fget)
def _values(self: Any) -> Any:
    found = methods.to_numpy(self)
    return self.values if found is NotImplemented else found


@replaces(pd.DataFrame.T.fget)
def _transposed(self: Any) -> Any:
    return call(pd.DataFrame.transpose, "transpose", (self,), {})


@replaces(pd.Series.dtype.fget, pd.Series.dtypes.fget)
def _dtype(self: Any) -> Any:
    return numpy_dtype(self.dtype)


@replaces(pd.DataFrame.dtypes.fget)
def _dtypes(self: Any) -> Any:
    return self.dtypes.map(numpy_dtype) if holds_node(self) else self.dtypes


@replaces(pd.Series.item)
def _item(self: Any) -> Any:
    return self.iloc[0].item() if holds_node(self) and len(self) == 1 else self.item()


def _wrap_evaluator(original: Function) -> None:
    """An expression such as "a > @k" names variables of the caller, which is frames away now."""

    @replaces(original)
    def evaluate(*args: Any, **kwargs: Any) -> Any:
        frame: Any = sys._getframe()
        while is_own(frame.f_code.co_filename):
            frame = frame.f_back
        for watch in session.watches:
            watch.block(f"it calls {original.__name__}, through which it can read anything")
        options = {"local_dict": dict(frame.f_locals), "global_dict": frame.f_globals, **kwargs}
        try:
            return settled(original(*args, **options))
        except Exception as error:
            if needed_plain_array(error):
                raise refusal(f"pandas' {original.__name__}", _REMEDY) from error
            raise


for _function in pd.eval, pd.DataFrame.eval, pd.DataFrame.query:
    _wrap_evaluator(_function)

_SPECIAL = "__getitem__", "__setitem__", "__setattr__", "__matmul__", "__rmatmul__", *IN_PLACE
_functions = public_functions([*TABLES, pd.Index, *VIEWERS], _SPECIAL)
_functions |= {f: name for name, f in vars(pd).items() if type(f) is FunctionType}
for _function, _name in _functions.items():
    if _name not in ("eval", "query", "pipe", "item"):
        _wrap(_function, _name)
for _kind in *TABLES, pd.Index:
    _wrap_constructor(_kind)
