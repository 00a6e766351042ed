"""Keeping cached outputs fresh.

A node is stale if a leaf that it depends on has changed since it was last checked, which the
ledger tells without a walk. A fresh node may still lack its output, because that was freed as dead
or donated to a write. `restore` then computes it again, so only a node with inputs may lose it.
"""

from collections.abc import Iterable, Mapping, Sequence
from functools import partial
from typing import Any, NamedTuple

from numpy import array, ndarray

from lazyad.errors import EmptyNodeError, Location, located
from lazyad.graph import guards
from lazyad.graph.arrays import copied, type_name
from lazyad.graph.debugging import checked
from lazyad.graph.devices import OnDevice
from lazyad.graph.leaves import exposure, notice_writes
from lazyad.graph.ledger import ledger, tick
from lazyad.graph.nodes import Annotation, Node, ancestors, describe
from lazyad.graph.state import local


class Recipe(NamedTuple):
    """What it takes to compute a node again, without the graph behind it."""

    operator: Any
    params: Mapping[str, Any]
    shape: Any
    dtype: Any
    location: Location | None
    device: Any

    @classmethod
    def of(cls, node: Node) -> "Recipe":
        return cls(node.operator, node.params, node.shape, node.dtype, node.location, node.device)


def forward_of(node: Node | Recipe, parents: Sequence[Node] = ()) -> Any:
    """Return the function that computes a node, on its device."""
    operator = node.operator
    forward = operator.forward
    if node.device is not None and operator.family != "call":  # each of its calls has a device
        forward = partial(node.device.run, operator)
    if local.state.debugs:
        return checked(node, getattr(node, "inputs", parents), forward)
    return forward


def _to_change(device: Any, base: Any) -> Any:
    return array(base) if device is None else OnDevice(device, device.place(base, copy=True))


def evaluate(node: Node | Recipe, values: Sequence[Any], *, is_donated: bool = False) -> Any:
    """Apply a node's operator to `values`. They stay as they are, but for a donated first one."""
    if node.operator.in_place and not is_donated:
        values = [_to_change(node.device, values[0]), *values[1:]]
    return checked_output(node, forward_of(node)(*values, **node.params))


def checked_output(node: Any, output: Any) -> Any:
    if node.operator.trusted and node.shape is not None:
        return output
    found = describe(output)
    if node.shape is None:
        node.shape, node.dtype = found
    elif found != (node.shape, node.dtype):
        was, now = type_name(node.shape, node.dtype), type_name(*found)
        raise guards.broken(f"{node.operator.name} gave {was}, and now gives {now}", node.location)
    return output


def run_partial(
    forward: Any, in_place: bool, base: Node, device: Any, values: list[Any], params: Any
) -> Any:
    """Read or write part of a buffer, at the cost of that part."""
    if not in_place:
        output = forward(*values, **params)
        if not (base.is_donatable and type(output) in (ndarray, OnDevice)):
            return output
        if type(output) is OnDevice or 2 * output.size < values[0].size:
            return copied(output)
        base.is_donatable = False  # one copy at the next write is cheaper than one at each read
        return output
    if not (base.is_donatable and base.device is device):
        base.is_donatable = False
        return forward(_to_change(device, values[0]), *values[1:], **params)
    output = forward(*values, **params)
    base.output = None
    return output


def _compute(node: Node) -> None:
    operator = node.operator
    if operator is None:
        raise _empty(node)
    values = [parent.output for parent in node.inputs]
    if operator.partial:
        base = node.inputs[0]
        base.is_donatable &= bool(base.inputs)
        output = run_partial(
            forward_of(node), operator.in_place, base, node.device, values, node.params
        )
        node.output = checked_output(node, output)
    else:
        node.output = evaluate(node, values)


def _empty(leaf: Node) -> EmptyNodeError:
    name = "" if leaf.name is None else f" {leaf.name!r}"
    if leaf.is_placeholder:
        remedy = "Run the graph with lazyad.evaluate(nodes, {placeholder: array})."
        return EmptyNodeError(located(f"the placeholder{name} has no value", remedy))
    remedy = "Assign to its .value or, if to_device has moved it since, build the graph again."
    return EmptyNodeError(located(f"the leaf{name} is empty", remedy))


def restore(node: Node) -> None:
    """Rebuild a cache that was freed, or whose buffer a later write took over."""
    for lost in ancestors([node], lambda parent: parent.output is None):
        for parent in lost.inputs:
            if parent.output is None:  # a write has just taken it again
                restore(parent)
        _compute(lost)


def recompute_stale(order: Iterable[Node]) -> None:
    """Compute, among nodes in program order, those that are older than something they rest on."""
    now = tick()
    for node in order:
        computed = node.computed
        stale = not computed
        for parent in node.inputs + node.guards:
            if parent.computed > computed:
                stale = True
        if stale:
            for parent in node.inputs:
                if parent.output is None:
                    restore(parent)
            _compute(node)
            node.computed = now
        node.checked = now


def may_be_stale(node: Node) -> bool:
    if not node.computed:
        return True
    return node.checked < ledger.last_change and ledger.changed_since(node.checked, node.sources)


def state_of(node: Node) -> str:
    """Return "empty", "stale", or "" for a fresh node."""
    if node.sources & exposure.bits:
        notice_writes(node.sources)
    if not node.computed:
        return "empty"
    replayed = max((run.moment for run in runs.get(node) or ()), default=0)
    stale = may_be_stale(node) and ledger.changed_since(replayed, node.sources)
    return "stale" if stale and node.inputs else ""


def refresh(node: Node) -> None:
    """Bring one node up to date, visiting as little of its graph as possible."""
    if node.sources & exposure.bits:
        notice_writes(node.sources)
    if not may_be_stale(node):
        node.checked = tick()
    elif node.replay is None or not node.replay.try_compiled(node):
        recompute_stale(ancestors([node], _needs_visit))
    if node.output is None:
        restore(node)


def _needs_visit(node: Node) -> bool:
    return may_be_stale(node) and (node.replay is None or not node.replay.try_compiled(node))


def refresh_all(root: Node) -> list[Node]:
    """Bring a whole graph up to date, also what a compiled replay skipped, and list its nodes."""
    if root.sources & exposure.bits:
        notice_writes(root.sources)
    order = ancestors([root], lambda node: node.sources)
    recompute_stale(order)
    return order


class Run:
    """The leaf values of a graph's latest compiled replay, from which any node's value follows."""

    __slots__ = ("is_current", "leaves", "moment", "values")

    def __init__(self, leaves: Sequence[Node]) -> None:
        self.moment = 0
        self.is_current = True
        self.leaves = leaves
        self.values: Sequence[Any] = ()


#: The compiled replays that stand in for a node's cache.
runs = Annotation[tuple[Run, ...]]("runs")


def cached_output(node: Node) -> Any:
    """Return the output as of the latest computation, however stale that is by now."""
    if node.sources & ledger.guarded:
        guards.note_use([node])
    run = max(runs.get(node) or (), key=lambda run: run.moment, default=None)
    if run is not None and run.moment > max(node.computed, node.checked):
        return _output_in(run, node)
    if not node.computed:
        if node.operator is None:
            raise _empty(node)
        raise EmptyNodeError(
            located("this node was recorded but never computed", "Call forward() on it first.")
        )
    if node.output is None:
        restore(node)
    return node.output


def _output_in(run: Run, wanted: Node) -> Any:
    """Compute a value that was fused away, and fill the older caches on the way."""
    known = dict(zip(run.leaves, run.values, strict=True))

    def is_unknown(node: Node) -> bool:
        return node not in known and (node.computed != run.moment or node.output is None)

    for node in ancestors([wanted], lambda node: node.inputs and is_unknown(node)):
        values = [known.get(parent, parent.output) for parent in node.inputs]
        known[node] = evaluate(node, values)
        if node.computed < run.moment and node.checked <= run.moment:
            node.output, node.computed, node.is_donatable = known[node], run.moment, False
    return known[wanted]
