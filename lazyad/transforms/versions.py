"""One trace of a jitted function: recording it, and the function that replays it."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from types import MethodType
from typing import Any, NamedTuple

import numpy as np
from numpy import generic, ndarray
from numpy.random import bit_generator

from lazyad.compiler.plan import Plan, is_native
from lazyad.dispatch.scope import around
from lazyad.graph.arrays import as_numeric
from lazyad.graph.handles import ArrayNode, is_scalar, wrap
from lazyad.graph.leaves import notice_writes
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.state import Scope, local, modes
from lazyad.ops.aliasing import node_of
from lazyad.transforms.borrowing import Loans, plain
from lazyad.transforms.contents import is_table, unchanged_test
from lazyad.transforms.limits import LARGEST_GRAPH
from lazyad.transforms.source import MISS, FunctionSource
from lazyad.transforms.trees import Outline, container, flatten, unflatten
from lazyad.transforms.watch import Watch, is_equivalent

_IMMUTABLE = (int, float, complex, str, bytes, np.dtype, type, slice, range)
Replay = Callable[[tuple[Any, ...], dict[str, Any]], Any]


class Arguments:
    """A call's arguments, taken apart. Arrays and floats are traced, and all else is static."""

    def __init__(self, args: Any, kwargs: dict[str, Any], is_static: Callable[[Any], bool]) -> None:
        self.given, self.outline = flatten((args, kwargs))
        static: list[bool] = []
        for key, value in (*enumerate(args), *kwargs.items()):
            static += [is_static(key)] * len(flatten(value)[0])
        self.traced = [k for k, item in enumerate(self.given) if not static[k] and _is_traced(item)]
        self.leaves = list(self.given)
        for k in self.traced:
            if isinstance(self.given[k], ndarray):
                array = as_numeric(self.given[k], copy=False)
                self.leaves[k] = array if is_native(array) else array.copy()
        keys: list[Any] = [_static_key(item) for item in self.leaves]
        for k in self.traced:
            item = self.leaves[k]
            keys[k] = (
                (item.shape, item.strides, item.dtype.type) if type(item) is ndarray else type(item)
            )
        self.key = self.outline, tuple(keys)

    def replayed_by(self, replay: Replay, written: Sequence[int]) -> Any:
        result = replay(*unflatten(self.outline, self.leaves))
        for k in written if result is not MISS else ():
            if not np.may_share_memory(self.given[k], self.leaves[k]):
                self.given[k][...] = self.leaves[k]
        return result


def _is_traced(item: Any) -> bool:
    return (
        type(item) is float
        or isinstance(item, ndarray)
        or (isinstance(item, generic) and item.dtype.kind in "fiubc")
    )


def _static_key(item: Any) -> Any:
    if isinstance(item, (*_IMMUTABLE, generic)):
        return type(item), repr(item)
    if is_table(item):
        return type(item), item.shape
    return (id(item.__self__), item.__func__) if type(item) is MethodType else id(item)


class Version(NamedTuple):
    replay: Replay
    #: The positions of the arguments' leaves that the function writes to.
    written: Sequence[int]
    plan: Plan


class Outcome(NamedTuple):
    """What a trace gave: the call's result, and a version or else the reason that there is none."""

    result: Any
    version: Version | None = None
    obstacle: str | None = None
    #: The obstacle may be a cache that is now full, so another trace is worth trying.
    may_pass: bool = False


def _noticing(randbits: Callable[[int], int]) -> Callable[[int], int]:
    def fresh_entropy(bits: int) -> int:
        if scope := local.state.scope:
            scope.obstacle = "it makes a random generator with no seed"
        return randbits(bits)

    return fresh_entropy


@contextlib.contextmanager
def _entropy_noticed() -> Iterator[None]:
    """All of NumPy's generators take a missing seed from this one name."""
    names = vars(bit_generator)
    with ledger.lock:
        _tracers.append(names["randbits"])
        names["randbits"] = _noticing(_tracers[0])
    try:
        yield
    finally:
        with ledger.lock:
            names["randbits"] = _tracers.pop()


_tracers: list[Any] = []


def trace_call(function: Callable[..., Any], arguments: Arguments) -> Outcome:
    """Run the function on nodes, and compile what it did if a replay would do the same."""
    traced = set(arguments.traced)
    watch = Watch(
        [
            function,
            *(
                item
                for k, item in enumerate(arguments.leaves)
                if k not in traced and not is_table(item)
            ),
        ]
    )
    level, scope, loans, started = Source(may_share=False), Scope(sealed=True), Loans(), tick()
    leaves = list(arguments.leaves)
    for k in arguments.traced:
        leaves[k] = loans.add(arguments.given[k], wrap(leaf(leaves[k], level)))
    inputs = [leaves[k].node for k in arguments.traced]
    args, kwargs = unflatten(arguments.outline, leaves)
    try:
        with modes(scope=scope, lazy=False, allowed=-1), around(function), _entropy_noticed():
            results, outline = flatten(function(*args, **kwargs))
            changed = [array for _, array in loans.written()]
            written = [k for k in arguments.traced if any(leaves[k] is array for array in changed)]
            arrays = [r for r in results if isinstance(r, ArrayNode | ndarray | generic)]
            outputs = [node_of(array) for array in arrays if _is_numeric(array)]
            outputs += [leaves[k].node for k in written]
    finally:
        level.close()

    after, after_outline = flatten((args, kwargs))
    if after_outline != arguments.outline or not all(
        a is b for a, b in zip(after, leaves, strict=True)
    ):
        return Outcome(MISS, obstacle="it changes a list, dict or dataclass that it is given")
    for result in results:
        if not (_is_numeric(result) or isinstance(result, _IMMUTABLE)):
            return Outcome(
                MISS, obstacle=f"it returns a {type(result).__name__}, which may hide arrays"
            )

    def eager_result() -> Any:
        found = [
            r if isinstance(r, ArrayNode) and r.node.active & ledger.live else plain(r)
            for r in results
        ]
        loans.end(found, started)
        for k, contents in [(k, plain(leaves[k])) for k in written]:
            arguments.given[k][...] = contents
            found = [
                arguments.given[k] if r is leaves[k] else f
                for r, f in zip(results, found, strict=True)
            ]
        return unflatten(outline, found)

    order = ancestors([*outputs, *scope.guards])
    obstacle, may_pass = watch.first_change() or (scope.obstacle, False)
    if any(node.active & ledger.live for node in outputs):
        obstacle = "its result depends on a Variable (pass that as an array, or use stop_gradient)"
    elif len(order) > LARGEST_GRAPH:
        obstacle = f"its trace has {len(order)} nodes, and the limit is {LARGEST_GRAPH}"
    if obstacle:
        return Outcome(eager_result(), None, obstacle, may_pass)

    outer = [node for node in order if not node.inputs and node.sources & ledger.live]
    plan = Plan(
        [*inputs, *outer], [np.asarray(node.output) for node in (*inputs, *outer)], outputs, order
    )
    returned = [next((k for k in written if leaves[k] is r), None) for r in results]
    replay = _write_replay(
        arguments, watch, outer, plan, written, _Results(results, outline, returned)
    )
    version = Version(replay, written, plan)
    # The plan's own result repeats to the last bit, but users' functions must not run twice.
    result = MISS if plan.calls_python else arguments.replayed_by(replay, written)
    return Outcome(eager_result() if result is MISS else result, version)


def _is_numeric(item: Any) -> bool:
    return isinstance(item, ArrayNode) or (
        (type(item) is ndarray or isinstance(item, generic)) and item.dtype.kind in "fiubc"
    )


class _Results(NamedTuple):
    leaves: Sequence[Any]
    outline: Outline
    #: For each leaf, the argument that it is, if the function returns one that it wrote to.
    arguments: Sequence[int | None]


def _write_unpacking(
    source: FunctionSource, outline: Outline, variable: str, leaves: list[str]
) -> None:
    """Add lines that check a container's form and give each item a variable."""
    if outline is None:
        leaves.append(variable)
        return
    kind, keys, children = outline
    items = [f"{variable}_{k}" for k in range(len(children))]
    if kind is type(None):
        test, values = "False", ""
    elif keys is None:
        test, values = f"len({variable}) != {len(items)}", variable
    elif issubclass(kind, dict):
        test, values = (
            f"tuple({variable}) != {source.name(keys)}" if keys else variable,
            f"{variable}.values()",
        )
    else:
        values = f"{source.name(_fields)}({variable}, {source.name(keys)})"
        test = f"{values} is None"
    is_known = variable in ("a_0", "a_1")
    source.lines.append(
        f"if {'' if is_known else f'type({variable}) is not {source.name(kind)} or '}{test}: return MISS"
    )
    source.lines += [f"{', '.join(items)}, = {values}"] if items else []
    for child, item in zip(children, items, strict=True):
        _write_unpacking(source, child, item, leaves)


def _fields(instance: Any, names: tuple[str, ...]) -> list[Any] | None:
    if not set(getattr(instance, "__dict__", ())) <= set(names) or not all(
        hasattr(instance, n) for n in names
    ):
        return None
    return [getattr(instance, name) for name in names]


def _write_packing(source: FunctionSource, outline: Outline, leaves: Iterator[str]) -> str:
    if outline is None:
        return next(leaves)
    kind, keys, children = outline
    items = "".join(f"{_write_packing(source, child, leaves)}, " for child in children)
    if kind in (tuple, list):
        return f"({items})" if kind is tuple else f"[{items}]"
    return f"{source.name(container)}({source.name(kind)}, {source.name(keys)}, ({items}))"


def _current_values(leaves: Sequence[Node]) -> list[Any]:
    for node in leaves:
        if node.sources & ledger.exposed:
            notice_writes(node.sources)
    return [node.output for node in leaves]


def _may_overlap(written: Sequence[Any], arrays: Sequence[Any]) -> bool:
    return any(
        not w.flags.writeable or sum(np.shares_memory(w, a) for a in arrays) > 1 for w in written
    )


def _write_replay(
    arguments: Arguments,
    watch: Watch,
    outer: Sequence[Node],
    plan: Plan,
    written: Sequence[int],
    results: _Results,
) -> Replay:
    """Write the whole of a call as one flat function, since a small plan runs in under a microsecond."""
    source, variables = FunctionSource(), list[str]()
    name, lines = source.name, source.lines
    source.values |= {
        "MISS": MISS,
        "empty": np.empty,
        "asarray": np.asarray,
        "idle": plan.idle,
        "run": plan.run,
    }
    assert arguments.outline is not None
    for k, part in enumerate(arguments.outline[2]):
        _write_unpacking(source, part, f"a_{k}", variables)
    operands, traced = [], set(arguments.traced)
    for k, (variable, item) in enumerate(zip(variables, arguments.leaves, strict=True)):
        if k not in traced:
            test = (
                f"{name(unchanged_test(item))}({variable})"
                if is_table(item)
                else f"{variable} is {name(item)} or {name(is_equivalent)}({variable}, {name(item)})"
            )
            lines.append(f"if not ({test}): return MISS")
        elif type(item) is ndarray:
            operands.append(variable)  # the plan checks arrays itself
        else:
            lines.append(f"if type({variable}) is not {name(type(item))}: return MISS")
            operands.append(f"asarray({variable})")
    watch.write_tests(source, "return MISS")
    if outer:
        operands.append(f"*{name(_current_values)}({name(outer)})")
    outputs = [f"r{k}" for k in range(len(plan.results))]
    lines += [
        f"{r} = empty({shape}, {name(dtype)})"
        for r, (shape, dtype) in zip(outputs, plan.results, strict=True)
    ]
    lines += ["try: space = idle.pop()", f"except IndexError: space = {name(plan.new_workspace)}()"]
    lines += [
        f"status = run({', '.join(['space', *operands, *outputs])})",
        "idle.append(space)",
        "if status: return MISS",
    ]
    if written:
        targets = [variables[k] for k in written]
        arrays = [variables[k] for k in arguments.traced if type(arguments.leaves[k]) is ndarray]
        lines.append(
            f"if {name(_may_overlap)}([{', '.join(targets)}], [{', '.join(arrays)}]): return MISS"
        )
        lines += [
            f"{target}[...] = {r}"
            for target, r in zip(targets, outputs[-len(written) :], strict=True)
        ]
    returned, remaining = [], iter(outputs)
    for item, argument in zip(results.leaves, results.arguments, strict=True):
        if not _is_numeric(item):
            returned.append(name(item))
            continue
        node, r = node_of(item), next(remaining)
        form = "float({})" if type(node.output) is float else "{}[()]" if is_scalar(node) else "{}"
        returned.append(form.format(r) if argument is None else variables[argument])
    lines.append(f"return {_write_packing(source, results.outline, iter(returned))}")
    return source.build("a_0, a_1")
