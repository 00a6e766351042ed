"""Reverse-mode derivatives of scalar functions."""

from collections.abc import Callable, Sequence
from functools import partial, wraps
from operator import index as as_int
from typing import Any

from lazyad.errors import GradientMismatchError, located
from lazyad.graph.arrays import type_name
from lazyad.graph.collector import with_young_collections
from lazyad.graph.state import restoring_modes
from lazyad.graph.trees import unflatten
from lazyad.graph.unrolled import RepeatedSweep
from lazyad.transforms.tape import Tape
from lazyad.transforms.transformed import transform

Function = Callable[..., Any]


def as_positions(argnums: int | Sequence[int]) -> tuple[tuple[int, ...], bool]:
    """Return the positions, and whether the results for them come as a tuple."""
    if isinstance(argnums, Sequence):
        return tuple(map(as_int, argnums)), True
    return (as_int(argnums),), False


@transform
def value_and_grad(
    fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False
) -> Function:
    """Return a function that gives `fun`'s value and its gradient in the arguments `argnums`.

    `fun` returns a real scalar, or with `has_aux` a pair of that and anything else.
    """
    positions, several = as_positions(argnums)
    repeated = RepeatedSweep()

    @wraps(fun)
    @partial(with_young_collections, learns=True)
    @restoring_modes
    def value_and_gradient(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        tape = Tape(fun, positions, has_aux, list(args), kwargs)
        _check_scalar(tape)
        grads = unflatten(tape.input_outline, tape.gradient(repeated))
        value = (tape.value(), tape.aux()) if has_aux else tape.value()
        tape.release()
        return value, grads if several else grads[0]

    return value_and_gradient


@transform
def grad(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Return a function that gives `fun`'s gradient, or with `has_aux` that and the rest."""
    both = value_and_grad(fun, argnums, has_aux)

    @wraps(fun)
    def gradient(*args: Any, **kwargs: Any) -> Any:
        value, grads = both(*args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradient


def _check_scalar(tape: Tape) -> None:
    if tape.output_outline is not None:
        found = f"a {type(tape.result).__name__}"
    elif (node := tape.outputs[0]).shape == () and (
        node.dtype.kind == "f" or type(node.output) is int
    ):
        return
    else:
        found = f"{type_name(node.shape, node.dtype)}, of shape {node.shape}"
    raise GradientMismatchError(
        located(
            f"a gradient needs a function that returns a real scalar, but this one returns {found}",
            "Reduce the result, for example with np.sum, or pass has_aux=True to return more.",
        )
    )
