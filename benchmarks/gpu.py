"""Race lazyad against jitted JAX, PyTorch and torch.compile on a GPU, with the device synchronised.

    python benchmarks/gpu.py                                # needs CuPy, and the peers' CUDA builds
    python benchmarks/gpu.py --device cpu --only matmul_3   # to try the script

The rows, the timing and the checks are race.py's. Compiling and checking take far longer than the
timing, so many processes do them side by side; while one process is timed, all the others wait.
The targets are twice the best peer's speed on stacks of 100,000 matrices from 3x3 to 16x16, and the
same on the large workloads, both in geometric mean. A peer that is not installed is left out.
"""

import argparse
import importlib.util
import os
import statistics
import sys
from contextlib import ExitStack
from itertools import cycle
from multiprocessing import TimeoutError, get_context
from time import monotonic

import batched_workloads
import more_workloads
import workloads
from race import Trial

STACKS = [f"{op}_{n}" for n in (16, 8, 4, 3) for op in ("matmul", "solve", "cholesky")]
TARGETS = {"stacks": (STACKS, 2), "large workloads": (list(workloads.WORKLOADS), 2)}
TABLE = batched_workloads.WORKLOADS | workloads.WORKLOADS | more_workloads.WORKLOADS
_trials: dict[str, Trial] = {}  # a worker's own


def start(name: str, library: str, size: str, device: str) -> None:
    _trials[name] = Trial(library, TABLE[name], size, device)


def time(name: str) -> float:
    return _trials[name].seconds(warming=0.1)


def check(name: str) -> None:
    _trials.pop(name).check()


def measure(names: list[str], libraries: list[str], options: argparse.Namespace) -> dict:
    """Return the seconds, or else the error, of each row and library."""
    os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"  # the GPU is shared
    begun = monotonic()

    def outcome(call, share):
        try:
            return call.get(max(begun + share * options.seconds - monotonic(), 0))
        except TimeoutError:
            return TimeoutError("out of time")
        except Exception as error:
            return error

    with ExitStack() as stack:
        owners = {}
        for library in libraries:
            pools = [get_context("spawn").Pool(1) for _ in range(options.processes)]
            rows = [name for name in names if library not in TABLE[name].skip]
            for name, pool in zip(rows, cycle(map(stack.enter_context, pools))):
                owners[name, library] = pool
        settings = options.size, options.device
        started = {row: pool.apply_async(start, (*row, *settings)) for row, pool in owners.items()}
        errors = {row: error for row, call in started.items() if (error := outcome(call, 0.6))}
        # A process that is still compiling would disturb the timing.
        late = {owners[row] for row, error in errors.items() if isinstance(error, TimeoutError)}
        for pool in late:
            pool.terminate()
        errors = {
            row: TimeoutError("out of time") for row in owners if owners[row] in late
        } | errors
        owners = {row: pool for row, pool in owners.items() if row not in errors}
        found = {row: outcome(pool.apply_async(time, row[:1]), 1) for row, pool in owners.items()}
        checked = {row: pool.apply_async(check, row[:1]) for row, pool in owners.items()}
        errors |= {row: error for row, call in checked.items() if (error := outcome(call, 1))}
    return found | errors


def report(name: str, libraries: list[str], found: dict) -> float | None:
    """Print one row; return lazyad's ratio, if nothing failed."""
    results = {library: found[name, library] for library in libraries if (name, library) in found}
    times = {library: x for library, x in results.items() if isinstance(x, float)}
    errors = [
        f"    {library}: {x!r:.200}" for library, x in results.items() if library not in times
    ]
    peers = [x for library, x in times.items() if not library.startswith("lazyad")]
    ratio = min(peers) / times["lazyad"] if peers and "lazyad" in times and not errors else None
    cells = [f"{times[x] * 1e6:,.1f}" if x in times else "-" for x in libraries]
    row = f"{name:20}" + "".join(f"{cell:>15}" for cell in cells)
    print(row + (f"{ratio:8.2f}" if ratio else ""), *errors, sep="\n")
    return ratio


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--with", dest="libraries", default="torch,torch-compile,jax,lazyad")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cuda")
    parser.add_argument("--only", help="workload names, separated by commas")
    parser.add_argument("--size", choices=["small", "large"], default="large")
    parser.add_argument(
        "--processes", type=int, default=os.cpu_count() // 3 + 1, help="for each library"
    )
    parser.add_argument(
        "--seconds", type=float, default=3600, help="rows that take longer are left"
    )
    options = parser.parse_args()
    targets = {"chosen rows": (options.only.split(","), 0)} if options.only else TARGETS
    names, libraries = (
        [x for rows, _ in targets.values() for x in rows],
        [x for x in options.libraries.split(",") if importlib.util.find_spec(x.split("-")[0])],
    )
    if unknown := set(names) - set(TABLE):
        parser.error(f"there is no workload {', '.join(sorted(unknown))}")
    found, is_met = measure(names, libraries, options), True
    print(f"{'µs a call':20}" + "".join(f"{name:>15}" for name in libraries) + "   ratio")
    for title, (rows, target) in targets.items():
        ratios = [ratio for name in rows if (ratio := report(name, libraries, found))]
        mean = statistics.geometric_mean(ratios) if ratios else 0
        print(f"{title}, {len(ratios)} of {len(rows)}: geometric mean {mean:.2f}x")
        is_met &= len(ratios) == len(rows) and mean >= target
    return int(not is_met)


if __name__ == "__main__":
    sys.exit(main())
