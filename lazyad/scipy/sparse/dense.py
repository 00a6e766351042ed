"""np.matrix, which the sparse matrix classes return, for nodes.

It differs from an array in `*`, in `**` and in keeping two axes, so a bare node would be wrong.
"""

from collections.abc import Callable
from typing import Any

import numpy as np

from lazyad.frontend import live
from lazyad.graph.handles import ArrayNode
from lazyad.ops.declare import unsupported

_REMEDY = "Convert it with np.asarray or .A, or use SciPy's sparse arrays, such as csr_array."
_GIVE_ARRAYS = {np.ravel, np.shape, np.ndim, np.size, np.diag, np.diagonal, np.trace, np.linalg.det}
_GIVE_ARRAYS |= {np.linalg.slogdet, np.linalg.norm, np.linalg.eigvals, np.linalg.eigvalsh}
#: Their result is a matrix if their last argument is one.
_GIVE_LAST_CLASS = {np.linalg.solve, np.linalg.inv, np.linalg.cholesky}
_ALONG_AN_AXIS = "sum", "mean", "max", "min", "prod", "std", "var"


def as_matrix(array: Any) -> Any:
    return (
        DenseMatrix(np.atleast_2d(array))
        if isinstance(array, ArrayNode)
        else np.asarray(array).view(np.matrix)
    )


def as_plain_shape(data: Any) -> Any:
    """Return what an np.matrix holds as an array, and anything else as it is."""
    if type(data) is DenseMatrix:
        return data.A
    return live(np.asarray(data) if isinstance(data, np.matrix) else data)


def _on_array(name: str) -> Callable[..., Any]:
    return lambda self, *args, **kwargs: as_matrix(getattr(self.A, name)(*args, **kwargs))


class DenseMatrix(np.lib.mixins.NDArrayOperatorsMixin):
    __class__ = np.matrix  # type: ignore[assignment]

    def __init__(self, array: Any) -> None:
        if array.ndim != 2:
            raise ValueError("shape too large to be a matrix.")
        self.A = array

    base = None
    A1 = property(lambda self: self.A.ravel())
    T = property(lambda self: as_matrix(self.A.T))
    real = property(lambda self: as_matrix(self.A.real))
    imag = property(lambda self: as_matrix(self.A.imag))
    astype, conj, conjugate, copy = map(_on_array, ("astype", "conj", "conjugate", "copy"))
    diagonal, flatten, ravel = map(_on_array, ("diagonal", "flatten", "ravel"))
    reshape, squeeze, trace = map(_on_array, ("reshape", "squeeze", "trace"))
    transpose = _on_array("transpose")

    def _lazyad_array(self) -> Any:
        return self.A

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        return self.A.__array__(dtype, copy)

    def __getattr__(self, name: str) -> Any:
        if name in ("shape", "ndim", "size", "dtype", "item", "tolist", "flat"):
            return getattr(self.A, name)
        if name in _ALONG_AN_AXIS:
            fold = getattr(self.A, name)
            return lambda axis=None, **options: (
                fold(**options) if axis is None else as_matrix(fold(axis, keepdims=True, **options))
            )
        if name.startswith("_") or not hasattr(np.matrix, name):
            raise AttributeError(f"'matrix' object has no attribute {name!r}")
        raise unsupported(f"np.matrix.{name}", _REMEDY)

    def __len__(self) -> int:
        return len(self.A)

    def __bool__(self) -> bool:
        return bool(self.A)

    def __iter__(self) -> Any:
        return map(as_matrix, self.A)

    def __getitem__(self, index: Any) -> Any:
        part = self.A[index]
        is_column = isinstance(index, tuple) and len(index) > 1 and np.isscalar(index[1])
        return (
            as_matrix(part[:, None] if is_column and part.ndim == 1 else part)
            if part.ndim
            else part
        )

    def __setitem__(self, index: Any, value: Any) -> None:
        self.A[index] = as_plain_shape(value)

    def __mul__(self, other: Any) -> Any:
        if hasattr(other, "tocoo"):
            return other.__rmatmul__(self) if hasattr(other, "getH") else other.__rmul__(self)
        return self.dot(other)

    def __rmul__(self, other: Any) -> Any:
        return as_matrix(np.dot(as_plain_shape(other), self.A))

    def __imul__(self, other: Any) -> Any:
        self[:] = self * other
        return self

    def dot(self, other: Any) -> Any:
        other = as_plain_shape(other)
        return as_matrix(np.dot(self.A, np.atleast_2d(other) if np.ndim(other) else other))

    def __pow__(self, n: Any) -> Any:
        return as_matrix(np.linalg.matrix_power(self.A, n))

    def __ipow__(self, n: Any) -> Any:
        self[:] = self**n
        return self

    def __array_ufunc__(self, ufunc: Any, method: str, *inputs: Any, **options: Any) -> Any:
        if method != "__call__" or ufunc.nout != 1:
            raise unsupported(f"{ufunc.__name__}.{method} of an np.matrix", _REMEDY)
        out = options.pop("out", (None,))[0]
        result = ufunc(*map(as_plain_shape, inputs), **options)
        if out is None:
            return as_matrix(result) if hasattr(result, "shape") else result
        out[...] = result
        return out

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> Any:
        if function in _GIVE_ARRAYS or function in _GIVE_LAST_CLASS:
            result = function(*map(as_plain_shape, args), **kwargs)
            is_matrix = function in _GIVE_LAST_CLASS and isinstance(args[-1], np.matrix)
            return as_matrix(result) if is_matrix else result
        if function.__name__ in (*_ALONG_AN_AXIS, "reshape", "squeeze", "transpose", "dot"):
            return getattr(DenseMatrix(as_plain_shape(args[0])), function.__name__)(
                *args[1:], **kwargs
            )
        raise unsupported(f"numpy.{function.__name__} of an np.matrix", _REMEDY)

    def __repr__(self) -> str:
        return f"matrix({self.A!r})"
