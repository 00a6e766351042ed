"""Calls through which no gradient flows. NumPy runs them, and runs them again on a replay."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import generic, ndarray

from lazyad.graph import guards
from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric, read_only
from lazyad.graph.cache import refresh
from lazyad.graph.devices import device_of, on_host
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import ledger
from lazyad.graph.operators import Method
from lazyad.graph.record import apply, read, unpack
from lazyad.graph.state import local, modes
from lazyad.ops.aliasing import freeze
from lazyad.ops.declare import arr, implements, sample


def map_arrays(change: Callable[[Any], Any], data: Any) -> Any:
    """Rebuild the arguments of a call with each array, plain or node, changed."""
    if type(data) in (list, tuple):
        return type(data)(map_arrays(change, item) for item in data)
    if type(data) is dict:
        return {key: map_arrays(change, item) for key, item in data.items()}
    is_array = isinstance(data, ArrayNode) or _is_numeric(data, ndarray) or device_of(data)
    return change(data) if is_array else data


def arrays_in(data: Any) -> list[Any]:
    found: list[Any] = []
    map_arrays(found.append, data)
    return found


def with_arrays(
    function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> Callable[..., Any]:
    """Return the same call as a function of its arrays, none of which it keeps."""
    place = np.empty(0)
    outline = map_arrays(lambda _: place, (args, kwargs))

    def run(*values: Any) -> Any:
        rest = iter(values)
        args, kwargs = map_arrays(lambda _: next(rest), outline)
        return function(*args, **kwargs)

    run.__name__ = getattr(function, "__name__", "call")
    return run


def carries_gradient(array: Any) -> bool:
    if not isinstance(array, ArrayNode):
        return False
    return bool(array.node.active & local.state.allowed & ledger.live)


def _is_numeric(value: Any, kind: Any = ndarray | generic) -> bool:
    return isinstance(value, kind) and value.dtype.kind in "fiubc"


def _fresh_output(array: Any) -> Any:
    if isinstance(array, ArrayNode):
        refresh(array.node)
        array.node.is_donatable = False
        array = array.node.output
    return read_only(array)


def _downloaded(value: Any) -> Any:
    """A device's own functions may take other arguments than NumPy's, or mean something else."""
    return on_host(as_numeric(value, copy=False)) if device_of(value) else value


def through_numpy(
    function: Callable[..., Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    fixed_shape: bool = False,
) -> Any:
    """Call any NumPy function on the values of nodes, as a node that passes no gradient."""
    arrays = arrays_in((args, kwargs))
    run = with_arrays(function, args, kwargs)
    values = [_fresh_output(array) for array in arrays]
    device = next(filter(None, map(device_of, values)), None)
    result = run(*map(_downloaded, values))
    several = isinstance(result, tuple | list)
    parts = list(result) if several else [result]
    if not (parts and all(_is_numeric(p) or type(p) in PYTHON_NUMBERS for p in parts)):
        for array in arrays:
            read(array)
        return result
    first = [tuple(parts)]

    def replayed(*values: Any) -> tuple[Any, ...]:
        found = first.pop() if first else run(*map(_downloaded, values))
        return tuple(found) if several or type(found) is tuple else (found,)

    replayed.__name__ = run.__name__
    operator = Method(replayed)
    operator.differentiable = False
    with modes(lazy=False):
        joined = apply(operator, arrays)
        if isinstance(joined, ArrayNode) and joined.node.sources and not fixed_shape:
            guards.enforce(joined.node, outside_too=False)  # Python may use the result's length
        outputs = unpack(joined)
    for part, output in zip(parts, outputs, strict=True):
        for array, value in zip(arrays, values, strict=True):
            if type(part) is ndarray and device is None and np.may_share_memory(part, value):
                freeze(array, output)
    if not several:
        return outputs[0]
    return getattr(type(result), "_make", type(result))(outputs)


def _without_gradient(function: Any, *args: Any, fixed_shape: bool = True) -> None:
    @implements(function, samples=[sample(*args)], arrays=0)
    def run(*args: Any, **kwargs: Any) -> Any:
        return through_numpy(function, args, kwargs, fixed_shape=fixed_shape)


_function: Any
for _function in np.nanargmax, np.nanargmin:
    _without_gradient(_function, arr(3, 4))
for _function in np.array_equiv, np.isin:
    _without_gradient(_function, arr(3, 4), arr(4))
_without_gradient(np.unravel_index, arr(3, domain="index"), (2, 3))
_without_gradient(np.ravel_multi_index, arr(2, 3, domain="index"), (4, 4))
_without_gradient(np.lexsort, (arr(4), arr(4)))
_without_gradient(np.linalg.matrix_rank, arr(3, 4))
_without_gradient(np.argwhere, arr(3, 4, domain="index"), fixed_shape=False)
