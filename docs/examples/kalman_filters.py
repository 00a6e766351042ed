"""Fit many Kalman filters at once: each track has its own process noise and sensor noise."""

import numpy as np
from descent import chosen_device, minimise

from lazyad import batched

MOVE = np.array([[1.0, 1.0], [0.0, 0.9]])  # a position, and a velocity that decays
PUSH = np.diag([0.0, 1.0])


def surprise(params, readings):
    """Return the negative log-likelihood per reading. `readings` has a row for each time."""
    push, blur = (np.exp(2 * log_scale)[:, None, None] for log_scale in params)
    mean, cov, total = np.zeros((len(push), 2)), push * PUSH, 0.0
    for reading in readings:
        error, spread = reading - mean[:, 0], cov[:, :1, :1] + blur
        total = total + np.sum(error**2 / spread[:, 0, 0] + batched.slogdet(spread)[1])
        gain = batched.transpose(batched.solve(spread, cov[:, :1]))
        mean = batched.matvec(MOVE, mean + gain[..., 0] * error[:, None])
        cov = batched.matmul(MOVE @ (cov - gain @ cov[:, :1]), MOVE, transpose_b=True) + push * PUSH
    return 0.5 * total / readings.size


def main(device, tracks=500, times=200, steps=150):
    rng = np.random.default_rng(0)
    true = rng.uniform(-2, 1, (2, tracks))
    state, readings = np.zeros((tracks, 2)), []
    for _ in range(times):
        state = state @ MOVE.T + np.exp(true[0])[:, None] * rng.normal(size=(tracks, 1)) * [0, 1]
        readings.append(state[:, 0] + np.exp(true[1]) * rng.normal(size=tracks))
    start = list(np.zeros((2, tracks)))
    value, found = minimise(surprise, start, [np.array(readings)], device, steps, 0.2)
    error = np.median(np.abs(found - true))
    print(f"{tracks} filters: loss {value:.3f}, median error of the log noise levels {error:.3f}")
    return error


if __name__ == "__main__":
    main(chosen_device(__doc__))
