"""Whose code a function is, which decides how a scope runs it, and which rules go with it."""

import importlib
import importlib.util
import sys
from enum import Enum, auto
from functools import cache

from lazyad.errors import is_installed, is_own
from lazyad.graph.internals import scipy_rules
from lazyad.ops.labelled import rules_for

# Their functions pass on the caller's values and call the caller's code.
_STANDARD_AND_REWRITTEN = frozenset({"contextlib", "copy", "dataclasses", "functools"})
# These take nodes through extension points of their own, or compile what they are given.
_NEVER_REWRITTEN = frozenset(
    {"pandas", "xarray", "pint", "dask", "distributed", "numba", "llvmlite", "cupy", "cupyx"}
    | {"torch", "jax", "jaxlib", "sympy", "matplotlib", "tqdm", "_pytest", "IPython"}
)
# Their globals and classes hold nothing that changes a result, and are too many to guard.
_STATELESS = frozenset({"numpy", "scipy", "pandas", "xarray", "pint", "cupy", "cupyx", "lazyad"})


class Origin(Enum):
    OWN = auto()
    #: Always rewritten.
    USER = auto()
    #: Rewritten when it is handed a node.
    LIBRARY = auto()
    #: Always run as it is.
    CLOSED = auto()


def package_of(module: object) -> str:
    return str(module).partition(".")[0]


@cache
def origin_of(file: str, module: str) -> Origin:
    package = package_of(module)
    if is_own(file):
        return Origin.OWN
    # A library that has rules is no user's code, wherever it is installed.
    is_known = package in ("numpy", "scipy", "astropy") or package in _NEVER_REWRITTEN
    is_frozen = file.startswith("<") and package in sys.stdlib_module_names
    if not (is_known or is_frozen or is_installed(file)):
        return Origin.USER
    if package in sys.stdlib_module_names:
        return Origin.LIBRARY if package in _STANDARD_AND_REWRITTEN else Origin.CLOSED
    is_closed = package in _NEVER_REWRITTEN or module.startswith("astropy.units")
    return Origin.CLOSED if is_closed else Origin.LIBRARY


@cache
def is_stateless(module: str) -> bool:
    package = package_of(module)
    if package in _STATELESS:
        return True
    file = getattr(sys.modules.get(package), "__file__", None)
    return package in sys.stdlib_module_names and (file is None or is_installed(file))


#: The modules whose rules, if they have any, have been loaded.
examined_modules: set[object] = {None}


def load_rules(module: object) -> None:
    """Declare the rules for the library that a callee comes from."""
    package, _, rest = str(module).partition(".")
    rules = f"lazyad.scipy.{package_of(rest)}"
    if package == "scipy" and rest and importlib.util.find_spec(rules):
        scipy_rules(package_of(rest))
    rules_for(str(module))
    examined_modules.add(module)
