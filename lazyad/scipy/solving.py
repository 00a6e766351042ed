"""What the replacements of SciPy's solvers share: noticing nodes, and results that are read late.

A replacement first runs SciPy's own solver, and watches the callbacks. It turns to the rule only
when one of them, or an argument, turns out to depend on a node.
"""

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache, wraps
from typing import Any

import numpy as np

from lazyad.dispatch.exits import decisions
from lazyad.dispatch.replacements import replaces
from lazyad.frontend.promotion import PROMOTED
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.record import apply, plain
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import AS_NUMBER, Form
from lazyad.implicit.callbacks import varies
from lazyad.implicit.closures import Closure, closed, in_scope, with_fallback
from lazyad.implicit.hosted import items_in, nodes_in, pinned, replaced, run_hosted, solution_marker
from lazyad.ops.declare import no_derivative
from lazyad.ops.joining import as_array

Function = Callable[..., Any]
Arguments = dict[str, Any]
FLAG = Form((), np.dtype(bool))
_ARRAYS = ArrayNode, np.ndarray, np.generic
#: The arguments that SciPy converts to arrays.
_DATA = {"x0", "y0", "p0", "t", "t_eval", "ydata", "sigma"}


class _Involved(BaseException):
    """A callback has used a node. It is no Exception, so that SciPy does not catch it."""


def _watched(function: Function) -> Function:
    """Run a callback as it is, for as long as it touches no node."""
    careful, scope = in_scope(function), local.state.scope
    # The first call shows what the function uses, and a trace has to see all that it reads.
    is_plain, may_be_plain = False, not (session.watches or session.interpreter or PROMOTED)

    @wraps(function)
    def watched(*args: Any, **kwargs: Any) -> Any:
        nonlocal is_plain, may_be_plain
        if is_plain:
            before = tick()
            try:
                result = function(*args, **kwargs)
                if tick() == before + 1 and not isinstance(result, ArrayNode):
                    return result
            except Exception:  # if it is the function's own, it is raised again below
                pass
            may_be_plain = False
        guards, decided = scope and scope.guards, decisions.count
        result = careful(*args, **kwargs)
        has_decided = decisions.count > decided or (scope and scope.guards) is not guards
        if has_decided or any(varies(unlabelled(x)) for x in items_in(result)):
            raise _Involved
        is_plain = may_be_plain
        return replaced(plain, result)

    for name in ("terminal", "direction"):  # of an event
        if hasattr(function, name):
            setattr(watched, name, getattr(function, name))
    return watched


def _opened(item: Any) -> Any:
    """Return the contents of one of SciPy's Bounds or constraints, and anything else as it is."""
    is_holder = type(item).__name__ in ("Bounds", "LinearConstraint", "NonlinearConstraint")
    return dict(vars(item)) if is_holder else item


def _unwrapped(item: Any, *, watches: bool) -> Any:
    if (contents := _opened(item)) is not item:
        copy = object.__new__(type(item))
        vars(copy).update(replaced(lambda x: _unwrapped(x, watches=watches), contents))
        return copy
    is_callback = watches and callable(item) and not inspect.isclass(item)
    return _watched(item) if is_callback else plain(item)


def solver_rule(*originals: Function, callbacks: str) -> Callable[[Function], Function]:
    """Let `rule(original, arguments)` take the calls of SciPy's solvers that involve a node.

    `callbacks` names the arguments that are, or hold, the functions that define the problem.
    """

    def declare(rule: Function) -> Function:
        for original in originals:
            replaces(original)(_replacement(original, rule, callbacks.split()))
        return rule

    return declare


def _replacement(original: Function, rule: Function, callbacks: Sequence[str]) -> Function:
    signature = inspect.signature(original)
    open_ended = [p.name for p in signature.parameters.values() if p.kind is p.VAR_KEYWORD]

    def replacement(*args: Any, **kwargs: Any) -> Any:
        arguments = dict(signature.bind(*args, **kwargs).arguments)
        for name in open_ended:
            arguments |= arguments.pop(name, {})
        arguments.pop("workers", None)  # neither a watched nor a recorded callback pickles
        for name in arguments.keys() & _DATA:
            arguments[name] = unlabelled(arguments[name])
        items = items_in(replaced(_opened, arguments))
        if not any(map(varies, items)):
            given = dict(arguments)
            for name, value in arguments.items():
                is_callback = name in callbacks
                if is_callback or any(isinstance(x, ArrayNode) for x in items_in(_opened(value))):
                    given[name] = replaced(lambda x: _unwrapped(x, watches=is_callback), value)  # noqa: B023
            try:
                return original(**given)
            except _Involved:
                pass
        return with_fallback(lambda: rule(original, dict(arguments)))

    replacement.__name__ = original.__name__
    return replacement


def as_tuple(args: Any) -> tuple[Any, ...]:
    """Read `args` as most of SciPy's solvers do."""
    return args if isinstance(args, tuple) else (args,)


def unlabelled(data: Any) -> Any:
    """Return a column or a labelled array as the array that SciPy would make of it."""
    is_labelled = hasattr(data, "__array__") and not isinstance(data, _ARRAYS)
    return in_scope(np.asarray)(data) if is_labelled else data


def with_args(function: Function, args: Any, kwargs: Mapping[str, Any] | None = None) -> Function:
    """Return the user's callback as a function of what the solver varies."""
    run = in_scope(function)
    return lambda *given: replaced(unlabelled, run(*given, *args, **(kwargs or {})))


def closure_of(function: Function, *forms: Form, count: int = 1) -> Closure:
    """Close a callback that returns an array, or a sequence of `count` of them."""

    def results(*given: Any) -> list[Any]:
        found = function(*given)
        return [as_array(part) for part in (found[:count] if count > 1 else [found])]

    return closed(results, *forms, is_users=True)


def for_scipy(bound: Function) -> Function:
    """Let a closure's results be what SciPy expects, and its own to change."""

    def callback(*given: Any) -> Any:
        found = [np.array(x) if type(x) is np.ndarray else x for x in bound(*given)]
        return found[0] if len(found) == 1 else tuple(found)

    return callback


def as_python_float(x: Any) -> Any:
    return apply(AS_NUMBER, (x,)) if isinstance(x, ArrayNode) else x.item()


def byproduct(value: Any, *inputs: Any, what: str) -> Any:
    return value


def _refuse(*_: Any, what: str) -> Any:
    return no_derivative(f"{what}, which comes from a solver's iterations")()


_BYPRODUCT = solution_marker(byproduct, _refuse)
#: The fields of a result that are guarded one by one. Reading any other pins all inputs.
_GUARDED = "success converged status flag message nit iterations nfev njev nhev function_calls nlu"
_POSITIONS = {name: k for k, name in enumerate(_GUARDED.split())}


class Run:
    """A run of one of SciPy's solvers as a node, and the rest of what SciPy reports about it.

    `solve(data)` returns arrays of these forms, and a mapping of fields.
    """

    def __init__(self, solve: Function, data: Any, forms: Sequence[Form]) -> None:
        latest: list[Mapping[str, Any]] = []

        def run(data: Any) -> tuple[Any, ...]:
            *arrays, fields = solve(data)
            latest[:] = [fields]
            return *arrays, [zlib.crc32(repr(fields.get(name)).encode()) for name in _POSITIONS]

        digests = Form((len(_POSITIONS),), np.dtype(np.int64))
        *self.outputs, self._digests = run_hosted(run, data, [*forms, digests])
        self._latest, self._inputs = latest, nodes_in(data)
        self.anchors: Sequence[Any] = self.outputs[:1]

    def names(self) -> list[str]:
        """List the fields, which depend on the method alone."""
        if not self._latest:
            pinned(self._digests)
        return list(self._latest[0])

    def field(self, name: str) -> Any:
        """Return a field, and guard what is recorded next against another value of it."""
        for node in [self._digests[_POSITIONS[name]]] if name in _POSITIONS else self._inputs:
            pinned(node)
        value = self._latest[0][name]
        is_inexact = isinstance(value, float | np.ndarray) and np.result_type(value).kind in "fc"
        if is_inexact and name not in _POSITIONS and any(map(varies, self.anchors)):
            return apply(_BYPRODUCT, (value, *self.anchors), {"what": f"the result's {name}"})
        return value


class _Deferred(dict[str, Any]):
    """A result whose fields are worked out when they are read, since a read may add a guard."""

    _names: Callable[[], Sequence[str]]
    _field: Callable[[str], Any]

    def __missing__(self, name: str) -> Any:
        if name not in self:
            raise KeyError(name)
        self[name] = value = self._field(name)
        return value

    def keys(self) -> Any:
        return dict.fromkeys([*self._names(), *super().keys()]).keys()

    def __contains__(self, name: object) -> bool:
        is_special = isinstance(name, str) and name.startswith("_")
        return super().__contains__(name) or (not is_special and name in self.keys())

    def __iter__(self) -> Iterator[str]:
        yield from self.keys()

    def __len__(self) -> int:
        return len(self.keys())

    def get(self, name: str, default: Any = None) -> Any:
        return self[name] if name in self else default  # noqa: SIM401

    def items(self) -> Any:
        return {name: self[name] for name in self}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def copy(self) -> dict[str, Any]:
        return dict(self.items())


@cache
def _deferred_kind(kind: type) -> type:
    return type(kind.__name__, (_Deferred, kind), {"__module__": kind.__module__})


def as_now(function: Function) -> Function:
    """Return a function that records as it would at this moment, whenever it is called."""
    settings = {"allowed": local.state.allowed, "lazy": local.state.lazy}

    def later(*args: Any) -> Any:
        with modes(**settings):
            return function(*args)

    return later


def deferred(kind: type, names: Callable[[], Sequence[str]], field: Function, **known: Any) -> Any:
    """Return one of SciPy's results, with the fields that are not known taken from `field`."""
    result: Any = dict.__new__(_deferred_kind(kind))
    dict.update(result, known)
    vars(result).update(_names=names, _field=as_now(field))
    return result


def result_of(run: Run, kind: type, makers: Mapping[str, Function], **known: Any) -> Any:
    """Return a run's result. `makers` compute the fields that are functions of the solution."""

    def field(name: str) -> Any:
        return makers[name]() if name in makers else run.field(name)

    # The makers must not see what the caller writes to the solution.
    known = {name: np.copy(x) if np.ndim(x) else x for name, x in known.items()}
    return deferred(kind, run.names, field, **known)
