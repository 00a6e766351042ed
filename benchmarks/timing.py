"""The measures that the benchmarks share."""

import gc
import time
import timeit
from pathlib import Path


def microseconds(call, seconds=0.1):
    """Return the best of five averages, after enough calls to warm up and to compile."""
    call()
    start = time.perf_counter()
    call()
    count = max(1, int(seconds / (time.perf_counter() - start)))
    return min(timeit.repeat(call, gc.enable, repeat=5, number=count)) / count * 1e6


def peak_kilobytes():
    """Return this process's peak of resident memory. getrusage would include its parent's."""
    return int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
