"""What a piece of code does with each attribute that it looks up."""

import dis
from types import CodeType
from typing import Any

_LOADS = ("LOAD_ATTR", "LOAD_METHOD", "IMPORT_FROM")
_CACHE_SIZE = 4096
#: By offset: the attribute's name, and whether it is called on the spot or given to isinstance.
Loads = dict[int, tuple[str, bool]]
_loads: dict[int, tuple[CodeType, Loads]] = {}


def attribute_loads(code: CodeType) -> Loads:
    # Hashing a code object is slow, so the key is its id, and the entry keeps it alive.
    entry = _loads.get(id(code))
    if entry is None:
        if len(_loads) > _CACHE_SIZE:
            _loads.clear()
        entry = _loads[id(code)] = code, _find_loads(code)
    return entry[1]


def _find_loads(code: CodeType) -> Loads:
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
