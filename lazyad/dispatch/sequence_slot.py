"""Lets `plain[i] = node` raise ConversionError.

NumPy replaces any error from `__float__` with "setting an array element with a sequence" if the
value's type has the C slot `sq_item`. Python fills that slot for every class with `__getitem__`,
although indexing only uses `mp_subscript`, and offers no way to leave it empty.
"""

import ctypes
from typing import Any

_SQ_ITEM = 44  # from typeslots.h, which is part of the stable ABI
_get_slot = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_int)(
    ("PyType_GetSlot", ctypes.pythonapi)
)


def _clear(kind: Any) -> None:
    function = _get_slot(kind, _SQ_ITEM)
    # A class keeps its slots inside its own object, where this function's address stands once.
    words = (ctypes.c_void_p * (type.__basicsize__ // ctypes.sizeof(ctypes.c_void_p))).from_address(
        id(kind)
    )
    if function:
        words[list(words).index(function)] = None


def hide_sequence_slot(root: Any) -> None:
    """Empty the slot in a class and all its subclasses, present and future."""
    root.__init_subclass__ = classmethod(_clear)
    kinds = [root]
    for kind in kinds:
        _clear(kind)
        kinds.extend(kind.__subclasses__())
