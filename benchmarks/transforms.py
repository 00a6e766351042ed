"""Jacobians, Hessians and vmap beside jitted JAX, and the memory that checkpoint saves."""

import tracemalloc
from functools import partial

import jax
import numpy as np
from timing import microseconds

import lazyad as la

jax.config.update("jax_enable_x64", True)
rng = np.random.default_rng(0)


def energy(np, x):
    return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2) + np.log(np.sum(np.exp(x)))


def residuals(np, p, t, y):
    return np.exp(-t[:, None] * p[10:]) @ p[:10] - y


def example_loss(np, params, x, y):
    w1, b1, w2 = params
    return (np.tanh(x @ w1 + b1) @ w2 - y) ** 2


NETWORK = rng.normal(size=(16, 32)), rng.normal(size=32), rng.normal(size=32)
# Each is a function of a library and its NumPy, and the arguments. JAX gets its faster direction.
CASES = {
    "200x200 Hessian": (lambda lib, np: lib.hessian(partial(energy, np)), [rng.normal(size=200)]),
    "2,000x20 Jacobian": (
        lambda lib, np: getattr(lib, "jacfwd", lib.jacobian)(partial(residuals, np)),
        [rng.random(20), rng.random(2000), rng.random(2000)],
    ),
    "128 per-example gradients": (
        lambda lib, np: lib.vmap(lib.grad(partial(example_loss, np)), (None, 0, 0)),
        [NETWORK, rng.normal(size=(128, 16)), rng.normal(size=128)],
    ),
}


def beside_jax(name, build, args):
    ours, theirs = la.jit(build(la, np)), jax.jit(build(jax, jax.numpy))
    their_args = jax.tree.map(jax.numpy.asarray, args)
    for a, b in zip(*map(jax.tree.leaves, (ours(*args), theirs(*their_args)))):
        np.testing.assert_allclose(a, b, rtol=1e-9, atol=1e-9)
    peer = microseconds(lambda: jax.block_until_ready(theirs(*their_args)))
    own = microseconds(lambda: ours(*args))
    print(f"{name:28}JAX {peer:7.1f} µs   lazyad {own:7.1f} µs   {peer / own:.1f}x")


def advance(u, rate):
    for _ in range(25):
        u = u + rate * np.sin(u) * (np.roll(u, 1) - u)
    return u


def simulation(rate, u, block):
    for _ in range(40):
        u = block(u, rate)
    return np.sum(u**2)


def peak_megabytes(call):
    tracemalloc.start()
    call()
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    return peak / 1e6


def checkpoint():
    u = rng.random(100_000)
    for mode, transform in ("eager", la.grad), ("jit", lambda f: la.jit(la.grad(f))):
        stored, recomputed = (
            peak_megabytes(partial(transform(simulation), 0.01, u, block))
            for block in (advance, la.checkpoint(advance))
        )
        print(f"1,000 steps, {mode}: {stored:.0f} MB, and {recomputed:.0f} MB with checkpoint")


if __name__ == "__main__":
    for name, case in CASES.items():
        beside_jax(name, *case)
    checkpoint()
