"""Running Python so that the graph sees its calls, reads, loops and branches.

NumPy's hooks see operations on nodes, and nothing else. Inside a scope, each function therefore
runs from a rewritten copy of its syntax tree (`rewriting`), in which every call (`calls`) and every
operator, attribute and subscript (`operations`) goes through a helper. Nothing is patched.
"""

from lazyad.frontend import (  # noqa: F401
    number_stand_ins,
    numpy_functions,
    numpy_stand_ins,
    python_stand_ins,
    threads,
)
from lazyad.frontend.blocks import trace
from lazyad.frontend.capture import entries  # noqa: F401
from lazyad.frontend.lookalikes import alias
from lazyad.frontend.operations import store
from lazyad.frontend.promotion import live
from lazyad.frontend.scopes import rewritten, routed, scoped
from lazyad.frontend.watch import Watch, purity

__all__ = ["Watch", "alias", "live", "purity", "rewritten", "routed", "scoped", "store", "trace"]
