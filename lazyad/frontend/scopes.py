"""Running a function in a scope, in which the front end sees all that it does."""

import os
from collections.abc import Callable, Mapping, Sequence
from types import TracebackType
from typing import Any

from lazyad.dispatch.exits import shown
from lazyad.frontend import calls, handlers  # noqa: F401 - rewritten code calls the handlers
from lazyad.frontend.promotion import PROMOTED, all_live, demote, outlived, refuse_stale_reads
from lazyad.frontend.session import session
from lazyad.graph.state import Scope, local

Function = Callable[..., Any]
_FOLDER = os.path.dirname(__file__)


def _giving_nodes(run: Function) -> Function:
    """Rewritten code may return a promoted array, which only rewritten code can use."""

    def call(*args: Any, **kwargs: Any) -> Any:
        result = run(*args, **kwargs)
        return all_live(result) if PROMOTED else result

    return call


def routed(callee: Any) -> Function:
    """Return what lazyad's own code calls, inside a scope, for a user's or a library's function."""
    return _giving_nodes(calls.routed(callee))


def rewritten(function: Any) -> Function:
    """The same, but for the function's own Python even if something replaces it."""
    return _giving_nodes(calls.rewritten(function))


def scoped(function: Function, *, frees_dead: bool = True) -> Function:
    """Return a function that runs `function` in a scope. With `frees_dead` it keeps no graph."""

    def run(*args: Any, **kwargs: Any) -> Any:
        for watch in session.watches:
            if not watch.has_roots:
                watch.has_roots = True
                watch.reach([function], "the function")
        return run_in_scope(
            calls.routed, function, args, kwargs, frees_dead=frees_dead, keeps_graph=not frees_dead
        )

    return run


def run_in_scope(
    route: Function,
    function: Function,
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    *,
    frees_dead: bool = False,
    keeps_graph: bool = False,
) -> Any:
    state = local.state
    outer, promoted = state.scope, session.promoted
    if outer is not None and promoted is not None:
        result = route(function)(*args, **kwargs)
        return all_live(result) if PROMOTED else result
    keys: list[int] = []
    try:
        state.scope = scope = outer or Scope(frees_dead=frees_dead)
        session.promoted = keys
        session.keeps_graph = keeps_graph = keeps_graph and not (
            scope.frees_dead or scope.is_staging
        )
        result = route(function)(*args, **kwargs)
        result = all_live(result) if PROMOTED else result
        if keys:
            refuse_stale_reads(result)
    except Exception as error:
        _hide_routing(error.__traceback__)
        raise
    finally:
        state.scope, session.promoted = outer, promoted
        session.keeps_graph = session.shares_arrays = False
        shown.texts = ()
        loses_gradient = bool(keys) and demote(keys)
    if loses_gradient and keeps_graph:
        raise outlived()
    return result


def _hide_routing(entry: TracebackType | None) -> None:
    """Drop the front end's frames from a traceback, but for the last, which may have raised."""
    while entry is not None and (following := entry.tb_next) is not None:
        if following.tb_next and following.tb_frame.f_code.co_filename.startswith(_FOLDER):
            entry.tb_next = following.tb_next
        else:
            entry = following
