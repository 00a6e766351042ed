"""The digits network of docs/examples/digits.py, and one large convolution.

Run them with `python benchmarks/race.py --table benchmarks/network_workloads.py`.
"""

from functools import partial

import numpy
from workloads import Workload


def lazyad_ops():
    from lazyad import nn

    def entropy(logits, labels):
        return numpy.mean(nn.sparse_softmax_cross_entropy(logits, labels))

    return partial(nn.conv2d, padding=1), nn.relu, partial(nn.max_pool2d, size=2), entropy


def torch_ops():
    from torch.nn import functional as f

    return (
        partial(f.conv2d, padding=1),
        f.relu,
        partial(f.max_pool2d, kernel_size=2),
        f.cross_entropy,
    )


def jax_ops():
    from jax import lax, nn
    from jax import numpy as jnp

    def pool(x):  # several times quicker than lax.reduce_window
        n, c, h, w = x.shape
        return x.reshape(n, c, h // 2, 2, w // 2, 2).max((3, 5))

    def entropy(logits, labels):
        return -jnp.mean(jnp.take_along_axis(nn.log_softmax(logits), labels[:, None], 1))

    return partial(lax.conv, window_strides=(1, 1), padding="SAME"), nn.relu, pool, entropy


def digits(ops, np, w1, b1, w2, b2, w3, b3, x, labels):
    convolve, relu, pool, entropy = ops()
    x = pool(relu(convolve(pool(relu(convolve(x, w1) + b1)), w2) + b2))
    return entropy(x.reshape(-1, 128) @ w3 + b3, labels)


def digits_inputs(rng, batch):
    shapes = (
        (16, 1, 3, 3),
        (16, 1, 1),
        (32, 16, 3, 3),
        (32, 1, 1),
        (128, 10),
        (10,),
        (batch, 1, 8, 8),
    )
    arrays = [0.2 * rng.normal(size=shape).astype(numpy.float32) for shape in shapes]
    return *arrays, rng.integers(10, size=batch)


def convolution(ops, np, x, w):
    return np.mean(ops()[0](x, w) ** 2)


def convolution_inputs(rng, batch, channels, side):
    shapes = (batch, channels, side, side), (channels, channels, 3, 3)
    return [rng.normal(size=shape).astype(numpy.float32) for shape in shapes]


def workload(loss, *rest):
    peers = {"jax": partial(loss, jax_ops), "torch": partial(loss, torch_ops)}
    return Workload(partial(loss, lazyad_ops), *rest, peers)


WORKLOADS = {
    "digits": workload(digits, digits_inputs, (64,), (1024,), tuple(range(6))),
    "convolution": workload(convolution, convolution_inputs, (8, 8, 16), (32, 64, 32), (0, 1)),
}
