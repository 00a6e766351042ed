"""Rewriting a function's syntax tree, so that the front end sees what the function does.

Each call, operator, attribute, subscript and handler is routed through a *helper*, and keeps its
line and column. `a.b * c[i]` becomes `mul(attribute(a, "b"), item(c, i))`. The helpers are
constants of the new code, so the function's globals stay as they are. Inner functions and classes
keep their own code, which is rewritten when it is called.
"""

import ast
from collections.abc import Callable
from types import CodeType
from typing import Any, TypeVar

from lazyad.frontend.sites import Sites
from lazyad.frontend.sources import Definition, compile_like, inner_code

Function = TypeVar("Function", bound=Callable[..., Any])

#: By name: what rewritten code calls.
HELPERS: dict[str, Callable[..., Any]] = {}
#: The attributes of nodes that arrays lack. Installed code must not find them.
NODE_ATTRIBUTES: set[str] = set()
_MARK = "\0lazyad "
_LOAD, _STORE = ast.Load(), ast.Store()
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


class _Rewriter:
    """Builds a new tree, and leaves the given one as it is."""

    def __init__(self, sites: Sites, is_installed: bool) -> None:
        self.sites, self.is_installed = sites, is_installed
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
        return ast.Constant(self.sites.mangled(node.attr), **_place(node))

    def unchanged(self, node: Any) -> Any:
        return node

    visit_Name = visit_Constant = visit_Lambda = visit_FunctionDef = unchanged
    visit_AsyncFunctionDef = visit_ClassDef = unchanged

    def visit_Call(self, node: ast.Call, router: str = "routed") -> ast.Call:
        function = node.func
        if type(function) is ast.Attribute and router == "routed" and not self.is_hidden(function):
            callee = self.call("method", node, self.visit(function.value), self.name_of(function))
        else:
            callee = self.call(router, node, self.visit(function))
        return ast.Call(callee, self.visit(node.args), self.visit(node.keywords), **_place(node))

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
            return self.rebuilt(node, operand=self.exposed(node.operand))
        return self.call(operator_name(node.op), node, self.visit(node.operand))

    def visit_Compare(self, node: ast.Compare) -> Any:
        is_identity = len(node.ops) == 1 and type(node.ops[0]) in (ast.Is, ast.IsNot)
        if is_identity and _is_none(node.comparators[0]):
            return self.rebuilt(node)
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

    def visit_BoolOp(self, node: ast.BoolOp) -> Any:
        return self.rebuilt(node, values=list(map(self.exposed, node.values)))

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

    def visit_comprehension(self, node: ast.comprehension) -> Any:
        tests = list(map(self.exposed, node.ifs))
        return self.rebuilt(node, iter=self.iterated(node.iter), ifs=tests)

    def stored(self, target: ast.Subscript, store: ast.Call, at: ast.stmt) -> ast.stmt:
        """A local name goes straight to the node that takes over its array."""
        array = target.value
        if type(array) is ast.Name and array.id in self.sites.own_variables:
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
            return ast.Assign([target], new, **_place(node))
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

    def visit_match_case(self, node: ast.match_case) -> Any:
        """A pattern that only names classes becomes a call of isinstance."""
        pattern: Any = node.pattern
        name = ".subject"
        if type(pattern) is ast.MatchAs and pattern.pattern and pattern.name:
            pattern, name = pattern.pattern, pattern.name
        options: Any = pattern.patterns if type(pattern) is ast.MatchOr else [pattern]
        if not all(type(p) is ast.MatchClass and not (p.patterns or p.kwd_attrs) for p in options):
            return self.rebuilt(node, pattern=node.pattern)
        place = _place(pattern)
        kinds = ast.Tuple([self.visit(option.cls) for option in options], _LOAD, **place)
        test: Any = self.call("is_instance", pattern, ast.Name(name, _LOAD, **place), kinds)
        test = (
            ast.BoolOp(ast.And(), [test, self.visit(node.guard)], **place) if node.guard else test
        )
        return self.rebuilt(node, pattern=ast.MatchAs(None, name, **place), guard=test)

    def visit_For(self, node: ast.For) -> Any:
        return self.rebuilt(node, iter=self.iterated(node.iter))

    def visit_If(self, node: Any) -> Any:
        return self.rebuilt(node, test=self.exposed(node.test))

    visit_While = visit_IfExp = visit_If


_METHODS = {
    getattr(ast, name.removeprefix("visit_")): method
    for name, method in vars(_Rewriter).items()
    if name.startswith("visit_")
}


def _inner_definitions(code: CodeType) -> list[CodeType]:
    found = [_inner_definitions(c) if c.co_name in _INLINE else [c] for c in inner_code(code)]
    return [inner for group in found for inner in group]


def _identity(code: CodeType) -> tuple[Any, ...]:
    return code.co_name, code.co_firstlineno, code.co_freevars, max(code.co_positions(), key=repr)


def _linked(code: CodeType, constants: dict[str, Any], originals: dict[Any, CodeType]) -> CodeType:
    """Put the helpers in place of their marks, and give inner functions their own code back."""

    def linked(item: Any) -> Any:
        if type(item) is CodeType:
            is_inline = item.co_name in _INLINE
            return (
                _linked(item, constants, originals)
                if is_inline
                else originals.get(_identity(item), item)
            )
        return constants.get(item, item) if type(item) is str else item

    return code.replace(co_consts=tuple(map(linked, code.co_consts)))


def rewrite(definition: Definition, code: CodeType, *, is_installed: bool) -> CodeType:
    """Return the routed form of a function's code."""
    rewriter = _Rewriter(Sites(definition, code), is_installed)
    kept = {"args": definition.args}
    new = compile_like(rewriter.rebuilt(definition, **kept), code)
    inner = _inner_definitions(code)
    keys = list(map(_identity, inner))
    originals = {key: found for key, found in zip(keys, inner) if keys.count(key) == 1}
    new = _linked(new, rewriter.constants, originals)
    return new.replace(co_name=code.co_name, co_qualname=code.co_qualname)
