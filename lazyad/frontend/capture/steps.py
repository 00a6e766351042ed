"""What a `for` loop runs over, in a form that gives the item of any step."""

import itertools
from collections.abc import Callable, Iterator
from functools import reduce
from math import inf, prod
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.frontend.calls import routed
from lazyad.frontend.capture import lists
from lazyad.frontend.capture.integers import bounds, clipped, simplified
from lazyad.frontend.capture.journal import GiveUp
from lazyad.frontend.capture.selections import Selection
from lazyad.frontend.operations import item
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode


class Steps:
    """`at(k)` is the item of step `k`. Both `k` and the length may be traced."""

    def __init__(self, length: Any, at: Callable[[Any], Any], plain: Any = None) -> None:
        self.length, self.at = length, at
        #: Python's own iterable of the same items, if there is one.
        self.plain = plain

    def __iter__(self) -> Iterator[Any]:
        return iter(self.plain) if self.plain is not None else map(self.at, range(self.length))

    def __len__(self) -> int:
        return int(self.length)


def _counting(start: Any, step: int) -> Callable[[Any], Any]:
    is_plain_start = type(start) is int and start == 0
    if step == 1:
        return lambda k: k if is_plain_start else k + start
    return lambda k: k * step + start


def traced_range(*limits: Any) -> Any:
    limits = tuple(map(simplified, limits))
    if not any(isinstance(limit, ArrayNode) for limit in limits):
        return range(*limits)
    start, stop, step = (0, *limits, 1)[len(limits) > 1 :][:3]
    if isinstance(step, ArrayNode) or not step:
        raise GiveUp("the step of a range varies")
    span = simplified((stop - start) if step > 0 else (start - stop))
    length = span if abs(step) == 1 else (span + abs(step) - 1) // abs(step)
    return Steps(clipped(length, 0, inf), _counting(start, step))


def _of_list(items: Any) -> Steps:
    held = tuple(items)

    def at(k: Any) -> Any:
        if len(items) != len(held):
            raise GiveUp("it changes the length of the list that it runs over")
        return session.interpreter.item(items, k) if session.interpreter else items[k]

    tail = lists.tail_of(held)
    return Steps(len(held), at, items) if tail is None else Steps(tail.count + len(held) - 1, at)


def steps_of(values: Any) -> Steps | None:
    kind = type(values)
    if kind is Steps:
        return values  # type: ignore[no-any-return]
    if kind is range:
        return Steps(len(values), _counting(values.start, values.step), values)
    if kind in (list, tuple):
        return _of_list(values)
    if kind is Selection:
        return Steps(values.length, values.__getitem__)
    is_array = isinstance(values, ArrayNode) or kind in (ndarray, np.memmap)
    if is_array and values.ndim and values.dtype.kind in "fiubc":
        return Steps(len(values), lambda k: item(values, k))
    return None


def _shortest(parts: list[Steps], is_strict: bool) -> Any:
    lengths = [part.length for part in parts]
    if all(type(length) is int for length in lengths):
        return None if is_strict and len(set(lengths)) > 1 else min(lengths)
    return None if is_strict else simplified(reduce(np.minimum, lengths))


def _zipped(*parts: Steps, strict: bool = False) -> Steps | None:
    length = _shortest(list(parts), strict)
    return None if length is None else Steps(length, lambda k: tuple(part.at(k) for part in parts))


def _enumerated(part: Steps, start: Any = 0) -> Steps:
    return Steps(part.length, lambda k: (k + start if start else k, part.at(k)))


def _reversed(part: Steps) -> Steps:
    return Steps(part.length, lambda k: part.at(part.length - 1 - k))


def _pairs(part: Steps) -> Steps:
    return Steps(clipped(part.length - 1, 0, inf), lambda k: (part.at(k), part.at(k + 1)))


def _product(*parts: Steps, repeat: int = 1) -> Steps | None:
    parts *= repeat
    sizes = [part.length for part in parts]
    if not all(type(size) is int for size in sizes):
        return None
    strides = [prod(sizes[position + 1 :]) for position in range(len(sizes))]
    return Steps(
        prod(sizes), lambda k: tuple(p.at(k // s % p.length) for p, s in zip(parts, strides))
    )


#: By the id of a function: what it makes of steps, and how many of its arguments are iterables.
_COMBINERS: dict[int, tuple[Callable[..., Steps | None], int | None]] = {
    id(zip): (_zipped, None),
    id(enumerate): (_enumerated, 1),
    id(reversed): (_reversed, 1),
    id(itertools.pairwise): (_pairs, 1),
    id(itertools.product): (_product, None),
}


def _indices(*shape: Any) -> Any:
    axes: list[Any] = [steps_of(range(n)) for n in (shape[0] if type(shape[0]) is tuple else shape)]
    return _product(*axes)


def giving_steps(callee: Any) -> Callable[..., Any] | None:
    """Return a version of zip, enumerate and their kin that gives steps where it can."""
    if callee is np.ndindex:
        return _indices
    if id(callee) not in _COMBINERS:
        return None
    combine, count = _COMBINERS[id(callee)]

    def call(*args: Any, **kwargs: Any) -> Any:
        parts = [steps_of(arg) for arg in args[:count]]
        steps = (
            combine(*parts, *args[len(parts) :], **kwargs) if parts and None not in parts else None
        )
        if steps is None:
            plain = (list(x) if callee is reversed and type(x) is Steps else x for x in args)
            return routed(callee)(*plain, **kwargs)
        return steps

    return call


def most_steps(steps: Steps) -> float:
    return bounds(steps.length)[1]
