"""What a piece of code does with each attribute that it looks up."""

import dis
from types import CodeType
from typing import Any

from lazyad.errors import is_installed

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_CACHE_SIZE = 4096
#: By offset: the attribute's name, and whether it is called on the spot or given to isinstance.
Loads = dict[int, tuple[str, bool]]
#: By a code object's id, since hashing it is slow. The entry keeps the code alive.
examined: dict[int, tuple[CodeType, bool, Loads]] = {}


def examine(code: CodeType) -> tuple[CodeType, bool, Loads]:
    """Return the code, whether it belongs to a library, and its loads once they are asked for."""
    if len(examined) > _CACHE_SIZE:
        examined.clear()
    entry = examined[id(code)] = code, is_installed(code.co_filename), {}
    return entry


def find_loads(code: CodeType) -> Loads:
    # How a call is compiled varies by Python version; that it starts where its callee does, not.
    call_ends: dict[Any, Any] = {}
    tests: list[tuple[Any, Any]] = []
    loads, following = [], ""
    for instruction in reversed(list(dis.get_instructions(code))):
        line, last_line, column, last_column = instruction.positions or dis.Positions()
        start = None if column is None else (line, column)
        if instruction.opname in _LOADS:
            loads.append((instruction, None if following in _LOADS else start))
        elif start and instruction.opname.startswith("CALL"):
            call_ends[start] = last_line, last_column
        elif instruction.argval == "isinstance" and start in call_ends:
            tests.append((start, call_ends[start]))
        following = instruction.opname
    return {
        load.offset: (
            load.argval,
            start is not None and (start in call_ends or any(a < start < b for a, b in tests)),
        )
        for load, start in loads
    }
