"""Functions of SciPy, pandas and numpy.polynomial that have no hook, so need a scope to see a node.

A library's declarations are loaded only once the user has imported it.
"""

import importlib
import sys
from collections.abc import Callable, Iterator
from functools import cache, wraps
from typing import Any

import numpy as np

from lazyad.dispatch.protocols import call_function
from lazyad.dispatch.rehosting import declare_series
from lazyad.graph.handles import ArrayNode
from lazyad.ops.declare import INTERCEPTS
from lazyad.ops.gradient_free import arrays_in
from lazyad.ops.joining import as_array
from lazyad.ops.products import sparse_product

Function = Callable[..., Any]
#: By the module or class that has them: the stand-ins, by name.
StandIns = dict[Any, dict[str, Any]]

_SERIES = "polynomial chebyshev legendre laguerre hermite hermite_e"
_pending = [f"scipy.{name}" for name in ("special", "linalg", "stats", "sparse")] + ["pandas"]
_pending += [f"numpy.polynomial.{name}" for name in _SERIES.split()]


def diverted(original: Function, replacement: Function | None = None) -> Function:
    """Return a function that is `original` unless it is handed a node."""

    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        if not any(isinstance(array, ArrayNode) for array in arrays_in((args, kwargs))):
            return original(*args, **kwargs)
        return (
            replacement(*args, **kwargs) if replacement else call_function(original, args, kwargs)
        )

    stand_in._lazyad_original = original  # type: ignore[attr-defined]
    return stand_in


def _declared_in(module: Any) -> dict[str, Function]:
    functions = {name: f for name, f in vars(module).items() if callable(f)}
    return {
        name: diverted(f)
        for name, f in functions.items()
        if f in INTERCEPTS and not isinstance(f, np.ufunc)
    }


@cache
def stand_ins(name: str) -> StandIns:
    module = importlib.import_module(name)
    if name == "scipy.sparse":
        kinds = (*module.csr_array.__mro__, *module.coo_array.__mro__)
        return {
            kind: {"_matmul_dispatch": diverted(kind._matmul_dispatch, sparse_product)}
            for kind in kinds
            if "_matmul_dispatch" in vars(kind)
        }
    if name == "pandas":
        return {
            kind: {"dot": diverted(kind.dot, lambda table, other: as_array(table) @ other)}
            for kind in (module.DataFrame, module.Series)
        }
    if name == "scipy.stats":
        from lazyad.ops.distributions import METHODS

        return {
            owner: {key: diverted(getattr(owner, key), method) for key, method in methods.items()}
            for owner, methods in METHODS.items()
        }
    if name.startswith("numpy"):
        declare_series(module)
        return {module: _declared_in(module)}
    importlib.import_module(
        "lazyad.ops.special" if name == "scipy.special" else "lazyad.ops.scipy_linalg"
    )
    found = _declared_in(module)
    # Under SCIPY_ARRAY_API, SciPy wraps its ufuncs in functions that would convert a node.
    for key, ufunc in vars(getattr(module, "_ufuncs", object)).items():
        if isinstance(ufunc, np.ufunc) and getattr(module, key, ufunc) is not ufunc:
            found[key] = diverted(getattr(module, key), ufunc)
    return {module: found}


def newly_imported() -> Iterator[tuple[Any, dict[str, Any]]]:
    """Yield the stand-ins of the libraries that have been imported since the last call."""
    for name in list(_pending):
        module = sys.modules.get(name)
        if module is not None and not getattr(module.__spec__, "_initializing", False):
            _pending.remove(name)
            yield from stand_ins(name).items()
