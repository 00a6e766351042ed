"""Under a transform, ordinary Python takes the branches and gives the values of a plain call."""

import abc
import bisect
import cmath
import collections
import contextlib
import copy
import dataclasses
import enum
import fractions
import functools
import heapq
import itertools
import json
import logging
import math
import numbers
import operator
import statistics
import threading
import typing
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from helpers import assert_differentiates, mix
from numpy import ndarray
from numpy.testing import assert_allclose

import lazyad as la

X, Y = np.array([0.3, 1.1, 2.0]), np.array([1.7, 0.4, 0.9])
OUTER = np.array([[1.0, 2, 3], [0.5, -1, 2]])


def cases(*functions):
    ids = [f.__name__.replace("<lambda>", f"line{f.__code__.co_firstlineno}") for f in functions]
    return pytest.mark.parametrize("f", functions, ids=ids)


def describe(value):
    """Answer the questions that libraries ask about their input."""
    kinds = ndarray, float, int, np.floating, np.generic, numbers.Real, numbers.Integral
    kinds += collections.abc.Iterable, collections.abc.Sized, collections.abc.Sequence
    kinds += typing.SupportsFloat, (), float | ndarray, (list, (tuple, float))
    names = "__len__", "__iter__", "shape", "dtype", "value", "grad", "name", "item", "is_integer"
    return (
        [isinstance(value, kind) for kind in kinds],
        [hasattr(value, name) for name in names],
        (type(value), value.__class__, type(value).__name__, callable(value)),
        (np.isscalar(value), np.ndim(value), np.iterable(value), np.result_type(value)),
    )


@cases(
    lambda x: x,
    lambda x: x[0],
    lambda x: x[:1],
    lambda x: np.asarray(x[0]),
    lambda x: float(x[0]),
    lambda x: x[0].item() * 2,
    lambda x: x[0] > 1,
    lambda x: float(x[0]) > 1,
    lambda x: (float(x[0]) > 0) + (float(x[1]) > 0),
    lambda x: np.argmax(x),
    lambda x: math.sin(x[0]),
    lambda x: complex(x[0], 1),
    lambda x: np.float32(x[0]),
    lambda x: x.tolist()[0],
    lambda x: max(float(x[0]), 0.1),
    lambda x: sum(x),
    lambda x: round(x[0], 1),
    lambda x: copy.deepcopy(x),
)
def test_type_tests(f):
    seen = []
    la.grad(lambda x: seen.append(describe(f(x))) or x[0])(X)
    assert seen == [describe(f(X))]


@dataclasses.dataclass
class Body:
    mass: float
    speed: float = 2.0
    energy: float = dataclasses.field(init=False)

    def __post_init__(self):
        self.energy = float(self.mass) * math.pow(self.speed, 2)


class Vector:
    """Every special method converts, as code written for floats does."""

    def __init__(self, *items):
        self.__items = [float(item) for item in items]

    def __add__(self, other):
        return Vector(*map(operator.add, self, other))

    def __rmul__(self, factor):
        return Vector(*(math.fabs(factor) * item for item in self))

    def __iter__(self):
        yield from self.__items

    def __getitem__(self, position):
        return float(self.__items[position])

    def __abs__(self):
        return math.hypot(*self)

    def __float__(self):
        return abs(self)

    def __lt__(self, other):
        return abs(self) < abs(other)

    def __array__(self, dtype=None, copy=None):
        return np.array(self.__items, dtype)


class Checked(abc.ABC):  # noqa: B024
    def __setattr__(self, name, value):
        super().__setattr__(name, np.asarray(value, float))

    def __getattribute__(self, name):
        return super().__getattribute__(name)


class Slotted:
    __slots__ = ("_radius",)

    @property
    def radius(self):
        return float(self._radius)

    @radius.setter
    def radius(self, value):
        self._radius = math.sqrt(value)


class Pair(typing.NamedTuple):
    a: float
    b: float

    def product(self):
        return float(self.a) * self.b


class Shape(enum.Enum):
    SQUARE = 2

    def of(self, side):
        return math.pow(side, self.value)


@functools.singledispatch
def energy(x):
    return math.sin(x)


@energy.register
def _(x: ndarray):
    return np.sum(x**2)


@contextlib.contextmanager
def scaled(value):
    yield float(value) * 2


def attributes(x):
    checked, slotted = Checked(), Slotted()
    checked.w, slotted.radius = [x[0], x[1]], x[2]
    return mix(checked.w) * slotted.radius


def managers(x):
    with scaled(x[0]) as a, contextlib.ExitStack() as stack, np.errstate(divide="ignore"):
        return a * stack.enter_context(scaled(x[1]))


def defaults(x):
    def inner(scale=float(x[0]), *, shift=np.array([x[1], 1])):  # noqa: B008
        return scale * shift[0]

    return inner() + (lambda k=math.cos(x[2]): k)()  # noqa: B008


def matching(x):
    match x[0], float(x[1]):
        case np.floating() as a, float(b) if b > 1:
            return a * b
        case _, float():
            return x[2] ** 2
    return x[0]


def caught(x):
    try:
        return math.log(x[0] - 1)
    except ValueError:
        return float(x[1]) ** 3
    finally:
        x = None


def overwritten_while_iterating(x):
    data = np.array([1.0, 2, 3])
    for i, value in enumerate(data):
        data[i] = value * x[i] + data[i - 1]
    pairs = zip(data, OUTER[0])
    return mix(data) + sum(a * b for a, b in pairs)


def iterators_made_before_a_store(x):
    data = np.array([1.0, 2, 3])
    made = iter(data), reversed(data), data.flat, (v for v in data), map(abs, data)
    data[1] = x[0]
    return sum(mix(list(items)) for items in made)


def enumerated_in_two_dimensions(x):
    grid = OUTER.copy()
    for index, value in np.ndenumerate(grid):
        grid[index] = value * x[index[1]]
    for row in grid:
        row += x
    return mix(grid)


def aliases_in_containers(x):
    data = np.zeros(4)
    held = {"all": data, "tail": [data[1:]], "body": Slotted()}
    add = data.__iadd__
    data[1:] = x
    add(x[0])
    first, *rest = data
    return mix(np.concatenate([held["all"], *held["tail"]])) + first * max(rest) + sum(data)


def lists_of_written_arrays(x):
    data, grid, items = np.ones(3), np.zeros((2, 3)), [0.0]
    data[0] = x[0]
    grid[:] = [data, data]
    items[:] = data
    items.extend(data)
    return np.nansum(grid + (x + [data, data])) + np.nansum(items)  # noqa: RUF005


def writes_by_function(x):
    a, b, c, d = np.zeros((4, 3))
    np.add(x, 1, a)
    np.copyto(b, x**2)
    np.add.at(c, [0, 0, 2], x)
    d.fill(x[0])
    d.flat[1] = x[1]
    np.dot(np.outer(x, x), x, out=(e := np.empty(3)))
    operator.setitem(e, 0, x[2])
    e.__setitem__(1, x[0])
    return mix(a * b + c * d + e)


def sorted_in_place(x):
    items = list(x)
    items.sort(key=lambda v: math.cos(3 * v))
    heapq.heapify(heap := list(x))
    return mix(items) + heapq.heappop(heap) * bisect.bisect([0.0, 1, 2], x[1])


def parts_in_a_loop(x):
    total = 0.0
    for _ in range(30):
        z = complex(x[0], total)
        total = 0.5 * z.imag + (z.real if type(z.imag) is float else x[1])
    return total


def generators(x):
    def running():
        total = 0.0
        while True:
            total += float((yield total))

    next(totals := running())
    return [totals.send(v * v) for v in x][-1]


def with_a_class(x):
    @dataclasses.dataclass
    class Local:
        scale: float = float(x[0])

    return math.sin(Local().scale)


def read_behind_the_scenes(x):
    data = np.zeros(3)
    buffer = memoryview(data)
    data[:] = x
    return 2 * buffer[0] + x[1]


def objects(x):
    table = np.empty(2, object)
    table[0], table[1] = x[0], x[1:]
    return table[0] * mix(table[1])


@cases(
    lambda x: Body(x[0], speed=x[1]).energy + dataclasses.replace(Body(1.0), mass=x[2]).energy,
    lambda x: sum(dataclasses.astuple(copy.deepcopy(Body(x[0])))),
    lambda x: float(float(x[0]) * Vector(*x) + Vector(1, 2, x[1])) + Vector(*x)[1],
    lambda x: abs(min(Vector(x[0]), Vector(x[1]))) + abs(sorted(map(Vector, x))[1]),
    lambda x: mix(np.asarray(Vector(*x))) + mix(np.sin(Vector(*x))),
    lambda x: Pair(*x[:2])._replace(b=x[2]).product() + Shape.SQUARE.of(x[0]),
    lambda x: energy(x) + energy(x[0]),
    lambda x: mix(np.array(collections.deque(x))) + np.sum(collections.deque(x, 2)),
    lambda x: mix(np.fromiter((v * v for v in x), float)) + mix(np.array(list(zip(x, Y)))),
    lambda x: mix(np.fromfunction(lambda i, j: x[0] * i + j, (2, 2))),
    lambda x: mix(np.arange(x[0] * 0.1, 2.5)) + mix(np.linspace(x[0], x[1], 3)),
    lambda x: mix(OUTER.dot(x)) + mix(OUTER.clip(x[0])) + mix(OUTER[:, np.argsort(x)] * x),
    lambda x: mix(OUTER[0].take(np.argsort(x)) * x) + OUTER[0].searchsorted(x[1]) * x[0],
    lambda x: math.remainder(x[0], 0.25) + math.ldexp(x[1], 2) + math.modf(3 * x[2] + 0.1)[0],
    lambda x: math.frexp(x[0])[0] + math.prod(x) + math.dist(x, Y + 1) + divmod(x[1], 0.3)[1],
    lambda x: abs(cmath.rect(x[0], x[1]) + 1) + sum(cmath.polar(x[0] + 1j * x[2])),
    lambda x: cmath.exp(1j * x[0]).real * (not cmath.isnan(x[1])) * cmath.isfinite(x[2]),
    lambda x: statistics.stdev(x) + statistics.median(x) + statistics.fmean(x.tolist()),
    lambda x: functools.reduce(math.atan2, x) + mix(list(itertools.accumulate(x, math.hypot))),
    lambda x: sum(math.exp(next(g)) for _, g in itertools.groupby(x, lambda v: float(v) > 1)),
    lambda x: mix(list(itertools.takewhile(lambda v: math.sin(v) > 0, x))),
    lambda x: collections.defaultdict(lambda: float(x[0]))["new"] * x[1],
    lambda x: operator.methodcaller("dot", x)(Y) + operator.call(float, x[0]),
    lambda x: x[0] * (x is x[:]) + x[1] * (np.asarray(x) is x) + x[2] * (x[1:].base is x),
    lambda x: x[0] * (0.2 < x[1] < 1) + x[1] * (x[0] in (0.3, 5) or 1) * (x[0] is not None),
    lambda x: sum([x[0]] * np.sum(x > 0.35)) + [1, 2, 3][np.argmax(x)] * x[1],
    lambda x: x[0] * len(f"{x[1]:.2f}") + x[2] * len(str(int(x[0]))),
    lambda x: x[0] * len("%.2f, %d, %s" % (x[1], x[2], x.shape)),  # noqa: UP031
    lambda x: mix(np.apply_along_axis(lambda row: row @ x, 1, OUTER)),
    lambda x: mix(np.piecewise(Y, [Y > 1], [lambda t: t * x[0], lambda t: t + x[1]])),
    lambda x: mix(OUTER @ [x[0], 1, x[1]]) + mix([x[2], x[0], 2] / OUTER),
    attributes,
    managers,
    defaults,
    matching,
    with_a_class,
    caught,
    overwritten_while_iterating,
    iterators_made_before_a_store,
    enumerated_in_two_dimensions,
    aliases_in_containers,
    lists_of_written_arrays,
    writes_by_function,
    sorted_in_place,
    generators,
    parts_in_a_loop,
    objects,
)
def test_idioms(f):
    assert_differentiates(f, X, Y)


@pytest.mark.filterwarnings("ignore::lazyad.UncompiledWarning")
def test_threads_share_the_scope():
    def f(x):
        out = np.zeros(3)
        workers = [
            threading.Thread(target=operator.setitem, args=(out, k, x[k] ** 2)) for k in range(3)
        ]
        for worker in workers:
            worker.start()
        with ThreadPoolExecutor(2) as pool:
            total = sum(pool.map(lambda v: math.sin(v) if v > 1 else v.item(), x))
        for worker in workers:
            worker.join()
        return total + mix(out)

    assert_differentiates(f, X, Y)


def test_nodes_can_be_logged(caplog, capsys):
    def f(x):
        stored = np.zeros(1)
        stored[0] = x[0]
        print(stored, f"{x[1]:.1f}")
        logging.getLogger(__name__).warning("%.2f", x[2])
        return x[0]

    la.grad(f)(X)
    assert capsys.readouterr().out == "[0.3] 1.1\n" and caplog.messages == ["2.00"]


def test_vmap_prints_for_each_example(capsys):
    la.vmap(lambda x: print(f"{x:.1f}") or x)(X)
    assert capsys.readouterr().out == "0.3\n1.1\n2.0\n"


def test_a_cache_does_not_stand_in_for_a_gradient():
    rate = functools.lru_cache(lambda t: np.exp(-1 / t))
    assert rate(2.0) == np.exp(-0.5)
    for step in la.grad(rate), la.jit(la.grad(rate)):
        assert_allclose([step(2.0), step(2.0)], np.exp(-0.5) / 4)
    assert type(rate(2.0)) is np.float64


def test_a_cached_property_is_computed_again_for_nodes():
    @dataclasses.dataclass
    class Weights:
        w: ndarray

        @functools.cached_property
        def size(self):
            return np.sum(self.w**2)

    weights = Weights(X)
    assert weights.size > 0
    assert_allclose(la.grad(lambda p: p.size)(weights).w, 2 * X)


def remembers(x, last={"x": X.copy(), "y": 1.0}):  # noqa: B006, B008
    return last["y"] if np.array_equal(x, last["x"]) else np.sum(x)


def penalised(x):
    try:
        return np.random.default_rng(0).normal(x[0])
    except Exception:
        return 1e10


def suppressed(x):
    with contextlib.suppress(TypeError):
        return np.random.default_rng(0).normal(x[0])
    return 1e10


@cases(
    remembers,
    penalised,
    suppressed,
    read_behind_the_scenes,
    lambda x: {X[0]: 1.0}[x[0]],
    lambda x: {tuple(X): 1.0}.get(tuple(x), x[0]),
    lambda x: float(str(x[0])),
    lambda x: np.float64(f"{x[0]:.17g}"),
    lambda x: json.loads(json.dumps(x.tolist()))[0],
    lambda x: float(fractions.Fraction(x[0])),
    lambda x: int(math.frexp(x[0])[0] * 2**53) / 2**54,
    lambda x: float(json.loads(f"[{x[0]}]")[0]),
    lambda x: eval(f"2 * {x[0]}"),
    lambda x: np.frombuffer(x.tobytes())[0],
    lambda x: x.ctypes.data * 1.0,
)
def test_what_would_lose_a_gradient_is_refused(f):
    with pytest.raises(la.LazyadError):
        la.grad(f)(X)


def test_parameters_stored_in_the_array_that_they_came_from():
    def gradient(size):
        held = np.ones(size)

        def loss(x):
            total = np.sum(x**2)
            held[:] = 3 * x
            return total + held[0]

        return la.grad(loss)(held)

    assert gradient(3).tolist() == [5, 2, 2]
    with pytest.raises(la.ConversionError, match="Pass a copy"):
        gradient(10_000)


def test_a_library_that_bisects_is_refused(tmp_path, monkeypatch):
    (folder := tmp_path / "site-packages").mkdir()
    (folder / "bisecting.py").write_text(
        "import math\n"
        "def root(c, low=0.0, high=9.0):\n"
        "    while high - low > 1e-9:\n"
        "        middle = (low + high) / 2\n"
        "        low, high = (middle, high) if middle**2 < c else (low, middle)\n"
        "    return low\n"
        "def formula(c):\n"
        "    return math.sqrt(float(c))\n"
    )
    monkeypatch.syspath_prepend(folder)
    import bisecting

    assert la.grad(bisecting.formula)(4.0) == 0.25
    with pytest.raises(la.LazyadError, match=r"bisecting\.root.*comparing"):
        la.grad(lambda c: bisecting.root(c))(4.0)
