"""The ends of an interval of integration."""

from typing import Any

import numpy as np

from lazyad.extending import stop_gradient
from lazyad.implicit.callbacks import REAL
from lazyad.ops.joining import as_array


def as_time(t: Any) -> Any:
    return as_array(t).astype(REAL).reshape(())[()]


def nudged(end: Any, other: Any) -> Any:
    """Move an end just inside its interval, since the function may switch exactly at the end."""
    fixed = stop_gradient(end)
    step = np.sign(stop_gradient(other) - fixed) * np.maximum(1e-15 * np.abs(fixed), 1e-150)
    return end + np.where(np.isfinite(fixed), step, 0)[()]
