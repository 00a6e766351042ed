"""A compiled graph on the CPU."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.compiler.cpu.linker import link
from lazyad.compiler.cpu.target import cpu_target
from lazyad.compiler.lowering.calls import Input
from lazyad.compiler.passes.memory import aligned
from lazyad.compiler.pipeline import scheduled
from lazyad.graph.collector import without_collection
from lazyad.graph.nodes import Node


class Plan:
    """Computes `outputs` from new values of `inputs`, through the nodes and guards in `order`.

    `run(workspace, *arguments, *results)` fills the results, which are new arrays in C order. The
    arguments must lie in memory as `examples` do. One workspace serves one call at a time. It
    returns 0, or else 1 if a guard, an index or a factorisation failed, or 2 for other arguments.
    """

    run: Callable[..., int]
    device = None

    @without_collection
    def __init__(
        self,
        inputs: Sequence[Node],
        examples: Sequence[Any],
        outputs: Sequence[Node],
        order: Sequence[Node],
    ) -> None:
        examples, target = list(map(np.asarray, examples)), cpu_target()
        specs = [Input(k, a.shape, a.dtype, a.strides) for k, a in enumerate(examples)]
        steps = scheduled(dict(zip(inputs, specs, strict=True)), outputs, order, target)
        self.run, self.kernel_count = link(steps, examples, target.threads)
        self.summary, self.calls_python = steps.summary, bool(steps.summary.fallbacks)
        self.results = [(node.shape, node.dtype) for node in outputs]
        #: The workspaces that no call is using.
        self.idle: list[Any] = []

    def new_workspace(self) -> Any:
        return aligned(self.summary.workspace)

    def __call__(self, *arguments: Any) -> list[Any] | None:
        """Return the results, or None if the graph has to be run eagerly to see what is wrong."""
        results = [np.empty(shape, dtype) for shape, dtype in self.results]
        try:
            workspace = self.idle.pop()
        except IndexError:
            workspace = self.new_workspace()
        status = self.run(workspace, *arguments, *results)
        self.idle.append(workspace)
        return None if status else results
