"""Loops and branches as native code. Each result here comes straight from a plan."""

import os
from contextlib import ExitStack
from unittest.mock import patch

import numpy as np
import pytest
import random_regions
from helpers import as_if_large
from plans import compiled

from lazyad.compiler.cpu import lanes
from lazyad.compiler.passes import independence

LOOPS = int(os.environ.get("LAZYAD_LOOPS", "60"))


@pytest.mark.parametrize("seed", range(LOOPS))
def test_random_nests(seed, monkeypatch):
    rng = np.random.default_rng([seed, int(os.environ.get("LAZYAD_SEED", "0"))])
    block = random_regions.random_block(rng)
    kept = [name for name in random_regions.NAMES if name != "p" and rng.random() < 0.8] or ["p"]
    states = [random_regions.random_state(rng) for _ in "ab"]
    monkeypatch.setenv("LAZYAD_NUM_THREADS", "3")
    with ExitStack() as stack:
        if seed % 2:
            stack.enter_context(patch.multiple(lanes, _LEAST_GAIN=0))
        if seed % 3 == 0:
            stack.enter_context(patch.multiple(independence, _WORTH_THREADS=0, _WORTH_A_COPY=0))
        if seed % 5 == 0:
            stack.enter_context(as_if_large())
        run = compiled(random_regions.program(block, random_regions.RECORDED, kept), *states[0])
    assert set(run.plan.summary.fallbacks) <= {"sort"} or "sort" in str(block)
    for state in states:
        expected = random_regions.program(block, random_regions.PLAIN, kept)(*state)
        for name, found, wanted in zip(kept, run(*state), expected, strict=True):
            np.testing.assert_allclose(found, wanted, 1e-6, 1e-6, err_msg=f"{name} of {block}")
