"""Gaussians of several variables, and kernel estimates, by Cholesky's factorisation.

SciPy takes a covariance's eigenvectors, which have no derivative at a multiple of the identity.
"""

from collections.abc import Callable
from typing import Any

import numpy as np
from scipy import stats
from scipy.stats import _multivariate

from lazyad.dispatch.replacements import replaces
from lazyad.frontend import rewritten
from lazyad.frontend.promotion import all_live
from lazyad.ops.declare import arr, implements, sample
from lazyad.ops.joining import as_array, holds_node
from lazyad.ops.linalg import eye_like, solve
from lazyad.ops.softmax import logsumexp
from lazyad.scipy.linalg.operands import operand
from lazyad.scipy.special.error_functions import LOG_ROOT_TAU

_NORMAL, _PSD = type(stats.multivariate_normal), _multivariate._PSD
_DEFINITE = arr(3, 3, domain="definite")


@replaces(_PSD.__init__)
def _factorise(
    self: Any,
    M: Any,
    cond: Any = None,
    rcond: Any = None,
    lower: bool = True,
    check_finite: bool = True,
    allow_singular: bool = True,
) -> None:
    if not holds_node(M := all_live(M)):
        _PSD.__init__(self, M, cond, rcond, lower, check_finite, allow_singular)
        return
    matrix = operand(M, check_finite)
    values = np.linalg.eigvalsh(matrix, "L" if lower else "U")
    noise = rewritten(_multivariate._eigvalsh_to_eps)(values, cond, rcond)
    if not values[0] > noise:
        rewritten(_PSD.__init__)(self, M, cond, rcond, lower, check_finite, allow_singular)
        return
    self.rank, self.eps, self.V, self._pinv = len(matrix), 1e3 * noise, matrix[:, :0], None
    factor = np.linalg.cholesky(matrix if lower else matrix.T)
    self._M, self.U = matrix, solve(factor, eye_like(factor), lower=True).T
    self.log_pdet = 2 * np.sum(np.log(np.diagonal(factor)))


@implements(
    _NORMAL.logpdf,
    arrays=0,
    samples=[sample(stats.multivariate_normal, arr(2, 3), arr(3), _DEFINITE)],
)
def _normal_logpdf(
    self: Any, x: Any, mean: Any = None, cov: Any = 1, allow_singular: bool = False
) -> Any:
    """This is the usual likelihood of a Gaussian process, so it takes one factorisation."""
    if allow_singular or isinstance(cov, stats.Covariance):
        return rewritten(_NORMAL.logpdf)(self, x, mean, cov, allow_singular)
    n, mean, cov = rewritten(self._process_parameters_psd)(None, mean, cov)
    centred = rewritten(self._process_quantiles)(x, n) - as_array(mean)
    factor = np.linalg.cholesky(operand(cov))
    white = solve(factor, centred.reshape(-1, n).T, lower=True)
    found = -np.sum(white * white, 0) / 2 - np.sum(np.log(np.diagonal(factor))) - n * LOG_ROOT_TAU
    return np.squeeze(found.reshape(centred.shape[:-1]))[()]


implements(
    _NORMAL.pdf,
    arrays=0,
    samples=[sample(stats.multivariate_normal, arr(3), arr(3), arr(3, domain="positive"))],
)(lambda *args, **kwargs: np.exp(_normal_logpdf(*args, **kwargs)))


def _kernel_estimate(method: Any, finish: Callable[[Any], Any]) -> None:
    @replaces(method)
    def estimate(kde: Any, /, *args: Any, **kwargs: Any) -> Any:
        (points,) = *args, *kwargs.values()
        points, dataset, factor, weights = all_live([points, kde.dataset, kde.cho_cov, kde.weights])
        if not holds_node([points, dataset, factor, weights]):
            return method(kde, points)
        points = np.atleast_2d(as_array(points))
        points = points.T if points.shape == (1, kde.d) else points
        if len(points) != kde.d:
            raise ValueError(f"points have dimension {len(points)}, dataset has dimension {kde.d}")
        gaps = solve(factor, points, True)[:, :, None] - solve(factor, dataset, True)[:, None]
        total = logsumexp(-np.sum(gaps * gaps, 0) / 2, -1, weights)
        return finish(total - np.sum(np.log(np.diagonal(factor))) - kde.d * LOG_ROOT_TAU)


_kernel_estimate(stats.gaussian_kde.evaluate, np.exp)
_kernel_estimate(stats.gaussian_kde.logpdf, np.positive)
