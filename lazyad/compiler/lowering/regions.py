"""The loops and branches of a graph as regions of a program.

A subgraph is lowered where it is used, with its parameters bound to the tensors that it is given,
so that constants and views reach into it. A value is a tensor or, if it is complex, a Pair.
"""

from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from typing import TYPE_CHECKING, Any

from lazyad.compiler.ir import regions
from lazyad.compiler.ir.tensors import BOOL, INDEX, Tensor
from lazyad.compiler.lowering.complex_numbers import Pair
from lazyad.compiler.lowering.stand_ins import StandIn, like
from lazyad.graph.nodes import Node, describe
from lazyad.graph.subgraphs import AS_NUMBER, AS_SCALAR, Subgraph
from lazyad.ops.control.pullbacks import passes

if TYPE_CHECKING:
    from lazyad.compiler.lowering.nodes import Lowering


def _flat(values: Iterable[Any]) -> list[Tensor]:
    return [t for value in values for t in (value if type(value) is Pair else [value])]


def _grouped(tensors: Iterator[Tensor], dtype: Any) -> Any:
    return Pair(next(tensors), next(tensors)) if dtype.kind == "c" else next(tensors)


def _inline(lowering: "Lowering", subgraph: Subgraph, arguments: Sequence[Any]) -> list[Any]:
    """Lower a subgraph's calls into the open block, and return its results."""
    nodes: list[Any] = [StandIn(form.shape, form.dtype) for form in subgraph.parameters]
    lowering.found.update(zip(nodes, arguments, strict=True))
    nodes += [StandIn(*describe(x), output=x, sources=0) for x in subgraph.literals]
    first = len(nodes)
    for call in subgraph.calls:
        nodes.append(like(call.recipe, inputs=tuple(nodes[k] for k in call.inputs)))
    lowering.add_all(nodes[first:])
    return [lowering.tensor(nodes[k]) for k in subgraph.outputs]


@lru_cache(maxsize=256)
def _passed_on(subgraph: Subgraph) -> list[int]:
    """For each result, the position of the earliest value that it is known to equal."""
    origins: list[Any] = list(range(len(subgraph.parameters) + len(subgraph.literals)))
    for (operator, settings, *_), inputs, _ in (call[:3] for call in subgraph.calls):
        given, origin = [origins[k] for k in inputs], len(origins)
        if operator.family == "identity" or operator in (AS_NUMBER, AS_SCALAR):
            origins.append(given[0])
        elif operator.family == "pick" and type(given[0]) is dict:
            origins.append(given[0].get(settings["position"], origin))
        elif operator.family == "loop":
            origins.append({k: given[k] for k in _unchanged(settings["body"])})
        elif operator.family == "branch":
            pairs = enumerate(zip(*map(_passed_on, settings["sides"]), strict=True))
            origins.append({k: given[a + 1] for k, (a, b) in pairs if a == b < len(given) - 1})
        else:
            origins.append(origin)
    return [origins[k] for k in subgraph.outputs]


def _unchanged(body: Subgraph) -> set[int]:
    """Return the positions of the carried values that no step changes."""
    return {k for k, origin in enumerate(_passed_on(body)) if k and k == origin}


def lower_loop(lowering: "Lowering", node: Node) -> list[Any]:
    program, body = lowering.program, node.params["body"]
    steps, *values = map(lowering.tensor, node.inputs)
    values.insert(0, program.scalar(0, INDEX))
    steps = program.cast(steps, INDEX)
    if program.ranges.of(steps)[1] < 1:
        return values[: len(body.results)]
    changing = [k for k in range(1, len(body.results)) if k not in _unchanged(body)]
    loop = regions.Loop(program, steps, node.params["bound"], node.params.get("location"))
    values[0] = loop.counter
    for k in changing:
        values[k] = _grouped(map(loop.carry, _flat([values[k]])), body.results[k].dtype)
    results = _inline(lowering, body, values)
    now, then = (_flat(side[k] for k in changing) for side in (values, results))
    last = loop.close(dict(zip(now, then, strict=True)), program.cast(results[0], BOOL))
    for k in 0, *changing:
        values[k] = _grouped((last.get(t, t) for t in _flat([values[k]])), node.dtype[k])
    return values[: len(body.results)]


def lower_branch(lowering: "Lowering", node: Node) -> list[Any]:
    condition, *values = map(lowering.tensor, node.inputs)
    sides = [lambda s=side: _flat(_inline(lowering, s, values)) for side in node.params["sides"]]
    program = lowering.program
    results = iter(regions.branch(program, program.cast(condition, BOOL), sides))
    return [_grouped(results, dtype) for dtype in node.dtype]


def lower_call(lowering: "Lowering", node: Node) -> list[Any]:
    return _inline(lowering, node.params["body"], list(map(lowering.tensor, node.inputs)))


def forward_pass(lowering: "Lowering", pullback: Node, inputs: Sequence[Node]) -> list[Any]:
    """Return the results of the region that has these inputs, and then what its gradient needs."""
    if pullback not in lowering.saved:
        forward, _ = passes(**pullback.params)
        given = list(map(lowering.tensor, inputs[: len(forward.parameters)]))
        lowering.saved[pullback] = _inline(lowering, forward, given)
    return lowering.saved[pullback]


def lower_pullback(lowering: "Lowering", node: Node) -> list[Any]:
    saved = forward_pass(lowering, node, node.inputs)
    return _inline(lowering, passes(**node.params)[1], [*map(lowering.tensor, node.inputs), *saved])


def lower_unfilled(lowering: "Lowering", node: Node) -> Tensor:
    return lowering.program.unfilled(node.shape, node.dtype)
