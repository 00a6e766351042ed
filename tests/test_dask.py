"""Sums over blocks of rows, in this process and on a cluster on loopback; and pickling."""

import copy
import os
import pickle
import signal
import subprocess
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import pytest
from distributed import Client, LocalCluster
from numpy.testing import assert_allclose

import lazyad as la
import lazyad.dask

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


def test_minimize_refuses_a_loss_that_blocks_would_change():
    args = da.from_array(X, (300, 4)), da.from_array(Y, 300)
    for loss in (
        lambda w, x, y: np.mean((x @ w - y) ** 2),
        lambda w, x, y: np.sum((x @ w - y) ** 2) + 0.1 * w @ w,
    ):
        with pytest.raises(ValueError, match="sum over rows"):
            la.optimize.minimize(loss, np.zeros(4), args)
    result = la.optimize.minimize(
        lambda w, x, y: np.sum((x @ w - y) ** 2) + len(x) / len(X) * 50 * w @ w, np.zeros(4), args
    )
    assert_allclose(result.x, np.linalg.solve(X.T @ X + 50 * np.eye(4), X.T @ Y), atol=1e-6)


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
    loss, marker, traces = new_loss(), tmp_path / "killed", str(tmp_path / "traces")
    expected = la.value_and_grad(loss)(PARAMS, X, Y)

    def logged(p, x, y):
        with open(traces, "a") as file:
            print(os.getpid(), len(x), file=file)
        return loss(p, x, y)

    x, y, step = da.from_array(X, (90, 4)), da.from_array(Y, 90), la.dask.value_and_grad(logged)
    for _ in range(3):
        assert_same(step(PARAMS, x, y), expected)
    lines = Path(traces).read_text().splitlines()
    assert len(lines) == len(set(lines)) <= 4  # once per worker and shape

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


@la.jit
def decorated(x):
    return np.sin(x)


def energy(x, scale):
    return scale * np.sum(x**3)


def test_transformed_functions_pickle():
    step = la.jit(la.vmap(la.grad(energy), in_axes=(0, None)), static_argnums=1)
    expected = step(X[:2], 2.0)
    assert_allclose(pickle.loads(pickle.dumps(step))(X[:2], 2.0), expected)
    assert pickle.loads(pickle.dumps(decorated)) is decorated


def test_a_scripts_decorated_function_pickles_by_name_and_by_value():
    script = """
import pickle, sys, cloudpickle, lazyad as la
@la.jit
@la.grad
def slope(x):
    return x**3
assert pickle.loads(pickle.dumps(slope))(2.0) == 12
sys.stdout.buffer.write(cloudpickle.dumps(slope))
"""
    assert pickle.loads(subprocess.check_output([sys.executable, "-c", script]))(1.0) == 3


def test_leaves_pickle_and_results_refuse():
    x = la.Parameter(np.float32([1, 2]), "x", grad=[3, 4])
    for again in pickle.loads(pickle.dumps([x, x])), copy.deepcopy([x, x]):
        assert type(again[0]) is la.Parameter and again[0] is again[1] and again[0].name == "x"
        np.sum(again[0] ** 2).backward()
        assert_allclose(again[0].grad, np.float32([5, 8]), strict=True)
    assert b"lazyad.graph" not in pickle.dumps(
        [x, la.constant(1), la.Variable(None), la.grad(energy)]
    )
    with pytest.raises(la.UnsupportedError, match="only a leaf"):
        pickle.dumps(x * 2)
