"""Which tensors get a buffer, and which are computed where they are used."""

from bisect import bisect_right
from collections import defaultdict
from collections.abc import Iterable, Sequence
from math import inf, prod

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.kernels import COSTS, ELEMENTWISE
from lazyad.compiler.ir.tensors import FREE, SHORT, UNROLLED, Block, Program, Tensor, is_uniform
from lazyad.compiler.passes.scheduling import overwritten, schedule

#: What a user of a tensor may demand of it.
IN_MEMORY, IN_C_ORDER = 1, 2

_READ_ONLY = frozenset({"input", "constant"})
_GIVEN = _READ_ONLY | {"result", "parameter", "outcome"}
_ALWAYS_STORED = frozenset({"scan", "scatter", "check", "library", "python", "region", "yield"})
_NOTHING: frozenset[Tensor] = frozenset()
# Below this size a stored value stays in the cache, and is cheaper to load than to recompute.
_RECOMPUTE_BYTES = 1 << 15
_RECOMPUTE_COST = 8
_FAR = 16
_MOST_READS = 5
_DEEPEST = 24
_COSTLIEST = 400
_MOST_PIECES = 5


def place(program: Program, outputs: Sequence[Tensor]) -> None:
    """Mark as `stored` the tensors that need a buffer or a step of their own."""
    tensors = schedule(program, outputs)
    for tensor in (*outputs, *program.block.effects):
        tensor.uses += 1
        tensor.demand = IN_C_ORDER
    writes: dict[Tensor, list[int]] = defaultdict(list)
    for tensor in tensors:
        if tensor.block.parent or tensor.op == "region":
            tensor.uses += tensor.op in ("check", "python", "region", "yield", "parameter")
            for array in overwritten(tensor):
                if array.size > UNROLLED and not _covers_most(tensor):
                    writes[array].append(tensor.position)
    for tensor in _count_uses(tensors):
        if tensor.op == "update":
            tensor.in_place = not _is_cheaper_rebuilt(tensor)
        tensor.expires = _expiry(tensor, writes) if writes else inf
        _decide(tensor)
    _find_donations(program.block, set(outputs))


def _expiry(tensor: Tensor, writes: dict[Tensor, list[int]]) -> float:
    expires = inf
    for arg in tensor.args:
        later = writes.get(arg, ())
        k = bisect_right(later, tensor.position)
        expires = min(expires, later[k] if k < len(later) else inf, arg.expires)
    return expires


def _count_uses(tensors: Sequence[Tensor]) -> list[Tensor]:
    live = []
    for tensor in reversed(tensors):
        if not tensor.uses:
            continue
        live.append(tensor)
        op, args = tensor.op, tensor.args
        if tensor.block.loops:
            for arg in args:
                arg.repeated |= arg.block.loops < tensor.block.loops
        if op == "view":
            args[0].uses += tensor.uses
            args[0].last_use = max(args[0].last_use, tensor.last_use)
            args[0].repeated |= tensor.repeated or _repeats(tensor)
            continue
        for arg in args if len(args) < 2 else set(args):
            arg.uses += 1
            arg.last_use = max(arg.last_use, tensor.position)
        if op in ("reshape", "python"):
            for arg in args:
                arg.demand = IN_C_ORDER
        elif op == "scan" and tensor.size >= _RECOMPUTE_BYTES:  # a scan may run one lane at a time
            source = args[0].args[0] if args[0].op == "view" else args[0]
            source.repeated = True
        elif (op == "region" and args[0].op != "scalar") or (
            op == "gather" and args[0].op != "reshape"  # that is read from its own argument
        ):
            args[0].demand = args[0].demand or IN_MEMORY
        elif op == "library":
            for parameter in tensor.attr.parameters:
                if parameter[0] == "read":
                    args[parameter[1]].demand = IN_C_ORDER
    return live[::-1]


def _repeats(view: Tensor) -> bool:
    return view.size > view.args[0].size or bool(affine.ignored_axes(view.attr, view.shape))


def _can_be_rebuilt(tensor: Tensor) -> bool:
    # A kernel tests positions as 32-bit integers.
    is_sized = UNROLLED < tensor.size < 1 << 30
    return tensor.op == "update" and is_sized and affine.is_box(tensor.attr[0])


def _covers_most(tensor: Tensor) -> bool:
    return _can_be_rebuilt(tensor) and 4 * tensor.args[1].size >= 3 * tensor.size


def _is_cheaper_rebuilt(update: Tensor) -> bool:
    """Tell whether to choose between the old and the new value at every element of the array."""
    base, value = update.args
    if not _can_be_rebuilt(update) or _covers_most(update):
        return _can_be_rebuilt(update)
    if _may_stay_in_place(base):
        return False
    # A thin edge is cheap to add to a pass that is made anyway, but not worth a pass.
    pieces, inner = 1, base
    while inner.op == "update" and not inner.stored and pieces <= _MOST_PIECES:
        pieces, inner = pieces + 1, inner.args[0]
    is_pending = not base.stored and base.op not in FREE
    return (
        is_pending and 4 * value.size < update.size and value.cost <= 2 and pieces <= _MOST_PIECES
    )


def _may_stay_in_place(update: Tensor) -> bool:
    """Tell whether each element of a loop's update needs no old element but the one it replaces.

    It is then best made in place, if its base is dead: that keeps one array less in the cache.
    """
    if update.op != "update" or not update.block.loops or not update.args[0].stored:
        return False
    (base, value), region = update.args, update.attr[0]
    seen, pending = {value}, [value]
    for tensor in pending:
        if tensor is base:
            return False
        if tensor.stored or (
            tensor.op == "view" and (tensor.args[0], tensor.attr) == (base, region)
        ):
            continue
        if tensor.op in ELEMENTWISE or tensor.op in ("where", "cast"):
            pending += set(tensor.args) - seen
            seen.update(tensor.args)
        elif base in _loaded([tensor]):
            return False
    return True


def _is_row(tensor: Tensor) -> bool:
    """Tell whether a loop reads a contiguous part of an array, such as a step's part of a tape."""
    if tensor.op != "gather" or not tensor.block.loops or tensor.size <= UNROLLED:
        return False
    source, *positions = tensor.args
    is_dense = source.op != "input" or source.attr.is_dense
    return is_dense and tensor.attr[0][-1][-1] == 1 and all(map(is_uniform, positions))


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
    if _is_row(tensor):  # it is as quick to read where it lies
        stored = bool(tensor.demand) or tensor.last_use >= tensor.expires
        cost, reads = 0, frozenset([tensor]) if reads else _NOTHING
    elif op in FREE:
        cost -= 1
        is_small_part = op == "view" and 2 * tensor.size < tensor.args[0].size
        stored = bool(tensor.demand) or (is_small_part and tensor.last_use >= tensor.expires)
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
        tensor.expires = inf
    tensor.cost, tensor.depth, tensor.reads = cost, depth, reads


def _has_to_be_kept(tensor: Tensor, cost: int, depth: int, reads: frozenset[Tensor]) -> bool:
    if tensor.op == "copy" and tensor.attr:  # made in order to be stored
        return True
    if tensor.last_use >= tensor.expires:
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


def _loaded(tensors: Iterable[Tensor]) -> set[Tensor]:
    """Return the stored tensors that are read to get these."""
    seen = set(tensors)
    pending = list(seen)
    for tensor in pending:
        for arg in () if tensor.stored else tensor.args:
            if arg not in seen:
                seen.add(arg)
                pending.append(arg)
    return {tensor for tensor in pending if tensor.stored}


def _find_donations(block: Block, live: set[Tensor]) -> None:
    """Walk a block backwards. `live` holds the tensors whose buffers are still to be read."""
    for tensor in reversed(block.tensors):
        if not tensor.stored:
            continue
        if tensor.op == "region":
            region = tensor.attr
            inside = _loaded([region.head, *region.captured])
            # Only one side of a branch runs, but a loop's next step reads everything again.
            if region.is_loop:
                live |= inside
            for inner in region.blocks:
                _find_donations(inner, set(live))
            live |= inside
        elif not tensor.in_place and _may_stay_in_place(tensor) and tensor.args[0] not in live:
            tensor.in_place = tensor.args[0].op not in _READ_ONLY
        elif tensor.in_place:
            live |= _loaded(tensor.args[1:])
        loaded = _loaded(tensor.args)
        # In a loop, an array that is computed point by point may take the place of an operand.
        is_pointwise = block.loops and not tensor.in_place and tensor.op not in _ALWAYS_STORED
        offered = sorted(loaded, key=lambda t: t.position) if is_pointwise else overwritten(tensor)
        tensor.donated = [
            arg for arg in offered if arg.stored and arg not in live and arg.op not in _READ_ONLY
        ]
        live |= loaded
        live.discard(tensor)
