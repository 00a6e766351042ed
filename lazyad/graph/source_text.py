"""Writing small Python functions at run time, for checks that run on every jitted call."""

from collections.abc import Callable
from functools import lru_cache
from types import CodeType
from typing import Any

#: What a generated replay returns for a call that it does not fit.
MISS = object()


@lru_cache(maxsize=16)
def _compiled(text: str) -> CodeType:
    return compile(text, "<lazyad>", "exec")


class FunctionSource:
    """The lines of a function. Values are referred to by name, so no user's text becomes code."""

    def __init__(self, prefix: str = "c") -> None:
        self.prefix = prefix
        self.lines: list[str] = []
        self.values: dict[str, Any] = {}
        self._names: dict[int, str] = {}

    def name(self, value: Any) -> str:
        name = self._names.setdefault(id(value), f"{self.prefix}{len(self._names)}")
        self.values[name] = value
        return name

    def build(self, parameters: str) -> Callable[..., Any]:
        body = "".join(f"    {line}\n" for line in self.lines)
        exec(_compiled(f"def function({parameters}):\n{body}"), self.values)
        function: Callable[..., Any] = self.values.pop("function")  # else it would hold itself
        return function
