"""A loop among a program's tensors: those between a `begin` and an `end` are computed at each step.

`begin` takes the first value of each carried tensor, and then the arrays that are read row by row.
`end` takes the next value of each carried tensor, then those that are recorded at every step, and
then everything else that has to last for the whole loop. Both hand out their values as results.
"""

from typing import NamedTuple

from lazyad.compiler.ir.tensors import BOOL, Program, Tensor
from lazyad.compiler.lowering.elementwise import NoLoweringError


class Rows(NamedTuple):
    """The rows of an array that a loop's steps visit."""

    first: int
    step: int


class Loop:
    """Builds a loop. The body is made with the program's usual methods, up to `close`."""

    def __init__(self, program: Program, steps: int) -> None:
        self.program, self.steps = program, steps
        self.first_effect = len(program.effects)
        self.begin = program.new("begin", (), self, (), BOOL)
        #: For each carried tensor, its value before the first step.
        self.carried: dict[Tensor, Tensor] = {}
        #: For each array and its rows, the row of the current step.
        self.streams: dict[tuple[Tensor, Rows], Tensor] = {}
        self.recorded: list[Tensor] = []
        self._varying, self._examined = {self.begin}, self.begin.position

    def _given(self, shape: tuple[int, ...], like: Tensor) -> Tensor:
        if not like.size:
            raise NoLoweringError
        return self.program.new("result", (self.begin,), None, shape, like.dtype)

    def carry(self, first: Tensor) -> Tensor:
        """Return a tensor that holds `first`, and from then on what the step before has left."""
        tensor = self._given(first.shape, first)
        self.carried[tensor] = first
        return tensor

    def row(self, array: Tensor, rows: Rows) -> Tensor:
        if array.op == "scalar":
            return self.program.scalar(array.attr, array.dtype, array.shape[1:])
        key = self.program.dense(array), rows
        if key not in self.streams:
            self.streams[key] = self._given(array.shape[1:], array)
        return self.streams[key]

    def varies(self, tensor: Tensor) -> bool:
        for new in self.program.tensors[self._examined :]:
            if not self._varying.isdisjoint(new.args):
                self._varying.add(new)
        self._examined = len(self.program.tensors)
        return tensor in self._varying

    def abandon(self) -> None:
        del self.program.effects[self.first_effect :]

    def close(self, following: dict[Tensor, Tensor], recorded: list[Tensor]) -> list[Tensor]:
        """Return each carried tensor's last value, then each recorded one's, with a row per step.

        `following` gives what each carried tensor is at the next step.
        """
        program, start = self.program, self.begin.position
        if any(tensor.op == "python" for tensor in program.tensors[start:]):
            raise NoLoweringError
        nexts = [self._own_buffer(following[tensor]) for tensor in self.carried]
        records = {t: program.new("copy", (t,), "record", t.shape, t.dtype) for t in recorded}
        self.recorded = list(records.values())
        self.varies(self.begin)
        self._varying.update(nexts)
        given = [*self.carried, *self.streams.values()]
        for k, tensor in enumerate(given):
            tensor.attr = k
        # What is the same at every step is computed once, before the loop.
        before = [t for t in program.tensors[start:] if t not in self._varying]
        inside = [t for t in program.tensors[start + 1 :] if t in self._varying]
        outer = {arg: None for t in inside for arg in t.args if arg not in self._varying}
        # A record is made at once, so that its source may then be overwritten in place.
        moved = set(self.recorded)
        body = [u for t in inside if t not in moved for u in (t, records.get(t)) if u is not None]
        program.tensors[start:] = [*before, self.begin, *body]
        for position, tensor in enumerate(program.tensors[start:], start):
            tensor.position = position
        self.begin.args = (*self.carried.values(), *(array for array, _ in self.streams))
        lasting = *self.streams.values(), *outer, self.begin
        end = program.new("end", (*nexts, *self.recorded, *lasting), self, (), BOOL)
        if len(program.effects) > self.first_effect:
            program.effects.append(end)
        forms = [(t.shape, t.dtype) for t in self.carried]
        forms += [((self.steps, *t.shape), t.dtype) for t in self.recorded]
        return [program.new("result", (end,), k, *form) for k, form in enumerate(forms)]

    def _own_buffer(self, tensor: Tensor) -> Tensor:
        if tensor.op in ("view", "reshape") or not self.varies(tensor):
            return self.program.new("copy", (tensor,), None, tensor.shape, tensor.dtype)
        return tensor
