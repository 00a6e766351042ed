"""Recover a plate's first temperature from a later, noisy picture of it."""

import matplotlib.pyplot as plt
import numpy as np

import lazyad as la


def diffuse(first, steps=60):
    u = first.copy()
    for _ in range(steps):
        neighbours = u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2]
        u[1:-1, 1:-1] += 0.2 * (neighbours - 4 * u[1:-1, 1:-1])
    return u


def misfit(first, observed):
    roughness = np.sum(np.diff(first, axis=0) ** 2) + np.sum(np.diff(first, axis=1) ** 2)
    return np.sum((diffuse(first) - observed) ** 2) + 1e-3 * roughness


def main():
    y, x = np.mgrid[:64, :64]
    spots = [(22, 24), (24, 38), (42, 32)]
    true = sum(np.exp(-((y - row) ** 2 + (x - column) ** 2) / 25) for row, column in spots)
    observed = diffuse(true) + np.random.default_rng(0).normal(0, 0.005, true.shape)
    found = la.optimize.minimize(misfit, np.zeros_like(true), (observed,), bounds=(0, None)).x
    error = np.linalg.norm(found - true) / np.linalg.norm(true)
    print(f"{true.size} unknowns, relative error {error:.2f}")

    figure, row = plt.subplots(1, 3, figsize=(7, 2.4), layout="constrained")
    for axes, (title, plate) in zip(
        row, {"true": true, "observed": observed, "found": found}.items()
    ):
        image = axes.imshow(plate, vmin=0, vmax=1, cmap="inferno")
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=row, label="temperature")
    return error


if __name__ == "__main__":
    main()
    plt.savefig("inverse_heat.png")
