"""What rewritten code calls at a loop or a branch, and whether capturing it is worth the cost.

Under jit, a branch on a node is captured so that no outcome needs a new trace, and a loop so that
compiling costs what its body does. Eagerly, a loop is captured once writing it out would take
about as long as compiling it.
"""

import ast
import sys
from collections import deque
from collections.abc import Callable, Iterator
from functools import partial
from itertools import count, repeat
from math import prod
from types import FrameType
from typing import Any, NamedTuple

from lazyad.dispatch.exits import refuse_memo_test
from lazyad.errors import Location
from lazyad.frontend.calls import routed
from lazyad.frontend.capture import lists
from lazyad.frontend.capture.choices import is_undecided
from lazyad.frontend.capture.frames import JUMP, RESULT, Frame
from lazyad.frontend.capture.interpreter import MOST_PEELS, Interpreter
from lazyad.frontend.capture.journal import UNBOUND, GiveUp, Place
from lazyad.frontend.capture.regions import Peel
from lazyad.frontend.capture.steps import Steps, giving_steps, steps_of
from lazyad.frontend.capture.values import Lost, Maybe
from lazyad.frontend.operations import exposed, iterable
from lazyad.frontend.origins import package_of
from lazyad.frontend.promotion import undo_promotion
from lazyad.frontend.rewriting import helper
from lazyad.frontend.session import session
from lazyad.frontend.sites import BREAKING, EXHAUSTED, RETURNING, RUNNING, Site, jumps_in
from lazyad.graph.errstate import errors_are_raised
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import tick
from lazyad.graph.state import local
from lazyad.graph.subgraphs import Subgraph
from lazyad.graph.warning_filters import warnings_are_raised
from lazyad.ops.control.primitives import UNBOUNDED
from lazyad.ops.python_numbers import python_number

#: Shorter loops are never captured.
LEAST_STEPS = 8
#: What a call costs when it is written out, and each element of its result, in seconds.
_CALL, _ELEMENT = 4e-6, 2e-9
#: Under jit, a loop with no branch is written out if it makes fewer calls than this.
LEAST_CALLS = 1000
#: Eagerly, in seconds: a loop that is captured at once, and one that is once all its runs so far
#: have cost as much as compiling it.
WORTH_COMPILING, _WORTH_CAPTURING, _COMPILING = 0.05, 0.01, 0.25
#: How many steps a loop with no bound is taken to have.
_SOME_STEPS = 100


class Uncaptured(NamedTuple):
    moment: int
    location: Location
    reason: str


#: The latest loops that were written out against lazyad's will, for `explain`.
uncaptured: deque[Uncaptured] = deque(maxlen=64)


class _TooSmall(GiveUp):
    pass


class _Outcome(NamedTuple):
    """What the real frame takes over from a capture."""

    values: tuple[Any, ...]
    jump: int
    result: Any


def _cost(body: Subgraph) -> tuple[float, float, bool]:
    """Return a body's calls and seconds when it is written out, and whether it branches."""
    calls, seconds, branches = 0.0, 0.0, False
    for recipe, _, _ in body.calls:
        settings = recipe.params
        inner = [_cost(part) for part in (settings.get("body"), *settings.get("sides", ())) if part]
        bound = settings.get("bound", 1)
        steps = _SOME_STEPS if bound == UNBOUNDED else bound
        is_sized = type(recipe.shape) is tuple and not recipe.operator.in_place
        calls += 1 + steps * max((found[0] for found in inner), default=0)
        seconds += _CALL + steps * max((found[1] for found in inner), default=0)
        seconds += _ELEMENT * prod(recipe.shape) if is_sized else 0
        branches |= "sides" in settings or any(found[2] for found in inner)
    return calls, seconds, branches


def _is_recorded() -> bool:
    """Tell whether the graph is for replaying, and not only for this call."""
    state = local.state
    return state.lazy or (state.scope is not None and state.scope.is_staging)


def _may_capture() -> bool:
    state = local.state
    is_plain = state.scope is None or session.promoted is None or state.debugs or state.is_trial
    return not (is_plain or session.shares_arrays or errors_are_raised() or warnings_are_raised())


def _pays(site: Site, seconds: float) -> bool:
    return seconds >= WORTH_COMPILING or (seconds >= _WORTH_CAPTURING and site.spent >= _COMPILING)


def _capture(site: Site, real: FrameType, run: Callable[[Interpreter], Any]) -> _Outcome:
    """Run part of a real frame in the interpreter. If that raises, nothing has changed."""
    code, given, scope = real.f_code, dict(real.f_locals), local.state.scope
    if type(real.f_locals) is dict and sys.gettrace() is None:
        real.f_locals.clear()  # it is only a copy, which would keep the values alive
    own = frozenset({*code.co_varnames, *code.co_cellvars, *code.co_freevars, *given})
    frame = Frame(site.text, real.f_globals, dict(given), own=own)
    interpreter = Interpreter(frame, real, site.assigned)
    assert scope is not None and session.promoted is not None
    promoted, effects, draws = len(session.promoted), len(scope.effects), scope.draw_count
    try:
        session.interpreter = interpreter
        with interpreter.journal.undone(only_if_it_fails=True) as changes:
            result = run(interpreter)
            if scope.draw_count != draws:
                raise GiveUp("it draws random numbers")
    except BaseException:
        del scope.effects[effects:]
        undo_promotion(session.promoted[promoted:])
        raise
    finally:
        session.interpreter = None
    for place, _ in changes.before.values():
        _settle(place, interpreter)
    if type(result) is list:
        _settle(Place(result), interpreter)
    variables = {k: v for k, v in frame.variables.items() if type(v) is not Lost}
    values = tuple(variables.get(name, given.get(name, UNBOUND)) for name in site.assigned)
    jump = _taken(variables.get(JUMP, RUNNING), site.node)
    return _Outcome(values, jump, variables.get(RESULT) if jump == RETURNING else result)


def _taken(jump: Any, node: Any) -> int:
    """Find out how the code has ended, but no more of that than matters: each answer is a guard."""
    if not isinstance(jump, ArrayNode):
        return int(jump)
    is_while = isinstance(node, ast.While)
    asked = [RETURNING] * (ast.Return in jumps_in(node.body + node.orelse)) + [RUNNING] * is_while
    asked += [BREAKING] * bool(node.orelse)
    return next((kind for kind in asked if jump == kind), EXHAUSTED)


def _settle(place: Place, interpreter: Interpreter) -> None:
    """Replace what only a capture understands with what Python would have there."""
    value = place.get()
    if isinstance(place.holder, list) and (tail := lists.tail_of(value)) is not None:
        place.put(lists.as_items(tail, int(tail.count), interpreter.journal))
    elif type(value) is Maybe:
        place.put(value.value if value.is_set else UNBOUND)


def _failed(site: Site, error: BaseException) -> None:
    """Wait longer after each failure, since the cause is likely to stay."""
    is_own = isinstance(error, GiveUp)
    cause = str(error).partition("\n")[0] if is_own else _explained(error)
    site.obstacle, site.next_attempt = cause, 2 * site.visits + 1
    site.failed_at = tick()


def _is_waiting(site: Site) -> bool:
    """A trace is used for long, so it tries again whatever went wrong in an earlier call."""
    scope = local.state.scope
    is_new_trace = scope is not None and scope.is_staging and site.failed_at < scope.started
    return site.visits < site.next_attempt and not is_new_trace


def _explained(error: BaseException) -> str:
    if type(error).__name__ == "EmptyNodeError":
        return "Python needs a value that differs from step to step, such as a size"
    return f"a step may raise {type(error).__name__}: {str(error).partition(chr(10))[0]}"


def _report(site: Site, real: FrameType) -> None:
    if site.obstacle is None:
        return
    location = Location(real.f_code.co_filename, site.node.lineno, real.f_code.co_name)
    uncaptured.append(Uncaptured(tick(), location, str(site.obstacle)))
    for watch in session.watches:
        watch.uncaptured[location] = site.obstacle


def _region(
    site: Site, node: Any, steps: Steps | None, done: int, may_peel: bool, interpreter: Interpreter
) -> None:
    loop = interpreter.loop_of(node, steps, done)
    body = loop.record(may_peel=may_peel)
    calls, site.step_cost, branches = _cost(body)
    if steps is not None:
        left = steps.length - done
        is_large = branches or calls * left >= LEAST_CALLS
        if not (is_large if _is_recorded() else _pays(site, site.step_cost * left)):
            raise _TooSmall
    loop.apply(body, interpreter.location(node))


def _is_worth_trying(site: Site, length: int) -> bool:
    site.visits += 1
    is_due = site.visits > 64 and site.visits.bit_count() == 1  # its arrays may have grown
    if _is_recorded() or site.step_cost is None or is_due:
        return _may_capture()
    site.spent += site.step_cost * length
    return _pays(site, site.step_cost * length) and _may_capture()


def _stepped(site: Site, steps: Steps, plain: Iterator[Any]) -> Iterator[Any]:
    """Give Python the first steps of a loop, until the rest can be captured."""
    for done in range(min(MOST_PEELS + 1, steps.length)):
        real = sys._getframe(1)
        try:
            run = partial(_region, site, site.node, steps, done, done < MOST_PEELS)
            outcome = _capture(site, real, run)
        except Peel:
            pass
        except _TooSmall:
            break
        except (GiveUp, Exception) as error:
            _failed(site, error)
            _report(site, real)
            break
        else:
            session.outcome = outcome
            return
        del real
        yield next(plain)
    yield from plain


@helper
def for_steps(site: Site, values: Any) -> Any:
    """Return what a `for` loop runs over. If that ends early, `was_captured` tells why."""
    if type(values) is range and len(values) < LEAST_STEPS:
        return values
    steps = steps_of(values)
    plain = values if type(values) is Steps else iterable(values)
    if steps is None or steps.length < LEAST_STEPS or not _is_worth_trying(site, steps.length):
        return plain
    if _is_waiting(site):
        _report(site, sys._getframe(1))
        return plain
    return _stepped(site, steps, iter(plain))


@helper
def steps_callee(callee: Any) -> Any:
    """Route a call whose result a loop runs over."""
    combine = giving_steps(callee)
    if combine is None:
        return routed(callee)

    def call(*args: Any, **kwargs: Any) -> Any:
        steps = combine(*args, **kwargs)
        if type(steps) is Steps:  # Python's own iterators follow a list that changes
            steps.plain = routed(callee)(*map(_reversible, args), **kwargs)
        return steps

    return call


def _reversible(values: Any) -> Any:
    return values.plain if type(values) is Steps and values.plain is not None else values


@helper
def while_steps(site: Site) -> Iterator[None]:
    """Yield before each test of a `while` loop, until the rest of it can be captured."""
    site.visits += 1
    started, peels = tick(), 0
    # NumPy's own loops, as in np.pad, work out a few sizes.
    is_numpys = package_of(sys._getframe(1).f_globals.get("__name__")) == "numpy"
    for done in () if is_numpys else count():
        # Eagerly, it has to show first that it is long.
        is_long = (
            site.spent >= WORTH_COMPILING
            or _is_recorded()
            or (done > LEAST_STEPS and (tick() - started) * _CALL >= WORTH_COMPILING)
        )
        if is_long and (_is_waiting(site) or not _may_capture()):
            _report(site, sys._getframe(1))
            break
        if is_long:
            try:
                run = partial(_region, site, site.node, None, 0, peels < MOST_PEELS)
                outcome = _capture(site, sys._getframe(1), run)
            except Peel:
                peels += 1
            except (GiveUp, Exception) as error:
                _failed(site, error)
                _report(site, sys._getframe(1))
                break
            else:
                site.spent, session.outcome = WORTH_COMPILING, outcome
                return
        yield None
    yield from repeat(None)


@helper
def was_captured() -> bool:
    return session.outcome is not None


@helper
def captured_values() -> tuple[Any, ...]:
    return session.outcome.values  # type: ignore[no-any-return]


@helper
def left_by(jump: int) -> bool:
    return bool(session.outcome.jump == jump)


@helper
def mark_exhausted() -> None:
    session.outcome = _Outcome((), EXHAUSTED, None)


@helper
def runs_else(by_default: bool) -> bool:
    """End a capture, and tell whether the else clause of its loop runs."""
    outcome, session.outcome = session.outcome, None
    return by_default if outcome is None else outcome.jump != BREAKING


@helper
def captured_result() -> Any:
    outcome, session.outcome = session.outcome, None
    return outcome and outcome.result


def _branch(site: Site, real: FrameType, run: Callable[[Interpreter], Any]) -> bool:
    site.visits += 1
    if _is_waiting(site) or not _may_capture():
        return False
    try:
        session.outcome = _capture(site, real, run)
    except (GiveUp, Exception) as error:
        _failed(site, error)
        return False
    return True


def _if(site: Site, test: Any, interpreter: Interpreter) -> None:
    node, kinds = site.node, jumps_in([site.node])
    rest = site.text.rest_after(node) if kinds == {ast.Return} else None
    if kinds and rest is None:
        raise GiveUp("it jumps out of a loop that is written out")
    interpreter.run_if_to_end(node, interpreter.truth(test), rest and rest[1:])


@helper
def decided(site: Site, test: Any) -> Any:
    """Return the test of an `if`, which is false if the whole statement has been captured."""
    if type(test) is bool or not is_undecided(test):
        return exposed(test)
    return False if _branch(site, sys._getframe(1), lambda i: _if(site, test, i)) else test


@helper
def is_captured(site: Site, test: Any) -> bool:
    """Capture `a and b` or `a if test else b`, or else pass the test on."""
    if is_undecided(test) and _branch(site, sys._getframe(1), lambda i: i.rest_of(site.node, test)):
        return True
    session.passed = exposed(test)
    return False


@helper
def negated(value: Any) -> Any:
    if isinstance(value, ArrayNode) and not value.shape and is_undecided(value):
        refuse_memo_test(value.node)
        return python_number(value == 0)
    return not exposed(value)


@helper
def is_listed(site: Site, values: Any) -> bool:
    """Capture a comprehension, or else pass on what it runs over."""
    steps = None if type(values) is range and len(values) < LEAST_STEPS else steps_of(values)
    if steps and steps.length >= LEAST_STEPS and _is_worth_trying(site, steps.length):

        def run(interpreter: Interpreter) -> Any:
            interpreter.frame, loop = interpreter.comprehension_frame(site.node, steps)
            _region(site, loop, steps, 0, False, interpreter)
            return interpreter.frame.variables[".items"]

        if not _is_waiting(site):
            try:
                session.outcome = _capture(site, sys._getframe(1), run)
                return True
            except _TooSmall:
                pass
            except (GiveUp, Exception) as error:
                _failed(site, error)
        _report(site, sys._getframe(1))
    session.passed = values if type(values) is Steps else iterable(values)
    return False
