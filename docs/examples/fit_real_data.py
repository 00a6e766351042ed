"""Fit two models, written in plain NumPy, to real data with SciPy's L-BFGS.

The data sets ship with scikit-learn: Breast Cancer Wisconsin (Wolberg, Street and Mangasarian) and
Fisher's irises.
"""

import timeit

import numpy as np
from scipy.optimize import minimize
from sklearn import datasets, metrics, model_selection

import lazyad as la

CLUSTERS = 3


def logistic_loss(params, x, y):
    weights, bias = params[:-1], params[-1]
    z = x @ weights + bias
    return np.mean(np.logaddexp(0, z) - y * z) + 0.5 * np.sum(weights**2) / len(y)


def log_sum_exp(a):
    top = a.max(axis=0)
    return top + np.log(np.exp(a - top).sum(axis=0))


def log_joint(params, x):
    """Return log p(cluster, point). Each precision matrix is given by a triangular factor."""
    d = x.shape[1]
    logits, means, log_scales, shears = np.split(params, CLUSTERS * np.array([1, 1 + d, 1 + 2 * d]))
    log_scales = log_scales.reshape(CLUSTERS, d)
    factors = np.zeros((CLUSTERS, d, d))
    factors[:, *np.diag_indices(d)] = np.exp(log_scales)
    factors[:, *np.tril_indices(d, -1)] = shears.reshape(CLUSTERS, -1)
    whitened = (x - means.reshape(CLUSTERS, 1, d)) @ factors
    log_weights = logits - log_sum_exp(logits) + log_scales.sum(axis=1) - d / 2 * np.log(2 * np.pi)
    return log_weights[:, None] - 0.5 * np.sum(whitened**2, axis=2)


def mixture_loss(params, x):
    return -np.mean(log_sum_exp(log_joint(params, x)))


def fit(loss, start, *data):
    """Minimise the loss, and print how accurate and how fast its gradient is."""
    eager = la.value_and_grad(loss)
    compiled = la.jit(eager)
    result = minimize(compiled, start, data, method="L-BFGS-B", jac=True, tol=1e-12)
    if not result.success:
        raise SystemExit(f"the fit failed: {result.message}")
    print(f"  loss {loss(start, *data):.4f} -> {result.fun:.4f} in {result.nit} iterations")

    point = (start + result.x) / 2  # at the minimum the gradient would be all rounding error
    steps = 1e-6 * np.eye(len(point))
    numerical = np.array([loss(point + h, *data) - loss(point - h, *data) for h in steps]) / 2e-6
    for name, step in ("eager", eager), ("compiled", compiled):
        error = np.linalg.norm(step(point, *data)[1] - numerical) / np.linalg.norm(numerical)
        seconds = min(timeit.repeat(lambda step=step: step(point, *data), number=100)) / 100
        print(
            f"  {name + ':':10}{seconds * 1e6:6.1f} microseconds per gradient, "
            f"relative error {error:.0e} against finite differences"
        )
    return result.x


def main():
    x, y = datasets.load_breast_cancer(return_X_y=True)
    print(f"Logistic regression on {len(x)} breast tumours, {x.shape[1]} features")
    x, held_x, y, held_y = model_selection.train_test_split(x, y, random_state=0, stratify=y)
    x, held_x = (x - x.mean(0)) / x.std(0), (held_x - x.mean(0)) / x.std(0)
    params = fit(logistic_loss, np.zeros(x.shape[1] + 1), x, y)
    accuracy = np.mean((held_x @ params[:-1] + params[-1] > 0) == held_y)
    print(f"  accuracy on {len(held_y)} held-out tumours: {accuracy:.1%}")

    x, species = datasets.load_iris(return_X_y=True)
    d = x.shape[1]
    print(f"Gaussian mixture of {CLUSTERS} full covariances on {len(x)} irises, without labels")
    thirds = np.array_split(x[np.argsort(x.sum(axis=1))], CLUSTERS)
    means = np.ravel([part.mean(axis=0) for part in thirds])
    start = np.r_[
        np.zeros(CLUSTERS), means, np.ones(CLUSTERS * d), np.zeros(CLUSTERS * d * (d - 1) // 2)
    ]
    clusters = log_joint(fit(mixture_loss, start, x), x).argmax(axis=0)
    agreement = metrics.adjusted_rand_score(species, clusters)
    print(f"  adjusted Rand index against the species: {agreement:.3f}")


if __name__ == "__main__":
    main()
