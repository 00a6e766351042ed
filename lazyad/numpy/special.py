"""scipy.special, whose functions here take nodes outside a scope too."""

import importlib
from functools import cache, wraps
from typing import Any

import numpy as np

from lazyad.frontend import routed
from lazyad.frontend.scopes import run_in_scope
from lazyad.graph.internals import special_ufuncs


@cache
def __getattr__(name: str) -> Any:
    if name.startswith("__"):
        raise AttributeError(name)
    special = importlib.import_module("scipy.special")
    # Under SCIPY_ARRAY_API, SciPy wraps its ufuncs in functions that would come back here.
    found = getattr(special_ufuncs(), name, None) or getattr(special, name)
    if not callable(found) or isinstance(found, np.ufunc | type):
        return found
    return wraps(found)(lambda *args, **kwargs: run_in_scope(routed, found, args, kwargs))
