"""Refusing a library's search, whose path says nothing of how its answer depends on the inputs.

A bisection only compares values, so the gradient along its path is zero whatever the true one is.
"""

from collections.abc import Mapping, Sequence
from types import FunctionType
from typing import Any

import numpy as np

from lazyad.errors import UnsupportedError, located
from lazyad.graph.handles import ArrayNode
from lazyad.graph.trees import flatten
from lazyad.ops.gradient_free import carries_gradient

_SOLVERS = ("scipy.optimize", "scipy.integrate", "scipy.differentiate", "scipy.odr")
# These only hold values, or are plain formulas.
_NO_SOLVERS = ("._quadrature", "._constraints", "rosen", "OptimizeResult")
# A look-up in a table takes fewer decisions than this, and a search to any accuracy more.
_MOST_DECISIONS = 16
_NUMBERS = float, complex, np.inexact, np.ndarray, ArrayNode


def _refusal(function: FunctionType, how: str) -> UnsupportedError:
    return UnsupportedError(
        located(
            f"{function.__module__}.{function.__qualname__} {how}, so the gradient of its "
            "steps is not that of its answer",
            "Use a solver that lazyad supports, such as scipy.optimize.brentq, or give this one "
            "its gradient with lazyad.implicit.",
        )
    )


def _has_gradient(values: Any) -> bool:
    return any(map(carries_gradient, flatten(values)[0]))


def solver_guard(
    function: FunctionType, args: Sequence[Any], kwargs: Mapping[str, Any], routed: Any
) -> tuple[Sequence[Any], Mapping[str, Any]] | None:
    """For a solver with no rule, return its arguments, with callbacks that refuse a gradient."""
    name = f"{function.__module__}.{function.__qualname__}"
    if not name.startswith(_SOLVERS) or any(part in name for part in _NO_SOLVERS):
        return None

    def checked(values: Any) -> Any:
        if _has_gradient(values):
            raise _refusal(function, "is a solver that has no rule")
        return values

    def guarded(arg: Any) -> Any:
        if not callable(arg) or isinstance(arg, type):
            return checked(arg)
        return lambda *values, **options: checked(routed(arg)(*values, **options))

    return list(map(guarded, args)), {key: guarded(arg) for key, arg in kwargs.items()}


def refuse_search(function: FunctionType, result: Any, decided: int) -> None:
    """Raise if a function compares many values that have gradients, and gives one that has none."""
    if decided >= _MOST_DECISIONS and not _has_gradient(result):
        first = next(iter(flatten(result)[0]), None)
        if isinstance(first, _NUMBERS) and np.result_type(first).kind in "fc":
            raise _refusal(function, "finds its result by comparing values")
