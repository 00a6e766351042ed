"""Lets `plain[i] = node` raise ConversionError.

NumPy replaces any error from `__float__` with "setting an array element with a sequence" if the
value's type has the C slot `sq_item`. Python fills that slot for every class with `__getitem__`,
although indexing only uses `mp_subscript`, and offers no way to leave it empty.
"""

from typing import Any

from lazyad.graph.internals import clear_sequence_slot


def hide_sequence_slot(root: Any) -> None:
    """Empty the slot in a class and all its subclasses, present and future."""
    root.__init_subclass__ = classmethod(clear_sequence_slot)
    kinds = [root]
    for kind in kinds:
        clear_sequence_slot(kind)
        kinds.extend(kind.__subclasses__())
