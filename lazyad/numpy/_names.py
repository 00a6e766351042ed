"""Finding what each of NumPy's names is in lazyad.numpy."""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import numpy as np

from lazyad.dispatch.rehosting import Ufunc
from lazyad.dispatch.stand_ins import AT_CALLS, FOR_USERS, as_buffer, with_lists
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import Scope, local, modes
from lazyad.ops.aliasing import freeze
from lazyad.ops.declare import INTERCEPTS
from lazyad.ops.joining import holds_node


def _in_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def construct(*args: Any, **kwargs: Any) -> Any:
        with modes(scope=local.state.scope or Scope()):
            result = function(*args, **kwargs)
        if isinstance(result, ArrayNode) and not result.node.sources:
            result.node.keeps_node = True
        return result

    return construct


def _asarray(data: Any, /, dtype: Any = None, order: Any = None, **options: Any) -> Any:
    """The array API asks for an array of this namespace, whatever is given."""
    if holds_node(data):
        return FOR_USERS[np]["asarray"](data, dtype, order, **options)
    array = np.asarray(data, dtype, order, **options)
    is_shared = isinstance(data, np.ndarray) and np.may_share_memory(array, data)
    result = as_buffer(np.array(array))
    if is_shared:
        freeze(result)  # a write would not reach `data`
    return result


class _Joiner:
    def __init__(self, stand_in: Any) -> None:
        self._join = _in_scope(stand_in.__getitem__)

    def __getitem__(self, key: Any) -> Any:
        return self._join(key)


def _finfo(kind: Any) -> Any:
    return np.finfo(kind.dtype if isinstance(kind, ArrayNode) else kind)


def _iinfo(kind: Any) -> Any:
    return np.iinfo(kind.dtype if isinstance(kind, ArrayNode) else kind)


_OWN = {"asarray": _in_scope(_asarray), "finfo": _finfo, "iinfo": _iinfo}
_OWN |= {name: AT_CALLS[name] for name in ("ndarray", "vectorize")}


def names_of(module: ModuleType) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module that mirrors one of NumPy's."""

    @cache
    def find(name: str) -> Any:
        if name.startswith("__") and name not in ("__array_namespace_info__", "__version__"):
            raise AttributeError(name)
        original = getattr(module, name)
        if module is np and name in _OWN:
            return _OWN[name]
        if (stand_in := FOR_USERS.get(module, {}).get(name)) is not None:
            return _in_scope(stand_in) if callable(stand_in) else _Joiner(stand_in)
        if isinstance(original, np.ufunc):
            return Ufunc(original)
        if callable(original) and original in INTERCEPTS:
            return wraps(original)(lambda *args, **kwargs: with_lists(original, *args, **kwargs))
        return original

    return find, lambda: dir(module)
