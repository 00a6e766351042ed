"""What the rules for SciPy's compiled cores share: finding nodes, and handing results back."""

from collections.abc import Callable
from functools import wraps
from inspect import unwrap
from typing import Any, TypeVar

import numpy as np

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import live, rewritten
from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.internals import private
from lazyad.graph.nodes import leaf
from lazyad.graph.state import local
from lazyad.ops.joining import as_array, holds_node

Function = TypeVar("Function", bound=Callable[..., Any])


def varies(*items: Any) -> bool:
    """Tell whether there is a node among the items, or in their lists and tuples."""
    return any(holds_node(live(item)) for item in items)


def operand(data: Any) -> Any:
    """Return data as a node or a plain array."""
    return as_array(live(data))


def as_node(array: Any) -> Any:
    """Return an array that a node can index, and that later writes to `array` do not reach."""
    return wrap(array.node if isinstance(array, ArrayNode) else leaf(np.array(array)))


def picked(table: Any, index: Any) -> Any:
    """Return `table[index]`, where either may be a node."""
    is_plain = not isinstance(table, ArrayNode)
    return as_node(table)[index] if is_plain and holds_node(index) else table[index]


def summed_at(size: int, positions: Any, terms: Any) -> Any:
    """Add each term to the entry at its position, in an array of zeros."""
    total = np.zeros((size, *terms.shape[1:]), terms.dtype)
    total = wrap(leaf(total)) if isinstance(terms, ArrayNode) else total
    np.add.at(total, positions, terms)
    return total


def resized(x: Any, length: int) -> Any:
    """Cut the last axis to a length, or fill it up with zeros."""
    missing = length - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing > 0 else x[..., :length]


def core(module: str, name: str) -> Any:
    """Return one of SciPy's private functions, or None in a version that lacks it."""
    return private(f"scipy.{module}", name)


def in_python(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    """Run one of SciPy's Python functions on nodes."""
    return rewritten(function)(*args, **kwargs)


def is_compiling() -> bool:
    """Tell whether what is recorded now is for the compiler, which fuses simple ops."""
    scope = local.state.scope
    return scope is not None and scope.is_staging


def stored(owner: Any, name: str) -> Any:
    """Return an attribute as it is kept, since SciPy's properties would convert a node.

    The owner is shown to jit's watch, which passes over the arguments that can be called.
    """
    for watch in session.watches:
        watch.expose([owner])
    return getattr(owner, "_" + name) if hasattr(owner, "_" + name) else getattr(owner, name)


def on_nodes(*originals: Any) -> Callable[[Function], Function]:
    """Let the decorated function take those calls of the originals that involve a node.

    An original may be compiled code, and is None if this version of SciPy lacks it.
    """

    def declare(rule: Function) -> Function:
        for original in {f for found in filter(None, originals) for f in (found, unwrap(found))}:
            replaces(original)(_either(original, rule))
        return rule

    return declare


def _either(original: Callable[..., Any], rule: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(rule)
    def replacement(*args: Any, **kwargs: Any) -> Any:
        return (rule if varies(*args, *kwargs.values()) else original)(*args, **kwargs)

    return replacement
