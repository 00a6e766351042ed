"""Regions that differ only in numbers share one function, as the calls of one kernel do.

A loop that is written out may hold a thousand regions with the same code. So a region is printed as
a template, in which each address and constant is a parameter. Those that all its uses agree on are
then written in, and the others become its words. Uses in recent plans count too, since an eager
loop around a captured one makes a new plan for each of its steps.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

from lazyad.compiler.cpu.convention import definition, from_word
from lazyad.compiler.cpu.ir import Function, Value

_DEFINITIONS = "; parameters"


class Template(NamedTuple):
    text: str
    #: The bits of each parameter, or None where the linker gives them.
    values: list[int | None]


class Parameters:
    def __init__(self, f: Function) -> None:
        self.f, self.values = f, list[int | None]()
        f.prologue.append(_DEFINITIONS)

    def new(self, bits: int | None, dtype: str = "q") -> Value:
        self.values.append(bits)
        with self.f.at_entry():
            return from_word(self.f, Value(f"%w{len(self.values) - 1}", "i64"), dtype)

    def template(self, name: str) -> Template:
        text = "\n".join([*sorted(self.f.declarations), definition(self.f, name)])
        return Template(text, self.values)


@lru_cache(maxsize=64)
def _agreed_so_far(text: str) -> list[int | None]:
    """Return the list that keeps the values on which a template's uses have agreed."""
    return []


def specialised(uses: Sequence[Template]) -> tuple[str, list[int]]:
    """Return the text of one template's function, and the parameters that are its words."""
    earlier, lines, varying = _agreed_so_far(uses[0].text), [], list[int]()
    columns = zip(earlier[:] or uses[0].values, *(use.values for use in uses), strict=True)
    earlier[:] = agreed = [bits[0] if len(set(bits)) == 1 else None for bits in columns]
    for k, bits in enumerate(agreed):
        if bits is not None:
            lines.append(f"%w{k} = add i64 0, {bits}")
        else:
            lines.append(f"%w{k}.at = getelementptr i64, ptr %words, i64 {len(varying)}")
            lines.append(f"%w{k} = load i64, ptr %w{k}.at")
            varying.append(k)
    return uses[0].text.replace(_DEFINITIONS, "\n".join(lines)), varying
