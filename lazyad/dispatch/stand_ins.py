"""The calls that NumPy and math do not dispatch, as they work on nodes."""

import math
from collections.abc import Callable, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.exits import refuse_parsing
from lazyad.graph.handles import ArrayNode, is_scalar, wrap
from lazyad.graph.internals import special_ufuncs
from lazyad.graph.nodes import leaf
from lazyad.graph.record import apply, plain
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import unsupported
from lazyad.ops.gradient_free import arrays_in, carries_gradient
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.python_numbers import EXACT_SUM, MATH, python_number

Function = Callable[..., Any]
_CONVERTERS: dict[Any, dict[str, Any]] = {
    np.array: {"copy": True},
    np.asarray: {},
    np.asanyarray: {"subok": True},
    np.ascontiguousarray: {"order": "C", "ndmin": 1},
    np.asfortranarray: {"order": "F", "ndmin": 1},
}
_NAMES = (
    "zeros ones empty full eye identity arange linspace logspace geomspace tri diag copy "
    "zeros_like ones_like empty_like full_like fromiter asarray_chkfinite require ndarray"
)
CONSTRUCTORS = frozenset({*(getattr(np, name) for name in _NAMES.split()), *_CONVERTERS})


def as_buffer(array: Any) -> Any:
    """Make a new plain array into a constant that nodes can be stored in."""
    is_numbers = type(array) is ndarray and array.dtype.kind in "fiubc" and array.dtype.isnative
    return wrap(leaf(array)) if is_numbers else array


def as_new_buffer(function: Function, result: Any, given: Sequence[Any]) -> Any:
    """Do that to the result of a NumPy call, unless it shares its memory or is likely an index."""
    if type(result) is not ndarray or not (result.dtype.kind in "fc" or function in CONSTRUCTORS):
        return result
    arrays = arrays_in(tuple(given))
    is_new = result.flags.writeable and not any(np.may_share_memory(result, a) for a in arrays)
    # Other objects, such as a pandas column, may have lent their memory unseen.
    is_plain = all(isinstance(x, ndarray) or not hasattr(x, "__array__") for x in given)
    return as_buffer(result) if is_new and is_plain and (result.flags.owndata or arrays) else result


def _full(shape: Any, fill_value: Any, dtype: Any = None, order: Any = "C", **options: Any) -> Any:
    fill_value = as_array(fill_value)
    result = as_buffer(np.empty(shape, dtype or fill_value.dtype, order, **options))
    result[...] = fill_value
    return result


def _converted(
    data: Any,
    dtype: Any = None,
    order: Any = None,
    *,
    copy: Any = None,
    ndmin: int = 0,
    subok: bool = False,
    device: Any = None,
) -> Any:
    if dtype is not None and np.dtype(dtype).kind not in "fiubc":
        raise unsupported(f"an array of dtype {np.dtype(dtype)}", "Keep the nodes in a list.")
    if isinstance(copy, Enum):  # NumPy's older way to say it
        copy = None if copy.name == "IF_NEEDED" else bool(copy)
    if hasattr(type(data), "_lazyad_array"):  # it stands in for a subclass of ndarray
        if subok:
            data = data if dtype in (None, data.dtype) else data.astype(dtype)
            data = data.copy() if copy else data
            return data[(None,) * (ndmin - data.ndim)] if ndmin > data.ndim else data
        data = data._lazyad_array()
    array = as_array(data)
    array = array if dtype is None else cast(array, dtype)
    if order in ("C", "F") and not array.flags[order]:
        array = np.copy(array, order=order)
    elif (copy and type(data) not in (list, tuple)) or (
        isinstance(array, ArrayNode) and is_scalar(array.node)
    ):
        array = np.copy(array)
    if copy is False and array is not data:
        raise ValueError("Unable to avoid copy while creating an array as requested.")
    return array[(None,) * (ndmin - array.ndim)] if ndmin > array.ndim else array


def _converter(defaults: Mapping[str, Any]) -> Function:
    def convert(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and type(args[0]) is list and "order" not in defaults:
            return as_array(args[0])
        data = () if args else [kwargs.pop(name) for name in ("a", "object") if name in kwargs]
        return _converted(*data, *args, **{**defaults, **kwargs})

    return convert


def _checked(*args: Any, **kwargs: Any) -> Any:
    array = _converted(*args, **kwargs)
    if not np.all(np.isfinite(array)):
        raise ValueError("array must not contain infs or NaNs")
    return array


def _require(a: Any, dtype: Any = None, requirements: Any = None) -> Any:
    flags = {flag.upper()[0] for flag in requirements or ()}
    order = next(iter(flags & {"C", "F"}), None)
    return _converted(a, dtype, order, copy=True if "O" in flags else None)


def _fromiter(iter: Any, dtype: Any, count: int = -1) -> Any:
    items = list(iter) if count < 0 else [item for _, item in zip(range(count), iter)]
    if holds_node(items) and len(items) >= count:
        return _converted(items, dtype)
    return np.fromiter(items, dtype, count)


def _arange(*bounds: Any, **options: Any) -> Any:
    if options.keys() - {"dtype"} or not any(map(carries_gradient, bounds)):
        return np.arange(*map(plain, bounds), **{k: plain(v) for k, v in options.items()})
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    count = max(math.ceil((stop - start) / step), 0)
    return cast(start + np.arange(count) * ((start + step) - start), options.get("dtype") or float)


def _full_like(a: Any, fill_value: Any, *args: Any, **kwargs: Any) -> Any:
    result = as_buffer(np.zeros_like(as_array(a), *args, **kwargs))
    result[...] = fill_value
    return result


#: By NumPy's function: what does its work if it is given a node.
ON_NODES: dict[Any, Function] = {
    # These can be given a node only as a size, which they read.
    **{function: function for function in (np.zeros, np.ones, np.empty, np.eye, np.identity)},
    **{function: _converter(defaults) for function, defaults in _CONVERTERS.items()},
    np.asarray_chkfinite: _checked,
    np.arange: _arange,
    np.full: _full,
    np.full_like: _full_like,
    np.require: _require,
    np.fromiter: _fromiter,
}


def joined(joiner: Any, key: Any) -> Any:
    """Do `np.r_[key]` or `np.c_[key]`."""
    items = key if isinstance(key, tuple) else (key,)
    if not holds_node(items):
        return joiner[key]
    if any(isinstance(item, str) for item in items) or joiner not in (np.r_, np.c_):
        raise unsupported("a string directive in np.r_ or np.c_", "Use np.concatenate.")
    parts = [np.r_[item] if isinstance(item, slice) else item for item in items]
    parts = [p if isinstance(p, int | float | complex) else as_array(p) for p in parts]
    dtype, join = np.result_type(*parts), np.concatenate if joiner is np.r_ else np.column_stack
    return join([np.atleast_1d(cast(part, dtype)) for part in parts])


def scalar_of(kind: Any, *args: Any) -> Any:
    """Do what np.float64 and its kin do."""
    refuse_parsing(args[0] if args else None)
    return cast(as_array(*args), kind)[()] if holds_node(args) else kind(*args)


def vectorized(
    plain: Any, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Any:
    """Do what the np.vectorize object `plain` does, with `function` in place of its own."""
    if plain.signature:
        raise unsupported("np.vectorize with a signature", "Use lazyad.vmap.")
    given = dict(enumerate(args)) | dict(kwargs)
    varied = [key for key in given if key not in plain.excluded]
    arrays = np.broadcast_arrays(*(as_array(given[key]) for key in varied))
    results = []
    for row in zip(*(array.flat for array in arrays), strict=True):
        # NumPy hands the function Python's own numbers.
        given |= {key: element.item() for key, element in zip(varied, row, strict=True)}
        results.append(function(*map(given.get, range(len(args))), **{k: given[k] for k in kwargs}))
    if not results:
        given |= {key: np.empty(a.shape, a.dtype) for key, a in zip(varied, arrays, strict=True)}
        return plain(*map(given.get, range(len(args))), **{k: given[k] for k in kwargs})
    columns = list(zip(*results)) if type(results[0]) is tuple else [results]
    dtypes = plain.otypes or [np.result_type(as_array(column[0])) for column in columns]
    found = [cast(as_array(c), d).reshape(arrays[0].shape) for c, d in zip(columns, dtypes)]
    return tuple(found) if type(results[0]) is tuple else found[0]


def _math_function(name: str) -> Function:
    original, operator = getattr(math, name), MATH[name]

    def compute(*numbers: Any) -> Any:
        if not holds_node(numbers):
            return original(*numbers)
        if name == "log" and len(numbers) == 2:
            return compute(numbers[0]) / compute(numbers[1])
        if name == "hypot" and len(numbers) != 2:
            return compute(numbers[0], compute(*numbers[1:]))
        for x in numbers:
            if isinstance(x, ArrayNode) and (x.shape or x.dtype.kind == "c"):
                return original(
                    *(np.zeros(np.shape(x), x.dtype)[()] for x in map(as_array, numbers))
                )
        return apply(operator, numbers)

    return compute


def _by_ufunc(name: str, ufunc: str) -> Function:
    def compute(x: Any) -> Any:
        if not isinstance(x, ArrayNode):
            return getattr(math, name)(x)
        library = np if hasattr(np, ufunc) else special_ufuncs()
        return python_number(getattr(library, ufunc)(cast(x, float)))

    return compute


def _fsum(numbers: Any) -> Any:
    numbers = list(numbers)
    if not holds_node(numbers):
        return math.fsum(numbers)
    return python_number(apply(EXACT_SUM, (cast(as_array(numbers), float),)))


def _isclose(a: Any, b: Any, *, rel_tol: float = 1e-09, abs_tol: float = 0.0) -> Any:
    if not holds_node((a, b)):
        return math.isclose(a, b, rel_tol=rel_tol, abs_tol=abs_tol)
    gap = np.abs(np.where(a == b, 0, a) - np.where(a == b, 0, b))
    allowed = np.maximum(rel_tol * np.maximum(abs(a), abs(b)), abs_tol)
    return python_number((gap == 0) | ((gap <= allowed) & np.isfinite(gap)))


def _sumprod(p: Any, q: Any) -> Any:
    p, q = list(p), list(q)
    if not holds_node((p, q)):
        return math.sumprod(p, q)  # type: ignore[attr-defined,unused-ignore]
    return sum(a * b for a, b in zip(p, q, strict=True))


def _remainder(x: Any, y: Any) -> Any:
    if not holds_node((x, y)):
        return math.remainder(x, y)
    rest, size = MATH_STAND_INS["fmod"](x, y), abs(y)
    is_odd = abs(np.fmod(x, 2 * y)) > size  # a tie goes to the even multiple
    wraps = (2 * abs(rest) > size) | ((2 * abs(rest) == size) & is_odd)
    return python_number(np.where(wraps, rest - np.copysign(size, rest), rest)[()])


def _by_numpy(name: str, whole_last: bool = False) -> Function:
    def compute(x: Any, *others: Any) -> Any:
        if not holds_node((x, *others)):
            return getattr(math, name)(x, *others)
        found = getattr(np, name)(cast(x, float), *others)
        if type(found) is not tuple:
            return python_number(found)
        return python_number(found[0]), int(found[1]) if whole_last else python_number(found[1])

    return compute


#: By name in the math module.
MATH_STAND_INS: dict[str, Function] = {
    **{name: _math_function(name) for name in MATH},
    **{
        name: _by_ufunc(name, name)
        for name in ("erf", "erfc", "gamma", "isnan", "isinf", "isfinite")
    },
    "lgamma": _by_ufunc("lgamma", "gammaln"),
    **{name: _by_numpy(name, name == "frexp") for name in ("ldexp", "modf", "frexp", "nextafter")},
    "remainder": _remainder,
    "fsum": _fsum,
    "isclose": _isclose,
    "dist": lambda p, q: MATH_STAND_INS["hypot"](*(a - b for a, b in zip(p, q, strict=True))),
}
if hasattr(math, "sumprod"):  # Python 3.12
    MATH_STAND_INS["sumprod"] = _sumprod
