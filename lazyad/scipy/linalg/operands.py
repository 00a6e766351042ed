"""What scipy.linalg's functions do with their arguments, and calls that only give SciPy's value."""

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.graph.operators import Operator
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import always, primitive, unsupported
from lazyad.ops.joining import as_array
from lazyad.ops.linalg import as_floating
from lazyad.ops.markers import checked


def operand(array: Any, check_finite: bool = True) -> Any:
    array = as_floating(as_array(array))
    if not check_finite:
        return array
    return checked(array, ~np.isfinite(array), ValueError, "array must not contain infs or NaNs")


def operands(*arrays: Any, check_finite: bool = True) -> list[Any]:
    """Check arrays, and give them one dtype."""
    found = [operand(array, check_finite) for array in arrays]
    return [cast(array, np.result_type(*found)) for array in found]


def no_stacks(name: str, *matrices: Any) -> None:
    if any(matrix.ndim > 2 for matrix in matrices):
        raise unsupported(
            f"scipy.linalg.{name} of a stack of matrices", "Call it under lazyad.vmap."
        )


def routine(
    function: Callable[..., Any], infer: Any, *rules: Any, family: str = "numpy", **fields: Any
) -> Operator:
    """Declare a call that SciPy runs, in compiled plans too."""
    return primitive(function, family, infer, *rules, can_raise=always, **fields)
