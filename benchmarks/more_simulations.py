"""Fourteen loop programs from other fields, at one size each.

python loops.py --table more_simulations.py --with numpy,lazyad-eager,lazyad
"""

import math

import numpy as np
from scipy import linalg
from simulations import Program


def garch(p, r):
    v, ll = 1.0, 0.0
    for t in range(1, len(r)):
        v = p[0] + p[1] * r[t - 1] ** 2 + p[2] * v
        ll += math.log(v) + r[t] ** 2 / v
    return ll


def hidden_markov(A, e):
    a = e[0].copy()
    for t in range(1, len(e)):
        m = a[:, None] + A
        top = m.max(0)
        a = top + np.log(np.exp(m - top).sum(0)) + e[t]
    return a.sum()


def thomas(k, u0):
    u, n = u0.copy(), len(u0)
    c, d = np.zeros(n), np.zeros(n)
    for _ in range(500):
        c[0], d[0] = -k[0] / (1 + 2 * k[0]), u[0] / (1 + 2 * k[0])
        for i in range(1, n):
            den = 1 + 2 * k[i] + k[i] * c[i - 1]
            c[i] = -k[i] / den
            d[i] = (u[i] + k[i] * d[i - 1]) / den
        u[-1] = d[-1]
        for i in range(n - 2, -1, -1):
            u[i] = d[i] - c[i] * u[i + 1]
    return np.sum(u**2)


def molecules(x0):
    x, v, n = x0.copy(), np.zeros_like(x0), len(x0)
    for _ in range(100):
        f = np.zeros((n, 3))
        for i in range(n):
            for j in range(i):
                d = x[i] - x[j]
                r2 = np.dot(d, d) + 0.1
                g = d / r2**2
                f[i] += g
                f[j] -= g
        v += 1e-3 * f
        x += 1e-3 * v
    return np.sum(x**2)


def lookback_option(p, z):
    total = 0.0
    for path in z:
        s, low = p[0], p[0]
        for w in path:
            s *= math.exp(p[1] * 0.01 + p[2] * 0.1 * w)
            low = min(low, s)
        total += max(s - low, 0.0)
    return total / len(z)


def autoregression(a, x):
    y = np.zeros(len(x))
    for t in range(20, len(x)):
        y[t] = x[t] + np.dot(a, y[t - 20 : t])
    return np.mean(y**2)


def lattice_gas(f0):
    f = f0.copy()
    c = [(0, 0), (1, 0), (0, 1), (-1, 0), (0, -1)]
    for _ in range(300):
        rho = f.sum(0)
        f += 0.5 * (rho / 5 - f) * (1 + 0.1 * rho)
        for k, (a, b) in enumerate(c):
            f[k] = np.roll(f[k], (a, b), (0, 1))
    return np.sum(f**2)


def neurons(w, drive):
    v, total = np.zeros(len(w)), 0.0
    for t in range(len(drive)):
        fired = v > 1
        v = np.where(fired, 0.0, v + 0.1 * (drive[t] - v) + w @ np.tanh(v))
        total += np.mean(v**2)
    return total


def elo(k, a, b, won):
    r, loss = np.zeros(500), 0.0
    for i, j, y in zip(a, b, won):
        e = 1 / (1 + np.exp(r[j] - r[i]))
        loss -= y * np.log(e) + (1 - y) * np.log(1 - e)
        r[i] += k[0] * (y - e)
        r[j] -= k[0] * (y - e)
    return loss


def triple_loop(a, b):
    n = len(a)
    c = np.zeros((n, n))
    for i in range(n):
        for j in range(n):
            for k in range(n):
                c[i, j] += a[i, k] * b[k, j]
    return np.sum(c**2)


def schrodinger(V, psi0):
    psi, kin = psi0 + 0j, np.exp(-0.01j * np.fft.fftfreq(len(V)) ** 2)
    for _ in range(2000):
        psi = np.fft.ifft(kin * np.fft.fft(np.exp(-0.01j * V) * psi))
    return np.sum(np.abs(psi) ** 4)


def reaction_diffusion(k, u):
    ab = np.array([-k, 1 + 2 * k, -k])
    for _ in range(2000):
        u = linalg.solve_banded((1, 1), ab, u + 0.01 * u * (1 - u))
    return np.sum(u**2)


def blur(w, img):
    out = np.zeros((198, 198))
    for i in range(198):
        for j in range(198):
            out[i, j] = np.sum(img[i : i + 3, j : j + 3] * w)
    return np.sum(out**2)


def sites(p, t, obs):
    total = 0.0
    for i in range(len(obs)):
        total += np.sum((p[0] * np.exp(-p[1] * t * obs[i, 0]) - obs[i]) ** 2)
    return total


INPUTS = {
    garch: lambda r: (np.array([0.1, 0.1, 0.8]), r.normal(size=200_000)),
    hidden_markov: lambda r: (r.normal(size=(12, 12)), r.normal(size=(10_000, 12))),
    thomas: lambda r: (r.random(500), r.normal(size=500)),
    molecules: lambda r: (3 * r.normal(size=(100, 3)),),
    lookback_option: lambda r: (np.array([1, 0.1, 0.2]), r.normal(size=(4000, 250))),
    autoregression: lambda r: (r.normal(size=20) / 30, r.normal(size=100_000)),
    lattice_gas: lambda r: (r.random((5, 100, 100)),),
    neurons: lambda r: (r.normal(size=(100, 100)) / 100, 2 * r.random((5000, 100))),
    elo: lambda r: (
        np.array([0.1]),
        *r.integers(0, 500, (2, 200_000)),
        r.integers(0, 2, 200_000) * 1.0,
    ),
    triple_loop: lambda r: tuple(r.normal(size=(2, 120, 120))),
    schrodinger: lambda r: tuple(r.normal(size=(2, 256))),
    reaction_diffusion: lambda r: tuple(r.random((2, 200))),
    blur: lambda r: (r.normal(size=(3, 3)), r.normal(size=(200, 200))),
    sites: lambda r: (r.random(2), r.random(60), r.random((20_000, 60))),
}
PROGRAMS = {
    loss.__name__: Program(loss, lambda r, _, inputs=inputs: inputs(r), None)
    for loss, inputs in INPUTS.items()
}
