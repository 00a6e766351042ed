"""The backward sweep of a graph whose structure keeps coming back, as straight-line Python.

A function that is differentiated again and again mostly records the same graph. Half of a small
sweep goes on finding out which node is next and how to call its rules, so that is written down
once. The code calls the same rules in the same order. On its way from the root it checks all that
it assumes of each node, and at the first difference it gives up, having changed nothing.
"""

from collections.abc import Callable, Sequence
from typing import Any

from numpy import matmul

from lazyad.graph.gradients import fit, passed_on
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.operators import user_rules
from lazyad.graph.source_text import FunctionSource
from lazyad.graph.state import local
from lazyad.graph.sweep import DENSE, ELEMENTWISE, accumulated, cached_operands, finished

#: Writing the code takes about as long as it saves in this many sweeps.
HOT = 200
_MOST_NODES = 2000
_GIVE_UP = "return None"


class RepeatedSweep:
    """The sweeps of one function, from its result to its inputs."""

    def __init__(self) -> None:
        self.count, self.next_attempt = 0, HOT
        self.rules = user_rules.version
        self.code: Callable[..., dict[Node, Any] | None] | None = None

    def __call__(
        self, inputs: Sequence[Node], root: Node, seed: Any, level: int
    ) -> dict[Node, Any] | None:
        """Return what a sweep with plain products gives, or None if that has to run instead."""
        code = self.code
        if code is None or self.rules != user_rules.version:
            self.count += 1
            if self.count < self.next_attempt:
                return None
            self.next_attempt, self.rules = 2 * self.count, user_rules.version
            self.code = code = _Writer(inputs, level).written(root)
            if code is None:
                return None
        try:
            found = code(inputs, root, seed, level, local.state)
        except (TypeError, ValueError):
            found = None  # as when a call has another number of inputs
        if found is None:
            self.code = None
        return found


class _Writer:
    """Node k is `n{k}` in the code, its gradient `g{k}`, and `o{k}` tells whether that is owned."""

    def __init__(self, inputs: Sequence[Node], level: int) -> None:
        self.inputs, self.level, self.source = inputs, level, FunctionSource()
        self.numbers = {node: k for k, node in enumerate(inputs)}
        self.reached: set[Node] = set()
        self.defers: bool | None = None

    def written(self, root: Node) -> Any:
        order = ancestors([root], lambda node: node.active & self.level, with_guards=False)
        if len(order) > _MOST_NODES or root in self.numbers:
            return None
        name, lines = self.source.name, self.source.lines
        k = self.numbers[root] = len(self.inputs)
        self.reached.add(root)
        lines += [f"[{', '.join(f'n{j}' for j in range(k))}] = inputs"]
        lines += [f"n{k}, g{k}, o{k} = root, seed, False"]
        for node in reversed(order):
            if node in self.reached and self.numbers[node] >= k:
                operator = node.operator
                if operator is None or not operator.own_rules or operator.region_rule:
                    return None
                self._step(node)
        ends = (j for j, node in enumerate(self.inputs) if node in self.reached)
        results = (f"n{j}: {name(finished)}(g{j}, o{j}, False)" for j in ends)
        lines.append(f"return {{{', '.join(results)}}}")
        return self.source.build("inputs, root, seed, level, state")

    def _step(self, node: Node) -> None:
        name, lines = self.source.name, self.source.lines
        operator, k, count = node.operator, self.numbers[node], len(node.inputs)
        differs = [f"n{k}.operator is not {name(operator)}", f"not n{k}.active & level"]
        differs += [f"n{k}.params"] * (not node.params)
        lines.append(f"if {' or '.join(differs)}: {_GIVE_UP}")
        lines.append(f"[{', '.join(f'p{j}' for j in range(count))}] = n{k}.inputs")
        rules = {}
        for j in reversed(range(count)):
            if operator.rules and (j >= len(operator.rules) or operator.rules[j] is None):
                continue
            if node.inputs[j].active & self.level:
                rules[j] = operator.rules[j] if operator.rules else operator.joint_rule
            else:
                lines.append(f"if p{j}.active & level: {_GIVE_UP}")
        operands = ", ".join(["y", *(f"a{j}" for j in range(count))])
        if any(rule is not passed_on for rule in rules.values()):
            defers = bool(operator.rules) and operator.family in ELEMENTWISE
            lines += [f"state.defers_nan_checks = {defers}"] * (defers is not self.defers)
            self.defers = defers
            lost = [f"(y := n{k}.output) is None"]
            lost += [f"(a{j} := p{j}.output) is None" for j in range(count)]
            lines.append(f"if {' or '.join(lost)}: {operands} = {name(cached_operands)}(n{k})")
        arguments = f"g{k}, {operands}" + f", **n{k}.params" * bool(node.params)
        if rules and not operator.rules:
            lines.append(f"parts = {name(operator.joint_rule)}({arguments})")
        for j, rule in rules.items():
            part = f"g{k}" if rule is passed_on else f"{name(rule)}({arguments})"
            self._add(part if operator.rules else f"parts[{j}]", node, j)
        lines.append(f"del g{k}")

    def _add(self, part: str, node: Node, position: int) -> None:
        name, lines = self.source.name, self.source.lines
        parent, found, is_owned = node.inputs[position], f"p{position}", f"o{self.numbers[node]}"
        is_known = parent in self.numbers
        k = self.numbers.setdefault(parent, len(self.numbers))
        lines.append(f"if {found} is not n{k}: {_GIVE_UP}" if is_known else f"n{k} = {found}")
        add = f"g{k}, o{k} = {name(accumulated)}"
        if parent in self.reached:
            lines.append(f"{add}(g{k}, o{k}, {part}, n{k}, {is_owned})")
            return
        self.reached.add(parent)
        lines += [
            f"g{k}, o{k} = {part}, {node.operator.function is matmul}",  # a product is a new array
            f"if type(g{k}) not in {name(DENSE)}:",
            f"    {add}(None, False, g{k}, n{k}, {is_owned})",
            f"    if g{k} is None: {_GIVE_UP}",
            f"elif g{k}.shape != n{k}.shape or g{k}.dtype is not n{k}.dtype:",
            f"    g{k} = {name(fit)}(g{k}, n{k})",
        ]
