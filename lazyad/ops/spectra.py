"""Where the derivatives of eigenvalues, eigenvectors and singular vectors can be trusted.

A vector's derivative divides by the gaps between its value and the others. The numerators carry
rounding errors, so a gap must be well above those, unless the result does not use that pair at
all. A gradient that would need such a gap raises LinAlgError. A tangent cannot know whether it will
be used, so it is NaN there.
"""

from typing import Any

import numpy as np
from numpy.linalg import LinAlgError

from lazyad.errors import LazyadError, located
from lazyad.ops.chain import times
from lazyad.ops.markers import checked


class SpectrumError(LazyadError, LinAlgError):
    """A derivative needs values of a spectrum that are equal, or too close to be told apart."""


def refusal(cause: str) -> Exception:
    remedy = (
        "Break the symmetry, or write the result without the decomposition: with solve, slogdet,\n"
        "or scipy.linalg's expm, logm or sqrtm."
    )
    return SpectrumError(located(cause, remedy))


def resolution(values: Any) -> float:
    """Return the smallest relative gap at which a quotient keeps most of its digits."""
    return max(1e-10, 32 * float(np.finfo(values.dtype).eps))


def _largest(x: Any, axis: Any = -1) -> Any:
    return np.max(np.abs(x), axis, keepdims=True, initial=0)


def _apart(values: Any) -> Any:
    return ~np.eye(values.shape[-1], dtype=bool)


def differences(values: Any) -> Any:
    """Return `values[j] - values[i]` as entry (i, j)."""
    return values[..., None, :] - values[..., None]


class Gaps:
    """The distances within a spectrum, and with `from_zero` between each value and 0 as well."""

    def __init__(self, values: Any, *, from_zero: bool = False) -> None:
        self.values, self.scale = values, _largest(values)
        self.limit = (resolution(values) * self.scale)[..., None]
        self.sizes, self.counts = np.abs(differences(values)), _apart(values)
        if from_zero:
            self.sizes = np.where(self.counts, self.sizes, np.abs(values)[..., None])
            self.counts = np.ones_like(self.counts)
        self.is_close = self.counts & (self.sizes <= self.limit)
        #: Where `divided` gives 0.
        self.is_idle = self.is_close

    def admit(self, of_values: Any, of_vectors: list[Any], vectors: Any) -> list[Any]:
        """Check that the gaps bear these gradients of the columns, and return those."""
        weights: Any = sum(_largest(g, -2)[..., 0, :] for g in of_vectors if g is not None)
        if of_values is not None:
            weights = weights + np.abs(of_values) * np.where(self.scale == 0, 1, self.scale)
        pairs = weights[..., None, :] + weights[..., None]
        is_lost = (pairs > 0) & (
            self.sizes * _largest(weights)[..., None] <= 0.5 * self.limit * pairs
        )
        if of_values is not None:
            # In exact arithmetic, as on a diagonal matrix, a pair that is used may get zeros too.
            is_exact = np.any(vectors == 0, -2)[..., None]
            noise = 4 * np.finfo(self.values.dtype).eps * np.abs(self.values)[..., None]
            is_lost = is_lost | (is_exact & (self.sizes <= noise))
        self.is_idle = self.is_close & (pairs == 0)
        # A higher derivative may yet use the idle vectors, and must then not come out as 0.
        marks = self.unless(np.any(self.is_idle, -2))[..., None, :]
        cause = "eigenvectors and singular vectors have no derivative at (nearly) equal values"
        marks = checked(marks, self.counts & is_lost, refusal, cause)
        return [None if g is None else times(g, marks) for g in of_vectors]

    def unless(self, is_unknown: Any) -> Any:
        """Return factors that are NaN at these places, and else 1."""
        return np.where(is_unknown, np.finfo(self.values.dtype).dtype.type(np.nan), 1)

    def known(self, tangent: Any) -> Any:
        """Return a tangent of the vectors, with NaN in the columns whose values are too close."""
        return tangent * self.unless(np.any(self.is_close, -2))[..., None, :]

    def divided(self, numerators: Any, gaps: Any) -> Any:
        """Divide off the diagonal, and give 0 on it and for the idle pairs."""
        counts = _apart(self.values) & ~self.is_idle
        return np.where(counts, numerators / np.where(counts, gaps, 1), 0)


def defects(a: Any, values: Any, vectors: Any, inverse: Any) -> tuple[Any, Any, Any]:
    """Tell how nearly each eigenvalue of a general matrix lacks a vector of its own.

    Return its condition number if that is large (else 0), whether rounding could move it by a
    noticeable part of the way to its neighbour, and whether it is equal to that neighbour.
    """
    eps, condition = np.finfo(values.dtype).eps, _largest(inverse)[..., 0]
    is_ill = condition > eps**-0.25
    nearest = np.min(
        np.where(_apart(values), np.abs(differences(values)), np.inf), -1, initial=np.inf
    )
    # Unlike a norm, this bound does not change when the matrix is balanced.
    reach = np.sum((np.abs(inverse) @ np.abs(a)) * np.abs(vectors).mT, -1)
    is_tied = is_ill & (nearest <= 4 * eps * np.abs(values))
    is_blurred = is_ill & ~(nearest > resolution(values) * reach)
    return np.where(is_ill, condition, 0), is_blurred, is_tied


def unless_defective(gradient: Any, inner: Any, *decomposition: Any) -> Any:
    """Return a matrix's gradient, which is `inner` in the basis of its eigenvectors."""
    condition, is_blurred, is_tied = defects(*decomposition)
    weights = _largest(inner)[..., 0]
    size = np.maximum(_largest(gradient, (-2, -1))[..., 0], _largest(weights))
    has_cancelled = resolution(gradient) * condition * weights > size
    cause = "a matrix that is (nearly) defective has equal eigenvalues, which have no derivative"
    return checked(gradient, (is_blurred & (weights > 0)) | is_tied | has_cancelled, refusal, cause)


def unless_blurred(tangent: Any, *decomposition: Any) -> Any:
    """Return the tangent of the eigenvalues, with NaN for those that are nearly defective."""
    condition, is_blurred, _ = defects(*decomposition)
    return np.where(is_blurred | (condition * resolution(tangent) > 1), np.nan, tangent)
