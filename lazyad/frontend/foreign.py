"""Calling code that is not rewritten: compiled code, closed libraries, and Python with no source.

Such code sees nodes only through their hooks. It is given the nodes of promoted arrays, the
watches are told that it may read all that it is handed, and it may not hide a refusal.
"""

import builtins
import contextvars
import dis
import importlib
import sys
import warnings
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache, partial
from types import BuiltinFunctionType, CodeType, FunctionType, ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.exits import refuse_parsing
from lazyad.errors import ConversionError, LazyadError, located, refusals
from lazyad.frontend.effects import impurity_of, module_of, observed
from lazyad.frontend.origins import is_stateless, package_of
from lazyad.frontend.promotion import PROMOTED, all_live, live, promote
from lazyad.frontend.session import session
from lazyad.graph.arrays import same_bits
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.record import capture, plain
from lazyad.ops.gradient_free import carries_gradient, map_arrays
from lazyad.ops.joining import holds_node

Function = Callable[..., Any]

_CONTAINERS = frozenset({list, dict, set, tuple, str, bytes, deque, OrderedDict, defaultdict})
#: These methods of containers and strings look into their arguments.
_LOOKING_METHODS = frozenset({"format", "format_map", "get", "index", "count", "extend", "update"})
_WRITING_METHODS = frozenset({"fill", "put", "sort", "partition"})
# Where there is no source, only these built-ins can be swapped: the others serve as dtypes too.
_SWAPPED_BUILTINS = frozenset({"isinstance", "hasattr", "getattr"})
# They look at their caller's frame, so no other may come between.
_FRAME_READERS = (breakpoint, warnings.warn, locals, dir, vars, globals, eval, exec)
_REPORTING = frozenset({"print", "warn", "log", "debug", "info", "warning", "error", "critical"})
_NO_SOURCE = (
    "The source of {} cannot be found, so lazyad sees only its calls of NumPy and math. "
    "Define it in a file or a notebook."
)


def has_node(args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    return holds_node(args) or (bool(kwargs) and holds_node(list(kwargs.values())))


def _is_unobserved() -> bool:
    return not (PROMOTED or session.watches or session.interpreter)


def _is_callback(value: Any) -> bool:
    """A spline can be called too, but the rules for it read its arrays."""
    return callable(value) and not any(
        base.__module__.startswith("scipy.interpolate") for base in type(value).__mro__
    )


def _call_own(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if PROMOTED:
        args, kwargs = all_live((args, kwargs))
    for watch in session.watches:
        watch.expose(x for x in (*args, *kwargs.values()) if not _is_callback(x))
    if session.interpreter is not None:
        return session.interpreter.call_own(function, args, kwargs)
    return function(*args, **kwargs)


def own(function: Function) -> Function:
    """Route one of lazyad's functions, which routes the callbacks that it is given by itself."""
    return function if _is_unobserved() else partial(_call_own, function)


def quiet(function: Function) -> Function:
    """Route a function that only reports, and may look at its caller's frame."""
    for watch in session.watches:
        watch.has_output |= function.__name__ in _REPORTING
    if session.interpreter is not None:
        session.interpreter.give_up(f"it calls {function.__name__}")
    return function


def _without_hiding(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Compiled code may replace lazyad's error with one of its own, which tells nothing."""
    before = refusals.count
    try:
        return observed(function, args, kwargs) if session.watches else function(*args, **kwargs)
    except (SystemError, TypeError, ValueError) as error:
        if refusals.count == before or isinstance(error, LazyadError):
            raise
        raise refusals.latest() from error


def call_as_it_is(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    if session.interpreter is not None:
        session.interpreter.check_call(function, args, kwargs)
    return _without_hiding(function, args, kwargs)


def call_cached(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    result = function(*args, **kwargs)
    if not is_stateless(str(function.__module__)):
        for watch in session.watches:
            watch.repeatable(partial(function, **kwargs), args, result)
    return result


def _call_on_values(function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Give compiled code a copy of each node's value, and store back what it changes."""
    lent: list[tuple[Any, Any]] = []

    def value_of(array: Any) -> Any:
        if not isinstance(array, ArrayNode):
            return array
        if carries_gradient(array):
            name = f"{module_of(function)}.{getattr(function, '__name__', '')}"
            raise ConversionError(
                located(
                    f"{name} is compiled code, through which a gradient cannot be followed",
                    "Give it a rule with lazyad.register, or write it with NumPy. To hold the "
                    "argument constant, use lazyad.stop_gradient.",
                )
            )
        lent.append((array, plain(array)))
        return lent[-1][1]

    result = _without_hiding(function, *map_arrays(value_of, (tuple(args), dict(kwargs))))
    for array, value in lent:
        if isinstance(value, ndarray) and not same_bits(value, plain(array)):
            array[...] = value
    return result


def _call_compiled(function: Function, /, *args: Any, **kwargs: Any) -> Any:
    if PROMOTED:
        args, kwargs = all_live((args, kwargs))
    if session.interpreter is not None:
        session.interpreter.check_call(function, args, kwargs)
    if session.watches and (obstacle := impurity_of(function)):
        for watch in session.watches:
            watch.block(obstacle)
    # Python's own functions take any object, and use it through its hooks.
    package = package_of(module_of(function))
    is_generic = package in sys.stdlib_module_names and package != "_struct"
    if is_generic or not has_node(args, kwargs):
        return _without_hiding(function, args, kwargs)
    return _call_on_values(function, args, kwargs)


def _eval(source: Any, /, *namespaces: Any, **named: Any) -> Any:
    refuse_parsing(source)
    caller = sys._getframe(1)
    is_given = (namespaces and namespaces[0] is not None) or named
    local_names = namespaces[1] if len(namespaces) > 1 else caller.f_locals
    return eval(source, *(namespaces if is_given else (caller.f_globals, local_names)), **named)


def _frame_reader(function: Function) -> Function:
    name = function.__name__
    for watch in session.watches if name in ("globals", "eval", "exec") else ():
        watch.block(f"it calls {name}, through which it can read anything")
    if name == "eval":
        quiet(function)
        return _eval
    if name == "vars" and session.watches:
        return lambda *owner: _call_compiled(vars, *owner) if owner else sys._getframe(1).f_locals
    return quiet(function)


def compiled(function: Function) -> Function:
    if type(function) is BuiltinFunctionType and function in _FRAME_READERS:
        return _frame_reader(function)
    return partial(_call_compiled, function)


def _call_array_method(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    array, name = method.__self__, method.__name__
    if PROMOTED:
        array, args, kwargs = all_live((array, args, kwargs))
    is_captured = session.interpreter is not None and name in _WRITING_METHODS
    if not isinstance(array, ArrayNode) and (is_captured or has_node(args, kwargs)):
        is_array = isinstance(array, ndarray)
        array = promote(array) if is_array and name in _WRITING_METHODS else wrap(capture(array))
    return getattr(array, name)(*args, **kwargs)


def _call_looking(method: Function, /, *args: Any, **kwargs: Any) -> Any:
    for watch in session.watches:
        watch.expose((*args, *kwargs.values()))
    return method(*map(live, args), **kwargs)


def compiled_method(method: Any) -> Function:
    owner = method.__self__
    if type(owner) in _CONTAINERS or isinstance(owner, list | dict):
        interpreter = session.interpreter
        if not (interpreter or _is_unobserved()) and method.__name__ in _LOOKING_METHODS:
            return partial(_call_looking, method)
        return method if interpreter is None else interpreter.container_method(method)  # type: ignore[no-any-return]
    is_array = type(owner) in (ndarray, np.memmap) or isinstance(owner, np.generic)
    if is_array and owner.dtype.kind in "fiubc":
        return partial(_call_array_method, method)
    if isinstance(owner, contextvars.ContextVar) and method.__name__ == "get":
        return partial(call_lookup, method)
    return compiled(method)


def call_lookup(function: Function, /, *args: Any) -> Any:
    result = function(*args)
    for watch in session.watches:
        watch.repeatable(function, args, result)
    return result


class _Module:
    """A module as code with no source sees it, whose functions are routed."""

    def __init__(self, module: ModuleType, routed: Any) -> None:
        vars(self).update(_lazyad_module=module, _lazyad_routed=routed)

    def __getattr__(self, name: str) -> Any:
        return translated(getattr(self._lazyad_module, name), self._lazyad_routed)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self._lazyad_module, name, value)


def translated(value: Any, routed: Any) -> Any:
    """Return what a global is to code that is not rewritten, so that its calls are routed."""
    if isinstance(value, ModuleType):
        if value.__name__ in ("numpy", "numpy.linalg", "numpy.fft"):
            return importlib.import_module(f"lazyad.{value.__name__}")
        is_closed = package_of(value.__name__) in ("lazyad", *sys.stdlib_module_names)
        return (
            value
            if is_closed and value.__name__ not in ("math", "cmath")
            else _Module(value, routed)
        )
    name = str(getattr(value, "__name__", "")) if callable(value) else ""
    if name and getattr(np, name, None) is value:
        return getattr(importlib.import_module("lazyad.numpy"), name)
    if (
        type(value) not in (FunctionType, BuiltinFunctionType)
        or package_of(value.__module__) == "lazyad"
    ):
        return value
    return lambda *args, **kwargs: routed(value)(*args, **kwargs)


class _Globals(dict[str, Any]):
    def __init__(self, originals: dict[str, Any], routed: Any) -> None:
        super().__init__({k: originals[k] for k in ("__name__", "__builtins__") if k in originals})
        self.originals, self.routed = originals, routed

    def __missing__(self, name: str) -> Any:
        if name in self.originals:
            return translated(self.originals[name], self.routed)
        if name in _SWAPPED_BUILTINS:
            return self.routed(getattr(builtins, name))
        raise KeyError(name)


@lru_cache(maxsize=1024)
def _changes_globals(code: CodeType) -> bool:
    stores = any(i.opname in ("STORE_GLOBAL", "DELETE_GLOBAL") for i in dis.get_instructions(code))
    inner = (item for item in code.co_consts if isinstance(item, CodeType))
    return stores or "globals" in code.co_names or any(map(_changes_globals, inner))


def call_without_source(function: FunctionType, routed: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Run a function's own code, with the functions and modules among its globals routed."""
    code, before = function.__code__, refusals.count
    # An inner function has the globals that the one around it was given here.
    originals = getattr(function.__globals__, "originals", function.__globals__)
    for watch in session.watches:
        watch.enter_unrewritten(code, originals)
        watch.expose([function])
    if not _changes_globals(code):
        names, keywords = _Globals(originals, routed), function.__kwdefaults__
        function = FunctionType(code, names, None, function.__defaults__, function.__closure__)
        function.__kwdefaults__ = keywords
    try:
        result = _without_hiding(
            function, *(all_live((args, kwargs)) if PROMOTED else (args, kwargs))
        )
        if refusals.count > before and code.co_exceptiontable:
            raise refusals.latest()
    except ConversionError as error:
        error.add_note(_NO_SOURCE.format(code.co_name))
        raise
    return live(result)
