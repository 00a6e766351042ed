"""Gradients of products, solves and Cholesky factors, on stacks of matrices of one order.

Run them with `python benchmarks/race.py --table benchmarks/batched_workloads.py`.
"""

import numpy
from workloads import Workload

ORDERS = 2, 3, 4, 6, 8, 16, 64


def matmul(np, a, b):
    return np.sum((a @ b) ** 2)


def solve(np, a, b):
    return np.sum(np.linalg.solve(a, b) ** 2)


def cholesky(np, a, b):
    # The peers differ in which triangle they read, so the matrix is made symmetric.
    return np.sum(np.linalg.cholesky(a + np.swapaxes(a, 1, 2)) * b)


def inputs(rng, count, n):
    a, b = rng.uniform(-1, 1, (2, count, n, n))
    return a + (n + 1) * numpy.eye(n), b


WORKLOADS = {
    f"{loss.__name__}_{n}": Workload(
        loss, inputs, (min(2000, 800_000 // n**2), n), (100_000 if n <= 16 else 2000, n), wrt
    )
    for loss, wrt in [(matmul, (0, 1)), (solve, (0, 1)), (cholesky, (0,))]
    for n in ORDERS
}
