"""Banded and Toeplitz solves and tridiagonal spectra, in memory linear in the matrix's order.

Row `upper + i - j` of the bands holds element (i, j) in its column j.
"""

from typing import Any

import numpy as np
from scipy import linalg

from lazyad.graph.arrays import conjugated
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import arr, implements, sample, unsupported
from lazyad.ops.joining import as_array
from lazyad.ops.markers import checked
from lazyad.ops.spectra import refusal, resolution
from lazyad.scipy.linalg.operands import no_stacks, operands, routine


def _shifted(x: Any, offset: int) -> Any:
    """Return the array whose row j is row `j + offset` of `x`, or zeros where there is none."""
    zeros = np.zeros((min(abs(offset), len(x)), *x.shape[1:]), x.dtype)
    return np.concatenate([zeros, x[:offset]] if offset < 0 else [x[offset:], zeros])


def _transposed(bands: Any, upper: int) -> Any:
    return np.stack([_shifted(bands[k], upper - k) for k in reversed(range(len(bands)))])


def banded_solve(bands: Any, b: Any, *, upper: int, is_definite: bool) -> Any:
    if is_definite:
        found = linalg.solveh_banded(bands[: upper + 1], b, check_finite=False)
    elif len(b) == 1:  # SciPy's shortcut for this case does not raise
        found = np.linalg.solve(bands[upper, None], b)
    else:
        found = linalg.solve_banded((len(bands) - 1 - upper, upper), bands, b, check_finite=False)
    return found.astype(b.dtype, copy=False)


def _banded_rule(g: Any, x: Any, bands: Any, b: Any, upper: int, is_definite: bool) -> Any:
    lower = len(bands) - 1 - upper
    of_b = call(BANDED, _transposed(bands, upper), g, upper=lower, is_definite=is_definite)
    return np.stack([-np.sum(_shifted(of_b, k) * x, 1) for k in range(-upper, lower + 1)]), of_b


BANDED: Operator = routine(
    banded_solve,
    lambda bands, b, **_: (b.shape, b.dtype),
    family="banded_solve",
    joint_rule=_banded_rule,
    reads="ya",
)


def _solved(bands: Any, b: Any, upper: int, is_definite: bool = False) -> Any:
    no_stacks("solve_banded", bands, b)
    if bands.shape[-1] != len(b):
        raise ValueError(f"bands of shape {bands.shape} do not fit a right side of {b.shape}")
    columns = b[:, None] if b.ndim == 1 else b
    return call(BANDED, bands, columns, upper=upper, is_definite=is_definite).reshape(b.shape)


@implements(
    linalg.solve_banded,
    arrays=0,
    samples=[
        sample(
            (1, 1),
            [arr(5, domain="unit"), arr(5, domain="above_one"), arr(5, domain="unit")],
            arr(5),
        ),
        sample((0, 2), arr(3, 4, domain="above_one"), arr(4, 2)),
    ],
)
def solve_banded(
    l_and_u: Any,
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    check_finite: bool = True,
) -> Any:
    (lower, upper), (bands, b) = l_and_u, operands(ab, b, check_finite=check_finite)
    if bands.ndim < 2 or bands.shape[-2] != lower + upper + 1:
        raise ValueError(f"l + u + 1 is {lower + upper + 1}, but ab has shape {bands.shape}")
    return _solved(bands, b, int(upper))


def _other_triangle(bands: Any, lower: bool) -> Any:
    return conjugated(_transposed(bands, 0 if lower else len(bands) - 1))


@implements(
    linalg.solveh_banded,
    arrays=2,
    samples=[
        sample([arr(4, domain="probability"), np.array([4, 5, 4, 6], np.float32)], arr(4)),
        sample([arr(2, domain="above_one"), arr(2, domain="unit")], arr(2, 2), lower=True),
    ],
)
def solveh_banded(
    ab: Any,
    b: Any,
    overwrite_ab: bool = False,
    overwrite_b: bool = False,
    lower: bool = False,
    check_finite: bool = True,
) -> Any:
    bands, b = operands(ab, b, check_finite=check_finite)
    no_stacks("solveh_banded", bands)
    above, below = (bands, _other_triangle(bands, lower))[:: -1 if lower else 1]
    diagonal = (above[-1:] + below[:1]) / 2
    return _solved(np.concatenate([above[:-1], diagonal, below[1:]]), b, len(bands) - 1, True)


@implements(
    linalg.cho_solve_banded,
    arrays=0,
    samples=[sample((arr(2, 4, domain="above_one"), lower), arr(4)) for lower in (False, True)],
)
def cho_solve_banded(
    cb_and_lower: Any, b: Any, overwrite_b: bool = False, check_finite: bool = True
) -> Any:
    (bands, b), lower = operands(cb_and_lower[0], b, check_finite=check_finite), cb_and_lower[1]
    no_stacks("cho_solve_banded", bands)
    above, below = (bands, _other_triangle(bands, lower))[:: -1 if lower else 1]
    return _solved(above, _solved(below, b, 0), len(bands) - 1)


def toeplitz_solve(diagonals: Any, b: Any) -> Any:
    """Element (i, j) of the matrix is `diagonals[len(b) - 1 + i - j]`."""
    halves = diagonals[len(b) - 1 :], diagonals[len(b) - 1 :: -1]
    return linalg.solve_toeplitz(halves, b, check_finite=False)


def _toeplitz_rule(g: Any, x: Any, diagonals: Any, b: Any) -> tuple[Any, Any]:
    of_b = call(TOEPLITZ, diagonals[::-1], g)
    return -sum(np.convolve(p, q[::-1]) for p, q in zip(of_b.T, x.T, strict=True)), of_b


TOEPLITZ: Operator = routine(
    toeplitz_solve, lambda diagonals, b: (b.shape, b.dtype), joint_rule=_toeplitz_rule, reads="ya"
)


@implements(
    linalg.solve_toeplitz,
    arrays=0,
    samples=[sample([4.0, arr(), arr()], arr(3)), sample(([4.0, arr()], arr(2)), arr(2, 2))],
)
def solve_toeplitz(c_or_cr: Any, b: Any, check_finite: bool = True) -> Any:
    column, row = (
        c_or_cr if isinstance(c_or_cr, tuple) else (c_or_cr, np.conjugate(as_array(c_or_cr)))
    )
    column, row, b = (
        cast(x, np.result_type(x, np.float64))
        for x in operands(column, row, b, check_finite=check_finite)
    )
    if not column.shape == row.shape == b.shape[:1] or b.ndim > 2:
        raise ValueError(
            f"a column of {column.shape} and a row of {row.shape} do not fit {b.shape}"
        )
    return call(TOEPLITZ, np.concatenate([row[:0:-1], column]), b.reshape(len(b), -1)).reshape(
        b.shape
    )


def tridiagonal_spectrum(d: Any, e: Any, *, first: int, count: int, options: Any) -> Any:
    span = ("a", None) if count == len(d) else ("i", (first, first + count - 1))
    return linalg.eigh_tridiagonal(d, e, False, *span, False, **dict(options))


def _beside(u: Any, v: Any) -> Any:
    return np.sum(u[:-1] * v[1:] + u[1:] * v[:-1], 1)


def _deflated(g: Any, values: Any, vectors: Any, d: Any, e: Any) -> Any:
    """For each pair, solve (matrix - value) @ z = g in the space orthogonal to its vector."""
    # Fixing the largest element of the vector makes that system regular, and leaves it banded.
    is_fixed = np.arange(len(d))[:, None] == np.argmax(np.abs(vectors), 0)
    links = np.where(is_fixed[:-1] | is_fixed[1:], 0, e[:, None])
    edge, scale = (
        np.zeros_like(links[:1], shape=(1, len(values))),
        np.max(np.abs(d)) + np.max(np.abs(e), initial=0),
    )
    is_idle = np.all(g == 0, 0)
    diagonal = np.where(is_fixed, 1, d[:, None] - values)
    right = np.where(is_fixed, 0, g - vectors * np.sum(vectors * g, 0))
    # The systems stand one after the other along the diagonal of a single one.
    bands = np.stack([np.concatenate([edge, links]), diagonal, np.concatenate([links, edge])])
    z = _solved(bands.mT.reshape(3, -1), right.T.ravel(), 1).reshape(g.shape[::-1]).T
    z = z - vectors * np.sum(vectors * z, 0)
    is_close = np.max(np.abs(z), 0) * scale * resolution(d) > np.max(np.abs(g), 0)
    return checked(
        z, is_close & ~is_idle, refusal, "an eigenvector has no derivative at (nearly) equal values"
    )


def _spectrum_rule(grads: Any, outputs: Any, d: Any, e: Any, **_: Any) -> tuple[Any, Any]:
    (of_values, of_vectors), (values, vectors) = grads, outputs
    left = 0 if of_values is None else vectors * of_values
    if of_vectors is not None:
        left = left - _deflated(of_vectors, values, vectors, d, e)
    return np.sum(left * vectors, 1), _beside(left, vectors)


def _infer_spectrum(d: Node, e: Node, count: int, **_: Any) -> tuple[Any, Any]:
    return [(count,), (d.shape[0], count)], [d.dtype] * 2


SPECTRUM = routine(tridiagonal_spectrum, _infer_spectrum, joint_rule=_spectrum_rule, reads="yab")
_TRIDIAGONAL = arr(5), arr(4)
_LOWEST = {"select": "i", "select_range": (0, 1)}


@implements(
    linalg.eigh_tridiagonal,
    arrays=2,
    samples=[sample(*_TRIDIAGONAL), sample(*_TRIDIAGONAL, **_LOWEST)],
)
def eigh_tridiagonal(
    d: Any,
    e: Any,
    eigvals_only: bool = False,
    select: str = "a",
    select_range: Any = None,
    check_finite: bool = True,
    **options: Any,
) -> Any:
    d, e = operands(d, e, check_finite=check_finite)
    if d.ndim != 1 or select not in ("a", "all", "i", "index"):
        what = "eigh_tridiagonal of a stack, or with a selection by value,"
        raise unsupported(what, "Pass one matrix, and select by index.")
    first, last = (0, len(d) - 1) if select[0] == "a" else map(int, select_range)
    settings = {"first": first, "count": last + 1 - first, "options": tuple(options.items())}
    found = unpack(call(SPECTRUM, d, e, **settings))
    return found[0] if eigvals_only else found


@implements(linalg.eigvalsh_tridiagonal, arrays=2, samples=[sample(*_TRIDIAGONAL, "i", (1, 3))])
def eigvalsh_tridiagonal(d: Any, e: Any, *args: Any, **options: Any) -> Any:
    return eigh_tridiagonal(d, e, True, *args, **options)
