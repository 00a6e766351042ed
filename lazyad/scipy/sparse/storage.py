"""How a sparse matrix holds nodes.

Its structure is a SciPy matrix of the same class, which holds no value, so SciPy decides every
format, order and error. An operation that only moves entries is run by SciPy on their numbers,
from 1, and the values are then gathered by those numbers. The structure never depends on a node's
value: an entry that happens to be zero is kept, since its derivative need not be zero.
"""

from array import array
from bisect import bisect
from collections.abc import Callable
from enum import Enum
from typing import Any, Self

import numpy as np
from scipy import sparse

from lazyad.frontend import live
from lazyad.graph.handles import ArrayNode
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import unsupported
from lazyad.scipy.cores import as_node, summed_at
from lazyad.scipy.sparse.products import Operand, coordinates, counting, snapshot, with_data

#: The formats that are filled an entry at a time, and have no array of values.
INCREMENTAL = "lil", "dok"
COMPRESSED = "csr", "csc", "bsr"


class Zeros(Enum):
    """What SciPy's own matrix would have done with the entries that are zero."""

    STORED = "stored"
    DROPPED = "dropped"
    SOME_DROPPED = "some dropped"

    def after_change(self) -> "Zeros":
        return self if self is Zeros.STORED else Zeros.SOME_DROPPED


class Pool:
    """Values that are known by number. Number 0 is zero, and adding costs only what is added."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = np.dtype(dtype)
        self._pieces: list[Any] = [np.zeros((), dtype)]
        self._starts = array("q", [0, 1])

    def add(self, values: Any) -> Any:
        """Keep values as they are now, and return their numbers."""
        first, piece = self._starts[-1], cast(values, self.dtype)
        piece = piece.reshape(-1) if piece.ndim > 1 else piece
        self._pieces.append(as_node(piece) if isinstance(piece, ArrayNode) else np.array(piece))
        self._starts.append(first + values.size)
        return counting(first, values.shape)

    def add_nonzero(self, values: Any) -> Any:
        """Like `add`, but a constant zero gets the number 0, so that SciPy can drop it."""
        numbers = self.add(values)
        return numbers if isinstance(values, ArrayNode) else numbers * (values != 0)

    def take(self, numbers: Any) -> Any:
        numbers = np.asarray(numbers)
        numbers = numbers if numbers.dtype.kind == "i" else numbers.astype(np.intp)
        if not numbers.size:
            return np.zeros(numbers.shape, self.dtype)
        ends = [bisect(self._starts, int(end)) - 1 for end in (numbers.min(), numbers.max())]
        if ends[0] == ends[1] and self._pieces[ends[0]].ndim:
            return self._pieces[ends[0]][numbers - self._starts[ends[0]]]
        if not numbers.ndim:
            return self._pieces[ends[0]][()]
        distinct, order = np.unique(numbers, return_inverse=True)
        owners = np.searchsorted(self._starts, distinct, "right") - 1
        used, firsts = np.unique(owners, return_index=True)
        parts = [
            self._pieces[k][run - self._starts[k]]
            if self._pieces[k].ndim
            else self._pieces[k][None]
            for k, run in zip(used, np.split(distinct, firsts[1:]), strict=True)
        ]
        return np.concatenate(parts)[order.reshape(numbers.shape)]


def ones_like(matrix: Any) -> Any:
    """Return the structure of a SciPy matrix: booleans, whose sums and products cannot cancel."""
    is_there = matrix.data != 0 if matrix.format == "dia" else np.ones(matrix.data.shape, bool)
    return with_data(matrix, is_there)


def _with_numbers(structure: Any, numbers: Any) -> Any:
    if structure.format == "dia":
        return with_data(structure, numbers * structure.data)
    twin = with_data(structure, numbers)
    if structure.format in COMPRESSED and not structure.has_canonical_format:
        twin.indices, twin.indptr = twin.indices.copy(), twin.indptr.copy()  # SciPy may sort them
    return twin


def _counted(structure: Any) -> Any:
    return _with_numbers(structure, counting(1, structure.data.shape))


def _numbers_at(structure: Any, rows: Any, columns: Any) -> Any:
    """Look entries up in a structure with no duplicates. One that is absent has number 0."""
    if not len(rows):
        return np.zeros(0, np.intp)
    table = _counted(structure)
    table = table.reshape(1, -1) if table.ndim == 1 else table
    return (sparse.csc_array if table.format == "csc" else sparse.csr_array)(table)[rows, columns]


class Storage:
    """A structure and its values, which are an array, or for lil and dok a pool."""

    def __init__(self, structure: Any, values: Any, zeros: Zeros = Zeros.STORED) -> None:
        if structure.ndim > 2:
            raise unsupported(f"a sparse array with {structure.ndim} axes", "Reshape it to two.")
        #: For lil and dok, it holds the numbers that its entries have in the pool.
        self.structure, self._values, self.zeros = structure, values, zeros
        #: The object whose snapshot serves this matrix, if that is not the structure.
        self._original: Any = None

    @property
    def values(self) -> Any:
        return live(self._values)

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(self.structure.shape)

    @property
    def format(self) -> str:
        return str(self.structure.format)

    @property
    def dtype(self) -> Any:
        return self._values.dtype

    @classmethod
    def of_scipy(cls, matrix: Any) -> Self:
        """Wrap one of SciPy's matrices, and share its arrays."""
        if matrix.format in INCREMENTAL:
            entries = cls.of_scipy(matrix.tocoo())
            entries.zeros = Zeros.DROPPED if entries.values.all() else Zeros.STORED
            return entries.asformat(matrix.format)
        storage = cls(with_data(matrix, np.ones(matrix.data.shape, bool)), matrix.data)
        storage._original = matrix
        return storage

    @classmethod
    def gathered(cls, numbers: Any, pool: Pool, zeros: Zeros) -> Self:
        """Make a matrix from a SciPy matrix of the numbers that its entries have in a pool."""
        if numbers.format not in INCREMENTAL:
            return cls(ones_like(numbers), pool.take(numbers.data), zeros)
        entries, own = numbers.tocoo(), Pool(pool.dtype)
        entries.data = own.add(pool.take(entries.data))
        return cls(entries.asformat(numbers.format), own, zeros)

    @classmethod
    def summed(cls, structure: Any, rows: Any, columns: Any, terms: Any, zeros: Zeros) -> Self:
        """Make a matrix of a given structure by adding up terms, each at its row and column."""
        if structure.format in INCREMENTAL:
            return cls.summed(structure.tocoo(), rows, columns, terms, zeros).asformat(
                structure.format
            )
        structure = ones_like(structure)
        places = _numbers_at(structure, rows, columns)
        places -= 1
        values = summed_at(structure.data.size, places, terms)
        return cls(structure, values.reshape(structure.data.shape), zeros)

    def become(self, other: "Storage") -> None:
        vars(self).update(vars(other))

    def numbered(self, pool: Pool) -> Any:
        """Add the entries to a pool, and return a SciPy matrix of their numbers."""
        if self.format in INCREMENTAL:
            return self.asformat("coo").numbered(pool).asformat(self.format)
        return _with_numbers(self.structure, pool.add(self.values))

    def rearranged(self, move: Callable[[Any], Any]) -> Any:
        """Apply a function of SciPy's that moves entries, and neither adds nor changes any."""
        pool = self._values if self.format in INCREMENTAL else Pool(self.dtype)
        numbers = self.structure if self.format in INCREMENTAL else self.numbered(pool)
        moved = move(numbers)
        if moved is numbers:
            return self
        if not sparse.issparse(moved):
            return (
                self.dense(pool.take(moved)) if isinstance(moved, np.matrix) else pool.take(moved)
            )
        formats, zeros = {self.format, moved.format}, self.zeros
        if len(formats) > 1 and self.format == "dia":
            zeros = Zeros.DROPPED
        if len(formats) > 1 and moved.format in ("dia", "bsr"):
            zeros = zeros.after_change()
        if len(formats) == 1 and self.format in INCREMENTAL:
            zeros = Zeros.SOME_DROPPED if zeros is Zeros.STORED else zeros
            held = "rows" if self.format == "lil" else "_dict"
            if getattr(moved, held) is getattr(numbers, held):  # a write to either reaches both
                self.zeros = Zeros.SOME_DROPPED
                return type(self)(moved, pool, self.zeros)
        if formats & {*INCREMENTAL} or not _is_same_memory(moved.data, numbers.data):
            return self.gathered(moved, pool, zeros)
        shared = self._values
        if formats == {"bsr"} and moved.data.strides != numbers.data.strides:
            shared = shared.transpose(0, 2, 1)
        elif moved.data.shape != shared.shape:
            shared = shared.reshape(moved.data.shape)
        return type(self)(ones_like(moved), shared, zeros)

    def dense(self, array: Any) -> Any:
        """Return a dense result in the class that SciPy gives it."""
        return array

    def entries(self) -> tuple[Any, Any, Any]:
        """Return the rows, the columns and the values of the entries."""
        if self.format in INCREMENTAL:
            return self.asformat("coo").entries()
        rows, columns, places = coordinates(self.structure)
        return rows, columns, self.values if places is None else self.values.reshape(-1)[places]

    def merged(self, format: str = "csr") -> Self:
        """Return the matrix in a compressed format, with sorted indices and no duplicates."""
        if self.format not in ("coo", *COMPRESSED) or self.structure.has_canonical_format:
            return self.rearranged(lambda numbers: numbers.asformat(format))  # type: ignore[no-any-return]
        structure = self.structure.asformat(format, copy=True)
        structure.sum_duplicates()
        return self.summed(structure, *self.entries(), self.zeros)

    def without_duplicates(self) -> Self:
        if self.format not in ("coo", *COMPRESSED) or self.structure.has_canonical_format:
            return self
        merged = self.merged()
        return self if merged.structure.nnz == self.structure.nnz else merged.asformat(self.format)

    def convertible(self, format: str | None) -> Self:
        """Add up duplicates, if SciPy would on the way to that format."""
        if format in (None, self.format, "coo") or {format, self.format} == {"csr", "csc"}:
            return self
        if self.format == "coo":
            return self.merged("csc" if format == "csc" else "csr")
        return self.without_duplicates()

    def asformat(self, format: str | None, copy: bool = False) -> Self:
        source = self.convertible(format)
        if source is not self and source.format == format:
            return source
        return source.rearranged(lambda numbers: numbers.asformat(format, copy))  # type: ignore[no-any-return]

    def at(self, rows: Any, columns: Any) -> Any:
        """Return the values at these positions. An axis of length 1 is broadcast."""
        source, pool = self.merged("coo" if len(self.shape) == 1 else "csr"), Pool(self.dtype)
        pool.add(source.values)
        height, width = (1, *self.shape)[-2:]
        return pool.take(_numbers_at(source.structure, rows % height, columns % width))

    def operand(self) -> Operand:
        """Return the matrix as the primitives take it."""
        if self.format in INCREMENTAL:
            return self.asformat("csr").operand()
        owner = self.structure if self._original is None else self._original
        return snapshot(owner, self.structure, self.values)


def _is_same_memory(a: Any, b: Any) -> bool:
    return bool(a.size == b.size and np.may_share_memory(a, b))
