"""A function's derivative at a point as a linear map, backwards (`vjp`) and forwards (`jvp`)."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.errors import GradientMismatchError
from lazyad.graph.arrays import detached
from lazyad.graph.handles import as_gradient
from lazyad.graph.nodes import Node
from lazyad.graph.trees import Outline, flatten, tree_map, unflatten
from lazyad.transforms.grad import grad
from lazyad.transforms.tape import Tape

Function = Callable[..., Any]


def _leaves_like(tree: Any, outline: Outline, what: str) -> list[Any]:
    leaves, found = flatten(tree)
    if found != outline:
        raise GradientMismatchError(f"the {what} must be nested as the values that they belong to")
    return leaves


def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to a tuple of the primals'."""
    # The pullback may run much later, so it cannot borrow the caller's arrays.
    tape = Tape(fun, range(len(primals)), has_aux, list(tree_map(detached, primals)), {})

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _leaves_like(cotangent, tape.output_outline, "cotangents")
        return tuple(unflatten(tape.input_outline, tape.pull(seeds)))

    return (tape.value(), pullback, tape.aux()) if has_aux else (tape.value(), pullback)


def _ones_for(node: Node) -> Any:
    ones = np.ones(node.shape, node.dtype)
    return ones if node.device is None else node.device.place(ones)


def pushforward(tape: Tape) -> Callable[[Sequence[Any]], list[Any]]:
    """Return the map from the inputs' tangents to the outputs'.

    It is the pullback of the pullback, which is linear, so one rule per op serves both directions.
    """
    varied = [k for k, node in enumerate(tape.outputs) if node.dtype.kind in "fc"]

    def pull(*given: Any) -> list[Any]:
        seeds = dict(zip(varied, given))
        return tape.pull([seeds.get(k) for k in range(len(tape.outputs))])

    anywhere = [_ones_for(tape.outputs[k]) for k in varied]
    with np.errstate(all="ignore"):
        transposed = Tape(pull, range(len(varied)), False, anywhere, {})

    def push(tangents: Sequence[Any]) -> list[Any]:
        checked = [as_gradient(t, node, "a tangent") for t, node in zip(tangents, tape.inputs)]
        found = dict(zip(varied, transposed.pull(checked)))
        tangents = [
            found[k] if k in found else (node.device or np).zeros(node.shape, float)
            for k, node in enumerate(tape.outputs)
        ]
        return [t[()] if tape.is_scalar_output(k) else t for k, t in enumerate(tangents)]

    return push


def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)` and its derivative along `tangents`."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("primals and tangents must be tuples of arguments, such as (x,) and (v,)")
    tape = Tape(fun, range(len(primals)), has_aux, list(primals), {})
    directions = _leaves_like(tuple(tangents), tape.input_outline, "tangents")
    found = unflatten(tape.output_outline, pushforward(tape)(directions))
    tape.keep(found)
    return (tape.value(), found, tape.aux()) if has_aux else (tape.value(), found)


def hvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Return the Hessian of a scalar function times `tangents`; a tuple for several primals."""
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("primals and tangents must be tuples of arguments, such as (x,) and (v,)")
    everything = range(len(primals))
    # The Hessian is symmetric, so the gradient's pullback is its pushforward too.
    tape = Tape(grad(fun, everything), everything, False, list(primals), {})
    directions = _leaves_like(tuple(tangents), tape.input_outline, "tangents")
    found = unflatten(tape.input_outline, tape.pull(directions))
    tape.keep(found)
    return found[0] if len(primals) == 1 else found
