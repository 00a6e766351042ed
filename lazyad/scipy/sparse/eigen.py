"""eigsh. An eigenvalue's gradient costs no solve, and an eigenvector's costs one sparse solve.

That solve is Nelson's: A - wM is singular along the eigenvector, so the equation and the unknown at
the vector's largest entry are left out, which keeps the matrix sparse.
"""

from functools import partial
from inspect import signature
from typing import Any

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from lazyad.dispatch.replacements import replaces
from lazyad.errors import Location, SolverError, located, user_location
from lazyad.frontend.foreign import call_as_it_is
from lazyad.graph.arrays import conjugated
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, unpack
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import always, like_first, primitive, unsupported
from lazyad.scipy.cores import operand
from lazyad.scipy.sparse.direct import SOLVE, System, as_sparse
from lazyad.scipy.sparse.iterative import depends_on_nodes, is_operator, keep_uncompiled
from lazyad.scipy.sparse.matrices import constants
from lazyad.scipy.sparse.products import Pattern, coordinates, product, sampled

# A solution this close to the reciprocal of the rounding error comes from a repeated eigenvalue.
_MARGIN = 1e3
_NO_DERIVATIVE = "an eigenvector has no derivative here, since its eigenvalue is repeated"


class Pencil:
    """The patterns of A and M, and how ARPACK is to be run."""

    def __init__(self, patterns: list[Pattern], is_generalised: bool, options: Any) -> None:
        self.patterns, self.is_generalised, self.options = patterns, is_generalised, options
        self.location = user_location()


def sparse_eigh(a: Any, m: Any, start: Any, shift: Any, *, pencil: Pencil) -> Any:
    A, M = (pattern.matrix(values) for pattern, values in zip(pencil.patterns, (a, m)))
    if shift.size or pencil.is_generalised:  # SciPy factorises these
        A, M = A.tocsc(copy=True), M.tocsc(copy=True)
    sigma = shift.item() if shift.size else None
    M = M if pencil.is_generalised else None
    run = partial(linalg.eigsh, A, M=M, sigma=sigma, v0=start, **pencil.options)
    w, v = run(return_eigenvectors=True)
    if pencil.options.get("return_eigenvectors", True):
        return w, v
    # The rule needs the vectors, but without them ARPACK gives the values in another order.
    if a.dtype.kind == "c":
        order = np.argsort(w)[np.argsort(np.argsort(run()))]
    else:
        which = pencil.options.get("which", "LM") if sigma is None else "LA"
        order = np.argsort({"LM": abs(w), "SM": -abs(w), "SA": -w}.get(which, w), kind="stable")
    return w[order], v[:, order]


class _Deflated(System):
    """Solves with A - wM less one row and column, and refuses if that is singular too."""

    def solve(self, values: Any, b: Any, transposed: bool) -> Any:
        if not b.any():  # the vector is not used
            return np.zeros_like(b)
        try:
            x = super().solve(values, b, transposed)
        except RuntimeError:
            raise _repeated(self.location) from None
        finally:
            self._latest = None  # k factorisations would take k times the memory
        noise = np.finfo(x.dtype).eps * np.max(np.abs(values)) * np.max(np.abs(x))
        if _MARGIN * noise > np.max(np.abs(b)):
            raise _repeated(self.location)
        return x


def _repeated(location: Location) -> SolverError:
    return SolverError(
        located(_NO_DERIVATIVE, "Use eigenvalues only, or break the symmetry.", location)
    )


def _vector_adjoints(g: Any, w: Any, v: Any, duals: Any, a: Any, m: Any, pencil: Pencil) -> Any:
    """Apply the transposed pseudo-inverse of A - wM to each vector's cotangent."""
    size, (of_a, of_m) = len(v), pencil.patterns
    *first, in_a = coordinates(of_a.structure)
    *second, in_m = coordinates(of_m.structure)
    a, m_entries = (x if k is None else x.reshape(-1)[k] for x, k in ((a, in_a), (m, in_m)))
    rows, columns = (np.concatenate([*pair, np.arange(size)]) for pair in zip(first, second))
    pattern = Pattern(sparse.coo_array((np.ones(len(rows), bool), (rows, columns)), (size, size)))
    system = _Deflated(pattern, linalg.splu, {}, False)
    system.location, adjoints = pencil.location, []
    right = g - product(m, duals, of_m, True) * np.sum(g * v, 0)
    for k in range(len(w)):
        is_pivot = np.arange(size) == np.argmax(np.abs(v[:, k]))
        crosses = is_pivot[rows] | is_pivot[columns]
        entries = np.concatenate([a, -w[k] * m_entries])
        pivot = np.where(is_pivot, np.max(np.abs(a)), 0)
        values = cast(
            np.concatenate([np.where(crosses[: len(entries)], 0, entries), pivot]), v.dtype
        )
        b = np.where(is_pivot, 0, right[:, k])
        adjoints.append(call(SOLVE, values, b, system=system, transposed=True, if_singular="raise"))
    found = np.stack(adjoints, 1)
    return found - duals * np.sum(found * product(m, v, of_m), 0)


def _duals(v: Any, m: Any, pencil: Pencil) -> Any:
    # ARPACK's complex vectors, and those of its buckling mode, do not have unit length under M.
    return conjugated(v) / np.sum(conjugated(v) * product(m, v, pencil.patterns[1]), 0)


def _on_patterns(wanted: Any, for_a: Any, for_m: Any, v: Any, pencil: Pencil) -> Any:
    sides = zip(wanted[2:], (for_a, for_m), pencil.patterns, strict=True)
    return None, None, *(sampled(left, v, pattern) if w else None for w, left, pattern in sides)


def _values_rule(wanted: Any, g: Any, w: Any, *inputs: Any, pencil: Pencil) -> Any:
    v = call(VECTORS, *inputs, pencil=pencil)
    left = _duals(v, inputs[3], pencil) * g
    return _on_patterns(wanted, left, -left * w, v, pencil)


def _vectors_rule(wanted: Any, g: Any, v: Any, *inputs: Any, pencil: Pencil) -> Any:
    if pencil.is_generalised and (v.dtype.kind == "c" or pencil.options.get("mode") == "buckling"):
        raise unsupported("the derivative of these eigenvectors", "Use the eigenvalues only.")
    w, duals = call(VALUES, *inputs, pencil=pencil), _duals(v, inputs[3], pencil)
    left = _vector_adjoints(g, w, v, duals, inputs[2], inputs[3], pencil)
    return _on_patterns(wanted, -left, left * w - duals * np.real(np.sum(g * v, 0)) / 2, v, pencil)


def _infer(a: Node, m: Node, start: Node, shift: Node, pencil: Pencil) -> tuple[Any, Any]:
    k, real = pencil.options["k"], np.finfo(a.dtype).dtype
    return [(k,), (*start.shape, k)], [real, a.dtype]


def eigenvalues(w: Any, v: Any, a: Any, m: Any, *, pencil: Pencil) -> Any:
    return w.copy()


def eigenvectors(w: Any, v: Any, a: Any, m: Any, *, pencil: Pencil) -> Any:
    return v.copy()


#: It passes no gradient. Each of the two ops below gives one of its results a derivative, so that
#: forward mode does not pay for the vectors' where only the values are asked for.
EIGSH: Operator = primitive(sparse_eigh, "numpy", _infer, can_raise=always)
VALUES: Operator = primitive(eigenvalues, "numpy", like_first, region_rule=_values_rule)
VECTORS: Operator = primitive(
    eigenvectors, "numpy", lambda w, v, *_, **__: (v.shape, v.dtype), region_rule=_vectors_rule
)


@replaces(linalg.eigsh)
def eigsh(*args: Any, **kwargs: Any) -> Any:
    if not any(map(depends_on_nodes, (*args, *kwargs.values()))):
        return call_as_it_is(linalg.eigsh, args, kwargs)
    options = {"k": 6, **signature(linalg.eigsh).bind(*args, **kwargs).arguments}
    A, M, sigma, v0, rng = (options.pop(name, None) for name in ("A", "M", "sigma", "v0", "rng"))
    if any(map(is_operator, (A, M))) or any(options.get(n) is not None for n in ("Minv", "OPinv")):
        raise unsupported("eigsh with a LinearOperator, Minv or OPinv", "Pass sparse matrices.")
    a, wants_vectors = as_sparse(A).asfptype(), options.get("return_eigenvectors", True)
    size = a.shape[0]
    if options["k"] >= size - (a.dtype.kind == "c"):
        raise unsupported("eigsh of nearly all eigenvalues", "Use scipy.linalg.eigh on an array.")
    m = as_sparse(sparse.eye_array(size, dtype=a.dtype, format="csr") if M is None else M)
    if v0 is None:  # a fixed start makes the vectors' signs repeat when they are computed again
        if isinstance(rng, np.random.Generator):
            keep_uncompiled("eigsh draws from a random generator")
        v0 = np.random.default_rng(0 if rng is None else rng).uniform(-1, 1, size)
    (of_a, a_values), (of_m, m_values) = a.operand(), m.astype(a.dtype, copy=False).operand()
    pencil = Pencil([of_a, of_m], M is not None, constants(options))
    start, shift = cast(operand(v0), a.dtype), operand([] if sigma is None else [sigma])
    found = (
        *unpack(call(EIGSH, a_values, m_values, start, shift, pencil=pencil)),
        a_values,
        m_values,
    )
    w = call(VALUES, *found, pencil=pencil)
    return (w, call(VECTORS, *found, pencil=pencil)) if wants_vectors else w
