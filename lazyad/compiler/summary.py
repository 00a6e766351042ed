"""What a plan does, in words, for `explain`."""

from collections import Counter
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from lazyad.compiler.lowering.nodes import PythonCall
from lazyad.compiler.passes.assignments import ForeignCall, Repetition
from lazyad.compiler.passes.fusion import Nest
from lazyad.compiler.passes.tiling import Group, Step
from lazyad.errors import Location
from lazyad.graph.nodes import Node


class Summary(NamedTuple):
    #: By description: how often a kernel or a library's routine stands in the plan.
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


def _kernels(steps: Sequence[Step]) -> Iterator[str]:
    loop = ""
    for step in steps:
        if isinstance(step, Nest):
            yield loop + _described(step)
        elif isinstance(step, Group):
            yield from (f"{loop}in tiles, {_described(nest)}" for nest, _ in step.members)
        elif isinstance(step.what, Repetition):
            loop = "" if loop else f"in a loop of {step.what.steps} steps, "
        elif not isinstance(step.what, PythonCall):
            yield f"{loop}{step.what.name} on a stack of {step.what.repeats}"


def summarised(
    steps: Sequence[Step],
    calls: Sequence[ForeignCall],
    order: Sequence[Node],
    workspace: int,
    constants: int,
) -> Summary:
    recipes = [call.what.recipe for call in calls]
    fallbacks = (r.operator.name + (f" at {r.location}" if r.location else "") for r in recipes)
    guards = [
        (node.params.get("location", node.location), node.params.get("expected"))
        for node in order
        if node.is_guard
    ]
    return Summary(Counter(_kernels(steps)), Counter(fallbacks), guards, workspace, constants)
