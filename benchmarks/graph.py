"""The graph's own costs: a small gradient three ways, long graphs, writes, and jit's watch.

python benchmarks/graph.py [section ...]
"""

import subprocess
import sys
import time
import tracemalloc
from functools import partial

import numpy as np
from timing import microseconds, peak_kilobytes
from workloads import predator_prey

import lazyad as la

rng = np.random.default_rng(0)


def trace_product():
    """The gradient of trace(a @ b) at 30x30."""
    a, b = rng.random((2, 30, 30))

    def built_anew():
        x, y = la.Variable(a), la.Variable(b)
        root = np.trace(x @ y)
        root.backward()
        return root.value, x.grad, y.grad

    x, y = la.Variable(a), la.Variable(b)
    root = np.trace(x @ y)

    def replayed():
        x.value, y.value, x.grad, y.grad = a, b, None, None
        value = root.forward()
        root.backward()
        return value, x.grad, y.grad

    step = la.jit(la.value_and_grad(lambda a, b: np.trace(a @ b), (0, 1)))

    def by_hand():
        return np.trace(a @ b), b.T.copy(), a.T.copy()

    ways = {"built anew": built_anew, "replayed": replayed, "by hand in NumPy": by_hand}
    for name, call in {**ways, "jit": lambda: step(a, b)}.items():
        print(f"  {name:18}{microseconds(call):7.1f} µs")
    for call in ways.values():
        for found, expected in zip(call(), by_hand()):
            np.testing.assert_allclose(found, expected)


def chain():
    """A chain of a million nodes."""
    x = la.Variable(1.0)
    marks = [time.perf_counter()]
    y = x
    for _ in range(1_000_000):
        y = y + x
    marks.append(time.perf_counter())
    x.value = 2.0
    assert y.forward() == 2_000_002
    marks.append(time.perf_counter())
    y.backward()
    assert x.grad == 1_000_001
    marks.append(time.perf_counter())
    del y
    marks.append(time.perf_counter())
    for name, seconds in zip(["build", "forward", "backward", "free"], np.diff(marks)):
        print(f"  {name:18}{seconds:7.2f} s")


def training():
    """Growth of Python's heap from step 5,000 to step 100,000."""
    for name in "replayed", "rebuilt":
        x = la.Variable(rng.random(20))
        loss = np.sum(np.sin(x) ** 2)
        for step in range(100_000):
            if step == 4000:
                tracemalloc.start()
            if step == 5000:
                before, _ = tracemalloc.get_traced_memory()
            if name == "rebuilt":
                loss = np.sum(np.sin(x) ** 2)
            x.cleargrad()
            loss.backward()
            x.value -= 1e-5 * x.grad
        print(f"  {name:18}{tracemalloc.get_traced_memory()[0] - before:7} bytes")
        tracemalloc.stop()


def fill_one_by_one(x):
    y = np.zeros(len(x))
    for i in range(len(x)):
        y[i] = 0.5 * y[i - 1] + x[i]
    return np.sum(y)


def fill_once(mode, n):
    """Print the time of a first call, and the growth of peak memory, in this new process."""
    step = la.grad(fill_one_by_one)
    step = la.jit(step) if mode == "jit" else step
    step(np.ones(300))
    before, start = peak_kilobytes(), time.perf_counter()
    assert step(np.ones(n))[0] == 2
    print(time.perf_counter() - start, peak_kilobytes() - before)


def fill():
    """Filling an array one element at a time, with its gradient, at n = 10,000 and 100,000."""
    for mode in "eager", "jit":
        costs = []
        for n in 10_000, 100_000:
            command = [sys.executable, __file__, "--fill", mode, str(n)]
            runs = [subprocess.check_output(command).split() for _ in range(3)]
            costs.append(np.array(runs, float).min(axis=0))
        (short, small), (long, large) = costs
        print(
            f"  {mode:6}{short:.2f} s to {long:.2f} s ({long / short:.1f}x), "
            f"{small / 1024:.0f} MB to {large / 1024:.0f} MB ({large / small:.1f}x)"
        )


def first_call():
    """The first jit call on a loop of 1,000 and of 10,000 Runge-Kutta steps."""
    eager = la.value_and_grad(partial(predator_prey, np), (0, 1))
    la.jit(np.negative)(1.0)
    for steps in 1000, 10_000:
        args, marks = (np.ones(4), np.ones(2) + 0.1, rng.random((steps, 2))), [time.perf_counter()]
        for step in eager, la.jit(eager):
            step(*args)
            marks.append(time.perf_counter())
        print(
            "  {:6} steps: eager {:.2f} s, first jit call {:.2f} s".format(steps, *np.diff(marks))
        )


def watch():
    """A jitted logistic gradient on 40 MB of data, by how the function gets that data."""
    data, w = rng.normal(size=(100_000, 50)), rng.normal(size=50) / 10
    leaf = la.constant(data)

    def loss(w, x):
        return np.mean(np.log1p(np.exp(x @ w)))

    given = la.jit(la.grad(loss))
    closed, on_leaf = (
        la.jit(la.grad(lambda w: loss(w, data))),
        la.jit(la.grad(lambda w: loss(w, leaf))),
    )
    ways = {
        "as an argument": lambda: given(w, data),
        "closed over": lambda: closed(w),
        "in a constant leaf": lambda: on_leaf(w),
    }
    for name, call in ways.items():
        call()
        print(f"  {name:20}{microseconds(call):7.0f} µs")


if __name__ == "__main__":
    if sys.argv[1:2] == ["--fill"]:
        fill_once(sys.argv[2], int(sys.argv[3]))
    else:
        for section in trace_product, chain, training, fill, first_call, watch:
            if section.__name__ in sys.argv[1:] or len(sys.argv) == 1:
                print(section.__doc__, flush=True)
                section()
