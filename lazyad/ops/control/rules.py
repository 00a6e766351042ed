"""The reverse, forward and batching rules of LOOP, BRANCH and PULLBACK.

Each is a transform of the subgraph that the call stands for. The derivatives of a PULLBACK are
again PULLBACKs, of the subgraph with tangents, because second derivatives are symmetric. So a
derivative of any order reverses its loops only once, and last.
"""

from collections.abc import Sequence
from functools import partial
from itertools import compress
from typing import Any

from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import Operator
from lazyad.graph.subgraphs import Subgraph, strongly_typed
from lazyad.ops.batching import Operand
from lazyad.ops.control.batches import mapped, vectorised
from lazyad.ops.control.blocks import Var
from lazyad.ops.control.budget import share_of
from lazyad.ops.control.forward import with_tangents
from lazyad.ops.control.primitives import BRANCH, LOOP
from lazyad.ops.control.pullbacks import (
    PULLBACK,
    Flags,
    gradients,
    one_call,
    present,
    region_graph,
    scattered,
)

Values = Sequence[Any]


def _given(values: Values) -> list[Any]:
    return [strongly_typed(x) if isinstance(x, ArrayNode) else x for x in values if x is not None]


def _called(graph: Subgraph, *arrays: Any) -> list[Any]:
    on_nodes = any(isinstance(array, ArrayNode) for array in arrays)
    return graph.inline(*arrays) if on_nodes else graph.run(*arrays)


def _tangents(graph: Subgraph, arrays: Values, tangents: Values, asked: Flags) -> list[Any]:
    results = _called(with_tangents(graph, present(tangents), asked), *arrays, *_given(tangents))
    return results[len(graph.results) :]


def _region_gradients(
    operator: Operator, wanted: Flags, grad: Values, output: Any, *arrays: Any, **settings: Any
) -> list[Any]:
    return gradients(region_graph(operator, arrays[0], settings), wanted, arrays, grad)


def _region_tangents(
    operator: Operator, tangents: Values, output: Any, *arrays: Any, **settings: Any
) -> tuple[Any, ...]:
    graph = region_graph(operator, arrays[0], settings)
    asked = tuple(form.dtype.kind in "fc" for form in graph.results)
    return tuple(scattered(_tangents(graph, arrays, tangents, asked), asked))


def _region_batches(
    operator: Operator, is_batched: Sequence[bool], size: int, *arrays: Any, **settings: Any
) -> tuple[Any, ...]:
    flags = tuple(is_batched)
    graph = region_graph(operator, None if flags[0] else arrays[0], settings)
    return tuple(_called(vectorised(graph, flags, size) or mapped(graph, flags, size), *arrays))


def _second_gradients(
    graph: Subgraph,
    wanted: Sequence[bool],
    arrays: Values,
    directions: Values,
    seeded: Flags,
    value_seeds: Values,
) -> list[Any]:
    """Differentiate `value_seeds . f(x) + seeds . f'(x) directions`. `arrays` are x and seeds."""
    count = len(graph.parameters)
    if not any(moving := present(directions)):
        return gradients(graph, wanted, arrays[:count], value_seeds)
    arguments = [*arrays[:count], *_given(directions)]
    wanted = [*wanted[:count], *[False] * sum(moving)]
    seeds = [*value_seeds, *arrays[count:]]
    return gradients(with_tangents(graph, moving, seeded), wanted, arguments, seeds)[:count]


def _pullback_gradients(
    needed: Flags, grad: Values, output: Any, /, *arrays: Any, graph: Subgraph, **settings: Any
) -> list[Any]:
    count, seeded = len(graph.parameters), settings["seeded"]
    directions, no_seeds = scattered(grad, settings["wanted"]), [None] * len(graph.results)
    of_arguments = _second_gradients(graph, needed[:count], arrays, directions, seeded, no_seeds)
    asked = tuple(map(bool, scattered(needed[count:], seeded)))
    of_seeds = _tangents(graph, arrays[:count], directions, asked) if any(asked) else ()
    return [*of_arguments, *scattered(of_seeds, needed[count:])]


def _pullback_tangents(
    tangents: Values, output: Any, *arrays: Any, graph: Subgraph, **settings: Any
) -> tuple[Any, ...]:
    count, wanted, seeded = len(graph.parameters), settings["wanted"], settings["seeded"]
    value_seeds = scattered(tangents[count:], seeded)
    found = _second_gradients(graph, wanted, arrays, tangents[:count], seeded, value_seeds)
    return tuple(compress(found, wanted))


def _pullback_batches(
    is_batched: Sequence[bool], size: int, *arrays: Any, **settings: Any
) -> tuple[Any, ...]:
    graph, wanted, seeded = settings["graph"], settings["wanted"], settings["seeded"]
    count, operands = len(graph.parameters), list(map(Operand, arrays, is_batched))
    # Each example needs a gradient of its own, even of an argument that all of them share.
    flags = tuple(a or b for a, b in zip(is_batched, wanted))
    if (batch := vectorised(graph, flags, size)) is not None:
        arguments = [x.full(size) if flag else x.array for x, flag in zip(operands, flags)]
        seeds = scattered((x.full(size) for x in operands[count:]), seeded)
        return tuple(compress(gradients(batch, wanted, arguments, seeds), wanted))
    inputs = list(map(Var, (*graph.parameters, *compress(graph.results, seeded))))
    settings["budget"] = share_of(settings["budget"], size)
    one = one_call(PULLBACK, settings, inputs, list(compress(graph.parameters, wanted)))
    return tuple(_called(mapped(one, tuple(is_batched), size), *arrays))


for _operator in LOOP, BRANCH:
    _operator.region_rule = partial(_region_gradients, _operator)
    _operator.tangent_rule = partial(_region_tangents, _operator)
    _operator.batch_rule = partial(_region_batches, _operator)
PULLBACK.region_rule, PULLBACK.tangent_rule = _pullback_gradients, _pullback_tangents
PULLBACK.batch_rule = _pullback_batches
for _operator in LOOP, BRANCH, PULLBACK:
    _operator.differentiable, _operator.reads = True, (range(1, 1 << 30),)
