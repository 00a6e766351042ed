"""Finding what each of NumPy's names is in lazyad.numpy."""

from collections.abc import Callable
from functools import cache, wraps
from types import ModuleType
from typing import Any

import numpy as np

from lazyad.dispatch.stand_ins import CONSTRUCTORS, as_buffer, as_new_buffer, joined
from lazyad.frontend import routed
from lazyad.frontend.lookalikes import plain_type
from lazyad.graph.arrays import as_numeric
from lazyad.graph.devices import device_of
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import leaf
from lazyad.graph.state import local
from lazyad.numpy._standard import DIFFERENT
from lazyad.ops.aliasing import freeze
from lazyad.ops.declare import INTERCEPTS
from lazyad.ops.joining import holds_node


def _lasting(result: Any) -> Any:
    """Let a new constant stay a node, whatever is computed from it."""
    if isinstance(result, ArrayNode) and not result.node.sources:
        result.node.keeps_node = True
    return result


def with_reach(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return a function that finds nodes wherever it would in a scope."""
    constructs = function in CONSTRUCTORS

    def call(*args: Any, **kwargs: Any) -> Any:
        result = routed(function)(*args, **kwargs)
        if constructs or local.state.scope:
            result = as_new_buffer(function, result, (*args, *kwargs.values()))
        return _lasting(result) if constructs else result

    return call if isinstance(function, type) else wraps(function)(call)


class _Ufunc:
    def __init__(self, ufunc: Any) -> None:
        self._lazyad_original, self._call = ufunc, with_reach(ufunc)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._lazyad_original, name)


def _asarray(
    data: Any, /, dtype: Any = None, order: Any = None, *, device: Any = None, copy: Any = None
) -> Any:
    """The array API asks for an array of this namespace, whatever is given."""
    if device is not None:
        return _asarray(data, dtype, order, copy=copy).to_device(device)
    if device_of(data):
        data = wrap(leaf(as_numeric(data, copy=True)))
    if holds_node(data):
        return _lasting(routed(np.asarray)(data, dtype, order, copy=copy))
    array = np.asarray(data, dtype, order, copy=copy)
    is_shared = isinstance(data, np.ndarray) and np.may_share_memory(array, data)
    result = as_buffer(np.array(array))
    if is_shared:
        freeze(result)  # a write would not reach `data`
    return _lasting(result)


class _Joiner:
    def __init__(self, original: Any) -> None:
        self._original = original

    def __getitem__(self, key: Any) -> Any:
        return _lasting(as_buffer(joined(self._original, key)))


class _NdarrayType(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return cls.__subclasscheck__(plain_type(value))

    def __subclasscheck__(cls, kind: type) -> bool:
        return issubclass(kind, np.ndarray)

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return with_reach(np.ndarray)(*args, **kwargs)


class ndarray(metaclass=_NdarrayType):
    """np.ndarray, of which a node that stands for one is an instance too."""


def _from_dlpack(x: Any, /, *, device: Any = None, copy: Any = None) -> Any:
    """A node stays one, and keeps its gradient."""
    is_kept = isinstance(x, ArrayNode) or device_of(x)
    return _asarray(x if is_kept else np.from_dlpack(x), device=device, copy=copy)


def _frequencies(function: Any) -> Any:
    def frequencies(n: int, /, d: Any = 1.0, device: Any = None, *, dtype: Any = None) -> Any:
        return _asarray(routed(function)(n, d), dtype, device=device)

    return frequencies


def _iinfo(kind: Any) -> Any:
    return np.iinfo(kind.dtype if isinstance(kind, ArrayNode) else kind)


def _vectorize(*args: Any, **kwargs: Any) -> Callable[..., Any]:
    plain = np.vectorize(*args, **kwargs)
    return lambda *operands, **options: routed(plain)(*operands, **options)


_OWN = {"asarray": _asarray, "iinfo": _iinfo, "ndarray": ndarray}
_OWN |= {"from_dlpack": _from_dlpack, **DIFFERENT}
_OWN |= {name: _frequencies(getattr(np.fft, name)) for name in ("fftfreq", "rfftfreq")}
_OWN |= {"vectorize": _vectorize, "r_": _Joiner(np.r_), "c_": _Joiner(np.c_)}


def names_of(module: ModuleType) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """Return `__getattr__` and `__dir__` for a module that mirrors one of NumPy's."""

    @cache
    def find(name: str) -> Any:
        if name.startswith("__") and name not in ("__array_namespace_info__", "__version__"):
            raise AttributeError(name)
        original = getattr(module, name)
        if name in _OWN:
            return _OWN[name]
        if isinstance(original, np.ufunc):
            return _Ufunc(original)
        is_known = callable(original) and (original in INTERCEPTS or original in CONSTRUCTORS)
        if not (is_known or original is np.isscalar):
            return original
        stand_in = with_reach(original)
        stand_in._lazyad_original = original  # type: ignore[attr-defined]
        return stand_in

    return find, lambda: dir(module)
