"""`with trace():`, whose block belongs to a frame that is already running and cannot be rewritten.

On entry, a rewritten copy of the block runs in its place. A trace function then stores the
variables that the copy has assigned, and skips the original by raising an exception that the exit
swallows. A block that cannot be lifted out (it returns, say, or has no source) runs as it is, with
the functions and modules among its globals swapped for routed ones.
"""

import ast
import sys
from collections.abc import Callable, Iterable
from contextlib import ExitStack
from functools import wraps
from itertools import islice
from types import CodeType, FrameType, FunctionType
from typing import Any

from lazyad.errors import UnsupportedError, is_installed
from lazyad.frontend import foreign
from lazyad.frontend.calls import Rewritten, routed
from lazyad.frontend.promotion import is_promoted, live
from lazyad.frontend.rewriting import rewrite
from lazyad.frontend.scopes import run_in_scope, scoped
from lazyad.frontend.sources import compile_like, definition_of, inner_code, module_of
from lazyad.graph.state import Scope, local, modes

_SCOPES = ast.FunctionDef | ast.AsyncFunctionDef | ast.Lambda | ast.ClassDef
_LEAVING = ast.Return | ast.Yield | ast.YieldFrom | ast.Await | ast.Global | ast.Nonlocal
_LOOPS = ast.For | ast.While


class _Skip(BaseException):
    """Leaves a block that has been run already."""


def _leaves_block(node: ast.AST, in_loop: bool = False) -> bool:
    if isinstance(node, ast.Break | ast.Continue):
        return not in_loop
    if isinstance(node, _LEAVING) or getattr(node, "id", None) in ("super", "locals"):
        return True
    in_loop = in_loop or isinstance(node, _LOOPS)
    children = () if isinstance(node, _SCOPES) else ast.iter_child_nodes(node)
    return any(_leaves_block(child, in_loop) for child in children)


def _is_at(call: ast.expr, line: int, column: int | None) -> bool:
    if column is None:  # under PYTHONNODEBUGRANGES
        return call.lineno <= line <= (call.end_lineno or 0)
    return (call.end_lineno, call.end_col_offset) == (line, column)


def _rest_of(statement: ast.With, line: int, column: int | None) -> list[ast.stmt] | None:
    """Return what a with statement does after the item that calls trace() at this place."""
    found = [item for item in statement.items if _is_at(item.context_expr, line, column)]
    if len(found) > 1:  # without columns, only its name tells the call from its neighbours
        found = [item for item in found if ast.unparse(item.context_expr).endswith("trace()")]
    for position, item in enumerate(statement.items):
        if [item] == found and not item.optional_vars:
            later = statement.items[position + 1 :]
            return (
                [ast.copy_location(ast.With(later, statement.body), statement)]
                if later
                else statement.body
            )
    return None


def _block_at(frame: FrameType, place: tuple[Any, ...]) -> list[ast.stmt] | None:
    code, (_, line, _, column) = frame.f_code, place
    if frame.f_locals is frame.f_globals:
        tree: ast.AST | None = module_of(code, frame.f_globals, line or 0)
    else:
        tree = definition_of(code, frame.f_globals)
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.With)) if tree else ()
    body = next(filter(None, (_rest_of(statement, line, column) for statement in statements)), None)
    return None if body is None or any(map(_leaves_block, body)) else body


def _as_function(body: list[ast.stmt], names: Iterable[str], *, is_module: bool) -> Any:
    """Make a function of a block. It takes the frame's variables in a dict, and updates that."""
    if is_module:
        opening = [f"global {name}" for name in names]
    else:
        opening = [f"if {name!r} in __given__: {name} = __given__[{name!r}]" for name in names]
    closing = "pass" if is_module else "__given__.clear(); __given__.update(locals())"
    lines = [*opening, "try: pass", f"finally: {closing}"]
    function: Any = ast.parse("def block(__given__):" + "".join(f"\n {x}" for x in lines)).body[0]
    for node in ast.walk(function):
        ast.copy_location(node, body[0])
    function.body[-1].body = body
    return function


def _lifted(frame: FrameType, place: tuple[Any, ...]) -> tuple[Rewritten, set[str]] | None:
    """Return a block as a rewritten function, and the frame's variables that it assigns."""
    if (body := _block_at(frame, place)) is None:
        return None
    code, is_module = frame.f_code, frame.f_locals is frame.f_globals
    alone = compile_like(_as_function(body, (), is_module=False), code)
    assigned = {*alone.co_varnames, *alone.co_cellvars} - {"__given__"}
    lines = range(body[0].lineno, (body[-1].end_lineno or 0) + 1)
    elsewhere = [inner for inner in inner_code(code) if inner.co_firstlineno not in lines]
    shared = {
        name
        for inner in elsewhere
        if "comp>" not in inner.co_name and "genexpr>" not in inner.co_name
        for name in inner.co_freevars
    }
    variables = {*code.co_varnames, *code.co_cellvars, *code.co_freevars} - {"__class__"}
    if not is_module and (assigned & shared or assigned - {*code.co_varnames, *code.co_cellvars}):
        return None
    names = sorted(assigned if is_module else filter(str.isidentifier, variables))
    definition = _as_function(body, names, is_module=is_module)
    original = compile_like(definition, code).replace(
        co_name=code.co_name, co_qualname=code.co_qualname
    )
    new = rewrite(definition, original, is_installed=is_installed(code.co_filename))
    return Rewritten(original, definition, new), set() if is_module else assigned


#: By a frame's code, its file and the offset of the call of trace().
_blocks: dict[tuple[CodeType, str, int], tuple[Rewritten, set[str]] | None] = {}
_MOST_BLOCKS = 256


class _Trace:
    def __init__(self, frame: FrameType) -> None:
        self.frame: Any = frame
        self.offset = frame.f_lasti
        self.undo = ExitStack()
        self.error: BaseException | None = None
        self.has_run = False

    def __call__(self, function: Callable[..., Any]) -> Callable[..., Any]:
        self.frame = None
        return wraps(function)(scoped(function, frees_dead=False))

    def __enter__(self) -> None:
        frame, self.frame = self.frame, None
        if frame is None:
            raise UnsupportedError("trace() can be entered once: call it again for another block")
        if sys._getframe(1) is not frame and local.state.scope is not None:
            return  # the caller has been rewritten already
        code = frame.f_code
        key = code, code.co_filename, self.offset
        if key not in _blocks:
            if len(_blocks) > _MOST_BLOCKS:
                _blocks.clear()
            place = next(islice(code.co_positions(), self.offset // 2, None))
            _blocks[key] = _lifted(frame, place)
        if (block := _blocks[key]) is None or sys._getframe(1) is not frame:
            self._swap_globals(frame)
        else:
            self._run(frame, *block)

    def _swap_globals(self, frame: FrameType) -> None:
        names = frame.f_globals
        self.undo.enter_context(modes(scope=local.state.scope or Scope()))
        for name in names.keys() & frame.f_code.co_names:
            original = names[name]
            names[name] = stand_in = foreign.translated(original, routed)
            self.undo.callback(_restore, names, name, stand_in, original)

    def _run(self, frame: FrameType, block: Rewritten, assigned: set[str]) -> None:
        is_module = frame.f_locals is frame.f_globals
        variables = {} if is_module else dict(frame.f_locals)
        function = FunctionType(block.code, frame.f_globals)  # type: ignore[arg-type]

        def run() -> None:
            try:
                function(variables)
            finally:
                holder = frame.f_globals if is_module else variables
                holder.update(
                    {
                        k: live(v)
                        for k, v in holder.items()
                        if is_promoted(v) and (is_module or k in assigned)
                    }
                )

        try:
            run_in_scope(lambda f: f, run, (), {}, keeps_graph=True)
        except BaseException as error:
            self.error = error
        self._skip(frame, {name: variables[name] for name in assigned if name in variables})

    def _skip(self, frame: FrameType, values: dict[str, Any]) -> None:
        def leave(frame: FrameType, event: str, arg: Any) -> None:
            frame.f_locals.update(values)
            raise _Skip

        self.undo.callback(sys.settrace, sys.gettrace())
        self.undo.callback(setattr, frame, "f_trace", frame.f_trace)
        self.undo.callback(setattr, frame, "f_trace_opcodes", frame.f_trace_opcodes)
        self.has_run, frame.f_trace, frame.f_trace_opcodes = True, leave, True
        sys.settrace(lambda *_: None)

    def __exit__(self, kind: Any, *details: Any) -> bool:
        self.undo.close()
        if self.has_run and kind is not _Skip:
            raise UnsupportedError("this Python ran the block of trace() twice: use @trace()")
        if (error := self.error) is not None:
            self.error, context = None, error.__context__
            try:
                raise error
            finally:
                error.__context__ = context
        return self.has_run


def _restore(names: dict[str, Any], name: str, stand_in: Any, original: Any) -> None:
    if names.get(name) is stand_in:
        names[name] = original


def trace() -> _Trace:
    """Let all that a block or a decorated function does join the graph, as in a transform."""
    return _Trace(sys._getframe(1))
