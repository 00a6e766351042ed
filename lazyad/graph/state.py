"""The modes of one thread: lazy(), no_grad() and the scope that it is in."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from math import inf
from typing import Any


class Scope:
    """What a transform or trace() has seen, shared with the scopes nested in it."""

    __slots__ = (
        "draws",
        "effects",
        "guards",
        "is_staging",
        "level",
        "nodes_left",
        "obstacle",
        "packages",
        "prunes",
        "watched",
        "when_full",
    )

    def __init__(self, *, is_staging: bool = False, prunes: bool = False) -> None:
        #: The latest guard, which leads back to the earlier ones.
        self.guards: tuple[Any, ...] = ()
        #: The calls that may raise, which count even if nothing uses their results.
        self.effects: list[Any] = []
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
        self.prunes = prunes
        #: Large nodes whose caches only the user may still want.
        self.watched: list[Any] = []


class State:
    __slots__ = ("allowed", "debugs", "guesses", "is_trial", "lazy", "scope")

    def __init__(self) -> None:
        self.lazy = self.debugs = False
        #: A call is only being tried for its shapes, so a check of its values counts as passed.
        self.is_trial = False
        #: How many such checks have been answered with no value.
        self.guesses = 0
        #: The derivative levels, as bits, that new nodes take part in.
        self.allowed = -1
        self.scope: Scope | None = None


class _Local(threading.local):
    def __init__(self) -> None:
        self.state = State()


local = _Local()


@contextmanager
def modes(**settings: Any) -> Iterator[None]:
    """Change fields of this thread's state for a while."""
    state = local.state
    before = {name: getattr(state, name) for name in settings}
    try:
        for name, setting in settings.items():
            setattr(state, name, setting)
        yield
    finally:
        for name, setting in before.items():
            setattr(state, name, setting)


@contextmanager
def lazy() -> Iterator[None]:
    """Record calls without computing them; `forward` computes them later."""
    with modes(lazy=True):
        yield


@contextmanager
def no_grad() -> Iterator[None]:
    """Record calls that replay but pass no gradient, and allow writes to a Variable."""
    with modes(allowed=0):
        yield
