"""Every op and every workload on a GPU, eager and compiled, against the CPU's results."""

import sys
from functools import partial
from pathlib import Path

import numpy as np
import pytest
from test_ops import CASES, assert_same, every_sample, prepare

import lazyad as la
from lazyad.graph.trees import flatten

sys.path.append(str(Path(__file__).parents[1] / "benchmarks"))
from more_workloads import WORKLOADS as MORE_WORKLOADS
from workloads import WORKLOADS

#: CuPy lacks much of SciPy, whose functions may raise UnsupportedError: but no ufunc, or these.
NEEDED_OF_SCIPY = {"cho_solve", "cholesky", "det", "inv", "solve", "solve_triangular", "logpdf"}
NEEDED_OF_SCIPY |= {"log_softmax", "logsumexp", "softmax", "logpmf"}
#: The signs of their vectors are each library's own choice.
UP_TO_SIGNS = {"svd", "eigh", "eig", "qr"}
#: One plan holds this many samples, since starting a compiler takes longer than a sample does.
TOGETHER = 8


def differentiated(function, sample, single):
    """Return a function that gives a sample's results and gradients, and its arguments."""
    call, arrays = prepare(function, sample, single=single)

    def loss(*given):
        outputs = call(*given)
        outputs = list(map(np.abs, outputs)) if function.__name__ in UP_TO_SIGNS else outputs
        weights = [np.cos(np.arange(np.size(y))).reshape(np.shape(y)) for y in outputs]
        return sum(np.sum(np.real(y * w)) for y, w in zip(outputs, weights)), outputs

    varied = tuple(k for k, a in enumerate(arrays) if a.dtype.kind in "fc")
    return la.value_and_grad(loss, varied, has_aux=True), arrays


def is_refused(function, sample, cupy):
    """Tell whether a sample raises for what CuPy lacks, and check that it is one that may."""
    name, module = function.__name__, getattr(function, "__module__", None) or ""
    if isinstance(function, np.ufunc) or not module.startswith("scipy") or name in NEEDED_OF_SCIPY:
        return False
    step, arrays = differentiated(function, sample, False)
    try:
        step(*map(cupy.asarray, arrays))
    except la.UnsupportedError as error:
        assert "cuda:0" in str(error)
        return True
    return False


def assert_matches(found, expected, tolerance):
    arrays = [x.get() if hasattr(x, "get") else x for x in flatten(found)[0]]
    assert_same(arrays, flatten(expected)[0], tolerance)


@every_sample
@pytest.mark.parametrize("single", [False, True], ids=["double", "single"])
def test_eager(function, sample, single, cupy):
    step, arrays = differentiated(function, sample, single)
    if is_refused(function, sample, cupy):
        return
    found = step(*map(cupy.asarray, arrays))
    assert all(isinstance(grad, cupy.ndarray) for grad in found[1])
    assert_matches(found, step(*arrays), 1e-4 if single else 1e-10)


@pytest.mark.parametrize("first", range(0, len(CASES), TOGETHER))
def test_compiled(first, cupy):
    cases = [case.values for case in CASES[first : first + TOGETHER]]
    if not (cases := [case for case in cases if not is_refused(*case, cupy)]):
        pytest.skip("CuPy lacks all of these")
    pairs = [differentiated(*case, single) for single in (False, True) for case in cases]
    steps, arguments = [step for step, _ in pairs], [arrays for _, arrays in pairs]
    compiled = la.jit(lambda groups: [step(*arrays) for step, arrays in zip(steps, groups)])
    for _ in range(2):
        results = compiled([list(map(cupy.asarray, arrays)) for arrays in arguments])
    assert compiled._lazyad_jit.replays
    for k, (found, step, arrays) in enumerate(zip(results, steps, arguments)):
        assert_matches(found, step(*arrays), 1e-10 if k < len(cases) else 1e-4)


@pytest.mark.parametrize("name", {**WORKLOADS, **MORE_WORKLOADS})
def test_workloads(name, cupy):
    work, rng = {**WORKLOADS, **MORE_WORKLOADS}[name], np.random.default_rng(0)
    eager = la.value_and_grad(partial(work.loss, np), work.wrt)
    compiled = la.jit(eager)
    for steps in (eager, compiled), (compiled,):
        arrays = work.inputs(rng, *work.small)
        for step in steps:
            found = step(*(cupy.asarray(np.array(a, order="C")) for a in arrays))
            assert_matches(found, eager(*arrays), 1e-4 if arrays[0].itemsize == 4 else 1e-9)
    assert compiled._lazyad_jit.replays
