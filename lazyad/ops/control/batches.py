"""Running a subgraph on a batch of examples.

If all examples take the same branches and the same numbers of steps, each op is batched and the
regions keep their shape. Otherwise the subgraph becomes the body of a loop over the examples. Each
example then does only its own work and raises only its own errors, and the compiler is free to
spread those independent steps over threads.
"""

from collections.abc import Container, Sequence
from functools import lru_cache
from itertools import chain, compress
from typing import Any

import numpy as np

from lazyad.graph.subgraphs import Form, Subgraph
from lazyad.ops.batching import Operand, batched
from lazyad.ops.control.blocks import Block, Op, Var, integer, loop_body, walk, zeros
from lazyad.ops.control.dependence import Vertex, marker_edges, reached, value_edges
from lazyad.ops.control.pullbacks import CACHED, Flags
from lazyad.ops.control.simplifying import simplify

# In elements. Arrays this long fill the vectors alone, and a batch of them leaves the cache.
_LONG = 1 << 12


def _batch_of(form: Form, size: int) -> Form:
    return form._replace(shape=(size, *form.shape))


class _Batching:
    def __init__(self, varying: Container[Vertex], size: int) -> None:
        self._varying, self._size = varying, size
        self._batches: dict[Var, Var] = {}

    def new(self, var: Var) -> Var:
        if var not in self._varying:
            return var
        self._batches[var] = batch = Var(_batch_of(var.form, self._size))
        return batch

    def full(self, block: Block, var: Var) -> Var:
        shape = _batch_of(var.form, self._size).shape
        return self._batches.get(var) or block.compute(lambda x: np.broadcast_to(x, shape), var)

    def block(self, block: Block, is_batched: Sequence[bool]) -> None:
        """Batch a block in place, and those of its results that are flagged."""
        ops, block.ops, block.parameters = block.ops, [], list(map(self.new, block.parameters))
        for op in ops:
            if op.blocks:
                self._region(block, op)
            elif op in self._varying:
                self._call(block, op)
            else:
                block.ops.append(op)
        block.results = self._some_full(block, block.results, is_batched)

    def _some_full(self, block: Block, values: list[Var], flags: Sequence[bool]) -> list[Var]:
        return [self.full(block, var) if flag else var for var, flag in zip(values, flags)]

    def _region(self, block: Block, op: Op) -> None:
        is_batched = [var in self._varying for var in op.outputs]
        inputs = self._some_full(block, op.inputs, is_batched) if op.is_loop else op.inputs
        for inner in op.blocks:
            self.block(inner, is_batched)
        block.ops.append(new := Op(op.recipe, inputs, map(self.new, op.outputs), op.blocks))
        new.stops_gradient = op.stops_gradient

    def _call(self, block: Block, op: Op) -> None:
        def rule(*arrays: Any) -> Sequence[Any]:
            operands = [Operand(x, var in self._batches) for x, var in zip(arrays, op.inputs)]
            found = batched(op.recipe, operands, self._size)
            return found if type(op.recipe.shape) is list else [found]

        start, inputs = len(block.ops), [self._batches.get(var, var) for var in op.inputs]
        found = block.stage(rule, *inputs, has_effects=True)
        for new in block.ops[start:]:
            new.stops_gradient |= op.stops_gradient
        self._batches.update(zip(op.outputs, found))


def _is_better_mapped(ops: Sequence[Op]) -> bool:
    """Tell whether these ops, which differ between examples, call for a loop over them."""
    if any(op.blocks or (op.is_effect and op.operator.family == "python") for op in ops):
        return True  # only Python's own arithmetic raises Python's errors
    if any(op.recipe.device or op.operator.family == "matmul" for op in ops):
        return False
    return any(var.size >= _LONG for op in ops if not op.operator.partial for var in op.outputs)


@lru_cache(maxsize=CACHED)
def vectorised(graph: Subgraph, is_batched: Flags, size: int) -> Subgraph | None:
    """Batch each op, unless that cannot be done or does not pay. Every result is a batch."""
    block = Block.opened(graph)
    simplify(block)
    edges = chain(value_edges(block.ops), marker_edges(block.ops))
    varying = reached(compress(block.parameters, is_batched), edges)
    if not size or _is_better_mapped([op for op in walk(block.ops) if op in varying]):
        return None
    _Batching(varying, size).block(block, [True] * len(block.results))
    return block.closed()


@lru_cache(maxsize=CACHED)
def mapped(graph: Subgraph, is_batched: Flags, size: int) -> Subgraph:
    """Return a loop over the examples. Every result is a batch."""
    pairs = zip(graph.parameters, is_batched)
    block = Block(Var(_batch_of(form, size) if flag else form) for form, flag in pairs)
    block.results = [zeros(_batch_of(form, size)) for form in graph.results]
    if size:
        body = loop_body(var.form for var in block.results)
        number, *batches = body.parameters
        given = zip(block.parameters, is_batched)
        example = [body.read(var, [number]) if flag else var for var, flag in given]
        found = body.splice(graph, example, has_effects=True)
        body.results += [body.write(batch, [number], var) for batch, var in zip(batches, found)]
        block.results = block.loop(integer(size), block.results, body, size).outputs[1:]
    return block.closed()
