"""A compiled graph on a GPU. All of it runs there, also what was recorded on the host.

A plan has one workspace, whatever the streams and threads that call it. An event marks the end of
its latest use, beginning with the upload of its constants, and every call's stream waits for that.
"""

import threading
import weakref
from collections.abc import Sequence
from math import ceil, prod
from typing import Any, NamedTuple

import numpy as np

from lazyad.compiler.cuda.linker import BOUND_AT_ONCE, Launch, Linked, Segment
from lazyad.compiler.cuda.target import CUDA
from lazyad.compiler.ir.buffers import ARENA, FIRST_ARGUMENT, Buffer
from lazyad.compiler.ir.steps import Control, ForeignCall
from lazyad.compiler.lowering.calls import Input, Operand
from lazyad.compiler.pipeline import scheduled
from lazyad.graph.collector import without_collection
from lazyad.graph.devices import OnDevice, device_of, on_host
from lazyad.graph.nodes import Node

#: A multiply-add is fused only where a kernel asks for that.
OPTIONS = ("--fmad=false",)


class _Workspace(NamedTuple):
    """What the calls share. A CUDA graph keeps no array alive, so this does."""

    arena: Any
    scratch: Any
    table: Any
    #: By the id of its segment.
    graphs: dict[int, Any]


def _form(value: Any) -> tuple[Any, ...]:
    """Return what a plan assumes of an argument. One from the host is uploaded in C order."""
    if device := device_of(value):
        array = value.array if type(value) is OnDevice else value
        return device, array.shape, array.dtype, array.strides
    array = np.asarray(value)
    strides = tuple(array.itemsize * prod(array.shape[k + 1 :]) for k in range(array.ndim))
    return None, array.shape, array.dtype, strides


def _release(last_use: Any, held: Any) -> None:
    """CuPy's pool hands freed memory out again at once, though another stream may be using it."""
    last_use.synchronize()


class CudaPlan:
    """Like `Plan`, but a call only enqueues its work, unless that has a check to be waited for."""

    @without_collection
    def __init__(
        self,
        device: Any,
        inputs: Sequence[Node],
        examples: Sequence[Any],
        outputs: Sequence[Node],
        order: Sequence[Node],
    ) -> None:
        self.device, self._forms = device, list(map(_form, examples))
        specs = [Input(k, *form[1:]) for k, form in enumerate(self._forms)]
        self._steps = scheduled(dict(zip(inputs, specs, strict=True)), outputs, order, CUDA)
        self.linked, self.summary = Linked(self._steps.steps), self._steps.summary
        self.results = [(node.shape, node.dtype, node.device) for node in outputs]
        self.calls_python, self.kernel_count = (
            bool(self.summary.fallbacks),
            self.linked.kernel_count,
        )
        self._constants = device.place(self._steps.constants)
        self._lock = threading.RLock()
        with device.selected():
            self._module = device.xp.RawModule(code=self.linked.source, options=OPTIONS)
            names = {launch.name for s in self.linked.segments for launch in s.launches}
            self._functions = {name: self._module.get_function(name) for name in (*names, "bind")}
            self._space = self._new_workspace(len(examples) + len(outputs))
            self._last_use = device.xp.cuda.Event(disable_timing=True)
            self._last_use.record()
        held = self._space, self._constants, self._module
        weakref.finalize(self, _release, self._last_use, held).atexit = False

    def __call__(self, *arguments: Any) -> list[Any] | None:
        """Return the results, or None if the graph has to be run eagerly to see what is wrong."""
        if list(map(_form, arguments)) != self._forms:
            return None
        device, cupy = self.device, self.device.xp
        with self._lock, device.selected():
            arrays = [
                value if form[0] is device and type(value) is not OnDevice else self._placed(value)
                for value, form in zip(arguments, self._forms)
            ]
            results = [cupy.empty(shape, dtype) for shape, dtype, _ in self.results]
            stream = cupy.cuda.get_current_stream()
            stream.wait_event(self._last_use)
            try:
                if not self._run([*arrays, *results]):
                    return None
            finally:
                self._last_use.record(stream)
        return [r if place else device.download(r) for r, (*_, place) in zip(results, self.results)]

    def _placed(self, value: Any) -> Any:
        return self.device.place(
            value if type(value) is OnDevice else np.asarray(value, order="C").copy()
        )

    def _run(self, arrays: list[Any]) -> bool:
        space = self._space
        blocks = [
            array.data.ptr for array in (space.arena, space.scratch, self._constants, *arrays)
        ]
        for first in range(0, len(blocks), BOUND_AT_ONCE):
            words = (blocks[first:] + [0] * BOUND_AT_ONCE)[:BOUND_AT_ONCE]
            self._functions["bind"]((1,), (1,), (space.table, first, space.scratch, *words))
        return _Run(self.device, space, self._constants, arrays, len(self._forms)).all(
            self.linked.parts
        )

    def _new_workspace(self, arrays: int) -> _Workspace:
        cupy = self.device.xp
        table = cupy.empty(
            ceil((FIRST_ARGUMENT + arrays) / BOUND_AT_ONCE) * BOUND_AT_ONCE, np.int64
        )
        arena, scratch = (cupy.empty(n, np.uint8) for n in (self._steps.arena, self.linked.scratch))
        graphs = {id(s): self._captured(s.launches, table) for s in self.linked.segments}
        return _Workspace(arena, scratch, table, graphs)

    def _captured(self, launches: Sequence[Launch], table: Any) -> Any:
        # The default stream cannot capture.
        with self.device.xp.cuda.Stream(non_blocking=True) as stream:
            stream.begin_capture()
            try:
                for name, grid, block, words in launches:
                    self._functions[name](grid, (block,), (table, *words))
            finally:
                graph = stream.end_capture()
        return graph


class _Run:
    """One call of a plan. The host steers loops and branches, and launches their bodies' graphs."""

    def __init__(
        self, device: Any, space: _Workspace, constants: Any, arrays: Sequence[Any], arguments: int
    ) -> None:
        self.device, self.space, self.constants = device, space, constants
        self.arrays, self.arguments = arrays, arguments
        self.stream = device.xp.cuda.get_current_stream()
        #: A check has been launched since the host last looked.
        self.may_have_failed = False

    def all(self, parts: Sequence[Any]) -> bool:
        return self._parts(parts) and self._has_passed()

    def _has_passed(self) -> bool:
        """Wait for the checks so far. Kernels may run on after a failed one, but not the host."""
        has_failed = self.may_have_failed and self.device.download(self.space.scratch[:1])[0]
        self.may_have_failed = False
        return not has_failed

    def _parts(self, parts: Sequence[Any]) -> bool:
        for part in parts:
            if isinstance(part, Segment):
                self.space.graphs[id(part)].launch(self.stream)
                self.may_have_failed |= part.has_checks
            elif not (self._control(part) if isinstance(part, Control) else self._call(part)):
                return False
        return True

    def _number(self, buffer: Buffer) -> int:
        return int(self.device.download(self._array(buffer, (), buffer.dtype)))

    def _control(self, control: Control) -> bool:
        head = control.head
        if isinstance(head, Buffer):
            if not self._has_passed():
                return False
            head = self._number(head)
        if not control.is_loop:
            return self._parts(control.bodies[head])
        for _ in range(head):
            if not self._parts(control.bodies[0]):
                return False
            if control.goes_on and not self._has_passed():
                return False
            if control.goes_on and not self._number(control.goes_on):
                break
        return True

    def _array(self, buffer: Buffer, shape: Any, dtype: Any) -> Any:
        ndarray = self.device.xp.ndarray
        if buffer.block < FIRST_ARGUMENT:
            block = self.space.arena if buffer.block == ARENA else self.constants
            return ndarray(shape, dtype, block.data + buffer.offset)
        given = self.arrays[buffer.block - FIRST_ARGUMENT]
        is_whole = buffer.block - FIRST_ARGUMENT < self.arguments and given.dtype == dtype
        return given if is_whole else ndarray(shape, dtype, given.data)

    def _call(self, step: ForeignCall) -> bool:
        """Run a node that has no lowering, through CuPy or, if it is the host's, through NumPy."""

        def read(buffer: Buffer, operand: Operand) -> Any:
            value = OnDevice(self.device, self._array(buffer, operand.shape, operand.dtype))
            return value if step.what.recipe.device else operand.as_seen(on_host(value))

        if not self._has_passed() or (parts := step.what.run(step.operands, read)) is None:
            return False
        for buffer, form, part in zip(step.results, step.what.results, parts, strict=True):
            self._array(buffer, *form)[...] = self.device.cast(part, form[1])
        return True
