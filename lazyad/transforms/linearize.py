"""A function's derivative at a point as a linear map, backwards (`vjp`) and forwards (`jvp`)."""

from collections.abc import Callable, Sequence
from typing import Any
from weakref import finalize

import numpy as np

from lazyad.errors import GradientMismatchError, located
from lazyad.graph.arrays import detached
from lazyad.graph.collector import with_young_collections
from lazyad.graph.escapes import keep_graph_for
from lazyad.graph.handles import ArrayNode, as_gradient
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.record import PICK
from lazyad.graph.rewriting import rewrite
from lazyad.graph.state import local, modes, restoring_modes
from lazyad.graph.subgraphs import strongly_typed
from lazyad.graph.sweep import operands_as_nodes
from lazyad.graph.transfers import moved
from lazyad.graph.trees import Outline, leaves_like, tree_map, unflatten
from lazyad.ops.tangents import tangent_of
from lazyad.transforms.forward import ForwardLevel, is_pending
from lazyad.transforms.grad import grad
from lazyad.transforms.tape import Tape, outside

Function = Callable[..., Any]


def _leaves_like(tree: Any, outline: Outline, what: str) -> list[Any]:
    if (leaves := leaves_like(tree, outline)) is None:
        cause = f"the {what} must be nested as the values that they belong to"
        raise GradientMismatchError(located(cause, "Use the same containers, with the same keys."))
    return leaves


def _check_tuples(primals: Any, tangents: Any) -> None:
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise TypeError("primals and tangents must be tuples of arguments, such as (x,) and (v,)")


@with_young_collections
@restoring_modes
def vjp(fun: Function, *primals: Any, has_aux: bool = False) -> tuple[Any, ...]:
    """Return `fun(*primals)`, and a function from its cotangent to a tuple of the primals'."""
    # The pullback may run much later, so it cannot borrow the caller's arrays.
    tape = Tape(fun, range(len(primals)), has_aux, list(tree_map(detached, primals)), {})

    @restoring_modes
    def pullback(cotangent: Any) -> tuple[Any, ...]:
        seeds = _leaves_like(cotangent, tape.output_outline, "cotangents")
        return tuple(unflatten(tape.input_outline, tape.pull(seeds)))

    if (scope := local.state.scope) is None:
        finalize(pullback, tape.release).atexit = False
    else:
        keep_graph_for(pullback, scope)
    return (tape.value(), pullback, tape.aux()) if has_aux else (tape.value(), pullback)


def _as_result(tape: Tape, position: int, tangent: Any) -> Any:
    """Return an output's tangent as an array of its own, or a scalar where the output is one."""
    node = tape.outputs[position]
    if tangent is None:
        tangent = (node.device or np).zeros(
            node.shape, node.dtype if node.dtype.kind in "fc" else float
        )
    with modes(lazy=is_pending(tangent)):
        tangent = np.copy(tangent)
        return tangent[()] if tape.is_scalar_output(position) else tangent


def pushforward(tape: Tape) -> Callable[[Sequence[Any]], list[Any]]:
    """Return the map from the tangents of a recorded call's inputs to those of its outputs."""
    bit, inputs = tape.level.bit, set(tape.inputs)

    def varies(node: Node) -> bool:
        return bool(node.active & bit) and node not in inputs

    order = ancestors(filter(varies, tape.outputs), varies, with_guards=False)

    def step(node: Node, tangents: list[Any]) -> Any:
        if node.operator is PICK:
            # An output that nothing uses is not among the nodes, so it is never asked for.
            return tangents[0] and tangents[0][node.params["position"]]
        output, *values = operands_as_nodes(node)
        return tangent_of(node, tangents, output, values)

    def push(tangents: Sequence[Any]) -> list[Any]:
        given = {node: moved(t, node.device) for node, t in zip(tape.inputs, tangents, strict=True)}
        with np.errstate(all="ignore"):
            found = rewrite(tape.outputs, given, step, lambda node: None, order)
        return [_as_result(tape, *pair) for pair in enumerate(found)]

    return push


class _ForwardTape(Tape):
    is_reverse = False

    def __init__(self, fun: Function, primals: Any, tangents: Any, has_aux: bool) -> None:
        self._given = tuple(tangents)
        self._forward: ForwardLevel | None = None
        try:
            super().__init__(fun, range(len(primals)), has_aux, list(primals), {})
        finally:
            if self._forward is not None:
                self._forward.close()

    def _before_call(self) -> None:
        given = _leaves_like(self._given, self.input_outline, "tangents")
        self._forward = ForwardLevel(self.level)
        self._forward.open(self.inputs, list(map(_seed, given, self.inputs)))

    def _after_call(self) -> None:
        assert self._forward is not None
        found = map(self._forward.tangent, self.outputs)
        self.tangents = [_as_result(self, *pair) for pair in enumerate(found)]


def _seed(tangent: Any, node: Node) -> Any:
    tangent = as_gradient(tangent, node, "a tangent")
    if isinstance(tangent, ArrayNode):
        tangent = np.copy(strongly_typed(tangent))  # the function may write to the caller's
    elif not tangent.shape:
        tangent = tangent[()]
    return moved(tangent, node.device)


@restoring_modes
def jvp(
    fun: Function, primals: Sequence[Any], tangents: Sequence[Any], has_aux: bool = False
) -> tuple[Any, ...]:
    """Return `fun(*primals)` and its derivative along `tangents`."""
    _check_tuples(primals, tangents)
    tape = _ForwardTape(fun, primals, tangents, has_aux)
    found = unflatten(tape.output_outline, list(map(outside, tape.tangents)))
    tape.keep(found)
    result = (tape.value(), found, tape.aux()) if has_aux else (tape.value(), found)
    tape.release()
    return result


@with_young_collections
@restoring_modes
def hvp(fun: Function, primals: Sequence[Any], tangents: Sequence[Any]) -> Any:
    """Return the Hessian of a scalar function times `tangents`; a tuple for several primals."""
    _check_tuples(primals, tangents)
    everything = range(len(primals))
    # The Hessian is symmetric, so the gradient's pullback is its pushforward too.
    tape = Tape(grad(fun, everything), everything, False, list(primals), {})
    directions = _leaves_like(tuple(tangents), tape.input_outline, "tangents")
    found = unflatten(tape.input_outline, tape.pull(directions))
    tape.keep(found)
    tape.release()
    return found[0] if len(primals) == 1 else found
