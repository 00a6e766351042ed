"""What the batched recipes share: a device switch, and Adam as one compiled step."""

import argparse

import numpy as np

import lazyad as la


def chosen_device(description):
    parser = argparse.ArgumentParser(description=description)
    parser.add_argument("--device", default="cpu", help='"cpu" or "cuda"')
    return parser.parse_args().device


def minimise(loss, params, data, device, steps, rate):
    """Return the last loss and the parameters, after running every step on a device."""

    def moved(array, where):
        return la.constant(array).to_device(where).value

    @la.jit
    def step(params, means, squares, data, rate):
        value, grads = la.value_and_grad(loss)(params, *data)
        means = [0.9 * m + 0.1 * g for m, g in zip(means, grads)]
        squares = [0.99 * s + 0.01 * g * g for s, g in zip(squares, grads)]
        params = [p - rate * m / (np.sqrt(s) + 1e-9) for p, m, s in zip(params, means, squares)]
        return value, params, means, squares

    zeros = [moved(np.zeros_like(p), device) for p in params]
    state, data = (
        ([moved(p, device) for p in params], zeros, zeros),
        [moved(a, device) for a in data],
    )
    for k in range(steps):
        value, *state = step(*state, data, rate * (1 - k / steps))
    return moved(value, "cpu").item(), [moved(p, "cpu") for p in state[0]]
