"""The methods of SciPy's sparse matrices, for a matrix that holds nodes or meets one."""

import operator
from collections.abc import Callable
from functools import partialmethod
from math import prod
from typing import Any

import numpy as np
from scipy import sparse

from lazyad.frontend import store
from lazyad.graph.handles import ArrayNode
from lazyad.graph.record import plain, read
from lazyad.graph.state import local
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import unsupported
from lazyad.ops.gradient_free import carries_gradient, map_arrays
from lazyad.scipy.cores import operand, summed_at
from lazyad.scipy.sparse import algebra
from lazyad.scipy.sparse.dense import as_matrix, as_plain_shape
from lazyad.scipy.sparse.products import counting, with_data
from lazyad.scipy.sparse.storage import COMPRESSED, INCREMENTAL, Pool, Storage, Zeros, ones_like

_FORMATS = "coo", "dia", *COMPRESSED, *INCREMENTAL
_KEEP_ZERO = """sin tan arcsin arctan sinh tanh arcsinh arctanh rint sign expm1 log1p deg2rad
rad2deg floor ceil trunc sqrt"""
_COMPARISONS = "eq", "ne", "lt", "le", "gt", "ge"


def constants(data: Any) -> Any:
    """Return indices or settings with each node read, which guards it."""
    return map_arrays(plain, data)


def matrix_of(item: Any) -> "Matrix":
    """Return the matrix behind what the user holds."""
    found = item if type(item) is Matrix else vars(item).get("_matrix")
    return Matrix.of_scipy(item) if found is None else found


def _argument(other: Any) -> Any:
    """Return the other operand as a matrix, an array or a number; None if it is none of these."""
    if type(other) is Matrix or sparse.issparse(other):
        return matrix_of(other)
    other = as_plain_shape(other)
    if isinstance(other, ArrayNode | np.generic | int | float | complex):
        return other
    return (
        operand(other) if isinstance(other, list | tuple) or hasattr(other, "__array__") else None
    )


def _binary(method: Callable[..., Any]) -> Callable[..., Any]:
    def apply(self: "Matrix", other: Any) -> Any:
        found = _argument(other)
        return NotImplemented if found is None else method(self, found)

    return apply


def _is_scalar(other: Any) -> bool:
    return not isinstance(other, Matrix) and np.ndim(other) == 0


def _no_out(out: Any) -> None:
    if out is not None:
        raise unsupported("`out` in a method of a sparse matrix", "Use the result instead.")


class Matrix(Storage):
    @property
    def is_array(self) -> bool:
        return isinstance(self.structure, sparse.sparray)

    def dense(self, array: Any) -> Any:
        return array if self.is_array else as_matrix(array)

    def as_scipy(self) -> Any:
        """Return SciPy's own matrix, with the values read."""
        if self.format in INCREMENTAL:
            return self.asformat("coo").as_scipy().asformat(self.format)
        matrix = with_data(self.structure, plain(self.values))
        if self.zeros is Zeros.DROPPED and not matrix.data.all():
            matrix = matrix.copy()
            matrix.eliminate_zeros()
        return matrix

    def arrays(self) -> list[Any]:
        return self._values._pieces if self.format in INCREMENTAL else [self.values]

    def show_storage(self) -> None:
        """Make sure that SciPy would store these very entries, before Python sees them."""
        if self.format in INCREMENTAL:
            raise unsupported(f"the storage of a {self.format} matrix", "Convert it with tocsr().")
        if self.format == "dia":
            self.structure = with_data(self.structure, np.ones(self._values.shape, bool))
        if self.zeros is not Zeros.STORED and not np.all(self.values != 0):
            if self.zeros is not Zeros.DROPPED or carries_gradient(self.values):
                raise unsupported(
                    "reading the storage of a sparse matrix from which SciPy may have dropped "
                    "zeros, whose derivatives need not be zero,",
                    "Use the matrix's methods and operators, or build it from (data, (row, col)), "
                    "which keeps zeros.",
                )
            kept = read(self.values != 0, outside_too=True)
            self.become(self.rearranged(lambda numbers: _only(numbers, kept)))
        self.zeros = Zeros.STORED

    def mapped(self, function: Callable[[Any], Any], *, is_linear: bool = False) -> "Matrix":
        """Apply a function that keeps zero to each value."""
        if self.format in INCREMENTAL:
            return (
                self.asformat("csr").mapped(function).asformat(self.format if is_linear else "csr")
            )
        source = self if is_linear else self.canonical()
        return Matrix(source.structure.copy(), function(source.values), self.zeros.after_change())

    # Moving entries.

    def __getitem__(self, index: Any) -> Any:
        index = constants(index)
        part = self.rearranged(lambda numbers: numbers[index])
        if type(part) is Matrix or (merged := self.without_duplicates()) is self:
            return part
        return merged[index]  # single elements are the sums of their duplicates

    def __iter__(self) -> Any:
        source = self if self.format in ("csr", *INCREMENTAL) else self.asformat("csr")
        return map(source.__getitem__, range(self.shape[0]))

    def _moved(self, name: str, *args: Any, **kwargs: Any) -> Any:
        if name == "tobsr" or name.startswith("get"):
            self = self.without_duplicates()
        elif name.startswith("to"):
            source = self.convertible(name[2:])
            if source is not self and source.format == name[2:]:
                return source
            self = source
        return self.rearranged(lambda numbers: getattr(numbers, name)(*args, **kwargs))

    T = property(lambda self: self._moved("transpose"))

    def _write(self, change: Callable[[Any, Any], None], value: Any, drops_zeros: bool) -> None:
        """Let SciPy store the numbers of new values, and then follow it."""
        if self.format in INCREMENTAL:
            pool, numbers = self._values, self.structure
        else:
            self.become(self if self.format == "coo" else self.without_duplicates())
            pool = Pool(self.dtype)
            numbers = self.numbered(pool).copy()
        if type(value) is Matrix or sparse.issparse(value):
            part = matrix_of(value).without_duplicates()
            new = part.numbered(pool)
            drops_zeros |= part.zeros is not Zeros.STORED or part.format == "dia"
        else:
            add = pool.add_nonzero if drops_zeros else pool.add
            new = add(operand(as_plain_shape(value)))[()]
        change(numbers, new)
        if self.format in INCREMENTAL:
            self.zeros = self.zeros if self.zeros is Zeros.DROPPED else Zeros.SOME_DROPPED
            return
        before = counting(1, self._values.shape)
        zeros = Zeros.SOME_DROPPED if drops_zeros else self.zeros.after_change()
        if numbers.data.shape == before.shape:
            changed = np.nonzero(numbers.data != before)
            store(self._values, changed, pool.take(numbers.data[changed]))
            self.structure, self.zeros = ones_like(numbers), zeros
        else:
            self.become(self.gathered(numbers, pool, zeros))

    def __setitem__(self, index: Any, value: Any) -> None:
        index = constants(index)
        drops_zeros = self.format not in COMPRESSED
        self._write(lambda numbers, new: numbers.__setitem__(index, new), value, drops_zeros)

    def setdiag(self, values: Any, k: int = 0) -> None:
        self._write(
            lambda numbers, new: numbers.setdiag(new, k), values, self.format in INCREMENTAL
        )

    def resize(self, *shape: Any) -> None:
        def resized(numbers: Any) -> Any:
            numbers = numbers.copy()
            numbers.resize(*shape)
            return numbers

        self.become(self.rearranged(resized))

    def canonical(self) -> "Matrix":
        """Sort the entries and add up duplicates. As in SciPy, the matrix then stays so."""
        if self.format not in ("coo", *COMPRESSED) or self.structure.has_canonical_format:
            return self
        structure = self.structure.copy()
        structure.sum_duplicates()
        result = self.summed(structure, *self.entries(), self.zeros)
        if not local.state.lazy:  # what a region records has no value outside it
            self.become(result)
        return result

    def sum_duplicates(self) -> None:
        self.become(self.canonical())

    def _deduped_data(self) -> Any:
        """SciPy's norm asks for this, and does not mind zeros."""
        return self.canonical().entries()[2]

    def sort_indices(self) -> None:
        if not self.structure.has_sorted_indices:
            self.become(self._moved("sorted_indices"))

    def eliminate_zeros(self) -> None:
        self.zeros = Zeros.SOME_DROPPED if self.format == "bsr" else Zeros.DROPPED

    def prune(self) -> None:
        """There is never spare room to free."""

    # Changing each value.

    def astype(self, dtype: Any, casting: Any = "unsafe", copy: bool = True) -> Any:
        if self.dtype == dtype:
            return self._moved("copy") if copy else self
        converted = self.mapped(lambda x: x.astype(dtype, casting=casting), is_linear=True)
        return converted.canonical()

    def asfptype(self) -> Any:
        return self.astype(np.promote_types(self.dtype, np.float32), copy=False)

    _asfptype = asfptype

    def conjugate(self, copy: bool = True) -> Any:
        if self.dtype.kind != "c":
            return self._moved("copy") if copy else self
        return self.mapped(np.conjugate, is_linear=True)

    conj = conjugate
    real = property(lambda self: self.mapped(np.real, is_linear=True))
    imag = property(lambda self: self.mapped(np.imag, is_linear=True))

    def getH(self) -> Any:
        return self.conjugate().T

    def __neg__(self) -> Any:
        source = self.asformat("csr") if self.format == "lil" else self
        negated = source.mapped(np.negative, is_linear=True)
        negated.zeros = source.zeros
        return negated

    def __abs__(self) -> Any:
        return self.mapped(np.absolute)

    def __round__(self, ndigits: int = 0) -> Any:
        return self.mapped(lambda x: np.round(x, ndigits))

    def power(self, n: Any, dtype: Any = None) -> Any:
        if not _is_scalar(n) or not n:
            raise NotImplementedError("the power of a sparse matrix must be a scalar other than 0")
        return self.mapped(lambda x: (x if dtype is None else cast(x, dtype)) ** n)

    def _scaled(self, factor: Any) -> Any:
        return self.mapped(lambda x: x * factor, is_linear=True)

    @_binary
    def __imul__(self, other: Any) -> Any:
        if not _is_scalar(other):
            return NotImplemented
        if self.format == "lil":
            self[:, :] = self._scaled(other)
        elif self.format == "dok":
            rows, columns, values = self.entries()
            self[(rows, columns)[-len(self.shape) :]] = values * other
        else:
            store(self._values, ..., (self.values * other).astype(self.dtype, casting="same_kind"))
            self.zeros = self.zeros.after_change()
        return self

    @_binary
    def __itruediv__(self, other: Any) -> Any:
        return self.__imul__(1.0 / other) if _is_scalar(other) else NotImplemented

    # Arithmetic.

    @_binary
    def __add__(self, other: Any) -> Any:
        if isinstance(other, Matrix):
            return algebra.add(self, other)
        if not _is_scalar(other):
            return self.dense(self.toarray() + np.broadcast_to(other, self.shape))
        if carries_gradient(other) or other != 0:
            raise NotImplementedError("adding a nonzero scalar to a sparse array is not supported")
        return self._moved("copy")

    __radd__ = __add__

    @_binary
    def __sub__(self, other: Any) -> Any:
        if isinstance(other, Matrix):
            return algebra.add(self, other, subtracts=True)
        return self + -(other.astype(np.int8) if getattr(other, "dtype", None) == "?" else other)

    @_binary
    def __rsub__(self, other: Any) -> Any:
        return other - self if isinstance(other, Matrix) else -self + other

    def _updated(self, name: str, other: Any) -> Any:
        """Only lil adds in place. For the other formats Python makes a new matrix."""
        if self.format != "lil":
            return NotImplemented
        self[:, :] = getattr(self, name)(other)
        return self

    __iadd__, __isub__ = partialmethod(_updated, "__add__"), partialmethod(_updated, "__sub__")

    @_binary
    def multiply(self, other: Any) -> Any:
        if isinstance(other, Matrix):
            return algebra.elementwise(np.multiply, self, other)
        return self._scaled(other) if _is_scalar(other) else algebra.times_dense(self, other)

    @_binary
    def __truediv__(self, other: Any) -> Any:
        if isinstance(other, Matrix):
            raise unsupported("dividing by a sparse matrix", "Multiply by its power(-1).")
        if _is_scalar(other) and np.can_cast(self.dtype, np.float64):
            return self.astype(np.float64, copy=False)._scaled(1 / other)
        return self.multiply(1 / other)

    def _extreme(self, ufunc: Any, other: Any) -> Any:
        other = _argument(other)
        if isinstance(other, Matrix):
            return algebra.elementwise(ufunc, self, other)
        if not _is_scalar(other):
            return self.dense(ufunc(self.toarray(), other))
        if carries_gradient(other) or ufunc(0, other) != 0:
            raise unsupported(f"a {ufunc.__name__} that can fill a sparse matrix", "Use toarray().")
        result = self.merged("csc" if self.format == "csc" else "csr").mapped(
            lambda x: ufunc(x, other)
        )
        result.zeros = Zeros.DROPPED
        return result

    maximum, minimum = partialmethod(_extreme, np.maximum), partialmethod(_extreme, np.minimum)

    def _matmul(self, other: Any, reflected: bool) -> Any:
        found = _argument(other)
        if found is None:
            return NotImplemented
        if _is_scalar(found):
            raise ValueError("Scalar operands are not allowed, use '*' instead")
        if len(self.shape) == 1:
            vector = self.toarray()
            if isinstance(found, Matrix):
                raise unsupported("a sparse vector times a sparse matrix", "Use toarray() on it.")
            return found @ vector if reflected else vector @ found
        if isinstance(found, Matrix):
            if len(found.shape) == 1:
                raise unsupported("a sparse matrix times a sparse vector", "Use toarray() on it.")
            return algebra.matmul(found, self) if reflected else algebra.matmul(self, found)
        result = algebra.matmul_dense(self, found.T if reflected else found, reflected)
        result = result.T if reflected else result
        return self.dense(result) if isinstance(other, np.matrix) else result

    __matmul__ = partialmethod(_matmul, reflected=False)
    __rmatmul__ = partialmethod(_matmul, reflected=True)

    def dot(self, other: Any) -> Any:
        return self.multiply(other) if _is_scalar(_argument(other)) else self.__matmul__(other)

    def __mul__(self, other: Any) -> Any:
        return self.multiply(other) if self.is_array else self.dot(other)

    def __rmul__(self, other: Any) -> Any:
        is_elementwise = self.is_array or _is_scalar(_argument(other))
        return self.multiply(other) if is_elementwise else self.__rmatmul__(other)

    def __pow__(self, n: Any) -> Any:
        if self.is_array:
            return self.power(n)
        if self.shape[0] != self.shape[1] or (n := operator.index(n)) < 0:
            raise ValueError("a matrix power needs a square matrix and an exponent of 0 or more")
        if n < 2:
            return self._moved("copy") if n else sparse.eye_array(self.shape[0], dtype=self.dtype)
        half = self ** (n // 2)
        return algebra.matmul(algebra.matmul(self, half) if n % 2 else half, half)

    # Dense results.

    def toarray(self, order: Any = None, out: Any = None) -> Any:
        _no_out(out)
        rows, columns, values = self.entries()
        places = rows.astype(np.intp) * self.shape[-1] + columns
        array = summed_at(prod(self.shape), places, values).reshape(self.shape)
        return np.copy(array, order="F") if (order or "CF"[self.format == "csc"]) == "F" else array

    def todense(self, order: Any = None, out: Any = None) -> Any:
        return self.dense(self.toarray(order, out))

    def diagonal(self, k: int = 0) -> Any:
        rows, columns, values = self.entries()
        on_it = np.flatnonzero(columns - rows == k)
        length = max(0, min(self.shape[0] + min(k, 0), self.shape[1] - max(k, 0)))
        return summed_at(length, np.minimum(rows, columns)[on_it], values[on_it])

    def trace(self, offset: int = 0) -> Any:
        return np.sum(self.diagonal(offset))

    def sum(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        _no_out(out)
        *indices, values = self.entries()
        axes = np.lib.array_utils.normalize_axis_tuple(
            () if axis is None else axis, len(self.shape)
        )
        if len(axes) != 1 or len(self.shape) == 1:
            return np.sum(values, dtype=dtype)
        values = cast(values, dtype or np.sum(np.zeros(0, self.dtype)).dtype)
        sums = summed_at(self.shape[1 - axes[0]], indices[1 - axes[0]], values)
        return sums if self.is_array else as_matrix(np.expand_dims(sums, axes[0]))

    def mean(self, axis: Any = None, dtype: Any = None, out: Any = None) -> Any:
        total = self.sum(axis, None, out)
        means = total / (prod(self.shape) // total.size)
        return means if dtype is None else means.astype(dtype)

    def _fold(self, fold: Any, axis: Any = None, out: Any = None, *, explicit: bool = False) -> Any:
        _no_out(out)
        if axis is not None or explicit:
            raise unsupported(f"a sparse {fold.__name__} with these options", "Leave them out.")
        values = self.without_duplicates().entries()[2]
        is_full = len(values) == prod(self.shape)
        return fold(values if is_full else np.concatenate([values, np.zeros(1, self.dtype)]))

    max, min = partialmethod(_fold, np.max), partialmethod(_fold, np.min)

    # Questions whose answers have no gradient, and are guarded.

    def _nonzeros(self, *, add_duplicates: bool = False) -> Any:
        source = self.without_duplicates() if add_duplicates else self
        source = source.asformat("csr") if self.format in INCREMENTAL else source
        kept = read(source.values != 0, outside_too=True)
        return with_data(source.structure, source.structure.data & kept).copy()

    def nonzero(self) -> Any:
        return self._nonzeros().nonzero()

    def count_nonzero(self, *args: Any, **kwargs: Any) -> Any:
        return self._nonzeros(add_duplicates=True).count_nonzero(*args, **kwargs)

    def getnnz(self, axis: Any = None) -> Any:
        if self.zeros is Zeros.DROPPED:
            return _only(self._nonzeros(), True)._getnnz(axis)
        if self.zeros is Zeros.SOME_DROPPED:
            self.asformat("coo" if self.format in INCREMENTAL else None).show_storage()
        return self.structure._getnnz(axis)

    nnz = size = property(lambda self: self.getnnz())

    def _compared(self, name: str, other: Any) -> Any:
        other = matrix_of(other).as_scipy() if sparse.issparse(other) else as_plain_shape(other)
        return getattr(self.as_scipy(), name)(constants(other))

    def __bool__(self) -> bool:
        return bool(self.as_scipy())

    def __len__(self) -> int:
        raise TypeError("sparse array length is ambiguous; use getnnz() or shape[0]")

    def __repr__(self) -> str:
        return f"<{type(self.structure).__name__} of {self.dtype} nodes, with shape {self.shape}>"


def _only(matrix: Any, kept: Any) -> Any:
    matrix = with_data(matrix, matrix.data * kept).copy()
    matrix.eliminate_zeros()
    return matrix


for _name in *(f"to{format}" for format in _FORMATS), "transpose", "reshape", "copy":
    setattr(Matrix, _name, partialmethod(Matrix._moved, _name))
for _name in "sorted_indices", "getrow", "getcol":
    setattr(Matrix, _name, partialmethod(Matrix._moved, _name))
for _name in _KEEP_ZERO.split():
    setattr(Matrix, _name, partialmethod(Matrix.mapped, getattr(np, _name)))
for _name in _COMPARISONS:
    setattr(Matrix, f"__{_name}__", partialmethod(Matrix._compared, f"__{_name}__"))
