"""Find the stiffest cantilever that a given amount of material can make."""

import matplotlib.pyplot as plt
import numpy as np
from scipy import ndimage, sparse
from scipy.sparse.linalg import spsolve

import lazyad as la


def element_stiffness(poisson=0.3):
    """Integrate a square element's 8 by 8 stiffness in plane stress, at its four Gauss points."""
    corners = np.array([[-1, -1], [1, -1], [1, 1], [-1, 1]])
    law = np.array([[1, poisson, 0], [poisson, 1, 0], [0, 0, (1 - poisson) / 2]]) / (1 - poisson**2)
    stiffness = np.zeros((8, 8))
    for point in corners / np.sqrt(3):
        dx, dy = (corners * (1 + corners * point)[:, ::-1] / 4).T
        strain = np.zeros((3, 8))
        strain[0, ::2], strain[1, 1::2], strain[2, ::2], strain[2, 1::2] = dx, dy, dy, dx
        stiffness += strain.T @ law @ strain
    return stiffness


class Cantilever:
    """A grid of elements, clamped on its left and pulled down in the middle of its right side."""

    def __init__(self, height, length):
        nodes = np.arange((height + 1) * (length + 1)).reshape(length + 1, height + 1).T
        corners = np.stack([nodes[:-1, :-1], nodes[:-1, 1:], nodes[1:, 1:], nodes[1:, :-1]], -1)
        unknowns = (2 * corners[..., None] + [0, 1]).reshape(-1, 8)
        self.rows, self.columns = np.repeat(unknowns, 8), np.tile(unknowns, 8).ravel()
        self.free = np.arange(2 * (height + 1), 2 * nodes.size)
        self.load = np.zeros(2 * nodes.size)
        self.load[2 * nodes[height // 2, -1] + 1] = -1
        self.element = element_stiffness().ravel()

    def compliance(self, density):
        """Return the work that the load does. The cube makes half-filled elements a poor buy."""
        entries = np.outer(1e-9 + density**3, self.element).ravel()
        stiffness = sparse.coo_array((entries, (self.rows, self.columns))).tocsc()
        load = self.load[self.free]
        return load @ spsolve(stiffness[self.free][:, self.free], load)


def smoothed(design):
    return ndimage.gaussian_filter(design, 1.0)  # rules out checkerboards


def improved(design, slope, volume):
    """Move material to where it helps most, and bisect on its price to keep the volume."""
    low, high = 1e-9, 1e9
    while high > 1.0001 * low:
        price = np.sqrt(low * high)
        wanted = design * np.sqrt(np.maximum(-slope, 0) / price)
        trial = np.clip(wanted, np.maximum(design - 0.2, 1e-3), np.minimum(design + 0.2, 1))
        low, high = (price, high) if trial.mean() > volume else (low, price)
    return trial


def main(height=40, length=100, volume=0.4, steps=80):
    beam = Cantilever(height, length)
    step = la.value_and_grad(lambda design: beam.compliance(smoothed(design)))
    design, history = np.full((height, length), volume), []
    for _ in range(steps):
        compliance, slope = step(design)
        design = improved(design, slope, volume)
        history.append(compliance)
    print(f"the compliance fell from {history[0]:.0f} to {history[-1]:.0f}")

    _, (left, right) = plt.subplots(
        1, 2, figsize=(7, 2.2), width_ratios=(2, 1), layout="constrained"
    )
    left.imshow(smoothed(design), vmin=0, vmax=1, cmap="gray_r")
    left.set(title="material", xticks=[], yticks=[])
    right.plot(history)
    right.set(title="compliance", xlabel="step", ylim=0)
    return history[-1] / history[0]


if __name__ == "__main__":
    main()
    plt.savefig("topology_optimisation.png")
