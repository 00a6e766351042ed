"""What finding the loops in a trace is worth to a hot graph that was built outside any scope.

No front end sees such a graph's Python loops, so its nodes repeat. This times the replays up to and
including the one that compiles, and a later one, with the repeats rolled into a loop and without.
"""

import time
from unittest.mock import patch

import numpy as np

import lazyad as la
from lazyad.compiler.lowering import repeats
from lazyad.replay.hot import HOT


def pendulum(x, steps):
    angle, speed, error = x[0], x[1], 0.0
    for i in range(steps):
        speed = speed - 0.01 * x[2] * np.sin(angle)
        angle = angle + 0.01 * speed
        error = error + (angle - np.cos(0.01 * i)) ** 2
    return error


def heat(x, steps):
    u = x[0] * np.sin(np.linspace(0, 3, 50))
    for _ in range(steps):
        u = u + 0.1 * x[1] * (np.roll(u, 1) - 2 * u + np.roll(u, -1))
    return np.sum(u**2)


def replays(program, steps):
    x = la.Variable([0.3, 0.5, 0.9])
    y, seconds = program(x, steps), []
    for _ in range(HOT + 10):
        start = time.perf_counter()
        x.value, x.grad = x.value * 1.001, None
        y.forward()
        y.backward()
        seconds.append(time.perf_counter() - start)
    return f"{seconds[0] * 1e3:12.1f}{max(seconds) * 1e3:12.0f}{min(seconds) * 1e3:12.3f}"


if __name__ == "__main__":
    print(f"{'ms':32}{'eager':>12}{'compiling':>12}{'compiled':>12}")
    for program in pendulum, heat:
        for steps in 500, 5000:
            print(f"{f'{program.__name__}, {steps} steps, rolled':32}{replays(program, steps)}")
            with patch.object(repeats, "_FEWEST_NODES", 1 << 60):
                print(f"{'    written out':32}{replays(program, steps)}", flush=True)
