"""The half of the interpreter that runs statements.

`break`, `continue` and `return` store to a hidden variable. Where a branch has made that a node,
the statements that follow are recorded in a branch on it.
"""

import ast
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from math import inf
from typing import Any

import numpy as np

from lazyad.errors import Location
from lazyad.frontend import operations
from lazyad.frontend.capture import regions, selections
from lazyad.frontend.capture.expressions import Evaluator, resolved
from lazyad.frontend.capture.frames import JUMP, RESULT, Frame
from lazyad.frontend.capture.integers import simplified
from lazyad.frontend.capture.journal import UNBOUND, GiveUp
from lazyad.frontend.capture.regions import Loop, Peel
from lazyad.frontend.capture.selections import Selection
from lazyad.frontend.capture.steps import Steps, most_steps, steps_of
from lazyad.frontend.rewriting import operator_name
from lazyad.frontend.sites import (
    BREAKING,
    CONTINUING,
    EXHAUSTED,
    RETURNING,
    RUNNING,
    always_leaves,
    jumps_in,
)
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import modes
from lazyad.ops.control.assuming import assume
from lazyad.ops.control.primitives import UNBOUNDED

Block = Sequence[ast.stmt]
# A loop of so few steps is written out, and one of up to so many if it cannot be captured.
_FEW_STEPS, _SOME_STEPS = 4, 64
MOST_PEELS = 2
_RETURN_NONE = ast.Return(None)


def _raises(block: Block) -> bool:
    return bool(block) and isinstance(block[-1], ast.Raise) and not jumps_in(block)


def _same(value: Any) -> Any:
    return value


def _returning(statements: Block) -> Block:
    return statements if always_leaves(statements) else [*statements, _RETURN_NONE]


class Interpreter(Evaluator):
    def _set(self, name: str, value: Any) -> None:
        self.journal.store(self.frame.place(name), value)

    def run_body(self, frame: Frame) -> Any:
        outer, self.frame = self.frame, frame
        try:
            return self.run_to_end(frame.text.body)
        finally:
            self.frame = outer

    def run_to_end(self, statements: Block) -> Any:
        self.run_block(_returning(statements))
        return resolved(self.frame.load(RESULT))

    def run_block(self, statements: Block, first: int = 0) -> None:
        for position in range(first, len(statements)):
            statement = statements[position]
            if type(jump := self.frame.variables[JUMP]) is not int or jump != RUNNING:
                rest = partial(self.run_block, statements, position)
                return self._if_running(rest, self._needed_after(statements))
            if isinstance(statement, ast.If):
                if self.run_if(
                    statement, self.condition(statement.test), statements[position + 1 :]
                ):
                    return None
            elif (run := getattr(self, f"_run_{type(statement).__name__}", None)) is not None:
                run(statement)
            elif not isinstance(statement, ast.Pass | ast.Global | ast.Nonlocal):
                raise GiveUp(f"it has a {type(statement).__name__.lower()} statement")
        return None

    def _needed_after(self, statements: Block) -> regions.IsNeeded:
        """What may be read after a block, however it is left."""
        text, variables = self.frame.text, self.frame.variables
        exits = [statements[-1], *(node for node in statements if jumps_in([node]) - {ast.Return})]
        return lambda place: (
            place.holder is not variables
            or any(text.is_live_after(node, place.key) for node in exits)
        )

    def _needed_between(self, loop: ast.AST, *, tells_why: bool = True) -> regions.IsNeeded:
        text, variables = self.frame.text, self.frame.variables
        return lambda place: (
            place.holder is not variables
            or (tells_why if place.key == JUMP else text.is_live_between(loop, place.key))
        )

    def _if_running(self, run: Callable[[], None], needed: regions.IsNeeded) -> None:
        def go_on() -> None:
            self._set(JUMP, RUNNING)
            run()

        if isinstance(jump := self.frame.variables[JUMP], ArrayNode):
            regions.branch(self.journal, jump == RUNNING, [lambda: None, go_on], needed)
        elif jump == RUNNING:
            run()

    def run_if_to_end(self, node: ast.If, condition: Any, rest: Block | None) -> None:
        """Run an `if` whose test is known, and the rest of the function if that is given."""
        rest = () if rest is None else _returning(rest)
        if not self.run_if(node, condition, rest):
            self.run_block([node, *rest], 1)

    def run_if(self, node: ast.If, condition: Any, rest: Block) -> bool:
        """Run an `if`. Tell whether that has taken in the rest of its block."""
        sides = [node.orelse, node.body]
        if not isinstance(condition, ArrayNode):
            self.run_block(sides[condition])
            return False
        for taken, side in enumerate(sides):
            if _raises(side):
                assume(condition ^ bool(taken))
                self.run_block(sides[1 - taken])
                return False
        # If one side leaves, the rest is part of the other, and needs no branch of its own.
        takes_rest = bool(rest) and any(map(always_leaves, sides))
        blocks = [
            [*side, *rest] if takes_rest and not always_leaves(side) else side for side in sides
        ]
        needed = self._needed_after([node, *rest] if takes_rest else [node])
        regions.branch(
            self.journal, condition, [partial(self.run_block, b) for b in blocks], needed
        )
        return takes_rest

    # Simple statements.

    def assign(self, target: ast.expr, value: Any) -> None:
        if isinstance(target, ast.Name):
            self._set(target.id, value)
        elif isinstance(target, ast.Attribute):
            operations.set_attribute(
                self.value(target.value), self.frame.text.mangled(target.attr), value
            )
        elif isinstance(target, ast.Subscript):
            self.store_item(*self.subscripted(target), value)
        else:
            self._unpack(target.elts, list(self.iterable(value)))  # type: ignore[attr-defined]

    def _unpack(self, targets: Sequence[Any], values: list[Any]) -> None:
        for first, target in enumerate(targets):
            if isinstance(target, ast.Starred) and len(values) >= len(targets) - 1:
                last = len(values) - (len(targets) - first - 1)
                values[first:last] = [self.journal.note_new(values[first:last])]
        for target, value in zip(targets, values, strict=True):
            self.assign(target.value if isinstance(target, ast.Starred) else target, value)

    def _run_Assign(self, node: ast.Assign) -> None:
        value = self.value(node.value)
        for target in node.targets:
            self.assign(target, value)

    def _run_AnnAssign(self, node: ast.AnnAssign) -> None:
        if node.value is not None:
            self.assign(node.target, self.value(node.value))

    def _run_AugAssign(self, node: ast.AugAssign) -> None:
        target, name = node.target, operator_name(node.op, in_place=True)
        if isinstance(target, ast.Name):
            old = self._Name(target)
            if type(old) is Selection:
                raise GiveUp("it writes to a slice whose length varies, under another name")
            return self._set(target.id, self.operate(name, old, self.value(node.value)))
        if isinstance(target, ast.Attribute):
            owner = self.value(target.value)
            new = self.operate(name, self.attribute(owner, target.attr), self.value(node.value))
            return operations.set_attribute(owner, self.frame.text.mangled(target.attr), new)  # type: ignore[no-any-return]
        owner, index = self.subscripted(target)
        old = self.item(owner, index)
        if not selections.varies(index):
            return self.store_item(owner, index, self.operate(name, old, self.value(node.value)))
        new = self.operate(operator_name(node.op), old, self.value(node.value))
        if not np.can_cast(new.dtype, old.dtype, "same_kind"):
            raise TypeError("the result does not fit its array")
        return self.store_item(owner, index, new)

    def _run_Expr(self, node: ast.Expr) -> None:
        self.value(node.value)

    def _run_Delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if not isinstance(target, ast.Name):
                raise GiveUp("it deletes an item or an attribute")
            self._set(target.id, UNBOUND)

    def _run_FunctionDef(self, node: ast.FunctionDef) -> None:
        if node.decorator_list:
            raise GiveUp("it defines a function with a decorator")
        if any(isinstance(part, ast.Nonlocal) for part in ast.walk(node)):
            raise GiveUp("it defines a function that assigns to a variable of the one around it")
        self._set(node.name, self.defined(node))

    def _run_Assert(self, node: ast.Assert) -> None:
        assume(not __debug__ or self.condition(node.test))

    def _run_Return(self, node: ast.Return) -> None:
        self._set(RESULT, node.value and self.value(node.value))
        self._set(JUMP, RETURNING)

    def _run_Break(self, node: ast.Break) -> None:
        self._set(JUMP, BREAKING)

    def _run_Continue(self, node: ast.Continue) -> None:
        self._set(JUMP, CONTINUING)

    def _run_Try(self, node: ast.Try) -> None:
        """No handler ever runs here: an exception ends the capture, or fails its region."""
        if node.finalbody and jumps_in([node]):
            raise GiveUp("it jumps out of a try statement that has a finally")
        self.run_block([*node.body, *node.orelse, *node.finalbody])

    def _run_With(self, node: ast.With) -> None:
        manager = self.value(node.items[0].context_expr)
        is_quiet = type(manager) is np.errstate and "raise" not in ast.dump(node.items[0])
        if len(node.items) > 1 or not (is_quiet or type(manager) is modes):
            raise GiveUp("it has a with statement")
        with manager:
            self.run_block(node.body)

    # Loops.

    def _one_step(self, node: Any, item: Callable[[], Any]) -> None:
        """Run a loop's body, and leave in JUMP why the loop ends, if it does."""
        self._set(JUMP, RUNNING)
        if isinstance(node, ast.For):
            self.assign(node.target, item())
            self.run_block(node.body)
        elif isinstance(condition := self.condition(node.test), ArrayNode):
            sides = [lambda: self._set(JUMP, EXHAUSTED), lambda: self.run_block(node.body)]
            regions.branch(self.journal, condition, sides, self._needed_between(node))
        else:
            self.run_block(node.body) if condition else self._set(JUMP, EXHAUSTED)
        jump, kinds = self.frame.variables[JUMP], jumps_in(node.body)
        if ast.Continue in kinds:
            may_end = len(kinds) > 1 or isinstance(node, ast.While)
            self._set(JUMP, jump * (jump != CONTINUING) if may_end else RUNNING)

    def loop_of(self, node: Any, steps: Steps | None, done: int) -> Loop:
        """Prepare the region of a loop's steps, but for those that are done."""

        def step(counter: Any) -> Any:
            self._one_step(node, lambda: steps.at(counter + done if done else counter))  # type: ignore[union-attr]
            return self.frame.variables[JUMP] == RUNNING

        most = inf if steps is None else most_steps(steps) - done
        may_pause = steps is None and not self.journal.depth
        tells_why = bool(node.orelse) or ast.Return in jumps_in(node.body) or may_pause
        needed = self._needed_between(node, tells_why=tells_why)
        count = (
            UNBOUNDED
            if steps is None
            else simplified(steps.length - done)
            if done
            else steps.length
        )
        return Loop(self.journal, step, needed, count, int(min(most, UNBOUNDED)))

    def location(self, node: Any) -> Location:
        return self.frame.text.location._replace(line=node.lineno)

    def _write_out(self, node: Any, items: Iterable[Callable[[], Any]]) -> None:
        for item in items:
            self._if_running(partial(self._one_step, node, item), self._needed_between(node))

    def _run_For(self, node: ast.For) -> None:
        values = self.value(node.iter)
        steps = steps_of(values)
        if steps is None:
            self._write_out(node, [partial(_same, x) for x in self.iterable(values)])
        elif isinstance(steps.length, ArrayNode):
            self._as_region(node, steps, 0)
        else:
            self._counted(node, steps)
        self._after(node)

    def _counted(self, node: ast.For, steps: Steps, done: int = 0) -> None:
        rest = (partial(steps.at, k) for k in range(done, steps.length))
        if steps.length - done <= _FEW_STEPS:
            return self._write_out(node, rest)
        try:
            self._as_region(node, steps, done, may_peel=done < MOST_PEELS)
        except Peel:
            self._write_out(node, [next(rest)])
            self._if_running(
                partial(self._counted, node, steps, done + 1), self._needed_between(node)
            )
        except (GiveUp, Exception):
            if steps.length > _SOME_STEPS:
                raise
            self._write_out(node, rest)
        return None

    def _as_region(
        self, node: Any, steps: Steps | None, done: int, *, may_peel: bool = False
    ) -> None:
        if steps is None or most_steps(steps) > done:
            loop = self.loop_of(node, steps, done)
            loop.apply(loop.record(may_peel=may_peel), self.location(node))

    def _run_While(self, node: ast.While) -> None:
        try:
            self._as_region(node, None, 0, may_peel=True)
        except Peel:
            self._one_step(node, lambda: None)
            self._if_running(partial(self._as_region, node, None, 0), self._needed_between(node))
        self._after(node)

    def _after(self, node: Any) -> None:
        """Take up the code that follows a loop, starting with its else clause."""
        jump, kinds = self.frame.variables[JUMP], jumps_in(node.body)
        self._set(JUMP, RETURNING * (jump == RETURNING) if ast.Return in kinds else RUNNING)
        if not node.orelse:
            return
        ended = (jump == RUNNING) | (jump == EXHAUSTED) if kinds - {ast.Continue} else True
        if isinstance(ended, ArrayNode):
            if _raises(node.orelse):
                return assume(ended ^ True)
            sides = [partial(self.run_block, block) for block in ((), node.orelse)]
            regions.branch(self.journal, ended, sides, self._needed_after([node]))
        elif ended:
            self.run_block(node.orelse)
