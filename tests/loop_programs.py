"""Twelve simulations, built from loops and branches directly, with no front end.

`PROGRAMS[name]` is `(loss, inputs)`. `loss(p, *data)` takes nodes or arrays and is differentiated
in `p`. `inputs(rng, size)` makes the arguments: size 1 is a real size, and 0.01 suits a test.
"""

import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import apply
from lazyad.ops.control.primitives import UNBOUNDED, record_branch, record_loop
from lazyad.ops.indexing import ARRAY, GETITEM, SETITEM

ZERO = np.float64(0)


def _indexed(operator, operands, index):
    arrays = [item for item in index if isinstance(item, ArrayNode)]
    static = [int(item) if isinstance(item, np.integer) else item for item in index]
    static = tuple(ARRAY if isinstance(item, ArrayNode) else item for item in static)
    return apply(operator, (*operands, *arrays), {"index": static})


def at(x, *index):
    return _indexed(GETITEM, [x], index)


def put(x, index, value):
    """Return `x` with `x[index] = value`."""
    return _indexed(SETITEM, [x, value], index)


def repeat(steps, step, *state, bound=None):
    """Run `state = step(number, *state)`, and return the last state."""
    return record_loop(steps, lambda k, *now: (np.True_, *step(k, *now)), state, bound)[1:]


def either(condition, if_true, if_false):
    return record_branch(condition, lambda: [if_true()], lambda: [if_false()])[0]


def wave(speed, pulse, observed):
    inner, n = (slice(1, -1), slice(1, -1)), len(speed)
    weight = 0.2 * speed[inner] ** 2

    def step(t, before, now, misfit):
        centre = now[inner]
        curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * centre
        before = put(before, inner, 2 * centre - before[inner] + weight * curvature)
        source = n // 10, n // 2
        before = put(before, source, at(before, *source) + at(pulse, t))
        return now, before, misfit + np.sum((before[n // 40 + 1] - at(observed, t)) ** 2)

    return repeat(len(pulse), step, np.zeros(speed.shape), np.zeros(speed.shape), ZERO)[2]


def wave_inputs(rng, size):
    t, n = np.arange(int(1500 * size)), 200 if size >= 1 else 12
    return 1 + 0.1 * rng.random((n, n)), np.sin(0.1 * t) * np.exp(-t / 100), np.zeros((len(t), n))


def basin(height, gauge):
    def step(t, h, u, v, readings, count):
        u = u - 0.1 * (np.roll(h, -1, 0) - h + 0.01 * u)
        v = v - 0.1 * (np.roll(h, -1, 1) - h + 0.01 * v)
        flux_x, flux_y = u * h, v * h
        h = h - 0.1 * (flux_x - np.roll(flux_x, 1, 0) + flux_y - np.roll(flux_y, 1, 1))
        readings, count = record_branch(
            t % 10 == 0,
            lambda: (put(readings, [count], at(h, 3, 4)), count + 1),
            lambda: (readings, count),
        )
        return h, u, v, readings, count

    still = np.zeros(height.shape)
    state = height, still, still, np.zeros(len(gauge)), np.int64(0)
    return np.sum((repeat(10 * len(gauge), step, *state)[3] - gauge) ** 2)


def basin_inputs(rng, size):
    n = 96 if size >= 1 else 8
    return 1 + 0.05 * rng.random((n, n)), np.ones(int(200 * size))


def epidemic(p, cases):
    def rates(y):
        s, e, i, r = y
        new = p[0] * s * i
        return np.stack([p[3] * r - new, new - p[1] * e, p[1] * e - p[2] * i, p[2] * i - p[3] * r])

    def step(n, y, infected, h=0.01):
        k1 = rates(y)
        k2 = rates(y + 0.5 * h * k1)
        k3 = rates(y + 0.5 * h * k2)
        k4 = rates(y + h * k3)
        y = y + h / 6 * (k1 + 2 * k2 + 2 * k3 + k4)
        return y, put(infected, [n], y[2])

    _, infected = repeat(len(cases), step, np.array([0.99, 0, 0.01, 0]), np.zeros(len(cases)))
    return np.mean((infected - cases) ** 2)


def epidemic_inputs(rng, size):
    return np.array([0.9, 0.3, 0.2, 0.02]), 0.1 * rng.random(int(50_000 * size * min(size, 1)))


def runoff(p, rain, temperature, flow):
    threshold, melting, capacity, shape, fast, slow = p

    def step(day, snow, soil, store, error):
        water, degrees = at(rain, day), at(temperature, day)

        def thaw():
            potential = melting * (degrees - threshold)
            potential = np.where(potential > 0, potential, 0.0)
            melt = np.where(potential < snow, potential, snow)
            return snow - melt, water + melt

        snow, water = record_branch(degrees < -3.0, lambda: (snow + water, ZERO), thaw)
        recharge = water * (soil / capacity) ** shape
        soil = soil + water - recharge - 0.02 * soil
        recharge, soil = record_branch(
            soil > capacity,
            lambda: (recharge + (soil - capacity), capacity),
            lambda: (recharge, soil),
        )
        store = store + recharge
        discharge = slow * store + either(store > 20.0, lambda: fast * (store - 20.0), lambda: ZERO)
        return snow, soil, store - discharge, error + (discharge - at(flow, day)) ** 2

    return repeat(len(rain), step, *map(np.float64, (0, 50, 10, 0)))[3] / len(rain)


def runoff_inputs(rng, size):
    days = np.arange(int(100_000 * size * min(size * 5, 1)))
    season = 58 if size >= 1 else 3
    temperature = 5 + 12 * np.sin(days / season) + 3 * rng.normal(size=len(days))
    p = np.array([0.5, 3.0, 120.0, 2.0, 0.2, 0.05])
    return p, rng.exponential(3, len(days)), temperature, rng.exponential(2, len(days))


def relaxation(conductance, source, sweeps):
    n = len(source)

    def row(i, u):
        def point(j, u):
            j = j + 1
            mean = 0.25 * (at(u, i - 1, j) + at(u, i + 1, j) + at(u, i, j - 1) + at(u, i, j + 1))
            return [put(u, (i, j), mean + at(source, i, j) / at(conductance, i, j))]

        i = i + 1
        return repeat(n - 2, point, u)

    (u,) = repeat(sweeps, lambda _, u: repeat(n - 2, row, u), np.zeros((n, n)))
    return np.sum(u**2) / n**2


def relaxation_inputs(rng, size):
    n = 100 if size >= 1 else 5
    return 1 + rng.random((n, n)), rng.random((n, n)), max(int(100 * size), 2)


def factorisation(a):
    n = len(a)

    def row(i, low):
        def entry(j, low):
            (dot,) = repeat(j, lambda k, s: [s + at(low, i, k) * at(low, j, k)], ZERO, bound=n)
            rest = at(a, i, j) - dot
            value = either(i == j, lambda: np.sqrt(rest), lambda: rest / at(low, j, j))
            return [put(low, (i, j), value)]

        return repeat(i + 1, entry, low, bound=n)

    (low,) = repeat(n, row, np.zeros((n, n)))
    return np.sum(low**2 * np.arange(n))


def factorisation_inputs(rng, size):
    n = int(400 * size**0.5) if size >= 1 else 5
    return (rng.random((n, n)) + n * np.eye(n),)


def warping(x, y):
    def row(i, cost):
        a = at(x, i)

        def entry(j, cost):
            best = at(cost, i, j)
            for other in at(cost, i, j + 1), at(cost, i + 1, j):
                best = np.where(other < best, other, best)
            return [put(cost, (i + 1, j + 1), (a - at(y, j)) ** 2 + best)]

        return repeat(len(y), entry, cost)

    first = np.full((len(x) + 1, len(y) + 1), np.inf)
    first[0, 0] = 0.0
    return repeat(len(x), row, first)[0][-1, -1]


def warping_inputs(rng, size):
    return rng.normal(size=int(800 * size)), rng.normal(size=800 if size >= 1 else 6)


def cutoff(positions):
    n = len(positions)

    def row(i, energy):
        def pair(k, energy):
            offset = at(positions, i) - at(positions, i + 1 + k)
            squared = offset @ offset

            def near():
                return energy + (4.0 - squared) ** 2 * np.exp(-squared)

            return [either(squared > 4.0, lambda: energy, near)]

        return repeat(n - 1 - i, pair, energy, bound=n)

    return repeat(n, row, ZERO)[0]


def cutoff_inputs(rng, size):
    if size < 1:
        return (3 * rng.random((7, 3)),)
    return (12 * size ** (1 / 6) * rng.random((int(1000 * size**0.5), 3)),)


def adaptive(p, end):
    def rates(y):
        return np.stack([y[1], p[0] * (1 - y[0] ** 2) * y[1] - p[1] * y[0]])

    def step(_, t, h, y, area):
        def attempt():
            k1 = rates(y)
            k2 = rates(y + h * k1)
            error = 0.5 * h * np.max(np.abs(k2 - k1))

            def accept():
                new = y + 0.5 * h * (k1 + k2)
                longer = either(error < 2e-4, lambda: h * 2, lambda: h)
                return t + h, longer, new, area + h * new[0] ** 2

            return np.True_, *record_branch(error > 1e-3, lambda: (t, h / 2, y, area), accept)

        return record_branch(t < end, attempt, lambda: (np.False_, t, h, y, area))

    first = ZERO, np.float64(1 / 64), np.array([2.0, 0.0]), ZERO
    return record_loop(UNBOUNDED, step, first)[4] / end


def adaptive_inputs(rng, size):
    return np.array([2.0, 1.0]), int(400 * size) if size >= 1 else 1


def orbit(p, times, velocities):
    def observation(i, total):
        mean, eccentricity = p[0] * at(times, i) + p[1], p[2]

        def newton(_, anomaly):
            residual = anomaly - eccentricity * np.sin(anomaly) - mean
            change = residual / (1 - eccentricity * np.cos(anomaly))
            return ~(np.abs(change) < 1e-12), anomaly - change

        _, anomaly = record_loop(30, newton, [mean])
        model = p[3] * (np.cos(anomaly) - p[2]) / (1 - p[2] * np.cos(anomaly))
        return [total + (model - at(velocities, i)) ** 2]

    return repeat(len(times), observation, ZERO)[0] / len(times)


def orbit_inputs(rng, size):
    n = int(50_000 * size * min(size, 1))
    return np.array([0.7, 0.3, 0.5, 2.0]), 30 * rng.random(n), rng.normal(size=n)


def plasma(velocity, start, steps):
    cells, n = 64, len(start)

    def step(_, x, v):
        def deposit(i, density):
            left = at(x, i).astype(np.int64)
            share, right = at(x, i) - left, (left + 1) % cells
            density = put(density, [left], at(density, left) + (1 - share))
            return [put(density, [right], at(density, right) + share)]

        field = np.cumsum(repeat(n, deposit, np.zeros(cells))[0] * cells / n - 1)
        field = field - field.mean()

        def push(i, x, v):
            left = at(x, i).astype(np.int64)
            share = at(x, i) - left
            force = (1 - share) * at(field, left) + share * at(field, (left + 1) % cells)
            v = put(v, [i], at(v, i) + 0.05 * force)
            return put(x, [i], (at(x, i) + 0.05 * at(v, i)) % cells), v

        return repeat(n, push, x, v)

    return np.mean(repeat(steps, step, start, velocity)[1] ** 2)


def plasma_inputs(rng, size):
    n = 5000 if size >= 1 else 6
    return rng.normal(size=n), 64 * rng.random(n), max(int(50 * size), 3)


def tracking(p, seen):
    move = np.eye(4) + 0.1 * np.eye(4, k=2)

    def step(k, state, spread, total):
        z, state = at(seen, k), move @ state
        spread = move @ spread @ move.T + np.diag(p[:4] ** 2)

        def update():
            surprise, variance = z - state[:2], spread[:2, :2] + np.diag(p[4:] ** 2)
            gain = np.linalg.solve(variance, spread[:2]).T
            less = spread - gain @ spread[:2]
            cost = surprise @ np.linalg.solve(variance, surprise) + np.log(np.linalg.det(variance))
            return state + gain @ surprise, 0.5 * (less + less.T), total + cost

        return record_branch(np.isnan(z).any(), lambda: (state, spread, total), update)

    return repeat(len(seen), step, np.zeros(4), np.eye(4), ZERO)[2] / len(seen)


def tracking_inputs(rng, size):
    seen = np.cumsum(rng.normal(size=(int(20_000 * size * min(5 * size, 1)), 2)), 0)
    seen[rng.random(len(seen)) < 0.1] = seen[1] = np.nan
    return 0.5 + rng.random(6), seen


NAMES = """wave basin epidemic runoff relaxation factorisation warping cutoff adaptive orbit plasma
tracking"""
PROGRAMS = {name: (globals()[name], globals()[f"{name}_inputs"]) for name in NAMES.split()}
