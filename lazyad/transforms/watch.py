"""The outside state that a jitted function can reach by name, and whether it has changed."""

import builtins
import dis
import functools
import io
import logging
import pickle
import random
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from operator import is_
from types import CellType, CodeType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.scope import innermost
from lazyad.errors import is_installed, is_own
from lazyad.graph.handles import ArrayNode, LeafNode
from lazyad.graph.leaves import notice_writes
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node
from lazyad.transforms.contents import unchanged_test
from lazyad.transforms.source import FunctionSource

_MISSING = object()
_BY_VALUE = (int, float, complex, str, bytes, np.generic)
_INERT = (*_BY_VALUE, type(None), range, np.dtype, np.ufunc, io.IOBase, logging.Logger, CodeType)
_GENERATORS = (np.random.Generator, np.random.RandomState, np.random.BitGenerator, random.Random)
_REFLECTION = frozenset(
    {"getattr", "vars", "__dict__", "attrgetter", "asdict", "astuple", "globals", "eval"}
)
_GLOBAL_OPS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})
_PLAIN_BASES = frozenset({"builtins", "abc", "typing"})
# How far to follow the attributes of installed libraries' objects, whose code is not read.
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


class Watch:
    """A snapshot of what `roots` can reach. Of an object, only attributes that code names count."""

    def __init__(self, roots: Sequence[Any]) -> None:
        self._source = FunctionSource()
        #: For each test: its subject, its code, and whether a change may be a cache filling up.
        self._tests: list[tuple[str, str, bool]] = []
        self._seen: dict[int, Any] = {}
        self._names: set[str] = set()
        self._namespaces: list[tuple[Any, str, set[str]]] = []
        self._globals: set[tuple[int, str]] = set()
        self._pending: deque[tuple[Any, str, int]] = deque(
            (root, "an argument", 0) for root in roots
        )
        #: State on which a replay does not depend, provided that the trace has left it alone.
        self._during_trace: list[tuple[str, Callable[[], Any], Any]] = []
        self._packages = {_package_of(innermost(roots[0]))} - {
            "numpy",
            "lazyad",
            "builtins",
            "functools",
        }
        self._pending += [(np.random.mtrand._rand, "np.random", 0), (random._inst, "random", 0)]
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            for entry in self._namespaces:
                self._visit_named(*entry)
        self._seen.clear()
        self._namespaces.clear()

    def write_tests(self, source: FunctionSource, on_change: str) -> None:
        """Add lines that run `on_change` unless everything is as it was."""
        source.values.update({f"w{name}": value for name, value in self._source.values.items()})
        source.lines += [f"if not ({code}): {on_change}" for _, code, _ in self._tests]

    def first_change(self) -> tuple[str, bool] | None:
        """Return what has changed, and whether that looks like a cache being filled."""
        changes = [(what, False) for what, state, before in self._during_trace if state() != before]
        source = FunctionSource()
        source.values.update({f"w{name}": value for name, value in self._source.values.items()})
        source.lines.append(f"return [{', '.join(code for _, code, _ in self._tests)}]")
        results = zip(self._tests, source.build("")(), strict=True)
        changes += [
            (f"it changes {label}", may_fill) for (label, _, may_fill), held in results if not held
        ]
        return min(changes, key=lambda change: change[1], default=None)

    def _test(self, label: str, template: str, *values: Any, may_fill: bool = False) -> None:
        names = [f"w{self._source.name(value)}" for value in values]
        self._tests.append((label, template.format(*names), may_fill))

    def _once(self, what: str, state: Callable[[], Any]) -> None:
        self._during_trace.append((what, state, state()))

    def _binding(
        self, label: str, getter: str, holders: Sequence[Any], value: Any, depth: int
    ) -> None:
        count = len(holders)
        template = f"{getter} is {{{count}}} or {{{count + 1}}}({getter}, {{{count}}})"
        self._test(
            label,
            template,
            *holders,
            value,
            is_equivalent,
            may_fill=value is None or value is _MISSING,
        )
        if value is not _MISSING:
            self._pending.append((value, label, depth))

    def _entry(self, label: str, mapping: Any, key: str, depth: int = 0) -> None:
        self._binding(
            label, "{0}.get({1}, {2})", (mapping, key, _MISSING), mapping.get(key, _MISSING), depth
        )

    def _is_users(self, thing: Any) -> bool:
        module = (
            thing
            if isinstance(thing, ModuleType)
            else sys.modules.get(getattr(thing, "__module__", None) or "")
        )
        if module is None or module.__name__ == "__main__" or _package_of(thing) in self._packages:
            return True
        file = getattr(module, "__file__", None)
        return (
            not is_installed(file)
            if file
            else module.__name__.split(".")[0] not in sys.stdlib_module_names
        )

    def _visit(self, thing: Any, label: str, depth: int) -> None:
        if id(thing) in self._seen or issubclass(type(thing), _INERT) or depth > _LIBRARY_DEPTH:
            return
        self._seen[id(thing)] = thing
        if isinstance(thing, ArrayNode):
            self._node(thing, label)
        elif isinstance(thing, _GENERATORS):
            self._once(f"it draws random numbers from {label}", lambda: _generator_state(thing))
        elif (test := unchanged_test(thing)) is not None:
            self._test(f"the contents of {label}", "{0}({1})", test, thing)
            if isinstance(thing, ndarray) and thing.dtype == object:
                self._pending += [(item, label, depth) for item in thing.flat]
        elif isinstance(thing, FunctionType):
            self._function(thing, depth)
        elif isinstance(thing, ModuleType | type):
            if self._is_users(thing):
                self._namespaces.append((vars(thing), f"{thing.__name__}.", set()))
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
        code = function.__code__
        if is_own(code.co_filename):
            self._pending += [
                (vars(function)[k], "a function", 0)
                for k in vars(function).keys() & {"__wrapped__"}
            ]
            return
        for name, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
            self._binding(name, "{0}({1})", (_cell_contents, cell), _cell_contents(cell), depth)
        if is_installed(code.co_filename) and _package_of(function) not in self._packages:
            return
        self._namespaces.append((vars(function), f"{function.__name__}.", set()))
        for attribute in "__defaults__", "__kwdefaults__":
            if (defaults := getattr(function, attribute)) is not None:
                self._binding(
                    f"the defaults of {function.__name__}",
                    f"{{0}}.{attribute}",
                    (function,),
                    defaults,
                    0,
                )
        for opname, name in _names_in(code):
            if opname == "IMPORT_NAME":
                self._pending += [
                    (sys.modules.get(part), name, 0) for part in (name, name.split(".")[0])
                ]
            elif opname in _GLOBAL_OPS:
                is_builtin = name not in function.__globals__ and hasattr(builtins, name)
                if name in _REFLECTION:
                    self._names.add(name)
                if name in ("globals", "eval"):
                    self._namespaces.append((function.__globals__, "", set()))
                if not is_builtin and (id(function.__globals__), name) not in self._globals:
                    self._globals.add((id(function.__globals__), name))
                    self._entry(name, function.__globals__, name)
            elif opname != "STORE_ATTR" or code.co_name not in ("__init__", "__post_init__"):
                self._names.add(name)

    def _container(self, thing: Any, label: str, depth: int) -> None:
        items: Any = ()
        if isinstance(thing, dict):
            items = list(dict.values(thing))
            template = "{0}({1}, {2}) and {0}({1}.values(), {3})"
            self._test(
                label,
                template,
                _same_items,
                thing,
                list(thing),
                list(thing.values()),
                may_fill=True,
            )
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
        elif type(thing).__name__ in ("builtin_function_or_method", "method-wrapper"):
            items = (thing.__self__,)
        elif isinstance(thing, Iterator) and not self._is_users(type(thing)):
            self._once(f"it can advance the iterator {label}", object)  # its position is hidden
        self._pending += [
            (item, label, depth) for item in items if not issubclass(type(item), _INERT)
        ]

    def _instance(self, thing: Any, label: str, depth: int) -> None:
        kind = type(thing)
        self._pending.append((kind, label, 0))
        is_plain = kind is SimpleNamespace or all(
            self._is_users(base) or base.__module__ in _PLAIN_BASES for base in kind.__mro__
        )
        slots = [
            (n, d)
            for base in kind.__mro__
            if hasattr(base, "__slots__")
            for n, d in vars(base).items()
            if type(d).__name__ == "member_descriptor"
        ]
        for name, _ in slots:
            self._binding(
                f"{label}.{name}",
                "getattr({0}, {1}, {2})",
                (thing, name, _MISSING),
                getattr(thing, name, _MISSING),
                depth + (not is_plain),
            )
        attributes = getattr(thing, "__dict__", None)
        if type(attributes) is not dict:
            return
        if is_plain:
            self._namespaces.append((attributes, f"{label}.", set()))
            self._test(
                f"the attributes of {label}",
                "len({0}) == {1} or {2}({0}, {3}, {4})",
                attributes,
                len(attributes),
                _gained_none,
                set(attributes),
                self._names,
                may_fill=True,
            )
        else:
            self._container(attributes, label, depth + 1)

    def _visit_named(self, namespace: Any, prefix: str, done: set[str]) -> None:
        everything = not self._names.isdisjoint(_REFLECTION)
        for name, value in list(namespace.items()):
            is_special = name.startswith("__") and name.endswith("__")
            # Python calls special methods without the code naming them.
            is_reached = (
                isinstance(value, FunctionType) if is_special else everything or name in self._names
            )
            if is_reached and name not in done:
                done.add(name)
                self._entry(prefix + name, namespace, name)


def _gained_none(attributes: dict[str, Any], before: set[str], names: set[str]) -> bool:
    """Tell whether no new attribute has a name that the code uses; it could hide a class's."""
    return names.isdisjoint(attributes.keys() - before)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str, str], ...]:
    """List each name that the code or its inner functions use, with the instruction that does."""
    found = [(i.opname, i.argval) for i in dis.get_instructions(code) if i.opcode in dis.hasname]
    inner = [pair for c in code.co_consts if isinstance(c, CodeType) for pair in _names_in(c)]
    return tuple(dict.fromkeys(found + inner))


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, ModuleType) else getattr(thing, "__module__", None)
    return str(name).split(".")[0]
