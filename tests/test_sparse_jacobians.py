"""Sparse Jacobians against dense ones: their patterns, their colourings, and what a replay sees."""

import numpy as np
import pytest
from scipy import ndimage, sparse, special
from scipy.sparse.linalg import spsolve

import lazyad as la
from lazyad.transforms import jacobian as jacobians
from lazyad.transforms.sparsity.sets import EVERYTHING, FIRST, ColumnSets

N = 24
rng = np.random.default_rng(0)
INDEX, MASK = rng.integers(-N, N, N), rng.random(N) < 0.5
BAND = np.eye(N) + 2 * np.eye(N, k=1)
MATRIX = sparse.csr_array(BAND)


@pytest.fixture
def colourings(monkeypatch):
    """List the colourings that Jacobians are computed from."""
    found, compressed = [], jacobians._compressed

    def noting(tape, colouring):
        found.append(colouring)
        return compressed(tape, colouring)

    monkeypatch.setattr(jacobians, "_compressed", noting)
    return found


def point(seed=0, size=N):
    return np.random.default_rng(seed).uniform(0.5, 1.5, size)


def written(x, index, value):
    x = x.copy()
    x[index] = value
    return x


def added(x, index, value):
    x = x.copy()
    np.add.at(x, index, value)
    return x


def neighbours(x):
    r = np.zeros_like(x)
    for i in range(1, len(x) - 1):
        r[i] = x[i - 1] * x[i + 1]
    return r


def upwind(x):
    r = np.zeros_like(x)
    for i in range(1, len(x) - 1):
        if x[i] > 1:
            r[i] = x[i] * x[i - 1]
        else:
            r[i] = x[i] * x[i + 1]
    return r


def relaxed(x):
    y = x
    for _ in range(40):
        y = y + 0.01 * np.sin(y * x)
    return y


def newton(x):
    y = x
    while np.max(np.abs(y * y - x)) > 1e-12:
        y = (y + x / y) / 2
    return y


def stopped_early(x):
    r = x.copy()
    for i in range(1, len(x)):
        r[i] = r[i - 1] * 0.5 + x[i]
        if r[i] > 2.3:
            break
    return r


def counted(x):
    r, k = x.copy(), 0
    while k < len(x) // 2:
        r[k] = r[k] * x[2 * k]
        k += 1
    return r


def read_before_write(x):
    y = written(x, 0, x[5])
    old = y[:4].copy()
    y[:4] = x[8:12]
    y[4:8] = old
    return y


#: A step from a vector to a vector, and the most entries that its pattern may have in a row.
STEPS = {
    "elementwise": (lambda x: np.sin(x) * x + special.erf(x), 1),
    "roll": (lambda x: x * np.roll(x, 3), 2),
    "pad": (lambda x: np.diff(np.pad(x**2, 1), 2), 3),
    "gather": (lambda x: x[INDEX] * x, 2),
    "scatter": (lambda x: written(x, INDEX, x[::-1] ** 2), 1),
    "mask": (lambda x: written(x, MASK, x[MASK] ** 2), 1),
    "add.at": (lambda x: added(x, INDEX, x**2), 5),
    "bincount": (lambda x: np.bincount(INDEX % N, x**2, N), 4),
    "read before write": (read_before_write, 1),
    "constant where": (lambda x: np.where(MASK, x**2, x[::-1]), 1),
    "where": (lambda x: np.where(x > 1, x**2, x[::-1]), 2),
    "zeros": (lambda x: MASK * x[::-1] + ~MASK * x**2, 1),
    "rows": (lambda x: (x.reshape(6, 4) / x.reshape(6, 4).sum(1, keepdims=True)).ravel(), 4),
    "max": (lambda x: np.tile(x.reshape(3, 8).max(0), 3), 3),
    "norm": (lambda x: np.linalg.norm(x.reshape(8, 3), axis=1).repeat(3), 3),
    "softmax": (lambda x: special.softmax(x.reshape(6, 4), 1).ravel(), 4),
    "cumsum": (lambda x: x.reshape(4, 6).cumsum(0).ravel(), 4),
    "sort": (lambda x: np.sort(x.reshape(6, 4), 1).ravel(), 4),
    "argmax": (lambda x: written(x.reshape(6, 4), (..., x[:4].argmax()), x[:6]).ravel(), 2),
    "band": (lambda x: np.sin(BAND @ x), 2),
    "band on the right": (lambda x: np.sin(x @ BAND), 2),
    "sparse matrix": (lambda x: np.sin(MATRIX @ x) + x @ MATRIX, 3),
    "sparse values": (lambda x: sparse.diags(x).tocsr() @ x[::-1], 2),
    "matmul": (lambda x: (x.reshape(6, 2, 2) @ x.reshape(6, 2, 2)).ravel(), 3),
    "einsum": (lambda x: np.einsum("ij,ij->i", x.reshape(8, 3), x.reshape(8, 3)).repeat(3), 3),
    "cross": (lambda x: np.cross(x.reshape(8, 3), x.reshape(8, 3)[::-1]).ravel(), 4),
    "inv": (lambda x: np.linalg.inv(x.reshape(6, 2, 2) + 9 * np.eye(2)).ravel(), 4),
    "det": (lambda x: np.linalg.det(x.reshape(6, 2, 2)).repeat(4), 4),
    "eigh": (lambda x: np.linalg.eigvalsh(x.reshape(6, 2, 2)).repeat(2), 4),
    "fft": (lambda x: np.fft.fft(x.reshape(4, 6), axis=0).real.ravel(), 4),
    "convolve": (lambda x: np.convolve(x**2, [1.0, 2.0, 3.0, 4.0], "same"), 4),
    "kernel": (lambda x: np.convolve(x[:2], x, "same"), 4),
    "laplace": (lambda x: ndimage.laplace(x.reshape(4, 6) ** 2).ravel(), 5),
    "stop_gradient": (lambda x: x * la.stop_gradient(x.sum()), 1),
    "checkpoint": (la.checkpoint(lambda x: x * np.roll(x, 1)), 2),
    "neighbours": (neighbours, 2),
    "upwind": (upwind, 3),
    "counted": (counted, 2),
    "relaxed": (relaxed, 1),
    "newton": (newton, 1),
    "stopped early": (stopped_early, N),
    "eigvalsh": (lambda x: x * np.linalg.eigvalsh(np.diag(x[:3]) + x[3])[0], 5),
    "mean": (lambda x: x - x.mean(), N),
}


@pytest.mark.parametrize("name", STEPS)
def test_a_pattern_is_tight_and_holds_on_replays(name):
    f, widest = STEPS[name]
    entries = la.jit(lambda x: la.jacobian(f, sparse=True)(x).toarray())
    found = la.jacobian(f, sparse=True)(point())
    assert type(found) is sparse.csr_array and found.has_canonical_format
    assert np.diff(found.indptr).max() <= widest
    np.testing.assert_allclose(found.toarray(), la.jacobian(f)(point()), atol=1e-12)
    for x in map(point, range(1, 4)):
        np.testing.assert_allclose(entries(x), la.jacobian(f)(x), atol=1e-10)
    assert entries._lazyad_jit.replays == 2


@pytest.mark.parametrize("seed", range(40))
def test_random_programs(seed):
    rng = np.random.default_rng(seed)
    steps = [f for name, (f, _) in STEPS.items() if name != "newton"]
    lines = [(steps[rng.integers(len(steps))], *rng.integers(k + 1, size=2)) for k in range(4)]

    def f(a, b):
        values = [np.concatenate([a.ravel(), b])]
        for step, first, second in lines:
            values.append(1 + np.tanh(step(values[first]) - values[second]) / 2)
        return {"last": values[-1].reshape(4, 6), "total": values[-2].sum()}

    args = point(seed, (4, 5)), point(seed + 1, 4)
    found, dense = (la.jacobian(f, (0, 1), sparse=s)(*args) for s in (True, False))
    for name in dense:
        for block, expected in zip(found[name], dense[name], strict=True):
            np.testing.assert_allclose(block.toarray(), expected.reshape(block.shape), atol=1e-12)


@pytest.mark.parametrize("f", [neighbours, upwind, counted, relaxed, stopped_early])
def test_long_loops(f):
    entries = la.jit(lambda x: la.jacobian(f, sparse=True)(x).toarray())
    for x in (point(seed, 150) for seed in range(3)):
        np.testing.assert_allclose(entries(x), la.jacobian(f)(x), atol=1e-12)
    assert entries._lazyad_jit.replays == 2


def stencil(u):
    v = np.pad(u, 1)
    return v[2:, 1:-1] + v[:-2, 1:-1] + v[1:-1, 2:] + v[1:-1, :-2] - 4 * u + np.exp(u)


@pytest.mark.parametrize(
    ("f", "tangents", "cotangents"),
    [
        (lambda x: stencil(x.reshape(10, 10)), 5, 0),
        (lambda x: ndimage.laplace(x.reshape(4, 5, 5) ** 2), 7, 0),
        (lambda x: ndimage.laplace(x.reshape(25, 4) ** 2, mode="wrap"), 8, 0),
        (lambda x: np.append(np.diff(x**2), np.sum(x**2)), 2, 1),
        (lambda x: np.sum(x.reshape(4, 25) ** 2, 1), 0, 1),
        (lambda x: np.sum(x[1:].reshape(3, 33) ** 2, 1) * x[0], 0, 3),
        (lambda x: np.sum(x[2:].reshape(7, 14) ** 2, 1) * x[0], 1, 1),
        (lambda x: np.exp(1j * x.reshape(4, 25).sum(1)), 25, 0),
        (lambda x: np.ones(3), 0, 0),
    ],
)
def test_few_seeds_give_all_entries(colourings, f, tangents, cotangents):
    x = point(size=100)
    found = la.jacobian(f, sparse=True)(x)
    np.testing.assert_allclose(found.toarray(), la.jacobian(f)(x).reshape(found.shape))
    assert [(c.tangents, c.cotangents) for c in colourings] == [(tangents, cotangents)]


def test_indices_that_may_change_are_guarded():
    def f(x, index):
        return x[index] ** 2 + x[np.argsort(x)]

    compiled = la.jit(lambda x, index: la.jacobian(f, sparse=True)(x, index).toarray())
    x, index = point(size=100), np.arange(100)
    for args in (x, index), (x + 1, index), (x, index[::-1].copy()), (x[::-1].copy(), index):
        np.testing.assert_allclose(compiled(*args), la.jacobian(f)(*args))
    assert compiled._lazyad_jit.replays == 1


def test_indices_in_a_loop_are_guarded():
    def f(x, index):
        r = np.zeros_like(x)
        for i in range(len(x)):
            r[i] = x[index[i]] ** 2
        return r

    compiled = la.jit(lambda x, index: la.jacobian(f, sparse=True)(x, index).toarray())
    x = point(size=100)
    for index in np.arange(100), np.arange(100) // 2:
        np.testing.assert_allclose(compiled(x, index), la.jacobian(f)(x, index))
        assert la.jacobian(f, sparse=True)(x, index).nnz == 100


def test_zeros_in_data_are_not_taken_for_structure():
    compiled = la.jit(lambda x, a: la.jacobian(lambda x: a @ x**2, sparse=True)(x).toarray())
    for a in BAND, BAND.T.copy():
        np.testing.assert_allclose(compiled(point(), a), a * 2 * point())


def test_a_large_dense_jacobian_is_coloured_and_a_small_one_is_not(colourings):
    for size in 8, 24:
        u = point(size=(size, size))
        for derivative in la.jacobian(stencil), la.jit(la.jacobian(stencil)):
            product = np.tensordot(derivative(u), u)
            np.testing.assert_allclose(product, la.jvp(stencil, (u,), (u,))[1])
    assert [c.pattern.shape for c in colourings] == [(576, 576)] * 2


def test_colouring_spreads_no_nan_in_a_dense_jacobian():
    x, band = np.append(0, point(size=299)), np.eye(300) + np.eye(300, k=1)
    with np.errstate(all="ignore"):
        found = la.jacobian(lambda x: band @ np.sqrt(x))(x)
    np.testing.assert_allclose(found[:, 1:], band[:, 1:] / (2 * np.sqrt(x[1:])))


def test_a_rule_that_only_runs_backwards(colourings):
    struve = la.Broadcasted(lambda t: special.struve(0, t))
    la.gradient.register(struve, argnum=0)(lambda g, y, t: g * (2 / np.pi - special.struve(1, t)))
    x = point(size=300)
    found = la.jacobian(lambda x: la.register(struve, x))(x)
    np.testing.assert_allclose(found, np.diag(2 / np.pi - special.struve(1, x)))
    assert [(c.tangents, c.cotangents) for c in colourings] == [(0, 1)]


def test_a_sparse_hessian():
    def rosenbrock(x):
        return np.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)

    found = la.hessian(rosenbrock, sparse=True)(point())
    assert found.nnz == 3 * N - 2
    np.testing.assert_allclose(found.toarray(), la.hessian(rosenbrock)(point()))


def test_a_newton_step_can_be_differentiated():
    def step(u, is_sparse):
        slopes, r = la.jacobian(stencil, sparse=is_sparse)(u), stencil(u).ravel()
        return np.sum(spsolve(slopes, r) if is_sparse else np.linalg.solve(slopes.reshape(9, 9), r))

    u = point(size=(3, 3))
    np.testing.assert_allclose(la.grad(step)(u, True), la.grad(step)(u, False))


def test_forms_of_arguments():
    found, aux = la.jacobian(lambda x: (x * x, 3), has_aux=True, sparse=True)(np.ones(3, "f4"))
    assert (found.dtype, aux) == (np.float32, 3)
    assert la.jacobian(np.sin, sparse=True)(0.0).toarray().tolist() == [[1]]
    assert la.jacobian(np.sin, sparse=True)(np.ones(0)).shape == (0, 0)


def test_a_full_pattern_that_cannot_fit_is_refused(monkeypatch):
    monkeypatch.setattr(jacobians, "_memory", lambda: 1 << 22)
    with pytest.raises(MemoryError, match="1000 x 1000 Jacobian"):
        la.jacobian(lambda x: x / x.sum(), sparse=True)(point(size=1000))
    assert la.jacobian(np.sin, sparse=True)(point(size=1000)).nnz == 1000


def test_a_union_with_no_room_is_everything():
    sets = ColumnSets(10, room=10, effort=np.inf)
    assert sets.along(FIRST + np.arange(10).reshape(2, 5), [1]).tolist() == [[EVERYTHING]] * 2


def test_jit_hands_back_a_new_matrix_at_each_call():
    for f in stencil, lambda u: u[1:] - u[:-1]:
        compiled = la.jit(la.jacobian(f, sparse=True))
        for u in (point(seed, (4, 5)) for seed in range(3)):
            found = compiled(u)
            assert type(found) is sparse.csr_array
            np.testing.assert_allclose(found.toarray(), la.jacobian(f)(u).reshape(found.shape))
            found.data[:], found.indices[:], found.indptr[:] = 0, 0, 0
        assert compiled._lazyad_jit.replays == 2


def test_jit_hands_back_a_matrix_from_outside_as_it_is():
    with pytest.warns(la.UncompiledWarning, match="csr_array"):
        assert la.jit(lambda x: (x + 1, MATRIX))(point())[1] is MATRIX


@pytest.mark.parametrize(
    ("largest", "options", "is_sparse"),
    [
        (1 << 24, {}, False),
        (1 << 24, {"sparse": True}, True),
        (1000, {}, True),
        (1000, {"sparse": False}, False),
        (1000, {"method": "lm"}, False),
    ],
)
def test_least_squares_finds_the_pattern(monkeypatch, largest, options, is_sparse):
    def misfit(p, i, j, y):
        return p["a"][i] * p["b"][j] - y, p["a"] - a

    monkeypatch.setattr(jacobians, "_LARGEST_DENSE", largest)
    monkeypatch.setattr(jacobians, "_WORTH_COLOURING", 16)
    a, b, i, j = point(1, 10), point(2, 30), np.arange(120) % 10, np.arange(120) // 4
    start = {"a": np.ones(10), "b": np.ones(30)}
    fit = la.optimize.least_squares(misfit, start, (i, j, a[i] * b[j]), **options)
    assert sparse.issparse(fit.jac) == is_sparse
    np.testing.assert_allclose(fit.x["b"], b, rtol=1e-6)
    assert np.all(fit.stderr["b"] < 1e-6)


@pytest.mark.parametrize("shape", [(3, 4), (64, 512), (5, 1, 30, 1), (7, 200, 200)])
def test_entries_are_gathered_from_a_flattened_array_where_it_lies(shape):
    def f(x, index):
        y = np.sin(x.T)
        first = y.ravel()[index]
        y[..., 0] = 0
        total = first
        for k in range(1500):
            total = 0.5 * total + y.ravel()[index[k % 3]]
        return first + y.ravel()[index], total, x.ravel()[index], y

    compiled, rng = la.jit(f), np.random.default_rng(0)
    for _ in range(2):
        x = rng.random(shape)
        index = rng.integers(-x.size, x.size, 100)
        for found, expected in zip(compiled(x, index), f(x, index), strict=True):
            np.testing.assert_allclose(found, expected)
    assert compiled._lazyad_jit.replays == 1
