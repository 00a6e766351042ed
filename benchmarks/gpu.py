"""Race lazyad against jitted JAX, PyTorch and torch.compile on a GPU, with the device synchronised.

    python benchmarks/gpu.py                # needs CuPy, and the peers' CUDA builds
    python benchmarks/gpu.py --device cpu   # the same races, to try the script

Other options go to race.py. The targets are twice the best peer's speed on stacks of 100,000
matrices from 3x3 to 16x16, and the best peer's on the large workloads, both in geometric mean.
"""

import subprocess
import sys
from pathlib import Path

HERE = Path(__file__).parent
STACKS = [f"{op}_{n}" for op in ("matmul", "solve", "cholesky") for n in (3, 4, 8, 16)]
RACES = [
    ["--table", HERE / "batched_workloads.py", "--only", ",".join(STACKS), "--mean", "2"],
    ["--mean", "1"],
]

if __name__ == "__main__":
    command = [sys.executable, HERE / "race.py", "--device", "cuda", "--size", "large"]
    sys.exit(max([subprocess.call([*command, *race, *sys.argv[1:]]) for race in RACES]))
