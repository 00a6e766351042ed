"""`forward` and `backward` on nodes."""

from collections.abc import Sequence
from math import prod
from operator import itemgetter
from typing import Any
from weakref import ref

import numpy as np
from multipledispatch import Dispatcher
from numpy import asarray, generic

from lazyad.errors import GradientMismatchError, MissingRuleError, located
from lazyad.extending import node_behind
from lazyad.graph.arrays import AbstractNode, copied, detached, type_name
from lazyad.graph.cache import cached_output, may_be_stale, refresh_all
from lazyad.graph.devices import beside
from lazyad.graph.gradients import zeros_for
from lazyad.graph.handles import ArrayNode, as_constant, as_gradient, extends, grad_vars, wrap
from lazyad.graph.leaves import exposure, notice_writes
from lazyad.graph.ledger import ledger, random_sources, tick
from lazyad.graph.nodes import Annotation, Node, Open, ancestors
from lazyad.graph.open_shapes import open_node
from lazyad.graph.operators import Method, Operator
from lazyad.graph.random_leaves import draw_again
from lazyad.graph.record import plain, read
from lazyad.graph.state import local
from lazyad.graph.sweep import sweep
from lazyad.graph.transfers import moved
from lazyad.ops.aliasing import node_of
from lazyad.ops.deferring import awaits_a_feed
from lazyad.ops.gradient_free import arrays_in, carries_gradient, with_arrays
from lazyad.replay.hot import Replay, gradients_of

#: When `forward` or `backward` last came to a root.
_visited = Annotation[int]("visited")


def _replay(root: Node) -> list[Node] | None:
    """Make a root fresh. If that took a pass over its graph, return the nodes."""
    if root.sources & exposure.bits:
        notice_writes(root.sources)
    order, replay = None, root.replay
    if may_be_stale(root) and not (replay and replay.try_compiled(root)):
        order = refresh_all(root)
    # A call such as `loss > tol` may have done the recomputing, which counts too.
    since = replay.last_replay if replay else _visited.get(root)
    if since and root.computed > since and root.inputs:
        root.replay = replay or Replay(order or ancestors([root], lambda node: node.sources))
        root.replay.note_eager(since)
    _visited.set(root, tick())
    return order


_forward = Dispatcher("forward")


@_forward.register(AbstractNode)
def _forward_node(n: Any) -> Any:
    root = node_behind(n)
    if root.sources & random_sources.bits:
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
        found = gradients_of(root, order or refresh_all(root), seed, **options)
    with ledger.lock:
        for node, total in found.items():
            if create_graph:
                earlier = reference() if (reference := grad_vars.get(node)) else None
                earlier = node.grad if earlier is None else earlier
                _keep_as_node(node, total if earlier is None else total + earlier)
                continue
            if node.grad is not None:
                with beside(total):
                    total += node.grad
            node.grad = total
            grad_vars.set(node, None)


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
    node.grad = detached(copied(array.node.output))
    grad_vars.set(node, None)
    if (owner := node.handle and node.handle()) is not None:
        owner.held_gradient = array
        grad_vars.set(node, ref(array))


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
    twins = [x.node.open.trials if x.node.open else (x.node, x.node) for x in xs]
    return [open_node(operator, Open(itemgetter(k), t), [joined], {}) for k, t in enumerate(twins)]


def _needs_no_gradient() -> MissingRuleError:
    return MissingRuleError(located("one of xs needs no gradient", "Make it a Variable."))


@extends(ArrayNode)
class _Replayable:
    forward = _forward_node
    backward = backward
