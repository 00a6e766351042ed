"""`except` and `with` in rewritten code, which may not swallow an error of lazyad's own."""

import sys
from typing import Any

from lazyad.errors import LazyadError, Refusal
from lazyad.frontend.calls import bound, class_attribute
from lazyad.frontend.rewriting import helper


def _names_refusals(kinds: Any) -> bool:
    if isinstance(kinds, tuple | list):
        return any(map(_names_refusals, kinds))
    return isinstance(kinds, type) and issubclass(kinds, LazyadError)


@helper
def catching(kinds: Any) -> Any:
    """Return what a handler catches: no error that a plain call would not have, unless by name."""
    return () if isinstance(sys.exception(), Refusal) and not _names_refusals(kinds) else kinds


class _Manager:
    def __init__(self, inner: Any, enter: Any, leave: Any) -> None:
        self.inner, self.enter, self.leave = inner, enter, leave

    def __enter__(self) -> Any:
        return bound(self.enter, self.inner)()

    def __exit__(self, kind: Any, error: Any, traceback: Any) -> Any:
        is_handled = bound(self.leave, self.inner)(kind, error, traceback)
        expected = list(getattr(self.inner, "__dict__", {}).values())
        return is_handled and (not isinstance(error, Refusal) or _names_refusals(expected))


@helper
def manager(inner: Any) -> Any:
    enter, leave = (class_attribute(type(inner), name) for name in ("__enter__", "__exit__"))
    return inner if enter is None or leave is None else _Manager(inner, enter, leave)
