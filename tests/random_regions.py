"""Random nests of loops and branches, which run in plain NumPy or are recorded as regions."""

from types import SimpleNamespace

import loop_programs
import numpy as np

from lazyad.graph.handles import ArrayNode
from lazyad.ops.control.primitives import record_branch, record_loop
from lazyad.ops.indexing import ADD_AT

N = 40
#: The state: scalars p, q and total; an integer k; a complex z; and arrays.
SHAPES = {
    "p": (),
    "q": (),
    "total": (),
    "v": (3,),
    "m": (3, 3),
    "a": (N,),
    "b": (N,),
    "g": (N, 24),
    "h": (N, N),
}
NAMES = [*SHAPES, "k", "z", "x", "y"]

# `i` and `j` are the innermost two counters, which are below N. `x` and `y` never change.
COUPLED = [
    "p, q = q, np.sin(p + q)",
    "a, b = b, a",
    "a = np.sin(a) + 0.3 * b",
    "b = a",
    "b = a[::-1]",
    "a = x",
    "a = np.zeros(N) + q",
    "a, b = np.roll(b, 1) * 0.9, np.cos(a)",
    "a = put(a, [slice(1, -1)], 0.5 * (a[2:] + a[:-2]) * np.cos(q))",
    "a = put(a, [slice(1, -1)], 0.5 * a[1:-1] + np.sin(b[2:]))",
    "a = put(a, [slice(0, 20)], a[10:30] * 0.9)",
    "a = put(a, [i], np.sin(at(a, i - 1) + p))",
    "a = put(a, [k], at(b, -1 - k) * 0.9)",
    "a, p = put(a, [i], q), at(a, j)",
    "a, b = put(a, [3], q), put(b, [i], a[3])",
    "b = put(b, [i], np.sin(at(put(a, [j], p), i) - at(a, i)))",
    "a = put(a, [i % 30 + np.arange(5)], np.sin(at(b, j % 9 + 2 * np.arange(5))))",
    "v = at(a, i - 2 + np.arange(3))",
    "g = put(g, [i], np.sin(at(g, j) + a[:24]))",
    "g = put(g, [slice(None), i % 24], b * 0.7)",
    "g = put(g, [i, j % 24], np.cos(at(g, j, i % 24) + at(at(g, i), 3 + j % 5)))",
    "g = np.sin(g) + a[:, None] * 0.1",
    "q = np.sin(at(g.T[2], i) + at(a[::2], j // 2))",
    "q = np.cos(q + a @ x / N) + np.max(b) * 0.1",
    "k = (k * 7 + i + 1) % N",
    "k = (np.abs(np.sin(p)) * 39).astype(np.int64)",
    "v = np.tanh(m @ v + p)",
    "v = put(v, [k % 3], np.sin(at(v, i % 3) + q))",
    "m = np.tanh(m @ m.T) * 0.5 + v",
    "m = m.T",
    "v = np.linalg.solve(np.tanh(m) + 4 * np.eye(3), v + 1)",
    "b = put(b, [slice(6)], np.linalg.solve(np.tanh(g[:6, :6]) + 7 * np.eye(6), a[:6]))",
    "b = np.cumsum(np.sin(b)) / N",
    "a = np.sort(a + x) * 0.5",
    "z = z * np.exp(0.1j * p) * 0.9 + q",
    "p = np.sin(z.real + total)",
]
INDEPENDENT = [
    "total = total + np.sin(at(x, i) * q)",
    "total = total - at(y, i, j % 24) * at(x, N - 1 - i)",
    "total = total + at(x, (at(y, i, 0) ** 2 * 9).astype(np.int64) % N)",
    "total = total + np.sum(at(y, i, slice(3)) ** 2) % 0.7",
    "total = total + np.sum(np.cos(at(y, i)))",
    "total = total + 0.01 * i",
    "total = total + settled(at(x, i) * q)",
    "total = total + retraced(at(x, i), (i * 3 + j) % 20)",
    "v = v + at(y, i, slice(3))",
    "v = add(v, [i % 3], at(x, j))",
    "m = add(m, [1, 2], at(x, i))",
    "a = put(a, [i], np.cos(at(a, i) + at(x, j)))",
    "a = put(a, [N - 1 - i], at(x, i))",
    "b = add(b, [(i * i) % N], at(x, j))",
    "b = put(b, [j], at(b, j) + at(x, i))",
    "b = add(b, [5], at(x, i))",
    "b = b + 0.1 * x * at(x, i)",
    "g = put(g, [i, j % 24], np.sin(at(g, i, 2) + q))",
    "g = put(g, [i], np.sin(at(g, i)))",
    "p = at(x, i)",
    "a = put(a, [i], at(x, i)); h = put(h, [i], a)",
]
CONDITIONS = ["at(x, i) > 0", "i % 3 == 0", "at(y, j, 1) < at(x, i)", "q > 0.123", "np.True_"]
LONG_COUNTS, SHORT_COUNTS = ["N", "N", "N - 3", "i", "N - 1 - i", "k"], ["0", "1", "3", "i % 4 - 1"]


def random_block(rng, depth=0, pool=None):
    """Return a list of lines, ("if", condition, block, block) and ("for", steps, until, block)."""
    block = []
    for _ in range(rng.integers(1, 4 if pool is COUPLED else 3)):
        kind = rng.random() if depth else 0
        if kind < 0.25 and depth < 3:
            own = pool or (COUPLED if rng.random() < 0.5 else INDEPENDENT)
            steps = rng.choice(LONG_COUNTS if depth < 2 and rng.random() < 0.8 else SHORT_COUNTS)
            until = rng.choice(CONDITIONS) if rng.random() < 0.15 else None
            block.append(("for", steps, until, random_block(rng, depth + 1, own)))
        elif kind < 0.45 and depth < 4:
            sides = [random_block(rng, depth + 1, pool) if rng.random() < 0.8 else [] for _ in "ab"]
            block.append(("if", rng.choice(CONDITIONS), *sides))
        else:
            block.append(rng.choice(pool))
    return block


def random_state(rng):
    state = {name: rng.normal(size=shape)[()] for name, shape in SHAPES.items()}
    state |= {"k": rng.integers(N), "z": np.complex128(1j)}
    return [*state.values(), rng.normal(size=N), rng.normal(size=(N, 24))]


def _plain_loop(steps, step, first, bound=None):
    taken, state = 0, first
    while taken < steps:
        goes_on, *state = step(np.int64(taken), *state)
        taken += 1
        if not goes_on:
            break
    return np.int64(taken), *state


def _plain_put(x, index, value):
    x = x.copy()
    x[tuple(index)] = value
    return x


PLAIN = SimpleNamespace(
    loop=_plain_loop,
    branch=lambda condition, if_true, if_false: if_true() if condition else if_false(),
    at=lambda x, *index: x[index],
    put=_plain_put,
    add=lambda x, index, value: _plain_put(x, index, x[tuple(index)] + value),
)


def _recorded(x, index):
    return isinstance(x, ArrayNode) or any(isinstance(item, ArrayNode) for item in index)


RECORDED = SimpleNamespace(
    loop=record_loop,
    branch=record_branch,
    at=lambda x, *index: loop_programs.at(x, *index) if _recorded(x, index) else x[index],
    put=loop_programs.put,
    add=lambda x, index, value: loop_programs._indexed(ADD_AT, [x, value], index),
)


def program(block, ops, kept=NAMES):
    """Return a function from the state to its parts that are named in `kept`."""

    def settled(start):
        """A loop that each step of its outer loop leaves at another time."""
        taken, last = ops.loop(30, lambda _, u: (np.abs(u) > 0.1, np.sin(u) * 0.6), [start])
        return last + 0.01 * taken

    def retraced(start, steps):
        """A loop that fills an array of its own, which is then read."""

        def forwards(n, u, path):
            return np.True_, np.cos(u), ops.put(path, [n], u)

        _, u, path = ops.loop(steps, forwards, [start, np.zeros(20)], 20)
        return u + ops.at(path, steps // 2)

    def run(block, state, i, j):
        for item in block:
            scope = dict(zip(NAMES, state), np=np, N=N, i=i, j=j, **vars(ops))
            scope |= {"settled": settled, "retraced": retraced}
            if isinstance(item, str):
                exec(item, scope)
                state = [scope[name] for name in NAMES]
            elif item[0] == "if":
                sides = [lambda b=b, s=state: run(b, s, i, j) for b in item[2:]]
                state = ops.branch(eval(item[1], scope), *sides)
            else:

                def step(n, *now, item=item, scope=scope):
                    after = run(item[3], now, n, i)
                    names = scope | dict(zip(NAMES, after), i=n, j=i)
                    return ~eval(item[2], names) if item[2] else np.True_, *after

                state = ops.loop(eval(item[1], scope), step, state, N)[1:]
        return state

    def function(*state):
        last = dict(zip(NAMES, run(block, state, state[-4] * 0 + 7, state[-4])))
        return [last[name] for name in kept]

    return function
