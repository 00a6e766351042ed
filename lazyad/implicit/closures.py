"""From a user's function to a callback and the nodes that it captures.

A user's function may close over nodes. `closed` makes those its last arguments, so that a solver's
node has them as inputs. It records the function as a subgraph if it can, and else leaves it opaque.
"""

from collections.abc import Callable, Sequence
from contextvars import ContextVar
from functools import lru_cache
from traceback import extract_tb, walk_tb
from typing import Any

import numpy as np

from lazyad.errors import LazyadError, UnsupportedError, is_installed, located, user_location
from lazyad.frontend import scoped
from lazyad.frontend.session import session
from lazyad.graph.arrays import same_bits
from lazyad.graph.handles import wrap
from lazyad.graph.ledger import ledger
from lazyad.graph.record import read
from lazyad.graph.state import local
from lazyad.graph.subgraphs import (
    AS_SCALAR,
    Form,
    Subgraph,
    as_node,
    staged,
    strongly_typed,
)
from lazyad.implicit.callbacks import Callback, Opaque, Staged, value_of
from lazyad.implicit.derivatives import (
    Arrays,
    Function,
)
from lazyad.optimize.vectors import Layout, as_vector

_shared = lru_cache(maxsize=64)(Staged)
_is_recording_off = ContextVar("is_recording_off", default=False)


def in_scope(function: Callable[..., Any]) -> Callable[..., Any]:
    """Return what runs a user's callback. A plain array that it fills is plain again afterwards."""

    def run(*args: Any, **kwargs: Any) -> Any:
        before = session.promoted, session.keeps_graph, session.shares_arrays
        session.promoted = None
        try:
            return scoped(function)(*args, **kwargs)
        finally:
            session.promoted, session.keeps_graph, session.shares_arrays = before

    return run


class Closure:
    """A callback with the nodes that it captures, which follow its own arguments."""

    def __init__(self, callback: Callback, forms: Sequence[Form], captured: Arrays | None) -> None:
        self.callback, self.forms, self._captured = callback, forms, captured

    @property
    def is_opaque(self) -> bool:
        return isinstance(self.callback, Opaque)

    def complete(self) -> Arrays:
        """Pin what an opaque function captures, once it has been run wherever it matters."""
        if self._captured is None:
            assert isinstance(self.callback, Opaque)
            self.callback.is_complete = True
            self._captured = [strongly_typed(wrap(node)) for node in self.callback.nodes]
            for array in self._captured:
                read(array, outside_too=True)
        return self._captured

    @property
    def captured(self) -> Arrays:
        return self.complete()

    def __call__(self, *arguments: Any) -> Arrays:
        return self.callback.inline(*arguments, *self.captured)

    def on_reals(self) -> tuple[Callback, Arrays]:
        """Return it as a function from real arrays to a real vector, and what it captures."""
        captured = [as_vector(x) if x.dtype.kind == "c" else x for x in self.captured]
        forms = *self.forms, *map(Form.of, self.captured)
        own = [as_vector(np.zeros(*f[:2])) if f.dtype.kind == "c" else f for f in self.forms]
        return self.callback.derived(_on_reals, [*own, *captured], forms), captured


def _on_reals(f: Callback, forms: Sequence[Form], *args: Any) -> Arrays:
    given = [
        Layout(None, ((form.shape, form.dtype.name),)).nested(x) if form.dtype.kind == "c" else x
        for x, form in zip(args, forms, strict=True)
    ]
    return [as_vector(f.inline(*given)[0])]


def _is_same(first: Any, second: Any) -> bool:
    a, b = (x.node.inputs[0] if x.node.operator is AS_SCALAR else x.node for x in (first, second))
    if a is b or (a.sources | b.sources) & ledger.live:
        return a is b
    return same_bits(value_of(first), value_of(second))


def _outline(subgraph: Subgraph) -> Any:
    """Leave out the calls' settings, some of which are new objects at every recording."""
    literals = [np.asarray(x).tobytes() for x in subgraph.literals]
    return subgraph.parameters, literals, [call.inputs for call in subgraph.calls], subgraph.outputs


def _settled(function: Function, forms: Sequence[Form]) -> tuple[Subgraph, Arrays] | None:
    """Record a function until that gives the same twice. Its first call may fill a cache."""
    subgraph, captured = staged(function, *forms)
    for _ in range(2):
        before, earlier = subgraph, captured
        subgraph, captured = staged(function, *forms)
        if _outline(subgraph) == _outline(before) and all(map(_is_same, captured, earlier)):
            return subgraph, captured
    return None


def closed(function: Function, *forms: Form, is_users: bool = False) -> Closure:
    """Make a closure of a function that takes arrays of these forms, and gives a list of arrays."""

    def on_scalars(*arrays: Any) -> Sequence[Any]:
        return function(*(x if x.shape else x[()] for x in arrays))

    def opaque(cause: str) -> Closure:
        if scope := local.state.scope:
            scope.obstacle = f"a solver's callback {cause}"
        return Closure(Opaque(on_scalars, len(forms)), forms, None)

    if _is_recording_off.get():
        return opaque(f"meets an exception, at {user_location()}")
    try:
        found = _settled(on_scalars, forms) if is_users else staged(on_scalars, *forms)
    except Exception as error:  # an error of the function's own is raised again when it is run
        frames = [f for f in extract_tb(error.__traceback__) if not is_installed(f.filename)]
        line = f"{frames[-1].filename}:{frames[-1].lineno}" if frames else user_location()
        return opaque(f"needs a value in Python, at {line}")
    if found is None:
        raise UnsupportedError(
            located(
                "this solver's callback does something else each time that it is called",
                "A solver needs a function of its arguments alone. Draw random numbers first,\n"
                "keep what it remembers in the state, and let it return a new array.",
            )
        )
    subgraph, captured = found
    if any(as_node(x).device for x in captured):
        remedy = "Move what the callback uses to the CPU, with .to_device('cpu')."
        raise UnsupportedError(located("solvers run on the CPU only", remedy))
    # One that calls another solver equals no later recording, and holds that solver's results.
    callback = Staged(subgraph)
    return Closure(_shared(subgraph) if callback.may_be_native else callback, forms, captured)


def with_fallback(solve: Callable[[], Any]) -> Any:
    """Call a solver. If a recorded callback raises, call it again, with Python running those.

    The function may have a handler for the error, which a recording knows nothing of.
    """
    try:
        return solve()
    except Exception as error:
        codes = {frame.f_code for frame, _ in walk_tb(error.__traceback__)}
        runs = Staged.run.__code__, Staged.run_compiled.__code__
        if isinstance(error, LazyadError) or codes.isdisjoint(runs):
            raise
    token = _is_recording_off.set(True)
    try:
        return solve()
    finally:
        _is_recording_off.reset(token)
