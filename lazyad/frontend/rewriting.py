"""Rewriting a function's syntax tree, so that the front end sees what the function does.

Each call, operator, attribute, subscript and handler is routed through a *helper*, and keeps its
line and column. `a.b * c[i]` becomes `mul(attribute(a, "b"), item(c, i))`. The helpers are
constants of the new code, so the function's globals stay as they are. Inner functions and classes
keep their own code, which is rewritten when it is called.
"""

import ast
import copy
import inspect
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any, TypeVar

from lazyad.frontend.sites import RETURNING, RUNNING, Site, Text, jumps_in
from lazyad.frontend.sources import Definition, compile_like, inner_code

Function = TypeVar("Function", bound=Callable[..., Any])

#: By name: what rewritten code calls.
HELPERS: dict[str, Callable[..., Any]] = {}
#: The attributes of nodes that arrays lack. Installed code must not find them.
NODE_ATTRIBUTES: set[str] = set()
_MARK = "\0lazyad "
_LOAD, _STORE = ast.Load(), ast.Store()
_COMBINING = frozenset({"zip", "enumerate", "reversed", "pairwise", "product", "ndindex"})
# They run through all of a generator at once, so it may as well be a list.
_EXHAUSTING = frozenset({"sum", "fsum", "list", "tuple", "min", "max"})
_NEVER_NODES = frozenset({"isinstance", "issubclass", "hasattr", "callable", "len", "isscalar"})
_INLINE = ("<listcomp>", "<setcomp>", "<dictcomp>", "<genexpr>")


def helper(function: Function) -> Function:
    HELPERS[function.__name__] = function
    return function


def operator_name(operator: ast.AST, *, in_place: bool = False) -> str:
    return "InPlace" * in_place + type(operator).__name__


def _place(like: Any) -> dict[str, Any]:
    return {
        "lineno": like.lineno,
        "col_offset": like.col_offset,
        "end_lineno": like.end_lineno,
        "end_col_offset": like.end_col_offset,
    }


def _is_none(node: ast.expr) -> bool:
    return type(node) is ast.Constant and (node.value is None or node.value is ...)


def _is_never_node(test: Any) -> bool:
    if type(test) is ast.UnaryOp and type(test.op) is ast.Not:
        return _is_never_node(test.operand)
    if type(test) is ast.BoolOp:
        return all(map(_is_never_node, test.values))
    if type(test) is ast.Compare:
        is_text = type(getattr(test.comparators[0], "value", None)) is str
        return is_text or type(test.ops[0]) in (ast.Is, ast.IsNot, ast.In, ast.NotIn)
    function = getattr(test, "func", None)
    return getattr(function, "id", getattr(function, "attr", "")) in _NEVER_NODES


class _Rewriter:
    """Builds a new tree, and leaves the given one as it is."""

    def __init__(self, text: Text, is_installed: bool) -> None:
        self.text, self.is_installed = text, is_installed
        self.own_variables = {*text.code.co_varnames, *text.code.co_cellvars}
        #: Each name that has been stored to so far.
        self.stores: list[str] = []
        self.constants: dict[str, Any] = {}

    def visit(self, node: Any) -> Any:
        kind = type(node)
        if kind is list:
            found = list(map(self.visit, node))
            return [part for item in found for part in (item if type(item) is list else [item])]
        if (method := _METHODS.get(kind)) is not None:
            return method(self, node)
        return self.rebuilt(node) if isinstance(node, ast.AST) and node._fields else node

    def rebuilt(self, node: Any, **changes: Any) -> Any:
        fields = {
            name: changes[name] if name in changes else self.visit(getattr(node, name, None))
            for name in node._fields
        }
        return type(node)(**fields, **(_place(node) if hasattr(node, "end_col_offset") else {}))

    def constant(self, value: Any, at: Any) -> Any:
        self.constants[mark := f"{_MARK}{id(value)}"] = value
        return ast.Constant(mark, **_place(at))

    def call(self, name: str, at: Any, *args: Any) -> ast.Call:
        place = _place(at)
        # The compiler warns of a constant that is called, but not of this, which it folds to one.
        parts = [ast.Constant(0, **place), self.constant(HELPERS[name], at)]
        return ast.Call(ast.BoolOp(ast.Or(), parts, **place), list(args), [], **place)

    def name_of(self, node: ast.Attribute) -> ast.Constant:
        return ast.Constant(self.text.mangled(node.attr), **_place(node))

    def unchanged(self, node: Any) -> Any:
        return node

    visit_Constant = unchanged

    def visit_Name(self, node: ast.Name) -> Any:
        if type(node.ctx) is not ast.Load:
            self.stores.append(node.id)
        return node

    def visit_Lambda(self, node: Any) -> Any:
        """Of an inner function, only the defaults run here."""
        self.stores += [node.name] if hasattr(node, "name") else []
        new = copy.copy(node)
        new.args = args = copy.copy(node.args)
        args.defaults, args.kw_defaults = self.visit(args.defaults), self.visit(args.kw_defaults)
        return new

    visit_FunctionDef = visit_AsyncFunctionDef = visit_Lambda

    def visit_ClassDef(self, node: ast.ClassDef) -> Any:
        """Of a class, the values of its attributes and the defaults of its methods run here."""
        new = copy.copy(node)
        new.body = list(map(copy.copy, node.body))
        for position, statement in enumerate(new.body):
            if isinstance(statement, ast.Assign | ast.AnnAssign):
                statement.value = self.visit(statement.value)
            elif isinstance(statement, ast.FunctionDef | ast.ClassDef):
                new.body[position] = self.visit(statement)
        return new

    def visit_Call(self, node: ast.Call, router: str = "routed") -> ast.Call:
        function = node.func
        if type(function) is ast.Attribute and router == "routed" and not self.is_hidden(function):
            callee = self.call("method", node, self.visit(function.value), self.name_of(function))
        else:
            callee = self.call(router, node, self.visit(function))
        name, args = getattr(function, "id", getattr(function, "attr", "")), []
        for arg in node.args:
            if router != "routed" and name in _COMBINING:
                args.append(self.stepped(arg))
            elif type(arg) is ast.GeneratorExp and name in _EXHAUSTING:
                args.append(self.visit_ListComp(arg))
            else:
                args.append(self.visit(arg))
        return ast.Call(callee, args, self.visit(node.keywords), **_place(node))

    def stepped(self, node: Any) -> Any:
        """Rewrite what a loop runs over."""
        function = getattr(node, "func", None)
        combines = getattr(function, "id", getattr(function, "attr", "")) in _COMBINING
        return self.visit_Call(node, "steps_callee") if combines else self.visit(node)

    def is_hidden(self, node: ast.Attribute) -> bool:
        return self.is_installed and node.attr in NODE_ATTRIBUTES

    def visit_Attribute(self, node: ast.Attribute) -> Any:
        owner = self.visit(node.value)
        if type(node.ctx) is not ast.Load:
            return self.rebuilt(node, value=self.call("store_target", node, owner))
        name = "array_attribute" if self.is_hidden(node) else "attribute"
        return self.call(name, node, owner, self.name_of(node))

    def visit_Subscript(self, node: ast.Subscript) -> Any:
        if type(node.ctx) is not ast.Load:
            return self.rebuilt(node, value=self.call("store_target", node, self.visit(node.value)))
        return self.call("item", node, self.visit(node.value), self.visit(node.slice))

    def visit_BinOp(self, node: ast.BinOp) -> Any:
        return self.call(operator_name(node.op), node, *self.visit([node.left, node.right]))

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Any:
        if type(node.operand) is ast.Constant:
            return node
        if type(node.op) is ast.Not:
            return self.call("negated", node, self.visit(node.operand))
        return self.call(operator_name(node.op), node, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        is_identity = len(node.ops) == 1 and type(node.ops[0]) in (ast.Is, ast.IsNot)
        if is_identity and _is_none(node.comparators[0]):
            return self.rebuilt(node)
        operands = [node.left, *node.comparators]
        if len(node.ops) > 1 and all(type(x) in (ast.Name, ast.Constant) for x in operands[1:-1]):
            pairs = zip(operands, node.ops, operands[1:])
            tests: Any = [ast.Compare(a, [op], [b], **_place(node)) for a, op, b in pairs]
            return self.visit_BoolOp(ast.BoolOp(ast.And(), tests, **_place(node)))
        left, links = self.visit(node.left), list[Any]()
        for position, (operator, right) in enumerate(zip(node.ops, node.comparators), 1):
            name, operands = operator_name(operator), [left, self.visit(right)]
            if position < len(node.ops):
                operands, name = [self.constant(HELPERS[name], node), *operands], "chain_link"
            links.append(self.call(name, node, *operands))
            left = self.call("passed", node)
        return links[0] if len(links) == 1 else ast.BoolOp(ast.And(), links, **_place(node))

    def exposed(self, node: Any) -> Any:
        """Rewrite a value that Python's own machinery is about to look into."""
        is_plain = type(node) in (ast.Compare, ast.Constant, ast.BoolOp, ast.Tuple, ast.List)
        return self.visit(node) if is_plain else self.call("exposed", node, self.visit(node))

    def visit_FormattedValue(self, node: ast.FormattedValue) -> Any:
        return self.rebuilt(node, value=self.exposed(node.value))

    def visit_Assert(self, node: ast.Assert) -> Any:
        return self.rebuilt(node, test=self.exposed(node.test))

    def iterated(self, node: Any) -> Any:
        is_display = type(node) in (ast.Tuple, ast.List)
        return self.visit(node) if is_display else self.call("iterable", node, self.visit(node))

    def visit_Starred(self, node: ast.Starred) -> Any:
        is_load = type(node.ctx) is ast.Load
        return self.rebuilt(node, value=(self.iterated if is_load else self.visit)(node.value))

    def visit_YieldFrom(self, node: ast.YieldFrom) -> Any:
        return self.rebuilt(node, value=self.iterated(node.value))

    def visit_comprehension(self, node: ast.comprehension, **given: Any) -> Any:
        values = given or {"iter": self.iterated(node.iter)}
        return self.rebuilt(
            node, target=node.target, ifs=list(map(self.exposed, node.ifs)), **values
        )

    def stored(self, target: ast.Subscript, store: ast.Call, at: ast.stmt) -> ast.stmt:
        """A local name goes straight to the node that takes over its array."""
        array = target.value
        if type(array) is ast.Name and array.id in self.own_variables:
            return ast.Assign([ast.Name(array.id, _STORE, **_place(array))], store, **_place(at))
        return ast.Expr(store, **_place(at))

    def visit_Assign(self, node: ast.Assign) -> Any:
        target = node.targets[0]
        if len(node.targets) == 1 and type(target) is ast.Subscript:
            parts = self.visit([node.value, target.value, target.slice])
            return self.stored(target, self.call("set_item", target, *parts), node)
        unpacks = len(node.targets) == 1 and type(target) in (ast.Tuple, ast.List)
        return self.rebuilt(node, value=(self.iterated if unpacks else self.visit)(node.value))

    def visit_AnnAssign(self, node: ast.AnnAssign) -> Any:
        if node.value is None:
            return node
        return self.visit_Assign(ast.Assign([node.target], node.value, **_place(node)))

    def visit_AugAssign(self, node: ast.AugAssign) -> Any:
        target, name = node.target, operator_name(node.op, in_place=True)
        if isinstance(target, ast.Name):
            old = ast.Name(target.id, _LOAD, **_place(target))
            new = self.call(name, node, old, self.visit(node.value))
            return ast.Assign([self.visit(target)], new, **_place(node))
        is_item = isinstance(target, ast.Subscript)
        key = (
            self.visit(target.slice) if isinstance(target, ast.Subscript) else self.name_of(target)
        )
        found = self.call(
            "held_item" if is_item else "held_attribute", target, self.visit(target.value), key
        )
        operation = self.constant(HELPERS[name], node)
        store = self.call("update", node, found, operation, self.visit(node.value))
        if isinstance(target, ast.Subscript):
            return self.stored(target, store, node)
        return ast.Expr(store, **_place(node))

    def visit_ExceptHandler(self, node: ast.ExceptHandler) -> Any:
        kinds = self.visit(node.type) if node.type else self.constant(BaseException, node)
        return self.rebuilt(node, type=self.call("catching", node.type or node, kinds))

    def visit_withitem(self, node: ast.withitem) -> Any:
        manager = node.context_expr
        return self.rebuilt(node, context_expr=self.call("manager", manager, self.visit(manager)))

    def visit_Match(self, node: ast.Match) -> Any:
        return self.rebuilt(node, subject=self.exposed(node.subject))

    def without_classes(self, pattern: Any, tests: list[Any]) -> Any:
        """Turn each part of a pattern that only names classes into a capture and a type test."""
        place = _place(pattern)
        options: Any = pattern.patterns if type(pattern) is ast.MatchOr else [pattern]
        if all(type(p) is ast.MatchClass and not (p.patterns or p.kwd_attrs) for p in options):
            name = f".subject{len(tests)}"
            kinds = ast.Tuple([self.visit(option.cls) for option in options], _LOAD, **place)
            tests.append(self.call("is_instance", pattern, ast.Name(name, _LOAD, **place), kinds))
            return ast.MatchAs(None, name, **place)
        new = copy.copy(pattern)
        if type(pattern) is ast.MatchAs and pattern.pattern:
            new.pattern = self.without_classes(pattern.pattern, tests)
        elif type(pattern) in (ast.MatchSequence, ast.MatchMapping):
            new.patterns = [self.without_classes(part, tests) for part in pattern.patterns]
        elif type(pattern) is ast.MatchClass:
            new.kwd_patterns = [self.without_classes(part, tests) for part in pattern.kwd_patterns]
            if getattr(pattern.cls, "id", "") in ("float", "int") and len(pattern.patterns) == 1:
                bare = self.without_classes(ast.MatchClass(pattern.cls, [], [], [], **place), tests)
                bare.pattern = pattern.patterns[0]  # these classes match the value itself
                return bare
        return new

    def visit_match_case(self, node: ast.match_case) -> Any:
        tests: list[Any] = []
        pattern = self.without_classes(node.pattern, tests)
        tests += [self.visit(node.guard)] if node.guard else []
        joined = [ast.BoolOp(ast.And(), tests, **_place(pattern))] if len(tests) > 1 else tests
        return self.rebuilt(node, pattern=pattern, guard=next(iter(joined), None))

    def site(self, node: Any, first_store: int) -> tuple[Any, list[str]]:
        """Describe a loop or a branch that has been visited, and list the variables it assigns."""
        variables = self.own_variables | set(self.text.code.co_freevars)
        names = sorted(variables.intersection(self.stores[first_store:]))
        return self.constant(Site(self.text, node, names), node), names

    def or_captured(self, node: Any, first: int, entry: str, test: Any, finish: Any) -> Any:
        """Return an expression that `entry` may capture. `finish` makes it of its first value."""
        if len(self.stores) > first:  # it assigns with :=
            return finish(self.call("iterable" if entry == "is_listed" else "exposed", node, test))
        is_captured = self.call(entry, node, self.site(node, first)[0], test)
        result, otherwise = self.call("captured_result", node), finish(self.call("passed", node))
        return ast.IfExp(is_captured, result, otherwise, **_place(node))

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        head, *others = node.values
        first, place = len(self.stores), _place(node)
        test = self.visit(head)
        rest = self.visit(ast.BoolOp(node.op, others, **place) if others[1:] else others[0])

        def finish(value: Any) -> Any:
            return ast.BoolOp(node.op, [value, rest], **place)

        return (
            finish(test)
            if _is_never_node(head)
            else self.or_captured(node, first, "is_captured", test, finish)
        )

    def visit_IfExp(self, node: ast.IfExp) -> Any:
        first = len(self.stores)
        test, *sides = self.visit([node.test, node.body, node.orelse])

        def finish(value: Any) -> Any:
            return ast.IfExp(value, *sides, **_place(node))

        return (
            finish(test)
            if _is_never_node(node.test)
            else self.or_captured(node, first, "is_captured", test, finish)
        )

    def visit_ListComp(self, node: Any) -> Any:
        first, (head, *others) = len(self.stores), node.generators
        values = self.stepped(head.iter)
        head = self.visit_comprehension(head, iter=None)
        rest = self.rebuilt(node, generators=[head, *self.visit(others)])

        def finish(value: Any) -> Any:
            head.iter = value
            return rest

        return self.or_captured(node, first, "is_listed", values, finish)

    def ask(self, name: str, at: Any, *constants: Any) -> ast.Call:
        return self.call(name, at, *(ast.Constant(value, **_place(at)) for value in constants))

    def taking_over(self, node: Any, names: Sequence[str]) -> list[Any]:
        """Return the statements by which a frame goes on from where a capture has ended."""
        place = _place(node)
        targets = ast.Tuple([ast.Name(name, _STORE, **place) for name in names], _STORE, **place)
        statements: list[Any] = [ast.Assign([targets], self.ask("captured_values", node), **place)]
        if ast.Return in jumps_in([node]):
            leave: Any = ast.Return(self.ask("captured_result", node), **place)
            statements.append(ast.If(self.ask("left_by", node, RETURNING), [leave], [], **place))
        return statements

    def else_clause(self, node: Any, *, by_default: bool) -> ast.If:
        clause = self.visit(node.orelse) or [ast.Pass(**_place(node))]
        return ast.If(self.ask("runs_else", node, by_default), clause, [], **_place(node))

    def visit_For(self, node: ast.For) -> Any:
        values, first, place = self.stepped(node.iter), len(self.stores), _place(node)
        target, body = self.visit(node.target), self.visit(node.body)
        site, names = self.site(node, first)
        resume = ast.If(self.ask("was_captured", node), self.taking_over(node, names), [], **place)
        after: Any = [resume, self.else_clause(node, by_default=True)]
        return ast.For(
            target, self.call("for_steps", node.iter, site, values), body, after, **place
        )

    def visit_While(self, node: ast.While) -> Any:
        """It becomes a `for`, inside a loop that goes round again if a capture has only paused."""
        first, place = len(self.stores), _place(node)
        fails = ast.UnaryOp(ast.Not(), self.exposed(node.test), **_place(node.test))
        stop: Any = [ast.Expr(self.ask("mark_exhausted", node), **place), ast.Break(**place)]
        body = [ast.If(fails, stop, [], **place), *self.visit(node.body)]
        site, names = self.site(node, first)
        again: Any = [ast.Expr(self.ask("captured_result", node), **place), ast.Continue(**place)]
        resume = [
            *self.taking_over(node, names),
            ast.If(self.ask("left_by", node, RUNNING), again, [], **place),
        ]
        step = ast.Attribute(
            ast.BoolOp(ast.Or(), [ast.Constant(0, **place), site], **place), "step", _STORE, **place
        )
        steps = ast.For(step, self.call("while_steps", node, site), body, resume, **place)
        loop = ast.While(ast.Constant(True, **place), [steps, ast.Break(**place)], [], **place)
        return [loop, self.else_clause(node, by_default=False)]

    def visit_If(self, node: ast.If) -> Any:
        raises = any(side and type(side[-1]) is ast.Raise for side in (node.body, node.orelse))
        if raises or _is_never_node(node.test):  # a guard serves as well
            return self.rebuilt(node, test=self.exposed(node.test))
        test, first, place = self.visit(node.test), len(self.stores), _place(node)
        body, orelse = self.visit(node.body), self.visit(node.orelse)
        site, names = self.site(node, first)
        resume = [
            *self.taking_over(node, names),
            ast.Expr(self.ask("captured_result", node), **place),
        ]
        otherwise: Any = [ast.If(self.ask("was_captured", node), resume, orelse, **place)]
        return ast.If(self.call("decided", node.test, site, test), body, otherwise, **place)


_METHODS = {
    getattr(ast, name.removeprefix("visit_")): method
    for name, method in vars(_Rewriter).items()
    if name.startswith("visit_")
}


def _is_inline(code: CodeType) -> bool:
    """Tell a comprehension or a class body, which is rewritten with the function around it."""
    return code.co_name in _INLINE or not code.co_flags & inspect.CO_OPTIMIZED


def _inner_definitions(code: CodeType) -> list[CodeType]:
    found = [_inner_definitions(c) if _is_inline(c) else [c] for c in inner_code(code)]
    return [inner for group in found for inner in group]


def _identity(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, max(code.co_positions(), key=repr)


def _linked(code: CodeType, constants: dict[str, Any], originals: dict[Any, CodeType]) -> CodeType:
    """Put the helpers in place of their marks, and give inner functions their own code back."""

    def linked(item: Any) -> Any:
        if type(item) is CodeType:
            is_inline = _is_inline(item)
            return (
                _linked(item, constants, originals)
                if is_inline
                else originals.get(_identity(item), item)
            )
        return constants.get(item, item) if type(item) is str else item

    return code.replace(co_consts=tuple(map(linked, code.co_consts)))


def rewrite(definition: Definition, code: CodeType, *, is_installed: bool) -> CodeType:
    """Return the routed form of a function's code."""
    rewriter = _Rewriter(Text(definition, code), is_installed)
    kept = {"args": definition.args}
    new = compile_like(rewriter.rebuilt(definition, **kept), code)
    inner = _inner_definitions(code)
    keys = list(map(_identity, inner))
    originals = {key: found for key, found in zip(keys, inner) if keys.count(key) == 1}
    new = _linked(new, rewriter.constants, originals)
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)
