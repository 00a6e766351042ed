"""A compiled graph on the CPU."""

import os
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.compiler.cpu.linker import Segment, link
from lazyad.compiler.ir.buffers import ARENA, FIRST_ARGUMENT, Buffer
from lazyad.compiler.lowering.nodes import Input
from lazyad.compiler.passes.assignments import ForeignCall
from lazyad.compiler.passes.memory import aligned
from lazyad.compiler.pipeline import scheduled
from lazyad.graph.arrays import Shape
from lazyad.graph.cache import evaluate
from lazyad.graph.collector import without_collection
from lazyad.graph.nodes import Node

#: What `Plan.run` returns: done; a guard, an index or a factorisation failed; other arguments.
DONE, FAILED, MISMATCH = range(3)


def thread_count() -> int:
    """Return how many threads a plan may use: LAZYAD_NUM_THREADS, or else one per core."""
    setting = os.environ.get("LAZYAD_NUM_THREADS")
    if setting is None:
        cores = getattr(os, "sched_getaffinity", lambda _: range(os.cpu_count() or 1))(0)
        return len(cores)
    if not setting.isdecimal() or int(setting) < 1:
        raise ValueError(f"LAZYAD_NUM_THREADS must be a positive integer, not {setting!r}")
    return int(setting)


class Plan:
    """Computes `outputs` from new values of `inputs`, through the nodes and guards in `order`.

    `run(workspace, *arguments, *results)` fills the results, which are new arrays in C order. The
    arguments must lie in memory as `examples` do. One workspace serves one call at a time.
    """

    run: Callable[..., int]
    device = None

    @without_collection
    def __init__(
        self,
        inputs: Sequence[Node],
        examples: Sequence[Any],
        outputs: Sequence[Node],
        order: Sequence[Node],
    ) -> None:
        examples, threads = list(map(np.asarray, examples)), thread_count()
        specs = [Input(k, a.shape, a.dtype, a.strides) for k, a in enumerate(examples)]
        steps = scheduled(dict(zip(inputs, specs, strict=True)), outputs, order, threads)
        segments = link(steps.runs, examples, steps.constants, steps.arena, steps.scratch, threads)
        self.summary = steps.summary
        self.results = [(node.shape, node.dtype) for node in outputs]
        #: The workspaces that no call is using.
        self.idle: list[Any] = []
        self.calls_python, self.kernel_count = bool(steps.calls), segments[0].kernel_count
        self.run = (
            _in_turns(segments, steps.calls, steps.constants) if steps.calls else segments[0].run
        )

    def new_workspace(self) -> Any:
        return aligned(self.summary.workspace)

    def __call__(self, *arguments: Any) -> list[Any] | None:
        """Return the results, or None if the graph has to be run eagerly to see what is wrong."""
        results = [np.empty(shape, dtype) for shape, dtype in self.results]
        try:
            workspace = self.idle.pop()
        except IndexError:
            workspace = self.new_workspace()
        status = self.run(workspace, *arguments, *results)
        self.idle.append(workspace)
        return None if status else results


def _in_turns(
    segments: Sequence[Segment], calls: Sequence[ForeignCall], constants: Any
) -> Callable[..., int]:
    """Return a function that runs native segments and Python calls in turn."""

    def run(workspace: Any, *arrays: Any) -> int:
        def array_of(buffer: Buffer, shape: Shape, dtype: Any) -> Any:
            if buffer.block >= FIRST_ARGUMENT:
                given = arrays[buffer.block - FIRST_ARGUMENT]
                if buffer.block - FIRST_ARGUMENT < segments[0].arguments and given.dtype == dtype:
                    return given
                return given.reshape(-1).view(dtype).reshape(shape)
            return np.ndarray(
                shape, dtype, workspace if buffer.block == ARENA else constants, buffer.offset
            )

        status = segments[0].run(workspace, *arrays)
        with np.errstate(all="ignore"):
            for (call, operands, results), segment in zip(calls, segments[1:], strict=True):
                if status:
                    break
                buffers, values = iter(operands), []
                for operand in call.operands:
                    shape, dtype, detail = operand
                    is_given = shape is None
                    values.append(
                        detail
                        if is_given
                        else operand.as_seen(array_of(next(buffers), shape, dtype))
                    )
                try:
                    output = evaluate(call.recipe, values)
                except Exception:  # run eagerly, it is raised again where the user can catch it
                    return FAILED
                parts = output if type(output) is tuple else (output,)
                for buffer, form, part in zip(results, call.results, parts, strict=True):
                    array_of(buffer, *form)[...] = part
                status = segment.run(workspace, *arrays)
        return status

    return run
