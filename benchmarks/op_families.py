"""The cost of each family's gradient, eager and compiled, as a multiple of NumPy's forward call.

The gradient includes the forward pass. A ratio that grows with the size would show a rule with a
worse order of cost than its function.
"""

import sys

import numpy as np
import scipy.linalg
import scipy.special
from timing import microseconds

import lazyad as la

rng = np.random.default_rng(0)
VECTOR, MATRIX, FACTOR = [(100,), (1_000_000,)], [(10, 10), (1000, 1000)], [(8, 8), (300, 300)]


def written(x):
    y = x.copy()
    y[1::2] = x[::2]
    return y


def added(x, index):
    y = np.zeros_like(x)
    np.add.at(y, index, x)
    return y


# Each takes a well-conditioned positive array, and a shuffled index along its first axis.
FAMILIES = {
    "arithmetic": (VECTOR, lambda x, i: x * x + 1 / x),
    "exp, log": (VECTOR, lambda x, i: np.exp(x) + np.log(x)),
    "trigonometry": (VECTOR, lambda x, i: np.sin(x) + np.arctan(x)),
    "power": (VECTOR, lambda x, i: x**x),
    "where, clip": (VECTOR, lambda x, i: np.where(x > 1, np.clip(x, 0, 1.2), 0)),
    "complex": (VECTOR, lambda x, i: np.abs(np.exp(1j * x) + x)),
    "special": (VECTOR, lambda x, i: scipy.special.gammaln(x) + scipy.special.erf(x)),
    "sum, mean": (MATRIX, lambda x, i: x.sum(0) + x.mean(1)),
    "max": (MATRIX, lambda x, i: x.max(1)),
    "prod": (MATRIX, lambda x, i: x.prod(1)),
    "var, norm": (MATRIX, lambda x, i: x.var(0) + np.linalg.norm(x, axis=1)),
    "logsumexp": (MATRIX, lambda x, i: scipy.special.logsumexp(x, 1)),
    "cumsum": (VECTOR, lambda x, i: np.cumsum(x)),
    "cumprod": (MATRIX, lambda x, i: np.cumprod(x, 1)),
    "sort": (VECTOR, lambda x, i: np.sort(x)),
    "quantile": (VECTOR, lambda x, i: np.quantile(x, 0.3)),
    "transpose": (MATRIX, lambda x, i: x.T.copy()),
    "join, roll, pad": (MATRIX, lambda x, i: np.pad(np.roll(np.vstack([x, x]), 1, 0), 1)),
    "gather": (VECTOR, lambda x, i: x[i]),
    "write": (VECTOR, lambda x, i: written(x)),
    "add.at": (VECTOR, added),
    "interp": (VECTOR, lambda x, i: np.interp(x, np.linspace(0, 2, 50), x[:50])),
    "convolve": (VECTOR, lambda x, i: np.convolve(x, x[:9])),
    "fft": ([(16, 16), (1024, 1024)], lambda x, i: np.fft.rfft2(x).real),
    "matmul": (MATRIX, lambda x, i: x @ x),
    "einsum": (FACTOR, lambda x, i: np.einsum("ij,jk,k->i", x, x, x[0], optimize=True)),
    "solve": (FACTOR, lambda x, i: np.linalg.solve(x, x[0])),
    "inv": (FACTOR, lambda x, i: np.linalg.inv(x)),
    "det": (FACTOR, lambda x, i: np.linalg.det(x / len(x))),
    "cholesky": (FACTOR, lambda x, i: np.linalg.cholesky(x)),
    "triangular": (FACTOR, lambda x, i: scipy.linalg.solve_triangular(x, x[0])),
    "eigh": (FACTOR, lambda x, i: np.linalg.eigh(x)[1] ** 2),
    "eig": (FACTOR, lambda x, i: np.abs(np.linalg.eigvals(x))),
    "svd": (FACTOR, lambda x, i: np.linalg.svd(x)[0] ** 2),
    "qr": (FACTOR, lambda x, i: np.linalg.qr(x)[0]),
    "lstsq": (FACTOR, lambda x, i: np.linalg.lstsq(x[:, ::2], x[0])[0]),
    "expm": (FACTOR, lambda x, i: scipy.linalg.expm(x / len(x))),
}


def ratios(shapes, function):
    for shape in shapes:
        x, index = rng.uniform(0.5, 1.5, shape), rng.permutation(shape[0])
        x += len(x) * np.eye(len(x)) if shapes is FACTOR else 0
        weights = rng.normal(size=np.shape(function(x, index)))
        eager = la.grad(lambda x, index, weights: np.sum(function(x, index) * weights))
        forward = microseconds(lambda: function(x, index), 0.01)  # noqa: B023
        for step in eager, la.jit(eager):
            yield microseconds(lambda: step(x, index, weights), 0.01) / forward  # noqa: B023


if __name__ == "__main__":
    print(
        "| Family | Small, eager | Small, jit | Large, eager | Large, jit |\n|---|--:|--:|--:|--:|"
    )
    for name, family in FAMILIES.items():
        if name in sys.argv[1:] or len(sys.argv) == 1:
            print(
                f"| {name} | " + " | ".join(f"{r:.1f}" for r in ratios(*family)) + " |", flush=True
            )
