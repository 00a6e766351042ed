"""The lock under which all compiling is done.

A fork waits for it. Else the child could inherit LLVM, or a module that is being imported, locked
by a thread that the child does not have.
"""

import os
import threading

compiling = threading.RLock()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=compiling.acquire,
        after_in_parent=compiling.release,
        after_in_child=compiling.release,
    )
