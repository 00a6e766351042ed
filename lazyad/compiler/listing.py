"""Printing a program between the compiler's stages, for those who work on it.

LAZYAD_SHOW names the listings that go to standard error: any of `tensors`, `steps` and `code`.
"""

import os
import sys
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

from lazyad.compiler.ir.buffers import Access, Buffer
from lazyad.compiler.ir.steps import Control, ForeignCall, Swap
from lazyad.compiler.ir.tensors import Block, Tensor
from lazyad.compiler.passes.fusion import Nest


def show(name: str, lines: Iterable[str]) -> None:
    if name in os.environ.get("LAZYAD_SHOW", "").split(","):
        print(f"--- {name}", *lines, sep="\n", file=sys.stderr)


def _name(tensor: Tensor) -> str:
    return str(tensor.attr) if tensor.op == "scalar" else f"t{tensor.position}"


def tensors(block: Block, indent: str = "") -> Iterator[str]:
    """List the tensors that placement has kept. A star marks those that are stored."""
    for t in (t for t in block.tensors if t.uses and t.op != "scalar"):
        attr = f" {t.attr}" if type(t.attr) in (tuple, str, int) else ""
        call = f"{t.op}({', '.join(map(_name, t.args))}){attr}"
        has_value = t.op not in ("region", "yield", "check", "library", "python")
        value = (
            f"{_name(t)}: {t.dtype}{list(t.shape)} = {call}" if has_value else f"{_name(t)}: {call}"
        )
        yield f"{indent}{'*' if t.stored else ' '} {value}"
        for inner in t.attr.blocks if t.op == "region" else ():
            yield from tensors(inner, indent + "    ")


def _linear(row: Sequence[int]) -> str:
    terms = [f"{'' if n == 1 else n}{loop}" for n, loop in zip(row[1:], "ijklmnopq") if n]
    return "+".join(terms + [str(row[0])] * bool(row[0] or not terms)).replace("+-", "-")


class _Steps:
    def __init__(self) -> None:
        self.names: dict[Buffer, str] = defaultdict(lambda: f"b{len(self.names)}")

    def element(self, access: Access, positions: Sequence[tuple[int, Any]]) -> str:
        rows = list(map(_linear, access.index))
        for axis, position in positions:
            rows[axis] = f"{self.expression(position)}+{rows[axis]}".removesuffix("+0")
        return self.names[access.buffer] + (f"[{', '.join(rows)}]" if rows else "")

    def expression(self, expression: Any) -> str:
        op, _, *args = expression
        if op == "load":
            return self.element(args[0], args[2])
        if op in ("constant", "inside"):
            return str(args[0]) if op == "constant" else f"0 <= {_linear(args[0])} < {args[1]}"
        return f"{op}({', '.join(map(self.expression, args))})"

    def lines(self, steps: Sequence[Any], indent: str) -> Iterator[str]:
        for step in steps:
            if isinstance(step, Nest):
                yield f"{indent}over {list(step.extents)}:"
                for s in (s for assignment in step.assignments for s in assignment.statements):
                    value = self.expression(s.value)
                    target = (
                        f"{self.element(s.target, s.positions)} {s.fold or ''}="
                        if s.target
                        else s.op
                    )
                    yield f"{indent}    {target} {value}"
            elif isinstance(step, Control):
                head = step.head if isinstance(step.head, int) else self.names[step.head]
                for side, body in enumerate(step.bodies):
                    test = (
                        f"while {self.names[step.results[0]]} <"
                        if step.is_loop
                        else f"if {bool(side)} =="
                    )
                    yield f"{indent}{test} {head}:"
                    yield from self.lines(body, indent + "    ")
            elif isinstance(step, Swap):
                yield f"{indent}swap {self.names[step.a]}, {self.names[step.b]}"
            elif isinstance(step, ForeignCall):
                yield f"{indent}call({', '.join(self.names[buffer] for buffer in step.operands)})"
            else:
                yield f"{indent}in tiles of {step.size}:"
                yield from self.lines([nest for nest, _ in step.members], indent + "    ")


def steps(planned: Sequence[Any]) -> Iterator[str]:
    yield from _Steps().lines(planned, "")
