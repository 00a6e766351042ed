"""What the user holds of a sparse matrix of nodes.

A `SparseNode` passes for SciPy's class and forwards to a `Matrix`. One of SciPy's own objects turns
into a `SparseNode` when a node is stored in it, and turns back when it is next used outside a scope
and no longer depends on anything.
"""

from collections.abc import Callable
from functools import cache, partialmethod
from types import FunctionType
from typing import Any

import numpy as np
from scipy import sparse

from lazyad.frontend.session import session
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import ledger
from lazyad.graph.state import local
from lazyad.ops.declare import unsupported
from lazyad.scipy.cores import operand, varies
from lazyad.scipy.sparse.dense import DenseMatrix
from lazyad.scipy.sparse.matrices import Matrix, constants, matrix_of
from lazyad.scipy.sparse.products import with_data

_INDICES = "indices", "indptr", "row", "col", "coords", "offsets"
_FLAGS = "has_sorted_indices", "has_canonical_format", "maxprint"
_OF_STRUCTURE = *_FLAGS, "ndim", "blocksize", "get_shape", "getformat", "check_format"
_OF_DICT = "keys values items get pop popitem setdefault update clear __contains__"
_set_class = vars(object)["__class__"].__set__
#: What a `Matrix` does of SciPy's interface.
METHODS = {"asformat"} | {
    name
    for name, member in vars(Matrix).items()
    if isinstance(member, FunctionType | property | partialmethod)
    and name in dir(sparse.csr_matrix)
}
MUTATORS = {"__setitem__", "__imul__", "__itruediv__", "__iadd__", "__isub__", "setdiag", "resize"}
MUTATORS |= {"sum_duplicates", "sort_indices", "eliminate_zeros"}


def note_change() -> None:
    """A matrix is Python's state, which a loop that is recorded once would not change."""
    if session.interpreter is not None:
        session.interpreter.give_up("it changes a sparse matrix")


class SparseNode:
    """A sparse matrix whose entries are nodes."""

    __array_priority__ = sparse.csr_array.__array_priority__
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, matrix: Matrix) -> None:
        vars(self)["_matrix"] = matrix

    @property  # type: ignore[misc]
    def __class__(self) -> Any:
        return type(self if _has_settled(self) else self._matrix.structure)

    def __getattr__(self, name: str) -> Any:
        if name == "_matrix":
            raise AttributeError(name)
        if _has_settled(self):
            return getattr(self, name)
        matrix = self._matrix
        if name in ("shape", "dtype", "format"):
            return getattr(matrix, name)
        found = getattr(matrix.structure, name)  # raises for what this class lacks
        if name in ("data", *_INDICES):
            matrix.show_storage()
            return matrix._values if name == "data" else getattr(matrix.structure, name)
        if name in _OF_STRUCTURE or name.endswith(("_container", "_as_2d")):
            return found
        if name not in METHODS:
            what = f"{type(matrix.structure).__name__}.{name}"
            if callable(found) and not name.startswith("__"):
                return _refused(what)
            raise AttributeError(name) if name.startswith("__") else unsupported(what)
        if isinstance(getattr(Matrix, name), property):
            return exported(getattr(matrix, name))
        return lambda *args, **kwargs: invoke(self, name, args, kwargs)

    def __setattr__(self, name: str, value: Any) -> None:
        if _has_settled(self):
            return object.__setattr__(self, name, value)
        note_change()
        matrix: Matrix = self._matrix
        if name in ("data", *_INDICES):
            matrix.show_storage()
        elif name not in _FLAGS:
            raise unsupported(f"setting .{name} of a sparse matrix", "Build a new matrix.")
        if name != "data":
            return setattr(matrix.structure, name, constants(value))
        value = value if type(value) is np.ndarray else operand(value)
        structure = with_data(matrix.structure, np.ones(value.shape, bool))
        matrix.become(Matrix(structure, value))

    def __copy__(self) -> Any:
        twin = Matrix(self._matrix.structure, self._matrix._values)
        twin.become(self._matrix)
        return exported(twin)

    def __deepcopy__(self, memo: Any) -> Any:
        return self.copy()

    def __reduce_ex__(self, protocol: Any) -> Any:
        if not _has_settled(self):
            raise unsupported("pickling a sparse matrix", "Pickle it after the transform.")
        return self.__reduce_ex__(protocol)


def _forward(name: str) -> Callable[..., Any]:
    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        if _has_settled(self):
            return getattr(self, name)(*args, **kwargs)
        return invoke(self, name, args, kwargs)

    return method


def _refused(what: str) -> Callable[..., Any]:
    def refuse(*_: Any, **__: Any) -> Any:
        raise unsupported(what, "Use the matrix's other methods, or its toarray().")

    return refuse


@cache
def _holder_class(kind: Any) -> Any:
    """Return a `SparseNode` that lies in memory as `kind` does, so that each can be the other."""
    while kind.__dictoffset__:
        kind = kind.__base__
    members = {k: v for k, v in vars(SparseNode).items() if k not in ("__dict__", "__weakref__")}
    members |= {name: _refused(f"dok.{name}") for name in _OF_DICT.split() if kind is dict}
    members |= {name: _forward(name) for name in METHODS if name[0] == "_" or name == "copy"}
    return type(kind)(SparseNode.__name__, (kind,), members)


def is_node_matrix(item: Any) -> bool:
    return getattr(type(item), "__getattr__", None) is SparseNode.__getattr__


def involves_node(item: Any) -> bool:
    """Tell whether there is a node in an argument, which may be or hold sparse matrices."""
    if type(item) in (list, tuple):
        return any(map(involves_node, item))
    if is_node_matrix(item) or type(item) is DenseMatrix:
        return True
    if type(item) is np.ndarray and item.dtype == object:
        return any(map(involves_node, item.flat))
    return varies(getattr(item, "data", None) if sparse.issparse(item) else item)


def exported(result: Any) -> Any:
    """Return a result as the user is to hold it."""
    if type(result) is not Matrix:
        return result
    if not any(isinstance(array, ArrayNode) for array in result.arrays()):
        return result.as_scipy()
    return _holder_class(result.structure.__class__)(result)


def invoke(holder: Any, name: str, args: Any, kwargs: Any) -> Any:
    """Call a method of a sparse matrix, which may be one of SciPy's own."""
    if name in MUTATORS:
        note_change()
    matrix = matrix_of(holder)
    result = getattr(matrix, name)(*args, **kwargs)
    if name == "__iter__":
        return map(exported, result)
    is_changed = result is None or (name in MUTATORS and result is matrix)
    if is_changed and not is_node_matrix(holder):
        matrix._original = None
        vars(holder).clear()
        if isinstance(holder, dict):
            dict.clear(holder)
        _set_class(holder, _holder_class(holder.__class__))
        vars(holder)["_matrix"] = matrix
    return holder if result is matrix else exported(result)


def _has_settled(holder: Any) -> bool:
    """Turn a matrix that has outlived its graph into SciPy's own, and tell whether it has."""
    if local.state.scope is not None:
        return False
    nodes = [array.node for array in holder._matrix.arrays() if isinstance(array, ArrayNode)]
    if any(node.sources & ledger.live for node in nodes):
        return False
    matrix = holder._matrix.as_scipy()
    vars(holder).clear()
    _set_class(holder, type(matrix))
    vars(holder).update(vars(matrix))
    return True
