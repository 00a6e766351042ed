"""What lazyad uses of CPython, NumPy and SciPy that they do not promise to keep.

Private names and memory layouts are reached through this module, which checks each before it is
used. One that has changed gives a slower path or an error that names it, and never a crash or a
stale value. The rules in lazyad.scipy name SciPy's private functions themselves, one rule for each,
and `scipy_rules` is the check on those.
"""

import ctypes
import importlib
import linecache
import os
import re
import sys
import threading
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from string import digits
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from lazyad.errors import UnsupportedError, located

_WORD = ctypes.sizeof(ctypes.c_void_p)


def changed(package: str, what: str) -> Exception:
    module = sys.modules.get(package.lower())
    version = getattr(module, "__version__", sys.version.split()[0])
    cause = f"lazyad relies on {what}, which has changed in {package} {version}"
    return UnsupportedError(located(cause, f"Upgrade lazyad, or install an earlier {package}."))


def private(module: str, name: str) -> Any:
    """Return a private member of a module, or None in a version that lacks it."""
    try:
        return getattr(importlib.import_module(module), name, None)
    except ImportError:
        return None


def _python_api(name: str, result: Any, *parameters: Any) -> Any:
    return ctypes.PYFUNCTYPE(result, *parameters)((name, ctypes.pythonapi))


# CPython


def warning_filters() -> Any:
    """Return the filters in force. From Python 3.14 on, a context may have its own."""
    return warnings.filters if _get_filters is None else _get_filters()


_get_filters = private("warnings", "_get_filters")


def shell_lines(code: CodeType) -> Sequence[str]:
    """Return what was typed to make this code, where Python's own shell has kept that."""
    return getattr(linecache, "_getlines_from_code", lambda _: ())(code)


def environment_table() -> Any:
    """Return the dict that holds the variables of `os.environ`."""
    if type(table := vars(os.environ).get("_data")) is not dict:
        raise changed("Python", "the dict inside os.environ")
    return table


def wrap_target(thread: threading.Thread, wrap: Callable[[Any], Any]) -> None:
    """Wrap what a thread will run: its target if that can be found, and else its `run`."""
    has_target = type(thread).run is threading.Thread.run and vars(thread).get("_target")
    name = "_target" if has_target else "run"
    setattr(thread, name, wrap(getattr(thread, name)))


def clear_sequence_slot(kind: type) -> None:
    """Empty a class's C slot `sq_item`. If that cannot be found, only a message gets worse."""
    get_slot = _python_api("PyType_GetSlot", ctypes.c_void_p, ctypes.py_object, ctypes.c_int)
    sq_item = 44  # from typeslots.h, which is part of the stable ABI
    function = get_slot(kind, sq_item)
    # A class keeps its slots inside its own object, where this function's address stands once.
    words = (ctypes.c_void_p * (type.__basicsize__ // _WORD)).from_address(id(kind))
    if function and list(words).count(function) == 1:
        words[position := list(words).index(function)] = None
        if get_slot(kind, sq_item):
            words[position] = function


# NumPy


class _PublicErrstate:
    """The context variable's methods, by way of np.geterr. Equal settings are one object."""

    def __init__(self) -> None:
        self._seen: dict[Any, Any] = {}

    def get(self) -> Any:
        settings = tuple(np.geterr().items())
        return self._seen.setdefault(settings, settings)

    def set(self, settings: Any) -> Any:
        return tuple(np.seterr(**dict(settings)).items())

    reset = set


def errstate_variable() -> Any:
    """Return the context variable that holds the settings of np.errstate, or a slow stand-in."""
    variable = private("numpy._core.umath", "_extobj_contextvar")
    try:
        with np.errstate(all="raise"):
            raising = variable.get()
            with np.errstate(all="ignore"):
                is_replaced = variable.get() is not raising
                variable.set(raising)
                if is_replaced and np.geterr()["over"] == "raise":
                    return variable
    except (AttributeError, LookupError, TypeError):
        pass
    return _PublicErrstate()


#: Without it, NumPy's functions that use its successor raise ConversionError on nodes.
ARRAY_CONVERTER = private("numpy._core._multiarray_umath", "_array_converter")
#: The default of an argument that was not given.
NO_VALUE = private("numpy", "_NoValue")


_DISPATCHER: Any = type(np.sum)


def implementation(function: Any) -> Any:
    """Return the Python function behind one that dispatches through `__array_function__`."""
    if not isinstance(function, _DISPATCHER):
        return function
    if not hasattr(function, "_implementation"):
        raise changed("NumPy", f"the Python function behind np.{function.__name__}")
    return function._implementation


def global_generator(module: Any) -> Any:
    """Return the generator whose methods are the functions of `random`, or of `np.random`."""
    return module.random.__self__


class _ArrayLayout(NamedTuple):
    """The offsets in bytes at which compiled code reads an array, and then its dtype."""

    type: int
    data: int
    ndim: int
    shape: int
    strides: int
    descr: int
    flags: int
    scalar_type: int
    byte_order: int


_HEAD = object.__basicsize__
ARRAY_LAYOUT = _ArrayLayout._make(_HEAD + k for k in (-8, 0, 8, 16, 24, 40, 48, 0, 10))
ALIGNED_FLAG = 0x100


def check_array_layout() -> None:
    """Read known arrays as compiled code would. No pointer is followed before all else agrees."""
    at = ARRAY_LAYOUT

    def read(owner: Any, offset: int, kind: Any = ctypes.c_size_t) -> Any:
        fits = offset + ctypes.sizeof(kind) <= type(owner).__basicsize__
        return kind.from_address(id(owner) + offset).value if fits else None

    def agrees(a: Any) -> bool:
        flags, axes = read(a, at.flags, ctypes.c_int), ctypes.c_ssize_t * a.ndim
        return (
            (read(a, at.type), read(a, at.descr)) == (id(np.ndarray), id(a.dtype))
            and (read(a, at.data), read(a, at.ndim, ctypes.c_int)) == (a.ctypes.data, a.ndim)
            and (flags, bool(flags & ALIGNED_FLAG)) == (a.flags.num, a.flags.aligned)
            and read(a.dtype, at.scalar_type) == id(a.dtype.type)
            and read(a.dtype, at.byte_order, ctypes.c_char) == a.dtype.byteorder.encode()
            and read(a, at.strides) - read(a, at.shape) == ctypes.sizeof(axes)
            and tuple(axes.from_address(read(a, at.shape))) == a.shape
            and tuple(axes.from_address(read(a, at.strides))) == a.strides
        )

    swapped = np.ndarray(3, np.dtype("f4").newbyteorder(), np.zeros(2), 1)
    if _WORD != 8 or not (agrees(np.zeros((5, 7))[1:, ::2]) and agrees(swapped)):
        raise changed("NumPy", "the layout of a 64-bit ndarray in memory")


# SciPy


def scipy_rules(package: str) -> None:
    """Declare the rules for one of SciPy's packages."""
    try:
        importlib.import_module(f"lazyad.scipy.{package}")
    except (AttributeError, ImportError) as error:
        raise changed("SciPy", f"a private name of scipy.{package} ({error})") from error


def special_ufuncs() -> Any:
    """Return the module of SciPy's ufuncs, which the public names wrap under SCIPY_ARRAY_API."""
    return private("scipy.special", "_ufuncs") or importlib.import_module("scipy.special")


@cache
def _cython_function(module: str, name: str, signature: str) -> int | None:
    """Return the address of the variant of a function whose C type matches a pattern, if any."""
    type_of = _python_api("PyCapsule_GetName", ctypes.c_char_p, ctypes.py_object)
    opened = _python_api("PyCapsule_GetPointer", ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)
    for key, capsule in (private(f"scipy.{module}", "__pyx_capi__") or {}).items():
        is_named = key.removeprefix("__pyx_fuse_").lstrip(digits + "_") == name
        if is_named and re.fullmatch(signature, type_of(capsule).decode()):
            return int(opened(capsule, type_of(capsule)))
    return None


def special_function(name: str, arity: int) -> int | None:
    """Return the address of a special function of doubles, which also takes an int to ignore."""
    return _cython_function("special.cython_special", name, rf"double \((double, ){{{arity}}}int.*")


def fortran_routine(name: str) -> int | None:
    """Return the address of a real BLAS or LAPACK routine, provided that its ints have 32 bits."""
    module = "linalg.cython_blas" if "gemm" in name else "linalg.cython_lapack"
    return _cython_function(module, name, r"void \(((char|int|float|double|\w+_[sd]) \*[,)] ?)+")
