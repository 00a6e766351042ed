"""The backward sweep. On arrays it is eager mode's gradient; on nodes it records that gradient.

It visits the nodes of one derivative level from the newest to the oldest, so a node's gradient is
complete when its rules run. It adds in place only into buffers that it owns.
"""

from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from functools import partial
from heapq import heappop, heappush
from itertools import compress, zip_longest
from typing import Any

import numpy as np
from multipledispatch import Dispatcher
from numpy import float64, ndarray

from lazyad.errors import GradientMismatchError, MissingRuleError, located
from lazyad.graph.arrays import conjugated, detached, has_nan, read_only, stand_in, type_name
from lazyad.graph.cache import restore
from lazyad.graph.debugging import check_gradient
from lazyad.graph.devices import OnDevice, devices_seen
from lazyad.graph.errstate import IGNORING, current_settings, set_settings
from lazyad.graph.gradients import Structured, fit, passed_on, zeros_for
from lazyad.graph.handles import ArrayNode, CachedNode, as_constant, as_gradient, as_operand, wrap
from lazyad.graph.ledger import Source
from lazyad.graph.liveness import operands_read
from lazyad.graph.nodes import Node, ancestors, leaf, outline_of
from lazyad.graph.operators import Broadcasted, Method, Operator
from lazyad.graph.record import apply, capture, unpack
from lazyad.graph.state import local, modes
from lazyad.graph.transfers import moved

DENSE = frozenset({ndarray, float64, np.float32, CachedNode})
ELEMENTWISE = frozenset({"elementwise", "python"})


def sweep(
    seeds: Mapping[Node, Any],
    level: int,
    *,
    on_nodes: bool = False,
    stop_at: Container[Node] = (),
    keep: Callable[[Node], bool] | None = None,
    shortcut: Callable[[Node, Any, int], dict[Node, Any] | None] | None = None,
) -> dict[Node, Any]:
    """Carry seeds back through fresh caches; return the gradients where it stops, or `keep` says.

    The results are the caller's to change, unless they are nodes. For one real seed, a `shortcut`
    may give what the first attempt would (unrolled.py).
    """
    state, settings = local.state, current_settings()
    deferred = state.defers_nan_checks
    try:
        set_settings(IGNORING)
        # The chain rule's products differ from plain ones only where those give NaN. On a device,
        # looking for that would mean waiting.
        if not (on_nodes or state.debugs or (devices_seen.any and _involves_device(seeds))):
            attempt = None
            try:
                found = None
                if shortcut is not None and len(seeds) == 1 and not devices_seen.any:
                    [(root, seed)] = seeds.items()
                    found = shortcut(root, seed, level)
                if found is None:
                    attempt = _Sweep(seeds, level, on_nodes)
                    attempt.run(stop_at, keep, is_plain=True)
                    found = attempt.results
                if (attempt and attempt.is_committed) or not any(map(has_nan, found.values())):
                    return found
            except Exception:
                if attempt and attempt.is_committed:
                    raise
        careful = _Sweep(seeds, level, on_nodes)
        careful.run(stop_at, keep, is_plain=False)
        return careful.results
    finally:
        state.defers_nan_checks = deferred
        set_settings(settings)


class _Sweep:
    __slots__ = ("is_committed", "level", "on_nodes", "results", "waiting")

    def __init__(self, seeds: Mapping[Node, Any], level: int, on_nodes: bool) -> None:
        self.level, self.on_nodes = level, on_nodes
        #: By serial number, negated for the heap: a node, its gradient, and whether that is owned.
        self.waiting: dict[int, tuple[Node, Any, bool]] = {}
        self.results: dict[Node, Any] = {}
        #: A user's or a region's rule has run, and must not run a second time.
        self.is_committed = False
        for root, seed in seeds.items():
            if root.active & level:
                if type(seed) is not float64 or devices_seen.any:
                    seed = conjugated(moved(seed, root.device) if devices_seen.any else seed)
                seed = wrap(capture(seed)) if on_nodes and _is_plain(seed) else seed
                self.waiting[-root.serial] = root, seed, False

    def _commit(self, grad: Any) -> None:
        so_far = grad, *self.results.values(), *(entry[1] for entry in self.waiting.values())
        if any(isinstance(part, Structured) or has_nan(part) for part in so_far):
            raise FloatingPointError
        self.is_committed = True

    def run(self, stop_at: Container[Node], keep: Any, *, is_plain: bool) -> None:
        level, on_nodes, waiting, results = self.level, self.on_nodes, self.waiting, self.results
        state, queue = local.state, sorted(waiting)
        inspects = state.debugs or devices_seen.any
        is_direct = not (on_nodes or inspects)
        operands_of = operands_as_nodes if on_nodes else cached_operands
        parts: Iterable[tuple[Node, Any]]
        node: Any = None
        while node is not None or queue:
            if node is None:
                node, grad, grad_owned = waiting.pop(heappop(queue))
            operator = node.operator
            if operator is None or (operator is IDENTITY and node in stop_at):
                results[node] = finished(grad, grad_owned, on_nodes)
                node = None
                continue
            if keep is not None and keep(node) and type(grad) is not tuple:
                results[node] = finished(grad, False, on_nodes)
            inputs = node.inputs
            rules = operator.rules
            if rules and operator.own_rules:
                state.defers_nan_checks = is_plain and operator.family in ELEMENTWISE
                # Nearly all calls have one input or two, and caches that are at hand.
                parent = other = None
                y = node.output
                a = inputs[0].output
                if y is None or a is None or not is_direct:
                    pass
                elif len(inputs) == 1:
                    if (rule := rules[0]) and inputs[0].active & level:
                        parent, params = inputs[0], node.params
                        part = rule(grad, y, a, **params) if params else rule(grad, y, a)
                elif len(inputs) == 2 and not node.params and (b := inputs[1].output) is not None:
                    first, second = inputs
                    if second.active & level and (rule := rules[1]):
                        parent = second
                        part = grad if rule is passed_on else rule(grad, y, a, b)
                    if first.active & level and (rule := rules[0]):
                        other = parent and (parent, part)
                        parent = first
                        part = grad if rule is passed_on else rule(grad, y, a, b)
                if parent is None:
                    parts = _parts(node, level, grad, operands_of, None, inspects)
                elif other:
                    parts = other, (parent, part)
                elif type(part) in DENSE and (not queue or -parent.serial < queue[0]):
                    # It is newer than all that wait, so nothing more can reach it.
                    is_fit = part.shape == parent.shape and part.dtype is parent.dtype
                    grad = part if is_fit else fit(part, parent)
                    node = parent
                    grad_owned = False
                    continue
                else:
                    parts = ((parent, part),)
            else:
                state.defers_nan_checks = False
                if is_plain and (not operator.own_rules or operator.region_rule):
                    self._commit(grad)
                    is_plain = False
                wanted = [bool(parent.active & level) for parent in inputs]
                output, *values = operands_of(node)
                found = input_gradients(node, wanted, grad, output, values)
                parts = _parts(node, level, grad, operands_of, found, inspects)
            node = None
            for parent, part in parts:
                key = -parent.serial
                if key in waiting:
                    _, total, owned = waiting[key]
                    total, owned = accumulated(total, owned, part, parent, grad_owned)
                    waiting[key] = parent, total, owned
                    continue
                if type(part) in DENSE:
                    is_fit = part.shape == parent.shape and part.dtype is parent.dtype
                    waiting[key] = parent, part if is_fit else fit(part, parent), False
                elif part is None:
                    continue
                else:
                    total, owned = accumulated(None, False, part, parent, grad_owned, not keep)
                    waiting[key] = parent, total, owned
                heappush(queue, key)


def accumulated(
    total: Any, owned: bool, part: Any, target: Node, grad_owned: bool, may_defer: bool = True
) -> tuple[Any, bool]:
    """Add what a rule gave to a node's gradient so far. Return that, and whether it is owned."""
    if part is None:
        return total, owned
    if not (owned or total is None or type(total) in DENSE) and isinstance(total, Structured):
        total, owned = total.add_to(None, target, False, False), True
    if type(part) not in DENSE and isinstance(part, Structured):
        if total is None and part.is_public and may_defer and part.is_taken_by(target):
            return part, False
        return part.add_to(total, target, owned, grad_owned), True
    if part.shape != target.shape or part.dtype is not target.dtype:
        part = fit(part, target)
    if total is None:
        return part, False
    if owned and type(total) is ndarray and not isinstance(part, ArrayNode):
        total += part
        return total, True
    return total + part, True


def _parts(
    node: Node,
    level: int,
    grad: Any,
    operands_of: Callable[[Node], list[Any]],
    found: Sequence[Any] | None,
    inspects: bool,
) -> Iterator[tuple[Node, Any]]:
    """Yield each active input with its gradient, which is in `found` or comes from its rule."""
    inputs, operands = node.inputs, None
    # The first input comes last, since a write's rule reuses the incoming gradient for it.
    for position in range(len(inputs) - 1, -1, -1):
        if not inputs[position].active & level:
            continue
        if found is not None:
            part = found[position]
        elif (rule := node.operator.rules[position]) is passed_on:
            part = grad
        elif rule is None:
            continue
        else:
            operands = operands or operands_of(node)
            part = rule(grad, *operands, **node.params)
        if inspects and not (part is None or isinstance(part, Structured)):
            part = _on_the_way(part, node, position)
        yield inputs[position], part


def cached_operands(node: Node) -> list[Any]:
    """List a node's output and then its inputs', with stand-ins for those that no rule reads."""
    values = [node.output]
    is_complete = values[0] is not None
    for parent in node.inputs:
        values.append(value := parent.output)
        if value is None:
            is_complete = False
    if not (is_complete or (node.operator.partial and len(values) == 2)):  # a read needs none
        reads = operands_read(node)
        for k, item in enumerate((node, *node.inputs)):
            if item.output is not None:
                values[k] = item.output
                continue
            for read in reads:
                if k in read and item.output is None:
                    restore(item)
            is_missing = item.output is None and type(item.shape) is tuple
            values[k] = stand_in(item.shape, item.dtype) if is_missing else item.output
    return list(map(_as_constant, values)) if devices_seen.any else values


def _on_the_way(part: Any, node: Node, position: int) -> Any:
    if local.state.debugs:
        check_gradient(node, position, part.node.output if isinstance(part, ArrayNode) else part)
    parent = node.inputs[position]
    return part if parent.device is node.device else moved(fit(part, parent), parent.device)


def _as_constant(value: Any) -> Any:
    if type(value) is tuple:
        return tuple(map(_as_constant, value))
    return wrap(leaf(value)) if type(value) is OnDevice else value


def _involves_device(roots: Iterable[Node]) -> bool:
    return any(node.device for node in ancestors(roots, lambda node: node.active))


def operands_as_nodes(node: Node) -> list[Any]:
    """List a node and then its inputs, as a rule is given them."""
    return [
        unpack(wrap(item)) if type(item.shape) is list else as_operand(item)
        for item in (node, *node.inputs)
    ]


def _is_plain(value: Any) -> bool:
    return not isinstance(value, ArrayNode)


def finished(grad: Any, owned: bool, on_nodes: bool) -> Any:
    if grad.dtype.kind == "c":
        grad, owned = np.conjugate(grad), True
    if type(grad) is ndarray:
        return grad if owned else grad.copy("K")
    if isinstance(grad, ArrayNode):
        return grad if on_nodes else detached(grad.node.output)
    return np.array(grad)


def dense_gradients(node: Node, grad: Any) -> tuple[Any, ...]:
    """Apply one node's rule, and return what each input would receive."""
    wanted = [bool(parent.sources) and parent.dtype.kind in "fc" for parent in node.inputs]
    for item in node, *node.inputs:
        if item.output is None:
            restore(item)
    output, *values = cached_operands(node)
    with np.errstate(all="ignore"):
        parts = input_gradients(node, wanted, conjugated(moved(grad, node.device)), output, values)
    found = []
    for parent, is_wanted, part in zip_longest(node.inputs, wanted, parts):
        if isinstance(part, Structured):
            if part.is_public:
                found.append(part.conjugate())  # type: ignore[attr-defined]
                continue
            part = part.add_to(None, parent, False, False)
        found.append(
            finished(fit(part, parent), False, False) if is_wanted and part is not None else None
        )
    return tuple(found)


def input_gradients(
    node: Node, wanted: Sequence[bool], grad: Any, output: Any, values: Sequence[Any]
) -> Sequence[Any]:
    """Run a node's rules for the wanted inputs, and check them if they are a user's."""
    operator = node.operator
    if operator.own_rules:
        rule = operator.joint_rule
        if operator.region_rule is not None:
            rule = partial(operator.region_rule, wanted)
        if rule is not None:
            parts: Sequence[Any] = rule(grad, output, *values, **node.params)
            return parts
        rules = zip(wanted, operator.rules, strict=False)
        return [r(grad, output, *values, **node.params) if w and r else None for w, r in rules]
    wanted = [w and parent.dtype.kind in "fc" for w, parent in zip(wanted, node.inputs)]
    several = type(grad) is tuple
    grads, outputs = (grad, output) if several else ((grad,), (output,))
    operands = [*(g for g in grads if g is not None), *outputs, *values]
    run = partial(
        _run_foreign_rules, outline_of(node), wanted, [g is not None for g in grads], several
    )
    # A user's rule may do anything with its arrays, so it is recorded whole and run on arrays.
    if all(map(_is_plain, operands)):
        found = iter(run(*operands))
    else:
        recorded, targets = whole(run), list(compress(node.inputs, wanted))
        forms = [x.shape for x in targets], [x.dtype for x in targets]
        if local.state.lazy and not all(_is_plain(x) or x.node.computed for x in operands):
            recorded.infer = lambda *inputs: forms
        found = iter(unpack(apply(recorded, operands)))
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
        part = zeros_for(target) if part is None else part
        if _is_plain(part):
            part = as_constant(part)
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


def pulled_back(
    function: Callable[..., Any], wanted: Sequence[bool], grad: Any, args: Sequence[Any]
) -> tuple[Any, ...]:
    """Do what a joint rule does, by running a function again at a derivative level of its own."""
    source, on_nodes = Source(may_share=False), not all(map(_is_plain, args))
    on_nodes |= not all(map(_is_plain, grad if type(grad) is tuple else (grad,)))
    try:
        with modes(lazy=on_nodes and local.state.lazy, allowed=local.state.allowed | source.bit):
            inputs = [
                differentiated(arg, source)
                if w
                else as_operand(leaf(arg))
                if _is_plain(arg)
                else arg
                for w, arg in zip(wanted, args, strict=True)
            ]
            ends = [array.node if w else None for w, array in zip(wanted, inputs)]
            outputs = function(*inputs)
            pairs = zip(outputs, grad, strict=True) if type(grad) is tuple else [(outputs, grad)]
            seeds: dict[Node, Any] = {}
            for array, seed in pairs:
                if seed is not None and isinstance(array, ArrayNode):
                    root, seed = array.node, conjugated(seed)
                    seeds[root] = seeds[root] + seed if root in seeds else seed
    finally:
        source.close()
    found = sweep(seeds, source.bit, on_nodes=on_nodes, stop_at=set(filter(None, ends)))
    return tuple(conjugated(found[end]) if end in found else None for end in ends)


def whole(function: Any) -> Operator:
    """Make one node of a NumPy function, whose gradient comes from tracing it when it is needed."""

    def rule(grad: Any, output: Any, *args: Any) -> tuple[Any, ...]:
        with modes(lazy=False):
            return pulled_back(function, [True] * len(args), grad, args)

    operator = Method(function)
    operator.joint_rule = rule
    return operator


def identity(x: Any) -> Any:
    return x


IDENTITY = Method(identity)
IDENTITY.forward, IDENTITY.family, IDENTITY.trusted = identity, "identity", True
IDENTITY.rules, IDENTITY.reads, IDENTITY.own_rules = (passed_on,), ((),), True
IDENTITY.infer = lambda x: (x.shape, x.dtype)


def differentiated(value: Any, source: Source) -> Any:
    """Return `value` as an input of the derivative level that `source` stands for."""
    if isinstance(value, ArrayNode):
        array = apply(IDENTITY, (value,))
        if isinstance(array, ArrayNode):
            node = array.node
            node.source, node.sources = source, node.sources | source.bit
        else:
            array = wrap(leaf(array, source))
    else:
        array = wrap(leaf(value, source))
    if array.node.dtype.kind in "fc":
        array.node.active |= source.bit
    return array
