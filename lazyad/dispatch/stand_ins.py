"""Versions of the calls that NumPy does not dispatch, which join the graph inside a scope."""

import math
from collections.abc import Callable
from functools import wraps
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.protocols import SEQUENCES, call_function, call_ufunc
from lazyad.graph.handles import ArrayNode, CachedNode, PythonFloat, is_scalar, wrap
from lazyad.graph.nodes import leaf
from lazyad.graph.record import apply
from lazyad.graph.state import local
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import UFUNCS, unsupported
from lazyad.ops.gradient_free import arrays_in, carries_gradient
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.python_numbers import MATH

Function = Callable[..., Any]
_CONSTRUCTORS = (
    "zeros ones empty full eye identity arange linspace logspace geomspace tri diag copy "
    "zeros_like ones_like empty_like full_like"
)
_CONVERTERS = {
    "array": {"copy": True},
    "asarray": {},
    "asanyarray": {},
    "asarray_chkfinite": {},
    "ascontiguousarray": {"order": "C", "ndmin": 1},
    "asfortranarray": {"order": "F", "ndmin": 1},
}


def _in_scope_only(original: Function, replacement: Function) -> Function:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return (replacement if local.state.scope else original)(*args, **kwargs)

    stand_in._lazyad_original = original  # type: ignore[attr-defined]
    return stand_in


def as_buffer(array: Any) -> Any:
    """Make a new plain array into a constant that nodes can be stored in."""
    is_numbers = type(array) is ndarray and array.dtype.kind in "fiubc" and array.dtype.isnative
    return wrap(leaf(array)) if is_numbers else array


def _constructor(original: Function) -> Function:
    def construct(*args: Any, **kwargs: Any) -> Any:
        result = with_lists(original, *args, **kwargs) if takes_array else original(*args, **kwargs)
        is_view = original is np.diag and type(result) is ndarray and result.ndim == 1
        return result if is_view else as_buffer(result)

    takes_array = original in (np.diag, np.copy) or original.__name__.endswith("_like")
    return construct


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any) -> Any:
    if not holds_node(fill_value):
        return as_buffer(np.full(shape, fill_value, dtype, order, **options))
    fill_value = as_array(fill_value)
    result = as_buffer(np.empty(shape, dtype or fill_value.dtype, order, **options))
    result[...] = fill_value
    return result


def _full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    if not holds_node(fill_value):
        return _constructor(np.full_like)(a, fill_value, *args, **kwargs)
    result = _constructor(np.zeros_like)(a, *args, **kwargs)
    result[...] = fill_value
    return result


def _converted(
    data: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    copy: bool | None = None,
    ndmin: int = 0,
    subok: bool = False,
    device: Any = None,
) -> Any:
    if dtype is not None and np.dtype(dtype).kind not in "fiubc":
        raise unsupported(f"an array of dtype {np.dtype(dtype)}", "Keep the nodes in a list.")
    array = as_array(data)
    array = array if dtype is None else cast(array, dtype)
    if order in ("C", "F") and not array.flags[order]:
        array = np.copy(array, order=order)
    elif (copy and array is data) or (isinstance(array, ArrayNode) and is_scalar(array.node)):
        array = np.copy(array)
    if copy is False and array is not data:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array


def _converter(original: Function, defaults: Any) -> Function:
    def convert(*args: Any, **kwargs: Any) -> Any:
        data = args[0] if args else None
        if holds_node(data):
            if len(args) == 1 and not kwargs and type(data) is list and "order" not in defaults:
                return as_array(data)
            return _converted(*args, **{**defaults, **kwargs})
        result = original(*args, **kwargs)
        is_new = type(data) in (*SEQUENCES, float, int, range, ndarray) or defaults.get("copy")
        return (
            as_buffer(result) if is_new and result is not data and result.flags.owndata else result
        )

    return convert


def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    if not holds_node(a):
        return np.require(a, dtype, requirements)
    flags = {flag.upper()[0] for flag in requirements or ()}
    order = next(iter(flags & {"C", "F"}), None)
    return _converted(a, dtype, order, copy=True if "O" in flags else None)


def _fromiter(iterable: Any, dtype: Any, count: int = -1) -> Any:
    items = list(iterable) if count < 0 else [item for _, item in zip(range(count), iterable)]
    if holds_node(items) and len(items) >= count:
        return _converted(items, dtype)
    return as_buffer(np.fromiter(items, dtype, count))


def _isscalar(element: Any) -> bool:
    return is_scalar(element.node) if isinstance(element, ArrayNode) else np.isscalar(element)


class _Joiner:
    """np.r_ and np.c_."""

    def __init__(self, original: Any, join: Function) -> None:
        self._lazyad_original, self._join = original, join

    def __getitem__(self, key: Any) -> Any:
        items = key if isinstance(key, tuple) else (key,)
        if not holds_node(items):
            result = self._lazyad_original[key]
            return as_buffer(result) if local.state.scope else result
        if any(isinstance(item, str) for item in items):
            raise unsupported("a string directive in np.r_ or np.c_", "Use np.concatenate.")
        parts = [np.r_[item] if isinstance(item, slice) else item for item in items]
        parts = [p if isinstance(p, int | float | complex) else as_array(p) for p in parts]
        dtype = np.result_type(*parts)
        return self._join([np.atleast_1d(cast(part, dtype)) for part in parts])


def _vectorize(function: Function, *args: Any, **options: Any) -> Function:
    plain = np.vectorize(function, *args, **options)

    @wraps(function)
    def vectorized(*operands: Any, **kwargs: Any) -> Any:
        if not any(map(carries_gradient, arrays_in(operands))) or plain.excluded or plain.signature:
            return plain(*operands, **kwargs)
        arrays = np.broadcast_arrays(*map(as_array, operands))
        results = [function(*row, **kwargs) for row in zip(*(a.flat for a in arrays), strict=True)]
        dtype = plain.otypes[0] if plain.otypes else np.result_type(results[0])
        return cast(as_array(results), dtype).reshape(arrays[0].shape)

    return vectorized


def _math_function(name: str) -> Function:
    original, operator = getattr(math, name), MATH[name]

    def compute(*numbers: Any) -> Any:
        if not holds_node(numbers):
            return original(*numbers)
        if name == "log" and len(numbers) == 2:
            return compute(numbers[0]) / compute(numbers[1])
        if name == "hypot" and len(numbers) != 2:
            return compute(numbers[0], compute(*numbers[1:]))
        return apply(operator, numbers)

    return compute


def _math_by_ufunc(original: Function, ufunc: Callable[[], Function], finish: Function) -> Function:
    return lambda x: finish(ufunc()(x)) if isinstance(x, ArrayNode) else original(x)


def _special(name: str) -> Callable[[], Function]:
    def load() -> Function:
        from scipy import special

        return getattr(special, name)  # type: ignore[no-any-return]

    return load


def _fsum(numbers: Any) -> Any:
    numbers = list(numbers)
    return (
        np.sum(cast(as_array(numbers), float)).item() if holds_node(numbers) else math.fsum(numbers)
    )


def with_lists(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    """Call a NumPy function, which would not look for nodes inside a list."""
    for arg in args:
        if type(arg) in SEQUENCES and holds_node(arg):
            call = call_ufunc if isinstance(function, np.ufunc) else call_function
            return call(function, args, kwargs)
    return function(*args, **kwargs)


def at_call(function: Function) -> Function:
    """Like `with_lists`, but nodes can be stored in a new array of floats from plain inputs."""
    operator: Any = UFUNCS.get(function)
    is_unary, is_ufunc = operator and function.nin == 1, isinstance(function, np.ufunc)  # type: ignore[attr-defined]

    def call(*args: Any, **kwargs: Any) -> Any:
        # NumPy's dispatch would take as long as a small call itself.
        if is_ufunc or not (args and isinstance(args[0], ArrayNode)):
            if is_unary and len(args) == 1 and not kwargs and isinstance(args[0], ArrayNode):
                return (operator.pattern or apply)(operator, args)
            result = with_lists(function, *args, **kwargs)
        else:
            result = call_function(function, args, kwargs)
        return _new_or_given(result, args, kwargs) if type(result) is ndarray else result

    return call


def _new_or_given(result: Any, args: Any, kwargs: Any) -> Any:
    if result.dtype.kind not in "fc":
        return result
    given = [array for array in arrays_in((args, kwargs)) if isinstance(array, ndarray)]
    is_new = result.flags.writeable and not any(np.may_share_memory(result, a) for a in given)
    # Other objects, such as a pandas column, may have lent their memory unseen.
    return as_buffer(result) if is_new and (result.flags.owndata or given) else result


class _NdarrayType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        if isinstance(value, ArrayNode):
            return type(value) is not PythonFloat and not is_scalar(value.node)
        return isinstance(value, ndarray)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        array = ndarray(*args, **kwargs)
        return as_buffer(array) if array.flags.owndata else array


class AnyArray(metaclass=_NdarrayType):
    """np.ndarray where the user's code calls it or gives it to isinstance."""


class _ScalarType(type):
    """np.float64 and its kin, where the user's code calls them or gives them to isinstance."""

    dtype: Any

    def __instancecheck__(cls, value: Any) -> bool:
        if isinstance(value, CachedNode) and is_scalar(value.node):
            value = value.node.output
        return isinstance(value, cls.dtype.type)

    def __call__(cls, *args: Any) -> Any:
        return cast(as_array(*args), cls.dtype)[()] if holds_node(args) else cls.dtype.type(*args)


def _wrapped(module: Any, replacements: dict[str, Function]) -> dict[str, Any]:
    return {name: _in_scope_only(getattr(module, name), f) for name, f in replacements.items()}


#: By module and name: what the user's code gets.
FOR_USERS: dict[Any, dict[str, Any]] = {
    np: {
        **_wrapped(np, {name: _constructor(getattr(np, name)) for name in _CONSTRUCTORS.split()}),
        **_wrapped(np, {name: _converter(getattr(np, name), s) for name, s in _CONVERTERS.items()}),
        **_wrapped(np, {"full": _full, "full_like": _full_like, "require": _require}),
        **_wrapped(np, {"fromiter": _fromiter, "isscalar": _isscalar}),
        "r_": _Joiner(np.r_, np.concatenate),
        "c_": _Joiner(np.c_, np.column_stack),
    },
    math: _wrapped(
        math,
        {
            **{name: _math_function(name) for name in MATH},
            **{
                name: _math_by_ufunc(getattr(math, name), _special(other), lambda y: y.item())
                for name, other in zip(
                    ("erf", "erfc", "gamma", "lgamma"), ("erf", "erfc", "gamma", "gammaln")
                )
            },
            **{
                name: _math_by_ufunc(getattr(math, name), lambda n=name: getattr(np, n), bool)  # type: ignore[misc]
                for name in ("isnan", "isinf", "isfinite")
            },
            "fsum": _fsum,
        },
    ),
}
#: What the user's code gets where it calls the name on the spot, so that `is` still works.
AT_CALLS: dict[str, Any] = {"ndarray": AnyArray, "vectorize": _vectorize}
AT_CALLS |= {
    name: _ScalarType(name, (), {"dtype": np.dtype(name)})
    for name in ("float32", "float64", "complex64", "complex128")
}
