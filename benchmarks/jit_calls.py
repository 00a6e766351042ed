"""What a jitted call costs besides its work, in CPU time, and how that grows with its arguments."""

import time
import timeit

import numpy as np

import lazyad as la


def microseconds(function, *args, calls):
    function(*args), function(*args)
    timer = timeit.Timer(lambda: function(*args), timer=time.process_time)
    return min(timer.repeat(15, calls)) / calls * 1e6


def decay(arrays):
    for a in arrays:
        a *= 0.5


def main():
    x, y = np.ones(4), np.ones(4)
    for name, function, args in [
        ("one array", np.sin, (x,)),
        ("value and gradient", la.value_and_grad(lambda x, y: np.sum(x * y)), (x, y)),
        ("a float and a dict", lambda s, d: s * d["x"] + d["y"], (2.0, {"x": x, "y": y})),
    ]:
        print(f"{name}: {microseconds(la.jit(function), *args, calls=20_000):.2f} µs")
    for count in 100, 800:
        for kind, arrays in [
            ("separate arrays", [np.ones(3) for _ in range(count)]),
            ("columns of one array", list(np.ones((3, count)).T)),
        ]:
            cost = microseconds(la.jit(decay), arrays, calls=1)
            print(f"writing to {count} {kind}: {cost / count:.2f} µs each")


if __name__ == "__main__":
    main()
