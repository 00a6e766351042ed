"""Finding the module of `lazyad.labelled` that speaks for an object with labels or units."""

import importlib
import importlib.util
from collections.abc import Iterable
from types import ModuleType
from typing import Any

_MOST_TYPES = 4096


def _library_of(module: str) -> str | None:
    package = module.partition(".")[0]
    is_labelled = package in ("pandas", "xarray", "pint") or module.startswith("astropy.units")
    return package if is_labelled else None


def rules_for(module: str) -> ModuleType | None:
    """Load the rules for the library that a module of this name belongs to, if it has labels."""
    library = _library_of(module)
    name = f"lazyad.labelled.{library}"
    is_there = (
        library and importlib.util.find_spec("lazyad.labelled") and importlib.util.find_spec(name)
    )
    return importlib.import_module(name) if is_there else None


class _ByType(dict[type, ModuleType | None]):
    def __missing__(self, kind: type) -> ModuleType | None:
        if len(self) > _MOST_TYPES:
            self.clear()
        found = (rules_for(str(base.__module__)) for base in kind.__mro__)
        self[kind] = next(filter(None, found), None)
        return self[kind]


labelled_rules = _ByType()


def rules_among(operands: Iterable[Any]) -> ModuleType | None:
    for operand in operands:
        is_sequence = type(operand) is list or type(operand) is tuple
        for kind in set(map(type, operand)) if is_sequence else (type(operand),):
            if (rules := labelled_rules[kind]) is not None:
                return rules
    return None
