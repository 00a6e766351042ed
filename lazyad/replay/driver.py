"""The one driver of plans, for jit, evaluate, hot graphs and regions.

A plan is a compiled graph. It either gives the graph's results or declines: its arguments lie
differently in memory, a guard does not hold, or a call would raise. Whoever ran it then does the
work eagerly, which gives the right result or NumPy's own exception.

That fallback would also hide a plan that declines for no reason. So the owner of a plan tells its
cache whenever eager mode had no trouble with what the plan declined. The test suite fails on the
first such case, and a user is warned once the cases repeat.
"""

import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, Generic, TypeVar

from numpy import asarray, empty, ndarray

from lazyad.errors import UncompiledWarning, user_location
from lazyad.graph.arrays import as_numeric
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.operators import user_rules
from lazyad.graph.source_text import FunctionSource
from lazyad.replay.limits import MOST_BRANCHES, MOST_FALSE_ALARMS, MOST_VERSIONS

Entry = TypeVar("Entry")

#: The owners of the latest plans that declined what eager mode then computed.
false_alarms: deque[str] = deque(maxlen=64)


def compile_graph(inputs: Sequence[Node], outputs: Sequence[Node], order: Sequence[Node]) -> Any:
    """Return a plan for the nodes in `order`, of which guards and calls that can raise all run.

    The plan takes arrays that lie in memory as the inputs' values do. It returns a list of new
    arrays, or None if it declines.
    """
    from lazyad.compiler.plans import compile_plan  # loads LLVM

    return compile_plan(inputs, outputs, order)


def nodes_to_run(
    outputs: Sequence[Node], scope: Any, varies: Callable[[Node], bool] = bool
) -> list[Node]:
    """List what gives the outputs, and all that a scope has recorded that may end the program."""
    return ancestors(filter(varies, [*outputs, *scope.guards, *scope.effects]), varies)


def readable(value: Any) -> Any:
    """Return a value as it is, or a copy if it is an array that compiled code could not read."""
    if not isinstance(value, ndarray):
        return value
    array = as_numeric(value, copy=False)
    is_readable = array.flags.aligned and not any(step % array.itemsize for step in array.strides)
    return array if is_readable else array.copy("K")


def rounding_may_explain(plan: Any) -> bool:
    """Tell whether a plan guards a float, which it may round otherwise than NumPy does."""
    return any(asarray(read).dtype.kind in "fc" for _, read in plan.summary.guards)


def write_run(
    source: FunctionSource, plan: Any, operands: Sequence[str], on_decline: str
) -> list[str]:
    """Add lines that do what calling the plan does, only quicker. Return the results' variables."""
    outputs = [f"r{k}" for k in range(len(plan.results))]
    if plan.device:
        source.lines += [
            f"results = {source.name(plan)}({', '.join(operands)})",
            f"if results is None: {on_decline}",
            f"[{', '.join(outputs)}] = results",
        ]
        return outputs
    for output, (shape, dtype) in zip(outputs, plan.results):
        source.lines.append(f"{output} = {source.name(empty)}({shape}, {source.name(dtype)})")
    source.lines += [
        f"try: space = {source.name(plan.idle)}.pop()",
        f"except IndexError: space = {source.name(plan.new_workspace)}()",
        f"status = {source.name(plan.run)}({', '.join(['space', *operands, *outputs])})",
        f"{source.name(plan.idle)}.append(space)",
        f"if status: {on_decline}",
    ]
    return outputs


class PlanCache(Generic[Entry]):
    """One owner's plans, by key. Those of one key differ in their guards; the latest used is first.

    It is bounded, and is emptied when a user registers a gradient rule.
    """

    def __init__(self, owner: str) -> None:
        #: Completes the sentence "... uncompiled".
        self.owner = owner
        self.plans: OrderedDict[Hashable, list[Entry]] = OrderedDict()
        self.rules = user_rules.version
        #: Why the owner has stopped compiling, if it has.
        self.obstacle: str | None = None
        #: How many calls a plan has answered. The owner counts them.
        self.replays = 0
        self._false_alarms = self._replays_seen = 0
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[Entry]:
        return (entry for entries in list(self.plans.values()) for entry in entries)

    def is_outdated(self) -> bool:
        return self.rules != user_rules.version

    def find(self, key: Hashable) -> Sequence[Entry]:
        if self.is_outdated():
            self.clear()
        return self.plans.get(key, ())

    def prefer(self, key: Hashable, entry: Entry) -> None:
        """Keep an entry as the first to try, at the expense of those that have waited longest."""
        with self._lock:
            others = [other for other in self.plans.pop(key, ()) if other is not entry]
            self.plans[key] = [entry, *others][:MOST_BRANCHES]
            while sum(map(len, self.plans.values())) > MOST_VERSIONS:
                self.plans.popitem(last=False)

    def clear(self) -> None:
        self.plans, self.rules = OrderedDict(), user_rules.version

    def note_false_alarm(self) -> None:
        """Count a plan that declined what eager mode then computed with no trouble."""
        false_alarms.append(self.owner)
        excused, self._replays_seen = self.replays - self._replays_seen, self.replays
        self._false_alarms = max(self._false_alarms - excused, 0) + 1
        if self._false_alarms >= MOST_FALSE_ALARMS:
            self.give_up(
                "its compiled code keeps failing on values that NumPy accepts (unless those are "
                "inf or NaN, this is a fault in lazyad: please report it)"
            )

    def give_up(self, reason: str) -> None:
        was_compiled, self.obstacle = self.obstacle is None, self.obstacle or reason
        self.clear()
        if was_compiled:
            file, line, _ = user_location()
            message = f"{self.owner} uncompiled, because {reason}"
            warnings.warn_explicit(message, UncompiledWarning, file, line)
