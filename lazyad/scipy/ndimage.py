"""The compiled cores of ndimage's linear filters and of its resampling.

SciPy's own Python checks the arguments, makes the output array, and builds the other filters on
these. The cores compute in double precision, whatever the output holds.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from scipy import ndimage

from lazyad.frontend import rewritten, store
from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import like_first, primitive, unsupported
from lazyad.ops.gradient_free import through_numpy
from lazyad.scipy.cores import as_node, core, on_nodes, operand, picked, varies
from lazyad.scipy.splines import basis, tensor_product
from lazyad.scipy.stencils import correlated, extended, folded

#: By SciPy's code for it.
_MODES = "nearest", "wrap", "reflect", "mirror", "constant", "grid-wrap", "grid-constant"
#: What np.pad calls the extension of each mode: in a filter, and in a spline's coefficients.
_FOR_FILTERS = "edge", "wrap", "symmetric", "reflect", "constant", "wrap", "constant"
_FOR_SPLINES = "edge", "reflect", "symmetric", "reflect", "reflect", "wrap", "constant"
#: On a shorter axis, SciPy's prefilter is not symmetric to the last digit.
_LONG_AXIS = 64


def _core(name: str) -> Any:
    return on_nodes(core("ndimage._nd_image", name))


def _doubles(data: Any) -> Any:
    return cast(operand(data), float)


def _finish(output: Any, result: Any) -> None:
    if output.dtype.kind != "f":
        raise unsupported(
            f"an ndimage result of dtype {output.dtype}", "Convert the input to float."
        )
    store(output, ..., result)


_GET_OUTPUT = core("ndimage._ni_support", "_get_output")


@on_nodes(_GET_OUTPUT)
def get_output(output: Any, *args: Any, **kwargs: Any) -> Any:
    """A new output is a node from the start, so that its real and imaginary parts take nodes."""
    found = rewritten(_GET_OUTPUT)(output, *args, **kwargs)
    return found if found is output or varies(found) else as_node(found)


def _filter(
    x: Any, weights: Any, mode: int, cval: Any, origins: Any, skips_zeros: bool = False
) -> Any:
    if not x.size:
        return x
    widths = [(k // 2 + o, (k - 1) // 2 - o) for k, o in zip(weights.shape, origins, strict=True)]
    padded = extended(x, widths, _FOR_FILTERS[mode], cval)
    return correlated(padded, weights, skips_zeros=skips_zeros)


@_core("correlate")
def correlate(x: Any, weights: Any, output: Any, mode: int, cval: Any, origins: Any) -> None:
    _finish(output, _filter(_doubles(x), _doubles(weights), mode, cval, origins, True))


@_core("correlate1d")
def correlate_1d(
    x: Any, weights: Any, axis: int, output: Any, mode: int, cval: Any, origin: int
) -> None:
    is_axis = np.arange(output.ndim) == axis
    weights = _doubles(weights).reshape(np.where(is_axis, -1, 1).tolist())
    _finish(output, _filter(_doubles(x), weights, mode, cval, (is_axis * origin).tolist()))


@_core("uniform_filter1d")
def uniform_1d(
    x: Any, size: Any, axis: int, output: Any, mode: int, cval: Any, origin: int
) -> None:
    correlate_1d(x, np.full(size, 1 / size), axis, output, mode, cval, origin)


def spline_coefficients(x: Any, *, order: int, mode: int) -> Any:
    return ndimage.spline_filter1d(x, order, mode=_MODES[mode])


def _prefilter_rule(g: Any, y: Any, x: Any, order: int, mode: int) -> Any:
    weights = np.ones(g.shape[-1])
    if _MODES[mode] not in ("nearest", "reflect", "grid-wrap"):
        weights[[0, -1]] = 0.5  # a mirror holds its ends once, and the other samples twice
    return call(PREFILTER, g / weights, order=order, mode=mode) * weights


PREFILTER: Operator = primitive(
    spline_coefficients, "stacked", like_first, _prefilter_rule, reads="-"
)


@_core("spline_filter1d")
def spline_filter_1d(x: Any, order: int, axis: int, output: Any, mode: int) -> None:
    rows = np.swapaxes(_doubles(x), axis, -1)
    if rows.shape[-1] < _LONG_AXIS:
        rows = rows @ spline_coefficients(np.eye(rows.shape[-1]), order=order, mode=mode)
    else:
        rows = call(PREFILTER, rows, order=order, mode=mode)
    _finish(output, np.swapaxes(rows, axis, -1))


def _nearest_numbers(*coordinates: Any, shape: Any, mode: int) -> Any:
    numbers = np.arange(1, np.prod(shape) + 1).reshape(shape)
    return ndimage.map_coordinates(
        numbers, np.broadcast_arrays(*coordinates), order=0, mode=_MODES[mode]
    )


def _resampled(x: Any, coordinates: Sequence[Any], order: int, mode: int, cval: Any) -> Any:
    """Evaluate the spline with coefficients `x` at one array of coordinates for each axis."""
    if order == 0:  # SciPy says which sample is nearest, with its own way of breaking ties
        options = {"shape": x.shape, "mode": mode}
        numbers = through_numpy(_nearest_numbers, coordinates, options, fixed_shape=True)
        return np.where(numbers == 0, cval, picked(x.reshape(-1), numbers - 1))
    name, stencils, is_inside = _MODES[mode], [], np.True_
    for at, length in zip(coordinates, x.shape, strict=True):
        last = length - 1
        if name == "constant":
            is_inside = is_inside & (at >= 0) & (at <= last)
        elif name == "wrap" and last:  # the first sample and the last one overlap
            at = np.where(at < 0, last - (-at) % last, np.where(at > last, at % last, at))
        centred = at + (order + 1) % 2 / 2
        whole = np.floor(np.where(np.isfinite(centred), centred, 0.0))
        positions = cast(whole, np.intp)[..., None] + (np.arange(order + 1) - order // 2)
        if name == "grid-constant":
            positions = np.clip(positions + 1, 0, length + 1)
        else:
            positions = folded(positions, length, _FOR_SPLINES[mode])
        stencils.append((positions, basis(float, order, centred - whole)))
    x = extended(x, [(1, 1)] * x.ndim, "constant", cval) if name == "grid-constant" else x
    return np.where(is_inside, tensor_product(x, stencils), cval)


@_core("geometric_transform")
def geometric_transform(
    x: Any,
    mapping: Any,
    coordinates: Any,
    matrix: Any,
    offset: Any,
    output: Any,
    order: int,
    mode: int,
    cval: Any,
    padding: int,
    *_: Any,
) -> None:
    if mapping is not None:
        raise unsupported("ndimage.geometric_transform", "Use map_coordinates.")
    if coordinates is None:
        grid = np.indices(output.shape, float, sparse=True)
        rows = zip(_doubles(matrix), _doubles(offset), strict=True)
        axes = [sum((m * steps for m, steps in zip(row, grid)), start) for row, start in rows]
    else:
        axes = list(_doubles(coordinates))
    _finish(output, _resampled(_doubles(x), [at + padding for at in axes], order, mode, cval))


@_core("zoom_shift")
def zoom_shift(
    x: Any,
    zooms: Any,
    shifts: Any,
    output: Any,
    order: int,
    mode: int,
    cval: Any,
    padding: int,
    grid_mode: bool,
) -> None:
    axes, half = list(np.indices(output.shape, float, sparse=True)), 0.5 * grid_mode
    if shifts is not None:
        axes = [at + shift for at, shift in zip(axes, operand(shifts), strict=True)]
    if zooms is not None:
        axes = [(at + half) * zoom - half for at, zoom in zip(axes, operand(zooms), strict=True)]
    _finish(output, _resampled(_doubles(x), [at + padding for at in axes], order, mode, cval))
