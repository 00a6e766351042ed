"""Finding the module of `lazyad.labelled` that speaks for an object with labels or units."""

import importlib
from collections.abc import Iterable
from types import ModuleType
from typing import Any

from numpy import ndarray

_MOST_TYPES = 4096


def _library_of(module: str) -> str | None:
    package = module.partition(".")[0]
    is_labelled = package in ("pandas", "xarray", "pint") or module.startswith("astropy.units")
    return package if is_labelled else None


def rules_for(module: str) -> ModuleType | None:
    """Load the rules for the library that a module of this name belongs to, if it has labels."""
    library = _library_of(module)
    return importlib.import_module(f"lazyad.labelled.{library}") if library else None


def is_simple_subclass(kind: type) -> bool:
    """Tell whether this subclass of ndarray leaves NumPy's functions to NumPy."""
    if not issubclass(kind, ndarray) or kind is ndarray:
        return False
    added = [base for base in kind.__mro__ if base not in ndarray.__mro__]
    has_hook = any({"__array_ufunc__", "__array_function__"} & vars(base).keys() for base in added)
    return not (has_hook or any(base.__module__.startswith("numpy") for base in added))


def subclass_rules() -> Any:
    return importlib.import_module("lazyad.labelled.subclasses")


class _ByType(dict[type, ModuleType | None]):
    def __missing__(self, kind: type) -> ModuleType | None:
        if len(self) > _MOST_TYPES:
            self.clear()
        found = (rules_for(str(base.__module__)) for base in kind.__mro__)
        self[kind] = next(filter(None, found), None)
        if self[kind] is None and (is_simple_subclass(kind) or hasattr(kind, "_lazyad_inherited")):
            self[kind] = subclass_rules()
        return self[kind]


labelled_rules = _ByType()


def rules_among(operands: Iterable[Any]) -> ModuleType | None:
    for operand in operands:
        is_sequence = type(operand) is list or type(operand) is tuple
        for kind in set(map(type, operand)) if is_sequence else (type(operand),):
            if (rules := labelled_rules[kind]) is not None:
                return rules
    return None
