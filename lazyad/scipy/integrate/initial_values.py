"""solve_ivp and odeint.

The values of the Runge-Kutta methods and of Radau come from our own steppers, which compile. All
else that SciPy reports comes from SciPy's own run on the recorded right-hand side, which takes
place only if one of those things is read. An event's time is a root of the event's function.
"""

from functools import cached_property, partial
from typing import Any

import numpy as np
from scipy import integrate, sparse
from scipy.integrate._ivp.ivp import MESSAGES, OdeResult
from scipy.optimize import OptimizeResult

from lazyad.errors import Location, SolverError, located
from lazyad.frontend.calls import may_meet_node
from lazyad.graph.subgraphs import Form
from lazyad.implicit.callbacks import REAL, SCALAR
from lazyad.implicit.closures import Closure
from lazyad.implicit.hosted import (
    Bound,
    items_in,
    pinned,
    replaced,
    run_hosted,
    run_pinned,
)
from lazyad.implicit.roots import as_root, elementwise_solve
from lazyad.ops.joining import as_array
from lazyad.ops.markers import checked
from lazyad.optimize.vectors import as_vector
from lazyad.scipy.integrate.flow import Flow, differentiable, solution
from lazyad.scipy.integrate.limits import as_time
from lazyad.scipy.integrate.marching import System
from lazyad.scipy.integrate.steps import Steps
from lazyad.scipy.integrate.trajectories import Problem, remembered
from lazyad.scipy.solving import (
    FLAG,
    Arguments,
    Function,
    Run,
    closure_of,
    deferred,
    for_scipy,
    result_of,
    solver_rule,
    with_args,
)

_OWN_METHODS = "RK23", "RK45", "DOP853", "Radau"
_FIELDS = "t y sol t_events y_events nfev njev nlu status message success"
_COUNT = Form((), np.dtype(np.int64))
_LEAST_RTOL = 100 * np.finfo(float).eps
_ODEINT_TOLERANCE = 1.49012e-8
_NAMES = {getattr(integrate, name): name for name in (*_OWN_METHODS, "BDF", "LSODA")}


class _Equation:
    """A user's equation with its initial state, as the real arrays that a flow takes."""

    def __init__(self, function: Function, y0: Any) -> None:
        self.form = form = Form(y0.shape, np.dtype(complex) if y0.dtype.kind == "c" else REAL)
        self.y0 = y0.astype(form.dtype)

        def slope(t: Any, y: Any) -> Any:
            found = as_array(function(t, y)).astype(form.dtype)
            return found.ravel() if found.size == y.size else np.broadcast_to(found, y.shape)

        self.closure = closure_of(slope, SCALAR, form)

    def spread(self, tolerance: Any) -> Any:
        each = np.broadcast_to(np.asarray(tolerance, float), self.form.shape)
        return np.tile(each, 1 + (self.form.dtype != REAL))

    def prepare(self, problem: Problem, atol: Any, start: Any, *, is_own: bool = False) -> None:
        """Call this once an opaque right-hand side has been through a solve."""
        (rhs, self.params), self.state = self.closure.on_reals(), as_vector(self.y0)
        system = System(rhs, rhs, len(self.state), len(self.params), self.form.dtype != REAL)
        self.flow, self.atol, self.start = Flow(problem, system), self.spread(atol), start
        problem.primal = (system, self.atol) if is_own else None

    def _as_users(self, rows: Any) -> Any:
        size = self.form.shape[0]
        return rows if self.form.dtype == REAL else rows[:, :size] + 1j * rows[:, size:]

    def solved(self, end: Any, times: Any, *, is_effect: bool = False) -> Any:
        """Solve with our own stepper, and give a row for each time."""
        inputs = self.atol, self.start, end, times, self.state, *self.params
        return self._as_users(solution(self.flow, *inputs, is_effect=is_effect))

    def attached(self, rows: Any, end: Any, times: Any) -> Any:
        """Give derivatives to what SciPy has found. `end` is NaN if it failed."""
        rows = rows if self.form.dtype == REAL else np.hstack([rows.real, rows.imag])
        inputs = self.atol, self.start, end, times, self.state, *self.params
        return self._as_users(differentiable(self.flow, rows, *inputs))


def _pattern(size: int, matrix: Any, below: int | None, above: int | None) -> Any:
    if sparse.issparse(matrix) or type(matrix) is np.ndarray:
        return sparse.csc_array(matrix)
    if below is None and above is None:
        return None
    offsets = range(-min(max(below or 0, 0), size - 1), min(max(above or 0, 0), size - 1) + 1)
    return sparse.diags_array([1.0] * len(offsets), offsets=list(offsets), shape=(size, size))


@solver_rule(integrate.odeint, callbacks="func Dfun")
def _odeint(original: Function, arguments: Arguments) -> Any:
    if not isinstance(args := arguments.pop("args", ()), tuple):
        raise TypeError("Extra arguments must be in a tuple.")
    function, is_full = with_args(arguments["func"], args), arguments.pop("full_output", False)
    y0, times = np.atleast_1d(as_array(arguments["y0"])), as_array(arguments["t"]).astype(REAL)
    if y0.dtype.kind == "c" or y0.ndim > 1:
        raise ValueError("Initial condition y0 must be one-dimensional and real.")
    is_reversed = not arguments.pop("tfirst", False)
    equation = _Equation((lambda t, y: function(y, t)) if is_reversed else function, y0)
    arguments |= {"func": equation.closure, "y0": equation.y0, "t": times, "Dfun": None}

    def solve(given: Arguments) -> Any:
        given["func"] = for_scipy(given["func"])
        rows, report = original(**given, tfirst=True, full_output=True)
        is_done = report["message"].startswith(("Integration successful", "Nothing was done"))
        return rows, given["t"][-1] if is_done else np.nan, report

    run = Run(solve, arguments, [Form((len(times), len(y0)), REAL), SCALAR])
    rtol, atol, below, above = (
        pinned(arguments.get(name)) for name in ("rtol", "atol", "ml", "mu")
    )
    rtol, atol = (_ODEINT_TOLERANCE if given is None else given for given in (rtol, atol))
    longest = pinned(arguments.get("hmax")) or np.inf
    options = {"max_step": longest, "pattern": _pattern(len(y0), None, below, above)}
    problem = Problem("odeint", None, equation.spread(np.maximum(rtol, _LEAST_RTOL)), options)
    equation.prepare(problem, atol, times[0])
    rows = equation.attached(run.outputs[0], run.outputs[1], times)
    return (rows, result_of(run, OptimizeResult, {})) if is_full else rows


class _DenseOutput(integrate.OdeSolution):  # type: ignore[misc]
    def __init__(self, solve: "_Solve") -> None:
        self._solve = solve

    def __call__(self, t: Any) -> Any:
        t = as_array(t).astype(REAL)
        if t.ndim > 1:
            raise ValueError("`t` must be a float or a 1-D array.")
        rows = self._solve.at(t.reshape(-1))
        return rows.T if t.ndim else rows[0]

    @property
    def ts(self) -> Any:
        return self._solve.mesh(lambda result: result.sol.ts)

    @property
    def t_min(self) -> Any:
        return np.minimum(self._solve.start, self._solve.last_time)

    @property
    def t_max(self) -> Any:
        return np.maximum(self._solve.start, self._solve.last_time)


def _as_scipys_event(bound: Function, settings: dict[str, Any]) -> Function:
    event = for_scipy(bound)
    vars(event).update(settings)
    return event


def _run_scipy(memo: dict[Any, Any], select: Function, data: Any) -> list[Any]:
    arguments, extra = data
    items = [y for x in items_in(arguments) for y in (x.captured if type(x) is Bound else [x])]

    def run() -> Any:
        events = arguments["events"] and [_as_scipys_event(*e) for e in arguments["events"]]
        return integrate.solve_ivp(
            **arguments | {"fun": for_scipy(arguments["fun"]), "events": events}
        )

    numbers = [x for x in items if isinstance(x, np.ndarray | np.number | float)]
    return [select(remembered(memo, "scipy", numbers, run), *extra)]


def _terminal_event(result: Any, start: float) -> int:
    reaches = [abs(times[-1] - start) if len(times) else -1 for times in result.t_events]
    return int(np.argmax(reaches)) if result.status == 1 else -1


def _end(result: Any, start: float, end: float) -> float:
    if result.status == 1:
        return float(result.t_events[_terminal_event(result, start)][-1])
    return end if result.success else np.nan


def _complete(location: Location, result: Any) -> bool:
    if not result.success:
        remedy = "Its arrays would be shorter than when this call was recorded."
        raise SolverError(located(f"solve_ivp failed: {result.message}", remedy, location))
    return True


def _checked_times(times: Any, start: Any, end: Any) -> Any:
    if (times := as_array(times).astype(REAL)).ndim != 1:
        raise ValueError("`t_eval` must be 1-dimensional.")
    is_outside = (times < np.minimum(start, end)) | (times > np.maximum(start, end))
    times = checked(times, is_outside, ValueError, "Values in `t_eval` are not within `t_span`.")
    is_unsorted = (np.sign(end - start) * np.diff(times) <= 0) & (start != end)
    return checked(times, is_unsorted, ValueError, "Values in `t_eval` are not properly sorted.")


class _Solve:
    """One call of solve_ivp. Its properties are the fields of the result."""

    def __init__(self, arguments: Arguments) -> None:
        args = () if (args := arguments.pop("args", None)) is None else args
        function, y0 = with_args(arguments.pop("fun"), [*args]), as_array(arguments.pop("y0"))
        if y0.ndim != 1:
            raise ValueError("`y0` must be 1-dimensional.")
        is_vectorized = arguments.pop("vectorized", False)
        self.equation = equation = _Equation(
            (lambda t, y: function(t, y[:, None])) if is_vectorized else function, y0
        )
        self.start, self.bound = map(as_time, arguments.pop("t_span"))
        times, events = arguments.pop("t_eval", None), arguments.pop("events", None)
        self.times = None if times is None else _checked_times(times, self.start, self.bound)
        self.events = [
            self._event(event, args) for event in ([events] if callable(events) else events or ())
        ]
        self.has_events, method = events is not None, arguments.pop("method", "RK45")
        self.is_dense = arguments.pop("dense_output", False)
        # A Jacobian only steers the solver's iterations, and the derivatives use the exact one.
        jac = arguments.pop("jac", None)
        options, method = replaced(pinned, arguments), _NAMES.get(method, method)
        self.data = options | {"fun": equation.closure, "t_span": (self.start, self.bound)}
        self.data |= {"y0": equation.y0, "method": method, "t_eval": self.times}
        self.data |= {
            "dense_output": self.is_dense,
            "events": self.events if self.has_events else None,
        }
        self.is_own = method in _OWN_METHODS and not (self.has_events or equation.closure.is_opaque)
        self._solve(*self._problem(method, options, jac))

    def _event(self, event: Function, args: Any) -> tuple[Closure, dict[str, Any]]:
        function, names = with_args(event, args), ("terminal", "direction")
        closure = closure_of(
            lambda t, y: as_array(function(t, y)).astype(REAL).reshape(())[()],
            SCALAR,
            self.equation.form,
        )
        return closure, {name: getattr(event, name) for name in names if hasattr(event, name)}

    def _problem(self, method: Any, options: Arguments, jac: Any) -> tuple[Problem, Any]:
        size = self.equation.form.shape[0]
        hint = options.get(
            "jac_sparsity", jac if sparse.issparse(jac) and not may_meet_node([jac]) else None
        )
        pattern = _pattern(size, hint, options.get("lband"), options.get("uband"))
        if method in ("BDF", "Radau") and pattern is not None:
            self.data["jac_sparsity"] = pattern
        # SciPy's own solver checks the options, and warns of those that have no effect.
        common = {
            k: v for k, v in options.items() if k in ("rtol", "atol", "max_step", "first_step")
        }
        given = options if self.is_own and method != "Radau" else common
        scipys = integrate.RK23(lambda t, y: y, 0.0, np.ones(size), np.inf, **given)
        name = method if method in _OWN_METHODS else "Radau" if method == "BDF" else None
        rtol = self.equation.spread(scipys.rtol)
        return Problem("solve_ivp", name, rtol, common | {"pattern": pattern}), scipys.atol

    def _solve(self, problem: Problem, atol: Any) -> None:
        self.memo, self.end, self.is_complete = problem.memo, self.bound, not self.has_events
        try:
            if self.is_own:
                self.equation.prepare(problem, atol, self.start, is_own=True)
                times = self.bound[None] if self.times is None else self.times
                self.rows = self.equation.solved(self.end, times, is_effect=True)
                return
            if self.is_complete:
                self.fetch(partial(_complete, problem.location), FLAG, is_effect=True)
        except SolverError:
            self.is_own = self.is_complete = False
        if not self.is_complete:
            self.end = self.fetch(_end, SCALAR, self.start, self.bound, is_effect=True)
        self.equation.prepare(problem, atol, self.start)

    def fetch(self, select: Function, form: Form, *extra: Any, is_effect: bool = False) -> Any:
        """Record a part of SciPy's result. All parts share one run."""
        job = partial(_run_scipy, self.memo, select)
        return run_hosted(job, (self.data, extra), [form], is_effect=is_effect)[0]

    def count(self, select: Function, *extra: Any) -> int:
        return int(pinned(self.fetch(select, _COUNT, *extra)))

    def states(self, select: Function, times: Any, *extra: Any) -> Any:
        """Take the states at these times, as columns, from SciPy's result. Return rows."""
        shape, dtype, _ = self.equation.form
        columns = self.fetch(select, Form((*shape, len(times)), dtype), *extra)
        return self.equation.attached(columns.T, self.end, times)

    def at(self, times: Any) -> Any:
        if self.is_own:
            return self.equation.solved(self.end, times)
        return self.states(lambda result, times: result.sol(times), times, times)

    def _event_times(self, position: int, times: Any) -> Any:
        event, _ = self.events[position]

        def residual(times: Any) -> Any:
            rows = self.equation.solved(self.end, times)
            is_batched = [True, True, *(False for _ in event.captured)]
            return event.callback.over_rows(is_batched, times, rows, *event.captured)[0]

        return as_root(
            residual, times, np.True_, "the time of an event", elementwise_solve(len(times))
        )

    @cached_property
    def last_time(self) -> Any:
        if self.is_complete or not self.status:
            return self.bound
        if self.status < 0:
            return self.fetch(lambda result: result.t[-1], SCALAR)
        return self._event_times(self.count(_terminal_event, self.start), self.end[None])[0]

    def mesh(self, select: Function) -> Any:
        """The times between the first and the last are constants, at which the state is taken."""
        size = self.count(lambda result: len(select(result)))
        times = self.fetch(select, Form((size,), REAL))
        parts = [self.start[None], times[1:-1], self.last_time[None]]
        return np.concatenate(parts if size > 1 else parts[:1])

    @cached_property
    def _times_reached(self) -> Any:
        if self.times is None:
            return self.mesh(lambda result: result.t)
        return self.times if self.is_complete else self.times[: self.count(lambda r: len(r.t))]

    def _all_states(self) -> Any:
        if self.is_own and self.times is not None:
            return self.rows.T
        return self.states(lambda result: result.y, self._times_reached).T

    def _last_state(self) -> Any:
        if self.is_own:
            return self.rows[0]
        return self.states(lambda result: result.y[:, -1], self.last_time[None])[0]

    @property
    def t(self) -> Any:
        if self.times is None:
            return Steps(lambda: np.copy(self._times_reached), lambda: self.last_time)
        return np.copy(self._times_reached)

    @property
    def y(self) -> Any:
        if self.times is None:
            return Steps(self._all_states, self._last_state)
        return self._all_states()

    @property
    def sol(self) -> Any:
        return _DenseOutput(self) if self.is_dense else None

    @property
    def t_events(self) -> Any:
        return list(map(np.copy, self._all_event_times)) if self.has_events else None

    @cached_property
    def _all_event_times(self) -> list[Any]:
        found = []
        for k in range(len(self.events)):
            size = self.count(lambda result, k=k: len(result.t_events[k]))
            times = self.fetch(lambda result, k=k: result.t_events[k], Form((size,), REAL))
            found.append(self._event_times(k, times) if size else times)
        return found

    @property
    def y_events(self) -> Any:
        if not self.has_events:
            return None
        return [
            self.states(lambda result, k=k: result.y_events[k].T, times) if len(times) else times
            for k, times in enumerate(self._all_event_times)
        ]

    @cached_property
    def status(self) -> int:
        return 0 if self.is_complete else self.count(lambda result: result.status)

    @property
    def success(self) -> bool:
        return self.is_complete or bool(self.count(lambda result: result.success))

    @property
    def message(self) -> Any:
        return MESSAGES[self.status] if self.success else run_pinned(self._message, self.data)

    def _message(self, data: Arguments) -> Any:
        return _run_scipy(self.memo, lambda result: result.message, (data, ()))[0]

    def field(self, name: str) -> Any:
        if name in ("nfev", "njev", "nlu"):
            return self.count(lambda result: result[name])
        return getattr(self, name)


@solver_rule(integrate.solve_ivp, callbacks="fun events jac")
def _solve_ivp(original: Function, arguments: Arguments) -> Any:
    return deferred(OdeResult, _FIELDS.split, _Solve(arguments).field)
