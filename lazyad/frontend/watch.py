"""The outside state that a traced function has read, and whether it has changed since.

A watch is filled while the function runs. Rewritten code reports each function that it enters and
each attribute that it reads, and the watch adds a test that the same read would give the same
value. A value that is found in this way is *outside*: it was there before the call. Arrays and
built-in containers are then compared by content. Any other object is looked into only as far as
it is read, unless it is *exposed* to code that is not rewritten, which may read all of it.

The same tests, run when the function returns, tell whether it has changed anything.
"""

import dis
import functools
import gc
import os
import pickle
import random
import sys
import threading
import weakref
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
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
)
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.frontend.contents import has_hidden_state, is_inert, unchanged_test
from lazyad.frontend.origins import Origin, is_stateless, origin_of
from lazyad.frontend.session import session
from lazyad.graph.arrays import as_numeric
from lazyad.graph.devices import on_host
from lazyad.graph.handles import ArrayNode
from lazyad.graph.internals import environment_table, global_generator
from lazyad.graph.leaves import notice_writes
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node
from lazyad.graph.source_text import FunctionSource
from lazyad.graph.variables import LeafNode

_MISSING = object()
_BY_VALUE = (int, float, complex, str, bytes, np.number, np.bool_)
_GENERATORS = (
    *(np.random.Generator, np.random.RandomState, np.random.BitGenerator),
    *(np.random.SeedSequence, random.Random),
)
_GLOBAL_OPS = frozenset({"LOAD_GLOBAL", "STORE_GLOBAL", "DELETE_GLOBAL", "LOAD_NAME"})
_DICT_VIEWS: tuple[type, ...] = (
    MappingProxyType,
    type({}.keys()),
    type({}.values()),
    type({}.items()),
)
#: Python calls these methods by itself, so they are never rewritten.
_IMPLICIT = frozenset(
    f"__{name}__" for name in ("bool", "len", "hash", "eq", "index", "format", "str")
)
_COLLECTIONS = (list, tuple, set, frozenset, deque)
# How many objects deep an exposed object of an installed library is followed.
_LIBRARY_DEPTH = 4


def is_equivalent(a: Any, b: Any) -> bool:
    """Tell whether a name that was bound to `b` may as well be bound to `a`."""
    if type(a) is not type(b):
        return False
    if isinstance(a, _BY_VALUE):
        return bool(a == b) and repr(a) == repr(b)
    if type(a) is tuple:
        return len(a) == len(b) and all(map(is_equivalent, a, b))
    return a is b or (type(a) in (MethodType, BuiltinMethodType) and a == b)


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
    if type(state) is tuple:  # every watch has np.random's, and pickling it is slow
        return state[1].tobytes(), state[2:]
    return pickle.dumps((state, getattr(getattr(bits, "seed_seq", None), "n_children_spawned", 0)))


def _leaf_state(node: Node) -> Any:
    notice_writes(node.sources)
    grad = None if node.grad is None else on_host(as_numeric(node.grad, copy=False))
    return node.computed, None if grad is None else grad.tobytes()


def _own_attributes(thing: Any) -> dict[str, Any] | None:
    """Return an instance's dict, without running any code of its class."""
    try:
        found = object.__getattribute__(thing, "__dict__")
    except (AttributeError, TypeError):
        return None
    return found if isinstance(found, dict) else None


def _is_users(kind: type) -> bool:
    file = getattr(sys.modules.get(kind.__module__), "__file__", None) or "<unknown>"
    return origin_of(file, kind.__module__) is Origin.USER and not is_stateless(kind.__module__)


@functools.lru_cache(maxsize=4096)
def _names_in(code: CodeType) -> tuple[tuple[str | None, str], ...]:
    """List the globals that the code or its inner functions use, and what they import by name."""
    found: list[tuple[str | None, str]] = []
    module = ""
    for instruction in dis.get_instructions(code):
        if instruction.opname in _GLOBAL_OPS:
            found.append((None, instruction.argval))
        elif instruction.opname == "IMPORT_NAME":
            module = instruction.argval
        elif instruction.opname == "IMPORT_FROM":
            found.append((module, instruction.argval))
    inner = [pair for c in code.co_consts if isinstance(c, CodeType) for pair in _names_in(c)]
    return tuple(dict.fromkeys(found + inner))


class Watch:
    """What one call has read from outside. Use `recording` around that call."""

    def __init__(self, *roots: Any, is_replayed: bool = True) -> None:
        self._values = FunctionSource(prefix="w")
        #: For each test: its subject, its code, and whether a change may be a cache filling up.
        self._tests: list[tuple[str, str, bool]] = []
        #: State on which a replay does not depend, provided that the call has left it alone.
        self._during_call: list[tuple[str, Callable[[], Any], Any]] = []
        #: By id: each object from outside, and what to call it.
        self._outside: dict[int, tuple[Any, str]] = {}
        self._done: set[tuple[Any, ...]] = set()
        self._is_replayed, self.has_roots = is_replayed, bool(roots)
        self.obstacle: str | None = None
        #: The call prints, logs or warns, which is no obstacle to `jit`.
        self.has_output = False
        #: By location: why a loop was written out.
        self.uncaptured: dict[Any, str] = {}
        #: By id, the random generators from outside; and the arrays.
        self.generators: dict[int, Any] = {}
        self.arrays: list[Any] = []
        self.reach(roots, "an argument")
        self.reach([global_generator(np.random)], "np.random")
        # Event loops draw from `random`, so among threads it counts only if the code comes near it.
        if threading.active_count() == 1:
            self.reach([global_generator(random)], "random")

    @contextmanager
    def recording(self) -> Iterator["Watch"]:
        before = session.watches
        try:
            session.watches = (*before, self)
            yield self
        finally:
            session.watches = before
            self._done.clear()

    def write_tests(self, source: FunctionSource, on_change: str) -> None:
        """Add lines that run `on_change` unless everything is as it was."""
        source.values |= self._values.values
        source.lines += [f"if not ({code}): {on_change}" for _, code, _ in self._tests]

    def first_change(self) -> tuple[str, bool] | None:
        """Return why the call cannot be replayed, and whether that looks like a cache filling."""
        changes = [(what, False) for what, state, before in self._during_call if state() != before]
        changes += [(self.obstacle, False)] if self.obstacle else []
        changes += [(f"it changes {label}", may_fill) for label, may_fill in self._failed()]
        return min(changes, key=lambda change: change[1], default=None)

    def stale_label(self) -> str | None:
        return next((label for label, _ in self._failed()), None)

    def _failed(self) -> list[tuple[str, bool]]:
        if not self._tests:
            return []
        self._values.lines = [f"return [{', '.join(code for _, code, _ in self._tests)}]"]
        results = zip(self._tests, self._values.build("")(), strict=True)
        return [(label, may_fill) for (label, _, may_fill), held in results if not held]

    def block(self, obstacle: str) -> None:
        self.obstacle = self.obstacle or obstacle

    def note_write(self, array: Any) -> None:
        if any(isinstance(x, ndarray) and np.may_share_memory(array, x) for x in self.arrays):
            self.block(f"it stores its results in {self._label(array)}")

    def _label(self, thing: Any) -> str:
        return self._outside.get(id(thing), (None, "an array from outside"))[1]

    def _is_first(self, *key: Any) -> bool:
        count = len(self._done)
        self._done.add(key)
        return len(self._done) > count

    def _test(self, label: str, template: str, *values: Any, may_fill: bool = False) -> None:
        self._tests.append((label, template.format(*map(self._values.name, values)), may_fill))

    def _binding(self, label: str, value: Any, getter: str, *holders: Any) -> None:
        """Watch `value`, and that the expression `getter` keeps giving it."""
        found, name = getter.format(*map(self._values.name, holders)), self._values.name(value)
        code = f"{found} is {name} or {self._values.name(is_equivalent)}({found}, {name})"
        self._tests.append((label, code, value is None or value is _MISSING))
        self.reach([value], label)

    def _entry(self, label: str, holder: Any, mapping: Any, key: str) -> None:
        if self._is_first(id(holder), key):
            self._values.name(holder)  # so that its id stays its own
            value = mapping.get(key, _MISSING)
            self._binding(label, value, "{0}.get({1}, {2})", mapping, key, _MISSING)

    def _member(self, label: str, thing: Any, name: str) -> None:
        """Watch an attribute that no Python code computes."""
        if self._is_first(id(thing), ".", name):
            value = getattr(thing, name, _MISSING)
            self._binding(label, value, "getattr({0}, {1}, {2})", thing, name, _MISSING)

    def reach(self, things: Iterable[Any], label: str) -> None:
        """Take note of values from outside."""
        pending = list(things)
        for thing in pending:
            if id(thing) not in self._outside and thing is not _MISSING and not is_inert(thing):
                self._outside[id(thing)] = thing, label
                pending += self._snapshot(thing, label)

    def _snapshot(self, thing: Any, label: str) -> Iterable[Any]:
        """Add the tests of a value's contents, and return the values that it holds."""
        kind = type(thing)
        if issubclass(kind, ArrayNode):
            return self._node(thing, label)
        if issubclass(kind, _GENERATORS):
            self.generators[id(thing)] = thing
            state = functools.partial(_generator_state, thing)
            self._during_call.append((f"it draws random numbers from {label}", state, state()))
        elif (test := unchanged_test(thing, may_compile=self._is_replayed)) is not None:
            self._test(f"the contents of {label}", "{0}({1})", test, thing)
            self.arrays += [thing] if hasattr(kind, "__dlpack__") else []
            return thing.flat if isinstance(thing, ndarray) and thing.dtype == object else ()
        elif issubclass(kind, dict):
            base: Any = OrderedDict if issubclass(kind, OrderedDict) else dict
            keys, items = list(base.keys(thing)), list(base.values(thing))
            code = "{0}({1}.keys({2}), {3}) and {0}({1}.values({2}), {4})"
            self._test(label, code, _same_items, base, thing, keys, items, may_fill=True)
            return *keys, *items
        elif issubclass(kind, list | set | deque):
            self._test(label, "{0}({1}, {2})", _same_items, thing, items := list(thing))
            return items
        return _parts_of(thing)

    def _node(self, array: ArrayNode, label: str) -> Iterable[Any]:
        self._test(label, "{0}.node is {1}", array, array.node)
        if isinstance(array, LeafNode):
            # Its value is an input of the plan. Only a change that the call makes matters.
            state = functools.partial(_leaf_state, array.node)
            self._during_call.append((f"it changes {label}", state, state()))
        # It may be an earlier call's borrowed array.
        return () if array.node.sources & ledger.live else [array.node.output]

    def enter(self, function: FunctionType) -> None:
        """Watch what a function that is about to run has: its code, defaults, cells and globals."""
        code, name = function.__code__, function.__name__
        if id(function) in self._outside and self._is_first(id(function)):
            for variable, cell in zip(code.co_freevars, function.__closure__ or (), strict=True):
                if self._is_first(id(cell)):
                    self._binding(variable, _cell_contents(cell), "{0}({1})", _cell_contents, cell)
            if not is_stateless(function.__globals__.get("__name__", "")):
                self._test(f"the code of {name}", "{0}.__code__ is {1}", function, code)
                for defaults in "__defaults__", "__kwdefaults__":
                    if getattr(function, defaults) is not None:
                        self._member(f"the defaults of {name}", function, defaults)
        self._globals(code, function.__globals__)

    def _globals(self, code: CodeType, names: dict[str, Any]) -> bool:
        if is_stateless(names.get("__name__", "")) or not self._is_first(id(code), id(names)):
            return False
        self._values.name(code)
        for module, name in _names_in(code):
            if module is not None and module in sys.modules:
                self.attribute(sys.modules[module], name)
            elif name in names or name not in vars(sys.modules["builtins"]):
                self._entry(name, names, names, name)
        return True

    def enter_unrewritten(self, code: CodeType, names: dict[str, Any]) -> None:
        """The same for code whose reads cannot be seen, so that all that it names is exposed."""
        module = names.get("__name__", "")
        if "random" in code.co_names and names.get("random") is random:
            self.reach([global_generator(random)], "random")
        if module == "os" and code.co_qualname.startswith(type(os.environ).__name__):
            self.reach([environment_table()], "os.environ")
        elif module == "random":
            self.reach([global_generator(random)], "random")
        elif self._globals(code, names):
            used = [names.get(name) for _, name in _names_in(code)]
            modules = [value for value in used if isinstance(value, ModuleType)]
            for other, name in ((m, n) for m in modules for n in code.co_names if n in vars(m)):
                self.attribute(other, name)
                used.append(vars(other)[name])
            if origin_of(code.co_filename, module) is Origin.USER:
                self.expose(used)

    def attribute(self, thing: Any, name: str) -> None:
        """Watch all the places where a read or a store of an attribute looks."""
        if isinstance(thing, ModuleType):
            if not is_stateless(thing.__name__) or (thing is sys and name == "argv"):
                self._entry(f"{thing.__name__}.{name}", thing, vars(thing), name)
            elif isinstance(value := vars(thing).get(name), BuiltinMethodType | MethodType):
                self.reach([value], thing.__name__)
            return
        is_class = issubclass(type(thing), type)
        found = self._class_attribute(thing if is_class else type(thing), name)
        if is_class or id(thing) not in self._outside:
            return
        label, attributes = f"{self._label(thing)}.{name}", _own_attributes(thing)
        if name == "__dict__":
            self.reach([attributes], self._label(thing))
        elif isinstance(found, MemberDescriptorType) or isinstance(thing, weakref.ProxyTypes):
            self._member(label, thing, name)
        elif attributes is not None:
            if self._is_first(id(thing), "__dict__"):
                self._test(self._label(thing), "{0}.__dict__ is {1}", thing, attributes)
            self._entry(label, attributes, attributes, name)
        if has_hidden_state(thing) and not callable(found) and name not in (attributes or ()):
            self.expose([thing])

    def _class_attribute(self, kind: type, name: str) -> Any:
        for base in kind.__mro__:
            if not is_stateless(base.__module__):
                self._entry(f"{base.__name__}.{name}", base, vars(base), name)
            if name in vars(base):
                return vars(base)[name]
        return None

    def repeatable(self, function: Callable[..., Any], args: Sequence[Any], result: Any) -> None:
        """Watch a call that only looks something up, by making it again."""
        self._binding(f"the result of {function!r}", result, "{0}(*{1})", function, tuple(args))

    def expose(self, things: Iterable[Any]) -> None:
        """Watch all of the objects from outside that these values are, or hold."""
        pending, seen = [(thing, 0) for thing in things], set()
        for thing, depth in pending:
            if id(thing) in seen or is_inert(thing) or isinstance(thing, ArrayNode | ModuleType):
                continue
            seen.add(id(thing))
            is_outside = id(thing) in self._outside
            if is_outside and not self._is_first(id(thing), "exposed"):
                continue
            held = [*_parts_of(thing), *self._exposed(thing, is_outside, depth)]
            depth += not (isinstance(thing, (dict, *_COLLECTIONS)) or _is_users(type(thing)))
            pending += [(item, depth) for item in held if depth <= _LIBRARY_DEPTH]

    def _exposed(self, thing: Any, is_outside: bool, depth: int) -> Iterable[Any]:
        if isinstance(thing, FunctionType):
            if origin_of(thing.__code__.co_filename, str(thing.__module__)) is not Origin.USER:
                return ()
            self.enter(thing)
            cells = map(_cell_contents, thing.__closure__ or ())
            return *cells, thing.__defaults__, thing.__kwdefaults__
        if isinstance(thing, type):
            return self._class_members(thing)
        label, attributes = self._label(thing), _own_attributes(thing) or {}
        # An array is watched already, but for what a subclass adds, such as a unit.
        is_subclass = isinstance(thing, ndarray) and bool(attributes)
        if isinstance(thing, _GENERATORS) or (
            not is_subclass and id(thing) in map(id, self.arrays)
        ):
            return ()
        if is_outside and has_hidden_state(thing):
            if isinstance(thing, Iterator):
                self.block(f"it can advance the iterator {label}")
            elif not depth:
                self.block(f"it uses {label}, a {type(thing).__name__} that it cannot look into")
        module = type(thing).__module__
        is_whole = is_stateless(module) or (module.startswith("astropy.units") and not is_subclass)
        if is_whole and unchanged_test(thing, may_compile=False):
            return ()
        kinds = type(thing).__mro__
        slots = [
            n
            for k in kinds
            if "__slots__" in vars(k)
            for n, m in vars(k).items()
            if type(m) is MemberDescriptorType
        ]
        if is_outside:
            self.reach([attributes] if _own_attributes(thing) is not None else [], label)
            for name in slots:
                self._member(f"{label}.{name}", thing, name)
        items: Any = [*dict.keys(thing), *dict.values(thing)] if isinstance(thing, dict) else ()
        items = thing if isinstance(thing, list | set | deque) else items
        return type(thing), *items, *attributes.values(), *(getattr(thing, n, None) for n in slots)

    def _class_members(self, kind: type) -> list[Any]:
        members = [(b, name) for b in kind.__mro__ if _is_users(b) for name in vars(b)]
        data = [(base, name) for base, name in members if not name.startswith(("__", "_abc_"))]
        hooks = [(base, name) for base, name in members if name in _IMPLICIT]
        for base, name in data + hooks:
            self._entry(f"{base.__name__}.{name}", base, vars(base), name)
        values = [vars(base)[name] for base, name in data if not callable(vars(base)[name])]
        return values + [vars(base)[name] for base, name in hooks]


def _parts_of(thing: Any) -> Iterable[Any]:
    """Return what an immutable value refers to."""
    kind = type(thing)
    if issubclass(kind, tuple | frozenset):
        return tuple.__iter__(thing) if issubclass(kind, tuple) else thing
    if issubclass(kind, functools.partial):
        return thing.func, thing.args, *thing.keywords.values(), vars(thing).get("__wrapped__")
    if issubclass(kind, property):
        return thing.fget, thing.fset
    if kind in (MethodType, staticmethod, classmethod, functools.cached_property):
        return [getattr(thing, name, None) for name in ("__func__", "__self__", "func")]
    if kind in (BuiltinMethodType, MethodWrapperType):
        return (thing.__self__,)
    if issubclass(kind, _DICT_VIEWS) or kind.__name__.startswith("odict_"):
        return gc.get_referents(thing)
    if (
        kind is FunctionType
        and origin_of(thing.__code__.co_filename, str(thing.__module__)) is Origin.OWN
    ):
        return [vars(thing).get("__wrapped__")]
    return ()


@contextmanager
def purity() -> Iterator[Watch]:
    """Afterwards, `obstacle` tells why running the same code again might do something else."""
    with Watch(is_replayed=False).recording() as watch:
        yield watch
    change = watch.first_change()
    watch.obstacle = change and change[0]
