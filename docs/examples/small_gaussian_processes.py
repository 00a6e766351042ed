"""Fit many small Gaussian processes at once: each has its own length scale."""

import numpy as np
from descent import chosen_device, minimise

from lazyad import batched

NOISE = 0.05


def covariance(log_length, x):
    distance = (x[:, :, None] - x[:, None, :]) * np.exp(-log_length)[:, None, None]
    return np.exp(-0.5 * distance**2) + NOISE**2 * np.eye(x.shape[1])


def surprise(params, x, y):
    """Return the negative log marginal likelihood per point, but for a constant."""
    factor = batched.cholesky(covariance(*params, x))
    whitened = batched.triangular_solve(factor, y[..., None])[..., 0]
    return np.mean(0.5 * whitened**2 + np.log(np.linalg.diagonal(factor)))


def main(device, count=2000, points=16, steps=100):
    rng = np.random.default_rng(0)
    true, x = rng.uniform(-1, 0.5, count), rng.uniform(0, 5, (count, points))
    y = batched.matvec(batched.cholesky(covariance(true, x)), rng.normal(size=x.shape))
    value, (found,) = minimise(surprise, [np.full(count, -0.5)], [x, y], device, steps, 0.1)
    error = np.median(np.abs(found - true))
    print(f"{count} processes: loss {value:.3f}, median error of the log length scale {error:.3f}")
    return error


if __name__ == "__main__":
    main(chosen_device(__doc__))
