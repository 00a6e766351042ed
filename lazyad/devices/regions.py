"""Eager loops, branches and other regions on a device. The host steers, and waits to do so.

A region's other settings are hints for its derivative and for the compiler, and change no result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.graph.cache import evaluate
from lazyad.graph.devices import Device, OnDevice, on_host
from lazyad.graph.subgraphs import Call, Subgraph
from lazyad.ops.control.pullbacks import passes


def _run(device: Device, subgraph: Subgraph, *arguments: Any) -> list[Any]:
    def step(call: Call, values: Sequence[Any]) -> Any:
        # What a body was recorded to do on the host may be handed a device's array at a later step.
        is_there = OnDevice in map(type, values)
        if call.recipe.operator.family in ("python", "scalar", "assume"):
            is_there, values = False, list(map(on_host, values))
        place = device if is_there else call.recipe.device
        return evaluate(call.recipe._replace(device=place), values)

    return subgraph.walk(arguments, step)


def _loop(device: Device, steps: Any, *arrays: Any, body: Subgraph, **hints: Any) -> list[Any]:
    count, steps = len(body.results) - 1, on_host(steps)
    carried, taken, goes_on = list(arrays[:count]), 0, True
    while taken < steps and on_host(goes_on):
        goes_on, *carried = _run(device, body, np.int64(taken), *carried, *arrays[count:])
        taken += 1
    return [np.int64(taken), *carried]


def _branch(device: Device, condition: Any, *arrays: Any, sides: Any, **hints: Any) -> list[Any]:
    return _run(device, sides[bool(on_host(condition))], *arrays)


def _call(device: Device, *arrays: Any, body: Subgraph, **hints: Any) -> list[Any]:
    return _run(device, body, *arrays)


def _pullback(device: Device, *arrays: Any, **settings: Any) -> list[Any]:
    forward, backward = passes(**settings)
    saved = _run(device, forward, *arrays[: len(forward.parameters)])
    return _run(device, backward, *arrays, *saved)


#: By family. Each gives a list of results, which may be the host's or the device's.
REGIONS: dict[str | None, Callable[..., list[Any]]] = {
    "loop": _loop,
    "branch": _branch,
    "call": _call,
    "pullback": _pullback,
}
