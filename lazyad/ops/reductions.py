"""Reductions and running totals."""

from functools import partial
from math import prod
from typing import Any

import numpy as np
from numpy import ndarray
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple

from lazyad.graph.arrays import Shape, has_nan
from lazyad.graph.handles import ArrayNode
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator, Rule
from lazyad.graph.record import apply, call
from lazyad.ops.arithmetic import cast
from lazyad.ops.chain import times
from lazyad.ops.declare import MASK, arr, implements, primitive, sample, unsupported
from lazyad.ops.views import along, has_short_rows, spread

Axes = tuple[int, ...] | None
#: The functions that stand for `ufunc.reduce` and `ufunc.accumulate`.
FOLDS: dict[tuple[Any, str], Any] = {}
_reduce_by_adding: Any = np.add.reduce

_DTYPE_CLASSES: Any = type(np.dtype)  # such as np.dtypes.Float64DType, which np.dtype misreads


def axes_of(ndim: int, axis: Any) -> tuple[int, ...]:
    return tuple(range(ndim)) if axis is None else normalize_axis_tuple(axis, ndim)


def as_rows(x: Any, axes: tuple[int, ...]) -> Any:
    """Merge some axes into one, the last."""
    moved = np.moveaxis(x, axes, range(-len(axes), 0))
    kept = moved.shape[: x.ndim - len(axes)]
    return moved.reshape((*kept, prod(moved.shape[len(kept) :])))


def _kept(y: Any, shape: Shape, axis: Any, keepdims: bool) -> Any:
    """Give a reduction's result, or its gradient, the axes that let it broadcast again."""
    if keepdims or axis is None:
        return y
    kept = list(shape)
    for k in (axis,) if type(axis) is int else axis:
        kept[k] = 1
    return y.reshape(kept)


def _is_short_axis(x: Any, axis: int) -> bool:
    is_last = type(x) is ndarray and axis in (-1, x.ndim - 1) and x.flags.c_contiguous
    return is_last and has_short_rows(x.shape)


def _add_up(x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    if type(axis) is not int or x.dtype.char not in "fd" or not _is_short_axis(x, axis):
        return _reduce_by_adding(x, axis, None, None, keepdims)
    # The same additions in the same order as NumPy's, which would make a call for every row.
    total = x[..., 0] + 0.0
    for k in range(1, x.shape[-1]):
        total += x[..., k]
    return total[..., None] if keepdims else total


def _sum_rule(g: Any, y: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    return spread(g if axis is None else _kept(g, x.shape, axis, keepdims), x.shape)


def _extremum_rule(g: Any, y: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    chosen = x == _kept(y, x.shape, axis, keepdims)
    if not isinstance(x, ArrayNode) and np.count_nonzero(chosen) == y.size and not has_nan(y):
        return np.where(chosen, _kept(g, x.shape, axis, keepdims), 0)  # there are no ties
    chosen = chosen | (x != x)
    ties = np.add.reduce(chosen, axis, g.dtype, keepdims=True)
    return np.where(chosen, _kept(g, x.shape, axis, keepdims) / ties, 0)


def _shifted(x: Any, axis: int) -> Any:
    """Move everything one place along an axis, with ones coming in."""
    return np.concatenate([np.ones_like(x[along(axis, slice(1))]), x[along(axis, slice(-1))]], axis)


def _prod_rule(g: Any, y: Any, x: Any, axis: Any = None, keepdims: bool = False) -> Any:
    # The product of the others, without dividing by an element that may be zero.
    axes = axes_of(x.ndim, axis)
    rows = as_rows(x, axes)
    before = np.cumprod(_shifted(rows, -1), -1)
    after = np.cumprod(_shifted(rows[..., ::-1], -1), -1)[..., ::-1]
    others = (before * after).reshape(rows.shape[:-1] + tuple(x.shape[k] for k in axes))
    others = np.moveaxis(others, range(-len(axes), 0), axes)
    return times(_kept(g, x.shape, axis, keepdims), others)


def _reduction(
    function: Any, ufunc: Any, *rules: Rule, reads: str | None = None, aliases: tuple[Any, ...] = ()
) -> Operator:
    forward = _add_up if ufunc is np.add else partial(ufunc.reduce, axis=None)

    def infer(x: Node, axis: Any = None, keepdims: bool = False) -> tuple[Shape, Any]:
        axes = axes_of(len(x.shape), axis)
        if ufunc.identity is None and not all(x.shape[k] for k in axes):
            raise ValueError(
                f"zero-size array to reduction operation {ufunc.__name__}, which has no identity"
            )
        sizes = [1 if k in axes else n for k, n in enumerate(x.shape) if keepdims or k not in axes]
        return tuple(sizes), ufunc.reduce(np.ones(1, x.dtype)).dtype

    operator = primitive(
        function, "reduction", infer, *rules, reads=reads, forward=forward, ufunc=ufunc
    )
    takes_dtype = ufunc in (np.add, np.multiply)

    def reduce(
        a: Any,
        axis: Any = None,
        dtype: Any = None,
        out: None = None,
        keepdims: bool = False,
        initial: Any = None,
        where: Any = True,
    ) -> Any:
        if out is not None:
            raise unsupported(f"out as a positional argument of {function.__name__}", "Write out=.")
        if dtype is not None:
            dtype = dtype.type if isinstance(dtype, _DTYPE_CLASSES) else dtype
            a = cast(a, dtype)
        if where is not True:
            if ufunc.identity is None and initial is None:
                raise ValueError(f"to use a where mask with {ufunc.__name__}, specify 'initial'")
            filler = initial if ufunc.identity is None else ufunc.identity
            a = np.where(np.broadcast_to(where, a.shape), a, cast(filler, a.dtype))
        if initial is not None and ufunc.identity is None and 0 in a.shape:
            nothing = FOLDS[np.add, "reduce"](
                a, axis, a.dtype, None, keepdims
            )  # zeros of the result's form
            return nothing + cast(initial, a.dtype)
        params: dict[str, Any] = {"keepdims": True} if keepdims else {}
        if axis is not None:
            params["axis"] = axis if type(axis) is int else axes_of(a.ndim, axis)
        result = apply(operator, (a,), params) if isinstance(a, ArrayNode) else forward(a, **params)
        if dtype is not None:
            result = cast(result, dtype)
        return result if initial is None else ufunc(result, cast(initial, result.dtype))

    def without_dtype(a: Any, axis: Any = None, *args: Any, **kwargs: Any) -> Any:
        return reduce(a, axis, None, *args, **kwargs)

    samples = [sample(arr(2, 3, 4), axis=(0, -1), keepdims=True), sample(arr(3, 19), -1)]
    samples += [sample(arr(3, 4)), sample(arr(19, 9), 0)]
    if rules:
        samples.append(sample(arr(3, 4), axis=1, where=MASK, initial=0.5))
    implements(function, *aliases, samples=samples)(reduce if takes_dtype else without_dtype)
    FOLDS[ufunc, "reduce"] = reduce
    return operator


_reduction(np.sum, np.add, _sum_rule, reads="-")
_reduction(np.prod, np.multiply, _prod_rule, reads="x")
_reduction(np.max, np.maximum, _extremum_rule, reads="yx", aliases=(np.amax,))
_reduction(np.min, np.minimum, _extremum_rule, reads="yx", aliases=(np.amin,))
_reduction(np.any, np.logical_or)
_reduction(np.all, np.logical_and)


@implements(np.count_nonzero, samples=[sample(arr(3, 4, domain="index"), 1)])
def count_nonzero(a: Any, axis: Any = None, *, keepdims: bool = False) -> Any:
    return np.sum(a if a.dtype == bool else a != 0, axis, keepdims=keepdims)


def _position_of_extremum(function: Any, ufunc: Any) -> None:
    def infer(x: Node, axis: int) -> tuple[Shape, Any]:
        return x.shape[:axis] + x.shape[axis + 1 :], np.dtype(np.intp)

    operator = primitive(function, "position", infer, ufunc=ufunc)

    @implements(function, samples=[sample(arr(3, 4)), sample(arr(3, 19), 1, keepdims=True)])
    def position(a: Any, axis: int | None = None, *, keepdims: bool = False) -> Any:
        if axis is None:
            found = call(operator, a.ravel(), axis=0)
            return found.reshape((1,) * a.ndim) if keepdims else found
        found = call(operator, a, axis=normalize_axis_index(axis, a.ndim))
        return np.expand_dims(found, axis) if keepdims else found


_position_of_extremum(np.argmax, np.maximum)
_position_of_extremum(np.argmin, np.minimum)


def _cumsum_rule(g: Any, y: Any, x: Any, axis: int) -> Any:
    backwards = along(axis, slice(None, None, -1))
    return np.cumsum(g[backwards], axis)[backwards]


def _cumprod_rule(g: Any, y: Any, x: Any, axis: int) -> Any:
    # Solves s[i] = g[i] + x[i + 1] * s[i + 1] by doubling, which never divides by an element.
    total, link, step = g, x[along(axis, slice(1, None))], 1
    while step < x.shape[axis]:
        head, tail = along(axis, slice(-step)), along(axis, slice(step, None))
        joined = total[head] + times(total[tail], link)
        total = np.concatenate([joined, total[along(axis, slice(-step, None))]], axis)
        link, step = link[head] * link[tail], 2 * step
    return times(total, _shifted(y, axis))


def _running(function: Any, ufunc: Any, rule: Rule, reads: str) -> None:
    def infer(x: Node, axis: int) -> tuple[Shape, Any]:
        return x.shape, ufunc.reduce(np.ones(1, x.dtype)).dtype

    operator = primitive(
        function, "scan", infer, rule, reads=reads, forward=ufunc.accumulate, ufunc=ufunc
    )

    @implements(function, samples=[sample(arr(2, 3)), sample(arr(2, 5, 9), -2)])
    def running(a: Any, axis: int | None = None, dtype: Any = None) -> Any:
        a, axis = (a.ravel(), 0) if axis is None else (a, normalize_axis_index(axis, a.ndim))
        if dtype is None:
            return call(operator, a, axis=axis)
        return cast(call(operator, cast(a, dtype), axis=axis), dtype)

    FOLDS[ufunc, "accumulate"] = running


_running(np.cumsum, np.add, _cumsum_rule, "-")
_running(np.cumprod, np.multiply, _cumprod_rule, "yx")
