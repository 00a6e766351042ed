"""vmap gives what a loop over the examples gives."""

import math

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import lazyad as la

pytestmark = pytest.mark.filterwarnings("ignore::lazyad.UncompiledWarning")
XS = np.array([1.0, -2.0, 3.0, 0.5])
both_modes = pytest.mark.parametrize("mode", [lambda f: f, la.jit], ids=["eager", "jit"])


def test_a_pure_function_runs_once(monkeypatch):
    monkeypatch.setattr("lazyad.transforms.vmap._one_by_one", None)
    weights = {"w": np.arange(3.0)}
    found = la.vmap(lambda x, p: math.exp(x) * np.linalg.inv(np.diag(p["w"] + x + 5)), (0, None))
    assert_allclose(found(XS, weights)[1], math.exp(-2) * np.diag([1 / 3, 1 / 4, 1 / 5]))


@both_modes
@pytest.mark.parametrize("draw", [lambda rng: rng.normal(), lambda rng: la.random.normal(rng=rng)])
def test_each_example_has_its_own_draw(mode, draw):
    rng, expected = np.random.default_rng(0), np.random.default_rng(0).normal(size=(2, 4))
    noisy = mode(la.vmap(lambda x: x + draw(rng)))
    assert_allclose([noisy(XS), noisy(XS)], XS + expected)


def test_gradients_through_examples_that_run_one_by_one():
    rng, noise = np.random.default_rng(0), np.random.default_rng(0).normal(size=(2, 4))
    noisy = la.vmap(lambda x: x * x * rng.normal())
    assert_allclose(la.grad(lambda xs: np.sum(noisy(xs)))(XS), 2 * XS * noise[0])
    assert_allclose(la.jvp(noisy, (XS,), (np.ones(4),))[1], 2 * XS * noise[1])


def test_each_example_has_its_own_seed():
    def f(seed):
        return np.random.default_rng(seed).normal(size=2)

    assert_array_equal(la.vmap(f)(np.arange(3)), [f(seed) for seed in range(3)])


def test_side_effects_happen_once_for_each_example():
    seen, counts, total = [], {"n": 0}, np.zeros(1)

    def f(x, log, running):
        counts["n"] += 1
        log.append(x)
        running += x
        return counts["n"] * running[0]

    found = la.vmap(f, (0, None, None))(XS, seen, total)
    assert_allclose(found, np.arange(1, 5) * np.cumsum(XS))
    assert [float(x) for x in seen] == list(XS) and counts["n"] == 4 and not total.any()


@pytest.mark.parametrize("where", ["list", "argument", "array in the scope"])
def test_each_kind_of_state_alone_is_noticed(where):
    def outer(xs):
        made = xs[:1] * 0

        def f(x, log, given):
            if where == "list":
                log.append(0)
                return x * 0 + np.sum(xs[: len(log)])
            running = given if where == "argument" else made
            running[0] += x
            return running[0]

        return la.vmap(f, (0, None, None))(xs, [], np.zeros(1))

    assert_allclose(la.vjp(outer, XS)[0], np.cumsum(XS))


@both_modes
def test_dicts_are_matched_by_key(mode):
    f = mode(la.vmap(lambda x: {"a": x, "b": 0 * x} if x > 0 else {"b": x, "a": 0 * x}))
    assert_array_equal(f(XS)["b"], [0, -2, 0, 0])
    with pytest.raises(ValueError, match="examples 0 and 1 are nested differently"):
        la.vmap(lambda x: {"a": x} if x > 0 else {"b": x})(XS)


def logarithm(x):
    try:
        return math.log(x)
    except ValueError:
        return -1.0


def is_definite(x):
    try:
        np.linalg.cholesky(x * np.eye(2))
    except np.linalg.LinAlgError:
        return 0 * x
    return x


@both_modes
@pytest.mark.parametrize("f", [logarithm, is_definite])
def test_any_example_may_raise(mode, f):
    mapped = mode(la.vmap(f))
    for xs in abs(XS), XS, -XS, abs(XS):
        assert_allclose(mapped(xs), [f(x) for x in xs])


def test_an_unhandled_exception_is_the_examples_own():
    with pytest.raises(ZeroDivisionError):
        la.vmap(lambda x: 1 / float(x))(np.array([1.0, 0.0]))


def test_a_result_that_is_not_mapped_may_come_from_a_loop():
    found = la.vmap(lambda x: (x if x > 0 else -x, np.ones(2)), out_axes=(0, None))(XS)
    assert_array_equal(found[0], abs(XS))
    assert_array_equal(found[1], [1, 1])


def test_writes_never_take_a_buffer_that_is_still_needed():
    def in_a_loop(x):
        u, v = x * 1, np.cos(x)
        for _ in range(3):
            u[0] = s = u @ v
        return s

    batch = np.stack([XS, XS / 2])
    assert_allclose(la.vmap(la.grad(in_a_loop))(batch), [la.grad(in_a_loop)(x) for x in batch])

    def leapfrog(k):
        u, v = np.zeros(4), np.zeros(4)
        for _ in range(3):
            old_u, old_v = u.copy(), v.copy()
            u[1:], v[1:] = old_v[1:] - k[1], old_u[1:]
        return u

    for size in 2, 5:
        assert_array_equal(la.jacobian(leapfrog)(np.ones(size))[:, 1], [0, -2, -2, -2])
