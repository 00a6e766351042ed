"""Five fits of a few parameters, compiling included, beside SciPy with finite differences.

Each side of each fit runs in a new process. It exits with an error if lazyad finishes later than
SciPy and takes over a second, or if the two disagree.
"""

import json
import subprocess
import sys
import time

import numpy as np
import scipy.optimize

import lazyad.optimize


def flow(p):
    """Two-dimensional Burgers flow for 100 steps, with a viscosity and a drag."""
    x = np.linspace(0, 2 * np.pi, 96, endpoint=False)
    u, v = np.sin(x)[:, None] * np.cos(x), -np.cos(x)[:, None] * np.sin(2 * x)
    h, dt = x[1], 0.004

    def change(f):
        east, west, north, south = (np.roll(f, k, axis) for axis in (0, 1) for k in (-1, 1))
        carried = (u * (east - west) + v * (north - south)) / (2 * h)
        return p[0] * (east + west + north + south - 4 * f) / h**2 - carried - p[1] * f

    for _ in range(100):
        u, v = u + dt * change(u), v + dt * change(v)
    return u[::4, ::4].ravel()


def predators(p):
    """Lotka and Volterra's equations, by 2,000 steps of Runge and Kutta's method."""

    def rate(y):
        return np.array([p[0] * y[0] - p[1] * y[0] * y[1], p[2] * y[0] * y[1] - p[3] * y[1]])

    y, dt, path = np.array([2.0, 1.0]), 0.003, np.zeros((2000, 2))
    for k in range(2000):
        a = rate(y)
        b = rate(y + dt / 2 * a)
        c = rate(y + dt / 2 * b)
        y = y + dt / 6 * (a + 2 * b + 2 * c + rate(y + dt * c))
        path[k] = y
    return path[::20].ravel()


CHANNELS = np.linspace(-5, 5, 1_000_000)


def spectrum(p):
    """A Gaussian and a Lorentzian line, in a million channels."""
    gaussian = p[0] * np.exp(-(((CHANNELS + p[1]) / p[2]) ** 2))
    return gaussian + p[3] / (1 + ((CHANNELS - p[4]) / p[5]) ** 2)


RAIN = np.random.default_rng(0).exponential(2, 30_000)


def catchment(p):
    """A bucket that overflows, day by day."""
    store, runoff = 0.0, np.zeros(len(RAIN))
    for day in range(len(RAIN)):
        store += p[0] * RAIN[day]
        out = p[1] * store
        if store > 10:
            out += p[2] * (store - 10)
        store -= out
        runoff[day] = out
    return runoff


def rod(p):
    """Heat in a rod whose conductivity changes with temperature, by 150 implicit steps."""
    t = np.sin(np.linspace(0, np.pi, 120))
    difference = np.diff(np.eye(120), axis=0)
    for _ in range(150):
        k = p[0] + p[1] * (t[1:] + t[:-1]) / 2
        t = np.linalg.solve((1 + 0.01 * p[2]) * np.eye(120) + (difference.T * k) @ difference, t)
    return t


FITS = {
    flow: [0.05, 0.3],
    predators: [1.1, 0.9, 0.8, 1.2],
    spectrum: [2.0, 1.5, 0.8, 1.0, 1.2, 0.6],
    catchment: [0.8, 0.1, 0.3],
    rod: [1.0, 2.0, 0.5],
}
SIDES = {"scipy": scipy.optimize.least_squares, "lazyad": lazyad.optimize.least_squares}


def run(model, side, clock=time.perf_counter):
    truth, start = np.array(FITS[model]), clock()
    data = model(truth)
    forward = clock() - start
    data = np.random.default_rng(0).normal(data, 1e-3 * data.std())
    guess, start = truth * (1 + 0.2 * (-1) ** np.arange(len(truth))), clock()
    fit = SIDES[side](lambda p, data: model(p) - data, guess, args=(data,))
    return {"forward": forward, "seconds": clock() - start, "x": fit.x.tolist()}


def main():
    print(f"{'fit':12}{'parameters':>12}{'forward, ms':>13}{'SciPy, s':>10}{'lazyad, s':>11}")
    passes = True
    for model, truth in FITS.items():
        commands = ([sys.executable, __file__, model.__name__, side] for side in SIDES)
        theirs, ours = (json.loads(subprocess.check_output(command)) for command in commands)
        print(
            f"{model.__name__:12}{len(truth):12}{theirs['forward'] * 1e3:13.0f}"
            f"{theirs['seconds']:10.2f}{ours['seconds']:11.2f}"
        )
        passes &= ours["seconds"] <= max(theirs["seconds"], 1)
        passes &= np.allclose(ours["x"], theirs["x"], rtol=1e-4)
    return passes


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(run(globals()[sys.argv[1]], sys.argv[2])))
    else:
        sys.exit(not main())
