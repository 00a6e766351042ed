"""What rewritten code calls in place of Python's built-in functions and its standard library."""

import cmath
import functools
import inspect
import itertools
import math
import operator
import statistics
import sys
import weakref
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.dispatch.stand_ins import MATH_STAND_INS
from lazyad.frontend import foreign
from lazyad.frontend.calls import ROUTERS, bound, python_method, routed, stands_in_for
from lazyad.frontend.lookalikes import identity_of, plain_type
from lazyad.frontend.operations import array_attribute, attribute, exposed, item, iterable
from lazyad.frontend.promotion import live
from lazyad.frontend.rewriting import HELPERS, helper
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.python_numbers import python_number

Function = Callable[..., Any]
_NO_DEFAULT = object()
_function: Any

# They look at their caller's frame, or need nothing done.
for _function in (
    super,
    range,
    slice,
    object,
    callable,
    issubclass,
    sys._getframe,
    inspect.currentframe,
):
    stands_in_for(_function)(_function)
ROUTERS[weakref.ref] = ROUTERS[weakref.WeakMethod] = lambda reference: functools.partial(
    foreign.call_lookup, reference
)


@helper
@stands_in_for(isinstance)
def is_instance(value: Any, kinds: Any) -> bool:
    if isinstance(value, ArrayNode):
        return issubclass(plain_type(value), kinds) or (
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
        return plain_type(args[0])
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
        return True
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


def _element(x: Any, kind: type) -> Any:
    """Check a node as NumPy checks an array that is to become one Python number."""
    if x.shape or (x.dtype.kind == "c" and kind is not complex):
        kind(np.zeros(x.shape, x.dtype)[()] if plain_type(x) is not complex else 0j)
        x = x.reshape(())[()] if kind is complex else np.real(x).reshape(())[()]
    return x


def _parts(real: Any = 0.0, imag: Any = 0.0) -> tuple[Any, Any]:
    return real, imag


def _conversion(kind: type) -> None:
    @stands_in_for(kind)
    def convert(*args: Any, **kwargs: Any) -> Any:
        x = live(args[0]) if len(args) == 1 and not kwargs else None
        if isinstance(x, ArrayNode):
            # Elsewhere an int is likely to become a size, which has to be known.
            is_known = kind in (int, bool) and session.interpreter is None
            return kind(x) if is_known else python_number(_element(x, kind), kind)
        if kind is complex and holds_node([*args, *kwargs.values()]):
            real, imag = _parts(*args, **kwargs)
            return convert(real) + convert(imag) * 1j
        method = None if x is None else python_method(type(x), f"__{kind.__name__}__")
        return bound(method, x)() if method else kind(*map(exposed, args), **kwargs)


for _kind in float, complex, int, bool:
    _conversion(_kind)


def _math_function(original: Function, on_nodes: Function) -> None:
    @stands_in_for(original)
    def compute(*args: Any, **kwargs: Any) -> Any:
        if any(type(x) not in (float, int, np.float64) for x in args):
            is_converted = (
                python_method(type(x), "__float__") and not isinstance(x, ArrayNode) for x in args
            )
            args = tuple(
                routed(float)(x) if is_own else exposed(x) for x, is_own in zip(args, is_converted)
            )
            return on_nodes(*args, **kwargs)
        return original(*args, **kwargs)


for _name, _function in MATH_STAND_INS.items():
    _math_function(getattr(math, _name), _function)


def _whole(original: Function, ufunc: Any) -> None:
    @stands_in_for(original)
    def rounded(*args: Any, **kwargs: Any) -> Any:
        if len(args) == 1 and not kwargs and isinstance(args[0], ArrayNode) and session.interpreter:
            return routed(int)(ufunc(args[0]) if args[0].dtype.kind == "f" else args[0])
        return original(*map(exposed, args), **kwargs)


for _function, _ufunc in (
    (math.floor, np.floor),
    (math.ceil, np.ceil),
    (math.trunc, np.trunc),
    (round, np.rint),
):
    _whole(_function, _ufunc)


def _complex_function(name: str, ufunc: Any) -> None:
    original = getattr(cmath, name)

    @stands_in_for(original)
    def compute(z: Any, *base: Any) -> Any:
        if not holds_node((z, *base)):
            return original(z, *base)
        if base:
            return compute(z) / compute(*base)
        return python_number(ufunc(routed(complex)(z)))


for _name in [
    "exp",
    "log",
    "log10",
    "sqrt",
    "sin",
    "cos",
    "tan",
    "sinh",
    "cosh",
    "tanh",
    "asin",
    "acos",
    "atan",
    "asinh",
    "acosh",
    "atanh",
]:
    _complex_function(_name, getattr(np, _name))
_complex_function("phase", np.angle)


def _statistic(name: str, on_array: Function) -> None:
    original = getattr(statistics, name)

    @stands_in_for(original)
    def compute(data: Any, *args: Any, **kwargs: Any) -> Any:
        values = list(iterable(data))
        if args or kwargs or len(values) < 2 or not holds_node(values):
            return original(values, *args, **kwargs)
        result = on_array(as_array(values))
        return python_number(result) if plain_type(values[0]) is float else result


for _name, _function in {
    **{"mean": np.mean, "fmean": np.mean, "pvariance": np.var, "pstdev": np.std},
    **{"variance": functools.partial(np.var, ddof=1), "stdev": functools.partial(np.std, ddof=1)},
}.items():
    _statistic(_name, _function)


@stands_in_for(pow)
def _pow(base: Any, exp: Any, mod: Any = None) -> Any:
    return HELPERS["Pow"](base, exp) if mod is None else pow(base, exp, mod)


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


for _function in list, tuple, zip, enumerate, any, all, sorted, itertools.chain, itertools.product:
    _taking_iterables(_function)
for _function in map, filter, itertools.starmap:
    _taking_iterables(_function, callback_at=0)


@stands_in_for(functools.reduce)
def _reduce(function: Any, values: Any, *initial: Any, **named: Any) -> Any:
    return functools.reduce(callback(function), iterable(values), *initial, *named.values())


@stands_in_for(itertools.accumulate)
def _accumulate(values: Any, func: Any = None, *, initial: Any = None) -> Any:
    return itertools.accumulate(iterable(values), callback(func or operator.add), initial=initial)


@stands_in_for(iter)
def _iter(values: Any, *sentinel: Any) -> Any:
    return iter(callback(values), *sentinel) if sentinel else iter(iterable(values))


def _extreme(original: Function, beats: str) -> None:
    @stands_in_for(original)
    def extreme(*args: Any, key: Any = None, **default: Any) -> Any:
        values = list(iterable(args[0])) if len(args) == 1 else list(map(live, args))
        if (
            key is None
            and holds_node(values)
            and (chosen := choose(HELPERS[beats], values)) is not None
        ):
            return chosen
        return original(values, key=callback(key), **default)


def choose(beats: Any, values: list[Any]) -> Any:
    return None


_extreme(min, "Lt")
_extreme(max, "Gt")
