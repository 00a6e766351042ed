"""What rewritten code calls for Python's operators, attributes, subscripts and protocols.

Each does what Python would, except that special methods written in Python are routed, a promoted
array is replaced by its node, and the watches see each read.
"""

import functools
import operator
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType, ModuleType
from typing import Any

import numpy as np
from numpy import ndarray

from lazyad.dispatch.exits import for_text
from lazyad.dispatch.operators import defers_to
from lazyad.dispatch.protocols import ORDINARY, SEQUENCES
from lazyad.frontend.calls import (
    ROUTES,
    bound,
    class_attribute,
    python_method,
    routed,
    stands_in_for,
)
from lazyad.frontend.lookalikes import identity_of, plain_type
from lazyad.frontend.promotion import PROMOTED, all_live, can_promote, is_promoted, live, promote
from lazyad.frontend.rewriting import HELPERS, NODE_ATTRIBUTES, helper
from lazyad.frontend.session import session
from lazyad.frontend.widening import exact_type
from lazyad.graph.arrays import stand_in
from lazyad.graph.handles import ArrayNode, CachedNode, PythonNumber
from lazyad.graph.variables import LeafNode, Parameter, Variable
from lazyad.ops.aliasing import View
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.labelled import is_simple_subclass, labelled_rules
from lazyad.ops.subscripts import subscript

Binary = Callable[[Any, Any], Any]

_NODES = frozenset({CachedNode, View, LeafNode, Variable, Parameter})
#: Their operators need no routing.
_DIRECT = ORDINARY | _NODES | {str, type(None), *np.sctypeDict.values()} - {np.object_}
_ARRAY_NODES = frozenset({CachedNode, View})
_ARRAY_OPERANDS = _ARRAY_NODES | {float, int, ndarray, np.float64}
_COMMONEST = frozenset({"Add", "Sub", "Mult", "Div", "Pow", "MatMult"})
_CONTAINERS = frozenset({list, tuple, dict, str, range, set, frozenset})
_STATIC_INDICES = frozenset({int, slice, str, type(None), type(...), np.intp})
NODE_ATTRIBUTES |= {*dir(Variable), *dir(View)} - {*dir(ndarray)}
# Workers that write to one array would otherwise each start from the same version of it.
_writing = threading.RLock()


def _seen(value: Any) -> Any:
    """Return a value that is about to be used by code that is not rewritten."""
    if type(value) not in _DIRECT:
        for watch in session.watches:
            watch.expose([value])
    return live(value) if PROMOTED else value


@helper
def exposed(value: Any) -> Any:
    kind = type(value)
    return value if kind is bool or kind in _CONTAINERS else _seen(value)


def _operands(a: Any, b: Any) -> tuple[Any, Any]:
    """Make nodes of promoted arrays, and of a list with nodes in it that meets a plain array."""
    if PROMOTED:
        is_numeric = isinstance(a, ArrayNode | ndarray) or isinstance(b, ArrayNode | ndarray)
        a, b = (all_live(a), all_live(b)) if is_numeric else (live(a), live(b))
    if type(a) is ndarray and type(b) in SEQUENCES and holds_node(b):
        return a, as_array(b)
    if type(b) is ndarray and type(a) is tuple and holds_node(a):
        return as_array(a), b
    return a, b


def _dispatched(name: str, reflected: str, native: Binary, a: Any, b: Any) -> Any:
    """Apply an operator by Python's rules, to operands whose classes may define it."""
    a, b = _operands(tuple(a) if type(a) is list and type(b) is ndarray else a, b)
    left, right = (
        None if type(x) in _DIRECT or type(x) in _CONTAINERS else python_method(type(x), method)
        for x, method in ((a, name), (b, reflected))
    )
    is_number = isinstance(a, int | float | complex) or plain_type(a) in (int, float, complex, bool)
    if right and not (left or is_number):  # NumPy's own method decides whether to give way
        is_scalar = issubclass(plain_type(a), np.generic)
        is_subclass = plain_type(a) is ndarray and is_simple_subclass(plain_type(b))
        is_array = isinstance(a, ArrayNode | ndarray | np.generic)
        gives_way = is_subclass or (is_array and defers_to(b, is_scalar))
        right = right if gives_way else None
    attempts = [(left, a, b), (right, b, a)]
    if left and right and type(b) is not type(a) and isinstance(b, type(a)):
        is_overridden = right is not class_attribute(type(a), reflected)
        attempts = attempts[::-1] if is_overridden else attempts
    for method, self, other in attempts:
        if method and (result := bound(method, self)(other)) is not NotImplemented:
            return result
    return native(_seen(a), _seen(b))


def _binary(syntax: str, name: str, reflected: str = "") -> Binary:
    native: Binary = getattr(operator, f"__{name}__", None) or divmod
    general = functools.partial(
        _dispatched, f"__{name}__", f"__{reflected or 'r' + name}__", native
    )

    def operate(a: Any, b: Any) -> Any:
        if type(a) in _DIRECT and type(b) in _DIRECT and not PROMOTED:
            return native(a, b)
        return general(a, b)

    # Calling a node's method is quicker than letting Python, or NumPy, find it.
    on_left, on_right = (getattr(CachedNode, f"__{side}{name}__", None) for side in ("", "r"))

    def calculate(a: Any, b: Any) -> Any:
        kind = type(a)
        if PROMOTED:
            return general(a, b)
        if kind in _ARRAY_NODES:
            if type(b) in _ARRAY_OPERANDS:
                return on_left(a, b)  # type: ignore[misc]
        elif type(b) in _ARRAY_NODES and kind in _ARRAY_OPERANDS:
            return on_right(b, a)  # type: ignore[misc]
        return native(a, b) if kind in _DIRECT and type(b) in _DIRECT else general(a, b)

    HELPERS[syntax] = calculate if syntax in _COMMONEST else operate
    return stands_in_for(native)(HELPERS[syntax])


def _in_place(syntax: str, name: str) -> None:
    native, otherwise = getattr(operator, f"__i{name}__"), HELPERS[syntax]

    def update(a: Any, b: Any) -> Any:
        kind = type(a)
        if kind in _DIRECT and type(b) in _DIRECT and kind is not ndarray and not PROMOTED:
            return native(a, b)
        a, b = _operands(a, b)
        if can_promote(a) and (holds_node(b) or _holds_labelled_node(b) or session.interpreter):
            a = promote(a)
        if isinstance(a, ArrayNode | ndarray) and kind in _DIRECT:
            is_scalar = plain_type(a) is not ndarray
            return otherwise(a, b) if is_scalar else native(a, _seen(b))
        if (method := python_method(kind, f"__i{name}__")) is not None:
            result = bound(method, a)(b)
            return otherwise(a, b) if result is NotImplemented else result
        if not hasattr(kind, f"__i{name}__"):
            return otherwise(a, b)
        return (
            routed(getattr(a, f"__i{name}__"))(b)
            if kind in _CONTAINERS and session.interpreter
            else native(a, _seen(b))
        )

    HELPERS[f"InPlace{syntax}"] = stands_in_for(native)(update)


def _unary(syntax: str, native: Callable[[Any], Any], name: str) -> None:
    def operate(a: Any) -> Any:
        if type(a) not in _DIRECT and (method := python_method(type(a), name)):
            return bound(method, a)()
        return native(live(a) if PROMOTED else a)

    HELPERS[syntax] = stands_in_for(native)(operate)


for _syntax, _name in {
    **{"Add": "add", "Sub": "sub", "Mult": "mul", "Div": "truediv", "FloorDiv": "floordiv"},
    **{"Mod": "mod", "Pow": "pow", "MatMult": "matmul", "LShift": "lshift", "RShift": "rshift"},
    **{"BitAnd": "and", "BitOr": "or", "BitXor": "xor"},
}.items():
    _binary(_syntax, _name)
    _in_place(_syntax, _name)
for _names in "Lt lt gt", "LtE le ge", "Gt gt lt", "GtE ge le", "Eq eq eq", "NotEq ne ne":
    _binary(*_names.split())
_binary("DivMod", "divmod")
_remainder = HELPERS["Mod"]


@stands_in_for(operator.mod)
def _remainder_or_text(a: Any, b: Any) -> Any:
    if type(a) is not str:
        return _remainder(a, b)
    if type(b) is dict:
        return a % {key: for_text(_seen(value)) for key, value in b.items()}
    return a % (tuple(for_text(_seen(x)) for x in b) if type(b) is tuple else for_text(_seen(b)))


HELPERS["Mod"] = _remainder_or_text
_unary("USub", operator.neg, "__neg__")
_unary("UAdd", operator.pos, "__pos__")
_unary("Invert", operator.invert, "__invert__")
_unary("Abs", abs, "__abs__")
_unary("Len", len, "__len__")


@stands_in_for(operator.is_)
def is_same(a: Any, b: Any) -> bool:
    if a is b:
        return True
    a, b = (bool(x) if isinstance(x, ArrayNode) and plain_type(x) is bool else x for x in (a, b))
    return identity_of(live(a)) is identity_of(live(b))


def _is_in(value: Any, container: Any) -> Any:
    if type(container) not in _CONTAINERS and (
        method := python_method(type(container), "__contains__")
    ):
        return bool(bound(method, container)(value))
    if isinstance(value, ArrayNode) and isinstance(container, set | frozenset | dict):
        return any(value == item for item in container)  # a node that varies has no hash
    return _seen(value) in exposed(container)


HELPERS |= {"Is": is_same, "IsNot": lambda a, b: not is_same(a, b)}
HELPERS |= {"In": _is_in, "NotIn": lambda a, b: not _is_in(a, b)}


@helper
def chain_link(compare: Binary, a: Any, b: Any) -> Any:
    """Do the first half of `a < b < c`, which evaluates `b` once."""
    result = compare(a, b)
    if result := exposed(result):
        session.passed = b
    return result


@helper
def passed() -> Any:
    value, session.passed = session.passed, None
    return value


@helper
def array_attribute(owner: Any, name: str) -> Any:
    """Read an attribute, which a node has only if the array that it stands for would."""
    is_leafs = isinstance(owner, LeafNode) and name in ("grad", "name", "requires_grad")
    if isinstance(owner, ArrayNode) and not (is_leafs or hasattr(plain_type(owner), name)):
        raise AttributeError(f"{plain_type(owner).__name__!r} object has no attribute {name!r}")
    return attribute(owner, name)


@helper
def attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if kind is ndarray:
        return getattr(live(owner) if PROMOTED else owner, name)
    if kind in _DIRECT:
        if name == "__class__":
            return exact_type(owner)
        if isinstance(owner, PythonNumber) and name not in NODE_ATTRIBUTES:
            getattr(plain_type(owner)(), name)
        return getattr(owner, name)
    for watch in session.watches:
        watch.attribute(owner, name)
    # f2py's objects find their attributes by a slot that `__getattribute__` does not show.
    is_opaque = kind is ModuleType or kind.__name__ == "fortran"
    if is_opaque or kind in _CONTAINERS or isinstance(owner, type):
        return getattr(owner, name)
    if kind is super:
        return _inherited(owner, name)
    try:
        if (getter := python_method(kind, "__getattribute__")) is not None:
            return bound(getter, owner)(name)
        return instance_attribute(owner, name)
    except AttributeError:
        if (fallback := class_attribute(kind, "__getattr__")) is None:
            raise
    return bound(fallback, owner)(name)


def _described(member: Any, owner: Any, name: str) -> Callable[[], Any] | None:
    """Return the routed call that computes an attribute, if Python code does that."""
    kind = type(member)
    if kind is property:
        return member.fget and MethodType(routed(member.fget), owner)
    if member is None or kind is FunctionType:
        return None
    is_shadowed = not hasattr(kind, "__set__") and name in getattr(owner, "__dict__", ())
    if is_shadowed or (getter := python_method(kind, "__get__")) is None:
        is_property = isinstance(member, property) and not is_shadowed and member.fget
        return MethodType(routed(member.fget), owner) if is_property else None
    return functools.partial(bound(getter, member), owner, type(owner))


@stands_in_for(object.__getattribute__)
def instance_attribute(owner: Any, name: str) -> Any:
    kind = type(owner)
    if (compute := _described(class_attribute(kind, name), owner, name)) is not None:
        return compute()
    getter = class_attribute(kind, "__getattribute__")
    return (object.__getattribute__ if type(getter) is FunctionType else getter)(owner, name)


def _inherited(proxy: Any, name: str) -> Any:
    order = proxy.__self_class__.__mro__
    for base in order[order.index(proxy.__thisclass__) + 1 :]:
        if name in vars(base):
            for watch in session.watches:
                watch.attribute(base, name)
            if base is ndarray and hasattr(type(proxy.__self__), "_lazyad_inherited"):
                return proxy.__self__._lazyad_inherited(name)
            is_property = isinstance(member := vars(base)[name], property)
            if is_property and not isinstance(proxy.__self__, type):
                return routed(member.fget)(proxy.__self__)
            break
    return getattr(proxy, name)


@helper
def method(owner: Any, name: str) -> Any:
    """Do `routed(attribute(owner, name))`, which is the commonest pair."""
    kind = type(owner)
    if kind is ModuleType and not session.watches:
        callee = getattr(owner, name)
        return ROUTES.get(id(callee)) or routed(callee)
    if kind in _NODES and not PROMOTED and session.interpreter is None:
        return getattr(owner, name)
    return routed(attribute(owner, name))


@stands_in_for(setattr)
def set_attribute(owner: Any, name: str, value: Any) -> Any:
    if type(owner) not in _DIRECT and (setter := python_method(type(owner), "__setattr__")):
        return bound(setter, owner)(name, value)
    if can_promote(owner) and name in ("real", "imag", "flat") and holds_node(value := live(value)):
        owner = promote(owner)
    return _store_attribute(live(owner), name, value, setattr)


@stands_in_for(object.__setattr__)
def _store_attribute(owner: Any, name: str, value: Any, store: Any = object.__setattr__) -> None:
    for watch in session.watches:
        watch.attribute(owner, name)
    member = None if type(owner) in _DIRECT else class_attribute(type(owner), name)
    if member is not None and (setter := python_method(type(member), "__set__")):
        bound(setter, member)(owner, value)
    elif isinstance(member, property) and member.fset:
        routed(member.fset)(owner, value)
    elif session.interpreter is not None:
        session.interpreter.set_attribute(owner, name, value)
    else:
        store(owner, name, value)


def _has_node(index: Any) -> bool:
    if type(index) is tuple:
        return not _STATIC_INDICES.issuperset(map(type, index)) and holds_node(index)
    return type(index) not in _STATIC_INDICES and holds_node(index)


def _live_index(index: Any) -> Any:
    return tuple(map(live, index)) if type(index) is tuple else live(index)


@helper
@stands_in_for(operator.getitem)
def item(owner: Any, index: Any) -> Any:
    kind = type(owner)
    if PROMOTED and (kind in _DIRECT or isinstance(owner, ndarray)):
        owner, index = live(owner), _live_index(index)
        kind = type(owner)
    if kind in _NODES:
        if not session.shares_arrays:
            return owner[index]
        with _writing:
            return owner[index]
    if kind in _CONTAINERS:
        return owner[_seen(index) if session.watches else index]
    if kind is defaultdict and owner.default_factory and index not in owner:
        set_item(routed(owner.default_factory)(), owner, index)
    if kind is ndarray or kind is np.memmap:
        is_gather = _has_node(index) and owner.dtype.kind in "fiubc"
        return subscript(owner, index) if is_gather else owner[index]
    if (getter := python_method(kind, "__getitem__")) is not None:
        return bound(getter, owner)(index)
    return _seen(owner)[index]


@helper
def set_item(value: Any, owner: Any, index: Any) -> Any:
    """Do `owner[index] = value`, and return the array that is now the owner."""
    kind = type(owner)
    if kind is np.flatiter and (holds_node(value := live(value)) or is_promoted(owner.base)):
        promote(owner.base).flat[index] = value
    elif kind in _NODES or (isinstance(owner, ndarray) and labelled_rules[kind] is None):
        with _writing:
            if PROMOTED:
                owner, index, value = live(owner), _live_index(index), all_live(value)
            if type(value) not in _DIRECT and _holds_labelled_node(value):
                is_element = not np.ndim(stand_in(owner.shape, bool)[index])
                value = as_data(value, is_element)
            brings_node = holds_node(value) or _has_node(index) or session.interpreter
            if brings_node and can_promote(owner):
                owner = promote(owner)
            owner[index] = value
    elif kind not in _CONTAINERS and (setter := python_method(kind, "__setitem__")):
        bound(setter, owner)(index, value)
    elif session.interpreter is not None:
        session.interpreter.set_item(owner, index, value)
    else:
        value = live(value) if PROMOTED and type(index) is slice else value
        (owner if kind in _CONTAINERS else _seen(owner))[index] = value
    return owner


def _holds_labelled_node(value: Any) -> bool:
    rules = labelled_rules[type(value)]
    return rules is not None and bool(rules.holds_node(value))


def as_data(value: Any, is_element: bool) -> Any:
    """Take the node out of a labelled value. An element goes through float, which minds units."""
    if not _holds_labelled_node(value):
        return value
    is_real = is_element and not np.ndim(value) and value.dtype.kind == "f"
    return routed(float)(value) if is_real else as_array(value)


@stands_in_for(operator.setitem)
def store(owner: Any, index: Any, value: Any) -> None:
    """Do `owner[index] = value` as rewritten code does, so that a plain array takes a node."""
    set_item(value, owner, index)


class _StoreTarget:
    """Stands for the owner in a store or a `del` that is part of a larger statement."""

    __slots__ = ("owner",)
    owner: Any

    def __setitem__(self, index: Any, value: Any) -> None:
        set_item(value, self.owner, index)

    def __setattr__(self, name: str, value: Any) -> None:
        set_attribute(self.owner, name, value)

    def __delitem__(self, index: Any) -> None:
        del _seen(self.owner)[index]

    def __delattr__(self, name: str) -> None:
        delattr(_seen(self.owner), name)


@helper
def store_target(owner: Any) -> _StoreTarget:
    object.__setattr__(target := _StoreTarget(), "owner", owner)
    return target


@helper
def held_item(owner: Any, index: Any) -> tuple[Any, ...]:
    return set_item, owner, index, item(owner, index)


@helper
def held_attribute(owner: Any, name: str) -> tuple[Any, ...]:
    return lambda value, *place: set_attribute(*place, value), owner, name, attribute(owner, name)


@helper
def update(held: tuple[Any, ...], operation: Binary, operand: Any) -> Any:
    """Finish `owner[key] += operand`, or the same of an attribute."""
    put, owner, key, old = held
    return put(operation(old, operand), owner, key)


def _stepped(advance: Callable[[], Any]) -> Iterator[Any]:
    while True:
        try:
            value = advance()
        except StopIteration:
            return
        yield value


def _elements(array: Any) -> Iterator[Any]:
    for position in range(len(array)):
        yield (live(array) if PROMOTED else array)[position]


def _flat_elements(flat: Any) -> Iterator[Any]:
    for value in flat:
        yield live(flat.base).flat[flat.index - 1] if is_promoted(flat.base) else value


def _indexed_elements(pairs: Any) -> Iterator[Any]:
    array = pairs.iter.base
    for index, value in pairs:
        yield index, live(array)[index] if is_promoted(array) else value


@helper
def iterable(value: Any) -> Any:
    kind = type(value)
    if kind in _CONTAINERS or kind in _NODES:
        return value
    # The loop may store a node in the array, which NumPy's own iterator would then miss.
    if kind is ndarray and value.ndim == 1 and value.dtype.kind in "fiubc":
        return _elements(value)
    if kind is np.flatiter:
        return _flat_elements(_seen(value))
    if kind is np.ndenumerate and type(value.iter) is np.flatiter:
        return _indexed_elements(_seen(value))
    if (start := python_method(kind, "__iter__")) is None:
        return _seen(value)
    iterator = bound(start, value)()
    advance = python_method(type(iterator), "__next__")
    return iterator if advance is None else _stepped(bound(advance, iterator))
