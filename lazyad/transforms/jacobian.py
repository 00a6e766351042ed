"""Jacobians and Hessians, from a batch of basis vectors pushed forwards or pulled back."""

import os
from collections.abc import Callable, Sequence
from functools import wraps
from itertools import pairwise
from math import prod
from typing import Any

import numpy as np

from lazyad.errors import LazyadError, UnsupportedError, located
from lazyad.graph.collector import with_young_collections
from lazyad.graph.nodes import Node, ancestors
from lazyad.graph.state import restoring_modes
from lazyad.graph.trees import unflatten
from lazyad.transforms.grad import as_positions
from lazyad.transforms.linearize import pushforward
from lazyad.transforms.tape import Tape
from lazyad.transforms.transformed import transform
from lazyad.transforms.vmap import on_batches

Function = Callable[..., Any]
# The basis is cut into batches whose intermediates have about this many elements in all.
_BATCH_ELEMENTS = 1 << 27


class TooLargeError(LazyadError, MemoryError):
    """A result could not fit in this machine's memory."""


def _size(nodes: Sequence[Node]) -> int:
    return sum(prod(node.shape) for node in nodes)


def _check(tape: Tape) -> None:
    if any(node.dtype.kind == "c" for node in tape.inputs):
        raise UnsupportedError(
            located("a Jacobian needs real arguments", "Pass the real and imaginary parts apart.")
        )
    rows, columns = _size(tape.outputs), _size(tape.inputs)
    needed = rows * columns * max((node.dtype.itemsize for node in tape.inputs), default=0)
    memory = (
        os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
        if hasattr(os, "sysconf")
        else 1 << 40
    )
    if needed > memory:
        raise TooLargeError(
            located(
                f"a {rows} x {columns} Jacobian needs {needed / 1e9:,.1f} GB, and this machine has "
                f"{memory / 1e9:,.1f} GB",
                "Use its products with vectors instead: jvp, vjp or hvp.",
            )
        )


def _images(linear: Function, ends: Sequence[Node], width: int) -> list[list[Any]]:
    """For each end and each result of a linear map: the images of that end's basis, stacked."""
    total, batches = _size(ends), []
    starts = np.cumsum([0, *(prod(end.shape) for end in ends)]).tolist()
    for first in range(0, max(total, 1), width):
        count = min(width, total - first)
        basis = [
            np.eye(count, prod(end.shape), first - start, end.dtype).reshape(count, *end.shape)
            for end, start in zip(ends, starts)
        ]
        batches.append(on_batches(linear, basis, count))
    images = batches[0] if len(batches) == 1 else [np.concatenate(parts) for parts in zip(*batches)]
    return [[image[start:stop] for image in images] for start, stop in pairwise(starts)]


def _blocks(tape: Tape) -> list[list[Any]]:
    """Return the block of each output and input, by whichever direction has the smaller basis."""
    inputs, outputs = tape.inputs, tape.outputs
    graph = ancestors(outputs, lambda node: node.active)
    width = max(1, _BATCH_ELEMENTS // max(_size([n for n in graph if type(n.shape) is tuple]), 1))
    if _size(inputs) < _size(outputs) or any(node.dtype.kind != "f" for node in outputs):
        columns = _images(pushforward(tape), inputs, width)
        blocks = [
            [np.moveaxis(column[k], 0, -1) for column in columns] for k in range(len(outputs))
        ]
    else:
        blocks = _images(tape.pull, outputs, width)
    return [
        [
            np.reshape(block, y.shape + x.shape).astype(
                np.result_type(x.dtype, 1j if y.dtype.kind == "c" else 1), copy=False
            )
            for block, x in zip(row, inputs)
        ]
        for row, y in zip(blocks, outputs)
    ]


@transform
def jacobian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Return a function that gives `fun`'s Jacobian: the output's axes, then the argument's."""
    positions, several = as_positions(argnums)

    @wraps(fun)
    @with_young_collections
    @restoring_modes
    def derivatives(*args: Any, **kwargs: Any) -> Any:
        tape = Tape(fun, positions, has_aux, list(args), kwargs)
        _check(tape)
        rows = [unflatten(tape.input_outline, row) for row in _blocks(tape)]
        found = unflatten(tape.output_outline, [row if several else row[0] for row in rows])
        tape.keep(found)
        result = (found, tape.aux()) if has_aux else found
        tape.release()
        return result

    return derivatives


@transform
def hessian(fun: Function, argnums: int | Sequence[int] = 0, has_aux: bool = False) -> Function:
    """Return a function that gives the Jacobian of `fun`'s Jacobian."""
    return jacobian(jacobian(fun, argnums, has_aux), argnums, has_aux)
