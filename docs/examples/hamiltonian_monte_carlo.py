"""Sample a curved density. A whole trajectory, gradients included, is one compiled call."""

import matplotlib.pyplot as plt
import numpy as np

import lazyad as la


def energy(q):
    return 0.5 * q[0] ** 2 + 2 * (q[1] - 0.5 * q[0] ** 2) ** 2


@la.jit
def trajectory(q, p, step):
    """Return where leapfrog steps end, and how much the total energy has risen."""
    before, slope = energy(q) + 0.5 * p @ p, la.grad(energy)
    for _ in range(25):
        q = q + step / 2 * p
        p = p - step * slope(q)
        q = q + step / 2 * p
    return q, energy(q) + 0.5 * p @ p - before


def main():
    rng, q, samples = np.random.default_rng(0), np.zeros(2), np.empty((20_000, 2))
    for k in range(len(samples)):
        # Drawing and accepting stay outside, so the compiled function has no branch to guard.
        proposal, rise = trajectory(q, rng.normal(size=2), rng.uniform(0.05, 0.15))
        if rise < rng.exponential():
            q = proposal
        samples[k] = q
    print(f"mean {samples.mean(0).round(2)}, truly [0 0.5]")
    print(f"variance {samples.var(0).round(2)}, truly [1 0.75]")

    _, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    grid = np.mgrid[-3.5:3.5:100j, -2:6:100j]
    axes.plot(*samples[::10].T, ".", markersize=2, label="every tenth sample")
    axes.contour(*grid, energy(grid), [0.5, 2, 4.5], colors="black", linewidths=0.7)
    axes.set(xlabel="q[0]", ylabel="q[1]")
    axes.legend(loc="upper center")
    return np.max(np.abs([samples.mean(0) - [0, 0.5], samples.var(0) - [1, 0.75]]))


if __name__ == "__main__":
    main()
    plt.savefig("hamiltonian_monte_carlo.png")
