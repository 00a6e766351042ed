"""Loops and branches among a program's tensors.

A region is a tensor that owns blocks: a loop has one, its body, and a branch has two, of which the
second runs if the condition holds. A block may use any tensor of the blocks around it. What comes
out of a region passes through its slots. A loop runs while its counter, which is its first slot, is
below its number of steps, and until a step leaves false in the slot `goes_on`, if it has one.
"""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from lazyad.compiler.ir.kernels import COSTS
from lazyad.compiler.ir.tensors import BOOL, FREE, INDEX, UNROLLED, Block, Program, Tensor
from lazyad.errors import Location

# Up to this cost, computing both sides is quicker than a jump that may be mispredicted.
_WORTH_SPECULATING = 8


@dataclass(eq=False)
class Slot:
    """A value that a loop carries, or that either side of a branch gives."""

    #: What each block leaves in it.
    values: list[Tensor]
    #: In a loop: its value before the first step, and the tensor that stands for it in the body.
    first: Tensor | None = None
    parameter: Tensor | None = None
    #: The tensor that stands for it after the region.
    outcome: Tensor | None = None


@dataclass(eq=False)
class Region:
    #: A loop's number of steps, or a branch's condition.
    head: Tensor
    blocks: list[Block]
    slots: list[Slot] = field(default_factory=list)
    goes_on: Slot | None = None
    #: The most steps that a loop can take.
    bound: int = 1
    location: Location | None = None
    #: If its steps are independent, the slots that are sums; independence.py finds them.
    sums: list[Slot] | None = None
    #: Its steps may run on several threads at once.
    is_shared: bool = False
    #: The tensors from outside that the blocks use; scheduling.py finds them.
    captured: list[Tensor] = field(default_factory=list)

    @property
    def is_loop(self) -> bool:
        return len(self.blocks) == 1


def walk(block: Block) -> Iterator[Tensor]:
    """Yield a block's tensors in order, with each region followed by its blocks' tensors."""
    for tensor in block.tensors:
        yield tensor
        if tensor.op == "region":
            for inner in tensor.attr.blocks:
                yield from walk(inner)


def add_region(program: Program, region: Region) -> list[Tensor]:
    """Add a region whose blocks are closed, and return its slots' outcomes."""
    firsts = [slot.first for slot in region.slots if slot.first]
    tensor = program.new("region", (region.head, *firsts), region, (), BOOL)
    if any(block.effects for block in region.blocks):
        program.keep(tensor)
    outcomes = []
    for slot in region.slots:
        like = slot.values[0]
        slot.outcome = program.new("outcome", (tensor,), slot, like.shape, like.dtype)
        outcomes.append(slot.outcome)
    return outcomes


class Loop:
    """Builds a loop. Its body is made with the program's usual methods, up to `close`."""

    def __init__(
        self, program: Program, steps: Tensor, bound: int, location: Location | None = None
    ) -> None:
        fewest, most = program.ranges.of(steps)
        if most > bound:  # indices are proved to be in range from the bound
            program.check(program.map("greater", BOOL, steps, program.scalar(bound, INDEX)))
        self.program = program
        self.body = program.enter(is_loop=True, is_sure=fewest > 0)
        self.region = Region(steps, [self.body], bound=min(bound, most), location=location)
        self.body.runs *= self.region.bound
        self.counter = self.carry(program.scalar(0, INDEX))
        program.ranges.limit(self.counter, steps, self.region.bound, -1)

    def carry(self, first: Tensor) -> Tensor:
        """Return a tensor that holds `first`, and from then on what the step before has left."""
        if not first.size:
            return first
        slot = Slot([], first)
        slot.parameter = self.program.new("parameter", (), slot, first.shape, first.dtype)
        self.region.slots.append(slot)
        return slot.parameter

    def close(self, following: dict[Tensor, Tensor], goes_on: Tensor) -> dict[Tensor, Tensor]:
        """Map each carried tensor to its last value, and the counter to the steps that ran.

        `following` gives what each carried tensor is at the next step.
        """
        program, region = self.program, self.region
        step = program.map("add", INDEX, self.counter, program.scalar(1, INDEX))
        following = {**following, self.counter: step}
        if not goes_on.is_filled_with(True):
            following[self.carry(program.scalar(True, BOOL))] = goes_on
            region.goes_on = region.slots[-1]
        carried = [slot.parameter for slot in region.slots if slot.parameter]
        for tensor in carried:
            tensor.attr.values.append(following[tensor])
        program.leave()
        unchanged = {t: t.attr.first for t in carried if following[t] is t}
        for tensor, first in unchanged.items():
            region.slots.remove(tensor.attr)
            self.body.tensors.remove(tensor)
            tensor.op, tensor.args, tensor.attr, tensor.block = (
                "copy",
                (first,),
                None,
                program.block,
            )
            program.block.tensors.append(tensor)
        carried = [tensor for tensor in carried if tensor not in unchanged]
        last = dict(zip(carried, add_region(program, region), strict=True))
        steps = region.head
        if program.ranges.of(steps)[0] < 0:
            steps = program.map("maximum", INDEX, steps, program.scalar(0, INDEX))
        if region.goes_on is None:
            last[self.counter] = steps
        else:
            program.ranges.limit(last[self.counter], steps, region.bound, 0)
        return last | unchanged


def branch(
    program: Program, condition: Tensor, sides: Sequence[Callable[[], Sequence[Tensor]]]
) -> Sequence[Tensor]:
    """Return the results of `sides[condition]`, each of which adds its tensors when called."""
    if condition.op == "scalar":
        return sides[bool(condition.attr)]()
    blocks, results = [], []
    for side in sides:
        blocks.append(program.enter(is_loop=False, is_sure=False))
        results.append(side())
        program.leave()
    pairs = list(zip(*results, strict=True))
    differing = [(a, b) for a, b in dict.fromkeys(pairs) if a is not b and a.size]
    if _speculation_cost(blocks, differing) <= _WORTH_SPECULATING:
        for block in blocks:
            program.adopt(block)
        chosen = [
            program.map("where", a.dtype, program.broadcast(condition, a.shape), b, a)
            for a, b in differing
        ]
    else:
        chosen = add_region(
            program, Region(condition, blocks, [Slot([a, b]) for a, b in differing])
        )
    outcomes = dict(zip(differing, chosen, strict=True))
    return [outcomes.get(pair, pair[0]) for pair in pairs]


def _speculation_cost(blocks: Sequence[Block], results: Sequence[tuple[Tensor, Tensor]]) -> float:
    tensors = [t for block in blocks for t in block.tensors if t.op not in FREE]
    if (
        any(block.effects for block in blocks)
        or any(a.size > UNROLLED for a, _ in results)
        or any(t.op in ("region", "library", "python") for t in tensors)
    ):
        return float("inf")
    return (
        sum(COSTS.get(t.op, 1) * (t.args[0].size if t.op == "reduce" else t.size) for t in tensors)
        + sum(a.size for a, _ in results) / 4
    )
