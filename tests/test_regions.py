"""An eager call of a loop, a branch or a subgraph runs a plan, which is compiled once."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from lazyad.graph.native import native
from lazyad.graph.subgraphs import Form, staged
from lazyad.ops.control.primitives import LOOP, STEP
from lazyad.replay import regions

X = np.linspace(0.1, 1, 6)


@pytest.fixture(autouse=True)
def no_plans():
    regions.plans.clear()


def test_a_subgraph_is_compiled_once_for_each_layout(monkeypatch):
    for x in X, 2 * X, X[::-1]:
        subgraph, _ = staged(lambda v: (np.sin(v) * 2, v.sum(), v), Form.of(X))
        monkeypatch.setattr(subgraph, "run", None)
        doubled, total, same = native.run(subgraph, x)
        assert_allclose(doubled, 2 * np.sin(x))
        assert_allclose(same, x)
        assert type(total) is np.float64 and total == pytest.approx(x.sum())
    assert len(list(regions.plans)) == 2


def test_a_subgraph_raises_numpys_error():
    subgraph, _ = staged(lambda v, k: (v[k],), Form.of(X), STEP)
    assert native.run(subgraph, X, np.int64(2)) == [X[2]]
    with pytest.raises(IndexError, match="out of bounds"):
        native.run(subgraph, X, np.int64(9))


def summing(steps):
    body, _ = staged(lambda k, s, v: (np.True_, s + np.sin(v[k])), STEP, Form.of(X[0]), Form.of(X))
    return {"body": body, "bound": steps}


@pytest.mark.parametrize("least", [0, 1000], ids=["compiled", "too short"])
def test_a_loop_gives_its_results_or_fails(least, monkeypatch):
    monkeypatch.setattr(regions.limits, "LEAST_REGION_CALLS", least)
    for x in X, 3 * X:
        taken, total = LOOP.forward(np.int64(6), np.float64(0), x, **summing(6))
        assert taken == 6 and total == pytest.approx(np.sin(x).sum())
    assert [(r.is_native, own.replays) for r, own in regions.plans] == [(True, 2)] * (not least)
    too_far = np.int64(7), np.float64(0), X
    assert native.attempt(LOOP, too_far, summing(7)) is None
    with pytest.raises(IndexError):
        LOOP.forward(*too_far, **summing(7))


def test_only_the_latest_plans_keep_their_memory():
    for n in range(1, 8):
        native.run(staged(lambda v: (v * 2,), Form.of(np.ones(n)))[0], np.ones(n))
    assert [len(region.plan.idle) for region, _ in regions.plans] == [0, 0, 0, 1, 1, 1, 1]


def test_a_prepared_subgraph_looks_for_no_plan_unless_the_layout_differs(monkeypatch):
    subgraph, _ = staged(lambda v, k: (v[k], v * 2), Form.of(X), STEP)
    step = native.prepared(subgraph, X, np.int64(0))
    assert step(X[::-1], np.int64(1))[0] == X[-2]
    with pytest.raises(IndexError):
        step(X, np.int64(6))
    monkeypatch.setattr(regions, "_entry", None)
    element, doubled = step(X, np.int64(2))
    assert type(element) is np.float64 and element == X[2] and (doubled == 2 * X).all()
