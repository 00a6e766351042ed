"""Rolling, expanding and exponentially weighted windows. pandas finds the bounds of each."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import pandas as pd
from pandas.api.typing import Expanding, ExponentialMovingWindow, Rolling

from lazyad.labelled.pandas.arrays import NodeArray, decided, numbers_of
from lazyad.labelled.pandas.statistics import Arrays, Windows, is_valid, statistic

WINDOWS = Rolling, Expanding, ExponentialMovingWindow
#: It takes the window object, a column, the windows, the least count and the method's arguments.
Kernel = Callable[[Any, Any, Windows, int, dict[str, Any]], Any]


def _of_statistic(name: str) -> Kernel:
    def kernel(window: Any, x: Any, windows: Windows, least: int, given: dict[str, Any]) -> Any:
        options = {key: given[key] for key in ("ddof", "q", "interpolation") if key in given}
        if not 0 <= options.get("q", 0) <= 1:
            raise ValueError(f"quantile value {options['q']} not in [0, 1]")
        return statistic(name, windows, x, min_count=least, **options)

    return kernel


def _applied(window: Any, x: Any, windows: Windows, least: int, given: dict[str, Any]) -> Any:
    counts = decided(windows.fold(np.add, is_valid(x) * 1.0))
    args, kwargs, found = given["args"] or (), given["kwargs"] or {}, []
    for start, size, count in zip(windows.starts, windows.sizes, counts):
        part = x[start : start + size]
        if not given["raw"]:
            part = pd.Series(NodeArray(part), window._on[start : start + size])
        found.append(given["func"](part, *args, **kwargs) if count >= least else np.nan)
    return numbers_of(found).astype(np.float64)


def _chain(first: Arrays, second: Arrays) -> Arrays:
    """Compose two steps of the form y -> keep * y + add."""
    return first[0] * second[0], first[1] * second[0] + second[1]


def _smoothed(window: Any, x: Any, windows: Windows, least: int, given: dict[str, Any]) -> Any:
    valid, alpha = decided(is_valid(x)), 1 / (1 + window._com)
    seen = np.cumsum(valid)
    has_gaps = not window.ignore_na and bool(np.any(~valid & (seen > 0)))
    if not window.adjust and (has_gaps or window.times is not None):
        raise NotImplementedError("adjust=False with gaps")
    steps = np.concatenate([[1], window._deltas]) if window.times is not None else 1
    keep = np.where(valid | (not window.ignore_na), (1 - alpha) ** steps, 1)
    weight = np.where(valid, 1 if window.adjust else np.where(seen == 1, 1, alpha), 0)
    so_far = Windows(np.zeros(len(x), np.intp), np.arange(1, len(x) + 1))
    total, weights = (
        so_far.merged(_chain, [keep, terms], [1.0, 0.0])[1]
        for terms in (weight * np.where(valid, x, 0), weight * 1.0)
    )
    # A gap repeats the last mean, even once all the weights have decayed to 0.
    latest = np.maximum.accumulate(np.where(valid, np.arange(len(x)), 0))
    means = (total / np.where(valid, weights, 1))[latest]
    return np.where(seen >= max(least, 1), means, np.nan)


def _method(kind: Any, name: str, kernel: Kernel) -> Callable[..., Any]:
    signature = inspect.signature(getattr(kind, name))

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        bound = signature.bind(self, *args, **kwargs)
        bound.apply_defaults()

        def on_column(column: Any, starts: Any, ends: Any, least: int) -> Any:
            windows = Windows(starts, ends)
            return NodeArray(kernel(self, numbers_of(column), windows, least, bound.arguments))

        numeric_only = bound.arguments.get("numeric_only", False)
        return self._apply(on_column, name=name, numeric_only=numeric_only)

    return method


@cache
def differentiable(kind: Any) -> Any:
    """Return a subclass of a kind of window whose statistics take columns that hold nodes."""

    def _prep_values(self: Any, values: Any) -> Any:
        if not isinstance(values, NodeArray):
            return kind._prep_values(self, values)
        x = values.data.astype(np.float64, copy=False)
        return NodeArray(np.where(np.isinf(x), np.nan, x))

    kernels: dict[str, Kernel] = {"mean": _smoothed}
    if not issubclass(kind, ExponentialMovingWindow):
        names = "sum", "mean", "min", "max", "var", "std", "median", "quantile"
        kernels = {name: _of_statistic(name) for name in names} | {"apply": _applied}
    methods = {name: _method(kind, name, kernel) for name, kernel in kernels.items()}
    return type(kind.__name__, (kind,), {"_prep_values": _prep_values, **methods})
