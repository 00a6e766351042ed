"""Pausing Python's collector of cycles while a graph is built."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

P = ParamSpec("P")
Result = TypeVar("Result")


def without_collection(function: Callable[P, Result]) -> Callable[P, Result]:
    """A long trace makes millions of objects and no garbage; scanning them doubles the time."""

    @wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        gc.disable()
        try:
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused
