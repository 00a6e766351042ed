"""Gradients through solve_ivp, beside diffrax's, and the cost of one in 1,000 parameters.

    pip install diffrax
    python benchmarks/differential_equations.py [--without-diffrax]

Each library's first call is timed in a process of its own, after the imports. Errors are relative
to the largest element of the gradient in the logarithms of the parameters, whose true value comes
from complex steps through DOP853, or for the stiff problem from differences of Radau.
"""

import argparse
import json
import subprocess
import sys
import time
import timeit

import numpy as np
from scipy.integrate import solve_ivp

import lazyad as la

RTOL, ATOL = 1e-8, 1e-10
SPECIES = 31


def seir(t, y, p):
    s, e, i = y
    return [-p[0] * s * i, p[0] * s * i - p[1] * e, p[1] * e - p[2] * i]


def robertson(t, y, p):
    slow, back, fast = p[0] * y[0], p[2] * y[1] * y[2], p[1] * y[1] ** 2
    return [back - slow, slow - back - fast, fast]


def competition(t, y, p):
    """Lotka and Volterra's, with a rate for each species, and one for each pair."""
    pairs = p[SPECIES : SPECIES + SPECIES**2].reshape(SPECIES, SPECIES)
    return y * (p[:SPECIES] - pairs @ y) + p[-8:].sum() / 800


def competition_parameters():
    random = np.random.default_rng(0)
    pairs = np.eye(SPECIES) + random.normal(0, 0.1, (SPECIES, SPECIES))
    return np.concatenate([random.uniform(0.5, 1.5, SPECIES), pairs.ravel(), np.ones(8)])


#: The equation, its parameters, the first state, the times, SciPy's method and diffrax's.
PROBLEMS = {
    "SEIR": (seir, [0.5, 0.2, 0.1], [0.99, 0.01, 0], np.linspace(0, 160, 50), "RK45", "Dopri5"),
    "Robertson": (
        robertson,
        [0.04, 3e7, 1e4],
        [1.0, 0, 0],
        np.geomspace(1e-5, 1e4, 50),
        "Radau",
        "Kvaerno5",
    ),
}
# Each time at which the loss looks at the state makes the adjoint start a new transient.
for count in 1, 50:
    first, times = np.full(SPECIES, 0.1), np.linspace(0, 40, count + 1)[1:]
    problem = competition, competition_parameters(), first, times, "RK45", "Dopri5"
    PROBLEMS[f"1,000 parameters, outputs: {count}"] = problem


def numpy_loss(name, method=None, rtol=RTOL, atol=ATOL):
    f, _, y0, times, default, _ = PROBLEMS[name]

    def loss(p):
        first, options = np.asarray(y0, p.dtype), {"args": (p,), "rtol": rtol, "atol": atol}
        found = solve_ivp(f, (0, times[-1]), first, method or default, times, **options)
        return np.sum(found.y**2)

    return loss


def with_lazyad(name):
    return la.jit(la.value_and_grad(numpy_loss(name)))


def with_diffrax(name):
    import diffrax
    import jax

    jax.config.update("jax_enable_x64", True)
    f, _, y0, times, _, method = PROBLEMS[name]

    def loss(p):
        found = diffrax.diffeqsolve(
            diffrax.ODETerm(lambda t, y, p: jax.numpy.asarray(f(t, y, p))),
            getattr(diffrax, method)(),
            0.0,
            times[-1],
            None,
            jax.numpy.asarray(y0, float),
            p,
            saveat=diffrax.SaveAt(ts=times),
            stepsize_controller=diffrax.PIDController(RTOL, ATOL),
        )
        return jax.numpy.sum(found.ys**2)

    step = jax.jit(jax.value_and_grad(loss))
    return lambda p: jax.block_until_ready(step(p))


def best(function, p):
    count = max(1, timeit.Timer(lambda: function(p)).autorange()[0] // 4)
    # Another point each time, so that no solution can be reused.
    points = iter(p * (1 + 1e-12 * k) for k in range(1 << 30))
    return min(timeit.repeat(lambda: function(next(points)), number=count, repeat=7)) / count


def measure(library, name):
    p = np.array(PROBLEMS[name][1])
    step = {"lazyad": with_lazyad, "diffrax": with_diffrax}[library](name)
    started = time.perf_counter()
    gradient = step(p)[1]
    found = {"first": time.perf_counter() - started, "gradient": np.asarray(gradient).tolist()}
    found["repeat"] = best(step, p)
    if library == "lazyad":
        solve = la.jit(numpy_loss(name))
        solve(p)
        found["solve"] = best(solve, p)
    return found


def error(name, gradient):
    p = np.array(PROBLEMS[name][1])
    steps = np.diag(p)[:: 1 + len(p) // 20]
    if PROBLEMS[name][4] == "Radau":
        loss = numpy_loss(name, rtol=1e-12, atol=1e-15)
        true = [(loss(p + 1e-4 * step) - loss(p - 1e-4 * step)) / 2e-4 for step in steps]
    else:
        loss = numpy_loss(name, "DOP853", 1e-13, 1e-15)
        true = [loss(p + 1e-20j * step).imag / 1e-20 for step in steps]
    return np.abs(steps @ gradient - true).max() / np.abs(true).max()


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--without-diffrax", action="store_true")
    parser.add_argument("--one", nargs=2, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.one:
        print(json.dumps(measure(*options.one)))
        return
    print("| Problem | Library | Gradient, ms | First call, s | Error | Solve alone, ms |")
    print("|---|---|--:|--:|--:|--:|")
    for name in PROBLEMS:
        for library in ["lazyad", "diffrax"][: 2 - options.without_diffrax]:
            command = [sys.executable, __file__, "--one", library, name]
            found = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout)
            solve = f"{1e3 * found['solve']:.2f}" if "solve" in found else ""
            print(
                f"| {name} | {library} | {1e3 * found['repeat']:.2f} | {found['first']:.1f} "
                f"| {error(name, found['gradient']):.0e} | {solve} |",
                flush=True,
            )


if __name__ == "__main__":
    main()
