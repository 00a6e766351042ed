"""The errors that lazyad raises, and the user's line that they point at."""

import linecache
import os
import sys
import sysconfig
import threading
from collections.abc import Callable
from functools import cache, partial
from types import FrameType
from typing import NamedTuple

_OWN = (os.path.dirname(__file__) + os.sep, "<lazyad")
# Where Python is reached through a link, as with Homebrew, sysconfig names another folder.
_STANDARD = {os.path.dirname(os.__file__), sysconfig.get_path("stdlib")}
_NOT_USERS = (*_OWN, *(folder + os.sep for folder in _STANDARD), "<frozen")


def is_own(file: str) -> bool:
    return file.startswith(_OWN)


@cache
def is_installed(file: str) -> bool:
    """Tell whether a source file belongs to Python or to a library, and not to the user."""
    return file.startswith(_NOT_USERS) or "site-packages" in file or "dist-packages" in file


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}, in {self.function}" + (f":  {source}" if source else "")


def user_location() -> Location:
    """Return the innermost running line of the user's own code, or else of a library's."""
    frame: FrameType | None = sys._getframe(1)
    found = None
    while frame is not None:
        file = frame.f_code.co_filename
        if not is_installed(file) or (found is None and not is_own(file)):
            found = Location(file, frame.f_lineno, frame.f_code.co_name)
            if not is_installed(file):
                break
        frame = frame.f_back
    return found or Location("<unknown>", 0, "?")


def _library_location() -> Location | None:
    """Return the running line of the installed code that the user's code has called, if any."""
    frame: FrameType | None = sys._getframe(1)
    while frame is not None and is_installed(file := frame.f_code.co_filename):
        if not file.startswith(_NOT_USERS) or ("-packages" in file and not is_own(file)):
            name = f"{frame.f_globals.get('__name__')}.{frame.f_code.co_qualname}"
            return Location(file, frame.f_lineno, name)
        frame = frame.f_back
    return None


def located(cause: str, remedy: str, location: Location | None = None) -> str:
    """Lay out a message: what happened, on which line, and what to write next."""
    inner, location = None if location else _library_location(), location or user_location()
    if inner is None or inner[:2] == location[:2]:
        return f"{cause}\n  {location}\n{remedy}"
    return (
        f"{cause}\n  {location}\n  which leads to {inner}\n{remedy}\n"
        "If that code is not yours to change, give your call of it a rule with lazyad.register, or "
        "hold its arguments constant with lazyad.stop_gradient."
    )


class LazyadError(Exception):
    """The base of every error that is lazyad's own."""


class _Refusals(threading.local):
    """What this thread has refused, for where other code may have hidden the error."""

    count = 0
    latest: Callable[[], "Refusal"]


refusals = _Refusals()


class Refusal(LazyadError):
    """An error that a plain call would not have had, so that the function may not handle it."""

    def __init__(self, *args: object) -> None:
        super().__init__(*args)
        refusals.count, refusals.latest = refusals.count + 1, partial(type(self), *args)


class MissingRuleError(Refusal, NotImplementedError):
    """A gradient has to pass through an operator that has no rule for it."""


class UnsupportedError(Refusal, TypeError, NotImplementedError):
    """A NumPy function, keyword or kind of array cannot be used with nodes."""


class ConversionError(Refusal, TypeError):
    """A value would leave the graph and lose its gradient."""


class DeviceError(Refusal, ValueError, RuntimeError):
    """A device cannot be had, or a call has nodes on different ones."""


class GuardError(LazyadError, RuntimeError):
    """A decision that Python took while the graph was built no longer holds."""


class EmptyNodeError(Refusal, ValueError, RuntimeError):
    """A node has never been computed."""


class GradientMismatchError(LazyadError, ValueError):
    """A gradient does not have the shape or type of the value that it belongs to."""


class SolverError(Refusal, RuntimeError):
    """A solver's result has no derivative: it did not converge, or its problem is singular."""


class NonFiniteError(LazyadError, FloatingPointError):
    """A NaN or an inf has come up under `debug_nans`."""


class UncompiledWarning(UserWarning):
    """A function or graph runs eagerly although it was meant to be compiled."""
