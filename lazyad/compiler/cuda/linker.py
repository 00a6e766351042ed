"""A plan's steps as one CUDA source, and the launches that run them."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

from lazyad.compiler.cuda.arithmetic import PRELUDE
from lazyad.compiler.cuda.printer import ADDRESSING, print_kernel
from lazyad.compiler.cuda.routines import Printed, print_routine
from lazyad.compiler.cuda.schedule import Schedule, finishing, schedule
from lazyad.compiler.ir.buffers import BLOCK_BITS, SCRATCH, pointer_word
from lazyad.compiler.ir.kernels import Kernel
from lazyad.compiler.ir.steps import Control, ForeignCall, flattened
from lazyad.compiler.listing import show
from lazyad.compiler.lowering.calls import PythonCall
from lazyad.compiler.passes.memory import ALIGNMENT
from lazyad.compiler.passes.outlining import Call, Catalogue
from lazyad.compiler.passes.tiling import Step

#: How many entries of the table of blocks one launch of `bind` fills.
BOUND_AT_ONCE = 32
# A graph's parameters are frozen, so each call's arrays reach it through the table.
_BIND = f"""
extern "C" __global__ void bind(long long* table, long long first, int* failed
{"".join(f", long long w{k}" for k in range(BOUND_AT_ONCE))}) {{
{"".join(f"table[first + {k}] = w{k}; " for k in range(BOUND_AT_ONCE))}
*failed = 0;
}}"""


class Launch(NamedTuple):
    name: str
    grid: tuple[int, int]
    block: int
    words: list[int]


class Segment(NamedTuple):
    """Launches that are captured as one CUDA graph."""

    launches: list[Launch]
    #: It can fail, so the host has to wait for it.
    has_checks: bool


def _needs_the_host(item: Any) -> bool:
    return isinstance(item, Control) or isinstance(getattr(item, "what", None), PythonCall)


class Linked:
    """`scratch` is the size of that block: a cell for failures, then room for partial sums."""

    def __init__(self, steps: Sequence[Step]) -> None:
        catalogue = Catalogue()
        items = catalogue.items(steps, inlines=False)
        calls = [item for item in flattened(items) if isinstance(item, Call)]
        self._kernels = catalogue.finished(calls, opens_loops=False)
        self._printed: dict[Any, tuple[str, Printed]] = {}
        self.scratch = ALIGNMENT
        #: Segments, and between them what the host does: Python calls, loops and branches.
        self.parts = self._parts(items)
        self.segments = [part for part in flattened(self.parts) if isinstance(part, Segment)]
        texts = [printed.text for _, printed in self._printed.values()]
        self.source = "\n".join([PRELUDE, ADDRESSING, _BIND, *texts])
        show("code", texts)
        self.kernel_count = len(texts)

    def _parts(self, items: Sequence[Any]) -> list[Any]:
        parts: list[Any] = []
        for is_hosts, group in groupby(items, _needs_the_host):
            run = list(group)
            if not is_hosts:
                parts.append(Segment(list(self._launches(run)), self._checks(run)))
            for item in run if is_hosts else ():
                bodies = list(map(self._parts, item.bodies)) if isinstance(item, Control) else None
                parts.append(item._replace(bodies=bodies) if bodies else item)
        return parts

    def _checks(self, run: Sequence[Any]) -> bool:
        kernels = {item.kernel for item in run if isinstance(item, Call)}
        return any(i.op == "check" for k in kernels for i in self._kernels[k].instructions)

    def _launch(self, what: Any, plan: Schedule | None, words: list[int]) -> Launch:
        if (what, plan) not in self._printed:
            name = f"k{len(self._printed)}"
            if plan is None:
                printed = print_routine(what, name)
            else:
                printed = Printed(print_kernel(what, plan, name), plan.grid, plan.block)
            self._printed[what, plan] = name, printed
        name, printed = self._printed[what, plan]
        return Launch(name, printed.grid, printed.block, words)

    def _launches(self, items: Sequence[Any]) -> Iterator[Launch]:
        for item in items:
            if isinstance(item, ForeignCall):
                yield self._launch(item.what, None, list(map(pointer_word, item.operands)))
            else:
                kernel = self._kernels[item.kernel]
                pointers = [pointer_word(*address) for address in item.addresses]
                constants = [c for c, bits in zip(item.constants, kernel.constants) if bits is None]
                yield from self._kernel(kernel, pointers, constants)

    def _kernel(
        self, kernel: Kernel, pointers: list[int], constants: list[int]
    ) -> Iterator[Launch]:
        plan = schedule(kernel)
        if plan.splits == 1:
            yield self._launch(kernel, plan, pointers + constants)
            return
        room, count = (
            8 * plan.splits * plan.points,
            sum(i.op == "reduce" for i in kernel.instructions),
        )
        pointers += [(ALIGNMENT + k * room) << BLOCK_BITS | SCRATCH for k in range(count)]
        self.scratch = max(self.scratch, ALIGNMENT + count * room)
        yield self._launch(kernel, plan, pointers + constants)
        last = finishing(kernel, plan)
        yield self._launch(last, schedule(last, may_split=False), pointers)
