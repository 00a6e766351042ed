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
from types import ModuleType
from typing import Any

import numpy as np

from lazyad.dispatch.call_sites import attribute_loads
from lazyad.dispatch.stand_ins import AT_CALLS, FOR_USERS, with_lists
from lazyad.errors import is_installed
from lazyad.graph.state import Scope, local
from lazyad.ops.declare import INTERCEPTS, UFUNCS

Namespace = dict[str, Any]


def package_of(namespace: Namespace) -> str:
    return str(namespace.get("__name__")).split(".")[0]


def _switch(module: ModuleType, name: str) -> property:
    contents = vars(module)
    original = contents[name]
    always = FOR_USERS.get(module, {}).get(name)
    at_calls = AT_CALLS.get(name) or partial(with_lists, original)

    def get(_: ModuleType) -> Any:
        scope, current = local.state.scope, contents[name]
        if scope is None or current is not original:
            return current
        frame = sys._getframe(1)
        code = frame.f_code
        if is_installed(code.co_filename) and not (
            scope.packages and package_of(frame.f_globals) in scope.packages
        ):
            return original
        loaded, is_called = attribute_loads(code).get(frame.f_lasti, ("", False))
        if loaded != name:  # the lookup comes from C code, which has no frame and needs real arrays
            return original
        return always or (at_calls if is_called else original)

    return property(get, lambda _, value: contents.__setitem__(name, value))


def _scoped_class(module: ModuleType) -> type:
    takes_lists = {f for f, intercept in INTERCEPTS.items() if intercept.arrays} | set(UFUNCS)
    names = {name for name, f in vars(module).items() if callable(f) and f in takes_lists}
    names |= set(FOR_USERS.get(module, ())) | (set(AT_CALLS) if module is np else set())
    members: Namespace = {name: _switch(module, name) for name in names}
    # With a __getattr__, the interpreter cannot specialise a lookup to read the module's dict.
    members["__getattr__"] = ModuleType.__getattribute__
    return type("module", (ModuleType,), {"__slots__": (), **members})


_CLASSES = {module: _scoped_class(module) for module in (np, np.linalg, math)}
_BY_ORIGINAL: dict[int, Any] = {
    id(stand_in._lazyad_original): stand_in
    for stand_ins in FOR_USERS.values()
    for stand_in in stand_ins.values()
}


class _Swaps:
    """What is swapped for as long as any thread is in a scope."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.scopes = 0
        self.classes: list[tuple[ModuleType, type]] = []
        self.names: list[tuple[Namespace, str, Any]] = []
        self.module_count = 0
        self.user_modules: list[Namespace] = []
        self.imported: dict[int, tuple[int, list[str]]] = {}

    def enter(self, namespace: Namespace) -> None:
        with self.lock:
            self.scopes += 1
            if self.scopes == 1:
                for module, scoped in _CLASSES.items():
                    self.classes.append((module, type(module)))
                    module.__class__ = scoped
            if self.module_count != len(sys.modules):
                self._find_user_modules()
            for other in (namespace, *self.user_modules):
                size, names = self.imported.get(id(other), (-1, ()))
                if names or size != len(other):
                    self._swap_imports(other)

    def exit(self) -> None:
        with self.lock:
            self.scopes -= 1
            while not self.scopes and self.names:
                namespace, name, original = self.names.pop()
                if namespace.get(name) is _BY_ORIGINAL[id(original)]:
                    namespace[name] = original
            while not self.scopes and self.classes:
                module, kind = self.classes.pop()
                module.__class__ = kind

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
            names = [name for name, value in list(namespace.items()) if id(value) in _BY_ORIGINAL]
            self.imported[id(namespace)] = len(namespace), names
        for name in names:
            if (stand_in := _BY_ORIGINAL.get(id(namespace.get(name)))) is not None:
                self.names.append((namespace, name, namespace[name]))
                namespace[name] = stand_in


_swaps = _Swaps()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=lambda: setattr(_swaps, "lock", threading.RLock()))


class Entered(ContextDecorator):
    """A scope around code whose global names are `namespace`."""

    def __init__(self, namespace: Namespace) -> None:
        self.namespace = namespace
        self.outer: list[Scope | None] = []

    def __enter__(self) -> None:
        state, namespace = local.state, self.namespace
        self.outer.append(state.scope)
        state.scope = state.scope or Scope()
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
    while (
        inner := function.func
        if isinstance(function, partial)
        else getattr(function, "__wrapped__", None)
    ):
        function = inner
    return function if hasattr(function, "__globals__") else type(function).__call__


def around(function: Callable[..., Any]) -> Entered:
    """Return the scope in which a transform runs `function`."""
    return Entered(getattr(innermost(function), "__globals__", {}))


def trace() -> Entered:
    """Let np.array([a, b]), np.zeros, math.sin and the like join the graph, as in a transform."""
    return Entered(sys._getframe(1).f_globals)
