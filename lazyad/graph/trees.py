"""Nested tuples, lists, dicts, namedtuples and dataclasses, taken apart and put together."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

from numpy import float64, ndarray

from lazyad.graph.handles import CachedNode

#: None for a leaf; else the container's type, its keys or field names, and its children's outlines.
Outline = tuple[Any, Any, tuple[Any, ...]] | None
_ARRAYS = frozenset({ndarray, CachedNode, float, float64})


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
        names += [name for name in getattr(tree, "__dict__", ()) if name not in names]
        return tuple(names), [getattr(tree, name) for name in names]
    return None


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
    if issubclass(kind, dict):
        return kind(zip(keys, items, strict=True))
    # __init__ is skipped: it may validate or convert its fields, and a gradient would not pass.
    instance = object.__new__(kind)
    for name, item in zip(keys, items, strict=True):
        object.__setattr__(instance, name, item)
    return instance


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
    entries = [entries[keys.index(key)] for key in outline[1]] if keys else entries
    return [leaf for pair in zip(entries, outline[2]) for leaf in spread_prefix(*pair, what)]
