"""A Python loop in a trace is compiled as a loop, and gives what running it eagerly gives."""

import os
from contextlib import nullcontext
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
from helpers import as_if_large, versions
from scipy import special

import lazyad as la
from lazyad.compiler.lowering import repeats, rolling
from lazyad.replay.hot import HOT

LOOPS = int(os.environ.get("LAZYAD_LOOPS", "48"))
DATA = np.cos(np.arange(40 * 24.0)).reshape(40, 24)


@pytest.fixture
def lowered():
    """The nodes that are lowered one by one."""
    nodes, add = [], rolling.Lowering.add
    with patch.object(rolling.Lowering, "add", lambda self, n: (nodes.append(n), add(self, n))):
        yield nodes


def assert_compiled_matches(function, *points):
    eager = la.value_and_grad(function, tuple(range(len(points[0]))))
    compiled = la.jit(eager)
    for point in points:
        (value, grads), (expected, slopes) = compiled(*point), eager(*point)
        for a, b in zip([value, *grads], [expected, *slopes]):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)
    assert versions(compiled)


def pendulum(x, steps):
    angle, speed, path = x[0], x[1], []
    for i in range(steps):
        speed = speed - 0.01 * x[2] * np.sin(angle) + 1e-3 * np.cos(0.1 * i)
        angle = angle + 0.01 * speed
        path.append(angle)
    return np.sum(np.array(path) ** 2)


def recurrence(x, steps):
    y = np.zeros(steps + 2)
    y[:2] = x[:2]
    for i in range(2, len(y)):
        y[i] = x[2] * np.tanh(y[i - 1]) - 0.5 * y[i - 2] + 1 / i
    return y @ y


def leapfrog(x, steps):
    old = new = x[0] * np.sin(np.linspace(0, 3, 50))
    for _ in range(steps):
        old, new = new, 2 * new - old + 0.1 * x[1] * (np.roll(new, 1) - 2 * new + np.roll(new, -1))
    return np.sum(new**2)


def sweeps(x, steps):
    u = np.outer(x, x).repeat(4, 0).repeat(4, 1)
    for _ in range(steps // 100):
        for i in range(1, 11):
            for j in range(1, 11):
                u[i, j] = (u[i - 1, j] + u[i + 1, j] + u[i, j - 1] + u[i, j + 1]) / 4.5
    return np.sum(u**2)


def implicit(x, steps):
    matrix, u = np.eye(9) + 0.01 * x[0] * DATA[:9, :9] ** 2, np.full(9, x[1])
    for _ in range(steps):
        u = np.linalg.solve(matrix, u + 0.01 * np.sin(u))
    return np.sum(u)


def until_done(x, steps):
    z, clock = x[0] + 1j * x[1], x[2] * 0
    while clock < steps:
        z, clock = z * np.exp(0.01j * abs(z)), clock + 1
    return z.real


@pytest.mark.parametrize("program", [pendulum, recurrence, leapfrog, sweeps, implicit, until_done])
def test_compiling_costs_what_the_body_does(program, lowered):
    counts = []
    for steps in 600, 1200:
        points = [np.array([0.3, 0.5, 0.9])], [np.array([0.7, 0.2, 0.4])]
        assert_compiled_matches(lambda x, steps=steps: program(x, steps), *points)
        counts.append(len(lowered))
        lowered.clear()
    assert counts[1] < 1.3 * counts[0] < 1000


def test_a_hot_graph_and_a_second_derivative_have_loops_too(lowered):
    x = la.Variable([0.3, 0.5, 0.9])
    with la.trace():
        y = recurrence(x, 1500)
    for _ in range(HOT + 3):
        x.value, x.grad = x.value * 1.01, None
        y.forward()
        y.backward()
    np.testing.assert_allclose(x.grad, la.grad(recurrence)(x.value, 1500))
    hessian = la.hessian(recurrence)
    np.testing.assert_allclose(la.jit(hessian)(x.value, 1500), hessian(x.value, 1500))
    assert 0 < len(lowered) < 1500


def test_a_failure_inside_a_loop_is_raised():
    def walk(x, following):
        position, total = following[0], 0.0
        for _ in range(500):
            position = following[position]
            total = total + x[position]
        return total

    step, following = la.jit(walk), np.roll(np.arange(600), -1)
    assert step(np.ones(600), following) == 500
    following[300] = 600
    with pytest.raises(IndexError):
        step(np.ones(600), following)


# Each changes the state `s`: arrays a, b (24), m (6, 6), the scalars p, q and the list `kept`.
STATEMENTS = [
    "s.a = np.sin(s.a) + 0.3 * s.b",
    "s.a, s.b = s.b, s.a",
    "s.p, s.q = s.q, np.tanh(s.p + s.q)",
    "s.a[i % 24] = s.p * np.cos(s.b[-1 - i % 24])",
    "s.b[i % 20 : i % 20 + 4] += 0.1 * np.sin(s.a[20 - i % 20 :][:4])",
    "s.b[1:-1] = 0.5 * (s.b[2:] + s.b[:-2]) * np.cos(s.q)",
    "s.p = np.sin(s.p + s.a[i % 7] * s.m[i % 6, i % 5])",
    "s.q = np.cos(s.q + s.a @ DATA[i])",
    "s.q = np.cos(s.q * i) / (1 + i) + 0.01 * i",
    "s.m[i % 6] = np.tanh(s.m[:, i % 4] + s.a[::4])",
    "s.m = np.tanh(s.m @ s.m.T) * 0.5 + s.b[:6]",
    "s.m[..., i % 6] *= np.cos(s.p)",
    "s.a[:6] = np.linalg.solve(np.tanh(s.m) + 7 * np.eye(6), s.b[6:12])",
    "s.p = 0.1 * np.linalg.slogdet(np.tanh(s.m[:3, :3]) + 4 * np.eye(3))[1] + 0.5 * s.p",
    "s.b = 0.5 * s.b[np.arange(24) * 5 % 24] + 0.1 * x",
    "s.a[[i % 24, 3, 3]] = s.b[:3] * 0.7",
    "np.add.at(s.b, np.array([1, i % 9, 1]), 0.1 * np.sin(s.p))",
    "s.kept.append(s.p * 1.0)",
    "s.kept.append(s.q) if i % 5 == 0 else None",
    "s.kept.append(np.sum(s.a[2:] * np.exp(y[0, 0] * 0.1)))",
    "s.p = s.p * 0.5 + 0.2 * s.kept[-min(3, len(s.kept))]",
    "s.q = np.sin(s.kept[i // 2 % len(s.kept)] + s.q)",
    "s.a = np.fft.ifft(np.fft.fft(s.a) * np.exp(1j * s.p)).real",
    "s.b = np.cumsum(np.sin(s.b)) / 24 + np.max(s.a + 1e-3 * DATA[0]) * 0.1",
    "s.p = s.p + 0.1 if np.sum(np.cos(s.a)) > -30 else s.p",
    "s.q = x[i % 24] * y[1, 2]",
    "s.p = 0.25",
    "s.b = x * 1.0",
    "s.a = np.zeros(24) + s.q",
    "s.a = np.sort(s.a + DATA[1]) * 0.5",
    "s.m = s.m.T",
    "s.b = s.b[::-1]",
    "s.b[:] = s.a",
]


@pytest.mark.parametrize("seed", range(LOOPS))
def test_random_loops(seed):
    rng = np.random.default_rng([seed, int(os.environ.get("LAZYAD_SEED", "0"))])
    loops = [
        (rng.integers(5, 40), rng.choice(STATEMENTS, rng.integers(1, 6)))
        for _ in range(rng.integers(1, 3))
    ]

    def program(x, y):
        s = SimpleNamespace(a=x * 1.0, b=np.cos(x), m=y * 1.0, p=x[0], q=0.5, kept=[y[0, 1]])
        for steps, lines in loops:
            code = compile("\n".join(lines), __file__, "exec")
            for i in range(steps):
                exec(code, {"np": np, "DATA": DATA, "s": s, "i": i, "x": x, "y": y})
        arrays = s.a @ DATA[2] + s.b @ DATA[3] + np.sum(s.m * DATA[:6, :6])
        return arrays + s.p + 2 * s.q + np.sum(np.sin(np.array(s.kept)))

    with (
        patch.multiple(repeats, _FEWEST_NODES=10, _FEWEST_STEPS=4),
        as_if_large() if seed % 3 == 0 else nullcontext(),
    ):
        assert_compiled_matches(
            program, *([rng.normal(size=24), rng.normal(size=(6, 6))] for _ in "ab")
        )


def forced(x):
    u, times = x[0], np.linspace(0, 2, len(x))
    for i in range(200):
        u = u + 0.01 * (np.interp(0.01 * i, times, x) - np.interp(u, times, x) * special.ndtr(u))
    return u


def spectral(x):
    u = np.outer(x, x)
    for _ in range(20):
        u = np.fft.irfft2(np.fft.rfft2(np.sin(u)) * 0.9)
    return np.sum(u**2)


def lowest_modes(x):
    a = np.diag(x) + 0.1
    for _ in range(60):
        a = a + 0.001 * np.outer(*[np.linalg.eigh(a)[1][:, 0]] * 2) / np.linalg.norm(a, 2)
    return np.sum(a**2)


@pytest.mark.parametrize("function", [forced, spectral, lowest_modes])
def test_tables_transforms_and_spectra_in_a_loop(function, lowered):
    assert_compiled_matches(function, (np.linspace(0.1, 1, 16),), (np.linspace(0.2, 1.5, 16),))
    assert len(lowered) < (150 if function is spectral else 1500)
