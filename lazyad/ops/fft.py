"""Discrete Fourier transforms. The primitives work on the last axis, at its own length."""

from typing import Any

import numpy as np

from lazyad.graph.arrays import Shape
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator, Rule
from lazyad.graph.record import call
from lazyad.ops.declare import arr, implements, primitive, sample

_OPPOSITE: dict[Any, Any] = {
    None: "forward",
    "backward": "forward",
    "forward": "backward",
    "ortho": "ortho",
}


def _resized(x: Any, n: int) -> Any:
    missing = n - x.shape[-1]
    return np.pad(x, [(0, 0)] * (x.ndim - 1) + [(0, missing)]) if missing > 0 else x[..., :n]


def _copies(n: int, like: Any) -> Any:
    """How often each bin of a half spectrum stands in the whole one."""
    return np.where(2 * np.arange(n // 2 + 1) % n == 0, 1, 2).astype(np.finfo(like.dtype).dtype)


def _rfft_rule(g: Any, y: Any, x: Any, n: int, norm: Any) -> Any:
    return np.fft.irfft(np.conjugate(g) / _copies(n, g), n, norm=_OPPOSITE[norm])


def _irfft_rule(g: Any, y: Any, x: Any, n: int, norm: Any) -> Any:
    return np.conjugate(np.fft.rfft(g, norm=_OPPOSITE[norm])) * _copies(n, g)


def _transform(function: Any, rule: Rule, domain: str) -> Operator:
    def infer(x: Node, n: int, norm: Any) -> tuple[Shape, Any]:
        row = function(np.zeros(x.shape[-1], x.dtype), n, norm=norm)
        return x.shape[:-1] + row.shape, row.dtype

    operator = primitive(function, "fourier", infer, rule, reads="-")
    from_half = function is np.fft.irfft
    samples = [sample(arr(2, 6, domain=domain)), sample(arr(3, 2, domain=domain), 7, 0, "ortho")]

    @implements(function, samples=samples)
    def transform(a: Any, n: int | None = None, axis: int = -1, norm: Any = None) -> Any:
        if n is None:
            n = 2 * (a.shape[axis] - 1) if from_half else a.shape[axis]
        rows = _resized(np.swapaxes(a, axis, -1), n // 2 + 1 if from_half else n)
        return np.swapaxes(call(operator, rows, n=n, norm=norm), axis, -1)

    return operator


_transform(np.fft.fft, lambda g, y, x, n, norm: np.fft.fft(g, norm=norm), "complex")
_transform(np.fft.ifft, lambda g, y, x, n, norm: np.fft.ifft(g, norm=norm), "complex")
_transform(np.fft.rfft, _rfft_rule, "real")
_transform(np.fft.irfft, _irfft_rule, "complex")


def _over_axes(function: Any, last: Any, others: Any, default_axes: Any) -> None:
    from_half = last is np.fft.irfft

    @implements(function, samples=[sample(arr(2, 3, 4)), sample(arr(3, 4), (4, 3), (0, 1))])
    def transform(a: Any, s: Any = None, axes: Any = default_axes, norm: Any = None) -> Any:
        axes = range(-(a.ndim if s is None else len(s)), 0) if axes is None else axes
        sizes = [None] * len(axes) if s is None else s
        steps = [(others, n, axis) for n, axis in zip(sizes, axes, strict=True)]
        steps[-1] = (last, *steps[-1][1:])
        for step, n, axis in steps if from_half else reversed(steps):
            a = step(a, a.shape[axis] if n == -1 else n, axis, norm)
        return a


for _name in "fft", "ifft", "rfft", "irfft":
    _steps = getattr(np.fft, _name), getattr(np.fft, _name.replace("r", ""))
    _over_axes(getattr(np.fft, _name + "2"), *_steps, (-2, -1))
    _over_axes(getattr(np.fft, _name + "n"), *_steps, None)


def _shift(function: Any, direction: int) -> None:
    @implements(function, samples=[sample(arr(3, 4)), sample(arr(3, 5), 1)])
    def shift(x: Any, axes: Any = None) -> Any:
        axes = tuple(range(x.ndim) if axes is None else np.atleast_1d(axes))
        return np.roll(x, [direction * (x.shape[axis] // 2) for axis in axes], axes)


_shift(np.fft.fftshift, 1)
_shift(np.fft.ifftshift, -1)
