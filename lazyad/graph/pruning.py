"""Inside a transform, a large cache is dropped once neither the user nor a rule can want it.

Its memory then serves the next result, which is quicker than touching new pages.
"""

import dis
from functools import cache
from itertools import pairwise, repeat
from math import prod
from typing import Any

from numpy import ndarray

from lazyad.graph.devices import OnDevice
from lazyad.graph.handles import CachedNode
from lazyad.graph.ledger import VARIABLES
from lazyad.graph.nodes import Node
from lazyad.graph.state import Scope

#: In elements.
LARGE = 1 << 14
_MOST_WATCHED = 16


@cache
def _parameters_read(code: Any) -> list[bool]:
    """Tell, for each positional parameter and then for `*args`, whether the code uses its value."""
    names = set(code.co_cellvars)
    for instruction, following in pairwise(dis.get_instructions(code)):
        if "FAST" in instruction.opname:
            found = (
                instruction.argval if type(instruction.argval) is tuple else (instruction.argval,)
            )
            is_form = following.opname == "LOAD_ATTR" and following.argval in ("shape", "dtype")
            names.update(found[:-1] if is_form else found)
    rest = code.co_varnames[code.co_argcount + code.co_kwonlyargcount :][:1]
    return [
        *(name in names for name in code.co_varnames[: code.co_argcount]),
        bool(names & {*rest}),
    ]


def is_read(node: Node, operand: int) -> bool:
    """Tell whether a node's gradient needs its output (0) or one of its inputs (from 1)."""
    operator = node.operator
    if not operator.own_rules or operator.region_rule:
        return True
    if operator.partial and operand < 2:
        return False
    for parent, rule in zip(node.inputs, operator.rules or repeat(operator.joint_rule)):
        if parent.active and rule is not None:
            flags = _parameters_read(rule.__code__)
            if flags[min(operand + 1, len(flags) - 1)]:
                return True
    return False


def prune(scope: Scope, node: Node) -> None:
    """Take note of a new node. A trace for the compiler runs no rule on its caches."""
    watched, is_differentiated = scope.watched, node.active and not scope.is_staging
    if is_differentiated:
        for operand, parent in enumerate(node.inputs, 1):
            if parent in watched and is_read(node, operand):
                watched.remove(parent)
    for old in watched[:]:
        handle = old.handle()
        if handle is None or (type(handle) is CachedNode and handle.node is not old):
            old.output = None
            watched.remove(old)
    output = node.output
    if type(output) is ndarray and type(output.base) is ndarray:
        output = output.base  # even a small view keeps all of that alive
    if type(output) not in (ndarray, OnDevice) or prod(output.shape) < LARGE:
        return
    may_recompute = node.sources and node.operator.trusted and not node.active & VARIABLES
    if may_recompute and not (is_differentiated and is_read(node, 0)):
        watched.append(node)
        if len(watched) > _MOST_WATCHED:
            del watched[0]
