"""What a rule may return, and how that is fitted to the input that it is for."""

from functools import lru_cache
from math import prod
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.graph.arrays import Shape
from lazyad.graph.nodes import Node
from lazyad.graph.record import PICK

_add_up = np.add.reduce
# NumPy pays for each run of adjacent elements that it sums or sums into, which BLAS does not.
_SHORT_RUN = 32
_MANY_RUNS = 48


class Structured:
    """A gradient that is not made dense until it is added to the rest."""

    __slots__ = ()
    #: `gradient(node, grad)` hands it to the user as it is.
    is_public = False

    def is_taken_by(self, target: Node) -> bool:
        """Tell whether a node's rules can use this gradient as it is."""
        return False

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        """Return `total` (None for zero) plus this gradient, in an array that nothing else uses.

        `total` may be overwritten if it is `owned`, and the rule's incoming one if `grad_owned`.
        """
        raise NotImplementedError


class _OfOneOutput(Structured):
    def __init__(self, grad: Any, position: int) -> None:
        self.grad, self.position = grad, position

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        grads = list(total or [None] * len(target.shape))
        earlier = grads[self.position]
        grads[self.position] = self.grad if earlier is None else earlier + self.grad
        return tuple(grads)


PICK.own_rules = True
PICK.rules = (lambda g, y, outputs, position: _OfOneOutput(g, position),)


def passed_on(grad: Any, *_: Any, **__: Any) -> Any:
    """The rule of an input whose derivative is 1."""
    return grad


def zeros_for(node: Node) -> Any:
    return (node.device or np).zeros(node.shape, node.dtype)


@lru_cache(maxsize=1024)
def _broadcast_axes(wide: Shape, shape: Shape) -> tuple[tuple[int, ...], Shape | None]:
    """Return the axes to sum and, if a product does that faster, the array as a stack for it."""
    extra = len(wide) - len(shape)
    axes = tuple([i for i, n in enumerate(wide) if i < extra or shape[i - extra] != n])
    first, last = axes[0], axes[-1] + 1
    stack = prod(wide[:first]), prod(wide[first:last]), prod(wide[last:])
    run = stack[2] if stack[2] > 1 else stack[1]
    is_slow = 0 < run <= _SHORT_RUN and prod(wide) >= _MANY_RUNS * run
    return axes, stack if is_slow and last - first == len(axes) else None


def fit(grad: Any, target: Node) -> Any:
    """Undo the broadcasting and type promotion that an input went through."""
    shape = target.shape
    if not shape:
        grad = _add_up(grad, None) if grad.shape else grad
    elif grad.shape != shape:
        axes, stack = _broadcast_axes(grad.shape, shape)
        if stack and type(grad) is ndarray and grad.flags.c_contiguous:
            ones = np.empty(stack[1], grad.dtype)
            ones.fill(1)
            grad = ones @ grad.reshape(stack) if stack[2] > 1 else grad.reshape(stack[:2]) @ ones
        else:
            grad = _add_up(grad, axes)
        grad = grad if grad.shape == shape else grad.reshape(shape)
    if grad.dtype is not target.dtype and grad.dtype != target.dtype:
        grad = (grad if target.dtype.kind == "c" else grad.real).astype(target.dtype)
    return grad
