"""From a graph to steps on planned memory, which a backend then turns into code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler import listing
from lazyad.compiler.ir.buffers import FIRST_ARGUMENT
from lazyad.compiler.ir.tensors import Program, Tensor, unreshaped
from lazyad.compiler.lowering.calls import Input
from lazyad.compiler.lowering.nodes import lower
from lazyad.compiler.passes.assignments import write_out
from lazyad.compiler.passes.fusion import fuse
from lazyad.compiler.passes.memory import plan_memory
from lazyad.compiler.passes.placement import place
from lazyad.compiler.passes.tiling import Step, tile
from lazyad.compiler.summary import Summary, summarised
from lazyad.compiler.target import Target
from lazyad.graph.nodes import Node


class Scheduled(NamedTuple):
    steps: list[Step]
    #: The sizes of the arena and of one thread's scratch space, and the constants' block.
    arena: int
    scratch: int
    constants: Any
    summary: Summary


@np.errstate(all="ignore")
def scheduled(
    inputs: dict[Node, Input], outputs: Sequence[Node], order: Sequence[Node], target: Target
) -> Scheduled:
    """Run every stage that does not depend on the backend."""
    program = Program(target)
    results = _with_own_buffers(program, lower(program, inputs, outputs, order))
    place(program, results)
    listing.show("tensors", listing.tensors(program.block))
    steps = write_out(program.block, results, FIRST_ARGUMENT + len(inputs), target)
    steps = fuse(steps, mixes_reductions=target.mixes_reductions)
    if target.threads:
        steps = tile(steps, target.threads)
    listing.show("steps", listing.steps(steps))
    arena, scratch, constants = plan_memory(steps)
    summary = summarised(steps, order, arena + target.threads * scratch, constants.nbytes)
    return Scheduled(steps, arena, scratch, constants, summary)


def _with_own_buffers(program: Program, results: Sequence[Tensor]) -> list[Tensor]:
    """Make sure that each result can be computed straight into the array that is returned."""
    found: dict[Tensor, None] = {}
    for tensor in map(unreshaped, results):
        if tensor in found or tensor.op in ("input", "constant", "view", "empty"):
            op, args = ("copy", (tensor,)) if tensor.size else ("empty", ())
            tensor = program.new(op, args, None, tensor.shape, tensor.dtype)
        found[tensor] = None
    return list(found)
