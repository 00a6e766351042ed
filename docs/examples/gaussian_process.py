"""Choose a Gaussian process's scales by its marginal likelihood."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.linalg import cho_factor, cho_solve

import lazyad as la


def kernel(logs, a, b):
    distance = np.subtract.outer(a, b) / np.exp(logs["length"])
    return np.exp(2 * logs["height"] - 0.5 * distance**2)


def factorised(logs, x):
    return cho_factor(kernel(logs, x, x) + np.exp(2 * logs["noise"]) * np.eye(len(x)))


def surprise(logs, x, y):
    """Return the negative log marginal likelihood, but for a constant."""
    factor = factorised(logs, x)
    return 0.5 * y @ cho_solve(factor, y) + np.sum(np.log(np.diag(factor[0])))


def main():
    rng = np.random.default_rng(0)
    x = np.concatenate([rng.uniform(0, 4, 40), rng.uniform(6.5, 10, 40)])
    y = np.sin(x) + 0.5 * np.sin(2.3 * x) + rng.normal(0, 0.2, len(x))
    logs = la.optimize.minimize(surprise, {"length": 0.0, "height": 0.0, "noise": 0.0}, (x, y)).x
    print(", ".join(f"{name} {np.exp(log):.3f}" for name, log in logs.items()))

    grid = np.linspace(0, 10, 200)
    cross = kernel(logs, x, grid)
    weights = cho_solve(factorised(logs, x), cross)
    mean, spread = y @ weights, np.sqrt(np.exp(2 * logs["height"]) - np.sum(cross * weights, 0))
    _, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.fill_between(grid, mean - 2 * spread, mean + 2 * spread, alpha=0.2, label="±2 deviations")
    axes.plot(grid, mean, label="mean")
    axes.plot(x, y, "k.", label="observed")
    axes.set(xlabel="x", ylabel="y")
    axes.legend(loc="lower left")
    return abs(np.exp(logs["noise"]) / 0.2 - 1)


if __name__ == "__main__":
    main()
    plt.savefig("gaussian_process.png")
