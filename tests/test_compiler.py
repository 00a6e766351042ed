"""The compiled code's numbers, at sizes that take each path: scalar, vector, tail and tile."""

import sys
from pathlib import Path

import numpy as np
import pytest
from helpers import is_compiled, is_native, versions
from numpy.testing import assert_allclose, assert_array_equal, assert_array_max_ulp
from scipy import special

import lazyad as la
from lazyad.compiler.cpu import linker, machine, maths, schedule
from lazyad.compiler.ir import kernels
from lazyad.compiler.ir.kernels import ELEMENTWISE, TRANSCENDENTAL

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
import more_workloads
import workloads

pytestmark = pytest.mark.filterwarnings("ignore::RuntimeWarning")
rng = np.random.default_rng(0)
SPECIAL = [
    0.0,
    -0.0,
    1.0,
    -1.0,
    0.5,
    -2.5,
    3.0,
    np.inf,
    -np.inf,
    np.nan,
    1e-40,
    5e-324,
    1e30,
    -710.0,
    88.5,
    1e300,
]


def compiled(f, *args):
    step = la.jit(f)
    result = step(*args)
    assert is_compiled(step) and is_native(step)
    return result


@pytest.fixture(params=["host", "portable"])
def platform(request, monkeypatch):
    """The portable one has 128-bit vectors, no FMA and no vector maths library."""
    if request.param == "portable":
        plain = machine.Host("generic", "", 16, 16, False)
        for module in machine, maths, schedule:
            monkeypatch.setattr(module, "host", lambda: plain)
        monkeypatch.setattr(linker, "_compiled", {})
        monkeypatch.setattr(maths, "_shared", maths.cache(maths._shared.__wrapped__))


@pytest.mark.usefixtures("platform")
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", sorted(name for name in TRANSCENDENTAL if hasattr(np, name)))
def test_transcendentals_are_within_4_ulp(name, dtype):
    ufunc = getattr(np, name)
    spread = [rng.normal(size=4000) * scale for scale in (1e-9, 0.3, 2, 30, 300, 1e5, 1e11)]
    x = np.concatenate(
        [*spread, np.pi / 2 * np.arange(4000), np.exp(rng.uniform(-745, 709, 4000)), SPECIAL]
    ).astype(dtype)
    args = [x, rng.permutation(x)][: ufunc.nin]
    found, expected = (
        compiled(ufunc, *args),
        ufunc(*(a.astype(np.longdouble) for a in args)).astype(dtype),
    )
    finite = np.isfinite(expected)
    assert_array_equal(found[~finite], expected[~finite])
    assert_array_max_ulp(found[finite], expected[finite], 4)
    assert_array_equal(np.signbit(found[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("exponent", [0, 1, 2, 3, 7, -1, -6, 0.5, -0.5, 1.5, -2.5, 12])
def test_powers(exponent):
    x = np.concatenate([rng.normal(size=1000) * 10, SPECIAL[:10]])
    found, expected = compiled(lambda x: x**exponent, x), x**exponent
    assert_allclose(found, expected, rtol=4 * np.finfo(float).eps)


@pytest.mark.parametrize("dtype", ["f4", "f8", "i1", "u2", "i8", "?"])
def test_exact_ops_give_numpys_bits(dtype):
    values = np.array(
        SPECIAL if dtype[0] == "f" else [0, 1, -1, 2, -7, 127, -128, -(1 << 63)]
    ).astype(dtype)
    names = [
        n
        for n, kinds in ELEMENTWISE.items()
        if values.dtype.kind in kinds and n not in TRANSCENDENTAL
    ]
    names += ["fmax", "fmin"] + ["floor_divide", "heaviside"] * (dtype[0] == "f")
    ufuncs = [getattr(np, name) for name in names if hasattr(np, name)]

    def f(a, b):
        return [ufunc(*(a, b)[: ufunc.nin]) for ufunc in ufuncs] + [a.astype(t) for t in "?d"]

    for found, expected in zip(compiled(f, values[:, None], values), f(values[:, None], values)):
        assert_array_equal(found, expected, strict=True)


def test_floored_division_starts_from_the_exact_remainder():
    a, b = np.arange(-300, 300)[:, None] / 10, np.array([0.1, -0.1, 0.3, 7.0])
    assert_array_equal(compiled(np.floor_divide, a, b), a // b)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("name", sorted(kernels.SPECIAL))
def test_special_functions_are_scipys(name, dtype):
    ufunc = getattr(special, name)
    x = np.concatenate([rng.normal(size=301) * 3, [0, 1, -1, np.nan, np.inf]]).astype(dtype)
    args = [x, *(np.abs(rng.permutation(x)) / 3 for _ in range(ufunc.nin - 1))]
    expected = ufunc(*(a.astype(float) for a in args)).astype(dtype)
    assert_allclose(compiled(ufunc, *args), expected, rtol=4 * np.finfo(dtype).eps, strict=True)


@pytest.mark.parametrize("dtype", [np.complex64, np.complex128])
@pytest.mark.parametrize("ufunc", [np.log, np.sqrt])
def test_complex_logarithms_and_roots(ufunc, dtype):
    limits = np.finfo(dtype)
    parts = np.array([*SPECIAL, limits.max, limits.smallest_subnormal, *rng.normal(size=20)])
    z = np.empty((len(parts), len(parts)), dtype)
    z.real, z.imag = parts[:, None], parts
    found, expected = compiled(ufunc, z), ufunc(z)
    rtol, atol = 4 * limits.eps, limits.smallest_subnormal
    assert_allclose(found.real, expected.real, rtol, limits.eps if ufunc is np.log else atol)
    has_sign = ~np.isnan(z.imag)
    assert_allclose(found.imag[has_sign], expected.imag[has_sign], rtol, atol)


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("n", [1, 2, 3, 4, 7, 8, 33, 1000])
def test_searchsorted(n, side):
    keys = np.array([*np.arange(-1, 12, 0.5), np.nan, np.inf, -np.inf])
    for table in np.sort(rng.choice(keys, n)), np.sort(rng.integers(10, size=n)), np.ones(n):
        found = compiled(lambda a, v: np.searchsorted(a, v, side), table, keys)
        assert_array_equal(found, np.searchsorted(table, keys, side), strict=True)


@pytest.mark.parametrize("shape", [(1, 1), (5, 5), (7, 3, 3), (32, 32), (2, 9, 4), (3, 20)])
def test_small_spectra_are_native_and_numpys(shape):
    def spectra(a):
        return [
            *np.linalg.svd(a, full_matrices=False),
            *np.linalg.eigh(a @ a.mT + np.eye(a.shape[-2]))[:1],
        ]

    a = rng.normal(size=shape)
    for found, expected in zip(compiled(spectra, a), spectra(a), strict=True):
        assert_allclose(found, expected, atol=1e-11)


def test_rounding_is_kept():
    a = rng.normal(size=1000)
    assert not compiled(lambda a, b: np.sqrt(a * a - b * b), a, a.copy()).any()
    assert_array_equal(compiled(lambda a: (a + 1.5 * 2.0**52) - 1.5 * 2.0**52, a), np.rint(a))
    assert_array_equal(compiled(lambda a: a / 3, a), a / 3)


@pytest.mark.parametrize("n", [3, 37, 200_001])
def test_reductions_keep_nan_and_find_what_they_compared(n):
    x = rng.normal(size=n)
    assert compiled(lambda x: np.sum(np.exp(x) * 3 == np.max(np.exp(x) * 3)), x) == 1
    x[n // 2] = np.nan
    found = compiled(lambda x: [x.max(), x.min(), (x * 0).sum(), x.argmax()], x)
    assert_array_equal(found, [np.nan, np.nan, np.nan, n // 2])


@pytest.mark.parametrize("shape", [(3_000_000,), (3, 1_000_000), (40_000,)])
def test_long_float32_sums_are_as_accurate_as_numpys(shape):
    x = np.full(shape, 0.1, np.float32)
    exact = np.sum(x, -1, np.float64)
    assert_allclose(compiled(lambda x: np.sum(x, -1), x), exact, rtol=3e-7)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize(
    ("m", "k", "n"),
    [(1, 700, 300), (7, 5, 70), (130, 67, 45), (5000, 9, 10), (10, 5000, 9), (600, 900, 700)],
)
def test_products_and_their_transposes(m, k, n, dtype):
    a, b, g = (rng.normal(size=shape).astype(dtype) for shape in [(m, k), (k, n), (m, n)])
    for found, expected in zip(
        compiled(lambda a, b, g: (a @ b, a.T @ g, g @ b.T), a, b, g), (a @ b, a.T @ g, g @ b.T)
    ):
        assert_allclose(found, expected, atol=100 * np.finfo(dtype).eps * np.abs(expected).max())


@pytest.mark.parametrize("shape", [(2,), (30,), (1024,), (3, 360), (9, 32), (20, 7), (2, 130, 64)])
def test_fourier_transforms(shape):
    def f(x):
        return (
            np.fft.fft(x * (1 + 2j)),
            np.fft.rfft(x),
            np.fft.irfft(x + 1j * x[..., ::-1], shape[-1]),
            np.fft.ifftn(x),
        )

    x = rng.normal(size=shape)
    for found, expected in zip(compiled(f, x), f(x)):
        assert_allclose(found, expected, atol=1e-14 * np.abs(expected).max())


MEDIUM = {
    "trace_product": (150,),
    "rosenbrock": (100_003,),
    "damped_wave": (40_001,),
    "logistic": (9001, 13),
    "mixture": (1501, 5, 6),
    "perceptron": (131, 70, 90),
    "lennard_jones": (203,),
    "gaussian_process": (150,),
    "batched_matrices": (2003, 3),
    "predator_prey": (30,),
    "heat": (211,),
    "recurrent": (7, 50, 72),
    "springs": (9001,),
    "survival": (50_001, 3),
    "phase_retrieval": (120,),
    "lattice_field": (45,),
    "kalman": (9,),
    "attention": (3, 101, 20),
    "garch": (70,),
    "tridiagonal": (50,),
}


@pytest.mark.parametrize("threads", ["1", "3"])
@pytest.mark.parametrize("name", MEDIUM)
def test_whole_programs_match_eager_mode_and_repeat(name, threads, monkeypatch):
    monkeypatch.setenv("LAZYAD_NUM_THREADS", threads)
    work = {**workloads.WORKLOADS, **more_workloads.WORKLOADS}[name]
    eager = la.value_and_grad(lambda *args: work.loss(np, *args), work.wrt)
    step = la.jit(eager)
    for seed in 0, 1:
        args = work.inputs(np.random.default_rng(seed), *MEDIUM[name])
        (value, grads), (expected, expected_grads) = step(*args), eager(*args)
        tolerance = 1e-4 if args[0].dtype == np.float32 else 1e-9
        assert_allclose(value, expected, rtol=tolerance)
        for found, again, wanted in zip(grads, step(*args)[1], expected_grads):
            assert_allclose(found, wanted, atol=tolerance * np.abs(wanted).max())
            assert_array_equal(found, again)
    assert is_compiled(step) and is_native(step)


def kernel_count(f, *args):
    step = la.jit(f)
    step(*args)
    assert is_compiled(step)
    return versions(step)[0].plan.kernel_count


def test_elementwise_work_and_its_gradient_are_one_kernel_and_dead_code_is_dropped():
    def f(x):
        np.cumsum(np.outer(x, x) @ np.outer(x, x))
        return np.sum(np.sin(x) * np.sin(x))

    assert kernel_count(la.value_and_grad(f), np.ones(100)) == 1


def test_a_longer_loop_needs_no_more_kernels():
    def f(x, steps):
        for k in range(steps):
            x = x + 0.01 * np.sin(x[::-1] + 0.37 * (k + 2)) + np.sum(x[: 5 + k]) / 1000
        return np.sum(x)

    counts = [kernel_count(la.grad(f), np.ones(400), steps) for steps in (60, 180)]
    assert counts[1] <= counts[0] + 6 < 60


def test_an_op_with_no_lowering_runs_through_numpy():
    def f(x, half):
        return np.sum(np.sort(np.sin(x))[:2] * half[:2]), half, half * 2

    step = la.jit(f)
    for _ in range(2):
        args = rng.normal(size=9), rng.normal(size=3).astype(np.float16)
        for found, expected in zip(step(*args), f(*args)):
            assert_allclose(found, expected, strict=True)
    assert len(versions(step)) == 1 and is_compiled(step) and not is_native(step)


def test_a_tile_reads_its_own_part_of_a_diagonal():
    def f(x):
        y = np.exp(np.sin(x))
        return np.diagonal(y) * 2 + np.sum(y * y, axis=1)

    x = rng.normal(size=(400, 400))
    assert_allclose(compiled(f, x), f(x))


def test_the_larger_of_a_magnitude_and_zero():
    step, x = la.jit(lambda x: np.maximum(np.abs(x), 0.0)), np.array([-0.5, 0.0, 2.0])
    assert step(x).tolist() == step(x).tolist() == [0.5, 0, 2]
    assert is_compiled(step)
