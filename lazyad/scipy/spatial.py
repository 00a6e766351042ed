"""scipy.spatial: distances between points, and rotations."""

from collections.abc import Callable
from functools import partial, reduce
from math import isqrt
from operator import or_
from typing import Any

import numpy as np
from scipy.spatial import distance

from lazyad.extending import stop_gradient
from lazyad.frontend import rewritten, routed, store
from lazyad.graph.ledger import VARIABLES, ledger
from lazyad.graph.record import call
from lazyad.graph.state import local
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, primitive, sample, unsupported
from lazyad.scipy.cores import core, in_python, is_compiling, on_nodes, operand, varies
from lazyad.transforms.checkpoint import checkpoint

Function = Callable[..., Any]
#: Eager mode keeps the coordinates' differences of at most this many pairs times dimensions.
_LARGEST_BLOCK = 1 << 21
_WORTH_A_PRODUCT = 1 << 14
#: Below it, three terms of a series in the square of an angle are exact to the last digit.
_SMALL_SQUARE = 1e-6


def _minkowski(u: Any, v: Any, p: Any = 2, w: Any = None) -> Any:
    if p <= 0:
        raise ValueError("p must be greater than 0")
    if w is None:
        return np.linalg.norm(u - v, p, -1)
    return np.linalg.norm((u - v) * (w > 0 if p == np.inf else w ** (1 / p)), p, -1)


def _total(terms: Any, w: Any) -> Any:
    return np.sum(terms if w is None else terms * w, -1)


def _cosine(u: Any, v: Any, w: Any = None) -> Any:
    found = 1 - _total(u * v, w) / (np.sqrt(_total(u * u, w)) * np.sqrt(_total(v * v, w)))
    # Rounding may leave the range, and clipping it must not cost the second derivative.
    return found + stop_gradient(np.clip(found, 0, 2) - found)


def _correlation(u: Any, v: Any, w: Any = None) -> Any:
    u, v = (
        x - (_total(x, w) / (x.shape[-1] if w is None else np.sum(w)))[..., None] for x in (u, v)
    )
    return _cosine(u, v, w)


def _canberra(u: Any, v: Any, w: Any = None) -> Any:
    scale = np.abs(u) + np.abs(v)
    return _total(np.abs(u - v) / np.where(scale == 0, 1.0, scale), w)


def _mahalanobis(u: Any, v: Any, VI: Any) -> Any:
    return np.sqrt(np.sum((u - v) @ VI * (u - v), -1))


_METRICS: dict[str, Function] = {
    "euclidean": lambda u, v, w=None: _minkowski(u, v, 2, w),
    "sqeuclidean": lambda u, v, w=None: _total((u - v) ** 2, w),
    "cityblock": lambda u, v, w=None: _total(np.abs(u - v), w),
    "chebyshev": lambda u, v, w=None: _minkowski(u, v, np.inf, w),
    "minkowski": _minkowski,
    "cosine": _cosine,
    "correlation": _correlation,
    "braycurtis": lambda u, v, w=None: _total(np.abs(u - v), w) / _total(np.abs(u + v), w),
    "canberra": _canberra,
    "seuclidean": lambda u, v, V: np.linalg.norm((u - v) / np.sqrt(V), axis=-1),
    "mahalanobis": _mahalanobis,
}


def _points(data: Any) -> Any:
    points = operand(data)
    if points.ndim != 2:
        raise ValueError("A 2-dimensional array must be passed.")
    if points.dtype.kind == "c":
        raise TypeError("distances between complex points are not defined here")
    return cast(points, np.promote_types(points.dtype, float))


def _metric(metric: Any, options: dict[str, Any], everything: Callable[[], Any]) -> Function:
    """Return the distance between the rows of two arrays, which are broadcast."""
    given = getattr(metric, "__name__", "") if callable(metric) else metric.lower()
    name = getattr(distance._METRIC_ALIAS.get(given), "canonical_name", None)
    if callable(metric) and (name not in _METRICS or metric is not getattr(distance, name)):
        return partial(_pair_by_pair, partial(routed(metric), **options))
    if name is None:
        raise ValueError(f"Unknown Distance Metric: {metric}")
    if name not in _METRICS:
        raise unsupported(f"the {name} distance", "Pass a function of two points as the metric.")
    options = {k: x if k == "p" else operand(x) for k, x in options.items() if x is not None}
    if "w" in options and np.any(options["w"] < 0):
        raise ValueError("Input weights should be all non-negative")
    if name == "seuclidean" and "V" not in options:
        options["V"] = np.var(everything(), 0, ddof=1)
    if name == "mahalanobis" and "VI" not in options:
        options["VI"] = np.linalg.inv(np.atleast_2d(np.cov(everything().T))).T
    return partial(_METRICS[name], **options)


def _pair_by_pair(metric: Function, u: Any, v: Any) -> Any:
    u, v = np.broadcast_arrays(u, v)
    found = [metric(u[index], v[index]) for index in np.ndindex(u.shape[:-1])]
    return cast(operand(found), float).reshape(u.shape[:-1])


def squared_distances(a: Any, b: Any) -> Any:
    return distance.cdist(a, b, "sqeuclidean")


def _pull(g: Any, a: Any, b: Any) -> Any:
    centre = np.mean(b, 0)  # far from the origin, the two terms would cancel
    return 2 * (np.sum(g, 1)[:, None] * (a - centre) - g @ (b - centre))


SQUARED = primitive(
    squared_distances,
    "numpy",
    lambda a, b: ((a.shape[0], b.shape[0]), np.dtype(float)),
    lambda g, y, a, b: _pull(g, a, b),
    lambda g, y, a, b: _pull(g.T, b, a),
    reads="ab ab",
)


def _by_products(a: Any, b: Any, between: Any) -> Any:
    """Return Euclidean distances whose gradient is a matrix product, or None if that is no gain.

    The root's second derivative at 0 would be wrong, so it serves one level of derivatives only.
    """
    is_large = len(a) * b.size >= _WORTH_A_PRODUCT and a.dtype == b.dtype == float
    if not is_large or between.keywords or is_compiling() or local.state.lazy:
        return None
    if between.func is _METRICS["sqeuclidean"]:
        return call(SQUARED, a, b)
    levels = reduce(or_, (x.node.active for x in (a, b) if varies(x)), 0) & ledger.live
    if between.func is not _METRICS["euclidean"] or levels.bit_count() > 1 or levels & VARIABLES:
        return None
    squares = call(SQUARED, a, b)
    return np.where(squares == 0, 0.0, np.sqrt(np.where(squares == 0, 1.0, squares)))


def _in_blocks(part: Callable[[slice], Any], count: int, width: int) -> Any:
    """Compute `count` rows of results, each from `width` numbers, within a bounded memory."""
    step = max(1, _LARGEST_BLOCK // max(width, 1))
    if count <= step or is_compiling():
        return part(slice(None))
    return np.concatenate([checkpoint(part)(slice(k, k + step)) for k in range(0, count, step)])


def _into(out: Any, result: Any) -> Any:
    if out is None:
        return result
    if (out.shape, out.dtype) != (result.shape, result.dtype):
        raise ValueError("Output array has incorrect shape or dtype.")
    store(out, ..., result)
    return out


def _samples(*points: Any) -> list[Any]:
    weighted = "euclidean", "cosine", "correlation"
    return [
        *(sample(*points, name) for name in _METRICS),
        *(sample(*points, name, w=arr(3, domain="positive")) for name in weighted),
        sample(*points, "minkowski", p=3, w=np.array([1.0, 0.0, 2.0])),
    ]


@implements(distance.cdist, arrays=0, samples=_samples(arr(4, 3), arr(2, 3)))
def cdist(XA: Any, XB: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Any:
    a, b = _points(XA), _points(XB)
    if a.shape[1] != b.shape[1]:
        raise ValueError("XA and XB must have the same number of columns (i.e. feature dimension.)")
    between = _metric(metric, options, lambda: np.concatenate([a, b]))
    if (found := _by_products(a, b, between)) is None:
        found = _in_blocks(lambda rows: between(a[rows, None], b), len(a), b.size)
    return _into(out, found)


@implements(
    distance.pdist,
    arrays=0,
    samples=[sample(arr(6, 3), name) for name in ("euclidean", "mahalanobis")],
)
def pdist(X: Any, metric: Any = "euclidean", *, out: Any = None, **options: Any) -> Any:
    x = _points(X)
    between, (first, second) = _metric(metric, options, lambda: x), np.triu_indices(len(x), 1)
    if (square := _by_products(x, x, between)) is not None:
        return _into(out, square[first, second])
    found = _in_blocks(lambda k: between(x[first[k]], x[second[k]]), len(first), x.shape[1])
    return _into(out, found)


@implements(distance.squareform, samples=[sample(arr(6)), sample(arr(3, 3), checks=False)])
def squareform(X: Any, force: str = "no", checks: bool = True) -> Any:
    if X.ndim != {"tomatrix": 1, "tovector": 2}.get(force.lower(), X.ndim) or X.ndim not in (1, 2):
        raise ValueError(f"an array of shape {X.shape} cannot be converted, with force={force!r}")
    if X.ndim == 1:
        size = (1 + isqrt(1 + 8 * len(X))) // 2
        if size * (size - 1) // 2 != len(X):
            raise ValueError(
                "Incompatible vector size. It must be a binomial coefficient n choose 2."
            )
        return np.pad(X, (1, 0))[distance.squareform(np.arange(1, len(X) + 1))]
    if X.shape[0] != X.shape[1]:
        raise ValueError("The matrix argument must be square.")
    if checks and (np.any(X != X.T) or np.any(np.diagonal(X) != 0)):
        raise ValueError("Distance matrix 'X' must be symmetric, and its diagonal must be zero.")
    return X[np.triu_indices(len(X), 1)]


# From SciPy 1.17, each compiled function behind Rotation has a twin in Python.
for _kind in "rotation", "rigid_transform":
    for _name in dir(core("spatial.transform", f"_{_kind}_xp")):
        _twin = core(f"spatial.transform._{_kind}_xp", _name)
        if getattr(_twin, "__module__", "").endswith(f"{_kind}_xp"):
            on_nodes(core(f"spatial.transform._{_kind}_cy", _name))(partial(in_python, _twin))


def _of_square(square: Any, series: Function, closed_form: Function) -> Any:
    """Apply an even function to a root. A series keeps it smooth at 0, where the root is not."""
    is_small = square < _SMALL_SQUARE
    return np.where(is_small, series(square), closed_form(np.sqrt(np.where(is_small, 1.0, square))))


@on_nodes(*(core(f"spatial.transform._rotation_{kind}", "from_rotvec") for kind in ("cy", "xp")))
def from_rotvec(rotvec: Any, degrees: bool = False) -> Any:
    half = (np.deg2rad(operand(rotvec)) if degrees else operand(rotvec)) / 2
    if half.shape[-1:] != (3,):
        raise ValueError(f"Expected `rot_vec` to have shape (..., 3), got {half.shape}")
    square = np.sum(half * half, -1, keepdims=True)
    scale = _of_square(square, lambda s: 1 - s / 6 + s * s / 120, lambda x: np.sin(x) / x)
    return np.concatenate(
        [half * scale, _of_square(square, lambda s: 1 - s / 2 + s * s / 24, np.cos)], -1
    )


@on_nodes(*(core(f"spatial.transform._rotation_{kind}", "as_rotvec") for kind in ("cy", "xp")))
def as_rotvec(quat: Any, degrees: bool = False) -> Any:
    quat = rewritten(core("spatial.transform._rotation_xp", "_quat_canonical"))(quat)
    vector, cosine = quat[..., :3], quat[..., 3:]
    square = np.sum(vector * vector, -1, keepdims=True)
    scale = _of_square(
        square, lambda s: 1 + s / 6 + 3 * s * s / 40, lambda x: np.arctan2(x, cosine) / x
    )
    return np.rad2deg(2 * scale * vector) if degrees else 2 * scale * vector
