"""Reverse-mode derivatives of scalar functions."""

from collections.abc import Callable, Sequence
from functools import cache, wraps
from operator import index as as_int
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.scope import around
from lazyad.errors import GradientMismatchError, located
from lazyad.graph.arrays import type_name
from lazyad.graph.cache import refresh_all
from lazyad.graph.handles import ArrayNode, is_scalar, require_inexact, wrap
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.state import local
from lazyad.graph.sweep import differentiated, sweep, zeros_for
from lazyad.ops.aliasing import node_of
from lazyad.transforms.borrowing import ARRAY_TYPES, Loans, as_value, plain
from lazyad.transforms.trees import flatten, tree_map, unflatten

Function = Callable[..., Any]


def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Return a function that gives `fun`'s value and its gradient in the arguments `argnums`.

    `fun` returns a real scalar, or with `has_aux` a pair of that and anything else.
    """
    several = isinstance(argnums, Sequence)
    positions = tuple(map(as_int, argnums if isinstance(argnums, Sequence) else [argnums]))

    @wraps(fun)
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        value, grads = _differentiate(fun, positions, has_aux, list(args), kwargs)
        return value, grads if several else grads[0]

    return value_and_gradient


def grad(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Return a function that gives `fun`'s gradient, or with `has_aux` that and the rest."""
    both = value_and_grad(fun, argnums, has_aux)

    @wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


@cache
def _checked_positions(positions: tuple[int, ...], count: int) -> list[int]:
    if positions and not -count <= min(positions) <= max(positions) < count:
        raise TypeError(f"argnums is {positions}, but {count} positional arguments were given")
    found = [position % count for position in positions]
    if len(set(found)) < len(found):
        raise ValueError(f"argnums names an argument twice: {positions}")
    return found


def _borrowed(data: Any, loans: Loans) -> Any:
    """Let the function use and overwrite an argument at no cost to the caller."""
    if type(data) is tuple:
        return tuple([_borrowed(item, loans) for item in data])
    if type(data) in ARRAY_TYPES and data.dtype.kind in "fiubc":
        return loans.add(data, wrap(leaf(as_value(data))))
    return loans.add(data, wrap(data.node)) if isinstance(data, ArrayNode) else data


def _differentiate(
    fun: Function,
    argnums: tuple[int, ...],
    has_aux: bool,
    args: list[Any],
    kwargs: dict[str, Any],
) -> tuple[Any, tuple[Any, ...]]:
    positions = _checked_positions(argnums, len(args))
    state, level, loans, started = local.state, Source(may_share=False), Loans(), tick()
    before = state.lazy, state.allowed
    state.lazy, state.allowed = False, state.allowed | level.bit
    try:
        primals, outline = flatten(tuple([args[position] for position in positions]))
        arrays = [loans.add(primal, _input(primal, level)) for primal in primals]
        inputs = dict.fromkeys([array.node for array in arrays])
        chosen = dict(zip(positions, unflatten(outline, arrays)))
        args = [chosen[i] if i in chosen else _borrowed(arg, loans) for i, arg in enumerate(args)]
        for name, arg in kwargs.items():
            kwargs[name] = _borrowed(arg, loans)
        with around(fun):
            result = fun(*args, **kwargs)
        loans.written()
        value, aux = _split(result) if has_aux else (result, None)
        root = _scalar_node(value)
        others = ledger.live & ~level.bit
        on_nodes = bool(root.sources & others)
        if on_nodes and (state.scope is None or root.sources & ledger.exposed or not root.computed):
            refresh_all(root)
        # The gradient takes part in the outer levels only.
        state.allowed = before[1] & ~level.bit
        seed = root.dtype.type(1)
        # As a plain constant it would be folded, and a sparse gradient into a dense array.
        seed = wrap(leaf(seed, level)) if on_nodes else seed
        found = sweep({root: seed}, level.bit, on_nodes=on_nodes, stop_at=inputs)
        grads = [_gradient(found.get(node), node) for node in inputs]
    finally:
        state.lazy, state.allowed = before
        level.close()

    def outside(item: Any) -> Any:
        return item if isinstance(item, ArrayNode) and item.node.sources & others else plain(item)

    results = outside(value), tree_map(outside, aux) if has_aux else None
    if on_nodes or has_aux:
        grads = list(map(outside, grads))
        loans.end(flatten((results, grads))[0], started)
    return results if has_aux else results[0], unflatten(outline, grads)


def _input(primal: Any, level: Source) -> Any:
    array = differentiated(primal if isinstance(primal, ArrayNode) else as_value(primal), level)
    require_inexact(array.dtype, "an argument", "or leave it out of argnums")
    return array


def _split(result: Any) -> Any:
    if not isinstance(result, tuple | list) or len(result) != 2:
        raise TypeError("with has_aux=True the function must return a pair (value, aux)")
    return result


def _scalar_node(value: Any) -> Node:
    if isinstance(value, (ArrayNode, np.generic, ndarray, float, int)):
        node = node_of(value if type(value) is not int else float(value))
        if node.shape == () and node.dtype.kind == "f":
            return node
        found = f"{type_name(node.shape, node.dtype)}, of shape {node.shape}"
    else:
        found = f"a {type(value).__name__}"
    raise GradientMismatchError(
        located(
            f"a gradient needs a function that returns a real scalar, but this one returns {found}",
            "Reduce the result, for example with np.sum, or pass has_aux=True to return more.",
        )
    )


def _gradient(found: Any, node: Node) -> Any:
    found = zeros_for(node) if found is None else found
    if not isinstance(found, ArrayNode):
        return found[()] if is_scalar(node) else found
    # A rule may pass on a view, or the same array to two inputs; the caller may write to either.
    return found[()] if is_scalar(node) else np.copy(found)
