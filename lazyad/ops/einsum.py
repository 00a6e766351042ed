"""np.einsum, as diagonals, sums and matrix products."""

from functools import lru_cache
from math import prod
from string import ascii_letters
from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape, stand_in
from lazyad.ops.aliasing import view_of
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.joining import as_array
from lazyad.ops.views import DIAGONAL, moveaxis

# An array, with one letter per axis.
Term = tuple[Any, str]
_LETTERS = sorted(ascii_letters)


def _spelled(sublist: Any) -> str:
    return "".join("..." if item is ... else _LETTERS[item] for item in sublist)


def _parse(operands: tuple[Any, ...]) -> tuple[list[Term], str, dict[str, int]]:
    """Give every axis a letter, also those under an ellipsis, and every letter its length."""
    if isinstance(operands[0], str):
        given, arrays = operands[0].replace(" ", ""), operands[1:]
    else:
        pairs = len(operands) // 2
        given, arrays = ",".join(map(_spelled, operands[1::2])), operands[: 2 * pairs : 2]
        given += f"->{_spelled(operands[-1])}" if len(operands) % 2 else ""
    arrays = tuple(map(as_array, arrays))
    labels, output, sizes = _labelled(given, tuple([a.shape for a in arrays]))
    return list(zip(arrays, labels, strict=True)), output, sizes


@lru_cache(maxsize=256)
def _labelled(given: str, shapes: tuple[Shape, ...]) -> tuple[list[str], str, dict[str, int]]:
    # NumPy checks the subscripts, on arrays with at most one element.
    np.einsum(given, *(stand_in(tuple(min(n, 1) for n in shape), bool) for shape in shapes))
    inputs, arrow, output = given.partition("->")
    labels = inputs.split(",")
    hidden = [len(a) - len(s.replace("...", "")) for a, s in zip(shapes, labels, strict=True)]
    batch = "".join(c for c in ascii_letters if c not in given)[: max(hidden)]
    if not arrow:
        output = "..." + "".join(c for c in _LETTERS if inputs.count(c) == 1)
    labels = [
        s.replace("...", batch[len(batch) - n :]) for s, n in zip(labels, hidden, strict=True)
    ]
    sizes: dict[str, int] = {}
    for letter, n in zip("".join(labels), sum(shapes, ()), strict=True):
        (sizes[letter],) = np.broadcast_shapes((sizes.get(letter, 1),), (n,))
    return labels, output.replace("...", batch), sizes


def _ordered(term: Term, order: str) -> Any:
    array, labels = term
    return array if labels == order else np.transpose(array, [labels.index(c) for c in order])


def _without_repeats(term: Term) -> Term:
    array, labels = term
    for letter in dict.fromkeys(labels):
        for _ in range(labels.count(letter) - 1):
            first = labels.index(letter)
            second = labels.index(letter, first + 1)
            if first != len(labels) - 2:
                array = moveaxis(array, (first, second), (-2, -1))
            array = view_of(DIAGONAL, array, (), {"offset": 0, "writeable": True})
            labels = labels.replace(letter, "", 2) + letter
    return array, labels


def _summed(term: Term, needed: str) -> Term:
    array, labels = term
    axes = tuple(k for k, letter in enumerate(labels) if letter not in needed)
    kept = "".join(letter for letter in labels if letter in needed)
    return (np.sum(array, axes, array.dtype), kept) if axes else term


def _contracted(left: Term, right: Term, needed: str, sizes: dict[str, int]) -> Term:
    left, right = _summed(left, needed + right[1]), _summed(right, needed + left[1])
    shared = [c for c in left[1] if c in right[1]]
    batch = "".join(c for c in shared if c in needed)
    inner = "".join(c for c in shared if c not in needed)
    rows, columns = ("".join(c for c in term[1] if c not in shared) for term in (left, right))

    def matrices(term: Term, first: str, second: str) -> Any:
        groups = [*batch, first, second]
        return np.reshape(
            _ordered(term, "".join(groups)), [prod(map(sizes.__getitem__, g)) for g in groups]
        )

    labels = batch + rows + columns
    if not (inner and rows + columns):
        # No matrix product: broadcasting keeps the axes apart, which lets the compiler fuse.
        order = labels + inner
        a, b = (
            _ordered(term, "".join(c for c in order if c in term[1]))[
                (*(slice(None) if c in term[1] else None for c in order), ...)
            ]
            for term in (left, right)
        )
        return _summed((a * b, order), labels)
    product = matrices(left, rows, inner) @ matrices(right, inner, columns)
    return product.reshape([sizes[c] for c in labels]), labels


@implements(
    np.einsum,
    arrays=0,
    samples=[
        sample("kj,ji", arr(3, 4), arr(4, 2)),
        sample("ii", arr(3, 3)),
        sample("kii->ki", arr(2, 3, 3)),
        sample("iij,j->ij", arr(3, 3, 2), arr(2)),
        sample("ij,k->j", arr(3, 4), arr(2)),
        sample("...ij,...j->...i", arr(2, 1, 2, 3), arr(3, 3)),
        sample("ij,ij->i", arr(3, 1), arr(3, 4)),
        sample("bi, ij, bj -> b", arr(2, 3), arr(3, 3), arr(2, 3), optimize=True),
        sample(arr(3, 4), [0, 1], arr(4, 2), [1, 2], [2, 0]),
    ],
)
def einsum(*operands: Any, optimize: Any = False) -> Any:
    """Contract pairs in a cheap order, whatever `optimize` says: it changes only the rounding."""
    terms, output, sizes = _parse(operands)
    dtype = np.result_type(*(array.dtype for array, _ in terms))
    terms = [_without_repeats((cast(array, dtype), labels)) for array, labels in terms]
    shapes = [tuple(sizes[c] for c in labels) for _, labels in terms]
    terms = [
        (array if array.shape == shape else np.broadcast_to(array, shape), labels)
        for (array, labels), shape in zip(terms, shapes, strict=True)
    ]
    path: list[Any] = [range(len(terms))]
    if len(terms) > 2:
        formula = ",".join(labels for _, labels in terms) + "->" + output
        path = np.einsum_path(formula, *(stand_in(shape, bool) for shape in shapes))[0][1:]
    for group in path:
        term, *others = reversed([terms.pop(k) for k in sorted(group, reverse=True)])
        while others:
            other = others.pop(0)
            needed = output + "".join(labels for _, labels in terms + others)
            term = _contracted(term, other, needed, sizes)
        terms.append(term)
    result = _ordered(_summed(terms[0], output), output)
    return result[()] if not output else result[...]
