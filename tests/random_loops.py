"""Seeded random programs, as Python text: nests of loops and branches, with writes and exits."""

import linecache
import random

PRELUDE = """
import math
import numpy as np


class State:
    def __init__(self, v):
        self.v, self.z = v, 0.25

    def relax(self, rate):
        self.v *= 0.5
        self.v[1:] += 0.3 * np.sin(rate * self.v[:-1])
        self.z = 0.5 * self.z + math.sin(self.v[2])


def limited(t, top):
    if t > top:
        return top + 0.1 * math.tanh(t - top)
    if t < -top:
        return -top
    return t


def first_above(v, level):
    for position, item in enumerate(v):
        if item > level:
            return item * (1 + position) / 7
    return 0.5 * level


def program(p, data):
    a, b, k = p[0], 0.3, 0
    x, y = np.sin(p + data), np.linspace(-1, 1, 7)
    m, s, out = np.outer(data, p[:4]), State(np.cos(p)), [0.5]
"""
RESULT = "a + 2 * b + 0.1 * k + x @ data + sum(y * data[::-1]) + np.sin(m).sum() + s.z + s.v[3]"


class Writer:
    def __init__(self, seed):
        self.rng, self.lines, self.counters, self.items = random.Random(seed), [], [], []
        self.names = 0

    def pick(self, *options):
        option = self.rng.choice(options)
        return option() if callable(option) else option

    def number(self):
        return f"{self.rng.uniform(-0.9, 0.9):.4f}"

    def index(self, size=7):
        i = self.pick(*self.counters, *self.counters, "k")
        return self.pick(
            f"{i} % {size}",
            f"({i} + {self.rng.randrange(size)}) % {size}",
            f"-1 - {i} % {size}",
            str(self.rng.randrange(size)),
            f"int(abs(a) * 3.1 + 0.123) % {size}",
        )

    def limit(self):
        return f"{self.pick(*self.counters, 'k')} % 7"

    def atom(self):
        return self.pick(
            *("a", "b", "s.z", "out[-1]", *self.items),
            self.number,
            lambda: f"p[{self.index()}]",
            lambda: f"{self.pick('x', 'y', 'data', 's.v')}[{self.index()}]",
            lambda: f"m[{self.index()}, {self.index(4)}]",
            lambda: f"m[{self.index()}][{self.index(4)}]",
        )

    def scalar(self):
        a, b, j = self.atom(), self.atom(), self.limit()
        return self.pick(
            f"math.sin({a} + {b})",
            f"np.tanh({a} * {b} + {self.number()})",
            f"0.5 * {a} - 0.4 * {b}",
            f"min({a}, {self.number()})",
            f"max({self.number()}, {a} * 0.9, {b} - 0.31)",
            lambda: f"({a} if {self.test()} else 0.7 * {b})",
            f"limited({a} + {b}, 0.61)",
            f"first_above(x, {self.number()})",
            f"np.tanh(np.dot(x[:{j}], y[:{j}]))",
            f"np.tanh(np.sum(x[{j}:] * data[{j}:]))",
            f"np.sin(x[x > {self.number()}].sum())",
            f"np.mean(y[{j} % 5 : {j} % 5 + 3])",
            f"0.2 * sum(math.cos(t * {a}) for t in y)",
        )

    def test(self):
        first = f"{self.atom()} {self.pick('<', '>')} {self.number()}1"
        count = f"{self.pick(*self.counters, 'k')} % 3 == {self.rng.randrange(3)}"
        second = f"{self.atom()} > {self.number()}3"
        return self.pick(
            first,
            first,
            count,
            f"{first} and {second}",
            f"not ({first} or {count})",
            "-0.4 < a < 0.52",
        )

    def simple(self):
        j, v = self.limit(), self.scalar()
        return self.pick(
            f"a = {v}",
            f"b = 0.5 * b + {v}",
            f"a, b = b, {v}",
            "k += 1",
            f"x[{self.index()}] = {v}",
            f"y[{self.index()}] += 0.2 * {v}",
            f"m[{self.index()}, {self.index(4)}] = {v}",
            f"m[{self.index()}][{self.index(4)}] *= {v}",
            f"m[{self.index()}] += 0.1 * x[:4]",
            f"row = m[{self.index()}]; row[1:] = 0.5 * row[:-1]; b = row[0]",
            f"x[1:] = 0.5 * x[:-1] + 0.3 * {v}",
            f"y[:{j}] = np.sin(x[:{j}] + {v})",
            f"x[{j}:] *= 0.9",
            f"x[{j} % 6 : {j} % 6 + 2] += 0.1 * a",
            f"y[y > {self.number()}] *= 0.7",
            f"x = np.sin(x + y * {v})",
            f"y = np.roll(y, 1) * 0.8 + 0.1 * {v}",
            "x, y = y, x",
            "view = y[::2]; view += 0.1 * a; y[0] = view[1]",
            f"s.relax({v})",
            f"s.z = {v}",
            f"out.append({v})",
        )

    def emit(self, depth, text):
        self.lines.append("    " * depth + text)

    def block(self, depth, loops):
        for _ in range(self.rng.randint(1, 3)):
            kind = self.rng.random()
            if kind < 0.22 and depth < 5:
                self.branch(depth, loops)
            elif kind < 0.36 and loops < 3 and depth < 5:
                self.loop(depth, loops)
            else:
                self.emit(depth, self.simple())

    def branch(self, depth, loops):
        self.emit(depth, f"if {self.test()}:")
        self.block(depth + 1, loops)
        if self.rng.random() < 0.35:
            self.emit(depth + 1, self.pick("break", "continue", "continue", f"return {RESULT}"))
        for header in self.pick((), (), ("else:",), (f"elif {self.test()}:", "else:")):
            self.emit(depth, header)
            self.block(depth + 1, loops)

    def loop(self, depth, loops):
        self.names += 1
        i, t = f"i{self.names}", f"t{self.names}"
        counted = [f"for {i} in range(9):", f"for {i} in range(17, 0, -2):"]
        if loops:
            counted = [f"for {i} in range(5):", f"for {i} in reversed(range({self.limit()})):"]
        over = f"for {i}, {t} in enumerate({'x' if loops else 'np.append(data, p[:2])'}):"
        zipped = f"for {i}, {t} in zip(range(9), {'y[1:]' if loops else 'np.tile(p, 2)'}):"
        header = self.pick(*counted, over, zipped, "while")
        if header == "while":
            self.emit(depth, f"{i} = 0")
            self.emit(depth, f"while {i} < {5 if loops else 9} and abs(a) < 1.71:")
            self.emit(depth + 1, f"{i} += 1")
        else:
            self.emit(depth, header)
        self.counters.append(i)
        self.items += [t] * (t in header)
        first = len(self.lines)
        self.block(depth + 1, loops + 1)
        self.counters.pop()
        self.items = [item for item in self.items if item != t]
        # What lazyad documents that it writes out.
        if (header == "while" and loops) or "reversed" in header:
            self.lines[first:] = [x.replace("out.append(", "b = (") for x in self.lines[first:]]
        if loops and (header in (over, zipped)):
            self.lines[first:] = [x.replace("x, y = y, x", "pass") for x in self.lines[first:]]
        if loops and self.rng.random() < 0.15:
            self.emit(depth, "else:")
            self.emit(depth + 1, f"b = {self.scalar()}")


def source_of(seed):
    writer = Writer(seed)
    writer.loop(1, 0)
    writer.emit(1, f"return {RESULT} + np.sum(np.array(out) * np.cos(np.arange(len(out))))")
    return PRELUDE + "\n".join(writer.lines) + "\n"


def program_of(seed):
    source, file, names = source_of(seed), f"<random loops {seed}>", {}
    linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
    exec(compile(source, file, "exec"), names)
    return names["program"]
