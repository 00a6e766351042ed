"""The variables of a function that is being interpreted."""

import ast
import builtins
import inspect
from collections.abc import Callable, Mapping, Sequence
from functools import lru_cache
from types import CodeType
from typing import Any

from lazyad.frontend.capture.journal import UNBOUND, GiveUp, Place
from lazyad.frontend.sites import RUNNING, Text
from lazyad.frontend.sources import Definition

#: Two variables that no Python can name: how control is leaving, and the value that is returned.
JUMP, RESULT = ".jump", ".result"


@lru_cache(maxsize=1024)
def text_of(definition: Definition, code: CodeType) -> Text:
    return Text(definition, code)


class Frame:
    def __init__(
        self,
        text: Text,
        names: dict[str, Any],
        variables: dict[str, Any],
        *,
        own: frozenset[str] | None = None,
        cells: Mapping[str, Place] | None = None,
        parent: "Frame | None" = None,
    ) -> None:
        self.text, self.names, self.variables = text, names, variables
        self.own = (text.variables if own is None else own) | {JUMP, RESULT}
        #: Its other variables are in the cells of a real function, or in the frame that made it.
        self.cells, self.parent = cells or {}, parent
        variables[JUMP] = RUNNING

    def place(self, name: str) -> Place:
        if name in self.own:
            return Place(self.variables, name)
        if name in self.cells:
            return self.cells[name]
        if self.parent is not None and name not in self.text.globals:
            return self.parent.place(name)
        return Place(self.names, name)

    def load(self, name: str) -> Any:
        place = self.place(name)
        value = place.get()
        if value is UNBOUND and place.holder is self.names:
            value = getattr(builtins, name, UNBOUND)
        if value is UNBOUND:
            raise GiveUp(f"it may read {name} before that is assigned")
        return value


def bound_arguments(
    given: ast.arguments, defaults: Sequence[Any], keyword_defaults: Mapping[str, Any]
) -> Callable[..., dict[str, Any]]:
    """Return a function from a call's arguments to the variables that the callee starts with."""
    positional = [*given.posonlyargs, *given.args]
    names = [parameter.arg for parameter in positional]
    is_simple = not (given.vararg or given.kwarg or given.kwonlyargs)

    def bind(*args: Any, **kwargs: Any) -> dict[str, Any]:
        if is_simple and not kwargs and len(args) == len(names):
            return dict(zip(names, args))
        P = inspect.Parameter
        known = dict(zip(names[len(names) - len(defaults) :], defaults)) | dict(keyword_defaults)
        groups: list[tuple[Sequence[ast.arg | None], Any]] = [
            (given.posonlyargs, P.POSITIONAL_ONLY),
            (given.args, P.POSITIONAL_OR_KEYWORD),
            ([given.vararg], P.VAR_POSITIONAL),
            (given.kwonlyargs, P.KEYWORD_ONLY),
            ([given.kwarg], P.VAR_KEYWORD),
        ]
        parameters = [
            P(a.arg, kind, default=known.get(a.arg, P.empty))
            for group, kind in groups
            for a in group
            if a
        ]
        bound = inspect.Signature(parameters).bind(*args, **kwargs)
        bound.apply_defaults()
        return dict(bound.arguments)

    return bind
