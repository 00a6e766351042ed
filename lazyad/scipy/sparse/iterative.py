"""Krylov solvers. The gradient is the solution's: one more solve, with the transposed operator.

A solve is a region that owns two subgraphs, the operator and the preconditioner, whether those are
matrices or the user's functions. SciPy's own method runs them on plain arrays. What the operator
captures gets a gradient, and what the preconditioner captures gets none, as the solution does not
depend on it.
"""

from collections.abc import Callable, Sequence
from functools import partial
from inspect import signature
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse
from scipy.sparse import linalg

from lazyad.dispatch.replacements import replaces
from lazyad.errors import LazyadError, Location, SolverError, located, user_location
from lazyad.frontend import routed
from lazyad.frontend.foreign import call_as_it_is
from lazyad.frontend.session import session
from lazyad.graph.arrays import conjugated
from lazyad.graph.cache import cached_output
from lazyad.graph.gradients import zeros_for
from lazyad.graph.handles import ArrayNode
from lazyad.graph.ledger import ledger
from lazyad.graph.nodes import Node
from lazyad.graph.operators import Operator
from lazyad.graph.record import call, read, unpack
from lazyad.graph.state import local, modes
from lazyad.graph.subgraphs import Form, Recording, Subgraph, staged
from lazyad.graph.sweep import sweep
from lazyad.ops.arithmetic import cast
from lazyad.ops.declare import primitive, unsupported
from lazyad.ops.gradient_free import carries_gradient
from lazyad.scipy.cores import operand
from lazyad.scipy.sparse.algebra import matmul_dense
from lazyad.scipy.sparse.dense import as_plain_shape
from lazyad.scipy.sparse.holders import involves_node
from lazyad.scipy.sparse.matrices import constants, matrix_of
from lazyad.scipy.sparse.products import scipy_kernels

Function = Callable[..., Any]
_METHODS = "cg", "gmres", "bicg", "bicgstab", "cgs", "minres", "qmr", "tfqmr", "lgmres", "gcrotmk"
_FOR_HERMITIAN = linalg.cg, linalg.minres
#: Their values are iterates or leftovers of the iteration, which have no gradient.
_REFUSED = "callback", "outer_v", "CU", "M1", "M2"
#: However loose an absolute tolerance is for the solution, a derivative gets SciPy's default.
_LOOSEST = 1e-5


def pullback(subgraph: Subgraph, wanted: Sequence[bool]) -> Subgraph:
    """Return a subgraph from the parameters and a cotangent to the wanted parameters' gradients."""
    with modes(allowed=0), scipy_kernels(), Recording() as recording:
        *parameters, seed = map(recording.parameter, (*subgraph.parameters, *subgraph.results))
        ends = [parameter.node for parameter in parameters]
        for end, is_wanted in zip(ends, wanted, strict=True):
            end.active *= is_wanted
        (result,) = subgraph.inline(*parameters)
        seeds = {result.node: conjugated(seed)} if isinstance(result, ArrayNode) else {}
        found = sweep(seeds, recording.level.bit, on_nodes=True, stop_at=set(ends))
        results = [
            conjugated(found[end]) if end in found else zeros_for(end)
            for end, is_wanted in zip(ends, wanted, strict=True)
            if is_wanted
        ]
        results = [result.node if isinstance(result, ArrayNode) else result for result in results]
    return _closed(recording, [*ends, seed.node], results)


def _closed(recording: Recording, parameters: list[Node], results: list[Any]) -> Subgraph:
    """Close a recording that captures only constants, which become literals."""
    captured = recording.captured(parameters, results)
    inner = recording.close([*parameters, *captured], results)
    literals = [*map(cached_output, captured), *inner.literals]
    forms = inner.parameters[: len(parameters)]
    return Subgraph(forms, literals, inner.calls, inner.outputs, inner.results)


class Linear(NamedTuple):
    """A linear map: a subgraph of a vector and then of some captured arrays, or foreign code."""

    subgraph: Subgraph | None
    captures: int = 0
    foreign: Any = None

    def products(self, captured: Sequence[Any]) -> tuple[Function, Function]:
        """Return the products with the map and with its transpose, on plain arrays."""
        if (subgraph := self.subgraph) is None:
            foreign = self.foreign
            return (
                lambda x: _plain_result(foreign.matvec(x)),
                lambda x: np.conjugate(_plain_result(foreign.rmatvec(np.conjugate(x)))),
            )
        transposes: list[Subgraph] = []

        def transposed(x: Any) -> Any:
            if not transposes:
                transposes.append(pullback(subgraph, [True] + [False] * self.captures))
            return transposes[0].run(x, *captured, x)[0]

        return lambda x: subgraph.run(x, *captured)[0], transposed


def _plain_result(result: Any) -> Any:
    return cached_output(result.node) if isinstance(result, ArrayNode) else result


class Problem(NamedTuple):
    method: Any
    options: tuple[tuple[str, Any], ...]
    operator: Linear
    preconditioner: Linear | None
    location: Location
    transposed: bool = False
    #: It is solved for a derivative, where the user cannot look at `info`.
    is_derivative: bool = False

    def as_scipy(self, linear: Linear, captured: Sequence[Any], b: Any) -> Any:
        forward, transposed = linear.products(captured)
        if self.method in _FOR_HERMITIAN:
            transposed = partial(_conjugate_of, forward)
        if self.transposed:
            forward, transposed = transposed, forward
        adjoint = partial(_conjugate_of, transposed)
        return linalg.LinearOperator((len(b), len(b)), forward, adjoint, dtype=b.dtype)

    def failure(self, what: str, info: Any) -> SolverError:
        cause = (
            f"{self.method.__name__} did not converge {what} (info={info}), so it has no gradient"
        )
        return SolverError(
            located(cause, "Raise maxiter or rtol, or precondition it.", self.location)
        )


def _conjugate_of(product: Function, x: Any) -> Any:
    return conjugated(product(conjugated(x)))


def krylov_solve(b: Any, x0: Any, tolerances: Any, *captured: Any, problem: Problem) -> Any:
    """Return the solution, SciPy's `info`, and the tolerances for the solves of its derivatives."""
    count, (rtol, atol), size = problem.operator.captures, tolerances, np.linalg.norm(b)
    options = dict(problem.options, rtol=rtol, **({"atol": atol} if atol else {}))
    operator = problem.as_scipy(problem.operator, captured[:count], b)
    if problem.preconditioner is not None:
        preconditioner = problem.as_scipy(problem.preconditioner, captured[count:], b)
        if not problem.transposed or _has_product(preconditioner):
            options["M"] = preconditioner
    if problem.is_derivative:
        x, info = _solve_for_derivative(problem, operator, b, options)
    else:
        start = options.pop("x0", x0 if x0.size else None)
        x, info = problem.method(operator, b, start, **options)
    relative = max(rtol, min(atol / size if size else np.inf, _LOOSEST))
    return np.array(x, b.dtype), np.intp(info), np.array([relative, 0.0])


def _has_product(operator: Any) -> bool:
    try:
        operator.matvec(np.zeros(operator.shape[0], operator.dtype))
    except NotImplementedError:
        return False
    return True


def _solve_for_derivative(problem: Problem, operator: Any, b: Any, options: Any) -> Any:
    if problem.operator.subgraph is None and not _has_product(operator):
        remedy = "Give the LinearOperator an rmatvec."
        raise SolverError(located("this solve has no transpose", remedy, problem.location))
    # The user's limit may suit a good first guess only, and tests for breakdown are absolute.
    options.pop("x0", None)
    if (options.get("maxiter") or np.inf) < len(b):
        del options["maxiter"]
    scale = np.max(np.abs(b), initial=0)
    if not 0 < scale < np.inf:
        return b * scale, 0
    x, info = problem.method(operator, b / scale, **options)
    if info:
        raise problem.failure("on the system for its derivative", info)
    return x * scale, 0


def converged(g: Any, info: Any, *, problem: Problem) -> Any:
    if info:
        raise problem.failure("to a solution", info)
    return g


CONVERGED = primitive(
    converged,
    "numpy",
    lambda g, info, problem: (g.shape, g.dtype),
    lambda g, *_, problem: g,
    None,
    reads="- -",
)


def _krylov_rule(
    wanted: Any, grads: Any, outputs: Any, b: Any, *rest: Any, problem: Problem
) -> Any:
    (x, info, tolerances), captured, operator = outputs, rest[2:], problem.operator
    if grads[0] is None:
        return [None] * len(wanted)
    g = call(CONVERGED, grads[0], info, problem=problem)
    turned = problem._replace(transposed=not problem.transposed, is_derivative=True)
    adjoint = unpack(call(KRYLOV, g, np.zeros(0), tolerances, *captured, problem=turned))[0]
    parts: list[Any] = [adjoint] + [None] * (len(wanted) - 1)
    varied = [k for k in range(3, 3 + operator.captures) if wanted[k]]
    if varied and operator.subgraph is not None:
        subgraph = pullback(
            operator.subgraph, [k in varied for k in range(2, 3 + operator.captures)]
        )
        right, left = (adjoint, x) if problem.transposed else (x, adjoint)
        arguments = right, *captured[: operator.captures], -left
        found = (subgraph.inline if isinstance(x, ArrayNode) else subgraph.run)(*arguments)
        for k, part in zip(varied, found, strict=True):
            parts[k] = part
    return parts


KRYLOV: Operator = primitive(
    krylov_solve,
    "numpy",
    lambda b, *_, problem: ([b.shape, (), (2,)], [b.dtype, np.dtype(np.intp), np.dtype(float)]),
    region_rule=_krylov_rule,
)


def is_operator(A: Any) -> bool:
    return not (sparse.issparse(A) or involves_node(A)) and hasattr(A, "matvec")


def _linear(A: Any, form: Form) -> tuple[Linear, list[Any]]:
    """Record the product with a matrix or with a LinearOperator, and return what it captures."""
    multiply: Function
    if sparse.issparse(A):
        matrix = matrix_of(A)
        multiply = partial(
            matmul_dense, matrix.asformat("csr" if A.format in ("lil", "dok") else None)
        )
    elif is_operator(A):
        multiply = routed(A.matvec)
    else:
        multiply = partial(np.matmul, np.atleast_2d(operand(as_plain_shape(A))))
    try:
        with scipy_kernels():
            subgraph, captured = staged(
                lambda x: [cast(operand(multiply(x)), form.dtype).reshape(form.shape)], form
            )
    except LazyadError:
        if not is_operator(A):
            raise
        return Linear(None, 0, A), []
    return Linear(subgraph, len(captured)), captured


def depends_on_nodes(A: Any) -> bool:
    """Tell whether a matrix holds a node, or a LinearOperator uses one."""
    if not is_operator(A):
        return involves_node(A)
    result = routed(A.matvec)(np.zeros(A.shape[1], getattr(A, "dtype", float)))
    return isinstance(result, ArrayNode) and bool(result.node.sources & ledger.live)


def keep_uncompiled(why: str) -> None:
    if (scope := local.state.scope) is not None and scope.is_staging:
        scope.obstacle = why


def iterate(method: Any, /, *args: Any, **kwargs: Any) -> Any:
    options = signature(method).bind(*args, **kwargs).arguments
    A, M = options.pop("A"), options.pop("M", None)
    if not (involves_node([*options.values()]) or depends_on_nodes(A) or depends_on_nodes(M)):
        if options.get("callback") is not None and session.interpreter is not None:
            session.interpreter.give_up(f"it gives {method.__name__} a callback")
        return call_as_it_is(method, args, kwargs)
    for name in _REFUSED:
        if options.get(name) is not None:
            raise unsupported(f"{method.__name__} with `{name}`", "Leave it out.")
    if carries_gradient(options.get("shift")):
        raise unsupported("a derivative in `shift`", "Subtract it from the matrix.")
    b, x0 = operand(as_plain_shape(options.pop("b"))), options.get("x0")
    size = np.shape(A)[0]
    if np.shape(A) != (size, size) or b.shape not in ((size,), (size, 1)):
        raise ValueError(f"shapes of A {np.shape(A)} and b {b.shape} are incompatible")
    if M is not None and np.shape(M) != (size, size):
        raise ValueError("matrix and preconditioner have different shapes")
    kinds = (getattr(part, "dtype", None) or np.dtype(float) for part in (A, b))
    dtype = np.result_type(*(kind if kind.char in "fdFD" else float for kind in kinds))
    form = Form((size,), dtype)
    operator, captured = _linear(A, form)
    if operator.subgraph is None and depends_on_nodes(A):
        raise unsupported(
            "a LinearOperator that uses nodes, and whose steps depend on values",
            "Write its matvec with array operations, and np.where in place of `if`.",
        )
    preconditioner, extra = (None, []) if M is None else _linear(M, form)
    if any(part is not None and part.subgraph is None for part in (operator, preconditioner)):
        keep_uncompiled("it solves with a LinearOperator that cannot be recorded")
    x0 = np.zeros(0) if x0 is None or isinstance(x0, str) else operand(options.pop("x0"))
    if x0.shape == () or x0.size not in (0, size):
        raise ValueError(f"shapes of A {np.shape(A)} and x0 {x0.shape} are incompatible")
    tolerances = cast(operand([options.pop("rtol", _LOOSEST), options.pop("atol", 0.0)]), float)
    settings = tuple(item for item in constants(dict(options)).items() if item[1] is not None)
    problem = Problem(method, settings, operator, preconditioner, user_location())
    b = cast(b, dtype).reshape(size)
    x, info, _ = unpack(call(KRYLOV, b, x0, tolerances, *captured, *extra, problem=problem))
    is_known = not isinstance(info, ArrayNode) or info.node.computed
    return x, int(read(info)) if is_known else info


def refuse(function: Any, remedy: str, /, *args: Any, **kwargs: Any) -> Any:
    """Run on nodes, these would give the gradient of their iterations."""
    if any(map(depends_on_nodes, (*args, *kwargs.values()))):
        raise unsupported(f"scipy.sparse.linalg.{function.__name__}", remedy)
    return call_as_it_is(function, args, kwargs)


for _name in _METHODS:
    replaces(getattr(linalg, _name))(partial(iterate, getattr(linalg, _name)))
for _names, _remedy in {
    "lsqr lsmr": "Solve the normal equations with cg or spsolve.",
    "eigs svds lobpcg": "Use eigsh, on a symmetric form of the problem.",
    "expm expm_multiply": "Use scipy.linalg.expm on a dense matrix, or solve_ivp.",
}.items():
    for _name in _names.split():
        replaces(getattr(linalg, _name))(partial(refuse, getattr(linalg, _name), _remedy))
