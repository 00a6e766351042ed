"""The steps of a plan that are not kernels: calls out of it, and its control flow."""

from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

from lazyad.compiler.ir.buffers import Buffer
from lazyad.errors import Location


class ForeignCall(NamedTuple):
    """A call of a Routine or a PythonCall."""

    what: Any
    operands: list[Buffer]
    results: list[Buffer]


class Swap(NamedTuple):
    """Two buffers trade their addresses."""

    a: Buffer
    b: Buffer


class Control(NamedTuple):
    """A loop or a branch, as in regions.py, whose bodies are lists of steps."""

    #: A loop's number of steps, or a branch's condition.
    head: Buffer | int
    bodies: list[list[Any]]
    #: The buffers of its slots.
    results: list[Buffer]
    goes_on: Buffer | None = None
    bound: int = 1
    location: Location | None = None
    sums: list[Buffer] | None = None
    is_shared: bool = False

    @property
    def is_loop(self) -> bool:
        return len(self.bodies) == 1

    @property
    def operands(self) -> list[Buffer]:
        head = [self.head] if isinstance(self.head, Buffer) else []
        return head + self.results * self.is_loop


def flattened(steps: Iterable[Any]) -> Iterator[Any]:
    """Yield the steps, each followed by those inside it. A list holds the steps of each tile."""
    for step in steps:
        yield step
        for inner in step.bodies if type(step) is Control else step if type(step) is list else ():
            yield from flattened(inner)
