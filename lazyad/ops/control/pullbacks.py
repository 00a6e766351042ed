"""The gradient of a subgraph, as one primitive that is only expanded to be run.

PULLBACK takes a subgraph's arguments, and then a cotangent for each result that is `seeded`. It
gives the gradients of the arguments that are `wanted`. Since it stays whole while other transforms
act on it, none of them meets a tape, and the memory budget holds for the final program.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.cache import Recipe
from lazyad.graph.collector import without_collection
from lazyad.graph.handles import ArrayNode
from lazyad.graph.native import native
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator, user_rules
from lazyad.graph.record import PICK, call, unpack
from lazyad.graph.subgraphs import Call, Form, Subgraph, strongly_typed
from lazyad.ops.control.adjoints import Adjoints
from lazyad.ops.control.blocks import Block, Var, free_in, integer
from lazyad.ops.control.budget import memory_budget
from lazyad.ops.control.dependence import mark_active
from lazyad.ops.control.outer_products import buffer_outer_products
from lazyad.ops.control.primitives import BRANCH, FLAG, LOOP, STEP
from lazyad.ops.control.reverse import Reversal
from lazyad.ops.control.simplifying import simplify
from lazyad.ops.declare import primitive

Flags = tuple[bool, ...]
#: How many derivatives of subgraphs are remembered.
CACHED = 128


class Passes(NamedTuple):
    #: From the arguments to the results, and then whatever else `backward` needs.
    forward: Subgraph
    #: From the arguments, the cotangents and all that `forward` gives, to the gradients.
    backward: Subgraph


def _reversed(graph: Subgraph, wanted: Flags, seeded: Flags, budget: int) -> tuple[Block, Block]:
    forward = Block.opened(graph)
    simplify(forward, hoists=True)
    inputs, outputs = [*compress(forward.parameters, wanted)], [*compress(forward.results, seeded)]
    mark_active(forward.ops, inputs, outputs)
    head, backward = Block(), Block(Var(var.form) for var in outputs)
    anchor = head.unfilled(inputs[0], (), FLAG)  # an argument would be kept alive by its use
    adjoints = Adjoints(backward)
    for var, seed in zip(outputs, backward.parameters):
        adjoints.add(var, seed)
    Reversal(anchor).pull(forward, adjoints, budget)
    backward.results = list(map(adjoints.take_dense, inputs))
    buffer_outer_products(backward)
    forward.ops[:0] = head.ops
    return forward, backward


def _joined(forward: Block, backward: Block) -> Block:
    whole = Block([*forward.parameters, *backward.parameters])
    whole.ops, whole.results = forward.ops + backward.ops, backward.results
    return whole


@lru_cache(maxsize=CACHED)
@without_collection
def _passes(graph: Subgraph, wanted: Flags, seeded: Flags, budget: int, rules: int) -> Passes:
    forward, backward = _reversed(graph, wanted, seeded, budget)
    given, seeds, count = forward.parameters, backward.parameters, len(forward.results)
    early, whole = {*forward.ops}, _joined(forward, backward)
    whole.results = forward.results + backward.results
    simplify(whole, keeps_markers=False)
    forward.ops = [op for op in whole.ops if op in early]
    backward.ops = [op for op in whole.ops if op not in early]
    results, backward.results = whole.results[:count], whole.results[count:]
    known = {*given, *results}
    forward.results = results + [var for var in free_in([backward]) if var not in known]
    # A value that is both an argument and a result, or is a constant, takes one place only.
    places = [*given, *seeds, *forward.results]
    backward.parameters = [
        var if var.constant is None and places.index(var) == k else Var(var.form)
        for k, var in enumerate(places)
    ]
    return Passes(forward.closed(), backward.closed())


def passes(graph: Subgraph, wanted: Flags, seeded: Flags, budget: int) -> Passes:
    """Expand a PULLBACK with these settings."""
    return _passes(graph, wanted, seeded, budget, user_rules.version)


@lru_cache(maxsize=CACHED)
def _gradients_alone(both: Passes) -> Subgraph:
    """Join the passes, for when the results are known and so are the errors."""
    count = len(both.forward.parameters)
    block = Block(map(Var, both.backward.parameters[: -len(both.forward.results)]))
    saved = block.splice(both.forward, block.parameters[:count], has_effects=False)
    block.results = block.splice(both.backward, block.parameters + saved, has_effects=False)
    simplify(block)
    return block.closed()


def pullback(*arrays: Any, graph: Subgraph, **settings: Any) -> tuple[Any, ...]:
    whole = _gradients_alone(passes(graph, **settings))
    with np.errstate(all="ignore"):  # a rule may meet 0/0 where its gradient is 0
        return tuple(native.run_if_long(whole, *arrays))


def _infer(*inputs: Node, graph: Subgraph, wanted: Flags, **settings: Any) -> tuple[Any, Any]:
    forms = list(compress(graph.parameters, wanted))
    return [form.shape for form in forms], [form.dtype for form in forms]


PULLBACK = primitive(pullback, "pullback", _infer)


def scattered(values: Iterable[Any], flags: Iterable[bool]) -> list[Any]:
    """Undo `compress`, with None in the gaps."""
    rest = iter(values)
    return [next(rest) if flag else None for flag in flags]


def present(values: Iterable[Any]) -> Flags:
    return tuple(value is not None for value in values)


def gradients(
    graph: Subgraph, wanted: Sequence[bool], arguments: Sequence[Any], seeds: Sequence[Any]
) -> list[Any]:
    """Return the gradient, or None, of each argument, given a cotangent or None for each result."""
    flags = tuple(bool(w) and form.dtype.kind in "fc" for w, form in zip(wanted, graph.parameters))
    seeded = present(seeds)
    if not (any(flags) and any(seeded)):
        return [None] * len(arguments)
    settings = {"graph": graph, "wanted": flags, "seeded": seeded, "budget": memory_budget()}
    arrays = [strongly_typed(x) if isinstance(x, ArrayNode) else x for x in compress(seeds, seeded)]
    return scattered(unpack(call(PULLBACK, *arguments, *arrays, **settings)), flags)


def one_call(
    operator: Operator, settings: Mapping[str, Any], inputs: Sequence[Var], results: Sequence[Form]
) -> Subgraph:
    """Return the subgraph that is one call. A constant among its inputs is a parameter too."""
    first, count = len(inputs), len(results)
    literals = [var.constant for var in inputs if var.constant is not None]
    fixed = iter(range(first, first := first + len(literals)))
    given = tuple(k if var.constant is None else next(fixed) for k, var in enumerate(inputs))
    device = next((var.form.device for var in inputs if var.form.device), None)
    shapes, dtypes = [form.shape for form in results], [form.dtype for form in results]
    calls = [Call(Recipe(operator, settings, shapes, dtypes, None, device), given, False)]
    for k, pair in enumerate(zip(shapes, dtypes)):
        calls.append(Call(Recipe(PICK, {"position": k}, *pair, None, device), (first,), False))
    outputs, results = range(first + 1, first + 1 + count), [Form(*x[:2], device) for x in results]
    return Subgraph([var.form for var in inputs], literals, calls, outputs, results)


@lru_cache(maxsize=CACHED)
def _region_call(operator: Operator, first: Form | int, *settings: tuple[str, Any]) -> Subgraph:
    params = dict(settings)
    head = Var(first) if isinstance(first, Form) else integer(first)
    if operator is LOOP:
        rest, results = params["body"].parameters[1:], [STEP, *params["body"].results[1:]]
    else:
        rest, results = params["sides"][0].parameters, params["sides"][0].results
    return one_call(operator, params, [head, *map(Var, rest)], results)


def region_graph(operator: Operator, head: Any, settings: Mapping[str, Any]) -> Subgraph:
    """Return the subgraph that is one call of LOOP or BRANCH. `head` is its first argument."""
    first: Form | int = STEP if operator is LOOP else FLAG
    if isinstance(head, ArrayNode):
        first = Form.of(head)
        head = None if head.node.sources or head.node.device else head.node.output
    if operator is LOOP and head is not None and head == settings["bound"]:
        first = int(head)  # the compiler does more with a number of steps that it knows
    return _region_call(operator, first, *settings.items())


def shared_passes(order: Iterable[Node]) -> dict[Node, Node]:
    """Pair regions with pullbacks whose forward pass can run in their place.

    What a forward pass saves is then kept until its backward pass, so all pairs share one budget.
    """
    regions: dict[tuple[Node, ...], list[Node]] = {}
    pairs, kept = dict[Node, Node](), 0
    for node in order:
        if node.operator in (LOOP, BRANCH):
            regions.setdefault(node.inputs, []).append(node)
        elif node.operator is PULLBACK:
            graph = node.params["graph"]
            for region in regions.get(node.inputs[: len(graph.parameters)], ()):
                if region not in pairs and _is_graph_of(graph, region):
                    saved = passes(**node.params).forward.results[len(graph.results) :]
                    nbytes = sum(Var(form).nbytes for form in saved)
                    if not kept or kept + nbytes <= node.params["budget"]:
                        pairs[region], kept = node, kept + nbytes
    return pairs


def _is_graph_of(graph: Subgraph, region: Node) -> bool:
    heads = [
        Form((), region.inputs[0].dtype, region.inputs[0].device),
        *([region.params["bound"]] if region.operator is LOOP else ()),
    ]
    settings = region.params.items()
    return any(graph == _region_call(region.operator, head, *settings) for head in heads)
