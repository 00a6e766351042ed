"""The functions of which the array API standard asks more than NumPy gives. Both spellings work."""

from typing import Any

import numpy as np

from lazyad.frontend import routed
from lazyad.graph.handles import ArrayNode
from lazyad.ops.joining import as_array
from lazyad.ops.selection import in_reverse_order

_SEVERAL = list if np.__array_api_version__ < "2025.12" else tuple


def clip(x: Any, /, min: Any = None, max: Any = None, *args: Any, **options: Any) -> Any:
    low, high = options.pop("a_min", min), options.pop("a_max", max)
    return routed(np.clip)(x, low, high, *args, **options)


def argsort(
    a: Any,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    keys = in_reverse_order(a := as_array(a), a.dtype) if descending else a
    return routed(np.argsort)(keys, axis, kind, order, stable=None if kind else stable)


def sort(
    a: Any,
    axis: int | None = -1,
    kind: Any = None,
    order: Any = None,
    *,
    descending: bool = False,
    stable: bool = True,
) -> Any:
    if not descending:
        return routed(np.sort)(a, axis, kind, order, stable=None if kind else stable)
    positions = argsort(a, axis, kind, order, descending=True, stable=stable)
    return np.take_along_axis(as_array(a), positions, axis)


def meshgrid(*arrays: Any, indexing: str = "xy", **options: Any) -> Any:
    return _SEVERAL(routed(np.meshgrid)(*arrays, indexing=indexing, **options))


def broadcast_arrays(*arrays: Any, **options: Any) -> Any:
    return _SEVERAL(routed(np.broadcast_arrays)(*arrays, **options))


class finfo:
    """np.finfo, of an array too, and with Python's floats for the limits that the standard has."""

    def __init__(self, kind: Any, /) -> None:
        self._limits = np.finfo(kind.dtype if isinstance(kind, ArrayNode | np.ndarray) else kind)

    def __getattr__(self, name: str) -> Any:
        value = getattr(object.__getattribute__(self, "_limits"), name)
        return value.item() if name in ("eps", "max", "min", "smallest_normal") else value

    def __repr__(self) -> str:
        return repr(self._limits)


DIFFERENT: dict[str, Any] = {
    f.__name__: f for f in (clip, argsort, sort, meshgrid, broadcast_arrays, finfo)
}
