"""The Jacobian of a stiff equation, and the linear systems of an implicit step.

Small matrices are inverted, which compiles. Larger ones go to LAPACK, or to SuperLU if they are
sparse. They only steer Newton's method, so an inexact one costs time and no accuracy.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
from scipy import linalg, sparse
from scipy.sparse.linalg import splu

from lazyad.implicit.callbacks import Callback
from lazyad.implicit.derivatives import Arrays

LARGEST_INVERTED = 40
_PROBES_AT_ONCE = 64
_DENSEST_SPARSE = 0.1


def _products(f: Callback, directions: Any, *args: Any) -> Arrays:
    """Give the Jacobian in the state, times each of the directions."""
    _, found = f.pushed(args, [1], [directions])
    return [np.where(np.isfinite(found), found, 0)]


def _dense(f: Callback, *args: Any) -> Arrays:
    return [_products(f, np.eye(len(args[1])), *args)[0].T]


def dense_jacobian(f: Callback, *args: Any) -> Any:
    return f.derive(_dense, (), *args)[0]


def probed_pattern(f: Callback, t: Any, y: Any, *params: Any) -> Any:
    """Return the Jacobian's pattern near a state, or None if it is not sparse."""
    size, rows = len(y), []
    near = y + 1e-3 * (1.5 + np.cos(np.arange(size))) * (np.abs(y) + 1e-3)
    for first in range(0, size, _PROBES_AT_ONCE):
        (found,) = f.derive(_products, (), np.eye(_PROBES_AT_ONCE, size, first), t, near, *params)
        rows.append(sparse.csr_array(found != 0))
        if sum(part.nnz for part in rows) > _DENSEST_SPARSE * size**2:
            return None
    return sparse.vstack(rows, "csr")[:size].T


class SparseJacobian:
    """Columns that share no row get one colour, and each colour takes one product."""

    def __init__(self, pattern: Any) -> None:
        pattern = sparse.csc_array(pattern, dtype=bool).astype(float)
        self.entries, size = pattern.tocoo(), pattern.shape[0]
        clashes, self.colours = (pattern.T @ pattern).tocsr(), np.full(size, -1)
        for k in range(size):
            taken = set(self.colours[clashes.indices[slice(*clashes.indptr[k : k + 2])]].tolist())
            self.colours[k] = next(c for c in range(len(taken) + 1) if c not in taken)
        self.directions = (self.colours == np.arange(self.colours.max() + 1)[:, None]) * 1.0

    def __call__(self, f: Callback, *args: Any) -> Any:
        (products,), (rows, columns) = (
            f.derive(_products, (), self.directions, *args),
            self.entries.coords,
        )
        values = products[self.colours[columns], rows]
        return sparse.csc_array((values, (rows, columns)), self.entries.shape)


def _factored(jacobian: Any, shift: Any) -> Callable[[Any], Any]:
    if not sparse.issparse(jacobian):
        factors = linalg.lu_factor(shift * np.eye(len(jacobian)) - jacobian, check_finite=False)
        return partial(linalg.lu_solve, factors, check_finite=False)
    solve: Callable[[Any], Any] = splu(
        (shift * sparse.eye_array(jacobian.shape[0]) - jacobian).tocsc()
    ).solve
    return solve


class NewtonMatrices:
    """Solves with `shift / h - jacobian` in each block, for a real shift and a complex one."""

    def __init__(self, block: int, real: Any, pair: Any) -> None:
        self.block, self.real, self.pair = block, real, pair

    @staticmethod
    def empty(block: int) -> Sequence[Any]:
        """Give what stands for the Jacobian and its factors before there are any."""
        is_small = block <= LARGEST_INVERTED
        return [np.zeros((n, n)) if is_small else None for n in (block, block, 2 * block)]

    @staticmethod
    def factors(jacobian: Any, shifts: tuple[float, complex], h: Any) -> Sequence[Any]:
        if (size := jacobian.shape[0]) > LARGEST_INVERTED:
            return [_factored(jacobian, shift / h) for shift in shifts]
        real, pair, unit = *shifts, np.eye(size) / h
        same, across = pair.real * unit - jacobian, pair.imag * unit
        both = np.concatenate([np.hstack([same, -across]), np.hstack([across, same])])
        return np.linalg.inv(real * unit - jacobian), np.linalg.inv(both)

    def solve_real(self, residual: Any) -> Any:
        blocks = residual.reshape(-1, self.block)
        is_small = self.block <= LARGEST_INVERTED
        return (blocks @ self.real.T if is_small else self.real(blocks.T).T).ravel()

    def solve_all(self, residuals: Any) -> Any:
        """The first row has the real shift, and the others are one complex vector."""
        first, second = residuals[1].reshape(-1, self.block), residuals[2].reshape(-1, self.block)
        if self.block <= LARGEST_INVERTED:
            both = np.hstack([first, second]) @ self.pair.T
            first, second = both[:, : self.block], both[:, self.block :]
        else:
            both = self.pair((first + 1j * second).T).T
            first, second = both.real, both.imag
        return np.stack([self.solve_real(residuals[0]), first.ravel(), second.ravel()])
