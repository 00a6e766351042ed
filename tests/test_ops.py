"""The tests in which every declared op is enrolled, through the samples of its declaration."""

import pkgutil
import warnings
import zlib

import numpy as np
import pytest
from helpers import is_compiled

import lazyad as la
import lazyad.scipy
from lazyad.frontend import scoped
from lazyad.frontend.origins import load_rules
from lazyad.graph.trees import flatten
from lazyad.ops.declare import INTERCEPTS, SAMPLES, UFUNCS, Draw

for module in pkgutil.iter_modules(lazyad.scipy.__path__):
    load_rules(f"scipy.{module.name}")
# These functions reach a node only in a scope.
STAND_INS = {
    function: scoped(function, frees_dead=False)
    for function in INTERCEPTS
    if (getattr(function, "__module__", None) or "").startswith("scipy")
}
RANGES = {
    "positive": (0.3, 2.5),
    "negative": (-2.5, -0.3),
    "above_one": (1.2, 3),
    "unit": (-0.8, 0.8),
    "probability": (0.1, 0.9),
}
CASES = [
    pytest.param(function, sample, id=f"{function.__name__}-{k}")
    for function, samples in SAMPLES.items()
    for k, sample in enumerate(samples)
]
every_sample = pytest.mark.parametrize(("function", "sample"), CASES)


def draw(spec, rng, single):
    size = int(np.prod(spec.shape))
    spread = ((rng.permutation(size) + rng.uniform(0.2, 0.8, size)) / size).reshape(spec.shape)
    if spec.domain in ("index", "order"):
        return (4 * spread).astype(int) + (spec.domain == "order")
    x = 3.6 * (spread - 0.5) + np.copysign(0.2, spread - 0.5)
    if spec.domain in RANGES:
        x = np.interp(spread, (0, 1), RANGES[spec.domain])
    elif spec.domain == "complex":
        return np.array(x + 1j * rng.normal(size=spec.shape), np.complex64 if single else complex)
    elif spec.domain == "gaps":
        x.flat[::5] = np.nan
    elif spec.domain in ("invertible", "definite"):
        u, s, vh = np.linalg.svd(x)
        x = (u * (1 + s / 4 + np.arange(s.shape[-1])[::-1] / 2)[..., None, :]) @ (
            vh if spec.domain == "invertible" else u.mT
        )
    return np.array(x, np.float32 if single else float)


def prepare(function, sample, seed=0, single=False):
    """Return the sample's call as a function from its drawn arrays to a list, and those arrays."""
    rng = np.random.default_rng([zlib.crc32(function.__name__.encode()), seed])
    arrays = []

    def fill(data, take):
        if isinstance(data, Draw):
            return take(data)
        if isinstance(data, dict):
            return {key: fill(item, take) for key, item in data.items()}
        return type(data)(fill(x, take) for x in data) if type(data) in (list, tuple) else data

    fill(tuple(sample), lambda spec: arrays.append(draw(spec, rng, single)))

    def call(*given):
        rest = iter(given)
        args, kwargs = fill(tuple(sample), lambda _: np.copy(next(rest)))
        result = STAND_INS.get(function, function)(*args, **kwargs)
        return flatten(args[0] if result is None else result)[0]

    return call, arrays


def assert_same(found, expected, rtol):
    assert len(found) == len(expected)
    for a, b in zip(found, expected):
        a, b = np.asarray(a), np.asarray(b)
        assert (a.shape, a.dtype) == (b.shape, b.dtype)
        np.testing.assert_allclose(a, b, rtol=rtol, atol=rtol)


def as_variables(arrays):
    return [la.Variable(a, requires_grad=a.dtype.kind in "fc") for a in arrays]


def with_fixed_integers(call, arrays):
    """Return the call as a function of its inexact arrays, and those."""
    varied = [k for k, a in enumerate(arrays) if a.dtype.kind in "fc"]

    def function(*given):
        chosen = dict(zip(varied, given))
        return call(*(chosen.get(k, a) for k, a in enumerate(arrays)))

    return function, [arrays[k] for k in varied]


def test_every_op_that_computes_has_samples():
    without = {f.__name__ for f in {*INTERCEPTS, *UFUNCS} if not SAMPLES[f]}
    questions = {"shape", "ndim", "size", "result_type", "can_cast", "common_type", "empty_like"}
    questions |= {"einsum_path", "shares_memory", "may_share_memory"}
    assert {name for name in without - questions if not name.endswith(("obj", "_from"))} == set()


@every_sample
@pytest.mark.parametrize("single", [False, True], ids=["double", "single"])
def test_value_is_numpys(function, sample, single):
    call, arrays = prepare(function, sample, single=single)
    found = [la.value(y) for y in call(*as_variables(arrays))]
    assert_same(found, call(*arrays), 2e-5 if single else 1e-12)


@every_sample
def test_recording_lazily_gives_the_shape_and_then_the_value(function, sample):
    call, arrays = prepare(function, sample)
    with la.lazy():
        nodes = call(*as_variables(arrays))
    expected = call(*arrays)
    assert [(np.shape(y), np.result_type(y)) for y in nodes] == [
        (np.shape(y), np.result_type(y)) for y in expected
    ]
    assert_same([la.forward(y) for y in nodes], expected, 1e-12)


@every_sample
def test_gradient_matches_finite_differences(function, sample):
    call, arrays = with_fixed_integers(*prepare(function, sample))
    la.check_grads(lambda *xs: [y * y for y in call(*xs)], arrays, order=2)


@every_sample
@pytest.mark.parametrize("single", [False, True], ids=["double", "single"])
def test_compiled_is_eager(function, sample, single, monkeypatch):
    if single:  # as for large arrays, whose gradient is recorded without being computed
        monkeypatch.setattr("lazyad.transforms.tape._WORTH_SKIPPING", 0)
    call, arrays = prepare(function, sample, single=single)
    varied = tuple(k for k, a in enumerate(arrays) if a.dtype.kind in "fc")

    def loss(*given):
        outputs = call(*given)
        weights = [np.cos(np.arange(np.size(y))).reshape(np.shape(y)) for y in outputs]
        return sum(np.sum(np.real(y * w)) for y, w in zip(outputs, weights)), outputs

    eager = la.value_and_grad(loss, varied, has_aux=True)
    compiled = la.jit(eager)
    for seed in 0, 1:
        arrays = prepare(function, sample, seed, single)[1]
        expected = flatten(eager(*arrays))[0]  # first, since a trace that fills a cache has no plan
        assert_same(flatten(compiled(*arrays))[0], expected, 1e-4 if single else 1e-11)
    assert is_compiled(compiled)


@every_sample
def test_forward_mode_matches_reverse(function, sample):
    call, arrays = with_fixed_integers(*prepare(function, sample))
    outputs, pullback = la.vjp(call, *arrays)

    def like(a):
        wave = np.cos(np.arange(1, np.size(a) + 1)).reshape(np.shape(a))
        return wave + 1j * wave**2 if np.iscomplexobj(a) else wave

    tangents, cotangents = [like(a) for a in arrays], [like(y) for y in outputs]
    forward = sum(np.vdot(c, t).real for c, t in zip(cotangents, la.jvp(call, arrays, tangents)[1]))
    assert forward == pytest.approx(
        sum(np.vdot(t, g).real for t, g in zip(tangents, pullback(cotangents)))
    )


@every_sample
def test_forward_mode_matches_finite_differences(function, sample):
    call, arrays = with_fixed_integers(*prepare(function, sample))
    rng, step = np.random.default_rng(0), 1e-4
    tangents = [
        rng.normal(size=a.shape) + (1j * rng.normal(size=a.shape) if a.dtype.kind == "c" else 0)
        for a in arrays
    ]

    def squares(*given):  # the sign of an eigenvector is arbitrary
        return [y * y for y in call(*given) if np.result_type(y).kind in "fc"]

    moved = [squares(*(a + k * step * t for a, t in zip(arrays, tangents))) for k in (-2, -1, 1, 2)]
    for found, a, b, c, d in zip(la.jvp(squares, arrays, tangents)[1], *moved, strict=True):
        expected, is_finite = (8 * (c - b) - (d - a)) / (12 * step), np.isfinite(a)
        scale = np.max(np.abs([expected, a]), initial=1, where=is_finite)
        np.testing.assert_allclose(
            np.where(is_finite, found, 0), np.where(is_finite, expected, 0), atol=1e-7 * scale
        )


@every_sample
def test_vmap_matches_a_loop(function, sample):
    call, first = prepare(function, sample)
    second = prepare(function, sample, 1)[1]
    for mapped in range(len(first)), [0], [len(first) - 1]:
        other = [second[k] if k in mapped else a for k, a in enumerate(first)]
        expected = call(*first), call(*other)
        if [np.shape(y) for y in expected[0]] == [np.shape(y) for y in expected[1]]:
            batch = [np.stack([a, other[k]]) if k in mapped else a for k, a in enumerate(first)]
            axes = [0 if k in mapped else None for k in range(len(first))]
            assert_same(
                la.vmap(call, axes)(*batch), [np.stack(pair) for pair in zip(*expected)], 1e-11
            )


def all_derivatives(call, arrays):
    """Return a gradient, a tangent, a Hessian-vector product and a batched gradient."""

    def loss(*given):
        return sum((np.sum(np.real(y * y * (1 + 2j))) for y in call(*given)), 0.0)

    everything, tangents = range(len(arrays)), [np.ones_like(a) for a in arrays]
    gradient = la.grad(loss, everything)
    batched = la.vmap(gradient)(*(a[None] for a in arrays)) if arrays else ()
    return {
        "gradient": list(gradient(*arrays)),
        "batched": [g[0] for g in batched],
        "tangent": [np.asarray(la.jvp(loss, arrays, tangents)[1], float)],
        "second": flatten(la.hvp(loss, arrays, tangents))[0],
    }


@every_sample
def test_float32_derivatives_are_float64s(function, sample):
    call, singles = with_fixed_integers(*prepare(function, sample, single=True))
    doubles = [a.astype(np.result_type(a, np.float64)) for a in singles]
    found, expected = all_derivatives(call, singles), all_derivatives(call, doubles)
    assert [g.dtype for g in found["gradient"]] == [a.dtype for a in singles]
    for a, b in zip(*(flatten(tree)[0] for tree in (found, expected)), strict=True):
        np.testing.assert_allclose(a, b, atol=2e-3 * np.abs(b).max(initial=1))


def complex_case(function, sample):
    """Return the sample with complex arrays, if NumPy takes them as they are."""
    call, arrays = with_fixed_integers(*prepare(function, sample))
    arrays = [a + 0.1j * np.cos(np.arange(a.size) ** 2).reshape(a.shape) for a in arrays]
    arrays = [np.array(a) for a in arrays]
    try:
        with warnings.catch_warnings(action="error"):
            return (call, arrays, call(*arrays)) if arrays else None
    except (TypeError, ValueError, NotImplementedError, Warning):
        return None


def real_residuals(parts):
    return [np.real(part) if position == 1 else part for position, part in enumerate(parts)]


@pytest.mark.parametrize(
    ("function", "sample"), [case for case in CASES if complex_case(*case.values)]
)
def test_complex_values_and_derivatives(function, sample):
    call, arrays, expected = complex_case(function, sample)
    if function.__name__ in ("svd", "eigh", "eig"):  # the phases of their vectors are arbitrary
        call, expected = (lambda *xs, f=call: [abs(y) for y in f(*xs)]), list(map(abs, expected))
    if function is np.unique_values:  # its order is arbitrary
        call, expected = (lambda *xs, f=call: [np.sort(f(*xs)[0])]), [np.sort(expected[0])]
    if function.__name__ == "lstsq":  # the newest SciPy gives its real residuals a complex dtype
        call, expected = (lambda *xs, f=call: real_residuals(f(*xs))), real_residuals(expected)
    if function is np.linalg.cond:  # before NumPy 2.3, its dtype was complex
        expected = [np.real_if_close(expected[0])[()]]
    assert_same([la.value(y) for y in call(*as_variables(arrays))], expected, 1e-11)
    la.check_grads(lambda *xs: [y * y for y in call(*xs)], arrays, order=2)
    found = all_derivatives(call, arrays)
    assert_same(found["batched"], found["gradient"], 1e-10)
    assert found["tangent"][0] == pytest.approx(sum(np.sum(g.real) for g in found["gradient"]))
    assert_same(la.jit(call)(*arrays), expected, 1e-11)
