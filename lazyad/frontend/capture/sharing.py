"""Arrays that may be one array, depending on the path that the program takes.

After `if c: y = x`, a region gives `y` a node of its own, although a write to `y` may have to show
in `x`. Such arrays are *partners*. A write to one loses the contents of the others, which is
harmless unless they are read again. Then a capture gives up, and later code gets an error.
"""

import weakref
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.errors import UnsupportedError, located
from lazyad.frontend.capture.journal import GiveUp, Place
from lazyad.frontend.promotion import live, owner_of, promote
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node, empty_leaf
from lazyad.graph.operators import Method
from lazyad.ops import aliasing

#: Tells, when it is called, whether two partners are one array.
Test = Callable[[], bool] | None
#: By the id of an array: a reference to it, and by theirs, its partners.
_partners: dict[int, tuple[Any, dict[int, tuple[Any, Test]]]] = {}


def lost_contents(*_: Any) -> Any:
    raise UnsupportedError(
        located(
            "this array may share its memory with another that has been written to since, and a "
            "loop or a branch has hidden whether it does",
            "Copy the array where it is assigned: `a = b.copy()`.",
        )
    )


_LOST = Method(lost_contents)
_LOST.forward, _LOST.trusted = lost_contents, True


def lost_like(node: Node) -> Node:
    """Return a node that raises when it is used."""
    lost = empty_leaf(node.shape, node.dtype, None)
    lost.operator, lost.computed, lost.checked = _LOST, lost.serial, lost.serial
    return lost


def is_lost(node: Node) -> bool:
    return node.operator is _LOST


def memory_of(array: Any) -> Any:
    """Return the array that owns the elements of this one."""
    array = live(array)
    return owner_of(array) if isinstance(array, ndarray) else aliasing.base_of(array)


def is_same(a: Any, b: Any) -> bool:
    """Tell whether two values are one object, or a plain array and the node in its place."""
    owners = (live(owner_of(x)) for x in (a, b) if isinstance(x, ndarray))
    is_gone = any(isinstance(owner, ArrayNode) and is_lost(owner.node) for owner in owners)
    return a is b or (not is_gone and live(a) is live(b))


def partners_of(array: Any) -> list[Any]:
    _, known = _partners.get(id(array), (None, {}))
    return [partner for reference, _ in known.values() if (partner := reference()) is not None]


def may_share(a: Any, b: Any) -> bool:
    return a is b or id(b) in map(id, partners_of(a)) or id(a) in map(id, partners_of(b))


def pair(array: Any, others: Iterable[Any], test: Test = None) -> None:
    for other in others:
        for a, b in ((array, other), (other, array)) if other is not array else ():
            if (key := id(a)) not in _partners:
                _partners[key] = weakref.ref(a, lambda _, key=key: _partners.pop(key, None)), {}  # type: ignore[misc]
            if session.interpreter is not None:
                session.interpreter.journal.note_entry(a, _partners[key][1], id(b))
            _partners[key][1][id(b)] = weakref.ref(b), test


def _differ(a: Any, b: Any) -> bool:
    return a.shape == b.shape and a.dtype == b.dtype and bool(np.any((a != b) & (a == a)))


def _before_write(array: ArrayNode, node: Node) -> None:
    interpreter = session.interpreter
    if interpreter is not None:
        interpreter.journal.note(Place(array))
    _, known = _partners.get(id(array), (None, {}))
    for key, (reference, test) in list(known.items()):
        if (partner := reference()) is None:
            continue
        if interpreter is not None:
            partner = promote(partner) if isinstance(partner, ndarray) else partner
            if not isinstance(partner, ArrayNode):
                raise GiveUp("it writes to an array that another name may refer to as well")
            interpreter.journal.store(Place(partner), lost_like(partner.node))
        elif isinstance(partner := live(partner), ArrayNode) and is_lost(partner.node):
            continue
        elif not test() if test else _differ(array, partner):
            del known[key]
            _partners.get(key, (None, {}))[1].pop(id(array), None)
        elif isinstance(partner, ArrayNode):
            partner.node = node if test else lost_like(partner.node)
        else:
            lost_contents()


aliasing.BEFORE_WRITE.append(_before_write)
