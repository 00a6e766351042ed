"""Plain data that enters a graph, where it counts as it was at that moment.

So an array is copied. A large one that is met again with the same contents, as a matrix is at each
step of a simulation, shares the copy that the graph already holds.
"""

from functools import lru_cache
from typing import Any
from weakref import WeakValueDictionary

from numpy import generic

from lazyad.graph.arrays import PYTHON_NUMBERS, as_numeric, same_bits
from lazyad.graph.nodes import Annotation, Node, leaf

#: Copying a smaller array is quicker than looking for an earlier copy.
SHARED_BYTES = 1 << 15
CACHED_NUMBERS = frozenset({float, int})
#: The constant of a number that is not zero: 0.0 and -0.0 would share an entry.
number = lru_cache(maxsize=1024, typed=True)(leaf)
# By the place and the layout of the original.
_copies: WeakValueDictionary[Any, Node] = WeakValueDictionary()
_is_lent = Annotation[bool]("is lent")


def capture(data: Any) -> Node:
    """Make a constant of `data` as it is at this moment."""
    if type(data) in PYTHON_NUMBERS:
        return number(data) if data and type(data) is not complex else leaf(data)
    if isinstance(data, generic) and data.dtype.kind in "fiubc":
        return leaf(data)
    return leaf(as_numeric(data, copy=True))


def lent(data: Any) -> Node:
    """Make a constant of a large array without copying it. It must be `owned` if it is kept."""
    node = leaf(as_numeric(data, copy=False))
    _is_lent.set(node, True)
    return node


def owned(given: Node) -> Node:
    """Return a constant that may be kept in place of a lent one, and any other node as it is."""
    if not _is_lent.get(given):
        return given
    data = given.output
    key = data.__array_interface__["data"][0], data.shape, data.strides, data.dtype
    node = _copies.get(key)
    # Temporaries come and go at one address, and one element tells most of them apart.
    if node is None or not (
        same_bits(data.flat[-1], node.output.flat[-1]) and same_bits(data, node.output)
    ):
        node = _copies[key] = capture(data)
    return node
