"""The scope of a transform or trace(), in which calls that NumPy does not dispatch join the graph.

While any thread is in a scope, the numpy and math modules have a class whose properties choose, by
thread and caller, between the original and a stand-in. The modules' own contents never change.
"""

import math
import os
import sys
import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import partial
from sys import _getframe
from types import ModuleType
from typing import Any

import numpy as np

from lazyad.dispatch import libraries
from lazyad.dispatch.call_sites import examine, examined, find_loads
from lazyad.dispatch.stand_ins import AT_CALLS, FOR_USERS, at_call
from lazyad.errors import is_installed
from lazyad.graph.state import Scope, local
from lazyad.ops.declare import INTERCEPTS, UFUNCS

Namespace = dict[str, Any]
_UNSEEN, _NO_LOAD = (-1, ()), ("", False)


def package_of(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).split(".")[0]


def _switch(module: ModuleType, name: str) -> property:
    contents = vars(module)
    original = contents[name]
    always = FOR_USERS.get(module, {}).get(name)
    at_calls = AT_CALLS.get(name) or at_call(original)

    def get(module: ModuleType) -> Any:
        scope, current = local.state.scope, contents[name]
        if scope is None or current is not original:
            return current
        frame = _getframe(1)
        code = frame.f_code  # each read of this raises an audit event
        _, is_library, loads = examined.get(id(code)) or examine(code)
        if is_library and not (scope.packages and package_of(frame.f_globals) in scope.packages):
            return original
        if not loads:
            loads |= find_loads(code)
        loaded, is_called = loads.get(frame.f_lasti, _NO_LOAD)
        if loaded != name:  # the lookup comes from C code, which has no frame and needs real arrays
            return original
        return always or (at_calls if is_called else original)

    return property(get, lambda _, value: contents.__setitem__(name, value))


def _numpy_switches(module: ModuleType) -> Namespace:
    takes_lists = {*INTERCEPTS, *UFUNCS}
    names = {name for name, f in vars(module).items() if callable(f) and f in takes_lists}
    names |= set(FOR_USERS.get(module, ())) | (set(AT_CALLS) if module is np else set())
    return {name: _switch(module, name) for name in names}


def _library_switch(module: ModuleType, name: str, stand_in: Any) -> property:
    contents = vars(module)

    def get(_: ModuleType) -> Any:
        is_wanted = local.state.scope and contents[name] is stand_in._lazyad_original
        return stand_in if is_wanted else contents[name]

    return property(get, lambda _, value: contents.__setitem__(name, value))


def _class_swap(module: ModuleType, switches: Namespace) -> tuple[Any, str, Any]:
    # With a __getattr__, the interpreter cannot specialise a lookup to read the module's dict.
    members = {"__slots__": (), "__getattr__": ModuleType.__getattribute__, **switches}
    return module, "__class__", type("module", (ModuleType,), members)


class _Swaps:
    """What is swapped for as long as any thread is in a scope."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.scopes = 0
        #: Each is an object, an attribute of it, and what to put there.
        self.wanted = [_class_swap(m, _numpy_switches(m)) for m in (np, np.linalg, math)]
        self.made: list[tuple[Any, str, Any]] = []
        self.by_original = {
            id(stand_in._lazyad_original): stand_in
            for stand_ins in FOR_USERS.values()
            for stand_in in stand_ins.values()
        }
        self.names: list[tuple[Namespace, str, Any]] = []
        self.module_count = 0
        self.user_modules: list[Namespace] = []
        self.imported: dict[int, tuple[int, list[str]]] = {}

    def enter(self, namespace: Namespace) -> None:
        with self.lock:
            self.scopes += 1
            if self.module_count != len(sys.modules):
                self._add_libraries()
                self._find_user_modules()
            made = self.made
            for owner, name, replacement in self.wanted[len(made) :]:
                made.append((owner, name, getattr(owner, name)))
                setattr(owner, name, replacement)
            for other in (namespace, *self.user_modules):
                size, names = self.imported.get(id(other), _UNSEEN)
                if names or size != len(other):
                    self._swap_imports(other)

    def exit(self) -> None:
        with self.lock:
            self.scopes -= 1
            while not self.scopes and self.names:
                namespace, name, original = self.names.pop()
                if namespace.get(name) is self.by_original[id(original)]:
                    namespace[name] = original
            while not self.scopes and self.made:
                setattr(*self.made.pop())

    def _add_libraries(self) -> None:
        for owner, stand_ins in libraries.newly_imported():
            if isinstance(owner, ModuleType):
                switches = {name: _library_switch(owner, name, s) for name, s in stand_ins.items()}
                self.wanted.append(_class_swap(owner, switches))
                self.by_original |= {id(s._lazyad_original): s for s in stand_ins.values()}
            else:
                self.wanted += [(owner, name, stand_in) for name, stand_in in stand_ins.items()]

    def _find_user_modules(self) -> None:
        modules = list(sys.modules.values())
        self.module_count = len(modules)
        self.imported.clear()
        found = [vars(module) for module in modules if type(module) is ModuleType]
        self.user_modules = [
            namespace
            for namespace in found
            if namespace.get("__name__") == "__main__"
            or ((file := str(namespace.get("__file__"))).endswith(".py") and not is_installed(file))
        ]

    def _swap_imports(self, namespace: Namespace) -> None:
        """Swap what `from numpy import zeros` or `from math import sin` has bound."""
        size, names = self.imported.get(id(namespace), (-1, []))
        if size != len(namespace):
            names = [
                name for name, value in list(namespace.items()) if id(value) in self.by_original
            ]
            self.imported[id(namespace)] = len(namespace), names
        for name in names:
            if (stand_in := self.by_original.get(id(namespace.get(name)))) is not None:
                self.names.append((namespace, name, namespace[name]))
                namespace[name] = stand_in


_swaps = _Swaps()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_swaps, "lock", threading.RLock()))


class Entered(ContextDecorator):
    """A scope around code whose global names are `namespace`."""

    def __init__(self, namespace: Namespace, *, prunes: bool = False) -> None:
        self.namespace, self.prunes = namespace, prunes
        self.outer: list[Scope | None] = []

    def __enter__(self) -> None:
        state, namespace = local.state, self.namespace
        self.outer.append(state.scope)
        state.scope = state.scope or Scope(prunes=self.prunes)
        if is_installed(namespace.get("__file__") or ""):
            if package_of(namespace) in ("numpy", "lazyad"):
                namespace = {}
            else:
                state.scope.packages.add(package_of(namespace))
        _swaps.enter(namespace)

    def __exit__(self, *exception: object) -> None:
        local.state.scope = self.outer.pop()
        _swaps.exit()

    def _recreate_cm(self) -> "Entered":
        return Entered(self.namespace)


def innermost(function: Any) -> Any:
    """Return the function behind partial applications, decorators and a callable object."""
    while hasattr(function, "__wrapped__") or isinstance(function, partial):
        function = function.__wrapped__ if hasattr(function, "__wrapped__") else function.func
    return function if hasattr(function, "__globals__") else type(function).__call__


def around(function: Callable[..., Any], *, prunes: bool = True) -> Entered:
    """Return the scope in which a transform runs `function`. One that prunes keeps no graph."""
    return Entered(getattr(innermost(function), "__globals__", {}), prunes=prunes)


def trace() -> Entered:
    """Let np.array([a, b]), np.zeros, math.sin and the like join the graph, as in a transform."""
    return Entered(_getframe(1).f_globals)
