"""`forward` and `backward` on nodes. A graph that is replayed often is compiled."""

import warnings
from collections.abc import Sequence
from math import prod
from operator import itemgetter
from typing import Any
from weakref import ref

import numpy as np
from multipledispatch import Dispatcher
from numpy import asarray, generic, ndarray

from lazyad.errors import GradientMismatchError, MissingRuleError, UncompiledWarning, located
from lazyad.extending import node_behind
from lazyad.graph.arrays import AbstractNode, copied, detached, type_name
from lazyad.graph.cache import Run, cached_output, may_be_stale, refresh_all, restore
from lazyad.graph.collector import without_collection
from lazyad.graph.devices import OnDevice
from lazyad.graph.draws import draw_again
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.gradients import zeros_for
from lazyad.graph.handles import ArrayNode, as_constant, as_gradient, extends, wrap
from lazyad.graph.leaves import notice_writes
from lazyad.graph.ledger import VARIABLES, Source, ledger, tick
from lazyad.graph.nodes import Node, Open, ancestors, leaf
from lazyad.graph.operators import Method, Operator
from lazyad.graph.record import read
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.sweep import sweep
from lazyad.graph.symbols import open_node
from lazyad.graph.transfers import moved
from lazyad.ops.aliasing import node_of
from lazyad.ops.deferring import awaits_a_feed
from lazyad.ops.gradient_free import arrays_in, carries_gradient, with_arrays
from lazyad.transforms.borrowing import plain
from lazyad.transforms.limits import LARGEST_GRAPH

#: How many times a graph is recomputed eagerly before it is compiled.
HOT = 8
# A long graph has loops, and compiling those costs only a few eager passes.
_LONG, _HOT_IF_LONG = 10_000, 2
# What a plan computes besides the root: nothing, the gradient of a scalar, or that for any seed.
_VALUE, _GRADIENT, _SEEDED = range(3)


def _gradients(root: Node, order: Sequence[Node], seed: Any, **options: Any) -> dict[Node, Any]:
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
        from lazyad.compiler.plans import compile_plan

        order, scope = refresh_all(root), Scope(sealed=True)
        seeds: list[Node] = []
        grads: dict[Node, Any] = {}
        if kind != _VALUE:
            ones = np.ones(root.shape, root.dtype)
            seeds.append(
                leaf(_laid_out(ones, root) if kind == _SEEDED else ones, Source(may_share=True))
            )
            with modes(scope=scope, lazy=False, allowed=0):
                found = _gradients(root, order, wrap(seeds[0]), on_nodes=True)
                grads = {variable: node_of(grad) for variable, grad in found.items()}
        outputs = [root, *grads.values()]
        everything = ancestors([*outputs, *scope.guards])
        varying, settled = _split(everything, [*moving, *seeds], outputs)
        self.variables = list(grads)
        self.settled_values = [node.output for node in settled]
        inputs = [*moving, *(seeds if kind == _SEEDED else ()), *settled]
        self.settled_arrays = [
            x if type(x) is OnDevice else asarray(x) for x in self.settled_values
        ]
        self.plan = compile_plan(inputs, outputs, [node for node in everything if node in varying])
        self.run = Run(inputs)
        for node in order:
            if node in varying and node.inputs and node is not root:
                node.runs = (*(run for run in node.runs if run.is_current), self.run)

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
        root.output, root.computed, root.spare = output, tick(), False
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
            node.spare = False
            if node.output is None:
                restore(node)
            settled.append(node)
    return varying, settled


class Replay:
    """What is known of how a root is used. It holds no reference to the root, which holds it."""

    def __init__(self, order: Sequence[Node]) -> None:
        self.leaves = [node for node in order if not node.inputs]
        self.size = len(order)
        self.hot = HOT if self.size < _LONG else _HOT_IF_LONG
        self.moving: list[Node] = []
        self.still = self.leaves
        self.last_replay = self.eager_replays = 0
        self.plans: dict[int, _Compiled | None] = {}
        self.rules = ledger.rules
        #: Whether `backward` followed the last replay, and so is likely to follow the next.
        self.expects_backward = False
        #: Gradients that were computed along with the root's value, and when.
        self.stash: tuple[int, _Compiled, list[Any]] | None = None

    def note_eager(self, since: int) -> None:
        if any(node.computed > since for node in self.still):
            self.moving += [node for node in self.still if node.computed > since]
            self.still = [node for node in self.still if node.computed <= since]
            self.plans.clear()
            self.eager_replays = 0
        self.eager_replays += 1
        self.last_replay, self.expects_backward = tick(), False

    def _plan(self, root: Node, kind: int) -> _Compiled | None:
        if self.eager_replays < self.hot or errors_are_raised():
            return None
        for node in self.still:
            if node.computed > self.last_replay:
                return None
        if self.rules != ledger.rules:
            self.plans.clear()
            self.rules = ledger.rules
        if kind not in self.plans:
            if self.size > LARGEST_GRAPH:
                warnings.warn(
                    f"a graph of {self.size} nodes is too large to compile", UncompiledWarning, 2
                )
            self.plans[kind] = (
                None if self.size > LARGEST_GRAPH else _Compiled(root, self.moving, kind)
            )
        return self.plans[kind]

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
            return False
        self.stash = (root.computed, compiled, grads) if self.expects_backward else None
        self.last_replay, self.expects_backward = root.checked, False
        return True

    def compiled_gradients(self, root: Node, seed: Any) -> dict[Node, Any] | None:
        """Return the gradients at a fresh root, unless the caches are there for an eager sweep."""
        stash, self.stash = self.stash, None
        self.expects_backward = seed is None
        if (
            seed is None
            and stash is not None
            and stash[0] == root.computed
            and self.rules == ledger.rules
        ):
            return dict(zip(stash[1].variables, stash[2], strict=True))
        if root.checked != self.last_replay and not any(self.plans.values()):
            return None
        compiled = self._plan(root, _GRADIENT if seed is None else _SEEDED)
        if compiled is None:
            return None
        values = [node.output for node in self.moving]
        grads = compiled(root, values if seed is None else [*values, _laid_out(seed, root)])
        return None if grads is None else dict(zip(compiled.variables, grads, strict=True))


def _replay(root: Node) -> list[Node] | None:
    """Make a root fresh. If that took a pass over its graph, return the nodes."""
    if root.sources & ledger.exposed:
        notice_writes(root.sources)
    order, replay = None, root.replay
    if may_be_stale(root) and not (replay and replay.try_compiled(root)):
        order = refresh_all(root)
    # A call such as `loss > tol` may have done the recomputing, which counts too.
    since = replay.last_replay if replay else root.visited
    if since and root.computed > since and root.inputs:
        root.replay = replay or Replay(order or ancestors([root], lambda node: node.sources))
        root.replay.note_eager(since)
    root.visited = tick()
    return order


_forward = Dispatcher("forward")


@_forward.register(AbstractNode)
def _forward_node(n: Any) -> Any:
    root = node_behind(n)
    if root.sources & ledger.draws:
        draw_again([root])
    _replay(root)
    if not local.state.scope and isinstance(root.output, generic) and not may_be_stale(root):
        return root.output
    return detached(read(n, in_place=True) if isinstance(n, ArrayNode) else cached_output(root))


@_forward.register(Operator, [object])
def _forward_operator(operator: Operator, *args: Any, **kwargs: Any) -> Any:
    values = [detached(value(arg)) if operator.in_place else value(arg) for arg in args]
    return (operator.function if operator.trusted else operator.forward)(*values, **kwargs)


@_forward.register(object)
def _forward_plain(data: Any) -> Any:
    return data


def forward(n: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Recompute what is stale in a node's graph, and return the node's new output.

    `forward(operator, *args)` applies an operator to plain values.
    """
    return _forward(n, *args, **kwargs)


def value(n: Any) -> Any:
    """Return a node's cached output, without refreshing it. Plain values pass through."""
    if isinstance(n, Node):
        return detached(cached_output(n))
    return n.value if isinstance(n, ArrayNode) else n


def backward(
    n: Any,
    grad: Any = None,
    *,
    retain_grad: bool = False,
    create_graph: bool = False,
    scale: Any = None,
) -> None:
    """Add the gradient of `n` to the `.grad` of every Variable that it depends on.

    `grad` is the gradient at `n`, which an output of more than one element needs. With
    `retain_grad`, the nodes in between get theirs too. With `create_graph`, each gradient is also
    kept as a node, `.grad_var`, which can be differentiated again. `scale`, a number or a 0-d
    array, multiplies every gradient.
    """
    root = node_behind(n)
    order = _replay(root)
    if isinstance(grad, ArrayNode) and not create_graph:
        grad = plain(grad) if grad.node.device and not carries_gradient(grad) else asarray(grad)
    seed = _seed(root, grad)
    if scale is not None:
        seed = grad = _scaled(seed, scale, root)
    found = None
    if root.replay is not None and root.active and not (retain_grad or create_graph):
        found = root.replay.compiled_gradients(root, None if grad is None else seed)
    if found is None:
        options = {"keep": bool if retain_grad else None, "on_nodes": create_graph}
        found = _gradients(root, order or refresh_all(root), seed, **options)
    with ledger.lock:
        for node, total in found.items():
            if create_graph:
                earlier = node.grad_var() if node.grad_var else None
                earlier = node.grad if earlier is None else earlier
                _keep_as_node(node, total if earlier is None else total + earlier)
                continue
            if node.grad is not None:
                total += node.grad
            node.grad, node.grad_var = total, None


def _seed(root: Node, grad: Any) -> Any:
    if grad is not None:
        return as_gradient(grad, root, "the seed")
    if not root.shape:
        return root.dtype.type(1)
    if prod(root.shape) != 1:
        raise GradientMismatchError(
            located(
                f"backward needs a seed gradient for an output of shape {root.shape}",
                "Pass grad=, an array of that shape, or reduce the output to a scalar first.",
            )
        )
    return np.ones(root.shape, root.dtype)


def _scaled(seed: Any, scale: Any, root: Node) -> Any:
    scale = as_constant(plain(scale))
    if scale.shape or scale.dtype.kind == "c":
        raise ValueError(
            f"scale must be one real number, and not {type_name(scale.shape, scale.dtype)}"
        )
    return moved(seed, root.device) * moved(scale, root.device).astype(root.dtype)


def _keep_as_node(node: Node, total: Any) -> None:
    # The gradient's graph refers to `node`, so it is the user's array that holds it.
    array = wrap(node_of(total))
    node.grad, node.grad_var = detached(copied(array.node.output)), None
    if (owner := node.handle and node.handle()) is not None:
        owner.held_gradient, node.grad_var = array, ref(array)


def differentiate(ys: Any, xs: Any, seeds: Any = None) -> list[Any]:
    """Return, as a list of nodes, the gradient of the sum of `ys` at each of `xs`.

    Each may be one node or a list. `seeds` are the gradients at `ys`, and are ones by default.
    """
    ys, xs = ([n] if isinstance(n, AbstractNode) else list(n) for n in (ys, xs))
    seeds = (
        [None] * len(ys) if seeds is None else seeds if isinstance(seeds, list | tuple) else [seeds]
    )
    if awaits_a_feed((ys, xs, seeds)):
        return _deferred_gradients(ys, xs, seeds)
    targets, level, starts = [node_behind(x) for x in xs], 0, dict[Node, Any]()
    for target in targets:
        if not target.active:
            raise _needs_no_gradient()
        level |= target.active
    for root, seed in zip(map(node_behind, ys), seeds, strict=True):
        refresh_all(root)
        seed = np.ones(root.shape, root.dtype) if seed is None else _seed(root, seed)
        starts[root] = starts[root] + seed if root in starts else seed
    found = sweep(starts, level, on_nodes=True, keep=set(targets).__contains__)
    return [wrap(node_of(found[x] if x in found else zeros_for(x))) for x in targets]


def _deferred_gradients(ys: Sequence[Any], xs: Sequence[Any], seeds: Sequence[Any]) -> list[Any]:
    """Record the call whole. Each gradient has the shape of its x, whatever that turns out as."""
    if not all(x.requires_grad for x in xs):
        raise _needs_no_gradient()
    operator, arguments = Method(differentiate), (list(ys), list(xs), list(seeds))
    call = Open(with_arrays(differentiate, arguments, {}), ())
    joined = open_node(operator, call, list(map(node_of, arrays_in(arguments))), {}).node
    twins = [x.node.open.twins if x.node.open else (x.node, x.node) for x in xs]
    return [open_node(operator, Open(itemgetter(k), t), [joined], {}) for k, t in enumerate(twins)]


def _needs_no_gradient() -> MissingRuleError:
    return MissingRuleError(located("one of xs needs no gradient", "Make it a Variable."))


@extends(ArrayNode)
class _Replayable:
    forward = _forward_node
    backward = backward
