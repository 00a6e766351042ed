"""What crosses a plan's border: its arguments, and the calls that go back to Python."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.graph.arrays import PYTHON_NUMBERS, Shape
from lazyad.graph.cache import Recipe, evaluate
from lazyad.graph.devices import OnDevice


class Input(NamedTuple):
    """An argument of a plan."""

    position: int
    shape: Shape
    dtype: Any
    strides: tuple[int, ...]

    @property
    def is_dense(self) -> bool:
        step = self.dtype.itemsize
        for n, stride in zip(self.shape[::-1], self.strides[::-1], strict=True):
            if n > 1 and stride != step:
                return False
            step *= n
        return True


class Operand(NamedTuple):
    """An input of a Python call: an array of the plan, or a constant if it has no shape."""

    shape: Any
    dtype: Any
    #: The constant, or else the type that the operator saw: ndarray, or a kind of scalar.
    detail: Any

    def as_seen(self, array: Any) -> Any:
        if self.shape != () or self.detail in (np.ndarray, OnDevice):
            return array
        return array.item() if self.detail in PYTHON_NUMBERS else array[()]


class PythonCall(NamedTuple):
    """A node that runs through NumPy."""

    recipe: Recipe
    operands: Sequence[Operand]
    results: Sequence[tuple[Shape, Any]]

    @property
    def is_pure(self) -> bool:
        return bool(self.recipe.operator.trusted)

    def run(
        self, buffers: Sequence[Any], read: Callable[[Any, Operand], Any]
    ) -> Sequence[Any] | None:
        """Return the outputs, or None if it raises: a run with NumPy then raises that again."""
        rest = iter(buffers)
        values = [x.detail if x.shape is None else read(next(rest), x) for x in self.operands]
        try:
            with np.errstate(all="ignore"):
                output = evaluate(self.recipe, values)
        except Exception:
            return None
        return output if type(output) is tuple else (output,)
