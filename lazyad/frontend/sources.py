"""Finding the syntax tree of a live function.

A source is trusted only if it compiles to the instructions that the function really has. Files get
edited after they are imported, and other tools rewrite code as well.
"""

import __future__

import ast
import dis
import inspect
import linecache
import sys
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from itertools import pairwise, takewhile
from types import CodeType
from typing import Any

from lazyad.graph.internals import shell_lines

Definition = ast.FunctionDef | ast.Lambda

_FUTURES = __future__.annotations.compiler_flag
# These depend on what else the module imports, or on how long the function is.
_INCIDENTAL = ("PUSH_NULL", "EXTENDED_ARG", "NOP", "NOT_TAKEN", "PRECALL", "RESUME")
_SAME_OPS = {"LOAD_METHOD": "LOAD_ATTR", "LOAD_FAST_CHECK": "LOAD_FAST"}
_TELLING = (
    *("LOAD_GLOBAL", "LOAD_NAME", "LOAD_ATTR", "LOAD_FAST", "LOAD_DEREF", "LOAD_CONST"),
    *("LOAD_SMALL", "STORE", "BINARY", "COMPARE", "UNARY"),
)
_JUMPS = frozenset(dis.hasjrel)


def class_of(code: CodeType) -> str:
    """Return the name of the innermost class around a function, which mangles private names."""
    scopes = code.co_qualname.split(".")
    classes = [a for a, b in pairwise(scopes) if "<" not in a and b != "<locals>"]
    return classes[-1] if classes else "_"


def inner_code(code: CodeType) -> list[CodeType]:
    return [item for item in code.co_consts if type(item) is CodeType]


def _compiled(module: ast.Module, like: CodeType) -> CodeType:
    with warnings.catch_warnings(action="ignore"):
        code: CodeType = compile(module, like.co_filename, "exec", like.co_flags & _FUTURES, True)
    return code


def compile_like(definition: Definition, code: CodeType) -> CodeType:
    """Compile a function with the same free variables, and in the same class, as `code` has."""
    free = ", ".join(name for name in code.co_freevars if name != "__class__")
    module = ast.parse(f"def _({free}):\n class _: pass")
    holder: Any = module.body[0].body[0]  # type: ignore[attr-defined]
    holder.name = class_of(code)
    if holder.name not in code.co_freevars:
        module.body[0].body.insert(0, ast.parse(f"global {holder.name}").body[0])  # type: ignore[attr-defined]
    holder.body = [
        ast.copy_location(ast.Expr(definition), definition)
        if isinstance(definition, ast.Lambda)
        else definition
    ]
    return inner_code(inner_code(inner_code(_compiled(module, code))[0])[0])[-1]


def _bare(definition: Definition, first_line: int) -> Definition:
    """Drop what runs when a function is defined, which is no part of its own code."""
    fields = {name: getattr(definition, name) for name in definition._fields}
    given = definition.args

    def plain(parameter: Any) -> Any:
        return parameter and ast.copy_location(ast.arg(parameter.arg), parameter)

    fields["args"] = ast.arguments(
        [*map(plain, given.posonlyargs)],
        [*map(plain, given.args)],
        plain(given.vararg),
        [*map(plain, given.kwonlyargs)],
        [None] * len(given.kwonlyargs),
        plain(given.kwarg),
        [],
    )
    if isinstance(definition, ast.FunctionDef):
        # A function's first line is that of its first decorator.
        mark = ast.parse("\n" * (first_line - 1) + "_").body[0].value  # type: ignore[attr-defined]
        fields |= {"decorator_list": [mark], "returns": None}
        fields |= {"type_params": []} if "type_params" in fields else {}
    return ast.copy_location(type(definition)(**fields), definition)


def _instructions(code: CodeType, *, with_jumps: bool) -> Iterator[tuple[Any, ...]]:
    listed = list(dis.get_instructions(code))
    is_class = not code.co_flags & inspect.CO_OPTIMIZED  # its body holds its qualified name
    lines = {item.offset: item.positions and item.positions.lineno for item in listed}
    for item in listed:
        name, value, line = item.opname.replace("_BORROW", ""), item.argval, lines[item.offset]
        if item.opcode in _JUMPS:
            yield from [(line, name, lines.get(value))] if with_jumps else ()
        elif type(value) is CodeType:
            yield from _instructions(value, with_jumps=with_jumps)
        elif name.count("_FAST") == 2:  # two instructions in one
            yield from ((line, f"{op}_FAST", v) for op, v in zip(name.split("_")[::2], value))
        elif name not in _INCIDENTAL and not (is_class and value == code.co_qualname):
            value = sorted(map(repr, value)) if type(value) is frozenset else value
            yield line, _SAME_OPS.get(name, name), repr(value)


def _has_rewritten_asserts(code: CodeType) -> bool:
    is_marked = any(not name.isidentifier() for name in code.co_names)
    return is_marked or any(map(_has_rewritten_asserts, inner_code(code)))


def _is_same(found: CodeType, live: CodeType, tree: ast.AST) -> bool:
    signature = "co_freevars", "co_argcount", "co_kwonlyargcount"
    if any(getattr(found, name) != getattr(live, name) for name in signature):
        return False
    if not _has_rewritten_asserts(live):
        ours, theirs = (_instructions(code, with_jumps=True) for code in (found, live))
        return [step[1:] for step in ours] == [step[1:] for step in theirs]
    # Test runners expand assert statements, to report their values. All else has to agree.
    asserts = [node for node in ast.walk(tree) if isinstance(node, ast.Assert)]
    skipped = {line for node in asserts for line in range(node.lineno, (node.end_lineno or 0) + 1)}
    skipped.add(0)
    kept = [
        {step for step in _instructions(code, with_jumps=False) if (step[0] or 0) not in skipped}
        for code in (found, live)
    ]
    return not any(map(_is_telling, kept[0] ^ kept[1]))


def _is_telling(step: tuple[Any, ...]) -> bool:
    """Tell whether an instruction comes from the text, however the code around it is laid out."""
    return step[1].startswith(_TELLING) and step[1:] != ("LOAD_CONST", "None")


def _texts(code: CodeType, names: dict[str, Any]) -> Iterator[Sequence[str]]:
    """Yield the lines of the file that the code may have come from: as cached, and as they are."""
    file = code.co_filename
    if file == "<string>" and "-c" in sys.orig_argv[:-1]:
        yield sys.orig_argv[sys.orig_argv.index("-c") + 1].splitlines(keepends=True)
    cached = linecache.getlines(file, names)
    yield cached
    linecache.checkcache(file)
    if (fresh := linecache.getlines(file, names)) is not cached:
        yield fresh
    yield shell_lines(code)


@lru_cache(maxsize=8)
def _parsed(text: str) -> ast.Module:
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(text)
    except SyntaxError:
        return ast.Module([], [])


def _own_lines(code: CodeType, lines: Sequence[str]) -> str:
    """Cut a function out of its file, since parsing the whole of a large one is slow."""
    first = code.co_firstlineno
    last = max(filter(None, (end for _, end, _, _ in code.co_positions())), default=first)
    head = "".join(lines[first - 1 : first])
    indent = head[: len(head) - len(head.lstrip())]
    inner = (indent + " ", indent + "\t", indent + ")", "\n")
    tail = takewhile(lambda line: line.startswith(inner), lines[last:])
    opening = "if 1:".rjust(first + 3, "\n") + "\n" if indent else "\n" * (first - 1)
    return "".join([opening, *lines[first - 1 : last], *tail])


def _candidates(code: CodeType, lines: Sequence[str]) -> Iterator[Definition]:
    whole = "".join(lines)
    for text in (whole,) if code.co_name == "<lambda>" else (_own_lines(code, lines), whole):
        pending: list[Any] = [_parsed(text)]
        for node in pending:
            decorators = getattr(node, "decorator_list", ())
            first = decorators[0].lineno if decorators else getattr(node, "lineno", 0)
            if not first <= code.co_firstlineno <= getattr(node, "end_lineno", sys.maxsize):
                continue
            if isinstance(node, Definition) and first == code.co_firstlineno:
                yield node
            pending += ast.iter_child_nodes(node)


def definition_of(code: CodeType, names: dict[str, Any]) -> Definition | None:
    """Return the tree of the function that has this code and these globals, if it can be had."""
    for lines in _texts(code, names):
        for candidate in _candidates(code, lines) if lines else ():
            definition = _bare(candidate, code.co_firstlineno)
            try:
                if _is_same(compile_like(definition, code), code, definition):
                    return definition
            except SyntaxError:
                continue
    return None


def module_of(code: CodeType, names: dict[str, Any], line: int) -> ast.Module | None:
    """The same for the code of a module, or of the one statement that a notebook is running."""
    for lines in _texts(code, names):
        whole = _parsed("".join(lines))
        around = [part for part in whole.body if part.lineno <= line <= (part.end_lineno or 0)]
        for module in (ast.Module(around, []), whole) if around else ():
            found = _compiled(module, code)
            if _within(found, around[0]) == _within(code, around[0]):
                return module
    return None


def _within(code: CodeType, statement: ast.stmt) -> set[tuple[Any, ...]]:
    lines = range(statement.lineno, (statement.end_lineno or 0) + 1)
    steps = _instructions(code, with_jumps=False)
    return {s for s in steps if s[0] in lines and _is_telling(s)}
