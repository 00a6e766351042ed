"""Optimisers that step a model's Variables along the gradients that `backward` has left."""

from collections.abc import Iterator
from typing import Any

from lazyad.graph.devices import beside
from lazyad.models import named_variables


class _Descent:
    def __init__(self, model: Any, lr: float) -> None:
        model = list(model) if isinstance(model, Iterator) else model
        self.variables: list[Any] = [variable for _, variable in named_variables(model)]
        if not self.variables:
            raise ValueError("the model holds no Variable")
        if not lr >= 0:
            raise ValueError(f"lr cannot be {lr}")
        self.lr = lr
        self._states: list[Any] = [None] * len(self.variables)

    def _direction(self, grad: Any, state: Any) -> tuple[Any, Any]:
        raise NotImplementedError

    def step(self) -> None:
        """Move each Variable that has a gradient, and clear that."""
        for k, variable in enumerate(self.variables):
            if variable.grad is not None:
                with beside(variable.grad):
                    direction, self._states[k] = self._direction(variable.grad, self._states[k])
                    variable.value = variable.value - self.lr * direction
                variable.cleargrad()


class SGD(_Descent):
    """Gradient descent with momentum, on a model or a list of Variables."""

    def __init__(self, model: Any, lr: float = 0.01, momentum: float = 0.0) -> None:
        super().__init__(model, lr)
        self.momentum = momentum

    def _direction(self, grad: Any, state: Any) -> tuple[Any, Any]:
        velocity = grad if state is None else self.momentum * state + grad
        return velocity, velocity if self.momentum else None


class Adam(_Descent):
    """Adam (Kingma and Ba, 2015), on a model or a list of Variables."""

    def __init__(
        self,
        model: Any,
        lr: float = 0.001,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
    ) -> None:
        super().__init__(model, lr)
        if not all(0 <= beta < 1 for beta in betas):
            raise ValueError(f"betas must lie in [0, 1), and not be {betas}")
        self.betas, self.eps = betas, eps

    def _direction(self, grad: Any, state: Any) -> tuple[Any, Any]:
        (first, second), (count, mean, square) = self.betas, state or (0, 0, 0)
        count += 1
        mean = first * mean + (1 - first) * grad
        square = second * square + (1 - second) * abs(grad) ** 2
        size = (square / (1 - second**count)) ** 0.5
        return mean / (1 - first**count) / (size + self.eps), (count, mean, square)


# What users have pickled must not depend on which file these live in.
SGD.__module__ = Adam.__module__ = "lazyad.optimize"
