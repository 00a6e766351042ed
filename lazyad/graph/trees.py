"""Nested tuples, lists, dicts, namedtuples and dataclasses, taken apart and put together."""

import dataclasses
from collections.abc import Callable, Container, Iterator, Sequence
from functools import cached_property
from typing import Any

from numpy import float64, ndarray

from lazyad.graph.handles import CachedNode

#: None for a leaf; else the container's type, its keys or field names, and its children's outlines.
Outline = tuple[Any, Any, tuple[Any, ...]] | None
_ARRAYS = frozenset({ndarray, CachedNode, float, float64})


class Labels:
    """What is left of a table or a quantity without its arrays. It is the keys of its outline."""

    def __init__(self, rebuild: Callable[[Sequence[Any]], Any]) -> None:
        self.rebuild = rebuild


#: `lazyad.labelled` adds a function that takes apart its libraries' objects if they hold nodes.
SPLITTERS: list[Callable[[Any], tuple[Labels, Sequence[Any]] | None]] = []


def children_of(tree: Any) -> tuple[Any, Sequence[Any]] | None:
    kind = type(tree)
    if kind is tuple or kind is list or (isinstance(tree, tuple) and hasattr(kind, "_make")):
        return None, tree
    if isinstance(tree, dict) and kind.__name__ in ("dict", "OrderedDict"):
        return tuple(tree), list(tree.values())
    if tree is None:
        return None, ()
    if hasattr(kind, "__dataclass_fields__"):
        names = [field.name for field in dataclasses.fields(kind) if hasattr(tree, field.name)]
        names += extra_attributes(tree, set(names))
        return tuple(names), [getattr(tree, name) for name in names]
    return SPLITTERS[0](tree) if SPLITTERS else None


def extra_attributes(instance: Any, fields: Container[str]) -> list[str]:
    """Name what a dataclass holds besides its fields. A cached property follows from those."""
    return [
        name
        for name in getattr(instance, "__dict__", ())
        if name not in fields
        and not isinstance(getattr(type(instance), name, None), cached_property)
    ]


def flatten(tree: Any) -> tuple[list[Any], Outline]:
    if type(tree) in _ARRAYS:
        return [tree], None
    if type(tree) is tuple and _ARRAYS.issuperset(map(type, tree)):
        return list(tree), (tuple, None, (None,) * len(tree))
    leaves: list[Any] = []
    return leaves, _outline(tree, leaves)


def _outline(tree: Any, leaves: list[Any]) -> Outline:
    found = None if type(tree) in _ARRAYS else children_of(tree)
    if found is None:
        leaves.append(tree)
        return None
    return type(tree), found[0], tuple([_outline(child, leaves) for child in found[1]])


def leaves_like(tree: Any, outline: Outline) -> list[Any] | None:
    """List a tree's leaves in an outline's order, matching dicts by key. None if it differs."""
    found = None if type(tree) in _ARRAYS else children_of(tree)
    if outline is None or found is None:
        return [tree] if outline is None and found is None else None
    (kind, keys, outlines), (own_keys, children) = outline, found
    if type(tree) is not kind or len(children) != len(outlines):
        return None
    if own_keys != keys:
        if set(own_keys) != set(keys):
            return None
        children = list(map(dict(zip(own_keys, children)).__getitem__, keys))
    leaves = []
    for pair in zip(children, outlines):
        if (part := leaves_like(*pair)) is None:
            return None
        leaves += part
    return leaves


def unflatten(outline: Outline, leaves: Sequence[Any]) -> Any:
    if outline is None:
        return leaves[0]
    if outline[0] is tuple and not any(outline[2]):
        return tuple(leaves)
    return _build(outline, iter(leaves))


def _build(outline: Outline, leaves: Iterator[Any]) -> Any:
    if outline is None:
        return next(leaves)
    kind, keys, children = outline
    items = [next(leaves) if child is None else _build(child, leaves) for child in children]
    return tuple(items) if kind is tuple else container(kind, keys, items)


def container(kind: Any, keys: Any, items: Sequence[Any]) -> Any:
    if keys is None:
        return None if kind is type(None) else getattr(kind, "_make", kind)(items)
    if type(keys) is Labels:
        return keys.rebuild(items)
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    # __init__ is skipped: it may validate or convert its fields, and a gradient would not pass.
    instance = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


def unlabelled(outline: Outline) -> Outline:
    """Return the outline of a derivative, which has bare arrays where the value has labels."""
    if outline is None or not SPLITTERS:
        return outline
    kind, keys, children = outline
    children = tuple(map(unlabelled, children))
    if type(keys) is not Labels:
        return kind, keys, children
    return children[0] if len(children) == 1 else (tuple, None, children)


def tree_map(function: Callable[[Any], Any], tree: Any) -> Any:
    leaves, outline = flatten(tree)
    return unflatten(outline, [function(leaf) for leaf in leaves])


def _leaf_count(outline: Outline) -> int:
    return 1 if outline is None else sum(map(_leaf_count, outline[2]))


def spread_prefix(prefix: Any, outline: Outline, what: str) -> list[Any]:
    """Give each leaf of a tree the entry of `prefix` that stands for it or for its container."""
    found = None if prefix is None else children_of(prefix)
    if found is None:
        return [prefix] * _leaf_count(outline)
    keys, entries = found
    if (
        outline is None
        or len(entries) != len(outline[2])
        or set(keys or ()) != set(outline[1] or ())
    ):
        raise ValueError(f"{what} has {prefix!r} where the values are nested differently")
    entries = list(map(dict(zip(keys, entries)).__getitem__, outline[1])) if keys else entries
    return [leaf for pair in zip(entries, outline[2]) for leaf in spread_prefix(*pair, what)]
