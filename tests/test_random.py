"""Random nodes: when they draw, what they hold, and the gradients that they pass."""

import numpy as np
import pytest
from helpers import versions
from numpy.testing import assert_allclose

import lazyad as la
from lazyad import random
from lazyad.replay.hot import HOT

CALLS = {
    "normal": (np.array([1.0, -2.0]), 0.5),
    "lognormal": (0.3, np.array([0.5, 2.0])),
    "uniform": (-1.0, np.array([0.5, 2.0])),
    "exponential": (np.array([0.5, 2.0]),),
    "gamma": (2.5, np.array([0.5, 2.0])),
    "standard_gamma": (0.7,),
    "standard_normal": (),
    "standard_exponential": (),
    "random": (),
}


@pytest.mark.parametrize("name", CALLS)
def test_each_forward_and_each_jitted_call_draws_numpys_next_numbers(name):
    function, params, reference = getattr(random, name), CALLS[name], np.random.default_rng(3)
    expected = [getattr(reference, name)(*params, size=(3, 2)) for _ in range(HOT + 4)]
    node = function(*params, size=(3, 2), rng=3)
    assert_allclose([node.value] + [node.forward() for _ in expected[1:]], expected)
    rng = np.random.default_rng(3)
    step = la.jit(lambda: function(*params, size=(3, 2), rng=rng))
    assert_allclose([step() for _ in expected], expected)
    assert len(versions(step)) == 1


def test_backward_holds_the_draw_also_in_a_hot_graph():
    loc, scale = la.Variable(np.zeros(4, np.float32)), la.Variable(np.float32(2))
    sample = random.normal(loc, scale)
    loss, seen = np.sum(sample**2), set()
    for _ in range(HOT + 5):
        loc.grad = scale.grad = None
        loc.value += 0.1
        seen.add(float(loss.forward()))
        loss.backward()
        loss.backward()
        assert_allclose(loc.grad, 4 * sample.value, rtol=1e-5, atol=1e-5, strict=True)
        assert_allclose(
            scale.grad, 2 * sample.value @ (sample.value - loc.value), rtol=1e-4, atol=1e-4
        )
    assert len(seen) == HOT + 5 and any(loss.node.replay.plans.values())


@pytest.mark.parametrize("name", ["normal", "lognormal", "uniform", "exponential"])
def test_gradients_reach_the_parameters(name):
    la.check_grads(lambda *params: getattr(random, name)(*params, (3, 2), rng=0), CALLS[name])


def test_gammas_gradients_reach_its_scale_and_its_shape():
    la.check_grads(lambda scale: random.gamma(2.0, scale, 3, rng=0), (1.5,))
    slope = la.grad(lambda shape: np.mean(random.gamma(shape, 3.0, 5000, rng=0)))(2.0)
    assert slope == pytest.approx(3, rel=0.03)  # the mean is shape * scale
    shape = la.constant(2.0)
    mean = np.mean(random.gamma(shape, 3.0, 20_000, rng=0))
    shape.value = 5.0
    assert mean.forward() == pytest.approx(15, rel=0.02)


def test_bernoulli_and_bad_parameters():
    draws = random.bernoulli([0, 0.25, 1], (20_000, 3), rng=0).value
    assert set(draws.flat) == {0, 1}
    assert_allclose(draws.mean(0), [0, 0.25, 1], atol=0.01)
    for call in lambda: random.normal(0, -1), lambda: random.bernoulli(la.Variable(1.5)):
        with pytest.raises(ValueError, match="must lie between"):
            call()
    with pytest.raises(ValueError, match="broadcast"):
        random.normal(np.zeros(3), size=2)


def test_the_default_generator_repeats_under_a_seed_eager_and_compiled():
    eager = la.grad(lambda x: np.sum(random.normal(x, 1.0) ** 2))
    found = []
    for step in eager, la.jit(eager):
        random.seed(7)
        found.append([step(np.ones(2)) for _ in range(3)])
    assert type(found[0][0]) is np.ndarray and len(np.unique(found[0])) == 6
    assert_allclose(*found)


def test_a_branch_on_a_draw_is_guarded_and_unbiased():
    def f(x):
        return x if random.random() < 0.3 else -x

    found = []
    for step in f, la.jit(f):
        random.seed(0)
        found.append([step(1.0) for _ in range(60)])
    assert found[0] == found[1]
    noise = random.standard_normal(rng=0)
    magnitude = noise * 1 if noise > 0 else -noise
    with pytest.raises(la.GuardError):
        for _ in range(30):
            assert magnitude.forward() > 0


def test_jit_does_not_freeze_or_thaw_other_randomness():
    rng = np.random.default_rng(0)
    mixed = la.jit(lambda: random.random(rng=rng) + rng.random())
    with pytest.warns(la.UncompiledWarning):
        assert_allclose(
            [mixed(), la.value(mixed())], np.random.default_rng(0).random((2, 2)).sum(1)
        )
    inner = la.jit(lambda: random.random(rng=np.random.default_rng(1)))
    with pytest.warns(la.UncompiledWarning, match="makes the generator"):
        assert inner() == la.value(inner())
    seeded = la.jit(lambda x: x * random.random(rng=1))
    assert seeded(1.0) == seeded(1.0)


def test_evaluate_draws_anew():
    x, rng = la.placeholder((None,)), np.random.default_rng(0)
    nodes = [random.normal(x, rng=rng), random.random()]
    first, second = (la.evaluate(nodes, {x: np.zeros(3)}) for _ in range(2))
    assert first[0].shape == (3,) and all(np.all(a != b) for a, b in zip(first, second))


def test_on_a_gpu(cupy):
    eager = la.grad(lambda x: np.sum(random.normal(x, 1.0) ** 2))
    random.seed(7)
    expected = [eager(np.ones(2)) for _ in range(3)]
    for step in eager, la.jit(eager):
        random.seed(7)
        assert_allclose([step(cupy.asarray(np.ones(2))).get() for _ in expected], expected)
    loc = la.Variable(cupy.asarray(np.zeros(3)))
    sample = random.normal(loc)
    assert sample.device == "cuda:0" and np.all(sample.forward().get() != sample.forward().get())
