"""`jit`: trace a function once, and replay the trace as native code for as long as it holds."""

import inspect
import threading
import warnings
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from lazyad.dispatch.scope import around
from lazyad.errors import UncompiledWarning
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import user_rules
from lazyad.graph.source_text import MISS
from lazyad.graph.state import local
from lazyad.graph.trees import flatten
from lazyad.replay.limits import MOST_ARGUMENTS, MOST_BRANCHES, MOST_VERSIONS
from lazyad.transforms.retracing import why_traced
from lazyad.transforms.transformed import transform

Function = Callable[..., Any]
# A trace costs this many replays' worth of credit: for new kinds of argument, and for known ones.
_NEW_TRACE, _RETRACE = 2, 4
_CREDIT = _NEW_TRACE * MOST_VERSIONS


def _no_version(args: Any, kwargs: Any) -> Any:
    return MISS


class _Jitted:
    def __init__(self, function: Function, static: set[Any]) -> None:
        self.function, self.static = function, static
        #: The replay that fitted last.
        self.recent: Function = _no_version
        self.versions: OrderedDict[Any, list[Any]] = OrderedDict()
        self.rules = user_rules.version
        self.replays = self.debt = 0
        self.may_fill_cache = True
        #: Why it runs uncompiled, if it does, and the number and the reason of its latest traces.
        self.obstacle: str | None = None
        self.traces: deque[tuple[int, str]] = deque(maxlen=MOST_VERSIONS)
        self.lock = threading.Lock()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: Any) -> Any:
        """Handle every call but a plain replay of the most recent version."""
        if local.state.scope or any(isinstance(x, ArrayNode) for x in flatten((args, kwargs))[0]):
            with around(self.function, prunes=False):
                return self.function(*args, **kwargs)
        if self.obstacle or errors_are_raised():
            return self.function(*args, **kwargs)
        # Imported here because they load LLVM.
        from lazyad.transforms.arguments import Arguments
        from lazyad.transforms.tracing import trace_call

        if self.rules != user_rules.version:
            self.versions, self.recent, self.rules = OrderedDict(), _no_version, user_rules.version
        static = self.static | {k + len(args) for k in self.static if isinstance(k, int) and k < 0}
        arguments = Arguments(args, kwargs, static)
        is_as_given = all(a is b for a, b in zip(arguments.given, arguments.leaves, strict=True))
        for version in self.versions.get(arguments.key, ()):
            if version.replay is tried and is_as_given:
                continue
            if (result := version(arguments)) is not MISS:
                self.replays += 1
                self._prefer(arguments.key, version)
                return result
        if len(arguments.traced) > MOST_ARGUMENTS:
            self._give_up(
                f"it is given over {MOST_ARGUMENTS} arrays and floats (pass lists as arrays)"
            )
            return self.function(*args, **kwargs)
        result, version, obstacle, may_pass = trace_call(self.function, arguments)
        alike, latest = self.versions.get(arguments.key, []), [*self.versions.values()][-1:]
        reason = why_traced(arguments.kinds(), alike, latest[0] if latest else [], version)
        self.traces.append((self.traces[-1][0] + 1 if self.traces else 1, reason))
        self.debt = max(self.debt - self.replays, 0) + (
            _RETRACE if arguments.key in self.versions else _NEW_TRACE
        )
        self.replays = 0
        if self.debt > _CREDIT:
            self._give_up("it never settles: nearly every call has needed a new trace")
        elif version is not None:
            self.may_fill_cache = True
            self._prefer(arguments.key, version)
        elif may_pass and self.may_fill_cache:
            self.may_fill_cache = False
        else:
            self._give_up(str(obstacle))
        return self.function(*args, **kwargs) if result is MISS else result

    def _prefer(self, key: Any, version: Any) -> None:
        with self.lock:
            others = [other for other in self.versions.pop(key, ()) if other is not version]
            self.versions[key] = [version, *others][:MOST_BRANCHES]
            while sum(map(len, self.versions.values())) > MOST_VERSIONS:
                self.versions.popitem(last=False)
            self.recent = version.replay

    def _give_up(self, reason: str) -> None:
        was_compiled, self.obstacle = self.obstacle is None, self.obstacle or reason
        self.versions, self.recent = OrderedDict(), _no_version
        if was_compiled:
            name = getattr(self.function, "__name__", "the function")
            warnings.warn(f"jit runs {name} uncompiled, because {reason}", UncompiledWarning, 4)


def _static_arguments(fun: Function, numbers: Any, names: Any) -> set[Any]:
    """Return the static positions and names; a parameter may be passed by either."""
    static = {*([numbers] if isinstance(numbers, int) else numbers or ())}
    static |= {*([names] if isinstance(names, str) else names or ())}
    for position, parameter in enumerate(
        inspect.signature(fun).parameters.values() if static else ()
    ):
        if parameter.kind is parameter.POSITIONAL_OR_KEYWORD and static & {
            position,
            parameter.name,
        }:
            static |= {position, parameter.name}
    return static


@transform
def jit(
    fun: Function,
    *,
    static_argnums: int | Sequence[int] | None = None,
    static_argnames: str | Iterable[str] | None = None,
) -> Function:
    """Return a function that does what `fun` does, as compiled code.

    Arrays and floats are traced. Other arguments, and those named as static, are part of the trace.
    """
    if not callable(fun):
        raise TypeError(f"jit needs a function, not {type(fun).__name__}")
    self = _Jitted(fun, _static_arguments(fun, static_argnums, static_argnames))

    @wraps(fun)
    def jitted(*args: Any, **kwargs: Any) -> Any:
        if local.state.scope or self.rules != user_rules.version or errors_are_raised():
            return self.call(args, kwargs, None)
        recent = self.recent
        result = recent(args, kwargs)
        if result is MISS:
            return self.call(args, kwargs, recent)
        self.replays += 1
        return result

    jitted._lazyad_jit = self  # type: ignore[attr-defined]
    return jitted
