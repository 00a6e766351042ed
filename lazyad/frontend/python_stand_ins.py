"""What rewritten code calls in place of Python's built-in functions and its standard library."""

import functools
import inspect
import itertools
import math
import operator
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.dispatch.protocols import ORDINARY
from lazyad.frontend import foreign
from lazyad.frontend.calls import ROUTERS, bound, python_method, routed, stands_in_for
from lazyad.frontend.lookalikes import identity_of, plain_type
from lazyad.frontend.operations import array_attribute, attribute, exposed, item, iterable
from lazyad.frontend.promotion import all_live, live
from lazyad.frontend.rewriting import HELPERS, helper
from lazyad.frontend.session import session
from lazyad.frontend.widening import ask_type, exact_type
from lazyad.graph.handles import ArrayNode

Function = Callable[..., Any]
_NO_DEFAULT = object()
_ORDERED_IN_C = ORDINARY | {str}
_function: Any

# They look at their caller's frame, or need nothing done.
for _function in super, range, slice, object, callable, issubclass:
    stands_in_for(_function)(_function)
for _function in sys._getframe, inspect.currentframe:
    stands_in_for(_function)(_function)
ROUTERS[weakref.ref] = ROUTERS[weakref.WeakMethod] = lambda reference: functools.partial(
    foreign.call_lookup, reference
)


@helper
@stands_in_for(isinstance)
def is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(value, ArrayNode):
        return ask_type(value, lambda kind: issubclass(kind, kinds)) or (
            _names_nodes(kinds) and isinstance(value, kinds)
        )
    return isinstance(value, kinds)


def _names_nodes(kinds: Any) -> bool:
    options = kinds if isinstance(kinds, tuple) else getattr(kinds, "__args__", None)
    if options is not None:
        return any(map(_names_nodes, options))
    return bool(kinds.__module__.startswith("lazyad"))


@stands_in_for(type)
def _type(*args: Any, **options: Any) -> Any:
    if len(args) == 1:
        return exact_type(args[0])
    name, bases, members = args
    module = sys._getframe(1).f_globals.get("__name__")
    return type(name, bases, {"__module__": module, **members}, **options)


@stands_in_for(id)
def _id(value: Any) -> int:
    return id(identity_of(value))


@stands_in_for(getattr)
def _getattr(owner: Any, name: str, default: Any = _NO_DEFAULT) -> Any:
    if default is _NO_DEFAULT:
        return attribute(owner, name)
    try:
        return array_attribute(owner, name)
    except AttributeError:
        return default


@stands_in_for(hasattr)
def _hasattr(owner: Any, name: str) -> bool:
    if isinstance(owner, ArrayNode) and hasattr(plain_type(owner), name):
        return ask_type(owner, lambda kind: hasattr(kind, name))
    return _getattr(owner, name, _hasattr) is not _hasattr


def _getter(callee: Any) -> Function:
    kind, keys = callee.__reduce__()

    def get(owner: Any) -> Any:
        if kind is operator.itemgetter:
            found = [item(owner, key) for key in keys]
        else:
            found = [functools.reduce(attribute, key.split("."), owner) for key in keys]
        return found[0] if len(keys) == 1 else tuple(found)

    return get


ROUTERS[operator.attrgetter] = ROUTERS[operator.itemgetter] = _getter


def _method_caller(callee: Any) -> Function:
    maker, given = callee.__reduce__()
    args: list[Any] = [*getattr(maker, "args", ()), *given]
    keywords = getattr(maker, "keywords", {})
    return lambda owner: routed(attribute(owner, args[0]))(*args[1:], **keywords)


ROUTERS[operator.methodcaller] = _method_caller


@stands_in_for(operator.call)
def _call(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    return routed(function)(*args, **kwargs)


@stands_in_for(print)
def _print(*values: Any, **options: Any) -> None:
    if options.get("file") not in (None, sys.stdout, sys.stderr):
        for watch in session.watches:
            watch.block("it prints to a file")
    foreign.quiet(print)(*map(all_live, values), **options)


def callback(function: Any) -> Any:
    """Return a function that compiled code can call, and that is routed at each call."""
    return function and (lambda *args, **kwargs: live(routed(function)(*args, **kwargs)))


def _folding(original: Function, operation: str, identity: int) -> None:
    @stands_in_for(original)
    def fold(values: Any, /, start: Any = identity) -> Any:
        values = list(iterable(values))
        if {type(start), *map(type, values)} <= {int, float, complex, bool, str}:
            return original(values, start=start)
        return functools.reduce(HELPERS[operation], values, start)


_folding(sum, "Add", 0)
_folding(math.prod, "Mult", 1)


def _taking_iterables(original: Function, *, callback_at: int | None = None) -> None:
    @stands_in_for(original)
    def call(*args: Any, **kwargs: Any) -> Any:
        given = [
            callback(x) if k == callback_at else x if isinstance(x, int | float) else iterable(x)
            for k, x in enumerate(args)
        ]
        kwargs |= {name: callback(kwargs[name]) for name in ("key", "func") if name in kwargs}
        return original(*given, **kwargs)


for _function in list, tuple, zip, enumerate, any, all, itertools.chain, itertools.product:
    _taking_iterables(_function)
for _function in map, filter, itertools.starmap, itertools.takewhile, itertools.dropwhile:
    _taking_iterables(_function, callback_at=0)
_taking_iterables(itertools.filterfalse, callback_at=0)
_taking_iterables(itertools.groupby, callback_at=1)
_taking_iterables(itertools.zip_longest)


@stands_in_for(reversed)
def _reversed(values: Any) -> Any:
    if type(values) is np.ndarray and values.ndim:
        return iter(iterable(values[::-1]))
    method = python_method(type(values), "__reversed__")
    return bound(method, values)() if method else reversed(exposed(values))


class _Ordered:
    """A key for compiled code to sort by, whose comparisons are routed."""

    def __init__(self, value: Any) -> None:
        self.value = value

    def __lt__(self, other: Any) -> bool:
        return bool(HELPERS["Lt"](self.value, other.value))

    def __gt__(self, other: Any) -> bool:
        return bool(HELPERS["Gt"](self.value, other.value))


def _sort_key(key: Any, values: list[Any]) -> Any:
    if key is not None:
        return lambda value: _Ordered(callback(key)(value))
    return None if _ORDERED_IN_C.issuperset(map(type, values)) else _Ordered


@stands_in_for(list.sort)
def _sort(values: list[Any], /, *, key: Any = None, reverse: bool = False) -> None:
    foreign.compiled_method(values.sort)(key=_sort_key(key, values), reverse=reverse)


@stands_in_for(sorted)
def _sorted(values: Any, /, *, key: Any = None, reverse: bool = False) -> Any:
    values = list(iterable(values))
    return sorted(values, key=_sort_key(key, values), reverse=reverse)


@stands_in_for(functools.reduce)
def _reduce(function: Any, values: Any, *initial: Any, **named: Any) -> Any:
    return functools.reduce(callback(function), iterable(values), *initial, *named.values())


@stands_in_for(itertools.accumulate)
def _accumulate(values: Any, func: Any = None, *, initial: Any = None) -> Any:
    return itertools.accumulate(iterable(values), callback(func or operator.add), initial=initial)


@stands_in_for(iter)
def _iter(values: Any, *sentinel: Any) -> Any:
    return iter(callback(values), *sentinel) if sentinel else iter(iterable(values))


def _extreme(original: Function) -> None:
    @stands_in_for(original)
    def extreme(*args: Any, key: Any = None, **default: Any) -> Any:
        values = list(iterable(args[0])) if len(args) == 1 else list(map(live, args))
        return original(values, key=_sort_key(key, values), **default)


_extreme(min)
_extreme(max)
