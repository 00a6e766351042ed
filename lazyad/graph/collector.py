"""Sparing Python's collector of cycles the work of scanning graphs, which hold no garbage."""

import gc
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

from lazyad.graph.ledger import tick

P = ParamSpec("P")
Result = TypeVar("Result")

# The objects that the collector counts for one node.
_PER_NODE = 5
# So few objects hardly start a collection.
_FEW = 500
_NEVER = 1 << 30


class _Thresholds:
    #: Some call, in any thread, has changed them and will put them back.
    are_changed = False


_thresholds = _Thresholds()


def without_collection(function: Callable[P, Result]) -> Callable[P, Result]:
    """Pause the collector around lazyad's own code, which makes no cycles."""

    @wraps(function)
    def paused(*args: P.args, **kwargs: P.kwargs) -> Result:
        if not gc.isenabled():
            return function(*args, **kwargs)
        try:
            gc.disable()
            return function(*args, **kwargs)
        finally:
            gc.enable()

    return paused


def with_young_collections(
    function: Callable[P, Result], *, learns: bool = False
) -> Callable[P, Result]:
    """Put off full collections around the user's code, whose new garbage is still collected.

    One that `learns` also puts off the others until there are more new objects than the last
    call's graph had. Garbage is then bounded by the size of the graph.
    """
    allowance = 0

    @wraps(function)
    def sparing(*args: P.args, **kwargs: P.kwargs) -> Result:
        nonlocal allowance
        started, before = tick(), None
        try:
            if not (0 < allowance < _FEW or _thresholds.are_changed):
                young, middle, old = gc.get_threshold()
                if young and old != _NEVER:
                    before, _thresholds.are_changed = (young, middle, old), True
                    gc.set_threshold(min(young + allowance, _NEVER), middle, _NEVER)
            return function(*args, **kwargs)
        finally:
            if before is not None:
                _thresholds.are_changed = False
                gc.set_threshold(*before)
            allowance = learns * _PER_NODE * (tick() - started)

    return sparing
