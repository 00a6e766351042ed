"""Random programs of views, writes, arithmetic, reductions and branches.

NumPy, eager mode, jit and a replayed graph must agree. LAZYAD_PROGRAMS sets how many are run.
"""

import operator
import os
from contextlib import nullcontext
from functools import partial

import numpy as np
from helpers import as_if_large, versions
from hypothesis import HealthCheck, Phase, seed, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule

import lazyad as la
from lazyad.replay.hot import HOT

PROGRAMS = int(os.environ.get("LAZYAD_PROGRAMS", "150"))
SHAPES = [
    (),
    (1,),
    (3,),
    (5,),
    (19,),
    (2, 2),
    (4, 3),
    (9, 2),
    (5, 11),
    (2, 3, 4),
    (10, 3, 3),
    (0, 3),
]
UNARY = [np.sin, np.tanh, np.negative, np.copy, lambda a: np.exp(np.cos(a)), lambda a: a * 0.5]
BINARY = [
    operator.add,
    operator.sub,
    lambda a, b: a * np.sin(b),
    lambda a, b: a / (2 + np.cos(b)),
    lambda a, b: np.maximum(a, b + 0.123),
    lambda a, b: np.where(a > 0.321, a, b),
]
IN_PLACE = [operator.iadd, operator.isub, operator.imul, lambda a, b: np.add(a, b, out=a)]
picks = st.integers(0, 1 << 16)


def basic_index(data, shape):
    items = []
    for n in shape[: data.draw(st.integers(0, len(shape)))]:
        bound = st.none() | st.integers(-n - 1, n + 1)
        slices = st.builds(slice, bound, bound, st.sampled_from([None, None, 1, 2, -1, -3]))
        wide = st.sampled_from([slice(None), slice(1, None), slice(-1), slice(1, -1)])
        items += [None] * data.draw(st.sampled_from([0, 0, 0, 1]))
        items.append(data.draw(wide | slices | st.integers(-n, n - 1) if n else slices))
    return (*items, ...) if data.draw(st.booleans()) else tuple(items)


def any_index(data, a):
    """Return a function from an array to an index for it."""
    kind = data.draw(st.sampled_from(["basic"] * 4 + ["array", "pair", "mask", "sorted", "best"]))
    if kind == "basic" or not (a.size and a.ndim):
        index = basic_index(data, a.shape)
        return lambda _: index
    if kind == "mask":
        return lambda a: a > 0.217
    if kind == "sorted":
        return lambda a: np.argsort(a.reshape(len(a), -1)[:, 0] + 1e-3 * np.arange(len(a)))[:2]
    if kind == "best":
        return lambda a: np.argmax(a.reshape(len(a), -1)[:, 0] + 1e-3 * np.arange(len(a)))
    rows = np.array(data.draw(st.lists(st.integers(-len(a), len(a) - 1), min_size=1, max_size=10)))
    if kind == "pair" and a.ndim > 1:
        return lambda _: (rows, ..., rows % a.shape[-1])
    return lambda _: rows


def fitted(b, shape):
    """Use an array as it is if it broadcasts to `shape`, and else its elements over and over."""
    b = np.asarray(b)
    if b.ndim <= len(shape) and all(n in (1, m) for n, m in zip(b.shape[::-1], shape[::-1])):
        return b
    if not b.size:
        return 0.75
    return b.ravel()[np.arange(np.prod(shape, dtype=int)).reshape(shape) % b.size]


def run(steps, arrays):
    for function, positions in steps:
        result = function(*(arrays[k] for k in positions))
        if result is not None:
            arrays.append(result)
    return arrays


def weighted_sum(steps, *inputs):
    arrays = run(steps, list(inputs))
    return sum(
        np.sum(a * np.cos(k + np.arange(np.size(a))).reshape(np.shape(a)))
        for k, a in enumerate(arrays)
    )


class Programs(RuleBasedStateMachine):
    """Each rule appends a step, which is at once run on plain arrays to learn their shapes."""

    @initialize(
        shapes=st.lists(st.sampled_from(SHAPES), min_size=2, max_size=2),
        key=picks,
        fortran=st.booleans(),
    )
    def start(self, shapes, key, fortran):
        rng = np.random.default_rng(key)
        order = "F" if fortran else "C"
        self.points = [
            [np.array(rng.normal(size=s), order=order) for s in shapes] for _ in range(2)
        ]
        self.steps = []
        self.loss, self.replays_graph = partial(weighted_sum, self.steps), key % 3 == 0
        self.thresholds = as_if_large if key % 2 else nullcontext
        self.arrays = [x.copy("K") for x in self.points[0]]

    def step(self, function, *choices):
        positions = [-1 - choice % len(self.arrays) for choice in choices]
        self.steps.append((function, positions))
        run(self.steps[-1:], self.arrays)

    def chosen(self, choice):
        return self.arrays[-1 - choice % len(self.arrays)]

    @rule(a=picks, data=st.data())
    def read(self, a, data):
        index = any_index(data, self.chosen(a))

        def read(a):
            part = a[index(a)]
            # What a mask selects has no fixed shape, so later steps could not rely on one.
            return np.sum(part * part) if getattr(index(a), "dtype", 0) == np.dtype(bool) else part

        self.step(read, a)

    @rule(a=picks, data=st.data())
    def view(self, a, data):
        x = self.chosen(a)
        axes = data.draw(st.permutations(range(x.ndim)))
        views = [lambda a: a.transpose(axes), lambda a: a.reshape(-1), np.ravel, np.flip]
        views += [lambda a: a.reshape(a.shape[::-1]), lambda a: a.reshape(a.shape[::-1], order="F")]
        views += [lambda a: np.broadcast_to(a, (2, *a.shape))] * (x.size < 50 and x.ndim < 4)
        views += [np.diagonal] * (x.ndim > 1)
        self.step(data.draw(st.sampled_from(views)), a)

    def is_writable(self, choice):
        return isinstance(self.chosen(choice), np.ndarray) and self.chosen(choice).flags.writeable

    @rule(
        a=picks, b=picks, how=st.sampled_from(["set", "set", "add", "at", "number"]), data=st.data()
    )
    def write(self, a, b, how, data):
        if not self.is_writable(a):
            return
        index_for = any_index(data, self.chosen(a))

        def write(a, b):
            index = index_for(a)
            value = 0.25 if how == "number" else fitted(b, np.shape(a[index]))
            if how == "add":
                a[index] += value
            elif how == "at" and a.ndim and isinstance(index, np.ndarray):
                np.add.at(a, index, np.copy(value))
            else:
                a[index] = np.copy(value)  # NumPy's result for an overlap depends on the strides

        self.step(write, a, b)

    @rule(a=picks, b=picks, op=st.sampled_from(IN_PLACE))
    def update(self, a, b, op):
        if self.is_writable(a):
            self.step(lambda a, b: op(a, np.cos(fitted(b, a.shape))), a, b)

    @rule(a=picks, op=st.sampled_from(UNARY))
    def unary(self, a, op):
        self.step(op, a)

    @rule(a=picks, b=picks, op=st.sampled_from(BINARY))
    def binary(self, a, b, op):
        self.step(lambda a, b: op(a, fitted(b, a.shape)), a, b)

    @rule(a=picks, data=st.data())
    def reduce(self, a, data):
        x = self.chosen(a)
        axis = data.draw(st.none() | st.integers(0, x.ndim - 1)) if x.ndim else None
        folds = [np.sum, np.cumsum] + [np.max, np.mean, np.min] * bool(x.size)
        fold = data.draw(st.sampled_from(folds))
        self.step(lambda a: np.tanh(0.2 * fold(a, axis=axis)), a)

    @rule(a=picks, b=picks, how=st.integers(0, 4))
    def combine(self, a, b, how):
        x = self.chosen(a)
        if x.ndim and 0 < x.size < 200:
            ways = [
                lambda a, b: np.concatenate([a, np.broadcast_to(fitted(b, a.shape), a.shape)[:1]]),
                lambda a, b: np.stack([a, a + fitted(b, a.shape)], -1),
                lambda a, b: np.tanh(a @ (np.ones((a.shape[-1], 6)) * fitted(b, (a.shape[-1], 6)))),
                lambda a, b: np.roll(a, 1, -1) - np.roll(a, -1, 0),
                lambda a, b: np.zeros(a.shape),
            ]
            self.step(ways[how], a, b)

    @rule(a=picks, b=picks)
    def branch(self, a, b):
        self.step(lambda a, b: np.sin(a) if np.sum(b) > 0.0713 else a * 1.5, a, b)

    def plain(self, point):
        return self.loss(*(x.copy("K") for x in point))

    def teardown(self):
        if hasattr(self, "steps"):
            with self.thresholds():
                self.check()

    def check(self):
        eager = la.value_and_grad(self.loss, (0, 1))
        compiled = la.jit(eager)
        for point in self.points:
            value, grads = eager(*point)
            np.testing.assert_allclose(value, self.plain(point), rtol=1e-10, atol=1e-10)
            self.check_slope(point, grads)
            self.assert_agree(compiled(*point), (value, grads))
        assert versions(compiled)
        if self.replays_graph:
            self.check_graph(eager)

    def check_slope(self, point, grads):
        direction = [np.cos(np.arange(x.size) ** 2).reshape(x.shape) for x in point]
        slope = sum(np.sum(g * v) for g, v in zip(grads, direction))

        def moved(h):
            copies = [x.copy("K") for x in point]
            for x, v in zip(copies, direction):
                x += h * v
            return self.loss(*copies)

        # A long step can cross a branch or a kink.
        errors = [abs((moved(h) - moved(-h)) / (2 * h) - slope) for h in (1e-6, 1e-8)]
        assert min(errors) <= 1e-5 * (1 + sum(np.abs(g).sum() for g in grads))

    @staticmethod
    def assert_agree(found, expected):
        for a, b in zip([found[0], *found[1]], [expected[0], *expected[1]]):
            np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)

    def check_graph(self, eager):
        leaves = [la.Variable(x) for x in self.points[0]]
        with la.trace():
            root = self.loss(*(np.copy(x) for x in leaves))
        for point in [self.points[0]] * (HOT + 2) + [self.points[1]]:
            for leaf, x in zip(leaves, point):
                leaf.value, leaf.grad = x, np.zeros(x.shape)
            try:
                value = root.forward()
            except la.GuardError:
                assert point is self.points[1]
                return
            root.backward()
        self.assert_agree((value, [leaf.grad for leaf in leaves]), eager(*point))


TestPrograms = seed(int(os.environ.get("LAZYAD_SEED", "0")))(Programs).TestCase
TestPrograms.settings = settings(
    max_examples=PROGRAMS,
    stateful_step_count=16,
    deadline=None,
    database=None,
    phases=[Phase.generate],  # shrinking would compile thousands of programs
    suppress_health_check=list(HealthCheck),
)
