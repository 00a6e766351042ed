"""`jit`: trace a function once, and replay the trace as native code for as long as it holds."""

import inspect
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import wraps
from typing import Any

from lazyad.frontend import scoped
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import ArrayNode
from lazyad.graph.operators import user_rules
from lazyad.graph.source_text import MISS
from lazyad.graph.state import local
from lazyad.graph.trees import flatten
from lazyad.replay.driver import PlanCache
from lazyad.replay.limits import MOST_ARGUMENTS, MOST_VERSIONS
from lazyad.transforms.retracing import why_traced
from lazyad.transforms.transformed import transform

Function = Callable[..., Any]
# A trace costs this many replays' worth of credit: for new kinds of argument, and for known ones.
_NEW_TRACE, _RETRACE = 2, 4
_CREDIT = _NEW_TRACE * MOST_VERSIONS


def _no_version(args: Any, kwargs: Any) -> Any:
    return MISS


class _Jitted(PlanCache[Any]):
    def __init__(self, function: Function, static: set[Any]) -> None:
        super().__init__(f"jit runs {getattr(function, '__name__', 'the function')}")
        self.function, self.static = function, static
        #: The replay that fitted last.
        self.recent: Function = _no_version
        #: How many calls NumPy has answered, and not a plan.
        self.eager_calls = 0
        #: The number and the reason of its latest traces.
        self.traces: deque[tuple[int, str]] = deque(maxlen=MOST_VERSIONS)
        self._debt = self._replays_at_trace = 0
        self._may_fill_cache = True

    def clear(self) -> None:
        self.recent = _no_version
        super().clear()

    def call(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: Any) -> Any:
        """Handle every call but a plain replay of the most recent version."""
        if local.state.scope or any(isinstance(x, ArrayNode) for x in flatten((args, kwargs))[0]):
            return scoped(self.function, frees_dead=False)(*args, **kwargs)
        result = MISS if self.obstacle or errors_are_raised() else self._run(args, kwargs, tried)
        if result is not MISS:
            return result
        self.eager_calls += 1
        return self.function(*args, **kwargs)

    def _run(self, args: tuple[Any, ...], kwargs: dict[str, Any], tried: Any) -> Any:
        from lazyad.transforms.arguments import Arguments  # it loads LLVM

        static = self.static | {k + len(args) for k in self.static if isinstance(k, int) and k < 0}
        arguments = Arguments(args, kwargs, static)
        for version in self.find(arguments.key):
            if version.replay is not tried and (result := version.replay(args, kwargs)) is not MISS:
                self.replays += 1
                self._prefer(arguments.key, version)
                return result
        if len(arguments.traced) > MOST_ARGUMENTS:
            self.give_up(
                f"it is given over {MOST_ARGUMENTS} arrays and floats (pass lists as arrays)"
            )
            return MISS
        return self._trace(arguments)

    def _trace(self, arguments: Any) -> Any:
        from lazyad.transforms.tracing import trace_call

        outcome = trace_call(self.function, arguments)
        self.eager_calls += not (outcome.is_compiled or outcome.result is MISS)
        alike, latest = self.find(arguments.key), [*self.plans.values()][-1:]
        reason = why_traced(arguments.kinds(), alike, latest[0] if latest else [], outcome.version)
        if not self._may_fill_cache:
            reason = "the trace before has filled a cache"
        self.traces.append((self.traces[-1][0] + 1 if self.traces else 1, reason))
        earned, self._replays_at_trace = self.replays - self._replays_at_trace, self.replays
        self._debt = max(self._debt - earned, 0) + (_RETRACE if alike else _NEW_TRACE)
        if self._debt > _CREDIT:
            self.give_up("it never settles: nearly every call has needed a new trace")
        elif outcome.version is not None:
            self._may_fill_cache = True
            self._prefer(arguments.key, outcome.version)
            if outcome.is_false_alarm:
                self.note_false_alarm()
        elif outcome.may_pass and self._may_fill_cache:
            self._may_fill_cache = False
        else:
            self.give_up(str(outcome.obstacle))
        return outcome.result

    def _prefer(self, key: Any, version: Any) -> None:
        self.prefer(key, version)
        self.recent = version.replay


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
        if local.state.scope or self.rules != user_rules.version:
            return self.call(args, kwargs, None)
        recent = self.recent
        result = recent(args, kwargs)
        if result is MISS:
            return self.call(args, kwargs, recent)
        self.replays += 1
        return result

    jitted._lazyad_jit = self  # type: ignore[attr-defined]
    return jitted
