"""What a plan does, in words, for `explain`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lazyad.compiler.ir.steps import Control, ForeignCall, flattened
from lazyad.compiler.lowering.calls import PythonCall
from lazyad.compiler.passes.fusion import Nest
from lazyad.compiler.passes.tiling import Group, Step
from lazyad.errors import Location
from lazyad.graph.nodes import Node


class Summary(NamedTuple):
    #: By description: how often a kernel, a library's routine or a loop stands in the plan.
    kernels: Counter[str]
    #: The same for the calls that go back to Python.
    fallbacks: Counter[str]
    #: The line of each guard, and what was read there.
    guards: list[tuple[Location, Any]]
    #: In bytes.
    workspace: int
    constants: int


def _described(nest: Nest) -> str:
    ops = {op: None for part in nest.assignments for op in part.ops}
    for part in nest.assignments:
        op, _, _, fold, *_ = part.statements[0]
        ops |= {} if op == "store" and not fold else {f"{fold}.{op}" if fold else op: None}
    return f"over {' x '.join(map(str, nest.extents)) or 'scalars'}: {', '.join(ops) or 'copy'}"


def _loop(loop: Control) -> str:
    is_fixed = isinstance(loop.head, int) and loop.goes_on is None
    steps = f"{loop.head} steps" if is_fixed else "as many steps as the data ask for"
    steps = f"{loop.head} chunks, on threads" if loop.is_shared else steps
    steps += ", which are independent" * (loop.sums is not None)
    return f"a loop of {steps}" + (f" at {loop.location}" if loop.location else "")


def _kernels(steps: Sequence[Step], within: str = "") -> Iterator[str]:
    """What lies inside a loop or a branch is indented."""
    for step in steps:
        if isinstance(step, Nest):
            yield within + _described(step)
        elif isinstance(step, Group):
            yield from (f"{within}in tiles, {_described(nest)}" for nest, _ in step.members)
        elif isinstance(step, Control):
            yield within + (_loop(step) if step.is_loop else "a branch")
            for body in step.bodies:
                yield from _kernels(body, within + "  ")
        elif isinstance(step, ForeignCall) and not isinstance(step.what, PythonCall):
            yield f"{within}{step.what.name} on a stack of {step.what.repeats}"


def summarised(
    steps: Sequence[Step], order: Sequence[Node], workspace: int, constants: int
) -> Summary:
    calls = [step.what for step in flattened(steps) if isinstance(step, ForeignCall)]
    recipes = [call.recipe for call in calls if isinstance(call, PythonCall)]
    fallbacks = (r.operator.name + (f" at {r.location}" if r.location else "") for r in recipes)
    guards = [
        (node.params.get("location", node.location), node.params.get("expected"))
        for node in order
        if node.is_guard
    ]
    return Summary(Counter(_kernels(steps)), Counter(fallbacks), guards, workspace, constants)
