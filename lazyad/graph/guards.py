"""Guards: what Python learned from a node, and which later nodes rest on it.

A guard is a node that raises when it is computed again and the answer differs. Later nodes list it
among their `guards`, so a replay checks it first. In a scope it binds every later node. Outside,
it binds those on the same leaves, until one of the leaves changes.

A call that can raise is a guard of its own, since the program went on only because it did not.
Outside a scope it binds only while nothing has used its result: such a call was made for its
exception, while binding after every call would chain each graph to all the earlier ones.
"""

from collections import Counter
from collections.abc import Iterable
from typing import Any
from weakref import WeakSet, WeakValueDictionary

from lazyad.errors import GuardError, Location, located
from lazyad.graph.arrays import same_bits
from lazyad.graph.ledger import SourceSet, ledger, random_sources
from lazyad.graph.nodes import Annotation, Node
from lazyad.graph.operators import Method
from lazyad.graph.state import local

# The guards in force outside any scope. Each leads back to earlier ones on the same leaves.
_in_force: list[Node] = []
# How many leaves of each bit the user still holds, and so can change.
_held: Counter[int] = Counter()
_changeable = SourceSet()
#: Random leaves change without anyone holding them. They keep the guards on them alive themselves.
random_leaves: WeakValueDictionary[int, Node] = WeakValueDictionary()
_on_draws: WeakSet[Node] = WeakSet()
_latest_on_draw = Annotation[Node]("latest guard")
# The calls that can raise and whose results are unused, and how many of them may pile up.
_unused: list[Node] = []
_MOST_UNUSED = 16
#: Calls of these families only hand on part of a result, which is not yet a use of it.
HANDING_ON = frozenset({"pick", "view", "getitem"})


def broken(what: str, location: Location | None) -> GuardError:
    return GuardError(
        located(
            f"the graph cannot be replayed: {what}",
            "Build the graph again, select with np.where, or use lazyad.jit, which re-traces.",
            location,
        )
    )


def guard(value: Any, *, expected: Any, location: Location, cause: str = "") -> Any:
    if not same_bits(value, expected):
        raise broken(cause or f"Python read {expected} from a node that is now {value}", location)
    return True


GUARD = Method(guard)
GUARD.family, GUARD.differentiable = "guard", False


def binding(sources: int) -> tuple[Node, ...]:
    """Return the guards from outside any scope that bind a new node on these leaves."""
    in_force = *_in_force, *(_on_draws or ()), *_unused
    return tuple([node for node in in_force if node.sources & sources])


def enforce_until_used(node: Node) -> None:
    """Let a call that can raise bind what is recorded outside any scope."""
    with ledger.lock:
        _unused[:] = [*_unused, node] if len(_unused) < _MOST_UNUSED else []
        _keep(_in_force)


def note_use(nodes: Iterable[Node]) -> None:
    for node in nodes if _unused else ():
        for _ in range(4):
            if node in _unused or not node.inputs or node.operator.family not in HANDING_ON:
                break
            node = node.inputs[0]
        if node in _unused:
            with ledger.lock:
                _unused[:] = [other for other in _unused if other is not node]
                _keep(_in_force)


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
                    if bit & node.sources:
                        _latest_on_draw.set(leaf, node)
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
        elif node.is_guard:
            kept.append(node)
    _unused[:] = [node for node in _unused if not node.sources & bit]
    _on_draws.update(node for node in kept if node.sources & random_sources.bits)
    _keep(kept)


def hold(bit: int, count: int) -> None:
    """Count a leaf in or out of the user's reach, so that no guard keeps a dead graph alive."""
    with ledger.lock:
        _held[bit] += count
        _changeable.bits |= bit
        if not _held[bit]:
            del _held[bit]
            _changeable.bits &= ~bit
            if bit & ledger.guarded:
                _keep(_in_force)


def _keep(nodes: list[Node]) -> None:
    changeable = _changeable.bits
    _in_force[:] = [node for node in nodes if node.sources & changeable]
    _unused[:] = [node for node in _unused if node.sources & changeable]
    guarded = 0
    for node in (*_in_force, *(_on_draws or ()), *_unused):
        guarded |= node.sources
    ledger.guarded = guarded
