"""Preparing loops and branches to work in place.

Slots that nothing needs are dropped. Then each block is ordered so that an array is read before it
is overwritten, wherever the data flow allows: a later read would force the write to make a copy.
"""

from collections import defaultdict
from collections.abc import Sequence

from lazyad.compiler.ir.regions import Slot, walk
from lazyad.compiler.ir.tensors import BOOL, UNROLLED, Block, Program, Tensor
from lazyad.compiler.passes.independence import find_independence

# Work that may be unsafe, or endless, unless the checks before it have passed.
_RESTS_ON_CHECKS = frozenset({"region", "library", "python"})


def schedule(program: Program, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return all tensors in their final order. Each block of a region now ends in a `yield`."""
    root = program.block
    if not any(tensor.op == "region" for tensor in root.tensors):
        tensors = root.tensors
    else:
        _prune(root, _needed([*outputs, *root.effects]))
        if program.target.threads:
            find_independence(program, root, may_share=True)
        _arrange(program, root)
        tensors = list(walk(root))
    for position, tensor in enumerate(tensors):
        tensor.position = position
    return tensors


def _needed(roots: Sequence[Tensor]) -> set[Tensor | Slot]:
    needed: set[Tensor | Slot] = set()
    pending: list[Tensor | Slot | None] = list(roots)
    while pending:
        item = pending.pop()
        if item is None or item in needed:
            continue
        needed.add(item)
        if isinstance(item, Slot):
            pending += item.first, item.parameter, *item.values
        elif item.op == "region":
            region = item.attr
            pending += region.head, region.goes_on, *region.slots[: region.is_loop]
            pending += [effect for block in region.blocks for effect in block.effects]
        else:
            pending += item.args
            if item.op in ("parameter", "outcome"):
                pending.append(item.attr)
    return needed


def _prune(block: Block, needed: set[Tensor | Slot]) -> None:
    block.tensors = [tensor for tensor in block.tensors if tensor in needed]
    for tensor in block.tensors:
        if tensor.op == "region":
            region = tensor.attr
            region.slots = [slot for slot in region.slots if slot in needed]
            tensor.args = region.head, *(slot.first for slot in region.slots if slot.first)
            for inner in region.blocks:
                _prune(inner, needed)


def _arrange(program: Program, block: Block) -> None:
    for position, tensor in enumerate(block.tensors):
        tensor.position = position
        if tensor.op != "region":
            continue
        region = tensor.attr
        captured: dict[Tensor, None] = {}
        for k, inner in enumerate(region.blocks):
            _arrange(program, inner)
            program.block = inner
            program.new("yield", tuple(slot.values[k] for slot in region.slots), region, (), BOOL)
            captured |= {a: None for t in inner.tensors for a in _inputs(t) if a.block is not inner}
        region.captured, program.block = list(captured), block
    block.tensors = _reads_first(block)


def _inputs(tensor: Tensor) -> Sequence[Tensor]:
    return (*tensor.args, *tensor.attr.captured) if tensor.op == "region" else tensor.args


def overwritten(tensor: Tensor) -> Sequence[Tensor]:
    """Return the arguments whose buffers a tensor takes over, if nothing reads them afterwards."""
    if tensor.op in ("update", "scatter"):
        return tensor.args[:1]
    return tensor.args[1:] if tensor.op == "region" else tensor.args if tensor.op == "yield" else ()


def _overwritten_within(tensor: Tensor) -> list[Tensor]:
    found = [array for array in overwritten(tensor) if array.size > UNROLLED]
    if tensor.op == "region" and not tensor.attr.is_loop:
        inside = (t for side in tensor.attr.blocks for t in side.tensors)
        found += [array for t in inside for array in _overwritten_within(t)]
    return found


def _reads_first(block: Block) -> list[Tensor]:
    readers: dict[Tensor, list[Tensor]] = defaultdict(list)
    for tensor in block.tensors:
        for array in _inputs(tensor):
            readers[array].append(tensor)
            if array.op in ("view", "reshape"):
                readers[array.args[0]].append(tensor)
    done: dict[Tensor, None] = {}
    waiting: set[Tensor] = set()

    def missing(reader: Tensor) -> list[Tensor]:
        """List what has to be added for a reader, or nothing if it needs a write that waits."""
        found, seen = [reader], {reader}
        for tensor in found:
            if tensor in waiting:
                return []
            checks = block.effects if tensor.op in _RESTS_ON_CHECKS else ()
            for source in *_inputs(tensor), *(c for c in checks if c.position < tensor.position):
                if source.block is block and source not in done and source not in seen:
                    seen.add(source)
                    found.append(source)
        return sorted(found, key=lambda tensor: tensor.position)

    def add(tensor: Tensor) -> None:
        if tensor in done:
            return
        if block.parent or tensor.op == "region":
            waiting.add(tensor)
            for array in _overwritten_within(tensor):
                for reader in readers[array]:
                    for earlier in () if reader in done else missing(reader):
                        add(earlier)
            waiting.remove(tensor)
        done[tensor] = None

    for tensor in block.tensors:
        add(tensor)
    return list(done)
