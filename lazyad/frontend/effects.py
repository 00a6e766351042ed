"""Telling whether a call depends on, or changes, something that no watch can see.

A compiled function is harmless only if it is known to be. Python code that runs as it is, is
followed by a profile hook, which reports the functions that it enters and the compiled ones that
it calls.
"""

import io
import sys
from collections.abc import Callable, Mapping, Sequence
from types import FrameType, ModuleType
from typing import Any

import numpy as np

from lazyad.errors import is_own
from lazyad.frontend.origins import package_of
from lazyad.frontend.session import session

_PURE_NAMES = """
builtins math cmath operator _operator itertools functools _functools collections _collections heapq
_heapq bisect _bisect re _sre struct _struct _json decimal _decimal datetime _abc _weakref weakref
_warnings _contextvars _thread _random _statistics _string _typing _codecs _hashlib array types sys
unicodedata _locale binascii zlib gc _io numpy scipy pandas sklearn astropy erfa statsmodels numba
cupy cupyx
"""
_PURE_PACKAGES = frozenset(_PURE_NAMES.split())
_CLOCK, _FILE = "it reads a clock", "it uses a file"
_NO_SEED = "it makes a random generator with no seed"
_IMPURE = {
    **dict.fromkeys(["now", "utcnow", "today"], _CLOCK),
    **dict.fromkeys(["open", "open_code", "fromfile", "tofile", "FileIO", "TextReader"], _FILE),
    **dict.fromkeys(["read", "readline", "readlines", "readinto"], _FILE),
    **dict.fromkeys(["start_new_thread", "start_joinable_thread"], "it starts a thread"),
    "getcontext": "it reads the decimal context",
    "input": "it asks for input",
    "urandom": _NO_SEED,
}
# They only report, or load code. As with print, that happens while a function is traced.
QUIET_PACKAGES = frozenset(
    {"importlib", "_frozen_importlib", "logging", "warnings", "_py_warnings", "numba", "tqdm"}
    | {"linecache", "pdb", "bdb"}
)


def module_of(function: Any) -> str:
    """Return the module of a compiled function, or of the class that it is a method of."""
    if isinstance(function, type):
        makers = (k for k in function.__mro__ if "__new__" in vars(k) or "__init__" in vars(k))
        return str(next(makers).__module__)
    owner = getattr(function, "__self__", None)
    if owner is None or isinstance(owner, ModuleType):
        kind = getattr(function, "__objclass__", function)
        return str(getattr(kind, "__module__", None) or type(function).__module__)
    kinds = (*(owner.__mro__ if isinstance(owner, type) else ()), *type(owner).__mro__)
    return str(next((k for k in kinds if function.__name__ in vars(k)), type(owner)).__module__)


def impurity_of(function: Any) -> str | None:
    """Tell why a call of a compiled function may not be left out of a replay, if it may not."""
    name, package = getattr(function, "__name__", ""), package_of(module_of(function))
    is_in_memory = isinstance(getattr(function, "__self__", None), io.StringIO | io.BytesIO)
    if name in _IMPURE and not (is_in_memory or isinstance(function, np.ufunc)):
        return _IMPURE[name]
    if package in _PURE_PACKAGES or isinstance(function, np.ufunc) or name in ("fspath", "getpid"):
        return None
    if package == "time":
        return None if name == "sleep" else _CLOCK
    return f"it calls {package}.{name or type(function).__name__}, into which lazyad cannot see"


class _Observer:
    def __init__(self, watches: Sequence[Any]) -> None:
        self.watches = watches
        #: The running frame, below which nothing counts.
        self.quiet: FrameType | None = None

    def __call__(self, frame: FrameType, event: str, callee: Any) -> None:
        if self.quiet is not None:
            self.quiet = None if frame is self.quiet and event == "return" else self.quiet
        elif event == "call":
            self._enter(frame)
        elif event == "c_call" and (obstacle := impurity_of(callee)):
            self._block(obstacle)

    def _enter(self, frame: FrameType) -> None:
        code, package = frame.f_code, package_of(frame.f_globals.get("__name__"))
        if is_own(code.co_filename) or package in QUIET_PACKAGES:
            self.quiet = frame
        elif package == "random" and code.co_name == "seed" and frame.f_locals["a"] is None:
            self._block(_NO_SEED)
        else:
            for watch in self.watches:
                watch.enter_unrewritten(code, frame.f_globals)

    def _block(self, obstacle: str) -> None:
        for watch in self.watches:
            watch.block(obstacle)


def observed(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """Call what cannot be rewritten, and tell the watches all that it may have depended on."""
    watches = session.watches
    for watch in watches:
        watch.expose((function, *args, *kwargs.values()))
    before = sys.getprofile()
    try:
        sys.setprofile(_Observer(watches))
        result = function(*args, **kwargs)
    finally:
        sys.setprofile(before if callable(before) else None)
        if before is not None and not callable(before):  # cProfile, which is no function
            before.enable()
    return result
