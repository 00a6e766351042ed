"""Eight workloads from other fields, which show whether the speed is general.

Run them with `python benchmarks/race.py --table benchmarks/more_workloads.py`.
"""

import numpy
from workloads import Workload


def springs(np, positions, first, second, rest):
    """The energy of a mesh: fancy indexing."""
    length = np.sqrt(np.sum((positions[first] - positions[second]) ** 2, axis=1))
    return 0.5 * np.sum((length - rest) ** 2) + 0.1 * np.sum(positions[:, 2])


def springs_inputs(rng, n):
    first = numpy.repeat(numpy.arange(n), 4)
    second = (first + rng.integers(1, min(n, 300), size=4 * n)) % n
    return rng.normal(size=(n, 3)), first, second, 1 + rng.random(4 * n)


def survival(np, weights, x, events):
    """Cox's partial likelihood, with subjects in order of falling time: cumulative sums."""
    risk = x @ weights
    return -np.mean(events * (risk - np.log(np.cumsum(np.exp(risk), axis=0))))


def phase_retrieval(np, phase, pupil, observed):
    """The misfit of a diffraction pattern: FFTs."""
    field = np.fft.fft2(pupil * np.exp(1j * phase), norm="ortho")
    return np.mean((field.real**2 + field.imag**2 - observed) ** 2)


def lattice_field(np, field):
    """The action of a scalar field on a periodic lattice: rolls."""
    hopping = sum(field * np.roll(field, 1, axis) for axis in range(3))
    return np.sum(-0.4 * hopping + field**2 + 0.02 * (field**2 - 1) ** 2)


def _kalman_step(np, mean, cov, y, move, noise, look, blur):
    mean, cov = move @ mean, move @ cov @ move.T + noise
    error, spread = y - look @ mean, look @ cov @ look.T + blur
    gain = np.linalg.solve(spread, look @ cov).T
    surprise = error @ np.linalg.solve(spread, error) + np.linalg.slogdet(spread)[1]
    return mean + gain @ error, cov - gain @ look @ cov, surprise


def kalman(np, move, root, look, blur, mean, cov, ys):
    """The likelihood of a linear state-space model: small matrices in a time loop."""
    total, noise = 0.0, root @ root.T
    for y in ys:
        mean, cov, surprise = _kalman_step(np, mean, cov, y, move, noise, look, blur)
        total = total + surprise
    return total / 2


def kalman_scan(np, move, root, look, blur, mean, cov, ys):
    from jax import lax

    def step(state, y):
        *state, surprise = _kalman_step(np, *state, y, move, root @ root.T, look, blur)
        return tuple(state), surprise

    return np.sum(lax.scan(step, (mean, cov), ys)[1]) / 2


def kalman_inputs(rng, steps):
    move, root = 0.7 * numpy.eye(4) + 0.05 * rng.normal(size=(2, 4, 4))
    state = numpy.zeros(4), numpy.eye(4)
    return move, root, rng.normal(size=(2, 4)), numpy.eye(2), *state, rng.normal(size=(steps, 2))


def attention(np, queries, keys, values, target):
    scores = queries @ np.swapaxes(keys, 1, 2) / queries.shape[-1] ** 0.5
    weights = np.exp(scores - np.amax(scores, axis=-1, keepdims=True))
    return np.mean((weights / np.sum(weights, axis=-1, keepdims=True) @ values - target) ** 2)


def _garch_step(np, p, variance, r):
    return p[0] + p[1] * r**2 + p[2] * variance, np.log(variance) + r**2 / variance


def garch(np, p, returns):
    """The likelihood of a volatility model: a scalar loop."""
    variance, total = p[0] / (1 - p[1] - p[2]), 0.0
    for r in returns:
        variance, term = _garch_step(np, p, variance, r)
        total = total + term
    return total / 2


def garch_scan(np, p, returns):
    from jax import lax

    start = p[0] / (1 - p[1] - p[2])
    return np.sum(lax.scan(lambda v, r: _garch_step(np, p, v, r), start, returns)[1]) / 2


def tridiagonal(np, off, diagonal, right):
    """The Thomas algorithm: loops that write one element at a time."""
    d, x = diagonal * 1.0, right * 1.0
    for i in range(1, len(d)):
        factor = off[i] / d[i - 1]
        d[i] -= factor * off[i]
        x[i] -= factor * x[i - 1]
    x[-1] /= d[-1]
    for i in range(len(d) - 2, -1, -1):
        x[i] = (x[i] - off[i + 1] * x[i + 1]) / d[i]
    return np.sum(x**2)


def tridiagonal_scan(np, off, diagonal, right):
    from jax import lax

    def down(last, row):
        factor = row[0] / last[0]
        return ((row[1] - factor * row[0], row[2] - factor * last[1]),) * 2

    def up(last, row):
        return ((row[2] - row[0] * last) / row[1],) * 2

    _, (d, x) = lax.scan(down, (diagonal[0], right[0]), (off[1:], diagonal[1:], right[1:]))
    d, x = np.append(diagonal[0], d), np.append(right[0], x)
    end = x[-1] / d[-1]
    return np.sum(lax.scan(up, end, (off[1:], d[:-1], x[:-1]), reverse=True)[1] ** 2) + end**2


LOOP = ("torch", "torch-compile")  # thousands of scalar calls: far behind JAX's scan

WORKLOADS = {
    "springs": Workload(springs, springs_inputs, (50,), (100_000,)),
    "survival": Workload(
        survival,
        lambda r, n, d: (0.1 * r.normal(size=d), r.normal(size=(n, d)), r.random(n).round()),
        (150, 5),
        (400_000, 12),
    ),
    "phase_retrieval": Workload(
        phase_retrieval, lambda r, n: list(r.random((3, n, n))), (16,), (512,)
    ),
    "lattice_field": Workload(lattice_field, lambda r, n: [r.normal(size=(n, n, n))], (6,), (96,)),
    "kalman": Workload(
        kalman, kalman_inputs, (20,), (500,), (0, 1, 2), {"jax": kalman_scan}, skip=LOOP[1:]
    ),
    "attention": Workload(
        attention,
        lambda r, *shape: list(r.normal(size=(4, *shape)).astype(numpy.float32)),
        (2, 16, 8),
        (8, 384, 48),
        (0, 1, 2),
    ),
    "garch": Workload(
        garch,
        lambda r, n: (numpy.array([0.1, 0.1, 0.7]) + 0.05 * r.random(3), r.normal(size=n)),
        (100,),
        (5000,),
        tuned={"jax": garch_scan},
        skip=LOOP,
    ),
    "tridiagonal": Workload(
        tridiagonal,
        lambda r, n: (r.random(n), 3 + r.random(n), r.normal(size=n)),
        (40,),
        (2000,),
        (0, 1, 2),
        {"jax": tridiagonal_scan},
        skip=LOOP,
    ),
}
