"""Guards: what Python learned from a node, and which later nodes rest on it."""

from collections import Counter
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from lazyad.errors import GuardError, Location, located
from lazyad.graph.arrays import same_bits
from lazyad.graph.ledger import ledger, random_sources
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Method
from lazyad.graph.state import local

# The guards in force outside any scope. Each leads back to earlier ones on the same leaves.
_in_force: list[Node] = []
# How many leaves of each bit the user still holds, and so can change.
_held: Counter[int] = Counter()
#: Random leaves change without anyone holding them. They keep the guards on them alive themselves.
random_leaves: WeakValueDictionary[int, Node] = WeakValueDictionary()
_on_draws: WeakSet[Node] = WeakSet()


def broken(what: str, location: Location | None) -> GuardError:
    return GuardError(
        located(
            f"the graph cannot be replayed: {what}",
            "Build the graph again, select with np.where, or use lazyad.jit, which re-traces.",
            location,
        )
    )


def guard(value: Any, *, expected: Any, location: Location) -> Any:
    if not same_bits(value, expected):
        raise broken(f"Python read {expected} from a node that is now {value}", location)
    return True


GUARD = Method(guard)
GUARD.family, GUARD.differentiable = "guard", False


def binding(sources: int) -> tuple[Node, ...]:
    """Return the guards from outside any scope that bind a new node on these leaves."""
    return tuple([node for node in (*_in_force, *(_on_draws or ())) if node.sources & sources])


def enforce(node: Node, *, outside_too: bool) -> None:
    """Let `node` bind what is recorded from now on."""
    node.is_guard = True
    if scope := local.state.scope:
        scope.guards = (node,)
    if outside_too and not (scope and scope.is_staging):
        with ledger.lock:
            if node.sources & random_sources.bits:
                _on_draws.difference_update(node.guards)
                _on_draws.add(node)
                for bit, leaf in random_leaves.items():
                    leaf.latest_guard = node if bit & node.sources else leaf.latest_guard
            _keep([*(other for other in _in_force if other not in node.guards), node])


def release(bit: int) -> None:
    """Drop the guards on a leaf that has changed, but not earlier ones on other leaves."""
    kept, pending = [], list({*_in_force, *_on_draws})
    _on_draws.clear()
    seen = set(pending)
    while pending:
        node = pending.pop()
        if node.sources & bit:
            pending.extend(set(node.guards) - seen)
            seen.update(node.guards)
        else:
            kept.append(node)
    _on_draws.update(node for node in kept if node.sources & random_sources.bits)
    _keep(kept)


def hold(bit: int, count: int) -> None:
    """Count a leaf in or out of the user's reach, so that no guard keeps a dead graph alive."""
    with ledger.lock:
        _held[bit] += count
        if not _held[bit]:
            del _held[bit]
            if bit & ledger.guarded:
                _keep(_in_force)


def _keep(nodes: list[Node]) -> None:
    changeable = sum(_held)
    _in_force[:] = [node for node in nodes if node.sources & changeable]
    guarded = 0
    for node in (*_in_force, *_on_draws):
        guarded |= node.sources
    ledger.guarded = guarded
