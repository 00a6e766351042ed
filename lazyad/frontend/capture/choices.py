"""Choosing between two traced numbers with no branch, as `min` and `max` do."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.frontend import python_stand_ins  # noqa: F401 - these build on its stand-ins
from lazyad.frontend.calls import routed, stands_in_for
from lazyad.frontend.capture.values import Leaf, as_value, converted, joined, leaf_of
from lazyad.frontend.operations import iterable
from lazyad.frontend.rewriting import HELPERS
from lazyad.frontend.session import session
from lazyad.frontend.widening import either, note_types, types_of
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import ledger
from lazyad.graph.state import local
from lazyad.ops.joining import as_array, is_rows


def is_undecided(value: Any) -> bool:
    """Tell whether a decision on this value is better recorded than taken."""
    if not (isinstance(value, ArrayNode) and value.node.sources & ledger.live):
        return False
    scope = local.state.scope
    is_recorded = session.interpreter is not None or (scope is not None and scope.is_staging)
    return is_recorded or not value.node.computed


def _chosen(beats: str, on_integers: Any, best: Any, other: Any) -> Any:
    wins, a, b = HELPERS[beats](other, best), leaf_of(other), leaf_of(best)
    is_numbers = is_undecided(wins) and a and b and not (a.is_array or b.is_array)
    is_exact = session.interpreter is None and not local.state.lazy
    template = joined(a, b, is_exact=is_exact) if is_numbers else None  # type: ignore[arg-type]
    if not isinstance(template, Leaf):
        return other if wins else best
    options = [wrap(converted(template, x)) for x in (a, b)]
    is_integer = template.form.dtype.kind == "i"  # the range of a maximum can be told
    chosen = as_value(template, on_integers(*options) if is_integer else np.where(wins, *options))
    is_readable = session.interpreter is None
    note_types(
        chosen, either(wins, *map(types_of, (best, other))) if is_readable else template.types
    )
    return chosen


def _extreme(original: Callable[..., Any], beats: str, on_integers: Any) -> None:
    by_comparing = routed(original)

    @stands_in_for(original)
    def extreme(*args: Any, **options: Any) -> Any:
        values = list(iterable(args[0])) if len(args) == 1 else args
        if "key" in options or not any(map(is_undecided, values)):
            return by_comparing(values, **options)
        return functools.reduce(functools.partial(_chosen, beats, on_integers), values)


_extreme(min, "Lt", np.minimum)
_extreme(max, "Gt", np.maximum)
_one_by_one = routed(sum)


@stands_in_for(sum)
def _sum(values: Any, /, start: Any = 0) -> Any:
    """Add up what a captured loop has listed, or a long array, with one node."""
    is_long = isinstance(values, ArrayNode) and values.ndim and len(values) > 64
    if not (is_rows(values) or (is_long and values.dtype.kind in "fc")):
        return _one_by_one(values, start)
    first = leaf_of(values[0])
    total = np.sum(as_array(values), 0)
    total = as_value(first, total) if first and first.is_weak else total
    return total if type(start) is int and not start else HELPERS["Add"](start, total)
