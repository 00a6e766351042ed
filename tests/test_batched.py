"""lazyad.batched, on both devices, against NumPy on dense operands."""

import tracemalloc

import numpy as np
import pytest
from helpers import is_native
from numpy.testing import assert_allclose

import lazyad as la
from lazyad import batched
from lazyad.batched import ScalarIdentity, Transpose
from lazyad.graph.trees import flatten

rng = np.random.default_rng(0)
#: By name: the function, NumPy's, and how many stacks of matrices they take.
FUNCTIONS = {
    "matmul": (batched.matmul, np.matmul, 2),
    "transposed_factors": (
        lambda a, b: batched.matmul(a, b, transpose_a=True, transpose_b=True),
        lambda a, b: a.mT @ b.mT,
        2,
    ),
    "operator": (lambda a, b: a @ b, np.matmul, 2),
    "matvec": (lambda a: batched.matvec(a, [1.0, 2, 3]), lambda a: a @ np.array([1.0, 2, 3]), 1),
    "transpose": (batched.transpose, lambda a: a.mT, 1),
    "trace": (batched.trace, np.linalg.trace, 1),
    "solve": (batched.solve, np.linalg.solve, 2),
    "lower": (batched.triangular_solve, lambda a, b: np.linalg.solve(np.tril(a), b), 2),
    "upper": (
        lambda a, b: batched.triangular_solve(a, b, lower=False),
        lambda a, b: np.linalg.solve(np.triu(a), b),
        2,
    ),
    "inv": (batched.inv, np.linalg.inv, 1),
    "det": (batched.det, np.linalg.det, 1),
    "slogdet": (batched.slogdet, np.linalg.slogdet, 1),
    "cholesky": (batched.cholesky, np.linalg.cholesky, 1),
    "eigh": (lambda a: batched.eigh(a)[0], np.linalg.eigvalsh, 1),
}
#: From a stack of matrices to an operand.
FORMS = {
    "dense": lambda a: a,
    "transpose": Transpose,
    "identity": lambda a: ScalarIdentity(a[..., 0, 0], 3),
}
every_function = pytest.mark.parametrize("name", FUNCTIONS)


def stacks(count, dtype=float):
    arrays = [rng.uniform(-1, 1, (*batch, 3, 3, 2)) @ [1, 1j] for batch in [(2, 1), (4,)][:count]]
    arrays = [a + np.diag([4, 6, 8]) for a in arrays]
    return [(a if np.dtype(dtype).kind == "c" else a.real).astype(dtype) for a in arrays]


def dense(result):
    return [x.dense() if hasattr(x, "dense") else x for x in flatten(result)[0]]


@every_function
@pytest.mark.parametrize("first", FORMS)
@pytest.mark.parametrize("second", FORMS)
@pytest.mark.parametrize("dtype", [float, complex])
def test_structured_operands_act_as_dense_ones(name, first, second, dtype):
    function, reference, count = FUNCTIONS[name]
    if count == 1 and second != "dense":
        return

    def operands(arrays):
        return [FORMS[form](a) for form, a in zip((first, second), arrays)]

    arrays = stacks(count, dtype)
    expected = flatten(reference(*dense(operands(arrays))))[0]
    for a, b in zip(dense(function(*operands(arrays))), expected, strict=True):
        assert_allclose(a, b, atol=1e-12, strict=True)
    la.check_grads(lambda *xs: dense(function(*operands(xs))), arrays, order=2)


@every_function
@pytest.mark.parametrize("dtype", [np.float32, float, complex])
def test_a_gpu_gives_the_cpus_second_derivatives(name, dtype, cupy):
    function, _, count = FUNCTIONS[name]
    arrays = stacks(count, dtype)

    def everything(*xs):
        def loss(*given):
            return sum(np.sum(np.abs(y) ** 2) for y in flatten(function(*given))[0])

        return flatten([function(*xs), la.hvp(loss, xs, xs)])[0]

    on_gpu = list(map(cupy.asarray, arrays))
    for step in everything, la.jit(everything):
        if name == "operator" or (name == "transpose" and step is everything):
            continue
        for found, expected in zip(step(*on_gpu), everything(*arrays), strict=True):
            tolerance = (1e-4 if dtype is np.float32 else 1e-10) * max(1, np.abs(expected).max())
            assert_allclose(found.get(), expected, atol=tolerance, strict=True)


def test_the_gradient_of_a_trace_is_a_scalar_identity_and_stays_one():
    a, b = la.Variable(rng.normal(size=(2, 300, 4))), la.Variable(rng.normal(size=(2, 4, 300)))
    traces = batched.trace(a @ b)
    (grad,) = la.gradient(traces, [2.0, 3.0])
    assert isinstance(grad, ScalarIdentity) and grad.shape == (2, 300, 300)
    assert_allclose(grad.scalars, [2, 3])
    tracemalloc.start()
    traces.backward([2.0, 3.0])
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 8 * 300 * 300 / 4
    assert_allclose(a.grad, b.value.mT * [[[2]], [[3]]])


def test_a_product_that_is_traced_and_used_otherwise_too():
    def f(a, b):
        product = a @ b
        return np.trace(product) ** 2 + np.sum(np.sin(product)) + np.trace(product)

    la.check_grads(f, (rng.normal(size=(3, 2)), rng.normal(size=(2, 3))), order=3)


def test_structure_takes_no_room():
    huge, x = ScalarIdentity([2.0, 4.0], 100_000), la.Variable(np.ones(100_000))
    np.sum(batched.solve(huge @ Transpose(huge), x)).backward()
    assert_allclose(x.grad, 1 / 4 + 1 / 16)
    assert_allclose(batched.trace(huge), [2e5, 4e5])
    with pytest.raises(TypeError, match="dense"):
        np.asarray(huge)


@pytest.mark.parametrize("n", [2, 5, 8, 9])
def test_tall_stacks_compile_with_pivoting(n):
    a, b = rng.normal(size=(2, 70, n, n))

    def f(a, b):
        factor = batched.cholesky(a @ a.mT + np.eye(n))
        return np.sum(np.sin(batched.solve(a, b[..., :2])) + factor[..., :2]) + np.sum(
            batched.det(a)
        )

    step = la.jit(la.grad(f))
    assert_allclose(step(a, b), la.grad(f)(a, b), rtol=1e-6, atol=1e-7)
    assert is_native(step) or n > 4  # larger cofactors come from NumPy
    a[33, 0] = 0
    with pytest.raises(np.linalg.LinAlgError):
        step(a, b)


def test_bad_operands_are_named():
    with pytest.raises(ValueError, match="at least two axes"):
        batched.trace([1.0, 2.0])
    with pytest.raises(ValueError, match=r"\(3, 3\) and \(2, 2\)"):
        batched.matmul(ScalarIdentity(1.0, 3), np.eye(2))
    with pytest.raises(np.linalg.LinAlgError, match="Singular"):
        batched.solve(ScalarIdentity([1.0, 0.0], 2), np.ones(2))
    with pytest.raises(np.linalg.LinAlgError, match="positive definite"):
        batched.cholesky(ScalarIdentity(-1.0, 2))
    with pytest.raises(np.linalg.LinAlgError, match="square"):
        batched.inv(np.ones((4, 2, 3)))
