"""Leaves that hold a random draw, until they are told to draw again."""

import os
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph import guards
from lazyad.graph.leaves import assign
from lazyad.graph.ledger import Source, ledger, random_sources
from lazyad.graph.nodes import Annotation, Node, ancestors, by_serial, leaf
from lazyad.graph.state import local

_random_ancestors = Annotation[list[Node]]("random ancestors")


class Draw(NamedTuple):
    generator: Any
    method: Callable[[Any], Any]

    def __call__(self) -> Any:
        return self.method(self.generator)


@cache
def default_generator() -> Any:
    # Left to seed itself inside a trace, it would count as a generator that the function makes.
    return np.random.default_rng(int.from_bytes(os.urandom(16)))


def drawn_leaf(draw: Draw, *, is_own: bool) -> Node:
    """Make a leaf that holds a draw. `is_own` tells that its generator was seeded just for it."""
    scope = local.state.scope
    if scope and not is_own:
        scope.draw_count += 1
    if scope and scope.frees_dead and (is_own or not scope.is_staging):
        return leaf(draw())  # the function itself will run again, and seed again
    before = draw.generator.bit_generator.state
    node = leaf(draw(), scope.level if scope and scope.level else Source(may_share=True))
    node.draw = draw
    if scope and scope.is_staging:
        scope.draws.append((node, before, draw.generator.bit_generator.state))
    else:
        with ledger.lock:
            random_sources.bits |= node.sources
            guards.random_leaves[node.sources] = node
    return node


def draw_again(roots: Sequence[Node]) -> None:
    """Give each random leaf that the roots depend on a new value, in the order of their making."""
    found: set[Node] = set()
    for root in roots:
        if root.sources & random_sources.bits:
            if (leaves := _random_ancestors.get(root)) is None:
                order = ancestors([root], lambda node: node.sources & random_sources.bits)
                leaves = [node for node in order if node.draw and node is not root]
                _random_ancestors.set(root, leaves)
            found.update(leaves, [root] if root.draw else ())
    for node in sorted(found, key=by_serial):
        assign(node, node.draw())
