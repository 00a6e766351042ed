"""The outside state that a jitted function can reach by name, and whether it has changed."""

import builtins
import dis
import functools
import gc
import io
import logging
import pickle
import random
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from types import (
    BuiltinMethodType,
    CellType,
    CodeType,
    FunctionType,
    MappingProxyType,
    MemberDescriptorType,
    MethodType,
    MethodWrapperType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np
from numpy import ndarray

from lazyad.dispatch.scope import innermost
from lazyad.errors import is_installed, is_own
from lazyad.graph.handles import ArrayNode
from lazyad.graph.leaves import notice_writes
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node
from lazyad.graph.source_text import FunctionSource
from lazyad.graph.variables import LeafNode
from lazyad.transforms.contents import unchanged_test
from lazyad.transforms.transformed import Transformed

_MISSING = object()
_BY_VALUE = (int, float, complex, str, bytes, np.generic)
_INERT = (*_BY_VALUE, type(None), range, np.dtype, np.ufunc, io.IOBase, logging.Logger, CodeType)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_REFLECTION = frozenset(
    {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "globals", "eval"}
)
_GLOBAL_OPS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})
_PLAIN_BASES = frozenset({"builtins", "abc", "typing"})
# Their globals hold nothing that changes a result, and they are too large to read.
_STATELESS = frozenset({"numpy", "scipy", "pandas", "cupy", "cupyx", "lazyad"})
# How many calls and attributes deep to follow other installed libraries.
_LIBRARY_DEPTH = 4


def is_equivalent(a: Any, b: Any) -> bool:
    """Tell whether a name that was bound to `b` may as well be bound to `a`."""
    if type(a) is type(b) and isinstance(a, _BY_VALUE):
        return bool(a == b) and repr(a) == repr(b)
    if type(a) is type(b) is tuple:
        return len(a) == len(b) and all(map(is_equivalent, a, b))
    # Another thread's scope may have swapped one for its stand-in.
    is_swapped = type(a) is type(b) is MethodType or FunctionType in (type(a), type(b))
    return a is b or (
        is_swapped and getattr(a, "_lazyad_original", a) == getattr(b, "_lazyad_original", b)
    )


def _same_items(container: Any, items: Sequence[Any]) -> bool:
    if len(container) != len(items):
        return False
    return all(map(is_, container, items)) or all(map(is_equivalent, container, items))


def _cell_contents(cell: CellType) -> Any:
    try:
        return cell.cell_contents
    except ValueError:
        return _MISSING


def _generator_state(generator: Any) -> Any:
    if isinstance(generator, random.SystemRandom):
        return object()
    if isinstance(generator, random.Random):
        return generator.getstate()
    bits = getattr(generator, "bit_generator", generator)
    state = bits.get_state() if isinstance(bits, np.random.RandomState) else bits.state
    return pickle.dumps((state, getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)))


def _leaf_state(node: Node) -> Any:
    notice_writes(node.sources)
    return node.computed, None if node.grad is None else node.grad.tobytes()


class _Namespace(NamedTuple):
    """The attributes of an object, a class or a module. Only those that code names count."""

    contents: Any
    label: str
    depth: int
    done: set[str]


class Watch:
    """A snapshot of what a function and its static arguments can reach."""

    def __init__(self, function: Callable[..., Any], arguments: Sequence[Any]) -> None:
        self._values = FunctionSource(prefix="w")
        #: For each test: its subject, its code, and whether a change may be a cache filling up.
        self._tests: list[tuple[str, str, bool]] = []
        #: State on which a replay does not depend, provided that the trace has left it alone.
        self._during_trace: list[tuple[str, Callable[[], Any], Any]] = []
        self._seen: dict[int, tuple[Any, int]] = {}
        self._names: set[str] = set()
        #: By id: the random generators that can be reached.
        self.generators: dict[int, Any] = {}
        self._namespaces: list[_Namespace] = []
        self._globals: set[tuple[int, str]] = set()
        self._package = _package_of(innermost(function))
        #: What is yet to be visited, each with its label and its depth in libraries.
        self._pending = deque((root, "an argument", 0) for root in (function, *arguments))
        self._pending.append((np.random.mtrand._rand, "np.random", 0))
        # Event loops draw from `random`, so among threads it counts only if the code comes near it.
        if threading.active_count() == 1:
            self._pending.append((random._inst, "random", 0))
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for namespace in self._namespaces:
                self._visit_named(namespace)
        self._seen.clear()
        self._namespaces.clear()

    def write_tests(self, source: FunctionSource, on_change: str) -> None:
        """Add lines that run `on_change` unless everything is as it was."""
        source.values |= self._values.values
        source.lines += [f"if not ({code}): {on_change}" for _, code, _ in self._tests]

    def first_change(self) -> tuple[str, bool] | None:
        """Return what has changed, and whether that looks like a cache being filled."""
        changes = [(what, False) for what, state, before in self._during_trace if state() != before]
        changes += [(f"it changes {label}", may_fill) for label, may_fill in self._failed()]
        return min(changes, key=lambda change: change[1], default=None)

    def stale_label(self) -> str | None:
        return next((label for label, _ in self._failed()), None)

    def _failed(self) -> list[tuple[str, bool]]:
        self._values.lines = [f"return [{', '.join(code for _, code, _ in self._tests)}]"]
        results = zip(self._tests, self._values.build("")(), strict=True)
        return [(label, may_fill) for (label, _, may_fill), held in results if not held]

    def _test(self, label: str, template: str, *values: Any, may_fill: bool = False) -> None:
        self._tests.append((label, template.format(*map(self._values.name, values)), may_fill))

    def _once(self, what: str, state: Callable[[], Any]) -> None:
        self._during_trace.append((what, state, state()))

    def _binding(self, label: str, depth: int, value: Any, getter: str, *holders: Any) -> None:
        """Watch `value`, and that the expression `getter` keeps giving it."""
        found, name = getter.format(*map(self._values.name, holders)), self._values.name(value)
        code = f"{found} is {name} or {self._values.name(is_equivalent)}({found}, {name})"
        self._tests.append((label, code, value is None or value is _MISSING))
        self._pending.append((value, label, depth))

    def _entry(self, label: str, depth: int, mapping: Any, key: str) -> None:
        value = mapping.get(key, _MISSING)
        self._binding(label, depth, value, "{0}.get({1}, {2})", mapping, key, _MISSING)

    def _attribute(self, label: str, depth: int, thing: Any, name: str) -> None:
        value = getattr(thing, name, _MISSING)
        self._binding(label, depth, value, "getattr({0}, {1}, {2})", thing, name, _MISSING)

    def _depth_inside(self, owner: Any, depth: int) -> int:
        """Return the depth of what a module, a class or a function holds: 0 for the user's own."""
        package = _package_of(owner)
        module = owner if isinstance(owner, ModuleType) else sys.modules.get(owner.__module__ or "")
        if module is random or getattr(module, "__dict__", {}).get("random") is random:
            self._pending.append((random._inst, "random", 0))
        file = getattr(module, "__file__", None)
        is_library = is_installed(file) if file else package in sys.stdlib_module_names
        if not is_library or package == "__main__":
            return 0
        if package in _STATELESS or package in sys.stdlib_module_names:
            return _LIBRARY_DEPTH + 1
        return 0 if package == self._package else depth + 1

    def _visit(self, thing: Any, label: str, depth: int) -> None:
        _, earlier = self._seen.get(id(thing), (None, _LIBRARY_DEPTH + 1))
        if depth >= earlier or thing is _MISSING or issubclass(type(thing), _INERT):
            return
        self._seen[id(thing)] = thing, depth
        if isinstance(thing, ArrayNode):
            self._node(thing, label)
        elif isinstance(thing, _GENERATORS):
            self.generators[id(thing)] = thing
            self._once(f"it draws random numbers from {label}", lambda: _generator_state(thing))
        elif (test := unchanged_test(thing)) is not None:
            self._test(f"the contents of {label}", "{0}({1})", test, thing)
            if isinstance(thing, ndarray) and thing.dtype == object:
                self._pending += [(item, label, depth) for item in thing.flat]
        elif isinstance(thing, Transformed):
            self._pending.append((thing.__wrapped__, label, depth))
        elif isinstance(thing, FunctionType):
            self._function(thing, depth)
        elif isinstance(thing, ModuleType | type):
            inside = self._depth_inside(thing, depth)
            if inside <= (_LIBRARY_DEPTH if isinstance(thing, ModuleType) else 0):
                self._namespace(vars(thing), thing.__name__, inside)
                self._pending += [(base, label, 0) for base in getattr(thing, "__bases__", ())]
        else:
            self._container(thing, label, depth)
            self._instance(thing, label, depth)

    def _node(self, array: ArrayNode, label: str) -> None:
        self._test(label, "{0}.node is {1}", array, array.node)
        if isinstance(array, LeafNode):
            # Its value is an input of the plan. Only a change that the trace makes matters.
            self._once(f"it changes {label}", lambda: _leaf_state(array.node))
        elif not array.node.sources & ledger.live:  # it may be an earlier call's borrowed array
            self._pending.append((array.node.output, label, 0))

    def _function(self, function: FunctionType, depth: int) -> None:
        code, names = function.__code__, function.__globals__
        if is_own(code.co_filename):
            self._pending.append((vars(function).get("__wrapped__"), "a function", depth))
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._binding(name, depth, _cell_contents(cell), "{0}({1})", _cell_contents, cell)
        # A decorator's wrapper takes the __module__ of what it wraps, so the file has to tell.
        module = sys.modules.get(names.get("__name__", ""))
        depth = (
            self._depth_inside(module, depth) if module and is_installed(code.co_filename) else 0
        )
        if depth > _LIBRARY_DEPTH:
            return
        self._namespaces.append(_Namespace(vars(function), function.__name__, depth, set()))
        for attribute in "__defaults__", "__kwdefaults__":
            if getattr(function, attribute) is not None:
                self._attribute(f"the defaults of {function.__name__}", depth, function, attribute)
        for opname, name in _names_in(code):
            if opname == "IMPORT_NAME":
                self._pending += [
                    (sys.modules.get(m), m, depth) for m in {name, name.split(".")[0]}
                ]
            elif opname in _GLOBAL_OPS:
                self._global(names, name, depth)
            elif opname != "STORE_ATTR" or code.co_name not in ("__init__", "__post_init__"):
                self._names.add(name)

    def _global(self, names: dict[str, Any], name: str, depth: int) -> None:
        if name in _REFLECTION and not depth:
            self._names.add(name)
            if name in ("globals", "eval"):
                self._namespaces.append(_Namespace(names, "globals()", 0, set()))
        is_builtin = name not in names and hasattr(builtins, name)
        if not is_builtin and (id(names), name) not in self._globals:
            self._globals.add((id(names), name))
            self._entry(name, depth, names, name)

    def _container(self, thing: Any, label: str, depth: int) -> None:
        items: Any = ()
        if isinstance(thing, dict):
            items, test = list(thing.values()), "{0}({1}, {2}) and {0}({1}.values(), {3})"
            self._test(label, test, _same_items, thing, list(thing), items, may_fill=True)
        elif isinstance(thing, list | set | deque):
            items = list(thing)
            self._test(label, "{0}({1}, {2})", _same_items, thing, items)
        elif isinstance(thing, tuple | frozenset):
            items = thing
        elif isinstance(thing, functools.partial):
            items = thing.func, thing.args, thing.keywords
        elif isinstance(thing, property):
            items = thing.fget, thing.fset
        elif isinstance(thing, MethodType | staticmethod | classmethod):
            items = thing.__func__, getattr(thing, "__self__", None)
        elif isinstance(thing, BuiltinMethodType | MethodWrapperType):
            items = (thing.__self__,)
        elif isinstance(thing, MappingProxyType):
            self._container(gc.get_referents(thing)[0], label, depth)
        elif isinstance(thing, Iterator) and self._depth_inside(type(thing), 0):
            self._once(f"it can advance the iterator {label}", object)  # its position is hidden
        self._pending += [(x, label, depth) for x in items if not issubclass(type(x), _INERT)]

    def _instance(self, thing: Any, label: str, depth: int) -> None:
        kinds = type(thing).__mro__
        self._pending.append((kinds[0], label, 0))
        # A library's methods are not read, so any attribute of its objects may matter.
        is_users = kinds[0] is SimpleNamespace or not any(
            self._depth_inside(kind, 0) for kind in kinds if kind.__module__ not in _PLAIN_BASES
        )
        depth += not is_users
        for kind in kinds:
            for name, member in vars(kind).items() if hasattr(kind, "__slots__") else ():
                if isinstance(member, MemberDescriptorType):
                    self._attribute(f"{label}.{name}", depth, thing, name)
        if type(attributes := getattr(thing, "__dict__", None)) is dict:
            self._test(f"the attributes of {label}", "{0}.__dict__ is {1}", thing, attributes)
            if is_users:
                self._namespace(attributes, label, depth)
            else:
                self._container(attributes, label, depth)

    def _namespace(self, contents: Any, label: str, depth: int) -> None:
        self._namespaces.append(_Namespace(contents, label, depth, set()))
        values = contents, len(contents), _gained_none, set(contents), self._names
        test = "len({0}) == {1} or {2}({0}, {3}, {4})"
        self._test(f"the attributes of {label}", test, *values, may_fill=True)

    def _visit_named(self, namespace: _Namespace) -> None:
        contents, label, depth, done = namespace
        everything = not depth and not self._names.isdisjoint(_REFLECTION)
        for name, value in list(contents.items()):
            if name.startswith("__") and name.endswith("__"):
                is_reached = isinstance(value, FunctionType)  # Python calls it unnamed
            else:
                is_reached = everything or name in self._names
            if is_reached and name not in done:
                done.add(name)
                self._entry(f"{label}.{name}", depth, contents, name)


def _gained_none(attributes: dict[str, Any], before: set[str], names: set[str]) -> bool:
    """Tell whether the code could see none of the attributes that have been added."""
    return names.isdisjoint(_REFLECTION) and names.isdisjoint(attributes.keys() - before)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, str], ...]:
    """List each name that the code or its inner functions use, with the instruction that does."""
    found = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname]
    inner = [pair for c in code.co_consts if isinstance(c, CodeType) for pair in _names_in(c)]
    return tuple(dict.fromkeys(found + inner))


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).split(".")[0]
