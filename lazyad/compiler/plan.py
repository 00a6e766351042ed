"""A compiled graph, and the pipeline that makes one."""

import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from lazyad.compiler.assignments import ForeignCall, write_out
from lazyad.compiler.buffers import ARENA, FIRST_ARGUMENT, Buffer
from lazyad.compiler.cpu.linker import Segment, link
from lazyad.compiler.fusion import fuse
from lazyad.compiler.lowering import Input, PythonCall
from lazyad.compiler.memory import aligned, plan_memory
from lazyad.compiler.placement import place
from lazyad.compiler.rolling import lower
from lazyad.compiler.tensors import Program, Tensor, unreshaped
from lazyad.compiler.tiling import Step, tile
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


def is_native(array: Any) -> bool:
    """Tell whether kernels can read this array as it lies in memory."""
    return bool(
        type(array) is np.ndarray and array.flags.aligned and array.dtype.isnative
    ) and not any(stride % array.itemsize for stride in array.strides)


class Plan:
    """Computes `outputs` from new values of `inputs`, through the nodes and guards in `order`.

    `run(workspace, *arguments, *results)` fills the results, which are new arrays in C order. The
    arguments must lie in memory as `examples` do. One workspace serves one call at a time.
    """

    run: Callable[..., int]

    @without_collection
    def __init__(
        self,
        inputs: Sequence[Node],
        examples: Sequence[Any],
        outputs: Sequence[Node],
        order: Sequence[Node],
    ) -> None:
        specs = [Input(k, a.shape, a.dtype, a.strides) for k, a in enumerate(examples)]
        threads = thread_count()
        with np.errstate(all="ignore"):
            program, results = lower(dict(zip(inputs, specs, strict=True)), outputs, order)
            results = _with_own_buffers(program, results)
            assignments = write_out(
                place(program, results), FIRST_ARGUMENT + len(inputs) + len(results)
            )
            for block, tensor in enumerate(results, FIRST_ARGUMENT + len(inputs)):
                tensor.buffer.block, tensor.buffer.is_loaded = block, True
            steps = tile(fuse(assignments), threads)
            arena, scratch, self._constants = plan_memory(steps)
            self._pieces = list(_split_at_python_calls(steps))
            native = [piece for piece in self._pieces if isinstance(piece, list)]
            self._segments = link(native, examples, self._constants, arena, scratch, threads)
        self._pieces = [piece for piece in self._pieces if not isinstance(piece, list)]
        self._workspace_bytes = arena + threads * scratch
        self.results = [(node.shape, node.dtype) for node in outputs]
        #: The workspaces that no call is using.
        self.idle: list[Any] = []
        self.calls_python = bool(self._pieces)
        self.kernel_count = self._segments[0].kernel_count
        self.run = (
            _in_turns(self._segments, self._pieces, self._constants)
            if self._pieces
            else self._segments[0].run
        )

    def new_workspace(self) -> Any:
        return aligned(self._workspace_bytes)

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


def _with_own_buffers(program: Program, results: Sequence[Tensor]) -> list[Tensor]:
    """Make sure that each result can be computed straight into the array that is returned."""
    found: dict[Tensor, None] = {}
    for tensor in map(unreshaped, results):
        if tensor in found or tensor.op in ("input", "constant", "view", "empty"):
            op, args = ("copy", (tensor,)) if tensor.size else ("empty", ())
            tensor = program.new(op, args, None, tensor.shape, tensor.dtype)
        found[tensor] = None
    return list(found)


def _split_at_python_calls(steps: Sequence[Step]) -> Iterator[Any]:
    """Yield lists of native steps, the first and last perhaps empty, with a Python call between."""
    native: list[Step] = []
    for step in steps:
        if isinstance(step, ForeignCall) and isinstance(step.what, PythonCall):
            yield from (native, step)
            native = []
        else:
            native.append(step)
    yield native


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
                for shape, dtype, detail in call.operands:
                    value = detail if shape is None else array_of(next(buffers), shape, dtype)
                    is_scalar = shape == () and detail not in (np.ndarray, type(None))
                    values.append(detail(value[()]) if is_scalar else value)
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
