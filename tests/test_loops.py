"""Loops and branches as native code. Each result here comes straight from a plan."""

import _thread
import math
import operator
import os
import threading
from contextlib import ExitStack, contextmanager
from functools import partial
from itertools import product
from types import SimpleNamespace
from unittest.mock import patch

import loop_programs
import numpy as np
import pytest
import random_regions
from helpers import as_if_large, versions
from loop_programs import ZERO, at, either, put, repeat
from numpy.testing import assert_allclose, assert_array_equal
from plans import compiled

import lazyad as la
from lazyad.compiler.cpu import control, lanes, linker
from lazyad.compiler.ir.steps import Control, Swap, flattened
from lazyad.compiler.passes import independence
from lazyad.compiler.passes.outlining import Scalars
from lazyad.graph.record import apply
from lazyad.ops.control.primitives import UNBOUNDED, UNFILLED, record_loop
from lazyad.ops.python_numbers import ARITHMETIC, MATH, TRUNCATE, python_number
from lazyad.replay import limits
from lazyad.scipy.linalg import banded

LOOPS = int(os.environ.get("LAZYAD_LOOPS", "60"))


@pytest.fixture
def printed():
    """The regions that are printed, with all that is inside them, and the loops that got lanes."""
    seen, in_lanes = SimpleNamespace(items=[], lanes=[]), lanes.LanePrinter.print

    class Printer(control._Printer):
        def __init__(self, items):
            seen.items += flattened(items)
            super().__init__(items)

    def print_lanes(self, *ends):
        in_lanes(self, *ends)
        seen.lanes.append(self.loop)

    with (
        patch.object(control, "_Printer", Printer),
        patch.object(lanes.LanePrinter, "print", print_lanes),
    ):
        yield seen


def instructions(printed, op):
    scalars = [item for item in printed.items if isinstance(item, Scalars)]
    return [i for item in scalars for i in item.instructions if i.op == op]


def is_all_inline(printed):
    return all(isinstance(item, Scalars | Control | Swap) for item in printed.items)


def by_numpy(function, *arrays):
    with patch.object(limits, "LEAST_REGION_CALLS", math.inf):
        return [la.value(x) for x in function(*map(la.constant, arrays))]


@contextmanager
def on_threads():
    with (
        patch.dict(os.environ, LAZYAD_NUM_THREADS="3"),
        patch.multiple(independence, _WORTH_THREADS=0, _WORTH_A_COPY=0),
    ):
        yield


def simulation(name, size):
    loss, inputs = loop_programs.PROGRAMS[name]
    given = inputs(np.random.default_rng(0), size)
    arrays = [x for x in given if isinstance(x, np.ndarray)]
    return lambda *nodes: [loss(*nodes, *given[len(arrays) :])], arrays


@pytest.mark.parametrize("name", loop_programs.PROGRAMS)
def test_simulations(name, printed):
    function, arrays = simulation(name, 0.01)
    run = compiled(function, *arrays)
    assert_allclose(run(), by_numpy(function, *arrays), rtol=1e-10)
    assert not run.plan.calls_python
    assert is_all_inline(printed) or name in ("wave", "basin", "plasma")


@pytest.mark.parametrize("name", ["relaxation", "factorisation", "warping", "cutoff"])
def test_indices_that_follow_counters_need_no_check(name, printed):
    function, arrays = simulation(name, 1)
    with patch.dict(os.environ, LAZYAD_NUM_THREADS="1"):
        compiled(function, *arrays)
    assert instructions(printed, "load")
    assert not instructions(printed, "check")
    assert is_all_inline(printed)  # so no array is copied


def test_an_array_is_written_in_place_through_branches_and_inner_loops(printed):
    def function(a, b):
        def step(i, a, b, total):
            def inner():
                return repeat(3, lambda j, a: [put(a, [i + j], at(a, i) + at(b, j))], a)[0]

            new = either(at(a, i) > 0, inner, lambda: a)
            return b, new, total + at(a, i + 1) + a[0]  # reads of the old array, after the write

        return repeat(90, step, a, b, ZERO)

    arrays = np.random.default_rng(0).normal(size=(2, 100))
    for found, expected in zip(compiled(function, *arrays)(), by_numpy(function, *arrays)):
        assert_allclose(found, expected)
    assert is_all_inline(printed)
    assert sum(isinstance(item, Swap) for item in printed.items) == 1


def test_what_is_dead_or_invariant_leaves_the_loop(printed):
    def function(x):
        def step(i, total, dead):
            return np.sin(total) + np.sum(np.exp(x)), np.cos(dead)

        repeat(50, lambda _, y: [np.tanh(y)], x[0])
        return repeat(50, step, ZERO, x)[:1]

    x = np.linspace(0, 1, 30)
    assert_allclose(compiled(function, x)(), by_numpy(function, x))
    assert is_all_inline(printed)
    assert [len(instructions(printed, op)) for op in ("sin", "exp", "cos", "tanh")] == [1, 0, 0, 0]


def test_regions_that_differ_only_in_numbers_share_their_code():
    def function(x, steps):
        total = x[0]
        for t in range(steps):
            (total,) = repeat(
                20 + t, lambda i, s, t=t: [np.sin(s / (t + 1.5) + at(x, i + t))], total
            )
            total = total / 100
        return [total]

    x, counts = np.cos(np.arange(100.0)), []
    for steps in 10, 30:
        with patch.object(linker, "Code", wraps=linker.Code) as code:
            run = compiled(partial(function, steps=steps), x)
        counts.append(code.call_count)
        assert_allclose(run(), by_numpy(partial(function, steps=steps), x))
    assert counts[1] <= counts[0] < 6


def test_plans_that_differ_only_in_numbers_share_their_code():
    def scaled(factor):
        return lambda x: repeat(33, lambda i, s: [np.cos(s * factor - at(x, i))], ZERO)

    x, factors = np.cos(np.arange(33.0)), [0.3, 0.4, 0.6, 0.7, 0.8]
    with patch.object(linker, "Code", wraps=linker.Code) as code:
        runs = [compiled(scaled(factor), x) for factor in factors]
    assert_allclose([run() for run in runs], [by_numpy(scaled(factor), x) for factor in factors])
    assert sum(bool(call.kwargs) for call in code.call_args_list) == 2


def test_the_unwritten_part_of_a_tape_is_never_touched(printed):
    def function(x):
        tape = apply(UNFILLED, (x,), {"shape": (1 << 27,), "dtype": x.dtype})
        return [at(repeat(10, lambda i, tape: [put(tape, [i], x * i)], tape)[0], 3)]

    run = compiled(function, 2.0)
    assert run() == [6.0]
    assert not any("134217728" in kernel for kernel in run.plan.summary.kernels)


def test_only_the_side_that_runs_can_fail(printed):
    def function(x, k):
        def step(i, total):
            def risky():
                return total + at(x, k) + np.linalg.cholesky(np.diag(x))[0, 0]

            return [either(k < 2, risky, lambda: total + np.where(i > 0, 1.0, 2.0))]

        return repeat(5, step, ZERO)

    run = compiled(function, np.array([4.0, 1.0]), 1)
    assert run() == [15]
    assert run(np.array([-4.0, np.nan]), np.int64(9)) == [6]
    assert run(np.array([-4.0, 1.0]), np.int64(1)) is None
    assert run(np.array([4.0, 1.0]), np.int64(-3)) is None


def test_a_loop_with_no_steps_checks_nothing():
    run = compiled(
        lambda x, k, n: repeat(n, lambda _, s: [s + at(x, k)], ZERO, bound=9), [1.0], 0, 3
    )
    assert run() == [3]
    assert run(np.ones(1), np.int64(5), np.int64(0)) == [0]
    assert run(np.ones(1), np.int64(5), np.int64(1)) is None


def test_a_cheap_branch_is_a_select(printed):
    def function(x):
        return repeat(9, lambda i, s: [either(s > 1, lambda: s - 1, lambda: s + at(x, i))], ZERO)

    assert_allclose(compiled(function, np.full(9, 0.7))(), by_numpy(function, np.full(9, 0.7)))
    assert sum(isinstance(item, Control) for item in printed.items) == 1


@pytest.mark.parametrize(
    "call",
    [
        at,
        lambda x, k: np.linalg.inv(np.diag(x[:2] * 0 + 9 - k)),
        lambda x, k: np.take(x.astype("e"), k),
    ],
)
def test_an_unused_call_still_fails_an_endless_loop(call):
    def function(x, stop):
        def step(k, y):
            call(y, k)
            return (k < stop), y + 1

        return record_loop(UNBOUNDED, step, [x])

    run = compiled(function, np.ones(9), 8)
    assert run()[0] == 9
    assert run(np.ones(9), np.int64(1 << 60)) is None


def test_an_op_with_no_lowering_is_called_from_the_loop():
    def function(a, b):
        return repeat(7, lambda i, a, b: (np.sort(np.sin(b * i)), a), a, b)

    arrays = np.random.default_rng(0).normal(size=(2, 50))
    run = compiled(function, *arrays)
    assert_allclose(run(), by_numpy(function, *arrays))
    assert run.plan.summary.fallbacks.total() == 1
    assert "a loop of 7 steps" in run.plan.summary.kernels


@pytest.mark.parametrize("counts", [(1, 1), (2, 1), (0, 2), None])
def test_an_implicit_step_calls_lapack_itself(counts):
    def function(bands, u):
        solve = partial(banded.solve_banded, counts) if counts else banded.solveh_banded
        return repeat(5, lambda _, u: [solve(bands, np.sin(u))], u)

    lower, upper = counts or (0, 2)
    bands, u = np.full((lower + upper + 1, 9), 0.3) + np.arange(9) / 50, np.ones((9, 2))
    bands[upper] = 2
    run = compiled(function, bands, u)
    assert not run.plan.calls_python
    assert_allclose(run(), by_numpy(function, bands, u))
    assert run(0 * bands, u) is None


@pytest.mark.parametrize("endless_step", [None, 0, 63])
def test_ctrl_c_stops_an_endless_loop(endless_step):
    def spin(x, is_endless):
        return record_loop(UNBOUNDED, lambda _, y: (is_endless, np.sin(y)), [x])[1]

    def function(x, k):
        if endless_step is None:
            return [spin(x, k >= 0)]
        return repeat(64, lambda i, total: [total + spin(x + i, i == k)], ZERO)

    with on_threads():
        run = compiled(function, 1.0, endless_step or 0)
    assert (endless_step is None) != any("on threads" in k for k in run.plan.summary.kernels)
    timer = threading.Timer(0.1, _thread.interrupt_main)
    timer.start()
    with pytest.raises(KeyboardInterrupt):
        run()
    timer.join()
    assert run(np.float64(1), np.int64(-1)) is not None


@pytest.mark.parametrize("name", ["factorisation", "cutoff", "orbit", "plasma"])
def test_independent_steps_run_in_lanes(name, printed):
    function, arrays = simulation(name, 1)
    with patch.dict(os.environ, LAZYAD_NUM_THREADS="2"), patch.object(lanes, "_LEAST_GAIN", 0):
        run = compiled(function, *arrays)
    assert printed.lanes
    assert any("on threads" in k for k in run.plan.summary.kernels) == (name in ("cutoff", "orbit"))
    with patch.object(independence, "_FEWEST_STEPS", math.inf):
        assert_allclose(run(), compiled(function, *arrays)(), rtol=1e-11)
    assert run() == run()


def test_lanes_that_are_not_in_use_neither_fail_nor_write(printed):
    def function(x, where, out):
        def step(i, out):
            k = at(where, i)
            return [either(k < 100, lambda: put(out, [i], np.exp(at(x, k))), lambda: out)]

        return repeat(37, step, out)

    where = np.where(np.arange(37) % 3, 1 << 40, np.arange(37) % 5)
    with patch.object(lanes, "_LEAST_GAIN", 0), on_threads():
        run = compiled(function, np.arange(5.0), where, np.zeros(40))
    assert printed.lanes
    assert_allclose(run(), by_numpy(function, np.arange(5.0), where, np.zeros(40)))
    where[36] = 5
    assert run() is None


def test_a_side_that_no_lane_takes_reads_nothing(printed):
    def function(x, far):
        def step(i, total):
            def inner(k, total):
                j = k + far
                return [either(at(x, i) > 9, lambda: total + at(x, j), lambda: total)]

            return repeat(3, inner, total)

        return repeat(40, step, ZERO)

    with patch.multiple(lanes, _LEAST_GAIN=0, _WORTH_SKIPPING=100):
        run = compiled(function, np.ones(40), 1 << 58)
    assert printed.lanes
    assert run() == [0]


@pytest.mark.parametrize("dtype", ["i1", "u4", "i8", "u8"])
def test_a_random_number_generator_stays_native(dtype):
    def step(_, x):
        x = x ^ (x << 5)
        return [x ^ (x >> 3)]

    def function(x):
        return repeat(20, step, x)

    x = np.array([1, 77, -3]).astype(dtype)
    run = compiled(function, x)
    assert not run.plan.calls_python
    assert_array_equal(run(), by_numpy(function, x), strict=True)


def test_a_fallback_is_handed_a_python_int():
    def function(x):
        return repeat(30, lambda k, x: [np.sin(x) + np.ldexp(x, python_number(-(k % 7)))], x)

    x = np.linspace(0, 1, 5, dtype=np.float32)
    assert_allclose(compiled(function, x)(), by_numpy(function, x), rtol=1e-5)


NUMBERS = {
    int: [0, 1, -1, 7, -3, 1 << 31, 3037000500, (1 << 63) - 1, -(1 << 63)],
    float: [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 800.0, 1e300, math.inf, -math.inf, math.nan],
    bool: [False, True],
}


def assert_acts_as_python(declared, function, *kinds):
    def record(*nodes):
        return [apply(declared, [python_number(node) for node in nodes])]

    run = compiled(record, *(kind(1) for kind in kinds))
    assert not run.plan.calls_python
    for numbers in product(*map(NUMBERS.get, kinds)):
        try:
            expected = np.array(function(*numbers), run.plan.results[0][1])
        except (ArithmeticError, ValueError, TypeError):
            expected = None
        found = run(*(np.array(x)[()] for x in numbers))
        assert (found is None) == (expected is None), numbers
        if found and expected.dtype.kind == "f":
            assert_allclose(found[0], expected, rtol=1e-15, err_msg=str(numbers))
        elif found:
            assert found[0] == expected, numbers


@pytest.mark.parametrize("kinds", [(int, int), (float, float), (int, float), (bool, bool)])
def test_pythons_arithmetic_fails_where_python_raises_or_an_int_overflows(kinds):
    names = {"add": "add", "subtract": "sub", "multiply": "mul", "divide": "truediv"}
    names |= {"floor_divide": "floordiv", "remainder": "mod"}
    for ufunc, name in names.items():
        assert_acts_as_python(ARITHMETIC[getattr(np, ufunc)], getattr(operator, name), *kinds)
    for ufunc, function in (np.negative, operator.neg), (np.absolute, abs):
        assert_acts_as_python(ARITHMETIC[ufunc], function, kinds[0])


def test_the_math_module_fails_where_it_raises():
    for name, declared in MATH.items():
        kinds = [float] * getattr(np, name).nin
        assert_acts_as_python(declared, getattr(math, name), *kinds)
    assert_acts_as_python(ARITHMETIC[np.power], operator.pow, float, float)
    assert_acts_as_python(TRUNCATE, lambda x: int(x) if x != -(2.0**63) else None, float)


def test_a_python_int_takes_the_type_of_an_array_that_can_hold_it():
    run = compiled(lambda a, k: [a + python_number(k)], np.ones(3, np.int8), 100)
    assert_array_equal(run()[0], np.full(3, 101, np.int8), strict=True)
    assert run(np.ones(3, np.int8), np.int64(200)) is None


def test_python_ints_are_compared_natively():
    run = compiled(lambda a, b: [np.less(python_number(a), python_number(b))], 1, 2)
    assert run() == [True]
    assert not run.plan.calls_python


def test_remainders_are_exact():
    rng = np.random.default_rng(0)
    b = np.exp(rng.uniform(-50, 50, 4000))
    a = b * rng.integers(-(1 << 54), 1 << 54, 4000) // 2 ** rng.integers(0, 54, 4000)
    a = np.stack([a, np.nextafter(np.round(a / b) * b, 0), np.round(a / b) * b])
    for dtype in "fd":
        x, y = a.astype(dtype), b.astype(dtype)
        assert_array_equal(compiled(lambda x, y: [x % y], x, y)()[0], x % y)


def test_on_a_gpu_a_body_is_captured_once(cupy):
    def function(x, y):
        def step(i, a, b):
            def inner():
                return repeat(i % 3, lambda j, a: [put(a, [j], at(a, j) + at(b, i))], a, bound=3)[0]

            new = either(at(a, i) > 0, inner, lambda: np.sort(a))
            return i < np.sum(b > 0), np.roll(b, 1) + 0.1 * np.sin(new), new

        return repeat(4, lambda _, a, b: record_loop(UNBOUNDED, step, [a, b])[1:], x, y)

    arrays, step = np.random.default_rng(0).normal(size=(2, 50)), la.jit(function)
    for _ in range(2):
        found = step(*map(cupy.asarray, arrays))
    assert_allclose([array.get() for array in found], by_numpy(function, *arrays), rtol=1e-10)
    (version,) = versions(step)
    assert version.plan.summary.fallbacks.total() == 1
    assert sum(len(segment.launches) for segment in version.plan.linked.segments) < 30


@pytest.mark.parametrize("seed", range(LOOPS))
def test_random_nests(seed):
    rng = np.random.default_rng([seed, int(os.environ.get("LAZYAD_SEED", "0"))])
    block = random_regions.random_block(rng)
    kept = [name for name in random_regions.NAMES if name != "p" and rng.random() < 0.8] or ["p"]
    states = [random_regions.random_state(rng) for _ in "ab"]
    with ExitStack() as stack:
        if seed % 2:
            stack.enter_context(patch.multiple(lanes, _LEAST_GAIN=0))
        if seed % 3 == 0:
            stack.enter_context(on_threads())
        if seed % 5 == 0:
            stack.enter_context(as_if_large())
        run = compiled(random_regions.program(block, random_regions.RECORDED, kept), *states[0])
    assert not run.plan.calls_python or "sort" in str(block)
    for state in states:
        expected = random_regions.program(block, random_regions.PLAIN, kept)(*state)
        for name, found, wanted in zip(kept, run(*state), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-6, 1e-6, err_msg=f"{name} of {block}")


def test_the_listings_show_a_loop(monkeypatch, capsys):
    monkeypatch.setenv("LAZYAD_SHOW", "tensors,steps,code")
    function, arrays = simulation("basin", 0.01)
    compiled(function, *arrays)
    shown = capsys.readouterr().err
    assert all(part in shown for part in (" = parameter()", "while b", "swap b", "define i32"))


@pytest.mark.parametrize("seed", range(LOOPS // 15))
def test_gradients_of_random_nests(seed):
    rng = np.random.default_rng([seed, int(os.environ.get("LAZYAD_SEED", "0")), 1])
    block, state = random_regions.random_block(rng), random_regions.random_state(rng)
    reals = tuple(k for k, array in enumerate(state) if array.dtype.kind == "f")

    def loss(*state):
        results = random_regions.program(block, random_regions.RECORDED)(*state)
        return sum(np.sum(np.sin(results[k])) for k in reals)

    def gradients(*state):
        value, grads = la.value_and_grad(loss, reals)(*state)
        return [value, *grads]

    with on_threads(), patch.multiple(lanes, _LEAST_GAIN=0):
        run = compiled(gradients, *state)
    with patch.object(limits, "LEAST_REGION_CALLS", math.inf):
        expected = gradients(*state)
    for found, wanted in zip(run(), expected, strict=True):
        assert_allclose(found, wanted, 1e-6, 1e-6, err_msg=str(block))
