"""Which tensors get a buffer, and which are computed where they are used."""

from collections.abc import Sequence
from math import prod

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.kernels import COSTS
from lazyad.compiler.ir.tensors import Program, Tensor

#: What a user of a tensor may demand of it.
IN_MEMORY, IN_C_ORDER = 1, 2
#: Axes up to this length are written out, not looped over.
SHORT = 4

_GIVEN = frozenset({"input", "constant", "result"})
_ALWAYS_STORED = frozenset({"scan", "scatter", "check", "library", "python", "begin", "end"})
_FREE = frozenset({"scalar", "empty", "view", "reshape"})
_NOTHING: frozenset[Tensor] = frozenset()
# Below this size a stored value stays in the cache, and is cheaper to load than to recompute.
_RECOMPUTE_BYTES = 1 << 15
_RECOMPUTE_COST = 8
_FAR = 16
_MOST_READS = 5
_DEEPEST = 24
_COSTLIEST = 400
_MOST_PIECES = 5


def place(program: Program, outputs: Sequence[Tensor]) -> list[Tensor]:
    """Return the tensors that need a buffer or a step of their own, in order."""
    for tensor in (*outputs, *program.effects):
        tensor.uses += 1
        tensor.demand = IN_C_ORDER
    live = _count_uses(program.tensors)
    for tensor in live:
        if tensor.op == "update":
            tensor.in_place = not _is_cheaper_rebuilt(tensor)
        _decide(tensor)
    _find_last_reads(live, outputs)
    return [tensor for tensor in live if tensor.stored]


def _count_uses(tensors: Sequence[Tensor]) -> list[Tensor]:
    live = []
    for tensor in reversed(tensors):
        if not tensor.uses:
            continue
        live.append(tensor)
        op, args = tensor.op, tensor.args
        if op == "view":
            args[0].uses += tensor.uses
            args[0].last_use = max(args[0].last_use, tensor.last_use)
            args[0].repeated |= tensor.repeated or _repeats(tensor)
            continue
        for arg in args if len(args) < 2 else set(args):
            arg.uses += 1
            arg.last_use = arg.last_use or tensor.position
        if op in ("reshape", "python"):
            for arg in args:
                arg.demand = IN_C_ORDER
        elif op == "scan" and tensor.size >= _RECOMPUTE_BYTES:  # a scan may run one lane at a time
            source = args[0].args[0] if args[0].op == "view" else args[0]
            source.repeated = True
        elif op == "begin":
            for array, _ in tensor.attr.streams:
                array.demand = IN_C_ORDER
        elif op == "end":
            for arg in args:
                arg.repeated = True
        elif op == "gather":
            args[0].demand = args[0].demand or IN_MEMORY
        elif op == "library":
            for parameter in tensor.attr.parameters:
                if parameter[0] == "read":
                    args[parameter[1]].demand = IN_C_ORDER
    return live[::-1]


def _repeats(view: Tensor) -> bool:
    return view.size > view.args[0].size or bool(affine.ignored_axes(view.attr, view.shape))


def _is_cheaper_rebuilt(update: Tensor) -> bool:
    """Tell whether to choose between the old and the new value at every element of the array."""
    base, value = update.args
    # A kernel tests positions as 32-bit integers.
    if not 4 * SHORT < update.size < 1 << 30 or not affine.is_box(update.attr[0]):
        return False
    if 4 * value.size >= 3 * update.size:
        return True
    # A thin edge is cheap to add to a pass that is made anyway, but not worth a pass.
    pieces, inner = 1, base
    while inner.op == "update" and not inner.stored and pieces <= _MOST_PIECES:
        pieces, inner = pieces + 1, inner.args[0]
    is_pending = not base.stored and base.op not in _FREE
    return (
        is_pending and 4 * value.size < update.size and value.cost <= 2 and pieces <= _MOST_PIECES
    )


def _decide(tensor: Tensor) -> None:
    op = tensor.op
    cost, depth, reads = COSTS.get(op, 1), 0, _NOTHING
    for arg in (
        tensor.args
        if len(tensor.args) != 2 or tensor.args[0] is not tensor.args[1]
        else tensor.args[:1]
    ):
        cost += arg.cost
        depth = max(depth, arg.depth)
        reads |= arg.reads
    if op in _FREE:
        cost -= 1
        stored = bool(tensor.demand)
    else:
        depth += 1
        if op == "reduce":
            terms = prod(tensor.args[0].shape[axis] for axis in tensor.attr[1])
            cost *= terms
            stored = terms > SHORT or _has_to_be_kept(tensor, cost, depth, reads)
        else:
            tensor.in_place |= op == "scatter"
            stored = op in _GIVEN or op in _ALWAYS_STORED or tensor.in_place
            stored = stored or _has_to_be_kept(tensor, cost, depth, reads)
    tensor.stored = stored
    if stored:
        # Only large tensors are ever recomputed, so only large reads need counting.
        is_large = tensor.size * tensor.dtype.itemsize * 8 >= _RECOMPUTE_BYTES
        cost, depth, reads = 0, 0, frozenset([tensor]) if is_large else _NOTHING
    tensor.cost, tensor.depth, tensor.reads = cost, depth, reads


def _has_to_be_kept(tensor: Tensor, cost: int, depth: int, reads: frozenset[Tensor]) -> bool:
    if tensor.op == "copy" and tensor.attr:  # made in order to be stored
        return True
    if tensor.demand or tensor.repeated or depth > _DEEPEST or cost > _COSTLIEST:
        return True
    size = tensor.size * tensor.dtype.itemsize
    if tensor.uses == 1:
        # Put off for long, as in a sum over a loop's steps, it would keep all that it reads alive.
        is_near = tensor.last_use - tensor.position < _FAR and len(reads) <= _MOST_READS
        if size < _RECOMPUTE_BYTES or is_near:
            return False
    elif size < _RECOMPUTE_BYTES or cost > _RECOMPUTE_COST:
        return True
    return 2 * sum(read.size * read.dtype.itemsize for read in reads) > 3 * size


def _find_last_reads(live: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
    """Find the position of the last step that reads each tensor, not counting its overwriting."""
    for tensor in outputs:
        tensor.last_read = live[-1].position + 1
    for tensor in reversed(live):
        moment = tensor.position if tensor.stored else tensor.last_read
        overwritten = len(tensor.attr.carried) if tensor.op == "begin" else tensor.in_place
        for k, arg in enumerate(tensor.args):
            read = moment - 1 if k < overwritten and arg.stored else moment
            if read > arg.last_read:
                arg.last_read = read
