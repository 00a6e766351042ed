"""Fit an epidemic's rates to noisy counts, through a hand-written Runge-Kutta loop."""

import matplotlib.pyplot as plt
import numpy as np

import lazyad as la

TRUE = {"contact": 0.45, "recovery": 0.15, "first": 0.002}


def slope(state, rates):
    susceptible, ill = state
    caught = rates["contact"] * susceptible * ill
    return np.array([-caught, caught - rates["recovery"] * ill])


def simulate(rates, days):
    """Return the share of people who are ill on each day."""
    states = np.zeros((days, 2))
    states[0] = 1 - rates["first"], rates["first"]
    for day in range(days - 1):
        u = states[day]
        k1 = slope(u, rates)
        k2 = slope(u + k1 / 2, rates)
        k3 = slope(u + k2 / 2, rates)
        k4 = slope(u + k3, rates)
        states[day + 1] = u + (k1 + 2 * k2 + 2 * k3 + k4) / 6
    return states[:, 1]


def residuals(rates, observed):
    return simulate(rates, len(observed)) - observed


def main():
    observed = simulate(TRUE, 70) + np.random.default_rng(0).normal(0, 0.01, 70)
    guess = {"contact": 0.3, "recovery": 0.1, "first": 0.01}
    fit = la.optimize.least_squares(residuals, guess, (observed,), bounds=(0, 1))
    print(fit)

    _, axes = plt.subplots(figsize=(6, 3), layout="constrained")
    axes.plot(observed, ".", label="observed")
    axes.plot(simulate(guess, 70), ":", label="first guess")
    axes.plot(simulate(fit.x, 70), label="fit")
    axes.set(xlabel="day", ylabel="share who are ill")
    axes.legend()
    return max(abs(fit.x[name] - TRUE[name]) / fit.stderr[name] for name in TRUE)


if __name__ == "__main__":
    main()
    plt.savefig("fit_ode.png")
