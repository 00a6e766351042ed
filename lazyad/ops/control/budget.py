"""How much memory the gradient of a loop may fill with values from the forward pass."""

import os
from operator import index as as_int

from lazyad.graph.operators import user_rules

_budget = 256 << 20


def memory_budget() -> int:
    return _budget


def share_of(budget: int, steps: int) -> int:
    """Return the budget of one of these independent steps: each thread has tapes of its own."""
    return max(budget // max(min(steps, os.cpu_count() or 1), 1), 1)


def set_memory_budget(nbytes: int) -> int:
    """Set how many bytes the gradient of a loop may store, and return the earlier setting.

    The default is 256 MiB. A loop that needs more keeps a few of its states, and computes the steps
    between them again. The gradient is the same. One step and three states are always stored.
    """
    global _budget
    nbytes = int(nbytes) if isinstance(nbytes, float) else as_int(nbytes)
    if nbytes <= 0:
        raise ValueError(f"the memory budget is a positive number of bytes, not {nbytes}")
    earlier, _budget = _budget, nbytes
    if nbytes != earlier:
        user_rules.version += 1  # compiled gradients have the old budget built in
    return earlier
