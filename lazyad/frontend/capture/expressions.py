"""The half of the interpreter that evaluates expressions, through the helpers of rewritten code."""

import ast
import functools
import sys
import types
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.exits import refuse_memo_test
from lazyad.dispatch.replacements import REPLACEMENTS
from lazyad.frontend import operations
from lazyad.frontend.calls import ROUTES, python_method, rewritten, routed
from lazyad.frontend.capture import lists, regions, selections, vetting
from lazyad.frontend.capture.choices import is_undecided
from lazyad.frontend.capture.frames import RESULT, Frame, bound_arguments, text_of
from lazyad.frontend.capture.journal import GiveUp, Journal, Place
from lazyad.frontend.capture.lists import Tail
from lazyad.frontend.capture.selections import Extent, Selection
from lazyad.frontend.capture.steps import giving_steps, traced_range
from lazyad.frontend.capture.values import Leaf, Lost, Maybe, leaf_of
from lazyad.frontend.origins import Origin, origin_of, package_of
from lazyad.frontend.promotion import live
from lazyad.frontend.rewriting import HELPERS, operator_name
from lazyad.frontend.sites import Text, assigned_in
from lazyad.frontend.sources import Definition
from lazyad.graph.arrays import read_only
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import local
from lazyad.ops.control.assuming import assume
from lazyad.ops.declare import INTERCEPTS
from lazyad.ops.gradient_free import map_arrays
from lazyad.ops.python_numbers import python_number

Function = Callable[..., Any]
_DEEPEST_CALL = 24
_CONVERSIONS = {"s": str, "r": repr, "a": ascii}


class Closure:
    """A function that the interpreter runs."""

    def __init__(self, run: Function) -> None:
        self.run = run

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self.run(*args, **kwargs)


def resolved(value: Any) -> Any:
    """Return what a place holds, as the code that reads it may use it."""
    if type(value) is Lost:
        raise GiveUp(f"a value cannot be carried through it: {value.reason}")
    if type(value) is Maybe:
        assume(value.is_set)
        return value.value
    return value


class Evaluator:
    def __init__(self, outermost: Frame, real: types.FrameType, assigned: Sequence[str]) -> None:
        self.journal, self.frame = Journal(), outermost
        self._real, self._variables = real, outermost.variables
        shared = frozenset({*real.f_code.co_cellvars, *real.f_code.co_freevars})
        #: The variables that the real frame shares with other functions, and those it assigns.
        self._shared, self._assigned = shared, shared.intersection(assigned)
        self._calls = 0
        #: The region will run at once, so a wrong assumption can still end the capture.
        self.has_values = not local.state.lazy
        self._stacked: dict[int, tuple[Any, Tail]] = {}

    def run_body(self, frame: Frame) -> Any:
        raise NotImplementedError

    def run_block(self, statements: Sequence[ast.stmt]) -> None:
        raise NotImplementedError

    # What the rest of the front end calls during a capture.

    def give_up(self, reason: str) -> None:
        raise GiveUp(reason)

    def note_new(self, value: Any) -> None:
        self.journal.note_new(value)

    def check_call(self, function: Any, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        vetting.check_foreign(function, args, kwargs)

    def call_own(self, function: Function, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        vetting.check_own(function)
        return function(*args, **kwargs)

    def function(self, function: types.FunctionType, definition: Definition | None) -> Function:
        code = function.__code__
        if definition is None:
            raise GiveUp(f"the source of {function.__name__} cannot be found")
        stored = assigned_in(*text_of(definition, code).body)
        if names := set(code.co_freevars) & self._shared & stored:
            raise GiveUp(f"it shares {min(names)} with {function.__name__}")
        cells = {
            name: Place(self._variables, name) if self._is_assigned(name, cell) else Place(cell)
            for name, cell in zip(code.co_freevars, function.__closure__ or ())
        }
        bind = bound_arguments(
            definition.args, function.__defaults__ or (), function.__kwdefaults__ or {}
        )
        return self._closure(text_of(definition, code), function.__globals__, bind, cells=cells)

    def _is_assigned(self, name: str, cell: types.CellType) -> bool:
        """Tell whether a cell is a variable of the real frame that is being assigned here.

        A frame does not show its cells, only their contents. So this one briefly gets a marker.
        """
        if name not in self._assigned:
            return False
        place, marker = Place(cell), object()
        contents = place.get()
        try:
            place.put(marker)
            return self._real.f_locals.get(name) is marker
        finally:
            place.put(contents)
            if type(snapshot := self._real.f_locals) is dict and sys.gettrace() is None:
                snapshot.clear()  # it would keep the values alive

    def _closure(self, text: Text, names: dict[str, Any], bind: Function, **outer: Any) -> Closure:
        def run(*args: Any, **kwargs: Any) -> Any:
            if self._calls >= _DEEPEST_CALL:
                raise GiveUp("it recurses")
            variables = self.journal.note_new(bind(*args, **kwargs))
            try:
                self._calls += 1
                return self.run_body(Frame(text, names, variables, **outer))
            finally:
                self._calls -= 1

        return Closure(run)

    def defined(self, node: Definition) -> Closure:
        given, frame = node.args, self.frame
        named = {a.arg: self.value(d) for a, d in zip(given.kwonlyargs, given.kw_defaults) if d}
        bind = bound_arguments(given, list(map(self.value, given.defaults)), named)
        return self._closure(text_of(node, frame.text.code), frame.names, bind, parent=frame)

    def set_attribute(self, owner: Any, name: str, value: Any) -> None:
        attributes = getattr(owner, "__dict__", None)
        if isinstance(getattr(type(owner), name, None), types.MemberDescriptorType):
            self.journal.store(Place(owner, name), value)
        elif type(attributes) is dict and not isinstance(owner, ArrayNode):
            self.journal.store(Place(attributes, name), value)
        else:
            raise GiveUp(f"it sets the attribute {name} of a {type(owner).__name__}")

    def set_item(self, owner: Any, index: Any, value: Any) -> None:
        if type(owner) is dict and not isinstance(index, ArrayNode):
            return self.journal.store(Place(owner, index), value)
        if type(owner) is not list:
            raise GiveUp(f"it stores an item in a {type(owner).__name__}")
        self.journal.note(Place(owner))
        if lists.tail_of(owner) is None and not is_undecided(index):
            owner[index] = value
        else:
            tail = self._as_tail(owner)
            owner[:] = [lists.with_item(tail, lists.position_in(tail, index), value, self.journal)]
        return None

    def container_method(self, method: Any) -> Function:
        owner, name = method.__self__, method.__name__
        has_tail = lists.tail_of(owner) is not None
        if isinstance(owner, str | bytes | tuple) or (
            name in vetting.READING_METHODS and not has_tail
        ):
            return method  # type: ignore[no-any-return]
        if type(owner) is list and (not has_tail or name in ("append", "extend", "__iadd__")):
            self.journal.note(Place(owner))
            return functools.partial(self._extend, owner, name) if has_tail else method
        if self.journal.is_new(owner) and not has_tail:
            return method  # type: ignore[no-any-return]
        raise GiveUp(f"it calls {name} of a {type(owner).__name__}")

    def _extend(self, owner: list[Any], name: str, given: Any) -> Any:
        for value in [given] if name == "append" else self.iterable(given):
            owner[-1] = lists.appended(owner[-1], value, self.journal)
        return owner if name == "__iadd__" else None

    # Subscripts, calls and truth.

    def _as_tail(self, items: Any) -> Tail:
        if (tail := lists.tail_of(items)) is not None:
            return tail
        held, tail = self._stacked.get(id(items), ((), None))
        if (
            tail is None
            or len(held) != len(items)
            or not all(map(lambda a, b: a is b, held, items))
        ):
            template = lists.common_template(lists.item_templates(items, self.journal))
            tail = lists.as_tail(items, template, 0, self.journal)
            if set(map(type, items)) <= {int, float}:
                self._stacked[id(items)] = tuple(items), tail
        return tail

    def item(self, owner: Any, index: Any) -> Any:
        owner = live(owner)
        if isinstance(owner, ArrayNode | ndarray) and selections.varies(index):
            return selections.read(owner, index)
        if type(owner) in (list, tuple) and (is_undecided(index) or lists.tail_of(owner)):
            if type(index) is slice:
                return self._plain(owner)[index]
            tail = self._as_tail(owner)
            return lists.item_at(tail, lists.position_in(tail, index), self.journal)
        if type(owner) is Selection:
            return owner[index]
        if type(owner) is dict and type(index) is str and index in owner:
            return resolved(owner[index])
        return resolved(self.journal.note_if_new(operations.item(owner, index)))

    def store_item(self, owner: Any, index: Any, value: Any) -> None:
        if isinstance(owner, ArrayNode | ndarray) and selections.varies(index):
            selections.write(live(owner), index, self._plain(value))
        elif Selection in (type(owner), type(value)) and not isinstance(owner, list | dict):
            raise GiveUp("it stores to a selection, or stores one where the length is fixed")
        else:
            operations.set_item(
                value if isinstance(owner, list | dict) else self._plain(value), owner, index
            )

    def _plain(self, value: Any) -> Any:
        """Return a value as code that is not interpreted may be given it."""
        if isinstance(value, Iterator) and not self.journal.is_new(value):
            raise GiveUp("it advances an iterator")
        if type(value) is tuple and any(type(x) is list for x in value):
            return tuple(map(self._plain, value))
        if (tail := lists.tail_of(value)) is None:
            return value
        if type(tail.count) is int:
            return lists.as_items(tail, tail.count, self.journal)
        if not isinstance(tail.sizes.item, Leaf):
            raise GiveUp("it uses all of a list whose length varies")
        (column,), rest = tail.columns, [None] * len(tail.sizes.item.form.shape)
        return Selection(column, [Extent.first(tail.count, tail.capacity), *rest])

    def iterable(self, value: Any) -> Any:
        return operations.iterable(self._plain(value))

    def call(self, callee: Any, args: list[Any], kwargs: dict[str, Any]) -> Any:
        if callee is len and (tail := lists.tail_of(args[0])) is not None:
            return tail.count
        if callee is range:
            return traced_range(*args)
        if callee is super and not args:
            first = self.frame.text.definition.args.args[0].arg
            return super(self.frame.load("__class__"), self.frame.load(first))
        if (combine := giving_steps(callee)) is not None:
            return combine(*(x if lists.tail_of(x) else self._plain(x) for x in args), **kwargs)
        if _is_librarys(callee):
            return rewritten(callee)(*args, **kwargs)
        if not _takes_objects(callee):
            args, kwargs = (
                list(map(self._plain, args)),
                {k: self._plain(v) for k, v in kwargs.items()},
            )
            if any(type(arg) is Selection for arg in args):
                is_copy = callee in (np.array, np.asarray) and len(args) == 1 and not kwargs
                return args[0] if is_copy else selections.call(callee, *args, **kwargs)
        if (
            isinstance(getattr(callee, "func", None), types.FunctionType)
            and callee.func is selections.call
        ):
            return callee(*args, **kwargs)
        if vetting.may_write_to_arguments(callee):
            args, kwargs = map_arrays(_protected, (args, kwargs))
        return routed(callee)(*args, **kwargs)

    def truth(self, value: Any) -> Any:
        """Return a plain bool, or a traced one."""
        value = live(value)
        if (tail := lists.tail_of(value)) is not None:
            return tail.count > 0
        if not is_undecided(value):
            return (
                bool(routed(bool)(value))
                if python_method(type(value), "__bool__") and not isinstance(value, ArrayNode)
                else bool(operations.exposed(value))
            )
        refuse_memo_test(value.node)
        if value.size != 1:
            raise ValueError("the truth value of an array is ambiguous")
        value = value.reshape(())[()] if value.shape else value
        return python_number(value if value.dtype == bool else value != 0)

    def choice(
        self, condition: Any, if_true: Callable[[], Any], if_false: Callable[[], Any]
    ) -> Any:
        if not isinstance(condition, ArrayNode):
            return if_true() if condition else if_false()
        result = Place(self.journal.note_new({}), RESULT)
        sides = [
            lambda side=side: self.journal.store(result, side()) for side in (if_false, if_true)
        ]
        regions.branch(self.journal, condition, sides, lambda place: True)
        return resolved(result.get())

    def condition(self, node: ast.expr) -> Any:
        if isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.Not):
            return self.condition(node.operand) ^ True
        if not isinstance(node, ast.BoolOp):
            return self.truth(self.value(node))
        return self._either(
            node.op, self.condition(node.values[0]), node.values[1:], self.condition
        )

    def _either(
        self, operator: ast.boolop, first: Any, rest: Sequence[Any], evaluate: Function
    ) -> Any:
        if not rest:
            return first

        def go_on() -> Any:
            return self._either(operator, evaluate(rest[0]), rest[1:], evaluate)

        sides = (go_on, lambda: first) if isinstance(operator, ast.And) else (lambda: first, go_on)
        return self.choice(self.truth(first), *sides)

    # One method for each kind of expression.

    def value(self, node: Any) -> Any:
        evaluate = getattr(self, f"_{type(node).__name__}", None)
        if evaluate is None:
            raise GiveUp(f"it has a {type(node).__name__} expression")
        return evaluate(node)

    def _Constant(self, node: ast.Constant) -> Any:
        return node.value

    def _Name(self, node: ast.Name) -> Any:
        return resolved(self.frame.load(node.id))

    def _NamedExpr(self, node: ast.NamedExpr) -> Any:
        self.journal.store(self.frame.place(node.target.id), value := self.value(node.value))
        return value

    def attribute(self, owner: Any, name: str) -> Any:
        name = self.frame.text.mangled(name)
        return resolved(
            getattr(owner, name) if type(owner) is Selection else operations.attribute(owner, name)
        )

    def _Attribute(self, node: ast.Attribute) -> Any:
        return self.attribute(self.value(node.value), node.attr)

    def _Subscript(self, node: ast.Subscript) -> Any:
        return self.item(*self.subscripted(node))

    def subscripted(self, node: ast.Subscript) -> tuple[Any, Any]:
        """Return the owner and the index. `a[i][j]` is `a[i, j]`, which touches no whole row."""
        if not isinstance(node.value, ast.Subscript):
            return self.value(node.value), self.value(node.slice)
        owner, first = self.subscripted(node.value)
        is_array = type(owner) is ndarray or isinstance(owner, ArrayNode)
        leading = _positions(first) if is_array else None
        if not leading or len(leading) >= owner.ndim:
            return self.item(owner, first), self.value(node.slice)
        last = self.value(node.slice)
        rest = _positions(last)
        return (owner, (*leading, *rest)) if rest else (self.item(owner, first), last)

    def _Slice(self, node: ast.Slice) -> slice:
        return slice(*(part and self.value(part) for part in (node.lower, node.upper, node.step)))

    def operate(self, name: str, *operands: Any) -> Any:
        is_identity = name in ("Is", "IsNot") or (
            name == "InPlaceAdd" and type(operands[0]) is list
        )
        return HELPERS[name](*(operands if is_identity else map(self._plain, operands)))

    def _BinOp(self, node: ast.BinOp) -> Any:
        name = operator_name(node.op)
        return self.journal.note_if_new(
            self.operate(name, self.value(node.left), self.value(node.right))
        )

    def _UnaryOp(self, node: ast.UnaryOp) -> Any:
        if isinstance(node.op, ast.Not):
            return self.condition(node)
        return self.journal.note_if_new(
            self.operate(operator_name(node.op), self.value(node.operand))
        )

    def _Compare(self, node: ast.Compare) -> Any:
        operands = [self.value(node.left)]

        def link(position: int) -> Any:
            operands[position + 1 :] = [self.value(node.comparators[position])]
            return self.operate(
                operator_name(node.ops[position]), *operands[position : position + 2]
            )

        return self._either(ast.And(), link(0), range(1, len(node.ops)), link)

    def _BoolOp(self, node: ast.BoolOp) -> Any:
        return self.rest_of(node, self.value(node.values[0]))

    def rest_of(self, node: ast.BoolOp | ast.IfExp, first: Any) -> Any:
        """Finish an expression that branches, given the value that it tests first."""
        if isinstance(node, ast.BoolOp):
            return self._either(node.op, first, node.values[1:], self.value)
        return self.choice(
            self.truth(first), lambda: self.value(node.body), lambda: self.value(node.orelse)
        )

    def _IfExp(self, node: ast.IfExp) -> Any:
        return self.rest_of(node, self.condition(node.test))

    def _items(self, nodes: Sequence[ast.expr]) -> list[Any]:
        found: list[Any] = []
        for node in nodes:
            is_many = isinstance(node, ast.Starred)
            found += self.iterable(self.value(node.value)) if is_many else [self.value(node)]  # type: ignore[attr-defined]
        return found

    def _Call(self, node: ast.Call) -> Any:
        callee, args, kwargs = self.value(node.func), self._items(node.args), dict[str, Any]()
        for keyword in node.keywords:
            given = self.value(keyword.value)
            kwargs.update(given if keyword.arg is None else {keyword.arg: given})
        return self.journal.note_if_new(self.call(callee, args, kwargs))

    def _Tuple(self, node: ast.Tuple) -> Any:
        return tuple(self._items(node.elts))

    def _List(self, node: ast.List) -> Any:
        return self.journal.note_new(self._items(node.elts))

    def _Set(self, node: ast.Set) -> Any:
        return set(self._items(node.elts))

    def _Dict(self, node: ast.Dict) -> Any:
        found: dict[Any, Any] = {}
        for key, value in zip(node.keys, node.values):
            found.update(self.value(value) if key is None else {self.value(key): self.value(value)})
        return self.journal.note_new(found)

    def _JoinedStr(self, node: ast.JoinedStr) -> str:
        return "".join(map(self.value, node.values))

    def _FormattedValue(self, node: ast.FormattedValue) -> str:
        value = self.value(node.value)
        if not isinstance(value, int | str) or isinstance(value, ArrayNode):
            raise GiveUp("it makes text")
        value = _CONVERSIONS[chr(node.conversion)](value) if node.conversion > 0 else value
        return format(value, self.value(node.format_spec) if node.format_spec else "")

    _Lambda = defined

    def comprehension_frame(self, node: Any, first: Any) -> tuple[Frame, ast.For]:
        """Return a frame in which a loop does what a comprehension does, and that loop."""
        text = _as_loop(node, self.frame.text.code)
        own = assigned_in(*(part.target for part in node.generators)) | {".first", ".items"}
        items: Any = {} if isinstance(node, ast.DictComp) else []
        variables = self.journal.note_new({".first": first, ".items": self.journal.note_new(items)})
        return Frame(text, self.frame.names, variables, own=own, parent=self.frame), text.body[0]  # type: ignore[return-value]

    def _ListComp(self, node: Any) -> Any:
        frame, loop = self.comprehension_frame(node, self.value(node.generators[0].iter))
        outer, self.frame = self.frame, frame
        try:
            self.run_block([loop])
        finally:
            self.frame = outer
        return frame.variables[".items"]

    _GeneratorExp = _DictComp = _ListComp


def _positions(index: Any) -> tuple[Any, ...] | None:
    """Return an index as a tuple, if it holds only integers."""
    items = index if type(index) is tuple else (index,)
    leaves = map(leaf_of, items)
    return items if all(x and not x.is_array and x.form.dtype.kind == "i" for x in leaves) else None


@functools.lru_cache(maxsize=256)
def _as_loop(node: Any, code: types.CodeType) -> Text:
    items = ast.Name(".items", ast.Load())
    if isinstance(node, ast.DictComp):
        body: Any = ast.Assign([ast.Subscript(items, node.key, ast.Store())], node.value)
    else:
        body = ast.Expr(ast.Call(ast.Attribute(items, "append", ast.Load()), [node.elt], []))
    for part in reversed(node.generators):
        for test in reversed(part.ifs):
            body = ast.If(test, [body], [])
        values = ast.Name(".first", ast.Load()) if part is node.generators[0] else part.iter
        body = ast.copy_location(ast.For(part.target, values, [body], []), node)
    function: Any = ast.parse("def _(): pass").body[0]
    function.body = [body]
    return Text(function, code)


def _function_of(callee: Any) -> Any:
    return callee.__func__ if type(callee) is types.MethodType else callee


def _origin(callee: Any) -> Origin | None:
    function = _function_of(callee)
    if type(function) is not types.FunctionType:
        return None
    return origin_of(function.__code__.co_filename, function.__globals__.get("__name__", ""))


def _is_librarys(callee: Any) -> bool:
    """Of an installed function that is not known to be pure, all stores have to be seen."""
    is_known = package_of(getattr(callee, "__module__", "")) in ("numpy", "scipy")
    if is_known or _origin(callee) is not Origin.LIBRARY:
        return False
    routed(function := _function_of(callee))  # which loads its library's rules
    return not (id(function) in ROUTES or id(function) in REPLACEMENTS or function in INTERCEPTS)


def _takes_objects(callee: Any) -> bool:
    """Tell whether a callee is interpreted, or only keeps what it is given."""
    is_listing = isinstance(getattr(callee, "__self__", None), list) and callee.__name__ == "append"
    return type(callee) is Closure or _origin(callee) is Origin.USER or is_listing


def _protected(array: Any) -> Any:
    """A write to a plain array could not be undone, so it has to fail."""
    return read_only(live(array))
