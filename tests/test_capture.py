"""Python's loops and branches become regions, and do what a plain call does."""

import _thread
import dataclasses
import itertools
import math
import threading
import time
import traceback

import numpy as np
import pytest
from capturing import captured, written_out
from scipy import ndimage

import lazyad as la
from lazyad.graph.ledger import tick

P = np.array([0.3, -0.8, 0.5, 0.9, -0.2, 0.7])
TABLE = np.cos(np.arange(72.0)).reshape(12, 6)
MODES = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


def growing_list(p):
    history = [p[0]]
    for row in TABLE:
        history.append(0.5 * history[-1] + math.sin(row @ p))
    return np.sum(np.array(history) ** 2)


def filtered_list(p):
    kept = []
    for row in TABLE:
        if row @ p > 0:
            kept.append(row @ p**2)
    return sum(kept) / len(kept)


def comprehension(p):
    return np.sum(np.array([np.tanh(row * p).sum() for row in TABLE]) ** 3)


@dataclasses.dataclass
class Tank:
    level: float = 0.0

    def fill(self, inflow, top):
        self.level += inflow
        spill = max(self.level - top, 0.0)
        self.level -= 0.9 * spill
        return spill


def methods(p):
    tank, total = Tank(), 0.0
    for row in TABLE:
        total += tank.fill(abs(row @ p), p[3]) ** 2
    return total + tank.level


def dictionary(p):
    state = {"x": p[0], "v": 0.0}
    for _ in range(20):
        state["v"] -= 0.1 * math.sin(state["x"]) * p[2]
        state["x"] += 0.1 * state["v"]
    return state["x"] * state["v"]


def newton(p):
    x = 5.0
    while abs(x**3 - p[3] - 2) > 1e-12:
        x -= (x**3 - p[3] - 2) / (3 * x**2)
    return x * p[0]


def early_return(p):
    total = 0.0
    for i, row in enumerate(TABLE):
        if row[0] < -0.8:
            continue
        total += (row @ p) ** 2
        if total > 9:
            return total * i
    return total * p[0]


def triangle(p):
    a = np.outer(p, p) + np.eye(6)
    for i, j in itertools.product(range(6), range(6)):
        a[i][j] -= 0.1 * np.dot(a[i, :j], a[:j, j])
    return np.sum(a**2)


def swapping(p):
    old, new = np.sin(p), np.zeros(6)
    for _ in range(11):
        new[1:] = 0.5 * (old[1:] + old[:-1]) * p[3]
        old, new = new, old
    return old @ p + 2 * new @ p


def writing_or_rebinding(p):
    x = np.sin(p)
    for row in TABLE:
        if row @ p > 0:
            x = np.cos(x * row)
        else:
            x[1:] *= 0.5
    return x @ p


def masks(p):
    x = p.copy()
    for row in TABLE:
        x[x * row > 0.1] *= 0.9
        x[int(abs(x[0]) * 40) % 6] += 0.1 * x[x < 0].sum()
    return x @ x


PROGRAMS = pytest.mark.parametrize(
    "program",
    [
        *(growing_list, filtered_list, comprehension, methods, dictionary, newton, early_return),
        *(triangle, swapping, writing_or_rebinding, masks),
    ],
)


@MODES
@PROGRAMS
def test_value_and_gradient(program, mode):
    step = mode(la.value_and_grad(program))
    with captured() as (regions, obstacles):
        value, grad = step(P)
    assert regions and not obstacles
    with written_out():
        np.testing.assert_allclose(grad, la.grad(program)(P), 1e-9, 1e-12)
    np.testing.assert_allclose(value, program(P), 1e-12)


@pytest.mark.parametrize("program", [growing_list, methods, newton, triangle])
@pytest.mark.parametrize(
    "transformed",
    [
        lambda f: la.hvp(f, (P,), (TABLE[0],)),
        lambda f: la.jvp(f, (P,), (TABLE[0],))[1],
        lambda f: la.vmap(f)(P + 0.3 * TABLE[:3]),
    ],
    ids=["hvp", "jvp", "vmap"],
)
def test_other_transforms(program, transformed):
    with captured() as (regions, obstacles):
        found = transformed(program)
    assert regions and not obstacles
    with written_out():
        np.testing.assert_allclose(found, transformed(program), 1e-8, 1e-11)


def test_other_paths_need_no_new_trace():
    step = la.jit(la.value_and_grad(methods))
    step(P)
    with captured() as (regions, _):
        for p in TABLE:
            np.testing.assert_allclose(step(p)[0], methods(p), 1e-12)
    assert not regions


def decay(rate, steps):
    x = 1.0
    for _ in range(steps):
        x -= rate * x / steps
    return x


def test_a_long_loop_makes_few_nodes_with_no_jit():
    started = tick()
    assert la.grad(decay)(0.5, 10**6) == pytest.approx(-math.exp(-0.5), 1e-5)
    assert tick() - started < 5000


def test_a_long_loop_under_trace_follows_its_leaves():
    rate, started = la.Variable(0.5), tick()
    with la.trace():
        x = 1.0
        for _ in range(10**6):
            x = x - rate * x / 10**6
    assert tick() - started < 5000
    rate.value = 2.0
    la.forward(x)
    la.backward(x)
    np.testing.assert_allclose([x.value, -rate.grad], math.exp(-2), 1e-5)


def tally(counts, positions, weight):
    for position in positions:
        counts[position] += weight
    return counts[0]


def test_a_late_bad_index_raises_at_the_users_line_and_writes_nothing():
    counts, positions, step = np.zeros(4), np.arange(100_000) % 4, la.jit(tally)
    assert step(counts, positions, 1.0) == 25_000
    positions[90_000] = 4
    with pytest.raises(IndexError, match="index 4 is out of bounds") as caught:
        step(counts, positions, 1.0)
    lines = [entry.line for entry in traceback.extract_tb(caught.tb)]
    assert "counts[position] += weight" in lines
    assert counts.tolist() == [25_000] * 4


def test_ctrl_c_stops_an_endless_loop():
    @la.jit
    def climb(x, rate):
        while x < 1:
            x += rate
        return x

    assert climb(0.0, 0.25) == 1
    threading.Timer(0.3, _thread.interrupt_main).start()
    with pytest.raises(KeyboardInterrupt):
        climb(0.0, 0.0)
        time.sleep(5)
    assert climb(0.0, 0.5) == 1


def printing(p):
    for row in TABLE:
        p = np.sin(p + row) if p[0] > 0 else p * row
        print("step")
    return p.sum()


def shrinking(p):
    x = np.tile(p, 3)
    for _ in range(12):
        x = x[1:] * x[:-1] + 0.5 if x[0] > -9 else x
    return x.sum()


def filtering_in_place(p):
    x, smooth = p.copy(), np.zeros(6)
    for row in TABLE:
        ndimage.uniform_filter1d(x, 3, output=smooth)
        x = smooth * row if smooth[0] > 0 else smooth + row
    return x @ smooth


@MODES
@pytest.mark.parametrize("program", [printing, shrinking, filtering_in_place])
def test_what_cannot_be_captured_is_right_too(program, mode):
    with captured():
        value, grad = mode(la.value_and_grad(program))(P)
    with written_out():
        np.testing.assert_allclose(grad, la.grad(program)(P), 1e-9, 1e-12)
    np.testing.assert_allclose(value, program(P), 1e-12)


def test_explain_names_the_loop_and_the_reason(capsys):
    step = la.jit(la.grad(printing))
    step(P)
    assert capsys.readouterr().out == "step\n" * len(TABLE)
    la.explain(step)
    line = f":{printing.__code__.co_firstlineno + 1}"
    assert any(line in text and "print" in text for text in capsys.readouterr().out.splitlines())


@pytest.mark.parametrize(
    "test",
    [
        lambda x: type(x) is float,
        lambda x: isinstance(2 * x + 1, np.generic),
        lambda x: hasattr(x, "shape"),
    ],
)
@pytest.mark.parametrize("pick", [lambda x: max(x, 0.1), lambda x: x if x > 0.1 else 0.1])
def test_a_type_that_depends_on_the_path(pick, test):
    def program(p):
        x = pick(p[0])
        return x * p[1] * (3 if test(x) else 5)

    step = la.jit(program)
    for p in P, -P, 2 * P:
        assert step(p) == pytest.approx(program(p))


def test_a_type_that_changes_after_the_first_step():
    def program(p):
        x = 0
        for row in TABLE:
            x = x + row @ p + isinstance(x, int)
        return x

    with captured():
        assert la.jit(program)(P) == pytest.approx(program(P))


def test_a_type_that_a_loop_has_hidden_is_refused():
    def program(p):
        x = 0.0
        for row in TABLE:
            x = max(x + float(row[0]), p[0]) if row @ p > 0 else 0.5
        return x * isinstance(x, float) + isinstance(x, np.generic)

    with captured(), pytest.raises(la.UnsupportedError, match="tests the type of a number"):
        la.jit(program)(P)


@MODES
@pytest.mark.parametrize(
    "differs", [lambda a, b: not np.array_equal(a, b), lambda a, b: (a != b).any()]
)
def test_a_warm_cache_of_the_last_point_is_refused(differs, mode):
    last = {}

    def program(p):
        if not last or differs(p, last["at"]):
            last["at"], last["cost"] = p.copy(), p @ p
        return last["cost"]

    program(P)
    with pytest.raises(la.ConversionError, match="equal to a stored array"):
        mode(la.grad(program))(P)
