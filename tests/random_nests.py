"""Seeded random nests of loops and branches, which run as regions or written out step by step."""

import numpy as np
from loop_programs import at, put

from lazyad.ops.control.primitives import UNBOUNDED, record_branch, record_loop

N = 18
SCALARS, VECTORS = "ab", "xy"


def value_of(x):
    return x.node.output if hasattr(x, "node") else x


class Regions:
    """Every region is handed the whole state, whatever it changes."""

    loop = staticmethod(record_loop)
    branch = staticmethod(record_branch)


class WrittenOut:
    @staticmethod
    def loop(steps, step, state, bound):
        taken, goes_on = 0, True
        while taken < value_of(steps) and value_of(goes_on):
            goes_on, *state = step(np.int64(taken), *state)
            taken += 1
        return taken, *state

    @staticmethod
    def branch(condition, if_true, if_false):
        return if_true() if value_of(condition) else if_false()


def _position(rng, depth, size=N):
    kind, k, shift = rng.integers(4), rng.integers(max(depth, 1)), int(rng.integers(size))
    if kind == 0 or not depth:
        return lambda s, counters: shift
    if kind == 1:
        return lambda s, counters: (np.abs(s["a"]) * 7.3).astype(np.int64) % size
    return lambda s, counters: (counters[k] + shift % 3) % size


def _scalar(rng, depth, size=2):
    kind = rng.integers(4 if size == 0 else 11)
    name, vector, where = rng.choice([*SCALARS]), rng.choice([*VECTORS]), _position(rng, depth)
    if kind == 0:
        return lambda s, counters: s[name]
    if kind in (1, 2):
        return lambda s, counters: at(s[vector], where(s, counters))
    if kind == 3:
        row = _position(rng, depth, 2)
        return lambda s, counters: at(at(s["m"], row(s, counters)), where(s, counters))
    if kind == 4:
        return lambda s, counters: np.tanh(s[vector][2:5] @ s["m"][0, :3])
    f, g = _scalar(rng, depth, size - 1), _scalar(rng, depth, size - 1)
    combine = [
        lambda u, v: np.sin(u * v + 0.3),
        lambda u, v: 0.4 * u - 0.6 * v,
        lambda u, v: u / (1.5 + v * v),
        lambda u, v: np.maximum(u, 0.9 * v + 0.01),
        lambda u, v: np.tanh(u) * v,
        lambda u, v: np.sqrt(1 + u * u) - np.cos(v),
    ][kind - 5]
    return lambda s, counters: combine(f(s, counters), g(s, counters))


def _assignment(rng, depth):
    kind, f, where = rng.integers(10), _scalar(rng, depth), _position(rng, depth)
    name, (vector, other) = rng.choice([*SCALARS]), rng.permutation([*VECTORS])

    def run(control, s, counters):
        value, k = f(s, counters), where(s, counters)
        if kind < 2:
            return s | {name: value}
        if kind < 4:
            return s | {"b": s["b"] + 0.1 * value}
        if kind < 6:
            return s | {vector: put(s[vector], [k], value)}
        if kind == 6:
            return s | {vector: put(s[vector], [k], at(s[vector], k) + 0.2 * value)}
        if kind == 7:
            return s | {vector: put(s[vector], [slice(1, 4)], np.sin(s[other][:3] * value))}
        if kind == 8:
            return s | {vector: s[other], other: s[vector]}
        return s | {vector: np.cos(s[vector] * value + s["m"][1])}

    return run


def _condition(rng, depth):
    f, threshold = _scalar(rng, depth, 1), rng.normal(0.2, 0.3)
    return lambda s, counters: f(s, counters) > threshold


def _branch(rng, depth, levels):
    condition = _condition(rng, depth)
    sides = [_block(rng, depth, levels - 1, least) for least in (1, 0)]

    def run(control, s, counters):
        functions = [lambda f=f: list(f(control, s, counters).values()) for f in sides]
        return dict(zip(s, control.branch(condition(s, counters), *functions)))

    return run


def _loop(rng, depth, levels, only_sums=False):
    kind, count = rng.integers(5), int(rng.integers(2, 9 if depth == 0 else 4))
    condition = _condition(rng, depth + 1)
    body = (_sum if only_sums else _block)(rng, depth + 1, levels - 1)

    def run(control, s, counters):
        def step(k, *state):
            after = body(control, dict(zip(s, state)), [*counters, k])
            goes_on = np.True_ if kind < 3 else condition(after, [*counters, k]) | (k % 3 < 1)
            return goes_on & (k < count) if kind == 4 else goes_on, *after.values()

        steps, bound = (UNBOUNDED, UNBOUNDED) if kind == 4 else (count, count)
        if kind == 2 and counters:
            steps = counters[-1] % (count + 2) - 1
        return dict(zip(s, control.loop(steps, step, list(s.values()), bound)[1:]))

    return run


def _sum(rng, depth, levels):
    """A body that only adds to `b`, although inner statements may change copies of the rest."""
    if levels and rng.random() < 0.4:
        return _loop(rng, depth, levels, only_sums=True)
    inner = _block(rng, depth, levels)

    def run(control, s, counters):
        after = inner(control, s | {"b": s["a"]}, counters)
        total = s["b"] - after["b"] * after["x"][2]
        return s | {"b": np.where(after["a"] > -0.5, total, s["b"])[()] if depth > 1 else total}

    return run


def _block(rng, depth, levels, least=1):
    statements = []
    for _ in range(rng.integers(least, 4)):
        kind = rng.random() if levels else 1
        maker = _loop if kind < 0.25 else _branch if kind < 0.5 else None
        statements.append(maker(rng, depth, levels) if maker else _assignment(rng, depth))

    def run(control, s, counters):
        for statement in statements:
            s = statement(control, s, counters)
        return s

    return run


def random_nest(seed):
    """Return `loss(control, p)`, and a `p`."""
    rng = np.random.default_rng(seed)
    nest = _loop(rng, 0, int(rng.integers(1, 4)), only_sums=seed % 5 == 0)
    weights, constant = rng.normal(size=N), rng.normal(size=N)

    def loss(control, p):
        y = p[1] if seed % 3 else constant + 0 * (p[1] > 0)
        s = nest(control, {"a": p[0, 0], "b": p[0, 1], "x": p[0], "y": y, "m": p[2:]}, [])
        if seed % 5 == 0:
            return s["b"] ** 2
        return s["a"] * s["b"] + np.sum(weights * (s["x"] * s["y"] if seed % 2 else s["x"]))

    return loss, rng.normal(size=(4, N))
