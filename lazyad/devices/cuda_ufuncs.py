"""Ufuncs on a GPU, with the results of NumPy and SciPy where CuPy's differ.

The differences were found by running CuPy's kernels on awkward values, which a test still does.
The common functions are mended on the GPU. The rare ones, and those that CuPy lacks, are computed
on the host.
"""

import importlib
from collections.abc import Callable
from functools import partial, reduce
from operator import or_
from typing import Any

import numpy as np

from lazyad.ops.declare import UFUNCS

#: By name, the kinds of operand for which CuPy's values are wrong or much less accurate.
_ON_HOST = {"fmod": "iu", "lcm": "iu", "reciprocal": "iu", "expm1": "c", "logaddexp2": "f"}
_ON_HOST |= dict.fromkeys(["expn", "fdtr", "fdtrc", "gammasgn", "pseudo_huber"], "iuf")
#: These are right unless they are given an inf or a NaN, or give one of those or 0.
_RIGHT_WHEN_ORDINARY = frozenset(
    {"i0", "i1", "i0e", "i1e", "k0e", "k1e", "j0", "j1", "y0", "y1", "yn", "exprel", "expi"}
    | {"beta", "betaln", "fdtri", "sindg", "cosdg"}
)


def _remainder(xp: Any, a: Any, b: Any) -> Any:
    rest = xp.fmod(a, b)
    moved = xp.where((rest < 0) != (b < 0), rest + b, rest)
    return xp.where(rest == 0, xp.copysign(rest, b), moved)


def _floor_divide(xp: Any, a: Any, b: Any) -> Any:
    expansion: Any = UFUNCS[np.floor_divide].expansion
    return expansion(a, b)


def _whole_power(xp: Any, a: Any, b: Any) -> Any:
    if (b < 0).any():
        raise ValueError("Integers to negative integer powers are not allowed.")
    return xp.power(a, b)


def _is_long_shift(b: Any) -> Any:
    return (b < 0) | (b >= 8 * b.dtype.itemsize)


def _left_shift(xp: Any, a: Any, b: Any) -> Any:
    return xp.where(_is_long_shift(b), 0, xp.left_shift(a, b))


def _right_shift(xp: Any, a: Any, b: Any) -> Any:
    return xp.where(_is_long_shift(b), -(a < 0).astype(a.dtype), xp.right_shift(a, b))


_MENDED: dict[Any, tuple[str, Callable[..., Any]]] = {
    np.remainder: ("f", _remainder),
    np.floor_divide: ("f", _floor_divide),
    np.power: ("i", _whole_power),
    np.left_shift: ("iu", _left_shift),
    np.right_shift: ("iu", _right_shift),
}


def _on_host(xp: Any, ufunc: Any, *args: Any) -> Any:
    with np.errstate(all="ignore"):
        result = ufunc(*(x.get() if isinstance(x, xp.ndarray) else x for x in args))
    return tuple(map(xp.asarray, result)) if type(result) is tuple else xp.asarray(result)


def run_ufunc(xp: Any, ufunc: Any, *args: Any) -> Any:
    """Apply a ufunc to CuPy's arrays, of the dtypes of one of its loops, and Python's numbers."""
    name, on_host = ufunc.__name__, partial(_on_host, xp, ufunc, *args)
    kinds = {x.dtype.kind for x in args if isinstance(x, xp.ndarray)}
    mended_kinds, mended = _MENDED.get(ufunc, ("", None))
    if mended and kinds <= set(mended_kinds):
        dtype = next(x.dtype for x in args if isinstance(x, xp.ndarray))
        operands = (x if isinstance(x, xp.ndarray) else xp.full((), x, dtype) for x in args)
        return mended(xp, *operands)
    is_special = getattr(np, name, None) is not ufunc
    # In CuPy the private names are modules, and few special functions take complex numbers.
    if kinds & set(_ON_HOST.get(name, "")) or name.startswith("_") or (is_special and "c" in kinds):
        return on_host()
    module = importlib.import_module("cupyx.scipy.special") if is_special else xp
    if (function := getattr(module, name, None)) is None:
        return on_host()
    result = function(*args)
    if name in _RIGHT_WHEN_ORDINARY:
        doubtful = reduce(or_, [~xp.isfinite(x) for x in (result, *args)], result == 0)
        return on_host() if doubtful.any() else result
    return result
