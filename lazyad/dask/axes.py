"""Which axes of a primitive's operands go with which axes of its result, as in an einsum.

Axes with one label advance together, and are otherwise independent. A label that the result lacks
is folded away. MIXED marks an axis whose elements depend on each other, or on their position.
"""

from collections.abc import Callable, Hashable, Sequence
from math import prod
from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape
from lazyad.graph.cache import Recipe
from lazyad.ops.indexing import ARRAY, block_position, spelled_out

Labels = Sequence[Hashable]
Signature = tuple[list[Labels], Labels]
MIXED, UNKNOWN = "mixed", "unknown"
_MATRIX_FUNCTIONS = ("inv", "cholesky", "det", "trace")


def _trailing(rank: int) -> list[Hashable]:
    return list(range(-rank, 0))


def _broadcast(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    return [_trailing(len(shape)) for shape in shapes], _trailing(len(recipe.shape))


def _named_axes(recipe: Recipe, rank: int) -> list[int]:
    axis = recipe.params.get("axis")
    return list(range(rank)) if axis is None else [k % rank for k in np.atleast_1d(axis).tolist()]


def _along_axes(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    rank, is_fold = len(shapes[0]), recipe.operator.family == "reduction"
    named = _named_axes(recipe, rank)
    given = [MIXED if k in named and not is_fold else k for k in range(rank)]
    result = [MIXED if k in named else k for k in range(rank)]
    return [given] * len(shapes), [k for k in result if k != MIXED or len(recipe.shape) == rank]


def _join(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    axis, given = recipe.params["axis"], list[Hashable](range(len(shapes[0])))
    if len(recipe.shape) > len(given):
        return [given] * len(shapes), [*given[:axis], MIXED, *given[axis:]]
    given[axis] = UNKNOWN
    return [given] * len(shapes), given


def _view(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    (shape,), function = shapes, recipe.operator.function
    if function is np.broadcast_to:
        return _broadcast(recipe, shapes)
    if function is np.transpose:
        return [range(len(shape))], recipe.params["axes"]
    if function is not np.reshape:
        return [[*range(len(shape) - 2), UNKNOWN, UNKNOWN]], [*range(len(shape) - 2), MIXED]

    def starts(extents: Shape) -> list[Hashable]:
        """Two axes begin together if equally many elements lie before each."""
        return [prod(extents[:k]) if n > 1 else MIXED for k, n in enumerate(extents)]

    result = starts(recipe.shape)
    return [[label if label in result else UNKNOWN for label in starts(shape)]], result


def _matmul(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    left, right = map(len, shapes)
    given: list[Labels] = [
        [*_trailing(max(left - 2, 0)), *"ik"[-left:]],
        [*_trailing(max(right - 2, 0)), *"kj"[:right]],
    ]
    return given, [*_trailing(max(left, right, 2) - 2), *"i" * (left > 1), *"j" * (right > 1)]


def _solve(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    a, b = ([*_trailing(len(shape) - 2), MIXED] for shape in shapes)
    columns = ["j"] * (len(shapes[1]) > 1)
    stack = _trailing(len(recipe.shape) - 1 - len(columns))
    return [[*a, MIXED], [*b, *columns]], [*stack, MIXED, *columns]


def _of_matrices(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    stack = _trailing(len(shapes[0]) - 2)
    return [[*stack, MIXED, MIXED]], [*stack, *[MIXED] * (len(recipe.shape) - len(stack))]


def _indexed(index: Any, shape: Shape, arrays: Sequence[Shape]) -> Signature:
    """Label an array, its index arrays, and the part that they select."""
    given, part = list[Hashable](), list[Hashable]()
    for item in spelled_out(index, len(shape)):
        if item is None:
            part.append(MIXED)
        elif isinstance(item, slice):
            extent = shape[len(given)]
            given.append(len(given) if item.indices(extent) == (0, extent, 1) else MIXED)
            part.append(given[-1])
        elif item is not ...:
            given.append(UNKNOWN if item is ARRAY else MIXED)
    if arrays:
        at = block_position(index, len(shape))
        part[at:at] = _trailing(max(map(len, arrays)))
    return [given, *(_trailing(len(array)) for array in arrays)], part


def _getitem(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    return _indexed(recipe.params["index"], shapes[0], shapes[1:])


def _write(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    (base, *arrays), part = _indexed(recipe.params["index"], shapes[0], shapes[2:])
    rank = len(shapes[1])
    return [base, [*[MIXED] * rank, *part][len(part) :], *arrays], base


def _search(recipe: Recipe, shapes: Sequence[Shape]) -> Signature:
    return [[MIXED], _trailing(len(shapes[1]))], _trailing(len(shapes[1]))


#: By the family of an operator.
SIGNATURES: dict[Any, Callable[[Recipe, Sequence[Shape]], Signature]] = {
    **dict.fromkeys(("elementwise", "identity", "barrier", "check"), _broadcast),
    **dict.fromkeys(("reduction", "scan", "position", "ranking", "fourier"), _along_axes),
    **dict.fromkeys(("solve", "triangular_solve"), _solve),
    **dict.fromkeys(_MATRIX_FUNCTIONS, _of_matrices),
    "join": _join,
    "view": _view,
    "matmul": _matmul,
    "getitem": _getitem,
    "write": _write,
    "search": _search,
}
