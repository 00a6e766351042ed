"""The backward sweep. On arrays it is eager mode's gradient; on nodes it records that gradient."""

from collections.abc import Callable, Container, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import zip_longest
from typing import Any

import numpy as np
from multipledispatch import Dispatcher
from numpy import ndarray

from lazyad.errors import GradientMismatchError, MissingRuleError, located
from lazyad.graph.arrays import (
    PYTHON_NUMBERS,
    as_numeric,
    namespace,
    read_only,
    type_name,
)
from lazyad.graph.cache import restore
from lazyad.graph.handles import ArrayNode, as_gradient, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.nodes import NO_PARAMS, Node, leaf
from lazyad.graph.operators import Broadcasted, Method, Operator
from lazyad.graph.recomputing import Twins
from lazyad.graph.record import PICK, apply, capture, unpack
from lazyad.graph.state import local, modes


class Structured:
    """A gradient that is not made dense until it is added to the rest."""

    __slots__ = ()

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        """Return `total` (None for zero) plus this gradient, in an array that nothing else uses.

        `total` may be overwritten if it is `owned`, and the rule's incoming one if `grad_owned`.
        """
        raise NotImplementedError


class _OfOneOutput(Structured):
    def __init__(self, grad: Any, position: int) -> None:
        self.grad, self.position = grad, position

    def add_to(self, total: Any, target: Node, owned: bool, grad_owned: bool) -> Any:
        grads = list(total or [None] * len(target.shape))
        earlier = grads[self.position]
        grads[self.position] = self.grad if earlier is None else earlier + self.grad
        return tuple(grads)


PICK.own_rules = True
PICK.rules = (lambda g, y, outputs, position: _OfOneOutput(g, position),)


def passed_on(grad: Any, *_: Any, **__: Any) -> Any:
    """The rule of an input whose derivative is 1."""
    return grad


def zeros_for(node: Node) -> Any:
    return namespace(node.output).zeros(node.shape, dtype=node.dtype)


def fit(grad: Any, target: Node) -> Any:
    """Undo the broadcasting and type promotion that an input went through."""
    shape = target.shape
    if grad.shape != shape:
        if not shape:
            grad = np.add.reduce(grad, None)
        elif grad.shape[1:] == shape:
            grad = np.add.reduce(grad, 0)
        else:
            extra = len(grad.shape) - len(shape)
            axes = [i for i, n in enumerate(grad.shape) if i < extra or shape[i - extra] != n]
            grad = np.add.reduce(grad, tuple(axes)).reshape(shape)
    if grad.dtype != target.dtype:
        grad = (grad if target.dtype.kind == "c" else grad.real).astype(target.dtype)
    return grad


@np.errstate(all="ignore")  # a rule may meet 0/0 in a branch that is then discarded
def sweep(
    seeds: Mapping[Node, Any],
    level: int,
    *,
    on_nodes: bool = False,
    stop_at: Container[Node] = (),
    keep: Callable[[Node], bool] | None = None,
) -> dict[Node, Any]:
    """Carry seeds back through fresh caches; return the gradients where it stops, or `keep` says.

    The results are the caller's to change, unless they are nodes.
    """
    grads = {}
    # Serial numbers, negated for the heap, compare faster than tuples would.
    queue: list[int] = []
    waiting: dict[int, Node] = {}
    for root, seed in seeds.items():
        if root.active & level:
            seed = _conjugated(seed)
            grads[root] = wrap(capture(seed)) if on_nodes and _is_plain(seed) else seed
            waiting[-root.serial] = root
            heappush(queue, -root.serial)
    scope = local.state.scope
    twins = Twins() if on_nodes and scope and scope.sealed else None
    owned: set[Node] = set()
    results = {}
    while queue:
        node = waiting.pop(heappop(queue))
        grad = grads.pop(node)
        operator, inputs = node.operator, node.inputs
        if operator is None or (operator is IDENTITY and node in stop_at):
            results[node] = _finished(grad, node in owned)
            continue
        if keep is not None and keep(node) and type(grad) is not tuple:
            results[node] = _finished(grad, owned=False)
        if on_nodes:
            output, *values = [_operand(twins.of(n) if twins else n) for n in (node, *inputs)]
        else:
            values = []
            for parent in inputs:
                # A partial op needs no values of the array that it reads or writes.
                if parent.output is None and (values or not operator.partial):
                    restore(parent)
                values.append(parent.output)
            if node.output is None and not operator.partial:
                restore(node)
            output = node.output
        if operator.own_rules and operator.joint_rule is None:
            parts, rules, params = None, operator.rules, node.params
        else:
            wanted = [bool(parent.active & level) for parent in inputs]
            parts = input_gradients(node, wanted, grad, output, values)
        # The first input comes last, since a write's rule reuses the incoming gradient for it.
        position = len(inputs)
        while position:
            position -= 1
            parent = inputs[position]
            if not parent.active & level:
                continue
            if parts is not None:
                part = parts[position]
            elif (rule := rules[position]) is passed_on:
                part = grad
            elif rule is None:
                continue
            elif params is NO_PARAMS:
                part = rule(grad, output, *values)
            else:
                part = rule(grad, output, *values, **params)
            if part is None:
                continue
            total = grads.get(parent)
            if total is None:
                waiting[key := -parent.serial] = parent
                heappush(queue, key)
            if isinstance(part, Structured):
                total = part.add_to(total, parent, parent in owned, node in owned)
                owned.add(parent)
            else:
                if part.shape != parent.shape or part.dtype is not parent.dtype:
                    part = fit(part, parent)
                if total is None:
                    total = part
                elif type(total) is ndarray and not on_nodes and parent in owned:
                    total += part
                else:
                    total = total + part
                    owned.add(parent)
            grads[parent] = total
        if node.is_transient and not on_nodes:
            node.output = None
    return results


def _is_plain(value: Any) -> bool:
    return not isinstance(value, ArrayNode)


def _conjugated(grad: Any) -> Any:
    return np.conjugate(grad) if grad.dtype.kind == "c" else grad


def _finished(grad: Any, owned: bool) -> Any:
    grad = _conjugated(grad)
    if isinstance(grad, ArrayNode) or (owned and type(grad) is ndarray):
        return grad
    return np.array(grad)


def _operand(node: Node) -> Any:
    if not node.sources and type(node.output) in PYTHON_NUMBERS:
        return node.output
    return unpack(wrap(node))


def dense_gradients(node: Node, grad: Any) -> tuple[Any, ...]:
    """Apply one node's rule, and return what each input would receive."""
    wanted = [bool(parent.sources) and parent.dtype.kind in "fc" for parent in node.inputs]
    values = [parent.output for parent in node.inputs]
    with np.errstate(all="ignore"):
        parts = input_gradients(node, wanted, _conjugated(grad), node.output, values)
    found = []
    for parent, is_wanted, part in zip_longest(node.inputs, wanted, parts):
        if isinstance(part, Structured):
            part = part.add_to(None, parent, False, False)
        found.append(
            _finished(fit(part, parent), False) if is_wanted and part is not None else None
        )
    return tuple(found)


def input_gradients(
    node: Node, wanted: Sequence[bool], grad: Any, output: Any, values: Sequence[Any]
) -> Sequence[Any]:
    """Run a node's rules for the wanted inputs, and check them if they are a user's."""
    operator = node.operator
    if operator.own_rules:
        if operator.joint_rule is not None:
            parts: Sequence[Any] = operator.joint_rule(grad, output, *values, **node.params)
            return parts
        rules = zip(wanted, operator.rules, strict=False)
        return [r(grad, output, *values, **node.params) if w and r else None for w, r in rules]
    wanted = [w and parent.dtype.kind in "fc" for w, parent in zip(wanted, node.inputs)]
    several = type(grad) is tuple
    grads, outputs = (grad, output) if several else ((grad,), (output,))
    operands = [*(g for g in grads if g is not None), *outputs, *values]
    run = partial(_run_foreign_rules, node, wanted, [g is not None for g in grads], several)
    # A user's rule may do anything with its arrays, so it is recorded whole and run on arrays.
    on_arrays = all(map(_is_plain, operands))
    found = iter(run(*operands) if on_arrays else unpack(apply(whole(run), operands)))
    return [next(found) if w else None for w in wanted]


def _run_foreign_rules(
    node: Node, wanted: Sequence[bool], present: Sequence[bool], several: bool, *operands: Any
) -> tuple[Any, ...]:
    operator, rest = node.operator, map(read_only, operands)
    grad = tuple(next(rest) if is_present else None for is_present in present)
    output = tuple(next(rest) for _ in present)
    args = (grad, output, *rest) if several else (grad[0], output[0], *rest)
    joint, parts = None, []
    for position in (i for i, is_wanted in enumerate(wanted) if is_wanted):
        rule = operator.rules[position] if position < len(operator.rules) else None
        if rule is not None:
            part = rule(*args, **node.params)
        elif operator.joint_rule is not None:
            joint = joint or _one_per_input(node, operator.joint_rule(*args, **node.params))
            part = joint[position]
        else:
            raise _missing_rule(node, position)
        target = node.inputs[position]
        if part is None:
            part = zeros_for(target)
        elif _is_plain(part):
            part = as_numeric(part, copy=False)
        what = f"the gradient that the rule of {operator} gives for argument {position}"
        parts.append(as_gradient(_shaped(operator, part, node, target), target, what))
    return tuple(parts)


def _one_per_input(node: Node, parts: Any) -> Sequence[Any]:
    if not isinstance(parts, tuple | list) or len(parts) != len(node.inputs):
        found = f"{len(parts)}" if isinstance(parts, tuple | list) else f"a {type(parts).__name__}"
        raise GradientMismatchError(
            located(
                f"the rule of {node.operator} must return a tuple of {len(node.inputs)} "
                f"gradients, one per argument, but returned {found}",
                "Return a tuple, with None where no gradient flows, or register with argnum=.",
                node.location,
            )
        )
    return parts


_shaped = Dispatcher("shaped")


@_shaped.register(Operator, object, Node, Node)
def _as_returned(operator: Operator, part: Any, node: Node, target: Node) -> Any:
    return part


@_shaped.register(Broadcasted, object, Node, Node)
def _summed_over_broadcast(operator: Operator, part: Any, node: Node, target: Node) -> Any:
    shapes = node.shape if type(node.shape) is list else [node.shape]
    return fit(part, target) if part.shape in shapes else part


def _missing_rule(node: Node, position: int) -> MissingRuleError:
    operator, target = node.operator, node.inputs[position]
    return MissingRuleError(
        located(
            f"cannot differentiate {operator.name} in argument {position}, "
            f"{type_name(target.shape, target.dtype)}: it has no rule",
            f"Give it one, with @lazyad.gradient.register(lazyad.{operator}, argnum={position}),\n"
            "or hold the argument constant with lazyad.stop_gradient.",
            node.location,
        )
    )


def whole(function: Any) -> Operator:
    """Make one node of a NumPy function, whose gradient comes from tracing it when it is needed."""

    def rule(grad: Any, output: Any, *args: Any) -> tuple[Any, ...]:
        source = Source(may_share=False)
        try:
            with modes(lazy=False, allowed=local.state.allowed | source.bit):
                inputs = [differentiated(arg, source) for arg in args]
                ends = [array.node for array in inputs]
                outputs = function(*inputs)
            pairs = zip(outputs, grad, strict=True) if type(grad) is tuple else [(outputs, grad)]
            seeds: dict[Node, Any] = {}
            for array, seed in pairs:
                if seed is not None and isinstance(array, ArrayNode):
                    seeds[array.node] = _conjugated(seed) + seeds.get(array.node, 0)
            on_nodes = not all(map(_is_plain, args))
            found = sweep(seeds, source.bit, on_nodes=on_nodes, stop_at=set(ends))
        finally:
            source.close()
        return tuple(_conjugated(found[end]) if end in found else None for end in ends)

    operator = Method(function)
    operator.joint_rule = rule
    return operator


def identity(x: Any) -> Any:
    return x


IDENTITY = Method(identity)
IDENTITY.forward, IDENTITY.family, IDENTITY.trusted = identity, "identity", True
IDENTITY.rules, IDENTITY.own_rules = (passed_on,), True
IDENTITY.infer = lambda x: (x.shape, x.dtype)


def differentiated(value: Any, source: Source) -> Any:
    """Return `value` as an input of the derivative level that `source` stands for."""
    if isinstance(value, ArrayNode):
        array = apply(IDENTITY, (value,))
        if isinstance(array, ArrayNode):
            node = array.node
            node.source, node.sources = source, node.sources | source.bit
        else:
            node = leaf(array, source)
    else:
        node = leaf(value, source)
    if node.dtype.kind in "fc":
        node.active |= source.bit
    return wrap(node)
