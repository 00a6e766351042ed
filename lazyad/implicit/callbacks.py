"""A solver's callback as a pure function of arrays, which can be run, recorded and differentiated.

Its last arguments stand for what the user's function closes over (see closures.py). A callback is
usually staged, as a subgraph. One that cannot be recorded without values is opaque: Python runs it
at every evaluation, and guards pin all that it uses, so it is only ever evaluated with the values
that it closes over.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np

from lazyad.errors import UnsupportedError, located, user_location
from lazyad.graph.arrays import same_bits
from lazyad.graph.cache import refresh
from lazyad.graph.handles import ArrayNode, as_operand, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.native import native
from lazyad.graph.nodes import Node, ancestors, leaf, number_type
from lazyad.graph.operators import user_rules
from lazyad.graph.record import apply
from lazyad.graph.rewriting import again, rewrite
from lazyad.graph.state import Scope, local, modes
from lazyad.graph.subgraphs import (
    AS_NUMBER,
    Form,
    Subgraph,
    as_node,
    staged,
)
from lazyad.graph.sweep import IDENTITY
from lazyad.implicit.derivatives import (
    Arrays,
    Function,
    has_node,
    linearized,
    mapped,
    pushed_by_transposing,
)
from lazyad.ops.tangents import inline_with_tangents

REAL = np.dtype(float)
SCALAR = Form((), REAL)
# So many calls through NumPy take about as long as compiling a small callback.
_CALLS_BEFORE_COMPILING = 10_000
_FEWEST_WORTH_COMPILING = 3


def isolated() -> Any:
    """Return a context in which what is recorded is no part of the caller's scope."""
    return modes(scope=Scope(), lazy=False, allowed=-1)


def value_of(array: Any) -> Any:
    """Return a node's fresh output, unguarded, and anything else as it is."""
    if not isinstance(array, ArrayNode):
        return array
    refresh(array.node)
    array.node.is_donatable = False
    return array.node.output


def varies(array: Any) -> bool:
    return isinstance(array, ArrayNode) and bool(array.node.sources & ledger.live)


class Callback(ABC):
    """A function from arrays to a list of arrays."""

    @abstractmethod
    def run(self, *arrays: Any) -> Arrays:
        """Compute the results, which the caller must not change."""

    @abstractmethod
    def inline(self, *arguments: Any) -> Arrays:
        """Record the function's calls on these nodes or arrays."""

    @abstractmethod
    def derived(self, make: Function, examples: Sequence[Any], *settings: Hashable) -> "Callback":
        """Return `make(self, *settings, *arguments)`, for arguments with the examples' forms."""

    @abstractmethod
    def over_rows(self, is_batched: Sequence[bool], *arguments: Any) -> Arrays:
        """Record the function on each row of the arguments that are batches."""

    def pushed(
        self, args: Sequence[Any], positions: Sequence[int], tangents: Sequence[Any]
    ) -> tuple[Any, Any]:
        """Record the one result, and its tangent for each row of the arguments' tangents."""
        return pushed_by_transposing(self.inline, args, positions, tangents)

    def verify(self) -> None:  # noqa: B027
        """Raise if it is no longer the function that the solver was given. Rules call this."""

    def __call__(self, *arguments: Any) -> Arrays:
        return self.inline(*arguments) if has_node(arguments) else self.run(*arguments)

    def derive(self, make: Function, settings: Sequence[Hashable], *arguments: Any) -> Arrays:
        """Call the function that `derived` gives."""
        return self.derived(make, arguments, *settings)(*arguments)


class Staged(Callback):
    """Equal subgraphs share one of these, and with it all that is derived from it or compiled."""

    def __init__(self, subgraph: Subgraph, constants: Sequence[Any] = ()) -> None:
        #: The subgraph's last parameters are the constants.
        self.subgraph, self.constants = subgraph, constants
        self._derived: dict[Hashable, Staged] = {}
        self._plan: Callable[..., Arrays] | None = None
        size = len(subgraph.calls)
        is_worth_it = size >= _FEWEST_WORTH_COMPILING and self.may_be_native
        self._runs_left = _CALLS_BEFORE_COMPILING // size if is_worth_it else -1

    @property
    def may_be_native(self) -> bool:
        """Tell that it calls neither a solver nor a foreign function, which Python has to run."""
        return all(c.recipe.operator.family not in (None, "solver") for c in self.subgraph.calls)

    @property
    def is_constant(self) -> bool:
        first = len(self.subgraph.parameters)
        return all(0 <= k - first < len(self.subgraph.literals) for k in self.subgraph.outputs)

    def run(self, *arrays: Any) -> Arrays:
        if not self._runs_left:
            return self.run_compiled(*arrays)
        self._runs_left -= 1
        return self.subgraph.run(*arrays, *self.constants)

    def run_compiled(self, *arrays: Any) -> Arrays:
        if self._plan is None:
            self._plan = native.prepared(self.subgraph, *arrays, *self.constants)
        return self._plan(*arrays, *self.constants)

    def inline(self, *arguments: Any) -> Arrays:
        return self.subgraph.inline(*arguments, *self.constants)

    def derived(self, make: Function, examples: Sequence[Any], *settings: Hashable) -> "Staged":
        forms = [(x.shape, x.dtype) for x in examples]
        key = make, settings, user_rules.version, *forms
        if (found := self._derived.get(key)) is None:
            with isolated():
                subgraph, captured = staged(
                    partial(make, self, *settings), *(Form(*form) for form in forms)
                )
            found = self._derived[key] = Staged(subgraph, list(map(value_of, captured)))
        return found

    def over_rows(self, is_batched: Sequence[bool], *arguments: Any) -> Arrays:
        def on_row(*rows: Any) -> Arrays:
            rest = iter(rows)
            return self.inline(*(next(rest) if b else x for x, b in zip(arguments, is_batched)))

        return mapped(on_row, *(x for x, b in zip(arguments, is_batched) if b))

    def pushed(
        self, args: Sequence[Any], positions: Sequence[int], tangents: Sequence[Any]
    ) -> tuple[Any, Any]:
        def along(*rows: Any) -> Arrays:
            given, chosen = [*args, *self.constants], dict(zip(positions, rows, strict=True))
            directions = [chosen.get(k) for k in range(len(given))]
            (result,), (tangent,) = inline_with_tangents(self.subgraph, given, directions)
            return [result, np.zeros(result.shape, result.dtype) if tangent is None else tangent]

        results, found = mapped(along, *tangents)
        return results[0], found


class _InPython(Callback):
    def __init__(self, function: Function, source: Callback | None = None) -> None:
        self.function, self.source = function, source

    def verify(self) -> None:
        if self.source:
            self.source.verify()

    def run(self, *arrays: Any) -> Arrays:
        with isolated():
            return [np.asarray(value_of(result))[()] for result in self.inline(*arrays)]

    def inline(self, *arguments: Any) -> Arrays:
        return list(self.function(*arguments))

    def derived(self, make: Function, examples: Sequence[Any], *settings: Hashable) -> Callback:
        return _InPython(partial(make, self, *settings), self)

    def over_rows(self, is_batched: Sequence[bool], *arguments: Any) -> Arrays:
        size = next(len(x) for x, b in zip(arguments, is_batched) if b)
        rows = [
            self.inline(*(x[k] if b else x for x, b in zip(arguments, is_batched)))
            for k in range(size)
        ]
        return [np.stack(column) for column in zip(*rows)]


@contextmanager
def _reopened(bits: int) -> Iterator[None]:
    """A gradient is swept after its level has closed, when calls on its nodes would be folded."""
    with ledger.lock:
        closed = bits & ~ledger.live
        ledger.live |= closed
    try:
        yield
    finally:
        with ledger.lock:
            ledger.live &= ~closed


class Opaque(_InPython):
    """A user's function that Python has to run. It learns what it captures as the solver runs."""

    def __init__(self, function: Function, count: int) -> None:
        super().__init__(function)
        self.count, self.location = count, user_location()
        self.nodes: dict[Node, None] = {}
        self.is_complete = False
        self._levels = self._runs = 0
        #: Some arguments and their results, by which a change of the function is noticed.
        self._witnesses: list[tuple[Arrays, Arrays]] = []

    def traced(self, *given: Any) -> tuple[Arrays, list[Node]]:
        """Call the function. Return its results, and the calls behind them and its decisions."""
        own = [apply(IDENTITY, (x,)) if isinstance(x, ArrayNode) else np.array(x) for x in given]
        known = {x.node for x in own if isinstance(x, ArrayNode)}
        # Every call rests on this, so that none forgets its inputs, as it would under jvp.
        scope, anchor = Scope(), leaf(True, Source(may_share=False))
        scope.guards, started = (anchor,), tick()
        known.add(anchor)
        with _reopened(self._levels), modes(scope=scope):
            results = list(self.function(*own))
            roots = [*(x.node for x in results if isinstance(x, ArrayNode)), *scope.guards]
            results = [wrap(x.node) if isinstance(x, ArrayNode) else x for x in results]
            order = ancestors(
                [root for root in roots if root.serial > started], lambda n: n.serial > started
            )
            for node in (*roots, *(parent for call in order for parent in call.inputs)):
                if node.serial < started and node.sources & ledger.live and node not in known:
                    self._capture(node)
        return results, order

    def _capture(self, node: Node) -> None:
        if node not in self.nodes and self.is_complete:
            raise self._changed()
        self.nodes[node] = None
        self._levels |= node.sources & ledger.live

    def _changed(self) -> Exception:
        return UnsupportedError(
            located(
                "this solver's callback has to be run again for the gradient, but what it closes "
                "over has changed since",
                "Pass what changes through `args`, or leave it as it is after the solve.",
                self.location,
            )
        )

    def run(self, *arrays: Any) -> Arrays:
        with isolated():
            results = [np.array(value_of(x))[()] for x in self.traced(*arrays[: self.count])[0]]
        self._runs += 1
        if not self.is_complete and self._runs**0.5 % 1 == 0:
            self._witnesses.append((list(map(np.array, arrays[: self.count])), results))
        return results

    def inline(self, *arguments: Any) -> Arrays:
        results, order = self.traced(*arguments[: self.count])
        given = {
            node: x if number_type(node) is None else apply(AS_NUMBER, (x,))
            for node, x in zip(self.nodes, arguments[self.count :])
        }
        decided = [node.inputs[0] for node in order if node.is_guard]
        calls = [node for node in order if node.inputs and not node.is_guard]
        found = rewrite([*map(as_node, results), *decided], given, again, as_operand, calls)
        if scope := local.state.scope:  # what Python has decided counts, though nothing uses it
            scope.effects += [x.node for x in found[len(results) :] if isinstance(x, ArrayNode)]
        return [x if hasattr(x, "dtype") else np.asarray(x)[()] for x in found[: len(results)]]

    def verify(self) -> None:
        if not all(node.sources for node in self.nodes):
            raise self._changed()
        for arguments, expected in self._witnesses[:: 1 + len(self._witnesses) // 16]:
            if not all(map(same_bits, self.run(*arguments), expected)):
                raise self._changed()


def pulled_back(f: Callback, positions: Sequence[int], cotangent: Any, *args: Any) -> Arrays:
    """For `derived`: the cotangents of the chosen arguments of a callback with one result."""
    return list(linearized(f.inline, args, positions)[1](cotangent))


def by_rows(f: Callback, is_batched: Sequence[bool], *args: Any) -> Arrays:
    """For `derived`: the results for each row of the arguments that are batches."""
    return f.over_rows(is_batched, *args)
