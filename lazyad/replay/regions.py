"""Eager calls of loops, branches and subgraphs, as compiled code.

A region's plan is kept by the structure of its subgraphs and the layout of its arrays, so each new
recording of the same loop finds the plan of the first. Whether a call is compiled depends on the
call alone and never on earlier ones, so that a value which is computed again has the same bits.
"""

from collections.abc import Callable, Hashable, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
from numpy import asarray, ndarray

from lazyad.graph.collector import without_collection
from lazyad.graph.devices import OnDevice
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import is_scalar, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.native import native
from lazyad.graph.nodes import leaf
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, unpack
from lazyad.graph.source_text import FunctionSource
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.subgraphs import Subgraph, as_node
from lazyad.ops.control.primitives import BRANCH, LOOP, most_calls
from lazyad.replay import limits
from lazyad.replay.driver import PlanCache, compile_graph, nodes_to_run, readable, write_run

Record = Callable[..., Sequence[Any]]


class _Region:
    """The plan of `record`, which makes calls on nodes, for arrays that are laid out as these."""

    @without_collection
    def __init__(self, record: Record, arrays: Sequence[Any]) -> None:
        source, scope = Source(may_share=False), Scope(is_staging=True)
        inputs = [leaf(array, source) for array in arrays]
        with modes(scope=scope, lazy=True, allowed=0):
            outputs = list(map(as_node, record(*map(wrap, inputs))))
        order = nodes_to_run(outputs, scope, lambda node: bool(node.sources))
        self.plan = compile_graph(inputs, outputs, order)
        self.scalars = [k for k, node in enumerate(outputs) if is_scalar(node)]
        #: A plan that hands a region back to Python would gain nothing, and end up here again.
        self.is_native = self.plan.summary.fallbacks.keys().isdisjoint((LOOP.name, BRANCH.name))

    def __call__(self, arrays: Sequence[Any]) -> list[Any] | None:
        results: list[Any] | None = self.plan(*map(asarray, arrays))
        if results is not None:
            for k in self.scalars:
                results[k] = results[k][()]
        return results


#: Each region counts its own failures, so that one which keeps failing is the only one given up.
Entry = tuple[_Region, PlanCache[None]]
plans = PlanCache[Entry]("regions")


def _entry(structure: Hashable, record: Record, arrays: Sequence[Any]) -> Entry | None:
    """Find or make the plan for readable arrays, unless NumPy has to do the work."""
    if errors_are_raised() or local.state.debugs or OnDevice in map(type, arrays):
        return None
    key = structure, *((type(a), a.shape, a.dtype, a.strides) for a in arrays)
    found = plans.find(key)
    entry = found[0] if found else (_Region(record, arrays), PlanCache("a loop or branch runs"))
    plans.prefer(key, entry)
    for older, _ in list(plans)[-limits.MOST_WORKSPACES - 1 : -limits.MOST_WORKSPACES]:
        older.plan.idle.clear()
    return entry if entry[0].is_native and not entry[1].obstacle else None


def _compiled(
    structure: Hashable,
    record: Record,
    meaning: Callable[[], Sequence[Any]],
    arrays: Sequence[Any],
    *,
    seeks_error: bool = True,
) -> Sequence[Any] | None:
    arrays = list(map(readable, arrays))
    if (entry := _entry(structure, record, arrays)) is None:
        return meaning()
    region, own = entry
    if (results := region(arrays)) is not None:
        own.replays += 1
    elif seeks_error:
        results = list(meaning())
        own.note_false_alarm()
    return results


def _call(
    operator: Operator, arrays: Sequence[Any], settings: Mapping[str, Any], *, seeks_error: bool
) -> tuple[Any, ...] | None:
    steps = int(arrays[0]) if operator is LOOP else 1
    subgraphs = [settings["body"]] if operator is LOOP else settings["sides"]
    if steps * max(1, *map(most_calls, subgraphs)) < limits.LEAST_REGION_CALLS:
        return tuple(operator.function(*arrays, **settings))
    # A loop that takes all the steps it may is compiled for that number, as it is under jit.
    fixed = [np.int64(arrays[0])] if operator is LOOP and steps == settings["bound"] else []
    kept = {name: setting for name, setting in settings.items() if name != "location"}
    results = _compiled(
        (operator, len(fixed), *sorted(kept.items())),
        lambda *nodes: unpack(apply(operator, (*fixed, *nodes), settings)),
        lambda: operator.function(*arrays, **settings),
        [a if hasattr(a, "dtype") else asarray(a)[()] for a in arrays[len(fixed) :]],
        seeks_error=seeks_error,
    )
    return None if results is None else tuple(results)


def attempt(
    operator: Operator, arrays: Sequence[Any], settings: Mapping[str, Any]
) -> tuple[Any, ...] | None:
    """Give a region's results, or None where it fails, without seeking NumPy's error."""
    try:
        return _call(operator, arrays, settings, seeks_error=False)
    except (ArithmeticError, IndexError, ValueError):  # it was short enough to be left to NumPy
        return None


def run(subgraph: Subgraph, *arrays: Any) -> Any:
    """Give what `subgraph.run` gives, by a plan."""
    return _compiled(subgraph, subgraph.inline, lambda: subgraph.run(*arrays), arrays)


def run_if_long(subgraph: Subgraph, *arrays: Any) -> Any:
    is_long = most_calls(subgraph) >= limits.LEAST_REGION_CALLS
    return run(subgraph, *arrays) if is_long else subgraph.run(*arrays)


def prepared(subgraph: Subgraph, *examples: Any) -> Callable[..., Any]:
    """Return `run` for this subgraph, with a shortcut for arrays that are laid out as these."""
    general = partial(run, subgraph)
    if (entry := _entry(subgraph, subgraph.inline, list(map(readable, examples)))) is None:
        return general
    (region, own), source = entry, FunctionSource()
    name, names = source.name, [f"a{k}" for k in range(len(examples))]
    fall_back = f"return {name(general)}({', '.join(names)})"
    operands = [
        a if type(example) is ndarray else f"{name(asarray)}({a})"
        for a, example in zip(names, examples, strict=True)
    ]
    source.lines.append(f"if {name(errors_are_raised)}(): {fall_back}")
    outputs = write_run(source, region.plan, operands, fall_back)
    results = (r + "[()]" * (k in region.scalars) for k, r in enumerate(outputs))
    source.lines += [f"{name(own)}.replays += 1", f"return [{', '.join(results)}]"]
    return source.build(", ".join(names))


def _forward(operator: Operator) -> Callable[..., Any]:
    return lambda *arrays, **settings: _call(operator, arrays, settings, seeks_error=True)


LOOP.forward, BRANCH.forward = _forward(LOOP), _forward(BRANCH)
vars(native).update(run=run, run_if_long=run_if_long, prepared=prepared, attempt=attempt)
