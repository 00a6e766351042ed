"""From a graph to steps on planned memory, which a backend then turns into code."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.ir.buffers import FIRST_ARGUMENT
from lazyad.compiler.ir.tensors import Program, Tensor, unreshaped
from lazyad.compiler.lowering.nodes import Input, PythonCall
from lazyad.compiler.lowering.rolling import lower
from lazyad.compiler.passes.assignments import ForeignCall, write_out
from lazyad.compiler.passes.fusion import fuse
from lazyad.compiler.passes.memory import plan_memory
from lazyad.compiler.passes.placement import place
from lazyad.compiler.passes.tiling import Step, tile
from lazyad.compiler.summary import Summary, summarised
from lazyad.graph.nodes import Node


class Scheduled(NamedTuple):
    #: Runs of native steps, any of which may be empty, and the Python call between each two.
    runs: list[list[Step]]
    calls: list[ForeignCall]
    #: The sizes of the arena and of one thread's scratch space, and the constants' block.
    arena: int
    scratch: int
    constants: Any
    summary: Summary


@np.errstate(all="ignore")
def scheduled(
    inputs: dict[Node, Input], outputs: Sequence[Node], order: Sequence[Node], threads: int
) -> Scheduled:
    """Plan for so many of the CPU's threads, or with none of them for a GPU."""
    program = Program(for_gpu=not threads)
    results = _with_own_buffers(program, lower(program, inputs, outputs, order))
    first_result = FIRST_ARGUMENT + len(inputs)
    assignments = write_out(
        place(program, results), first_result + len(results), for_gpu=program.for_gpu
    )
    for block, tensor in enumerate(results, first_result):
        tensor.buffer.block, tensor.buffer.is_loaded = block, True
    nests = fuse(assignments, mixes_reductions=bool(threads))
    steps: Sequence[Step] = tile(nests, threads) if threads else nests
    runs: list[list[Step]] = [[]]
    calls = []
    for step in steps:
        if isinstance(step, ForeignCall) and isinstance(step.what, PythonCall):
            calls.append(step)
            runs.append([])
        else:
            runs[-1].append(step)
    arena, scratch, constants = plan_memory(steps)
    summary = summarised(steps, calls, order, arena + threads * scratch, constants.nbytes)
    return Scheduled(runs, calls, arena, scratch, constants, summary)


def _with_own_buffers(program: Program, results: Sequence[Tensor]) -> list[Tensor]:
    """Make sure that each result can be computed straight into the array that is returned."""
    found: dict[Tensor, None] = {}
    for tensor in map(unreshaped, results):
        if tensor in found or tensor.op in ("input", "constant", "view", "empty"):
            op, args = ("copy", (tensor,)) if tensor.size else ("empty", ())
            tensor = program.new(op, args, None, tensor.shape, tensor.dtype)
        found[tensor] = None
    return list(found)
