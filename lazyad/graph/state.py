"""The modes of one thread: lazy(), no_grad() and the scope that it is in.

Whoever changes a mode puts it back. Python delivers Ctrl-C as a function is entered, which may be
the `__exit__` of a `with`, so every transform also restores all modes in a `finally` that calls no
Python function: see `restoring_modes`.
"""

import threading
from collections.abc import Callable
from contextlib import ContextDecorator
from functools import wraps
from math import inf
from typing import Any, ParamSpec, TypeVar

from lazyad.graph.errstate import current_settings, set_settings
from lazyad.graph.ledger import tick

P = ParamSpec("P")
Result = TypeVar("Result")


class Scope:
    """What a transform or trace() has seen, shared with the scopes nested in it."""

    __slots__ = (
        "draw_count",
        "draws",
        "effects",
        "frees_dead",
        "guards",
        "is_staging",
        "keeps_effects",
        "level",
        "may_warn",
        "needs_checks",
        "nodes_left",
        "obstacle",
        "packages",
        "recorded",
        "started",
        "watched",
        "when_full",
    )

    def __init__(self, *, is_staging: bool = False, frees_dead: bool = False) -> None:
        #: The latest guard, which leads back to the earlier ones.
        self.guards: tuple[Any, ...] = ()
        #: The calls that may raise, which count even if nothing uses their results.
        #: A transform lists them only for whoever will make them again: jit, vmap or a region.
        self.effects: list[Any] = []
        self.keeps_effects = is_staging or not frees_dead
        #: The sources whose nodes may be replayed, or carry tangents. That is all of them, but for
        #: the level of a reverse-mode transform that opened the scope: see record.py.
        self.needs_checks = -1
        #: The calls that were staged while NumPy's warnings were errors.
        self.may_warn: list[Any] = []
        #: How many draws lazyad.random has made from generators that outlive them.
        self.draw_count = 0
        #: What is recorded is for the compiler, and shares no guards with the graphs outside.
        self.is_staging = is_staging
        #: How many more nodes a staging scope may record, and what to call after that.
        self.nodes_left: float = inf
        self.when_full: Any = None
        #: In a trace: the source of its inputs, and each random leaf with its generator's states.
        self.level: Any = None
        self.draws: list[tuple[Any, Any, Any]] = []
        #: Why what was recorded must not be compiled.
        self.obstacle: str | None = None
        #: Installed packages whose functions are being transformed, and so count as the user's.
        self.packages: set[str] = set()
        #: It is a transform's, so nobody will look into its graph.
        self.frees_dead = frees_dead
        #: The state of liveness.py: caches that only the user may still want, each with the nodes
        #: that count as holding it, and when the scope began.
        self.watched: dict[Any, Any] = {}
        self.started = tick() - 32  # so that a large array counts from the first node on
        #: Weak references to its nodes, if they are to become constants afterwards (escapes.py).
        self.recorded: list[Any] | None = None


class State:
    __slots__ = ("allowed", "debugs", "defers_nan_checks", "guesses", "is_trial", "lazy", "scope")

    def __init__(self) -> None:
        self.lazy = self.debugs = False
        #: A call is only being tried for its shapes, so a check of its values counts as passed.
        self.is_trial = False
        #: How many such checks have been answered with no value.
        self.guesses = 0
        #: The derivative levels, as bits, that new nodes take part in.
        self.allowed = -1
        #: Elementwise rules are running on arrays, and their caller will look for NaN afterwards.
        #: So the chain rule's products need not, and may be plain ones.
        self.defers_nan_checks = False
        self.scope: Scope | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()


class modes(ContextDecorator):
    """Change fields of this thread's state for a while."""

    def __init__(self, **settings: Any) -> None:
        self._settings = settings

    def _recreate_cm(self) -> "modes":
        return modes(**self._settings)

    def __enter__(self) -> None:
        state = local.state
        self._before = {name: getattr(state, name) for name in self._settings}
        for name, setting in self._settings.items():
            setattr(state, name, setting)

    def __exit__(self, *exception: object) -> None:
        state = local.state
        for name, setting in self._before.items():
            setattr(state, name, setting)


def restoring_modes(function: Callable[P, Result]) -> Callable[P, Result]:
    """Let a function leave every mode, and np.errstate, as it was, whatever ends it."""

    @wraps(function)
    def restoring(*args: P.args, **kwargs: P.kwargs) -> Result:
        state, settings = local.state, current_settings()
        before = state.scope, state.lazy, state.allowed, state.is_trial, state.debugs
        try:
            return function(*args, **kwargs)
        except BaseException:
            state.scope, state.lazy, state.allowed, state.is_trial, state.debugs = before
            state.defers_nan_checks = False
            set_settings(settings)
            raise

    return restoring


def lazy() -> modes:
    """Record calls without computing them; `forward` computes them later."""
    return modes(lazy=True)


def no_grad() -> modes:
    """Record calls that replay but pass no gradient, and allow writes to a Variable."""
    return modes(allowed=0)
