"""What rewritten code calls in place of NumPy's functions.

NumPy would not look for nodes inside a list, and does not dispatch its constructors at all.
"""

import sys
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.protocols import ORDINARY, SEQUENCES, WRITERS, call_function, call_ufunc
from lazyad.dispatch.replacements import replaces
from lazyad.dispatch.stand_ins import ON_NODES, as_new_buffer, joined, scalar_of, vectorized
from lazyad.frontend import foreign
from lazyad.frontend.calls import (
    ROUTERS,
    bound,
    may_meet_node,
    python_method,
    rewritten,
    routed,
    stands_in_for,
)
from lazyad.frontend.lookalikes import plain_type
from lazyad.frontend.operations import as_data
from lazyad.frontend.promotion import PROMOTED, all_live, can_promote, live, promote
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode, CachedNode
from lazyad.graph.internals import NO_VALUE, implementation
from lazyad.graph.record import apply
from lazyad.graph.state import local
from lazyad.ops.declare import INTERCEPTS, UFUNCS
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.labelled import labelled_rules

Function = Callable[..., Any]
_DISPATCHER = type(np.sum)
_ELEMENTS = frozenset({CachedNode, float, int})
_UNFILLED = np.empty, np.empty_like


def _holds_labelled_node(value: Any) -> bool:
    if type(value) in SEQUENCES:
        return not ORDINARY.issuperset(map(type, value)) and any(map(_holds_labelled_node, value))
    rules = labelled_rules[type(value)]
    return rules is not None and bool(rules.holds_node(value))


def _as_data(function: Function, value: Any) -> Any:
    """Do the part of NumPy's conversion of an argument that would run past the front end."""
    kind = type(value)
    if kind in SEQUENCES and function in ON_NODES and _holds_labelled_node(value):
        return [as_data(_as_data(function, item), is_element=True) for item in value]
    if kind is deque:
        return list(value) if holds_node(list(value)) else value
    if (
        kind in ORDINARY
        or kind in SEQUENCES
        or isinstance(value, ArrayNode)
        or labelled_rules[kind]
    ):
        return value
    hooks = "__array_ufunc__", "__array_function__", "__array_wrap__", function.__name__
    if any(hasattr(kind, name) for name in hooks) and function not in ON_NODES:
        return value
    is_array = isinstance(value, ndarray)
    method = None if is_array else python_method(kind, "__array__")
    return bound(method, value)() if method and may_meet_node([value]) else value


def _with_promoted_targets(
    function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> tuple[Sequence[Any], Mapping[str, Any]]:
    """Let the plain arrays that a call writes to take nodes."""

    def target(array: Any) -> Any:
        if type(array) is tuple:
            return tuple(map(target, array))
        return promote(array) if can_promote(array) else array

    if isinstance(function, np.ufunc) and len(args) > function.nin:
        args, kwargs = args[: function.nin], {**kwargs, "out": tuple(args[function.nin :])}
    if args and (function in WRITERS or function.__name__ == "at"):
        args = target(args[0]), *args[1:]
    return args, {**kwargs, "out": target(kwargs["out"])} if "out" in kwargs else kwargs


def _on_nodes(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if isinstance(function, np.ufunc):
        options = dict(kwargs)
        if (out := options.pop("out", None)) is not None and out is not ...:
            options["out"] = out if type(out) is tuple else (out,)
        result = call_ufunc(function, args, options)
        return np.copy(result) if out is ... and not np.ndim(result) else result
    if function in ON_NODES:
        return ON_NODES[function](*args, **kwargs)
    if isinstance(getattr(function, "__self__", None), np.ufunc):
        return function(
            *(as_array(x) if type(x) is list and holds_node(x) else x for x in args), **kwargs
        )
    return call_function(function, args, kwargs)


def _call(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    args = [value if type(value) in ORDINARY else _as_data(function, value) for value in args]
    if PROMOTED:
        args, kwargs = all_live((args, kwargs))
    values = (*args, *kwargs.values())
    has_node = holds_node(values) or any(map(_holds_labelled_node, values))
    if function in ON_NODES and values:  # these have no hook for what stands in for a subclass
        has_node = has_node or function is np.fromiter or hasattr(type(values[0]), "_lazyad_array")
    if has_node or session.interpreter is not None:
        args, kwargs = _with_promoted_targets(function, args, kwargs)
        has_node = has_node or foreign.has_node(args, kwargs)
    if has_node:
        for watch in session.watches:
            watch.expose(value for value in values if not callable(value))
        return _on_nodes(function, args, kwargs)
    listed = values[2] if function is np.piecewise and len(values) > 2 else values
    callbacks = [value for value in listed if callable(value) and not isinstance(value, type)]
    if callbacks and type(function) is _DISPATCHER and may_meet_node(callbacks):
        return rewritten(implementation(function))(*args, **kwargs)
    if isinstance(function, np.ufunc) and not session.watches:
        result = function(*args, **kwargs)
    else:
        result = foreign.call_as_it_is(function, args, kwargs)
    # What is recorded must not depend on stale memory, or no two recordings would be equal.
    if local.state.lazy and function in _UNFILLED and can_promote(result):
        result.fill(0)
    return as_new_buffer(function, result, values) if session.keeps_graph else result


def _stand_in(function: Any) -> Function:
    operator: Any = UFUNCS.get(function)
    is_unary = operator is not None and function.nin == 1
    is_binary = operator is not None and function.nin == 2
    is_intercepted = function in INTERCEPTS and not isinstance(function, np.ufunc)

    def call(*args: Any, **kwargs: Any) -> Any:
        # NumPy's dispatch would take as long as a small call itself.
        if args and isinstance(args[0], ArrayNode) and not (PROMOTED or "out" in kwargs):
            if is_unary and len(args) == 1 and not kwargs:
                return (operator.pattern or apply)(operator, args)
            if is_intercepted and not session.watches:
                return call_function(function, args, kwargs)
            if is_binary and len(args) == 2 and not kwargs and type(args[1]) in ORDINARY:
                return (operator.pattern or apply)(operator, args)
        if function is np.array and len(args) == 1 and not (kwargs or session.watches):
            kinds = set(map(type, args[0])) if type(args[0]) is list else ()
            if CachedNode in kinds and _ELEMENTS.issuperset(kinds):
                return ON_NODES[function](*args)
        return _call(function, args, kwargs)

    return call


def _lasting(function: Any) -> Function:
    """Route one of the functions of a module, each of which is made once."""
    module = sys.modules.get(getattr(function, "__module__", None) or "scipy.special")
    is_lasting = getattr(module, function.__name__, None) is function
    return stands_in_for(function)(_stand_in(function)) if is_lasting else _stand_in(function)


ROUTERS[np.ufunc] = ROUTERS[_DISPATCHER] = _lasting
for _function in ON_NODES:
    stands_in_for(_function)(_stand_in(_function))


def _ufunc_method(name: str) -> None:
    @stands_in_for(getattr(np.ufunc, name))
    def call(ufunc: Any, /, *args: Any, **kwargs: Any) -> Any:
        return _call(getattr(ufunc, name), args, kwargs)


for _name in "reduce", "accumulate", "reduceat", "outer", "at":
    _ufunc_method(_name)


def _scalar_type(kind: Any) -> None:
    stands_in_for(kind)(lambda *args: scalar_of(kind, *(all_live(args) if PROMOTED else args)))


for _kind in {np.dtype(letter).type for letter in "?bBhHiIlLqQefdFD"}:
    _scalar_type(_kind)


@stands_in_for(ndarray.__new__)
def _new_array(
    kind: Any, shape: Any, dtype: Any = float, buffer: Any = None, *rest: Any, **named: Any
) -> Any:
    buffer = live(buffer)
    is_whole = isinstance(buffer, ArrayNode) and not (rest or named) and buffer.flags.c_contiguous
    if is_whole and buffer.dtype == dtype and buffer.size == np.prod(shape):
        return buffer.reshape(shape).view(kind)
    return foreign.compiled(ndarray.__new__)(kind, shape, dtype, buffer, *rest, **named)


@stands_in_for(np.isscalar)
def _isscalar(element: Any) -> bool:
    is_node = isinstance(element, ArrayNode)
    return plain_type(element) is not ndarray if is_node else np.isscalar(element)


@replaces(np.vectorize.__call__)
def _vectorized(self: Any, *args: Any, **kwargs: Any) -> Any:
    if self.pyfunc is NO_VALUE or not may_meet_node([self.pyfunc, args, kwargs]):
        return self(*args, **kwargs)
    return vectorized(self, lambda *a, **k: routed(self.pyfunc)(*a, **k), args, kwargs)


@replaces(type(np.r_).__getitem__)
def _joined(self: Any, key: Any) -> Any:
    result = joined(self, all_live(key) if PROMOTED else key)
    return as_new_buffer(np.array, result, ()) if session.keeps_graph else result
