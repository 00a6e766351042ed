"""Gradients checked against finite differences."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from lazyad.errors import GradientMismatchError, LazyadError
from lazyad.frontend import scoped
from lazyad.graph.devices import device_of, on_host
from lazyad.graph.handles import require_inexact
from lazyad.graph.record import plain
from lazyad.graph.transfers import moved
from lazyad.graph.trees import flatten, unflatten
from lazyad.transforms.borrowing import as_value
from lazyad.transforms.grad import grad, value_and_grad
from lazyad.transforms.linearize import vjp

Function = Callable[..., Any]


class GradientCheckError(GradientMismatchError, AssertionError):
    """A gradient disagrees with finite differences, or a value with a plain call."""


def check_grads(
    f: Function, args: Sequence[Any], order: int = 2, *, rtol: float | None = None
) -> None:
    """Raise GradientMismatchError unless `f`'s derivatives up to `order` are right at `args`.

    Each array in `args` is checked along a random direction, in double precision, and the value
    is compared with that of a plain call. `f` may return any arrays, in any containers.
    """
    if not isinstance(args, tuple | list):
        raise TypeError("args must be a tuple of the function's arguments, such as (x,)")
    leaves, outline = flatten(tuple(args))
    values = [as_value(plain(leaf)) for leaf in leaves]
    point, devices = [np.array(on_host(x)) for x in values], list(map(device_of, values))
    for x in point:
        require_inexact(x.dtype, "an argument", "or bind it to the function")
    point = [x.astype(np.result_type(x, np.float64)) for x in point]
    rng = np.random.default_rng(0)

    def function(*arrays: Any) -> Any:
        result = scoped(f)(*unflatten(outline, list(map(moved, arrays, devices))))
        return [moved(y, None) for y in flatten(result)[0]]

    if not any(devices):
        _check_value(f, outline, point, vjp(function, *point)[0])
    everything = tuple(range(len(point)))
    for current in range(1, order + 1):
        scalar = _weighted(function, rng)
        evaluate = value_and_grad(scalar, everything)
        for position, found in enumerate(evaluate(*point)[1]):
            direction = _random_like(point[position], rng)
            slope = np.real(np.vdot(plain(found), direction))
            scale = np.sqrt(np.mean(np.abs(plain(found)) ** 2)) if direction.size else 0.0
            estimates = _differences(evaluate, point, position, direction)
            tolerance = (rtol or 1e-6) * max(abs(slope), scale)
            if not any(abs(slope - guess) <= tolerance + noise for guess, noise in estimates):
                raise GradientCheckError(
                    f"the gradient of order {current} is wrong in array {position} of the "
                    f"arguments: along a random direction it gives {slope:.10g}, and finite "
                    f"differences give {estimates[1][0]:.10g}"
                )
        function = grad(scalar, everything)


def _check_value(f: Function, outline: Any, point: Sequence[Any], traced: Sequence[Any]) -> None:
    """Finite differences of the traced function cannot show that it is the wrong function."""
    try:
        expected = flatten(f(*unflatten(outline, [x.copy() for x in point])))[0]
    except (AttributeError, LazyadError):  # it is written for nodes alone
        return
    except ValueError as error:
        if "Unsupported device" in str(error):  # only a node's to_device reaches a GPU
            return
        raise
    if len(expected) != len(traced):
        raise GradientCheckError(f"a plain call gives {len(expected)} arrays, not {len(traced)}")
    for position, pair in enumerate(zip(traced, expected, strict=True)):
        found, wanted = (np.asarray(on_host(plain(y))) * 1.0 for y in pair)
        scale = np.max(np.abs(wanted), initial=0.0, where=np.isfinite(wanted))
        tolerance = np.sqrt(np.finfo(wanted.dtype).eps) * scale + np.finfo(float).eps
        if found.shape != wanted.shape or not np.allclose(found, wanted, 0, tolerance, True):
            raise GradientCheckError(
                f"array {position} of the result is {found} when it is differentiated, but a "
                f"plain call gives {wanted}"
            )


def _random_like(x: Any, rng: np.random.Generator) -> Any:
    real = rng.normal(size=np.shape(x))
    return real + 1j * rng.normal(size=np.shape(x)) if np.iscomplexobj(x) else real


def _weighted(function: Function, rng: np.random.Generator) -> Function:
    """Reduce a function's outputs to one number, with the same random weights at every call."""
    seed = rng.integers(1 << 32)

    def scalar(*arrays: Any) -> Any:
        weights = np.random.default_rng(seed)
        outputs = flatten(function(*arrays))[0]
        return sum((np.sum(np.real(y * _random_like(y, weights))) for y in outputs), 0.0)

    return scalar


def _differences(
    evaluate: Function, point: Sequence[Any], position: int, direction: Any
) -> list[tuple[float, float]]:
    """Estimate a slope with several step sizes, each with the rounding error that it allows."""
    x, estimates = point[position], []
    size = np.max(np.abs(x), initial=0.0, where=np.isfinite(x)) or 1.0
    for step in size * np.array([1e-3, 1e-5, 1e-7]):
        a, b, c, d = (
            plain(evaluate(*point[:position], x + k * step * direction, *point[position + 1 :])[0])
            for k in (-2, -1, 1, 2)
        )
        noise = 16 * np.finfo(float).eps * max(abs(b), abs(c)) / step
        estimates.append(((8 * (c - b) - (d - a)) / (12 * step), noise))
    return estimates
