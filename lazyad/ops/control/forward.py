"""Forward mode for subgraphs: every region carries tangents beside its values."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import compress
from typing import Any

from lazyad.graph.operators import user_rules
from lazyad.graph.subgraphs import Subgraph
from lazyad.ops.control.adjoints import operands_of
from lazyad.ops.control.blocks import Block, Op, Var, zeros
from lazyad.ops.control.dependence import mark_active
from lazyad.ops.control.pullbacks import CACHED, Flags
from lazyad.ops.control.simplifying import simplify
from lazyad.ops.tangents import tangent_of

Tangents = dict[Var, Var]


def _push_call(op: Op, block: Block, tangents: Tangents) -> None:
    moved = [var for var in op.inputs if var in tangents]
    outputs: list[Var] = []

    def rule(*arrays: Any) -> Sequence[Any]:
        rest = iter(arrays)
        given = [next(rest) if var in tangents else None for var in op.inputs]
        output, values = operands_of(op, list(rest))
        found = tangent_of(op.recipe, given, output, values)
        found = found if type(output) is tuple else [found]
        pairs = [(op.outputs[k], found[k]) for k in (op.active_positions if found else ())]
        outputs.extend(var for var, tangent in pairs if tangent is not None)
        return [tangent for _, tangent in pairs if tangent is not None]

    if moved:
        found = block.stage(rule, *map(tangents.__getitem__, moved), *op.outputs, *op.inputs)
        tangents.update(zip(outputs, found))


def _dense(var: Var, tangents: Tangents) -> Var:
    return tangents.get(var) or zeros(var.form)


def _push_region(op: Op, tangents: Tangents) -> None:
    active = op.active_positions
    if op.is_loop:
        parameters = op.blocks[0].parameters
        for k in active:
            op.inputs.append(_dense(op.inputs[k], tangents))
            parameters.append(tangents.setdefault(parameters[k], Var(parameters[k].form)))
    for block in op.blocks:
        _push(block, tangents)
        block.results += [_dense(block.results[k], tangents) for k in active]
    for k in active:
        tangents[op.outputs[k]] = op.add_output(op.outputs[k].form)


def _push(block: Block, tangents: Tangents) -> None:
    ops, block.ops = block.ops, []
    for op in ops:
        block.ops.append(op)
        if op.blocks:
            _push_region(op, tangents)
        elif op.active_positions:
            _push_call(op, block, tangents)


@lru_cache(maxsize=CACHED)
def _with_tangents(graph: Subgraph, moving: Flags, asked: Flags, rules: int) -> Subgraph:
    block = Block.opened(graph)
    simplify(block)
    inputs, outputs = [*compress(block.parameters, moving)], [*compress(block.results, asked)]
    mark_active(block.ops, inputs, outputs)
    tangents = {var: Var(var.form) for var in inputs}
    block.parameters += tangents.values()
    _push(block, tangents)
    block.results += [_dense(var, tangents) for var in outputs]
    simplify(block)
    return block.closed()


def with_tangents(graph: Subgraph, moving: Flags, asked: Flags) -> Subgraph:
    """Return a subgraph that also maps tangents of the `moving` arguments to the `asked` results'.

    The tangents come after the values, among both its parameters and its results.
    """
    return _with_tangents(graph, moving, asked, user_rules.version)
