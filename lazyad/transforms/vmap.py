"""`vmap`: what a loop over the examples gives, computed on all of them at once where it can be.

The function runs on the first example, and the graph that this leaves is made again on batches.
That stands for the loop only if each example would have made the same calls. If Python read a value
that differs between them, if the call was impure, or if any example raises, the other examples
run one by one.
"""

from collections.abc import Callable, Sequence
from functools import wraps
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index

from lazyad.errors import Refusal, located
from lazyad.frontend import purity, scoped
from lazyad.frontend.session import session
from lazyad.graph.arrays import as_numeric
from lazyad.graph.escapes import make_escapes_constant
from lazyad.graph.handles import ArrayNode, as_operand, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.rewriting import dependents, rewrite
from lazyad.graph.state import Scope, local, modes, restoring_modes
from lazyad.graph.sweep import differentiated
from lazyad.graph.transfers import moved
from lazyad.graph.trees import Outline, flatten, leaves_like, spread_prefix, unflatten
from lazyad.ops.aliasing import node_of
from lazyad.ops.batching import Operand, batched
from lazyad.transforms.borrowing import BorrowedArrays
from lazyad.transforms.tape import outside
from lazyad.transforms.transformed import transform

Function = Callable[..., Any]
OnExample = Callable[[Sequence[Any]], Any]


def _first(batch: Any, level: Source) -> Any:
    """Return the first example as an input of this level. An empty batch has a made-up one."""
    if len(batch):
        example = batch[0]
    else:
        example = moved(np.ones(batch.shape[1:], batch.dtype)[()], batch.node.device)
    example = differentiated(example, level)
    example.node.active &= ~level.bit
    return example


def _unbatched(node: Node) -> Operand:
    return Operand(as_operand(node), False)


class _FirstExample:
    """The call on the first example, and whether its graph can stand for the others."""

    def __init__(self, fun: OnExample, batches: Sequence[Any], scope: Scope) -> None:
        self.level, self.scope = Source(may_share=False), scope
        kept, known, draws = scope.keeps_effects, len(scope.effects), scope.draw_count
        try:
            scope.keeps_effects = True
            examples = [_first(batch, self.level) for batch in batches]
            self.given = {x.node: Operand(batch, True) for x, batch in zip(examples, batches)}
            leaves, self.outline = flatten(fun(examples))
            self.roots = [node_of(item) for item in leaves]
        finally:
            scope.keeps_effects, self.effects = kept, scope.effects[known:]
            if not kept:
                del scope.effects[known:]
            self.level.close()
        self.has_drawn = scope.draw_count > draws

    def on_all(self, size: int) -> list[Operand] | None:
        """Make the same calls on the batches, unless some example would have gone another way."""
        guards, effects = self.scope.guards, len(self.scope.effects)
        order = dependents([*self.roots, *self.effects, *guards], self.given)
        if any(node.is_guard for node in order):
            return None

        def step(node: Node, operands: list[Operand]) -> Operand:
            return Operand(batched(node, operands, size), True)

        try:
            return rewrite(self.roots, self.given, step, _unbatched, order)
        except Refusal:
            raise
        except Exception:
            # The loop shows whether the function handles it, or else raises it where it belongs.
            self.scope.guards = guards
            del self.scope.effects[effects:]
            return None


def _one_by_one(
    fun: OnExample,
    batches: Sequence[Any],
    size: int,
    first: Sequence[Node] | None,
    outline: Outline,
) -> tuple[list[list[Node]], Outline]:
    """Return the results of each example. Those of the first may be known."""
    rows = [] if first is None else [list(first)]
    for k in range(len(rows), size):
        result = fun([batch[k].copy() for batch in batches])
        outline = outline if rows else flatten(result)[1]
        if (leaves := leaves_like(result, outline)) is None:
            cause = f"the results of examples 0 and {k} are nested differently"
            raise ValueError(located(cause, "Return the same containers for every example."))
        rows.append(list(map(node_of, leaves)))
        for node in rows[-1]:
            node.is_donatable = False  # the next example may write to the same array
    return rows, outline


def _stacked(column: Sequence[Node], size: int, is_shared: bool) -> Operand:
    arrays = list(map(wrap, column))
    if not size:
        return Operand(np.empty((0, *column[0].shape), column[0].dtype), True)
    if is_shared and all(x.node is column[0] or np.array_equal(x, arrays[0]) for x in arrays):
        return _unbatched(column[0])
    return Operand(np.stack(arrays), True)


def _mapped(
    fun: OnExample,
    batches: Sequence[Any],
    size: int,
    out_axes: Any,
    shared: Sequence[Any],
    borrowings: BorrowedArrays,
) -> tuple[list[Any], Outline]:
    scope, first, failure = local.state.scope, None, None
    assert scope is not None
    watches = session.watches
    try:
        with purity() as watch:
            watch.reach([x for x in shared if not isinstance(x, ArrayNode)], "an argument")
            try:
                first = _FirstExample(fun, batches, scope)
            except TypeError as error:
                failure = error
    finally:
        session.watches = watches  # Ctrl-C may skip the exit of the `with`
    has_effect = watch.obstacle or watch.has_output
    is_pure = not has_effect and all(array.node is node for _, array, node in borrowings)
    if failure is not None:
        # Compiled code, such as a generator that is seeded by the example, may take only numbers.
        if not (is_pure and size) or any(batch.node.sources & ledger.live for batch in batches):
            raise failure
        failure = None
    operands = None
    if first is not None and (not size or (is_pure and not first.has_drawn)):
        operands, outline = first.on_all(size), first.outline
    if operands is None:
        known = (None, None) if first is None else (first.roots, first.outline)
        for node in known[0] or ():
            node.is_donatable = False
        rows, outline = _one_by_one(fun, batches, size, *known)
        axes = spread_prefix(out_axes, outline, "out_axes")
        operands = [_stacked(column, size, axis is None) for column, axis in zip(zip(*rows), axes)]
    results = []
    for operand, axis in zip(operands, spread_prefix(out_axes, outline, "out_axes")):
        if axis is None and operand.is_batched:
            raise ValueError("out_axes is None for a result that differs between examples")
        results.append(operand.array if axis is None else _along(operand, size, axis))
    return results, outline


def _along(operand: Operand, size: int, axis: int) -> Any:
    return np.copy(np.moveaxis(operand.full(size), 0, axis))


def on_batches(fun: OnExample, arrays: Sequence[Any], size: int) -> list[Any]:
    """Map one of lazyad's own pure functions, which gives a list, along the first axis."""
    scope = local.state.scope or Scope(frees_dead=True)
    with modes(lazy=local.state.lazy and scope.is_staging, scope=scope):
        batches = [wrap(leaf(array)) for array in arrays]
        first = _FirstExample(fun, batches, scope)
        if (operands := first.on_all(size)) is None:
            rows, _ = _one_by_one(fun, batches, size, first.roots, first.outline)
            operands = [_stacked(column, size, False) for column in zip(*rows)]
        results = [_along(operand, size, 0) for operand in operands]
    return list(map(outside, results))


def _vmap(
    fun: Function, in_axes: Any, out_axes: Any, size: int | None, args: Any, kwargs: Any
) -> Any:
    leaves, outline = flatten((args, kwargs))
    in_axes = tuple(in_axes) if isinstance(in_axes, list) else in_axes
    axes = spread_prefix((in_axes, 0), outline, "in_axes")
    borrowings, started, batches = BorrowedArrays(), tick(), []
    for item, axis in zip(leaves, axes):
        if axis is not None:
            array = borrowings.lend(
                item if isinstance(item, ArrayNode) else as_numeric(item, copy=False)
            )
            batches.append(np.moveaxis(array, normalize_axis_index(axis, array.ndim, "in_axes"), 0))
    sizes = {len(batch) for batch in batches} | ({size} if size is not None else set())
    if len(sizes) != 1:
        raise ValueError(f"vmap needs mapped axes of one length, but has {sorted(sizes)}")
    # An argument that is not mapped at all is one object for every example, as in a loop.
    whole = in_axes if type(in_axes) is tuple else (in_axes,) * len(args)
    shared = {k: borrowings.lend(args[k]) for k, axis in enumerate(whole) if axis is None}
    leaves, outline = flatten(
        (tuple(None if k in shared else x for k, x in enumerate(args)), kwargs)
    )
    axes = spread_prefix((in_axes, 0), outline, "in_axes")
    leaves = [borrowings.lend(x) if axis is None else None for x, axis in zip(leaves, axes)]

    def on_example(examples: Sequence[Any]) -> Any:
        rest = iter(examples)
        given = [x if axis is None else next(rest) for x, axis in zip(leaves, axes)]
        own, keywords = unflatten(outline, given)
        return fun(*(shared.get(k, x) for k, x in enumerate(own)), **keywords)

    try:
        results, result_outline = _mapped(
            on_example, batches, sizes.pop(), out_axes, [*shared.values(), *leaves], borrowings
        )
    finally:
        borrowings.hand_back()
    results = [outside(result) for result in results]
    borrowings.end(results, started)
    return unflatten(result_outline, results)


@transform
def vmap(
    fun: Function, in_axes: Any = 0, out_axes: Any = 0, *, axis_size: int | None = None
) -> Function:
    """Return a function that applies `fun` along an axis of its arguments, and stacks the results.

    An axis is an int, None for what is not mapped, or containers of those, nested as the values.
    Keyword arguments are mapped along their first axis.
    """

    @wraps(fun)
    @restoring_modes
    def mapped(*args: Any, **kwargs: Any) -> Any:
        outer = local.state.scope
        scope = outer or Scope(frees_dead=True)
        scope.recorded = scope.recorded if outer else []
        with modes(lazy=False, scope=scope):
            result = _vmap(scoped(fun), in_axes, out_axes, axis_size, args, kwargs)
        if outer is None:
            make_escapes_constant(scope)
        return result

    return mapped
