"""The region that `checkpoint` makes: a call of a subgraph, whose gradient runs it again.

The calls are first recorded as usual, so that Python can read them. `enclose` then moves them into
one node that keeps only their inputs and results, and so frees the intermediates.
"""

from collections.abc import Sequence
from typing import Any

from lazyad.graph.cache import refresh
from lazyad.graph.gradients import passed_on
from lazyad.graph.handles import ArrayNode, attach, wrap
from lazyad.graph.ledger import ledger, tick
from lazyad.graph.nodes import Node, ancestors, number_type
from lazyad.graph.record import PICK, apply, unpack
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.subgraphs import AS_NUMBER, Subgraph, as_scalar, extracted, strongly_typed
from lazyad.graph.sweep import pulled_back
from lazyad.ops.aliasing import View
from lazyad.ops.batching import Operand, inline_batched
from lazyad.ops.declare import like_first, primitive
from lazyad.ops.tangents import inline_with_tangents


def barrier(x: Any) -> Any:
    """The identity, but the compiler does not see that what follows it was computed before."""
    return x


BARRIER = primitive(barrier, "barrier", like_first, passed_on)


def checkpoint(*arrays: Any, body: Subgraph) -> tuple[Any, ...]:
    return tuple(body.run(*arrays))


def _infer(*inputs: Node, body: Subgraph) -> tuple[Any, Any]:
    return [form.shape for form in body.results], [form.dtype for form in body.results]


def _rule(wanted: Sequence[bool], grads: Any, outputs: Any, *arrays: Any, body: Subgraph) -> Any:
    scope = local.state.scope
    if scope and scope.is_staging:
        arrays = tuple(apply(BARRIER, (x,)) if _is_varying_array(x) else x for x in arrays)
    with modes(scope=scope or Scope(frees_dead=True)):
        return pulled_back(body.inline, wanted, grads, arrays)


def _is_varying_array(x: Any) -> bool:
    return isinstance(x, ArrayNode) and bool(x.node.sources and x.shape)


def _tangent_rule(tangents: Sequence[Any], outputs: Any, *arrays: Any, body: Subgraph) -> Any:
    started = tick()
    found = inline_with_tangents(body, arrays, tangents)[1]
    return _enclosed(found, started)


def _batch_rule(is_batched: Sequence[bool], size: int, *arrays: Any, body: Subgraph) -> Any:
    started = tick()
    results = inline_batched(body, list(map(Operand, arrays, is_batched)), size)
    return _enclosed([result.full(size) for result in results], started)


def _enclosed(results: Sequence[Any], since: int) -> tuple[Any, ...]:
    arrays = tuple(wrap(x.node) if isinstance(x, ArrayNode) else x for x in results)
    enclose(arrays, since)
    return arrays


CHECKPOINT = primitive(
    checkpoint,
    "call",
    _infer,
    region_rule=_rule,
    tangent_rule=_tangent_rule,
    batch_rule=_batch_rule,
    reads="a+",
)


def _owner(array: Any) -> Any:
    while isinstance(array, View):
        array = array.base
    return array


def enclose(results: Sequence[Any], since: int) -> None:
    """Point these arrays at one region, made of the calls behind them since that moment."""

    def is_inside(node: Node) -> bool:
        call = node.inputs[0] if node.operator is PICK else node  # Python may have read its length
        is_own = node.serial > since and node.inputs and not call.is_guard
        return bool(is_own and node.sources & ledger.live)

    arrays = [x for x in results if isinstance(x, ArrayNode)]
    owners = [x for x in {id(x): x for x in map(_owner, arrays)}.values() if is_inside(x.node)]
    ends = list(dict.fromkeys(x.node for x in owners))
    order = ancestors(ends, is_inside, with_guards=False)
    if not ends or any(x.shape is None for node in order for x in (node, *node.inputs)):
        return
    body, given = extracted(order, ends)
    operands = [strongly_typed(wrap(node)) for node in given]
    with modes(lazy=True):  # the results are known
        region = apply(CHECKPOINT, operands, {"body": body})
        found = [
            (part, apply(AS_NUMBER, (part,)) if number_type(end) else part)
            for end, part in zip(ends, unpack(region), strict=True)
        ]
    is_computed = all(node.computed for node in ends)
    if is_computed:
        for node in *ends, *(x.node for x in operands), *region.node.guards:
            refresh(node)
        outputs = [as_scalar(end.output) if number_type(end) else end.output for end in ends]
        _fill(region.node, tuple(outputs))
    replacements = {}
    for k, (end, (part, result)) in enumerate(zip(ends, found)):
        for node in part.node, result.node:
            node.active, node.device = node.active & end.active, end.device
        if is_computed:
            _fill(part.node, outputs[k])
            _fill(result.node, end.output)
        end.is_donatable, replacements[end] = False, result.node
    for owner in owners:
        layout = owner.layout
        attach(owner, replacements[owner.node])
        owner.layout = layout
    for array in arrays:
        _ = array.node  # a view reads from its new base, and so lets go of the old one
    # A guard, or an array that the function has stored, may still hold some of the old nodes.
    for node in set(order).difference(ends):
        node.output = None if node.shape else node.output


def _fill(node: Node, output: Any) -> None:
    node.output = output
    node.computed = node.checked = tick()
