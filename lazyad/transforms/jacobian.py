"""Jacobians and Hessians, from a batch of seeds pushed forwards or pulled back.

The seeds of a small Jacobian are the basis vectors. For a large one the graph is first asked which
entries can be other than zero, and one seed then serves many columns or rows: see sparsity/.
"""

import os
from collections.abc import Callable, Sequence
from functools import partial, wraps
from itertools import accumulate, pairwise
from math import inf, prod
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np

from lazyad.errors import LazyadError, UnsupportedError, located
from lazyad.graph.arrays import stand_in
from lazyad.graph.collector import with_young_collections
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.record import call
from lazyad.graph.state import local, modes, restoring_modes
from lazyad.graph.trees import unflatten
from lazyad.ops.indexing import ARRAY, SET_DISTINCT
from lazyad.transforms.grad import as_positions
from lazyad.transforms.linearize import pushforward
from lazyad.transforms.sparsity.colouring import Colouring, coloured, fewest_seeds
from lazyad.transforms.sparsity.matrices import as_matrix, is_compressed
from lazyad.transforms.sparsity.patterns import find_pattern
from lazyad.transforms.sparsity.sets import TooCostly
from lazyad.transforms.tape import Tape, _is_large
from lazyad.transforms.transformed import transform
from lazyad.transforms.vmap import on_batches

Function = Callable[..., Any]
Blocks = list[list[Any]]
# The seeds are cut into batches whose intermediates have about this many elements in all.
_BATCH_ELEMENTS = 1 << 27
# A dense Jacobian is coloured from this many rows and columns on, if that promises to divide its
# seeds by `_LEAST_SAVING`.
_WORTH_COLOURING, _LEAST_SAVING = 256, 4
# What the search for a pattern may cost: in any case, for each element of the dense Jacobian's
# tangents, and for each multiplication that factorising the dense Jacobian would take.
_LEAST_EFFORT, _EFFORT_PER_TANGENT, _EFFORT_PER_SOLVE = 100_000, 0.2, 0.01
# In entries: the largest Jacobian that stays dense when the choice is left open.
_LARGEST_DENSE = 1 << 24
# The memory that finding, colouring and computing a sparse Jacobian take.
_BYTES_PER_ENTRY = 128
#: The latest colouring of each function, which serves for as long as its pattern stays the same.
_colourings: WeakKeyDictionary[Any, Colouring] = WeakKeyDictionary()


class TooLargeError(LazyadError, MemoryError):
    """A result could not fit in this machine's memory."""


def _size(nodes: Sequence[Node]) -> int:
    return sum(prod(node.shape) for node in nodes)


def _spans(nodes: Sequence[Node]) -> list[tuple[int, int]]:
    return list(pairwise(accumulate((prod(node.shape) for node in nodes), initial=0)))


def _memory() -> int:
    has_sysconf = hasattr(os, "sysconf")
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") if has_sysconf else 1 << 40


def _check_size(tape: Tape) -> None:
    rows, columns = _size(tape.outputs), _size(tape.inputs)
    needed = rows * columns * max((node.dtype.itemsize for node in tape.inputs), default=0)
    if needed > _memory():
        raise TooLargeError(
            located(
                f"a {rows} x {columns} Jacobian needs {needed / 1e9:,.1f} GB, and this machine has "
                f"{_memory() / 1e9:,.1f} GB",
                "If most of it is zero, pass sparse=True. Or use its products with vectors "
                "instead: jvp, vjp or hvp.",
            )
        )


def _graph_size(tape: Tape) -> int:
    graph = ancestors(tape.outputs, lambda node: node.active)
    return max(_size([node for node in graph if type(node.shape) is tuple]), 1)


def _batch_width(tape: Tape) -> int:
    return max(1, _BATCH_ELEMENTS // _graph_size(tape))


def _block_dtype(y: Node, x: Node) -> Any:
    return np.result_type(x.dtype, 1j if y.dtype.kind == "c" else 1)


def _may_pull(tape: Tape) -> bool:
    return all(node.dtype.kind == "f" for node in tape.outputs)


def _images(linear: Function, ends: Sequence[Node], width: int, colours: Any = None) -> list[Any]:
    """For each result of a linear map, stack the images of the seeds at its ends.

    A seed is 1 at the elements of one colour. By default each element has a colour of its own.
    """
    batches, spans = [], _spans(ends)
    total = _size(ends) if colours is None else int(colours.max()) + 1
    for first in range(0, max(total, 1), width):
        count = min(width, total - first)
        seeds = [
            (
                np.eye(count, stop - start, first - start, end.dtype)
                if colours is None
                else np.arange(first, first + count)[:, None] == colours[start:stop]
            ).reshape(count, *end.shape)
            for end, (start, stop) in zip(ends, spans)
        ]
        batches.append(on_batches(linear, seeds, count))
    return batches[0] if len(batches) == 1 else [np.concatenate(parts) for parts in zip(*batches)]


def _on_masks(linear: Function, ends: Sequence[Node], unfolded: Source | None, masks: Any) -> Any:
    """Compiled code reads a mask more quickly than the numbers that it would be folded into."""
    ones = (wrap(leaf(end.dtype.type(1), unfolded)) for end in ends)
    return linear([np.where(mask, one, 0) for mask, one in zip(masks, ones)])


def _dense_blocks(tape: Tape) -> Blocks:
    """Return the block of each output and input, by whichever direction has the smaller basis."""
    inputs, outputs, width = tape.inputs, tape.outputs, _batch_width(tape)
    if _size(inputs) < _size(outputs) or not _may_pull(tape):
        images = _images(pushforward(tape), inputs, width)
        blocks = [[np.moveaxis(x[i:j], 0, -1) for i, j in _spans(inputs)] for x in images]
    else:
        images = _images(tape.pull, outputs, width)
        blocks = [[x[i:j] for x in images] for i, j in _spans(outputs)]
    return [
        [
            np.reshape(block, y.shape + x.shape).astype(_block_dtype(y, x), copy=False)
            for block, x in zip(row, inputs)
        ]
        for row, y in zip(blocks, outputs)
    ]


def _colouring(tape: Tape, owner: Any, effort: float, *, is_tight: bool) -> Colouring | None:
    """Colour the Jacobian. If the effort is limited, do so only where it saves time."""
    rows, columns = _size(tape.outputs), _size(tape.inputs)
    basis, is_needed = min(rows, columns), effort == inf
    try:
        pattern, has_user_rules = find_pattern(
            tape.inputs,
            tape.outputs,
            tape.level.bit,
            room=_memory() // _BYTES_PER_ENTRY,
            most_entries=inf if is_needed else rows * columns / _LEAST_SAVING,
            effort=_LEAST_EFFORT + effort,
            is_tight=is_tight,
        )
    except TooCostly:
        return None
    known, may_pull = _colourings.get(owner), _may_pull(tape)
    may_push = not (has_user_rules and may_pull and rows <= columns)
    is_allowed = known and (may_push or not known.tangents) and (may_pull or not known.cotangents)
    if known is None or not (is_allowed and known.pattern.equals(pattern)):
        if not is_needed and _LEAST_SAVING * fewest_seeds(pattern) > basis:
            return None
        known = _colourings[owner] = coloured(pattern, may_push=may_push, may_pull=may_pull)
    return known if is_needed or known.tangents + known.cotangents < basis else None


def _compressed(tape: Tape, colouring: Colouring) -> Any:
    """Return the images of all the seeds as one vector, to which the colouring's places refer."""
    width, parts, scope = _batch_width(tape), [], local.state.scope
    unfolded = Source(may_share=False) if scope and scope.is_staging else None
    try:
        for linear, ends, count, colours in [
            (pushforward(tape), tape.inputs, colouring.tangents, colouring.of_columns),
            (tape.pull, tape.outputs, colouring.cotangents, colouring.of_rows),
        ]:
            if count:
                found = _images(partial(_on_masks, linear, ends, unfolded), ends, width, colours)
                rows = [image.reshape(count, -1) for image in found]
                parts.append((rows[0] if len(rows) == 1 else np.concatenate(rows, 1)).ravel())
    finally:
        if unfolded:
            unfolded.close()
    return parts[0] if len(parts) == 1 else np.concatenate([*parts, np.zeros(0)])


def _coloured_blocks(tape: Tape, colouring: Colouring, *, sparse: bool) -> Blocks:
    compressed = _compressed(tape, colouring)

    def block(y: Node, rows: tuple[int, int], x: Node, columns: tuple[int, int]) -> Any:
        pattern, chosen = colouring.pattern.part(rows, columns)
        entries = compressed[colouring.places[chosen]].astype(_block_dtype(y, x), copy=False)
        if sparse:
            return as_matrix(entries, pattern)
        places = pattern.rows() * pattern.shape[1] + pattern.indices
        zeros = stand_in((prod(pattern.shape),), entries.dtype)
        zeros = wrap(leaf(zeros)) if isinstance(entries, ArrayNode) else np.zeros_like(zeros)
        return call(SET_DISTINCT, zeros, entries, places, index=(ARRAY,)).reshape(y.shape + x.shape)

    inputs = list(zip(tape.inputs, _spans(tape.inputs)))
    return [[block(*y, *x) for x in inputs] for y in zip(tape.outputs, _spans(tape.outputs))]


def _blocks(tape: Tape, owner: Any, sparse: bool | None) -> Blocks:
    ends = *tape.inputs, *tape.outputs
    if any(node.dtype.kind == "c" for node in tape.inputs):
        raise UnsupportedError(
            located("a Jacobian needs real arguments", "Pass the real and imaginary parts apart.")
        )
    rows, columns = _size(tape.outputs), _size(tape.inputs)
    is_on_host = not any(node.device for node in ends)
    if sparse and not is_on_host:
        cause = "a sparse Jacobian is one of SciPy's matrices, which cannot be on a GPU"
        raise UnsupportedError(located(cause, "Pass NumPy's arrays, or use jvp or vjp."))
    basis = min(rows, columns)
    is_wide = is_on_host and basis >= _WORTH_COLOURING
    if sparse or (sparse is None and is_wide and rows * columns > _LARGEST_DENSE):
        is_needed = sparse or 8 * rows * columns > _memory()
        effort = inf if is_needed else rows * columns * basis * _EFFORT_PER_SOLVE
        if colouring := _colouring(tape, owner, effort, is_tight=True):
            return _coloured_blocks(tape, colouring, sparse=True)
        if is_needed:
            cause = f"too much of this {rows} x {columns} Jacobian may be other than zero to store"
            remedy = "Use its products with vectors instead: jvp, vjp or hvp."
            raise TooLargeError(located(cause, remedy))
        is_wide = False
    _check_size(tape)
    if is_wide:
        effort = basis * _graph_size(tape) * _EFFORT_PER_TANGENT
        if colouring := _colouring(tape, owner, effort, is_tight=False):
            return _coloured_blocks(tape, colouring, sparse=False)
    return _dense_blocks(tape)


@transform
def jacobian(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: bool | None = False,
) -> Function:
    """Return a function that gives `fun`'s Jacobian: the output's axes, then the argument's.

    With `sparse=True` it is a SciPy CSR array, from the flattened argument to the flattened output.
    With `sparse=None` it is such an array only if it is very large and mostly zero.
    """
    positions, several = as_positions(argnums)

    @wraps(fun)
    @with_young_collections
    @restoring_modes
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        tape = Tape(fun, positions, has_aux, list(args), kwargs)
        # In a trace, the plan will compute the tangents, and NumPy need not.
        scope = local.state.scope
        with modes(lazy=bool(scope and scope.is_staging) and _is_large(tape.outputs)):
            blocks = _blocks(tape, derivatives, sparse)
        rows = [unflatten(tape.input_outline, row) for row in blocks]
        found = unflatten(tape.output_outline, [row if several else row[0] for row in rows])
        tape.keep([[x.data if is_compressed(x) else x for x in row] for row in blocks])
        result = (found, tape.aux()) if has_aux else found
        tape.release()
        return result

    return derivatives


@transform
def hessian(
    fun: Function,
    argnums: int | Sequence[int] = 0,
    has_aux: bool = False,
    *,
    sparse: bool | None = False,
) -> Function:
    """Return a function that gives the Jacobian of `fun`'s Jacobian."""
    return jacobian(jacobian(fun, argnums, has_aux), argnums, has_aux, sparse=sparse)
