"""What a block costs lazyad.dask, on a cluster of two worker processes on this machine."""

import os

import dask.array as da
import numpy as np
from distributed import Client, LocalCluster, wait
from timing import microseconds

import lazyad as la

COLUMNS = 20


def loss(w, x):
    return np.sum(np.log1p(np.exp(x @ w)))


def milliseconds(rows, blocks):
    """Time one value and gradient, on blocks that the workers hold."""
    x = da.random.default_rng(0).normal(size=(rows * blocks, COLUMNS), chunks=(rows, -1)).persist()
    wait(x)
    step, w = la.dask.value_and_grad(loss), np.full(COLUMNS, 0.1)
    return microseconds(lambda: step(w, x)) / 1e3


if __name__ == "__main__":
    os.environ["LAZYAD_NUM_THREADS"] = "1"
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, host="127.0.0.1") as cluster,
        Client(cluster),
    ):
        few, many = milliseconds(10, 2), milliseconds(10, 1000)
        print(f"a call: {few:.0f} ms, and {(many - few) / 998:.2f} ms per block")
        block, alone = np.ones((500_000, COLUMNS)), la.jit(la.value_and_grad(loss))
        work = microseconds(lambda: alone(np.full(COLUMNS, 0.1), block)) / 1e3
        print(f"a block of 80 MB: {work:.1f} ms on one core")
        print(f"16 of them on the cluster: {milliseconds(500_000, 16):.0f} ms")
