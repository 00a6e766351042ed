"""Plain arrays as they enter and leave a graph."""

from typing import Any

import numpy as np
from numpy import array, asarray, ndarray

from lazyad.errors import UnsupportedError, located
from lazyad.graph.devices import OnDevice, device_of, devices_seen, on_host

Shape = tuple[int, ...]
PYTHON_NUMBERS = frozenset({float, int, bool, complex})
_SMALL_BYTES = 1 << 16
_ZERO = bytes(np.dtype(np.clongdouble).itemsize)


class AbstractNode:
    """Anything that has a place in a graph."""

    __slots__ = ()


def as_numeric(data: Any, *, copy: bool) -> Any:
    """Return `data` as a base-class array of numbers in native byte order, or an OnDevice."""
    if type(data) is not ndarray:
        if device := device_of(data):
            data = data if type(data) is OnDevice else OnDevice(device, data)
            return data.copy() if copy else data
        if hasattr(data, "__array_function__") and not isinstance(data, np.memmap | AbstractNode):
            raise UnsupportedError(
                located(
                    f"{type(data).__name__} has arithmetic of its own, which a graph would lose",
                    "Pass a plain array: np.asarray(a), or a.filled(value) for a masked array.\n"
                    "For a quantity, pass its magnitude and attach the unit inside the function.",
                )
            )
        data = asarray(data)
    dtype = data.dtype
    if dtype.kind not in "fiubc":
        kind = {"U": "strings", "S": "strings", "T": "strings", "O": "objects"}.get(dtype.kind)
        raise UnsupportedError(
            located(
                f"a graph holds numbers, but this is an array of {kind or 'data'} (dtype {dtype})",
                "Convert it first, for example with np.asarray(a, dtype=float).",
            )
        )
    if not dtype.isnative:
        return data.astype(dtype.newbyteorder("="))
    return array(data) if copy else data


def same_bits(a: Any, b: Any) -> bool:
    """Compare two arrays exactly, so that NaN equals itself and -0.0 differs from 0.0."""
    if type(a) is OnDevice and type(b) is OnDevice and a.device is b.device:
        return a.device.same_bits(a.array, b.array)
    a, b = asarray(on_host(a)), asarray(on_host(b))
    if a.shape != b.shape or a.dtype != b.dtype:
        return False
    if a.nbytes <= _SMALL_BYTES or a.itemsize not in (1, 2, 4, 8):
        return bool(a.tobytes() == b.tobytes())
    return bool((a.view(f"u{a.itemsize}") == b.view(f"u{a.itemsize}")).all())


def conjugated(x: Any) -> Any:
    return np.conjugate(x) if x.dtype.kind == "c" else x


def has_nan(value: Any) -> bool:
    if type(value) is ndarray:
        # argmax stops at the first NaN, and is the cheapest way to look for one.
        value = value.item(value.argmax()) if value.size else 0
    elif type(value) is tuple:
        return any(map(has_nan, value))
    return bool(value != value)


def detached(value: Any) -> Any:
    """Return a copy that is the caller's to keep or change."""
    if type(value) is tuple:
        return tuple(map(detached, value))
    if isinstance(value, ndarray):
        return array(value)
    if devices_seen.any and device_of(value):
        return as_numeric(value, copy=True).array
    return value


def copied(output: Any) -> Any:
    """Return a copy of a node's output that a write may change."""
    return output.copy() if type(output) is OnDevice else array(output)


def read_only(value: Any) -> Any:
    """Return a view through which foreign code cannot corrupt a cache."""
    if type(value) is tuple:
        return tuple(map(read_only, value))
    if isinstance(value, ndarray):
        value = value.view()
        value.flags.writeable = False
    return value


def stand_in(shape: Shape, dtype: Any) -> Any:
    """Return an array of this shape and dtype that takes no memory."""
    return ndarray(shape, dtype, _ZERO, 0, (0,) * len(shape))


def type_name(shape: Shape | None, dtype: Any) -> str:
    """Spell a shape and dtype for a message, as in float64[3, 4]."""
    return "unknown" if shape is None else f"{dtype}[{', '.join(map(str, shape))}]"
