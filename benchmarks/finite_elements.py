"""What the gradient of a finite-element compliance costs, beside the plain call.

    python benchmarks/finite_elements.py [unknowns]

The model is the cantilever of the topology optimisation recipe. Each way of calling it runs in a
process of its own, on a new design each time, so that no factorisation is reused between calls.
Memory is the growth of the process's peak over what it held before the first call.
"""

import json
import runpy
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
from timing import peak_kilobytes

import lazyad as la

RECIPE = Path(__file__).parents[1] / "docs" / "examples" / "topology_optimisation.py"
WAYS = {
    "plain call": lambda f: f,
    "value_and_grad": la.value_and_grad,
    "jit(value_and_grad)": lambda f: la.jit(la.value_and_grad(f)),
}
CALLS = 4


def measure(way, unknowns):
    height = int(np.ceil(np.sqrt(unknowns / 4)))
    beam = runpy.run_path(str(RECIPE))["Cantilever"](height, 2 * height)
    designs = np.random.default_rng(0).uniform(0.3, 1, (CALLS, height, 2 * height))
    function, before, seconds = WAYS[way](beam.compliance), peak_kilobytes(), []
    for design in designs:
        start = time.perf_counter()
        function(design)
        seconds.append(time.perf_counter() - start)
    return len(beam.free), seconds[0], min(seconds[1:]), (peak_kilobytes() - before) / 1e3


def main(unknowns=100_000):
    print(" " * 20 + "  unknowns  first, s  later, s  ratio      MB  ratio")
    plain = None
    for way in WAYS:
        command = [sys.executable, __file__, str(unknowns), way]
        count, first, later, memory = found = json.loads(subprocess.check_output(command))
        plain = plain or found
        times = f"{first:10.2f}{later:10.2f}{later / plain[2]:7.2f}"
        print(f"{way:20}{count:10}{times}{memory:8.0f}{memory / plain[3]:7.2f}", flush=True)


if __name__ == "__main__":
    if len(sys.argv) > 2:
        print(json.dumps(measure(sys.argv[2], int(sys.argv[1]))))
    else:
        main(*map(int, sys.argv[1:]))
