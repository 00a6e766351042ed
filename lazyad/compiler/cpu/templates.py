"""Regions that differ only in numbers share one function, as the calls of one kernel do.

A loop that is written out may hold a thousand regions with the same code. So a region is printed as
a template, in which each address and constant is a parameter. Those that all its uses agree on are
then written in, and the others become its words.
"""

from collections.abc import Sequence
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


def specialised(uses: Sequence[Template]) -> tuple[str, list[int]]:
    """Return the text of one template's function, and the parameters that are its words."""
    lines, varying = [], list[int]()
    for k, bits in enumerate(zip(*(use.values for use in uses), strict=True)):
        if len(set(bits)) == 1 and bits[0] is not None:
            lines.append(f"%w{k} = add i64 0, {bits[0]}")
        else:
            lines.append(f"%w{k}.at = getelementptr i64, ptr %words, i64 {len(varying)}")
            lines.append(f"%w{k} = load i64, ptr %w{k}.at")
            varying.append(k)
    return uses[0].text.replace(_DEFINITIONS, "\n".join(lines)), varying
