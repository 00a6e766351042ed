"""Recover a map of wave speeds from recordings made around its edge."""

import matplotlib.pyplot as plt
import numpy as np

import lazyad as la


def recordings(speed, source, receivers, pulse, damping):
    before, now = np.zeros(speed.shape), np.zeros(speed.shape)
    weight, traces = 0.3 * speed[1:-1, 1:-1] ** 2, []
    for push in pulse:
        centre = now[1:-1, 1:-1]
        curvature = now[2:, 1:-1] + now[:-2, 1:-1] + now[1:-1, 2:] + now[1:-1, :-2] - 4 * centre
        before[1:-1, 1:-1] = centre + damping * (centre - before[1:-1, 1:-1] + weight * curvature)
        before[source[0], source[1]] += push
        before, now = now, before
        traces.append(now[receivers[:, 0], receivers[:, 1]])
    return np.array(traces)


def misfit(speed, sources, observed, *survey):
    roughness = np.sum(np.diff(speed, axis=0) ** 2) + np.sum(np.diff(speed, axis=1) ** 2)
    total = roughness
    for source, traces in zip(sources, observed):
        total += np.sum((recordings(speed, source, *survey) - traces) ** 2)
    return total


def ring(count, size):
    angles = 2 * np.pi * (np.arange(count) + 0.5) / count
    return (size * (0.5 + 0.38 * np.stack([np.sin(angles), np.cos(angles)], 1))).astype(int)


def main(size=160, shots=12, iterations=40):
    y, x = np.mgrid[:size, :size] / size - 0.5
    bodies = [(-0.1, -0.12, 0.1, 0.08), (0.13, 0.1, 0.08, -0.08), (-0.12, 0.15, 0.04, 0.08)]
    true = 1 + sum(c * np.exp(-((np.hypot(y - a, x - b) / r) ** 4)) for a, b, r, c in bodies)
    edge = np.maximum(np.maximum(abs(x), abs(y)) - 0.4, 0)[1:-1, 1:-1]
    phase = np.arange(2.4 * size) / 9 - 3
    survey = ring(64, size), (1 - 2 * phase**2) * np.exp(-(phase**2)), 1 - 3000 / size * edge**2
    sources, rng = ring(shots, size), np.random.default_rng(0)
    observed = np.array([recordings(true, source, *survey) for source in sources])
    observed += rng.normal(0, 0.01, observed.shape)

    data, options = (sources, observed, *survey), {"maxiter": iterations}
    found = la.optimize.minimize(
        misfit, np.ones_like(true), data, bounds=(0.8, 1.2), options=options, progress=True
    ).x
    error = np.linalg.norm(found - true) / np.linalg.norm(true - 1)
    print(f"{true.size} unknowns, {observed[..., 0].size} time steps, relative error {error:.2f}")

    figure, row = plt.subplots(1, 3, figsize=(7.5, 2.4), layout="constrained")
    row[0].imshow(observed[0], aspect="auto", cmap="gray", vmin=-0.3, vmax=0.3)
    row[0].set(title="one shot", xlabel="receiver", ylabel="time step")
    for axes, (title, speed) in zip(row[1:], {"true": true, "found": found}.items()):
        image = axes.imshow(speed, vmin=0.9, vmax=1.1, cmap="RdBu")
        axes.plot(*sources.T[::-1], "k*", markersize=4)
        axes.set(title=title, xticks=[], yticks=[])
    figure.colorbar(image, ax=row[1:], label="speed")
    return error


if __name__ == "__main__":
    main()
    plt.savefig("wave_tomography.png")
