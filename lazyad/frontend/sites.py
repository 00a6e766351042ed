"""What is known, from a function's text alone, of its variables, its loops and its branches."""

import ast
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from types import CodeType
from typing import Any

from lazyad.errors import Location
from lazyad.frontend.sources import Definition, class_of

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_LOOPS = ast.For | ast.While
Names = frozenset[str]
#: How control leaves a block. A `while` loop is exhausted when its test fails.
RUNNING, CONTINUING, BREAKING, RETURNING, EXHAUSTED = range(5)


def _own_nodes(roots: Iterable[Any]) -> Iterator[Any]:
    """Walk a tree, but not into the functions and classes that it defines."""
    pending = list(roots)
    for node in pending:
        yield node
        if not isinstance(node, _SCOPES):
            pending += ast.iter_child_nodes(node)


def assigned_in(*roots: Any) -> Names:
    found: set[str] = set()
    hidden: set[Any] = set()
    for node in _own_nodes(roots):
        kind = type(node)
        if kind is ast.Name and type(node.ctx) is not ast.Load and node not in hidden:
            found.add(node.id)
        elif kind is ast.comprehension:
            hidden.update(ast.walk(node.target))
        elif kind is ast.alias:
            found.add((node.asname or node.name).partition(".")[0])
        elif kind is not ast.keyword and isinstance(name := getattr(node, "name", None), str):
            found.add(name)
    return frozenset(found)


def _used_in(*roots: Any) -> Names:
    nodes = [node for root in roots if root is not None for node in ast.walk(root)]
    updated = [node.target for node in nodes if type(node) is ast.AugAssign]
    loaded = [node for node in nodes if type(getattr(node, "ctx", None)) is not ast.Store]
    return frozenset(node.id for node in (*loaded, *updated) if type(node) is ast.Name)


def jumps_in(statements: Sequence[Any]) -> set[type]:
    """Return the kinds of statement by which control can leave a block."""
    found: set[type] = set()
    for node in statements:
        if isinstance(node, ast.Break | ast.Continue | ast.Return):
            found.add(type(node))
        elif isinstance(node, _LOOPS):
            found |= jumps_in(node.body) & {ast.Return} | jumps_in(node.orelse)
        elif not isinstance(node, _SCOPES | ast.expr):
            found |= jumps_in(list(ast.iter_child_nodes(node)))
    return found


def always_leaves(statements: Sequence[Any]) -> bool:
    last = statements[-1] if statements else None
    if isinstance(last, ast.If):
        return always_leaves(last.body) and always_leaves(last.orelse)
    return isinstance(last, ast.Break | ast.Continue | ast.Return | ast.Raise)


class Text:
    """The facts of one function. A variable is *live* where its value may still be read."""

    def __init__(self, definition: Definition, code: CodeType) -> None:
        #: `code` is the function's, or that of one around it.
        self.definition, self.code = definition, code
        self.location = Location(code.co_filename, code.co_firstlineno, code.co_name)
        self._prefix = class_of(code).lstrip("_")
        body = definition.body
        self.body = body if isinstance(body, list) else [ast.copy_location(ast.Return(body), body)]
        #: By statement: the variables that are live after it, or wherever it may jump to.
        self._live_after: dict[ast.AST, Names] = {}
        #: By loop: those that are live between two steps.
        self._live_between: dict[ast.AST, Names] = {}

    def mangled(self, name: str) -> str:
        is_private = self._prefix and name.startswith("__") and not name.endswith("__")
        return f"_{self._prefix}{name}" if is_private else name

    def _declared(self, kind: type[ast.Global | ast.Nonlocal]) -> Names:
        statements = (node for node in _own_nodes(self.body) if isinstance(node, kind))
        return frozenset(name for statement in statements for name in statement.names)

    @cached_property
    def globals(self) -> Names:
        return self._declared(ast.Global)

    @cached_property
    def variables(self) -> Names:
        given = [node.arg for node in ast.walk(self.definition.args) if type(node) is ast.arg]
        return (assigned_in(*self.body) | {*given}) - self.globals - self._declared(ast.Nonlocal)

    @cached_property
    def _always_live(self) -> Names:
        """What an inner function or a handler reads, it may read at any time."""
        self._before(self.body, frozenset(), (frozenset(), frozenset()))
        nodes = list(_own_nodes(self.body))
        later = [n for n in nodes if isinstance(n, _SCOPES | ast.ExceptHandler | ast.GeneratorExp)]
        later += [part for node in nodes for part in getattr(node, "finalbody", ())]
        reads_all = _used_in(*self.body) & {"locals", "vars", "eval", "exec"}
        return self.variables if reads_all else _used_in(*later)

    def is_live_after(self, statement: ast.AST, name: str) -> bool:
        is_own = name in self.variables and name not in self._always_live
        live = () if isinstance(statement, ast.Return) else self._live_after.get(statement, (name,))
        return not is_own or name in live

    def is_live_between(self, loop: ast.AST, name: str) -> bool:
        is_own = name in self.variables and name not in self._always_live
        return not is_own or name in self._live_between.get(loop, (name,))

    def _before(self, block: Sequence[Any], live: Names, targets: tuple[Names, Names]) -> Names:
        """Return what is live before a block, given what is after it, at a break and a continue."""
        for node in reversed(block):
            jumps = jumps_in([node])
            reached = (t for t, kind in zip(targets, (ast.Break, ast.Continue)) if kind in jumps)
            self._live_after[node] = live.union(*reached)
            live = self._before_one(node, live, targets)
        return live

    def _before_one(self, node: Any, live: Names, targets: tuple[Names, Names]) -> Names:
        if isinstance(node, ast.Break | ast.Continue):
            return targets[isinstance(node, ast.Continue)]
        if isinstance(node, ast.Return):
            return _used_in(node)
        if isinstance(node, ast.If):
            sides = (self._before(side, live, targets) for side in (node.body, node.orelse))
            return _used_in(node.test).union(*sides)
        if isinstance(node, _LOOPS):
            return self._before_loop(node, live, targets)
        if isinstance(node, ast.Assign | ast.AugAssign | ast.Expr):
            is_sure = not any(type(part) is ast.NamedExpr for part in ast.walk(node))
            return (live - assigned_in(node) if is_sure else live) | _used_in(node)
        # Any part of another statement may run, or be left by an exception.
        live = self._live_after[node] | _used_in(node)
        parts = node, *getattr(node, "handlers", ()), *getattr(node, "cases", ())
        for part in () if isinstance(node, _SCOPES) else parts:
            for field in "body", "orelse", "finalbody":
                self._before(getattr(part, field, ()), live, (targets[0] | live, targets[1] | live))
        return live

    def _before_loop(self, node: Any, live: Names, targets: tuple[Names, Names]) -> Names:
        target, test = getattr(node, "target", None), getattr(node, "test", None)
        between = self._before(node.orelse, live, targets) | _used_in(test, target) | live
        for _ in range(2):  # the second time, what the next step reads is live at the end
            inside = self._before(node.body, between, (live, between))
            between |= inside - assigned_in(target) if target else inside
        self._live_between[node] = between
        return between | _used_in(getattr(node, "iter", None))

    def rest_after(self, statement: ast.stmt) -> list[ast.stmt] | None:
        """List what runs from a statement to the end, if only `if` statements enclose it."""

        def search(block: Sequence[ast.stmt]) -> list[ast.stmt] | None:
            for position, node in enumerate(block):
                inner = [node] if node is statement else None
                if isinstance(node, ast.If) and inner is None:
                    inner = search(node.body) or search(node.orelse)
                if inner is not None:
                    return [*inner, *block[position + 1 :]]
            return None

        return search(self.body)


class Site:
    """A loop or a branch in rewritten code, and what earlier calls have learnt about it."""

    def __init__(self, text: Text, node: Any, assigned: Sequence[str]) -> None:
        self.text, self.node, self.assigned = text, node, assigned
        #: How often it has been reached, and the call from which a capture is worth trying again.
        self.visits = self.next_attempt = 0
        #: When a capture last failed.
        self.failed_at = 0
        #: Estimates, in seconds: one step when it is written out, and all such steps so far.
        self.step_cost: float | None = None
        self.spent = 0.0
        #: Why it could not be captured, the last time that it was tried.
        self.obstacle: str | None = None
        #: The target of the `for` loop that a `while` loop is rewritten as.
        self.step = None
