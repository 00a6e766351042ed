"""Find the ground states of Ising chains in several transverse fields, as matrix product states."""

import numpy as np
from descent import chosen_device, minimise

from lazyad import batched

IDENTITY, X, Z = np.eye(2), np.array([[0.0, 1.0], [1.0, 0.0]]), np.diag([1.0, -1.0])


def extended(left, site, operator):
    """Contract a site, (chains, spin, bond, bond), into an environment, (chains, bond, bond)."""
    acted = np.einsum("st,ctab->csab", operator, site)
    return np.sum(batched.Transpose(site) @ (left[:, None] @ acted), axis=1)


def energy(params, fields):
    """Return the mean over the chains of <H> per site, for H = -sum Z Z - field * sum X."""
    (sites,) = params
    norm = np.eye(sites.shape[-1]) * np.ones((len(fields), 1, 1))
    open_bond, total = 0 * norm, 0 * norm
    for site in sites:
        total = (
            extended(total, site, IDENTITY)
            - extended(open_bond, site, Z)
            - fields[:, None, None] * extended(norm, site, X)
        )
        open_bond, norm = extended(norm, site, Z), extended(norm, site, IDENTITY)
    return np.mean(batched.trace(total) / batched.trace(norm)) / len(sites)


def exact_energy(length, field):
    """The chain is one of free fermions, whose energies are these singular values."""
    return -np.linalg.svdvals(field * np.eye(length) + np.eye(length, k=1)).sum() / length


def main(device, length=16, chains=8, bond=4, steps=1500):
    fields = np.linspace(0.5, 1.5, chains)
    noise = np.random.default_rng(0).normal(size=(length, chains, 2, bond, bond))
    value, _ = minimise(energy, [0.7 * np.eye(bond) + 0.1 * noise], [fields], device, steps, 0.03)
    exact = np.mean([exact_energy(length, field) for field in fields])
    print(f"{chains} chains: energy per site {value:.5f}, exact {exact:.5f}")
    return value - exact


if __name__ == "__main__":
    main(chosen_device(__doc__))
