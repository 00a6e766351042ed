"""One call of a function, recorded at a derivative level of its own.

A level is a bit that the call's inputs carry, and pass on to all that is computed from them. So
nested transforms cannot confuse their derivatives. It is live only while the function runs.
"""

from collections.abc import Callable, Iterable, Sequence
from functools import cache, partial
from math import prod
from typing import Any
from weakref import ref

import numpy as np
from numpy import generic, ndarray

from lazyad.frontend import alias, scoped
from lazyad.graph.cache import refresh_all
from lazyad.graph.capturing import SHARED_BYTES
from lazyad.graph.escapes import make_escapes_constant
from lazyad.graph.gradients import zeros_for
from lazyad.graph.handles import (
    ArrayNode,
    CachedNode,
    as_gradient,
    is_scalar,
    require_inexact,
    wrap,
)
from lazyad.graph.leaves import exposure
from lazyad.graph.ledger import Source, ledger, tick
from lazyad.graph.nodes import Node, ancestors, leaf
from lazyad.graph.record import plain
from lazyad.graph.state import Scope, local
from lazyad.graph.sweep import differentiated, sweep
from lazyad.graph.trees import Outline, flatten, tree_map, unflatten, unlabelled
from lazyad.graph.unrolled import RepeatedSweep
from lazyad.ops.aliasing import node_of
from lazyad.ops.labelled import labelled_rules
from lazyad.transforms.borrowing import PLAIN_FLOATS, BorrowedArrays, as_value
from lazyad.transforms.forward import REGIONS

# In elements per node. Working out a shape and a dtype takes longer than computing a small array.
_WORTH_SKIPPING = 1000


@cache
def _checked_positions(positions: Sequence[int], count: int) -> tuple[list[int], list[int]]:
    """Return the positions of the arguments that are differentiated, and those of the others."""
    if positions and not -count <= min(positions) <= max(positions) < count:
        raise TypeError(f"argnums is {positions}, but {count} positional arguments were given")
    found = [position % count for position in positions]
    if len(set(found)) < len(found):
        raise ValueError(f"argnums names an argument twice: {positions}")
    return found, sorted(set(range(count)).difference(found))


def outside(item: Any) -> Any:
    """Return a result as a node if an outer node takes part in it, and else as a plain value."""
    if not isinstance(item, ArrayNode):
        return item
    node = item.node
    if node.sources & ledger.live:
        return item
    return node.output if isinstance(node.output, generic) else plain(item)


def _is_large(roots: Iterable[Node]) -> bool:
    """Tell whether a gradient that is only recorded for the compiler is better not computed."""
    order = ancestors(roots)
    if any(node.inputs and node.operator.family in REGIONS for node in order):
        return True
    # A write costs only what it changes.
    shapes = [node.shape for node in order if not (node.inputs and node.operator.in_place)]
    return sum(prod(s) for s in shapes if type(s) is tuple) >= _WORTH_SKIPPING * len(order)


class Tape:
    _aux: Any
    #: Its scope, if no outer one was open.
    _scope: Scope | None = None
    inputs: list[Node]
    output_outline: Outline = None
    _value_outline: Outline = None
    is_reverse = True

    def __init__(
        self,
        fun: Callable[..., Any],
        argnums: Sequence[int],
        has_aux: bool,
        args: list[Any],
        kwargs: dict[str, Any],
    ) -> None:
        positions, others = _checked_positions(argnums, len(args))
        state = local.state
        self.level = level = Source(may_share=False)
        self._borrowed = borrowings = BorrowedArrays()
        self._started = tick()
        self.inputs = []
        before = state.lazy, state.allowed, state.scope
        try:
            state.lazy = False
            state.allowed |= level.bit
            if (scope := state.scope) is None:
                self._scope = state.scope = scope = Scope(frees_dead=True)
                scope.recorded = []
                scope.needs_checks = ~level.bit if self.is_reverse else -1
            outlines = []
            for k in positions:
                if type(args[k]) is ndarray:
                    args[k], outline = self._input(args[k]), None
                else:
                    primals, outline = flatten(args[k])
                    args[k] = unflatten(outline, [*map(self._input, primals)])
                    outline = unlabelled(outline)
                outlines.append(outline)
            self.input_outline: Outline = tuple, None, tuple(outlines)
            if scope.recorded is not None:
                scope.recorded += map(ref, self.inputs)
            for k in others:
                args[k] = borrowings.lend(args[k])
            for name, arg in kwargs.items():
                kwargs[name] = borrowings.lend(arg)
            self._before_call()
            result = scoped(fun)(*args, **kwargs)
            if has_aux and not (isinstance(result, tuple | list) and len(result) == 2):
                raise TypeError("with has_aux=True the function must return a pair (value, aux)")
            self.result, self._aux = result if has_aux else (result, None)
            if type(result) is CachedNode:
                self._leaves, self.outputs = [result], [result.node]
            else:
                self._leaves, self._value_outline = flatten(self.result)
                self.output_outline = unlabelled(self._value_outline)
                self.outputs = [*map(node_of, self._leaves)]
            if has_aux:
                self._aux = tree_map(_settled, self._aux)
            borrowings.check_writes(fun, (args, kwargs))
            self._after_call()
        finally:
            state.lazy, state.allowed, state.scope = before
            if self._scope is not None:
                self._scope.needs_checks = -1
            level.close()
            borrowings.hand_back()

    def _input(self, primal: Any) -> Any:
        """Make an input of the level, and return what the function is given for it."""
        level = self.level
        if type(primal) is ndarray and primal.dtype in PLAIN_FLOATS:
            # The function may reach the caller's array by name, and store its parameters there.
            is_small = primal.nbytes < SHARED_BYTES and primal.flags.c_contiguous
            node = leaf(primal.copy() if is_small else primal, level, level.bit)
            self.inputs.append(node)
            return self._borrowed.stand_for(primal, node)
        array = differentiated(primal if isinstance(primal, ArrayNode) else as_value(primal), level)
        require_inexact(array.node.dtype, "an argument", "or leave it out of argnums")
        if array.node.shape or array.node.device or type(primal) is ndarray:
            alias(primal, array)
        self._borrowed.add(primal, array)
        self.inputs.append(array.node)
        rules = labelled_rules[type(primal)]
        return array if rules is None else rules.relabelled(primal, array)

    def _before_call(self) -> None:
        """For forward mode: the inputs are made, and the function is about to run."""

    def _after_call(self) -> None:
        """For forward mode: the function has returned, and the level is still live."""

    def release(self) -> None:
        """Drop the graph, which ends the use of this tape."""
        scope, _level = self._scope, self.level  # its bit is not free until no node has it
        self.__dict__ = {}
        if scope is not None:
            make_escapes_constant(scope)

    def value(self) -> Any:
        if self._value_outline is None and not self.outputs[0].sources & ledger.live:
            return outside(self._leaves[0])
        found = [*map(outside, self._leaves)]
        self._borrowed.end(found, self._started)
        return unflatten(self._value_outline, found)

    def aux(self) -> Any:
        found = tree_map(outside, self._aux)
        self.keep(found)
        return found

    def is_scalar_output(self, position: int) -> bool:
        return is_scalar(self.outputs[position])

    def keep(self, results: Any) -> None:
        """Let results that are nodes outlive the arrays that the call has borrowed."""
        self._borrowed.end(flatten(results)[0], self._started)

    def gradient(self, repeated: RepeatedSweep) -> list[Any]:
        """Return the gradient of the one real scalar output at each input."""
        root = self.outputs[0]
        seed, level = root.dtype.type(1), self.level.bit
        if root.sources & ledger.live:
            found = self.pull([seed])
            self.keep(found)
            return found
        seeds = {root: seed} if root.active & level else {}
        shortcut = partial(repeated, self.inputs)
        return self._gradients(sweep(seeds, level, stop_at=set(self.inputs), shortcut=shortcut))

    def pull(self, cotangents: Sequence[Any]) -> list[Any]:
        """Return the gradient at each input, given one, or None, at each output."""
        seeds: dict[Node, Any] = {}
        state, sources, is_plain = local.state, 0, True
        for root, seed in zip(self.outputs, cotangents, strict=True):
            if seed is not None and root.active & self.level.bit:
                if type(seed) is not root.dtype.type or root.shape:
                    seed = as_gradient(seed, root, "a cotangent")
                seeds[root] = seeds[root] + seed if root in seeds else seed
                sources |= root.sources
                if isinstance(seed, ArrayNode):
                    sources, is_plain = sources | seed.node.sources, False
        if not sources & ledger.live:
            seeds = seeds if is_plain else {root: plain(seed) for root, seed in seeds.items()}
            return self._gradients(sweep(seeds, self.level.bit, stop_at=set(self.inputs)))
        for root in seeds:
            if state.scope is None or root.sources & exposure.bits or not root.computed:
                refresh_all(root)
        # Folded as a plain constant, a seed would make sparse gradients into dense constants.
        unfolded, was_lazy = Source(may_share=False), state.lazy
        state.lazy = bool(state.scope and state.scope.is_staging) and _is_large(seeds)
        try:
            for root, seed in seeds.items():
                if not isinstance(seed, ArrayNode):
                    seeds[root] = wrap(leaf(np.array(seed)[()], unfolded))
            found = sweep(seeds, self.level.bit, on_nodes=True, stop_at=set(self.inputs))
            grads = self._gradients(found)
        finally:
            state.lazy = was_lazy
            unfolded.close()
        return [outside(grad) for grad in grads]

    def _gradients(self, found: dict[Node, Any]) -> list[Any]:
        grads = []
        for node in self.inputs:
            grad = found[node] if node in found else zeros_for(node)
            if not node.shape and is_scalar(node):
                grad = grad[()]
            elif isinstance(grad, ArrayNode):
                grad = np.copy(grad)  # a rule may pass on a view, or one array to two inputs
            grads.append(grad)
        return grads


def _settled(item: Any) -> Any:
    """A view's node is made on demand, and that has to happen while the level is open."""
    return wrap(item.node) if isinstance(item, ArrayNode) else item
