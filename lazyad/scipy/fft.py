"""scipy.fft. Its Fourier transforms are NumPy's, and its cosine and sine transforms are primitives.

`overwrite_x` and `workers` only permit a write and more threads, so neither changes anything.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_index, normalize_axis_tuple
from scipy import fft

from lazyad.dispatch.protocols import call_function
from lazyad.graph.operators import Operator
from lazyad.graph.record import call
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import Sample, arr, implements, like_first, primitive, sample, unsupported
from lazyad.scipy.cores import Function, core, in_python, on_nodes, resized

_OPPOSITE = {None: "forward", "backward": "forward", "forward": "backward", "ortho": "ortho"}
#: By type: the type of the transpose, and of the inverse.
_PARTNER = {1: 1, 2: 3, 3: 2, 4: 4}
#: SciPy may overlook `orthogonalize` for complex input, and its value is the one to give.
_COMPLEX_HAS_DEFAULT_ENDS = np.allclose(fft.dct([1j, 0], orthogonalize=True), fft.dct([1j, 0]))


def _implements(function: Any, samples: list[Sample]) -> Callable[[Function], Function]:
    """SciPy's transforms are dispatching objects, and no Python functions."""
    on_nodes(function)(lambda *args, **kwargs: call_function(function, args, kwargs))
    return implements(function, samples=samples)


def _floating(x: Any) -> Any:
    return cast(x, np.promote_types(x.dtype, np.float32) if x.dtype.kind in "fc" else float)


def _opposite(norm: Any) -> Any:
    if norm not in _OPPOSITE:
        raise ValueError(f'Invalid norm value {norm!r}, should be "backward", "ortho" or "forward"')
    return _OPPOSITE[norm]


def _sizes_and_axes(x: Any, s: Any, axes: Any) -> tuple[Any, tuple[int, ...]]:
    s = s if s is None or np.iterable(s) else (s,)
    axes = range(-(x.ndim if s is None else len(s)), 0) if axes is None else axes
    axes = normalize_axis_tuple(axes, x.ndim)
    if s is not None and len(s) != len(axes):
        raise ValueError("when given, axes and shape arguments have to be of the same length")
    return s and [x.shape[axis] if n == -1 else n for n, axis in zip(s, axes)], axes


def _fourier(name: str, x: Any, s: Any, axes: Any, norm: Any, plan: Any) -> Any:
    if plan is not None:
        raise unsupported("a transform with a `plan`", "Leave it out.")
    if name in ("rfft", "ihfft") and x.dtype.kind == "c":
        raise TypeError("x must be a real sequence")
    x, (s, axes) = _floating(x), _sizes_and_axes(x, s, axes)
    if name == "hfft":
        return np.fft.irfftn(np.conjugate(x), s, axes, _opposite(norm))
    if name == "ihfft":
        return np.conjugate(np.fft.rfftn(x, s, axes, _opposite(norm)))
    return getattr(np.fft, name + "n")(x, s, axes, norm) if axes else x


def _declare_fourier(name: str, domain: str) -> None:
    row, block = arr(2, 6, domain=domain), arr(2, 3, 4, domain=domain)

    @_implements(getattr(fft, name), samples=[sample(row), sample(row, 5, 0, "ortho")])
    def along_one_axis(
        x: Any,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        *,
        plan: Any = None,
    ) -> Any:
        return _fourier(name, x, n, axis, norm, plan)

    for suffix, default_axes in ("2", (-2, -1)), ("n", None):

        @_implements(getattr(fft, name + suffix), samples=[sample(block, (4, 3), norm="forward")])
        def along_several(
            x: Any,
            s: Any = None,
            axes: Any = default_axes,
            norm: Any = None,
            overwrite_x: bool = False,
            workers: Any = None,
            *,
            plan: Any = None,
        ) -> Any:
            return _fourier(name, x, s, axes, norm, plan)


for _name in "fft", "ifft", "irfft", "hfft":
    _declare_fourier(_name, "complex")
for _name in "rfft", "ihfft":
    _declare_fourier(_name, "real")


for _name in "fht", "ifht":  # they are written in Python on the transforms above
    _python = core("fft._fftlog_backend", _name)
    on_nodes(getattr(fft, _name))(partial(in_python, _python))


def trigonometric(x: Any, *, function: Any, type: int, norm: Any, orthogonalize: bool) -> Any:
    return function(x, type, norm=norm, orthogonalize=orthogonalize)


def _transpose(g: Any, y: Any, x: Any, function: Any, type: int, **options: Any) -> Any:
    """The transpose is the partner transform, but for the weights that the ends carry."""
    before, after = np.ones((2, g.shape[-1]), np.finfo(g.dtype).dtype)
    if not options["orthogonalize"]:
        ends = {(fft.dct, 1): [0, -1], (fft.dst, 1): []}.get((function, type))
        ends = [0 if function is fft.dct else -1] if ends is None else ends
        before[ends], after[ends] = 1 + (type < 3), 1 / (1 + (type in (1, 3)))
    return (
        call(TRIGONOMETRIC, g * before, function=function, type=_PARTNER[type], **options) * after
    )


TRIGONOMETRIC: Operator = primitive(trigonometric, "stacked", like_first, _transpose, reads="-")


def _declare_trigonometric(name: str) -> None:
    function = getattr(fft, name.removeprefix("i"))
    samples = [sample(arr(2, 5), type) for type in _PARTNER]
    samples += [
        sample(arr(4, 2), 1, 5, 0, "ortho"),
        sample(arr(4), 3, norm="ortho", orthogonalize=False),
    ]

    @_implements(getattr(fft, name), samples=samples[1::4] if name.startswith("i") else samples)
    def along_one_axis(
        x: Any,
        type: int = 2,
        n: Any = None,
        axis: int = -1,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        if type not in _PARTNER or (n is not None and n < 1):
            raise ValueError(f"invalid type ({type}) or number of data points ({n})")
        if orthogonalize is None or (x.dtype.kind == "c" and _COMPLEX_HAS_DEFAULT_ENDS):
            orthogonalize = norm == "ortho"
        if name.startswith("i"):
            type, norm = _PARTNER[type], _opposite(norm)
        rows = np.swapaxes(_floating(x), normalize_axis_index(axis, x.ndim), -1)
        rows = rows if n is None else resized(rows, n)
        options = {"function": function, "type": type, "norm": norm, "orthogonalize": orthogonalize}
        return np.swapaxes(call(TRIGONOMETRIC, rows, **options), axis, -1)

    @_implements(getattr(fft, name + "n"), samples=[sample(arr(3, 4), 2, (4, 3))])
    def along_several(
        x: Any,
        type: int = 2,
        s: Any = None,
        axes: Any = None,
        norm: Any = None,
        overwrite_x: bool = False,
        workers: Any = None,
        orthogonalize: Any = None,
    ) -> Any:
        s, axes = _sizes_and_axes(x, s, axes)
        for n, axis in zip(s or [None] * len(axes), axes, strict=True):
            x = along_one_axis(x, type, n, axis, norm, orthogonalize=orthogonalize)
        return x


for _name in "dct", "idct", "dst", "idst":
    _declare_trigonometric(_name)
