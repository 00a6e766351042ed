"""Nested parameters and their bounds as the flat vectors that SciPy works on."""

from collections.abc import Iterator
from math import prod
from numbers import Real
from typing import Any

import numpy as np
from scipy.optimize import Bounds

from lazyad.graph.arrays import as_numeric
from lazyad.graph.trees import Outline, children_of, container, flatten, unflatten
from lazyad.ops.arithmetic import cast
from lazyad.ops.joining import as_array, pieces_of
from lazyad.replay.graphs import value


def with_arrays(tree: Any) -> Any:
    """Take each list of numbers, or of equally long such lists, for an array, as SciPy does."""
    if (found := children_of(tree)) is None:
        return tree
    parts = list(map(with_arrays, found[1]))
    if type(tree) is list and tree:
        are_rows = all(type(a) is list and type(b) is np.ndarray for a, b in zip(tree, parts))
        if all(isinstance(x, Real) for x in tree) or (
            are_rows and len({x.shape for x in parts}) == 1
        ):
            return np.array(parts)
    return container(type(tree), found[0], parts)


class Layout:
    """Where each parameter lies in the vector. It never changes, so `jit` has nothing to watch."""

    def __init__(self, outline: Outline, forms: tuple[tuple[Any, str], ...]) -> None:
        self.outline, self.forms = outline, forms

    @classmethod
    def of(cls, tree: Any) -> "Layout":
        leaves, outline = flatten(tree)
        arrays = list(map(as_array, leaves))
        forms = [(a.shape, a.dtype.name if a.dtype.kind in "fc" else "float64") for a in arrays]
        return cls(outline, tuple(forms))

    @property
    def sizes(self) -> list[int]:
        """A complex array takes two places per element: all real parts, and then the others."""
        return [prod(shape) * (1 + ("complex" in dtype)) for shape, dtype in self.forms]

    def nested(self, vector: Any) -> Any:
        parts = []
        for piece, (shape, dtype) in zip(pieces_of(vector, self.sizes, 0), self.forms):
            if "complex" in dtype:
                piece = piece[: prod(shape)] + 1j * piece[prod(shape) :]
            parts.append(cast(piece.reshape(shape), dtype))
        return unflatten(self.outline, [x if x.ndim else x[()] for x in parts])

    def bounds(self, given: Any, *, are_pairs: bool) -> Any:
        """For one array, SciPy's own form: a pair per element if `are_pairs`, else two arrays."""
        if given is None or isinstance(given, Bounds):
            return given
        if self.outline is None and are_pairs and not _is_interval(given):
            return given
        intervals = list(_intervals(given, self.outline))
        low, high = (
            np.concatenate(
                [
                    np.broadcast_to(
                        default if interval[side] is None else interval[side], shape
                    ).ravel()
                    for interval, (shape, _) in zip(intervals, self.forms, strict=True)
                ]
            )
            for side, default in enumerate([-np.inf, np.inf])
        )
        return Bounds(low, high)


def as_vector(tree: Any) -> Any:
    """Join the arrays in any containers into one real vector, as a `Layout` has them."""
    parts = []
    for array in map(as_array, flatten(tree)[0]):
        parts += [array.real, array.imag] if array.dtype.kind == "c" else [array]
    parts = [cast(np.ravel(part), np.dtype(float)) for part in parts]
    return parts[0] if len(parts) == 1 else np.concatenate(parts)


def flattened(params: Any) -> tuple[Any, Layout]:
    leaves, outline = flatten(with_arrays(params))
    arrays = [np.asarray(as_numeric(value(leaf), copy=False)) for leaf in leaves]
    if not arrays or any(array.dtype.kind == "c" for array in arrays):
        raise TypeError("params must be real numbers or arrays; split a complex one into its parts")
    return np.array(as_vector(arrays)), Layout(outline, Layout.of(arrays).forms)


def _is_interval(bounds: Any) -> bool:
    is_pair = isinstance(bounds, tuple | list) and len(bounds) == 2
    return is_pair and all(end is None or isinstance(end, Real) for end in bounds)


def _intervals(bounds: Any, outline: Outline) -> Iterator[Any]:
    """Give each parameter the (low, high) that stands for it or for its container."""
    if outline is None:
        if bounds is not None and len(bounds) != 2:
            raise ValueError(f"a parameter's bounds are (low, high), and not {bounds!r}")
        yield (None, None) if bounds is None else bounds
        return
    kind, keys, children = outline
    keys = keys or getattr(kind, "_fields", None)
    if bounds is None or _is_interval(bounds):
        entries = [bounds] * len(children)
    elif isinstance(bounds, dict) and keys and set(bounds) <= set(keys):
        entries = [bounds.get(key) for key in keys]
    elif not isinstance(bounds, dict) and (found := children_of(bounds)) and found[0] == outline[1]:
        entries = list(found[1])
    else:
        entries = []
    if len(entries) != len(children):
        raise ValueError(
            f"bounds must be nested as params are, with (low, high) for each: {bounds!r}"
        )
    for entry, child in zip(entries, children, strict=True):
        yield from _intervals(entry, child)
