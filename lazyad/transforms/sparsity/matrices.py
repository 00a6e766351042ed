"""The SciPy matrices in which sparse Jacobians are handed back."""

from collections.abc import Callable
from copy import copy
from typing import Any
from weakref import WeakValueDictionary

import numpy as np

from lazyad.frontend import scoped
from lazyad.graph.handles import ArrayNode
from lazyad.graph.state import local
from lazyad.transforms.sparsity.patterns import Pattern

#: By id, the Jacobians that a trace has found to be constant, and which so hold no node.
_staged: WeakValueDictionary[int, Any] = WeakValueDictionary()


def is_compressed(item: Any) -> bool:
    """Tell whether this is a CSR or a CSC matrix, which may hold nodes."""
    is_scipys = item.__class__.__module__.startswith("scipy.sparse.")
    return is_scipys and getattr(item, "format", None) in ("csr", "csc")


def is_traced_matrix(item: Any) -> bool:
    """Tell whether this is such a matrix, and is known to have been made by the traced call."""
    return is_compressed(item) and (isinstance(item.data, ArrayNode) or id(item) in _staged)


def maker_of(matrix: Any) -> Callable[[Any], Any]:
    """Return a function from entries to a new matrix that is laid out as this one is."""
    indices, indptr = np.array(matrix.indices), np.array(matrix.indptr)
    form = matrix.__class__((np.zeros(len(indices), bool), indices, indptr), shape=matrix.shape)

    def make(entries: Any) -> Any:
        made = copy(form)  # the constructor would check the indices again
        made.data, made.indices, made.indptr = entries, indices.copy(), indptr.copy()
        return made

    return make


def as_matrix(entries: Any, pattern: Pattern) -> Any:
    """Return a CSR array with indices of its own. It holds nodes if the entries are one."""
    from scipy.sparse import csr_array  # importing lazyad does not load SciPy

    dtype = np.int32 if max(len(pattern.indices), *pattern.shape) < 2**31 else np.int64
    parts = entries, pattern.indices.astype(dtype), pattern.indptr.astype(dtype)
    if isinstance(entries, ArrayNode):
        return scoped(csr_array, frees_dead=False)(parts, shape=pattern.shape)
    matrix = csr_array(parts, shape=pattern.shape)
    if (scope := local.state.scope) and scope.is_staging:
        _staged[id(matrix)] = matrix
    return matrix
