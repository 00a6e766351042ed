"""What depends on what, through loops and branches: liveness and activity.

Both are reachability in one graph, whose vertices are variables and ops. A region's own vertex
stands for its control, which is its condition or its number of steps. A loop's edges form cycles,
so a search finds at once what a dataflow analysis would iterate for.
"""

from collections import defaultdict
from collections.abc import Container, Iterable, Iterator, Sequence
from itertools import compress, product

from lazyad.ops.control.blocks import Block, Op, Var, walk

Vertex = Var | Op
Edge = tuple[Vertex, Vertex]


def _carried(op: Op) -> Iterator[Edge]:
    if not op.is_loop:
        for side in op.blocks:
            yield from zip(side.results, op.outputs, strict=True)
        return
    body = op.blocks[0]
    for k in range(1, len(op.inputs)):
        yield from product((op.inputs[k], body.results[k]), (body.parameters[k], op.outputs[k]))


def value_edges(ops: Iterable[Op]) -> Iterator[Edge]:
    for op in walk(ops):
        yield from ((op, var) for var in op.outputs)
        if not op.blocks:
            is_marker = op.operator.family == "identity"
            yield from ((var, op) for var in (op.inputs[:1] if is_marker else op.inputs))
            continue
        yield op.inputs[0], op
        yield from _carried(op)
        if op.is_loop:
            yield op.blocks[0].results[0], op


def marker_edges(ops: Iterable[Op]) -> Iterator[Edge]:
    """The further inputs of a marker, which only its derivatives need."""
    markers = (op for op in walk(ops) if op.operator.family == "identity")
    return ((var, op) for op in markers for var in op.inputs[1:])


def _derivative_edges(ops: Iterable[Op]) -> Iterator[Edge]:
    for op in ops:
        operator = op.operator
        if op.stops_gradient or not operator.differentiable:
            continue
        if op.blocks:
            yield from (edge for edge in _carried(op) if _is_inexact(edge[1]))
            for block in op.blocks:
                yield from _derivative_edges(block.ops)
            continue
        inputs: Iterable[Var] = op.inputs
        if operator.own_rules and operator.rules and not operator.tangent_rule:
            inputs = compress(inputs, operator.rules)
        yield from ((var, op) for var in inputs if _is_inexact(var))
        yield from ((op, var) for var in op.outputs if _is_inexact(var))


def _is_inexact(var: Vertex) -> bool:
    return isinstance(var, Var) and var.form.dtype.kind in "fc"


def reached(starts: Iterable[Vertex], edges: Iterable[Edge]) -> set[Vertex]:
    following = defaultdict(list)
    for source, target in edges:
        following[source].append(target)
    seen = set(starts)
    pending = list(seen)
    while pending:
        for target in following.pop(pending.pop(), ()):
            if target not in seen:
                seen.add(target)
                pending.append(target)
    return seen


def needed_for(ends: Iterable[Vertex], edges: Iterable[Edge]) -> set[Vertex]:
    return reached(ends, ((target, source) for source, target in edges))


def varied_by(ops: Iterable[Op], inputs: Iterable[Var]) -> set[Vertex]:
    """Return what has a derivative in these variables."""
    return reached(inputs, _derivative_edges(ops))


def mark_active(ops: Iterable[Op], inputs: Iterable[Var], outputs: Iterable[Var]) -> None:
    """Mark the variables that lie on a differentiable path from an input to an output."""
    edges = list(_derivative_edges(ops))
    for vertex in reached(inputs, edges) & needed_for(outputs, edges):
        if isinstance(vertex, Var):
            vertex.is_active = True


def effects_in(ops: Iterable[Op]) -> list[Op]:
    """List the ops that may raise, and the regions that hold one."""
    found = []
    for op in ops:
        inner = [effect for block in op.blocks for effect in effects_in(block.ops)]
        if inner or op.is_effect:
            found += [op, *inner]
    return found


def drop_dead(block: Block, live: Container[Vertex]) -> None:
    """Remove the other ops, carried values and outputs of branches."""
    block.ops = [op for op in block.ops if op in live]
    for op in block.ops:
        if op.is_loop:
            pairs = zip(op.outputs[1:], op.blocks[0].parameters[1:])
            keep_outputs(op, [True, *(a in live or b in live for a, b in pairs)])
        elif op.blocks:
            keep_outputs(op, [var in live for var in op.outputs])
        for inner in op.blocks:
            drop_dead(inner, live)


def keep_outputs(region: Op, kept: Sequence[bool]) -> None:
    region.outputs = list(compress(region.outputs, kept))
    for block in region.blocks:
        block.results = list(compress(block.results, kept))
        block.parameters = list(compress(block.parameters, kept))
    if region.is_loop:
        region.inputs = list(compress(region.inputs, kept))
