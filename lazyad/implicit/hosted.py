"""A solver's run as one node, which Python computes on plain arrays and which passes no gradient.

The derivative is attached to its result afterwards, by what the result has to satisfy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from lazyad.errors import Location, SolverError, UnsupportedError, located
from lazyad.graph.arrays import read_only
from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import Operator
from lazyad.graph.record import apply, call, read, unpack
from lazyad.graph.state import local
from lazyad.graph.subgraphs import Form
from lazyad.implicit.closures import Closure
from lazyad.implicit.derivatives import has_node
from lazyad.ops.declare import like_first, primitive

Function = Callable[..., Any]


def no_gradient(name: str, cause: str, remedy: str, location: Location) -> SolverError:
    return SolverError(located(f"cannot differentiate {name}: {cause}", remedy, location))


def solver(
    *arrays: Any, run: Function, settings: Sequence[Any], forms: Sequence[Form], is_effect: bool
) -> tuple[Any, ...]:
    state = local.state
    before = state.scope, state.lazy
    state.scope, state.lazy = None, False
    try:
        results = run(*settings, *arrays)
    finally:
        state.scope, state.lazy = before
    return tuple(
        [np.array(x, form.dtype).reshape(form.shape)[()] for x, form in zip(results, forms)]
    )


def _for_each_row(
    run: Function, settings: Sequence[Any], is_batched: Sequence[bool], count: int, *arrays: Any
) -> list[Any]:
    size = next(len(x) for x, b in zip(arrays, is_batched) if b)
    rows = [
        run(*settings, *(x[k] if b else x for x, b in zip(arrays, is_batched))) for k in range(size)
    ]
    return [[np.ravel(row[k]) for row in rows] for k in range(count)]


def _batch_rule(
    is_batched: Sequence[bool],
    size: int,
    *arrays: Any,
    run: Function,
    settings: Sequence[Any],
    forms: Sequence[Form],
    is_effect: bool,
) -> tuple[Any, ...]:
    rows = [Form((size, *form.shape), form.dtype) for form in forms]
    each = run, settings, tuple(is_batched), len(forms)
    return hosted(_for_each_row, each, rows, *arrays, is_effect=is_effect)


SOLVER = primitive(
    solver,
    "solver",
    lambda *_, forms, **__: ([form.shape for form in forms], [form.dtype for form in forms]),
    batch_rule=_batch_rule,
    can_raise=lambda *_, is_effect, **__: is_effect,
)


def hosted(
    run: Function,
    settings: Sequence[Any],
    forms: Sequence[Form],
    *arrays: Any,
    is_effect: bool = False,
) -> tuple[Any, ...]:
    """Record `run(*settings, *arrays)`, whose results have these forms.

    With `is_effect` it runs even if nothing uses them, since the user would see its exceptions.
    """
    params = {"run": run, "settings": tuple(settings), "forms": tuple(forms)}
    if not has_node(arrays):
        return solver(*arrays, **params, is_effect=is_effect)  # type: ignore[arg-type]
    if any(isinstance(x, ArrayNode) and x.node.device for x in arrays):
        remedy = "Move its inputs to the CPU, with .to_device('cpu')."
        raise UnsupportedError(located("solvers run on the CPU only", remedy))
    return tuple(unpack(apply(SOLVER, arrays, params | {"is_effect": is_effect})))


def replaced(change: Function, data: Any) -> Any:
    """Rebuild lists, tuples and dicts with everything else in them changed."""
    if type(data) in (list, tuple):
        return type(data)([replaced(change, item) for item in data])
    if type(data) is dict:
        return {key: replaced(change, item) for key, item in data.items()}
    return change(data)


def items_in(data: Any) -> list[Any]:
    found: list[Any] = []
    replaced(found.append, data)
    return found


class Bound:
    """A closure with values for what it captures: a function of plain arrays."""

    def __init__(self, run: Function, forms: Sequence[Form], captured: Sequence[Any]) -> None:
        self.run, self.forms, self.captured = run, forms, captured

    def __call__(self, *arguments: Any) -> Any:
        return self.run(*map(_as_form, arguments, self.forms), *self.captured)


def _as_form(x: Any, form: Form) -> Any:
    if type(x) is float and not form.shape:
        return form.dtype.type(x)
    x = np.asarray(x, form.dtype)
    return x if x.shape == form.shape != () else x.reshape(form.shape)[()]


class _Slot:
    """Stands for a node, or for a closure and its `count` nodes, in data that must hold none."""

    def __init__(self, count: int, fill: Function) -> None:
        self.count, self.fill = count, fill


def _slot(item: Any) -> Any:
    if isinstance(item, Closure):
        count = 0 if item.is_opaque else len(item.captured)
        return _Slot(count, partial(Bound, item.callback.run, item.forms))
    if isinstance(item, ArrayNode):
        return _Slot(1, lambda values: read_only(values[0]))
    return np.array(item) if type(item) is np.ndarray else item


class _Job:
    def __init__(self, function: Function, data: Any) -> None:
        self.function, self.data = function, replaced(_slot, data)

    def __call__(self, *values: Any) -> Any:
        rest = iter(values)

        def filled(item: Any) -> Any:
            is_slot = isinstance(item, _Slot)
            return item.fill([next(rest) for _ in range(item.count)]) if is_slot else item

        return self.function(replaced(filled, self.data))


def nodes_in(data: Any) -> list[Any]:
    """List the nodes in the data, with those that its recorded closures capture."""
    found = []
    for item in items_in(data):
        if isinstance(item, Closure) and not item.is_opaque:
            found += item.captured
        elif isinstance(item, ArrayNode):
            found.append(item)
    return found


def pinned(array: Any) -> Any:
    """Return a node's value, on which everything that is recorded next then rests."""
    return read(array, outside_too=True)


def run_pinned(function: Function, data: Any) -> Any:
    """Call `function(data)` now, with a value for each node and a `Bound` for each closure."""
    return _Job(function, data)(*map(pinned, nodes_in(data)))


def run_hosted(
    function: Function, data: Any, forms: Sequence[Form], *, is_effect: bool = True
) -> tuple[Any, ...]:
    """Record what `run_pinned` computes, unless a closure is opaque."""
    job, arrays = _Job(function, data), nodes_in(data)
    opaque = [item for item in items_in(data) if isinstance(item, Closure) and item.is_opaque]
    arrays = list(map(pinned, arrays)) if opaque else arrays
    results = hosted(job, (), forms, *arrays, is_effect=is_effect)
    for closure in opaque:
        closure.complete()
    return results


def is_active(*arrays: Any) -> bool:
    """Tell whether a gradient may reach any of the arrays."""
    return any(isinstance(x, ArrayNode) and x.node.active & local.state.allowed for x in arrays)


def solution_marker(function: Function, rule: Function) -> Operator:
    """Declare the identity on a solver's result, with a rule for the solver's inputs."""

    def row_by_row(is_batched: Sequence[bool], size: int, *arrays: Any, **params: Any) -> Any:
        rows = ([x[k] if b else x for x, b in zip(arrays, is_batched)] for k in range(size))
        return np.stack([call(operator, *row, **params) for row in rows]) if size else arrays[0]

    operator = primitive(function, "identity", like_first, region_rule=rule, batch_rule=row_by_row)
    return operator
