"""On a GPU, awkward values, keywords, a second device and other streams give NumPy's results."""

import gc
import sys
import weakref
from itertools import product

import numpy as np
import pytest
from helpers import versions
from numpy.testing import assert_allclose, assert_array_equal
from scipy import special

import lazyad as la
import lazyad.scipy.special
from lazyad.devices import standard
from lazyad.graph.trees import flatten
from lazyad.ops.declare import UFUNCS
from lazyad.optimize import SGD, Adam

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
REALS = [0.0, -0.0, 1, -1, 0.1, 0.5, -2.5, 5, 30, 800, -800, 1e-20]
EDGES = {
    "d": [*REALS, np.inf, -np.inf, np.nan],
    "f": [0.0, 1, -1, 0.1, -2.5, 30, np.inf, -np.inf, np.nan],
    "q": [0, 1, -1, 3, -7, 70, 2**62 + 1, -(2**63)],
    "B": [0, 1, 3, 9, 128, 255],
    "D": [1, -1, 1j, 0.5 - 2j, -3 + 0.1j, 1e-10 + 1e-10j],
}
EVERY_UFUNC = [u for u in UFUNCS if isinstance(u, np.ufunc) and not u.signature and u.nin < 3]


def assert_as_numpy(cupy, function, *arrays, rtol=1e-9):
    """Check that a call gives NumPy's values or raises its error."""
    nodes = [la.constant(cupy.asarray(np.asarray(a))) for a in arrays]
    try:
        expected = function(*map(np.asarray, arrays))
    except (ValueError, OverflowError) as error:
        with pytest.raises(type(error)):
            function(*nodes)
        return
    for found, wanted in zip(flatten(function(*nodes))[0], flatten(expected)[0], strict=True):
        found, wanted = found.value.get(), np.asarray(wanted)
        if wanted.dtype.kind in "fc":
            assert_allclose(found, wanted, rtol, np.finfo(wanted.dtype).tiny, strict=True)
        else:
            assert_array_equal(found, wanted, strict=True)


@pytest.mark.parametrize("ufunc", EVERY_UFUNC, ids=lambda u: u.__name__)
def test_every_ufunc_at_the_edges(ufunc, cupy):
    is_numpys = getattr(np, ufunc.__name__, None) is ufunc
    edges = EDGES if is_numpys else {"d": EDGES["d"] if ufunc.nin == 1 else REALS}
    for letter, values in edges.items():
        if any({*map(np.dtype, loop[: ufunc.nin])} == {np.dtype(letter)} for loop in ufunc.types):
            operands = [np.array(x, letter) for x in zip(*product(values, repeat=ufunc.nin))]
            assert_as_numpy(cupy, ufunc, *operands, rtol=1e-4 if letter == "f" else 1e-9)


BYTES, KEYS = np.array([0, 7, 255], np.uint8), np.array([3.0, 9, np.nan, 1, 7, 3, 5])
CALLS = {
    "a remainder by a number": (lambda x: (x % 0.1, x // 0.1, 5 % x, 5 // x), [1.0, np.inf]),
    "numbers out of range": (lambda x: (x > -1, x == 256, -1 < x, x != 2**70), BYTES),
    "a sum out of range": (lambda x: x + 256, BYTES),
    "signed and unsigned": (lambda a, b: (a < b, b == a), [-1, 2], np.array([2**64 - 1, 2], "Q")),
    "a negative power": (lambda x: x**-1, [1, 2]),
    "complex erf": (special.erf, [1 + 2j]),
    "single i0e": (special.i0e, np.array([88, 95], "f")),
    "all NaN": (np.nanargmax, [np.nan, np.nan]),
    "lexsort": (lambda x: np.lexsort(([1, 0, 1], x)), [2.0, 2.0, 1.0]),
    "isin": (lambda x: (np.isin(x, [1, 9]), np.isin(9, x)), KEYS),
    "digitize": (lambda x: (np.digitize(x, [2, 6]), np.digitize(4.0, np.sort(x)[:4])), KEYS),
    "array_equal": (lambda x: np.array_equal(x, [0, 7, 255]), BYTES),
    "ravel_multi_index": (lambda x: np.ravel_multi_index((x, [1, 0]), (3, 3)), [0, 2]),
    "a bad multi-index": (lambda x: np.ravel_multi_index((x, 1), (3, 3)), [0, 3]),
    "matrix_rank": (lambda a: np.linalg.matrix_rank(a, hermitian=True), [[1.0, 5], [1, 1]]),
    "a bad kth": (lambda x: np.argpartition(x, 7), KEYS),
    "a bad kind": (lambda x: np.argsort(x, kind="?"), KEYS),
    "a field of numbers": (lambda x: np.argsort(x, order="a"), KEYS),
    "convolve": (np.convolve, [1e20, 1, 1e-20, 1e-30, np.nan, 1, 1, 1], [1, 1e-25]),
    "convolve with inf": (lambda a, v: np.convolve(a, v, "same"), [1.0, np.inf], np.arange(1, 6)),
}
if hasattr(np, "top_k"):
    CALLS["top_k"] = (lambda x: np.top_k(x, 2), [3.0, 9, 1, 7, 5])
    CALLS["descending"] = (
        lambda *keys: [np.argsort(x, descending=True, stable=True) for x in keys],
        *(KEYS, BYTES, BYTES > 3),
    )


@pytest.mark.parametrize("name", CALLS)
def test_calls_that_cupy_takes_otherwise(name, cupy):
    assert_as_numpy(cupy, *CALLS[name], rtol=1e-6)


@pytest.mark.parametrize("mode", ["full", "valid"])
def test_a_long_convolution_is_done_in_parts(mode, cupy, monkeypatch):
    monkeypatch.setattr(standard, "_MOST_TERMS", 20)
    assert_as_numpy(cupy, lambda a, v: np.convolve(a, v, mode), np.arange(6) - 2, np.arange(30))


@pytest.mark.parametrize("optimiser", [SGD, Adam])
def test_on_a_gpu_that_is_not_the_current_one(optimiser, cupy):
    if cupy.cuda.runtime.getDeviceCount() < 2:
        pytest.skip("this needs two GPUs")

    def train(w, read):
        steps, compiled = optimiser([w]), la.jit(la.grad(lambda v: np.sum(np.sort(v) * v)))
        for _ in range(12):
            loss = np.sum(np.sin(w.T[::-1]) ** 2) + w[0, np.nanargmax(w[0])]
            loss.backward()
            loss.backward()
            steps.step()
            w.value = compiled(w.value)
            with la.no_grad():
                w[0, 0] = 0.5
                w /= np.max(w)
        w.value = read(w.value).astype("f")
        return read(w.value), w.T[::2].to_device("cpu").value, loss.item(), w.tolist()

    def download(array):
        with cupy.cuda.Device(1):
            return array.get()

    start = np.cos(np.arange(6.0)).reshape(2, 3)
    with cupy.cuda.Device(1):
        there = cupy.asarray(start)
    w = la.Variable(there)
    for found, wanted in zip(train(w, download), train(la.Variable(start), np.array)):
        assert_allclose(found, wanted, rtol=1e-6)
    assert w.device == "cuda:1" and cupy.cuda.runtime.getDevice() == 0


def test_streams_take_turns_on_one_workspace_which_goes_with_its_plan(cupy):
    step, x = la.jit(lambda x: np.sum(np.sin(x * np.arange(3.0)))), cupy.asarray(np.ones(3))
    expected, streams = step(x).get(), [cupy.cuda.Stream(non_blocking=True) for _ in range(3)]
    for stream in streams:
        with stream:
            assert step(x).get() == expected
    if cupy is getattr(sys.modules.get("emulated_cupy"), "cupy", None):
        assert [s.waited for s in streams] == [
            [s] for s in (cupy.cuda.get_current_stream(), *streams[:2])
        ]
    arena = weakref.ref(versions(step)[0].plan._space.scratch)
    del step
    gc.collect()
    assert arena() is None
