"""Choosing what runs when rewritten code makes a call, by the identity of the callee.

| The callee | What runs |
|---|---|
| has a stand-in or a replacement | that |
| is the user's Python | its rewritten copy |
| is a library's Python | the same if it may meet a node, and else the function as it is |
| is a class | its `__new__` and `__init__`, each routed in turn |
| is compiled | itself, on plain values; a node that carries a gradient is refused |
"""

import functools
import gc
import operator
from collections.abc import Callable, Mapping, Sequence
from types import (
    BuiltinFunctionType,
    CodeType,
    FunctionType,
    MethodDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    WrapperDescriptorType,
)
from typing import Any, NamedTuple

from numpy import generic, ndarray
from numpy.lib.mixins import NDArrayOperatorsMixin

from lazyad.dispatch.exits import decisions
from lazyad.dispatch.protocols import call_function
from lazyad.dispatch.replacements import REPLACEMENTS
from lazyad.errors import is_installed
from lazyad.frontend import foreign
from lazyad.frontend.effects import QUIET_PACKAGES, module_of
from lazyad.frontend.origins import Origin, examined_modules, load_rules, origin_of, package_of
from lazyad.frontend.promotion import PROMOTED, all_live, is_promoted, live
from lazyad.frontend.rewriting import helper, rewrite
from lazyad.frontend.searches import refuse_search, solver_guard
from lazyad.frontend.session import session
from lazyad.frontend.sources import Definition, definition_of
from lazyad.graph.handles import ArrayNode
from lazyad.ops.declare import INTERCEPTS
from lazyad.ops.labelled import is_simple_subclass

Function = Callable[..., Any]

#: By the id of a callee that lives for good: what runs in its place.
ROUTES: dict[int, Function] = {}
#: By the type of a callee: how to find what runs in its place.
ROUTERS: dict[type, Callable[[Any], Function]] = {}
_kept_alive: list[Any] = []
_MOST_CODES, _MOST_SEARCHED = 20_000, 2000
_LEAVES = frozenset({float, int, str, bool, complex, bytes, type(None), ModuleType, CodeType})


def stands_in_for(*originals: Any) -> Callable[[Function], Function]:
    def declare(stand_in: Function) -> Function:
        _kept_alive.extend(originals)
        ROUTES.update(dict.fromkeys(map(id, originals), stand_in))
        return stand_in

    return declare


class Rewritten(NamedTuple):
    original: CodeType
    #: Both are None for a function whose source cannot be had.
    definition: Definition | None
    code: CodeType | None


#: By the id of a code object, since hashing one is slow. The entry keeps it alive.
_rewritten: dict[int, Rewritten] = {}


def rewritten_code(function: FunctionType) -> Rewritten:
    code = function.__code__
    if (found := _rewritten.get(id(code))) is None:
        if len(_rewritten) > _MOST_CODES:
            _rewritten.clear()
        definition = definition_of(code, function.__globals__)
        installed = is_installed(code.co_filename)
        new = rewrite(definition, code, is_installed=installed) if definition else None
        found = _rewritten[id(code)] = Rewritten(code, definition, new)
    return found


def rewritten(function: Any) -> Function:
    """Return a Python function's rewritten copy, whoever wrote it, and whatever replaces it."""
    if type(function) is MethodType:
        return MethodType(rewritten(function.__func__), function.__self__)
    if type(function) is not FunctionType:
        return _instantiating(function) if isinstance(function, type) else _by_type(function)
    _, definition, code = _rewritten.get(id(function.__code__)) or rewritten_code(function)
    for watch in session.watches:
        watch.enter(function)
    if session.interpreter is not None:
        return session.interpreter.function(function, definition)  # type: ignore[no-any-return]
    if code is None:
        return functools.partial(foreign.call_without_source, function, routed)
    copy = FunctionType(
        code, function.__globals__, None, function.__defaults__, function.__closure__
    )
    if code.co_kwonlyargcount:
        copy.__kwdefaults__ = function.__kwdefaults__
    return copy


@helper
def routed(callee: Any) -> Function:
    """Return what a scope runs for a call of `callee`."""
    return ROUTES.get(id(callee)) or unless_standing_in(callee)


def unless_standing_in(callee: Any) -> Function:
    kind = type(callee)
    if kind is MethodType:
        return MethodType(routed(callee.__func__), callee.__self__)
    # scipy.fft's functions are objects of uarray's.
    if kind is FunctionType or isinstance(callee, type) or kind.__module__ == "uarray":
        module = callee.__module__
    else:
        module = module_of(callee) if kind is BuiltinFunctionType else kind.__module__
    if module not in examined_modules:
        load_rules(module)
    if id(callee) in REPLACEMENTS:
        return foreign.own(REPLACEMENTS[id(callee)][1])
    return _python_function(callee) if kind is FunctionType else _by_type(callee)


def _by_type(callee: Any) -> Function:
    kind = type(callee)
    if kind in ROUTERS:
        return ROUTERS[kind](callee)
    if (method := python_method(kind, "__call__")) is not None:
        return bound(method, callee)
    if isinstance(callee, type):
        return _instantiating(callee)
    is_own = kind.__module__.startswith("lazyad.")
    return foreign.own(callee) if is_own else foreign.compiled(callee)


def _python_function(function: FunctionType) -> Function:
    origin = origin_of(function.__code__.co_filename, function.__globals__.get("__name__", ""))
    if origin is Origin.USER:
        return rewritten(function)
    if origin is Origin.OWN:
        return foreign.own(function)
    if function.__name__ == "array_namespace":
        return functools.partial(_array_namespace, function)
    if package_of(function.__module__) in QUIET_PACKAGES:
        return foreign.quiet(function)
    return functools.partial(_call_library, function, origin)


def _array_namespace(function: Function, /, *arrays: Any, **options: Any) -> Any:
    """For the array API a node is no ndarray, and its namespace serves plain arrays too."""
    nodes = [array for array in map(live, arrays) if isinstance(array, ArrayNode)]
    return function(*(nodes or arrays), **options)


def _call_library(function: FunctionType, origin: Origin, /, *args: Any, **kwargs: Any) -> Any:
    if PROMOTED:
        args, kwargs = all_live((args, kwargs))
    if origin is Origin.CLOSED or not may_meet_node([function, *args, *kwargs.values()]):
        return foreign.call_as_it_is(function, args, kwargs)
    if function in INTERCEPTS and foreign.has_node(args, kwargs):
        return call_function(function, args, kwargs)
    if guarded := solver_guard(function, args, kwargs, routed):
        return foreign.call_as_it_is(function, *guarded)
    before = decisions.count
    result = rewritten(function)(*args, **kwargs)
    refuse_search(function, result, decisions.count - before)
    return result


def may_meet_node(values: Sequence[Any]) -> bool:
    """Tell whether these hold a node, or code of the user's that may bring one."""
    pending, seen = list(values), set()
    for value in pending:
        kind = type(value)
        if kind in _LEAVES or id(value) in seen:
            continue
        seen.add(id(value))
        if issubclass(kind, ArrayNode) or len(seen) > _MOST_SEARCHED:
            return True
        if issubclass(kind, ndarray):
            if PROMOTED and is_promoted(value):
                return True
            pending += value.flat if value.dtype.kind == "O" else ()
        elif kind is FunctionType:
            origin = origin_of(value.__code__.co_filename, value.__globals__.get("__name__", ""))
            if origin is Origin.USER and not _is_generated_and_closed(value):
                return True
            pending += value.__closure__ or ()
        elif issubclass(kind, type):
            pending += _users_methods(value)
        elif not issubclass(kind, generic) and kind.__module__ != "logging":
            pending += gc.get_referents(value)
    return False


def _is_generated_and_closed(function: FunctionType) -> bool:
    """Libraries make small functions with exec, which can reach nothing but their arguments."""
    names, has_data = function.__globals__, function.__closure__ or function.__kwdefaults__
    is_plain = not has_data and _LEAVES.issuperset(map(type, function.__defaults__ or ()))
    return (
        "__name__" not in names and is_plain and names.keys().isdisjoint(function.__code__.co_names)
    )


@functools.lru_cache(maxsize=1024)
def _users_methods(kind: type) -> list[FunctionType]:
    methods = (m for base in kind.__mro__ for m in vars(base).values() if type(m) is FunctionType)
    return [
        m
        for m in methods
        if not (is_installed(file := m.__code__.co_filename) or file == "<string>")
    ][:1]


def class_attribute(kind: type, name: str) -> Any:
    """Look a name up as Python does for an operator: in the class, with no descriptor run."""
    for watch in session.watches:
        watch.attribute(kind, name)
    for base in kind.__mro__:
        if name in base.__dict__:
            return base.__dict__[name]
    return None


def python_method(kind: type, name: str) -> Any:
    """Return a special method if routing it matters: if it is written in Python, or replaced."""
    if kind.__module__ not in examined_modules:
        load_rules(kind.__module__)
    method = class_attribute(kind, name)
    is_python = type(method) in (FunctionType, staticmethod, classmethod, functools.partialmethod)
    return method if is_python or id(method) in REPLACEMENTS else None


def bound(method: Any, instance: Any) -> Function:
    if type(method) is FunctionType or id(method) in REPLACEMENTS:
        return MethodType(routed(method), instance)
    return routed(method.__get__(instance, type(instance)))


def _instantiating(kind: Any) -> Function:
    new, init = python_method(kind, "__new__"), python_method(kind, "__init__")
    if kind.__module__.startswith("lazyad"):
        return foreign.own(kind)
    if issubclass(kind, tuple) and hasattr(kind, "_make") and init is None:
        return kind  # type: ignore[no-any-return]
    if new is None and init is None:
        return foreign.compiled(kind)

    def instantiate(*args: Any, **kwargs: Any) -> Any:
        create = routed(kind.__new__) if new else kind.__new__
        instance = create(kind, *args, **kwargs)
        if kind not in type(instance).__mro__:
            return instance
        if session.interpreter is not None and new is None:
            session.interpreter.note_new(instance)
        if (method := python_method(type(instance), "__init__")) is None:
            instance.__init__(*args, **kwargs)
        elif hasattr(kind, "__dataclass_fields__") and method.__code__.co_filename == "<string>":
            _fill_dataclass(instance, method, args, kwargs)
        else:
            bound(method, instance)(*args, **kwargs)
        return instance

    return instantiate


class _Fields:
    """Takes what a dataclass's generated `__init__` does, which has no source to rewrite."""

    def __post_init__(self, *args: Any) -> None:
        vars(self)["__post_init__"] = args


def _fill_dataclass(
    instance: Any, init: Any, args: Sequence[Any], kwargs: Mapping[str, Any]
) -> None:
    for watch in session.watches:
        watch.reach(
            [init.__defaults__, init.__kwdefaults__], f"the defaults of {type(instance).__name__}"
        )
    init(fields := _Fields(), *args, **kwargs)
    further = vars(fields).pop("__post_init__", None)
    is_frozen = type(instance).__dataclass_params__.frozen
    for name, value in vars(fields).items():
        routed(object.__setattr__ if is_frozen else setattr)(instance, name, value)
    if further is not None:
        bound(class_attribute(type(instance), "__post_init__"), instance)(*further)


def _partial(callee: Any) -> Function:
    return functools.partial(routed(callee.func), *callee.args, **callee.keywords)


def _cached(callee: Any) -> Function:
    def call(*args: Any, **kwargs: Any) -> Any:
        # A cache would take a node for its value, and hand back another call's result.
        held = [vars(arg).values() for arg in args if type(getattr(arg, "__dict__", 0)) is dict]
        if foreign.has_node([*args, *map(list, held)], kwargs):
            return routed(callee.__wrapped__)(*args, **kwargs)
        return foreign.call_cached(callee, args, kwargs)

    return call


def _descriptor(callee: Any) -> Function:
    """Route `ndarray.sum(x)` as `x.sum()`, and `list.append(a, x)` as `a.append(x)`."""

    def call(instance: Any, /, *args: Any, **kwargs: Any) -> Any:
        if isinstance(instance, ArrayNode) and callee.__objclass__ is not object:
            return getattr(instance, callee.__name__)(*args, **kwargs)
        if callee.__objclass__ is ndarray and hasattr(type(instance), "_lazyad_inherited"):
            return instance._lazyad_inherited(callee.__name__)(*args, **kwargs)
        return routed(callee.__get__(instance))(*args, **kwargs)

    return call


def _builtin(callee: Any) -> Function:
    owner = callee.__self__
    if owner is None or isinstance(owner, ModuleType):
        return foreign.compiled(callee)
    method = getattr(owner if isinstance(owner, type) else type(owner), callee.__name__, None)
    if id(method) in REPLACEMENTS or id(method) in ROUTES:
        return routed(method) if isinstance(owner, type) else MethodType(routed(method), owner)
    return foreign.compiled_method(callee)


def _slot(callee: Any) -> Function:
    """Route `array.__iadd__` and `super().__setattr__` as the operations that they are."""
    owner, name = callee.__self__, callee.__name__
    slot = vars(callee.__objclass__).get(name)
    if is_simple_subclass(type(owner)) and name in vars(NDArrayOperatorsMixin):
        by_ufunc = MethodType(routed(getattr(NDArrayOperatorsMixin, name)), owner)
        return lambda *args: (by_ufunc if may_meet_node(args) else foreign.compiled(callee))(*args)
    operation = getattr(operator, name, None) if type(owner) is ndarray else slot
    return (
        functools.partial(ROUTES[id(operation)], owner)
        if id(operation) in ROUTES
        else foreign.compiled(callee)
    )


ROUTERS[MethodWrapperType] = _slot
ROUTERS[functools.partial] = _partial
ROUTERS[type(functools.cache(id))] = _cached
ROUTERS[MethodDescriptorType] = ROUTERS[WrapperDescriptorType] = _descriptor
ROUTERS[BuiltinFunctionType] = _builtin
