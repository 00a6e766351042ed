"""The errors that lazyad raises, and the user's line that they point at."""

import linecache
import os
import sys
import sysconfig
from functools import cache
from types import FrameType
from typing import NamedTuple

_OWN = (os.path.dirname(__file__) + os.sep, "<lazyad")
_NOT_USERS = (*_OWN, sysconfig.get_path("stdlib") + os.sep, "<frozen")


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


def located(cause: str, remedy: str, location: Location | None = None) -> str:
    """Lay out a message: what happened, on which line, and what to write next."""
    return f"{cause}\n  {location or user_location()}\n{remedy}"


class LazyadError(Exception):
    """The base of every error that is lazyad's own."""


class MissingRuleError(LazyadError, NotImplementedError):
    """A gradient has to pass through an operator that has no rule for it."""


class UnsupportedError(LazyadError, TypeError, NotImplementedError):
    """A NumPy function, keyword or kind of array cannot be used with nodes."""


class ConversionError(LazyadError, TypeError):
    """A value would leave the graph and lose its gradient."""


class DeviceError(LazyadError, ValueError, RuntimeError):
    """A device cannot be had, or a call has nodes on different ones."""


class GuardError(LazyadError, RuntimeError):
    """A decision that Python took while the graph was built no longer holds."""


class EmptyNodeError(LazyadError, ValueError, RuntimeError):
    """A node has never been computed."""


class GradientMismatchError(LazyadError, ValueError):
    """A gradient does not have the shape or type of the value that it belongs to."""


class NonFiniteError(LazyadError, FloatingPointError):
    """A NaN or an inf has come up under `debug_nans`."""


class UncompiledWarning(UserWarning):
    """A function or graph runs eagerly although it was meant to be compiled."""
