"""Choosing the backend that compiles a graph. Each is loaded when it is first needed."""

from collections.abc import Sequence
from typing import Any

from lazyad.compiler.locking import compiling
from lazyad.errors import DeviceError
from lazyad.graph.devices import devices_seen
from lazyad.graph.nodes import Node


def compile_plan(inputs: Sequence[Node], outputs: Sequence[Node], order: Sequence[Node]) -> Any:
    """Return a plan for arguments that lie in memory as the inputs' present values do."""
    with compiling:
        return _plan(inputs, outputs, order)


def _plan(inputs: Sequence[Node], outputs: Sequence[Node], order: Sequence[Node]) -> Any:
    examples = [node.output for node in inputs]
    nodes = (*inputs, *outputs, *order) if devices_seen.any else ()
    devices = {node.device for node in nodes} | {p.device for node in nodes for p in node.inputs}
    if not (devices := devices - {None}):
        from lazyad.compiler.cpu.plan import Plan

        return Plan(inputs, examples, outputs, order)
    if len(devices) > 1:
        raise DeviceError("a compiled graph runs on one GPU, and this one uses several")
    from lazyad.compiler.cuda.plan import CudaPlan

    return CudaPlan(devices.pop(), inputs, examples, outputs, order)
