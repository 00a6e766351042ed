"""The primitives of control flow, and what they mean, in NumPy.

LOOP takes the most steps to run (an int64), the first value of each carried array, and then the
arrays that every step sees unchanged. Its `body` takes the number of the step (an int64, from 0)
and those same arrays. It gives whether to go on (a bool), and the next value of each carried
array. The loop gives the number of steps that ran, and the last value of each carried array.

BRANCH takes a bool, and the arrays that both of its `sides` take. It runs `sides[0]` if the bool is
false, and `sides[1]` if it is true, and gives that side's results.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from lazyad.errors import Location
from lazyad.graph.arrays import Shape
from lazyad.graph.handles import wrap
from lazyad.graph.nodes import Node
from lazyad.graph.record import apply, unpack
from lazyad.graph.subgraphs import (
    Form,
    Recording,
    Subgraph,
    as_node,
    as_scalar,
    staged,
    strongly_typed,
)
from lazyad.ops.declare import primitive

STEP, FLAG = Form((), np.dtype(np.int64)), Form((), np.dtype(bool))
#: The most steps of a loop that only its body ends.
UNBOUNDED = 1 << 62


def _forms(forms: Sequence[Form]) -> tuple[list[Shape], list[Any]]:
    return [form.shape for form in forms], [form.dtype for form in forms]


def _can_raise(*subgraphs: Subgraph) -> bool:
    return any(call.recipe.operator.can_raise for graph in subgraphs for call in graph.calls)


def _freshly_written(body: Subgraph) -> set[int]:
    """Return the carried arrays that a step leaves in memory which nothing else refers to."""
    first = len(body.parameters) + len(body.literals)
    written = {k for k, call in enumerate(body.calls, first) if call.recipe.operator.in_place}
    for recipe, inputs, _ in body.calls:
        is_element = recipe.operator.partial and recipe.shape == ()
        if not is_element or ... in recipe.params["index"]:
            written.difference_update(inputs)
    return {
        k for k, end in enumerate(body.outputs) if end in written and body.outputs.count(end) == 1
    }


def loop(
    steps: Any, *arrays: Any, body: Subgraph, bound: int, location: Location | None = None
) -> tuple[Any, ...]:
    """`bound` is known without the data: `steps` never exceeds it. It may be UNBOUNDED."""
    count = len(body.results) - 1
    carried, invariant, taken = list(arrays[:count]), arrays[count:], 0
    fresh = _freshly_written(body)
    while taken < steps:
        owned = fresh if taken else ()
        goes_on, *carried = body.run(np.int64(taken), *carried, *invariant, owned=owned)
        taken += 1
        if not goes_on:
            break
    return np.int64(taken), *carried


def branch(condition: Any, *arrays: Any, sides: tuple[Subgraph, Subgraph]) -> tuple[Any, ...]:
    return tuple(sides[bool(condition)].run(*arrays))


def unfilled(anchor: Any, *, shape: Shape, dtype: Any) -> Any:
    """An array whose elements mean nothing until they are written, such as a tape.

    `anchor` is any node that varies. It only keeps the array from being folded into a constant.
    """
    return np.zeros(shape, dtype)


def _infer_loop(*inputs: Node, body: Subgraph, **settings: Any) -> tuple[Any, Any]:
    return _forms([STEP, *body.results[1:]])


LOOP = primitive(loop, "loop", _infer_loop, can_raise=lambda *_, body, **__: _can_raise(body))
BRANCH = primitive(
    branch,
    "branch",
    lambda *inputs, sides: _forms(sides[0].results),
    can_raise=lambda *_, sides: _can_raise(*sides),
)
UNFILLED = primitive(
    unfilled, "unfilled", lambda anchor, shape, dtype: (shape, dtype), gives_array=True
)


def _on_one_device(forms: Iterable[Form]) -> list[Form]:
    """Put the floating forms on the device of any, as a host's constant is when it meets one."""
    forms = list(forms)
    device = next((form.device for form in forms if form.device), None)
    return [
        form._replace(device=form.device or device) if form.dtype.kind in "fc" else form
        for form in forms
    ]


def most_calls(graph: Subgraph) -> int:
    """Return a bound on the calls that one run of a subgraph makes."""

    def calls_of(settings: Mapping[str, Any]) -> int:
        inner = [settings.get("body"), settings.get("graph"), *settings.get("sides", ())]
        each = max((most_calls(part) for part in inner if isinstance(part, Subgraph)), default=0)
        return settings["bound"] * max(each, 1) if "body" in settings else max(each, 1)

    return sum(calls_of(call.recipe.params) for call in graph.calls)


def record_loop(
    steps: Any, step: Callable[..., Sequence[Any]], first: Sequence[Any], bound: int | None = None
) -> tuple[Any, ...]:
    """Record a loop whose body is `step(number, *carried) -> (goes_on, *carried)`."""
    first = list(map(strongly_typed, first))
    body, captured = staged(step, STEP, *_on_one_device(map(Form.of, first)))
    settings = {"body": body, "bound": int(steps) if bound is None else bound}
    steps = as_scalar(steps) if isinstance(steps, int) else strongly_typed(steps)
    return tuple(unpack(apply(LOOP, (steps, *first, *captured), settings)))


def record_branch(
    condition: Any, if_true: Callable[[], Sequence[Any]], if_false: Callable[[], Sequence[Any]]
) -> tuple[Any, ...]:
    """Record a branch between two functions, whose results have the same forms."""
    sides = []
    for function in if_false, if_true:
        with Recording() as recording:
            sides.append((recording, list(map(as_node, function()))))
    return joined_sides(condition, sides)


def joined_sides(
    condition: Any, sides: Sequence[tuple[Recording, Sequence[Node]]]
) -> tuple[Any, ...]:
    """Make a branch of two recordings and their results, the false side's first."""
    captured = list({n: None for side, results in sides for n in side.captured((), results)})
    subgraphs = tuple(side.close(captured, results) for side, results in sides)
    arrays = [strongly_typed(x) for x in (condition, *map(wrap, captured))]
    return tuple(unpack(apply(BRANCH, arrays, {"sides": subgraphs})))
