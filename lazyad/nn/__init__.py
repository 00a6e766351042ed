"""The ops of neural networks. They take nodes or plain arrays, and are differentiable twice."""

from lazyad.nn.activations import (
    elu,
    leaky_relu,
    log_softmax,
    logsumexp,
    relu,
    sigmoid,
    softmax,
    softplus,
)
from lazyad.nn.images import conv2d, conv2d_transpose, max_pool2d
from lazyad.nn.losses import (
    sigmoid_cross_entropy,
    softmax_cross_entropy,
    sparse_softmax_cross_entropy,
)
from lazyad.nn.normalising import batch_norm, normalize

__all__ = [
    "batch_norm",
    "conv2d",
    "conv2d_transpose",
    "elu",
    "leaky_relu",
    "log_softmax",
    "logsumexp",
    "max_pool2d",
    "normalize",
    "relu",
    "sigmoid",
    "sigmoid_cross_entropy",
    "softmax",
    "softmax_cross_entropy",
    "softplus",
    "sparse_softmax_cross_entropy",
]
