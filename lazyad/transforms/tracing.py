"""Running a jitted function on nodes, and deciding whether a replay would do the same."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import is_
from typing import Any, NamedTuple

from numpy import generic, ndarray
from numpy.random import bit_generator

from lazyad.compiler.plans import compile_plan
from lazyad.dispatch.scope import around
from lazyad.graph.collector import without_collection
from lazyad.graph.devices import device_of
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.record import plain
from lazyad.graph.source_text import MISS
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.trees import flatten, unflatten
from lazyad.ops.aliasing import node_of
from lazyad.replay import limits
from lazyad.transforms.arguments import IMMUTABLE, Arguments
from lazyad.transforms.borrowing import BorrowedArrays, as_value
from lazyad.transforms.random_replay import Draws
from lazyad.transforms.versions import Results, Version
from lazyad.transforms.watch import Watch


class Outcome(NamedTuple):
    """A call's result, and a version or else the reason that there is none."""

    #: MISS if the function has to be called again, on the arguments themselves.
    result: Any
    version: Version | None = None
    obstacle: str | None = None
    #: The obstacle may be a cache that is now full, so another trace is worth trying.
    may_pass: bool = False


# NumPy's own source of seeds, and then one replacement for each other trace that is running.
_entropy_sources: list[Callable[[int], int]] = []


@contextmanager
def _entropy_noticed() -> Iterator[None]:
    """Notice a generator with no seed. All of NumPy's get theirs from this one name."""

    def randbits(count: int) -> int:
        if scope := local.state.scope:
            scope.obstacle = "it makes a random generator with no seed"
        return original(count)

    names = vars(bit_generator)
    with ledger.lock:
        _entropy_sources.append(names["randbits"])
        original, names["randbits"] = _entropy_sources[0], randbits
    try:
        yield
    finally:
        with ledger.lock:
            names["randbits"] = _entropy_sources.pop()


def _is_array(item: Any) -> bool:
    is_plain = type(item) is ndarray or isinstance(item, generic)
    return (
        isinstance(item, ArrayNode)
        or (is_plain and item.dtype.kind in "fiubc")
        or bool(device_of(item))
    )


class _TooLong(BaseException):
    """Ends a trace. It is no Exception, so that the traced function does not catch it."""


class _Trace:
    def __init__(self, function: Callable[..., Any], arguments: Arguments, when_full: Any) -> None:
        self.arguments, self.borrowings, self.started = arguments, BorrowedArrays(), tick()
        self.scope, level = Scope(is_staging=True, prunes=True), Source(may_share=False)
        self.scope.nodes_left, self.scope.when_full = limits.LARGEST_GRAPH, when_full
        self.scope.level = level
        self.leaves = leaves = list(arguments.leaves)
        for k in arguments.traced:
            leaves[k] = self.borrowings.add(
                arguments.given[k], wrap(leaf(as_value(leaves[k]), level))
            )
        self.inputs = [leaves[k].node for k in arguments.traced]
        self.call = args, kwargs = unflatten(arguments.outline, leaves)
        try:
            with modes(scope=self.scope, lazy=False, allowed=-1):
                with around(function), _entropy_noticed():
                    self.returned, outline = flatten(function(*args, **kwargs))
                # Taking a view's node may record a last read.
                found = [node_of(item) if _is_array(item) else item for item in self.returned]
        finally:
            level.close()
        changed = {id(array) for array in self.borrowings.written()}
        written = {id(leaves[k]): k for k in arguments.traced if id(leaves[k]) in changed}
        same = {n: written[id(item)] for n, item in enumerate(self.returned) if id(item) in written}
        self.results = Results(found, outline, list(written.values()), same)
        self.outputs = [item for item in found if isinstance(item, Node)]
        self.outputs += [leaves[k].node for k in written.values()]

    def why_it_misleads(self) -> str | None:
        """Tell what the function did that only a call on the real arguments would show."""
        leaves, outline = flatten(self.call)
        if outline != self.arguments.outline or not all(map(is_, leaves, self.leaves)):
            return "it changes a list, dict or dataclass that it is given"
        for item in self.results.leaves:
            if not isinstance(item, (Node, *IMMUTABLE)):
                return f"it returns a {type(item).__name__}, which may hide arrays"
        return None

    def eager_result(self) -> Any:
        def carries_gradient(item: Any) -> bool:
            return isinstance(item, ArrayNode) and bool(item.node.active & ledger.live)

        found = [item if carries_gradient(item) else plain(item) for item in self.returned]
        self.borrowings.end(found, self.started)
        given = self.arguments.given
        for k, contents in [(k, plain(self.leaves[k])) for k in self.results.written]:
            given[k][...] = contents
        for position, k in self.results.returned.items():
            found[position] = given[k]
        return unflatten(self.results.outline, found)

    def nodes(self) -> list[Node]:
        """List what a plan computes. What an earlier transform left behind is a constant."""

        def varies(node: Node) -> bool:
            return node.serial > self.started or bool(node.sources & ledger.live)

        return ancestors(filter(varies, [*self.outputs, *self.scope.guards]), varies)


@without_collection
def trace_call(function: Callable[..., Any], arguments: Arguments) -> Outcome:
    watch = Watch(function, arguments.static_objects())
    too_long = f"its trace has more than {limits.LARGEST_GRAPH} nodes"

    def when_full(scope: Scope) -> None:
        # A function that has changed something cannot be started again, and has to run on.
        if not watch.first_change():
            raise _TooLong
        scope.obstacle = too_long

    try:
        trace = _Trace(function, arguments, when_full)
    except _TooLong:
        return Outcome(MISS, obstacle=too_long)
    if obstacle := trace.why_it_misleads():
        return Outcome(MISS, obstacle=obstacle)
    order = trace.nodes()
    draws = Draws(trace.scope.draws)
    with draws.undone():
        obstacle, may_pass = watch.first_change() or (trace.scope.obstacle, False)
    obstacle = obstacle or draws.obstacle(watch)
    if any(node.active & ledger.live for node in trace.outputs):
        obstacle = "its result depends on a Variable (pass that as an array, or use stop_gradient)"
    if obstacle:
        return Outcome(trace.eager_result(), None, obstacle, may_pass)
    outer = [node for node in order if not node.inputs and node.sources & ledger.live]
    inputs = [*trace.inputs, *outer, *draws.leaves]
    plan = compile_plan(inputs, trace.outputs, order)
    version = Version(arguments, watch, outer, draws.methods, plan, trace.results)
    if draws.leaves:
        version.replay = draws.around(version.replay)
    # The plan's own result repeats to the last bit, but a user's op must not run twice.
    result = MISS if plan.calls_python or draws.leaves else version(arguments)
    return Outcome(trace.eager_result() if result is MISS else result, version)
