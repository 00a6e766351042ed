"""Running regions as compiled code, for the layers that lie below the compiler.

`replay.regions` supplies the implementation when lazyad is imported.
"""

from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from lazyad.graph.operators import Operator
from lazyad.graph.subgraphs import Subgraph


class _Native:
    if TYPE_CHECKING:

        def run(self, subgraph: Subgraph, *arrays: Any) -> list[Any]:
            """Give what `subgraph.run` gives, by a plan. That pays if it is run many times."""

        def run_if_long(self, subgraph: Subgraph, *arrays: Any) -> list[Any]:
            """The same, but through NumPy if that is over before a plan could be compiled."""

        def prepared(self, subgraph: Subgraph, *examples: Any) -> Callable[..., list[Any]]:
            """Return `run` for this subgraph, with a shortcut for arrays laid out as these."""

        def attempt(
            self, operator: Operator, arrays: Sequence[Any], settings: Any
        ) -> tuple[Any, ...] | None:
            """Give a region's results, or None where it fails, without seeking NumPy's error."""


native = _Native()
