"""Fast Fourier transforms as elementwise butterflies, which vectorise across the other axes."""

from collections.abc import Sequence
from math import isqrt, prod
from typing import Any

import numpy as np

from lazyad.compiler.ir import affine
from lazyad.compiler.ir.tensors import Program, Tensor
from lazyad.compiler.lowering.complex_numbers import Number, Pair, product, total
from lazyad.compiler.lowering.elementwise import NoLoweringError, Symbol
from lazyad.graph.nodes import Node

_ODD_RADICES = (9, 3, 5, 7, 11, 13)
_ENOUGH_ROWS = 8


def _radices(n: int) -> list[int]:
    """Factor a length, avoiding 2 and 4, whose stages do too little for their traffic."""
    twos = (n & -n).bit_length() - 1
    sixteens = twos % 3 if twos >= 4 * (twos % 3) else 0
    eights, rest = divmod(twos - 4 * sixteens, 3)
    radices, n = [16] * sixteens + [8] * eights + [2**rest] * bool(rest), n >> twos
    for radix in _ODD_RADICES:
        while n % radix == 0:
            radices, n = [*radices, radix], n // radix
    if n > 1:
        raise NoLoweringError
    return radices


def _root(numerator: Any, n: int, sign: int) -> Any:
    """Return exp(sign * 2 pi i * numerator / n), from the angle's distance to the nearest axis."""
    quarter = (8 * (numerator % n) + n) // (2 * n)
    angle = np.pi * (4 * (numerator % n) - quarter * n) / (2 * n)
    root = np.exp(1j * angle) * np.array([1, 1j, -1, -1j, 1])[quarter]
    return root if sign > 0 else np.conjugate(root)


def _turned(z: Number, numerator: int, n: int, sign: int) -> Number:
    root = complex(_root(numerator, n, sign))
    parts = [x or None for x in (root.real, root.imag)]
    return product(z, Number(*parts), lambda x, c: x if c == 1 else -x if c == -1 else x * c)


def _butterfly(zs: Sequence[Number], sign: int) -> list[Number]:
    n = len(zs)
    radix = next(p for p in range(2, n + 1) if n % p == 0) if n > 1 else 1
    if radix == n:
        return [total([_turned(z, p * k, n, sign) for p, z in enumerate(zs)]) for k in range(n)]
    parts = [_butterfly(zs[p::radix], sign) for p in range(radix)]
    columns = [
        _butterfly([_turned(part[j], p * j, n, sign) for p, part in enumerate(parts)], sign)
        for j in range(n // radix)
    ]
    return [column[k] for k in range(radix) for column in columns]


class _Transform:
    """Works on the last axis of a pair whose imaginary part may be None."""

    def __init__(self, program: Program, dtype: Any, sign: int) -> None:
        self.program, self.dtype, self.sign = program, dtype, sign

    def _index(self, shape: tuple[int, ...], offset: int, steps: tuple[int, int]) -> affine.Index:
        """Map the last two axes of `shape` onto one."""
        moves = [step if n > 1 else 0 for step, n in zip(steps, shape[-2:], strict=True)]
        return (*affine.identity(shape)[:-2], (offset, *(0,) * (len(shape) - 2), *moves))

    def _taken(self, z: Any, shape: tuple[int, ...], offset: int, steps: tuple[int, int]) -> Number:
        index = self._index(shape, offset, steps)
        return Number(*(x and Symbol(self.program, self.program.view(x, index, shape)) for x in z))

    def _put(self, z: Any, value: Number, shape: tuple[int, ...], offset: int, steps: Any) -> Pair:
        program, index = self.program, self._index(shape, offset, steps)
        parts = [program.scalar(0, self.dtype) if x is None else x.tensor for x in value]
        return Pair(
            *(
                program.update(old, index, program.broadcast(new, shape))
                for old, new in zip(z, parts)
            )
        )

    def _twiddles(self, numerators: Any, n: int) -> Number:
        roots = _root(numerators, n, self.sign)
        return Number(
            *(
                Symbol(self.program, self.program.constant(x.astype(self.dtype)))
                for x in (roots.real, roots.imag)
            )
        )

    def _stages(self, z: Any) -> Any:
        """Stockham's algorithm, which leaves the frequencies in order."""
        *rows, n = z[0].shape
        longest = max(reversed(range(len(rows))), key=rows.__getitem__, default=None)
        innermost = longest if longest is not None and rows[longest] >= _ENOUGH_ROWS else None
        done = 1
        for radix in _radices(n):
            left = n // done // radix
            shape = (*rows, done, left)
            terms = [self._taken(z, shape, p * left, (radix * left, 1)) for p in range(radix)]
            for p in range(1, radix) if done > 1 else ():
                terms[p] = product(
                    terms[p], self._twiddles(p * np.arange(done)[:, None], done * radix)
                )
            z = [self.program.empty((*rows, n), self.dtype, innermost)] * 2
            for k, value in enumerate(_butterfly(terms, self.sign)):
                z = self._put(z, value, shape, k * done * left, (left, 1))
            done *= radix
        return z

    def __call__(self, z: Any) -> Any:
        program, (*rows, n) = self.program, z[0].shape
        across = next(k for k in range(isqrt(n), 0, -1) if n % k == 0)
        if prod(rows) >= _ENOUGH_ROWS or across < _ENOUGH_ROWS:
            return self._stages(z)
        # Too few rows to fill a vector: treat each as a matrix, whose other axis does.
        down = n // across
        columns = self._taken(z, (*rows, across, down), 0, (1, across))
        half = self._stages([x and x.tensor for x in columns])
        turned = product(
            Number(*(Symbol(program, x) for x in half)),
            self._twiddles(np.outer(range(across), range(down)), n),
        )
        swapped = [*range(len(rows)), len(rows) + 1, len(rows)]
        both = self._stages([program.transpose(x.tensor, swapped) for x in turned])
        result = [program.empty((*rows, n), self.dtype)] * 2
        return self._put(
            result, Number(*(Symbol(program, x) for x in both)), (*rows, down, across), 0, (1, down)
        )


def lower(program: Program, node: Node, value: Tensor | Pair) -> Tensor | Pair:
    name, n, norm = node.operator.name, node.params["n"], node.params["norm"] or "backward"
    dtype, is_inverse = np.finfo(node.dtype).dtype, name.startswith("i")
    z: list[Any] = [program.cast(x, dtype) for x in (value if isinstance(value, Pair) else [value])]
    if not z[0].size or n == 1:
        raise NoLoweringError
    rows, half = z[0].shape[:-1], (*z[0].shape[:-1], n // 2 + 1)
    if name == "irfft":
        # The real part is the same if the mirrored half is left out and the other half doubled.
        copies = Symbol(
            program, program.constant(np.where(2 * np.arange(half[-1]) % n, 2, 1).astype(dtype))
        )
        zeros = program.scalar(0, dtype, (*rows, n))
        z = [
            program.update(zeros, affine.identity(half), (Symbol(program, x) * copies).tensor)
            for x in z
        ]
    scale = n**-0.5 if norm == "ortho" else 1 / n if (norm == "backward") == is_inverse else 1
    parts = _Transform(program, dtype, 1 if is_inverse else -1)([*z, None][:2])
    if name == "rfft":
        parts = [program.view(x, affine.identity(half), half) for x in parts]
    parts = [(Symbol(program, x) * scale).tensor for x in parts]
    return parts[0] if name == "irfft" else Pair(*parts)
