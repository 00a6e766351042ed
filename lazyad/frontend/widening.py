"""Numbers whose Python type depends on the path through a captured branch or loop.

`max(x[0], 0.1)` is a NumPy scalar or a Python float, but one node stands for both. A type test that
can tell them apart has to find out which path was taken, and raises where that is hidden.
"""

import operator
from collections.abc import Callable, Iterable
from itertools import product
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

import numpy as np

from lazyad.errors import UnsupportedError, located
from lazyad.frontend.lookalikes import plain_type
from lazyad.graph.arrays import PYTHON_NUMBERS
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node, ancestors

Answer = TypeVar("Answer")
# The operators whose result is a Python number if their operands are.
_ARITHMETIC: dict[Any, Callable[..., Any]] = {
    np.add: operator.add,
    np.subtract: operator.sub,
    np.multiply: operator.mul,
    np.divide: operator.truediv,
    np.floor_divide: operator.floordiv,
    np.remainder: operator.mod,
    np.power: operator.pow,
    np.negative: operator.neg,
    np.absolute: operator.abs,
}


def _hidden() -> type:
    cause = "the function tests the type of a number, which depends on the path through a loop"
    raise UnsupportedError(located(cause, "Give it one type on every path, as `float(x)` does."))


class Types(NamedTuple):
    possible: frozenset[type]
    #: Returns the one that it has in this call, and guards that.
    actual: Callable[[], type] = _hidden


_types: WeakKeyDictionary[Node, Types] = WeakKeyDictionary()


def _only(kind: type) -> Types:
    return Types(frozenset({kind}), lambda: kind)


def note_types(value: Any, types: Types) -> None:
    if isinstance(value, ArrayNode) and (len(types.possible) > 1 or value.node in _types):
        _types[value.node] = types


def either(condition: Any, if_false: Types, if_true: Types) -> Types:
    """Return the types of a choice. Its condition has to be one that can be read."""
    possible = if_false.possible | if_true.possible
    return Types(possible, lambda: (if_true if condition else if_false).actual())


def _arithmetic_of(node: Node) -> Any:
    if node.shape != () or not node.inputs:
        return None
    used = node.operator
    return _ARITHMETIC.get(used.ufunc if used.family == "python" else used.function)


def _known(node: Node) -> Types:
    if node in _types:
        return _types[node]
    is_python = type(node.output) in PYTHON_NUMBERS or (
        node.inputs and node.operator.family == "python"
    )
    return _only(type(node.dtype.type(0).item()) if is_python else node.dtype.type)


def _derived(node: Node) -> Types:
    function, operands = _arithmetic_of(node), list(map(_known, node.inputs))
    if all(len(operand.possible) == 1 for operand in operands):
        return _known(node)

    def result_type(kinds: Iterable[type]) -> type:
        return type(function(*(kind(1) for kind in kinds)))

    possible = frozenset(map(result_type, product(*(x.possible for x in operands))))
    if len(possible) == 1:
        return _only(*possible)
    return Types(possible, lambda: result_type(x.actual() for x in operands))


def types_of(value: Any) -> Types:
    """Return the types that a value can have in a plain call."""
    kind = plain_type(value)
    if not (_types and isinstance(value, ArrayNode)) or kind is np.ndarray:
        return _only(kind)

    def is_unknown(node: Node) -> bool:
        return node not in _types and _arithmetic_of(node) is not None

    if is_unknown(value.node):
        for node in ancestors([value.node], is_unknown, with_guards=False):
            _types[node] = _derived(node)
    found = _types.get(value.node)
    return found if found and len(found.possible) > 1 else _only(kind)


def ask_type(value: Any, question: Callable[[type], Answer]) -> Answer:
    """Answer a question about the type that a value has in a plain call."""
    if not _types:
        return question(plain_type(value))
    types = types_of(value)
    answers = set(map(question, types.possible))
    return answers.pop() if len(answers) == 1 else question(types.actual())


def exact_type(value: Any) -> type:
    return ask_type(value, lambda kind: kind)
