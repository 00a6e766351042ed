"""Python's values as they cross the boundary of a region.

A *snapshot* describes a value as a tree, with arrays and numbers at its leaves. Two snapshots of
one place, from the sides of a branch or from two steps of a loop, are joined into a *template* that
fits both. The template says which leaves a region has to give, and builds a value from those.
"""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy import generic, ndarray

from lazyad.frontend.capture.journal import UNBOUND, Changes, GiveUp, Journal, Place
from lazyad.frontend.capture.sharing import is_lost, lost_like, memory_of
from lazyad.frontend.lookalikes import plain_type
from lazyad.frontend.promotion import live
from lazyad.frontend.widening import Types, note_types, types_of
from lazyad.graph.arrays import PYTHON_NUMBERS, stand_in
from lazyad.graph.handles import ArrayNode, wrap
from lazyad.graph.nodes import Node, leaf
from lazyad.graph.subgraphs import Form, as_node
from lazyad.graph.trees import children_of, container
from lazyad.ops.arithmetic import cast
from lazyad.ops.python_numbers import python_number

_LARGEST_GROUP = 256


class Lost(NamedTuple):
    """What a place holds if no template fits its values. Reading it ends the capture."""

    reason: str


@dataclasses.dataclass(frozen=True, eq=False)
class Maybe:
    """What a place holds if only some paths have stored to it."""

    is_set: Any
    value: Any


class Fixed(NamedTuple):
    """An object that is the same on every path."""

    value: Any


class Same(NamedTuple):
    """Stands among a region's results for an array that it has only passed on."""

    array: Any


class Leaf(NamedTuple):
    form: Form
    #: It is a Python number, or else an ndarray and not a NumPy scalar.
    is_weak: bool
    is_array: bool
    #: A node or a plain value. In a template, None unless it is one number on every path.
    value: Any = None
    #: For an array: the one that owns its memory, and whether it is all of that.
    memory: Any = None
    is_whole: bool = True
    #: For a number: the types that it can have in a plain call.
    types: Types = Types(frozenset())


class Group(NamedTuple):
    kind: type
    keys: Any
    children: tuple[Any, ...]
    #: It describes a mutable object from before the region, which others may refer to.
    original: Any = None


Snapshot = Lost | Fixed | Leaf | Group


def leaf_of(value: Any) -> Leaf | None:
    value = live(value)
    if isinstance(value, ArrayNode):
        node, kind = value.node, plain_type(value)
        form, held = Form(node.shape, node.dtype, node.device), node
    elif type(value) in PYTHON_NUMBERS:
        form, kind, held = Form((), np.dtype(type(value))), type(value), value
    elif type(value) in (ndarray, np.memmap) or isinstance(value, generic):
        form, kind, held = Form(value.shape, value.dtype), type(value), value
    else:
        return None
    if form.dtype is None or form.dtype.kind not in "fiubc":
        return None
    memory = memory_of(value) if issubclass(kind, ndarray) else None
    is_weak, is_array = kind in PYTHON_NUMBERS, memory is not None
    return Leaf(form, is_weak, is_array, held, memory, memory is value, types_of(value))


def snapshot(value: Any, journal: Journal, changes: Changes | None, depth: int = 0) -> Snapshot:
    """Describe a value as it is now. `changes` tells which objects are new."""
    if isinstance(value, Lost):
        return value
    if (found := leaf_of(value)) is not None:
        is_gone = isinstance(found.value, Node) and is_lost(found.value)
        return (
            Lost("it may share its memory with an array that is written to") if is_gone else found
        )
    parts = _parts_of(value) if depth < 8 else None
    if parts is None or len(parts[1]) > _LARGEST_GROUP:
        return Fixed(value)
    children = tuple(snapshot(part, journal, changes, depth + 1) for part in parts[1])
    is_own = (
        isinstance(value, tuple)
        or _is_frozen(value)
        or (changes and journal.is_new(value, changes))
    )
    return Group(type(value), parts[0], children, None if is_own else value)


def _is_frozen(value: Any) -> bool:
    return bool(getattr(getattr(type(value), "__dataclass_params__", None), "frozen", False))


def _parts_of(value: Any) -> tuple[Any, Sequence[Any]] | None:
    if value is None or callable(value) or value is UNBOUND:
        return None
    found = children_of(value)
    kind: Any = type(value)
    is_plain_object = kind.__new__ is object.__new__ and not hasattr(kind, "__slots__")
    if found is None and is_plain_object and not kind.__module__.startswith(("lazyad", "scipy")):
        attributes = getattr(value, "__dict__", {})
        return tuple(attributes), list(attributes.values())
    return found


def snapshot_of(place: Place, journal: Journal, changes: Changes | None) -> Snapshot:
    value = place.get()
    if isinstance(value, Node):
        found = snapshot(wrap(value), journal, changes)
        return found._replace(is_array=True, memory=None) if isinstance(found, Leaf) else found
    if isinstance(place.holder, list):
        return Group(tuple, None, tuple(snapshot(item, journal, changes) for item in value))
    return snapshot(value, journal, changes)


def store_built(place: Place, value: Any, journal: Journal, *, is_own: bool = False) -> None:
    if isinstance(place.holder, ArrayNode):
        value = lost_like(place.get()) if isinstance(value, Lost) else as_node(value)
    elif isinstance(place.holder, list) and isinstance(value, Lost):
        raise GiveUp(f"a list changes: {value.reason}")
    journal.store(place, value, is_own=is_own)


def _is_number(item: Leaf) -> bool:
    return not (item.is_array or item.value is None or isinstance(item.value, Node))


def _named(item: Snapshot) -> str:
    if isinstance(item, Leaf):
        return f"{item.form.dtype}{list(item.form.shape) if item.is_array else ''}"
    return item.kind.__name__ if isinstance(item, Group) else type(item[0]).__name__


def _joined_leaves(a: Leaf, b: Leaf, is_exact: bool) -> Snapshot:
    if _is_number(a) and _is_number(b) and repr(a.value) == repr(b.value):
        return a
    mismatch = Lost(f"it is {_named(a)} at one time and {_named(b)} at another")
    if a.form.shape != b.form.shape or a.is_array != b.is_array:
        return mismatch
    dtype = np.result_type(
        *(x.form.dtype.type(0).item() if x.is_weak else x.form.dtype for x in (a, b))
    )
    if is_exact and dtype.kind == "b" and a.is_weak != b.is_weak:
        return mismatch  # True + True is 2, but with NumPy's it is True
    for x in a, b:
        if x.form.dtype != dtype:
            # A number may widen, if that changes no value.
            fits = _is_number(x) and x.is_weak and dtype.type(x.value).item() == x.value
            widens = x.form.dtype.kind in "biu" and dtype in (np.int64, np.float64)
            is_alike = (x.form.dtype.kind in "fc") == (dtype.kind in "fc")
            is_widened = fits or widens or (x.form.dtype.char, dtype.char) == ("d", "D")
            if x.is_array or not is_widened or (is_exact and not (is_alike and fits)):
                return mismatch
    form = Form(a.form.shape, dtype, a.form.device or b.form.device)
    types = Types(frozenset() if a.is_array else a.types.possible | b.types.possible)
    return Leaf(form, a.is_weak and b.is_weak, a.is_array, types=types)


def _is_unbound(item: Snapshot) -> bool:
    return isinstance(item, Fixed) and item.value is UNBOUND


def _as_maybe(item: Snapshot) -> Any:
    if isinstance(item, Group) and item.kind is Maybe:
        return item
    return Group(Maybe, ("is_set", "value"), (leaf_of(not _is_unbound(item)), item))


def _is_maybe(item: Snapshot) -> bool:
    return _is_unbound(item) or (isinstance(item, Group) and item.kind is Maybe)


def joined(a: Snapshot, b: Snapshot, *, is_exact: bool = False) -> Snapshot:
    """Return the template of two snapshots or templates. If exact, no int becomes a float."""
    if isinstance(a, Lost) or isinstance(b, Lost):
        return a if isinstance(a, Lost) else b
    if isinstance(a, Leaf) and isinstance(b, Leaf):
        return _joined_leaves(a, b, is_exact)
    if isinstance(a, Fixed) and isinstance(b, Fixed):
        is_text = type(a.value) is type(b.value) is str
        if a.value is b.value or (is_text and a.value == b.value):
            return a
    if _is_maybe(a) or _is_maybe(b):
        (a_flag, a), (b_flag, b) = _as_maybe(a).children, _as_maybe(b).children
        inner = joined(b if _is_unbound(a) else a, a if _is_unbound(b) else b, is_exact=is_exact)
        parts = joined(a_flag, b_flag), inner
        return inner if isinstance(inner, Lost) else Group(Maybe, ("is_set", "value"), parts)
    if isinstance(a, Group) and isinstance(b, Group):
        if a.original is not None and a.original is b.original:
            return Fixed(a.original)
        if (a.kind, a.keys, len(a.children)) == (b.kind, b.keys, len(b.children)):
            children = tuple(
                joined(*pair, is_exact=is_exact) for pair in zip(a.children, b.children)
            )
            lost = next((child for child in children if isinstance(child, Lost)), None)
            original = b.original if a.original is None else a.original
            return lost or Group(a.kind, a.keys, children, original)
    if isinstance(a, Fixed) and isinstance(b, Group) and a.value is b.original is not None:
        return a
    return Lost(f"it is a {_named(a)} at one time and a different {_named(b)} at another")


def outline_of(template: Snapshot) -> Any:
    """Return something that compares equal for equal templates."""
    if isinstance(template, Group):
        return template.kind, template.keys, *map(outline_of, template.children)
    if isinstance(template, Leaf):
        number = repr(template.value) if _is_number(template) else None
        return *template[:3], number, not template.is_array and template.types.possible
    return id(template.value) if isinstance(template, Fixed) else Lost


def varying(template: Snapshot, item: Snapshot) -> Iterator[tuple[Leaf, Leaf | None]]:
    """Pair each leaf that a region has to give with the snapshot's, or None if that is unbound."""
    if isinstance(template, Leaf) and not _is_number(template):
        yield template, item if isinstance(item, Leaf) else None
    elif isinstance(template, Group):
        item = _as_maybe(item) if template.kind is Maybe else item
        children = item.children if isinstance(item, Group) else [item] * len(template.children)
        for part, child in zip(template.children, children, strict=True):
            yield from varying(part, child)


def converted(template: Leaf, item: Leaf | None) -> Node:
    """Return a snapshot's leaf as a node of the template's form."""
    shape, dtype, _ = template.form
    if item is None:
        return leaf(stand_in(shape, dtype) if template.is_array else dtype.type(0))
    if not isinstance(item.value, Node):
        return as_node(item.value if item.is_array else dtype.type(item.value))
    return item.value if item.form.dtype == dtype else as_node(cast(wrap(item.value), dtype))


def built(template: Snapshot, arrays: Iterator[Any], journal: Journal, made: list[Any]) -> Any:
    """Make a value of the region's next arrays, and add what stands for each of them to `made`."""
    if isinstance(template, Lost):
        return template
    if isinstance(template, Fixed) or (isinstance(template, Leaf) and _is_number(template)):
        return template.value
    if isinstance(template, Leaf):
        array = next(arrays)
        made.append(value := array.array if type(array) is Same else as_value(template, array))
        if not template.is_array:
            note_types(value, Types(template.types.possible))
        return journal.note_new(value) if template.is_array and type(array) is not Same else value
    parts = [built(child, arrays, journal, made) for child in template.children]
    if template.kind is Maybe and type(parts[0]) is bool:
        return parts[1] if parts[0] else UNBOUND
    value = journal.note_new(container(template.kind, template.keys, parts))
    if template.original is not None:
        for holder in value, getattr(value, "__dict__", value):
            journal.copies[id(holder)] = holder
    return value


def as_value(template: Leaf, array: Any) -> Any:
    """Give one of a region's arrays the type that Python had there."""
    if template.is_array:
        return wrap(as_node(array if template.form.shape else np.copy(array)))
    if not isinstance(array, ArrayNode):
        return array.item() if template.is_weak else array[()]
    if template.is_weak:
        return python_number(array)
    return array[()] if plain_type(array) is ndarray else array
