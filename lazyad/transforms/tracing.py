"""Running a jitted function on nodes, and deciding whether a replay would do the same.

The trace is the call: its result goes to the caller. Only a function that has changed nothing
outside is ever started a second time.
"""

from collections.abc import Callable
from operator import is_
from typing import Any, NamedTuple
from weakref import ref

import numpy as np
from numpy import ndarray

from lazyad.errors import located
from lazyad.frontend import alias, scoped
from lazyad.frontend.watch import Watch
from lazyad.graph.cache import refresh
from lazyad.graph.collector import with_young_collections, without_collection
from lazyad.graph.escapes import make_escapes_constant
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.overlap import any_overlap
from lazyad.graph.record import plain
from lazyad.graph.source_text import MISS
from lazyad.graph.state import Scope, modes, restoring_modes
from lazyad.graph.subgraphs import Subgraph
from lazyad.graph.trees import flatten, unflatten
from lazyad.ops.aliasing import ReadOnlyError
from lazyad.replay import limits
from lazyad.replay.driver import compile_graph, nodes_to_run, rounding_may_explain
from lazyad.replay.warning_checks import warning_checks
from lazyad.transforms.arguments import Arguments, is_array
from lazyad.transforms.borrowing import BorrowedArrays, as_value
from lazyad.transforms.random_replay import Draws
from lazyad.transforms.results import Results
from lazyad.transforms.settling import Settler, paired_containers
from lazyad.transforms.versions import Assumptions, Version

# The functions of these modules have no side effects.
_PURE = ("numpy.", "lazyad.ops.")


class Outcome(NamedTuple):
    """A call's result, and a version or else the reason that there is none."""

    #: MISS if the function has to be called again, on the arguments themselves.
    result: Any
    version: Version | None = None
    obstacle: str | None = None
    #: The obstacle may be a cache that is now full, so another trace is worth trying.
    may_pass: bool = False
    #: The result is the plan's.
    is_compiled: bool = False
    #: The plan declined the very call that it was made from, with no reason to.
    is_false_alarm: bool = False


class _TooLong(BaseException):
    """Ends a trace. It is no Exception, so that the traced function does not catch it."""


class _Trace:
    def __init__(self, function: Callable[..., Any], arguments: Arguments) -> None:
        self.function, self.arguments = function, arguments
        self.watch = Watch(function, *arguments.static_objects())
        self.data_tests = arguments.data_tests()
        self.borrowed, self.started = BorrowedArrays(), tick()
        self.scope = Scope(is_staging=True, frees_dead=True)
        self.scope.nodes_left = limits.LARGEST_GRAPH
        self.scope.level = Source(may_share=False)
        #: What the function is given. An array that was passed twice is one node.
        self.leaves, self.inputs = list(arguments.leaves), list[Node]()
        handles: dict[int, Any] = {}
        for k in arguments.traced:
            given, node = arguments.given[k], leaf(as_value(self.leaves[k]), self.scope.level)
            self.inputs.append(node)
            self.leaves[k] = self.borrowed.add(given, wrap(node))
            if is_array(given):
                self.leaves[k] = handles.setdefault(id(given), self.leaves[k])
                alias(given, self.leaves[k])
        self.scope.recorded = list(map(ref, self.inputs))
        self.first_nodes = {k: self.leaves[k].node for k in arguments.arrays}
        self.call = unflatten(arguments.outline, self.leaves)
        self.containers = list(paired_containers(self.call, arguments.call))

    def run(self) -> None:
        (args, kwargs), given = self.call, self.arguments.given
        self.scope.when_full = self._when_full
        try:
            with modes(scope=self.scope, lazy=False, allowed=-1):
                with self.watch.recording():
                    self.returned = scoped(self.function)(*args, **kwargs)
                arrays = {k: self.leaves[k] for k in self.first_nodes}
                self.written = [k for k, a in arrays.items() if a.node is not self.first_nodes[k]]
                self.outside = self.watch.arrays
                self.foreign = self.outside + [given[k] for k in self.arguments.data_arrays()]
                # Taking a view's node may record a last read, so this is part of the trace.
                self.results = Results(self.returned, arrays, self.written, self.foreign)
                self.checks = warning_checks(self.scope.may_warn, self.inputs, self.results.outputs)
        finally:
            self.scope.level.close()
            self.scope.when_full = None

    def _when_full(self, scope: Scope) -> None:
        # A function that has changed something cannot be started again, and has to run on.
        if not self.side_effect():
            raise _TooLong
        scope.obstacle = _too_long()

    def side_effect(self) -> tuple[str, bool] | None:
        """Tell what the function has changed, and whether that looks like a cache being filled."""
        given = self.arguments.given
        if not all(is_unchanged(given[k]) for k, is_unchanged in self.data_tests.items()):
            return "it changes a table, records, dates or text that it is given", False
        with Draws(self.scope.draws).undone():
            return self.watch.first_change()

    def changes_containers(self) -> bool:
        leaves, outline = flatten(self.call)
        return outline != self.arguments.outline or not all(map(is_, leaves, self.leaves))

    def check_writes(self) -> bool:
        """Raise if the writes cannot be made. Tell whether they would show in outside arrays."""
        given, written = self.arguments.given, set(self.written)
        targets = [given[k] for k in self.written]
        if any(isinstance(a, ndarray) and not a.flags.writeable for a in targets):
            cause = "the function writes to an argument that is read-only"
            raise ReadOnlyError(located(cause, "Pass a copy of it."))
        if any_overlap(targets, [given[k] for k in self.arguments.arrays if k not in written]):
            cause = "the function writes to an argument that overlaps another argument"
            raise ReadOnlyError(located(cause, "Pass a copy of one of them."))
        return bool(targets) and any_overlap(targets, self.foreign)

    def eager_result(self, *, settles: bool = False) -> Any:
        """Finish the call with the values that the trace has computed."""
        for node in self.scope.effects:
            if not node.computed:
                refresh(node)
        kept: list[Any] = []

        def array_for(item: Any) -> Any:
            if item.node.active & ledger.live:
                kept.append(item)
                return item
            return plain(item)

        values = [array_for(wrap(node)) for node in self.results.outputs]
        values = [x if isinstance(x, ArrayNode) or is_array(x) else np.asarray(x) for x in values]
        values[: len(self.written)] = map(plain, values[: len(self.written)])
        given = self.arguments.given
        if settles:
            originals = {id(copy): original for copy, original in self.containers}
            originals |= {id(self.leaves[k]): given[k] for k in self.arguments.traced}
            settle = Settler(originals, array_for)
            settle(self.call)
            result = settle(self.returned)
        self.borrowed.end(kept, self.started)
        made = self.results.made_from(given, values)
        return result if settles else made

    def nodes(self) -> list[Node]:
        """List what a plan computes. What an earlier transform left behind is a constant."""

        def varies(node: Node) -> bool:
            return node.serial > self.started or bool(node.sources & ledger.live)

        return nodes_to_run([*self.results.outputs, *self.checks], self.scope, varies)


def _too_long() -> str:
    return f"its trace has more than {limits.LARGEST_GRAPH} nodes"


@restoring_modes
@with_young_collections
def trace_call(function: Callable[..., Any], arguments: Arguments) -> Outcome:
    trace = _Trace(function, arguments)
    scope, outcome = trace.scope, _outcome(trace)
    del trace
    if outcome.version is None:  # only a side effect can keep a node
        scope.may_warn.clear()
        make_escapes_constant(scope)
    return outcome


def _outcome(trace: _Trace) -> Outcome:
    try:
        trace.run()
    except _TooLong:
        Draws(trace.scope.draws).undo()
        return Outcome(MISS, obstacle=_too_long())
    draws, change = Draws(trace.scope.draws), trace.side_effect()
    may_repeat = not (change or trace.scope.obstacle)
    if trace.check_writes():
        cause = "it writes to an argument that it also reaches from outside"
        if not may_repeat:
            raise ReadOnlyError(located(f"jit cannot run the function: {cause}", "Pass a copy."))
        draws.undo()
        return Outcome(MISS, obstacle=cause)
    if opaque := trace.results.opaque:
        cause = f"it returns a {opaque.__name__}, which may hide arrays"
        if not may_repeat:
            return Outcome(trace.eager_result(settles=True), obstacle=cause)
        draws.undo()
        return Outcome(MISS, obstacle=cause)
    if trace.changes_containers():
        cause = "it changes a list, dict or dataclass that it is given"
        return Outcome(trace.eager_result(settles=True), obstacle=cause)
    obstacle, may_pass = change or (trace.scope.obstacle or draws.obstacle(trace.watch), False)
    if any(node.active & ledger.live for node in trace.results.outputs):
        obstacle = "its result depends on a Variable (pass that as an array, or use stop_gradient)"
    if obstacle:
        return Outcome(trace.eager_result(), None, obstacle, may_pass)
    return _compiled(trace, draws)


def _calls_user(call: Any) -> bool:
    """Tell whether a node, or a call in a subgraph of it, runs a function of the user's."""
    if not call.operator.trusted:
        module = f"{getattr(call.operator.function, '__module__', '')}."
        return call.operator.family != "guard" and not module.startswith(_PURE)
    graphs = [x for x in flatten(dict(call.params))[0] if isinstance(x, Subgraph)]
    return any(_calls_user(inner.recipe) for graph in graphs for inner in graph.calls)


@without_collection
def _compiled(trace: _Trace, draws: Draws) -> Outcome:
    order = trace.nodes()
    outer = [node for node in order if not node.inputs and node.sources & ledger.live]
    plan = compile_graph([*trace.inputs, *outer, *draws.leaves], trace.results.outputs, order)
    assumed = Assumptions(
        trace.arguments, trace.data_tests, trace.written, trace.watch, trace.outside
    )
    version = Version(assumed, outer, draws.methods, plan, trace.results)
    if draws.leaves:
        version.replay = draws.around(version.replay)
    if plan.calls_python and any(_calls_user(node) for node in order if node.inputs):
        return Outcome(trace.eager_result(), version)  # a user's op must not run twice
    # The plan's own result repeats to the last bit, and getting it shows that the plan works.
    with draws.undone():
        result = version.replay(*trace.arguments.call)
    if result is not MISS:
        return Outcome(result, version, is_compiled=True)
    has_reason = bool(trace.checks) or rounding_may_explain(plan)
    return Outcome(trace.eager_result(), version, is_false_alarm=not has_reason)
