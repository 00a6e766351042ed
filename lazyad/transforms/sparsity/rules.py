"""Which elements of a call's result may depend on which elements of its inputs.

A rule holds for every value that its inputs may ever have. It looks only at constants, and at
indices that it asks for, which are then guarded. A call with no rule mixes everything.
"""

from collections.abc import Callable, Sequence
from itertools import repeat
from math import prod
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from lazyad.graph.cache import Recipe, cached_output
from lazyad.graph.handles import wrap
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted
from lazyad.graph.record import read
from lazyad.graph.sweep import IDENTITY
from lazyad.ops.indexing import ADD_AT, ARRAY, filled, spelled_out
from lazyad.ops.kinks import KINK
from lazyad.ops.markers import DIFFERENTIATED_AS
from lazyad.ops.reductions import axes_of
from lazyad.ops.softmax import NORMALISED
from lazyad.ops.squares import LENGTH
from lazyad.transforms.sparsity.sets import NOTHING, ColumnSets

Call = Node | Recipe
# An index that moves with the inputs may point anywhere along axes of up to this many elements.
# Along longer ones that would fill the pattern, so there it is guarded.
_SHORT_AXIS = 64
# A product with a constant follows its zeros if no more than this part of it is anything else.
_SPARSE_ENOUGH = 0.5


class Item:
    """What is known of an array."""

    __slots__ = ("is_constant", "is_owned", "is_varying", "nodes", "sets", "shape", "value")

    def __init__(self, shape: Any, sets: Any = None) -> None:
        #: The set of columns for each element, or None. For several outputs, a tuple of items.
        self.shape, self.sets = shape, sets
        #: Its value if that is known, and the nodes that have to be guarded if it is used.
        self.value: Any = None
        self.nodes: frozenset[Node] = frozenset()
        self.is_constant = False
        #: The value depends on the Jacobian's inputs.
        self.is_varying = False
        #: No other item shares `sets`, so a write may change them.
        self.is_owned = False

    @classmethod
    def constant(cls, value: Any) -> "Item":
        item = cls(np.shape(value))
        item.value, item.is_constant = value, True
        return item

    @classmethod
    def of(cls, node: Node, *, is_varying: bool) -> "Item":
        """For a node through which no derivative flows. Its value is read only on demand."""
        item = cls(node.shape)
        if node.device is None and type(node.shape) is tuple:
            if not (node.sources & ledger.live or is_varying or node.output is None):
                return cls.constant(cached_output(node))
            item.nodes, item.is_varying = frozenset([node]), is_varying
        return item

    def filled(self) -> Any:
        return np.broadcast_to(NOTHING, self.shape) if self.sets is None else self.sets


class Rules(ColumnSets):
    """Applies the rules, and guards the values that they have used."""

    def __init__(self, columns: int, room: int, effort: float, *, is_tight: bool) -> None:
        super().__init__(columns, room, effort)
        #: It may guard indices, and leave out the zeros of constant factors. The first can cost a
        #: new trace, and with the second an infinite slope spreads NaN to the rest of its colour.
        self.is_tight = is_tight
        #: A user's rule was met, which forward mode may be unable to transpose.
        self.has_user_rules = False
        #: How often a value that is no constant has decided anything.
        self.decisions = 0
        self._guarded: dict[Node, Any] = {}

    def value(self, item: Item) -> Any:
        """Return a value that will hold on every replay, or None."""
        if item.is_constant:
            return item.value
        if not self.is_tight and any(node.sources & ledger.live for node in item.nodes):
            return None
        for node in item.nodes.difference(self._guarded):
            self._guarded[node] = read(wrap(node), outside_too=True)
        if item.value is None and item.nodes:
            (node,) = item.nodes
            item.value = self._guarded[node]
        self.decisions += item.value is not None
        return item.value

    def apply(self, call: Call, items: Sequence[Item]) -> Any:
        """Return the sets of a call's result, or a list of them for several results."""
        operator = call.operator
        if operator.own_rules:
            rule = _BY_NAME.get(operator.name) or _BY_FAMILY.get(operator.family, _mixed)
        else:
            rule = _elementwise if isinstance(operator, Broadcasted) else _mixed
            self.has_user_rules = True
        found = rule(self, call, items)
        if type(call.shape) is not list:
            return _spread(found, call.shape)
        return list(map(_spread, found if type(found) is list else repeat(found), call.shape))


Rule = Callable[[Rules, Call, Sequence[Item]], Any]


def _spread(sets: Any, shape: Any) -> Any:
    if sets is None:
        return None
    sets = np.asarray(sets)
    return sets if sets.shape == shape else np.broadcast_to(sets, shape)


def _mixed(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    parts = (part for x in items for part in (x.sets if type(x.sets) is tuple else [x]))
    return rules.of_all(part.sets for part in parts)


def _elementwise(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    operator, parts = call.operator, [item.sets for item in items]
    if operator.own_rules and operator.rules:
        parts = [sets if rule else None for sets, rule in zip(parts, operator.rules)]
        if operator.function is np.where and items[0].is_constant:
            return np.where(items[0].value, items[1].filled(), items[2].filled())
        if operator.function is np.multiply and rules.is_tight:
            for factor, sets in zip(items, parts[::-1]):
                if factor.is_constant and sets is not None and not np.all(factor.value):
                    return np.where(factor.value, sets, NOTHING)
    return rules.union(parts)


def _marker(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    if call.operator is LENGTH:
        return items[1].sets
    if call.operator is KINK:
        return items[0].sets
    is_plain = call.operator in (IDENTITY, DIFFERENTIATED_AS, NORMALISED)
    return (_elementwise if is_plain else _mixed)(rules, call, items)


def _moved(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    return call.operator.forward(*(item.filled() for item in items), **call.params)


def _index(rules: Rules, call: Call, base: Item, arrays: Sequence[Item]) -> tuple[Any, list[int]]:
    """Return a call's index with 0 for each array that is unknown, and the axes of those."""
    index, values, axes = call.params["index"], [], list[int]()
    if not arrays:
        return index, axes
    parts = [x for x in spelled_out(index, len(base.shape)) if x is not None and x is not ...]
    for axis, array in zip((k for k, x in enumerate(parts) if x is ARRAY), arrays, strict=True):
        is_left_open = array.is_varying and base.shape[axis] <= _SHORT_AXIS
        value = None if is_left_open else rules.value(array)
        if value is None:
            value = np.broadcast_to(0, array.shape)
            axes.append(axis)
        values.append(value)
    return filled(index, values), axes


def _read(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    base = items[0]
    index, axes = _index(rules, call, base, items[1:])
    if axes:
        return np.broadcast_to(rules.along(base.sets, axes), base.shape)[index]
    return np.array(base.sets[index]) if base.is_owned else base.sets[index]


def _write(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    base, written = items[0], items[1].filled()
    index, axes = _index(rules, call, base, items[2:])
    found = base.sets if base.is_owned else np.array(base.filled())
    if not (axes or call.operator is ADD_AT):
        found[index] = written
        return found
    shape = np.shape(found[index])
    written = written.reshape(written.shape[max(written.ndim - len(shape), 0) :])
    if not (axes or any(item.shape for item in items[2:])):
        found[index] = rules.union([np.asarray(found[index]), written])
        return found
    owners = np.ravel(np.arange(found.size).reshape(found.shape)[index])
    added = rules.collected(owners, np.broadcast_to(written, shape).ravel(), found.size)
    first = tuple(slice(1 if k in axes else None) for k in range(found.ndim))
    return np.array(rules.union([found, added.reshape(found.shape)[first]]))


def _reduction(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    sets = items[0].sets
    axes = axes_of(sets.ndim, call.params.get("axis")) if sets.ndim else ()
    return rules.along(sets, axes).reshape(call.shape)


def _along_axis(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    return rules.along(items[0].sets, [call.params.get("axis", -1)])


def _on_matrices(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    """Each matrix of a stack is mixed, and kept apart from the others."""
    if any(len(item.shape) < 2 for item in items):
        return _mixed(rules, call, items)
    found = rules.union(rules.along(item.filled(), [-2, -1]) for item in items)[..., 0, 0]
    shapes = call.shape if type(call.shape) is list else [call.shape]
    parts = [found[(..., *(None,) * (len(shape) - found.ndim))] for shape in shapes]
    return parts if type(call.shape) is list else parts[0]


def _times(rules: Rules, matrix: Any, sets: Any) -> Any:
    """Return the sets of `a @ b` that come from b. `matrix` is a, if that is a constant."""
    if rules.is_tight and matrix is not None and matrix.ndim == 2:
        entries = np.count_nonzero(matrix)
        is_cheap = entries * sets.size <= 16 * (matrix.size + sets.size) * matrix.shape[1]
        if entries <= _SPARSE_ENOUGH * matrix.size and is_cheap:
            rows, columns = np.nonzero(matrix)
            found = rules.through(rows, columns, np.moveaxis(sets, -2, 0), len(matrix))
            return np.moveaxis(found, 0, -2)
    return rules.along(sets, [-2])


def _matmul(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    a, b = items
    left = (None, ...) if len(a.shape) == 1 else ...
    right = (..., None) if len(b.shape) == 1 else ...
    parts = []
    if b.sets is not None:
        parts.append(_times(rules, a.value[left] if a.is_constant else None, b.sets[right]))
    if a.sets is not None:
        parts.append(
            _times(rules, b.value[right].mT if b.is_constant else None, a.sets[left].mT).mT
        )
    found = rules.union(parts)
    found = found[..., 0, :] if len(a.shape) == 1 else found
    return found[..., 0] if len(b.shape) == 1 else found


def _windows(rules: Rules, sets: Any, weights: Item, *, skips_zeros: bool = True) -> Any:
    """Return the sets of a correlation where the weights fit wholly."""
    windows = sliding_window_view(sets, weights.shape)
    if rules.is_tight and weights.is_constant and skips_zeros:
        return rules.along(windows[..., weights.value != 0], [-1])[..., 0]
    found = rules.along(windows, range(-sets.ndim, 0)).reshape(windows.shape[: sets.ndim])
    return rules.union([found, rules.of_all([weights.sets])])


def _correlation(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    if not rules.has_room(prod(call.shape) * prod(items[1].shape)):
        return _mixed(rules, call, items)
    return _windows(rules, items[0].filled(), items[1])


def _convolution(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    long, short = sorted(items, key=lambda item: item.shape, reverse=True)
    (length,), (taps,), (count,) = long.shape, short.shape, call.shape
    if not rules.has_room((length + taps) * taps):
        return _mixed(rules, call, items)
    whole = _windows(rules, np.pad(long.filled(), taps - 1), short, skips_zeros=False)
    return whole[(len(whole) - count) // 2 :][:count]


def _sparse_product(rules: Rules, call: Call, items: Sequence[Item]) -> Any:
    values, x = items
    rows, columns, places = call.params["pattern"].coordinates
    rows, columns = (columns, rows) if call.params["transposed"] else (rows, columns)
    parts = [None if x.sets is None else rules.through(rows, columns, x.sets, call.shape[0])]
    if values.sets is not None:
        places = np.arange(len(rows)) if places is None else places
        of_rows = rules.through(rows, places, values.sets.ravel(), call.shape[0])
        parts.append(of_rows.reshape(-1, *(1,) * (len(call.shape) - 1)))
    return rules.union(parts)


_BY_FAMILY: dict[str | None, Rule] = {
    **dict.fromkeys(["elementwise", "python", "scalar", "barrier", "check"], _elementwise),
    **dict.fromkeys(["view", "join"], _moved),
    **dict.fromkeys(["scan", "fourier"], _along_axis),
    **dict.fromkeys(["solve", "triangular_solve", "inv", "cholesky"], _on_matrices),
    **dict.fromkeys(["det", "slogdet", "cofactors", "trace", "eigh", "svd"], _on_matrices),
    "identity": _marker,
    "getitem": _read,
    "write": _write,
    "reduction": _reduction,
    "matmul": _matmul,
    "convolve": _convolution,
}
#: The primitives of lazyad.scipy, which is loaded only when a program uses SciPy.
_BY_NAME: dict[str, Rule] = {
    "sparse_matmul": _sparse_product,
    "valid_correlation": _correlation,
    **dict.fromkeys(["airy", "ellipj", "fresnel", "sici"], _elementwise),
}
