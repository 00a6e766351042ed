"""Getting back the earlier contents of an array that a loop writes to bit by bit.

A history is the chain of versions of one carried array, from the start of a step to its end and
through the loops and branches inside, in which each version comes from the last by a small write.
The reversed loop can carry that array too. It starts from the last version and undoes each write
with the elements that were overwritten, which are all that has to be stored.
"""

from collections.abc import Container, Iterator
from typing import NamedTuple

from lazyad.graph.record import apply
from lazyad.ops.control.blocks import Block, Op, Var, rename
from lazyad.ops.control.simplifying import SMALL
from lazyad.ops.indexing import GETITEM, SETITEM


class History(NamedTuple):
    #: The array as the outermost loop leaves it.
    last: Var
    #: Each version inside that loop, and the op of its block that makes the next one, if any.
    versions: dict[Var, Op | None]


class _Link(NamedTuple):
    op: Op
    before: Var
    after: Var


def _written_part(write: Op, block: Block) -> Var:
    array, _, *arrays = write.inputs
    return block.compute(lambda *given: apply(GETITEM, given, write.params), array, *arrays)


def _trace(block: Block, end: Var, opaque: Container[Op], links: list[_Link]) -> Var | None:
    """Follow writes back from `end` to a variable that no op of the block makes."""
    own = set(block.ops)
    while (op := end.op) is not None and op in own:
        before: Var | None = op.inputs[0]
        if op in opaque:
            return None
        if op.blocks:
            k = op.outputs.index(end)
            starts = {_trace(inner, inner.results[k], opaque, links) for inner in op.blocks}
            if op.is_loop:
                before = op.inputs[k] if starts == {op.blocks[0].parameters[k]} else None
            else:
                before = starts.pop() if len(starts) == 1 else None
        elif op.operator.family == "write":
            before = before if 2 * _written_part(op, Block()).size <= end.size else None
        elif op.operator.family != "identity":
            return None
        if before is None:
            return None
        links.append(_Link(op, before, end))
        end = before
    return end


def _separate_sides(links: list[_Link]) -> None:
    """Give each side of a branch its own name for the array, so that a version has one block."""
    for link in reversed(links):
        if link.op.blocks and not link.op.is_loop:
            for side in link.op.blocks:
                k = link.op.outputs.index(link.after)
                before = _trace(side, side.results[k], (), [])
                assert before is not None
                own, start = before.like(), Block()
                rename(side, {before: own})
                start.bind(own, before)
                side.ops[:0] = start.ops


def find_histories(region: Op, opaque: Container[Op]) -> Iterator[History]:
    """Find the histories in a region, each as long as it can be. None enters an `opaque` op."""
    taken: set[Var] = set()
    pending = [region]
    while pending:
        op = pending.pop()
        pending += [o for block in op.blocks for o in block.ops if o.blocks and o not in opaque]
        body = op.blocks[0]
        for first, end, last in zip(body.parameters, body.results, op.outputs):
            links: list[_Link] = []
            if last in taken or last.size <= SMALL or _trace(body, end, opaque, links) is not first:
                continue
            _separate_sides(links)
            links.clear()
            _trace(body, end, opaque, links)
            versions: dict[Var, Op | None] = dict.fromkeys([first, *(k.after for k in links)])
            for link in links:  # a region comes after the links inside it
                versions[link.before] = link.op
                if link.op.is_loop:
                    k = link.op.outputs.index(link.after)
                    versions.setdefault(link.op.blocks[0].parameters[k])
            if taken.isdisjoint(versions):
                taken.update(versions)
                yield History(last, versions)


def undo(write: Op, after: Var, forward: Block, backward: Block) -> Var:
    """Return the array as it was before a write. `forward` gets the read of what is lost."""
    if write.operator.family == "identity":
        return after
    lost = _written_part(write, forward)
    return backward.add(SETITEM, [after, lost, *write.inputs[2:]], after.form, write.params)
