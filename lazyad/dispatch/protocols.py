"""NumPy's two hooks, `__array_ufunc__` and `__array_function__`."""

import inspect
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyad.errors import EmptyNodeError
from lazyad.graph.arrays import stand_in
from lazyad.graph.devices import not_on_host
from lazyad.graph.handles import NUMBER_CLASSES, ArrayNode, CachedNode, UnknownShapeError, extends
from lazyad.graph.internals import scipy_rules
from lazyad.graph.ledger import placeholder_sources
from lazyad.graph.operators import Broadcasted, Method
from lazyad.graph.record import apply, read, unpack
from lazyad.graph.sweep import whole
from lazyad.ops import ufunc_methods
from lazyad.ops.aliasing import View, no_open_writes, overwrite
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import INTERCEPTS, UFUNCS, unsupported
from lazyad.ops.deferring import awaits_a_feed, deferred, has_open_node
from lazyad.ops.filling import destination, ufunc_at
from lazyad.ops.gradient_free import (
    arrays_in,
    carries_gradient,
    map_arrays,
    through_numpy,
    with_arrays,
)
from lazyad.ops.joining import as_array
from lazyad.ops.labelled import rules_among
from lazyad.ops.reductions import FOLDS
from lazyad.ops.refusals import reason_for_refusing
from lazyad.ops.selection import as_operand

SEQUENCES = frozenset({list, tuple})
#: The commonest operands, which need no conversion and have no say in an operation.
ORDINARY = frozenset(
    {CachedNode, View, np.ndarray, np.float64, *NUMBER_CLASSES, *NUMBER_CLASSES.values()}
)
_ARRAYS = frozenset({CachedNode, View})
WRITERS = frozenset({np.copyto, np.put, np.put_along_axis, np.putmask, np.place, np.fill_diagonal})


def _full_name(function: Any) -> str:
    if isinstance(owner := getattr(function, "__self__", None), np.ufunc):
        return f"{_full_name(owner)}.{function.__name__}"
    module = getattr(function, "__module__", None) or "numpy"
    return f"{module}.{function.__name__}"


def call_function(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Run a NumPy function that has a node among its arguments."""
    if placeholder_sources.bits and has_open_node((args, kwargs)):
        return _on_open_nodes(function, args, kwargs)
    values = (*args, *kwargs.values()) if kwargs else args
    for value in values:
        if type(value) not in ORDINARY:
            if rules := rules_among(values):
                return rules.apply(function, tuple(args), dict(kwargs))
            break
    if "out" in kwargs:
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        return _with_out(partial(call_function, function), function, args, rest, kwargs["out"])
    if function in WRITERS and args and not isinstance(args[0], ArrayNode):
        return _into_plain_array(function, args, kwargs)
    if function not in INTERCEPTS:
        reason = reason_for_refusing(function)
        what = f"{_full_name(function)} ({reason})" if reason else _full_name(function)
        return _without_rule(function, what, args, kwargs)
    replacement, count = INTERCEPTS[function]
    if count != 1 or not args or type(args[0]) not in _ARRAYS:
        args = [*map(as_array, args[:count]), *args[count:]]
    try:
        return replacement(*args, **kwargs)
    except (EmptyNodeError, TypeError) as error:
        return _after_failure(error, function, replacement, args, kwargs)


def _on_open_nodes(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if "out" in kwargs or function in WRITERS:
        raise no_open_writes()
    if function in (np.shape, np.size):
        trials = args[0].node.open.trials
        found = {function(stand_in(trial.shape, bool), *args[1:], **kwargs) for trial in trials}
        if len(found) == 1 and args[0].shape is not None:
            return found.pop()
        if function is np.shape:
            return deferred(function, args, kwargs, lambda a: np.array(np.shape(a)))
    elif function in (np.ndim, np.result_type, np.iscomplexobj, np.isrealobj):
        trials = map_arrays(lambda x: stand_in((1,) * x.ndim, x.dtype), tuple(args))
        return function(*trials)
    return deferred(function, args, kwargs, partial(_on_nodes_or_arrays, function))


def _on_nodes_or_arrays(function: Any, *args: Any, **kwargs: Any) -> Any:
    # SciPy's functions have no hook, so calling them again would not come back here.
    if any(isinstance(array, ArrayNode) for array in arrays_in((args, kwargs))):
        return call_function(function, args, kwargs)
    return function(*args, **kwargs)


def _after_failure(
    error: Exception,
    function: Any,
    replacement: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    if isinstance(error, EmptyNodeError) and awaits_a_feed((args, kwargs)):
        return deferred(function, args, kwargs, replacement)
    if isinstance(error, UnknownShapeError):
        operator = whole(with_arrays(function, args, kwargs))
        return apply(operator, arrays_in((args, kwargs)))
    if not isinstance(error, TypeError):
        raise error
    try:
        inspect.signature(replacement).bind(*args, **kwargs)
    except TypeError as mismatch:
        what = f"this call of {_full_name(function)} ({mismatch})"
    else:
        raise error
    try:
        return _without_rule(function, what, args, kwargs)
    except Exception as refusal:
        raise refusal from None  # the first error only shows lazyad's insides


def _without_rule(function: Any, what: str, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if any(map(carries_gradient, arrays_in((args, kwargs)))):
        raise unsupported(
            what,
            "Write it with supported functions, wrap it with lazyad.register and give it a rule,\n"
            "or pass lazyad.stop_gradient(x) if no gradient should flow through it.",
        )
    return through_numpy(function, args, kwargs)


def _into_plain_array(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if any(map(carries_gradient, arrays_in((args, kwargs)))):
        destination(None)
    for array in arrays_in((args, kwargs)):
        if isinstance(array, ArrayNode) and array.node.device:
            raise not_on_host(array.node.device)
    args, kwargs = map_arrays(read, (tuple(args), dict(kwargs)))
    return function(*args, **kwargs)


def _with_out(
    compute: Callable[..., Any],
    function: Any,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    out: Any,
) -> Any:
    if out is None:
        return compute(args, kwargs)
    if not isinstance(out, ArrayNode):
        return _into_plain_array(function, args, {**kwargs, "out": out})
    result = compute(args, kwargs)
    if result.shape != out.shape:
        raise ValueError(f"out has shape {out.shape}, but the result has shape {result.shape}")
    out[...] = result
    return out


def store(ufunc: Any, result: Any, out: Any, where: Any = True, casting: Any = "same_kind") -> Any:
    """Put the result of a ufunc into `out`, with NumPy's checks."""
    if result.dtype != out.dtype and not np.can_cast(result.dtype, out.dtype, casting):
        raise TypeError(
            f"Cannot cast ufunc {ufunc.__name__!r} output from {result.dtype} to {out.dtype} "
            f"with casting rule {casting!r}"
        )
    if result.shape != out.shape and np.broadcast_shapes(result.shape, out.shape) != out.shape:
        raise ValueError(
            f"non-broadcastable output operand with shape {out.shape} doesn't match the "
            f"broadcast shape {result.shape}"
        )
    if where is not True:
        result = np.where(where, cast(result, out.dtype), out)
    overwrite(out, result)
    return out


def load_scipy_ufuncs() -> None:
    if "scipy.special" in sys.modules and "lazyad.scipy.special" not in sys.modules:
        scipy_rules("special")


def call_ufunc(ufunc: Any, inputs: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if rules := rules_among(inputs):
        return rules.apply(ufunc, tuple(inputs), dict(kwargs))
    if ufunc not in UFUNCS:
        load_scipy_ufuncs()
    options = dict(kwargs)
    out = options.pop("out", None)
    if out is not None:
        if not all(isinstance(array, ArrayNode) for array in out):
            return _into_plain_array(ufunc, inputs, kwargs)
        where, casting = options.pop("where", True), options.pop("casting", "same_kind")
        # The elements that `where` leaves out must not warn.
        with np.errstate(all=None if where is True else "ignore"):
            results = call_ufunc(ufunc, inputs, options)
        if len(out) == 1:
            return store(ufunc, results, out[0], where, casting)
        return tuple(store(ufunc, *pair, where, casting) for pair in zip(results, out, strict=True))
    if ufunc in INTERCEPTS:
        return call_function(ufunc, inputs, options)
    operands = [as_operand(operand) for operand in inputs]
    if (dtype := options.pop("dtype", None)) is not None:
        dtype = getattr(dtype, "type", dtype)  # it may be a dtype's class
        ufunc(
            *(np.ones((1, 1), np.result_type(x)) for x in operands), dtype=dtype
        )  # NumPy's checks
        operands = [cast(x, dtype) if np.dtype(dtype).kind != "b" else x for x in operands]
    if options.pop("where", True) is not True:
        options["where (without out)"] = None
    if options:
        what = f"{_full_name(ufunc)} with the keyword {', '.join(options)}"
        return _without_rule(ufunc, what, inputs, kwargs)
    operator = UFUNCS.get(ufunc) or (Method if ufunc.signature else Broadcasted)(ufunc)
    return unpack((operator.pattern or apply)(operator, operands))


def _call_ufunc_method(
    ufunc: Any, method: str, inputs: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    function = getattr(ufunc, method)
    if rules := rules_among(inputs):
        return rules.apply(function, tuple(inputs), dict(kwargs))
    if placeholder_sources.bits and method != "at" and has_open_node((inputs, kwargs)):
        return deferred(function, inputs, kwargs)
    if "out" in kwargs:
        rest = {key: value for key, value in kwargs.items() if key != "out"}
        compute = partial(_call_ufunc_method, ufunc, method)
        return _with_out(compute, function, inputs, rest, kwargs["out"][0])
    if method == "at":
        if not isinstance(inputs[0], ArrayNode):
            return _into_plain_array(function, inputs, kwargs)
        return ufunc_at(ufunc, *inputs)
    if method == "outer":
        a, b = map(as_array, inputs)
        return ufunc(a.reshape(a.shape + (1,) * b.ndim), b, **kwargs)
    replacement = FOLDS.get((ufunc, method)) or partial(getattr(ufunc_methods, method), ufunc)
    args, kwargs = [as_array(inputs[0]), *inputs[1:]], {"axis": 0, **kwargs}
    try:
        return replacement(*args, **kwargs)
    except (EmptyNodeError, TypeError) as error:
        return _after_failure(error, function, replacement, args, kwargs)


@extends(ArrayNode)
class _Protocols:
    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **kwargs: Any) -> Any:
        if method != "__call__":
            return _call_ufunc_method(ufunc, method, inputs, kwargs)
        operator = UFUNCS.get(ufunc)
        if (
            operator is None
            or kwargs
            or type(inputs[0]) not in ORDINARY
            or type(inputs[-1]) not in ORDINARY
        ):
            return call_ufunc(ufunc, inputs, kwargs)
        return (operator.pattern or apply)(operator, inputs)

    def __array_function__(
        self, function: Any, types: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> Any:
        return call_function(function, args, kwargs)


# With these, `series * node` and `masked * node` come here instead of converting the node.
ArrayNode.__pandas_priority__ = 5000  # type: ignore[attr-defined]
ArrayNode.__array_priority__ = 1000.0  # type: ignore[attr-defined]
