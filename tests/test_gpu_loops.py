"""The simulations, at small sizes, on a GPU."""

import numpy as np
import pytest
from capturing import captured
from kernel_kinds import simulation
from loop_programs import PROGRAMS
from numpy.testing import assert_allclose
from test_devices import assert_same_on_gpu

import lazyad as la


@pytest.mark.parametrize("name", PROGRAMS)
def test_recorded_loops(name, cupy):
    loss, inputs = PROGRAMS[name]
    p, *data = inputs(np.random.default_rng(0), 0.01)
    eager = la.value_and_grad(lambda p: loss(p, *data))
    compiled, expected = la.jit(eager), eager(p)
    for _ in range(2):
        for found, wanted in zip(compiled(cupy.asarray(p)), expected):
            assert_allclose(found.get(), wanted, rtol=1e-8, atol=1e-11)
    assert compiled._lazyad_jit.replays


def test_pythons_loops_and_branches(cupy):
    with captured() as (regions, obstacles):
        assert_same_on_gpu(cupy, la.value_and_grad(simulation), np.array([0.9, 0.2]))
    assert regions and not obstacles
