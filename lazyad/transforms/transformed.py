"""The function that a transform returns, which pickles as the call that made it."""

import sys
from collections.abc import Callable
from functools import partial, update_wrapper, wraps
from types import MethodType
from typing import Any, ParamSpec

Function = Callable[..., Any]
P = ParamSpec("P")


class Transformed(partial[Any]):
    """As a partial, it adds next to nothing to a call."""

    __wrapped__: Function
    #: Makes this function again.
    recipe: Function

    def __get__(self, instance: Any, owner: Any = None) -> Any:
        return self if instance is None else MethodType(self, instance)

    def __reduce__(self) -> Any:
        # After a decorator, the original function can no longer be found by its name.
        name, module = vars(self).get("__qualname__", ""), sys.modules.get(self.__module__)
        found: Any = module
        for part in name.split("."):
            found = getattr(found, part, None)
        if found is not self:
            return self.recipe, ()
        if self.__module__ != "__main__":
            return name
        # Another process may have another __main__, so cloudpickle has to get at the original.
        while isinstance(found, Transformed):
            found, name = found.__wrapped__, f"{name}.__wrapped__"
        found.__qualname__ = name
        return self.recipe, ()

    def __repr__(self) -> str:
        inner = self.__wrapped__
        name = inner if isinstance(inner, Transformed) else getattr(inner, "__name__", inner)
        return f"{self.recipe.func.__name__}({name})"  # type: ignore[attr-defined]


def transform(make: Callable[P, Function]) -> Callable[P, Function]:
    @wraps(make)
    def public(*args: P.args, **kwargs: P.kwargs) -> Function:
        result = Transformed(inner := make(*args, **kwargs))
        update_wrapper(result, inner)
        result.__wrapped__ = args[0] if args else kwargs["fun"]  # type: ignore[assignment]
        result.recipe = partial(public, *args, **kwargs)
        return result

    public.__module__ = "lazyad"  # what users have pickled must not depend on where this lives
    return public
