"""A jitted function follows each change of the state that it reads."""

import array
import collections
import contextvars
import dataclasses
import datetime
import decimal
import functools
import io
import operator
import os
import random
import sys
import threading
import time
import tracemalloc
import types
import weakref

import numpy as np
import pandas as pd
import pytest
import scipy.interpolate
import scipy.sparse
import scipy.stats
from helpers import is_compiled
from numpy.testing import assert_allclose

import lazyad as la
from lazyad.frontend.contents import unchanged_test

X = np.array([0.5, 1.0, 2.0])
SCALE, REAL = 2.0, float | np.float32


LOCAL = threading.local()


class Config:
    shared = 2.0

    def __init__(self):
        self.k = 2.0


def set_k(holder):
    return lambda: setattr(holder, "k", 5.0)


def set_scale():
    globals()["SCALE"] += 1


def a_class_attribute():
    class Local(Config):
        pass

    return lambda x: x * Local().shared, lambda: setattr(Local, "shared", 5.0)


def a_method_of_a_dataclass():
    @dataclasses.dataclass
    class Model:
        w: float

        def predict(self, x):
            return self.w * x * SCALE

    model = Model(1.5)
    return lambda x: model.predict(x), set_scale


def a_truth_value():
    class Switch:
        def __bool__(self):
            return SCALE % 2 == 0

    switch = Switch()
    return lambda x: x if switch else -x, set_scale


def a_key_with_its_own_hash():
    class Key:
        def __hash__(self):
            return int(SCALE) % 2

        def __eq__(self, other):
            return hash(self) == other

    key = Key()
    return lambda x: x * {0: 1.0, 1: 3.0}[key], set_scale


def replaced_code():
    def helper(x):
        return 2 * x

    return lambda x: helper(x), lambda: setattr(helper, "__code__", (lambda x: 5 * x).__code__)


def a_default_of_an_inner_function():
    config = Config()
    return lambda x: (lambda k=config.k: k * x)(), set_k(config)


def a_class_made_inside():
    config = Config()

    def f(x):
        class Local:
            k = config.k

        return x * Local.k

    return f, set_k(config)


def a_pattern():
    config = Config()

    def f(x):
        match config:
            case Config(k=2.0):
                return x
        return -x

    return f, set_k(config)


def an_import_inside():
    module = sys.modules["watched_settings"] = types.ModuleType("watched_settings")
    module.k, module.__file__ = 2.0, __file__

    def f(x):
        from watched_settings import k

        return x * k

    return f, set_k(module)


def a_module_by_name():
    module = sys.modules["named_settings"] = types.ModuleType("named_settings")
    module.k, module.__file__ = 2.0, __file__
    return lambda x: x * sys.modules["named_settings"].k, set_k(module)


def of_config(read, kind=Config):
    def make():
        config = kind()
        config.k = 2.0
        reader = read(config)
        return lambda x: x * reader(), set_k(config)

    make.__name__ = f"line{read.__code__.co_firstlineno}"
    return make


def of_object(value, read, change):
    def make():
        return lambda x: x * read(value), lambda: change(value)

    make.__name__ = f"line{read.__code__.co_firstlineno}"
    return make


def first(value):
    value[0] = 5


def keyed(value):
    value["k"] = 5.0


FOLLOWED = [
    a_class_attribute,
    a_method_of_a_dataclass,
    a_truth_value,
    a_key_with_its_own_hash,
    replaced_code,
    a_default_of_an_inner_function,
    a_class_made_inside,
    a_pattern,
    an_import_inside,
    a_module_by_name,
    of_config(lambda c: lambda: getattr(c, "k")),  # noqa: B009
    of_config(lambda c: lambda: vars(c)["k"]),
    of_config(lambda c: lambda: c.__dict__["k"]),
    of_config(lambda c: lambda: dict(**c.__dict__)["k"]),
    of_config(lambda c: functools.partial(operator.attrgetter("k"), c)),
    of_config(lambda c: (lambda r: lambda: r().k + 0 * id(c))(weakref.ref(c))),
    of_config(lambda c: (lambda held: lambda: next(iter(held)).k)({c: 1})),
    of_config(lambda c: (lambda get: lambda: get().k)(functools.cache(lambda: c))),
    of_config(lambda c: lambda: max([c], key=lambda item: item.k).k),
    of_config(lambda c: lambda: float("{0.k}".format(c))),  # noqa: UP030, UP032
    of_config(lambda c: lambda: c.k, types.SimpleNamespace),
    of_config(lambda c: lambda: c.k, type("Slotted", (), {"__slots__": ("k",)})),
    of_config(lambda c: lambda: c.k, lambda: lambda: None),
    of_config(lambda c: lambda: c.k, lambda: type("Holder", (), {})),
    of_object([2.0], lambda v: sum(v), first),
    of_object([[2.0]], lambda v: np.array(v)[0, 0], lambda v: first(v[0])),
    of_object(np.ones(2), lambda v: float(v[0]), first),
    of_object(np.ones(2), lambda v: v[::-1].sum(), first),
    of_object(np.ones(2), lambda v: v.ndim, lambda v: v.resize((1, 2), refcheck=False)),
    of_object(np.array([2.0], object), lambda v: v[0], first),
    of_object(np.ones(1, [("k", float)])[0], lambda v: v["k"], keyed),
    of_object(np.ma.array([1.0, 2]), lambda v: v.sum(), lambda v: v.put(0, np.ma.masked)),
    of_object(array.array("d", [2]), lambda v: v[0], first),
    of_object(bytearray(b"a"), lambda v: v[0], first),
    of_object(collections.deque([2.0]), lambda v: v[0], first),
    of_object({"k": 2.0}, lambda v: sum(v.values()), keyed),
    of_object(collections.UserDict(k=2.0), lambda v: v.get("k"), keyed),
    of_object(collections.ChainMap({}, {"k": 2.0}), lambda v: v["k"], keyed),
    of_object(
        collections.OrderedDict(a=1, b=2),
        lambda v: next(iter(v.values())),
        lambda v: v.move_to_end("a"),
    ),
    of_object({1}, lambda v: 2 in v, lambda v: v.add(2)),
    of_object(contextvars.ContextVar("k", default=2.0), lambda v: v.get(), lambda v: v.set(5.0)),
    of_object(pd.Series({"k": 2.0}), lambda v: v["k"], keyed),
    of_object(pd.DataFrame({"k": [2.0]}), lambda v: v.k.mean(), keyed),
    of_object(pd.Series([2.0]), lambda v: v.attrs.get("k", 2), lambda v: keyed(v.attrs)),
    of_object(
        pd.Series([2.0], name="a"), lambda v: len(v.name), lambda v: setattr(v, "name", "abc")
    ),
    of_object(scipy.sparse.eye_array(3, format="csr"), lambda v: v @ X, lambda v: first(v.data)),
    of_object(scipy.stats.norm(scale=2.0), lambda v: v.pdf(1.0), lambda v: v.kwds.update(scale=5)),
    of_object(scipy.interpolate.CubicSpline(X, X**2), lambda v: v(0.7), lambda v: first(v.c)),
    of_object(np.polynomial.Polynomial([1.0, 2]), lambda v: v(0.7), lambda v: first(v.coef)),
    of_object(np.poly1d([1.0, 2]), lambda v: v(0.7), first),
    of_object(None, lambda _: isinstance(1.0, REAL) * SCALE, lambda _: set_scale()),
]


@pytest.mark.parametrize("make", FOLLOWED, ids=lambda make: make.__name__)
def test_a_change_is_followed_by_compiled_code(make):
    f, change = make()
    jitted = la.jit(f)
    before = f(X)
    for _ in range(2):
        assert_allclose(jitted(X), before)
    change()
    assert not np.allclose(f(X), before)
    assert_allclose(jitted(X), f(X))
    assert is_compiled(jitted)


def test_the_environment_is_watched(monkeypatch):
    jitted = la.jit(lambda x: x * float(os.getenv("LAZYAD_TEST_SCALE", "2")))
    assert jitted(1.0) == jitted(1.0) == 2
    monkeypatch.setenv("LAZYAD_TEST_SCALE", "5")
    assert jitted(1.0) == 5


@pytest.mark.filterwarnings("ignore::lazyad.UncompiledWarning")
@pytest.mark.parametrize(
    ("read", "change"),
    [
        (lambda: len(sys.argv), lambda patch: patch.setattr(sys, "argv", [*sys.argv, "x"])),
        (lambda: getattr(LOCAL, "k", 2), lambda patch: patch.setattr(LOCAL, "k", 5, False)),
        (
            lambda: decimal.getcontext().prec,
            lambda patch: patch.setattr(decimal.getcontext(), "prec", 5),
        ),
        (lambda: len(os.getcwd()), lambda patch: patch.chdir(os.sep)),
    ],
)
def test_the_state_of_the_process_is_followed(read, change, monkeypatch):
    jitted = la.jit(lambda x: x * read())
    assert jitted(1.0) == jitted(1.0) == read()
    change(monkeypatch)
    assert jitted(1.0) == read()


@pytest.mark.parametrize(
    "read",
    [
        lambda path: float(path.read_text()),
        lambda path: np.loadtxt(path),
        lambda path: np.fromfile(path, sep=" ")[0],
        lambda path: pd.read_csv(path, header=None).iat[0, 0],
        lambda path: os.path.getsize(path),
    ],
)
def test_a_file_is_read_at_each_call(read, tmp_path):
    (path := tmp_path / "scale.txt").write_text("2")
    jitted = la.jit(lambda x: x * read(path))
    with pytest.warns(la.UncompiledWarning):
        jitted(1.0), jitted(1.0)
    path.write_text("50")
    assert jitted(1.0) == read(path)


STREAM, COUNTER = io.StringIO("123456789"), iter(range(99))
SEEDS, RNG = np.random.SeedSequence(0), np.random.default_rng(0)


@pytest.mark.parametrize(
    "draw",
    [
        lambda: time.perf_counter_ns() % 10**9,
        lambda: datetime.datetime.now().microsecond,
        lambda: pd.Timestamp.now().microsecond,
        lambda: random.random(),
        lambda: random.Random().random(),
        lambda: np.random.rand(),
        lambda: np.random.default_rng().random(),
        lambda: np.random.default_rng(SEEDS.spawn(1)[0]).random(),
        lambda: RNG.random(),
        lambda: scipy.stats.norm.rvs(),
        lambda: pd.Series(np.arange(1e5)).sample(3).sum(),
        lambda: int.from_bytes(os.urandom(4)),
        lambda: next(COUNTER),
        lambda: int(STREAM.read(1)),
    ],
    ids=lambda draw: f"line{draw.__code__.co_firstlineno}",
)
def test_what_differs_by_itself_is_fresh_at_each_call(draw):
    jitted = la.jit(lambda x: x * draw())
    with pytest.warns(la.UncompiledWarning):
        assert len({float(jitted(1.0)) for _ in range(4)}) == 4


@pytest.mark.parametrize(
    ("state", "effect", "read"),
    [
        ([], lambda s, x: s.append(1), len),
        ({"n": 0}, lambda s, x: s.update(n=s["n"] + 1), lambda s: s["n"]),
        (np.zeros(1), lambda s, x: s.__setitem__(0, s[0] + x), lambda s: s[0]),
        (Config(), lambda s, x: setattr(s, "k", s.k + 1), lambda s: s.k - 2),
        (io.StringIO(), lambda s, x: print("a", end="", file=s), lambda s: len(s.getvalue())),
        (pd.DataFrame({"k": [0.0]}), lambda s, x: s.__setitem__("k", s.k + x), lambda s: s.k[0]),
    ],
)
def test_an_effect_happens_once_for_each_call(state, effect, read):
    jitted = la.jit(lambda x: [effect(state, x), x][1])
    with pytest.warns(la.UncompiledWarning):
        for _ in range(4):
            jitted(1.0)
    assert read(state) == 4


def test_a_store_of_the_same_value_is_not_lost():
    config = Config()

    @la.jit
    def reset(x):
        config.k = 2.0
        return x

    reset(1.0), reset(1.0)
    config.k = 5.0
    with pytest.warns(la.UncompiledWarning):
        reset(1.0)
    assert config.k == 2


def test_a_large_watched_array_is_kept_once():
    unchanged_test(np.ones(20_000))  # loads the compiler
    data = np.ones(500_000)
    tracemalloc.start()
    is_unchanged = unchanged_test(data)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 1.5 * data.nbytes and is_unchanged(data)
    data[-1] = 2
    assert not is_unchanged(data)
