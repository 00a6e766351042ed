"""What is known, from a function's text alone, of its variables."""

from types import CodeType

from lazyad.frontend.sources import Definition, class_of


class Sites:
    def __init__(self, definition: Definition, code: CodeType) -> None:
        self.definition, self.code = definition, code
        self.own_variables = {*code.co_varnames, *code.co_cellvars}
        self._prefix = class_of(code).lstrip("_")

    def mangled(self, name: str) -> str:
        is_private = self._prefix and name.startswith("__") and not name.endswith("__")
        return f"_{self._prefix}{name}" if is_private else name
