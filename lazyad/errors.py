"""The errors that lazyad raises, and the user's line that they point at."""

import linecache
import os
import sys
from typing import NamedTuple

import numpy as np

_INTERNAL = (os.path.dirname(__file__) + os.sep, os.path.dirname(np.__file__) + os.sep, "<lazyad")


class Location(NamedTuple):
    """A line of the user's code."""

    file: str
    line: int
    function: str

    def __str__(self) -> str:
        source = linecache.getline(self.file, self.line).strip()
        return f"{self.file}:{self.line}, in {self.function}" + (f":  {source}" if source else "")


def user_location() -> Location:
    """Return the innermost running line that belongs to neither lazyad nor NumPy."""
    frame = sys._getframe(1)
    while frame.f_back is not None and frame.f_code.co_filename.startswith(_INTERNAL):
        frame = frame.f_back
    return Location(frame.f_code.co_filename, frame.f_lineno, frame.f_code.co_name)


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


class GuardError(LazyadError, RuntimeError):
    """A decision that Python took while the graph was built no longer holds."""


class EmptyNodeError(LazyadError, ValueError, RuntimeError):
    """A node has never been computed."""


class GradientMismatchError(LazyadError, ValueError):
    """A gradient does not have the shape or type of the value that it belongs to."""


class UncompiledWarning(UserWarning):
    """A function or graph runs eagerly although it was meant to be compiled."""
