"""What runs, inside a scope, in place of a library's function, class or method."""

from collections.abc import Callable
from typing import Any, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

#: By the id of the original: that original, which is thus kept alive, and its replacement.
REPLACEMENTS: dict[int, tuple[Any, Callable[..., Any]]] = {}


def replaces(*originals: Any) -> Callable[[Function], Function]:
    """Let the decorated function take every call of the originals, whether or not it has a node.

    An original is a function, a class, or a method or a property's getter as its class holds it.
    """

    def declare(replacement: Function) -> Function:
        REPLACEMENTS.update({id(original): (original, replacement) for original in originals})
        return replacement

    return declare
