"""How well the data determine a fit: its covariance and standard errors, and a table of them."""

import inspect
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from scipy.optimize import OptimizeResult

from lazyad.errors import LazyadError
from lazyad.graph.trees import Outline, tree_map, unflatten
from lazyad.ops.joining import as_array, pieces_of
from lazyad.optimize.vectors import Layout

_MOST_ROWS = 20
_DERIVED = "stderr", "covariance", "cov"


def model_parameters(model: Callable[..., Any]) -> list[str]:
    """Return the names of what follows x in `model(x, a, b)`."""
    kinds = inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
    names = [p.name for p in inspect.signature(model).parameters.values() if p.kind in kinds][1:]
    if not names:
        raise ValueError("Unable to determine number of fit parameters.")
    return names


def weights_for(sigma: Any, data: Any) -> Any:
    """Return what `whitened` takes, for the data's standard deviations or covariance matrix."""
    sigma = as_array(1.0 if sigma is None else sigma)
    if sigma.size == 1 or sigma.shape == data.shape:
        return 1 / np.ravel(sigma)
    if sigma.shape != (data.size,) * 2:
        raise ValueError("`sigma` has incorrect shape.")
    return np.linalg.inv(np.linalg.cholesky(sigma))


def whitened(residuals: Any, weights: Any) -> Any:
    return weights @ np.ravel(residuals) if weights.ndim == 2 else weights * np.ravel(residuals)


def _is_free(x: Any, gradient: Any, curvature: Any, limits: Any) -> Any:
    """A bound holds a parameter if a Newton step in that one alone would cross it."""
    if limits is None:
        return np.ones(len(x), bool)
    room = np.where(gradient > 0, x - limits.lb, limits.ub - x)
    is_held = (room * np.abs(curvature) < np.abs(gradient)) | (limits.lb == limits.ub)
    return ~is_held


def _inverse(is_free: Any, units: Any, basis: Any, strengths: Any, floor: float) -> Any:
    """Invert a matrix whose free part, divided by `units` on both sides, has this spectrum.

    A parameter with a part in a direction that is flat has an infinite variance.
    """
    is_flat = strengths <= floor * strengths.max(initial=0)
    inverse = (basis[:, ~is_flat] / strengths[~is_flat]) @ basis[:, ~is_flat].T
    is_loose = np.linalg.norm(basis[:, is_flat], axis=1) > 1e-4
    inverse[is_loose], inverse[:, is_loose] = np.nan, np.nan
    inverse[is_loose, is_loose] = np.inf
    covariance = np.full((len(is_free),) * 2, np.nan)
    covariance[np.ix_(is_free, is_free)] = inverse / units / units[:, None]
    return covariance


@np.errstate(all="ignore")
def covariance_of_squares(result: Any, limits: Any, is_absolute: bool) -> Any:
    """Return the inverse of J^T J, times the residuals' variance unless that is known to be 1."""
    jacobian = result.jac if type(result.jac) is np.ndarray else result.jac @ np.eye(len(result.x))
    units = np.linalg.norm(jacobian, axis=0)
    is_free = _is_free(result.x, result.grad, units**2, limits)
    units = np.where(units > 0, units, 1)[is_free]
    _, values, basis = np.linalg.svd(np.linalg.qr(jacobian[:, is_free] / units, mode="r"))
    strengths, spare = np.pad(values**2, (0, len(units) - len(values))), len(jacobian) - len(units)
    variance = 1 if is_absolute else 2 * result.cost / spare if spare > 0 else np.inf
    covariance = _inverse(is_free, units, basis.T, strengths, 1e-22)
    return np.where(np.isinf(covariance), np.inf, covariance * variance)


@np.errstate(all="ignore")
def covariance_of_loss(x: Any, gradient: Any, hessian: Any, limits: Any) -> Any:
    """Return the Hessian's inverse, which is the covariance for a negative log-likelihood."""
    is_free = _is_free(x, gradient, np.diag(hessian), limits)
    if not np.isfinite(block := hessian[np.ix_(is_free, is_free)]).all():
        return np.full(hessian.shape, np.nan)
    units = np.sqrt(np.abs(np.diag(block)))
    units = np.where(units > 0, units, 1)
    strengths, basis = np.linalg.eigh(block / units / units[:, None])
    return _inverse(is_free, units, basis, strengths, 1e-10)


def _labels(outline: Outline, path: str = "") -> Iterator[str]:
    if outline is None:
        yield path
        return
    kind, keys, children = outline
    keys = keys or getattr(kind, "_fields", None)
    for k, child in enumerate(children):
        yield from _labels(child, f"{path}.{keys[k]}".lstrip(".") if keys else f"{path}[{k}]")


class FitResult(OptimizeResult):  # type: ignore[misc]
    """SciPy's result with `x` nested, and three more fields, which are computed when first read.

    `stderr` is nested as `x` is. `covariance` is nested twice, as a Hessian is, so that
    `covariance["a"]["b"]` has the shape of a and then that of b. `cov` is the same as one matrix.
    """

    @classmethod
    def of(cls, result: Any, layout: Layout, estimate: Callable[[], Any] | None) -> "FitResult":
        """`estimate` gives the covariance matrix, if there is one."""
        fit: Any = cls(result, x=layout.nested(result.x))
        fit.__dict__.update(_layout=layout, _estimate=estimate, _vector=result.x, _names=None)
        return fit  # type: ignore[no-any-return]

    def _split(self, array: Any, change: Callable[[Any], Any]) -> Any:
        """Nest the last axis."""
        layout = self._layout
        pieces = pieces_of(array, layout.sizes, array.ndim - 1)
        shaped = [x.reshape(x.shape[:-1] + shape) for x, (shape, _) in zip(pieces, layout.forms)]
        return unflatten(layout.outline, list(map(change, shaped)))

    def __missing__(self, name: str) -> Any:
        if name not in _DERIVED:
            raise KeyError(name)
        if name == "cov":
            if self._estimate is None:
                raise AttributeError("a fit with constraints has no standard errors")
            self[name] = self._estimate()
        elif name == "stderr":
            self[name] = self._split(np.sqrt(np.diag(self.cov)), lambda x: x[()])
        else:
            rows = self._split(self.cov, lambda x: np.moveaxis(x, 0, -1))
            self[name] = tree_map(lambda row: self._split(row, lambda x: x[()]), rows)
        return self[name]

    @property
    def _has_errors(self) -> bool:
        """Tell whether they are known, after computing them if they are few and can be had."""
        if self._estimate and len(self._vector) <= _MOST_ROWS:
            with suppress(LazyadError, ValueError):
                self["cov"]
        return "cov" in self

    def __reduce__(self) -> Any:
        """It pickles as SciPy's result, since the loss may not pickle, or may hold much data."""
        fields = {name: self[name] for name in _DERIVED if self._has_errors}
        return OptimizeResult, ({**self, **fields},)

    def _rows(self) -> list[tuple[str, ...]]:
        has_errors = self._has_errors
        errors = np.sqrt(np.diag(self.cov)) if has_errors else None
        names = self._names or [
            (f"x{label}" if label[:1] in "[" else label) + (str(list(index)) if index else "")
            for label, (shape, _) in zip(_labels(self._layout.outline), self._layout.forms)
            for index, _ in zip(np.ndindex(shape), range(_MOST_ROWS))
        ]
        rows: list[tuple[str, ...]] = [("parameter", "value", "std. error")]
        for k, name in enumerate(names[:_MOST_ROWS]):
            error = "" if errors is None else "-" if np.isnan(errors[k]) else f"{errors[k]:.3g}"
            rows.append((name, f"{self._vector[k]:.6g}", error))
        return rows if has_errors else [row[:2] for row in rows]

    def __repr__(self) -> str:
        rows, more = self._rows(), len(self._vector) - _MOST_ROWS
        widths = [max(map(len, column)) for column in zip(*rows)]
        lines = [
            "  ".join([row[0].ljust(widths[0]), *map(str.rjust, row[1:], widths[1:])])
            for row in rows
        ]
        lines += [f"and {more} more"] * (more > 0)
        name, loss = ("cost", self.cost) if "cost" in self else ("loss", self.fun)
        state = "converged" if self.success else f"NOT converged ({self.message})"
        return "\n".join([*lines, f"{name} {loss:.6g} after {self.nfev} evaluations, {state}"])


class CurveFit(tuple[Any, Any]):
    """SciPy's pair `(popt, pcov)`, which also has the fields of a `FitResult`, and its table."""

    fit: FitResult

    def __getattr__(self, name: str) -> Any:
        return getattr(vars(self).get("fit"), name)

    def __repr__(self) -> str:
        return repr(self.fit)

    def __reduce__(self) -> Any:
        return tuple, (tuple(self),)
