"""What `jvp` costs beside the function's value, and its memory for 50 steps and for 200.

It exits with an error if the memory grows, or if it takes more than 3 times the eager value.
"""

import sys
import tracemalloc
from functools import partial

import numpy as np
from timing import microseconds

import lazyad as la

rng = np.random.default_rng(0)
MATRIX = rng.normal(size=(700, 700)) / 700**0.5


def pendulums(u, steps):
    for _ in range(steps):
        u = u + 0.01 * np.sin(u)
    return u


def burgers(u, steps):
    u = u.copy()
    for _ in range(steps):
        u[1:-1] += 0.1 * (u[2:] - 2 * u[1:-1] + u[:-2]) - 0.01 * u[1:-1] * (u[2:] - u[:-2])
    return u


def network(u, steps):
    for _ in range(steps):
        u = np.tanh(MATRIX @ u)
    return u


CASES = [(pendulums, 100_000), (burgers, 100_000), (network, 700), (pendulums, 10), (burgers, 10)]


def peak_megabytes(call):
    call()
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def measure(function, size):
    u, v = rng.random((2, size))
    short, long = (partial(function, steps=steps) for steps in (50, 200))
    few, many = (peak_megabytes(partial(la.jvp, f, (u,), (v,))) for f in (short, long))
    plain, cost = microseconds(partial(long, u)), microseconds(partial(la.jvp, long, (u,), (v,)))
    # The value on nodes, with no derivative yet: in a transform or on a Variable, as is quicker.
    eager = min(map(microseconds, [partial(la.vjp, long, u), partial(long, la.Variable(u))]))
    print(
        f"{function.__name__:10}{size:8}{few:9.2f}{many:9.2f}{cost / 1e3:10.1f}"
        f"{cost / eager:10.2f}{cost / plain:10.2f}"
    )
    return many <= 1.05 * few + 0.02 and cost <= 3 * eager


if __name__ == "__main__":
    print(f"{'':14}size   MB, 50  MB, 200        ms   x eager   x NumPy")
    sys.exit(not all([measure(*case) for case in CASES]))
