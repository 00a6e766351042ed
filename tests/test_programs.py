"""Programs as a scientist writes them, with no thought of differentiation."""

import math

import numpy as np
from helpers import assert_differentiates

rng = np.random.default_rng(0)


def test_gauss_seidel():
    def potential(charge):
        n = charge.shape[0]
        u = np.zeros((n + 2, n + 2))
        u[0, :] = 1.0
        for _ in range(200):
            old = u.copy()
            for i in range(1, n + 1):
                for j in range(1, n + 1):
                    neighbours = u[i - 1][j] + u[i + 1][j] + u[i][j - 1] + u[i][j + 1]
                    u[i][j] = 0.25 * (neighbours + charge[i - 1, j - 1])
            if np.abs(u - old).max() < 1e-3:
                break
        return (u**2).sum()

    assert_differentiates(potential, *rng.normal(size=(2, 3, 3)))


def test_tridiagonal_solve():
    def thomas(a, b, c, d):
        n = len(d)
        b, d = map(np.array, (b, d))
        for i in range(1, n):
            w = a[i - 1] / b[i - 1]
            b[i] -= w * c[i - 1]
            d[i] -= w * d[i - 1]
        x = np.empty(n)
        x[-1] = d[-1] / b[-1]
        for i in reversed(range(n - 1)):
            x[i] = (d[i] - c[i] * x[i + 1]) / b[i]
        return x

    def misfit(k):
        temperature = thomas(-k[1:-1], k[:-1] + k[1:], -k[1:-1], np.ones(len(k) - 1))
        return np.linalg.norm(temperature - 1)

    assert_differentiates(misfit, *rng.uniform(1, 2, (2, 9)))


def test_n_body_leapfrog():
    masses = [1.0, 0.5, 2.0, 0.7]

    def accelerations(pos):
        acc = np.zeros_like(pos)
        for i, mass in enumerate(masses):
            for j in range(i):
                d = pos[j] - pos[i]
                f = d / math.sqrt(d.dot(d) + 0.01) ** 3
                acc[i] += masses[j] * f
                acc[j] -= mass * f
        return acc

    def spread(state):
        pos, vel = state
        for _ in range(8):
            vel += 0.01 * accelerations(pos)
            pos += 0.02 * vel
            vel += 0.01 * accelerations(pos)
        return np.std(pos, axis=0).sum()

    assert_differentiates(spread, *rng.normal(size=(2, 2, 4, 3)))


def test_adaptive_ode_steps():
    def final_angle(p):
        def slope(y):
            return np.array([y[1], -p[0] * math.sin(y[0]) - p[1] * y[1]])

        t, h, y = 0.0, 0.4, np.array([p[2], 0.0])
        while t < 1:
            h = min(h, 1 - t)
            k1 = slope(y)
            k2 = slope(y + h * k1)
            error = h / 2 * np.max(abs(k2 - k1))
            if error < 0.02:
                t, y = t + h, y + h / 2 * (k1 + k2)
            h *= min(2, max(0.3, 0.9 * (0.02 / error) ** 0.5))
        return y[0]

    assert_differentiates(final_angle, [4.0, 0.3, 1.0], [9.0, 0.1, 0.4], rtol=1e-5)


def test_cholesky_by_hand():
    def log_determinant(root):
        a = root @ root.T + np.eye(len(root))
        lower = np.zeros(a.shape)
        for j in range(len(a)):
            pivot = a[j, j] - np.dot(lower[j, :j], lower[j, :j])
            if pivot <= 0:
                raise ValueError("not positive definite")
            lower[j, j] = math.sqrt(pivot)
            lower[j + 1 :, j] = (a[j + 1 :, j] - lower[j + 1 :, :j] @ lower[j, :j]) / lower[j, j]
        return 2 * sum(np.log(lower.diagonal()))

    assert_differentiates(log_determinant, *rng.normal(size=(2, 7, 7)))
