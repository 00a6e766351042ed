"""Carrying a scope into the threads that its function starts."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, ThreadPoolExecutor
from multiprocessing.pool import Pool, ThreadPool
from typing import Any

from lazyad.frontend.calls import routed, stands_in_for
from lazyad.frontend.promotion import live
from lazyad.frontend.session import session
from lazyad.graph.internals import wrap_target
from lazyad.graph.state import local, modes

Function = Callable[..., Any]


def _in_this_scope(function: Function) -> Function:
    """Return a function that runs in the calling thread's scope, on whichever thread calls it."""
    if session.interpreter is not None:
        session.interpreter.give_up("it uses threads")
    for watch in session.watches:
        watch.block("it hands work to other threads")
    state, session.shares_arrays = local.state, True
    settings = {"scope": state.scope, "allowed": state.allowed, "lazy": state.lazy}
    shared = {
        "promoted": session.promoted,
        "keeps_graph": session.keeps_graph,
        "shares_arrays": True,
    }

    def run(*args: Any, **kwargs: Any) -> Any:
        before = dict(vars(session))
        try:
            vars(session).update(shared)
            with modes(**settings):
                return live(routed(function)(*args, **kwargs))
        finally:
            vars(session).clear()
            vars(session).update(before)

    return run


def _handing_over(method: Function) -> None:
    @stands_in_for(method)
    def hand_over(pool: Any, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        is_shared = isinstance(pool, ThreadPoolExecutor | ThreadPool)
        for watch in () if is_shared else session.watches:
            watch.block("it hands work to other processes")
        return method(pool, _in_this_scope(function) if is_shared else function, *args, **kwargs)


_handing_over(ThreadPoolExecutor.submit)
_handing_over(Executor.map)
for _name in vars(Pool):
    if _name.startswith(("apply", "map", "starmap", "imap")):
        _handing_over(getattr(Pool, _name))


@stands_in_for(threading.Thread.start)
def _start(thread: Any) -> None:
    wrap_target(thread, _in_this_scope)
    threading.Thread.start(thread)
