"""Fit the three rates of Robertson's stiff reactions through solve_ivp, with error bands."""

import matplotlib.pyplot as plt
import numpy as np
from scipy.integrate import solve_ivp

import lazyad as la

TRUE = {"slow": np.log(0.04), "fast": np.log(3e7), "back": np.log(1e4)}
UNITS = np.array([[1], [1e4], [1]])  # there is very little of B
NOISE = 0.05


def slope(t, y, rates):
    a, b, c = y
    slow, fast, back = rates["slow"] * a, rates["fast"] * b**2, rates["back"] * b * c
    return [back - slow, slow - fast - back, fast]


def simulate(log_rates, times):
    rates = {name: np.exp(value) for name, value in log_rates.items()}
    options = {"t_eval": times, "args": (rates,), "rtol": 1e-7, "atol": 1e-11}
    return UNITS * solve_ivp(slope, (0, times[-1]), [1, 0, 0], "Radau", **options).y


def residuals(log_rates, times, observed):
    return (simulate(log_rates, times) - observed) / NOISE


def main():
    times, fine = np.geomspace(1e-4, 1e5, 14), np.geomspace(1e-5, 1e6, 200)
    observed = simulate(TRUE, times) + np.random.default_rng(0).normal(0, NOISE, (3, 14))
    guess = {"slow": np.log(0.1), "fast": np.log(1e7), "back": np.log(1e3)}
    fit = la.optimize.least_squares(residuals, guess, (times, observed), absolute_sigma=True)
    print(fit)

    # The variance of a curve is J C J^T, for its Jacobian J and the parameters' covariance C.
    slopes = np.stack(list(la.jacobian(simulate)(fit.x, fine).values()), -1)
    curves, errors = simulate(fit.x, fine), np.sqrt(np.sum(slopes @ fit.cov * slopes, -1))

    _, axes = plt.subplots(figsize=(6, 3.2), layout="constrained")
    for name, points, curve, error in zip(["A", "10,000 B", "C"], observed, curves, errors):
        (line,) = axes.semilogx(fine, curve, label=name)
        axes.fill_between(fine, curve - 2 * error, curve + 2 * error, alpha=0.3)
        axes.plot(times, points, ".", color=line.get_color())
    axes.set(xlabel="time", ylabel="concentration")
    axes.legend()
    return max(abs(fit.x[name] - TRUE[name]) / fit.stderr[name] for name in TRUE)


if __name__ == "__main__":
    main()
    plt.savefig("stiff_kinetics.png")
