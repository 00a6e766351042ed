"""The random nodes of a trace, which each replay draws again."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from lazyad.frontend.watch import Watch
from lazyad.graph.random_leaves import default_generator
from lazyad.graph.source_text import MISS


def _same(a: Any, b: Any) -> bool:
    return a.keys() == b.keys() and all(
        _same(x, b[key]) if isinstance(x, dict) else np.array_equal(x, b[key])
        for key, x in a.items()
    )


class Draws:
    def __init__(self, drawn: Sequence[tuple[Any, Any, Any]]) -> None:
        """Take each leaf, with the states of its generator before and after it."""
        self.leaves = [node for node, _, _ in drawn]
        self.methods = [node.draw for node in self.leaves]
        self._first: dict[Any, Any] = {}
        self._is_shared, latest = False, dict[Any, Any]()
        for node, before, after in drawn:
            bits = node.draw.generator.bit_generator
            self._first.setdefault(bits, before)
            self._is_shared |= not _same(latest.get(bits, before), before)
            latest[bits] = after
        self._is_shared |= not all(_same(bits.state, after) for bits, after in latest.items())

    def undo(self) -> None:
        _rewind(self._first)

    @contextmanager
    def undone(self) -> Iterator[None]:
        """Rewind the generators for a while, so that a watch sees only other uses of them."""
        now = {bits: bits.state for bits in self._first}
        self.undo()
        try:
            yield
        finally:
            _rewind(now)

    def obstacle(self, watch: Watch) -> str | None:
        if self._is_shared:
            return "it draws from one generator both through lazyad.random and directly"
        for draw in self.methods:
            if (
                draw.generator is not default_generator()
                and id(draw.generator) not in watch.generators
            ):
                return (
                    "it makes the generator that it draws from (make that outside, or pass a seed)"
                )
        return None

    def around(self, replay: Callable[..., Any]) -> Callable[..., Any]:
        """Give back what a failed replay has drawn, or a branch on a draw would bias it."""
        generators = list(self._first)

        def replay_or_rewind(args: Any, kwargs: Any) -> Any:
            before = {bits: bits.state for bits in generators}
            if (result := replay(args, kwargs)) is MISS:
                _rewind(before)
            return result

        return replay_or_rewind


def _rewind(states: dict[Any, Any]) -> None:
    for bits, state in states.items():
        bits.state = state
