"""What the front end keeps for one thread while a scope runs."""

import threading
from typing import Any


class _Session(threading.local):
    #: The watches that are being filled, from the outermost.
    watches: tuple[Any, ...] = ()
    #: The plain arrays that the scope has stored nodes in; None outside a scope.
    promoted: list[int] | None = None
    #: The graph outlives the scope, so new arrays are nodes from the start.
    keeps_graph = False
    #: The scope has handed work to other threads.
    shares_arrays = False
    #: While a loop or a branch is being captured: the interpreter that does it.
    interpreter: Any = None
    #: What a capture that has just ended leaves to the frame that it ran for.
    outcome: Any = None
    #: Hands a value from one call in a rewritten expression to the very next.
    passed: Any = None


session = _Session()
