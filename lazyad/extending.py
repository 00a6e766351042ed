"""Operators of the user's own, and a node's parts."""

from collections.abc import Callable
from typing import Any, TypeVar

from lazyad.dispatch.protocols import call_function, load_scipy_ufuncs
from lazyad.errors import MissingRuleError, located
from lazyad.graph.arrays import AbstractNode, detached
from lazyad.graph.cache import refresh_all
from lazyad.graph.handles import ArrayNode, as_gradient, wrap
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Broadcasted, Method, Operator, user_rules
from lazyad.graph.record import apply, capture, unpack
from lazyad.graph.state import local, no_grad
from lazyad.graph.sweep import IDENTITY, dense_gradients
from lazyad.graph.variables import constant, handle_of
from lazyad.ops.declare import INTERCEPTS, UFUNCS
from lazyad.ops.selection import as_operand

Rule = TypeVar("Rule", bound=Callable[..., Any])

# An operator lives only as long as its nodes, unless it is kept here for its rules.
_with_rules: set[Operator] = set()


def _as_operator(f: Any) -> Operator:
    load_scipy_ufuncs()  # or their rules would later replace the user's
    return f if isinstance(f, Operator) else Method(f)


def node_behind(n: Any) -> Node:
    if not isinstance(n, AbstractNode):
        raise TypeError(f"expected a node, not {type(n).__name__}")
    return n.node if isinstance(n, ArrayNode) else n  # type: ignore[return-value]


def register(f: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Record `f(*args, **kwargs)` as one node. A bare function `f` means `Method(f)`.

    The positional arguments are nodes, arrays or numbers. Keywords are settings, never nodes.
    """
    operator = _as_operator(f)
    if any(isinstance(setting, AbstractNode) for setting in kwargs.values()):
        raise TypeError("a node must be a positional argument of register, not a keyword")
    operands = [as_operand(arg) for arg in args]
    if operands and not any(isinstance(operand, ArrayNode) for operand in operands):
        operands[0] = wrap(capture(operands[0])) if local.state.scope else constant(operands[0])
    if operator.trusted and operator.function in INTERCEPTS:
        return call_function(operator.function, (*operands[:1], *args[1:]), kwargs)
    if operator.trusted and operator.function in UFUNCS:
        return operator.function(*operands, **kwargs)
    return unpack(apply(operator, operands, {key: detached(v) for key, v in kwargs.items()}))


def stop_gradient(x: Any) -> Any:
    """Return `x` as a node that replays but passes no gradient. Plain values pass through."""
    with no_grad():
        return apply(IDENTITY, (x,)) if isinstance(x, ArrayNode) else x


class _Gradient:
    """`gradient(node, grad)` calls a node's rule, and `@gradient.register(f)` supplies one."""

    def __call__(self, node: Any, grad: Any) -> tuple[Any, ...]:
        """Return the gradient for each argument, or None where an argument cannot have one."""
        node = node_behind(node)
        if node.operator is None:
            raise MissingRuleError(located("a leaf has no operator", "Pass the result of a call."))
        refresh_all(node)
        return dense_gradients(node, as_gradient(grad, node, "the gradient given"))

    def register(self, f: Any, argnum: int | None = None) -> Callable[[Rule], Rule]:
        """Decorate a rule `(grad, output, *args, **kwargs)`.

        It returns a tuple with one gradient per argument, or with `argnum` that argument's alone.
        """
        operator = _as_operator(f)
        if operator.trusted and not (isinstance(operator, Broadcasted) or argnum is None):
            raise ValueError(
                f"{operator} is built in, and its rule can be replaced only as a whole"
            )
        if argnum is not None and argnum < 0:
            raise ValueError(f"argnum counts from 0, but is {argnum}")

        def add(rule: Rule) -> Rule:
            if argnum is None:
                operator.joint_rule, operator.rules = rule, ()
            else:
                rules = [*operator.rules, *[None] * (argnum + 1 - len(operator.rules))]
                rules[argnum] = rule
                operator.rules = rules
            operator.own_rules = False
            _with_rules.add(operator)
            user_rules.version += 1
            return rule

        return add


gradient = _Gradient()


def operator(n: Any) -> Operator | None:
    """Return the operator that made a node, or None for a leaf."""
    found: Operator | None = node_behind(n).operator
    return found


def args(n: Any) -> tuple[Any, ...]:
    """Return the arguments of the call that made a node: nodes, and copies of plain values."""
    return tuple(arg(n, i) for i in range(len(node_behind(n).inputs)))


def arg(n: Any, i: int) -> Any:
    """Return one argument of the call that made a node, counting from 0."""
    parent = node_behind(n).inputs[i]
    return handle_of(parent) if parent.sources else detached(parent.output)


def kwargs(n: Any) -> dict[str, Any]:
    """Return the settings of the call that made a node."""
    return {key: detached(setting) for key, setting in node_behind(n).params.items()}
