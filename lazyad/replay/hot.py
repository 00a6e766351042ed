"""Compiling a graph that is replayed often, and using that plan."""

from collections.abc import Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy import asarray, ndarray

from lazyad.errors import MissingRuleError
from lazyad.graph.cache import Run, refresh_all, restore, runs
from lazyad.graph.collector import without_collection
from lazyad.graph.devices import OnDevice
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.gradients import zeros_for
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import VARIABLES, Source, tick
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.state import Scope, modes
from lazyad.graph.sweep import sweep
from lazyad.graph.warning_filters import warnings_are_raised
from lazyad.ops.aliasing import node_of
from lazyad.replay.driver import PlanCache, compile_graph, nodes_to_run
from lazyad.replay.limits import LARGEST_GRAPH
from lazyad.replay.warning_checks import warning_checks

#: How many times a graph is recomputed eagerly before it is compiled.
HOT = 8
# What a plan computes besides the root: nothing, the gradient of a scalar, or that for any seed.
_VALUE, _GRADIENT, _SEEDED = range(3)


def gradients_of(root: Node, order: Sequence[Node], seed: Any, **options: Any) -> dict[Node, Any]:
    found = sweep({root: seed}, VARIABLES, **options)
    if any(node.variable and node.active and node not in found for node in order):
        # Behind a step function the gradient is zero, and not missing.
        for node in ancestors([root], lambda node: node.active & VARIABLES):
            if node.variable and node.active and node not in found:
                found[node] = zeros_for(node)
    return {node: grad for node, grad in found.items() if node.variable or node.operator}


def _laid_out(seed: Any, root: Node) -> Any:
    """Return a seed in C order, on its root's device."""
    if root.device is None:
        return np.array(seed, order="C")
    given = seed.node.output if isinstance(seed, ArrayNode) else np.array(seed, order="C")
    return OnDevice(root.device, root.device.place(given, copy=True))


class _Compiled:
    """A plan for the part of a graph that depends on the leaves which have been changing."""

    @without_collection
    def __init__(self, root: Node, moving: Sequence[Node], kind: int) -> None:
        order, scope = refresh_all(root), Scope(is_staging=True)
        seeds: list[Node] = []
        grads: dict[Node, Any] = {}
        if kind != _VALUE:
            ones = np.ones(root.shape, root.dtype)
            seeds.append(
                leaf(_laid_out(ones, root) if kind == _SEEDED else ones, Source(may_share=True))
            )
            with modes(scope=scope, lazy=False, allowed=0):
                found = gradients_of(root, order, wrap(seeds[0]), on_nodes=True)
                grads = {variable: node_of(grad) for variable, grad in found.items()}
        outputs = [root, *grads.values()]
        checks = warning_checks(order, moving, [root]) if warnings_are_raised() else []
        everything = nodes_to_run([*outputs, *checks], scope)
        #: It has guards that the graph lacks, so it may decline what eager mode accepts.
        self.assumes_more = bool(checks or scope.guards)
        varying, settled = _split(everything, [*moving, *seeds], outputs)
        self.variables = list(grads)
        self.settled_values = [node.output for node in settled]
        inputs = [*moving, *(seeds if kind == _SEEDED else ()), *settled]
        self.settled_arrays = [
            x if type(x) is OnDevice else asarray(x) for x in self.settled_values
        ]
        self.plan = compile_graph(inputs, outputs, [node for node in everything if node in varying])
        self.run = Run(inputs)
        for node in order:
            if node in varying and node.inputs and node is not root:
                runs.set(node, (*(run for run in runs.get(node) or () if run.is_current), self.run))

    def __call__(self, root: Node, values: list[Any]) -> list[Any] | None:
        """Replay, update the root's cache and return the gradients."""
        results: list[Any] | None = self.plan(*values, *self.settled_arrays)
        if results is None:
            return None
        output = results[0]
        if root.device:
            output = OnDevice(root.device, output, is_scalar=root.output.is_scalar)
        elif type(root.output) is not ndarray:
            output = type(root.output)(output[()])
        # The nodes in between are computed on demand, by NumPy, which may round differently. They
        # count as newer than the root, so that an eager backward pass recomputes it to match them.
        root.output, root.computed, root.is_donatable = output, tick(), False
        self.run.values, self.run.moment = values + self.settled_values, tick()
        root.checked = tick()
        return results[1:]

    def __del__(self) -> None:
        if hasattr(self, "run"):
            self.run.is_current = False


def _split(
    order: Sequence[Node], changing: Sequence[Node], outputs: Sequence[Node]
) -> tuple[set[Node], list[Node]]:
    """Return the nodes that a plan has to compute, and the cached ones that it reads."""
    varying = set(changing)
    for node in order:
        if not varying.isdisjoint(node.inputs + node.guards):
            varying.add(node)
    needed = {*outputs, *(parent for node in varying for parent in node.inputs)}
    settled = []
    for node in reversed(order):
        if node in varying or node not in needed or not node.sources:
            continue
        # A view is better read through its base, which is then seen to be one array.
        if node.inputs and (
            node.operator.family == "view"
            or type(node.shape) is list
            or (node.operator.family == "getitem" and len(node.inputs) == 1)
        ):
            varying.add(node)
            needed.update(node.inputs)
        else:
            node.is_donatable = False
            if node.output is None:
                restore(node)
            settled.append(node)
    return varying, settled


class Replay(PlanCache[_Compiled]):
    """What is known of how a root is used. It holds no reference to the root, which holds it."""

    def __init__(self, order: Sequence[Node]) -> None:
        super().__init__("a graph is replayed")
        self.leaves = [node for node in order if not node.inputs]
        self.size = len(order)
        self.hot = HOT
        self.moving: list[Node] = []
        self.still = self.leaves
        self.last_replay = self.eager_replays = 0
        #: Whether `backward` followed the last replay, and so is likely to follow the next.
        self.expects_backward = False
        #: Gradients that were computed along with the root's value, and when.
        self.stash: tuple[int, _Compiled, list[Any]] | None = None

    def clear(self) -> None:
        super().clear()
        self.stash = None

    def note_eager(self, since: int) -> None:
        if any(node.computed > since for node in self.still):
            self.moving += [node for node in self.still if node.computed > since]
            self.still = [node for node in self.still if node.computed <= since]
            self.clear()
            self.eager_replays = 0
        self.eager_replays += 1
        self.last_replay, self.expects_backward = tick(), False

    def _plan(self, root: Node, kind: int) -> _Compiled | None:
        if self.eager_replays < self.hot or self.obstacle or errors_are_raised():
            return None
        for node in self.still:
            if node.computed > self.last_replay:
                return None
        key = kind, warnings_are_raised()
        if found := self.find(key):
            return found[0]
        if self.size > LARGEST_GRAPH:
            self.give_up(f"its {self.size} nodes are too many to compile")
            return None
        self.prefer(key, compiled := _Compiled(root, self.moving, kind))
        return compiled

    def _note_declined(self, compiled: _Compiled) -> None:
        """Call this once eager mode has computed what a plan declined."""
        if not compiled.assumes_more:
            return self.note_false_alarm()
        # A gradient rule has taken another branch, which the next plan will follow.
        self.hot, self.eager_replays = 2 * self.hot, 0
        return self.clear()

    def try_compiled(self, root: Node) -> bool:
        """Bring a stale root up to date with a plan, if there is one and it applies."""
        try:
            compiled = self._plan(root, _GRADIENT if self.expects_backward else _VALUE)
        except Exception:
            if not self.expects_backward:
                raise
            self.expects_backward = False  # the gradient's error is for `backward` to raise
            return False
        if compiled is None:
            return False
        # A user's function is called only when its own inputs have changed.
        if compiled.plan.calls_python and any(n.computed < self.last_replay for n in self.moving):
            return False
        grads = compiled(root, [node.output for node in self.moving])
        if grads is None:
            refresh_all(root)
            if not self.expects_backward:  # else it is for `backward` to tell
                self._note_declined(compiled)
            return True
        self.replays += 1
        self.stash = (root.computed, compiled, grads) if self.expects_backward else None
        self.last_replay, self.expects_backward = root.checked, False
        return True

    def compiled_gradients(self, root: Node, seed: Any) -> dict[Node, Any] | None:
        """Return the gradients at a fresh root, unless the caches are there for an eager sweep."""
        stash, self.stash = self.stash, None
        self.expects_backward = seed is None
        if seed is None and stash and stash[0] == root.computed and not self.is_outdated():
            return dict(zip(stash[1].variables, stash[2], strict=True))
        if root.checked != self.last_replay and not self.plans:
            return None
        compiled = self._plan(root, _GRADIENT if seed is None else _SEEDED)
        if compiled is None:
            return None
        values = [node.output for node in self.moving]
        grads = compiled(root, values if seed is None else [*values, _laid_out(seed, root)])
        if grads is None:
            seed = np.ones(root.shape, root.dtype)[()] if seed is None else seed
            found = gradients_of(root, refresh_all(root), seed)
            self._note_declined(compiled)
            return found
        self.replays += 1
        return dict(zip(compiled.variables, grads, strict=True))


def plan_of(root: Node) -> tuple[bool, Any]:
    """Tell whether a graph is hot, and return its plan or the one that it would get."""
    if found := list(root.replay or ()):
        return True, found[-1].plan
    leaves = [node for node in ancestors([root]) if node.sources and not node.inputs]
    with suppress(MissingRuleError):
        if root.active and root.shape == ():
            return False, _Compiled(root, leaves, _GRADIENT).plan
    return False, _Compiled(root, leaves, _VALUE).plan
