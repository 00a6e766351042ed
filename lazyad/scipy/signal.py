"""The compiled cores of scipy.signal's convolutions and filters. The rest is SciPy's own Python."""

from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index
from scipy import signal

from lazyad.graph.operators import Operator
from lazyad.graph.record import call, plain
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import always, arr, implements, primitive, sample, unsupported
from lazyad.ops.markers import checked
from lazyad.scipy.cores import core, on_nodes, operand, resized, varies
from lazyad.scipy.stencils import correlated, extended

_VALID, _SAME, _FULL = range(3)
_BOUNDARIES = {0: "constant", 4: "symmetric", 8: "wrap"}


@on_nodes(core("signal._sigtools", "_correlateND"))
def correlate_nd(x: Any, weights: Any, out: Any, mode: int) -> Any:
    x, weights = operand(x), operand(weights)
    starts = [(0, k // 2, k - 1)[mode] for k in weights.shape]
    sizes = zip(starts, out.shape, weights.shape, x.shape, strict=True)
    x = extended(
        x, [(start, max(m + k - 1 - start - n, 0)) for start, m, k, n in sizes], "constant"
    )
    part = x[tuple(slice(m + k - 1) for m, k in zip(out.shape, weights.shape, strict=True))]
    return correlated(part, np.conjugate(weights))


@on_nodes(core("signal._sigtools", "_convolve2d"))
def convolve_2d(x: Any, weights: Any, flip: int, mode: int, boundary: int, fill: Any) -> Any:
    x, weights, fill = operand(x), operand(weights), operand(fill)
    dtype = np.result_type(x.dtype, weights.dtype)
    if boundary not in _BOUNDARIES or fill.size != 1 or np.iscomplexobj(fill) > (dtype.kind == "c"):
        raise ValueError(
            "the boundary must be fill, wrap or symm, and fillvalue one fitting number"
        )
    same = [((k - 1 + flip) // 2, (k - flip) // 2) for k in weights.shape]
    widths = {_VALID: [], _SAME: same, _FULL: [(k - 1, k - 1) for k in weights.shape]}[mode]
    x = extended(cast(x, dtype), widths, _BOUNDARIES[boundary], cast(fill.reshape(()), dtype))
    return correlated(x, np.flip(weights) if flip else weights)


def recursive_filter(b: Any, a: Any, x: Any, state: Any) -> Any:
    """Filter each row. `b` and `a` have one length, and `a` starts with 1."""
    return signal.lfilter(b, a, x, zi=state)[0]


def _backwards(b: Any, a: Any, g: Any) -> Any:
    at_rest = np.zeros((len(g), len(a) - 1), g.dtype)
    return call(FILTER, b, a, g[:, ::-1], at_rest)[:, ::-1]


def _at_each_lag(adjoint: Any, x: Any, count: int) -> Any:
    return correlated(np.pad(x, [(0, 0), (count - 1, 0)]), adjoint)[0, ::-1]


def _filter_rule(wanted: Any, g: Any, y: Any, b: Any, a: Any, x: Any, state: Any) -> Any:
    for_b, for_a, for_x, for_state = wanted
    impulse = np.eye(1, len(a), dtype=g.dtype)[0]
    adjoint = _backwards(impulse, a, g) if for_b or for_a or for_state else None
    return (
        _at_each_lag(adjoint, x, len(a)) if for_b else None,
        -_at_each_lag(adjoint, y, len(a)) if for_a else None,
        _backwards(b, a, g) if for_x else None,
        resized(adjoint, len(a) - 1) if for_state else None,
    )


FILTER: Operator = primitive(
    recursive_filter,
    "numpy",
    lambda b, a, x, state: (x.shape, x.dtype),
    region_rule=_filter_rule,
    can_raise=always,
)


def _left_over(weights: Any, x: Any) -> Any:
    """Return what the last samples still have to add to the outputs that follow them."""
    count = len(weights) - 1
    last = resized(x[:, ::-1], count)[:, ::-1]
    return correlated(resized(last, 2 * count - 1), weights[None, :0:-1])


def _filter_rows(b: Any, a: Any, x: Any, state: Any) -> tuple[Any, Any]:
    """Return the filtered rows and, given a first state, the last."""
    count, length, is_recursive = max(len(a), len(b)) - 1, x.shape[1], len(a) > 1
    b, a = resized(b / a[0], count + 1), resized(a / a[0], count + 1)
    if is_recursive:
        y = call(FILTER, b, a, x, np.zeros((len(x), count), x.dtype) if state is None else state)
    else:
        y = correlated(np.pad(x, [(0, 0), (count, 0)]), b[None, ::-1])
        y = y if state is None else y + resized(state, length)
    if state is None or not count:
        return y, state
    last = _left_over(b, x) + resized(state[:, length:], count)
    return y, last - _left_over(a, y) if is_recursive else last


def _common(*arrays: Any) -> list[Any]:
    found = [None if array is None else operand(array) for array in arrays]
    dtype = np.result_type(*(array.dtype for array in found if array is not None))
    if dtype.char not in "fdgFDG":
        raise NotImplementedError(f"input type '{dtype}' not supported")
    return [None if array is None else cast(array, dtype) for array in found]


_POLES = np.array([1.3, -0.4, 0.2])


@implements(
    signal.lfilter,
    arrays=0,
    samples=[
        sample(arr(2), arr(1, domain="positive"), arr(2, 7)),
        sample(arr(3), [2.0, arr(domain="unit")], arr(6, 2), 0, arr(2, 1)),
        sample(arr(5), _POLES, arr(3), zi=arr(4)),
        sample(arr(4), 2.0, arr(6), zi=arr(3)),
    ],
)
def lfilter(b: Any, a: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    b, a, x, zi = _common(b, a, x, zi)
    b, a, axis = np.atleast_1d(b), np.atleast_1d(a), normalize_axis_index(axis, x.ndim)
    if (b.ndim, a.ndim) != (1, 1) or not (b.size and a.size):
        raise ValueError("b and a must be 1-D, and not empty")
    if len(a) > 1:
        a = checked(a, a[0] == 0, ValueError, "the filter coefficient a[0] must not be 0")
    *others, length = np.moveaxis(x, axis, -1).shape
    count, rows = max(len(a), len(b)) - 1, int(np.prod(others))
    if zi is not None:
        if zi.ndim != x.ndim or zi.shape[axis] != count:
            raise ValueError(f"Unexpected shape for zi: {zi.shape}")
        zi = np.broadcast_to(np.moveaxis(zi, axis, -1), (*others, count)).reshape(rows, count)
    y, last = _filter_rows(b, a, np.moveaxis(x, axis, -1).reshape(rows, length), zi)
    y = np.moveaxis(y.reshape(*others, length), -1, axis)
    return y if zi is None else (y, np.moveaxis(last.reshape(*others, count), -1, axis))


@implements(signal.lfilter_zi, arrays=0, samples=[sample(arr(4), arr(3, domain="positive"))])
def lfilter_zi(b: Any, a: Any) -> Any:
    """Return the state that a constant input of 1 leaves unchanged."""
    b, a = np.atleast_1d(operand(b)), np.atleast_1d(operand(a))
    if (b.ndim, a.ndim) != (1, 1):
        raise ValueError("b and a must be 1-D")
    while len(a) > 1 and a[0] == 0:
        a = a[1:]
    if np.sum(a) == 0:
        raise np.linalg.LinAlgError("a filter with a pole at 1 has no steady state")
    count = max(len(a), len(b))
    terms = (resized(b, count) - resized(a, count) * (np.sum(b) / np.sum(a))) / a[0]
    return np.cumsum(terms[:0:-1])[::-1]


@implements(
    signal.sosfilt,
    arrays=0,
    samples=[
        sample(signal.butter(3, 0.3, output="sos"), arr(2, 6)),
        sample([[arr(), 0.3, arr(), 1.0, arr(domain="unit"), 0.1]], arr(5), zi=arr(1, 2)),
    ],
)
def sosfilt(sos: Any, x: Any, axis: int = -1, zi: Any = None) -> Any:
    sos, x, zi = _common(sos, x, zi)
    sos, states = np.atleast_2d(sos), []
    if sos.shape[1:] != (6,) or not np.all(sos[:, 3] == 1):
        raise ValueError("sos array must be shape (n_sections, 6), and sos[:, 3] all ones")
    shape = [len(sos), *x.shape]
    shape[1 + normalize_axis_index(axis, x.ndim)] = 2
    if zi is not None and zi.shape != tuple(shape):
        raise ValueError(f"Invalid zi shape: expected {tuple(shape)}, got {zi.shape}")
    for k, section in enumerate(sos):
        a = np.concatenate([np.ones(1, x.dtype), section[4:]])
        x = lfilter(section[:3], a, x, axis, None if zi is None else zi[k])
        if zi is not None:
            x, state = x
            states.append(state)
    return x if zi is None else (x, np.stack(states))


@implements(
    signal.upfirdn,
    arrays=0,
    samples=[sample(arr(5), arr(2, 6), 3, 2), sample(arr(2), arr(5, 2), 3, axis=0)],
)
def upfirdn(
    h: Any,
    x: Any,
    up: Any = 1,
    down: Any = 1,
    axis: int = -1,
    mode: str = "constant",
    cval: Any = 0,
) -> Any:
    if mode != "constant" or varies(cval) or cval != 0:
        raise unsupported("upfirdn with a padding other than zeros", "Pad the signal first.")
    h, x, up, down = operand(h), np.moveaxis(operand(x), axis, -1), int(plain(up)), int(plain(down))
    if h.ndim != 1 or not h.size or min(up, down) < 1:
        raise ValueError("h must be 1-D with non-zero length, and both up and down at least 1")
    dtype, taps = np.result_type(h.dtype, x.dtype, np.float32), np.arange(-(-len(h) // up))
    # Each output meets only every `up`-th weight.
    newest, phase = np.divmod(np.arange(0, (x.shape[-1] - 1) * up + len(h), down)[:, None], up)
    x = np.pad(cast(x, dtype), [(0, 0)] * (x.ndim - 1) + [(len(taps), len(taps))])
    weights = resized(cast(h, dtype), len(taps) * up)[phase + taps * up]
    return np.moveaxis(np.sum(x[..., newest + len(taps) - taps] * weights, -1), -1, axis)
