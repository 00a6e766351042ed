"""Small programs with Python loops, each of a vector of three numbers and a number of steps."""

import numpy as np

DATA = np.cos(np.arange(81.0)).reshape(9, 9)


def pendulum(x, steps):
    angle, speed, path = x[0], x[1], []
    for i in range(steps):
        speed = speed - 0.01 * x[2] * np.sin(angle) + 1e-3 * np.cos(0.1 * i)
        angle = angle + 0.01 * speed
        path.append(angle)
    return np.sum(np.array(path) ** 2)


def recurrence(x, steps):
    y = np.zeros(steps + 2)
    y[:2] = x[:2]
    for i in range(2, len(y)):
        y[i] = x[2] * np.tanh(y[i - 1]) - 0.5 * y[i - 2] + 1 / i
    return y @ y


def leapfrog(x, steps):
    old = new = x[0] * np.sin(np.linspace(0, 3, 50))
    for _ in range(steps):
        old, new = new, 2 * new - old + 0.1 * x[1] * (np.roll(new, 1) - 2 * new + np.roll(new, -1))
    return np.sum(new**2)


def implicit(x, steps):
    matrix, u = np.eye(9) + 0.01 * x[0] * DATA**2, np.full(9, x[1])
    for _ in range(steps):
        u = np.linalg.solve(matrix, u + 0.01 * np.sin(u))
    return np.sum(u)
