"""Random Python programs, as source text, for comparing the transforms with a plain call.

A program is `f(x, k)`, of an array and a float. It keeps its values small and smooth between its
branches, so that central differences are a fair oracle for the gradient. `change(n)` alters the
state that `f` reads from outside.
"""

import random

PRELUDE = """
import collections, contextlib, dataclasses, functools, math, numbers, operator
import numpy as np
from numpy import ndarray

GAIN, TABLE, ITEMS, DATA = 0.5, {"a": 0.3, "b": -0.7}, [0.2, 0.9], np.array([0.4, -1.1, 0.8])

class Settings:
    shared = 0.6
    def __init__(self):
        self.rate, self.on, self.inner = 0.25, True, [{"w": 0.1}]
    @property
    def double(self):
        return 2 * float(self.rate)
    def scaled(self, v):
        return math.tanh(v) * self.shared * GAIN

SETTINGS = Settings()

@dataclasses.dataclass
class Point:
    u: float
    v: float = 0.5
    def __add__(self, other):
        return Point(float(self.u) + other.u, self.v * other.v)
    def __abs__(self):
        return math.hypot(self.u, self.v, 1.0)
    def __call__(self, t):
        return math.sin(self.u * t) + self.v

Pair = collections.namedtuple("Pair", "a b")

@functools.lru_cache
def cached(v):
    return math.cos(v)

@functools.singledispatch
def reduced(v):
    return v * 0.5

@reduced.register
def _(v: ndarray):
    return v.mean()

def helper(v, weight=0.7):
    return math.atan(v * weight) + ITEMS[0]

def fill(array, position, v):
    array[position] = v

def running(values):
    total = 0.0
    for v in values:
        total = 0.5 * total + float(v)
        yield total

@contextlib.contextmanager
def halved(v):
    yield v / 2

def change(n):
    global GAIN, helper
    n, step = n % 11, 0.1 + n % 7 / 10
    if n == 0: GAIN += step
    if n == 1: TABLE["a"] -= step
    if n == 2: ITEMS[0] += step
    if n == 3: ITEMS.append(step)
    if n == 4: DATA[1] += step
    if n == 5: SETTINGS.rate += step
    if n == 6: SETTINGS.on = not SETTINGS.on
    if n == 7: Settings.shared -= step
    if n == 8: SETTINGS.inner[0]["w"] += step
    if n == 9: helper = lambda v, weight=step: math.sin(v * weight)
    if n == 10: TABLE["c"] = step
"""

# In a template, S is a scalar, A an array of three, B a condition, and I an index. The lower-case
# letters are the variables of those kinds.
EXPRESSIONS = {
    "S": """$S + $S; $S - $S; $S * $S / 2; $S / (2 + abs($S)); -$S; math.sin($S); np.tanh($S);
        float($S); np.float64($S); $A[$I]; $A.sum() / 3; $A.item($I); np.dot($A, $A) / 4;
        DATA.dot($A); max($S, $S); min($A); sum($A) / 3; math.fsum($A) / 3; sorted($A)[1];
        $S if $B else $S; ($B) * $S; (bool($B) + ($B)) * $S / 2; helper($S); cached(float($S));
        reduced($S); reduced($A); SETTINGS.scaled($S); abs(Point($S) + Point($S, $S));
        Point($S)($S); Pair($S, $S).b; {"p": $S, "q": $S}["q"]; [$S, $S, $S][$I];
        (lambda t: math.cos(t) * $s)($S); functools.reduce(operator.sub, $A.tolist()) / 2;
        list(running($A))[$I]; sum(math.sin(t) * $s for t in $A) / 3; complex($S, $S).imag;
        math.atan2($S, 2.0); functools.partial(helper, weight=$S)($S); math.cos($S) ** 2""",
    "A": """$A + $A; $A * $S / 2; $S - $A; np.sin($A); $A[::-1]; np.array([$S, $S, $S]);
        np.asarray($A, dtype=float); np.where($A > $S, $A, $S); $A.copy(); np.full(3, $S);
        np.array([math.cos(t) for t in $A]); np.roll($A, 1); np.cumsum($A) / 2; np.sort($A);
        np.r_[$S, $A[1:]]; np.array(list(map(helper, $A))); DATA[np.argsort($A)];
        np.array([t * u for t, u in zip($A, $A)]) / 2""",
    "B": """$S > $S; $S < 0.37; not $B; $B and $B; $B or $B; -0.41 < $S < 0.83; SETTINGS.on;
        isinstance($S, float); isinstance($S, np.generic); isinstance($A, ndarray);
        type($S) is float; type($A) is ndarray; hasattr($S, "__len__"); np.isscalar($S);
        isinstance($S, numbers.Real); $a is $a; ($S > 0.13) is True; "c" in TABLE;
        any(t > 0.91 for t in $A); ($A > -0.53).all(); len(ITEMS) > 2; math.isfinite($S)""",
    "I": """0; 1; -1; np.argmax($A); int(bool($B)); len(ITEMS) % 3""",
}
ATOMS = {
    "S": """$s; $s; $s; k; x[0]; x[2]; 0.3; GAIN; TABLE["a"]; sum(TABLE.values()); ITEMS[-1];
        SETTINGS.rate; SETTINGS.double; SETTINGS.shared; Settings().shared;
        SETTINGS.inner[0]["w"]; DATA[1]; box.u; memo["v"]""",
    "A": "$a; $a; x; DATA; np.ones(3); np.linspace(0.1, 0.9, 3)",
    "B": "k > 0.61; x[1] > 0.27; SETTINGS.on",
    "I": "0; 1; 2",
}
STATEMENTS = """$s = np.tanh($S); $s = math.sin($S); $s += 0.3 * $S; $s, $s = $s, float($S) / 2;
    $a = np.tanh($A); $a = np.zeros(3); $a = DATA.copy(); $a = $a; $a = $a[::-1]; $a[$I] = $S;
    $a[$I] += $S / 2; $a[1:] = $A[:2]; $a *= 0.5; $a += np.sin($A); $a.fill($S); fill($a, $I, $S);
    np.multiply($A, 0.5, out=$a); $a[$A > 0.47] = $S; box.u = $S; box.u *= 0.5; memo["v"] = $S;
    log.append($S); log.extend($A); $s, *_ = $A"""
# Each @ is a block.
BLOCKS = [
    "if $B:\n@",
    "if $B:\n@\nelse:\n@",
    "for j in range(3):\n@\n    $a[j] = math.sin($a[j - 1] + $S)",
    "for i, t in enumerate($a):\n    $a[i] = math.cos(t) * $S\n@",
    "for t in ITEMS:\n    $s = math.sin($s + t)\n    if $B:\n        break\n@",
    "for i in range(24):\n    $s = math.sin(0.5 * $s + $S)\n    if $B:\n        continue\n"
    "    $a[i % 3] = 0.5 * $a[i % 3] + 0.3 * $s",
    "t = 1.5 + math.sin($S)\nwhile t > 0.21:\n    t = t * 0.7\n    $s = math.cos($s) * t",
    "try:\n    $s = math.log(math.sin($S) + 0.17)\n    $s = math.tanh($s)\nexcept ValueError:\n@",
    "try:\n    $s = TABLE['c'] * $S\nexcept Exception:\n@\nfinally:\n@",
    "try:\n    if $B:\n        raise KeyError($S)\nexcept KeyError as error:\n"
    "    $s = math.sin(error.args[0])",
    "with halved($S) as t:\n    $s = math.sin(t)\n@",
    "def inner(t):\n    nonlocal s0\n    s0 = math.cos(s0 + t)\n    return $S\n$s = inner($S) / 2",
    "if $B:\n    return $S + np.sum($A)",
]


class Writer:
    def __init__(self, seed):
        self.rng = random.Random(seed)

    def choice(self, table):
        return self.rng.choice(table.split(";")).strip()

    def filled(self, template, depth):
        first, *rest = template.split("$")
        return first + "".join(self.expression(part[0], depth) + part[1:] for part in rest)

    def expression(self, kind, depth):
        if kind.islower():
            return f"{kind}{self.rng.randrange(3)}"
        is_atom = depth == 0 or self.rng.random() < 0.3
        template = self.choice((ATOMS if is_atom else EXPRESSIONS)[kind])
        return f"({self.filled(template, depth - 1)})"

    def block(self, count, depth):
        lines = []
        for _ in range(count):
            is_block = depth and self.rng.random() < 0.35
            template = self.rng.choice(BLOCKS) if is_block else self.choice(STATEMENTS)
            for line in self.filled(template, 2).splitlines():
                lines += self.block(self.rng.randint(1, 2), depth - 1) if line == "@" else [line]
        return [f"    {line}" for line in lines]


def program(seed):
    lines = [
        "def f(x, k):",
        "    s0, s1, s2, a0, a1, a2 = k, x[1], 0.4, x * 1.0, np.zeros(3), DATA.copy()",
        '    box, memo, log = Point(0.2), {"v": k}, []',
        *Writer(seed).block(2 + seed % 4, 2),
        "    total = s0 + 2 * s1 - s2 + a0 @ DATA + a1.sum() - 0.5 * a2[0] + a2[2]",
        '    return total + box.u + memo["v"] + sum(log) / 4',
    ]
    return "\n".join(lines) + "\n"
