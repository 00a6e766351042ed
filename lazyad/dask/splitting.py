"""Taking a loss apart into what is computed row by row, folds over the rows, and the rest.

The loss is recorded on arrays that have the shape of the whole data and no values, so that `len(x)`
and the divisor of a mean are the true ones. Each call that depends on the data then either keeps
the rows apart, and can be made on any block of them, or folds them, as a sum does. The folds of the
blocks combine to those of the whole. A fold that needs an earlier one, as a variance needs the
mean, takes a later pass over the data.
"""

from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from lazyad.dask.axes import MIXED, SIGNATURES, UNKNOWN, Labels
from lazyad.errors import LazyadError, located
from lazyad.graph.arrays import Shape
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import Call, Form, as_node, emit, staged
from lazyad.ops.indexing import GETITEM
from lazyad.ops.squares import LENGTH

_LINEAR_FAMILIES = ("identity", "barrier", "view", "join", "scalar")
_LINEAR = ("add", "subtract", "sub", "negative", "neg", "positive", "pos", "sum", "as_number")
_PRODUCTS = ("multiply", "mul", "matmul")
_QUOTIENTS = ("divide", "truediv", "getitem")
_NONLINEAR = 2


class DoesNotSplitError(LazyadError, ValueError):
    """A loss cannot be computed from blocks of rows."""


class NotFollowedError(Exception):
    """The rows enter a call of which it is not known whether it keeps them apart."""


def does_not_split(cause: str) -> DoesNotSplitError:
    remedy = (
        "Build it from sums and means over the rows, or pass NumPy arrays. Work that needs "
        "neighbouring rows can be done beforehand, on the Dask arrays."
    )
    return DoesNotSplitError(located(f"the loss is not a sum over rows: {cause}", remedy))


class _Value(NamedTuple):
    shape: Shape
    #: The axis along which it has one part for each row, if it has one.
    axis: int | None = None
    #: How many passes over the data come before it is known.
    passes: int = 0
    #: As a polynomial in the folds; _NONLINEAR for any but 0 and 1.
    degree: int = 0
    has_gradient: bool = False
    #: For each input of its call: the axis on which a block takes its own part, or None.
    cuts: Sequence[int | None] = ()


class Fold(NamedTuple):
    #: Its place among the values of the subgraph.
    position: int
    ufunc: Any
    #: The pass that computes it, from 0.
    stage: int
    has_gradient: bool


class Split:
    def __init__(self, loss: Callable[..., Any], forms: Sequence[Form]) -> None:
        """`loss` takes an array of each form. All have their rows on the first axis."""
        self.rows, self.count = forms[0].shape[0], len(forms)
        self.graph, self.captured = staged(lambda *arrays: [loss(*arrays)], *forms)
        self.first_call = len(self.graph.parameters) + len(self.graph.literals)
        self.folds: list[Fold] = []
        #: By the position of a subscript: which of its inputs holds the numbers of the rows.
        self._row_numbers: dict[int, int] = {}
        self._calls = list(self.graph.calls)
        #: It makes or holds an array, besides the data, that has a part for each row.
        self.has_whole_arrays = False
        values = [_Value(form.shape, 0) for form in forms]
        values += [_Value(x.shape, has_gradient=bool(as_node(x).active)) for x in self.captured]
        values += [_Value(np.shape(literal)) for literal in self.graph.literals]
        self.values = dict(enumerate(values))
        for position in self._needed(self.graph.outputs, ()):
            self.values[position] = self._follow(position)
        result = self.values[self.graph.outputs[0]]
        if result.axis is not None:
            raise does_not_split("it has a value for each row")
        self.passes = result.passes
        #: It is a sum of sums times factors, plus terms that do not depend on the data.
        self.is_affine = result.passes <= 1 and result.degree < _NONLINEAR

    def _call(self, position: int) -> Call:
        return self._calls[position - self.first_call]

    def _needed(self, wanted: Iterable[int], known: Container[int]) -> list[int]:
        found, pending = set(), list(wanted)
        while pending:
            position = pending.pop()
            if not (position < self.first_call or position in found or position in known):
                found.add(position)
                pending += self._call(position).inputs
        return sorted(found)

    def _follow(self, position: int) -> _Value:
        call = self._call(position)
        recipe, inputs = call.recipe, [self.values[k] for k in call.inputs]
        operator, kinds = recipe.operator, {d.kind for d in np.ravel(np.array(recipe.dtype))}
        passes_gradient = operator.differentiable and not call.stops_gradient and kinds & {"f", "c"}
        value = _Value(
            recipe.shape,
            passes=max(x.passes for x in inputs),
            has_gradient=bool(passes_gradient) and any(x.has_gradient for x in inputs),
        )
        if all(x.axis is None for x in inputs):
            return value._replace(degree=_degree(call, [x.degree for x in inputs]))
        if operator is LENGTH and inputs[0].axis is None:
            # A norm over the rows is differentiated through its square, which is the fold.
            self._calls[position - self.first_call] = call._replace(inputs=call.inputs[1:2])
            return value._replace(degree=_NONLINEAR)
        if operator.family not in SIGNATURES:
            raise NotFollowedError(operator.name)
        given, result = SIGNATURES[operator.family](recipe, [x.shape for x in inputs])
        if operator is GETITEM and (axis := inputs[0].axis) is not None:
            own = self._row_label(position, given, axis)
            given[0] = [*given[0][:axis], own, *given[0][axis + 1 :]]
        rows = {
            (own[x.axis], x.shape[x.axis]) for x, own in zip(inputs, given) if x.axis is not None
        }
        (label, extent), *others = rows
        if any(other == UNKNOWN for other, _ in rows):
            raise NotFollowedError(operator.name)
        if others or label == MIXED:
            raise does_not_split(f"{operator.name} combines different rows, or picks some by place")
        cuts = [
            next((k for k, n in enumerate(x.shape) if (own[k], n) == (label, extent)), None)
            if x.axis is None
            else None
            for x, own in zip(inputs, given, strict=True)
        ]
        self.has_whole_arrays |= any(axis is not None for axis in cuts)
        if label in result and not recipe.shape[axis := result.index(label)] % self.rows:
            return value._replace(axis=axis, cuts=cuts)
        if operator.family not in ("reduction", "matmul"):
            raise NotFollowedError(operator.name)
        ufunc = operator.ufunc if operator.family == "reduction" else np.add
        if ufunc is not np.add and value.has_gradient:
            raise does_not_split(
                f"it depends on the parameters through a {operator.name} over rows"
            )
        self.folds.append(Fold(position, ufunc, value.passes, value.has_gradient))
        degree = 1 if ufunc is np.add and kinds != {"b"} else _NONLINEAR
        return value._replace(passes=value.passes + 1, degree=degree, cuts=cuts)

    def _row_label(self, place: int, given: Sequence[Labels], axis: int) -> Any:
        """In `a[np.arange(len(a)), columns]` the rows go with the axis of their numbers."""
        if given[0][axis] != UNKNOWN:
            return given[0][axis]
        call, k = self._call(place), 1 + given[0][:axis].count(UNKNOWN)
        position, extent = call.inputs[k], self.values[call.inputs[0]].shape[axis]
        if not self.count <= position < self.first_call or extent != self.rows:
            return UNKNOWN
        node = as_node([*self.captured, *self.graph.literals][position - self.count])
        is_line = node.shape.count(extent) == 1 and not node.sources
        if not (is_line and np.array_equal(np.ravel(node.output), np.arange(extent))):
            return UNKNOWN
        self._row_numbers[place] = k
        return given[k][node.shape.index(extent)]

    def _emitted(
        self, wanted: Sequence[int], known: Mapping[int, Any], blocks: Sequence[Any], start: Any
    ) -> list[Any]:
        found = dict(enumerate([*blocks, *self.captured, *self.graph.literals]))
        found |= {self.folds[k].position: total for k, total in known.items()}

        def part(whole: Any, axis: int | None) -> Any:
            if axis is None:
                return whole
            width = whole.shape[axis] // self.rows
            return np.take(whole, start * width + np.arange(len(blocks[0]) * width), axis)

        for position in self._needed(wanted, found):
            call, value = self._call(position), self.values[position]
            operands = [found[k] for k in call.inputs]
            if call.recipe.operator is LENGTH and len(operands) == 1:
                with modes(allowed=0 if call.stops_gradient else local.state.allowed):
                    found[position] = np.where(operands[0] == 0, 0, np.sqrt(operands[0]))
                continue
            if value.axis is not None and "shape" in call.recipe.params:
                shape = list(value.shape)
                shape[value.axis] = shape[value.axis] // self.rows * len(blocks[0])
                recipe = call.recipe._replace(params={**call.recipe.params, "shape": tuple(shape)})
                call = call._replace(recipe=recipe)
            operands = [*map(part, operands, value.cuts)] or operands
            if k := self._row_numbers.get(position):
                operands[k] = operands[k] - start
            found[position] = emit(call, operands)
        return [found[position] for position in wanted]

    def folds_of_block(
        self, stage: int, known: Mapping[int, Any], blocks: Sequence[Any], start: Any
    ) -> dict[int, Any]:
        """Compute one pass's folds, by their numbers, over the block that begins at row `start`."""
        wanted = {k: fold.position for k, fold in enumerate(self.folds) if fold.stage == stage}
        return dict(zip(wanted, self._emitted(list(wanted.values()), known, blocks, start)))

    def result(self, known: Mapping[int, Any]) -> Any:
        """Compute the loss from all its folds."""
        return self._emitted(self.graph.outputs, known, [None] * self.count, None)[0]


def _degree(call: Call, degrees: Sequence[int]) -> int:
    operator = call.recipe.operator
    if not any(degrees):
        return 0
    if not operator.trusted:
        return _NONLINEAR
    is_cast = operator.function is np.astype and call.recipe.dtype.kind in "fc"
    if operator.family in _LINEAR_FAMILIES or operator.name in _LINEAR or is_cast:
        return max(degrees)
    if operator.name in _PRODUCTS:
        return min(sum(degrees), _NONLINEAR)
    return degrees[0] if operator.name in _QUOTIENTS and not any(degrees[1:]) else _NONLINEAR
