"""scipy.sparse on nodes: SciPy's own matrices are the oracle for classes, structure and values."""

import pickle
import tracemalloc
import warnings
from unittest.mock import patch

import numpy as np
import pytest
import scipy.sparse as sp
import scipy.sparse.linalg as spla
from helpers import is_native, versions
from scipy_oracle import assert_follows_scipy, cases

import lazyad as la
from lazyad.scipy.sparse.direct import System

pytestmark = pytest.mark.filterwarnings(
    "ignore::scipy.sparse.SparseEfficiencyWarning", "ignore::PendingDeprecationWarning"
)

X = np.random.default_rng(0).uniform(0.5, 2, 9)
ROWS, COLUMNS = np.array([[0, 3, 1, 2, 3, 0, 2, 1, 0], [0, 3, 1, 2, 1, 2, 0, 3, 0]], np.intc)
FIXED = sp.csr_array(np.array([[4.0, 0, 1, 0], [0, 5, 0, -1], [2, 0, 6, 0], [0, 0, 1, 7]]))
B = np.array([1.0, -2.0, 0.5, 3.0])
FORMATS = "coo", "csr", "csc", "bsr", "dia", "lil", "dok"


def coo(x, kind=sp.coo_array):
    return kind((x, (ROWS, COLUMNS)), shape=(4, 4))


def csr(x):
    return coo(x, sp.csr_array)


def definite(x):
    return sp.diags_array([-x[1:-1], x[:-1] + x[1:], -x[1:-1]], offsets=[-1, 0, 1], format="csc")


def described(results):
    """Return all that a program can see of some matrices, as numbers."""
    found = []
    for a in results if isinstance(results, tuple | list) else [results]:
        found += [sum(type(a).__name__.encode()) / 1000, a.shape, a.dtype.itemsize]
        if sp.issparse(a):
            found += [a.toarray(), a.nnz]
            if a.format in ("csr", "csc", "coo"):
                found += [a.data, a.col if a.format == "coo" else a.indices]
        else:
            found.append(np.asarray(a))
    return found


def assembled(x, kind):
    matrix = kind((4, 4))
    for e in range(3):
        matrix[np.ix_([e, e + 1], [e, e + 1])] += x[e] * np.array([[1, -1], [-1, 1]])
        matrix[e, 3] += x[e + 3]
    matrix[0, :] = 0
    matrix[0, 0] = 1.0
    matrix.setdiag(x[6:8], -2)
    return matrix, matrix[1:3], matrix.tocsr(), matrix[1, 1]


def written_through_data(x):
    a, b, c = FIXED.copy(), FIXED.copy(), FIXED.copy()
    a.data[:3] = x[:3]
    b.data = b.data * x[1:]
    c *= x[0]
    d = csr(x)
    transposed = d.T
    d.data[1:] *= 3
    d /= x[1]
    return a @ a, b + FIXED, c, transposed, a.T @ B


def shares_its_data(x):
    data, nodes = np.ones(3), x[:3] * 2
    plain, traced = (sp.csr_array((d, [0, 1, 2], [0, 1, 2, 3])) for d in (data, nodes))
    before = plain @ x[:3]
    data[0] = 9
    between = plain @ x[:3]
    data[1], nodes[2] = x[4], 5.0
    return before, between, plain @ x[:3], traced @ x[:3]


MATRICES = {
    "formats": lambda x: [coo(x).asformat(format) for format in FORMATS],
    "classes": lambda x: [getattr(sp, f"{f}_matrix")(coo(x, sp.csc_array)) for f in FORMATS],
    "from_arrays": lambda x: [
        sp.csc_matrix((x[:4], [2, 0, 1, 1], [0, 2, 4])),
        sp.csr_array(([x[0], 2.0], ([1, 0], [0, 2])), dtype=complex),
        sp.dia_array((x.reshape(3, 3), [-1, 0, 2]), shape=(3, 3)).tocsr(),
        sp.bsr_array((x[:8].reshape(2, 2, 2), [0, 1], [0, 1, 2])),
        sp.csr_matrix(x.reshape(3, 3)),
    ],
    "diagonals": lambda x: [
        sp.diags(x),
        sp.diags([x[0], -2.0], [0, 1], shape=(3, 4), format="csr"),
        sp.diags_array([x[:3], [1.0, 0.0]], offsets=[0, -1], format="csc"),
        sp.spdiags(x.reshape(3, 3), [0, 1, -1], 3, 3),
    ],
    "kron": lambda x: [
        sp.kron(coo(x), sp.eye_array(3)),
        sp.kron(FIXED, x[:4].reshape(2, 2)),
        sp.kron(csr(x), sp.diags(x[:3]), format="csr"),
        sp.kronsum(csr(x), FIXED).toarray(),
    ],
    "blocks": lambda x: [
        sp.hstack([csr(x), FIXED]),
        sp.vstack([coo(x), FIXED], format="csc"),
        sp.bmat([[csr(x), None], [FIXED, sp.diags(x[:4])]]),
        sp.block_diag([csr(x), x[:4].reshape(2, 2)], "csr"),
        sp.tril(coo(x)),
        sp.triu(csr(x), 1, "csr"),
    ],
    "slices": lambda x: [
        (a := csr(x))[1:, ::2],
        a[[3, 0], :][:, [2, 0, 1]],
        a[B > 0],
        a[[0, 1, 1], [0, 0, 3]],
        a[0, 0],
        a[0, 1],
        a.T,
        a.reshape(2, 8),
        sp.csr_matrix(a)[2],
        *sp.csr_matrix(a),
    ],
    "sums": lambda x: [
        csr(x) + FIXED,
        FIXED - coo(x),
        sum([csr(x), csr(x * x).T]),
        sp.diags(x[:4]) + sp.eye(4, k=1),
        csr(x) + np.ones((4, 4)),
        x[:4] - FIXED,
        csr(x).todok() + FIXED.todok(),
    ],
    "scaled": lambda x: [x[0] * FIXED, FIXED * x[1], -coo(x) / x[2], 2 * csr(x).tolil()],
    "elementwise": lambda x: [
        csr(x) * FIXED,
        csr(x).multiply(x[:4, None]),
        FIXED * x[:4],
        csr(x) / x[:4],
        np.sqrt(abs(csr(x - 1))),
        coo(x) ** 2,
        csr(x).maximum(FIXED),
        (csr(x) * (1 + 2j)).conj().imag,
    ],
    "sparse_products": lambda x: [
        FIXED.T @ sp.diags(x[:4]) @ FIXED,
        csr(x) @ coo(x, sp.csc_array),
        coo(x, sp.csr_matrix) ** 3,
        coo(x, sp.csr_matrix) * sp.csr_matrix(FIXED),
    ],
    "dense_products": lambda x: [
        *(FIXED.asformat(format) @ x[:4] for format in FORMATS),
        *(x[:8].reshape(2, 4) @ csr(x).asformat(format) for format in FORMATS),
        B @ coo(x),
        coo(x, sp.csr_matrix) * B,
        x[:4] * sp.csr_matrix(FIXED),
        FIXED.dot(x[:4] * 1j),
    ],
    "reductions": lambda x: [
        *((a := coo(x)).sum(), a.sum(0), a.mean(1), a.diagonal(-2), a.trace(), a.max(), a.min()),
        spla.norm(csr(x)),
    ],
    "np_matrix": lambda x: [
        (sums := coo(x, sp.csr_matrix).sum(1)),
        sums.A1,
        sums.T * sums,
        1 / sums.ravel(),
        (dense := coo(x, sp.csr_matrix).todense())[:, 0],
        dense * dense,
        np.linalg.solve(dense, B),
        np.linalg.inv(dense),
        np.array(sums).flatten(),
    ],
    "lil": lambda x: assembled(x, sp.lil_matrix),
    "dok": lambda x: assembled(x, sp.dok_array)[::2],
    "csr_writes": lambda x: assembled(x, sp.csr_array)[::3],
    "data": written_through_data,
    "aliasing": shares_its_data,
}


@cases(MATRICES)
def test_matrices_follow_scipy(f):
    assert_follows_scipy(lambda x: described(f(x)), X)


def matrix_free(x):
    operator = spla.LinearOperator((4, 4), lambda v: FIXED @ v + x[:4] * np.roll(v, 1), dtype=float)
    return spla.gmres(operator, B, rtol=1e-13)


def preconditioned(x):
    a = definite(x)
    ilu = spla.LinearOperator(a.shape, spla.spilu(a).solve)
    jacobi = sp.diags(1 / a.diagonal())
    return [spla.cg(a, x[1:], x[1:] / 2, M=m, rtol=0, atol=1e-13)[0] for m in (ilu, jacobi)]


def modes(x, *args, **options):
    w, v = spla.eigsh(definite(x), 2, *args, **options)
    return w, v * v[:1].conj()


LU = spla.splu(FIXED.tocsc())
SOLVES = {
    "spsolve": lambda x: [spla.spsolve((coo(x) + FIXED).asformat(f), x[:4]) for f in FORMATS[:3]],
    "spsolve_columns": lambda x: spla.spsolve(FIXED + 1j * csr(x), x[:8].reshape(4, 2)),
    "spsolve_sparse": lambda x: [
        spla.inv(definite(x)).toarray(),
        spla.spsolve(FIXED, csr(x)).sum(0),
    ],
    "splu": lambda x: [spla.splu(FIXED + 1j * csr(x)).solve(x[:4], trans) for trans in "NTH"],
    "factorized": lambda x: [spla.factorized(definite(x))(x[1:]), LU.solve(x[:4], "T")],
    "triangular": lambda x: [
        spla.spsolve_triangular(sp.tril(csr(x), format="csr"), B),
        spla.spsolve_triangular(sp.triu(csr(x), format="csc"), B, False, unit_diagonal=True),
    ],
    "cg": lambda x: spla.cg(definite(x), x[1:], rtol=1e-13),
    "gmres": lambda x: spla.gmres(FIXED + 1j * csr(x), B, rtol=1e-13, restart=4),
    "bicgstab": lambda x: spla.bicgstab(FIXED.toarray() + x[:4], x[5:], rtol=1e-13),
    "matrix_free": matrix_free,
    "preconditioned": preconditioned,
    "eigsh": modes,
    "eigsh_generalised": lambda x: modes(x, sp.diags(x[1:]), sigma=0),
    "eigsh_values": lambda x: [
        spla.eigsh(definite(x) - 2 * sp.eye(8), 3, which=which, return_eigenvectors=False)
        for which in ("LM", "SM", "SA")
    ],
    "eigsh_complex": lambda x: [
        (pair := spla.eigsh(definite(x) + 1j * (sp.eye(8, k=2) - sp.eye(8, k=-2)) * x[0], 1))[0],
        abs(pair[1]) ** 2,
    ],
}


@cases(SOLVES)
def test_solves_follow_scipy(f):
    assert_follows_scipy(f, X, slope_rtol=1e-5)


def _set(a, b, x):
    a[1, 2], a[3, :] = x[0], 0
    return a


def _scale_in_place(a, b, x):
    transposed = a.T  # which some formats share their data with
    a *= x[1]
    return transposed


STEPS = [
    _set,
    _scale_in_place,
    lambda a, b, x: b - a,
    lambda a, b, x: a @ b,
    lambda a, b, x: a.multiply(b),
    lambda a, b, x: a.asformat(b.format),
    lambda a, b, x: a.tocsr()[[3, 1, 0, 1]],
    lambda a, b, x: sp.hstack([a, b]).tocsr()[:, 2:6],
]


def test_random_programs_with_zeros_and_duplicates():
    rng, checked = np.random.default_rng(3), 0
    for _ in range(150):
        x, (first, second) = X * (rng.random(9) > 0.15), rng.integers(0, 4, (2, 2, 9))
        formats, steps, direction = rng.choice(FORMATS, 2), rng.choice(STEPS, 2), rng.normal(size=9)

        def f(x, first=first, second=second, formats=formats, steps=steps):
            a = sp.coo_array((x * x + x, first.copy()), shape=(4, 4)).asformat(str(formats[0]))
            b = sp.coo_array((X.copy(), second.copy()), shape=(4, 4)).asformat(str(formats[1]))
            for step in steps:
                a = step(a, b, x)
            return B @ (a @ x[:4]), a.format

        try:
            value, format = f(x)
        except (TypeError, NotImplementedError):  # this format cannot be written to
            continue
        (found, found_format), gradient = la.value_and_grad(f, has_aux=True)(x)
        slope = (f(x + 1e-6 * direction)[0] - f(x - 1e-6 * direction)[0]) / 2e-6
        assert (found, found_format) == (pytest.approx(value), format)
        assert gradient @ direction == pytest.approx(slope, rel=1e-5, abs=1e-6)
        checked += 1
    assert checked > 100


def test_assembly_and_products_are_compiled():
    compiled = assert_follows_scipy(lambda x: (csr(x) @ FIXED + FIXED)[1:] @ (FIXED @ x[:4]), X)
    assert is_native(compiled) and len(versions(compiled)) == 1


@pytest.mark.parametrize(
    "build", [sp.diags, lambda x: sp.csr_array(np.diag(x)), lambda x: sp.diags(x).tolil()]
)
def test_an_entry_that_is_zero_keeps_its_derivative(build):
    def f(x):
        matrix = (build(x) + sp.eye(3, k=1)).tocsr()
        matrix.eliminate_zeros()
        return np.sum(matrix @ B[:3]) + matrix.nnz

    step = la.jit(la.value_and_grad(f))
    for x in np.array([1.0, 0.0, 2.0]), np.ones(3):
        assert step(x)[0] == f(x)
        np.testing.assert_array_equal(step(x)[1], B[:3])
    with pytest.raises(la.LazyadError, match="dropped"):
        la.grad(lambda x: np.mean(build(x).tocsr().data))(np.array([1.0, 0.0, 2.0]))


def test_a_pattern_that_is_an_argument_or_changes_is_followed():
    matrix, rows = FIXED.copy(), ROWS.copy()

    def f(x, columns):
        return np.sum((sp.csr_array((x, (rows, columns)), shape=(4, 4)) + matrix) @ B * B)

    step = la.jit(la.value_and_grad(f))
    for columns in COLUMNS, COLUMNS[::-1].copy(), COLUMNS, COLUMNS:
        assert step(X, columns)[0] == pytest.approx(f(X, columns))
        np.testing.assert_allclose(step(X, columns)[1], B[rows] * B[columns])
        matrix.data[0] += 1
        rows[:] = np.roll(rows, 1)


@pytest.mark.parametrize("transform", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_one_factorisation_serves_every_solve_and_derivative(transform):
    def f(x):
        matrix, u = definite(x), x[1:]
        for _ in range(3):
            u = spla.spsolve(matrix, u)
        return u @ u

    step = transform(la.grad(lambda x: la.grad(f)(x)[0]))
    step(X)
    made, factors = set(), System.factors
    with patch.object(System, "factors", lambda *args: (lu := factors(*args), made.add(lu))[0]):
        step(X * 2)
    assert len(made) == 1


def test_nothing_is_dense_and_a_constant_matrix_is_kept_once():
    size = 20_000
    laplacian = sp.diags([1.0, -2.0, 1.0], [-1, 0, 1], shape=(size, size), format="csr")

    def f(x):
        u = spla.spsolve(definite(x), np.ones(size)) / size**2
        for _ in range(100):
            u = laplacian @ u / 4
        return np.sum(u)

    tracemalloc.start()
    la.grad(f)(np.ones(size + 1))
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 150 * size * 8


def test_a_graph_of_variables_replays_its_solves():
    def f(x):
        direct, iterated = spla.spsolve(definite(x), x[1:]), spla.cg(definite(x), x[1:], rtol=1e-13)
        return direct @ iterated[0] + spla.eigsh(definite(x), 1)[0][0]

    x = la.Variable(X)
    with la.trace():
        y = f(x)
    x.value = X**2
    assert y.forward() == pytest.approx(f(X**2))
    y.backward()
    np.testing.assert_allclose(x.grad, la.grad(f)(X**2))


def test_operators_that_cannot_be_recorded_still_solve():
    def opaque(matrix):
        return spla.LinearOperator(
            (8, 8), lambda v: matrix @ v if v[0] < np.inf else v, dtype=float
        )

    def f(b):
        return np.sum(spla.cg(opaque(definite(X)), b, M=opaque(sp.eye(8)), rtol=1e-13)[0])

    np.testing.assert_allclose(la.grad(f)(X[1:]), spla.spsolve(definite(X), np.ones(8)))


@pytest.mark.parametrize("format", ["csr", "lil"])
def test_a_long_loop_that_changes_a_constant_matrix(format):
    def f(u):
        matrix = FIXED.asformat(format, copy=True)
        for _ in range(300):
            u = u - 0.001 * (matrix @ u)
            matrix[0, 0] += 0.01
            matrix *= 1.001
        return u @ u

    assert la.jit(la.value_and_grad(f))(B)[0] == pytest.approx(f(B), rel=1e-12)


def test_vmap_and_jacobian_match_a_loop():
    def f(x, b):
        return FIXED @ spla.spsolve(FIXED + csr(x), b)

    xs, bs = np.stack([X, X**2]), np.stack([B, B**2])
    np.testing.assert_allclose(la.vmap(f)(xs, bs), [f(*pair) for pair in zip(xs, bs)])
    np.testing.assert_allclose(la.jacobian(f, 1)(X, B), np.transpose([f(X, e) for e in np.eye(4)]))


@pytest.mark.parametrize("transform", [lambda f: f, la.jit], ids=["eager", "jit"])
def test_a_failed_solve_has_no_gradient(transform):
    def unconverged(x):
        return np.sum(spla.cg(definite(x), np.ones(8), maxiter=2)[0])

    def singular(x):
        return np.sum(spla.spsolve(sp.diags(x[:4] - X[1], format="csc"), B))

    def repeated(x):
        matrix = sp.diags(np.r_[x[:4], x[:4]], format="csc") + sp.kron(sp.eye(2), FIXED + FIXED.T)
        return np.sum(spla.eigsh(matrix, 1)[1] ** 4)

    for f, words in (
        (unconverged, "did not converge"),
        (singular, "singular"),
        (repeated, "repeated"),
    ):
        with pytest.raises(la.SolverError, match=words) as caught, warnings.catch_warnings():
            warnings.simplefilter("ignore", spla.MatrixRankWarning)
            transform(la.grad(f))(X)
        assert f.__name__ in str(caught.value)
    assert transform(unconverged)(X) == pytest.approx(unconverged(X))


def test_a_replay_that_does_not_converge_raises():
    step = la.jit(la.grad(lambda x: np.sum(spla.cg(sp.diags(x), np.ones(9), maxiter=3)[0])))
    np.testing.assert_allclose(step(np.full(9, 2.0)), -0.25)
    with pytest.raises(la.SolverError, match="did not converge"):
        step(X)


@cases(
    {
        "callback": lambda x: spla.cg(definite(x), x[1:], callback=print)[0],
        "lsqr": lambda x: spla.lsqr(FIXED, x[:4])[0],
        "factor": lambda x: spla.splu(definite(x)).U.diagonal(),
        "spilu": lambda x: spla.spilu(definite(x)).solve(np.ones(8)),
        "out": lambda x: csr(x).toarray(out=np.zeros((4, 4))),
        "method": lambda x: csr(x).argmax(),
        "matrix": lambda x: np.cumsum(coo(x, sp.csr_matrix).todense()),
    }
)
def test_what_has_no_rule_is_refused(f):
    with pytest.raises(la.LazyadError, match="not supported"):
        la.grad(lambda x: np.sum(f(x)))(X)


def test_without_nodes_the_objects_are_scipys_own():
    seen = []

    def f(x):
        matrix = sp.lil_array((2, 2))
        matrix[0, 1] = 3.0
        seen.extend([matrix, 2 * sp.diags([1.0, 2.0]) @ matrix, spla.splu(FIXED.tocsc())])
        return x * x

    la.grad(f)(1.0)
    f(1.0)
    assert list(map(type, seen[:3])) == list(map(type, seen[3:]))


def test_a_matrix_serves_as_scipys_after_the_scope():
    kept = [sp.lil_array((4, 4)), sp.dok_array((4, 4))]

    def f(x):
        for matrix in kept:
            matrix.setdiag(x[:4])
        kept.append(sp.diags(x[:4], format="csr"))
        return np.sum(x)

    la.grad(f)(X)
    for matrix in kept:
        np.testing.assert_allclose(spla.spsolve(matrix, B), B / X[:4])
        assert type(pickle.loads(pickle.dumps(matrix))).__module__.startswith("scipy")
