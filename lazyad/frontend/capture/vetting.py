"""Which calls a capture may make. It runs a body several times, so a call may change nothing."""

import sys
from collections.abc import Callable, Mapping, Sequence
from types import FunctionType, MethodType
from typing import Any

import numpy as np

from lazyad.frontend.capture.journal import GiveUp
from lazyad.frontend.effects import impurity_of, module_of
from lazyad.frontend.origins import package_of

_PURE_BUILTINS = frozenset(
    [
        "dict",
        "set",
        "frozenset",
        "str",
        "repr",
        "format",
        "divmod",
        "hash",
        "chr",
        "ord",
        "reversed",
        "bytes",
        "slice",
        "property",
        "SimpleNamespace",
        "__new__",
        "__init__",
    ]
)
_PURE_MODULES = frozenset({"math", "cmath", "_operator", "itertools", "numpy", "scipy", "numba"})
_CHANGING = (
    *("rand", "rvs", "shuffle", "seed", "save", "load", "genfrom", "fromfile", "tofile", "set"),
    *("resize", "dump", "__set", "__del", "__i", "dropout", "backward", "forward", "cleargrad"),
)
_OWN_AND_PURE = (
    "frontend",
    "dispatch",
    "ops",
    "graph",
    "numpy",
    "nn",
    "batched",
    "scipy",
    "implicit",
)
_OWN_AND_PURE += ("transforms", "extending", "library")  # type: ignore[assignment]
READING_METHODS = frozenset({"get", "keys", "values", "items", "copy", "index", "count"})


def _name_of(function: Any) -> tuple[str, str]:
    function = function.__func__ if type(function) is MethodType else function
    is_python = type(function) is FunctionType
    module = (
        str(function.__module__)
        if is_python or hasattr(function, "_implementation")
        else module_of(function)
    )
    return module, str(getattr(function, "__name__", type(function).__name__))


def _may_change(module: str, name: str) -> bool:
    is_harmless = name in ("__init__", "__iter__", "__invert__", "__index__", "__int__")
    return "random" in module or (
        name.startswith(_CHANGING) and not is_harmless and "1d" not in name
    )


def check_own(function: Callable[..., Any]) -> None:
    module, name = _name_of(function)
    layer = package_of(module.partition(".")[2])
    is_method_of_node = module.startswith("lazyad.dispatch")
    if package_of(module) == "lazyad" and layer not in (*_OWN_AND_PURE, ""):
        raise GiveUp(f"it calls {module}.{name}")
    if _may_change(module, name) and not is_method_of_node:
        raise GiveUp(f"it calls {name}, which may change something")


def check_foreign(function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
    module, name = _name_of(function)
    package = package_of(module)
    is_known = package in _PURE_MODULES or isinstance(function, np.ufunc)
    is_known |= package in sys.stdlib_module_names and name in _PURE_BUILTINS
    is_known |= isinstance(function, type) and issubclass(function, BaseException)
    generators = np.random.Generator, np.random.RandomState
    draws = any(isinstance(x, generators) for x in (*args, *kwargs.values()))
    if draws or "random" in module:
        raise GiveUp("it draws random numbers")
    # Numba's functions often write to their arguments.
    may_write = package == "numba" and any(np.ndim(x) for x in args)
    may_write |= any(name.startswith("overwrite") and value for name, value in kwargs.items())
    is_impure = type(function) is not FunctionType and impurity_of(function)
    if not is_known or may_write or is_impure or _may_change(module, name):
        raise GiveUp(f"it calls {module}.{name}, which may change something")


def may_write_to_arguments(function: Any) -> bool:
    """NumPy's own writes are known, and go to nodes. SciPy's are not."""
    return not isinstance(function, np.ufunc) and package_of(_name_of(function)[0]) == "scipy"
