"""The whole run on a GPU, within a time limit and with no network: tests first, then the race.

    python tests/on_gpu.py [--out FOLDER] [--minutes 9.5] [--wheels FOLDER]

It writes tests.txt and benchmark.txt as it goes. The tests that matter most come first, and those
that do not fit the time are reported as not run. It fails if a test does, or if the first stage is
cut short. The race's targets are in its table, and do not decide that.
"""

import argparse
import importlib.util
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from pathlib import Path

ROOT = Path(__file__).parents[1]
#: Where only a GPU can tell: streams, graphs, the closed libraries, and whole programs.
FIRST = ["devices", "gpu_loops", "gpu_edges", "batched", "emulation", "gpu_ops.py::test_workloads"]
FIRST = [f"tests/test_{name}" + ("" if "::" in name else ".py") for name in FIRST]
#: Other modules have no test for a GPU, and may need packages that a bare machine lacks.
ALL = [
    path
    for path in sorted((ROOT / "tests").glob("test_*.py"))
    if re.search(r"def test_.*cupy", path.read_text())
]


def run(arguments, log, seconds):
    """Run Python and keep what it prints. Return its status, or None if its time ran out."""
    with log.open("a") as file:
        command = [sys.executable, "-u", *map(str, arguments)]
        options = {"stdout": file, "stderr": file, "cwd": ROOT, "start_new_session": True}
        process = subprocess.Popen(command, **options)
        try:
            return process.wait(max(seconds, 0))
        except subprocess.TimeoutExpired:
            process.send_signal(signal.SIGINT)  # pytest then reports what it has
            with suppress(subprocess.TimeoutExpired):
                process.wait(5)
            print("Out of time: the rest was not run.", file=file)
            return None
        finally:
            with suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=os.environ.get("OUT", ROOT / "build" / "gpu"))
    parser.add_argument("--minutes", type=float, default=9.5)
    parser.add_argument("--wheels", type=Path, help="wheels of the packages that the machine lacks")
    options = parser.parse_args()
    start, total, paths = time.monotonic(), 60 * options.minutes, [str(ROOT)]

    def until(share):
        return start + share * total - time.monotonic()

    if options.wheels:
        paths.append(tempfile.mkdtemp())
        pip = ["-m", "pip", "install", "--quiet", "--no-index", "--no-deps", "--target", paths[-1]]
        subprocess.run([sys.executable, *pip, *options.wheels.glob("*.whl")], check=True)
    sys.path[:0] = paths
    os.environ["PYTHONPATH"] = os.pathsep.join([*paths, os.environ.get("PYTHONPATH", "")])
    from lazyad.devices import cuda

    print("Running on", cuda.named("cuda").name)  # without a GPU, the tests would all be skipped
    options.out.mkdir(parents=True, exist_ok=True)
    tests, table = options.out / "tests.txt", options.out / "benchmark.txt"
    tests.write_text("")
    table.write_text("")
    pytest = ["-m", "pytest", "--verbose", "--tb=short", "-m", "gpu"]
    if importlib.util.find_spec("xdist"):
        pytest += ["--numprocesses", min(os.cpu_count(), 12)]
    first = run([*pytest, *FIRST], tests, until(0.35))
    run(["benchmarks/gpu.py", "--seconds", until(0.7)], table, until(0.8))
    others = [f"--deselect={path}" for path in FIRST]
    rest = run([*pytest, *others, *ALL], tests, until(1) - 5)
    report = tests.read_text()
    print(report[-6000:], table.read_text(), sep="\n")
    return int(first != 0 or rest not in (0, None) or bool(re.search("FAILED|ERROR", report)))


if __name__ == "__main__":
    sys.exit(main())
