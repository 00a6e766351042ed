"""Tests of numbers, written on the comparisons so that they compile and read no value."""

from typing import Any

import numpy as np

from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.markers import checked
from lazyad.ops.selection import as_operand, searchsorted

_ONE = [sample(arr(3, 4))]
_TWO = [sample(arr(3, 4), arr(4), 0.5), sample(arr(3, 4, domain="gaps"), np.nan, equal_nan=True)]


@implements(np.isclose, arrays=0, samples=_TWO)
def isclose(a: Any, b: Any, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False) -> Any:
    a, b, rtol, atol = map(as_operand, (a, b, rtol, atol))
    b = cast(b, np.result_type(b, 1.0)) if hasattr(b, "dtype") else b + 0.0
    with np.errstate(invalid="ignore"):
        is_close = (abs(a - b) <= atol + rtol * abs(b)) & np.isfinite(b) | (a == b)
    return is_close | (np.isnan(a) & np.isnan(b)) if equal_nan else is_close


@implements(np.allclose, arrays=0, samples=_TWO)
def allclose(*args: Any, **kwargs: Any) -> Any:
    return np.all(isclose(*args, **kwargs))


def _is_signed_infinity(function: Any, infinity: float) -> None:
    @implements(function, samples=_ONE)
    def is_infinity(x: Any) -> Any:
        if x.dtype.kind == "c":
            raise TypeError(f"{function.__name__} would be ambiguous for {x.dtype} values")
        return x == infinity


_is_signed_infinity(np.isposinf, np.inf)
_is_signed_infinity(np.isneginf, -np.inf)
implements(np.isreal, samples=_ONE)(lambda x: np.imag(x) == 0)
implements(np.iscomplex, samples=_ONE)(lambda x: np.imag(x) != 0)


@implements(
    np.array_equal, arrays=2, samples=[sample(arr(3), arr(4)), sample(arr(3), arr(3), True)]
)
def array_equal(a1: Any, a2: Any, equal_nan: bool = False) -> Any:
    if a1.shape != a2.shape:
        return False
    return np.all((a1 == a2) | (np.isnan(a1) & np.isnan(a2)) if equal_nan else a1 == a2)


@implements(
    np.digitize,
    arrays=2,
    samples=[
        sample(arr(4), np.linspace(-1, 1, 5)),
        sample(arr(5, domain="index"), np.arange(3)[::-1], True),
    ],
)
def digitize(x: Any, bins: Any, right: bool = False) -> Any:
    if "c" in (x.dtype.kind, bins.dtype.kind):
        raise TypeError("x may not be complex")
    rises, falls = np.all(bins[1:] >= bins[:-1]), np.all(bins[1:] <= bins[:-1])
    x = checked(
        x, ~(rises | falls), ValueError, "bins must be monotonically increasing or decreasing"
    )
    found = searchsorted(np.where(rises, bins, bins[::-1]), x, "left" if right else "right")
    return np.where(rises, found, len(bins) - found)[()]
