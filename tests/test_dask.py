"""Sums over blocks of rows, in this process and on a cluster on loopback."""

import os
import signal
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import lazyad as la
import lazyad.dask
from lazyad.dask.blocks import Blocks

rng = np.random.default_rng(0)
X, Y = rng.normal(size=(1000, 4)), rng.normal(size=1000)
PARAMS = {"w": np.ones(4), "b": 0.5}
MEMORY_LIMIT = 500_000_000


def new_loss():
    # A worker cannot import this module, so the function has to travel by value.
    return lambda p, x, y, weight=1.0: weight * np.sum((np.tanh(x @ p["w"]) + p["b"] - y) ** 2)


def assert_same(found, expected):
    assert_allclose([found[0], found[1]["b"]], [expected[0], expected[1]["b"]], rtol=1e-10)
    assert_allclose(found[1]["w"], expected[1]["w"], rtol=1e-10)


@pytest.mark.parametrize("chunks", [(1000, 4), (37, 4), (300, 3), ((0, 1, 999), 4)])
def test_any_chunking(chunks):
    x, y = da.from_array(X, chunks), da.from_array(Y, 123)
    step, expected = la.dask.value_and_grad(new_loss()), la.value_and_grad(new_loss())
    assert_same(step(PARAMS, x, y, 2.0), expected(PARAMS, X, Y, 2.0))
    kept = da.from_array(Y, x.chunks[:1]) > 0
    assert_same(step(PARAMS, x[kept], y[kept]), expected(PARAMS, X[Y > 0], Y[Y > 0]))
    with pytest.raises(ValueError, match="equally many rows"):
        step(PARAMS, x, y[1:])


@pytest.mark.parametrize("method", [None, "Newton-CG"])
def test_minimize_takes_dask_arrays(method):
    args = da.from_array(X, (300, 4)), da.from_array(Y, 300)
    result = la.optimize.minimize(
        lambda w, x, y: np.sum((x @ w - y) ** 2), np.zeros(4), args, method
    )
    assert_allclose(result.x, np.linalg.lstsq(X, Y)[0], atol=1e-6)


@pytest.mark.parametrize("method", [None, "Newton-CG", "trust-exact", "Powell"])
def test_minimize_takes_a_mean_with_a_penalty(method):
    args = da.from_array(X[:, :2], (600, 2)), da.from_array(Y, 600)
    result = la.optimize.minimize(
        lambda w, x, y: np.mean((x @ w - y) ** 2) + 0.05 * w @ w, np.zeros(2), args, method
    )
    expected = np.linalg.solve(X[:, :2].T @ X[:, :2] + 50 * np.eye(2), X[:, :2].T @ Y)
    assert_allclose(result.x, expected, atol=1e-5)


def residuals(p, x, y):
    return x @ p["w"] + p["b"] - y


def filled(p, x, y):
    design = np.zeros((len(x), 2))
    design[:, 0], design[:, 1:] = y, x[:, 2:3]
    return np.mean(np.sin(design @ p["w"][:2]) * p["b"])


WEIGHTS = rng.uniform(size=1000)
#: With the number of passes over the data that a value and a gradient take.
LOSSES = {
    "mean": (1, lambda p, x, y: np.mean(residuals(p, x, y) ** 2)),
    "penalty": (1, lambda p, x, y: np.sum(residuals(p, x, y) ** 2) + 3 * p["w"] @ p["w"]),
    "share": (1, lambda p, x, y: np.sum(x @ p["w"]) + len(x) / 1000 * p["b"] ** 2),
    "likelihood": (1, lambda p, x, y: (y @ (x @ p["w"])) / p["b"] ** 2 + len(y) * np.log(p["b"])),
    "weights": (1, lambda p, x, y: np.average(residuals(p, x, y) ** 2, weights=WEIGHTS)),
    "columns": (1, lambda p, x, y: np.mean(np.column_stack([np.ones(len(y)), x[:, 1:]]) @ p["w"])),
    "filled": (1, filled),
    "groups": (1, lambda p, x, y: np.mean((p["w"][(y > 0).astype(int)] - x[:, 0]) ** 2)),
    "labels": (1, lambda p, x, y: np.mean((x * p["w"])[np.arange(len(y)), (y > 0) * 2] ** 2)),
    "branch": (1, lambda p, x, y: np.mean(y**2) * (p["b"] if p["b"] > 0 else 2.0)),
    "ravel": (1, lambda p, x, y: np.mean(np.cumsum(x * p["w"], axis=1).ravel() ** 2)),
    "solve": (1, lambda p, x, y: np.mean(np.linalg.solve(np.diag(p["w"]) + 0.1, x.T) ** 2)),
    "no data": (1, lambda p, x, y: p["b"] ** 2),
    "root": (2, lambda p, x, y: np.sqrt(np.mean(residuals(p, x, y) ** 2))),
    "norm": (2, lambda p, x, y: np.linalg.norm(residuals(p, x, y))),
    "gram": (2, lambda p, x, y: np.linalg.slogdet((x * p["w"]).T @ x)[1] + p["b"]),
    "scaled": (3, lambda p, x, y: np.mean(residuals(p, x, y / np.max(y)) ** 2)),
    "variance": (4, lambda p, x, y: np.var(np.tanh(residuals(p, x, y))) + p["b"] ** 2),
    "mask": (1, lambda p, x, y: np.sum(residuals(p, x, y)[y > 0] ** 2)),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_is_that_of_the_whole_arrays(name, monkeypatch):
    (passes, loss), counted, reduced = LOSSES[name], [], Blocks.reduced
    monkeypatch.setattr(Blocks, "reduced", lambda *args: counted.append(1) or reduced(*args))
    step, arrays = la.dask.value_and_grad(loss), (da.from_array(X, (400, 4)), da.from_array(Y, 400))
    for params in PARAMS, {"w": np.arange(1.0, 5), "b": -0.5 if name == "branch" else 2.0}:
        assert_same(step(params, *arrays), la.value_and_grad(loss)(params, X, Y))
    assert len(counted) == 2 * passes


@pytest.mark.parametrize(
    "loss",
    [
        lambda p, x, y: np.sum(np.diff(residuals(p, x, y)) ** 2),
        lambda p, x, y: np.sum(np.cumsum(residuals(p, x, y))),
        lambda p, x, y: np.max(residuals(p, x, y)),
        lambda p, x, y: np.median(residuals(p, x, y)),
        lambda p, x, y: np.sum(x @ x.T) * p["b"],
        lambda p, x, y: y[np.arange(len(y))[::-1]] @ residuals(p, x, y),
        lambda p, x, y: np.sum(y - y[0]) * p["b"],
        lambda p, x, y: np.mean(residuals(p, x, y)[y > 0]),
        lambda p, x, y: np.sum(residuals(p, x, y)[y > 0]) + 1e-3 * p["b"],
        lambda p, x, y: np.sum(residuals(p, x, y)[y > 1e3]) / len(y),
    ],
)
def test_a_loss_that_does_not_split_is_refused(loss):
    x, y = np.tile(X, (2, 1)), np.append(Y, Y + 2e3)
    with pytest.raises(ValueError, match="not a sum over rows"):
        la.dask.value_and_grad(loss)(PARAMS, da.from_array(x, (700, 4)), da.from_array(y, 700))


def test_no_array_with_an_element_for_each_of_very_many_rows_is_made(monkeypatch):
    monkeypatch.setattr("lazyad.dask.losses._MOST_ROWS_OF_A_WHOLE_ARRAY", 500)
    y = da.from_array(Y, 400)
    total = la.dask.value_and_grad(lambda b, y: np.sum(b * np.ones(len(y)) * y))
    assert total(2.0, y) == pytest.approx((2 * Y.sum(), Y.sum()))
    weighted = la.dask.value_and_grad(lambda b, y: np.mean(b * WEIGHTS * y))
    assert weighted(2.0, y)[1] == pytest.approx(np.mean(WEIGHTS * Y))
    with pytest.raises(ValueError, match="every row"):
        la.dask.value_and_grad(lambda b, y: np.mean(b * np.ones(len(y)) * y))(2.0, y)


@pytest.fixture
def client(tmp_path):
    settings = {
        "host": "127.0.0.1",
        "dashboard_address": "127.0.0.1:0",
        "local_directory": tmp_path,
    }
    with (
        LocalCluster(
            n_workers=2, threads_per_worker=2, memory_limit=MEMORY_LIMIT, **settings
        ) as cluster,
        Client(cluster) as client,
    ):
        yield client


def test_on_a_cluster(client, tmp_path):
    loss, marker = new_loss(), tmp_path / "killed"
    expected = la.value_and_grad(loss)(PARAMS, X, Y)

    def functions_loaded():
        from lazyad.dask import blocks

        return blocks._loaded.cache_info().misses

    x, y, step = da.from_array(X, (90, 4)), da.from_array(Y, 90), la.dask.value_and_grad(loss)
    for _ in range(3):
        assert_same(step(PARAMS, x, y), expected)
    assert max(client.run(functions_loaded).values()) == 1

    def fatal(block, block_id=None):
        if block_id == (7, 0) and not Path(marker).exists():
            Path(marker).touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return block

    assert_same(step(PARAMS, x.map_blocks(fatal, meta=X[:0]), y), expected)
    assert marker.exists()

    repeats = 3 * MEMORY_LIMIT // (500 * X.nbytes)
    large = [
        da.from_array(a).map_blocks(np.repeat, 500, 0, chunks=(500_000, *a.shape[1:]))
        for a in (X, Y)
    ]
    large = [da.concatenate([a + k * 1e-300 for k in range(repeats)]) for a in large]
    assert large[0].nbytes > 2 * MEMORY_LIMIT
    assert_same(la.dask.value_and_grad(loss)(PARAMS, *large, 1 / (500 * repeats)), expected)
