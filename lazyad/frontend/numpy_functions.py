"""NumPy's own Python code, run on nodes.

Much of NumPy is written in NumPy, but starts with `asarray` or fills an `empty` array. Such a
function runs here from its rewritten copy, so every keyword means what it does in the installed
NumPy.
"""

from functools import partial
from typing import Any

import numpy as np

from lazyad.frontend.calls import rewritten, stands_in_for
from lazyad.frontend.promotion import live
from lazyad.frontend.scopes import run_in_scope
from lazyad.graph.handles import ArrayNode, PythonNumber, is_scalar
from lazyad.graph.internals import ARRAY_CONVERTER, implementation
from lazyad.ops.arranging import simple_pad
from lazyad.ops.declare import Sample, arr, implements, sample
from lazyad.ops.joining import as_array, holds_node


class _Converter:
    """NumPy's `_array_converter`, which would otherwise ask a node for a plain array."""

    def __init__(self, *values: Any) -> None:
        self.values, self.arrays = values, [as_array(value) for value in values]
        self.scalar_input = tuple(
            is_scalar(v.node) if isinstance(v, ArrayNode) else np.isscalar(v) for v in values
        )

    def __getitem__(self, position: int) -> Any:
        return self.arrays[position]

    def as_arrays(self, subok: bool = True, pyscalars: str = "convert_if_no_array") -> Any:
        is_weak = [
            type(value) in (int, float, complex) or isinstance(value, PythonNumber)
            for value in self.values
        ]
        if all(is_weak) and pyscalars != "preserve":
            return tuple(self.arrays)
        return tuple(v if weak else a for v, a, weak in zip(self.values, self.arrays, is_weak))

    def result_type(self, extra_dtype: Any = None, ensure_inexact: bool = False) -> Any:
        extras = [extra_dtype] * (extra_dtype is not None) + [0.0] * ensure_inexact
        return np.result_type(*self.as_arrays(pyscalars="preserve"), *extras)

    def wrap(self, array: Any, to_scalar: bool | None = None) -> Any:
        to_scalar = all(self.scalar_input) if to_scalar is None else to_scalar
        return array[()] if to_scalar and not np.ndim(array) else array


@stands_in_for(ARRAY_CONVERTER or object())
def _converter(*values: Any) -> Any:
    return (_Converter if holds_node(values) else ARRAY_CONVERTER)(*values)


@stands_in_for(getattr(ARRAY_CONVERTER, "wrap", object()))
def _wrap(converter: Any, array: Any, *args: Any, **kwargs: Any) -> Any:
    """A callback may bring nodes to a function whose arguments have none."""
    if isinstance(array := live(array), ArrayNode):
        return array if array.ndim or not all(converter.scalar_input) else array[()]
    return converter.wrap(array, *args, **kwargs)


def on_nodes(function: Any, /, *args: Any, **kwargs: Any) -> Any:
    """Call one of NumPy's Python functions with arguments that may be nodes."""
    return run_in_scope(rewritten, implementation(function), args, kwargs)


def rehost(function: Any, *samples: Sample, arrays: int = 1) -> None:
    implements(function, samples=samples, arrays=arrays)(partial(on_nodes, function))


@implements(
    np.pad,
    samples=[sample(arr(2, 3), ((1, 0), (2, 1)), constant_values=arr()), sample(arr(9, 11), 1)]
    + [sample(arr(3, 4), (1, 4), mode) for mode in ("edge", "reflect", "wrap", "linear_ramp")]
    + [sample(arr(3, 4), 2, "symmetric", reflect_type="odd"), sample(arr(3, 4), 1, "mean")],
)
def _pad(array: Any, pad_width: Any, mode: Any = "constant", **options: Any) -> Any:
    only_copies = mode in ("edge", "reflect", "symmetric", "wrap") and not options
    is_constant = mode == "constant" and options.keys() <= {"constant_values"}
    if (only_copies or is_constant) and not isinstance(pad_width, dict):
        return simple_pad(array, pad_width, mode, **options)
    return on_nodes(np.pad, array, pad_width, mode, **options)


_POSITIVE, _SQUARE = arr(4, domain="positive"), arr(4, 4, domain="invertible")
_GAPS = arr(3, 4, domain="gaps")

rehost(np.rollaxis, sample(arr(2, 3, 4), 2, 1))
rehost(np.rot90, sample(arr(2, 3, 2), 3, (2, 0)))
rehost(np.resize, sample(arr(2, 3), (3, 5)))
rehost(np.diagflat, sample(arr(2, 2), 1))
rehost(np.insert, sample(arr(3, 4), 1, arr(3), 1), sample(arr(5), [2, 0, 2], arr(3)))
rehost(np.ediff1d, sample(arr(2, 3), to_begin=arr(2)))
rehost(np.fix, sample(arr(5)))
rehost(np.real_if_close, sample(arr(4, domain="complex")))
rehost(np.sort_complex, sample(arr(4, domain="complex")))
rehost(np.piecewise, sample(arr(3), [np.array([True, False, True])], [np.sin, 0.5]))
rehost(np.apply_along_axis, sample(np.cumsum, 0, arr(3, 4)), arrays=0)
rehost(np.apply_over_axes, sample(np.sum, arr(2, 3, 4), [0, 2]), arrays=0)
rehost(np.cumulative_sum, sample(arr(3, 4), axis=1, include_initial=True))
rehost(np.cumulative_prod, sample(arr(3, 4), axis=0, include_initial=True))
rehost(np.logspace, sample(arr(), arr(), 4), arrays=0)
rehost(np.geomspace, sample(_POSITIVE, 3.0, 4), arrays=0)
rehost(np.vander, sample(arr(4), 3))
if hasattr(np, "top_k"):  # NumPy 2.6
    rehost(np.top_k, sample(arr(3, 5), 2), sample(arr(3, 4), 1, axis=0, mode="smallest"))

rehost(np.average, sample(arr(3, 4), 1, _POSITIVE, True))
rehost(np.cov, sample(arr(3, 4), aweights=_POSITIVE), sample(arr(5), arr(5), ddof=0))
rehost(np.corrcoef, sample(arr(3, 5)))
rehost(np.quantile, sample(arr(3, 4), arr(2, domain="probability"), 1), sample(arr(7), 0.4))
rehost(np.percentile, sample(arr(2, 3, 2), 35, (0, 2), method="hazen", keepdims=True))
rehost(np.nanquantile, sample(_GAPS, 0.3, 1))
rehost(np.nanpercentile, sample(_GAPS, [20, 75]))


_function: Any
for _function in np.polyadd, np.polysub, np.polydiv:
    rehost(_function, sample(arr(5), _POSITIVE), arrays=2)
implements(np.polymul, arrays=2, samples=[sample(arr(4), arr(3))])(
    lambda a1, a2: np.convolve(a1, a2)
)
rehost(np.polyder, sample(arr(5), 2))
rehost(np.polyint, sample(arr(4), k=1.5))
rehost(np.poly, sample(arr(4)))
rehost(np.polyfit, sample(arr(4), arr(4, 2), 1, w=_POSITIVE), arrays=2)

for _function in np.emath.sqrt, np.emath.log, np.emath.log2, np.emath.log10:
    rehost(_function, sample(arr(4)))
for _function in np.emath.arcsin, np.emath.arccos, np.emath.arctanh:
    rehost(_function, sample(arr(4, domain="unit")))
rehost(np.emath.power, sample(arr(4), 1.5), arrays=2)
rehost(np.emath.logn, sample(3, _POSITIVE), arrays=2)
rehost(np.fft.hfft, sample(arr(4, domain="complex")))
rehost(np.fft.ihfft, sample(arr(6)))

rehost(np.linalg.multi_dot, sample([arr(3), arr(3, 2), arr(2, 4), arr(4, 2)]), arrays=0)
rehost(np.linalg.tensorinv, sample(_SQUARE, 1))
rehost(np.linalg.vector_norm, sample(arr(2, 3, 2), axis=(0, 2), ord=3, keepdims=True))
rehost(np.linalg.matrix_norm, sample(arr(2, 3, 2), ord=2))
rehost(np.linalg.outer, sample(arr(3), arr(4)), arrays=2)
rehost(np.linalg.trace, sample(arr(2, 3, 3)))
rehost(np.linalg.diagonal, sample(arr(2, 3, 3), offset=1))


for _function in np.polynomial.polynomial.polyval2d, np.polynomial.polynomial.polygrid2d:
    rehost(_function, sample(arr(3, domain="unit"), arr(3, domain="unit"), arr(3, 3)), arrays=3)
if hasattr(np.polynomial.polynomial, "polyvalnd"):  # NumPy 2.5
    rehost(
        np.polynomial.polynomial.polyvalnd, sample(arr(2, 3, domain="unit"), arr(3, 3)), arrays=0
    )
