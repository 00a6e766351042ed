"""The arrays that a function names, found without running it."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import CodeType, FunctionType, MethodType
from typing import Any

from numpy import ndarray

from lazyad.errors import is_installed
from lazyad.graph.handles import ArrayNode

_MOST_ITEMS = 1000


def _names(code: CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names(constant)


def _held_by(function: FunctionType, names: Iterable[str]) -> Iterator[Any]:
    yield from (function.__globals__.get(name) for name in names)
    yield from (function.__defaults__, function.__kwdefaults__)
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:  # the variable has no value yet
            continue


def arrays_in_reach(roots: Iterable[Any]) -> list[Any]:
    """Follow the globals, closures, containers and attributes that the user's code names."""
    pending, seen, found = list(roots), dict[int, Any](), []
    names: set[str] = {"__call__"}
    namespaces: list[Any] = []
    while pending:
        thing = pending.pop()
        if id(thing) not in seen:
            seen[id(thing)], kind = thing, type(thing)
            if issubclass(kind, ndarray | ArrayNode):
                found.append(thing)
            elif issubclass(kind, tuple | list | dict):
                pending += islice(
                    dict.values(thing) if issubclass(kind, dict) else thing, _MOST_ITEMS
                )
            elif kind is MethodType:
                pending += thing.__func__, thing.__self__
            elif issubclass(kind, partial):
                pending += thing.func, thing.args, thing.keywords
            elif kind is FunctionType:
                pending.append(vars(thing).get("__wrapped__"))
                if not is_installed(thing.__code__.co_filename):
                    own = set(_names(thing.__code__))
                    names |= own
                    pending += _held_by(thing, own)
            elif kind.__dictoffset__ and not issubclass(kind, type):
                namespaces += (
                    object.__getattribute__(thing, "__dict__"),
                    *map(vars, kind.__mro__[:-1]),
                )
        if not pending:
            held = (space[name] for space in namespaces for name in names if name in space)
            pending = [item for item in held if id(item) not in seen]
    return found
